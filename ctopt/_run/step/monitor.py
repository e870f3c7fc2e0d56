"""A solver that reports on each step, since only the controller sees rejected ones.

Diffrax gives it times since the run's epoch, which it turns into the flow's clock.
"""

from collections.abc import Callable
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from ..._core.compile import compiled
from ..._core.loops import update_if
from ..._core.switches import TICK, roundings_between
from ..._core.tree import cast_like, without_derivatives
from ..._core.types import Count, Flag, FlagLike, Scalar, SolverState, Y
from ..._problem.base import Problem
from ..._problem.memo import Memoized
from ..._problem.snapshot import count_gradients
from ..._solver.base import AbstractSolver, Rates, Step
from ..._solver.terms import ExactStepTerm, Terms
from ..pieces import Epoch, Piece, piece_from
from ..setup import Setup
from .kinks import KinkWatch, watch_for_kinks
from .stops import Path, RestartWatch, Stop, find_stop
from .strips import ClearShares, clear_shares
from .tangent import Field, Tangent, first_tangent, step_tangent


class Report(NamedTuple):
    """It travels in the place of the error, where Diffrax takes only floats."""

    error: Y
    units: Scalar  # Of work, as the solver's `Price` counts it.
    rates: Rates | None
    clear: ClearShares | None
    missed_change: Scalar | None  # See `AbstractFlow.missed_change`.
    signal_error: Scalar | None = None  # The relative error of `until`.
    tangent_error: Scalar | None = None  # And that of a derivative.
    turns: Scalar | None = None  # How often a signal turns in this step.
    stops: Scalar | None = None  # 1 if `until` or a restart falls into this step.
    next_switch: Scalar | None = None


class MonitorState(NamedTuple):
    inner: SolverState
    piece: Piece | None  # If the coefficients have switches.
    extra_work: Count  # The gradients that crossing those took.
    was_tick: Flag  # Then the solver's memory is that of another field.
    stop: Stop | None
    tangent: Tangent | None
    kinks: KinkWatch | None


class _Crossed(NamedTuple):
    y: Y
    inner: SolverState
    piece: Piece
    extra_work: Count


