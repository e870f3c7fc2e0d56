"""What a step's error is held against.

A part of the state is the position or the velocity. Two tests must pass by default:

1. A part's largest error, against how far the part has travelled. No unit, origin or
   idle coordinate changes that.
2. Each coordinate of the position, more loosely, against its own size. So one that is
   tiny, as near a saddle, keeps its digits beside large ones.

With an `atol` there is the second test alone, in the usual form, on the whole state.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from .._core.tree import largest, subtract
from .._core.types import Flag, Scalar, Y
from .._flow.base import AbstractFlow, parts_of
from .flow_state import Tolerances

# A part that falls towards zero is followed down to this share of its travel. For the
# velocity it is larger, as the gradient's rounding keeps that from reaching zero.
SHARES_FOLLOWED = (3e-3, 1e-1)
_SHARE_AT_KINKS = 1e-1
# A coordinate's own test allows this many times `rtol`.
_OWN_ALLOWANCE = 3
_OWN_ALLOWANCE_IF_STIFF = 10
# One that decays may grow again, so it is followed down to this share of its peak. That
# costs an explicit solver little, and would cost a stiff one all its long steps.
_OWN_DEPTH = 1e-16
_OWN_DEPTH_IF_STIFF = 1e-2
_LOOSEST_OWN_RTOL = 1e-2
# The share of the position's relative rounding that the velocity is allowed.
_BLUR_SHARE = 0.3
# At rest ẇ = u − β∇f is noise, of so many roundings of u. By bytes per number.
_CANCELLATION = {4: 8, 8: 256}
# A coordinate whose error proves to be noise is then allowed this many times that.
_ABOVE_NOISE = 30


def _underflow(like: Array) -> float:
    """Below this size, a number's last digits are lost."""
    limits = jnp.finfo(like.dtype)
    return float(limits.tiny) / float(limits.eps)


class Scales(NamedTuple):
    travel: Float[Array, " parts"]  # The farthest that each has been from the start.
    floors: Y  # The error that each coordinate may have at zero.
    last_miss: Scalar  # The largest error that failed its own test in the last attempt.

    @classmethod
    def start(
        cls, flow: AbstractFlow, y: Y, slope: Y, tolerances: Tolerances
    ) -> "Scales":
        w, *rest = parts_of(flow, y)
        # A coordinate that starts flat at zero has no size of its own to go by.
        has_size = lambda *x: jnp.any(jnp.stack(x) != 0, axis=0)
        rates = parts_of(flow, slope)
        is_sized = jax.tree.map(has_size, w, *rates)
        none = jax.tree.map(jnp.zeros_like, rest)
        flags = jax.tree.structure(y).unflatten(jax.tree.leaves([is_sized, none]))

        def floor(flag: Array, like: Array) -> Array:
            own = jnp.where(flag.astype(bool), _underflow(like), jnp.inf).astype(
                like.dtype
            )
            return jnp.where(tolerances.has_atol, tolerances.atol, own)

        zero = jnp.zeros_like(tolerances.rtol)
        return cls(
            travel=jnp.stack([zero] * len(rates)),
            floors=jax.tree.map(floor, flags, y),
            last_miss=zero,
        )


class Move(NamedTuple):
    """One attempt at a step, in a run that began at `origin`."""

    origin: Y
    y0: Y
    y1: Y
    error: Y


class Measure(NamedTuple):
    error: Scalar  # In units of the tolerance.
    kept: Scales  # If the step is kept,
    retried: Scales  # and if it is not.


def _sizes(y0: PyTree[Array], y1: PyTree[Array]) -> PyTree[Array]:
    return jax.tree.map(lambda a, b: jnp.maximum(abs(a), abs(b)), y0, y1)


def _ratio(error: Array, allowed: Array) -> Array:
    return jnp.where(error == 0, 0, abs(error) / allowed)


def _size_of_movers(part: Move) -> Scalar:
    """A coordinate that has not moved says nothing of the scale, however large."""
    if_moved = lambda size, a, b: jnp.where(a == b, 0, size)
    sizes = _sizes(part.y0, part.y1)
    return largest(jax.tree.map(if_moved, sizes, part.y1, part.origin))


