"""The SDE of an Optax optimizer that scales by a running mean of squared gradients.

Each moment relaxes to the mean of a batch's gradient, or of its square, and takes the
noise of that. Where the noise outweighs the gradient, this is the equation of Malladi,
Lyu, Panigrahi and Arora (2022). The update itself is the optimizer's own code.
"""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._core.program import specialize
from ..._core.tree import add, combine, dtype_of, largest, subtract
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
# The form of an optimizer is tried at gradients of these sizes, to this accuracy.
_SIZES = np.geomspace(1e-8, 1e8, 17)
_SAME = 1e-7

_FORMULA = Formula(
    text="dX = U(g dt + dN, M, v)/γ,  dM = a₁((g − M)dt + dN)/γ,  "
    "dv = a₂((g² + diag C − v)dt + dS)/γ,  δ = γ,\nwhere U is the update of {label}, "
    "aᵢ = −ln bᵢ, g = ∇f(X), and dN and dS have γ·dt times the covariance of a batch's "
    "gradient and its square (Itô)",
    latex=r"\gamma\,dX = U(g\,dt + dN, M, v), \quad "
    r"\gamma\,dM = -\ln b_1 \left((g - M)\,dt + dN\right), \quad "
    r"\gamma\,dv = -\ln b_2 \left((g^2 + \operatorname{diag} C - v)\,dt + dS\right)",
)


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


def _before(after: Moments, fed: Moments, decays: Moments) -> Moments:
    """The moments that one update turns into these."""
    undo = lambda after, fed, decay: (after - (1 - decay) * fed) / decay
    return jax.tree.map(undo, after, fed, decays)


def _squared(g: Params) -> Params:
    return jax.tree.map(jnp.square, g)


def _with_square(w: Params, batch: ProblemSnapshot) -> tuple[Params, Params]:
    g = batch.gradient(w)
    return g, _squared(g)


class MomentSDE(SDE):
    factory: OptaxFactory
    is_square: tuple[bool, ...] = eqx.field(static=True)  # For each moment.

    def _optimizer(self, t: Scalar, w: Params) -> LateOptimizer:
        h = jnp.asarray(self.delta, dtype_of(w))
        # A step reads the moments at its end, which is half a step past its middle.
        return LateOptimizer(self.factory, h, w, sweeps=1, k=t / h, late=t / h - 0.5)

    def _decays(self, t: Scalar, w: Params) -> Moments:
        optimizer = self._optimizer(t, w)
        at_least = lambda decay: jnp.maximum(decay, _LEAST_DECAY)
        return jax.tree.map(at_least, optimizer.decays(optimizer.anywhere))

    def _rates(self, t: Scalar, y: _State, g: Params, square: Params) -> _State:
        """They are affine in g."""
        optimizer, decays = self._optimizer(t, y.w), self._decays(t, y.w)
        gaps = subtract([square if x else g for x in self.is_square], y.moments)
        half_step = lambda gap, decay: (1 - jnp.sqrt(decay)) * gap
        after = add(y.moments, jax.tree.map(half_step, gaps, decays))
        fed = [_squared(g) if x else g for x in self.is_square]
        change, _ = optimizer.update(g, _before(after, fed, decays), y.w)
        relax = lambda gap, decay: -jnp.log(decay) * gap
        a_step = _State(change, jax.tree.map(relax, gaps, decays))
        return combine((1 / jnp.asarray(self.delta, t.dtype), a_step))

    def start(
        self, t0: Scalar, w: Params, v: Params | None, f: ProblemSnapshot, seed: Seed
    ) -> Y:
        GradientFlow().init(t0, w, f, v)  # It refuses a velocity.
        return _State(w, self._optimizer(t0, w).first)

    def drift(self, t: Scalar, y: _State, f: ProblemSnapshot, seed: Seed) -> Y:
        g, square = Sample(f, seed).mean(functools.partial(_with_square, y.w))
        return self._rates(t, y, g, square)

    def kick(
        self, t: Scalar, y: _State, f: ProblemSnapshot, dt: Scalar, seed: Seed
    ) -> Y:
        sample = Sample(f, seed)
        with_square = functools.partial(_with_square, y.w)
        _, square = sample.mean(with_square)
        noise, square_noise = sample.fluctuation(with_square)
        rates = lambda sign: self._rates(t, y, combine((sign, noise)), square)
        size = kick_size(jnp.asarray(self.delta, dt.dtype), dt)
        kick = combine((size / 2, subtract(rates(1), rates(-1))))

        def of_square(moment: Array, decay: Array, noise: Array) -> Array:
            change = -jnp.log(decay) * size / jnp.asarray(self.delta, dt.dtype) * noise
            return jnp.clip(change, -_MOST_LOST * moment, _MOST_LOST * moment)

        parts = zip(
            self.is_square, kick.moments, y.moments, self._decays(t, y.w), strict=True
        )
        moments = [
            jax.tree.map(of_square, moment, decay, square_noise)
            if is_square
            else change
            for is_square, change, moment, decay in parts
        ]
        return kick._replace(moments=moments)


