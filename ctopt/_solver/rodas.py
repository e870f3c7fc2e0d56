"""A linearly implicit solver for small stiff flows."""

from typing import ClassVar, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import lu_factor, lu_solve
from jaxtyping import Array, Float, Int

from .._core.tree import (
    add,
    cast_floats,
    combine,
    dtype_of,
    full_precision,
    scatter_like,
)
from .._core.types import Count, FlagLike, Scalar, Y
from .._problem.base import Problem
from .base import AbstractSolver, Rates, Step
from .terms import Terms, as_one_term

_STAGES = 6
# Each applies the Jacobian twice, so that a complex pair does not make it alternate.
_POWER_ITERATIONS = 3
_SQUARINGS = 4


def _square(*rows: list[float]) -> np.ndarray:
    return np.array([row + [0.0] * (_STAGES - len(row)) for row in rows])


# The coefficients of Hairer and Wanner's RODAS, in their transformed variables.
_DIAGONAL = 0.25
_FIFTH = [1.221224509226641, 6.019134481288629, 12.53708332932087, -0.687886036105895]
_POINTS = _square(
    [],
    [1.544],
    [0.9466785280815826, 0.2557011698983284],
    [3.314825187068521, 2.896124015972201, 0.9986419139977817],
    _FIFTH,
    [*_FIFTH, 1.0],
)
_COUPLING = _square(
    [],
    [-5.6688],
    [-2.430093356833875, -0.2063599157091915],
    [-0.1073529058151375, -9.594562251023355, -20.47028614809616],
    [7.496443313967647, -10.24680431464352, -33.99990352819905, 11.7089089320616],
    [8.083246795921522, -7.981132988064893, -31.52159432874371, 16.31930543123136]
    + [-6.058818238834054],
)
_NODES = np.array([0.0, 0.386, 0.21, 0.63, 1.0, 1.0])
_DRIFTS = np.array([0.25, -0.1043, 0.1035, -0.0362, 0.0, 0.0])
_OUTPUTS = _square(
    [*_FIFTH, 1.0, 1.0],
    [0.0, 0.0, 0.0, 0.0, 0.0, 1.0],
    [10.12623508344586, -7.487995877610167, -34.80091861555747, -7.992771707568823]
    + [1.025137723295662],
    [-0.6762803392801253, 6.087714651680015, 16.43084320892478, 24.76722511418386]
    + [-6.594389125716872],
)


class _Stage(NamedTuple):
    """One row of each of the tables."""

    index: np.ndarray
    points: np.ndarray
    coupling: np.ndarray
    node: np.ndarray
    drift: np.ndarray


_TABLE = _Stage(np.arange(_STAGES, dtype="int32"), _POINTS, _COUPLING, _NODES, _DRIFTS)


class _State(NamedTuple):
    stiffness: Scalar
    work: Count
    growth: Scalar | None


def _spectral_radius(matrix: Float[Array, "n n"]) -> Scalar:
    def apply_twice(vector: Array, _: None) -> tuple[Array, Scalar]:
        image = matrix @ (matrix @ vector)
        size = jnp.linalg.norm(image)
        return image / jnp.where(size == 0, 1, size), size

    start = scatter_like(matrix[0])
    _, sizes = jax.lax.scan(apply_twice, start, length=_POWER_ITERATIONS)
    return jnp.sqrt(sizes[-1])


def _growth(factors: tuple[Float[Array, "n n"], Int[Array, " n"]]) -> Scalar:
    """The largest z = hλ, from powers of the inverse, whose eigenvalue is 1/(1 − z/4).

    Traces of the powers see the eigenvalues alone, however skew the matrix is.
    """
    triangles, pivots = factors
    identity = jnp.eye(len(triangles), dtype=triangles.dtype)
    power = lu_solve(factors, identity / _DIAGONAL)
    # Past z = 4 the eigenvalue is negative, and soon too small to see.
    swaps = jnp.sum(pivots != jnp.arange(len(pivots), dtype=pivots.dtype))
    is_negative = (swaps + jnp.sum(jnp.diag(triangles) < 0)) % 2 == 1
    for _ in range(_SQUARINGS):
        power = power @ power
    ratio = jnp.sum(power * power.T) / jnp.maximum(abs(jnp.trace(power)), 1)
    ratio = jnp.where(jnp.isnan(ratio) | is_negative, jnp.inf, jnp.maximum(ratio, 1))
    return (1 - ratio ** -(0.5**_SQUARINGS)) / _DIAGONAL


