"""Integrate a flow: check the input, choose the solver, and report how it went."""

from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from diffrax import RESULTS
from jaxtyping import Array, Float, PyTree

from .._flow.base import AbstractFlow, AbstractInertialFlow, as_flow
from .._inputs import as_array, as_count, as_scalar, as_start, is_traced, is_transformed
from .._problem import Problem
from .._solver.base import as_solver
from .._solver.chebyshev import Chebyshev
from .._solver.extrapolated import check_restart
from .._solver.rodas import Rodas4
from .._solver.runge_kutta import AdaptiveRungeKutta
from .._tree import Scalar, bytes_of, dtype_of, size_of
from .adaptive import Leg, Run
from .outcome import (
    DIVERGED,
    INVALID,
    OUT_OF_STEPS,
    STALLED,
    has_diverged,
    has_grown,
    judge,
    require,
    start_faults,
)
from .restart import MOST_RESTARTS, run_with_restarts
from .trajectory import Recorder, Trajectory, conclude

_DEFAULT_RTOL = {4: 1e-5, 8: 1e-9}  # By bytes per number.
_DOPRI8_BELOW = 2e-7
_LARGEST_DENSE = 400
_PATIENCE = 15
_DEFAULT_ROWS, _DEFAULT_ROW_BYTES = 201, 2**27
_PAUSED = "paused"


def _explicit(choices: str, rtol: Scalar) -> AdaptiveRungeKutta:
    if choices == "either":  # Chosen as it runs, so no tolerance recompiles.
        is_tight = (rtol < _DOPRI8_BELOW).astype("int32")
        return AdaptiveRungeKutta((diffrax.Tsit5(), diffrax.Dopri8()), is_tight)
    return AdaptiveRungeKutta((getattr(diffrax, choices)(),))


@eqx.filter_jit
def _simulate(
    recorder: Recorder,
    w0: PyTree[Array],
    v0: PyTree[Array],
    numbers: Float[Array, "6"],
    ts: Float[Array, " rows"] | int,
    checks: dict[str, Any],
    solver: diffrax.AbstractSolver | str,
    options: tuple[str | None, int, Any, bool, bool],
    resumed: Leg | None = None,
) -> tuple[dict[str, Any], Leg | None]:
    t0, t1, rtol, atol, may_relax, patience = numbers
    restart, max_steps, adjoint, progress, may_pause = options
    flow, problem = recorder.flow, recorder.problem
    # Diffrax would raise on what `checks` report through `ok`.
    t1 = jnp.where(t1 >= t0, t1, t0)
    ts = jnp.linspace(t0, t1, ts) if isinstance(ts, int) else ts
    rising = jax.lax.cummax(ts) if checks else ts
    solver = _explicit(solver, rtol) if isinstance(solver, str) else solver
    patience = patience if may_pause else None
    run = Run(
        recorder,
        solver,
        t0,
        t1,
        rising,
        rtol,
        may_relax > 0,
        patience,
        max_steps,
        adjoint,
    )
    leg, solver_state, slope_is_finite = run.start(w0, v0, atol)
    path: dict[str, Any] = {"ts": ts}
    if restart is not None:
        leg, times = run_with_restarts(run, leg, restart, progress)
        latest = jnp.max(jnp.where(times[None] < ts[:, None], times[None], t0), axis=1)
        path |= {"restart_times": times, "_clocks": ts - (latest - t0)}
    elif resumed is not None:
        control = resumed.control._replace(misfit=0 * t0)
        leg = run.advance(resumed._replace(control=control), progress=progress)
    else:
        leg = run.advance(leg, solver_state, progress=progress)

    w, stopped = flow.position(leg.y), ~diffrax.is_successful(leg.result)
    halted = leg.result == RESULTS.max_steps_reached
    invalid = start_faults(checks, flow, problem, w0, v0, t0, t1)
    invalid[INVALID, "The gradient is NaN or infinite at w0."] = ~slope_is_finite
    faults = invalid | {
        (_PAUSED, ""): halted & (leg.control.steps < max_steps),
        (
            DIVERGED,
            "The flow diverged by t = {t:g}. Check the signs of the coefficients, and "
            "that the objective is bounded below.",
        ): has_diverged(problem, w, w0) | (stopped & has_grown(w, w0, 100)),
        (
            OUT_OF_STEPS,
            "The run used up `max_steps` ({k}) at t = {t:g}. If the flow is stiff, pass "
            "`solver=ctopt.Chebyshev()` or `ctopt.Rodas4()`. If the objective has "
            "kinks, loosen `rtol`. Otherwise raise `max_steps`.",
        ): halted,
        (
            OUT_OF_STEPS,
            f"The run used up its {MOST_RESTARTS} restarts at t = {{t:g}}. Go on from "
            "its `w` in another call.",
        ): leg.result == RESULTS.event_occurred,
        (
            STALLED,
            "The step size fell to nothing at t = {t:g}. The flow may blow up there or "
            "leave the objective's domain; if not, loosen `rtol` or use float64.",
        ): stopped,
    }
    t = jnp.where(judge(invalid, t0, 0).code == 0, leg.shift + leg.clock, t0)
    outcome = judge(faults, t, leg.control.steps)
    path |= {
        "ok": outcome.code == 0,
        "num_grads": run.gradients(leg),
        "rtol": rtol * leg.control.slack,
        "_rows": leg.rows,
        "_last": leg.y,
        "_outcome": outcome,
    }
    return path, leg._replace(y=None, rows=None) if may_pause else None