def _find_form(
    subject: tuple[OptaxFactory, int], step: Scalar
) -> tuple[list[Flag], list[Flag], Flag]:
    """Which moments average the gradient, which its square, and whether the update is
    affine in the gradient once they are given.
    """
    factory, length = subject
    w, push = start_and_push(length)
    optimizer = LateOptimizer(factory, step, w, sweeps=1, k=jnp.zeros(()))
    decays = optimizer.decays(optimizer.anywhere)
    is_same = lambda a, b: largest(subtract(a, b)) <= _SAME * largest((a, b))

    def at_size(size: Scalar) -> tuple[list[Flag], list[Flag], Flag]:
        g = size * push
        update = lambda g, moments: optimizer.update(g, moments, w)
        _, fed = update(g, [0 * g] * len(decays))
        averages = lambda x: [
            is_same(moment, (1 - decay) * x)
            for moment, decay in zip(fed, decays, strict=True)
        ]

        def change(g: Params) -> Params:
            _, fed = update(g, [0 * g] * len(decays))
            # With each moment in turn at its own size, a spread stays positive.
            wanted = [jnp.where(x, 9 * size**2, size) for x in averages_square]
            before = [
                (goal - moment) / jnp.maximum(decay, _LEAST_DECAY)
                for goal, moment, decay in zip(wanted, fed, decays, strict=True)
            ]
            return update(g, before)[0]

        averages_square = averages(g**2)
        is_affine = is_same(change(g) + 2 * change(-g / 2), 3 * change(0 * g))
        is_affine |= is_same(change(g), -2 * change(-g / 2))
        return averages(g), averages_square, is_affine

    return jax.tree.map(jnp.all, jax.vmap(at_size)(jnp.asarray(_SIZES)))


def sde_of_moments(
    factory: OptaxFactory, label: str, length: int, resolution: int, step: ScalarLike
) -> MomentSDE:
    """`length` is that of a vector that the optimizer takes."""
    with jax.enable_x64(True):
        found = specialize(_find_form, (factory, length), STEP)(STEP)
    is_plain, is_square, is_affine = jax.tree.map(bool, found)
    if not any(is_square):
        raise no_sde(
            label,
            "of Optax's optimizers with memory, only those like RMSprop and Adam have "
            "one. For momentum, use `ctopt.heavy_ball` or `ctopt.nesterov`",
        )
    if not (is_affine and all(map(max, is_plain, is_square))):
        raise no_sde(
            label,
            "it does more than to average the gradient and its square and scale by "
            "those, as by a clip or a second momentum",
        )
    return MomentSDE(
        flow=_WithMoments(),
        delta=step,
        resolution=resolution,
        formula=_FORMULA._replace(text=_FORMULA.text.replace("{label}", label)),
        factory=factory,
        is_square=tuple(is_square),
    )
