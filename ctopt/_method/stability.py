"""Linear stability, read off a method's real step."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np

from .._core.inputs import as_count
from .._core.program import specialize
from .._core.types import Numbers
from .._flow.base import AbstractFlow
from .linear_model import LATE, check_linear_model, flow_matrices, step_matrices
from .method import Method, as_method

ROUNDING = 1e-12  # A radius this close to 1 is neutral.

# The search for the limit looks at this many steps at once. It starts with four such
# grids over seven decades past the likely range, and then narrows five times.
_GRID = 128
_FIRST_GRIDS = 4
_MARGIN = 1e7
_ROUNDS = 6
# A schedule is read at these steps too, each of which stands for those since the last.
_EARLIER = np.geomspace(8, LATE, 48).round()
# Errors may grow by this factor on the way to a late step, or the run counts as lost.
_MOST_GROWTH = 1e6


def _as_eigenvalues(eigenvalues: Numbers) -> np.ndarray:
    values = np.asarray(eigenvalues, complex)
    if values.size == 0 or not np.isfinite(values).all():
        raise ValueError("`eigenvalues` must hold finite numbers, and at least one.")
    return values


def _radii(matrices: np.ndarray) -> np.ndarray:
    is_usable = np.isfinite(matrices).all(axis=(-2, -1))
    radii = np.full(is_usable.shape, np.inf)
    radii[is_usable] = abs(np.linalg.eigvals(matrices[is_usable])).max(axis=-1)
    return radii


class _Radii:
    """A method's spectral radii, for so many pairs of an eigenvalue and a step."""

    def __init__(self, method: Method, num_pairs: int):
        self._label = as_method(method).label
        self._holds_position = method.flow.holds_position
        examples = (np.empty(num_pairs, complex), np.empty(num_pairs), np.float64(0))
        with jax.enable_x64(True):
            self._matrices = specialize(step_matrices, method, *examples)

    def _at(self, eigenvalues: np.ndarray, steps: np.ndarray, k: float) -> np.ndarray:
        with jax.enable_x64(True):
            found = self._matrices(eigenvalues.ravel(), steps.ravel(), np.float64(k))
            return np.asarray(found)

    def _with_early_growth(
        self, eigenvalues: np.ndarray, steps: np.ndarray, late: np.ndarray
    ) -> np.ndarray:
        """The late radii, or the worst ones where errors blow up before that."""
        earlier = np.stack([self._at(eigenvalues, steps, k) for k in _EARLIER])
        if np.all(earlier == late):
            return _radii(late)
        radii = _radii(earlier)
        tiny = np.finfo(float).tiny
        rates = np.log(np.clip(radii, tiny, 1 / tiny))
        growth = np.cumsum(rates * np.diff(_EARLIER, prepend=0)[:, None], axis=0)
        blows_up = growth.max(axis=0) > np.log(_MOST_GROWTH)
        return np.where(blows_up, radii.max(axis=0), radii[-1])

    def __call__(
        self, eigenvalues: np.ndarray, steps: np.ndarray, k: int | None
    ) -> np.ndarray:
        """At step k, or else for the whole run."""
        eigenvalues, steps = np.broadcast_arrays(eigenvalues, steps)
        matrices = self._at(eigenvalues, steps, LATE if k is None else k)
        is_usable = np.isfinite(matrices).all(axis=(1, 2))
        if not (is_usable.any() or self._holds_position):
            raise ValueError(
                f"The flow of {self._label} has a state other than its position, so "
                "its stable steps depend on where the minimizer lies."
            )
        if not is_usable.any():
            raise ValueError(
                f"{self._label} has no linearization at a minimizer, because it "
                "divides by the size of the gradient, so curvature can't tell its "
                "stable steps."
            )
        if k is None:
            return self._with_early_growth(eigenvalues, steps, matrices).reshape(
                steps.shape
            )
        return _radii(matrices).reshape(steps.shape)


def _checked_step_number(method: Method, k: int | None) -> int | None:
    k = None if k is None else as_count("k", k, 0)
    check_linear_model(as_method(method), LATE if k is None else k)
    return k


