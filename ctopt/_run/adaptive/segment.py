"""One call of `diffeqsolve`: a flow up to its end, a stop, a restart or a halt."""

import dataclasses
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from ..._core.loops import update_if
from ..._core.tree import (
    bytes_of,
    combine,
    largest,
    repeated,
    row,
    valued_at,
    where,
    without_derivatives,
    zeros_like,
)
from ..._core.types import Count, Flag, Rows, Scalar, SolverState, Y
from ..._flow.flat import FlatFlow, Layout
from ..._recurrence.extrapolated import Restart
from ..._solver.adapt import for_adaptive_steps
from ..._solver.base import AbstractSolver
from ..flow_state import FlowState
from ..pieces import Epoch, Piece
from ..progress import progress_meter
from ..setup import Setup
from ..step.controller import (
    AbstractPart,
    Control,
    Controller,
    ErrorControl,
    LoosenAtKinks,
)
from ..step.dense_cost import DenseCost
from ..step.guards import EnterStrips, FollowCoefficient, FollowGrowth, FollowSignal
from ..step.halts import PauseAfter, WatchDenseCost, WatchStiffness, YieldIfFew
from ..step.monitor import Monitor, MonitorState
from ..step.stops import RestartWatch, Stop

# Reverse mode keeps as many states as fit into this, within the range.
_CHECKPOINT_BYTES = 2**26
_CHECKPOINTS = (8, 256)
_STEPS_A_REFRESH = 20
# Without a derivative to take, Diffrax's plainest loop compiles fastest.
_PLAIN_LOOP = diffrax.ForwardMode()
# Without an `atol`, implicit equations are solved to this share of the state.
_SHARE_FOR_ROOTS = 0.1


class FlowPlan(NamedTuple):
    setup: Setup
    solver: diffrax.AbstractSolver | None  # `run_flow` fills in the default.
    t1: Scalar
    ts: Float[Array, " rows"] | int  # A number asks for so many even rows, up to t1.
    restart: Restart | None
    max_steps: int
    adjoint: diffrax.AbstractAdjoint | None
    patience: Scalar | None = None  # Of the watch for stiffness, if there is one.
    dense_cost: DenseCost | None = None  # If a dense solver is in use or may take over.
    alternates: bool = False  # Whether the compiled code itself changes the solver.
    is_deferred: bool = False  # Whether a sweep runs it again if it gives up.
    may_yield: Flag | None = None
    is_precise: bool = False  # Whether the default is Dopri8 at any tolerance.
    lands_on_rows: bool = False  # Even where they could be interpolated.
    shows_bar: bool = False
    troughs: PyTree[Array] = None  # Of the position, from the run that this resumes.
    may_flatten: bool = False  # Whether the state may be held as one array.
    follows_decay: bool = False  # Of each coordinate, all the way to underflow.
    # If the run is differentiated: in which leaves of its flow and problem.
    varied: PyTree[bool] | None = None
    is_second_derivative: Flag | None = None

    @property
    def has_inner_rows(self) -> bool:
        return not (isinstance(self.ts, int) and self.ts == 1)

    def in_layout(self, layout: Layout | None) -> "FlowPlan":
        """The same plan for a flat state, if there is a layout."""
        if layout is None:
            return self
        varied = self.varied and (FlatFlow(self.varied[0], layout), self.varied[1])
        setup = self.setup._replace(flow=FlatFlow(self.setup.flow, layout))
        return self._replace(setup=setup, varied=varied)

    def stepper(self, state: FlowState) -> AbstractSolver:
        assert self.solver is not None
        tolerances, y = jax.lax.stop_gradient((state.tolerances, state.y))
        rtol = tolerances.rtol
        size = jnp.where(largest(y) > 0, jnp.minimum(largest(y), 1), 1)
        atol = jnp.where(
            tolerances.has_atol, tolerances.atol, _SHARE_FOR_ROOTS * rtol * size
        )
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
    epoch: Epoch
    elapsed: Scalar
    piece: Piece | None  # If the coefficients have switches.
    was_tick: Flag  # See `MonitorState`.
    origin: Y  # The state at which the call began.
    first_speed: Scalar
    num_rows: Count  # Those that are filled.
    has_stopped: Flag  # By `until`.
    is_stop_unclear: Flag
    has_crossed_kink: Flag  # Only a run that is differentiated looks.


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


