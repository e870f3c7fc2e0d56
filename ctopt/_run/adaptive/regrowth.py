"""Notice a coordinate that decayed until its digits were let go, and then grew back.

If something drove it back, no harm is done. But if zero is a fixed point of it, as
before a delayed bifurcation, it has grown out of its own error.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from ..._core.faults import Fault, Outcome, first_fault
from ..._core.tree import any_entry, scatter_like
from ..._core.types import Flag, FlagLike, Params, Scalar
from ..._flow.base import AbstractFlow
from ..._flow.parts import from_parts, parts_of
from ..flow_state import FlowState
from ..step.error_scale import lost_below
from .opening import Run
from .segment import Flight, FlowPlan

# A coordinate is back once it is this many times its least size.
_REGROWTH = 300
_SAME_RATE = 1e-3
# The shares of a suspect's own value, of an even speck and of an uneven one.
_PROBES = ((0, 0, 0), (0.01, 0, 0), (0, 1, 0), (0, 0, 1))

_REGREW = Fault(
    "A coordinate fell by more decades than the run follows, and then grew back, so "
    "its size at t = {t} is unknown. Use float64. To resume, or under `jit`, `vmap` or "
    "`grad`, give the first run an `atol` below that coordinate's smallest size.",
    "stalled",
)


class _Suspects(NamedTuple):
    """Flags for each coordinate of the position."""

    is_back: PyTree[Bool[Array, "..."]]
    is_gone: PyTree[Bool[Array, "..."]]  # It has underflowed, and so can't come back.


def troughs_of(plan: FlowPlan, flight: Flight) -> PyTree[Array]:
    """Each coordinate's least size since it was let go, or infinity."""
    state, scales = flight.state, flight.control.scales
    is_watched = ~state.tolerances.has_atol & (state.slack == 1)

    def if_tested(trough: Array, floor: Array) -> Array:
        return jnp.where(is_watched & jnp.isfinite(floor), trough, jnp.inf)

    troughs = jax.tree.map(if_tested, scales.troughs, scales.floors)
    return parts_of(plan.setup.flow, troughs)[0]


def _suspects(plan: FlowPlan, flight: Flight) -> _Suspects:
    w = parts_of(plan.setup.flow, flight.state.y)[0]
    troughs = troughs_of(plan, flight)
    return _Suspects(
        is_back=jax.tree.map(lambda x, least: abs(x) > _REGROWTH * least, w, troughs),
        is_gone=jax.tree.map(lambda x, least: (x == 0) & (least < jnp.inf), w, troughs),
    )


def troughs_at_worst(flow: AbstractFlow, state: FlowState) -> Params:
    """For a stored state, which does not say which coordinates have been let go."""
    rtol = state.tolerances.rtol
    least = state.baseline.size * jnp.where(
        state.is_stiff,
        lost_below(rtol, is_stiff=True),
        lost_below(rtol, is_stiff=False),
    )
    trough = lambda x: jnp.where((abs(x) > 0) & (abs(x) < least), abs(x), jnp.inf)
    return jax.tree.map(trough, parts_of(flow, state.y)[0])


def may_have_regrown(plan: FlowPlan, flight: Flight) -> Flag:
    """The cheap half of the test."""
    return any_entry(_suspects(plan, flight))


def has_regrown(plan: FlowPlan, run: Run) -> Flag:
    """Whether zero is a fixed point of one that is back, or repels one that is gone."""
    plan = plan.in_layout(run.layout)
    flow, state = plan.setup.flow, run.flight.state
    back, gone = _suspects(plan, run.flight)
    w, *rest = parts_of(flow, state.y)
    speck = float(jnp.finfo(state.t.dtype).tiny) ** 0.5
    specks = jax.tree.map(lambda x: speck * (2 + x), scatter_like(w))

    def force_at(shares: Float[Array, "3"]) -> PyTree[Array]:
        of_own, of_even, of_uneven = shares
        shrink = lambda back, x: jnp.where(back, of_own * x, x)
        seeds = jax.tree.map(lambda own: of_even * speck + of_uneven * own, specks)
        moved, *others = (jax.tree.map(shrink, back, x) for x in (w, *rest))
        parts = [jax.tree.map(jnp.where, gone, seeds, moved), *others]
        slope = flow(state.clock, from_parts(flow, parts, state.y), plan.setup.problem)
        return parts_of(flow, slope)[-1]

    def is_lost(back: Array, gone: Array, own: Array, forces: Array) -> Array:
        at_zero, nearby, even, uneven = forces
        # Two probes give one rate only if the coordinate drives itself.
        rate = even / speck
        repels = (rate > 0) & (abs(uneven / own - rate) < _SAME_RATE * rate)
        return (at_zero == 0) & ((back & (nearby != 0)) | (gone & repels))

    forces = jax.lax.map(force_at, jnp.array(_PROBES, state.t.dtype))
    return any_entry(jax.tree.map(is_lost, back, gone, specks, forces))


def with_regrowth(outcome: Outcome, t: Scalar, has_regrown: FlagLike) -> Outcome:
    return outcome.followed_by(first_fault([_REGREW.when(has_regrown)], t))
