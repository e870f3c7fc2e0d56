"""Notice a step that leaps a narrow feature of the field, which no stage landed in.

The field's gates are read at the step's two ends, and on the straight line between
them: in its middle, and where it crosses its first and last centre.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._core.equations import (
    all_equations,
    is_outside_jax,
)
from ..._core.tree import any_entry, combine, largest, subtract
from ..._core.types import Flag, Scalar, Y
from .gates import Gates, read_gates

# What goes into a smooth gate may change by at most this factor in a step.
_ABRUPT = 3
# Two thresholds within so many roundings are one, and a divisor within as many is 0.
_ROUNDINGS = 100
# A step that is cut keeps at most this share, so that retries make progress.
_LONGEST_CUT = 0.9
_CUT_IF_ABRUPT = 0.4


def _crossing(before: Array, after: Array) -> Array:
    """At which fraction of the way each entry passes zero, or NaN."""
    return jnp.where((before > 0) != (after > 0), before / (before - after), jnp.nan)


def _joined(arrays: Sequence[Array], like: Scalar) -> Float[Array, " entries"]:
    return jnp.concatenate([x.ravel().astype(like.dtype) for x in arrays])


def _between_thresholds(first: Gates, last: Gates, blur: Scalar) -> list[Array]:
    """The middle, for each entry that passes two thresholds, as in a `clip`."""
    by_shape = defaultdict(list)
    for before, after in zip(first.levels, last.levels, strict=True):
        by_shape[before.shape[1:]].append(_crossing(before, after).astype(blur.dtype))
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


def _is_abrupt(first: Gates, inside: Gates, last: Gates) -> Flag:
    """Whether a smooth gate acts far more at one point of the step than at an end."""
    flags = []
    for a, x, b in zip(first.arguments, inside.arguments, last.arguments, strict=True):
        least = jnp.maximum(_least_size(a, x, b), 1)
        flags.append(_ABRUPT * least < jnp.maximum(abs(a), abs(b)))
    for a, x, b in zip(first.divisors, inside.divisors, last.divisors, strict=True):
        rounding = _ROUNDINGS * float(jnp.finfo(a.dtype).eps)
        most = jnp.maximum(abs(a), abs(b))
        # A pole is no strip: shorter steps would only land on it.
        probed = jnp.nanmin(abs(x), axis=0) / most
        fitted = _least_size(a, x, b) / most
        flags.append((rounding**2 < probed) & (_ABRUPT * probed < 1))
        flags.append((rounding < fitted) & (_ABRUPT * fitted < 1))
    return any_entry(flags)


def _flips(first: Gates, inside: Gates, last: Gates) -> Flag:
    """Whether a choice inside the step differs from that at both its ends."""
    levels = zip(first.levels, inside.levels, last.levels, strict=True)
    flags = [(jnp.sign(a) * x < 0) & (jnp.sign(b) * x < 0) for a, x, b in levels]
    return any_entry(flags)


def share_before_strip(
    field: Callable[[Y], Y], num_parameters: int, y0: Y, y1: Y
) -> Scalar | None:
    """The share of a step that ends inside a feature that the whole would leap, or 1.

    It is None if the field has no such features.
    """
    jaxpr = jax.make_jaxpr(field)(y0)
    if any(map(is_outside_jax, all_equations(jaxpr.eqns))):
        return None
    read = lambda y: read_gates(jaxpr, num_parameters, y)
    first = read(y0)
    if not (first.centres or sum(map(len, first.levels)) > 1):
        return None
    last = read(y1)
    change = subtract(y1, y0)
    moved = jax.tree.map(lambda y, change: jnp.where(change == 0, 0, y), y0, change)
    length = largest(change)
    rounding = _ROUNDINGS * float(jnp.finfo(length.dtype).eps)
    blur = rounding * (1 + largest(moved) / length)  # As a share of the step.
    shares = [jnp.ones_like(blur), *_between_thresholds(first, last, blur)]
    if first.centres:
        crossings = _crossing(*(_joined(x.centres, blur) for x in (first, last)))
        probes = jnp.stack(
            [jnp.full_like(blur, 0.5), jnp.nanmin(crossings), jnp.nanmax(crossings)]
        )
        inside = jax.vmap(lambda at: read(combine((1, y0), (at, change))))(probes)
        flips = jax.vmap(_flips, (None, 0, None))(first, inside, last)
        shares.append(jnp.where(flips, probes, 1))
        shares.append(jnp.where(_is_abrupt(first, inside, last), _CUT_IF_ABRUPT, 1))
    share = jnp.nanmin(_joined(shares, blur))
    return jnp.where((share < 1) & (blur < 1), jnp.minimum(share, _LONGEST_CUT), 1)
