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
from ..._core.vectors import as_vector

# A longer result of a product than this is a layer, or the rows of a data set.
_FEW = 16
# Hidden layers, with many units for each row, are read up to so many entries in all. Of
# more, some lie in their strips at any point, where the error estimate sees them.
_MOST_IN_LAYERS = 4096
# Rows can all be far from their strips at once. A sample of so many tells of that.
_MOST_ROWS = 4096
_SAMPLE = 256
# In a layer these count as the kink that they smooth, and not as a bell.
_SOFT_KINKS = ("logaddexp", "softplus", "log_sigmoid")
_PRODUCTS = ("dot_general", "conv_general_dilated")
_LARGEST_OPERAND = 2**16
_THRESHOLDS = ("max", "min", "lt", "le", "gt", "ge")
_SIGMOIDS = ("tanh", "logistic", "erf", "erfc", "atan")
_EXPONENTIALS = ("exp", "exp2", "expm1")
_ROOTS = ("sqrt", "rsqrt", "pow", "abs")
_EVEN = ("abs", "square", "integer_pow", "cosh")


class Gates(NamedTuple):
    """The operands of all gates, at one state."""

    # A choice changes with their sign. By source, and with thresholds along axis 0.
    levels: dict[str, list[Array]]
    arguments: list[Array]  # A smooth gate acts where they are within 1 of zero,
    divisors: list[Array]  # or where these are small.
    norms: list[Array]  # Divisors from a root. They make a kink sooner than a bell.
    centres: list[Array]  # Any of the above is extreme where one of these is zero.
    activations: list[Array]  # Those of a layer's sigmoids, which its ends tell of.


class _Moving(NamedTuple):
    """A value that depends on the state."""

    value: ArrayLike
    centres: tuple[ArrayLike, ...] = ()  # Those on the way to it.
    layer: int = 0  # The number of the last product on the way to it, if any.
    part: str = ""  # Which slice it comes from. Equal slices have the same name.
    has_root: bool = False  # On the way to it.

    @property
    def is_in_layer(self) -> bool:
        return self.layer > 0 and jnp.size(self.value) > _FEW

    @property
    def is_hidden(self) -> bool:
        return self.is_in_layer and max(jnp.shape(self.value)) < jnp.size(self.value)


type _Operand = ArrayLike | _Moving


def _plain(operand: _Operand) -> ArrayLike:
    return operand.value if isinstance(operand, _Moving) else operand


def _sampled(x: ArrayLike) -> Array:
    size = jnp.size(x)
    if size <= _MOST_ROWS:
        return jnp.asarray(x)
    return jnp.ravel(x)[:: size // _SAMPLE]


def _levels(equation: JaxprEqn, values: Sequence[ArrayLike]) -> list[Array]:
    name = equation.primitive.name
    if name in _THRESHOLDS:
        return [_sampled(jnp.subtract(*values))[None]]
    if name == "clamp":
        low, x, high = values
        return [_sampled(jnp.subtract(x, bound))[None] for bound in (low, high)]
    if name == "sign":
        return [_sampled(values[0])[None]]
    if not is_lookup(equation):
        return []
    knots, point = jnp.asarray(values[0]), _sampled(values[1])
    is_small = knots.size * point.size <= _LARGEST_OPERAND
    return [jax.vmap(lambda knot: point - knot)(knots)] if is_small else []


def _divisors(equation: JaxprEqn, divisor: _Operand) -> list[Array]:
    name = equation.primitive.name
    is_negative_power = name == "integer_pow" and equation.params["y"] < 0
    divides = name in ("div", "rsqrt") or is_negative_power
    # One without a centre passes through zero, which makes a pole and no bell.
    if divides and isinstance(divisor, _Moving) and divisor.centres:
        return [_sampled(divisor.value)]
    return []


class _Reader:
    """Carries out a field's operations, and notes the gates among them."""

    def __init__(self) -> None:
        self._num_products = 0
        self._soft_kinks = 0  # Those that enclose the operation at hand.
        self._operands_at_zero: dict[int, ArrayLike] = {}
        self._layers_read: dict[int, int] = {}  # With their sizes.
        self._gates = Gates(
            levels={}, arguments=[], divisors=[], norms=[], centres=[], activations=[]
        )
        self._centres: dict[int, ArrayLike] = {}

    @property
    def gates(self) -> Gates:
        """Each kind is in one array, or none, so that its test is compiled once."""
        levels, *kinds = self._gates._replace(
            centres=list(map(_sampled, self._centres.values()))
        )
        return Gates(levels, *([as_vector(x)[0]] if x else [] for x in kinds))

    def _has_room_for(self, x: _Moving) -> bool:
        if not x.is_hidden:
            return True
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
            self._gates.activations.append(_sampled(values[0]))
        if is_smooth_gate:
            self._gates.arguments.append(_sampled(values[0]))
        is_norm = name in _ROOTS or moving[-1].has_root
        (self._gates.norms if is_norm else self._gates.divisors).extend(divisors)
        if levels or divisors or is_smooth_gate:
            self._centres.update(behind)
        if levels or divisors or is_smooth_gate or is_activation:
            sizes = {x.layer: jnp.size(x.value) for x in moving if x.is_hidden}
            self._layers_read.update(sizes)
        return tuple(behind.values())

    def __call__(
        self, equation: JaxprEqn, operands: Sequence[_Operand]
    ) -> Sequence[_Operand]:
        if not equation.outvars:  # Such as a `debug.print`, which must not run again.
            return []
        moving = [x for x in operands if isinstance(x, _Moving)]
        body = called_body(equation)
        if moving and body is not None and not is_lookup(equation):
            is_soft = equation.params.get("name") in _SOFT_KINKS
            is_kink = is_soft and any(x.is_in_layer for x in moving)
            self._soft_kinks += is_kink
            results = interpret(body, operands, self)  # pyright: ignore[reportArgumentType]
            self._soft_kinks -= is_kink
            return results
        results = apply(equation, list(map(_plain, operands)))
        if not moving:
            return results
        is_watched = all(map(self._has_room_for, moving))
        is_watched &= not self._soft_kinks or equation.primitive.name == "max"
        centres = self._note(equation, operands, moving) if is_watched else ()
        layer = max(x.layer for x in moving)
        part = max(x.part for x in moving)
        if equation.primitive.name in _PRODUCTS:
            self._num_products += 1
            layer = self._num_products
            part = ""
        if equation.primitive.name == "slice":
            part += str(equation.params["start_indices"])
        has_root = equation.primitive.name in _ROOTS or any(x.has_root for x in moving)
        return [_Moving(result, centres, layer, part, has_root) for result in results]


def read_gates(field: Jaxpr, y: Y) -> Gates:
    reader = _Reader()
    interpret(field, list(map(_Moving, jax.tree.leaves(y))), reader)  # pyright: ignore[reportArgumentType]
    return reader.gates
