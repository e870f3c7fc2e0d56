"""A function to minimize."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike

from .._core.errors import calling_user_code
from .._core.inputs import COMPLEX_PARAMETERS
from .._core.reread import without_jit
from .._core.tree import full_precision
from .._core.types import Model, Params, Scalar
from .base import AbstractProblem, Problem, ValueFunction, as_value


def gradient_of(value: ValueFunction, w: Params) -> Params:
    with full_precision():
        return eqx.filter_grad(value)(w)


# No Equinox module, since one is made at each call, and that would take 25 µs.
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Objective(AbstractProblem):
    f: Callable[[Model], ArrayLike]

    is_objective: ClassVar[bool] = True
    _differentiator: ClassVar = staticmethod(gradient_of)

    def gradient(self, w: Params) -> Params:
        return gradient_of(self.value, w)

    def value(self, w: Params) -> Scalar:
        with calling_user_code("the objective"), full_precision():
            return as_value(self.f(w))


def as_problem(f: Problem) -> AbstractProblem:
    if isinstance(f, AbstractProblem):
        return f
    if not callable(f):
        raise TypeError(
            "`f` must be a function of w, a `ctopt.Operator` or a `ctopt.Game`, but "
            f"it is of type {type(f).__name__}. In plain Diffrax, pass it as `args`."
        )
    return Objective(without_jit(f))


def gradient(f: Problem, w: Model) -> Params:
    """∇f(w) for an objective, or the field of any other problem.

    Args:
        f: a function of w, an `Operator`, a `Game` or your own `AbstractProblem`.
        w: the point, as any pytree of float arrays.

    Returns:
        A pytree like the float arrays of w.

    Example:
        >>> print(ctopt.gradient(lambda w: jnp.sum(w**2), jnp.array([1.0, 2.0])))
        [2. 4.]
    """
    if any(map(jnp.iscomplexobj, jax.tree.leaves(eqx.filter(w, eqx.is_array)))):
        raise TypeError(COMPLEX_PARAMETERS)
    return as_problem(f).gradient(w)
