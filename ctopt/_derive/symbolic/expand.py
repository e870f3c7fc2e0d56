"""From a tableau to its high-resolution ODE, its modified equation and its start.

Throughout, step = δ^root, and `order` is that of the limit ODE: 1 or 2.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import sympy
from sympy import Expr

from ..errors import NotSymbolic
from . import scalars
from .scalars import delta, in_powers
from .series import (
    GRADIENT,
    ONE,
    ZERO,
    ScalarSeries,
    Series,
    X,
    derivative,
    factorize,
    gradient_near,
    path_orders,
    path_term,
    replace_atoms,
    shift,
    substitute,
    subtract,
    t,
    weighted_sum,
)
from .tableau import CURRENT, NEXT, Recording, Row, Slot, Tableau

# A tableau whose weights are series in δ.
type _Expanded[Number: (Expr, float)] = Tableau[ScalarSeries[Number]]
type _Memory[Number: (Expr, float)] = list[Series[Number]]

# A float coefficient below this is what rounding has left of a cancellation.
_NEGLIGIBLE = 1e-9
# A step's residual begins at δ^root, unless its weights cancel. Look this much further.
_SPARE_POWERS = 2
# A transient's rate below this is a multiple eigenvalue 0, blurred by rounding.
_INSTANT_RATE = 1e-3


def _in_delta(
    tableau: Tableau[Expr], root: int, k: Expr, max_power: int
) -> _Expanded[Expr]:
    """The tableau at this k, with its weights as series."""
    values = {scalars.step: delta**root, scalars.k: k}
    replaced = tableau.map(lambda weight: replace_atoms(weight, values))
    return replaced.map(lambda weight: in_powers(weight, max_power))


def _is_zero(coefficient: Expr | float) -> bool:
    if isinstance(coefficient, float):
        return abs(coefficient) < _NEGLIGIBLE
    return sympy.cancel(coefficient) == 0


def _gradient_at[Number: (Expr, float)](
    point: Series[Number], max_power: int, one: Number
) -> Series[Number]:
    offset: Series[Number] = {}
    for (power, term), c in subtract(point, {(0, X): one}, max_power).items():
        if power > 0:
            offset[power, term] = c
        elif not _is_zero(c):
            raise NotSymbolic("it takes a gradient at a point that does not tend to x")
    return gradient_near(offset, max_power, one)


def _take_step[Number: (Expr, float)](
    tableau: _Expanded[Number],
    x: Series[Number],
    memory: _Memory[Number],
    max_power: int,
    *,
    one: Number,
    known_next: Series[Number] | None = None,
) -> tuple[Series[Number], _Memory[Number]]:
    """The next x and memory. The memory takes `known_next` for the next x, if given."""
    values: dict[Slot, Series[Number]] = {CURRENT: x}
    for i, remembered in enumerate(memory):
        values["memory", i] = remembered

    def evaluate(row: Row[ScalarSeries[Number]]) -> Series[Number]:
        pairs = ((weight, values[slot]) for slot, weight in row.items())
        return weighted_sum(pairs, max_power)

    for i, row in enumerate(tableau.points):
        values["gradient", i] = _gradient_at(evaluate(row), max_power, one)
    x_next = evaluate(tableau.result)
    values[NEXT] = known_next or x_next
    return x_next, [evaluate(row) for row in tableau.memory]


def _limit_matrix(
    rows: Sequence[Row[ScalarSeries[Expr]]], slots: Sequence[Slot]
) -> sympy.Matrix:
    """How the rows depend on the slots as δ tends to 0."""
    entries = [row.get(slot, {}).get(0, ZERO) for row in rows for slot in slots]
    return sympy.Matrix(len(rows), len(slots), entries)


def _memory_slots(tableau: _Expanded[Expr]) -> list[Slot]:
    return [("memory", i) for i in range(len(tableau.memory))]


def _settled_memory(
    tableau: _Expanded[Expr], x: Series[Expr], x_next: Series[Expr], max_power: int
) -> _Memory[Expr]:
    """The memory along a smooth path: the one that a step only moves on in time."""
    size = len(tableau.memory)
    if size == 0:
        return []
    fading = sympy.eye(size) - _limit_matrix(tableau.memory, _memory_slots(tableau))
    if _is_zero(fading.det()):
        raise NotSymbolic("its memory does not fade")
    gains = fading.inv().applyfunc(sympy.cancel).tolist()

    def correct(memory: _Memory[Expr], power: int) -> _Memory[Expr]:
        """Newton's step, with the Jacobian that the memory has at δ = 0."""
        _, updated = _take_step(tableau, x, memory, power, one=ONE, known_next=x_next)
        gaps = [
            subtract(shift(new, -1, power), old, power)
            for new, old in zip(updated, memory, strict=True)
        ]
        corrected: _Memory[Expr] = []
        for old, row in zip(memory, gains, strict=True):
            changes = [({0: gain}, gap) for gain, gap in zip(row, gaps, strict=True)]
            corrected.append(weighted_sum([({0: ONE}, old), *changes], power))
        return corrected

    memory: _Memory[Expr] = [{} for _ in range(size)]
    # Each round makes the memory right to one more power of δ. Gradients that are
    # remembered and then used to place other gradients need one round more.
    for power in [0, *range(max_power + 1)]:
        memory = correct(memory, power)
    return memory


