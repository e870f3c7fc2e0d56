"""Linear stability, read off a method's real step."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Complex, Float, PyTree

from .._core.inputs import as_count
from .._core.program import specialize
from .._core.switches import switch_reader
from .._core.tree import dot, is_finite, largest
from .._core.types import Flag, Numbers, Scalar, Y
from .._flow.base import AbstractFlow
from .._problem.base import AbstractProblem
from .method import Method, MethodState, as_method, is_counter, with_real_count

LATE = 10**6  # The step at which schedules are read, unless the user names one.
ROUNDING = 1e-12  # A radius this close to 1 is neutral.

# The search for the limit looks at this many steps at once. It starts with four such
# grids over seven decades past the likely range, and then narrows five times.
_GRID = 128
_FIRST_GRIDS = 4
_MARGIN = 1e7
_ROUNDS = 6
_START_UP_STEPS = 8

# The model is held against so many real steps, from this near a minimizer.
_TRIALS = 16
_TRIAL_SIZE = 60
_TRIAL_STEP = 0.1
_NUDGE = 1e-30
_MISFIT = 1e-6
# A switch that flips between each two of these multiples of k is taken to go on.
_LATER = (1.0, 3.0, 9.0, 27.0)


class _Mode(eqx.Module, AbstractProblem):
    """The field λz in the complex plane, on pairs of real coordinates."""

    eigenvalue: Complex[Array, ""]

    def gradient(self, w: Float[Array, " n"]) -> Float[Array, " n"]:
        x, y = w.reshape(-1, 2).T
        turned = jnp.stack([-y, x], axis=1).ravel()
        return self.eigenvalue.real * w + self.eigenvalue.imag * turned

    def value(self, w: Float[Array, " n"]) -> Scalar:
        return dot(w, self.gradient(w)) / 2


def _is_float_scalar(leaf: Array) -> bool:
    return eqx.is_inexact_array(leaf) and leaf.ndim == 0


def _is_vector(leaf: Array) -> bool:
    return eqx.is_inexact_array(leaf) and leaf.ndim > 0


def _jacobian(function: Callable[[PyTree], PyTree], point: PyTree) -> Array:
    """The Jacobian in the vectors of `point`; counters and scalars are held fixed."""
    vectors, rest = eqx.partition(point, _is_vector)
    flat, unravel = ravel_pytree(vectors)
    image = lambda z: eqx.filter(function(eqx.combine(unravel(z), rest)), _is_vector)
    return jax.jacfwd(lambda z: ravel_pytree(image(z))[0])(flat)


def _late_state(
    method: Method, f: _Mode, step: Scalar, k: Scalar, size: int
) -> MethodState:
    """The state at the minimizer, at step k."""
    state = method.start(f, k * step, step, jnp.zeros(size))
    if any(map(_is_float_scalar, jax.tree.leaves(state.solver_state))):
        # Such scalars may mark the first steps, which are not the ones that count.
        state = method.start(f, (k - _START_UP_STEPS) * step, step, jnp.zeros(size))
        state = method.advance_by(f, state, _START_UP_STEPS)
    at_k = lambda leaf: jnp.full_like(leaf, k) if is_counter(leaf) else leaf
    return dataclasses.replace(
        state, solver_state=jax.tree.map(at_k, state.solver_state)
    )


def _step_matrix(method: Method, eigenvalue: Array, step: Scalar, k: Scalar) -> Array:
    f = _Mode(eigenvalue)
    state = _late_state(method, f, step, k, size=2)
    jacobian = _jacobian(lambda state: method.advance(f, state), state)
    return jnp.where(is_finite(state.y), jacobian, jnp.nan)


def _step_matrices(
    method: Method,
    eigenvalues: Complex[Array, " pairs"],
    steps: Float[Array, " pairs"],
    k: Scalar,
) -> Float[Array, "pairs n n"]:
    return jax.vmap(lambda *pair: _step_matrix(method, *pair, k))(eigenvalues, steps)


def _misfit(method: Method, k: Scalar) -> Scalar:
    """How far real steps near a minimizer, in many dimensions, are from the model.

    The model is one small matrix, which acts on each coordinate alike.
    """
    eigenvalue = jnp.asarray(1 + 0j)
    step = jnp.asarray(_TRIAL_STEP)
    matrix = _step_matrix(method, eigenvalue, step, k)[::2, ::2]
    f = _Mode(eigenvalue)
    state = _late_state(method, f, step, k, _TRIAL_SIZE)
    vectors, rest = eqx.partition(state, _is_vector)
    flat, unravel = ravel_pytree(vectors)

    def stepped(z: Array) -> Array:
        new = method.advance(f, eqx.combine(unravel(z), rest))
        return ravel_pytree(eqx.filter(new, _is_vector))[0]

    def gap(nudge: Array) -> Scalar:
        change = (stepped(flat + _NUDGE * nudge) - stepped(flat)) / _NUDGE
        return largest(change - (matrix @ nudge.reshape(len(matrix), -1)).ravel())

    nudges = jax.random.normal(jax.random.key(0), (_TRIALS, flat.size))
    # An entry that is not 0 at the minimizer, such as a probe, can't take so little.
    return jax.vmap(gap)(jnp.where(flat == 0, nudges, 0)).max() / largest(matrix)


def _keeps_switching(method: Method, k: Scalar) -> Flag:
    """Whether its program has a switch in k that flips again and again past k."""
    f = _Mode(jnp.asarray(1 + 0j))
    step = jnp.asarray(_TRIAL_STEP)
    state = method.start(f, jnp.ones(()), step, jnp.zeros(2))

    def step_at(k: Scalar, y: Y) -> Y:
        late = dataclasses.replace(with_real_count(state, k), t0=k * step, y=y)
        return method.advance(f, late).y

    read = switch_reader(step_at, k, state.y)
    if read is None:
        return jnp.bool_(False)
    late = jnp.maximum(k, LATE) * jnp.array(_LATER)
    labels = jax.vmap(lambda k: read(k).labels)(late)
    return jnp.any(jnp.all(labels[1:] != labels[:-1], axis=0))


def _doubts(method: Method, k: Scalar) -> tuple[Scalar, Flag]:
    return _misfit(method, k), _keeps_switching(method, k)


def _check_linear_model(method: Method, k: int) -> None:
    """Refuse a method whose stable steps the eigenvalues alone don't decide."""
    undecided = f"Eigenvalues don't decide the stable steps of {method.label}, as"
    with jax.enable_x64(True):
        try:
            found = specialize(_doubts, method, np.float64(k))(np.float64(k))
        except (TypeError, ValueError, IndexError) as error:
            raise ValueError(
                f"{undecided} it needs parameters of one shape."
            ) from error
    misfit, keeps_switching = found
    if keeps_switching:
        raise ValueError(f"{undecided} its step keeps changing with k or the time.")
    if misfit > _MISFIT:
        raise ValueError(
            f"{undecided} it treats coordinates differently, or switches however close "
            "it is to a minimizer, as a sign or a restart does."
        )


