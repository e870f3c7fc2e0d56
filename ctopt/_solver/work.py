"""What a solver's steps cost, in gradients. Every driver counts in this one way."""

from typing import NamedTuple

import jax.numpy as jnp

from .._core.types import Count, CountLike, Scalar, SolverState, Y
from .._problem.base import AbstractProblem
from .._problem.snapshot import count_gradients
from .base import AbstractSolver
from .terms import Terms


class Price(NamedTuple):
    """The gradients in one step, or in each evaluation that a solver counts."""

    gradients: int

    def of(
        self, steps: CountLike, work_before: Count | None, work: Count | None
    ) -> Count:
        """The gradients in `steps` steps, given `solver.work` before and after them."""
        units = steps if work is None or work_before is None else work - work_before
        return self.gradients * jnp.asarray(units, "int32")


def price_of(
    solver: AbstractSolver,
    terms: Terms,
    t: Scalar,
    y: Y,
    problem: AbstractProblem,
    state: SolverState,
) -> Price | None:
    """Read off the traced step. None if a search decides how many it takes."""
    if solver.is_implicit:
        return None
    if solver.work(state) is None:
        unit = lambda: solver.step(terms, t, t, y, problem, state, problem.is_random)
    else:
        unit = lambda: terms.vf(t, y, problem)
    gradients = count_gradients(unit)
    return None if gradients is None else Price(gradients)
