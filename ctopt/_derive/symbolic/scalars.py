"""Exact scalars: a recurrence's coefficients as SymPy expressions, and their series."""

import functools
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, cast

import jax
import numpy as np
import sympy
from jax.extend.core import Jaxpr, Literal, Var, jaxprs_in_params
from jaxtyping import Array, ArrayLike
from sympy import Expr

from ..errors import NotSymbolic
from .series import ZERO, ScalarSeries, private_symbol, replace_atoms

if TYPE_CHECKING:
    from .tableau import Node

delta = private_symbol("delta")
step = private_symbol("step")
k = private_symbol("k")

# What a recurrence may multiply a vector by.
type Factor = Expr | ArrayLike
# What a recurrence computes with, when it runs on symbols.
type _Operand = Expr | Node
type _Gradient = Callable[[_Operand], _Operand]

# People type numbers of a few digits. Longer fractions match a float by chance.
_PLAIN_DIGITS = 4
# Enough for the 17 significant digits of a float64.
_MOST_DIGITS = 18
# The error that a few operations leave in a float, in units of its ε.
_ROUNDING = 4
# Only float64 has an ε below this. In float32 too many numbers pass for a root.
_FINE_EPS = 1e-10
_ANY_SIZE = 7

# A schedule in k is read at these counts, and may lose the effect of so many steps.
_COUNTS = (30, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7)
_LATE = 1e10
_STEPS_LOST = 2
_VANISHING_STEP = 1e-80
_DIGITS = 40


def _as_square_root(x: float, eps: float) -> Expr | None:
    """x as the root of a plain fraction, if it is within rounding of one."""
    limit = 10**_PLAIN_DIGITS
    square = Fraction(x * x).limit_denominator(limit)
    is_close = abs(square - x * x) <= 2 * _ROUNDING * eps * x * x
    if eps < _FINE_EPS and 0 < square < limit and is_close:
        return int(np.sign(x)) * sympy.sqrt(sympy.Rational(square))
    return None


def _as_fraction(x: float, eps: float) -> Expr:
    """The simplest fraction within rounding of x, so that 1 − 0.9 is 1/10."""
    for digits in range(1, _MOST_DIGITS + 1):
        guess = Fraction(x).limit_denominator(10**digits)
        # Cancellation leaves errors of the size of ε, so trust plain fractions more.
        size = max(abs(x), 1) if digits <= _PLAIN_DIGITS else abs(x)
        if guess and abs(guess - x) <= _ROUNDING * eps * size:
            return sympy.Rational(guess.numerator, guess.denominator)
    return sympy.Rational(repr(x))


def exact(x: Factor) -> Expr:
    """x without floats: each becomes the exact number that was likely meant."""
    if isinstance(x, Expr):
        return replace_atoms(x, {f: exact(float(f)) for f in x.atoms(sympy.Float)})
    number = np.asarray(x)
    if number.shape != () or number.dtype.kind not in "fiub" or not np.isfinite(number):
        raise NotSymbolic(f"it multiplies by {x!r}, which is not one finite number")
    if number.dtype.kind != "f":
        return sympy.Integer(int(number))
    eps = float(np.finfo(number.dtype).eps)
    return _as_square_root(float(number), eps) or _as_fraction(float(number), eps)


def settles_slowly(weight: Expr) -> bool:
    """Whether, in its first dozens of steps, it is still far from its form a + b/k."""
    if not weight.has(k):
        return False

    def at(count: float) -> Expr:
        numbers = {k: count, step: _VANISHING_STEP}
        floats = {x: sympy.Float(n, _DIGITS) for x, n in numbers.items()}
        return cast(Expr, weight.xreplace(floats))

    values = {count: at(count) for count in (*_COUNTS, _LATE)}
    limit = at(_LATE**2)
    size = max(map(abs, values.values())) or 1
    *tails, last = [abs(count * (x - limit) / size) for count, x in values.items()]
    return any(abs(tail - last) > max(_STEPS_LOST, last / 2) for tail in tails)


def _polynomial_series(polynomial: Expr) -> ScalarSeries[Expr]:
    return {power: c for (power,), c in sympy.Poly(polynomial, delta).terms()}


def _quotient_series(expression: Expr, max_power: int) -> ScalarSeries[Expr]:
    """Long division of two polynomials, which is much faster than `Expr.series`."""
    numerator, denominator = sympy.fraction(sympy.together(expression))
    top = _polynomial_series(numerator)
    bottom = _polynomial_series(denominator)
    lowest = min(bottom)
    quotient: ScalarSeries[Expr] = {}
    for power in range(min(top) - lowest, max_power + 1):
        remainder = top.get(power + lowest, ZERO)
        for p, c in quotient.items():
            remainder -= c * bottom.get(power + lowest - p, ZERO)
        quotient[power] = sympy.expand(remainder / bottom[lowest])
    return {power: c for power, c in quotient.items() if c != 0}


def _general_series(expression: Expr, max_power: int) -> ScalarSeries[Expr]:
    no_series = NotSymbolic("a coefficient has no series in whole powers of δ")
    # Such as βᵏ with k = t/δ, which vanishes faster than any power.
    if any(power.exp.has(delta) for power in expression.atoms(sympy.Pow)):
        raise no_series
    try:
        series = sympy.expand(expression.series(delta, 0, max_power + 1).removeO())
    except (NotImplementedError, ValueError, sympy.PoleError) as error:
        raise no_series from error
    result: ScalarSeries[Expr] = {}
    for summand in sympy.Add.make_args(series):
        coefficient, power = summand.as_coeff_exponent(delta)
        if coefficient.has(delta) or not power.is_Integer:
            raise no_series
        result[int(power)] = result.get(int(power), ZERO) + coefficient
    return result


