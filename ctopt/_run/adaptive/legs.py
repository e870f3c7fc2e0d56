"""Run the adaptive driver in legs, between which the host may change the solver."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from ..._core.compile import Compiler, signature
from ..._core.equations import inputs_read
from ..._core.legs import Pause, ProgressBar, run_in_legs
from ..._core.packing import Packed
from ..._core.tree import bytes_of
from ..._core.types import Count, Flag, Scalar
from ..._solver.spectral import Spectral, Spectrum
from ..step.halts import PATIENCE_GROWTH
from .advance import advance, merge_rows
from .default_solvers import (
    Choice,
    cost_of_dense,
    explicit_choice,
    spectrum_now,
    stiff_choice,
)
from .opening import Origin, Run, begin_epoch, change_solver, open_run, values_of
from .regrowth import has_regrown, with_regrowth
from .result import FlowResult, result_of
from .segment import FlowPlan

# After a Hessian has gone out of date, the next must promise this many times more.
_WARINESS = 4
# Each leg makes and merges a whole set of rows, at about this many bytes a second.
_BYTES_A_SECOND = 2e9
# Up to this size a run opens inside its first leg, which saves a call and a second
# compilation of the gradient. There a blank run stands for the leg before.
_LARGEST_BLANK = 2**24
_LARGEST_KEPT_BLANK = 2**16


class _Wishes(NamedTuple):
    """What the host must know after a leg. They travel as one array."""

    goes_on: Flag
    effort: Count
    first_row: Count
    other_solver: Flag
    dense_change: Flag
    new_epoch: Flag
    test_of_regrowth: Flag


class _Output(NamedTuple):
    run: Packed[Run]
    result: FlowResult
    wishes: Int[Array, " wishes"]
    fraction: Scalar


class _Leg(NamedTuple):
    run: Packed[Run]
    result: FlowResult  # With all rows so far.
    wishes: _Wishes
    pause: Pause


def _open(plan: FlowPlan, origin: Origin) -> Packed[Run]:
    return Packed.of(open_run(plan, origin, []))


def _advance(
    plan: FlowPlan,
    origin: Origin | None,
    before: Packed[Run],
    budget: Count,
    is_first: Flag,
) -> _Output:
    """The first leg begins at the origin, if it is given one, and ignores `before`."""
    if origin is not None:
        opened = lambda: Compiler(plan).call(_open, origin)
        before = jax.lax.cond(is_first, opened, lambda: before)
    run = before.unpack()
    leg = advance(plan, run, budget)
    wishes = _Wishes(
        goes_on=leg.pause.is_due,
        effort=leg.pause.effort,
        first_row=run.flight.num_rows,
        other_solver=leg.wants_other_solver,
        dense_change=leg.wants_dense_change,
        new_epoch=leg.wants_new_epoch & (leg.run.flight.control.steps < plan.max_steps),
        test_of_regrowth=leg.may_have_regrown,
    )
    row = jnp.stack(list(map(jnp.int32, wishes)))
    return _Output(Packed.of(leg.run), result_of(plan, leg), row, leg.pause.fraction)


# It is called on each leaf, so that all of one shape share its code.
_merge = jax.jit(merge_rows, donate_argnums=0)


def _begin_epoch(plan: FlowPlan, run: Packed[Run]) -> Packed[Run]:
    return Packed.of(begin_epoch(plan, run.unpack()))


def _change_solver(plan: FlowPlan, run: Packed[Run]) -> Packed[Run]:
    return Packed.of(change_solver(plan, run.unpack()))


def _spectrum(plan: FlowPlan, run: Packed[Run]) -> tuple[Spectrum, Packed[Run]]:
    spectrum, paid = spectrum_now(plan, run.unpack())
    return spectrum, Packed.of(paid)


def _has_regrown(plan: FlowPlan, run: Packed[Run]) -> Flag:
    return has_regrown(plan, run.unpack())


def _blank_run(compiler: Compiler[FlowPlan], origin: Origin) -> Packed[Run] | None:
    """Zeros in the form of a run, if it is small."""

    def make() -> Packed[Run] | None:
        like = jax.eval_shape(functools.partial(compiler.call, _open), origin)
        if bytes_of(like) > _LARGEST_BLANK:
            return None
        if bytes_of(like) > _LARGEST_KEPT_BLANK:
            # Views of one zero take no memory until they are sent.
            return jax.tree.map(
                lambda x: np.broadcast_to(x.dtype.type(0), x.shape), like
            )
        return jax.device_put(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like))

    return compiler.remembered((_blank_run, signature(origin)), make)


class _Runner:
    """One run. `choices` gains each default solver that takes over."""

    def __init__(
        self, plan: FlowPlan, origin: Origin, choices: list[Choice], bar: ProgressBar
    ):
        if choices and choices[0].solver.is_stiff:
            plan = plan._replace(dense_cost=cost_of_dense(plan, origin))
        self._origin = origin
        self._choices = choices
        self._bar = bar
        self._first_kind = type(plan.solver)
        self._use(plan)
        self._blank = _blank_run(self._compiler, origin) if plan.may_flatten else None

    def _use(self, plan: FlowPlan) -> None:
        self._plan = plan
        self._compiler = Compiler(plan, values_of(self._origin))

    def _leg(
        self, run: Packed[Run] | None, so_far: FlowResult | None, budget: np.int32
    ) -> _Leg:
        # Each solver's legs have one form, so that they are compiled once.
        can_open = (
            self._blank is not None and type(self._plan.solver) is self._first_kind
        )
        origin = self._origin if can_open else None
        is_first = np.bool_(run is None)
        if run is None:
            run = self._blank if can_open else self._compiler.call(_open, self._origin)
        output = self._compiler.call(_advance, origin, run, budget, is_first)
        wishes = _Wishes(*np.asarray(output.wishes).tolist())
        result = output.result
        if so_far is not None:
            first = np.asarray(wishes.first_row, "int32")
            old, new = ((x.rows, x.clocks) for x in (so_far, result))
            rows, clocks = jax.tree.map(lambda a, b: _merge(a, first, b), old, new)
            result = result._replace(rows=rows, clocks=clocks)
        pause = Pause(wishes.goes_on, wishes.effort, output.fraction)
        return _Leg(output.run, result, wishes, pause)

    def _legs(self, run: Packed[Run] | None, so_far: FlowResult | None) -> _Leg:
        """Up to the end, or to where the run asks for a change."""

        def next_leg(last: _Leg | None, budget: np.int32) -> _Leg:
            if last is None:
                return self._leg(run, so_far, budget)
            return self._leg(last.run, last.result, budget)

        overhead = lambda last: bytes_of(last.result.rows) / _BYTES_A_SECOND
        return run_in_legs(
            next_leg, self._compiler.notes(_advance), self._bar, overhead
        )

    def _reads_time(self, last: _Leg) -> bool:
        """Such a flow may have a pole in time, which a new epoch must not pass."""
        setup, state = self._plan.setup, last.result.state
        field = lambda t, y: setup.flow(t, y, setup.problem)
        return bool(inputs_read(field, state.clock, state.y))

    def _with_next_solver(self, last: _Leg) -> Packed[Run]:
        plan, origin, run = self._plan, self._origin, last.run
        assert plan.patience is not None
        if last.wishes.other_solver and self._choices[-1].solver.is_stiff:
            choice = explicit_choice(plan, origin, is_whole=False)
            plan = plan._replace(dense_cost=None)
        elif last.wishes.other_solver:
            choice = stiff_choice(plan, origin)
            patience = PATIENCE_GROWTH * plan.patience
            plan = plan._replace(
                patience=patience, dense_cost=cost_of_dense(plan, origin)
            )
        elif isinstance(plan.solver, Spectral):
            assert plan.dense_cost is not None
            choice = stiff_choice(plan, origin)
            opening = _WARINESS * plan.dense_cost.opening
            plan = plan._replace(dense_cost=plan.dense_cost._replace(opening=opening))
        else:
            spectrum, run = self._compiler.call(_spectrum, run)
            choice = Choice(Spectral(spectrum), "Spectral")
        self._choices.append(choice)
        self._use(plan._replace(solver=choice.solver))
        return self._compiler.call(_change_solver, run)

    def run(self) -> tuple[FlowResult, bool]:
        """The result, and whether a coordinate has grown back from lost digits."""
        last = self._legs(None, None)
        while True:
            wishes = last.wishes
            if wishes.new_epoch and not self._reads_time(last):
                run = self._compiler.call(_begin_epoch, last.run)
            elif wishes.other_solver or wishes.dense_change:
                run = self._with_next_solver(last)
            else:
                break
            last = self._legs(run, last.result)
        if not wishes.test_of_regrowth:
            return last.result, False
        return last.result, bool(self._compiler.call(_has_regrown, last.run))


def run_from_host(
    plan: FlowPlan, origin: Origin, choices: list[Choice], bar: ProgressBar
) -> FlowResult:
    """`choices` holds the default solver, if that is used, and gains the later ones."""
    result, has_failed = _Runner(plan, origin, choices, bar).run()
    if has_failed:
        del choices[1:]
        careful = plan._replace(follows_decay=True)
        result, has_failed = _Runner(careful, origin, choices, bar).run()
    if has_failed:
        return result._replace(
            outcome=with_regrowth(result.outcome, result.state.t, True)
        )
    return result
