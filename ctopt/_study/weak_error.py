"""How far the means of a method lie from those of its SDE, sampled until that shows."""

from typing import NamedTuple

import numpy as np

from .._core.inputs import as_count
from .ensemble import BINS, Ensemble, Sums, bytes_a_gradient, standard_error
from .reference import Subject

# An error counts from so many standard errors on, and sampling aims at that many.
CLEAR = 4
_PRECISE = 16
_FIRST_SAMPLES = 128
# The default budget: paths times steps times a step's bytes, with their overhead.
_WORK = 2**34
_OVERHEAD = 2**12
_ROUNDING = 1e-10  # Relative. Paths without noise differ by no less.


class Estimate(NamedTuple):
    value: float
    error: float  # The standard error.

    @property
    def is_clear(self) -> bool:
        return self.value > CLEAR * self.error

    def __str__(self) -> str:
        if self.value < 2 * self.error:
            return f"below {self.value + 2 * self.error:.0e}"
        return f"{self.value:.2e} ± {self.error:.0e}"

    def wants_more(self, room: float) -> bool:
        """Whether so many times the samples could make it clear, or more precise."""
        at_most = self.value + 2 * self.error
        has_hope = at_most > CLEAR * self.error / np.sqrt(room)
        return bool(has_hope and self.value < _PRECISE * self.error)


class WeakError(NamedTuple):
    """Each as a root mean square over the rows."""

    of_mean: Estimate  # The position's.
    of_value: Estimate  # The objective's mean.
    of_spread: Estimate  # The trace of the position's covariance.


def _distance(a: np.ndarray, b: np.ndarray) -> Estimate:
    """Of two jackknives. Their noise alone makes a distance, which is taken out."""
    gaps = a - b
    gap = gaps.mean(axis=0)
    square = np.mean(gap**2) - np.mean(standard_error(gaps) ** 2)
    along = gaps @ gap / (np.linalg.norm(gap) * np.sqrt(len(gap)) or 1)
    error = max(standard_error(along), _ROUNDING * abs(a).max())
    return Estimate(float(np.sqrt(np.maximum(square, 0))), float(error))


def weak_error(method: Sums, equation: Sums) -> WeakError:
    a, b = method.without_each_bin(), equation.without_each_bin()
    # A row's error is the norm over its coordinates.
    means = (np.sqrt(x.w.shape[-1]) * x.w.reshape(BINS, -1) for x in (a, b))
    return WeakError(
        _distance(*means), _distance(a.value, b.value), _distance(a.spread, b.spread)
    )


def most_samples(subject: Subject, num_steps: int, given: int | None) -> int:
    if given is not None:
        return as_count("max_samples", given, 1)
    work = max(num_steps, 1) * (_OVERHEAD + bytes_a_gradient(subject))
    return max(_FIRST_SAMPLES, _WORK // work)


def sample_until_clear(method: Ensemble, equation: Ensemble, most: int) -> WeakError:
    count = min(_FIRST_SAMPLES, most)
    while True:
        method.grow_to(count)
        equation.grow_to(count)
        found = weak_error(method.sums, equation.sums)
        if count >= most or not any(x.wants_more(most / count) for x in found):
            return found
        count = min(2 * count, most)