def _parts(plan: FlowPlan, flight: Flight, budget: Budget | None) -> AbstractPart:
    tolerances = flight.state.tolerances
    is_stiff = plan.stepper(flight.state).is_stiff
    part = ErrorControl(
        flow=plan.setup.flow,
        origin=flight.origin,
        tolerances=tolerances,
        is_stiff=is_stiff,
        first_speed=flight.first_speed,
        follows_decay=plan.follows_decay,
    )
    part = EnterStrips(FollowGrowth(part, tolerances.rtol, is_stiff), tolerances.rtol)
    part = LoosenAtKinks(part, tolerances)
    part = FollowCoefficient(part, tolerances.rtol)
    if plan.setup.until is not None or plan.restart is not None:
        part = FollowSignal(part)
    if plan.patience is not None:
        part = WatchStiffness(part, plan.patience, is_stiff, plan.is_deferred)
    if plan.dense_cost is not None:
        part = WatchDenseCost(part, plan.dense_cost)
    if plan.may_yield is not None:
        part = YieldIfFew(part, plan.may_yield)
    return part if budget is None else PauseAfter(part, *budget)


def row_times(
    ts: Float[Array, " rows"] | int, t: Scalar, t1: Scalar
) -> Float[Array, " rows"]:
    if isinstance(ts, int):
        ts = jnp.linspace(t, t1, ts) if ts > 1 else t1[None]
    # Diffrax would raise on a disorder, be it rounding or one that `ok` is to report.
    return valued_at(ts, jax.lax.cummax(jax.lax.stop_gradient(ts)))


