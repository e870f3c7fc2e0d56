"""Run a method until the gradient is small."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._inputs import as_count, as_positive, as_scalar, as_start, is_transformed
from .._method.method import Carry, Method, as_method
from .._method.stability import estimate_eigenvalues, max_stable_step
from .._problem import AbstractProblem, Problem
from .._tree import Scalar, combine, dtype_of, norm, scatter_like
from .iterate import March, step_checks
from .outcome import DIVERGED, OUT_OF_STEPS, has_grown, judge, start_faults
from .progress import progress_meter
from .trajectory import Recorder, Trajectory, conclude

_CHECK_EVERY = 10
_FIRST_LEG = 100
_DEFAULT_TOL = {4: 1e-4, 8: 1e-7}  # By bytes per number.


def _rounding_noise(problem: AbstractProblem, w: PyTree[Array]) -> Scalar:
    """How much the gradient changes when w changes in its last digits."""
    wobble = jax.tree.map(jnp.multiply, w, scatter_like(w))
    change = jax.jvp(problem.gradient, (w,), (wobble,))[1]
    return jnp.nan_to_num(30 * jnp.finfo(dtype_of(w)).eps * norm(change))


@eqx.filter_jit
def _default_tolerance(problem: AbstractProblem, w0: PyTree[Array]) -> Scalar:
    scale = jnp.minimum(norm(problem.gradient(w0)), 1)
    tolerance = _DEFAULT_TOL[dtype_of(w0).itemsize] * scale
    return jax.lax.stop_gradient(jnp.maximum(tolerance, _rounding_noise(problem, w0)))


@eqx.filter_jit
def _descend(
    march: March,
    w0: PyTree[Array],
    tol: Scalar,
    limit: Any,
    checks: dict[str, Any],
    progress: bool,
    resumed: tuple[Array, Carry],
) -> tuple[dict[str, Any], tuple[Array, Carry]]:
    problem, meter = march.problem, progress_meter(progress, 100)
    slope = lambda carry: norm(problem.gradient(march.position(carry)))

    def goes_on(state: Any) -> Array:
        k, carry, size, _ = state
        return (size > tol) & (k < limit) & ~has_grown(march.position(carry), w0, 1e30)

    def advance(state: Any) -> Any:
        k, carry, _, bar = state
        count = jnp.minimum(_CHECK_EVERY, limit - k)
        carry = march.run(carry, k, count)
        return k + count, carry, slope(carry), meter.step(bar, k / limit)

    start = *resumed, slope(resumed[1]), meter.init()
    k, carry, size, bar = jax.lax.while_loop(goes_on, advance, start)
    meter.close(bar)
    flow, zero = march.method.flow, march.t0
    ((diverged_message, diverged),) = march.divergence(carry, w0).items()
    faults = start_faults(checks, flow, problem, w0, None, zero, zero) | {
        diverged_message: diverged | ~jnp.isfinite(size),
        (
            OUT_OF_STEPS,
            "The gradient was still above `tol` after `max_steps` ({k}). Raise either, "
            "or change the `step` or the method.",
        ): size > tol,
    }
    outcome = judge(faults, march.time(k), k)
    spent = march.gradients(w0, None, k, march.method.evaluations(carry))
    first = flow.init(zero, w0, problem)
    path = {
        "ts": jnp.stack([zero, march.time(k)]),
        "ok": outcome.code == 0,
        "num_grads": None if spent is None else spent + 1 - (-k // _CHECK_EVERY),
        "step": march.step,
        "num_steps": k,
        "_rows": jax.tree.map(lambda *ends: jnp.stack(ends), first, carry[0]),
        "_last": carry[0],
        "_outcome": outcome,
    }
    return path, (k, carry)


@eqx.filter_jit
def _begin(march: March, w0: PyTree[Array]) -> tuple[Array, Carry]:
    return jnp.int32(0), march.begin(w0)


@eqx.filter_jit
def _secant(problem: AbstractProblem, w: PyTree[Array], step: Any) -> Scalar:
    """The rate at which the gradient changes over one step of descent."""
    g = problem.gradient(w)
    ahead = problem.gradient(combine((1, w), (-step, g)))
    rate = norm(combine((1, ahead), (-1, g))) / (step * norm(g))
    return jnp.where(norm(g) > 0, jnp.nan_to_num(rate, nan=jnp.inf), 0)


def _stable_limit(method: Method, problem: AbstractProblem, w: PyTree[Array]) -> float:
    eigenvalues = estimate_eigenvalues(problem, w)
    # Negative curvature is unstable at any step, and rightly so.
    eigenvalues = abs(eigenvalues.real) + 1j * eigenvalues.imag
    top = eigenvalues[abs(eigenvalues).argmax()]
    top = top or float(norm(problem.gradient(w)) / (1 + norm(w))) or 1.0
    # Curvature one step ahead can be far higher than here, as on a Huber loss.
    size = abs(top)
    while _secant(problem, w, np.float64(1 / size)) > 1.5 * size and size < 1e30:
        size *= 2
    top, eigenvalues = top * size / abs(top), eigenvalues * size / abs(top)
    eigenvalues = np.where(abs(eigenvalues) > 1e-4 * size, eigenvalues, top)
    try:
        limit = max_stable_step(method, eigenvalues)
    except ValueError as error:
        raise ValueError(f"{error} Give `minimize` a `step`.") from None
    if limit == 0:
        raise ValueError(
            f"{method.label} is unstable on this problem at every step. For a game, "
            "use `ctopt.optimistic()` or `ctopt.extragradient()`."
        )
    return limit if limit < np.inf else 200 / size


def minimize(
    method: Method,
    f: Problem,
    w0: PyTree,
    step: Any = None,
    *,
    tol: Any = None,
    max_steps: int = 100_000,
    progress: bool = False,
    throw: bool = True,
) -> Trajectory:
    """Run until ‖∇f‖ ≤ `tol`, which is checked every ten steps, in constant memory.

    The default `tol` is 1e-7 in float64 and 1e-4 in float32, times ‖∇f(w0)‖ if that is
    below 1. The default `step` is half the largest stable one, and falls if the
    curvature rises on the way. The rows are the start and the end, and `.status` is
    "converged", "diverged" or "out of steps".
    """
    method = as_method(method)
    problem, w0, _ = as_start(f, w0)
    dtype, max_steps = dtype_of(w0), as_count("max_steps", max_steps, 0)
    tol = _default_tolerance(problem, w0) if tol is None else as_positive("tol", tol)
    tol, zero = as_scalar("tol", tol, dtype), as_scalar("t0", 0, dtype)

    def run(step: Any, limit: int, resumed: Any, show: bool = False) -> Any:
        march = March(method, problem, zero, as_scalar("step", step, dtype))
        checks = step_checks(march.step, zero)
        resumed = resumed or _begin(march, w0)
        return _descend(march, w0, tol, np.int32(limit), checks, show, resumed)

    if step is not None:
        path, _ = run(step, max_steps, None, progress)
    elif is_transformed((tol, method, problem, w0)):
        raise ValueError("Under `jit`, `vmap` or `grad`, `minimize` needs a `step`.")
    else:
        path = _with_chosen_step(run, method, problem, w0, max_steps, progress)
    fields = {"solver": method.label, "_success": "converged"}
    return conclude(path | fields, Recorder(method.flow, problem, None), throw)


def _with_chosen_step(
    run: Any,
    method: Method,
    problem: AbstractProblem,
    w0: PyTree[Array],
    max_steps: int,
    progress: bool,
) -> dict[str, Any]:
    """Run in legs of doubling length. Start again if the step proves too long."""
    step, wasted = _stable_limit(method, problem, w0) / 2, 0
    limit, resumed, retries = _FIRST_LEG, None, 0
    while True:
        path, resumed = run(step, min(limit, max_steps), resumed, progress)
        status, stable = path["_outcome"].describe()[0], step
        if status == OUT_OF_STEPS and limit < max_steps:
            stable = _stable_limit(method, problem, method.flow.position(path["_last"]))
            if step < 0.9 * stable:
                limit *= 2
                continue
        elif status != DIVERGED:
            break
        if retries == 30:
            break
        wasted += path["num_grads"] or 0
        step, limit, resumed, retries = (
            min(step, stable) / 2,
            _FIRST_LEG,
            None,
            retries + 1,
        )
    return (
        path
        if path["num_grads"] is None
        else path | {"num_grads": path["num_grads"] + wasted}
    )
