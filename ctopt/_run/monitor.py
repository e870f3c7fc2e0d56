"""A solver that reports on each step, since only the controller sees rejected ones."""

from collections.abc import Callable
from typing import NamedTuple

import diffrax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from .._core.loops import update_if
from .._core.tree import block_size, cast_like, subtract, without_derivatives
from .._core.types import Flag, FlagLike, Scalar, SolverState, Y
from .._problem.base import Problem
from .._solver.base import AbstractSolver, DenseInfo, Step
from .._solver.terms import Terms
from .events import Crossing, first_crossing, with_derivative
from .margins import with_margins
from .setup import Setup


class Report(NamedTuple):
    """It travels in the place of the error, where Diffrax takes only floats."""

    error: Y
    units: Scalar  # Of work, as the solver's `Price` counts it.
    stiffness: Scalar | None
    signal_error: Scalar | None  # The relative error of `until`.
    turns: Scalar | None  # How often `until` turns in this step.
    stops: Scalar | None  # 1 if `until` stops the run in this step.


class Stop(NamedTuple):
    """Where `until` stopped the run, if it did."""

    is_found: Flag
    is_unclear: Flag
    clock: Scalar
    y: Y


class MonitorState(NamedTuple):
    inner: SolverState
    stop: Stop | None


class _Path(NamedTuple):
    """The solution inside one step."""

    t0: Scalar
    t1: Scalar
    y1: Y
    dense_info: DenseInfo


class Monitor(AbstractSolver, diffrax.AbstractAdaptiveSolver):
    solver: AbstractSolver
    setup: Setup
    shift: Scalar  # The run's time less the flow's clock.

    @property
    def interpolation_cls(self) -> Callable[..., diffrax.AbstractLocalInterpolation]:
        return self.solver.interpolation_cls

    def error_order(self, terms: Terms) -> PyTree:
        return self.solver.error_order(terms)

    def wrap_state(self, inner: SolverState, clock: Scalar, y: Y) -> MonitorState:
        no = jnp.bool_(False)
        stop = None if self.setup.until is None else Stop(no, no, clock, y)
        return MonitorState(inner, stop)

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
        before, stop = solver_state
        step = Step(*self.solver.step(terms, t0, t1, y0, args, before, made_jump))
        work = self.solver.work(step.state)
        units = 1 if work is None else work - self.solver.work(before)  # pyright: ignore[reportOperatorIssue]
        report = Report(
            error=step.error,
            units=jnp.asarray(units, t0.dtype),
            stiffness=self.solver.stiffness(step),
            signal_error=None,
            turns=None,
            stops=None,
        )
        if stop is not None:
            path = _Path(t0, t1, step.y, step.dense_info)
            frozen, ends = without_derivatives((self, (t0, t1, y0, step.y, step.error)))
            crossing = frozen._search(without_derivatives(path))
            stop = update_if(
                crossing.is_found, lambda: self._locate(path, crossing), stop
            )
            report = report._replace(
                signal_error=frozen._signal_error(*ends),
                turns=crossing.turns.astype(t0.dtype),
                stops=stop.is_found.astype(t0.dtype),
            )
        return step._replace(error=report, state=MonitorState(step.state, stop))

    def _signal(self, clock: Scalar, y: Y) -> Scalar:
        return self.setup.signal(clock + self.shift, clock, y)  # pyright: ignore[reportReturnType]

    def _signal_error(self, t0: Scalar, t1: Scalar, y0: Y, y1: Y, error: Y) -> Scalar:
        """A level may lie far below `atol`, so `until` needs a control of its own."""
        end = self._signal(t1, y1)
        size = jnp.maximum(abs(self._signal(t0, y0)), abs(end))
        return jnp.nan_to_num(abs(end - self._signal(t1, subtract(y1, error))) / size)

    def _state_on(self, path: _Path, t: Scalar) -> Y:
        dense = self.interpolation_cls(t0=path.t0, t1=path.t1, **path.dense_info)
        return cast_like(dense.evaluate(t), path.y1)

    def _search(self, path: _Path) -> Crossing:
        def watch(clock: Scalar) -> Float[Array, " columns"]:
            y = self._state_on(path, clock)
            t = clock + self.shift
            return with_margins(lambda apply: self.setup.signal(t, clock, y, apply))  # pyright: ignore[reportArgumentType]

        return first_crossing(watch, path.t0, path.t1, block_size(path.y1))

    def _locate(self, path: _Path, crossing: Crossing) -> Stop:
        signal = lambda clock: self._signal(clock, self._state_on(path, clock))
        clock = with_derivative(signal, crossing)
        y = self._state_on(path, clock)
        return Stop(crossing.is_found, crossing.is_unclear, clock, y)