def _residual(
    tableau: Tableau[Expr], root: int, offset: Expr, max_power: int
) -> Series[Expr]:
    """X(t + δ) less the step from X(t), where t = (k + offset)·δ."""
    k = t / delta - offset
    # A weight like 1/δ uses up one power, so the work must carry one more.
    leading_weights = _in_delta(tableau, root, k, 0).weights()
    poles = [-power for weight in leading_weights for power in weight]
    depth = max_power + max([0, *poles])

    expanded = _in_delta(tableau, root, k, depth)
    x: Series[Expr] = {(0, X): ONE}
    x_next = shift(x, 1, depth)
    memory = _settled_memory(expanded, x, x_next, depth)
    stepped, _ = _take_step(expanded, x, memory, depth, one=ONE, known_next=x_next)
    residual = subtract(x_next, stepped, max_power)
    return {monomial: c for monomial, c in residual.items() if not _is_zero(c)}


def literal(
    tableau: Tableau[Expr], root: int, resolution: int, offset: Expr = ZERO
) -> Series[Expr]:
    """The series that the ODE sets to zero, divided so that it starts at δ⁰."""
    for max_power in range(root + _SPARE_POWERS + 1):
        if leading := _residual(tableau, root, offset, max_power):
            lowest = min(power for power, _ in leading)
            residual = _residual(tableau, root, offset, lowest + resolution)
            return {(power - lowest, term): c for (power, term), c in residual.items()}
    return {}


def ode_order(series: Series[Expr]) -> int | None:
    """The order of the limit ODE, or None if that limit is degenerate."""
    limit = [term for power, term in series if power == 0]
    order = max((term.order for term in limit), default=0)
    return order if order in (1, 2) and GRADIENT in limit else None


def _first_powers(series: Series[Expr]) -> dict[int, int]:
    """For each order of derivative of X, the lowest power of δ at which it occurs."""
    first: dict[int, int] = {}
    for power, term in series:
        for order in path_orders(term):
            first[order] = min(power, first.get(order, power))
    return first


def reduce(series: Series[Expr], resolution: int) -> Series[Expr]:
    """Eliminate the derivatives above the order of the limit ODE."""
    order = ode_order(series) or 0
    highest = (0, path_term(order))
    rest = {monomial: c for monomial, c in series.items() if monomial != highest}
    first_powers = _first_powers(rest)
    if any(n >= order and power == 0 for n, power in first_powers.items()):
        raise NotSymbolic("its ODE can't be solved for the highest derivative of X")

    # A symbol for a quotient of hyperparameters keeps all arithmetic polynomial.
    lead = series[highest]
    inverse = 1 / lead if lead.is_Number or lead.has(t) else sympy.Dummy()

    # Each round makes the highest derivative right to one more power of δ.
    solved: Series[Expr] = {}
    for accuracy in range(resolution + 1):
        known = {order: solved}
        for n in range(order + 1, max(first_powers, default=0) + 1):
            # A derivative that comes with δᵖ is needed to p powers fewer.
            needed = accuracy - min(p for m, p in first_powers.items() if m >= n)
            differentiated = derivative(known[n - 1], needed)
            known[n] = substitute(differentiated, {order: solved}, needed)
        others = substitute(rest, known, accuracy)
        solved = weighted_sum([({0: -inverse}, others)], accuracy)

    reduced: Series[Expr] = {highest: ONE}
    for monomial, c in solved.items():
        if coefficient := factorize(-replace_atoms(c, {inverse: 1 / lead})):
            reduced[monomial] = coefficient
    return reduced


