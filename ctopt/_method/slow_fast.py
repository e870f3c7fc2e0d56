"""Slow and fast weights around any method."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from .._core.inputs import as_count, as_hyperparameter
from .._core.tree import dtype_of
from .._core.types import Count, FlagLike, Scalar, SolverState, Y
from .._flow.base import GradientFlow, Rest, check_can_be_moved
from .._problem.base import Problem
from .._recurrence.base import AbstractOptimizerStep
from .._recurrence.vector import Vector
from .._solver.base import Step, plain_step
from .._solver.expansion import (
    Expansion,
    Memory,
    StepContext,
    Symbols,
    VectorLike,
    Weight,
)
from .._solver.terms import Terms, forward_step
from .method import Method, MethodState, as_method


class _State(NamedTuple):
    """The inner method's state, without the position."""

    k: Count
    t0: Scalar
    rest: Rest
    solver_state: SolverState


class SlowFast(AbstractOptimizerStep):
    inner: Method
    inner_steps: int = eqx.field(static=True)
    weight: Weight = eqx.field(converter=as_hyperparameter)

    starts_from_problem: ClassVar[bool] = True

    def _blend[V: VectorLike](self, slow: V, fast: V) -> V:
        return slow + (fast - slow) * self.weight

    def _without_position(self, fast: MethodState) -> _State:
        _, rest = self.inner.flow.split(fast.y)
        return _State(fast.k, fast.t0, rest, fast.solver_state)

    def check_flow(self, flow: object) -> None:
        # Its steps are those of the inner method, so any other field would be ignored.
        if type(flow) is not GradientFlow:
            raise TypeError(
                f"Slow and fast weights cannot step {type(flow).__name__}. Give that "
                "flow to the inner method."
            )

    def schedules(self) -> Sequence[object]:
        return self.inner.stepper.schedules()

    def without_switches(self) -> Self:
        stepper = self.inner.stepper
        if stepper.without_switches() is stepper:
            return self
        inner = Method(self.inner.flow, stepper.without_switches())
        return dataclasses.replace(self, inner=inner)

    def with_inner(self, change: Callable[[Method], Method]) -> Self:
        inner = change(self.inner)
        return self if inner is self.inner else dataclasses.replace(self, inner=inner)

    def as_recurrence(self, symbols: Symbols) -> Expansion | None:
        inner = self.inner.stepper.as_recurrence(symbols)
        if inner is None or type(self.inner.flow) is not GradientFlow:
            return None

        def one_round[V: VectorLike](
            now: StepContext[V], x: V, memory: Memory
        ) -> tuple[V, Memory]:
            fast = x
            for j in range(self.inner_steps):
                k = self.inner_steps * now.k + j
                context = dataclasses.replace(now, k=k, first=now.first * (j == 0))
                fast, memory = inner.advance(context, fast, memory)
            return self._blend(x, fast), memory

        return Expansion(inner.blank_memory, one_round)

    def init(
        self, terms: Terms, t0: Scalar, t1: Scalar, y0: Y, args: Problem
    ) -> _State:
        dtype = dtype_of(y0)
        h = jnp.asarray(terms.contr(t0, t1), dtype)
        return self._without_position(
            self.inner.start(args, jnp.asarray(t0, dtype), h, y0)
        )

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
        fast = MethodState(
            k=solver_state.k,
            t0=solver_state.t0,
            step=jnp.asarray(forward_step(terms, t0, t1), dtype_of(y0)),
            y=self.inner.flow.join(y0, solver_state.rest),
            solver_state=solver_state.solver_state,
        )
        # The blend moved the position, so the first step may not trust its cache.
        fast = self.inner.advance(args, fast, made_jump=True)
        advance = lambda _, fast: self.inner.advance(args, fast)
        fast = jax.lax.fori_loop(1, self.inner_steps, advance, fast)
        slow = self._blend(Vector(y0), Vector(self.inner.flow.position(fast.y)))
        return plain_step(y0, slow.tree, self._without_position(fast))


def slow_fast(inner: Method, inner_steps: int = 5, weight: Weight = 0.5) -> Method:
    """Take some steps of a method, then move a part of the way there.

    This is Lookahead-SGD (Zhang et al. 2019) and `optax.lookahead`. One step is one
    such round, and the rows are the slow weights. Each inner step has its own batch.

    Args:
        inner: the method that moves the fast weights. It keeps its momentum.
        inner_steps: its steps in each round.
        weight: the part of the way that the slow weights move.

    Example:
        >>> method = ctopt.slow_fast(ctopt.gradient_descent(), 2, weight=0.5)
        >>> print(ctopt.iterate(method, lambda w: w**2 / 2, 1.0, 0.5, 1).w)
        0.625
    """
    check_can_be_moved(as_method(inner).flow, "`slow_fast`")
    solver = SlowFast(inner, as_count("inner_steps", inner_steps, 1), weight)
    return Method(GradientFlow(), solver, name=f"slow/fast {inner.label}")
