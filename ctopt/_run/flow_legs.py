"""Run the adaptive driver: whole under a transformation, or else in legs, between which
the default solver may change.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from .._core.compile import Compiler, compiled
from .._core.equations import inputs_read
from .._core.faults import Check, Outcome, first_fault
from .._core.inputs import as_array
from .._core.legs import ProgressBar, run_in_legs
from .._core.linear import mode_of
from .._core.loops import update_if
from .._core.sharding import may_be_sharded
from .._core.tracing import is_in_forward_mode, is_traced, is_transformed
from .._core.tree import bytes_of, dtype_of, size_of, without_derivatives
from .._core.types import Count, Flag, FlagLike, Rows, Y
from .._flow.flat import Layout
from .._solver.adapt import explicit_solver, for_adaptive_steps
from .._solver.base import AbstractSolver
from .._solver.chebyshev import Chebyshev
from .._solver.rodas import Rodas4
from .adaptive import (
    FlowStart,
    Leg,
    Run,
    advance,
    begin_epoch,
    change_solver,
    merge_rows,
    open_run,
)
from .flow_state import FlowState
from .regrowth import REGREW, has_regrown
from .segment import FlowPlan

_DOPRI8_BELOW = 5e-6
# Up to this size both explicit solvers share one compilation, so that no tolerance
# compiles anew. Room for the stages of both would slow a larger run down.
_LARGEST_WITH_BOTH = 2000
_LARGEST_DENSE = 400
# Larger leaves are not copied into one array, as their runs outlast their compilation.
_LARGEST_MEAN_LEAF = 2**16
# A change of solver waits for so many votes, and for more after each stiff spell.
_PATIENCE = 15
_PATIENCE_GROWTH = 8
# Each leg makes and merges a whole set of rows, at about this many bytes a second.
_BYTES_A_SECOND = 2e9

_EXPLICIT = {is_tight: explicit_solver(is_tight) for is_tight in (False, True)}
# Given as an array, the choice is made as the code runs.
_EITHER = {is_tight: explicit_solver(np.bool_(is_tight)) for is_tight in (False, True)}


class FlowResult(NamedTuple):
    state: FlowState
    ts: Float[Array, " rows"]
    rows: Rows
    clocks: Float[Array, " rows"] | None
    restart_times: Float[Array, " restarts"] | None
    num_rows: Count | None  # Those up to the stop, if there is an `until`.
    stopped: Flag | None
    outcome: Outcome
    default_solvers: str  # The names of those that were used.


class _Choice(NamedTuple):
    solver: AbstractSolver
    name: str


def _like(origin: FlowStart | FlowState) -> Y:
    return origin.w if isinstance(origin, FlowStart) else origin.y


def _explicit(plan: FlowPlan, origin: FlowStart | FlowState, is_whole: bool) -> _Choice:
    if plan.is_precise:
        return _Choice(_EXPLICIT[True], "Dopri8")
    like = _like(origin)
    rtol = origin.tolerances.rtol
    is_double = dtype_of(like).itemsize == 8
    is_tight = (
        is_double and not is_traced(rtol) and bool(np.asarray(rtol) < _DOPRI8_BELOW)
    )
    has_both = is_double and not is_whole and size_of(like) <= _LARGEST_WITH_BOTH
    has_both &= jax.default_backend() == "cpu"
    solver = (_EITHER if has_both else _EXPLICIT)[is_tight]
    return _Choice(solver, "Dopri8" if is_tight else "Tsit5")


def _stiff(plan: FlowPlan, state: FlowState) -> _Choice:
    field = lambda y: plan.setup.flow(state.clock, y, plan.setup.problem)
    is_dense = size_of(state.y) <= _LARGEST_DENSE
    has_jacobian = is_dense and mode_of(field, state.y) == "forward"
    solver = Rodas4() if has_jacobian else Chebyshev()
    return _Choice(solver, type(solver).__name__)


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


def _has_regrown(plan: FlowPlan, run: Run) -> Flag:
    return has_regrown(plan.in_layout(run.layout), run.flight)


def _with_regrowth(leg: Leg, has_failed: FlagLike) -> Leg:
    fault = first_fault([REGREW.when(has_failed)], leg.run.flight.state.t)
    return leg._replace(outcome=leg.outcome.followed_by(fault))


def _in_one_leg(
    plan: FlowPlan, origin: FlowStart | FlowState, checks: Sequence[Check]
) -> Leg:
    leg = advance(plan, open_run(plan, origin, checks), None)
    frozen = without_derivatives((plan, leg.run))
    confirm = lambda: _has_regrown(*frozen)
    return _with_regrowth(leg, update_if(leg.may_have_regrown, confirm, np.False_))


_with_own_derivative = eqx.filter_custom_jvp(_in_one_leg)


@_with_own_derivative.def_jvp
def _(primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]) -> tuple[Leg, Leg]:
    """JAX calls this only to differentiate, so no other run pays for the tangent."""
    plan, setup = primals[0], tangents[0].setup
    is_varied = lambda _, tangent: tangent is not None
    field = (plan.setup.flow, plan.setup.problem)
    varied = jax.tree.map(is_varied, field, (setup.flow, setup.problem))
    run = lambda plan, *rest: _in_one_leg(plan._replace(varied=varied), *rest)
    return eqx.filter_jvp(run, primals, tangents)


def _run_whole(
    plan: FlowPlan, origin: FlowStart | FlowState, checks: Sequence[Check]
) -> Leg:
    return _with_own_derivative(plan, origin, checks)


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


def _first_choice(
    plan: FlowPlan, origin: FlowStart | FlowState, is_whole: bool
) -> _Choice:
    if (
        isinstance(origin, FlowState)
        and not is_traced(origin.is_stiff)
        and origin.is_stiff
    ):
        return _stiff(plan, origin)
    return _explicit(plan, origin, is_whole)


def _needs_new_epoch(plan: FlowPlan, last: Leg) -> bool:
    """A flow that reads the time may have a pole there, which must not be passed."""
    if not np.asarray(last.wants_new_epoch):
        return False
    state = last.run.flight.state
    setup = plan.in_layout(last.run.layout).setup
    field = lambda t, y: setup.flow(t, y, setup.problem)
    has_steps = last.run.flight.control.steps < plan.max_steps
    return bool(has_steps) and not inputs_read(field, state.clock, state.y)


def _run_switching(
    plan: FlowPlan,
    origin: FlowStart | FlowState,
    choices: list[_Choice],
    bar: ProgressBar,
) -> Leg:
    """Run in legs, and add to `choices` each default solver that takes over."""
    like = _like(origin)
    patience = as_array(_PATIENCE, dtype_of(like))
    if choices and plan.restart is None:
        plan = plan._replace(patience=patience)
    compiler = Compiler(plan, like)
    last = _run_legs(compiler, compiler.call(open_run, origin, []), None, bar)
    while True:
        if _needs_new_epoch(plan, last):
            run = compiler.call(begin_epoch, last.run)
            last = _run_legs(compiler, run, last.rows, bar)
            continue
        if plan.patience is None or not np.asarray(last.wants_other_solver):
            break
        if choices[-1].solver.is_stiff:
            choices.append(_explicit(plan, origin, is_whole=False))
        else:
            run = last.run
            choices.append(_stiff(plan.in_layout(run.layout), run.flight.state))
            patience = patience * _PATIENCE_GROWTH
        compiler = Compiler(
            plan._replace(solver=choices[-1].solver, patience=patience), like
        )
        last = _run_legs(
            compiler, compiler.call(change_solver, last.run), last.rows, bar
        )
    if not (
        np.asarray(last.may_have_regrown) and compiler.call(_has_regrown, last.run)
    ):
        return last
    if plan.follows_decay:
        return _with_regrowth(last, True)
    del choices[1:]
    return _run_switching(plan._replace(follows_decay=True), origin, choices, bar)


def _may_flatten(plan: FlowPlan, like: Y) -> bool:
    assert plan.solver is not None
    is_taken = for_adaptive_steps(plan.solver).takes_flat_state
    is_small = size_of(like) <= _LARGEST_MEAN_LEAF * len(jax.tree.leaves(like))
    return is_taken and is_small and not may_be_sharded(like)


@compiled
def _unraveled(layout: Layout, flat: PyTree[Array]) -> PyTree[Y]:
    return jax.tree.map(layout.unravel, flat)


def run_flow(
    plan: FlowPlan,
    origin: FlowStart | FlowState,
    checks: Sequence[Check] = (),
    progress: bool = False,
) -> FlowResult:
    """Run from a start or a state. A plan without a solver asks for the default."""
    is_whole = is_transformed((plan, origin, checks))
    choices = []
    if plan.solver is None:
        choices.append(_first_choice(plan, origin, is_whole))
        plan = plan._replace(solver=choices[0].solver)
    plan = plan._replace(may_flatten=_may_flatten(plan, _like(origin)))
    if is_whole:
        if plan.adjoint is None and is_in_forward_mode((plan, origin)):
            # It has both modes, in case a reverse derivative is taken of this one.
            plan = plan._replace(adjoint=diffrax.DirectAdjoint())
        compiler = Compiler(plan._replace(shows_bar=progress), _like(origin))
        last = compiler.call(_run_whole, origin, checks)
    else:
        with ProgressBar(progress) as bar:
            last = _run_switching(plan, origin, choices, bar)

    run = last.run
    rows = _RowTimes(run.ts, count=None, stopped=None)
    if plan.setup.until is not None:
        rows = _up_to_stop(run, last.outcome)
    state, recorded = run.flight.state, last.rows.recorded
    if run.layout is not None:
        ys = recorded if plan.setup.save is None else None
        y, ys = _unraveled(run.layout, (state.y, ys))
        state = dataclasses.replace(state, y=y)
        recorded = ys if plan.setup.save is None else recorded
    return FlowResult(
        state=state,
        ts=rows.ts,
        rows=recorded,
        clocks=last.rows.clock,
        restart_times=None if run.restarts is None else run.restarts.times,
        num_rows=rows.count,
        stopped=rows.stopped,
        outcome=last.outcome,
        default_solvers=", ".join(choice.name for choice in choices),
    )
