"""Whether an objective falls away from a point where it has no slope or curvature.

Runs come to such a point in two ways. Some coordinates have no effect at all there, by
symmetry as in a deep network at zero, or by saturation. Or the path creeps up to an
inflection from one side.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.tree import combine, dot, dtype_of, largest, with_row
from .._core.types import Flag, Params, Scalar
from .._core.vectors import as_vector
from .base import AbstractProblem
from .curvature import NewtonStep

_RAYS = 9
_RADII = np.geomspace(1e-3, 1e2, 16)  # Times the size of the start or the end.
_ROUNDINGS = 30
# What is left to gain on the way to a minimizer is at most so many Newton steps' worth.
_NEWTON_GAINS = 10
# Unlike noise, a true fall grows by this factor or more from one radius to the next.
_STEEPENING = 2


def _falls_first(
    changes: Float[Array, " radii"], noise: Scalar, steepening: Scalar
) -> Flag:
    first = jnp.argmax(~(abs(changes) <= noise))
    change = changes[first]
    following = jnp.append(changes[1:], -jnp.inf)[first]
    return (change < -noise) & (following < steepening * change)


def has_way_down(
    problem: AbstractProblem, w: Params, g: Params, newton: NewtonStep, reach: Scalar
) -> Flag:
    """It looks along Newton's step, and along some rays among the inert coordinates."""
    dtype = dtype_of(w)
    if_inert = lambda is_inert, x: jnp.where(is_inert, x, 0)
    among_inert = lambda ray: jax.tree.map(if_inert, newton.is_inert, ray)
    flat, as_tree = as_vector(w)
    # Independent draws: `scatter_like` repeats a pattern, which misses whole sectors.
    draws = jax.random.uniform(jax.random.key(0), (_RAYS, flat.size), dtype, -1, 1)
    rays = jax.vmap(lambda draw: among_inert(as_tree(draw)))(draws)
    length = largest(newton.step)
    onward = combine((-1 / jnp.where(length > 0, length, 1), newton.step))
    rays = with_row(rays, 0, onward)
    # Inert coordinates add no noise, so among them any fall counts.
    steepenings = jnp.full(_RAYS, -jnp.inf, dtype).at[0].set(_STEEPENING)

    here = problem(w)
    noise = _ROUNDINGS * float(jnp.finfo(here.dtype).eps) * abs(here)
    noise += _NEWTON_GAINS * abs(dot(g, newton.step)).astype(here.dtype)

    def falls_along(pair: tuple[Params, Scalar]) -> Flag:
        ray, steepening = pair
        change_at = lambda radius: problem(combine((1, w), (radius, ray))) - here
        changes = jax.lax.map(change_at, reach * jnp.asarray(_RADII, dtype))
        return _falls_first(changes, noise, steepening.astype(here.dtype))

    return jax.lax.map(falls_along, (rays, steepenings)).any()
