"""Notice a step that leaps a narrow feature of the field, which no stage landed in.

The field's gates are read at the step's two ends, and on the straight line between
them: in its middle, and where it crosses its first and last centre.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._core.equations import (
    all_equations,
    is_outside_jax,
)
from ..._core.tree import any_entry, combine, largest, row, subtract
from ..._core.types import Flag, Scalar, Y
from .gates import Gates, read_gates

# What goes into a smooth gate may change by at most this factor in a step.
_ABRUPT = 3
# A gate sways if it changes by this share, in a move of that share of `_ROUNDINGS`.
_SWAY = 0.03
_LEAST_SWAY = 0.1
# Two thresholds within so many roundings are one, and a divisor within as many is 0.
_ROUNDINGS = 100
# A step that is cut keeps at most this share, so that retries make progress.
_LONGEST_CUT = 0.9
_CUT_IF_ABRUPT = 0.4


class ClearShares(NamedTuple):
    """The share of a step that stops short of a feature or inside it, or else 1."""

    of_gates: Scalar
    of_norms: Scalar
    of_sway: Scalar  # For a coarse step, which must hardly move a gate.


def _cut_if(flags: list[Array], like: Scalar) -> Scalar:
    return jnp.where(any_entry(flags), _CUT_IF_ABRUPT, jnp.ones_like(like))


def _crossing(before: Array, after: Array) -> Array:
    """At which fraction of the way each entry passes zero, or NaN."""
    return jnp.where((before > 0) != (after > 0), before / (before - after), jnp.nan)


def _joined(arrays: Sequence[Array], like: Scalar) -> Float[Array, " entries"]:
    return jnp.concatenate([x.ravel().astype(like.dtype) for x in arrays])


def _between_thresholds(first: Gates, last: Gates, blur: Scalar) -> list[Array]:
    """The middle, for each entry that passes two thresholds, as in a `clip`."""
    by_shape = defaultdict(list)
    for source, levels in first.levels.items():
        for before, after in zip(levels, last.levels[source], strict=True):
            crossing = _crossing(before, after).astype(blur.dtype)
            by_shape[source, before.shape[1:]].append(crossing)
    middles = []
    for crossings in map(jnp.concatenate, by_shape.values()):
        if len(crossings) > 1:
            entry = jnp.nanmin(crossings, axis=0)
            is_later = crossings > (entry + blur)[None]
            leaving = jnp.where(is_later, crossings, jnp.inf).min(axis=0)
            middles.append((entry + leaving) / 2)
    return middles


def _least_size(first: Array, inside: Array, last: Array) -> Array:
    """Over the probes, and on the parabola through the first, which is the middle.

    Under a bell that parabola is exact, however many wells there are.
    """
    bend = 2 * (first + last) - 4 * inside[0]
    slope = last - first - bend
    at = jnp.clip(jnp.nan_to_num(-slope / (2 * bend)), 0, 1)
    vertex = first + at * (slope + at * bend)
    values = jnp.concatenate([inside, jnp.stack([first, vertex, last])])
    has_zero = (jnp.nanmin(values, axis=0) < 0) & (jnp.nanmax(values, axis=0) > 0)
    return jnp.where(has_zero, 0, jnp.nanmin(abs(values), axis=0))


def _leaps_gate(before: Array, inside: Array, after: Array) -> Array:
    """Whether a smooth gate acts far more at one point of the step than at an end."""
    least = jnp.maximum(_least_size(before, inside, after), 1)
    return _ABRUPT * least < jnp.maximum(abs(before), abs(after))


def _leaps_peak(before: Array, inside: Array, after: Array) -> Array:
    """The same of a divisor. A pole is no peak: shorter steps would only land on it."""
    rounding = _ROUNDINGS * float(jnp.finfo(before.dtype).eps)
    most = jnp.maximum(abs(before), abs(after))
    probed = jnp.nanmin(abs(inside), axis=0) / most
    fitted = _least_size(before, inside, after) / most
    is_probed = (rounding**2 < probed) & (_ABRUPT * probed < 1)
    return is_probed | ((rounding < fitted) & (_ABRUPT * fitted < 1))


def _leaps_sigmoid(before: Array, after: Array) -> Array:
    is_near = (before * after < 0) | (jnp.minimum(abs(before), abs(after)) < 1)
    return is_near & (abs(after - before) > 2 * _ABRUPT)


def _sways(first: Gates, last: Gates) -> list[Array]:
    sways = lambda least: lambda a, b: abs(b - a) > _SWAY * jnp.maximum(abs(a), least)
    return [
        *map(sways(1), first.arguments, last.arguments),
        *map(sways(0), first.divisors, last.divisors),
    ]


def _flips(first: Gates, inside: Gates, last: Gates) -> Flag:
    """Whether a choice inside the step differs from that at both its ends."""
    flips = lambda a, x, b: (jnp.sign(a) * x < 0) & (jnp.sign(b) * x < 0)
    return any_entry(jax.tree.map(flips, first.levels, inside.levels, last.levels))


def clear_shares(field: Callable[[Y], Y], y0: Y, y1: Y) -> ClearShares | None:
    """None if the field has no narrow features."""
    jaxpr = jax.make_jaxpr(field)(y0)
    if any(map(is_outside_jax, all_equations(jaxpr.eqns))):
        return None
    read = lambda y: read_gates(jaxpr, y)
    first = read(y0)
    has_pairs = any(sum(map(len, x)) > 1 for x in first.levels.values())
    if not (has_pairs or first.centres or first.activations):
        return None
    last = read(y1)
    change = subtract(y1, y0)
    moved = jax.tree.map(lambda y, change: jnp.where(change == 0, 0, y), y0, change)
    length = largest(change)
    rounding = _ROUNDINGS * float(jnp.finfo(length.dtype).eps)
    blur = rounding * (1 + largest(moved) / length)  # As a share of the step.
    shares = [jnp.ones_like(blur), *_between_thresholds(first, last, blur)]
    leaps = list(map(_leaps_sigmoid, first.activations, last.activations))
    peaks = []
    sways = []
    if first.centres:
        crossings = _crossing(*(_joined(x.centres, blur) for x in (first, last)))
        middle = jnp.full_like(blur, 0.5)
        probes = jnp.stack([middle, jnp.nanmin(crossings), jnp.nanmax(crossings)])
        inside = jax.vmap(lambda at: read(combine((1, y0), (at, change))))(probes)
        flips = jax.vmap(_flips, (None, 0, None))(first, inside, last)
        shares.append(jnp.where(flips, probes, 1))
        leaps += jax.tree.map(
            _leaps_gate, first.arguments, inside.arguments, last.arguments
        )
        leaps += map(_leaps_peak, first.divisors, inside.divisors, last.divisors)
        peaks += map(_leaps_peak, first.norms, inside.norms, last.norms)
        sways = _sways(first, last) + _sways(first, row(inside, 0))
    share = jnp.nanmin(_joined([*shares, _cut_if(leaps, blur)], blur))
    share = jnp.where(share < 1, jnp.minimum(share, _LONGEST_CUT), 1)
    return ClearShares(
        of_gates=jnp.where(blur < 1, share, 1),
        of_norms=jnp.where(blur < 1, _cut_if(peaks, blur), 1),
        of_sway=jnp.where(_LEAST_SWAY * blur < 1, _cut_if(sways, blur), 1),
    )
