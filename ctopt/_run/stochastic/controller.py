"""The steps of an SDE, which depend on the past alone."""

from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from diffrax import RESULTS
from jaxtyping import Array, Float

from ..._core.tree import is_finite, without_derivatives
from ..._core.types import Count, CountLike, Flag, Scalar, Y
from ..._flow.sde import SDE
from ..setup import Setup

# By resolution: the steps between two iterates. They leave about a tenth of the
# equation's own error, or less.
_SUBSTEPS = (2, 3)
# The step follows the last one's coarseness. None is rejected, as that would bias the
# noise, so the first is short.
_COARSEST = 0.2
_MOST_CHANGE = 4
FIRST_SHARE = 1 / 16
_LEAST_SHARE = 1 / 256
_ROUNDING = 1e-3  # In steps.


class Pace(NamedTuple):
    """The controller's state."""

    h: Scalar
    steps: Count
    has_stopped: Flag


def longest_step(sde: SDE, like: Scalar) -> Scalar:
    delta = jnp.asarray(without_derivatives(sde.delta), like.dtype)
    return delta / _SUBSTEPS[sde.resolution]


class Controller(diffrax.AbstractStepSizeController):
    """It ends steps on each row, and halts for `until` or when its steps are spent."""

    setup: Setup
    first: Pace
    start: Scalar
    landings: Float[Array, " rows"]
    longest: Scalar
    last_step: Count

    def wrap(self, direction: CountLike) -> "Controller":
        return self

    def _next_time(self, t: Scalar, h: Scalar) -> Scalar:
        goal = jnp.where(self.landings > t, self.landings, self.landings[-1]).min()
        count = jnp.ceil(jax.lax.stop_gradient(goal - t) / h - _ROUNDING)
        return jnp.where(count > 1, t + (goal - t) / jnp.maximum(count, 1), goal)

    def init(
        self, terms: object, t0: Scalar, *args: object, **kwargs: object
    ) -> tuple[Scalar, Pace]:
        return self._next_time(t0, self.first.h), self.first

    def adapt_step_size(
        self,
        t0: Scalar,
        t1: Scalar,
        y0: Y,
        y1_candidate: Y,
        args: object,
        y_error: Scalar,
        error_order: object,
        controller_state: Pace,
    ) -> tuple[bool, Scalar, Scalar, bool, Pace, RESULTS]:
        old = controller_state
        wanted = jax.lax.stop_gradient((t1 - t0) * _COARSEST / y_error)
        h = jnp.clip(wanted, old.h / _MOST_CHANGE, old.h * _MOST_CHANGE)
        h = jnp.clip(h, _LEAST_SHARE * self.longest, self.longest)
        signal = self.setup.signal(self.start + t1, self.start + t1, y1_candidate)
        has_stopped = old.has_stopped if signal is None else ~(signal >= 0)
        pace = Pace(h, old.steps + 1, has_stopped)
        halts = has_stopped | (pace.steps >= self.last_step) | ~is_finite(y1_candidate)
        result = RESULTS.where(halts, RESULTS.max_steps_reached, RESULTS.successful)
        return True, t1, self._next_time(t1, h), False, pace, result
