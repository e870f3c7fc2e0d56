"""Notice a step that leaps a narrow feature of the field, which no stage landed in.

Such a feature is made by a gate: an operation that chooses by a threshold, or that is
flat far from zero, as a `tanh` or a bell is. So the gates are read at a step's two ends
and where the straight line between them crosses a threshold or a centre of symmetry.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jaxtyping import Array, ArrayLike, Float

from .._core.equations import (
    all_equations,
    apply,
    called_body,
    interpret,
    is_float_atom,
    is_lookup,
    is_outside_jax,
)
from .._core.tree import combine, largest, subtract
from .._core.types import Flag, Scalar, Y

# In a model with more parameters than this, a longer result of a product is a layer or
# a data set. One entry decides little there, and to read it costs much.
_FEW = 16
_PRODUCTS = ("dot_general", "conv_general_dilated")
_LARGEST_OPERAND = 2**16
_THRESHOLDS = ("max", "min", "lt", "le", "gt", "ge")
_SATURATING = ("tanh", "logistic", "erf", "erfc", "atan", "exp", "exp2", "expm1")
_EVEN = ("abs", "square", "integer_pow", "cosh")
# No margin may change by more than this factor in a step.
_ABRUPT = 3
# Two thresholds within so many roundings are one, and a divisor within as many is 0.
_ROUNDINGS = 100
# A step that is cut keeps at most this share, so that retries make progress.
_LONGEST_CUT = 0.9
_CUT_IF_ABRUPT = 0.4


class _Gates(NamedTuple):
    # A choice changes where one changes sign. The first axis is over thresholds.
    levels: list[Array]
    # A smooth gate acts where one of these is within 1 of zero, or is relatively small.
    arguments: list[Array]
    divisors: list[Array]
    centres: list[Array]  # A margin or a level is extreme where one of these is 0.


class _Moving(NamedTuple):
    """A value that depends on the state."""

    value: ArrayLike
    centres: tuple[ArrayLike, ...] = ()  # Those on the way to it.
    is_layer: bool = False


def _plain(operand: ArrayLike | _Moving) -> ArrayLike:
    return operand.value if isinstance(operand, _Moving) else operand


def _is_watched(x: _Moving) -> bool:
    return jnp.size(x.value) <= (_FEW if x.is_layer else _LARGEST_OPERAND)


def _levels(name: str, values: Sequence[ArrayLike]) -> list[Array]:
    if name in _THRESHOLDS:
        return [jnp.subtract(*values)[None]]
    if name == "clamp":
        return [
            jnp.subtract(values[1], bound)[None] for bound in (values[0], values[2])
        ]
    return [jnp.asarray(values[0])[None]] if name == "sign" else []


def _divisors(
    equation: JaxprEqn, operands: Sequence[ArrayLike | _Moving]
) -> list[Array]:
    name = equation.primitive.name
    is_inverse = name == "rsqrt" or (name == "integer_pow" and equation.params["y"] < 0)
    divisor = operands[-1]
    if (
        (name == "div" or is_inverse)
        and isinstance(divisor, _Moving)
        and divisor.centres
    ):
        return [jnp.asarray(divisor.value)]
    return []


def _read(closed: ClosedJaxpr, is_small_model: bool, y: Y) -> _Gates:
    gates = _Gates([], [], [], [])
    centres: dict[int, ArrayLike] = {}

    def visit(equation: JaxprEqn, operands: Sequence) -> Sequence:
        if not equation.outvars:  # Such as a `debug.print`, which must not run again.
            return []
        moving = [x for x in operands if isinstance(x, _Moving)]
        body = called_body(equation)
        values = list(map(_plain, operands))
        if moving and is_lookup(equation):
            knots, point = map(jnp.asarray, values)
            if (
                all(map(_is_watched, moving))
                and jnp.size(point) * len(knots) <= _LARGEST_OPERAND
            ):
                gates.levels.append(jax.vmap(lambda knot: point - knot)(knots))
        elif moving and body is not None:
            return interpret(body, operands, visit)
        results = apply(equation, values)
        if not moving:
            return results
        name = equation.primitive.name
        is_layer = any(x.is_layer for x in moving)
        is_layer |= name in _PRODUCTS and not is_small_model
        if not all(map(_is_watched, moving)):
            return [_Moving(result, is_layer=is_layer) for result in results]
        behind = {id(x): x for operand in moving for x in operand.centres}
        if is_float_atom(equation.invars[0]):
            is_square = name == "mul" and len(moving) == 2
            if is_square or name in _EVEN + _SATURATING:
                behind |= {id(x.value): x.value for x in moving}
            levels = _levels(name, values)
            arguments = [jnp.asarray(values[0])] if name in _SATURATING else []
            divisors = _divisors(equation, operands)
            gates.levels.extend(levels)
            gates.arguments.extend(arguments)
            gates.divisors.extend(divisors)
            if levels or arguments or divisors:
                centres.update(behind)
        return [_Moving(result, tuple(behind.values()), is_layer) for result in results]

    interpret(closed, list(map(_Moving, jax.tree.leaves(y))), visit)  # pyright: ignore[reportArgumentType]
    return gates._replace(centres=list(map(jnp.asarray, centres.values())))


def _crossing(before: Array, after: Array) -> Array:
    """At which fraction of the way each entry passes zero, or NaN."""
    return jnp.where((before > 0) != (after > 0), before / (before - after), jnp.nan)


def _joined(arrays: Sequence[Array], like: Scalar) -> Float[Array, " entries"]:
    return jnp.concatenate([x.ravel().astype(like.dtype) for x in arrays])


def _between_thresholds(first: _Gates, last: _Gates, blur: Scalar) -> list[Array]:
    """The middle, for each entry that passes two thresholds, as in a `clip`."""
    by_shape = defaultdict(list)
    for before, after in zip(first.levels, last.levels, strict=True):
        by_shape[before.shape[1:]].append(_crossing(before, after).astype(blur.dtype))
    middles = []
    for crossings in map(jnp.concatenate, by_shape.values()):
        if len(crossings) > 1:
            entry = jnp.nanmin(crossings, axis=0)
            is_later = crossings > (entry + blur)[None]
            leaving = jnp.where(is_later, crossings, jnp.inf).min(axis=0)
            middles.append((entry + leaving) / 2)
    return middles


def _any(flags: Sequence[Array]) -> Flag:
    return jnp.concatenate([flag.ravel() for flag in flags]).any()


def _least_size(first: Array, inside: Array, last: Array) -> Array:
    """Over the probes, and on the parabola through the first, which is the middle.

    Under a bell that parabola is exact, however many wells there are.
    """
    bend = 2 * (first + last) - 4 * inside[0]
    slope = last - first - bend
    at = jnp.clip(jnp.nan_to_num(-slope / (2 * bend)), 0, 1)
    vertex = first + at * (slope + at * bend)
    values = jnp.concatenate([inside, jnp.stack([first, vertex, last])])
    has_zero = (jnp.nanmin(values, axis=0) < 0) & (jnp.nanmax(values, axis=0) > 0)
    return jnp.where(has_zero, 0, jnp.nanmin(abs(values), axis=0))


def _is_abrupt(first: _Gates, inside: _Gates, last: _Gates) -> Flag:
    """Whether a smooth gate acts far more at one point of the step than at an end."""
    flags = [jnp.zeros(1, bool)]
    for a, x, b in zip(first.arguments, inside.arguments, last.arguments, strict=True):
        least = jnp.maximum(_least_size(a, x, b), 1)
        flags.append(_ABRUPT * least < jnp.maximum(abs(a), abs(b)))
    for a, x, b in zip(first.divisors, inside.divisors, last.divisors, strict=True):
        rounding = _ROUNDINGS * float(jnp.finfo(a.dtype).eps)
        most = jnp.maximum(abs(a), abs(b))
        # A pole is no strip: shorter steps would only land on it.
        probed = jnp.nanmin(abs(x), axis=0) / most
        fitted = _least_size(a, x, b) / most
        flags.append((rounding**2 < probed) & (_ABRUPT * probed < 1))
        flags.append((rounding < fitted) & (_ABRUPT * fitted < 1))
    return _any(flags)


def _flips(first: _Gates, inside: _Gates, last: _Gates) -> Flag:
    """Whether a choice inside the step differs from that at both its ends."""
    levels = zip(first.levels, inside.levels, last.levels, strict=True)
    flags = [(jnp.sign(a) * x < 0) & (jnp.sign(b) * x < 0) for a, x, b in levels]
    return _any([jnp.zeros(1, bool), *flags])


def share_before_strip(
    field: Callable[[Y], Y], num_parameters: int, y0: Y, y1: Y
) -> Scalar | None:
    """The share of a step that ends inside a feature that the whole would leap, or 1.

    It is None if the field has no such features.
    """
    closed = jax.make_jaxpr(field)(y0)
    if any(map(is_outside_jax, all_equations(closed.eqns))):
        return None
    read = lambda y: _read(closed, num_parameters <= _FEW, y)
    first = read(y0)
    if not (first.centres or sum(map(len, first.levels)) > 1):
        return None
    last = read(y1)
    change = subtract(y1, y0)
    moved = jax.tree.map(lambda y, change: jnp.where(change == 0, 0, y), y0, change)
    length = largest(change)
    blur = (
        _ROUNDINGS * float(jnp.finfo(length.dtype).eps) * (1 + largest(moved) / length)
    )
    shares = [jnp.ones_like(blur), *_between_thresholds(first, last, blur)]
    if first.centres:
        crossings = _crossing(*(_joined(x.centres, blur) for x in (first, last)))
        probes = jnp.stack(
            [jnp.full_like(blur, 0.5), jnp.nanmin(crossings), jnp.nanmax(crossings)]
        )
        inside = jax.vmap(lambda at: read(combine((1, y0), (at, change))))(probes)
        flips = jax.vmap(_flips, (None, 0, None))(first, inside, last)
        shares.append(jnp.where(flips, probes, 1))
        shares.append(jnp.where(_is_abrupt(first, inside, last), _CUT_IF_ABRUPT, 1))
    share = jnp.nanmin(_joined(shares, blur))
    return jnp.where((share < 1) & (blur < 1), jnp.minimum(share, _LONGEST_CUT), 1)
