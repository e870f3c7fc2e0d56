"""Root finders that solve to rounding, for implicit steps and for restarts."""

from collections.abc import Callable
from typing import Any, ClassVar

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix as optx
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, PyTree

_LARGEST_DENSE = 128
_SHORTEST_FRACTION = 2.0**-20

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


class _AbstractRootFinder(optx.AbstractRootFinder):
    """Its state is whether the search has ended and found a root, then its own data."""

    rtol: ClassVar[float] = 0.0
    atol: ClassVar[float] = 0.0
    norm: ClassVar[Callable] = staticmethod(optx.max_norm)

    def terminate(
        self, fn: Callable, y: PyTree, args: Any, options: Any, state: Any, tags: Any
    ) -> tuple[Bool[Array, ""], optx.RESULTS]:
        ended, found, *_ = state
        results = optx.RESULTS.nonlinear_divergence, optx.RESULTS.successful
        return ended, optx.RESULTS.where(ended & ~found, *results)

    def postprocess(
        self, fn: Callable, y: PyTree, aux: Any, *args: Any, **kwargs: Any
    ) -> tuple[PyTree, Any, dict[str, Any]]:
        return y, aux, {}


class Bisection(_AbstractRootFinder):
    """Finds a rise through zero, starting at the bracket's upper end.

    Under `vmap`, Diffrax has members without an event search too, for a root at that
    end. Optimistix's bisection would leave it, and so cut their runs short.
    """

    def init(
        self, fn: Callable, y: Array, args: Any, options: Any, *rest: Any, **kwargs: Any
    ) -> Any:
        return fn(y, args)[0] == 0, jnp.bool_(True), options["lower"]

    def step(
        self, fn: Callable, y: Array, args: Any, options: Any, state: Any, tags: Any
    ) -> tuple[Array, Any, None]:
        _, found, lower = state
        middle = (lower + y) / 2
        is_past, ended = fn(middle, args)[0] > 0, (middle <= lower) | (middle >= y)
        state = ended, found, jnp.where(is_past, lower, middle)
        return jnp.where(is_past, middle, y), state, None


class DampedNewton(_AbstractRootFinder):
    """A fixed step cannot be shortened after a failed solve, so this one backtracks.

    It forms no matrix for a large problem.
    """

    def init(self, fn: Callable, y: PyTree, *args: Any, **kwargs: Any) -> _Flags:
        return jnp.bool_(False), jnp.bool_(False)

    def step(
        self, fn: Callable, y: PyTree, args: Any, options: Any, state: Any, tags: Any
    ) -> tuple[PyTree, _Flags, Any]:
        z, unravel = ravel_pytree(y)
        residual = lambda z: ravel_pytree(fn(unravel(z), args)[0])[0]
        tolerance = float(jnp.finfo(z.dtype).eps) ** 0.5
        update, size = _newton_direction(residual, z, tolerance)
        length = jnp.max(abs(update))
        # Convergence is quadratic, so the error after so small an update is rounding.
        settled = length <= tolerance**1.5 * jnp.max(abs(z))

        def overshoots(fraction: Array) -> Array:
            trial = jnp.linalg.norm(residual(z - fraction * update))
            falls = trial <= (1 - fraction / 4) * size
            return ~(settled | falls) & (fraction >= _SHORTEST_FRACTION)

        fraction = jax.lax.while_loop(overshoots, lambda x: x / 2, jnp.ones_like(size))
        stalled = fraction < _SHORTEST_FRACTION
        # A stall with a small update is rounding noise in the residual.
        found = settled | (stalled & (length <= tolerance * (1 + jnp.max(abs(z)))))
        return unravel(z - fraction * update), (settled | stalled, found), None


def with_root_finder(solver: Any) -> diffrax.AbstractSolver:
    """Give `DampedNewton` to an implicit solver whose tolerances are left open."""
    if isinstance(solver, diffrax.HalfSolver):
        return diffrax.HalfSolver(with_root_finder(solver.solver))
    if not isinstance(solver, diffrax.AbstractImplicitSolver):
        return solver
    if eqx.is_array_like(solver.root_finder.rtol):
        return solver
    parts = lambda solver: (solver.root_finder, solver.root_find_max_steps)
    return eqx.tree_at(parts, solver, (DampedNewton(), 100))
