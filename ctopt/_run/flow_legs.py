"""Run the adaptive driver: whole under a transformation, or else in legs, between which
the default solver may change.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from .._core.compile import Compiler, compiled
from .._core.equations import inputs_read
from .._core.faults import Check, Outcome
from .._core.inputs import as_array
from .._core.legs import ProgressBar, run_in_legs
from .._core.sharding import may_be_sharded
from .._core.tracing import is_in_forward_mode, is_transformed
from .._core.tree import bytes_of, dtype_of, size_of
from .._core.types import Count, Flag, Rows, Y
from .._solver.adapt import for_adaptive_steps
from .._solver.base import AbstractSolver
from .._solver.spectral import Spectral
from .adaptive import Leg, advance, merge_rows, with_regrowth
from .default_solvers import (
    PATIENCE,
    PATIENCE_GROWTH,
    Choice,
    cost_of_dense,
    dense_choice,
    explicit_choice,
    first_choice,
    stiff_choice,
)
from .deferral import current_deferral
from .flow_state import FlowState
from .flow_whole import run_whole
from .opening import Origin, Run, begin_epoch, change_solver, open_run, values_of
from .regrowth import has_regrown
from .segment import FlowPlan

# Larger leaves are not copied into one array, as their runs outlast their compilation.
_LARGEST_MEAN_LEAF = 2**16
_WARINESS = 4
# Each leg makes and merges a whole set of rows, at about this many bytes a second.
_BYTES_A_SECOND = 2e9


class FlowResult(NamedTuple):
    state: FlowState
    ts: Float[Array, " rows"]
    rows: Rows
    clocks: Float[Array, " rows"] | None
    restart_times: Float[Array, " restarts"] | None
    num_rows: Count | None  # Those up to the stop, if there is an `until`.
    stopped: Flag | None
    outcome: Outcome
    troughs: PyTree[Array]
    default_solvers: str  # The names of those that were used,
    stiff_solver: str  # and of one that the compiled code may have changed to.


class _RowTimes(NamedTuple):
    ts: Float[Array, " rows"]
    count: Count | None
    stopped: Flag | None


@compiled
def _up_to_stop(run: Run, outcome: Outcome) -> _RowTimes:
    flight = run.flight
    stopped = flight.has_stopped & outcome.ok
    size = len(run.ts)
    return _RowTimes(
        ts=jnp.where(stopped, jnp.minimum(run.ts, flight.state.t), run.ts),
        count=jnp.where(stopped, jnp.minimum(flight.num_rows + 1, size), size),
        stopped=stopped,
    )


def _merge(plan: FlowPlan, first: Count, new: Rows, rows: Rows) -> Rows:
    return merge_rows(rows, first, new)


def _run_legs(
    compiler: Compiler[FlowPlan], run: Run, rows: Rows | None, bar: ProgressBar
) -> Leg:
    """Up to the end, or to where another solver is wanted, with all rows so far."""

    def next_leg(last: Leg | None, budget: np.int32) -> Leg:
        begun, earlier = (run, rows) if last is None else (last.run, last.rows)
        leg = compiler.call(advance, begun, budget)
        if earlier is None:
            return leg
        first = begun.flight.num_rows
        return leg._replace(
            rows=compiler.call(_merge, first, leg.rows, earlier, donate_last=True)
        )

    overhead = lambda last: bytes_of(last.rows) / _BYTES_A_SECOND
    return run_in_legs(next_leg, compiler.notes(advance), bar, overhead)


def _needs_new_epoch(plan: FlowPlan, last: Leg) -> bool:
    """A flow that reads the time may have a pole there, which must not be passed."""
    if not np.asarray(last.wants_new_epoch):
        return False
    state = last.run.flight.state
    setup = plan.in_layout(last.run.layout).setup
    field = lambda t, y: setup.flow(t, y, setup.problem)
    has_steps = last.run.flight.control.steps < plan.max_steps
    return bool(has_steps) and not inputs_read(field, state.clock, state.y)


def _other_kind(
    plan: FlowPlan, origin: Origin, last: Choice
) -> tuple[Choice, FlowPlan]:
    """An explicit solver after a stiff one, or the other way round."""
    if last.solver.is_stiff:
        explicit = explicit_choice(plan, origin, is_whole=False)
        return explicit, plan._replace(dense_cost=None)
    assert plan.patience is not None
    return stiff_choice(plan, origin), plan._replace(
        patience=PATIENCE_GROWTH * plan.patience, dense_cost=cost_of_dense(plan, origin)
    )


def _after_dense(plan: FlowPlan, origin: Origin) -> tuple[Choice, FlowPlan]:
    """The Hessian has changed, so the next one must promise more."""
    assert plan.dense_cost is not None
    cost = plan.dense_cost._replace(opening=_WARINESS * plan.dense_cost.opening)
    return stiff_choice(plan, origin), plan._replace(dense_cost=cost)


def _run_switching(
    plan: FlowPlan,
    origin: Origin,
    choices: list[Choice],
    bar: ProgressBar,
) -> Leg:
    """Run in legs, and add to `choices` each default solver that takes over."""
    like = values_of(origin)
    now = plan
    if choices and choices[0].solver.is_stiff:
        now = plan._replace(dense_cost=cost_of_dense(plan, origin))
    compiler = Compiler(now, like)
    last = _run_legs(compiler, compiler.call(open_run, origin, []), None, bar)
    while True:
        run = last.run
        if _needs_new_epoch(now, last):
            last = _run_legs(compiler, compiler.call(begin_epoch, run), last.rows, bar)
            continue
        if not choices:
            break
        if np.asarray(last.wants_other_solver):
            choice, now = _other_kind(now, origin, choices[-1])
        elif not np.asarray(last.wants_dense_change):
            break
        elif isinstance(now.solver, Spectral):
            choice, now = _after_dense(now, origin)
        else:
            choice, run = dense_choice(compiler, run)
        choices.append(choice)
        now = now._replace(solver=choice.solver)
        compiler = Compiler(now, like)
        last = _run_legs(compiler, compiler.call(change_solver, run), last.rows, bar)

    is_suspect = np.asarray(last.may_have_regrown)
    if not (is_suspect and compiler.call(has_regrown, last.run)):
        return last
    if plan.follows_decay:
        return with_regrowth(last, True)
    del choices[1:]
    return _run_switching(plan._replace(follows_decay=True), origin, choices, bar)


def _may_flatten(plan: FlowPlan, like: Y) -> bool:
    assert plan.solver is not None
    is_taken = for_adaptive_steps(plan.solver).takes_flat_state
    is_small = size_of(like) <= _LARGEST_MEAN_LEAF * len(jax.tree.leaves(like))
    return is_taken and is_small and not may_be_sharded(like)


def _run_transformed(
    plan: FlowPlan, origin: Origin, checks: Sequence[Check]
) -> tuple[Leg, AbstractSolver | None]:
    if plan.adjoint is None and is_in_forward_mode((plan, origin)):
        # It has both modes, in case a reverse derivative is taken of this one.
        plan = plan._replace(adjoint=diffrax.DirectAdjoint())
    deferral = current_deferral()
    if deferral is None:
        plan = plan._replace(alternates=plan.patience is not None)
    else:
        # Restarts take the members out of step.
        may_yield = deferral.may_yield if plan.restart is None else None
        plan = plan._replace(is_deferred=True, may_yield=may_yield)
    last, stiff = Compiler(plan, values_of(origin)).call(run_whole, origin, checks)
    if deferral is not None:
        deferral.note(is_stiff=last.wants_other_solver, is_slow=last.pause.is_due)
    return last, stiff


def run_flow(
    plan: FlowPlan,
    origin: Origin,
    checks: Sequence[Check] = (),
    progress: bool = False,
) -> FlowResult:
    """Run from a start or a state. A plan without a solver asks for the default."""
    is_whole = is_transformed((plan, origin, checks))
    like = values_of(origin)
    choices = []
    if plan.solver is None:
        choices.append(first_choice(plan, origin, is_whole))
        solver = choices[0].solver
        may_change = not (is_whole and solver.is_stiff)
        patience = as_array(PATIENCE, dtype_of(like)) if may_change else None
        plan = plan._replace(solver=solver, patience=patience)
    plan = plan._replace(may_flatten=_may_flatten(plan, like))
    stiff = None
    if is_whole:
        last, stiff = _run_transformed(
            plan._replace(shows_bar=progress), origin, checks
        )
    else:
        with ProgressBar(progress) as bar:
            last = _run_switching(plan, origin, choices, bar)

    run = last.run
    rows = _RowTimes(run.ts, count=None, stopped=None)
    if plan.setup.until is not None:
        rows = _up_to_stop(run, last.outcome)
    state, recorded = run.flight.state, last.rows.recorded
    if run.layout is not None:
        if plan.setup.save is None:
            y, recorded = run.layout.unravel_results(state.y, recorded)
        else:
            (y,) = run.layout.unravel_results(state.y)
        state = dataclasses.replace(state, y=y)
    return FlowResult(
        state=state,
        ts=rows.ts,
        rows=recorded,
        clocks=last.rows.clock,
        restart_times=None if run.restarts is None else run.restarts.times,
        num_rows=rows.count,
        stopped=rows.stopped,
        outcome=last.outcome,
        troughs=last.troughs,
        default_solvers=", ".join(choice.name for choice in choices),
        stiff_solver="" if stiff is None else type(stiff).__name__,
    )
