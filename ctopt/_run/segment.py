"""One call of `diffeqsolve`: a flow up to its end, a stop, a restart or a halt."""

import dataclasses
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from .._core.loops import update_if
from .._core.tree import bytes_of, repeated, row, where, without_derivatives
from .._core.types import Count, Flag, Rows, Scalar, SolverState, Y
from .._recurrence.extrapolated import Restart
from .._solver.adapt import for_adaptive_steps
from .._solver.base import AbstractSolver
from .controller import (
    AbstractPart,
    Control,
    Controller,
    ErrorControl,
    FollowSignal,
    LoosenAtKinks,
    PauseAfter,
    WatchStiffness,
)
from .flow_state import FlowState
from .monitor import Monitor
from .progress import progress_meter
from .restart import restart_event
from .setup import Setup

# Reverse mode keeps as many states as fit into this, within the range.
_CHECKPOINT_BYTES = 2**26
_CHECKPOINTS = (8, 256)
_STEPS_A_REFRESH = 20


class FlowPlan(NamedTuple):
    setup: Setup
    solver: diffrax.AbstractSolver | None  # `run_flow` fills in the default.
    t1: Scalar
    ts: Float[Array, " rows"] | int  # A number asks for so many even rows, up to t1.
    restart: Restart | None
    max_steps: int
    adjoint: diffrax.AbstractAdjoint | None
    patience: Scalar | None = None  # Of the watch for stiffness, if there is one.
    is_precise: bool = False  # Whether the default is Dopri8 at any tolerance.
    lands_on_rows: bool = False  # Even where they could be interpolated.
    shows_bar: bool = False

    def stepper(self, state: FlowState) -> AbstractSolver:
        assert self.solver is not None
        rtol, atol, _ = jax.lax.stop_gradient(state.tolerances)
        return for_adaptive_steps(self.solver).with_tolerances(rtol, atol)

    @property
    def terms(self) -> diffrax.ODETerm:
        return diffrax.ODETerm(self.setup.flow)

    def record(self, t: Scalar, clock: Scalar, y: Y) -> "Row":
        return Row(self.setup.record(t, clock, y), clock if self.restart else None)


class Row(NamedTuple):
    recorded: PyTree[Array]
    clock: Scalar | None  # Only where it differs from the time.


class Flight(NamedTuple):
    """A state, and all else that the run needs to go on as if it had never halted."""

    state: FlowState
    solver_state: SolverState
    control: Control
    shift: Scalar  # The time less the clock.
    num_rows: Count  # Those that are filled.
    has_stopped: Flag  # By `until`.
    is_stop_unclear: Flag


class Segment(NamedTuple):
    flight: Flight
    rows: Rows  # From the first that was not filled before.
    result: diffrax.RESULTS


class Budget(NamedTuple):
    first_units: Count
    size: Count


def _blank(like: jax.ShapeDtypeStruct) -> Array:
    """What Diffrax leaves in a row that a run did not reach."""
    return jnp.full(like.shape, jnp.inf).astype(like.dtype)


def blank_row(plan: FlowPlan, state: FlowState) -> Row:
    return jax.tree.map(_blank, jax.eval_shape(plan.record, state.t, state.t, state.y))


def _parts(plan: FlowPlan, state: FlowState, budget: Budget | None) -> AbstractPart:
    part = LoosenAtKinks(ErrorControl(state.tolerances), state.tolerances)
    if plan.setup.until is not None:
        part = FollowSignal(part)
    if plan.patience is not None:
        part = WatchStiffness(part, plan.patience, plan.stepper(state).is_stiff)
    return part if budget is None else PauseAfter(part, *budget)


