"""A series as a vector field."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import sympy
from sympy import Expr

from ..._core.tree import combine, dtype_of, zeros_like
from ..._core.types import Params, Scalar, ScalarLike
from ..._problem.base import Problem
from ..._problem.objective import gradient
from . import scalars, series
from .series import ZERO, Series, Term

type _VectorField = Callable[[Params], Params]

# The significant digits that pin down a float64.
_DIGITS = 17
# An equation has up to three fields, so this serves all the cached equations.
_CACHED_FUNCTIONS = 256


@functools.lru_cache(_CACHED_FUNCTIONS)
def _as_function(
    weights: tuple[Expr, ...],
) -> Callable[[Scalar, Scalar], list[ScalarLike]]:
    """The weights as a function of t and δ. It can't be pickled, so no field has it."""
    return sympy.lambdify((series.t, scalars.delta), list(weights), "jax")


def _along(field: _VectorField, direction: Params) -> _VectorField:
    """The directional derivative."""
    return lambda x: jax.jvp(field, (x,), (direction,))[1]


@dataclasses.dataclass(frozen=True)
class Field:
    """Σ weight·term. Equal fields share compiled code, even after pickling."""

    terms: tuple[Term, ...]
    weights: tuple[Expr, ...]  # Expressions in t and δ, one for each term.

    def __call__(
        self, t: Scalar, delta: Scalar, path: tuple[Params, ...], f: Problem
    ) -> Params:
        """The sum at the time t, where `path` is (X, Ẋ, …)."""
        if not self.terms:
            return zeros_like(path[0])

        @functools.cache
        def vector(term: Term) -> Params:
            if not term.is_field:
                return path[term.order]
            field: _VectorField = functools.partial(gradient, f)
            for argument in term.arguments:
                field = _along(field, vector(argument))
            return field(path[0])

        dtype = dtype_of(path)
        evaluate = _as_function(self.weights)
        weights = evaluate(jnp.asarray(t, dtype), jnp.asarray(delta, dtype))
        pairs = [
            (jnp.asarray(weight, dtype), vector(term))
            for weight, term in zip(weights, self.terms, strict=True)
        ]
        return combine(*pairs)


def as_field[Number: (Expr, float)](summands: Series[Number]) -> Field:
    """The series with all powers of δ gathered into one weight for each term."""
    weights: dict[Term, Expr] = {}
    for (power, term), coefficient in summands.items():
        summand = sympy.N(coefficient, _DIGITS) * scalars.delta**power
        weights[term] = weights.get(term, ZERO) + summand
    return Field(terms=tuple(weights), weights=tuple(weights.values()))
