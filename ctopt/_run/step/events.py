"""Find the first time inside a step at which `until` is negative.

Diffrax's events look at a step's ends alone. But f − ε dips below zero for an instant
each time an inertial flow passes a minimizer, and the first dip is the one asked for.
So the step is sampled, and the search narrows down on each local minimum, of `until` or
of one of its margins. It only compares samples, so it finds log f − log ε just as well.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..._core.types import Count, Flag, Scalar

_INTERVALS = 8
# Samples lie off the even grid by these parts of an interval, so that no wave fits it.
# The first lies just before the span, or a minimum that is behind would be found again.
_OFFSETS = (0.875, 0.0, 0.118, -0.146, 0.201, -0.053, 0.171, -0.228, 0.027, 0.0, 0.0)
# A turn counts if the signal changes around it by this share of its size.
_NOTABLE_SWING = 0.02
# More minima than this in one step, for each column, are taken for noise.
_MOST_MINIMA = 8
# Each minimum that follows hard on another is resolved this much less finely.
_OUT_OF_NOISE = 4.0
# Around the secant's guess at a root, samples lie at these fractions of its bracket.
_AROUND_GUESS = (-1e-2, -1e-4, -1e-8, 1e-8, 1e-4, 1e-2)
# The secant is trusted once all slopes in a span are this close to one another.
_STRAIGHT = 0.05
# Between two samples the signal may be this many times steeper than it is nearby.
_STEEPER = 1.2
_WAY_DOWN = 2  # In samples.
# A minimum is flat if its neighbours lie within so many roundings of it.
_FLAT = 16
# If the signal still changes by this share between times that differ by rounding, its
# least value is unknown.
_UNRESOLVED = 0.05
# But if a root follows within so many roundings, that was the noise on the way to it.
_NOISE_BEFORE_ROOT = 300


class Crossing(NamedTuple):
    is_found: Flag
    is_unclear: Flag  # What was found is a dip that may or may not reach zero.
    turns: Count  # How often the signal turns in the step.
    t: Scalar


class _Search(NamedTuple):
    """The signal is 0 or more up to `start`. Next, it is sampled up to `end`."""

    start: Scalar
    end: Scalar
    guess: Scalar  # At which fraction of the way a root lies, if one is known to.
    is_narrowed: Flag  # To a root or a minimum, from a longer span.
    num_minima: Count  # Those that are behind it.
    blur: Scalar  # No span as short as this is searched for minima.
    first_doubt: Scalar  # Where a dip was too short to judge, or infinity.
    is_over: Flag
    crossing: Crossing


def _minima(samples: Float[Array, " n"]) -> Bool[Array, " n-2"]:
    """Which samples, but for the outer two, are lower than both their neighbours."""
    left, middle, right = samples[:-2], samples[1:-1], samples[2:]
    # Two equal samples may lie on both sides of a minimum.
    right = jnp.where(right == middle, jnp.append(right[1:], right[-1]), right)
    rounding = float(jnp.finfo(samples.dtype).eps) * abs(middle)
    is_flat = jnp.maximum(left, right) - middle <= _FLAT * rounding
    return (middle < left) & (middle < right) & ~is_flat


def _fractions(guess: Scalar) -> Float[Array, " samples"]:
    """Where to sample a span, with one sample beyond each end."""
    grid = jnp.arange(-1, _INTERVALS + 2, dtype=guess.dtype)
    even = (grid + jnp.array(_OFFSETS, guess.dtype)) / _INTERVALS
    near = jnp.clip(guess + jnp.array(_AROUND_GUESS, guess.dtype), 0, 1)
    # The middle makes sure of progress where the guess is bad.
    inner = jnp.sort(jnp.append(near, jnp.array([0, 0.5, 1], guess.dtype)))
    return jnp.where(jnp.isnan(guess), even, even.at[1:-1].set(inner))


def _turns(samples: Float[Array, " n"]) -> Count:
    rises = jnp.diff(samples)
    is_notable = abs(rises) > _NOTABLE_SWING * abs(samples).min()
    turns = (jnp.sign(rises[1:]) == -jnp.sign(rises[:-1])) & (
        is_notable[1:] & is_notable[:-1]
    )
    return turns.sum(dtype="int32")


def _has_room_for_dip(
    ts: Float[Array, " n"], signal: Float[Array, " n"]
) -> Bool[Array, " n-2"]:
    """Whether the slopes nearby could take it to zero and back before each sample."""
    gaps = jnp.diff(ts)
    slopes = jnp.pad(abs(jnp.diff(signal)) / gaps, (1, 0))
    steepest = jnp.stack([slopes[:-2], slopes[1:-1], slopes[2:]]).max(axis=0)
    return signal[:-2] + signal[1:-1] < _STEEPER * steepest * gaps[:-1]


class _Suspect(NamedTuple):
    """The first part of a span that may hold a negative signal."""

    exists: Flag
    start: Scalar
    end: Scalar
    guess: Scalar


def _suspect(
    ts: Float[Array, " n"],
    samples: Float[Array, "n columns"],
    seeks_dips: Flag,
    has_slopes: Flag,
) -> _Suspect:
    """The first and last samples lie outside the span."""
    signal = samples[:, 0]
    is_later = jnp.arange(_INTERVALS + 1) > 0
    is_negative = ~(signal[1:-1] >= 0) & is_later
    is_minimum = jax.vmap(_minima, 1)(samples).any(axis=0) & seeks_dips
    is_steep = _has_room_for_dip(ts, signal) & is_later & seeks_dips & has_slopes
    is_low = is_negative | is_minimum
    is_suspect = is_low | is_steep
    first = jnp.argmax(is_suspect)
    # The way down to a low sample is steep too, and is searched together with it.
    low = jnp.argmax(is_low)
    last = jnp.where(is_low.any() & (low <= first + _WAY_DOWN), low, first)
    reaches_on = is_minimum[last] & ~is_negative[last]

    ts = ts[1:-1]
    signal = signal[1:-1]
    slopes = jnp.diff(signal) / jnp.diff(ts)
    is_straight = jnp.ptp(slopes) <= _STRAIGHT * abs(slopes).max()
    is_plain = is_negative[last] & (~seeks_dips | (is_straight & ~is_minimum[last]))
    first = jnp.where(is_plain, last, first)
    secant = signal[last - 1] / (signal[last - 1] - signal[last])
    return _Suspect(
        exists=is_suspect.any(),
        start=ts[jnp.maximum(first - 1, 0)],
        end=ts[jnp.minimum(last + reaches_on.astype(last.dtype), _INTERVALS)],
        guess=jnp.where(is_plain, secant, jnp.nan),
    )


def _is_unresolved(signal: Float[Array, " n"]) -> Flag:
    """Whether it still rises notably on both sides of its least sample."""
    least = signal[1:-1].min()
    return jnp.minimum(signal[0], signal[-1]) > (1 + _UNRESOLVED) * least


def first_crossing(
    watch: Callable[[Scalar], Float[Array, " columns"]],
    t0: Scalar,
    t1: Scalar,
    block_size: int,
    minds_doubt: bool,
) -> Crossing:
    """The first time in (t0, t1] at which the signal is negative or NaN, to rounding.

    `watch` gives the signal and then its margins. It is called a little outside the
    step too, on `block_size` times at once. Unless it `minds_doubt`, it goes on past a
    dip that is too short to judge.
    """
    eps = float(jnp.finfo(t0.dtype).eps)
    rounding = eps * jnp.maximum(abs(t1), t1 - t0)

    def look(old: _Search) -> _Search:
        span = old.end - old.start
        fractions = _fractions(old.guess)
        ts = jnp.where(fractions == 1, old.end, old.start + fractions * span)
        samples = jax.lax.map(watch, ts, batch_size=block_size)
        signal = samples[:, 0]
        has_root = ~jnp.all(signal[2:-1] >= 0)
        is_finest = ~(span > _INTERVALS * rounding)
        has_room = old.num_minima < _MOST_MINIMA * samples.shape[1]
        is_coarse = ~is_finest & (span > old.blur) & jnp.isnan(old.guess)
        # In a shorter span, slopes are mostly noise.
        has_slopes = span > eps**0.5 * (t1 - t0)
        seeks_dips = has_room & is_coarse & (has_slopes | ~has_root)
        suspect = _suspect(ts, samples, seeks_dips, has_slopes)

        narrows = suspect.exists & ~is_finest
        is_past = old.is_narrowed & ~narrows
        # Past a minimum the span grows back by degrees, as another may lie close by.
        onward = jnp.minimum(old.end + _INTERVALS * jnp.maximum(span, old.blur), t1)
        blur = jnp.where(is_past, _OUT_OF_NOISE * old.blur, rounding)

        is_unclear = is_finest & is_past & ~has_root & _is_unresolved(signal)
        is_unclear &= minds_doubt
        is_root = is_finest & has_root
        doubt = jnp.minimum(old.first_doubt, jnp.where(is_unclear, old.start, jnp.inf))
        start = jnp.where(narrows, suspect.start, old.end)
        is_left_in_doubt = start > doubt + _NOISE_BEFORE_ROOT * rounding
        is_whole = (old.start == t0) & (old.end == t1) & ~is_finest
        crossing = Crossing(
            is_found=is_root | jnp.isfinite(doubt),
            is_unclear=~is_root & jnp.isfinite(doubt),
            turns=jnp.where(is_whole, _turns(signal), old.crossing.turns),
            t=jnp.where(is_root, suspect.end, jnp.minimum(doubt, t1)),
        )
        return _Search(
            start=start,
            end=jnp.where(narrows, suspect.end, onward),
            guess=jnp.where(narrows, suspect.guess, jnp.nan),
            is_narrowed=narrows,
            num_minima=old.num_minima + is_past.astype("int32"),
            blur=jnp.where(narrows, old.blur, blur),
            first_doubt=doubt,
            is_over=is_root | is_left_in_doubt | (~narrows & ~(old.end < t1)),
            crossing=crossing,
        )

    no = jnp.bool_(False)
    whole = _Search(
        start=t0,
        end=t1,
        guess=jnp.full_like(t0, jnp.nan),
        is_narrowed=no,
        num_minima=jnp.int32(0),
        blur=rounding,
        first_doubt=jnp.full_like(t0, jnp.inf),
        is_over=no,
        crossing=Crossing(is_found=no, is_unclear=no, turns=jnp.int32(0), t=t1),
    )
    return jax.lax.while_loop(lambda search: ~search.is_over, look, whole).crossing


def with_derivative(signal: Callable[[Scalar], Scalar], crossing: Crossing) -> Scalar:
    """The crossing's time, which moves so that the signal there stays zero."""
    residual = lambda t: jnp.where(crossing.is_found, signal(t), t - crossing.t)
    divide = lambda linear, rise: rise / linear(jnp.ones_like(rise))
    return jax.lax.custom_root(residual, crossing.t, lambda _, t: t, divide)
