"""Fit an order to errors, or say why they can't support one.

An order is the slope of y = log(error) against x = log(δ). Points run from the largest
δ to the smallest, so the last ones are nearest to the limit.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type _Floats = NDArray[np.floating]

# Why a point is left out of the fit.
DIVERGED = "diverged"
EARLY = "not yet asymptotic"
FLOOR = "on the floor"
_USED = ""

# Which errors count. The floor is what rounding and the reference's own error leave.
_ABOVE_FLOOR = 20  # Times the floor, which is then 5% of the error at most.
_EARLY_ERROR = 0.5  # Times the path's size. Past it, the run hardly resembles the path.
_DIVERGED_ERROR = 10  # Times the path's size. Past it, the run has left the path.
_POINTS_ON_FLOOR = 2  # One could be an error that passes through 0. Two are the floor.

# Which points lie on a line. A bend is a change of slope, relative to 1 + |slope|.
_FEWEST_POINTS = 3  # Any two lie on a line.
_BEND_OF_FEWEST = 0.06  # The last three may bend a little, as no others can stand in.
_BEND_OF_MORE = 0.025  # Any more must lie closely on their line, or they would bias it.

# When a slope is steady, and when smaller steps would only repeat it.
_STEADY_SLOPES = 5  # How many of the last slopes between neighbours must agree.
_STEADY_SPREAD = 0.03  # How closely, relative to the order: about two digits.
_SETTLED_POINTS = _STEADY_SLOPES + 1

# Which orders are believed.
_LEAST_ORDER = 0.2  # Below it, the error tends to a constant.
_SUSPECT_EXCESS = 0.2  # This far above the declared order, the next term may show.
_REFUSED_EXCESS = 0.4  # This far above it, the order would soon round to a wrong one,
_WHOLE_TOLERANCE = 0.03  # unless it is this close to a whole number
_WHOLE_POINTS = 4  # over this many points.

# The fit of error = a·δᵖ(1 + cδ).
_CURVED_POINTS = 4  # The fewest whose slope can be seen to fall twice.
_CURVED_SPAN = 8.1  # Two terms hold for three halvings of δ; 0.1 allows for rounding.
_NEXT_TERM_SIZES = np.geomspace(0.01, 2, 100)  # cδ at the last δ: from unseen to large.
_CLEAR_GAIN = 3  # A free parameter always cuts the scatter, but seldom by this factor.

_TOO_FINE = (
    "Too few errors lie above the floor. Add larger steps, closer together, or "
    "lengthen `t1`."
)
_TOO_COARSE = "Fewer than three errors lie on a line. Add smaller steps, or cut `t1`."
_FLAT = "The error does not fall with the step, so the method follows another flow."
_TOO_STEEP = (
    "The errors fall with slope {:.2f}, but the solver is of order {}, so they are not "
    "yet asymptotic: its leading error term is tiny here, as on a quadratic. Add "
    "smaller steps or, if those reach the floor, change `t1` or the problem."
)


class Fit(NamedTuple):
    """An order, or the advice that stands in its place."""

    order: float | None
    reasons: tuple[str, ...]  # Why each point was left out, or "".
    advice: str
    is_settled: bool  # Whether smaller steps would add nothing.
    slope: float | None = None  # Of the plain line, which knows no declared order.

    @property
    def lacks_larger_steps(self) -> bool:
        return self.advice == _TOO_FINE


class _Line(NamedTuple):
    slope: float
    scatter: float  # Of the points about the line.
    num_points: int


def _screen(errors: _Floats, floors: _Floats, size: float) -> NDArray[np.object_]:
    """For each error, the reason to leave it out that its size alone gives."""
    noise = _ABOVE_FLOOR * floors
    reasons = np.full(len(errors), _USED, object)
    reasons[errors > _EARLY_ERROR * size] = EARLY
    reasons[errors <= noise] = FLOOR
    is_bounded = errors <= _DIVERGED_ERROR * size + noise  # False for NaN too.
    reasons[~is_bounded] = DIVERGED
    # Whatever lies past a point on the floor is noise too, unless it is far above it.
    is_past_floor = np.maximum.accumulate(reasons == FLOOR)
    reasons[is_past_floor & (errors <= _ABOVE_FLOOR * noise)] = FLOOR
    return reasons


def _fit_line(x: _Floats, y: _Floats) -> _Line:
    coefficients = np.polyfit(x, y, 1)
    scatter = np.std(y - np.polyval(coefficients, x))
    return _Line(
        slope=float(coefficients[0]), scatter=float(scatter), num_points=len(x)
    )


def _local_slopes(x: _Floats, y: _Floats) -> _Floats:
    return np.diff(y) / np.diff(x)


def _count_straight_tail(x: _Floats, y: _Floats) -> int:
    """How many of the last points lie on one line."""
    if len(x) < _FEWEST_POINTS:
        return len(x)
    last_slope = _fit_line(x[-_FEWEST_POINTS:], y[-_FEWEST_POINTS:]).slope
    count = 1
    for slope in _local_slopes(x, y)[::-1]:
        bend = abs(slope - last_slope) / (1 + abs(last_slope))
        allowed = _BEND_OF_FEWEST if count < _FEWEST_POINTS else _BEND_OF_MORE
        if not bend <= allowed:
            break
        count += 1
    return count


def _fit_with_next_term(x: _Floats, y: _Floats) -> _Line | None:
    """The line of slope p in error = a·δᵖ(1 + cδ), if that beats c = 0 clearly.

    Solvers such as Tsit5 have so small a leading term that the next one still shows
    when the error reaches the floor.
    """
    if len(x) < _CURVED_POINTS:
        return None
    slopes = _local_slopes(x[-_CURVED_POINTS:], y[-_CURVED_POINTS:])
    if not np.all(np.diff(slopes) < 0):
        return None
    most_points = int(np.sum(x <= x[-1] + np.log(_CURVED_SPAN)))
    for count in range(most_points, _FEWEST_POINTS - 1, -1):
        tail_x = x[-count:]
        tail_y = y[-count:]
        ratios = np.exp(tail_x - x[-1])  # δ over the last δ.
        lines = [
            _fit_line(tail_x, tail_y - np.log1p(size * ratios))
            for size in _NEXT_TERM_SIZES
        ]
        best = min(lines, key=lambda line: line.scatter)
        if best.scatter < _fit_line(tail_x, tail_y).scatter / _CLEAR_GAIN:
            return best
    return None


def _objection(line: _Line, is_steady: bool, declared: int | None) -> str:
    """Why the line's slope is no order, or "" if it is one."""
    # On some problems the leading term vanishes, and a whole order more is real.
    is_whole = (
        is_steady
        and line.num_points >= _WHOLE_POINTS
        and abs(line.slope - round(line.slope)) < _WHOLE_TOLERANCE
    )
    if declared and line.slope > declared + _REFUSED_EXCESS and not is_whole:
        return _TOO_STEEP.format(line.slope, declared)
    return _FLAT if line.slope < _LEAST_ORDER else ""


