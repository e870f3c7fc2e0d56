"""A small matrix that stands for a large linear map."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .tree import full_precision
from .types import Count
from .vectors import Vector

type LinearMap = Callable[[Vector], Vector]

_LARGEST_SIZE = 24
# What is left of a vector is new only if it is this many roundings long.
_ABOVE_ROUNDING = 100


class Projection(NamedTuple):
    """The map takes `basis[:-1].T @ x` to `basis.T @ matrix @ x`."""

    basis: Float[Array, "size+1 n"]
    matrix: Float[Array, "size+1 size"]


def krylov_size(n: int) -> int:
    """How often `arnoldi` applies a map of n numbers."""
    return min(_LARGEST_SIZE, n)


def arnoldi(apply: LinearMap, start: Vector) -> Projection:
    """The map on the span of `start` and its images."""
    size = krylov_size(start.size)
    least = _ABOVE_ROUNDING * float(jnp.finfo(start.dtype).eps)

    def extend(basis: Array, j: Count) -> tuple[Array, Array]:
        image = apply(basis[j])
        column = basis @ image
        rest = image - column @ basis
        rest -= (basis @ rest) @ basis
        length = jnp.linalg.norm(rest)
        unit = jnp.where(length > least * jnp.linalg.norm(image), rest / length, 0)
        return basis.at[j + 1].set(unit), column.at[j + 1].set(length)

    blank = jnp.zeros((size + 1, start.size), start.dtype)
    basis = blank.at[0].set(jnp.nan_to_num(start / jnp.linalg.norm(start)))
    with full_precision():
        basis, columns = jax.lax.scan(extend, basis, jnp.arange(size))
    return Projection(basis, columns.T)
