"""Read off a field's operations what could make a narrow feature in it.

A gate is an operation that chooses by a threshold, or that is flat far from zero, as a
`tanh`, a bell or a quotient is.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jaxtyping import Array, ArrayLike

from ..._core.equations import apply, called_body, interpret, is_float_atom, is_lookup
from ..._core.types import Y

# A longer result of a product than this is a layer or a data set. Those are read up to
# a number of entries in all. Of more than that, some lie in their strips at any point,
# where the error estimate sees them.
_FEW = 16
_MOST_IN_LAYERS = 4096
# Alone, these bend once and make no strip. They are the losses of whole data sets.
_SOFT_KINKS = ("logaddexp", "softplus", "log_sigmoid")
_PRODUCTS = ("dot_general", "conv_general_dilated")
_LARGEST_OPERAND = 2**16
_THRESHOLDS = ("max", "min", "lt", "le", "gt", "ge")
_SIGMOIDS = ("tanh", "logistic", "erf", "erfc", "atan")
_EXPONENTIALS = ("exp", "exp2", "expm1")
_EVEN = ("abs", "square", "integer_pow", "cosh")


class Gates(NamedTuple):
    """The operands of all gates, at one state."""

    # A choice changes with their sign. By source, and with thresholds along axis 0.
    levels: dict[str, list[Array]]
    arguments: list[Array]  # A smooth gate acts where they are within 1 of zero,
    divisors: list[Array]  # or where these are small.
    centres: list[Array]  # Any of the above is extreme where one of these is zero.
    activations: list[Array]  # Those of a layer's sigmoids, which its ends tell of.


class _Moving(NamedTuple):
    """A value that depends on the state."""

    value: ArrayLike
    centres: tuple[ArrayLike, ...] = ()  # Those on the way to it.
    layer: int = 0  # The number of the last product on the way to it, if any.
    part: str = ""  # Which slice it comes from. Equal slices have the same name.

    @property
    def is_in_layer(self) -> bool:
        return self.layer > 0 and jnp.size(self.value) > _FEW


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

    def __init__(self) -> None:
        self._num_products = 0
        self._operands_at_zero: dict[int, ArrayLike] = {}
        self._layers_read: dict[int, int] = {}  # With their sizes.
        self._gates = Gates(
            levels={}, arguments=[], divisors=[], centres=[], activations=[]
        )
        self._centres: dict[int, ArrayLike] = {}

    @property
    def gates(self) -> Gates:
        centres = list(map(jnp.asarray, self._centres.values()))
        return self._gates._replace(centres=centres)

    def _has_room_for(self, x: _Moving) -> bool:
        if not x.is_in_layer:
            return jnp.size(x.value) <= _LARGEST_OPERAND
        sizes = self._layers_read | {x.layer: jnp.size(x.value)}
        return sum(sizes.values()) <= _MOST_IN_LAYERS

    def _is_same_kink(self, equation: JaxprEqn, moving: list[_Moving]) -> bool:
        """A ReLU compares one value with zero twice, once for its derivative."""
        is_zero = lambda atom: isinstance(atom, Literal) and not np.any(atom.val)
        if equation.primitive.name not in _THRESHOLDS or not any(
            map(is_zero, equation.invars)
        ):
            return False
        value = moving[0].value
        is_known = id(value) in self._operands_at_zero
        self._operands_at_zero[id(value)] = value
        return is_known

    def _note(
        self, equation: JaxprEqn, operands: Sequence[_Operand], moving: list[_Moving]
    ) -> tuple[ArrayLike, ...]:
        """Note it if it is a gate, and give the centres on the way to its result."""
        name = equation.primitive.name
        behind = {id(x): x for operand in moving for x in operand.centres}
        if not is_float_atom(equation.invars[0]) or self._is_same_kink(
            equation, moving
        ):
            return tuple(behind.values())
        values = list(map(_plain, operands))
        is_in_layer = any(x.is_in_layer for x in moving)
        is_activation = is_in_layer and name in _SIGMOIDS
        # In a layer, an exponential without a centre is a softmax's, and no bell.
        is_smooth_gate = name in _SIGMOIDS + _EXPONENTIALS and not is_activation
        is_smooth_gate &= bool(behind) or not is_in_layer
        is_product = name == "mul" and len(moving) == 2
        if is_smooth_gate or is_product or name in _EVEN:
            behind |= {id(x.value): x.value for x in moving}

        levels = _levels(equation, values)
        divisors = _divisors(equation, operands[-1])
        if levels:
            source = max(f"{x.layer} {x.part}" for x in moving)
            self._gates.levels.setdefault(source, []).extend(levels)
        if is_activation:
            self._gates.activations.append(jnp.asarray(values[0]))
        if is_smooth_gate:
            self._gates.arguments.append(jnp.asarray(values[0]))
        self._gates.divisors.extend(divisors)
        if levels or divisors or is_smooth_gate:
            self._centres.update(behind)
        if levels or divisors or is_smooth_gate or is_activation:
            sizes = {x.layer: jnp.size(x.value) for x in moving if x.is_in_layer}
            self._layers_read.update(sizes)
        return tuple(behind.values())

    def __call__(
        self, equation: JaxprEqn, operands: Sequence[_Operand]
    ) -> Sequence[_Operand]:
        if not equation.outvars:  # Such as a `debug.print`, which must not run again.
            return []
        moving = [x for x in operands if isinstance(x, _Moving)]
        body = called_body(equation)
        is_data_loss = equation.params.get("name") in _SOFT_KINKS and any(
            x.is_in_layer for x in moving
        )
        if moving and body is not None and not (is_lookup(equation) or is_data_loss):
            return interpret(body, operands, self)  # pyright: ignore[reportArgumentType]
        results = apply(equation, list(map(_plain, operands)))
        if not moving:
            return results
        is_watched = all(map(self._has_room_for, moving))
        centres = self._note(equation, operands, moving) if is_watched else ()
        layer = max(x.layer for x in moving)
        part = max(x.part for x in moving)
        if equation.primitive.name in _PRODUCTS:
            self._num_products += 1
            layer = self._num_products
            part = ""
        if equation.primitive.name == "slice":
            part += str(equation.params["start_indices"])
        return [_Moving(result, centres, layer, part) for result in results]


def read_gates(field: Jaxpr, y: Y) -> Gates:
    reader = _Reader()
    interpret(field, list(map(_Moving, jax.tree.leaves(y))), reader)  # pyright: ignore[reportArgumentType]
    return reader.gates