class Rodas4(AbstractSolver, diffrax.AbstractAdaptiveSolver):
    """Hairer and Wanner's L-stable Rosenbrock method of order 4.

    A step forms and factors one dense Jacobian, so it suits up to a few hundred
    unknowns. In `num_grads` each column of the Jacobian counts as one gradient.

    Example:
        >>> method = ctopt.Method(ctopt.GradientFlow(), ctopt.Rodas4())
        >>> ctopt.max_stable_step(method, [1.0, 1e6])
        inf
    """

    interpolation_cls: ClassVar = diffrax.ThirdOrderHermitePolynomialInterpolation
    is_stiff: ClassVar[bool] = True
    takes_flat_state: ClassVar[bool] = True
    _watches_growth: ClassVar[bool] = False

    def order(self, terms: Terms) -> int:
        return 4

    def work(self, state: _State) -> Count:
        return state.work

    def rates(self, terms: Terms, step: Step) -> Rates | None:
        state = step.state
        return None if state.growth is None else Rates(state.stiffness, state.growth)

    def with_tolerances(self, rtol: Scalar, atol: Scalar) -> "Rodas4":
        return _WatchfulRodas4()

    def init(
        self, terms: Terms, t0: Scalar, t1: Scalar, y0: Y, args: Problem
    ) -> _State:
        zero = jnp.zeros((), dtype_of(y0))
        growth = zero if self._watches_growth else None
        return _State(stiffness=zero, work=jnp.int32(0), growth=growth)

    def step(
        self,
        terms: Terms,
        t0: Scalar,
        t1: Scalar,
        y0: Y,
        args: Problem,
        solver_state: _State,
        made_jump: FlagLike,
    ) -> Step:
        with full_precision():
            return self._step(as_one_term(terms), t0, t1, y0, args, solver_state)

    def _step(
        self, terms: Terms, t0: Scalar, t1: Scalar, y0: Y, args: Problem, state: _State
    ) -> Step:
        z, unravel = ravel_pytree(y0)
        t = jnp.asarray(t0, z.dtype)
        span = jnp.asarray(t1 - t0, z.dtype)
        h = jnp.asarray(terms.contr(t0, t1), z.dtype)

        def field(t: Scalar, z: Array) -> Array:
            slope, _ = ravel_pytree(terms.vf(t, unravel(z), args))
            return h * slope

        jacobian = jax.jacfwd(field, argnums=1)(t, z)
        drift = span * jax.jacfwd(field, argnums=0)(t, z)
        drift = jnp.where(jnp.isfinite(drift), drift, 0)  # As √t has no slope at 0.
        identity = jnp.eye(len(z), dtype=z.dtype)
        system = identity / _DIAGONAL - jacobian
        factors = lu_factor(jax.lax.stop_gradient(system))

        def solve(forcing: Array) -> Array:
            # Not by Lineax, which refuses its vectors inside `shard_map`.
            return jax.lax.custom_linear_solve(
                lambda x: system @ x,
                forcing,
                solve=lambda _, b: lu_solve(factors, b),
                transpose_solve=lambda _, b: lu_solve(factors, b, trans=1),
            )

        def next_stage(stages: Array, row: _Stage) -> tuple[Array, None]:
            slope = field(t + row.node * span, z + row.points @ stages)
            forcing = slope + row.coupling @ stages + row.drift * drift
            return stages.at[row.index].set(solve(forcing)), None

        blank = jnp.zeros((_STAGES, len(z)), z.dtype)
        stages, _ = jax.lax.scan(next_stage, blank, cast_floats(_TABLE, z.dtype))
        change, error, bend, twist = map(unravel, _OUTPUTS.astype(z.dtype) @ stages)
        y1 = add(y0, change)
        # The end slopes of the method's own cubic; slopes of a stiff field are noisy.
        k0 = add(change, bend)
        k1 = combine((1, change), (-1, bend), (-1, twist))
        return Step(
            y=y1,
            error=error,
            dense_info={"y0": y0, "y1": y1, "k0": k0, "k1": k1},
            state=_State(
                stiffness=_spectral_radius(jax.lax.stop_gradient(jacobian)),
                work=state.work + _STAGES + len(z),
                growth=_growth(factors) if self._watches_growth else None,
            ),
        )


class _WatchfulRodas4(Rodas4):
    """For error control. A long step damps a mode that grows, with no error to show."""

    _watches_growth: ClassVar[bool] = True