def checkpointed(y: Y) -> diffrax.AbstractAdjoint:
    checkpoints = int(np.clip(_CHECKPOINT_BYTES // bytes_of(y), *_CHECKPOINTS))
    return diffrax.RecursiveCheckpointAdjoint(checkpoints)


def _adjoint(plan: FlowPlan, y: Y) -> diffrax.AbstractAdjoint:
    if plan.varied is None:
        return _PLAIN_LOOP
    return plan.adjoint or checkpointed(y)


def monitor_for(plan: FlowPlan, state: FlowState, epoch: Epoch) -> Monitor:
    restarts = None
    if plan.restart is not None and state.last_restart is not None:
        restarts = RestartWatch(plan.restart, state.last_restart.is_armed, state.t0)
    return Monitor(
        solver=plan.stepper(state),
        setup=plan.setup,
        epoch=epoch,
        end=plan.t1 - (epoch.t - epoch.clock),
        rtol=state.tolerances.rtol,
        restarts=restarts,
        varied=plan.varied,
        is_second_derivative=plan.is_second_derivative,
    )


def _pending_rows(flight: Flight, ts: Float[Array, " rows"], end: Scalar) -> Array:
    """The times of the rows still to fill, since the epoch. `end` pads them."""
    is_pending = flight.num_rows + jnp.arange(len(ts), dtype="int32") < len(ts)
    times = jnp.where(is_pending, jnp.roll(ts, -flight.num_rows) - flight.epoch.t, end)
    return valued_at(times, jnp.clip(times, flight.elapsed, end))


def _solve(
    plan: FlowPlan, flight: Flight, end: Scalar, pending: Array, budget: Budget | None
) -> diffrax.Solution:
    state, epoch = flight.state, flight.epoch
    blank = blank_row(plan, state)

    def record(elapsed: Scalar, y: Y, args: object) -> Row:
        is_needed = plan.setup.save is None or plan.varied is not None or elapsed < end
        new = lambda: plan.record(epoch.t + elapsed, epoch.clock + elapsed, y)
        return update_if(is_needed, new, blank)

    saves = [diffrax.SubSaveAt(t1=True)]
    if plan.has_inner_rows:
        saves.append(diffrax.SubSaveAt(ts=pending, fn=record))
    monitor = monitor_for(plan, state, epoch)
    must_land = plan.lands_on_rows or not monitor.solver.has_dense_output
    frozen = without_derivatives((_parts(plan, flight, budget), flight.control, end))
    controller = Controller(
        *frozen,
        max_steps=plan.max_steps,
        landings=pending if plan.has_inner_rows and must_land else None,
        first_switch=None if flight.piece is None else flight.piece.stop,
    )
    # Diffrax's own loop mixes dtypes.
    with jax.numpy_dtype_promotion("standard"):
        return diffrax.diffeqsolve(
            plan.terms,
            monitor,
            t0=flight.elapsed,
            t1=end,
            dt0=None,
            y0=state.y,
            args=plan.setup.problem,
            saveat=diffrax.SaveAt(subs=saves, solver_state=True, controller_state=True),
            stepsize_controller=controller,
            adjoint=_adjoint(plan, state.y),
            max_steps=plan.max_steps,
            throw=False,
            progress_meter=progress_meter(plan.shows_bar, _STEPS_A_REFRESH),
            solver_state=monitor.first_state(
                flight.solver_state,
                flight.piece,
                flight.was_tick,
                flight.elapsed,
                state.y,
            ),
        )


def _moving_with_span(plan: FlowPlan, flight: Flight, y: Y, span: Scalar) -> Y:
    """A span of zero takes no step, and yet its end moves as it grows."""
    setup, clock, start = without_derivatives((plan.setup, flight.state.clock, y))
    slope = lambda: setup.flow(clock, start, setup.problem)
    rate = jax.tree.map(jnp.nan_to_num, update_if(span == 0, slope, zeros_like(y)))
    return combine((1, y), (span, rate))


def solve_segment(
    plan: FlowPlan,
    flight: Flight,
    ts: Float[Array, " rows"],
    may_move: Flag,
    budget: Budget | None,
) -> Segment:
    """It leaves the rows at its very end to the caller, who has the state there."""
    epoch = flight.epoch
    span = plan.t1 - epoch.t
    moves = may_move & ~flight.has_stopped & (span >= flight.elapsed)
    end = jnp.where(moves, span, flight.elapsed)
    pending = _pending_rows(flight, ts, end)
    solution = _solve(plan, flight, end, pending, budget)

    assert solution.ts is not None and solution.ys is not None
    elapsed, y = row((solution.ts[0], solution.ys[0]), 0)
    if plan.varied is not None:
        y = _moving_with_span(plan, flight, y, end - flight.elapsed)
    last: MonitorState = solution.solver_state  # pyright: ignore[reportAssignmentType]
    control: Control = solution.controller_state.control  # pyright: ignore[reportOptionalMemberAccess]
    stop = last.stop or Stop.none(elapsed, y)
    elapsed, y = where(stop.is_found, (stop.elapsed, stop.y), (elapsed, y))
    has_stopped = flight.has_stopped | (stop.is_found & ~stop.is_restart)
    is_at_t1 = (elapsed == span) & ~has_stopped

    state = flight.state
    state = dataclasses.replace(
        state,
        t=jnp.where(is_at_t1, plan.t1, epoch.t + elapsed),
        clock=jnp.where(
            is_at_t1, plan.t1 - (epoch.t - epoch.clock), epoch.clock + elapsed
        ),
        y=y,
        h=control.h,
        slack=control.slack,
        work=None if state.work is None else state.work + last.extra_work,
    )
    is_filled = pending < elapsed
    if plan.varied is not None and plan.has_inner_rows:
        # But only a row from inside a step has a derivative in its own time.
        is_filled |= is_at_t1 & (elapsed > flight.elapsed)
    has_crossed_kink = flight.has_crossed_kink
    if last.kinks is not None:
        has_crossed_kink |= last.kinks.has_crossed
    flight = flight._replace(
        state=state,
        solver_state=last.inner,
        control=control,
        elapsed=elapsed,
        piece=last.piece,
        was_tick=last.was_tick,
        num_rows=jnp.minimum(flight.num_rows + is_filled.sum(dtype="int32"), len(ts)),
        has_stopped=has_stopped,
        is_stop_unclear=flight.is_stop_unclear | stop.is_unclear,
        has_crossed_kink=has_crossed_kink,
    )
    rows = (
        solution.ys[1] if plan.has_inner_rows else repeated(blank_row(plan, state), 1)
    )
    result = diffrax.RESULTS.where(
        stop.is_restart, diffrax.RESULTS.event_occurred, solution.result
    )
    return Segment(flight, rows, result)
