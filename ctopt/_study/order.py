"""Fit an order to errors, or say why they can't support one."""

from typing import NamedTuple

import numpy as np

DIVERGED, EARLY, FLOOR = "diverged", "not yet asymptotic", "on the floor"
_ABOVE_FLOOR = 20


class Fit(NamedTuple):
    order: float | None
    reasons: tuple[str, ...]  # Why each point was left out, or "".
    advice: str
    is_settled: bool  # Whether smaller steps would add nothing.


def _slope(x: np.ndarray, y: np.ndarray) -> float:
    return float(np.polyfit(x, y, 1)[0])


def fit_order(
    deltas: np.ndarray,
    errors: np.ndarray,
    floors: np.ndarray,
    size: float,
    declared: int | None,
) -> Fit:
    """`deltas` fall, and `size` is how far the exact path travels."""
    reasons = np.full(len(deltas), "", object)
    reasons[errors > size / 2] = EARLY
    reasons[errors <= _ABOVE_FLOOR * floors] = FLOOR
    reasons[~(errors <= 10 * size + _ABOVE_FLOOR * floors)] = DIVERGED
    on_floor = np.flatnonzero(reasons[-2:] == FLOOR)
    # Whatever lies past a point on the floor is noise too, unless it is far above it.
    seen_floor = np.maximum.accumulate(reasons == FLOOR)
    reasons[seen_floor & (errors <= _ABOVE_FLOOR**2 * floors)] = FLOOR

    usable = np.flatnonzero(reasons == "")
    x, y = np.log(deltas[usable]), np.log(errors[usable])
    slopes, count = np.diff(y) / np.diff(x), min(len(usable), 2)
    if len(usable) >= 3:
        finest = _slope(x[-3:], y[-3:])
        gaps = abs(slopes - finest)[::-1] / (1 + abs(finest))
        # Three points may bend a little; any more must lie closely on their line.
        allowed = np.where(np.arange(len(gaps)) < 2, 0.06, 0.025)
        count = 1 + int(np.minimum.accumulate(gaps <= allowed).sum())
    reasons[usable[: len(usable) - max(count, 2)]] = EARLY
    tail = slopes[len(slopes) - count + 1 :][-5:]
    order = _slope(x[-count:], y[-count:]) if count >= 3 else None
    is_steady = order is not None and np.ptp(tail) <= 0.03 * max(order, 1)
    is_settled = len(on_floor) == 2

    if order is None:
        if FLOOR in reasons:
            advice = (
                "Too few errors lie above the floor. Add larger steps, closer "
                "together, or lengthen `t1`."
            )
        else:
            advice = "Under three errors lie on a line. Add smaller steps or cut `t1`."
    elif order < 0.2:
        advice = "The error does not fall with the step, so this is the wrong flow."
    elif (
        declared
        and order > declared + 0.5
        and not (is_steady and count >= 4 and abs(order - round(order)) < 0.05)
    ):
        advice = (
            f"The errors fall with slope {order:.2f}, but the solver is of order "
            f"{declared}, so they are not yet asymptotic. Add smaller steps or, if "
            "those reach the floor, take a harder problem or a longer `t1`."
        )
    else:
        return Fit(order, tuple(reasons), "", is_settled or (is_steady and count >= 6))
    if order is not None:
        reasons[usable] = EARLY
    return Fit(None, tuple(reasons), advice, is_settled)
