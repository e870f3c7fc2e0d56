"""A key that two traced programs share only if they compute the same thing."""

import hashlib
import weakref
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jaxtyping import Array, ArrayLike

from .equations import (
    DERIVATIVE_RULES,
    apply,
    has_custom_derivative,
    is_float_atom,
    is_from_jax,
    is_users_jit,
)
from .tracing import is_traced

# Powers that the compiler turns into a product or a root, if it can see them.
_CHEAP_EXPONENTS = frozenset({-1, -0.5, 0.5, 2, 3})
_RULES = (*DERIVATIVE_RULES, "custom_vmap_call")
_PROBLEM_CALLS = ("_problem_gradient", "_problem_value")

# What stands in a key for the custom rules of an equation.
RuleKey = Callable[[JaxprEqn], Hashable]


class Fingerprint:
    """A nested tuple that remembers its hash."""

    def __init__(self, parts: Hashable):
        self._parts = parts
        self._hash = hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self._parts == other._parts


class _Opaque(Exception):
    """A part of a program can't be compared with another."""


def is_argument(atom: Var | Literal, equation: JaxprEqn | None) -> bool:
    """Whether a number in a program's text is passed to it, and so not in its key."""
    if not isinstance(atom, Literal) or not is_float_atom(atom):
        return False
    is_power = equation is not None and equation.primitive.name == "pow"
    if is_power and atom is equation.invars[1]:  # pyright: ignore[reportOptionalMemberAccess]
        return np.ndim(atom.val) != 0 or float(atom.val) not in _CHEAP_EXPONENTS
    return True


def _digest(array: ArrayLike) -> Hashable:
    if is_traced(array) or jnp.issubdtype(jnp.result_type(array), jax.dtypes.prng_key):
        raise _Opaque
    values = np.asarray(array)
    return values.shape, values.dtype, hashlib.sha256(values.tobytes()).digest()


def _no_rule(equation: JaxprEqn) -> None:
    return None


def _derivative_key(equation: JaxprEqn) -> Hashable:
    """JAX runs a custom derivative only when it is needed, so trace it now."""
    if not has_custom_derivative(equation):
        return None
    types = [atom.aval for atom in equation.invars]
    inputs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types]  # pyright: ignore[reportAttributeAccessIssue]
    count = equation.params["num_consts"]
    is_float = lambda x: jnp.issubdtype(x.dtype, jnp.inexact)

    def pull_back(constants: list[Array], arguments: list[Array]) -> list[Array]:
        floats = lambda *args: list(
            filter(is_float, apply(equation, [*constants, *args]))
        )
        outputs, transposed = jax.vjp(floats, *arguments)
        return list(filter(is_float, transposed(outputs)))

    try:
        derivative = jax.make_jaxpr(pull_back)(inputs[:count], inputs[count:])
        return _value_key(derivative, _no_rule)
    except Exception:  # The rule may refuse. It is then the user's to hear of, if used.
        return object()


def _refuse_rule(equation: JaxprEqn) -> Hashable:
    if has_custom_derivative(equation):
        raise _Opaque


_library_keys = weakref.WeakKeyDictionary[Jaxpr, Hashable]()


def _library_key(jaxpr: Jaxpr, name: str) -> Hashable:
    """JAX's and ctopt's jitted functions never change, so their key is made once.

    One of ctopt's with a custom rule, which may be the user's, equals only itself.
    A problem's is read all the same, as a traced step makes it anew at each call.
    """
    if jaxpr not in _library_keys:
        rule_key = _derivative_key if name in _PROBLEM_CALLS else _refuse_rule
        try:
            key = _value_key(jaxpr, _no_rule if is_from_jax(jaxpr) else rule_key)
        except _Opaque:
            key = object()
        _library_keys[jaxpr] = Fingerprint(key)
    return _library_keys[jaxpr]


def _value_key(value: object, rule_key: RuleKey) -> Hashable:
    if isinstance(value, Jaxpr):
        return _jaxpr_key(value, rule_key), *map(_digest, value.consts)
    if isinstance(value, tuple | list):
        return tuple([_value_key(item, rule_key) for item in value])
    if isinstance(value, np.ndarray | jax.Array):
        return _digest(value)
    hash(value)
    return value


def _parameters_key(equation: JaxprEqn, rule_key: RuleKey) -> Hashable:
    name = equation.primitive.name
    parameters = equation.params
    if not parameters:
        return None
    if name == "jit" and not is_users_jit(equation):
        key = _library_key(parameters["jaxpr"], parameters["name"])
        parameters = parameters | {"jaxpr": key}
    elif name in _RULES:
        # The rules are new objects at each trace.
        body = parameters.get("call_jaxpr") or parameters["call"]
        parameters = {"body": body, "rules": rule_key(equation)}
    try:
        return _value_key(list(parameters.items()), rule_key)
    except TypeError:  # A parameter has no hash.
        return object()


def _jaxpr_key(jaxpr: Jaxpr, rule_key: RuleKey, is_outermost: bool = False) -> Hashable:
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    numbers: dict[Var, int] = {var: number for number, var in enumerate(inputs)}

    def atom_key(atom: Var | Literal, equation: JaxprEqn | None) -> Hashable:
        if not isinstance(atom, Literal):
            return numbers[atom]
        if is_outermost and is_argument(atom, equation):
            return atom.aval
        return atom.aval, np.asarray(atom.val).tobytes()

    equations = []
    count = len(inputs)
    for equation in jaxpr.eqns:
        operands = tuple([atom_key(atom, equation) for atom in equation.invars])
        parameters = _parameters_key(equation, rule_key)
        equations.append((equation.primitive, operands, parameters, equation.ctx))
        for var in equation.outvars:
            numbers[var] = count
            count += 1
    outputs = tuple(atom_key(atom, None) for atom in jaxpr.outvars)
    return tuple(var.aval for var in inputs), tuple(equations), outputs


def fingerprint(jaxpr: Jaxpr) -> Fingerprint:
    """The key of a program whose constants and numbers are passed as arguments."""
    try:
        return Fingerprint(_jaxpr_key(jaxpr, _derivative_key, is_outermost=True))
    except _Opaque:
        return Fingerprint(object())
