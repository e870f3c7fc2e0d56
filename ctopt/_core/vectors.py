"""Many leaves as one vector and back, in code that compiles quickly."""

import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from .tree import FEW_LEAVES, cast_floats, cast_like, dtype_of, shapes_of

type Vector = Float[Array, " n"]
type Shapes = tuple[tuple[int, ...], ...]


def _starts(shapes: Shapes) -> list[int]:
    return list(itertools.accumulate(map(math.prod, shapes[:-1]), initial=0))


def _split(shapes: Shapes, vector: Vector) -> list[Array]:
    pieces = jnp.split(vector, _starts(shapes)[1:])
    return [x.reshape(shape) for x, shape in zip(pieces, shapes, strict=True)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _split_by_offsets(shapes: Shapes, vector: Vector) -> list[Array]:
    """The same. With the offsets hidden, leaves of one size share a compiled kernel."""
    starts = jax.lax.optimization_barrier(list(map(np.uint32, _starts(shapes))))

    def cut(start: Array, shape: tuple[int, ...]) -> Array:
        return jax.lax.dynamic_slice(vector, [start], [math.prod(shape)]).reshape(shape)

    return list(map(cut, starts, shapes))


@_split_by_offsets.defjvp
def _(
    shapes: Shapes, primals: tuple[Vector], tangents: tuple[Vector]
) -> tuple[list[Array], list[Array]]:
    # In reverse a plain split is one concatenation, not a whole state for each leaf.
    return _split_by_offsets(shapes, *primals), _split(shapes, *tangents)


# Jitted, so that each is traced once for all the places that need it.
@functools.partial(jax.jit, static_argnums=0)
def cut_up(shapes: Shapes, vector: Vector) -> list[Array]:
    return (_split if len(shapes) <= FEW_LEAVES else _split_by_offsets)(shapes, vector)


@jax.jit
def joined(leaves: list[Array]) -> Vector:
    return jnp.concatenate(list(map(jnp.ravel, leaves)))


def as_vector(tree: PyTree[Array]) -> tuple[Vector, Callable[[Vector], PyTree[Array]]]:
    """Its entries, and the way back from them."""
    leaves, structure = jax.tree.flatten(tree)
    shapes = tuple(shapes_of(leaves))
    back = lambda vector: structure.unflatten(cast_like(cut_up(shapes, vector), leaves))
    return joined(cast_floats(leaves, dtype_of(leaves))), back