def _tolerances(rtol: Any, atol: Any, dtype: Any, order: Any) -> tuple[Any, Any, dict]:
    """rtol, atol (NaN for the default), and their checks."""
    # A low order would take too many steps to reach the usual default.
    default = max(_DEFAULT_RTOL[dtype.itemsize], 1e-5 / 100 ** (order - 1))
    if rtol is None and atol is None:
        return default, np.nan, {}
    given = [
        as_scalar(n, x, float)
        for n, x in [("rtol", rtol), ("atol", atol)]
        if x is not None
    ]
    first, last = given[0], given[-1]
    eps = np.finfo(dtype).eps
    remedy = (
        "Use float64, with `jax.config.update('jax_enable_x64', True)` and a float64 w0."
        if dtype.itemsize == 4
        else "Even float64 cannot; loosen it."
    )
    checks = {
        "`rtol` and `atol` must not be negative or NaN.": (first >= 0) & (last >= 0),
        f"`rtol` and `atol` ask for more than {dtype} can give, {eps:.1e}. {remedy}": (
            (first >= eps) | (last >= eps)
        ),
    }
    if rtol is None:
        first = (jnp if is_traced(first) else np).minimum(first, default)
    return first, np.nan if atol is None else last + np.finfo(dtype).tiny, checks


def _times(
    ts: Any, t0: Any, t1: Any, w0: PyTree[Array], saves: bool
) -> tuple[Any, dict]:
    """The times to save, or how many to space evenly; and their checks."""
    checks = {
        "`t0` and `t1` must be finite.": abs(t1 - t0) < np.inf,
        "`t1` must not be below `t0`: flows run forward in time.": t1 >= t0,
    }
    if ts is None:
        if not is_traced((t0, t1)) and t0 == t1:
            return 1, checks
        fitting = _DEFAULT_ROWS if saves else _DEFAULT_ROW_BYTES // bytes_of(w0)
        return min(_DEFAULT_ROWS, max(fitting, 2)), checks
    ts = as_array(ts, t0.dtype)
    if ts.ndim != 1 or len(ts) == 0:
        raise ValueError(f"`ts` must be a list of times, but its shape is {ts.shape}.")
    # `0.1 * arange(4)` ends a rounding error past 0.3.
    margin = 4 * np.finfo(np.float32).eps * (abs(t0) + abs(t1))
    return ts, checks | {
        "`ts` must be in increasing order.": (ts[1:] >= ts[:-1]).all(),
        "`ts` must lie between `t0` and `t1`.": (t0 - margin <= ts[0])
        & (ts[-1] <= t1 + margin),
    }


