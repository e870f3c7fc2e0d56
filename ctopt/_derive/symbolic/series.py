"""Power series in δ whose terms are derivatives of the path X and of ∇f at X.

Wherever a function takes `max_power`, it drops all higher powers of δ.
"""

import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple, cast

import sympy
from sympy import Expr


class Term(NamedTuple):
    """A vector: a derivative of X in time, or a derivative of ∇f applied to terms.

    The arguments commute, but the result is no argument, so nothing assumes a
    symmetric Jacobian. Make one with `path_term` or `field_term`.
    """

    is_field: bool
    order: int  # How often X is differentiated. 0 in a field term.
    arguments: tuple["Term", ...]  # Sorted. Empty in a path term and in ∇f itself.


def path_term(order: int) -> Term:
    """X, Ẋ, Ẍ, … for the orders 0, 1, 2, …"""
    return Term(is_field=False, order=order, arguments=())


@functools.cache  # The same few terms are made at each of thousands of steps.
def field_term(*arguments: Term) -> Term:
    """∇f(X), ∇²f(X)a, ∇³f(X)[a, b], … for no argument, one, two, …"""
    return Term(is_field=True, order=0, arguments=tuple(sorted(arguments)))


# A coefficient: an expression in t, or a float where many steps must be taken.
# A power of δ, and the term that it multiplies.
type Monomial = tuple[int, Term]
type Series[Number: (Expr, float)] = dict[Monomial, Number]
# A series of numbers: from a power of δ to its coefficient.
type ScalarSeries[Number: (Expr, float)] = dict[int, Number]


def private_symbol(name: str) -> sympy.Dummy:
    """A positive symbol that differs from any of the user's, whatever their names.

    SymPy numbers its dummies at random in each process. With a fixed number, one that
    is unpickled in another process equals its namesake there.
    """
    return sympy.Dummy(name, dummy_index=0, positive=True)


t = private_symbol("t")
ZERO: Expr = sympy.S.Zero
ONE: Expr = sympy.S.One
X = path_term(0)
VELOCITY = path_term(1)
GRADIENT = field_term()
HESSIAN_ON_GRADIENT = field_term(GRADIENT)


def replace_atoms[Atom: sympy.Basic](
    expression: Expr, values: Mapping[Atom, Expr]
) -> Expr:
    """SymPy's `xreplace`, whose own annotations lose the type."""
    return cast(Expr, expression.xreplace(values))


def factorize(expression: Expr) -> Expr:
    """SymPy's `factor`, whose own annotations lose the type."""
    return cast(Expr, sympy.factor(expression))


def collect[Key: Hashable, Number: (Expr, float)](
    entries: Iterable[tuple[Key, Number]],
) -> dict[Key, Number]:
    """Add up the coefficients of each key, and drop the sums that vanish."""
    sums: dict[Key, Number] = {}
    for key, coefficient in entries:
        sums[key] = sums.get(key, 0) + coefficient
    expanded = ((key, _expand(total)) for key, total in sums.items())
    return {key: total for key, total in expanded if total}


def _expand[Number: (Expr, float)](coefficient: Number) -> Number:
    # Most coefficients are plain numbers, on which `expand` would only cost time.
    if isinstance(coefficient, Expr) and coefficient.args:
        return coefficient.expand()
    return coefficient


def weighted_sum[Number: (Expr, float)](
    pairs: Iterable[tuple[ScalarSeries[Number], Series[Number]]], max_power: int
) -> Series[Number]:
    """The sum of weight × series over the pairs."""
    return collect(
        ((p + q, term), a * b)
        for weight, series in pairs
        for p, a in weight.items()
        for (q, term), b in series.items()
        if p + q <= max_power
    )


def subtract[Number: (Expr, float)](
    a: Series[Number], b: Series[Number], max_power: int
) -> Series[Number]:
    negated = [(monomial, -c) for monomial, c in b.items()]
    return collect(
        ((power, term), c)
        for (power, term), c in [*a.items(), *negated]
        if power <= max_power
    )


def _differentiate_along[Number: (Expr, float)](
    fields: Series[Number], direction: Series[Number], max_power: int, divisor: int = 1
) -> Series[Number]:
    """Give each field term one more argument, `direction` / `divisor`."""
    return collect(
        ((p + q, field_term(*field.arguments, argument)), a * b / divisor)
        for (p, field), a in fields.items()
        for (q, argument), b in direction.items()
        if p + q <= max_power
    )


def gradient_near[Number: (Expr, float)](
    offset: Series[Number], max_power: int, one: Number
) -> Series[Number]:
    """Taylor's series of ∇f(X + offset), for an offset that vanishes with δ."""
    result: Series[Number] = {}
    summand: Series[Number] = {(0, GRADIENT): one}
    degree = 0
    while summand:
        result |= summand
        degree += 1
        summand = _differentiate_along(summand, offset, max_power, divisor=degree)
    return result


@functools.cache
def _term_derivative(term: Term) -> tuple[Term, ...]:
    """The terms whose sum is this one's derivative in time."""
    if not term.is_field:
        return (path_term(term.order + 1),)
    # The chain rule for the point X, and then the product rule for the arguments.
    summands = [field_term(*term.arguments, VELOCITY)]
    for i, argument in enumerate(term.arguments):
        others = term.arguments[:i] + term.arguments[i + 1 :]
        summands += [field_term(*others, d) for d in _term_derivative(argument)]
    return tuple(summands)


def derivative(series: Series[Expr], max_power: int) -> Series[Expr]:
    """d/dt along the path."""

    def entries() -> Iterator[tuple[Monomial, Expr]]:
        for (power, term), coefficient in series.items():
            if power > max_power:
                continue
            for summand in _term_derivative(term):
                yield (power, summand), coefficient
            if coefficient.has(t):
                yield (power, term), coefficient.diff(t)

    return collect(entries())


def shift(series: Series[Expr], steps: int, max_power: int) -> Series[Expr]:
    """The series at the time t + steps·δ, by Taylor's formula."""
    pairs: list[tuple[ScalarSeries[Expr], Series[Expr]]] = []
    weight = ONE
    for n in range(max_power + 1):
        pairs.append(({n: weight}, series))
        weight = weight * steps / (n + 1)
        series = derivative(series, max_power - n - 1)
    return weighted_sum(pairs, max_power)


def path_orders(term: Term) -> set[int]:
    """The orders of the derivatives of X that occur in the term."""
    if not term.is_field:
        return {term.order}
    return {order for argument in term.arguments for order in path_orders(argument)}


def substitute(
    series: Series[Expr], known: dict[int, Series[Expr]], max_power: int
) -> Series[Expr]:
    """Put `known[n]` in the place of each nth derivative of X."""

    @functools.cache
    def replace(term: Term, max_power: int) -> Series[Expr]:
        if path_orders(term).isdisjoint(known):
            return {(0, term): ONE}
        if not term.is_field:
            return known[term.order]
        result: Series[Expr] = {(0, GRADIENT): ONE}
        for argument in term.arguments:
            direction = replace(argument, max_power)
            result = _differentiate_along(result, direction, max_power)
        return result

    pairs = (
        ({power: coefficient}, replace(term, max_power - power))
        for (power, term), coefficient in series.items()
        if power <= max_power
    )
    return weighted_sum(pairs, max_power)
