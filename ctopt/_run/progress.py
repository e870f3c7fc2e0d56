"""The progress bar of a compiled run."""

from typing import Any

import diffrax
import jax
import jax.numpy as jnp


class _Bar(diffrax.AbstractProgressMeter):
    """Diffrax's bar, cut off from derivatives, which its callback cannot take."""

    bar: diffrax.TqdmProgressMeter

    def init(self) -> Any:
        return self.bar.init()

    def step(self, state: Any, progress: Any) -> Any:
        return self.bar.step(state, jax.lax.stop_gradient(jnp.asarray(progress)))

    def close(self, state: Any) -> None:
        self.bar.close(state)


def progress_meter(
    show: bool, refresh_steps: int = 20
) -> diffrax.AbstractProgressMeter:
    if show:
        return _Bar(diffrax.TqdmProgressMeter(refresh_steps))
    return diffrax.NoProgressMeter()
