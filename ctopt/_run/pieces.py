"""A run's time, and the pieces into which switches of the coefficients cut it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._core.switches import Reader
from .._core.tree import valued_at
from .._core.types import Count, Flag, Scalar

# Each round of the search for a switch narrows its span by this factor.
_SAMPLES = 32
_MOST_ROUNDS = 16


class Epoch(NamedTuple):
    """The instant from which steps count the time, so a late start loses no digits.

    It is the start of the call, the last restart, or where steps became very short.
    """

    t: Scalar
    clock: Scalar  # The time that the flow's coefficients see.


class Piece(NamedTuple):
    """A span of the clock without a switch. No step reads the flow outside its own."""

    first: Scalar
    last: Scalar
    following: Scalar  # The next number after `last`.
    stop: Scalar  # `last` as time since the epoch, with its derivative.

    def clip(self, clock: Scalar) -> Scalar:
        return valued_at(clock, jnp.clip(clock, self.first, self.last))


class _Bracket(NamedTuple):
    before: Scalar
    after: Scalar
    has_switch: Flag
    rounds: Count


def _first_switch(read: Reader, start: Scalar, end: Scalar) -> _Bracket:
    labels = read(start).labels
    fractions = jnp.linspace(0, 1, _SAMPLES + 1, dtype=start.dtype)

    def narrow(old: _Bracket) -> _Bracket:
        ts = old.before + fractions * (old.after - old.before)
        ts = ts.at[-1].set(old.after)
        has_changed = jax.vmap(lambda t: jnp.any(read(t).labels != labels))(ts[1:])
        first = jnp.argmax(has_changed)
        return _Bracket(ts[first], ts[first + 1], has_changed.any(), old.rounds + 1)

    def is_wide(bracket: _Bracket) -> Flag:
        middle = (bracket.before + bracket.after) / 2
        has_inside = (bracket.before < middle) & (middle < bracket.after)
        return bracket.has_switch & has_inside & (bracket.rounds < _MOST_ROUNDS)

    whole = _Bracket(start, end, jnp.bool_(True), jnp.int32(0))
    return jax.lax.while_loop(is_wide, narrow, narrow(whole))


def _with_derivative(read: Reader, bracket: _Bracket) -> Scalar:
    """The switch's time, which moves so that its level stays the same."""
    before, after = jax.lax.stop_gradient((read(bracket.before), read(bracket.after)))
    index = jnp.argmax(before.labels != after.labels)
    level = lambda t: read(t).levels[index] - after.levels[index]

    def divide(linear: Reader, rise: Scalar) -> Scalar:
        rate = jnp.asarray(linear(jnp.ones_like(rise)))
        moves = bracket.has_switch & (rate != 0)
        return jnp.where(moves, rise / jnp.where(moves, rate, 1), 0)

    root = jax.lax.custom_root(level, bracket.after, lambda _, t: t, divide)
    return valued_at(root, bracket.before)


def piece_from(
    read: Reader, frozen: Reader, first: Scalar, epoch: Epoch, end: Scalar
) -> Piece:
    """The piece that begins at the clock `first`, in a run that ends at `end`.

    `frozen` is `read` without derivatives.
    """
    first, end = jax.lax.stop_gradient((first, end))
    bracket = _first_switch(frozen, first, end)
    stop = _with_derivative(read, bracket) - epoch.clock
    return Piece(
        first=first,
        last=jnp.where(bracket.has_switch, bracket.before, end),
        following=bracket.after,
        stop=jnp.where(bracket.has_switch, stop, jnp.inf),
    )