def _adjoint(plan: FlowPlan, y: Y) -> diffrax.AbstractAdjoint:
    checkpoints = int(np.clip(_CHECKPOINT_BYTES // bytes_of(y), *_CHECKPOINTS))
    return plan.adjoint or diffrax.RecursiveCheckpointAdjoint(checkpoints)


def solve_segment(
    plan: FlowPlan,
    flight: Flight,
    ts: Float[Array, " rows"],
    may_move: Flag,
    budget: Budget | None,
) -> Segment:
    """It leaves the rows at its very end to the caller, who has the state there."""
    state, shift = flight.state, flight.shift
    end = plan.t1 - shift
    end = jnp.where(
        may_move & ~flight.has_stopped & (end >= state.clock), end, state.clock
    )
    is_pending = flight.num_rows + jnp.arange(len(ts), dtype="int32") < len(ts)
    pending = jnp.where(is_pending, jnp.roll(ts, -flight.num_rows) - shift, end)
    pending = jnp.clip(pending, state.clock, end)
    blank = blank_row(plan, state)

    def record(clock: Scalar, y: Y, args: object) -> Row:
        is_needed = plan.setup.save is None or clock < end
        return update_if(is_needed, lambda: plan.record(clock + shift, clock, y), blank)

    saves = [diffrax.SubSaveAt(t1=True)]
    has_inner_rows = not (isinstance(plan.ts, int) and plan.ts == 1)
    if has_inner_rows:
        saves.append(diffrax.SubSaveAt(ts=pending, fn=record))
    stepper = plan.stepper(state)
    lands = has_inner_rows and (plan.lands_on_rows or not stepper.has_dense_output)
    controller = Controller(
        part=_parts(plan, state, budget),
        initial=flight.control,
        end=end,
        max_steps=plan.max_steps,
        landings=pending if lands else None,
    )
    event = None
    if plan.restart is not None and state.last_restart is not None:
        event = restart_event(plan.setup, plan.restart, state.last_restart.is_armed)
    monitor = Monitor(stepper, plan.setup, shift)
    # Diffrax's search for an event mixes dtypes.
    with jax.numpy_dtype_promotion("standard"):
        solution = diffrax.diffeqsolve(
            plan.terms,
            monitor,
            t0=state.clock,
            t1=end,
            dt0=None,
            y0=state.y,
            args=plan.setup.problem,
            saveat=diffrax.SaveAt(subs=saves, solver_state=True, controller_state=True),
            stepsize_controller=without_derivatives(controller),
            adjoint=_adjoint(plan, state.y),
            event=event,
            max_steps=plan.max_steps,
            throw=False,
            progress_meter=progress_meter(plan.shows_bar, _STEPS_A_REFRESH),
            solver_state=monitor.wrap_state(flight.solver_state, state.clock, state.y),
        )
    assert solution.ts is not None and solution.ys is not None
    clock, y = row((solution.ts[0], solution.ys[0]), 0)
    solver_state, stop = solution.solver_state  # pyright: ignore[reportGeneralTypeIssues]
    control: Control = solution.controller_state  # pyright: ignore[reportAssignmentType]
    has_stopped = flight.has_stopped
    is_stop_unclear = flight.is_stop_unclear
    if stop is not None:
        # In the step of a restart, a later stop belongs to a path that is not taken.
        stops = stop.is_found & (stop.clock <= clock)
        clock, y = where(stops, (stop.clock, stop.y), (clock, y))
        has_stopped |= stops
        is_stop_unclear |= stops & stop.is_unclear

    is_at_t1 = clock == plan.t1 - shift
    state = dataclasses.replace(
        state,
        t=jnp.where(is_at_t1 & ~has_stopped, plan.t1, shift + clock),
        clock=clock,
        y=y,
        h=control.h,
        slack=control.slack,
    )
    flight = Flight(
        state=state,
        solver_state=solver_state,
        control=control,
        shift=shift,
        num_rows=flight.num_rows + jnp.sum(pending < clock, dtype="int32"),
        has_stopped=has_stopped,
        is_stop_unclear=is_stop_unclear,
    )
    rows = solution.ys[1] if has_inner_rows else repeated(blank, 1)
    return Segment(flight, rows, solution.result)
