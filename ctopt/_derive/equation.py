"""What `derive` returns."""

import abc
from typing import Any

from .._flow.base import AbstractFlow


class Equation(abc.ABC):
    """A method's ODE at one resolution. Iterate k lies at the time t = k·δ."""

    resolution: int
    root: int = 1  # step = δ^root
    order: int = 1  # The derivatives of the method's state that make up the flow's.

    def delta(self, step: Any) -> Any:
        """The time between two iterates."""
        return step if self.root == 1 else step ** (1 / self.root)

    @property
    def time_scale(self) -> str:
        return "δ = γ" if self.root == 1 else "δ = √γ"

    @property
    def is_singular(self) -> bool:
        """Whether the equation breaks down at t = 0."""
        return False

    @abc.abstractmethod
    def transient(self) -> int:
        """About how many steps the method takes to forget how its memory started."""

    @abc.abstractmethod
    def flow(self, step: Any) -> AbstractFlow:
        """A vector field for `simulate` or Diffrax that follows the iterates."""

    @abc.abstractmethod
    def latex(self) -> str: ...

    def reduced(self) -> "Equation":
        """The modified equation, which is free of higher derivatives of X."""
        return self

    def _repr_latex_(self) -> str:
        return f"$$ {self.latex()} $$"
