"""A stiff solver for thousands of unknowns, on one eigendecomposition of the Hessian.

It is a W-method: its order holds with any matrix in the Jacobian's place. In the
Hessian's eigenvectors a flow falls apart into modes of one or two numbers, so a linear
system costs two products with a vector at any step, and for ISHD as for gradient flow.
"""

from typing import ClassVar, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.linear import linearized, mode_of
from .._core.tree import dtype_of, full_precision, norm, scatter_like, size_of
from .._core.types import Count, FlagLike, Params, Scalar
from .._flow.flat import Flat, FlatFlow
from .._problem.base import AbstractProblem, Problem
from .._problem.curvature import flat_jacobian
from .._problem.operator import Operator
from .base import AbstractSolver, Rates, Step
from .terms import Terms, field_of

# The coefficients of Rang and Angermann's ROS34PW2.
_DIAGONAL = 0.435866521508459
_POINTS = np.array(
    [
        [0, 0, 0, 0],
        [0.87173304301691801, 0, 0, 0],
        [0.84457060015369423, -0.11299064236484185, 0, 0],
        [0, 0, 1, 0],
    ]
)
_COUPLING = _DIAGONAL * np.eye(4) + np.array(
    [
        [0, 0, 0, 0],
        [-0.87173304301691801, 0, 0, 0],
        [-0.90338057013044082, 0.054180672388095326, 0, 0],
        [0.24212380706095346, -1.2232505839045147, 0.54526025533510214, 0],
    ]
)
_WEIGHTS = (_POINTS + _COUPLING)[-1]
_EMBEDDED = np.array([0.37810903145819369, -0.096042292212423178, 0.5, _DIAGONAL / 2])
_NODES = _POINTS.sum(axis=1)
# Inside a step it is a parabola of order 2, on which a stiff mode falls as (1 − θ)².
_CONDITIONS = [
    np.ones(4),
    _NODES,
    _COUPLING.sum(axis=1),
    np.linalg.solve(_POINTS + _COUPLING, np.ones(4)),
]
_FIRST_SLOPE = np.linalg.solve(_CONDITIONS, [1, 0, 0, 2])
# In these variables the stages need no product with the matrix (Hairer and Wanner).
_INVERSE = np.linalg.inv(_COUPLING)
_STAGE_TABLE = (_POINTS @ _INVERSE, np.eye(4) / _DIAGONAL - _INVERSE, _NODES)
_OUTPUTS = np.array([_WEIGHTS, _WEIGHTS - _EMBEDDED, _FIRST_SLOPE]) @ _INVERSE

# A step solves for its four stages and for its check of the Hessian.
SOLVES_A_STEP = 5
_COLUMNS_AT_ONCE = 128
# So much of a fresh direction joins the power iteration, which could else lose a mode.
_FRESH_SHARE = 1e-2


class Spectrum(NamedTuple):
    curvatures: Float[Array, " n"]
    vectors: Float[Array, "n n"]  # One a row.


def hessian_spectrum(problem: AbstractProblem, w: Params) -> Spectrum:
    product = flat_jacobian(problem, w)
    units = jnp.eye(size_of(w), dtype=dtype_of(w))
    with full_precision():
        hessian = jax.lax.map(product, units, batch_size=_COLUMNS_AT_ONCE)
        curvatures, vectors = jnp.linalg.eigh(hessian)
    return Spectrum(curvatures, vectors.T)


def _mode_matrices(
    flow: FlatFlow, t: Scalar, curvatures: Float[Array, " n"], parts: int
) -> Float[Array, "parts parts n"]:
    """The flow is linear in its state and its gradient, so unit states show them."""
    modes = Operator(lambda w: curvatures * w)

    def column(unit: Float[Array, " parts"]) -> Flat:
        y = tuple(jnp.full_like(curvatures, x) for x in unit)
        return jnp.stack(jax.tree.leaves(flow.flow(t, y if parts > 1 else y[0], modes)))

    return jax.vmap(column, out_axes=1)(jnp.eye(parts, dtype=curvatures.dtype))


def _inverse(matrices: Float[Array, "parts parts n"]) -> Float[Array, "parts parts n"]:
    if len(matrices) == 1:
        return 1 / matrices
    (a, b), (c, d) = matrices
    return jnp.array([[d, -b], [-c, a]]) / (a * d - b * c)[None, None]


