"""What the Jacobian of a problem's field tells at a point."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from .._core.compile import compiled
from .._core.krylov import LinearMap, Projection, arnoldi, krylov_size
from .._core.linear import linearized, mode_of
from .._core.tree import (
    dtype_of,
    full_precision,
    largest,
    norm,
    row,
    scatter_like,
    size_of,
)
from .._core.types import Flag, Params, Scalar
from .._core.vectors import Vector, as_vector
from .base import AbstractProblem

# Rows and columns are brought to one size in this many rounds, of two products each.
_BALANCING_ROUNDS = 4
# A curvature or a slope within this many roundings of zero is noise.
_ROUNDINGS = 3
# The noise is measured at so many points, so many roundings away.
_NOISE_SAMPLES = 3
_WOBBLE = 8
# A step within so many times a coordinate's noise is noise, up to so many roundings.
_ABOVE_NOISE = 30
_MOST_BLUR = 300
# As shares of the largest curvature, after balancing and as it is.
_CLEARLY_NEGATIVE = 0.05
_NEGATIVE = 1e-4
# Towards the minimum of |w|ᵖ, Newton's step leaves about a third of the slope, and goes
# 1/(p − 1) of the way. So a step that leaves this much is lengthened, as for p ≤ 11.
_SLOPE_LEFT = 0.1
_FLAT_MINIMUM = 10


def flat_jacobian(problem: AbstractProblem, w: Params) -> LinearMap:
    _, unravel = as_vector(w)
    jacobian = linearized(problem.gradient, w, mode_of(problem.gradient, w))
    return lambda direction: as_vector(jacobian(unravel(direction)))[0]


@compiled
def _hessenberg(problem: AbstractProblem, w: Params) -> Float[Array, "size size"]:
    start = scatter_like(as_vector(w)[0])
    return arnoldi(flat_jacobian(problem, w), start).matrix[:-1]


def estimate_eigenvalues(problem: AbstractProblem, w: Params) -> np.ndarray:
    """Up to 24 numbers that span the spectrum, for as many Jacobian-vector products."""
    matrix = np.nan_to_num(np.asarray(_hessenberg(problem, w), float))
    eigenvalues = np.linalg.eigvals(matrix).astype(complex)
    return np.real(eigenvalues) + 0j if problem.is_objective else eigenvalues


def _residual(problem: AbstractProblem, w: Params) -> Scalar:
    """The size of what a least squares objective of this value would square."""
    value = problem(w) if problem.is_objective else 0
    return jnp.sqrt(abs(jnp.asarray(value, dtype_of(w))))


def rounding_noise(problem: AbstractProblem, w: Params) -> Scalar:
    """The change of the gradient when w or a residual changes in its last digit."""
    flat, _ = as_vector(w)
    probe = scatter_like(flat)
    images = jax.lax.map(flat_jacobian(problem, w), jnp.stack([flat * probe, probe]))
    of_position, curvature = jnp.linalg.norm(jnp.nan_to_num(images), axis=1)
    of_residual = _residual(problem, w) * jnp.sqrt(curvature)
    return float(jnp.finfo(flat.dtype).eps) * (of_position + of_residual)


def _balance(jacobian: LinearMap, like: Vector) -> tuple[Vector, Bool[Array, " n"]]:
    """The diagonal D for which the rows of D·J·D are alike, and the empty rows."""

    def improve(scales: Vector, probes: Float[Array, "2 n"]) -> tuple[Vector, Array]:
        images = jax.lax.map(lambda probe: scales * jacobian(scales * probe), probes)
        sizes = abs(images).max(axis=0)
        return scales / jnp.sqrt(jnp.where(sizes > 0, sizes, 1)), sizes == 0

    probes = scatter_like(jnp.zeros((_BALANCING_ROUNDS, 2, like.size), like.dtype))
    scales, is_empty = jax.lax.scan(improve, jnp.ones_like(like), probes)
    return scales, is_empty[0]


def _leaves_saddle(matrix: Float[Array, "n n"], slope: Scalar, noise: Scalar) -> Flag:
    """Whether the slope, along the first axis, has a part in negative curvature."""
    curvatures, vectors = jnp.linalg.eigh(matrix)
    is_negative = curvatures < -_CLEARLY_NEGATIVE * abs(curvatures).max()
    share = abs(vectors[0])
    is_real = (slope * share > noise) & (
        share > _ROUNDINGS * jnp.finfo(slope.dtype).eps
    )
    return jnp.any(is_negative & is_real)


def _curves_down(matrix: Float[Array, "n n"]) -> Flag:
    curvatures = jnp.linalg.eigvalsh(matrix)
    return curvatures[0] < -_NEGATIVE * abs(curvatures).max()


class NewtonStep(NamedTuple):
    step: Params
    blur: Params  # As much of it may be noise.
    is_inert: PyTree[Bool[Array, "..."]]  # Coordinates with no slope and no curvature.
    is_at_saddle: Flag  # Whether or not the slope leads away from it.
    work: int  # In gradients.


def newton_step(problem: AbstractProblem, w: Params, g: Params) -> NewtonStep:
    """How far a minimizer, or a zero of the field, seems to be in each coordinate.

    The system is balanced first, so that small curvatures survive beside large ones.
    """
    flat, unravel = as_vector(w)
    jacobian = flat_jacobian(problem, w)
    scales, is_empty = _balance(jacobian, flat)
    slope = scales * as_vector(g)[0]
    # At unit size, since the square of a tiny slope underflows.
    unit = jnp.where(largest(slope) > 0, largest(slope), 1)
    size = unit * norm(slope / unit)
    # A way down from a saddle may be one of which the slope has no digit yet. So an
    # objective is also seen from anywhere and as it is, by the same compiled code.
    views = [(scales, slope / unit)]
    if problem.is_objective:
        views.append((jnp.ones_like(flat), scatter_like(flat)))

    def project(view: Float[Array, "2 n"]) -> Projection:
        scales, start = view
        return arnoldi(lambda x: scales * jacobian(scales * x), start)

    projections = jax.lax.map(project, jnp.array(views))
    basis, matrix = row(projections, 0)
    if problem.is_objective:
        # This gives the step that lowers the objective most. The one that leaves the
        # least slope would pass over a valley whose curvature is far below the others.
        matrix = matrix.at[-1].set(0)

    left, gains, right = jnp.linalg.svd(matrix, full_matrices=False)
    shares = size * left[0]
    eps = float(jnp.finfo(flat.dtype).eps)
    least = _ROUNDINGS * eps * jnp.maximum(gains[0], 1)
    is_curved = gains > least

    # A coordinate at zero has no last digit, but the residuals that it enters have.
    digits = eps * (abs(flat) + jnp.where(is_empty, 0, scales) * _residual(problem, w))

    def rounding_change(probe: Vector) -> tuple[Vector, Array, Scalar]:
        """The slope's noise: by coordinate, by share, and in all flat directions."""
        nearby = flat + _WOBBLE * digits * probe
        there, _ = as_vector(problem.gradient(unravel(nearby)))
        change = scales * (there - jacobian(nearby - flat)) - slope
        of_shares = basis @ change @ left
        curved = left @ jnp.where(is_curved, of_shares, 0) @ basis
        return abs(change), abs(of_shares), norm(change - curved)

    with full_precision():
        probes = scatter_like(jnp.zeros((_NOISE_SAMPLES, flat.size), flat.dtype))
        changes, share_changes, flat_changes = jax.lax.map(rounding_change, probes)
        noise = _ROUNDINGS * flat_changes.max()
        # Without curvature, a slope is noise, or else leads far away.
        is_real = is_curved | (abs(shares) > _ROUNDINGS * share_changes.max(axis=0))
        lengths = jnp.where(is_real, shares / jnp.maximum(gains, least), 0)
        step = scales * (lengths @ right @ basis[:-1])
        there, _ = as_vector(problem.gradient(unravel(flat - step)))
        is_flattening = (scales * there) @ slope > _SLOPE_LEFT * (slope @ slope)
    step = jnp.where(is_flattening, _FLAT_MINIMUM * step, step)
    work = len(views) * krylov_size(size_of(w))
    work += 2 * _BALANCING_ROUNDS + 2 * _NOISE_SAMPLES + 1
    blur = jnp.minimum(
        _ABOVE_NOISE * scales * changes.max(axis=0), _MOST_BLUR * digits.max()
    )
    is_inert = unravel((is_empty & (slope == 0)).astype(flat.dtype))
    is_at_saddle = jnp.bool_(False)
    if problem.is_objective:
        step = jnp.where(_leaves_saddle(matrix[:-1], size, noise), jnp.inf, step)
        is_at_saddle = _curves_down(projections.matrix[1, :-1])
    return NewtonStep(
        step=unravel(step),
        blur=unravel(blur),
        is_inert=jax.tree.map(lambda x: x > 0, is_inert),
        is_at_saddle=is_at_saddle,
        work=work,
    )
