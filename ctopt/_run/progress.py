"""The progress bar of a run under a transformation, which the host can't watch."""

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .._core.types import ScalarLike

type BarState = PyTree[Array]


class _Bar(diffrax.AbstractProgressMeter):
    """Diffrax's bar, cut off from derivatives, which its callback cannot take."""

    bar: diffrax.TqdmProgressMeter

    def init(self) -> BarState:
        return self.bar.init()

    def step(self, state: BarState, progress: ScalarLike) -> BarState:
        return self.bar.step(state, jax.lax.stop_gradient(jnp.asarray(progress)))

    def close(self, state: BarState) -> None:
        self.bar.close(state)


def progress_meter(show: bool, refresh_steps: int) -> diffrax.AbstractProgressMeter:
    if show:
        return _Bar(diffrax.TqdmProgressMeter(refresh_steps))
    return diffrax.NoProgressMeter()
