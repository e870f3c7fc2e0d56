"""What the solvers share that end a step on ISHD with a kick from the new gradient."""

import abc
from typing import ClassVar, NamedTuple

import jax.numpy as jnp

from .._core.loops import update_if
from .._core.tree import combine, dtype_of
from .._core.types import FlagLike, Params, Scalar, Y
from .._flow.inertial import ISHD
from .._problem.base import Problem
from .._problem.memo import Memoized
from .._problem.objective import gradient
from .base import AbstractSolver, Step, plain_step
from .terms import Terms, field_of, forward_step


class Departure(NamedTuple):
    """Where a step begins."""

    t: Scalar
    h: Scalar
    w: Params
    v: Params
    g: Params


class Arrival(NamedTuple):
    """w⁺, and a velocity that still lacks `kick` times the gradient there."""

    w: Params
    v: Params
    kick: Scalar | None


class AbstractKickSolver(AbstractSolver):
    """Its state is the gradient at the position, which the last step's kick took."""

    splits_flow: ClassVar[bool] = True
    follows_jumps: ClassVar[bool] = True

    @abc.abstractmethod
    def move(self, flow: ISHD, f: Problem, start: Departure) -> Arrival:
        """The step, short of its last kick."""

    def check_flow(self, flow: object) -> None:
        # Any other field would be ignored, as the step reads only α, β and γ.
        if not isinstance(flow, ISHD) or type(flow).__call__ is not ISHD.__call__:
            raise TypeError(
                f"{type(self).__name__} splits the terms of an ISHD flow, and cannot "
                f"step {type(flow).__name__}. Use a general solver, such as "
                "`diffrax.Euler()`."
            )

    def for_optax(self) -> AbstractSolver:
        return _DeferredKick(self)

    def before_kick(
        self, terms: Terms, t0: Scalar, t1: Scalar, y0: Y, f: Problem, g: Params
    ) -> tuple[Y, Scalar | None]:
        """The new state, short of c·∇f(w⁺) in its second part, and that c."""
        flow: ISHD = field_of(terms)  # pyright: ignore[reportAssignmentType]
        self.check_flow(flow)
        dtype = dtype_of(y0)
        t = jnp.asarray(t0, dtype)
        w = flow.position(y0)
        start = Departure(
            t=t,
            h=jnp.asarray(forward_step(terms, t0, t1), dtype),
            w=w,
            v=flow.velocity(t, y0, Memoized(f, (w, g))),
            g=g,
        )
        end = self.move(flow, f, start)
        if end.kick is None:
            return (end.w, end.v), None
        # The state holds u = v + β∇f.
        return (end.w, end.v), end.kick + flow.at(jnp.asarray(t1, dtype)).beta

    def init(
        self, terms: Terms, t0: Scalar, t1: Scalar, y0: Y, args: Problem
    ) -> Params:
        self.check_flow(field_of(terms))
        w, _ = y0
        return gradient(args, w)

    def step(
        self,
        terms: Terms,
        t0: Scalar,
        t1: Scalar,
        y0: Y,
        args: Problem,
        solver_state: Params,
        made_jump: FlagLike,
    ) -> Step:
        w, _ = y0
        g = update_if(made_jump, lambda: gradient(args, w), solver_state)
        (w, u), kick = self.before_kick(terms, t0, t1, y0, args, g)
        g = gradient(args, w)
        u = u if kick is None else combine((1, u), (kick, g))
        return plain_step(y0, (w, u), g)


class _DeferredKick(AbstractSolver):
    """The same positions, with each kick put off until its gradient is handed in."""

    solver: AbstractKickSolver

    follows_jumps: ClassVar[bool] = True

    def init(
        self, terms: Terms, t0: Scalar, t1: Scalar, y0: Y, args: Problem
    ) -> Scalar:
        return jnp.zeros((), dtype_of(y0))

    def step(
        self,
        terms: Terms,
        t0: Scalar,
        t1: Scalar,
        y0: Y,
        args: Problem,
        solver_state: Scalar,
        made_jump: FlagLike,
    ) -> Step:
        w, u = y0
        g = gradient(args, w)
        kicked = (w, combine((1, u), (solver_state, g)))
        y1, kick = self.solver.before_kick(terms, t0, t1, kicked, args, g)
        return plain_step(y0, y1, solver_state if kick is None else kick)
