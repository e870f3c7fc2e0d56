"""The adaptive driver: from a flow's state to a later one, and rows on the way."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from diffrax import RESULTS
from jaxtyping import Array, Float

from .._core.errors import check_rows_fit
from .._core.faults import Check, Fault, Outcome, first_fault
from .._core.legs import Pause
from .._core.loops import bounded_while, update_if
from .._core.tree import (
    bytes_of,
    cast_like,
    is_finite,
    largest,
    norm,
    repeated,
    valued_at,
    where,
    with_rows_where,
    without_derivatives,
)
from .._core.types import Count, CountLike, Flag, Params, Rows, Scalar, SolverState, Y
from .._flow.flat import FlatFlow, Layout
from .._flow.parts import parts_of
from .._problem.divergence import Baseline
from .._problem.memo import Memoized
from .._problem.snapshot import count_gradients
from .._solver.work import Price, price_of
from .controller import Control, shortest_step
from .error_scale import Scales
from .flow_state import FlowState, LastRestart, Tolerances
from .pieces import Epoch, Piece
from .progress import BarState, progress_meter
from .regrowth import may_have_regrown
from .restart import MOST_RESTARTS, restarted
from .segment import (
    Budget,
    Flight,
    FlowPlan,
    Segment,
    blank_row,
    monitor_for,
    solve_segment,
)
from .setup import UNTIL_IS_NAN, Setup

# The first step is a part of the time in which the state would change by its own size,
# unless that time is negligible, and at most a part of the whole span.
_PART_OF_TIME_SCALE = 5e-2
_NEGLIGIBLE_PART = 1e-6
_PART_OF_SPAN = 1e-2
# A run that stalls this many times farther out than its start has blown up.
_BLOWN_UP = 100

_GRADIENT_NOT_FINITE = Fault("The gradient is NaN or infinite at w0.")
_FLOW_NOT_FINITE = Fault(
    "The flow is singular at t0 = {t}: its field is NaN or infinite there, though the "
    "gradient is not. Give a `t0` past the singularity, or another start. `ctopt.ISHD` "
    "can start where α ~ r/t."
)
_CROSSED_KINK = Fault(
    "The path crosses a kink of the objective, or another jump of the field, so its "
    "derivative has terms that differentiation misses. Smooth the kink, as softplus "
    "does a ReLU, or differentiate `iterate`."
)
_DIVERGED = Fault(
    "The flow diverged by t = {t}. Check the signs of the coefficients, and that the "
    "objective is bounded below.",
    "diverged",
)
_OUT_OF_STEPS = Fault(
    "The run used up `max_steps` ({k}) at t = {t}. If the flow is stiff, pass "
    "`solver=ctopt.Chebyshev()` or `ctopt.Rodas4()`. If the objective has kinks, "
    "loosen `rtol`. Otherwise raise `max_steps`.",
    "out of steps",
)
_OUT_OF_RESTARTS = Fault(
    f"The run used up its {MOST_RESTARTS} restarts at t = {{t}}. Go on with "
    "`ctopt.resume`.",
    "out of steps",
)
_UNCLEAR_STOP = Fault(
    "At t = {t}, `until` dips for an instant as short as the rounding of t, so the run "
    "can't tell whether it turns negative. Raise its level, or use float64.",
    "stalled",
)
_STALLED = Fault(
    "The step size fell to nothing at t = {t}. The flow may blow up there, leave the "
    "objective's domain, or turn faster than this dtype can time. If it is the last, "
    "use float64 or loosen `rtol`.",
    "stalled",
)


class FlowStart(NamedTuple):
    """What a first state is made from."""

    w: Params
    v: Params | None
    t0: Scalar
    tolerances: Tolerances


class Restarts(NamedTuple):
    times: Float[Array, " restarts"]  # Padded with infinity.
    count: Count


class Run(NamedTuple):
    """A run that is under way. Each leg takes one and hands back a later one."""

    flight: Flight
    ts: Float[Array, " rows"]
    first_t: Scalar  # Where it began, for the progress bar.
    restarts: Restarts | None
    opening: Outcome  # What the checks of its start found.
    layout: Layout | None  # If its states are flat.


class Leg(NamedTuple):
    """What one call of `advance` did."""

    run: Run
    rows: Rows  # From the first that earlier legs did not fill.
    outcome: Outcome
    may_have_regrown: Flag
    wants_other_solver: Flag
    wants_new_epoch: Flag  # Its steps have become too short to add to the time.
    pause: Pause


class _Primed(NamedTuple):
    state: FlowState
    slope: Y
    solver_state: SolverState
    gradient: Params | None  # The first that the slope took, unless the flow hides it.


def _price(plan: FlowPlan, state: FlowState, solver_state: SolverState) -> Price | None:
    stepper, problem = plan.stepper(state), plan.setup.problem
    return price_of(stepper, plan.terms, state.clock, state.y, problem, solver_state)


def _remembering(plan: FlowPlan) -> FlowPlan:
    flow = plan.setup.flow
    if not isinstance(flow, FlatFlow):
        return plan
    flow = FlatFlow(flow.flow, flow.layout.remembering())
    return plan._replace(setup=plan.setup._replace(flow=flow))


def _prime(plan: FlowPlan, make_state: Callable[[Setup], FlowState]) -> _Primed:
    """A state with its slope and its solver's memory, which share their gradients."""

    def prime() -> _Primed:
        f = Memoized(plan.setup.problem)
        sharing = _remembering(plan)
        state = make_state(sharing.setup._replace(problem=f))
        t, y = state.clock, state.y
        slope = sharing.setup.flow(t, y, f)
        gradient = next(iter(f.taken), None)
        memory = plan.stepper(state).init(sharing.terms, t, t, y, f)
        return _Primed(state, slope, jax.tree.map(jnp.asarray, memory), gradient)

    primed = prime()
    state = primed.state
    spent = count_gradients(prime)
    price = _price(plan, state, primed.solver_state)
    work = None
    if not (state.work is None or spent is None or price is None):
        work = state.work + spent
    return primed._replace(state=dataclasses.replace(state, work=work))


