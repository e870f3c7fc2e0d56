"""A root finder that solves an implicit step to rounding."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import lineax as lx
import optimistix as optx
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from .._core.types import Flag, Scalar, Y

_LARGEST_DENSE = 128
_KRYLOV_SIZE = 30
_MOST_KRYLOV_RESTARTS = 20
_SHORTEST_FRACTION = 2.0**-20

type _Flat = Float[Array, " n"]
# As Optimistix calls it: from a point and its arguments to a residual and nothing.
type _Residual = Callable[[Y, object], tuple[Y, None]]


class _Search(NamedTuple):
    has_ended: Flag
    has_root: Flag


def _newton_update(
    residual: Callable[[_Flat], _Flat], z: _Flat, tolerance: float
) -> tuple[_Flat, Scalar]:
    """The update to subtract from z, and the size of the residual at z."""
    value, jacobian = jax.linearize(residual, z)
    size = jnp.linalg.norm(value)
    operator = lx.FunctionLinearOperator(
        jacobian, jax.ShapeDtypeStruct(z.shape, z.dtype)
    )
    if z.size <= _LARGEST_DENSE:
        solver = lx.LU()
    else:
        solver = lx.GMRES(
            rtol=tolerance,
            atol=tolerance,
            restart=_KRYLOV_SIZE,
            max_steps=_MOST_KRYLOV_RESTARTS,
        )
    # At unit size, so that the tolerance is a relative one.
    unit = value / jnp.where(size == 0, 1, size)
    return size * lx.linear_solve(operator, unit, solver, throw=False).value, size


class DampedNewton(optx.AbstractRootFinder):
    """A fixed step cannot be shortened after a failed solve, so this one backtracks.

    It forms no matrix for a large problem.
    """

    rtol: ClassVar[float] = 0.0
    atol: ClassVar[float] = 0.0
    norm: ClassVar[Callable[[Y], Scalar]] = staticmethod(optx.max_norm)

    def terminate(
        self,
        fn: _Residual,
        y: Y,
        args: object,
        options: dict[str, Scalar],
        state: _Search,
        tags: frozenset[object],
    ) -> tuple[Flag, optx.RESULTS]:
        has_failed = state.has_ended & ~state.has_root
        return state.has_ended, optx.RESULTS.where(
            has_failed, optx.RESULTS.nonlinear_divergence, optx.RESULTS.successful
        )

    def postprocess(
        self, fn: _Residual, y: Y, aux: None, *args: object, **kwargs: object
    ) -> tuple[Y, None, dict[str, PyTree]]:
        return y, aux, {}

    def init(self, fn: _Residual, y: Y, *args: object, **kwargs: object) -> _Search:
        return _Search(has_ended=jnp.bool_(False), has_root=jnp.bool_(False))

    def step(
        self,
        fn: _Residual,
        y: Y,
        args: object,
        options: dict[str, Scalar],
        state: _Search,
        tags: frozenset[object],
    ) -> tuple[Y, _Search, None]:
        z, unravel = ravel_pytree(y)
        residual = lambda z: ravel_pytree(fn(unravel(z), args)[0])[0]
        tolerance = float(jnp.finfo(z.dtype).eps) ** 0.5
        update, size = _newton_update(residual, z, tolerance)
        length = jnp.max(abs(update))
        # Convergence is quadratic, so the error after so small an update is rounding.
        is_settled = length <= tolerance**1.5 * jnp.max(abs(z))

        def overshoots(fraction: Scalar) -> Flag:
            trial = jnp.linalg.norm(residual(z - fraction * update))
            falls = trial <= (1 - fraction / 4) * size
            return ~(is_settled | falls) & (fraction >= _SHORTEST_FRACTION)

        fraction = jax.lax.while_loop(overshoots, lambda x: x / 2, jnp.ones_like(size))
        is_stalled = fraction < _SHORTEST_FRACTION
        # A stall with a small update is rounding noise in the residual.
        is_noise = is_stalled & (length <= tolerance * (1 + jnp.max(abs(z))))
        state = _Search(
            has_ended=is_settled | is_stalled, has_root=is_settled | is_noise
        )
        return unravel(z - fraction * update), state, None
