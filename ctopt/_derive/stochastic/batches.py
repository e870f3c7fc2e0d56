"""Means and fluctuations over batches, for what is not linear in a batch's gradient.

There are too many batches to sum over, and a fixed sample of them would bias the drift.
So each estimate takes a fresh sample. That adds noise with the very covariance that
the equation asks for, and the kick makes up the rest.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ..._core.tree import full_precision
from ..._core.types import Scalar
from ..._problem.sampling import Noise, Seed, as_key, branch
from ..._problem.snapshot import ProblemSnapshot

_BATCHES = 16

type _OfBatch = Callable[[ProblemSnapshot], PyTree[Array]]


class Sample(NamedTuple):
    """Some independent batches of a problem."""

    f: ProblemSnapshot
    seed: Seed

    def _weighted(self, function: _OfBatch, weights: Array) -> PyTree[Array]:
        of_number = lambda i: function(self.f.batch(Noise(branch(self.seed, i)), 0))
        results = jax.vmap(of_number)(jnp.arange(_BATCHES))
        weigh = lambda x: jnp.tensordot(weights.astype(x.dtype), x, 1)
        with full_precision():
            return jax.tree.map(weigh, results)

    def mean(self, function: _OfBatch) -> PyTree[Array]:
        return self._weighted(function, jnp.full(_BATCHES, 1 / _BATCHES))

    def fluctuation(self, function: _OfBatch) -> PyTree[Array]:
        """It has the mean zero, and the function's covariance over batches."""
        normal = jax.random.normal(as_key(branch(self.seed, _BATCHES)), (_BATCHES,))
        centred = normal - normal.mean()
        return self._weighted(function, centred / (_BATCHES - 1) ** 0.5)


def samples(f: ProblemSnapshot, seed: Seed) -> tuple[Sample, Sample]:
    """Two, as a product of two means is unbiased only if they are independent."""
    return Sample(f, branch(seed, 0)), Sample(f, branch(seed, 1))


def kick_size(delta: Scalar, dt: Scalar) -> Scalar:
    """The factor of a rate's fluctuation, beside two estimates that last dt/2 each."""
    return jnp.sqrt(delta * dt - dt**2 / (2 * _BATCHES))