def _with_first_step(plan: FlowPlan, state: FlowState, slope: Y) -> FlowState:
    """Fill in the size of the first step, if it is still open."""
    y, slope, span = jax.lax.stop_gradient((state.y, slope, plan.t1 - state.t))
    time_scale = norm(y) / norm(slope)
    is_negligible = ~(time_scale > _NEGLIGIBLE_PART * span)
    h = jnp.where(is_negligible, span, _PART_OF_TIME_SCALE * time_scale)
    h = jnp.where(state.h > 0, state.h, jnp.minimum(h, _PART_OF_SPAN * span))

    last = state.last_restart
    if last is not None:
        last = last._replace(h=jnp.where(last.h > 0, last.h, h))
    tolerances = jax.lax.stop_gradient(state.tolerances)
    return dataclasses.replace(state, h=h, tolerances=tolerances, last_restart=last)


def _start_state(plan: FlowPlan, start: FlowStart, setup: Setup) -> FlowState:
    f = setup.problem
    y = setup.flow.init(start.t0, start.w, f, start.v)
    state = FlowState.at(start.t0, y, start.tolerances, Baseline.at(f, start.w))
    if plan.restart is None:
        return state
    first = LastRestart(w=start.w, h=state.h, is_armed=jnp.bool_(True))
    return dataclasses.replace(state, last_restart=first)


def _row_times(plan: FlowPlan, t: Scalar) -> Float[Array, " rows"]:
    if not isinstance(plan.ts, int):
        # Diffrax would raise on a disorder that `ok` is to report.
        return valued_at(plan.ts, jax.lax.cummax(jax.lax.stop_gradient(plan.ts)))
    return jnp.linspace(t, plan.t1, plan.ts) if plan.ts > 1 else plan.t1[None]


def _check_slope(plan: FlowPlan, primed: _Primed) -> list[Check]:
    is_bad = ~is_finite(primed.slope)
    problem, y = without_derivatives((plan.setup.problem, primed.state.y))
    take = lambda: ~is_finite(problem.gradient(plan.setup.flow.position(y)))
    if primed.gradient is None:
        has_bad_gradient = update_if(is_bad, take, is_bad)
    else:
        has_bad_gradient = is_bad & ~is_finite(primed.gradient)
    return [_GRADIENT_NOT_FINITE.when(has_bad_gradient), _FLOW_NOT_FINITE.when(is_bad)]


def _from_now(plan: FlowPlan, state: FlowState) -> tuple[Epoch, Piece | None]:
    epoch = Epoch(state.t, state.clock)
    return epoch, monitor_for(plan, state, epoch).piece_at(state.clock, state.y)


def _layout(plan: FlowPlan, origin: FlowStart | FlowState) -> Layout | None:
    if not plan.may_flatten:
        return None
    flow = plan.setup.flow
    if isinstance(origin, FlowState):
        y = origin.y
    else:
        init = lambda: flow.init(origin.t0, origin.w, plan.setup.problem, origin.v)
        y = jax.eval_shape(init)
    return Layout.of(y, num_parts=len(parts_of(flow, y)))


