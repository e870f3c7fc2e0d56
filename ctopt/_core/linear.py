"""Derivatives along a direction, whichever kind a user's function has."""

from collections.abc import Callable, Iterator
from typing import Literal

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jaxtyping import Array, PyTree

from .equations import is_jump
from .tree import combine, dtype_of, largest, zeros_like

Map = Callable[[PyTree[Array]], PyTree[Array]]
Mode = Literal["forward", "reverse", "differences"]

_OUTSIDE_JAX = ("pure_callback", "io_callback", "ffi_call")


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        # Equinox raises errors by a callback, which has no part in any derivative.
        if equation.params.get("name") != "branched_error_if_impl":
            yield equation
            for inner in jaxprs_in_params(equation.params):
                yield from _equations(inner)


def _equations_of(function: Map, point: PyTree[Array]) -> Iterator[JaxprEqn]:
    return _equations(jax.make_jaxpr(lambda x: function(x))(point).jaxpr)


def mode_of(function: Map, point: PyTree[Array]) -> Mode:
    """The best way to differentiate it."""
    names = {equation.primitive.name for equation in _equations_of(function, point)}
    if names.intersection(_OUTSIDE_JAX):
        return "differences"
    return "reverse" if "custom_vjp_call" in names else "forward"


def may_jump(function: Map, point: PyTree[Array]) -> bool:
    """Whether any of its operations is discontinuous, or hidden from JAX."""
    return any(
        is_jump(equation) or equation.primitive.name in _OUTSIDE_JAX
        for equation in _equations_of(function, point)
    )


def _by_differences(function: Map, point: PyTree[Array]) -> Map:
    reach = float(jnp.finfo(dtype_of(point)).eps) ** (1 / 3)
    reach *= jnp.where(largest(point) > 0, largest(point), 1)

    def push(direction: PyTree[Array]) -> PyTree[Array]:
        size = reach / jnp.where(largest(direction) > 0, largest(direction), 1)
        at = lambda offset: function(combine((1, point), (offset, direction)))
        return combine((0.5 / size, at(size)), (-0.5 / size, at(-size)))

    return push


def linearized(function: Map, point: PyTree[Array], mode: Mode) -> Map:
    """From a direction to the derivative of `function` along it at `point`."""
    if mode == "differences":
        return _by_differences(function, point)
    if mode == "forward":
        return lambda direction: jax.jvp(function, (point,), (direction,))[1]
    # The transpose of the transpose.
    value, pull = jax.vjp(function, point)
    _, push = jax.vjp(pull, zeros_like(value))
    return lambda direction: push((direction,))[0]
