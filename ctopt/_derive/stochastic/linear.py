"""The SDE of a recurrence that takes one gradient a step, and only adds and scales.

A batch's gradient is the whole one plus a noise whose mean is zero. So the drift is the
method's own ODE, and the noise is how that ODE responds to a random tilt of the
objective. At resolution 1 the response has the terms that correct the noise.
"""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp

from ..._core.faults import Check
from ..._core.tree import add, combine, dtype_of
from ..._core.types import Params, Scalar, ScalarLike, Y
from ..._flow.base import AbstractFlow
from ..._flow.sde import NO_MEAN_OF_ROWS, SDE
from ..._problem.base import AbstractProblem
from ..._problem.sampling import Seed, as_key
from ..._problem.snapshot import ProblemSnapshot
from .modified_loss import LossWeights, ReshuffledFlow, check_whole_batches


@dataclasses.dataclass(frozen=True)
class _Tilted(AbstractProblem):
    f: ProblemSnapshot
    noise: Callable[[Params], Params]
    share: Scalar

    is_objective: ClassVar[bool] = True

    def gradient(self, w: Params) -> Params:
        return combine((1, self.f.gradient(w)), (self.share, self.noise(w)))


class LinearSDE(SDE):
    # A memory passes a batch's noise on over several steps. This times the bracket of
    # the noise and the gradient makes the variance that of the iterates.
    smearing: ScalarLike | None
    descent: LossWeights | None  # If the method is plain descent.
    # A gradient moves the velocity over the half steps before and after it is taken.
    starts_early: bool

    def start(
        self, t0: Scalar, w: Params, v: Params | None, f: ProblemSnapshot, seed: Seed
    ) -> Y:
        y = self.flow.init(t0, w, f, v)
        if not self.starts_early or v is not None:
            return y
        return add(y, self.kick(t0, y, f, jnp.asarray(self.delta / 2, t0.dtype), seed))

    def drift(self, t: Scalar, y: Y, f: ProblemSnapshot, seed: Seed) -> Y:
        return self.flow(t, y, f)

    def kick(self, t: Scalar, y: Y, f: ProblemSnapshot, dt: Scalar, seed: Seed) -> Y:
        data = f.data_set
        assert data is not None
        dtype = dtype_of(y)
        # One Brownian motion for each row, and so no covariance matrix.
        normal = jax.random.normal(as_key(seed), (data.num_rows,), dtype)
        variance = jnp.asarray(self.delta, dtype) * dt * data.variance_share
        weights = jnp.sqrt(variance / data.num_rows) * (normal - normal.mean())
        noise = lambda w: data.weighted_gradient(w, weights)

        tilted = lambda share: self.flow(t, y, _Tilted(f, noise, share))
        _, kick = jax.jvp(tilted, (jnp.zeros((), dtype),), (jnp.ones((), dtype),))
        if self.smearing is None:
            return kick
        _, of_noise = jax.jvp(noise, (y,), (f.gradient(y),))
        _, of_gradient = jax.jvp(f.gradient, (y,), (noise(y),))
        smearing = jnp.asarray(self.smearing, dtype)
        return combine((1, kick), (smearing, of_noise), (-smearing, of_gradient))

    def check(self, w: Params, f: ProblemSnapshot) -> list[Check]:
        assert f.data_set is not None
        return [NO_MEAN_OF_ROWS.when(~f.data_set.is_mean_of_rows(w))]

    def when_reshuffled(self, f: ProblemSnapshot) -> AbstractFlow:
        if self.descent is None:
            return super().when_reshuffled(f)
        if self.descent.of_square is None:
            return self.flow
        assert f.data_set is not None
        check_whole_batches(f.data_set.num_rows, f.data_set.batch_size)
        return ReshuffledFlow(self.flow, self.descent.of_square)
