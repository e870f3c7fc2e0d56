"""A series as a vector field."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import sympy
from jaxtyping import Array, PyTree

from .._flow.base import AbstractFlow, State
from .._problem import Problem, gradient
from .._tree import Scalar, combine, dtype_of, where, zeros_like
from .scalars import delta
from .series import PATH, Series, Term, t

Field = Callable[[Scalar, Scalar, tuple[PyTree[Array], ...], Problem], PyTree[Array]]


def _along(fn: Callable, direction: PyTree[Array]) -> Callable:
    return lambda x: jax.jvp(fn, (x,), (direction,))[1]


def as_field(series: Series) -> Field:
    """The series as a function of t, δ, (X, Ẋ, …) and the problem."""
    weights: dict[Term, Any] = {}
    for (power, term), coefficient in series.items():
        weights[term] = weights.get(term, 0) + sympy.N(coefficient, 17) * delta**power
    evaluate = sympy.lambdify((t, delta), list(weights.values()), "jax")

    def field(time: Scalar, h: Scalar, path: tuple, f: Problem) -> PyTree[Array]:
        @functools.cache
        def vector(term: Term) -> PyTree[Array]:
            kind, body = term
            if kind == PATH:
                return path[body]
            derivative = functools.reduce(
                _along, map(vector, body), lambda x: gradient(f, x)
            )
            return derivative(path[0])

        pairs = list(zip(evaluate(time, h), map(vector, weights), strict=True))
        return combine(*pairs) if pairs else zeros_like(path[0])

    return field


class SeriesFlow(AbstractFlow):
    """A modified equation. Its state is X, or (X, Ẋ) if it is of second order.

    `w0` is where the method starts. The smooth path through the later iterates starts
    a little way off, and so does this flow, unless it is given a `v0`.
    """

    delta: Scalar
    highest: Field = eqx.field(static=True)
    starts: tuple[Field, ...] = eqx.field(static=True)
    # Steps added to the time, which moves a singularity at 0 out of the way.
    offset: float = eqx.field(static=True)
    is_autonomous: bool = eqx.field(static=True)
    starts_at_zero: bool = eqx.field(static=True)

    @property
    def _is_inertial(self) -> bool:
        return len(self.starts) == 2

    def __call__(self, t: Any, y: State, f: Problem, /) -> State:
        h, t = (jnp.asarray(x, dtype_of(y)) for x in (self.delta, t))
        top = self.highest(t + self.offset * h, h, y if self._is_inertial else (y,), f)
        return (y[1], top) if self._is_inertial else top

    def init(
        self, t0: Any, w0: PyTree[Array], f: Problem, v0: PyTree[Array] = None
    ) -> State:
        if v0 is not None:
            return (w0, v0) if self._is_inertial else super().init(t0, w0, f, v0)
        h = jnp.asarray(self.delta, dtype_of(w0))
        y = tuple(start(0 * h, h, (w0,), f) for start in self.starts)
        if self._is_inertial:
            return y
        return y[0] if self.is_autonomous else where(t0 == 0, y[0], w0)

    def position(self, y: State) -> PyTree[Array]:
        return y[0] if self._is_inertial else y

    def with_position(self, y: State, w: PyTree[Array]) -> State:
        return (w, y[1]) if self._is_inertial else w

    def faults(self, t0: Scalar, t1: Scalar, v0: PyTree[Array]) -> dict[str, Any]:
        needs_velocity = self._is_inertial and v0 is None and not self.is_autonomous
        return {
            "This equation is singular at t = 0, and no start there keeps its order. "
            "Use `ctopt.compare`, which starts it from later iterates.": (t0 == 0)
            & (not self.starts_at_zero),
            "This flow's time is k·δ, so it finds its own start only at t0 = 0. Give "
            "`v0`, or use `ctopt.compare`.": (t0 != 0) & needs_velocity,
        }
