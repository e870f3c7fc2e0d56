"""Choose the route from a method to its ODE."""

from typing import Literal

import diffrax

from .._core.inputs import as_count
from .._method.method import Method, as_method
from .equation import Equation
from .errors import ABRUPT, JUMPS, Degenerate, NotSymbolic, no_ode
from .from_memory import MemoryEquation
from .from_step import StepEquation
from .probe import examine

_HIGHEST_SYMBOLIC = 6
_HIGHEST_FROM_CODE = 12
_ROOTS = {None: None, "step": 1, "sqrt": 2}


def _check_limit(resolution: int, limit: int, route: str) -> None:
    if resolution > limit:
        raise ValueError(f"{route} goes up to `resolution` {limit}, not {resolution}.")


def _on_symbols(method: Method, resolution: int, root: int | None) -> Equation:
    # Imported here, because SymPy is slow to load.
    from .symbolic.equation import derive_symbolically
    from .symbolic.record import record

    record(method, 1)  # Raises if it is no recurrence, and the limit does not apply.
    _check_limit(resolution, _HIGHEST_SYMBOLIC, "A symbolic derivation")
    return derive_symbolically(method, resolution, root)


def _from_code(method: Method, resolution: int, obstacle: str) -> Equation:
    label = method.label
    try:
        found = examine(method)
    except (TypeError, ValueError, IndexError) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        reason = f"its step fails on the gradient of a plain vector ({cause})"
        raise no_ode(label, reason) from error
    if found.jumps:
        raise no_ode(label, JUMPS)
    if found.is_abrupt:
        raise no_ode(label, ABRUPT)
    factory = method.stepper.optax_factory
    if factory is not None and (found.has_memory or resolution <= 1):
        return MemoryEquation(method, resolution, found)
    if found.has_residue:
        raise no_ode(label, "its step does not shrink in step with the step size")
    if found.has_memory:
        reason = f"it has memory, and has no symbolic form, as {obstacle}"
        raise no_ode(label, reason)
    return StepEquation(method, resolution, found.reads_count)


def _if_scheduled(method: Method, resolution: int) -> Equation | None:
    """The flow of a step that follows a schedule in k, which no series in δ can."""
    try:
        equation = _from_code(method, resolution, obstacle="")
    except ValueError:
        return None
    return (
        equation
        if isinstance(equation, StepEquation) and equation.reads_count
        else None
    )


def derive(
    method: Method,
    resolution: int = 1,
    *,
    time_scale: Literal["step", "sqrt"] | None = None,
) -> Equation:
    """The ODE whose solution follows the method's iterates to O(δ^(resolution + 1)).

    Args:
        method: a recurrence is expanded on symbols, up to resolution 6. Any other step
            without memory gets a flow from its code, up to 12, and an Optax optimizer
            up to 1.
        resolution: the highest power of δ that the equation keeps.
        time_scale: δ is the step, or its root where momentum tends to 1. "step" or
            "sqrt" chooses for it.

    Returns:
        An `Equation`, which prints, and gives a flow for each step.

    Example:
        >>> print(ctopt.derive(ctopt.optimistic()))
        Ẋ + (γ/2)Ẍ = −∇f(X) − γ∇²f(X)Ẋ,  δ = γ
    """
    stepper = as_method(method).stepper
    resolution = as_count("resolution", resolution, 0)
    if time_scale not in _ROOTS:
        raise ValueError(f"`time_scale` must be 'step' or 'sqrt', not {time_scale!r}.")
    _check_limit(resolution, _HIGHEST_FROM_CODE, "A derivation")
    if stepper.without_switches() is not stepper:
        raise no_ode(
            method.label,
            "a restart or a trust region switches between recurrences. For a flow that "
            "restarts, pass `restart` to `simulate`",
        )
    try:
        equation = _on_symbols(method, resolution, _ROOTS[time_scale])
        scheduled = equation.loses_schedule and _if_scheduled(method, resolution)
        return scheduled or equation
    except Degenerate:
        scheduled = None if time_scale == "sqrt" else _if_scheduled(method, resolution)
        if scheduled is None:
            raise
        return scheduled
    except NotSymbolic as error:
        obstacle = str(error)
    if time_scale == "sqrt":
        raise no_ode(method.label, f"δ = √γ needs a symbolic form, but {obstacle}")
    return _from_code(method, resolution, obstacle)


def time_between_iterates(method: Method, step: float) -> float:
    """δ for a recurrence, its restarts and clipping aside. Otherwise the step."""
    if method.solver.order(diffrax.ODETerm(method.flow)) is not None:
        return step
    smooth = Method(method.flow, method.stepper.without_switches())
    try:
        return _on_symbols(smooth, 0, None).delta(step)
    except (NotSymbolic, ValueError):  # It has no other clock.
        return step