def simulate(
    flow: AbstractFlow,
    f: Problem,
    w0: PyTree,
    t1: Any,
    *,
    t0: Any = 0.0,
    v0: PyTree = None,
    ts: Any = None,
    solver: diffrax.AbstractSolver | None = None,
    rtol: Any = None,
    atol: Any = None,
    restart: str | None = None,
    save: Callable[[Scalar, PyTree, PyTree], PyTree] | None = None,
    max_steps: int = 1_000_000,
    adjoint: diffrax.AbstractAdjoint | None = None,
    progress: bool = False,
    throw: bool = True,
) -> Trajectory:
    """Integrate `flow` on `f` from `t0` to `t1`, with adaptive steps.

    - `ts`: the times to save. By default 201 even ones, or fewer for a large model.
    - `solver`: by default Tsit5, or Dopri8 at tight tolerances. Outside `jit`, `vmap`
      and `grad`, a run that turns stiff goes on with `Rodas4` or `Chebyshev`.
    - `rtol`, `atol`: by default 1e-9 in float64 and 1e-5 in float32, and a hundredth
      of that. Defaults loosen where kinks stall the run; `.rtol` tells.
    - `restart`: "speed", "gradient" or "function". See `.restart_times`.
    - `save`: `save(t, w, v)` is kept in place of the state, as `.saved`.
    - `adjoint`: `diffrax.ForwardMode()` for `jvp` and `jacfwd`.

    A run that fails raises an error, or with `throw=False` sets `.ok`.
    """
    flow = as_flow(flow)
    problem, w0, v0 = as_start(f, w0, v0)
    dtype = dtype_of(w0)
    t0, t1 = as_scalar("t0", t0, dtype), as_scalar("t1", t1, dtype)
    check_restart(restart)
    if restart is not None and not isinstance(flow, AbstractInertialFlow):
        raise ValueError("`restart` resets a velocity, so it needs an inertial flow.")
    order = 5
    if solver is not None:
        solver = as_solver(solver)
        order = solver.order(diffrax.ODETerm(flow))
        if order is None:
            raise ValueError("This `solver` declares no order, so it needs `iterate`.")
    may_relax = rtol is None and atol is None
    rtol, atol, tolerance_checks = _tolerances(rtol, atol, dtype, order)
    ts, time_checks = _times(ts, t0, t1, w0, save is not None)
    checks = require(time_checks | tolerance_checks)
    recorder = Recorder(flow, problem, save)
    options = restart, as_count("max_steps", max_steps, 1), adjoint, progress

    def launch(solver: Any, patience: float, resumed: Leg | None = None) -> Any:
        numbers = as_array([t0, t1, rtol, atol, may_relax, patience], dtype)
        settings = *options, patience > 0
        return _simulate(
            recorder, w0, v0, numbers, ts, checks, solver, settings, resumed
        )

    if solver is not None:
        path, used = launch(solver, 0)[0], type(solver).__name__
    else:
        tight = (
            None if is_traced(rtol) else rtol < _DOPRI8_BELOW and dtype.itemsize == 8
        )
        explicit = "Dopri8" if tight else "Tsit5"
        path = None
        if not (restart or is_transformed((recorder, w0, v0, t0, t1, ts, rtol, atol))):
            choices = "either" if dtype.itemsize == 8 else explicit
            path, used = _switching(launch, choices, explicit)
        if path is None:
            path, used = launch(explicit, 0)[0], explicit
    if restart is not None and not is_traced(path["restart_times"]):
        times = np.asarray(path["restart_times"])
        path["restart_times"] = jnp.asarray(times[np.isfinite(times)])
    return conclude(path | {"solver": used}, recorder, throw)


def _switching(launch: Callable, choices: str, name: str) -> tuple[Any, str]:
    """Run explicitly, and change solver at each pause. A stiff one compiles on need."""
    patience, used = _PATIENCE, [name]
    path, leg = launch(choices, patience)
    if is_traced(path["ok"]):  # A function closed over a tracer, so no pause is seen.
        return None, name
    while path["_outcome"].describe()[0] == _PAUSED:
        leg = leg._replace(y=path["_last"], rows=path["_rows"])
        if used[-1] == name:
            solver = Rodas4() if size_of(leg.y) <= _LARGEST_DENSE else Chebyshev()
            used.append(type(solver).__name__)
            path, leg = launch(solver, 8 * patience, leg)
        else:
            patience *= 8
            used.append(name)
            path, leg = launch(choices, patience, leg)
    return path, ", ".join(used)
