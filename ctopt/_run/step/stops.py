"""Where, inside a step, `until` stops a flow or a restart falls due."""

from collections.abc import Callable
from typing import NamedTuple

import diffrax
import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._core.equations import Apply, apply
from ..._core.loops import update_if
from ..._core.tree import block_size, cast_like, subtract, where, without_derivatives
from ..._core.types import Count, Flag, Scalar, Y
from ..._recurrence.extrapolated import Restart
from ..pieces import Epoch, Piece
from ..restart import restart_signal
from ..setup import Setup
from .events import Crossing, first_crossing, with_derivative
from .margins import with_margins

# The share of the first step in which no restart is sought.
_PAST_REST = 0.1
_JUST_BEFORE = 1e-3


class RestartWatch(NamedTuple):
    rule: Restart
    is_armed: Flag
    t0: Scalar  # The clock at rest.


class Stop(NamedTuple):
    is_found: Flag
    is_restart: Flag
    is_unclear: Flag
    elapsed: Scalar
    y: Y

    @classmethod
    def none(cls, elapsed: Scalar, y: Y) -> "Stop":
        no = jnp.bool_(False)
        return cls(is_found=no, is_restart=no, is_unclear=no, elapsed=elapsed, y=y)


class Path(eqx.Module):
    """The solution inside one step, by the time since the epoch."""

    setup: Setup
    epoch: Epoch
    piece: Piece | None
    dense: diffrax.AbstractLocalInterpolation
    t0: Scalar
    t1: Scalar
    y1: Y

    def state_at(self, elapsed: Scalar) -> Y:
        return cast_like(self.dense.evaluate(elapsed), self.y1)

    def clock_at(self, elapsed: Scalar) -> Scalar:
        clock = self.epoch.clock + elapsed
        return clock if self.piece is None else self.piece.clip(clock)

    def until(self, elapsed: Scalar, y: Y, apply: Apply = apply) -> Scalar:
        t = self.epoch.t + elapsed
        return self.setup.signal(t, self.clock_at(elapsed), y, apply)  # pyright: ignore[reportReturnType]

    def until_error(self, y0: Y, error: Y) -> Scalar:
        """A level may lie far below the tolerance, so it needs a control of its own."""
        end = self.until(self.t1, self.y1)
        size = jnp.maximum(abs(self.until(self.t0, y0)), abs(end))
        return jnp.nan_to_num(
            abs(end - self.until(self.t1, subtract(self.y1, error))) / size
        )

    def search_until(self) -> Crossing:
        def watch(elapsed: Scalar) -> Float[Array, " columns"]:
            y = self.state_at(elapsed)
            return with_margins(lambda apply: self.until(elapsed, y, apply))

        return first_crossing(
            watch, self.t0, self.t1, block_size(self.y1), minds_doubt=True
        )

    def restart(self, rule: Restart, elapsed: Scalar) -> Scalar:
        y = self.state_at(elapsed)
        return restart_signal(self.setup, rule, self.clock_at(elapsed), y)

    def search_restart(self, restarts: RestartWatch) -> Crossing:
        signal = lambda elapsed: self.restart(restarts.rule, elapsed)
        # A flow at rest has a signal of zero, and then of noise for an instant.
        past_rest = _PAST_REST * self.t1 - (self.epoch.clock - restarts.t0)
        # A run that is resumed may begin on a restart, or a rounding past it.
        first_look = jnp.maximum(past_rest, -_JUST_BEFORE * self.t1)
        look = jnp.where(self.t0 == 0, first_look, self.t0)
        # A flow that starts uphill must first turn round.
        seeks = restarts.is_armed & (signal(look) > 0)
        watch = lambda elapsed: jnp.where(seeks, signal(elapsed), 1)[None]
        start = jnp.maximum(look, 0)
        return first_crossing(
            watch, start, self.t1, block_size(self.y1), minds_doubt=False
        )


class Findings(NamedTuple):
    stop: Stop
    turns: Count  # Of the signal that turns most often in the step.


def _located(
    path: Path, signal: Callable[[Scalar], Scalar], crossing: Crossing, none: Stop
) -> Stop:
    def locate() -> Stop:
        elapsed = with_derivative(signal, crossing)
        return none._replace(
            is_found=crossing.is_found,
            is_unclear=crossing.is_unclear,
            elapsed=elapsed,
            y=path.state_at(elapsed),
        )

    return update_if(crossing.is_found, locate, none)


def find_stop(path: Path, restarts: RestartWatch | None, none: Stop) -> Findings:
    """The earlier of the two kinds of stop."""
    frozen = without_derivatives(path)
    found = Findings(none, turns=jnp.int32(0))
    if path.setup.until is not None:
        crossing = frozen.search_until()
        signal = lambda elapsed: path.until(elapsed, path.state_at(elapsed))
        found = Findings(_located(path, signal, crossing, none), crossing.turns)
    if restarts is None:
        return found
    crossing = frozen.search_restart(without_derivatives(restarts))
    restart = _located(
        path, lambda elapsed: path.restart(restarts.rule, elapsed), crossing, none
    )
    restart = restart._replace(is_restart=restart.is_found)
    stops_first = found.stop.is_found & (
        ~restart.is_found | (found.stop.elapsed <= restart.elapsed)
    )
    turns = jnp.maximum(found.turns, crossing.turns)
    return Findings(where(stops_first, found.stop, restart), turns)
