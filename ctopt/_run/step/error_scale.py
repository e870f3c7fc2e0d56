"""What a step's error is held against.

A part of the state is the position or the velocity. Two tests must pass by default:

1. A part's largest error, against how far the part has travelled. No unit, origin or
   idle coordinate changes that.
2. Each coordinate of the position, more loosely, against its own size, or a few times
   its own way if that is less. So one that is tiny, as near a saddle, keeps its digits
   beside large ones, and so does one that moves little.

With an `atol` there is the second test alone, in the usual form, on the whole state.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from ..._core.tree import shapes_of, subtract, where
from ..._core.types import Flag, Scalar, Y
from ..._flow.base import AbstractFlow
from ..._flow.parts import from_parts, part_sizes, parts_of
from ..flow_state import DEEPEST_DECAY, Tolerances

# A part that falls towards zero is followed down to this share of its travel. For the
# velocity it is larger, as the gradient's rounding keeps that from reaching zero.
SHARES_FOLLOWED = (3e-3, 1e-1)
_SHARE_AT_KINKS = 1e-1
# A coordinate's own test allows this many times `rtol`.
_OWN_ALLOWANCE = 3
_OWN_ALLOWANCE_IF_STIFF = 10
# Its size counts for at most so many times its way.
_WAYS = 3
# One that decays may grow again, so it is followed to `DEEPEST_DECAY` of its peak.
# That would cost a stiff solver all its long steps, so there it is this share.
_OWN_DEPTH_IF_STIFF = 1e-2
# But if the whole position falls below this share of its travel, all floors fall with
# it, down to `DEEPEST_DECAY`. That takes no more steps than its slowest mode needs.
_TOWARDS_ZERO = 3e-2
_LOOSEST_OWN_RTOL = 1e-2
# The share of the position's relative rounding that the velocity is allowed.
_BLUR_SHARE = 0.3
# At rest ẇ = u − β∇f is noise, of so many roundings of u. By bytes per number.
_CANCELLATION = {4: 8, 8: 256}
# A coordinate whose error proves to be noise is then allowed this many times that.
_ABOVE_NOISE = 30
_CREEP = 30
CHATTER = 0.1  # The coarseness of a step that is mostly error.
# A step with this relative error in a coordinate loses its digits. With that one, any
# growth is the solver's own.
_LOST = 1e-3
_UNSTABLE = 1e-1


def _underflow(like: Array) -> float:
    """Below this size, a number's last digits are lost."""
    limits = jnp.finfo(like.dtype)
    return float(limits.tiny) / float(limits.eps)


def _infinite(like: Array) -> Array:
    return jnp.full_like(like, jnp.inf)


class Scales(NamedTuple):
    travel: Float[Array, " parts"]  # The farthest that each has been from the start.
    depth: Scalar  # The share of its travel to which the position has fallen.
    floors: Y  # The error that each coordinate may have at zero.
    troughs: Y  # The least size of each since it lost its digits, if it has.
    last_miss: Scalar  # The largest error that failed its own test in the last attempt.

    @classmethod
    def start(
        cls, flow: AbstractFlow, y: Y, slope: Y, tolerances: Tolerances
    ) -> "Scales":
        w, *rest = parts_of(flow, y)
        rates = parts_of(flow, slope)

        def own_floor(*values: Array) -> Array:
            # A coordinate that starts flat at zero has no size of its own to go by.
            has_size = jnp.any(jnp.stack(values) != 0, axis=0)
            like = values[0]
            return jnp.where(has_size, _underflow(like), jnp.inf).astype(like.dtype)

        untested = jax.tree.map(_infinite, rest)
        floors = from_parts(flow, [jax.tree.map(own_floor, w, *rates), *untested], y)
        or_atol = lambda floor: jnp.where(tolerances.has_atol, tolerances.atol, floor)
        zero = jnp.zeros_like(tolerances.rtol)
        return cls(
            travel=jnp.stack([zero] * len(rates)),
            depth=zero + _TOWARDS_ZERO,
            floors=jax.tree.map(or_atol, floors),
            troughs=jax.tree.map(_infinite, y),
            last_miss=zero,
        )

    def with_troughs(self, flow: AbstractFlow, earlier: PyTree[Array]) -> "Scales":
        """With those of the position from an earlier call, flat or not."""
        like, *other_troughs = parts_of(flow, self.troughs)
        floors, *other_floors = parts_of(flow, self.floors)
        if shapes_of(earlier) == shapes_of(like):
            troughs = jax.tree.structure(like).unflatten(jax.tree.leaves(earlier))
        else:
            troughs = ravel_pytree(like)[1](ravel_pytree(earlier)[0])
        # One that has underflowed did not start flat.
        tested = lambda floor, x: jnp.where(
            x == 0, jnp.minimum(floor, _underflow(x)), floor
        )
        floors = jax.tree.map(tested, floors, troughs)
        return self._replace(
            floors=from_parts(flow, [floors, *other_floors], self.floors),
            troughs=from_parts(flow, [troughs, *other_troughs], self.troughs),
        )


