"""Notice where a run that is differentiated crosses a jump of its field.

The instant of the crossing moves with the start and the parameters. That adds a term
to the path's derivative, which automatic differentiation can't see. A jump of the
field's Jacobian does the same to the second derivative.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.linear import Map, linearized, may_jump, mode_of
from ..._core.loops import update_if
from ..._core.tree import combine, scatter_like, subtract
from ..._core.types import Flag, Scalar, Y
from ..._flow.base import AbstractFlow
from ..._flow.parts import part_sizes
from .tangent import Field

_NODES = np.linspace(0, 1, 5)
_SIMPSON = np.array([1, 0, 4, 0, 1]) / 6
_BOOLE = np.array([7, 32, 12, 32, 7]) / 90
# A jump in the field stands out this far from the error of the quadrature,
_ABOVE_QUADRATURE = 10
# from the rounding of the field, and from `rtol` times its size.
_ABOVE_ROUNDING = 1000
_ABOVE_RTOL = 10
# A jump that matters shortens the steps, so only a step below this share of the recent
# ones is looked into. The first step, a guess, counts as if it had been much longer.
_SHORTENED = 0.8
_MEMORY_OF_STEPS = 0.7
_FIRST_STEP_COUNTS = 30


class KinkWatch(NamedTuple):
    has_crossed: Flag
    recent_h: Scalar

    @classmethod
    def start(cls, like: Scalar) -> "KinkWatch":
        return cls(jnp.bool_(False), jnp.full_like(like, jnp.inf))


def _jumps(slope: Map, flow: AbstractFlow, y0: Y, y1: Y, rtol: Scalar) -> Flag:
    """Whether it changes by more than its Jacobian explains."""
    mode = mode_of(slope, y0)
    change = subtract(y1, y0)
    dtype = rtol.dtype
    rate_at = lambda s: linearized(slope, combine((1, y0), (s, change)), mode)(change)
    rates = jax.lax.map(rate_at, jnp.asarray(_NODES, dtype))

    def integral(weights: np.ndarray) -> Y:
        weigh = lambda x: jnp.tensordot(jnp.asarray(weights, dtype), x, 1)
        return jax.tree.map(weigh, rates)

    ends = slope(y0), slope(y1)
    unexplained = combine((1, ends[1]), (-1, ends[0]), (-1, integral(_BOOLE)))
    wobble = jax.tree.map(jnp.multiply, y1, scatter_like(y1))
    size = part_sizes(flow, *ends).max(axis=0, keepdims=True)
    noise = part_sizes(flow, linearized(slope, y1, mode)(wobble)) + size
    allowed = (
        _ABOVE_QUADRATURE * part_sizes(flow, integral(_BOOLE - _SIMPSON))
        + _ABOVE_ROUNDING * float(jnp.finfo(dtype).eps) * noise
        + _ABOVE_RTOL * rtol * size
    )
    return jnp.any(part_sizes(flow, unexplained) > allowed)


def watch_for_kinks(
    field: Field,
    old: KinkWatch,
    clock: Scalar,
    h: Scalar,
    ends: tuple[Y, Y],
    rtol: Scalar,
    is_second_derivative: Flag,
) -> KinkWatch:
    flow, problem = field
    y0, y1 = ends
    slope = lambda y: flow(clock, y, problem)
    rate = lambda y: linearized(slope, y, mode_of(slope, y0))(subtract(y1, y0))
    has_crossed = old.has_crossed
    for function, matters in [(slope, True), (rate, is_second_derivative)]:
        if may_jump(function, y0):
            is_due = matters & (h < _SHORTENED * old.recent_h) & ~has_crossed
            crosses = functools.partial(_jumps, function, flow, y0, y1, rtol)
            has_crossed = update_if(is_due, crosses, has_crossed)
    recent = jnp.where(jnp.isinf(old.recent_h), _FIRST_STEP_COUNTS * h, old.recent_h)
    return KinkWatch(
        has_crossed=has_crossed,
        recent_h=jnp.maximum(h, _MEMORY_OF_STEPS * recent),
    )