def _as_eigenvalues(eigenvalues: Numbers) -> np.ndarray:
    values = np.asarray(eigenvalues, complex)
    if values.size == 0 or not np.isfinite(values).all():
        raise ValueError("`eigenvalues` must hold finite numbers, and at least one.")
    return values


class _Radii:
    """A method's spectral radii, for so many pairs of an eigenvalue and a step."""

    def __init__(self, method: Method, num_pairs: int, k: int):
        self._label = as_method(method).label
        self._holds_position = method.flow.holds_position
        self._k = np.float64(as_count("k", k, 0))
        examples = (np.empty(num_pairs, complex), np.empty(num_pairs), self._k)
        with jax.enable_x64(True):
            self._matrices = specialize(_step_matrices, method, *examples)

    def __call__(self, eigenvalues: np.ndarray, steps: np.ndarray) -> np.ndarray:
        eigenvalues, steps = np.broadcast_arrays(eigenvalues, steps)
        with jax.enable_x64(True):
            found = self._matrices(eigenvalues.ravel(), steps.ravel(), self._k)
            matrices = np.asarray(found)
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
        radii = np.full(len(matrices), np.inf)
        radii[is_usable] = abs(np.linalg.eigvals(matrices[is_usable])).max(axis=1)
        return radii.reshape(steps.shape)


def mode_radii(
    method: Method, eigenvalues: Numbers, steps: Numbers, k: int = LATE
) -> np.ndarray:
    """The spectral radius at each eigenvalue and step, which broadcast together."""
    pairs = (_as_eigenvalues(eigenvalues), np.asarray(steps, float))
    _check_linear_model(as_method(method), as_count("k", k, 0))
    return _Radii(method, np.broadcast(*pairs).size, k)(*pairs)


def spectral_radius(
    method: Method, eigenvalues: Numbers, step: Numbers, *, k: int = LATE
) -> np.ndarray:
    """The largest factor by which one step scales an error.

    Args:
        method: a method that is smooth at a minimizer.
        eigenvalues: curvatures or, for a game, the complex eigenvalues of its field's
            Jacobian.
        step: a step, or an array of them.
        k: schedules are read at this step, and at the time k·step.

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


def max_stable_step(method: Method, eigenvalues: Numbers, *, k: int = LATE) -> float:
    """The step up to which `spectral_radius` stays at most 1.

    Args:
        method: a method that is smooth at a minimizer.
        eigenvalues: curvatures or, for a game, the complex eigenvalues of its field's
            Jacobian.
        k: schedules are read at this step, and at the time k·step.

    Returns:
        The limit: 0 if no step is stable, and infinite if all are.

    Example:
        >>> print(f"{ctopt.max_stable_step(ctopt.gradient_descent(), [1, 4]):.6f}")
        0.500000
    """
    if np.ndim(eigenvalues) > 1:
        raise ValueError("`eigenvalues` must be a list of numbers, not a matrix.")
    values = _as_eigenvalues(eigenvalues).ravel()
    _check_linear_model(as_method(method), as_count("k", k, 0))
    return linear_limit(method, values, k)


def linear_limit(method: Method, values: np.ndarray, k: int = LATE) -> float:
    """The limit for the method's linearization, whether or not that decides."""
    radii = _Radii(method, _GRID * len(values), k)
    excess = lambda steps: radii(values, steps[:, None]).max(-1) - 1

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


def _flow_matrices(
    flow: AbstractFlow, eigenvalues: Complex[Array, " modes"], t: Scalar
) -> Float[Array, "modes n n"]:
    def matrix(eigenvalue: Array) -> Array:
        f = _Mode(eigenvalue)
        return _jacobian(lambda y: flow(t, y, f), flow.init(t, jnp.zeros(2), f))

    return jax.vmap(matrix)(eigenvalues)


def growth_rates(flow: AbstractFlow, eigenvalues: Numbers, t: float) -> np.ndarray:
    """The flow's exponential growth rate at each eigenvalue."""
    arguments = (_as_eigenvalues(eigenvalues), np.float64(t))
    with jax.enable_x64(True):
        matrices = np.asarray(specialize(_flow_matrices, flow, *arguments)(*arguments))
    return np.linalg.eigvals(matrices).real.max(axis=1)
