"""Time contenders in one process, at equal accuracy."""

import threading
import time
from dataclasses import dataclass

import jax
import numpy as np
import psutil

ON_GPU = jax.default_backend() != "cpu"


@dataclass
class Entry:
    name: str
    call: object
    first: float
    megabytes: float
    error: float = np.nan
    warm: float = np.inf


def seconds(call):
    began = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - began


def _memory():
    stats = jax.local_devices()[0].memory_stats()
    return stats["bytes_in_use"] if ON_GPU else psutil.Process().memory_info().rss


def enter(name, call):
    """Make the first call, and note its time and the peak growth in memory."""
    readings, done = [_memory()], threading.Event()

    def watch():
        while not done.wait(0.01):
            readings.append(_memory())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        first = seconds(call)
    finally:
        done.set()
        watcher.join()
    return Entry(name, call, first, (max(*readings, _memory()) - readings[0]) / 1e6)


def enter_at_accuracy(name, solve, exact, target):
    """Enter `solve(tolerance)` at the loosest tolerance that meets the target.

    The error is relative, in the norm of the last axis; for a batch, its 90th
    percentile. Near the target, tolerances fall by eighths of a decade.
    """
    tolerance = min(1e4 * target, 1e-2)
    entry = enter(name, lambda: solve(tolerance))
    while True:
        gaps = np.linalg.norm(np.asarray(solve(tolerance)) - exact, axis=-1)
        entry.error = np.quantile(gaps / np.linalg.norm(exact, axis=-1), 0.9)
        if entry.error <= target:
            return entry
        tolerance /= np.clip(
            np.nan_to_num(entry.error / target, nan=99) ** 0.5, 1.33, 10
        )
        if tolerance < 1e-15:
            raise RuntimeError(f"{name} never reached an error of {target}.")


def _show(time):
    return f"{time:.3g} s" if time >= 1 else f"{1e3 * time:.3g} ms"


HEADER = """\
| work | best peer | speed-up | warm, ctopt / peer | first call | peak MB | error |
|---|---|---|---|---|---|---|"""


def report(work, ours, *peers, budget=2.0):
    """Time all in turn for some rounds, and print a row on each one's best time."""
    entries, began, rounds = (ours, *peers), time.perf_counter(), 0
    for entry in entries:  # A time from another row was taken under another load.
        entry.warm = np.inf
    while not rounds or time.perf_counter() - began < budget:
        for entry in entries:
            entry.warm = min(entry.warm, seconds(entry.call))
        rounds += 1
    best, *others = sorted(peers, key=lambda entry: entry.warm)
    both = lambda show: f"{show(ours)} / {show(best)}"
    also = ", ".join(f"{entry.name} {_show(entry.warm)}" for entry in others)
    cells = [
        work,
        best.name + (f" ({also})" if also else ""),
        f"**{best.warm / ours.warm:.2f}×**",
        both(lambda entry: _show(entry.warm)),
        both(lambda entry: f"{entry.first:.2f} s"),
        both(lambda entry: f"{entry.megabytes:.0f}"),
        "" if np.isnan(ours.error) else both(lambda entry: f"{entry.error:.0e}"),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return best.warm / ours.warm
