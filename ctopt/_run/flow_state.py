"""Where a flow stands."""

from typing import NamedTuple

import jax.numpy as jnp

from .._core.module import Module
from .._core.types import Count, Flag, FlagLike, Params, Scalar, Y
from .._problem.divergence import Baseline
from .._problem.sampling import Noise

NO_ATOL = -1.0
# Without an `atol`, what falls towards zero keeps its digits down to this share.
DEEPEST_DECAY = 1e-16


class Tolerances(NamedTuple):
    rtol: Scalar
    atol: Scalar  # `NO_ATOL` asks for the default, which follows the path's own scale.
    may_loosen: FlagLike

    @property
    def has_atol(self) -> Flag:
        return self.atol >= 0


class LastRestart(NamedTuple):
    """The latest restart, or else the start."""

    w: Params
    h: Scalar
    is_armed: Flag  # Whether another may follow.


class FlowState(Module):
    """Where a flow stands at the time t: the `state` of a run of `simulate`.

    It holds only arrays, so Equinox can store it, and `resume` goes on from it.

    Attributes:
        t: the time.
        clock: the time that the flow's coefficients see. A restart sets it back.
        t0: the time to which a restart sets the clock.
        y: the state of the flow. Its `position` and `velocity` read it.
        h: the size of the next step.
        tolerances: those that were asked for.
        slack: the factor by which default tolerances have been loosened at kinks.
        is_stiff: whether the default solver is at present a stiff one.
        work: the gradients spent, if they are counted.
        baseline: what the start was like, against which divergence is judged.
        has_fired: whether `until` has stopped the run, here or earlier.
        last_restart: of a run with `restart`.
        noise: of an SDE, the seed of what is still to come.

    Example:
        >>> path = ctopt.simulate(ctopt.GradientFlow(), lambda w: w**2 / 2, 1.0, t1=1)
        >>> print(path.state.t, f"{path.state.y:.4f}")
        1.0 0.3679
    """

    t: Scalar
    clock: Scalar
    t0: Scalar
    y: Y
    h: Scalar
    tolerances: Tolerances
    slack: Scalar
    is_stiff: Flag
    work: Count | None
    baseline: Baseline
    has_fired: Flag
    last_restart: LastRestart | None
    noise: Noise | None = None

    @classmethod
    def at(
        cls, t: Scalar, y: Y, tolerances: Tolerances, baseline: Baseline
    ) -> "FlowState":
        """Before the first step, whose size is still to be chosen."""
        return cls(
            t=t,
            clock=t,
            t0=t,
            y=y,
            h=jnp.zeros_like(t),
            tolerances=tolerances,
            slack=jnp.ones_like(t),
            is_stiff=jnp.bool_(False),
            work=jnp.int32(0),
            baseline=baseline,
            has_fired=jnp.bool_(False),
            last_restart=None,
        )
