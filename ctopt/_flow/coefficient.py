"""Coefficients of flows: numbers, or functions of t."""

from collections.abc import Callable
from typing import TypeGuard

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._core.errors import calling_user_code
from .._core.inputs import as_array, as_hyperparameter, as_positive
from .._core.module import Module
from .._core.types import Flag, Numbers, Scalar, ScalarLike

type Coefficient = ScalarLike | Callable[[Scalar], ArrayLike]


def as_coefficient(x: Coefficient) -> Coefficient:
    if not callable(x) and not (eqx.is_array_like(x) and np.ndim(x) == 0):
        raise TypeError(
            f"A coefficient must be one number or a function of t, but it is {x!r}."
        )
    return as_hyperparameter(x)


class PowerLaw(Module):
    """The coefficient `offset + scale * t**power`.

    Args:
        scale: the factor of the power.
        power: the exponent. It is fixed, and `tune` leaves it alone.
        offset: the constant term.

    Example:
        >>> print(ctopt.PowerLaw(3, -1)(2.0))
        1.5
    """

    scale: ScalarLike = eqx.field(converter=as_hyperparameter)
    power: float = eqx.field(static=True)
    offset: ScalarLike = eqx.field(default=0.0, converter=as_hyperparameter)

    def __call__(self, t: Scalar) -> Scalar:
        dtype = jnp.result_type(t, float)
        scale = jnp.asarray(self.scale, dtype)
        return jnp.asarray(self.offset, dtype) + scale * t**self.power


def _as_values(values: Numbers) -> Float[Array, " knots"]:
    return as_array(values, float)


def _as_end(end: float) -> float:
    return float(as_positive("end", end))


class Schedule(Module):
    """A piecewise linear coefficient or momentum, which `tune` can shape.

    Args:
        values: its values at evenly spaced knots. It is constant after the last.
        end: the time of the last knot, or its step k for a momentum. The first is at 0.

    Example:
        >>> print(ctopt.Schedule([1, 3], end=10)(2.5))
        1.5
    """

    values: Float[Array, " knots"] = eqx.field(converter=_as_values)
    end: float = eqx.field(static=True, converter=_as_end)

    def __call__(self, t: Scalar, step: Scalar | None = None) -> Scalar:
        values = jnp.asarray(self.values, jnp.result_type(t, float))
        knots = jnp.linspace(0, self.end, len(values), dtype=values.dtype)
        return jnp.interp(t, knots, values)


def evaluate(coefficient: Coefficient, t: Scalar) -> Scalar:
    with calling_user_code("a coefficient"):
        result = coefficient(t) if callable(coefficient) else coefficient
    if np.size(result) != 1:
        raise ValueError(f"A coefficient must be a scalar, not {np.shape(result)}.")
    return jnp.asarray(result, t.dtype).reshape(())


def slope(coefficient: Coefficient, t: Scalar) -> Scalar:
    _, rate = jax.jvp(lambda t: evaluate(coefficient, t), (t,), (jnp.ones_like(t),))
    # 1/(1 + exp(−50t)) has none where the exponential overflows, and all is flat.
    return jnp.where(jnp.isfinite(rate), rate, 0)


def _just_after_zero(t: Scalar) -> Scalar:
    # The fourth root leaves room for the derivatives of 1/t.
    return jnp.asarray(float(jnp.finfo(t.dtype).tiny) ** 0.25, t.dtype)


def from_right(t: Scalar) -> Scalar:
    """`t`, or just above it at 0, where powers of t have no derivative."""
    return t + jnp.where(t == 0, _just_after_zero(t), 0)


def is_singular(coefficient: Coefficient, t: Scalar) -> Flag:
    """Whether `t` is 0 and the coefficient is infinite there."""
    return (t == 0) & ~jnp.isfinite(evaluate(coefficient, jnp.zeros_like(t)))


def residue(alpha: Coefficient, like: Scalar) -> Scalar:
    """r where α ~ r/t at t = 0, and 0 where α is finite there."""
    tiny = _just_after_zero(like)
    singular = is_singular(alpha, jnp.zeros_like(like))
    return jnp.where(singular, jnp.nan_to_num(tiny * evaluate(alpha, tiny)), 0)


def damping_and_force(
    alpha: Coefficient, gamma: Coefficient, t: Scalar
) -> tuple[Scalar, Scalar]:
    """α(t) and γ(t), or a finite pair with the same effect where α ~ r/t at t = 0.

    From rest, αv tends to r·v̇ there, so v̇ = −γ∇f/(1 + r).
    """
    force = evaluate(gamma, from_right(t))
    if not callable(alpha):
        return evaluate(alpha, t), force
    singular = is_singular(alpha, t)
    damping = evaluate(alpha, from_right(jnp.where(singular, 0, t)))
    r = jnp.where(singular, _just_after_zero(t) * damping, 0)
    return jnp.where(singular, 0, damping), force / (1 + r)


def may_switch(coefficient: object) -> TypeGuard[Coefficient]:
    return callable(coefficient) and not isinstance(coefficient, PowerLaw)
