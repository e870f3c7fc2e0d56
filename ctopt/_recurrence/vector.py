"""A pytree with `+`, `-` and scaling, so that recurrences read as on paper."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core.tree import add, cast_floats, cast_like, combine, dtype_of, subtract
from .._core.types import Params
from .._solver.expansion import VectorLike, Weight


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Vector:
    tree: Params

    __array_ufunc__: ClassVar[None] = None  # NumPy scalars must defer to `__rmul__`.

    def __add__(self, other: "Vector") -> "Vector":
        return Vector(add(self.tree, other.tree))

    def __radd__(self, other: int) -> "Vector":
        # `sum` starts from the integer 0.
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __sub__(self, other: "Vector") -> "Vector":
        return Vector(subtract(self.tree, other.tree))

    def __mul__(self, weight: Weight) -> "Vector":
        if isinstance(weight, Vector) or jnp.ndim(weight) != 0:
            return NotImplemented
        return Vector(combine((weight, self.tree)))

    __rmul__ = __mul__

    def __truediv__(self, weight: Weight) -> "Vector":
        return self * (1 / weight)

    def __neg__(self) -> "Vector":
        return self * -1

    def map(
        self, function: Callable[..., tuple[Array, ...]], *others: "Vector"
    ) -> tuple["Vector", ...]:
        """Apply a function from arrays to a tuple of arrays, to each leaf."""
        # In the dtype of the coefficients, which is wider than a bfloat16 leaf.
        vectors = cast_floats((self, *others), dtype_of(self))
        results = map(function, *map(jax.tree.leaves, vectors))
        structure = jax.tree.structure(self)
        columns = zip(*results, strict=True)
        return tuple(cast_like(structure.unflatten(column), self) for column in columns)


def computed_once[V: VectorLike](x: V) -> V:
    """XLA would work out a cheap vector at each use, and copy its inputs to do so."""
    return cast(V, jax.lax.optimization_barrier(x) if isinstance(x, Vector) else x)


def travel[V: VectorLike](start: V, offset: V) -> tuple[V, V]:
    """`start + offset`, and the offset in the form that the memory should keep.

    On arrays that form lets XLA update both in place. On symbols it is a difference of
    the two points, so that an equation reads in X alone.
    """
    end = start + offset
    return end, offset if isinstance(start, Vector) else end - start
