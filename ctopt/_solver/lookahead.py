"""The lookahead step."""

from .._core.tree import combine
from .._flow.inertial import ISHD
from .._problem.base import Problem
from .kick import AbstractKickSolver, Arrival, Departure
from .terms import Terms


class LookaheadEuler(AbstractKickSolver):
    """The lookahead step for ISHD: order 1, one gradient a step.

    w⁺ = w + hv
    v⁺ = (1 − hα)v − β(∇f(w⁺) − ∇f(w)) − hγ∇f(w), with α, β and γ at the old time.

    Example:
        >>> method = ctopt.Method(ctopt.ISHD(1.0), ctopt.LookaheadEuler())
        >>> print(ctopt.iterate(method, lambda w: w**2 / 2, 1.0, 0.5, 2).ws)
        [1.   1.   0.75]
    """

    def order(self, terms: Terms) -> int:
        return 1

    def move(self, flow: ISHD, f: Problem, start: Departure) -> Arrival:
        h = start.h
        alpha, beta, gamma = flow.at(start.t)
        return Arrival(
            w=combine((1, start.w), (h, start.v)),
            v=combine((1 - h * alpha, start.v), (beta - h * gamma, start.g)),
            kick=-beta if flow.has_hessian_damping else None,
        )