# Each weight is expanded many times. This holds those of dozens of methods.
_CACHED_SERIES = 4096


@functools.lru_cache(_CACHED_SERIES)
def in_powers(expression: Expr, max_power: int) -> ScalarSeries[Expr]:
    """The Laurent series in δ."""
    if not expression.has(delta):
        return {0: expression} if expression != 0 else {}
    if expression.is_rational_function(delta):
        return _quotient_series(expression, max_power)
    return _general_series(expression, max_power)


# JAX's primitives, by name, as operations on symbols.
_OPERATIONS: dict[str, Callable[..., _Operand]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": lambda x: -x,
    "pow": operator.pow,
    "square": lambda x: x**2,
    "sqrt": sympy.sqrt,
    "rsqrt": lambda x: 1 / sympy.sqrt(x),
    "log1p": lambda x: sympy.log(1 + x),
    "expm1": lambda x: sympy.exp(x) - 1,
    "convert_element_type": lambda x: x,
    **{name: getattr(sympy, name) for name in ("exp", "log", "sin", "cos", "tanh")},
}


@jax.jit
def _gradient_marker(x: Array) -> Array:
    """Stands for the gradient in a trace, where `jit` leaves its name to be found."""
    return -x


def _interpret(
    jaxpr: Jaxpr, inputs: Sequence[_Operand], grad: _Gradient | None
) -> list[_Operand]:
    """Run a traced program on symbols. `inputs` begin with its constants."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atom: Var | Literal) -> _Operand:
        return exact(atom.val) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        name = equation.primitive.name
        arguments = [read(atom) for atom in equation.invars]
        if grad and equation.params.get("name") == "_gradient_marker":
            results = [grad(*arguments)]
        elif name == "jit":
            body = next(jaxprs_in_params(equation.params))
            results = _interpret(body, arguments, grad)
        elif name == "integer_pow":
            results = [_OPERATIONS["pow"](*arguments, equation.params["y"])]
        elif name in _OPERATIONS:
            results = [_OPERATIONS[name](*arguments)]
        else:
            raise NotSymbolic(f"it uses `{name}`")
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _trace_on[Result](
    fn: Callable[..., Result], arguments: Sequence[object], vector: ArrayLike
) -> Jaxpr:
    is_scalar = lambda x: isinstance(x, sympy.Basic | int | float)
    stand_ins = [np.float64(1) if is_scalar(x) else vector for x in arguments]
    try:
        return jax.make_jaxpr(lambda *x: fn(*x))(*stand_ins)
    except (IndexError, ValueError) as error:
        raise NotSymbolic("it depends on the shape of x") from error


def _text(traced: Jaxpr) -> list[object]:
    """Its operations and numbers, whatever the shapes."""
    steps = [e for e in traced.eqns if e.primitive.name != "convert_element_type"]
    atoms = [atom for equation in steps for atom in equation.invars]
    numbers = [float(atom.val) for atom in atoms if isinstance(atom, Literal)]
    return [*(equation.primitive.name for equation in steps), *numbers]


def _traced[Result](
    fn: Callable[..., Result], arguments: Sequence[_Operand], is_rule: bool
) -> Jaxpr:
    fn = functools.partial(fn, _gradient_marker) if is_rule else fn
    # In float64, so that the function's constants keep their digits.
    with jax.enable_x64(True):
        traced = _trace_on(fn, arguments, vector=np.float64(1))
        if is_rule and _text(traced) != _text(
            _trace_on(fn, arguments, np.ones(_ANY_SIZE))
        ):
            raise NotSymbolic("it depends on the shape of x")
    return traced


def _check_comparisons(jaxpr: Jaxpr) -> None:
    """On symbols, `k == 0` is simply false, and the step would be another."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("eq", "ne"):
            raise NotSymbolic("it compares numbers")
        for body in jaxprs_in_params(equation.params):
            _check_comparisons(body)


def _run_traced(
    traced: Jaxpr, arguments: Sequence[_Operand], grad: _Gradient | None
) -> _Operand:
    constants = [exact(constant) for constant in traced.consts]
    inputs = cast(list[_Operand], [*constants, *arguments])
    return _interpret(traced, inputs, grad)[0]


def on_symbols[Result](fn: Callable[..., Result]) -> Callable[..., Result]:
    """Let a function that calls `jnp.sqrt` and the like run on symbols, by tracing it.

    A first argument that is a function stands for the gradient.
    """

    def run(*arguments: "_Operand | _Gradient") -> Result:
        # Some SymPy expressions are callable too.
        is_rule = callable(arguments[0]) and not isinstance(arguments[0], sympy.Basic)
        grad = cast(_Gradient, arguments[0]) if is_rule else None
        operands = cast(list[_Operand], arguments[is_rule:])
        try:
            traced = _traced(fn, operands, is_rule)
        except (TypeError, AttributeError, sympy.SympifyError):  # It holds a symbol.
            return fn(*arguments)
        _check_comparisons(traced)
        try:
            return fn(*arguments)
        except (TypeError, AttributeError):  # JAX has met a symbol.
            return cast(Result, _run_traced(traced, operands, grad))

    return run