class Move(NamedTuple):
    """One attempt at a step, in a run that began at `origin`."""

    origin: Y
    y0: Y
    y1: Y
    error: Y


class Conditions(NamedTuple):
    """What the controller knows of an attempt."""

    h: Scalar
    last_h: Scalar
    slack: Scalar
    is_kinked: Flag
    is_stiff: bool
    follows_decay: bool  # All the way to underflow.


class Measure(NamedTuple):
    error: Scalar  # In units of the tolerance.
    is_creeping: Flag  # Whether the position moved by no more than a few roundings.
    coarseness: Scalar  # Its error as a share of its move.
    kept: Scales  # If the step is kept,
    retried: Scales  # and if it is not.


def _ratio(error: Array, allowed: Array) -> Array:
    return jnp.where(error == 0, 0, abs(error) / allowed)


def _allowed_by_part(
    sizes: Float[Array, " parts"],
    travel: Float[Array, " parts"],
    rtol: Scalar,
    now: Conditions,
) -> Float[Array, " parts"]:
    eps = float(jnp.finfo(rtol.dtype).eps)
    # A path that slides along a kink at zero is held back by the share alone.
    least = jnp.where(now.slack > 1, 1, jnp.where(now.is_kinked, _SHARE_AT_KINKS, 0))
    usual = jnp.array(SHARES_FOLLOWED[: len(sizes)], rtol.dtype)
    shares = jnp.maximum(usual, least.astype(rtol.dtype))
    scales = jnp.minimum(sizes + shares * travel, travel)
    allowed = rtol * scales + now.slack * eps * sizes + _underflow(rtol)
    if len(sizes) == 1:
        return allowed
    # The rounding of each of the two limits the accuracy of the other.
    cancellation = _CANCELLATION[rtol.dtype.itemsize] * eps * now.h * sizes[1]
    blur = jnp.where(travel[0] > 0, eps * sizes[0] / travel[0], 1)
    return allowed + jnp.stack([cancellation, _BLUR_SHARE * blur * travel[1]])


def _own_rtol(rtol: Scalar, tolerances: Tolerances, now: Conditions) -> Scalar:
    allowance = _OWN_ALLOWANCE_IF_STIFF if now.is_stiff else _OWN_ALLOWANCE
    loosened = jnp.maximum(jnp.minimum(allowance * rtol, _LOOSEST_OWN_RTOL), rtol)
    return jnp.where(tolerances.has_atol, rtol, loosened)


def _share_of_peak(now: Conditions) -> float:
    if now.follows_decay:
        return 0.0
    return _OWN_DEPTH_IF_STIFF if now.is_stiff else DEEPEST_DECAY


def lost_below(rtol: Scalar, is_stiff: bool) -> Scalar:
    """The share of its peak under which a coordinate may have lost its digits."""
    if is_stiff:
        return _OWN_DEPTH_IF_STIFF * _OWN_ALLOWANCE_IF_STIFF * rtol / _LOST
    return DEEPEST_DECAY * _OWN_ALLOWANCE * rtol / _LOST


def _way_come(origin: Array, y0: Array, y1: Array) -> Array:
    return jnp.maximum(abs(y0 - origin), abs(y1 - origin))


def _raised(floors: Y, factor: Scalar, by: Y) -> Y:
    return jax.tree.map(lambda floor, x: jnp.fmax(floor, factor * x), floors, by)


