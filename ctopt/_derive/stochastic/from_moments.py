"""The SDE of an Optax optimizer that scales by a running mean of squared gradients.

Its state is the position and the moments. The drift is the mean step of the optimizer's
own code, and the noise has that step's covariance. Where the gradient's noise outweighs
its mean and the averages are long, this is the equation of Malladi, Lyu, Panigrahi and
Arora (2022).
"""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..._core.program import specialize
from ..._core.tree import combine, dtype_of, zeros_like
from ..._core.types import Flag, Params, Scalar, ScalarLike, Y
from ..._flow.base import AbstractFlow, GradientFlow
from ..._flow.sde import SDE, Formula
from ..._problem.base import Problem
from ..._problem.sampling import Seed
from ..._problem.snapshot import ProblemSnapshot
from ..._recurrence.optax_step import OptaxFactory
from ..errors import no_sde
from ..late_optimizer import LateOptimizer, Moments
from ..probe import STEP, start_and_push
from .batches import Sample, kick_size

_LEAST_DECAY = 1e-3
# A kick changes a mean of squares by at most this share, so that it stays positive.
_MOST_LOST = 0.9


class _State(NamedTuple):
    w: Params
    moments: Moments


class _WithMoments(AbstractFlow):
    """The position has the velocity that a method's rows have."""

    def position(self, y: _State) -> Params:
        return y.w

    def velocity(self, t: ScalarLike, y: _State, f: Problem) -> Params:
        return GradientFlow()(t, y.w, f)

    def __call__(self, t: ScalarLike, y: _State, f: Problem, /) -> _State:
        return _State(self.velocity(t, y, f), combine((0, y.moments)))


class MomentSDE(SDE):
    factory: OptaxFactory
    is_square: tuple[bool, ...] = eqx.field(static=True)  # For each moment.

    def _optimizer(self, t: Scalar, w: Params) -> LateOptimizer:
        h = jnp.asarray(self.delta, dtype_of(w))
        return LateOptimizer(self.factory, h, w, sweeps=1, k=t / h, late=t / h)

    def _rate(self, t: Scalar, y: _State, batch: ProblemSnapshot) -> _State:
        optimizer = self._optimizer(t, y.w)
        change, moments = optimizer.update(batch.gradient(y.w), y.moments, y.w)

        def relax(new: Array, old: Array, decay: Array) -> Array:
            """At this rate a moment keeps `decay` of itself in the time of a step."""
            return (new - old) / (decay - 1) * jnp.log(jnp.maximum(decay, _LEAST_DECAY))

        decays = optimizer.decays(optimizer.anywhere)
        a_step = _State(change, jax.tree.map(relax, moments, y.moments, decays))
        return combine((1 / jnp.asarray(self.delta, t.dtype), a_step))

    def start(
        self, t0: Scalar, w: Params, v: Params | None, f: ProblemSnapshot, seed: Seed
    ) -> Y:
        GradientFlow().init(t0, w, f, v)  # It refuses a velocity.
        return _State(w, self._optimizer(t0, w).first)

    def drift(self, t: Scalar, y: _State, f: ProblemSnapshot, seed: Seed) -> Y:
        return Sample(f, seed).mean(functools.partial(self._rate, t, y))

    def kick(
        self, t: Scalar, y: _State, f: ProblemSnapshot, dt: Scalar, seed: Seed
    ) -> Y:
        noise = Sample(f, seed).fluctuation(functools.partial(self._rate, t, y))
        kick = combine((kick_size(jnp.asarray(self.delta, dt.dtype), dt), noise))
        within = lambda x, moment: jnp.clip(
            x, -_MOST_LOST * moment, _MOST_LOST * moment
        )
        parts = zip(self.is_square, kick.moments, y.moments, strict=True)
        moments = [
            jax.tree.map(within, x, moment) if is_square else x
            for is_square, x, moment in parts
        ]
        return kick._replace(moments=moments)


def _find_squares(subject: tuple[OptaxFactory, int], step: Scalar) -> list[Flag]:
    """Which moments a gradient of either sign makes positive."""
    factory, length = subject
    w, g = start_and_push(length)
    optimizer = LateOptimizer(factory, step, w, sweeps=1, k=jnp.zeros(()))
    fed = lambda g: optimizer.update(g, zeros_like(optimizer.first), w)[1]
    is_positive = lambda a, b: jnp.all((a > 0) & (b > 0))
    return list(map(is_positive, fed(g), fed(-g)))


def _formula(label: str) -> Formula:
    return Formula(
        text="dZ = ū dt + dN,  δ = γ,\nwhere dN has the covariance γ·Cov(ξ)dt (Itô), Z "
        f"is the position with the moments, and a step of {label} on a random batch "
        "moves Z by γ(ū + ξ), whose mean is γū",
        latex=r"dZ = \bar u\,dt + dN, \quad Z = (X, M, v), \quad "
        r"\operatorname{Cov}(dN) = \gamma\operatorname{Cov}(\xi)\,dt",
    )


def sde_of_moments(
    factory: OptaxFactory, label: str, length: int, resolution: int, step: ScalarLike
) -> MomentSDE:
    """`length` is that of a vector that the optimizer takes."""
    with jax.enable_x64(True):
        found = specialize(_find_squares, (factory, length), STEP)(STEP)
    is_square = tuple(map(bool, found))
    if not any(is_square):
        raise no_sde(
            label,
            "of Optax's optimizers with memory, only those like RMSprop and Adam have "
            "one. For momentum, use `ctopt.heavy_ball` or `ctopt.nesterov`",
        )
    return MomentSDE(
        flow=_WithMoments(),
        delta=step,
        resolution=resolution,
        formula=_formula(label),
        factory=factory,
        is_square=is_square,
    )
