"""Run a recurrence on symbols, and record it as a table of linear combinations."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import sympy

from .._flow.base import GradientFlow
from .._method.classics import HeavyBall
from .._method.method import Method
from .._method.rule import Rule
from .._method.slow_fast import SlowFast
from .._solver.extrapolated import Extrapolated
from .._solver.recurrence import Moment
from . import scalars
from .errors import NotSymbolic
from .scalars import exact, on_symbols
from .series import collect

# A slot is ("x", 0), ("next", 0), ("memory", i) or ("gradient", i).
Slot = tuple[str, int]
Row = dict[Slot, sympy.Expr]
CURRENT, NEXT = ("x", 0), ("next", 0)


class Node:
    """A symbolic vector: a slot, or a weighted sum of other nodes."""

    __array_ufunc__ = None
    _op_priority = 100.0  # SymPy defers to `__rmul__`.

    def __init__(self, *parts: tuple[Any, "Node"], slot: Slot | None = None):
        self.parts, self.slot = parts, slot

    def __add__(self, other: "Node") -> "Node":
        return (
            Node((1, self), (1, other)) if isinstance(other, Node) else NotImplemented
        )

    def __radd__(self, other: Any) -> "Node":
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __sub__(self, other: "Node") -> "Node":
        return self + -other

    def __mul__(self, weight: Any) -> "Node":
        if not (isinstance(weight, numbers.Real | sympy.Expr) or eqx.is_array(weight)):
            return NotImplemented
        return Node((exact(weight), self))

    __rmul__ = __mul__

    def __truediv__(self, weight: Any) -> "Node":
        return (
            NotImplemented if isinstance(weight, Node) else self * (1 / exact(weight))
        )

    def __neg__(self) -> "Node":
        return self * -1

    def map(self, fn: Callable[..., tuple], *others: "Node") -> tuple:
        return fn(self, *others)


def _rows(nodes: list[Node], known: dict[Node, Row]) -> list[Row]:
    def row(node: Node) -> Row:
        if node not in known:
            pairs = [(s, w * c) for w, part in node.parts for s, c in row(part).items()]
            known[node] = {node.slot: sympy.S.One} if node.slot else collect(pairs)
        return known[node]

    return list(map(row, nodes))


@dataclasses.dataclass(frozen=True)
class Tableau:
    """One step: where each gradient is taken, the next x, and the next memory."""

    points: list[Row]
    result: Row
    memory: list[Row]

    def __hash__(self) -> int:
        return hash(tuple(self.weights()))

    def map(self, fn: Callable[[Any], Any]) -> "Tableau":
        each = lambda row: {slot: fn(weight) for slot, weight in row.items()}
        points, memory = (list(map(each, rows)) for rows in (self.points, self.memory))
        return Tableau(points, each(self.result), memory)

    def weights(self) -> list[Any]:
        rows = *self.points, self.result, *self.memory
        return [weight for row in rows for weight in row.values()]


def _recurrence(method: Method, depth: int) -> tuple[Any, Callable]:
    """The method's blank memory, and its `advance(now, x, memory)` on symbols."""
    solver, zero = method.solver, Node()
    if type(method.flow) is not GradientFlow:
        raise NotSymbolic("it is a solver on an inertial flow")
    if isinstance(solver, Rule):
        rule = Rule(on_symbols(solver.update), solver.depth)
        history = [Node() for _ in range(rule.depth)]
        oldest, _ = rule.oldest_gradient(scalars.step, scalars.k, zero, history)
        return ((zero,) * (rule.depth - 1), (zero,) * oldest), rule.advance
    if isinstance(solver, Extrapolated | HeavyBall):
        if callable(solver.momentum):
            solver = dataclasses.replace(solver, momentum=on_symbols(solver.momentum))
        return solver.blank_memory(zero), solver.advance
    if isinstance(solver, diffrax.ImplicitEuler):

        def backward(now: Moment, x: Node, memory: tuple) -> tuple[Node, tuple]:
            guess = x
            for _ in range(depth):  # Each round gains one power of the step.
                guess = x - now.step * now.grad(guess)
            return guess, memory

        return (), backward
    if isinstance(solver, SlowFast):
        blank, inner = _recurrence(solver.inner, depth)

        def round_(now: Moment, x: Node, memory: Any) -> tuple[Node, Any]:
            fast, count = x, solver.inner_steps
            for j in range(count):
                at = Moment(now.grad, now.step, count * now.k + j, now.first * (j == 0))
                fast, memory = inner(at, fast, memory)
            return solver.blend(x, fast), memory

        return blank, round_
    raise NotSymbolic("its solver is not a plain recurrence")


def record(method: Method, depth: int, *, first: bool = False) -> Tableau:
    """The tableau of a later step or the first. An implicit one holds to `depth`."""
    points: list[Node] = []

    def grad(point: Node) -> Node:
        points.append(point)
        return Node(slot=("gradient", len(points) - 1))

    try:
        blank, advance = _recurrence(method, depth)
        leaves, structure = jax.tree.flatten(blank)
        slots = [Node(slot=("memory", i)) for i in range(len(leaves))]
        now = Moment(grad, scalars.step, scalars.k, int(first))
        result, memory = advance(now, Node(slot=CURRENT), structure.unflatten(slots))
        *point_rows, result_row = _rows([*points, result], {})
    except (TypeError, AttributeError, sympy.SympifyError) as error:
        raise NotSymbolic("it does more to vectors than add and scale them") from error
    # The memory refers to the next x as such, so that x⁺ − x stays a displacement.
    memory_rows = _rows(jax.tree.leaves(memory), {result: {NEXT: sympy.S.One}})
    return Tableau(point_rows, result_row, memory_rows)