def _trough(own_rtol: Scalar, old: Array, error: Array, size: Array) -> Array:
    # What a loose tolerance allows anyway is no loss.
    is_lost = (abs(error) > jnp.maximum(_LOST, 2 * own_rtol) * size) | jnp.isfinite(old)
    lowest = jnp.where(is_lost, jnp.minimum(old, size), old)
    return jnp.where(abs(error) > _UNSTABLE * size, size, lowest)


def _after_fall(old: Scales, share: Scalar, stays: Flag) -> tuple[Scalar, Y]:
    """The depth and the floors, once the position is at this share of its travel."""
    depth = jnp.fmin(jnp.maximum(share, DEEPEST_DECAY), _TOWARDS_ZERO)
    fall = jnp.where(stays, 1, jnp.minimum(depth / old.depth, 1))
    lowered = lambda floor: jnp.minimum(floor, fall * floor + _underflow(floor))
    return depth, jax.tree.map(lowered, old.floors)


def measure(
    flow: AbstractFlow, move: Move, old: Scales, tolerances: Tolerances, now: Conditions
) -> Measure:
    has_atol = tolerances.has_atol
    rtol = now.slack * tolerances.rtol
    own_rtol = _own_rtol(rtol, tolerances, now)
    eps = float(jnp.finfo(rtol.dtype).eps)

    sizes = jax.tree.map(lambda a, b: jnp.maximum(abs(a), abs(b)), move.y0, move.y1)
    shifts = subtract(move.y1, move.origin)
    # A coordinate that has not moved says nothing of the scale, however large.
    if_moved = lambda size, shift: jnp.where(shift == 0, 0, size)
    if_visible = lambda error, y: jnp.where(abs(error) <= eps * abs(y), 0, error)
    own = lambda error, floor, size: _ratio(error, floor + own_rtol * size)
    # Far from the origin, a coordinate's size says nothing of its motion.
    ways = jax.tree.map(_way_come, move.origin, move.y0, move.y1)
    capped = lambda size, way: jnp.minimum(size, _WAYS * way + eps / own_rtol * size)
    own_sizes = where(has_atol, sizes, jax.tree.map(capped, sizes, ways))
    ratios = jax.tree.map(own, move.error, old.floors, own_sizes)
    misses = jax.tree.map(lambda e, r: jnp.where(r > 1, abs(e), 0), move.error, ratios)
    strides, distances, sizes_of_movers, errors, own_errors, part_misses = part_sizes(
        flow,
        subtract(move.y1, move.y0),
        shifts,
        jax.tree.map(if_moved, sizes, shifts),
        jax.tree.map(if_visible, move.error, move.y0),
        ratios,
        misses,
    )
    travel = jnp.maximum(old.travel, distances)
    by_part = _ratio(errors, _allowed_by_part(sizes_of_movers, travel, rtol, now))

    miss = part_misses.max()
    is_noise = is_rough(miss, old.last_miss, now.h / now.last_h) & (old.last_miss > 0)
    is_noise &= ~has_atol & jnp.isfinite(miss)
    margin = jnp.where(is_noise, _ABOVE_NOISE, 0).astype(rtol.dtype)
    of_peak = jnp.where(has_atol, 0, _share_of_peak(now) * own_rtol)
    coarseness = _ratio(errors, strides).max()
    depth, floors = old.depth, old.floors
    if now.is_stiff:
        share = sizes_of_movers[0] / travel[0]
        depth, floors = _after_fall(old, share, stays=has_atol | (coarseness > CHATTER))
    return Measure(
        error=jnp.maximum(own_errors, jnp.where(has_atol, 0, by_part)).max(),
        is_creeping=strides[0] <= _CREEP * eps * sizes_of_movers[0],
        coarseness=coarseness,
        kept=Scales(
            travel=travel,
            depth=depth,
            floors=_raised(floors, of_peak, own_sizes),
            troughs=jax.tree.map(
                functools.partial(_trough, own_rtol), old.troughs, move.error, sizes
            ),
            last_miss=jnp.zeros_like(miss),
        ),
        retried=old._replace(
            floors=_raised(old.floors, margin, misses), last_miss=miss
        ),
    )


def is_rough(error: Scalar, last_error: Scalar, shrink: Scalar) -> Flag:
    """Whether a shorter step failed to cut the error, as at kinks and in noise."""
    return error > last_error * shrink * jnp.sqrt(shrink)