def _visible_error(part: Move, eps: float) -> Scalar:
    """The largest that is not lost in its coordinate's rounding."""
    visible = lambda error, y: jnp.where(abs(error) <= eps * abs(y), 0, error)
    return largest(jax.tree.map(visible, part.error, part.y0))


def _part_error(
    parts: Sequence[Move], travel: Array, h: Scalar, rtol: Scalar, least_share: Scalar
) -> Scalar:
    eps = float(jnp.finfo(rtol.dtype).eps)
    sizes = jnp.stack(list(map(_size_of_movers, parts)))
    shares = jnp.array(SHARES_FOLLOWED[: len(parts)], rtol.dtype)
    scales = jnp.minimum(sizes + jnp.maximum(shares, least_share) * travel, travel)
    rounding = eps * sizes + _underflow(rtol)
    if len(parts) == 2:
        # The rounding of each of the two limits the accuracy of the other.
        blur = jnp.where(travel[0] > 0, eps * sizes[0] / travel[0], 1)
        rounding += jnp.stack(
            [
                _CANCELLATION[rtol.dtype.itemsize] * eps * h * sizes[1],
                _BLUR_SHARE * blur * travel[1],
            ]
        )
    errors = jnp.stack([_visible_error(part, eps) for part in parts])
    return _ratio(errors, rtol * scales + rounding).max()


class Conditions(NamedTuple):
    """What the controller knows of an attempt."""

    h: Scalar
    last_h: Scalar
    slack: Scalar
    is_kinked: Flag
    is_stiff: bool


def measure(
    flow: AbstractFlow, move: Move, old: Scales, tolerances: Tolerances, now: Conditions
) -> Measure:
    h, last_h, slack, is_kinked, is_stiff = now
    rtol = slack * tolerances.rtol
    parts = [Move(*x) for x in zip(*(parts_of(flow, y) for y in move), strict=True)]
    distances = [largest(subtract(part.y1, part.origin)) for part in parts]
    travel = jnp.maximum(old.travel, jnp.stack(distances))
    # A path that slides along a kink at zero is held back by the share alone.
    least_share = jnp.where(slack > 1, 1, jnp.where(is_kinked, _SHARE_AT_KINKS, 0))
    part_error = _part_error(parts, travel, h, rtol, least_share.astype(rtol.dtype))

    has_atol = tolerances.has_atol
    allowance = _OWN_ALLOWANCE_IF_STIFF if is_stiff else _OWN_ALLOWANCE
    own_rtol = jnp.maximum(jnp.minimum(allowance * rtol, _LOOSEST_OWN_RTOL), rtol)
    own_rtol = jnp.where(has_atol, rtol, own_rtol)
    sizes = _sizes(move.y0, move.y1)
    own = lambda error, floor, size: _ratio(error, floor + own_rtol * size)
    ratios = jax.tree.map(own, move.error, old.floors, sizes)
    misses = jax.tree.map(lambda e, r: jnp.where(r > 1, abs(e), 0), move.error, ratios)
    miss = largest(misses)
    is_noise = (
        ~has_atol & is_rough(miss, old.last_miss, h / last_h) & (old.last_miss > 0)
    )

    depth = jnp.where(
        has_atol, 0, (_OWN_DEPTH_IF_STIFF if is_stiff else _OWN_DEPTH) * own_rtol
    )
    margin = jnp.where(is_noise & jnp.isfinite(miss), _ABOVE_NOISE, 0).astype(
        rtol.dtype
    )
    raised = lambda factor, by: jax.tree.map(
        lambda floor, x: jnp.fmax(floor, factor * x), old.floors, by
    )
    return Measure(
        error=jnp.maximum(largest(ratios), jnp.where(has_atol, 0, part_error)),
        kept=Scales(travel, raised(depth, sizes), last_miss=jnp.zeros_like(miss)),
        retried=Scales(old.travel, raised(margin, misses), last_miss=miss),
    )


def is_rough(error: Scalar, last_error: Scalar, shrink: Scalar) -> Flag:
    """Whether a shorter step failed to cut the error, as at kinks and in noise."""
    return error > last_error * shrink * jnp.sqrt(shrink)
