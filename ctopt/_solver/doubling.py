"""An error estimate for any solver, from two half steps beside a whole one.

Diffrax's `HalfSolver` takes the same steps. But its values inside a step belong to the
whole step, which would misplace events, and it drops that step's count of work.
"""

from typing import ClassVar, NamedTuple, Self

import diffrax
import equinox as eqx
import jax.numpy as jnp

from .._core.tree import combine, subtract
from .._core.types import Count, FlagLike, Scalar, SolverState, Y
from .._problem.base import Problem
from .base import AbstractSolver, Step
from .terms import Terms


class _Parabola(diffrax.AbstractLocalInterpolation):
    t0: Scalar
    t1: Scalar
    y0: Y
    middle: Y
    y1: Y

    def evaluate(self, t0: Scalar, t1: Scalar | None = None, left: bool = True) -> Y:
        if t1 is not None:
            return subtract(self.evaluate(t1), self.evaluate(t0))
        span = self.t1 - self.t0
        s = (t0 - self.t0) / jnp.where(span == 0, 1, span)
        return combine(
            ((1 - s) * (1 - 2 * s), self.y0),
            (4 * s * (1 - s), self.middle),
            (s * (2 * s - 1), self.y1),
        )


class _State(NamedTuple):
    inner: SolverState
    discarded_work: Count | None  # That of the whole steps, if the solver counts it.


class StepDoubling(AbstractSolver, diffrax.AbstractAdaptiveSolver):
    solver: AbstractSolver
    counts_work: bool = eqx.field(default=True, static=True)

    interpolation_cls: ClassVar = _Parabola
    has_dense_output: ClassVar[bool] = False

    @property
    def is_implicit(self) -> bool:
        return self.solver.is_implicit

    @property
    def splits_flow(self) -> bool:
        return self.solver.splits_flow

    @property
    def follows_jumps(self) -> bool:
        return self.solver.follows_jumps

    def order(self, terms: Terms) -> int | None:
        return self.solver.order(terms)

    def error_order(self, terms: Terms) -> int | None:
        order = self.order(terms)
        return None if order is None else order + 1

    def check_flow(self, flow: object) -> None:
        self.solver.check_flow(flow)

    def with_tolerances(self, rtol: Scalar, atol: Scalar) -> Self:
        return type(self)(self.solver.with_tolerances(rtol, atol), self.counts_work)

    def for_optax(self) -> AbstractSolver:
        # Stored Optax states hold the inner solver's state alone.
        return StepDoubling(self.solver, counts_work=False)

    def work(self, state: _State) -> Count | None:
        kept = self.solver.work(state.inner)
        if kept is None or state.discarded_work is None:
            return None
        return kept + state.discarded_work

    def init(
        self, terms: Terms, t0: Scalar, t1: Scalar, y0: Y, args: Problem
    ) -> _State:
        inner = self.solver.init(terms, t0, t1, y0, args)
        counts = self.counts_work and self.solver.work(inner) is not None
        return _State(inner, discarded_work=jnp.int32(0) if counts else None)

    def step(
        self,
        terms: Terms,
        t0: Scalar,
        t1: Scalar,
        y0: Y,
        args: Problem,
        solver_state: _State,
        made_jump: FlagLike,
    ) -> Step:
        take = lambda *arguments: Step(*self.solver.step(terms, *arguments))
        before = solver_state.inner
        middle = t0 + 0.5 * (t1 - t0)
        first = take(t0, middle, y0, args, before, made_jump)
        second = take(middle, t1, first.y, args, first.state, False)
        whole = take(t0, t1, y0, args, before, made_jump)

        discarded = solver_state.discarded_work
        if discarded is not None:
            discarded += self.solver.work(whole.state) - self.solver.work(before)  # pyright: ignore[reportOptionalOperand, reportOperatorIssue]
        result = whole.result
        for half in second, first:
            if half.result is not diffrax.RESULTS.successful:
                is_okay = diffrax.is_okay(half.result)
                result = diffrax.RESULTS.where(is_okay, result, half.result)
        return Step(
            y=second.y,
            error=subtract(second.y, whole.y),
            dense_info={"y0": y0, "middle": first.y, "y1": second.y},
            state=_State(inner=second.state, discarded_work=discarded),
            result=result,
        )
