"""Read off a field's operations what could make a narrow feature in it.

A gate is an operation that chooses by a threshold, or that is flat far from zero, as a
`tanh`, a bell or a quotient is.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn
from jaxtyping import Array, ArrayLike

from ..._core.equations import apply, called_body, interpret, is_float_atom, is_lookup
from ..._core.types import Y

# In a model with more parameters than this, a longer result of a product is a layer or
# a data set. One entry decides little there, and to read it costs much.
_FEW = 16
_PRODUCTS = ("dot_general", "conv_general_dilated")
_LARGEST_OPERAND = 2**16
_THRESHOLDS = ("max", "min", "lt", "le", "gt", "ge")
_SATURATING = ("tanh", "logistic", "erf", "erfc", "atan", "exp", "exp2", "expm1")
_EVEN = ("abs", "square", "integer_pow", "cosh")


class Gates(NamedTuple):
    """The operands of all gates, at one state."""

    levels: list[Array]  # A choice changes with their sign. Thresholds lie on axis 0.
    arguments: list[Array]  # A smooth gate acts where they are within 1 of zero,
    divisors: list[Array]  # or where these are small.
    centres: list[Array]  # Any of the above is extreme where one of these is zero.


class _Moving(NamedTuple):
    """A value that depends on the state."""

    value: ArrayLike
    centres: tuple[ArrayLike, ...] = ()  # Those on the way to it.
    is_layer: bool = False

    @property
    def is_watched(self) -> bool:
        return jnp.size(self.value) <= (_FEW if self.is_layer else _LARGEST_OPERAND)


type _Operand = ArrayLike | _Moving


def _plain(operand: _Operand) -> ArrayLike:
    return operand.value if isinstance(operand, _Moving) else operand


def _levels(equation: JaxprEqn, values: Sequence[ArrayLike]) -> list[Array]:
    name = equation.primitive.name
    if name in _THRESHOLDS:
        return [jnp.subtract(*values)[None]]
    if name == "clamp":
        low, x, high = values
        return [jnp.subtract(x, bound)[None] for bound in (low, high)]
    if name == "sign":
        return [jnp.asarray(values[0])[None]]
    if not is_lookup(equation):
        return []
    knots, point = map(jnp.asarray, values)
    is_small = knots.size * point.size <= _LARGEST_OPERAND
    return [jax.vmap(lambda knot: point - knot)(knots)] if is_small else []


def _divisors(equation: JaxprEqn, divisor: _Operand) -> list[Array]:
    name = equation.primitive.name
    is_negative_power = name == "integer_pow" and equation.params["y"] < 0
    divides = name in ("div", "rsqrt") or is_negative_power
    # One without a centre passes through zero, which makes a pole and no bell.
    if divides and isinstance(divisor, _Moving) and divisor.centres:
        return [jnp.asarray(divisor.value)]
    return []


class _Reader:
    """Carries out a field's operations, and notes the gates among them."""

    def __init__(self, is_small_model: bool):
        self._is_small_model = is_small_model
        self._gates = Gates(levels=[], arguments=[], divisors=[], centres=[])
        self._centres: dict[int, ArrayLike] = {}

    @property
    def gates(self) -> Gates:
        centres = list(map(jnp.asarray, self._centres.values()))
        return self._gates._replace(centres=centres)

    def _note(
        self, equation: JaxprEqn, operands: Sequence[_Operand], moving: list[_Moving]
    ) -> tuple[ArrayLike, ...]:
        """Note it if it is a gate, and give the centres on the way to its result."""
        name = equation.primitive.name
        behind = {id(x): x for operand in moving for x in operand.centres}
        if not is_float_atom(equation.invars[0]):
            return tuple(behind.values())
        is_product = name == "mul" and len(moving) == 2
        if is_product or name in _EVEN + _SATURATING:
            behind |= {id(x.value): x.value for x in moving}
        values = list(map(_plain, operands))
        levels = _levels(equation, values)
        arguments = [jnp.asarray(values[0])] if name in _SATURATING else []
        divisors = _divisors(equation, operands[-1])
        self._gates.levels.extend(levels)
        self._gates.arguments.extend(arguments)
        self._gates.divisors.extend(divisors)
        if levels or arguments or divisors:
            self._centres.update(behind)
        return tuple(behind.values())

    def __call__(
        self, equation: JaxprEqn, operands: Sequence[_Operand]
    ) -> Sequence[_Operand]:
        if not equation.outvars:  # Such as a `debug.print`, which must not run again.
            return []
        moving = [x for x in operands if isinstance(x, _Moving)]
        body = called_body(equation)
        if moving and body is not None and not is_lookup(equation):
            return interpret(body, operands, self)  # pyright: ignore[reportArgumentType]
        results = apply(equation, list(map(_plain, operands)))
        if not moving:
            return results
        is_watched = all(x.is_watched for x in moving)
        centres = self._note(equation, operands, moving) if is_watched else ()
        makes_layer = equation.primitive.name in _PRODUCTS and not self._is_small_model
        is_layer = makes_layer or any(x.is_layer for x in moving)
        return [_Moving(result, centres, is_layer) for result in results]


def read_gates(field: Jaxpr, num_parameters: int, y: Y) -> Gates:
    reader = _Reader(is_small_model=num_parameters <= _FEW)
    interpret(field, list(map(_Moving, jax.tree.leaves(y))), reader)  # pyright: ignore[reportArgumentType]
    return reader.gates
