"""Let a member of a sweep give up early, to be run again among its like.

So a sweep compiles a stiff solver only if a member needs one, and members in lockstep
don't wait for the slowest few.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from .._core.types import Flag, FlagLike


@dataclasses.dataclass
class Deferral:
    """What a sweep allows the runs of one member, and what they did."""

    may_yield: Flag | None  # Whether a slow run may give up. None if not in lockstep.
    trace: object  # Flags from a trace nested in this one could not leave it.
    is_stiff: FlagLike = False
    is_slow: FlagLike = False

    def note(self, is_stiff: Flag, is_slow: Flag) -> None:
        self.is_stiff = jnp.logical_or(self.is_stiff, is_stiff)
        self.is_slow = jnp.logical_or(self.is_slow, is_slow)


_deferral = contextvars.ContextVar[Deferral | None]("deferral", default=None)


@contextlib.contextmanager
def deferring(may_yield: Flag | None) -> Iterator[Deferral]:
    deferral = Deferral(may_yield, get_opaque_trace_state())
    token = _deferral.set(deferral)
    try:
        yield deferral
    finally:
        _deferral.reset(token)


def current_deferral() -> Deferral | None:
    deferral = _deferral.get()
    is_here = deferral is not None and deferral.trace == get_opaque_trace_state()
    return deferral if is_here else None
