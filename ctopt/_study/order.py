"""Fit an order to errors, or say why they can't support one."""

from typing import NamedTuple

import numpy as np

DIVERGED, EARLY, FLOOR = "diverged", "not yet asymptotic", "on the floor"
_ABOVE_FLOOR = 20

_TOO_FINE = (
    "Too few errors lie above the floor. Add larger steps, closer together, or "
    "lengthen `t1`."
)
_TOO_COARSE = "Fewer than three errors lie on a line. Add smaller steps, or cut `t1`."
_FLAT = "The error does not fall with the step, so the method follows another flow."
_TOO_STEEP = (
    "The errors fall with slope {:.2f}, but the solver is of order {}, so they are not "
    "yet asymptotic. Add smaller steps or, if those reach the floor, change `t1` or "
    "the problem."
)


class Fit(NamedTuple):
    order: float | None
    reasons: tuple[str, ...]  # Why each point was left out, or "".
    advice: str
    is_settled: bool  # Whether smaller steps would add nothing.


def _screen(errors: np.ndarray, floors: np.ndarray, size: float) -> np.ndarray:
    reasons = np.full(len(errors), "", object)
    reasons[errors > size / 2] = EARLY
    reasons[errors <= _ABOVE_FLOOR * floors] = FLOOR
    reasons[~(errors <= 10 * size + _ABOVE_FLOOR * floors)] = DIVERGED
    # Whatever lies past a point on the floor is noise too, unless it is far above it.
    is_past = np.maximum.accumulate(reasons == FLOOR)
    reasons[is_past & (errors <= _ABOVE_FLOOR**2 * floors)] = FLOOR
    return reasons


def _line(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """The slope, and the scatter about the line."""
    line = np.polyfit(x, y, 1)
    return float(line[0]), float(np.std(y - np.polyval(line, x)))


def _straight_tail(x: np.ndarray, y: np.ndarray) -> int:
    """How many of the last points lie on one line."""
    if len(x) < 3:
        return len(x)
    finest, _ = _line(x[-3:], y[-3:])
    gaps = abs(np.diff(y) / np.diff(x) - finest)[::-1] / (1 + abs(finest))
    # Three points may bend a little; any more must lie closely on their line.
    allowed = np.where(np.arange(len(gaps)) < 2, 0.06, 0.025)
    return 1 + int(np.minimum.accumulate(gaps <= allowed).sum())


def _with_next_term(x: np.ndarray, y: np.ndarray) -> tuple[float, int] | None:
    """p in error = a·δᵖ(1 + cδ), and the points used, if that beats a line clearly.

    Solvers such as Tsit5 have so small a leading term that the next one still shows
    when the error reaches the floor.
    """
    slopes = np.diff(y[-4:]) / np.diff(x[-4:])
    if len(slopes) < 3 or not np.all(np.diff(slopes) < 0):
        return None
    for count in range(int(np.sum(x <= x[-1] + np.log(8.1))), 2, -1):
        ratios, bends = np.exp(x[-count:] - x[-1]), [0, *np.geomspace(0.01, 2, 100)]
        fits = [_line(x[-count:], y[-count:] - np.log1p(c * ratios)) for c in bends]
        order, scatter = min(fits, key=lambda fit: fit[1])
        if scatter < fits[0][1] / 3:
            return order, count
    return None


def fit_order(
    deltas: np.ndarray,
    errors: np.ndarray,
    floors: np.ndarray,
    size: float,
    declared: int | None,
) -> Fit:
    """`deltas` fall, `size` is how far the exact path travels, `declared` an order."""
    reasons = _screen(errors, floors, size)
    is_settled = np.count_nonzero(reasons[-2:] == FLOOR) == 2
    usable = np.flatnonzero(reasons == "")
    x, y = np.log(deltas[usable]), np.log(errors[usable])
    count = _straight_tail(x, y)
    if count < 3:
        reasons[usable[:-2]] = EARLY
        advice = _TOO_FINE if FLOOR in reasons else _TOO_COARSE
        return Fit(None, tuple(reasons), advice, is_settled)

    order, _ = _line(x[-count:], y[-count:])
    slopes = np.diff(y[-count:]) / np.diff(x[-count:])
    is_steady = bool(np.ptp(slopes[-5:]) <= 0.03 * max(order, 1))
    is_settled |= is_steady and count >= 6 and order < (declared or np.inf) + 0.2
    if declared and order > declared + 0.2:
        order, count = _with_next_term(x, y) or (order, count)
    # On some problems the leading term vanishes, and a whole order more is real.
    is_whole = is_steady and count >= 4 and abs(order - round(order)) < 0.03
    advice = _FLAT if order < 0.2 else ""
    if declared and order > declared + 0.4 and not is_whole:
        advice = _TOO_STEEP.format(order, declared)
    reasons[usable if advice else usable[:-count]] = EARLY
    return Fit(None if advice else order, tuple(reasons), advice, is_settled)
