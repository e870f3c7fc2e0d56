"""Control flow that stays cheap under `vmap` and can be differentiated both ways."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Int

from .tree import where
from .types import Count, Flag, FlagLike, Scalar

# The length of each of the nested scans in `bounded_while`.
_BRANCHING = 8

checkpoint = jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]


@custom_vmap
def any_member(flag: Flag) -> Flag:
    """Whether the flag holds for any member of the enclosing `vmap`s."""
    return flag


@any_member.def_vmap
def _(size: int, is_batched: list[bool], flags: Bool[Array, " n"]) -> tuple[Flag, bool]:
    return any_member(jnp.any(flags)), False


@custom_vmap
def share_at_maximum(count: Count) -> Scalar:
    """The share of the nearest `vmap`'s members that have the highest count."""
    return jnp.float32(1)


@share_at_maximum.def_vmap
def _(
    size: int, is_batched: list[bool], counts: Int[Array, " n"]
) -> tuple[Scalar, bool]:
    return jnp.mean(counts == counts.max(), dtype="float32"), False


def update_if[Carry](
    flag: FlagLike, update: Callable[[], Carry], current: Carry
) -> Carry:
    """`update()` if `flag` else `current`. It skips work that no member needs."""
    if isinstance(flag, bool):
        return update() if flag else current
    masked = lambda: where(flag, update(), current)
    return jax.lax.cond(any_member(flag), masked, lambda: current)


def bounded_while[Carry](
    condition: Callable[[Carry], Flag],
    body: Callable[[Carry], Carry],
    carry: Carry,
    limit: int | None,
) -> Carry:
    """A while loop, good for `limit` rounds or more, that has a reverse derivative.

    Nested scans skip finished blocks, so idle work and memory grow as log(limit).
    Without a limit it is JAX's own loop, which compiles faster and has no reverse mode.
    """
    if limit is None:
        return jax.lax.while_loop(condition, body, carry)

    def block(carry: Carry) -> Carry:
        if limit <= _BRANCHING:
            return where(condition(carry), body(carry), carry)
        return bounded_while(condition, body, carry, math.ceil(limit / _BRANCHING))

    @checkpoint
    def block_if_needed(carry: Carry, _: None) -> tuple[Carry, None]:
        is_needed = any_member(condition(carry))
        return jax.lax.cond(is_needed, block, lambda carry: carry, carry), None

    carry, _ = jax.lax.scan(block_if_needed, carry, length=min(limit, _BRANCHING))
    return carry
