"""Trace past JAX's memory.

JAX remembers a jitted function, and the body of a loop or a branch, by its identity.
It never looks at their globals again. So a function that calls one is traced a second
time, with empty caches, and its jitted parts are then written out in place.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from jaxtyping import ArrayLike

from .equations import apply, interpret, is_control_flow, is_users_jit
from .numpy_data import as_it_is_now, take

# It is part of the key of all JAX's caches, so under a new value they are empty.
_cache_epoch = jax.make_user_context(0)
_epochs = itertools.count(1)
_JITTED = type(jax.jit(abs))


def without_jit[Function](function: Function) -> Function:
    """The function under `jax.jit`, if it is one. That spares the second trace."""
    while isinstance(function, _JITTED):
        function = function.__wrapped__  # pyright: ignore[reportAttributeAccessIssue]
    return function  # pyright: ignore[reportReturnType]


def _is_remembered(equation: JaxprEqn) -> bool:
    if is_control_flow(equation) or is_users_jit(equation):
        return True
    # A function with a custom derivative may call one too.
    body = equation.params.get("call_jaxpr")
    return body is not None and any(map(_is_remembered, body.eqns))


def _inline(equation: JaxprEqn, operands: Sequence[ArrayLike]) -> Sequence[ArrayLike]:
    if is_users_jit(equation):
        return interpret(equation.params["jaxpr"], operands, _inline)
    return apply(equation, operands)


def past_memory(trace_once: Callable[[], Jaxpr]) -> Jaxpr:
    """What `trace_once` would give if JAX had never seen any part of the function."""
    jaxpr = trace_once()
    if not any(map(_is_remembered, jaxpr.eqns)):
        return jaxpr
    with _cache_epoch(next(_epochs)):
        jaxpr = trace_once()
    if not any(map(is_users_jit, jaxpr.eqns)):
        return jaxpr
    # Their data and numbers become the program's own, so new ones compile nothing.
    inlined = lambda *inputs: interpret(jaxpr, inputs, _inline)
    return jax.make_jaxpr(inlined)(*jaxpr.in_avals)


def _nested_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        if _is_remembered(equation):
            for body in jaxprs_in_params(equation.params):
                yield from _nested_equations(body)


def _check_unchanged(data: np.ndarray) -> None:
    if not np.array_equal(data, as_it_is_now(data), equal_nan=True):
        raise ValueError(
            f"A NumPy array of shape {data.shape} was changed in place, and JAX still "
            "reads its old values in a jitted function inside a loop or a custom "
            "derivative. Assign a new array, or drop that `jax.jit`."
        )


def update_inner_data(jaxpr: Jaxpr) -> None:
    """See to the NumPy arrays that are in a program's text, not among its constants."""
    for equation in _nested_equations(jaxpr):
        for atom in equation.invars:
            is_array = isinstance(atom, Literal) and isinstance(atom.val, np.ndarray)
            if is_array and not atom.aval.weak_type:  # pyright: ignore[reportAttributeAccessIssue]
                holder, atom.val = [atom.val], None  # pyright: ignore[reportAttributeAccessIssue]
                take(holder, 0)
                (atom.val,) = holder  # pyright: ignore[reportAttributeAccessIssue]
        if is_users_jit(equation):
            for data in equation.params["jaxpr"].consts:
                if isinstance(data, np.ndarray):
                    _check_unchanged(data)
