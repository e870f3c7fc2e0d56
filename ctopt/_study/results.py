"""What `compare` and `convergence` return."""

import dataclasses

import numpy as np

from .._core.types import Model
from .table import table


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """Iterates and ODE solutions at the same times, as NumPy arrays.

    Attributes:
        label: the method's name.
        ts: the times k·`delta`.
        iterates: the method's positions.
        paths: each ODE's positions, by resolution. They are NaN before `start`.
        errors: their distances from the iterates, likewise.
        delta: the time between two iterates.
        start: the step at which the ODEs start from the iterates.
        conventions: what was chosen to line the two up.
        notes: warnings, as where only one of the method and an ODE is stable.

    Example:
        >>> result = ctopt.compare(ctopt.gradient_descent(), jnp.cosh, 1.0, 0.1, 20)
        >>> result.delta, result.start, list(result.errors)
        (0.1, 0, [0, 1])
    """

    label: str
    ts: np.ndarray
    iterates: Model
    paths: dict[int, Model]
    errors: dict[int, np.ndarray]
    delta: float
    start: int
    conventions: dict[str, str]
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        rows = [
            (str(resolution), f"{errors[self.start :].max():.3e}", f"{errors[-1]:.3e}")
            for resolution, errors in self.errors.items()
        ]
        lines = [f"{name}: {text}" for name, text in self.conventions.items()]
        body = table(("resolution", "largest error", "last error"), rows)
        return "\n".join([self.label, *lines, body, *self.notes])


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Convergence:
    """One method's errors, from the largest step down.

    Attributes:
        label: the method's name.
        steps: the steps that were tried.
        deltas: the time between two iterates at each.
        errors: the largest distance from the flow at up to eight times along each run.
        num_grads: the gradients that each run took, or NaN if a search decides that.
        floor: the least error that can be measured.
        reasons: why each point was left out of the fit, or "".
        order: the slope against `deltas`, or None if the points can't support one.
        slope: that of the plain line through the last points. The order differs from it
            only where it is above the solver's own, and the next term was fitted too.
        advice: why there is no order, or why it is below the solver's own.

    Example:
        >>> method = ctopt.Method(ctopt.GradientFlow(), diffrax.Heun())
        >>> study = ctopt.convergence(method, jnp.cosh, 1.0, t1=1)
        >>> round(study.order), study.advice
        (2, '')
    """

    label: str
    steps: np.ndarray
    deltas: np.ndarray
    errors: np.ndarray
    num_grads: np.ndarray
    floor: float
    reasons: tuple[str, ...]
    order: float | None
    slope: float | None
    advice: str

    @property
    def used(self) -> np.ndarray:
        """Whether each point went into the fit."""
        return np.array([not reason for reason in self.reasons])

    def __repr__(self) -> str:
        columns = (self.steps, self.deltas, self.num_grads, self.errors, self.reasons)
        rows = [
            (f"{step:.4g}", f"{delta:.4g}", f"{grads:.0f}", f"{error:.3e}", reason)
            for step, delta, grads, error, reason in zip(*columns, strict=True)
        ]
        verdict = "no order" if self.order is None else f"order {self.order:.2f}"
        if self.order is not None and self.order != self.slope:
            verdict += f" (the plain slope is {self.slope:.2f})"
        if self.advice:
            verdict += f". {self.advice}"
        header = ("step", "δ", "gradients", "error", "left out")
        return f"{table(header, rows)}\n{self.label}: {verdict}"


def _summary(name: str, study: Convergence) -> tuple[str, ...]:
    slope = "" if study.slope is None else f"{study.slope:.2f}"
    if study.order is None:
        return name, "none", slope, "", "", study.advice
    error = study.errors[study.used][-1]
    grads = study.num_grads[study.used][-1]
    points = f"{study.used.sum()} of {len(study.steps)}"
    points += f". {study.advice}" if study.advice else ""
    return name, f"{study.order:.2f}", slope, f"{error:.1e}", f"{grads:.0f}", points


class Convergences(dict[str, Convergence]):
    """Several studies by name."""

    def __repr__(self) -> str:
        header = ("method", "order", "slope", "least error", "gradients", "points used")
        return table(header, [_summary(*item) for item in self.items()])