def _real_parts(matrices: Float[Array, "parts parts n"]) -> Float[Array, "parts n"]:
    """Of each one's eigenvalues."""
    if len(matrices) == 1:
        return matrices[0]
    (a, b), (c, d) = matrices
    spread = jnp.sqrt(jnp.maximum((a - d) ** 2 / 4 + b * c, 0))
    return jnp.stack([(a + d) / 2 - spread, (a + d) / 2 + spread])


class _State(NamedTuple):
    probe: Float[Array, " n"]  # Turns towards where the Hessian has changed most.
    rates: Rates
    work: Count


class Spectral(AbstractSolver, diffrax.AbstractAdaptiveSolver):
    """For the flat state of a flow that treats all coordinates alike."""

    spectrum: Spectrum

    interpolation_cls: ClassVar = diffrax.ThirdOrderHermitePolynomialInterpolation
    is_stiff: ClassVar[bool] = True
    takes_flat_state: ClassVar[bool] = True

    def order(self, terms: Terms) -> int:
        return 3

    def work(self, state: _State) -> Count:
        return state.work

    def rates(self, terms: Terms, step: Step) -> Rates:
        return step.state.rates

    def init(
        self, terms: Terms, t0: Scalar, t1: Scalar, y0: Flat, args: Problem
    ) -> _State:
        zero = jnp.zeros((), y0.dtype)
        return _State(jnp.zeros_like(y0[0]), Rates(zero, zero, zero), jnp.int32(0))

    def step(
        self,
        terms: Terms,
        t0: Scalar,
        t1: Scalar,
        y0: Flat,
        args: Problem,
        solver_state: _State,
        made_jump: FlagLike,
    ) -> Step:
        with full_precision():
            return self._step(terms, t0, t1, y0, args, solver_state)

    def _step(
        self, terms: Terms, t0: Scalar, t1: Scalar, y0: Flat, f: Problem, old: _State
    ) -> Step:
        flow = field_of(terms)
        assert isinstance(flow, FlatFlow)
        h = terms.contr(t0, t1)
        curvatures, vectors = self.spectrum
        matrices = h * _mode_matrices(flow, t0, curvatures, len(y0))
        identity = jnp.eye(len(y0), dtype=y0.dtype)[:, :, None]
        inverse = _inverse(identity / _DIAGONAL - matrices)

        def solve(forcing: Flat) -> Flat:
            by_mode = jnp.stack([vectors @ part for part in forcing])
            solved = jnp.sum(inverse * by_mode[None], axis=1)
            return jnp.stack([part @ vectors for part in solved])

        def next_stage(stages: Array, row: tuple[Array, ...]) -> tuple[Array, None]:
            index, points, coupling, node = row
            point = y0 + jnp.tensordot(points, stages, 1)
            slope = terms.vf(t0 + node * (t1 - t0), point, f)
            forcing = h * slope + jnp.tensordot(coupling, stages, 1)
            return stages.at[index].set(solve(forcing)), None

        table = [jnp.asarray(x, y0.dtype) for x in _STAGE_TABLE]
        blank = jnp.zeros((len(_NODES), *y0.shape), y0.dtype)
        stages, _ = jax.lax.scan(next_stage, blank, (jnp.arange(len(_NODES)), *table))
        change, error, k0 = jnp.tensordot(_OUTPUTS.astype(y0.dtype), stages, 1)
        y1 = y0 + change

        # A power iteration on what a solve with the old Hessian leaves of the new one.
        fresh = scatter_like(old.probe)
        probe = old.probe + _FRESH_SHARE * fresh / norm(fresh)
        direction = jnp.zeros_like(y0).at[0].set(probe / norm(probe))
        field = lambda y: h * terms.vf(t0, y, f)
        image = linearized(field, y1, mode_of(field, y1))(direction)
        left = (solve(image - direction / _DIAGONAL) + direction)[0]
        real_parts = _real_parts(matrices)
        rates = Rates(
            decay=-real_parts.min(),
            growth=jnp.maximum(real_parts.max(), 0),
            drift=norm(left),
        )
        probe = left / jnp.where(norm(left) > 0, norm(left), 1)
        return Step(
            y=y1,
            error=error,
            dense_info={"y0": y0, "y1": y1, "k0": k0, "k1": 2 * change - k0},
            state=_State(probe, rates, old.work + SOLVES_A_STEP),
        )
