"""The observed rate at which a curve falls."""

import dataclasses
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._core.types import Numbers

type _Floats = NDArray[np.floating]
type _Kind = Literal["power", "exponential"]

# A value is trusted if it is this many times its noise, which is then 1% of it.
_ABOVE_NOISE = 100
# The last tenth of a curve shows the level at which it stops.
_TAIL_DIVISOR = 10
# A rate is asymptotic, so this share of the time is left out at the start.
_EARLY_SHARE = 0.25
# Enough for a line through each half of the points.
_FEWEST_POINTS = 4
# Over a smaller factor than this, a curve that levels off passes for either law.
_LEAST_FALL = 1.5
# The relative misfit that a law may have: enough for noise, too little for e^(−√t).
_AGREEMENT = 0.06


@dataclasses.dataclass(frozen=True, repr=False)
class Rate:
    """The law by which a curve falls, as `fit_rate` finds it.

    If the data support no law, `kind`, `rate` and `scale` are None.

    Args:
        kind: "power" for scale·t^(−rate), or "exponential" for scale·exp(−rate·t).
        rate: The law's exponent, which is above 0.
        scale: The law's factor.
        advice: Why there is no law and what to try, or "" if there is one.

    Example:
        >>> ts = np.linspace(0, 10, 101)
        >>> law = ctopt.fit_rate(ts, 2 * np.exp(-0.5 * ts))
        >>> law.kind, round(law.rate, 3), round(law.scale, 3)
        ('exponential', 0.5, 2.0)
    """

    kind: _Kind | None = None
    rate: float | None = None
    scale: float | None = None
    advice: str = ""

    def __repr__(self) -> str:
        if self.kind is None:
            return f"No rate. {self.advice}"
        if self.kind == "power":
            return f"{self.scale:.3g}·t^(−{self.rate:.3g})"
        return f"{self.scale:.3g}·exp(−{self.rate:.3g}·t)"


class _Curve(NamedTuple):
    ts: _Floats
    values: _Floats

    def select(self, mask: NDArray[np.bool_]) -> "_Curve":
        return _Curve(ts=self.ts[mask], values=self.values[mask])


def _late_part(curve: _Curve, rounding: float) -> _Curve:
    """The points after the early ones and before the curve sinks into noise."""
    ts, values = curve
    # A curve that goes on falling below rounding is used until near where it stops.
    tail = values[-(len(values) // _TAIL_DIVISOR + 1) :]
    floor = min(rounding, _ABOVE_NOISE * abs(tail).max(initial=0))
    end = ts[values > floor].max(initial=0)
    is_late = (ts >= _EARLY_SHARE * end) & (ts <= end)
    has_logarithms = (ts > 0) & (values > 0)
    return curve.select(is_late & has_logarithms)


def _envelope(curve: _Curve) -> _Curve:
    """The peaks of an oscillating curve, or all points of one that only falls."""
    highest_from_here = np.maximum.accumulate(curve.values[::-1])[::-1]
    is_unbeaten = curve.values >= highest_from_here
    if is_unbeaten.all():
        return curve
    has_risen = np.append(False, np.diff(curve.values) > 0)
    is_peak = is_unbeaten & has_risen
    is_peak[-1] = False  # It may be on its way up.
    return curve.select(is_peak)


def _fit_law(kind: _Kind, curve: _Curve) -> Rate | None:
    """The law, if both halves of the curve have its rate and lie close to it."""
    # In these coordinates the law is a line.
    x = np.log(curve.ts) if kind == "power" else curve.ts
    y = np.log(curve.values)
    slope, intercept = np.polyfit(x, y, 1)
    middle = len(x) // 2
    early_slope, _ = np.polyfit(x[: middle + 1], y[: middle + 1], 1)
    late_slope, _ = np.polyfit(x[middle:], y[middle:], 1)
    scatter = np.std(y - slope * x - intercept) / np.ptp(y)
    if abs(early_slope - late_slope) > _AGREEMENT * -slope or scatter > _AGREEMENT:
        return None
    return Rate(kind=kind, rate=float(-slope), scale=float(np.exp(intercept)))


def _choose_law(envelope: _Curve) -> Rate:
    if len(envelope.ts) < _FEWEST_POINTS:
        return Rate(advice="The envelope has too few points. Run longer, or save more.")
    if envelope.values[0] < _LEAST_FALL * envelope.values[-1]:
        return Rate(advice="The curve hardly falls. Subtract f*, or run longer.")
    power = _fit_law("power", envelope)
    exponential = _fit_law("exponential", envelope)
    if power and exponential:
        return Rate(advice="Both laws fit so short a span. Run longer.")
    if law := power or exponential:
        return law
    return Rate(
        advice="Neither law fits. Run longer or, if the curve has flattened into "
        "noise, tighten the tolerance or pass only the part before."
    )


def fit_rate(ts: Numbers, values: Numbers) -> Rate:
    """Fit a power law or an exponential to the envelope of a curve that tends to 0.

    The fit uses the last three quarters of the time before the curve reaches rounding.

    Args:
        ts: The times, in increasing order.
        values: The curve at those times, such as f − f* or ‖∇f‖.

    Returns:
        The law or, if the data do not single one out, a `Rate` with only `advice`.

    Example:
        >>> ts = np.linspace(1, 100, 200)
        >>> ctopt.fit_rate(ts, 3 / ts**2)
        3·t^(−2)
    """
    curve = _Curve(ts=np.asarray(ts, float), values=np.asarray(values, float))
    is_paired = curve.ts.ndim == 1 and curve.ts.shape == curve.values.shape
    if not (is_paired and np.all(np.diff(curve.ts) >= 0)):
        raise ValueError(
            "`ts` must be increasing, with one entry of `values` for each."
        )
    if not np.isfinite(curve.values).all():
        return Rate(advice="The values are not all finite.")
    # Rounding is that of the dtype in which the values came.
    eps = np.finfo(np.result_type(np.asarray(values), np.float32)).eps
    rounding = _ABOVE_NOISE * eps * abs(curve.values).max(initial=0)
    if (curve.values < -rounding).any():
        return Rate(advice="Some values are negative. Subtract the minimum, f*.")
    return _choose_law(_envelope(_late_part(curve, rounding)))
