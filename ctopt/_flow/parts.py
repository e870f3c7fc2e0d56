"""The parts of a state: position and velocity, whose units differ, or the whole."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from .._core.tree import dot, largest
from .._core.types import Y
from .base import AbstractFlow
from .flat import FlatFlow


def parts_of(flow: object, y: Y) -> list[PyTree[Array]]:
    if isinstance(flow, FlatFlow):
        return list(y)
    is_inertial = isinstance(flow, AbstractFlow) and flow.is_inertial
    is_pair = is_inertial and flow.holds_position  # pyright: ignore[reportAttributeAccessIssue]
    if is_pair and jax.tree.structure(y[0]) == jax.tree.structure(y[1]):
        return list(y)
    return [y]


def from_parts(flow: object, parts: list[PyTree[Array]], like: Y) -> Y:
    if isinstance(flow, FlatFlow):
        return jnp.stack(parts)
    return jax.tree.structure(like).unflatten(jax.tree.leaves(parts))


def on_users_form(flow: object, function: Callable[[Y], Y], y: Y) -> Y:
    """Apply a function that treats each of the user's arrays apart."""
    if isinstance(flow, FlatFlow):
        return flow.layout.ravel(function(flow.layout.unravel(y)))
    return function(y)


# On a small state each reduction costs more than its numbers do, so these take several.
def part_sizes(flow: object, *ys: Y) -> Float[Array, "states parts"]:
    """The largest magnitude in each part of each state."""
    if isinstance(flow, FlatFlow):
        return abs(jnp.stack(ys)).max(axis=-1)
    return jnp.array([list(map(largest, parts_of(flow, y))) for y in ys])


def part_dots(flow: object, *pairs: tuple[Y, Y]) -> Float[Array, "pairs parts"]:
    if isinstance(flow, FlatFlow):
        return jnp.stack([a * b for a, b in pairs]).sum(axis=-1)
    by_part = lambda a, b: list(map(dot, parts_of(flow, a), parts_of(flow, b)))
    return jnp.array([by_part(*pair) for pair in pairs])


def divided_by_part(flow: object, y: Y, divisors: Float[Array, " parts"]) -> Y:
    if isinstance(flow, FlatFlow):
        return y / divisors[:, None]
    divide = lambda part, divisor: jax.tree.map(lambda x: x / divisor, part)
    return from_parts(flow, list(map(divide, parts_of(flow, y), divisors)), y)