def open_run(
    plan: FlowPlan, origin: FlowStart | FlowState, checks: Sequence[Check]
) -> Run:
    """Get ready to run from a start or a state. `checks` are those that are traced."""
    layout = _layout(plan, origin)
    plan = plan.in_layout(layout)
    setup = plan.setup
    if isinstance(origin, FlowStart):
        primed = _prime(plan, functools.partial(_start_state, plan, origin))
    else:
        y = origin.y if layout is None else layout.ravel(origin.y)
        primed = _prime(plan, lambda _: dataclasses.replace(origin, y=y))
    state = _with_first_step(plan, primed.state, primed.slope)
    shift = state.t - state.clock
    if isinstance(origin, FlowStart):
        own_checks = setup.check_start(
            origin.w, origin.v, state.baseline, state.t, plan.t1
        )
    else:
        own_checks = setup.check_resumed(state.y, state.clock, plan.t1 - shift)
    checks = [*checks, *own_checks, *_check_slope(plan, primed)]

    ts = _row_times(plan, state.t)
    check_rows_fit(len(ts) * bytes_of(blank_row(plan, state)), "Give fewer `ts`")
    signal = setup.signal(state.t, state.clock, state.y)
    epoch, piece = _from_now(plan, state)
    y, slope = without_derivatives((state.y, primed.slope))
    scales = Scales.start(setup.flow, y, slope, state.tolerances)
    flight = Flight(
        state=state,
        solver_state=primed.solver_state,
        control=Control.start(state.h, state.slack, scales),
        epoch=epoch,
        elapsed=jnp.zeros_like(state.t),
        piece=piece,
        origin=y,
        first_speed=largest(slope),
        has_crossed_kink=jnp.bool_(False),
        num_rows=jnp.int32(0),
        has_stopped=jnp.bool_(False) if signal is None else ~(signal >= 0),
        is_stop_unclear=jnp.bool_(False),
    )
    restarts = None
    if plan.restart is not None:
        times = jnp.full(MOST_RESTARTS + 1, jnp.inf, state.t.dtype)
        restarts = Restarts(times, count=jnp.int32(0))
    return Run(flight, ts, state.t, restarts, first_fault(checks, state.t), layout)


def change_solver(plan: FlowPlan, run: Run) -> Run:
    """Get ready to go on with the plan's solver, in place of another."""
    plan = plan.in_layout(run.layout)
    flight = run.flight
    state, _, solver_state, _ = _prime(plan, lambda _: flight.state)
    flight = flight._replace(
        state=dataclasses.replace(
            state, is_stiff=jnp.bool_(plan.stepper(state).is_stiff)
        ),
        solver_state=solver_state,
        control=flight.control._replace(votes=jnp.zeros_like(state.h)),
    )
    return run._replace(flight=flight)


def _in_new_epoch(plan: FlowPlan, flight: Flight) -> Flight:
    epoch, piece = _from_now(plan, flight.state)
    elapsed = jnp.zeros_like(flight.elapsed)
    return flight._replace(epoch=epoch, elapsed=elapsed, piece=piece)


def begin_epoch(plan: FlowPlan, run: Run) -> Run:
    """Count the time from where the run stands, so that shorter steps add to it."""
    return run._replace(flight=_in_new_epoch(plan.in_layout(run.layout), run.flight))


def merge_rows(rows: Rows, first: CountLike, new: Rows) -> Rows:
    """The rows, with the new ones in their place from number `first` on."""

    def merge(old: Array, new: Array) -> Array:
        is_new = jnp.arange(len(old), dtype="int32") >= first
        return jax.vmap(where)(is_new, jnp.roll(new, first, axis=0), old)

    return jax.tree.map(merge, rows, new)


def _after_restart(plan: FlowPlan, flight: Flight) -> Flight:
    travel = flight.control.scales.travel[0]
    state, _, solver_state, _ = _prime(
        plan, lambda setup: restarted(setup, flight.state, travel)
    )
    signal = plan.setup.signal(state.t, state.clock, state.y)
    flight = flight._replace(
        state=state,
        solver_state=solver_state,
        control=flight.control._replace(h=state.h),
        # The velocity jumps, and so may `until`.
        has_stopped=flight.has_stopped if signal is None else ~(signal >= 0),
    )
    return _in_new_epoch(plan, flight)


class _Restarting(NamedTuple):
    segment: Segment
    restarts: Restarts
    bar: BarState


