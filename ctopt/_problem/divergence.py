"""Whether a run has left its start far behind, for the worse."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._core.loops import update_if
from .._core.tree import dtype_of, is_finite, largest
from .._core.types import Flag, Params, Scalar
from .base import AbstractProblem

# How many times farther out than its start a run must be to count as diverged.
_FAR = 1e6


def _badness(problem: AbstractProblem, w: Params) -> Scalar:
    badness = problem(w) if problem.is_objective else largest(problem.gradient(w))
    return jnp.asarray(badness, dtype_of(w))


class Baseline(NamedTuple):
    """How far out the start was, and how bad: its value, or the size of its field."""

    size: Scalar
    badness: Scalar

    @classmethod
    def at(cls, problem: AbstractProblem, w: Params) -> "Baseline":
        w = jax.lax.stop_gradient(w)
        return jax.lax.stop_gradient(cls(size=largest(w), badness=_badness(problem, w)))

    def is_outgrown(self, w: Params, factor: float = _FAR) -> Flag:
        return ~(largest(w) / factor <= 1 + self.size)

    def has_diverged(self, problem: AbstractProblem, w: Params) -> Flag:
        """Whether w is not finite, or is far out and worse than the start."""
        w = jax.lax.stop_gradient(w)
        is_far = self.is_outgrown(w)
        is_worse = lambda: ~(_badness(problem, w) <= self.badness)
        if problem.is_objective:  # The check of the domain takes this value anyway.
            return ~is_finite(w) | (is_far & is_worse())
        return ~is_finite(w) | update_if(is_far, is_worse, is_far)
