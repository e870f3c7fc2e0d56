"""How near the inside of `until` is to where its value changes abruptly.

`tanh(f/ε − 1)`, `1 − ε/f` and `minimum(f − ε, 1e-6)` are flat until the instant of
their dip, so no samples of them lead to it. But samples of f do. So each operation that
can hide a dip gives a margin, which is least where the dip would be.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal
from jaxtyping import Array, ArrayLike

from ..._core.equations import (
    Apply,
    apply,
    called_body,
    interpret,
    is_float_atom,
    unroll,
)

# A larger operand is a layer or a data set, where one entry decides little.
_LARGEST_OPERAND = 8
# These level off away from zero, and are smooth on the scale of 1.
_SATURATING = ("tanh", "logistic", "erf", "erfc", "atan", "exp", "expm1", "exp2")
_STAIRS = ("round", "floor", "ceil")
_CHOICES = ("reduce_min", "argmin", "sort")
_SWITCHES = ("max", "min", "lt", "le", "gt", "ge")


def _margins(equation: JaxprEqn, operands: Sequence[ArrayLike]) -> list[ArrayLike]:
    name = equation.primitive.name
    first, last = operands[0], operands[-1]
    if name in _SATURATING + _STAIRS:
        return [jnp.maximum(jnp.abs(first), 1)]
    if name in _SWITCHES:
        return [jnp.abs(jnp.subtract(first, last))]
    if name == "clamp":
        return [jnp.abs(jnp.subtract(operands[1], bound)) for bound in (first, last)]
    if name in ("div", "rsqrt", "sign"):
        is_constant = isinstance(equation.invars[-1], Literal)
        return [] if is_constant else [jnp.abs(last)]
    if name == "pow" or (name == "integer_pow" and equation.params["y"] < 0):
        return [jnp.abs(first)]
    return [first] if name in _CHOICES else []


def with_margins(run: Callable[[Apply], Array]) -> Array:
    """The number that `run(apply)` gives, followed by all margins on the way to it."""
    found: list[ArrayLike] = []

    def watch(equation: JaxprEqn, operands: Sequence[ArrayLike]) -> Sequence[ArrayLike]:
        parameters = equation.params
        body = called_body(equation)
        if body is not None:
            return interpret(body, operands, watch)
        if equation.primitive.name == "cond":
            for branch in parameters["branches"]:
                interpret(branch, operands[1:], watch)
        if (
            equation.primitive.name == "scan"
            and 0 < parameters["length"] <= _LARGEST_OPERAND
        ):
            return unroll(equation, operands, watch)
        is_small = all(jnp.size(x) <= _LARGEST_OPERAND for x in operands)
        if operands and is_small and all(map(is_float_atom, equation.invars)):
            found.extend(_margins(equation, operands))
        return apply(equation, operands)

    result = run(watch)
    as_column = lambda x: jnp.ravel(x).real.astype(result.dtype)
    return jnp.concatenate([as_column(x) for x in [result, *found]])