def mode_radii(
    method: Method, eigenvalues: Numbers, steps: Numbers, k: int | None
) -> np.ndarray:
    """The spectral radius at each eigenvalue and step, which broadcast together."""
    pairs = (_as_eigenvalues(eigenvalues), np.asarray(steps, float))
    k = _checked_step_number(method, k)
    return _Radii(method, np.broadcast(*pairs).size)(*pairs, k)


def spectral_radius(
    method: Method, eigenvalues: Numbers, step: Numbers, *, k: int | None = None
) -> np.ndarray:
    """The largest factor by which one step scales an error.

    Args:
        method: a method that is smooth at a minimizer.
        eigenvalues: curvatures or, for a game, the complex eigenvalues of its field's
            Jacobian.
        step: a step, or an array of them.
        k: schedules are read at this step, and at the time k·step. By default they
            are read late, unless errors would grow a millionfold before that.

    Returns:
        For each step, the largest radius over the eigenvalues.

    Example:
        >>> print(ctopt.spectral_radius(ctopt.gradient_descent(), [1, 4], 0.25))
        0.75
    """
    if not np.all(np.asarray(step) > 0):
        raise ValueError(f"`step` must be above 0, but it is {step}.")
    steps = np.asarray(step, float)[..., None]
    return mode_radii(method, np.ravel(eigenvalues), steps, k).max(-1)


def max_stable_step(
    method: Method, eigenvalues: Numbers, *, k: int | None = None
) -> float:
    """The step up to which `spectral_radius` stays at most 1.

    Args:
        method: a method that is smooth at a minimizer.
        eigenvalues: curvatures or, for a game, the complex eigenvalues of its field's
            Jacobian.
        k: schedules are read at this step, and at the time k·step. By default they
            are read late, unless errors would grow a millionfold before that.

    Returns:
        The limit: 0 if no step is stable, and infinite if all are.

    Example:
        >>> print(f"{ctopt.max_stable_step(ctopt.gradient_descent(), [1, 4]):.6f}")
        0.500000
    """
    if np.ndim(eigenvalues) > 1:
        raise ValueError("`eigenvalues` must be a list of numbers, not a matrix.")
    values = _as_eigenvalues(eigenvalues).ravel()
    return linear_limit(method, values, _checked_step_number(method, k))


def linear_limit(method: Method, values: np.ndarray, k: int | None = LATE) -> float:
    """The limit for the method's linearization, whether or not that decides."""
    radii = _Radii(method, _GRID * len(values))
    excess_at = lambda k, steps: radii(values, steps[:, None], k).max(-1) - 1
    limit = _first_unstable(partial(excess_at, LATE if k is None else k), values)
    if k is not None or limit == 0:
        return limit
    # Reading a whole schedule is slow, and seldom lowers the limit.
    if limit < np.inf and excess_at(None, np.full(_GRID, limit))[0] <= ROUNDING:
        return limit
    return _first_unstable(partial(excess_at, None), values)


def _first_unstable(
    excess: Callable[[np.ndarray], np.ndarray], values: np.ndarray
) -> float:
    """`excess` says by how much the radius at each of a grid of steps is above 1."""
    # Steps scale as 1/λ for first-order flows, and as 1/√λ for inertial ones.
    size = abs(values).max() or 1.0
    low, high = sorted([1 / size, size**-0.5])
    steps = np.geomspace(low / _MARGIN, high * _MARGIN, _FIRST_GRIDS * _GRID)
    for _ in range(_ROUNDS):
        grids = steps.reshape(-1, _GRID)
        is_unstable = np.concatenate(list(map(excess, grids))) > ROUNDING
        if is_unstable[0]:
            return 0.0
        if not is_unstable.any():
            return float("inf")
        first = is_unstable.argmax()
        steps = np.linspace(steps[first - 1], steps[first], _GRID)
    # A radius that only creeps past the rounding allowance was above 1 all along.
    creeps = excess(np.full(_GRID, 0.9 * steps[0]))[0] > ROUNDING / 4
    return 0.0 if creeps else float(steps[0])


def growth_rates(flow: AbstractFlow, eigenvalues: Numbers, t: float) -> np.ndarray:
    """The flow's exponential growth rate at each eigenvalue."""
    arguments = (_as_eigenvalues(eigenvalues), np.float64(t))
    with jax.enable_x64(True):
        matrices = np.asarray(specialize(flow_matrices, flow, *arguments)(*arguments))
    return np.linalg.eigvals(matrices).real.max(axis=1)
