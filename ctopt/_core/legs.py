"""Run a long computation in short legs, between which Python can be interrupted.

Nothing can stop compiled code while it runs. So a driver takes a budget, pauses when
that is spent, and hands back all that it needs to go on. A pause changes no number.
"""

import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from tqdm import auto as tqdm

from .types import Count, Flag, Scalar

_SECONDS_A_LEG = 0.4
_SHARE_OF_OVERHEAD = 0.2
# The first legs are too short to time well, and later steps may cost more.
_FASTEST_GROWTH = 32
_LARGEST_BUDGET = 2**30


class Pause(NamedTuple):
    """What a driver reports at the end of a leg."""

    is_due: Flag  # Whether it stopped only because its budget was spent.
    effort: Count  # How much of the budget it spent.
    fraction: Scalar  # How much of the whole run is done.


class _HasPause(Protocol):
    @property
    def pause(self) -> Pause: ...


class ProgressBar:
    """A bar that the host moves between legs."""

    def __init__(self, show: bool):
        text = "{percentage:.2f}%|{bar}| [{elapsed}<{remaining}]"
        self._bar = tqdm.tqdm(total=1, bar_format=text) if show else None

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def move_to(self, fraction: Scalar) -> None:
        if self._bar is not None:
            self._bar.update(
                float(np.clip(np.nan_to_num(fraction), 0, 1)) - self._bar.n
            )


def run_in_legs[Leg: _HasPause](
    next_leg: Callable[[Leg | None, np.int32], Leg],
    pace: list[float],
    bar: ProgressBar,
    overhead: Callable[[Leg], float] = lambda leg: 0.0,
) -> Leg:
    """Call `next_leg(last, budget)` until one ends for a reason other than its budget.

    `pace` holds the budget that suits this compiled code, so that a short run on code
    that has run before takes one leg. Legs are longer if each has an `overhead`, in
    seconds.
    """
    leg = None
    while True:
        budget = pace[0] if pace else 1
        began = time.perf_counter()
        leg = next_leg(leg, np.int32(budget))
        is_due = np.asarray(leg.pause.is_due)
        seconds = time.perf_counter() - began
        if effort := int(np.asarray(leg.pause.effort)):
            wanted = _SECONDS_A_LEG + overhead(leg) / _SHARE_OF_OVERHEAD
            most = min(_FASTEST_GROWTH * max(budget, effort), _LARGEST_BUDGET)
            pace[:] = [max(1, min(effort / seconds * wanted, most))]
        bar.move_to(leg.pause.fraction)
        if not is_due:
            return leg
