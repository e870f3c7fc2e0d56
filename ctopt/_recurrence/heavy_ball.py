"""Polyak's momentum."""

from collections.abc import Sequence
from typing import Self

import equinox as eqx

from .._solver.expansion import StepContext, Symbols, VectorLike
from .base import AbstractRecurrence
from .momentum import Momentum, as_momentum, momentum_at, momentum_on_symbols
from .vector import travel


class HeavyBall(AbstractRecurrence):
    """Its memory is the last displacement."""

    momentum: Momentum = eqx.field(converter=as_momentum)

    def schedules(self) -> Sequence[Momentum]:
        return (self.momentum,)

    def on_symbols(self, symbols: Symbols) -> Self:
        return type(self)(momentum_on_symbols(self.momentum, symbols))

    def blank_memory[V: VectorLike](self, x: V) -> V:
        return 0 * x

    def advance[V: VectorLike](
        self, now: StepContext[V], x: V, memory: V
    ) -> tuple[V, V]:
        # The first step has no displacement, so a momentum 1 − 3/k is spared k = 0.
        momentum = momentum_at(self.momentum, now.k + now.first, now.step)
        return travel(x, momentum * memory - now.step * now.grad(x))