def transient_rate(tableau: Tableau[Expr], root: int, order: int) -> float:
    """The factor by which the start-up transient shrinks each step, for small steps."""
    expanded = _in_delta(tableau, root, t / delta, 0)
    slots = _memory_slots(expanded)
    # The memory feeds itself directly, and by way of the next x.
    direct = _limit_matrix(expanded.memory, slots)
    into_next = _limit_matrix([expanded.result], slots)
    from_next = _limit_matrix(expanded.memory, [NEXT])
    feedback = (direct + from_next * into_next).subs(t, 1)
    eigenvalues = np.linalg.eigvals(np.array(feedback, float).reshape(direct.shape))
    # In a second-order ODE one eigenvalue, 1, is the velocity and no transient.
    transients = sorted(eigenvalues, key=lambda value: abs(value - 1))[order - 1 :]
    return float(max(map(abs, transients), default=0))


def settling_steps(rate: float, memory_size: int, resolution: int, level: float) -> int:
    """The steps until a transient that shrinks by `rate` a step falls to `level`."""
    # Even at rate 0, each power of δ needs time to pass through the whole memory.
    flushing = memory_size * (resolution + 1)
    if rate <= _INSTANT_RATE:
        return flushing
    return flushing + math.ceil(math.log(level, rate))


def _in_floats(
    tableau: Tableau[Expr], root: int, max_power: int
) -> Callable[[int], _Expanded[float]]:
    """The tableau as a function of k. In floats, thousands of steps are cheap."""
    functions = _in_delta(tableau, root, scalars.k, max_power).map(
        lambda weight: {
            power: sympy.lambdify(scalars.k, c, "math") for power, c in weight.items()
        }
    )

    def at(k: int) -> _Expanded[float]:
        return functions.map(
            lambda weight: {power: float(fn(k)) for power, fn in weight.items()}
        )

    if any(weight.has(scalars.k) for weight in tableau.weights()):
        return at
    constant = at(0)
    return lambda k: constant


def _sample_iterates(
    recording: Recording, root: int, max_power: int, spacing: int
) -> list[Series[float]]:
    """Every `spacing`th iterate as a series at w₀, `max_power` + 1 of them."""
    first = _in_floats(recording.first, root, max_power)
    later = _in_floats(recording.later, root, max_power)
    x: Series[float] = {(0, X): 1.0}
    memory: _Memory[float] = [{} for _ in recording.later.memory]
    samples: list[Series[float]] = []
    for k in range(spacing * (max_power + 1)):
        tableau = first(k) if k == 0 else later(k)
        x, memory = _take_step(tableau, x, memory, max_power, one=1.0)
        if (k + 1) % spacing == 0:
            samples.append(x)
    return samples


def start(
    recording: Recording, *, root: int, order: int, resolution: int, transient: int
) -> list[Series[float]]:
    """X(0), and Ẋ(0) for a second-order ODE, as series at w₀.

    After `transient` steps, the coefficient of δᵖ in the iterates' series is a
    polynomial of degree p in k. Its value and slope at k = 0 start the smooth path.
    """
    spacing = max(transient, 1)
    # A slope in t = k·δ has one power of δ less than the same slope in k.
    samples = _sample_iterates(recording, root, resolution + order - 1, spacing)
    starts: list[Series[float]] = [{} for _ in range(order)]
    for power, term in samples[-1]:
        degree = max(power, 0)
        nodes = np.arange(1, degree + 2)  # k, in units of `spacing`.
        heights = [sample.get((power, term), 0.0) for sample in samples[: degree + 1]]
        polynomial = np.polyfit(nodes, heights, degree)[::-1]
        for n, coefficient in enumerate(polynomial[:order]):
            if power - n <= resolution:
                starts[n][power - n, term] = coefficient / spacing**n
    return starts
