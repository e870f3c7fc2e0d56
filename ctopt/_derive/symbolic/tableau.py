"""A step of a recurrence as a table of linear combinations."""

import dataclasses
import numbers
from collections.abc import Callable, Iterable
from typing import NamedTuple

import equinox as eqx
from sympy import Expr

from .scalars import Factor, exact
from .series import ONE, collect

# A vector that a step can read: CURRENT, NEXT, ("memory", i) or ("gradient", i).
type Slot = tuple[str, int]
CURRENT: Slot = ("x", 0)
NEXT: Slot = ("next", 0)
# A linear combination of slots.
type Row[Weight] = dict[Slot, Weight]


class Node:
    """A symbolic vector: a slot, or a weighted sum of other nodes. `Node()` is 0."""

    # NumPy and SymPy must defer to `__rmul__`.
    __array_ufunc__ = None
    _op_priority = 100.0

    def __init__(self, *parts: tuple[Expr, "Node"], slot: Slot | None = None):
        self.parts = parts
        self.slot = slot

    def __add__(self, other: "Node") -> "Node":
        if not isinstance(other, Node):
            return NotImplemented
        return Node((ONE, self), (ONE, other))

    def __radd__(self, other: int) -> "Node":
        # `sum` starts from the integer 0.
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __sub__(self, other: "Node") -> "Node":
        return self + -other

    def __mul__(self, factor: Factor) -> "Node":
        if not (isinstance(factor, numbers.Real | Expr) or eqx.is_array(factor)):
            return NotImplemented
        return Node((exact(factor), self))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Factor) -> "Node":
        if isinstance(divisor, Node):
            return NotImplemented
        return self * (1 / exact(divisor))

    def __neg__(self) -> "Node":
        return self * -1

    def map[Result](self, fn: Callable[..., Result], *others: "Node") -> Result:
        """As `Vector.map`, for a vector that is its own only leaf."""
        return fn(self, *others)


def as_rows(nodes: Iterable[Node], known: dict[Node, Row[Expr]]) -> list[Row[Expr]]:
    """Each node in terms of slots. `known` gives some rows, and gains the others."""

    def row(node: Node) -> Row[Expr]:
        if node in known:
            return known[node]
        if node.slot:
            return {node.slot: ONE}
        known[node] = collect(
            (slot, outer * inner)
            for outer, part in node.parts
            for slot, inner in row(part).items()
        )
        return known[node]

    return [row(node) for node in nodes]


@dataclasses.dataclass(frozen=True)
class Tableau[Weight]:
    """One step. As recorded, its weights are expressions in the step and k."""

    points: list[Row[Weight]]  # Where each gradient is taken.
    result: Row[Weight]  # The next x.
    memory: list[Row[Weight]]  # The next memory.

    def __hash__(self) -> int:
        return hash(tuple(self.weights()))

    def map[NewWeight](self, fn: Callable[[Weight], NewWeight]) -> "Tableau[NewWeight]":
        def map_row(row: Row[Weight]) -> Row[NewWeight]:
            return {slot: fn(weight) for slot, weight in row.items()}

        return Tableau(
            points=[map_row(row) for row in self.points],
            result=map_row(self.result),
            memory=[map_row(row) for row in self.memory],
        )

    def weights(self) -> list[Weight]:
        rows = [*self.points, self.result, *self.memory]
        return [weight for row in rows for weight in row.values()]


class Recording(NamedTuple):
    """A whole recurrence. Its first step can differ, as it has no history to read."""

    first: Tableau[Expr]
    later: Tableau[Expr]
