"""Momentum: a number, or a function of k and the step."""

import inspect
from collections.abc import Callable

import equinox as eqx

from .._core.inputs import as_hyperparameter, is_known_number
from .._core.module import Module
from .._solver.expansion import Symbols, Weight

type Momentum = Weight | Callable[[Weight, Weight], Weight]


def nesterov_schedule(k: Weight, step: Weight) -> Weight:
    return (k - 1) / (k + 2)


class CurvatureMomentum(Module):
    """The momentum (1 − √(m·step))/(1 + √(m·step)).

    Args:
        strong_convexity: the objective's least curvature m.

    Example:
        >>> print(f"{ctopt.CurvatureMomentum(1.0)(k=0, step=0.25):.4f}")
        0.3333
    """

    strong_convexity: Weight = eqx.field(converter=as_hyperparameter)

    def __check_init__(self) -> None:
        m = self.strong_convexity
        if is_known_number(m) and not m > 0:
            raise ValueError(f"`strong_convexity` must be above 0, but it is {m}.")

    def __call__(self, k: Weight, step: Weight) -> Weight:
        root = (self.strong_convexity * step) ** 0.5
        return (1 - root) / (1 + root)


def as_momentum(momentum: Momentum | None) -> Momentum:
    if momentum is None:
        return nesterov_schedule
    if isinstance(momentum, str | list | tuple) or getattr(momentum, "ndim", 0) != 0:
        raise TypeError(
            "`momentum` must be one number, a function of k and the step, or None "
            f"for Nesterov's schedule, but it is {momentum!r}."
        )
    if inspect.isfunction(momentum):
        try:
            inspect.signature(momentum).bind("k", "step")
        except TypeError:
            raise TypeError("A `momentum` function takes k and the step.") from None
    return as_hyperparameter(momentum)


def momentum_at(momentum: Momentum, k: Weight, step: Weight) -> Weight:
    return momentum(k, step) if callable(momentum) else momentum


def momentum_on_symbols(momentum: Momentum, symbols: Symbols) -> Momentum:
    return symbols.lift(momentum) if callable(momentum) else momentum
