"""Whether an objective falls away from a point where it has no slope or curvature.

Runs come to such a point in two ways. Coordinates that start at zero stay there by
symmetry, as in a deep network. Or the path creeps up to an inflection from one side.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.tree import (
    combine,
    dot,
    dtype_of,
    largest,
    repeated,
    scatter_like,
    with_row,
)
from .._core.types import Flag, Params, Scalar
from .base import AbstractProblem

_RAYS = 9
_RADII = np.geomspace(1e-3, 1, 7)
_ROUNDINGS = 30
# What is left to gain on the way to a minimizer is at most so many Newton steps' worth.
_NEWTON_GAINS = 10
# Unlike noise, a true fall grows by this factor or more from one radius to the next.
_STEEPENING = 3


def _falls_first(changes: Float[Array, " radii"], noise: Scalar) -> Flag:
    first = jnp.argmax(~(abs(changes) <= noise))
    change = changes[first]
    following = jnp.append(changes[1:], -jnp.inf)[first]
    return (change < -noise) & (following < _STEEPENING * change)


def has_way_down(
    problem: AbstractProblem, w: Params, g: Params, newton_step: Params, reach: Scalar
) -> Flag:
    """It looks along some rays, as far as `reach`."""
    dtype = dtype_of(w)
    if_stuck = lambda x, g, ray: jnp.where((x == 0) & (g == 0), ray, 0)
    among_stuck = lambda ray: jax.tree.map(if_stuck, w, g, ray)
    rays = jax.vmap(among_stuck)(scatter_like(repeated(w, _RAYS)))
    length = largest(newton_step)
    rays = with_row(
        rays, 0, combine((-1 / jnp.where(length > 0, length, 1), newton_step))
    )

    here = problem(w)
    noise = _ROUNDINGS * float(jnp.finfo(here.dtype).eps) * abs(here)
    noise += _NEWTON_GAINS * abs(dot(g, newton_step)).astype(here.dtype)

    def falls_along(ray: Params) -> Flag:
        change_at = lambda radius: problem(combine((1, w), (radius, ray))) - here
        changes = jax.lax.map(change_at, reach * jnp.asarray(_RADII, dtype))
        return _falls_first(changes, noise)

    return jax.lax.map(falls_along, rays).any()
