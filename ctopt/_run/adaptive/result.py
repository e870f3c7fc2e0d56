"""What a run of a flow hands back, in the user's form."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ..._core.faults import Outcome
from ..._core.types import Count, Flag, Rows
from ..flow_state import FlowState
from .advance import Leg
from .segment import FlowPlan


class FlowResult(NamedTuple):
    state: FlowState
    ts: Float[Array, " rows"]
    rows: Rows
    clocks: Float[Array, " rows"] | None
    restart_times: Float[Array, " restarts"] | None
    outcome: Outcome
    troughs: PyTree[Array]
    num_rows: Count | None = None  # Those up to the stop, if there is an `until`.
    stopped: Flag | None = None


def result_of(plan: FlowPlan, leg: Leg) -> FlowResult:
    run, flight = leg.run, leg.run.flight
    state, rows = flight.state, leg.rows.recorded
    if run.layout is not None:
        state = dataclasses.replace(state, y=run.layout.unravel(state.y))
        if plan.setup.save is None:
            rows = jax.vmap(run.layout.unravel)(rows)
    result = FlowResult(
        state=state,
        ts=run.ts,
        rows=rows,
        clocks=leg.rows.clock,
        restart_times=None if run.restarts is None else run.restarts.times,
        outcome=leg.outcome,
        troughs=leg.troughs,
    )
    if plan.setup.until is None:
        return result
    stopped = flight.has_stopped & leg.outcome.ok
    size = len(run.ts)
    return result._replace(
        ts=jnp.where(stopped, jnp.minimum(run.ts, state.t), run.ts),
        num_rows=jnp.where(stopped, jnp.minimum(flight.num_rows + 1, size), size),
        stopped=stopped,
    )
