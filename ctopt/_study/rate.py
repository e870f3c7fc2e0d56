"""The observed rate at which a curve falls."""

import dataclasses
from typing import Any

import numpy as np

_AGREEMENT = 0.06
_FEWEST_POINTS = 4


@dataclasses.dataclass(frozen=True, repr=False)
class Rate:
    """scale·t^(−rate) if `kind` is "power", or scale·exp(−rate·t) if "exponential".

    If the data support neither, all three are None and `advice` says why.
    """

    kind: str | None = None
    rate: float | None = None
    scale: float | None = None
    advice: str = ""

    def __repr__(self) -> str:
        if self.kind is None:
            return f"No rate. {self.advice}"
        law = "t^(−{:.3g})" if self.kind == "power" else "exp(−{:.3g}·t)"
        return f"{self.scale:.3g}·{law.format(self.rate)}"


def _envelope(ts: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The peaks of an oscillating curve, or all points of one that only falls."""
    unbeaten = values >= np.maximum.accumulate(values[::-1])[::-1]
    if not unbeaten.all():
        unbeaten &= np.append(False, np.diff(values) > 0)
        unbeaten[-1] = False  # It may be on its way up.
    return ts[unbeaten], values[unbeaten]


def _fit(kind: str, x: np.ndarray, y: np.ndarray) -> Rate | None:
    """A line, if both halves of the data have its slope and lie close to it."""
    slope, intercept = np.polyfit(x, y, 1)
    middle = len(x) // 2
    halves = slice(middle + 1), slice(middle, None)
    early, late = (np.polyfit(x[half], y[half], 1)[0] for half in halves)
    scatter = np.std(y - slope * x - intercept) / np.ptp(y)
    if abs(early - late) > _AGREEMENT * -slope or scatter > _AGREEMENT:
        return None
    return Rate(kind, float(-slope), float(np.exp(intercept)))


def fit_rate(ts: Any, values: Any) -> Rate:
    """Fit a power law or an exponential to the envelope of a curve that tends to 0.

    Pass f − f* or ‖∇f‖. The fit uses the last three quarters of the time before the
    curve reaches rounding.
    """
    eps = np.finfo(np.result_type(np.asarray(values), np.float32)).eps
    ts, values = np.asarray(ts, float), np.asarray(values, float)
    if ts.ndim != 1 or ts.shape != values.shape or not np.all(np.diff(ts) >= 0):
        raise ValueError(
            "`ts` must be increasing, with one entry of `values` for each."
        )
    if not np.isfinite(values).all():
        return Rate(advice="The values are not all finite.")
    floor = 100 * eps * abs(values).max(initial=0)
    if (values < -floor).any():
        return Rate(advice="Some values are negative. Subtract the minimum, f*.")
    # A curve that goes on falling below rounding is used until near where it stops.
    floor = min(floor, 100 * abs(values[-(len(values) // 10 + 1) :]).max(initial=0))
    end = ts[values > floor].max(initial=0)
    is_late = (ts >= end / 4) & (ts <= end) & (ts > 0) & (values > 0)
    ts, values = _envelope(ts[is_late], values[is_late])
    if len(ts) < _FEWEST_POINTS:
        return Rate(advice="The envelope has too few points. Run longer, or save more.")
    if values[0] < 1.5 * values[-1]:
        return Rate(advice="The curve hardly falls. Subtract f*, or run longer.")
    y = np.log(values)
    fits = [
        fit for fit in (_fit("power", np.log(ts), y), _fit("exponential", ts, y)) if fit
    ]
    if len(fits) == 1:
        return fits[0]
    if fits:
        return Rate(advice="Both laws fit so short a span. Run longer.")
    return Rate(
        advice="Neither law fits. Run longer or, if the curve has flattened into "
        "noise, tighten the tolerance or pass only the part before."
    )
