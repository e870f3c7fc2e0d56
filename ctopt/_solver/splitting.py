"""A step of an Itô equation whose noise is small: half the drift, a kick, half again.

The kick is Euler's, from a point that is independent of it, so the equation is read as
Itô's. As the noise's variance has a factor δ, the weak error is O(dt² + δ²·dt).
"""

from typing import NamedTuple

import jax.numpy as jnp

from .._core.tree import combine, norm, subtract, without_derivatives
from .._core.types import FlagLike, Scalar, Y
from .._flow.sde import SDE
from .._problem.sampling import Seed, branch
from .._problem.snapshot import ProblemSnapshot
from .base import AbstractSolver, Step, plain_step
from .terms import Terms


class _Half(NamedTuple):
    y: Y
    move: Scalar
    error: Scalar  # That of Euler's step, by the midpoint rule.


class Splitting(AbstractSolver):
    """Its state is the next step's seed. In place of an error it tells how coarse the
    step was: the drift's error as a share of the whole move.
    """

    sde: SDE
    start: Scalar  # Diffrax counts the time from this one.
    sign: Scalar  # Of the noise. Paths with both signs cancel most of their errors.

    def order(self, terms: Terms) -> int:
        return 2

    def _size(self, change: Y) -> Scalar:
        """In the position's units."""
        flow, change = without_derivatives((self.sde.flow, change))
        if not flow.is_inertial:
            return norm(flow.position(change))
        w, v = change
        return norm(w) + without_derivatives(
            jnp.asarray(self.sde.delta, self.start.dtype)
        ) * norm(v)

    def _half(
        self, t: Scalar, h: Scalar, y: Y, f: ProblemSnapshot, seed: Seed
    ) -> _Half:
        first = combine((h, self.sde.drift(t, y, f, branch(seed, 0))))
        middle = combine((1, y), (0.5, first))
        move = combine((h, self.sde.drift(t + h / 2, middle, f, branch(seed, 1))))
        return _Half(
            y=self.sde.confined(combine((1, y), (1, move))),
            move=self._size(first),
            error=self._size(subtract(move, first)),
        )

    def step(
        self,
        terms: Terms,
        t0: Scalar,
        t1: Scalar,
        y0: Y,
        args: ProblemSnapshot,
        solver_state: Seed,
        made_jump: FlagLike,
    ) -> Step:
        t, dt = self.start + t0, t1 - t0
        before = self._half(t, dt / 2, y0, args, branch(solver_state, 0))
        kick = self.sde.kick(t + dt / 2, before.y, args, dt, branch(solver_state, 1))
        kicked = self.sde.confined(combine((1, before.y), (self.sign, kick)))
        after = self._half(t + dt / 2, dt / 2, kicked, args, branch(solver_state, 2))
        move = before.move + self._size(kick) + after.move
        coarseness = jnp.nan_to_num((before.error + after.error) / move)
        step = plain_step(y0, after.y, branch(solver_state, 3))
        return step._replace(error=coarseness)