def fit_order(
    deltas: _Floats,
    errors: _Floats,
    floors: _Floats,
    size: float,
    declared: int | None,
) -> Fit:
    """Fit error = a·δᵖ to the smallest steps whose errors can be trusted.

    Args:
        deltas: The time steps, largest first.
        errors: The error at each.
        floors: The least error that can be measured at each.
        size: How far the exact path travels.
        declared: The order that the solver claims, if any.

    Returns:
        The order p or advice, and the reason for each point that was left out.
    """
    reasons = _screen(errors, floors, size)
    ends_on_floor = list(reasons[-_POINTS_ON_FLOOR:]).count(FLOOR) == _POINTS_ON_FLOOR
    usable = np.flatnonzero(reasons == _USED)
    x = np.log(deltas[usable])
    y = np.log(errors[usable])

    count = _count_straight_tail(x, y)
    if count < _FEWEST_POINTS:
        # The last ones may yet begin a line.
        reasons[usable[: 1 - _FEWEST_POINTS]] = EARLY
        return Fit(
            order=None,
            reasons=tuple(reasons),
            advice=_TOO_FINE if FLOOR in reasons else _TOO_COARSE,
            is_settled=ends_on_floor,
        )

    line = _fit_line(x[-count:], y[-count:])
    slopes = _local_slopes(x[-count:], y[-count:])[-_STEADY_SLOPES:]
    is_steady = bool(np.ptp(slopes) <= _STEADY_SPREAD * max(line.slope, 1))
    is_suspect = line.slope > (declared or np.inf) + _SUSPECT_EXCESS
    is_confirmed = is_steady and count >= _SETTLED_POINTS and not is_suspect
    plain_slope = line.slope
    if is_suspect:
        curved = _fit_with_next_term(x, y) or line
        # Noise near the floor can pass for a next term, and drag the slope too far.
        line = min(line, curved, key=lambda line: abs(line.slope - (declared or 0)))

    advice = _objection(line, is_steady, declared)
    left_out = usable if advice else usable[: -line.num_points]
    reasons[left_out] = EARLY
    return Fit(
        order=None if advice else line.slope,
        reasons=tuple(reasons),
        advice=advice,
        is_settled=ends_on_floor or is_confirmed,
        slope=plain_slope,
    )
