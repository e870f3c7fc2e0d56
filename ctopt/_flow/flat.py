"""A flow whose state is one array, so that a step compiles as fast for any model."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Float

from .._core.faults import Check
from .._core.tree import shapes_of
from .._core.types import Flag, Params, Scalar, ScalarLike, Y
from .._problem.base import Problem
from .base import AbstractFlow

# A row for the position and one for the velocity, or else one for the whole state.
type Flat = Float[Array, "parts size"]
type _Shapes = tuple[tuple[int, ...], ...]

_FEW_LEAVES = 4


def _starts(shapes: _Shapes) -> list[int]:
    return list(itertools.accumulate(map(math.prod, shapes[:-1]), initial=0))


def _split(shapes: _Shapes, flat: Flat) -> list[Array]:
    return [
        piece.reshape(shape)
        for part in flat
        for piece, shape in zip(
            jnp.split(part, _starts(shapes)[1:]), shapes, strict=True
        )
    ]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _split_by_offsets(shapes: _Shapes, flat: Flat) -> list[Array]:
    """The same. With the offsets hidden, leaves of one size share a compiled kernel."""
    starts = jax.lax.optimization_barrier(list(map(jnp.uint32, _starts(shapes))))

    def cut(part: int, start: Array, shape: tuple[int, ...]) -> Array:
        corner = (jnp.uint32(part), start)
        return jax.lax.dynamic_slice(flat, corner, (1, math.prod(shape))).reshape(shape)

    places = itertools.product(range(len(flat)), zip(starts, shapes, strict=True))
    return [cut(part, *place) for part, place in places]


@_split_by_offsets.defjvp
def _(
    shapes: _Shapes, primals: tuple[Flat], tangents: tuple[Flat]
) -> tuple[list[Array], list[Array]]:
    # In reverse a plain split is one concatenation, not a whole state for each leaf.
    return _split_by_offsets(shapes, *primals), _split(shapes, *tangents)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """Where the leaves of a state lie in its flat form."""

    structure: PyTreeDef  # pyright: ignore[reportInvalidTypeForm]
    shapes: _Shapes  # Of the leaves of one part.
    # Both forms of each state that it has converted, by the id of the flat one.
    memory: dict[int, tuple[Flat, Y]] | None = dataclasses.field(
        default=None, compare=False
    )

    @classmethod
    def of(cls, y: Y, num_parts: int) -> Self:
        shapes = shapes_of(y)
        return cls(jax.tree.structure(y), tuple(shapes[: len(shapes) // num_parts]))

    def remembering(self) -> Self:
        """One that gives the very same leaves back, as a `Memoized` problem needs."""
        return dataclasses.replace(self, memory={})

    def ravel(self, y: Y) -> Flat:
        leaves = [jnp.ravel(leaf) for leaf in jax.tree.leaves(y)]
        flat = jnp.concatenate(leaves).reshape(len(leaves) // len(self.shapes), -1)
        if self.memory is not None:
            self.memory[id(flat)] = (flat, y)
        return flat

    def unravel(self, flat: Flat) -> Y:
        if self.memory is not None and id(flat) in self.memory:
            return self.memory[id(flat)][1]
        cut = _split if len(self.shapes) <= _FEW_LEAVES else _split_by_offsets
        y = self.structure.unflatten(cut(self.shapes, flat))
        if self.memory is not None:
            self.memory[id(flat)] = (flat, y)
        return y


class FlatFlow(AbstractFlow):
    """Only its state is flat. Positions and velocities keep the user's structure."""

    flow: AbstractFlow
    layout: Layout

    def __call__(self, t: ScalarLike, y: Flat, f: Problem, /) -> Flat:
        return self.layout.ravel(self.flow(t, self.layout.unravel(y), f))

    def init(
        self, t0: ScalarLike, w0: Params, f: Problem, v0: Params | None = None
    ) -> Flat:
        return self.layout.ravel(self.flow.init(t0, w0, f, v0))

    def position(self, y: Flat) -> Params:
        return self.flow.position(self.layout.unravel(y))

    def velocity(self, t: ScalarLike, y: Flat, f: Problem) -> Params:
        return self.flow.velocity(t, self.layout.unravel(y), f)

    def across(self, before: Scalar, after: Scalar, y: Flat, f: Problem) -> Flat:
        moved = self.flow.across(before, after, self.layout.unravel(y), f)
        return self.layout.ravel(moved)

    def within_step(self, t0: Scalar, t1: Scalar) -> "FlatFlow":
        flow = self.flow.within_step(t0, t1)
        return self if flow is self.flow else FlatFlow(flow, self.layout)

    def missed_change(self, t0: Scalar, t1: Scalar) -> Scalar | None:
        return self.flow.missed_change(t0, t1)

    def check(self, t0: Scalar, t1: Scalar, v0: Params | None) -> Sequence[Check]:
        return self.flow.check(t0, t1, v0)

    @property
    def is_inertial(self) -> bool:
        return self.flow.is_inertial

    def coefficients(self) -> Sequence[object]:
        return self.flow.coefficients()

    def is_singular(self, t: Scalar) -> Flag:
        return self.flow.is_singular(t)