class Monitor(AbstractSolver, diffrax.AbstractAdaptiveSolver):
    solver: AbstractSolver
    setup: Setup
    epoch: Epoch
    end: Scalar  # On the flow's clock.
    rtol: Scalar
    restarts: RestartWatch | None
    varied: PyTree[bool] | None  # See `FlowPlan`.
    is_second_derivative: Flag | None

    @property
    def interpolation_cls(self) -> Callable[..., diffrax.AbstractLocalInterpolation]:
        return self.solver.interpolation_cls

    def error_order(self, terms: Terms) -> PyTree:
        return self.solver.error_order(terms)

    def first_state(
        self,
        inner: SolverState,
        piece: Piece | None,
        was_tick: Flag,
        elapsed: Scalar,
        y: Y,
    ) -> MonitorState:
        may_stop = self.setup.until is not None or self.restarts is not None
        tangent = None
        if self.varied is not None:
            field = (self.setup.flow, self.setup.problem)
            start = (field, self.varied, self.epoch.clock + elapsed, y)
            tangent = first_tangent(*without_derivatives(start))
        return MonitorState(
            inner=inner,
            piece=piece,
            extra_work=jnp.int32(0),
            was_tick=was_tick,
            stop=Stop.none(elapsed, y) if may_stop else None,
            tangent=tangent,
            kinks=None if tangent is None else KinkWatch.start(elapsed),
        )

    def _term(self, piece: Piece | None, t0: Scalar, t1: Scalar) -> ExactStepTerm:
        clocks = [self.epoch.clock + t0, self.epoch.clock + t1]
        first, last = clocks if piece is None else map(piece.clip, clocks)
        return ExactStepTerm(self.setup.flow, t0=first, t1=last, step=t1 - t0)

    def _over_tick(self, term: ExactStepTerm) -> tuple[ExactStepTerm, Flag]:
        """A step of a few roundings of t sees the flow that a fixed step would.

        Its stages can't sum a steep coefficient's slope, and no shorter step could.
        """
        first, last = term.t0, term.t1
        length = roundings_between(first, last)
        is_tick = (length > 1) & (length <= TICK)
        flow = self.setup.flow.within_step(first, jnp.where(is_tick, last, first))
        step = jnp.where(is_tick, last - first, term.step)
        return ExactStepTerm(flow, t0=first, t1=last, step=step), is_tick

    def step(
        self,
        terms: Terms,
        t0: Scalar,
        t1: Scalar,
        y0: Y,
        args: Problem,
        solver_state: MonitorState,
        made_jump: FlagLike,
    ) -> Step:
        # Diffrax traces each step three times, and a compiled function is traced once.
        return _compiled_step(self, t0, t1, y0, solver_state)

    def _step(self, t0: Scalar, t1: Scalar, y0: Y, state: MonitorState) -> Step:
        term = self._term(state.piece, t0, t1)
        missed = self.setup.flow.missed_change(term.t0, term.t1)
        is_stale = False
        if missed is not None:
            term, is_tick = self._over_tick(term)
            is_stale = is_tick | state.was_tick
            state = state._replace(was_tick=is_tick)
            missed = jnp.where(roundings_between(term.t0, term.t1) > TICK, missed, 0)
        start = (y0, state.inner, is_stale)
        step = self._take(term, *start)
        judged = step if state.tangent is None else self._repeat(term, *start)
        work = self.solver.work(step.state)
        units = 1 if work is None else work - self.solver.work(state.inner)  # pyright: ignore[reportOperatorIssue]
        report = Report(
            error=judged.error,
            units=jnp.asarray(units, t0.dtype),
            rates=self.solver.rates(term, without_derivatives(judged)),
            clear=self._clear_shares(term.t0, y0, judged.y),
            missed_change=missed,
        )
        state = state._replace(inner=step.state)

        if state.stop is not None:
            dense = self.interpolation_cls(t0=t0, t1=t1, **step.dense_info)
            path = Path(self.setup, self.epoch, state.piece, dense, t0, t1, step.y)
            stop, turns = find_stop(path, self.restarts, state.stop)
            state = state._replace(stop=stop)
            report = report._replace(
                turns=turns.astype(t0.dtype), stops=stop.is_found.astype(t0.dtype)
            )
            if self.setup.until is not None:
                frozen, ends = without_derivatives((path, (y0, judged.error)))
                report = report._replace(signal_error=frozen.until_error(*ends))
        if state.tangent is not None:
            frozen, *rest = without_derivatives((self, term, y0, step.y))
            state, error = frozen._guard_derivative(state, *rest)
            report = report._replace(tangent_error=error)
        y1 = step.y
        if state.piece is not None:
            same = _Crossed(y1, state.inner, state.piece, state.extra_work)
            cross = lambda: self._cross(same, t1)
            y1, inner, piece, work = update_if(t1 >= state.piece.stop, cross, same)
            state = state._replace(inner=inner, piece=piece, extra_work=work)
            report = report._replace(next_switch=piece.stop)
        return step._replace(y=y1, error=report, state=state)

    def _clear_shares(self, clock: Scalar, y0: Y, y1: Y) -> ClearShares | None:
        setup, clock, y0, y1 = without_derivatives((self.setup, clock, y0, y1))
        field = lambda y: setup.flow(clock, y, setup.problem)
        return clear_shares(field, y0, y1)

    def _take(
        self, term: ExactStepTerm, y0: Y, inner: SolverState, is_stale: FlagLike
    ) -> Step:
        problem = self.setup.problem
        return Step(
            *self.solver.step(term, term.t0, term.t1, y0, problem, inner, is_stale)
        )

    def _repeat(
        self, term: ExactStepTerm, y0: Y, inner: SolverState, is_stale: FlagLike
    ) -> Step:
        """The same step, apart from differentiation and from the code around it.

        Reverse mode takes each step again, by code that rounds in another way. If that
        tipped a step from kept to rejected, the derivative would lack the whole step.
        """
        frozen, term, start = without_derivatives((self, term, (y0, inner)))
        y0, inner = jax.lax.optimization_barrier(start)
        step = frozen._take(term, y0, inner, is_stale)
        return jax.lax.optimization_barrier(step)

    def _guard_derivative(
        self, state: MonitorState, term: ExactStepTerm, y0: Y, y1: Y
    ) -> tuple[MonitorState, Scalar]:
        """The state with its tangent stepped, and the relative error of that."""
        assert state.tangent is not None and state.kinks is not None
        assert self.is_second_derivative is not None

        def take_step(field: Field, y: Y) -> tuple[Y, Y]:
            flow, f = field
            own = ExactStepTerm(flow, t0=term.t0, t1=term.t1, step=term.step)
            memory = self.solver.init(own, own.t0, own.t1, y, f)
            step = Step(*self.solver.step(own, own.t0, own.t1, y, f, memory, False))
            return step.y, step.error

        field = (self.setup.flow, self.setup.problem)
        tangent, error = step_tangent(take_step, field, self.varied, state.tangent, y0)
        kinks = watch_for_kinks(
            field,
            state.kinks,
            term.t1,
            term.step,
            (y0, y1),
            self.rtol,
            self.is_second_derivative,
        )
        return state._replace(tangent=tangent, kinks=kinks), error

    def piece_at(self, clock: Scalar, y: Y) -> Piece | None:
        """The piece that begins at this clock, if there are any switches."""
        read = self.setup.switch_reader(self.epoch, y)
        if read is None:
            return None
        frozen = without_derivatives(self)
        plain = frozen.setup.switch_reader(frozen.epoch, y)
        assert plain is not None
        return piece_from(read, plain, clock, self.epoch, self.end)

    def _cross(self, old: _Crossed, elapsed: Scalar) -> _Crossed:
        """Enter the next piece, where the state and its slope may be others."""
        piece = self.piece_at(old.piece.following, old.y)
        assert piece is not None
        clock = self.epoch.clock + elapsed
        before, after = old.piece.clip(clock), piece.clip(clock)

        def enter() -> tuple[Y, SolverState]:
            f = Memoized(self.setup.problem)
            y = self.setup.flow.across(before, after, old.y, f)
            term = ExactStepTerm(self.setup.flow, t0=after, t1=after, step=0 * after)
            return y, self.solver.init(term, after, after, y, f)

        y, inner = cast_like(jax.tree.map(jnp.asarray, enter()), (old.y, old.inner))
        return _Crossed(y, inner, piece, old.extra_work + (count_gradients(enter) or 0))


_compiled_step = compiled(Monitor._step)
