"""The root finder behind implicit solvers at fixed steps."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optimistix as optx
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, PyTree

_LARGEST_DENSE = 128
_SHORTEST_FRACTION = 2.0**-20

# Whether the search has ended, and whether it ended at a root.
_Flags = tuple[Bool[Array, ""], Bool[Array, ""]]


def _newton_direction(residual: Callable, z: Array, tolerance: float) -> Any:
    r, jacobian = jax.linearize(residual, z)
    size = jnp.linalg.norm(r)
    if z.size <= _LARGEST_DENSE:
        matrix = jax.vmap(jacobian, out_axes=1)(jnp.eye(z.size, dtype=z.dtype))
        return jnp.linalg.solve(matrix, r), size
    unit = r / jnp.where(size == 0, 1, size)
    gmres = jax.scipy.sparse.linalg.gmres
    return size * gmres(jacobian, unit, tol=tolerance, restart=30, maxiter=20)[0], size


class DampedNewton(optx.AbstractRootFinder):
    """Solves to the dtype's rounding. A fixed step cannot be shortened after a failed
    solve, so this one backtracks; and it forms no matrix for large problems.
    """

    rtol: ClassVar[float] = 0.0
    atol: ClassVar[float] = 0.0
    norm: ClassVar[Callable] = staticmethod(optx.max_norm)

    def init(self, fn: Callable, y: PyTree, *args: Any, **kwargs: Any) -> _Flags:
        return jnp.bool_(False), jnp.bool_(False)

    def step(
        self, fn: Callable, y: PyTree, args: Any, options: Any, state: Any, tags: Any
    ) -> tuple[PyTree, _Flags, Any]:
        z, unravel = ravel_pytree(y)
        residual = lambda z: ravel_pytree(fn(unravel(z), args)[0])[0]
        # Convergence is quadratic, so a last update of √ε leaves an error of ε.
        tolerance = float(jnp.finfo(z.dtype).eps) ** 0.5
        update, size = _newton_direction(residual, z, tolerance)
        length = jnp.max(abs(update))
        settled = length <= tolerance * jnp.max(abs(z))

        def overshoots(fraction: Array) -> Array:
            trial = jnp.linalg.norm(residual(z - fraction * update))
            falls = trial <= (1 - fraction / 4) * size
            return ~(settled | falls) & (fraction >= _SHORTEST_FRACTION)

        fraction = jax.lax.while_loop(overshoots, lambda x: x / 2, jnp.ones_like(size))
        stalled = fraction < _SHORTEST_FRACTION
        # A stall with a small update is rounding noise in the residual.
        found = settled | (stalled & (length <= tolerance))
        return unravel(z - fraction * update), (settled | stalled, found), None

    def terminate(
        self, fn: Callable, y: PyTree, args: Any, options: Any, state: _Flags, tags: Any
    ) -> tuple[Bool[Array, ""], optx.RESULTS]:
        ended, found = state
        results = optx.RESULTS.nonlinear_divergence, optx.RESULTS.successful
        return ended, optx.RESULTS.where(ended & ~found, *results)

    def postprocess(
        self, fn: Callable, y: PyTree, aux: Any, *args: Any, **kwargs: Any
    ) -> tuple[PyTree, Any, dict[str, Any]]:
        return y, aux, {}
