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

# A larger operand that is not shaped like a parameter is a layer or a data set, where
# one entry decides little.
_LARGEST_OPERAND = 16
_THRESHOLDS = ("max", "min", "lt", "le", "gt", "ge")
_SATURATING = ("tanh", "logistic", "erf", "erfc", "atan", "exp", "exp2", "expm1")
_EVEN = ("abs", "square", "integer_pow", "cosh")
# A gate is open inside a step if its margin is this much less than at both ends.
_NEARER = 4
# Or, by this factor, at one end than at the other.
_ABRUPT = 16
# Two thresholds within so many roundings are one, and a divisor within as many is 0.
_ROUNDINGS = 100
# A step that is cut keeps at most this share, so that retries make progress.
_LONGEST_CUT = 0.9


class _Gates(NamedTuple):
    # A choice changes where one changes sign. The first axis is over thresholds.
    levels: list[Array]
    margins: list[Array]  # A smooth gate acts where one of these is small.
    centres: list[Array]  # A margin or a level is extreme where one of these is 0.


class _Moving(NamedTuple):
    """A value that depends on the state."""

    value: ArrayLike
    centres: tuple[ArrayLike, ...] = ()  # Those on the way to it.


def _plain(operand: ArrayLike | _Moving) -> ArrayLike:
    return operand.value if isinstance(operand, _Moving) else operand


def _levels(name: str, values: Sequence[ArrayLike]) -> list[Array]:
    if name in _THRESHOLDS:
        return [jnp.subtract(*values)[None]]
    if name == "clamp":
        return [
            jnp.subtract(values[1], bound)[None] for bound in (values[0], values[2])
        ]
    return [jnp.asarray(values[0])[None]] if name == "sign" else []


def _margins(
    equation: JaxprEqn, operands: Sequence[ArrayLike | _Moving]
) -> list[Array]:
    name = equation.primitive.name
    if name in _SATURATING:
        return [jnp.maximum(jnp.abs(_plain(operands[0])), 1)]
    is_inverse = name == "rsqrt" or (name == "integer_pow" and equation.params["y"] < 0)
    divisor = operands[-1]
    if (
        (name == "div" or is_inverse)
        and isinstance(divisor, _Moving)
        and divisor.centres
    ):
        return [jnp.abs(divisor.value)]
    return []


def _read(closed: ClosedJaxpr, shapes: set[tuple[int, ...]], y: Y) -> _Gates:
    gates = _Gates([], [], [])
    centres: dict[int, ArrayLike] = {}
    is_small = lambda x: jnp.size(x) <= _LARGEST_OPERAND or jnp.shape(x) in shapes

    def visit(equation: JaxprEqn, operands: Sequence) -> Sequence:
        if not equation.outvars:  # Such as a `debug.print`, which must not run again.
            return []
        moving = [x for x in operands if isinstance(x, _Moving)]
        body = called_body(equation)
        values = list(map(_plain, operands))
        if moving and is_lookup(equation):
            knots, point = values
            if is_small(point):
                gates.levels.append(jax.vmap(lambda knot: point - knot)(knots))
        elif moving and body is not None:
            return interpret(body, operands, visit)
        results = apply(equation, values)
        if not moving:
            return results
        name = equation.primitive.name
        if not all(is_small(x.value) for x in moving):
            return list(map(_Moving, results))
        behind = {id(x): x for operand in moving for x in operand.centres}
        if is_float_atom(equation.invars[0]):
            is_square = name == "mul" and len(moving) == 2
            if is_square or name in _EVEN + _SATURATING:
                behind |= {id(x.value): x.value for x in moving}
            levels = _levels(name, values)
            margins = _margins(equation, operands)
            gates.levels.extend(levels)
            gates.margins.extend(margins)
            if levels or margins:
                centres.update(behind)
        return [_Moving(result, tuple(behind.values())) for result in results]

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


def _is_far_below(margin: Array, other: Array, factor: float) -> Array:
    rounding = _ROUNDINGS * float(jnp.finfo(margin.dtype).eps)
    is_pole = (margin != 1) & (margin < rounding**2 * other)
    return (factor * margin < other) & ~is_pole


def _share_by_probe(first: _Gates, inside: _Gates, last: _Gates, at: Scalar) -> Scalar:
    """Of a step with a point inside, where a gate may act as it does at neither end."""
    levels = zip(first.levels, inside.levels, last.levels, strict=True)
    flips = [(jnp.sign(a) * x < 0) & (jnp.sign(b) * x < 0) for a, x, b in levels]
    dips = [
        _is_far_below(x, jnp.minimum(a, b), _NEARER)
        | _is_far_below(jnp.minimum(a, b), jnp.maximum(a, b), _ABRUPT)
        for a, x, b in zip(first.margins, inside.margins, last.margins, strict=True)
    ]
    share = jnp.where(_any(flips), at, 1) if flips else jnp.ones_like(at)
    # The very centre of a bell exerts no force, so a step must not end there.
    return jnp.where(_any(dips), jnp.fmin(at, 1) / 2, share) if dips else share


def share_before_strip(
    field: Callable[[Y], Y], shapes: set[tuple[int, ...]], y0: Y, y1: Y
) -> Scalar | None:
    """The share of a step that ends inside a feature that the whole would leap, or 1.

    It is None if the field has no such features. `shapes` are those of the parameters.
    """
    closed = jax.make_jaxpr(field)(y0)
    if any(map(is_outside_jax, all_equations(closed.eqns))):
        return None
    read = lambda y: _read(closed, shapes, y)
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
        probes = jnp.stack([jnp.nanmin(crossings), jnp.nanmax(crossings)])
        gates_at = lambda share: read(combine((1, y0), (share, change)))
        by_probe = lambda at: _share_by_probe(first, gates_at(at), last, at)
        shares.append(jax.vmap(by_probe)(probes))
    share = jnp.nanmin(_joined(shares, blur))
    return jnp.where((share < 1) & (blur < 1), jnp.minimum(share, _LONGEST_CUT), 1)