def _solve_with_restarts(
    plan: FlowPlan, run: Run, budget: Budget | None
) -> tuple[Segment, Restarts]:
    assert run.restarts is not None
    meter = progress_meter(plan.shows_bar, 1)
    quiet = plan._replace(shows_bar=False)

    def is_restarting(carry: _Restarting) -> Flag:
        has_room = carry.restarts.count <= MOST_RESTARTS
        return (carry.segment.result == RESULTS.event_occurred) & has_room

    def next_segment(carry: _Restarting) -> _Restarting:
        before, (times, count) = carry.segment.flight, carry.restarts
        flight, rows, result = solve_segment(
            quiet, before, run.ts, run.opening.ok, budget
        )
        rows = merge_rows(
            carry.segment.rows, before.num_rows - run.flight.num_rows, rows
        )
        result = RESULTS.where(flight.has_stopped, RESULTS.successful, result)
        fires = result == RESULTS.event_occurred
        restarts = Restarts(
            times=times.at[count].set(jnp.where(fires, flight.state.t, jnp.inf)),
            count=count + fires.astype("int32"),
        )
        flight = update_if(fires, lambda: _after_restart(plan, flight), flight)
        bar = meter.step(carry.bar, _fraction(plan, run, flight))
        return cast_like(
            _Restarting(Segment(flight, rows, result), restarts, bar), carry
        )

    rows = repeated(blank_row(plan, run.flight.state), len(run.ts))
    first = Segment(run.flight, rows, RESULTS.event_occurred)
    last = bounded_while(
        is_restarting,
        next_segment,
        _Restarting(first, run.restarts, meter.init()),
        limit=None if plan.varied is None else MOST_RESTARTS + 1,
    )
    meter.close(last.bar)
    return last.segment, last.restarts


def _fraction(plan: FlowPlan, run: Run, flight: Flight) -> Scalar:
    return (flight.state.t - run.first_t) / (plan.t1 - run.first_t)


def _with_work(plan: FlowPlan, flight: Flight, units: Count) -> Flight:
    state = flight.state
    price = _price(plan, state, flight.solver_state)
    if price is None or state.work is None:
        return flight
    work = state.work + price.gradients * units
    return flight._replace(state=dataclasses.replace(state, work=work))


def _check_end(plan: FlowPlan, segment: Segment, is_paused: Flag) -> list[Check]:
    state, result = segment.flight.state, segment.result
    w = plan.setup.flow.position(state.y)
    ended_early = (
        (result != RESULTS.successful) & ~segment.flight.has_stopped & ~is_paused
    )
    used_up_steps = result == RESULTS.max_steps_reached
    blew_up = ended_early & ~used_up_steps & state.baseline.is_outgrown(w, _BLOWN_UP)
    # A field that is no gradient may well swing far out and come back.
    blew_up &= plan.setup.problem.is_objective
    checks = [
        _CROSSED_KINK.when(segment.flight.has_crossed_kink),
        _DIVERGED.when(blew_up | state.baseline.has_diverged(plan.setup.problem, w)),
        _OUT_OF_STEPS.when(ended_early & used_up_steps),
        _OUT_OF_RESTARTS.when(result == RESULTS.event_occurred),
        _STALLED.when(ended_early),
        plan.setup.check_domain(w),
    ]
    signal = plan.setup.signal(state.t, state.clock, state.y)
    if signal is not None:
        checks.append(UNTIL_IS_NAN.when(jnp.isnan(signal)))
        checks.append(_UNCLEAR_STOP.when(segment.flight.is_stop_unclear))
    return checks


def advance(plan: FlowPlan, run: Run, budget: Count | None) -> Leg:
    """Go on to the end, a stop or a failure. It pauses when its `budget` is spent,
    or if the plan watches for stiffness and another solver would be cheaper.
    """
    plan = plan.in_layout(run.layout)
    before = run.flight
    limit = None if budget is None else Budget(before.control.units, budget)
    if plan.restart is None:
        segment = solve_segment(plan, before, run.ts, run.opening.ok, limit)
        restarts = None
    else:
        segment, restarts = _solve_with_restarts(plan, run, limit)
    control = segment.flight.control
    effort = control.units - before.control.units
    flight = _with_work(plan, segment.flight, effort)
    has_fired = plan.setup.fired_by_now(flight.has_stopped)
    state = dataclasses.replace(flight.state, has_fired=has_fired)
    flight = flight._replace(state=state)

    is_paused = (segment.result == RESULTS.max_steps_reached) & ~flight.has_stopped
    is_paused &= control.steps < plan.max_steps
    ending = first_fault(_check_end(plan, segment, is_paused), state.t, control.steps)
    # The rows that are left at the end or at a stop take the last state.
    has_arrived = run.opening.ok & (
        flight.has_stopped | (segment.result == RESULTS.successful)
    )
    is_unfilled = (
        jnp.arange(len(run.ts), dtype="int32") >= flight.num_rows - before.num_rows
    )
    last_row = plan.record(state.t, state.clock, state.y)
    wants_other = False if plan.patience is None else control.votes >= plan.patience
    return Leg(
        run=run._replace(flight=flight, restarts=restarts),
        rows=with_rows_where(segment.rows, has_arrived & is_unfilled, last_row),
        outcome=run.opening.followed_by(ending),
        may_have_regrown=may_have_regrown(plan, flight),
        wants_other_solver=is_paused & wants_other,
        wants_new_epoch=(segment.result == RESULTS.dt_min_reached)
        & (flight.elapsed > 0)
        & (control.h > shortest_step(control.h)),
        pause=Pause(
            is_paused & ~jnp.bool_(wants_other), effort, _fraction(plan, run, flight)
        ),
    )
