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
from .._core.switches import (
    INSTANT,
    roundings_between,
    switch_reader,
    switches_between,
)
from .._core.types import Flag, Numbers, Scalar, ScalarLike

type Coefficient = ScalarLike | Callable[[Scalar], ArrayLike]

_GAUSS_NODES = (0.5 - 12**-0.5, 0.5 + 12**-0.5)
# In steps. All but the outer two are where solvers often read a slope.
_NODES_AROUND_STEP = (-1.0, 0.0, 0.25, 0.5, 0.75, 1.0, 2.0)
# A step can't follow a coefficient whose slopes and change differ by this factor.
_STEEP = 1.25
_ROUNDINGS = 100
# One that changes by this share in a rounding of t is followed in instants. Near its
# zeros, its size counts as that share of the time so far.
_COARSE = 2e-4
_SHARE_OF_CLOCK = 1e-2
# Lobatto's rule of order 8, which reads both ends, as solvers do.
_LOBATTO_NODES = (0, 0.5 - (3 / 28) ** 0.5, 0.5, 0.5 + (3 / 28) ** 0.5, 1)
_LOBATTO_WEIGHTS = (9 / 180, 49 / 180, 64 / 180, 49 / 180, 9 / 180)
_SIMPSON_WEIGHTS = (1 / 6, 0, 4 / 6, 0, 1 / 6)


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


def _may_be_abrupt(coefficient: Coefficient, like: Scalar) -> bool:
    if not may_switch(coefficient) or isinstance(coefficient, Schedule):
        return False
    return switch_reader(lambda t: evaluate(coefficient, t), like) is not None


def missed_share(
    coefficient: Coefficient, t0: Scalar, t1: Scalar, unit: Scalar
) -> Scalar | None:
    """How far its slopes miss its change, as a share of its size. None if never.

    It counts as no smaller than `unit` times the step.
    """
    if not _may_be_abrupt(coefficient, t0):
        return None
    h = t1 - t0
    ts = (t0 + h * jnp.array(_LOBATTO_NODES, h.dtype)).at[-1].set(t1)
    values = jax.vmap(lambda t: evaluate(coefficient, from_right(t)))(ts)
    slopes = jax.vmap(lambda t: slope(coefficient, from_right(t)))(ts)
    rules = jnp.array([_LOBATTO_WEIGHTS, _SIMPSON_WEIGHTS], h.dtype)
    rise, rough_rise = h * jnp.sum(rules * slopes[None], axis=1)
    size = abs(values).max() + unit * h
    # Where two rules agree, a miss is noise in the values, as in the tail of 1 + tanh.
    missed = (
        jnp.minimum(abs(values[-1] - values[0] - rise), abs(rise - rough_rise)) / size
    )
    # The change in one rounding of t is noise too. Only instants are rid of it.
    grain = abs(slopes[1:-1]).max() * h / (roundings_between(t0, t1) * size)
    is_coarse = grain * size > _COARSE * (size + _SHARE_OF_CLOCK * unit * abs(t1))
    share = jnp.where(is_coarse, grain, jnp.maximum(missed - 2 * grain, 0))
    return jnp.nan_to_num(share)


def jump_between(coefficient: Coefficient, t0: Scalar, t1: Scalar) -> Scalar | None:
    """The sum of its jumps in (t0, t1], or None if it never jumps."""
    if not _may_be_abrupt(coefficient, t0):
        return None
    value = lambda t: evaluate(coefficient, from_right(t))
    slopes = [slope(coefficient, t0 + node * (t1 - t0)) for node in _GAUSS_NODES]
    rise = (t1 - t0) * sum(slopes) / len(slopes)
    change = value(t1) - value(t0)
    has_switched = switches_between(switch_reader(value, t0, only_jumps=True), t0, t1)
    # No step fits between two neighbouring times, so any change there is a jump.
    is_gap = roundings_between(t0, t1) <= 1
    return jnp.where(is_gap, change, jnp.where(has_switched, change - rise, 0))


class _Bridged(Module):
    """A coefficient or, if it is too steep for a step, its secant over that step."""

    coefficient: Coefficient
    t0: Scalar
    first: Scalar
    rate: Scalar
    is_steep: Flag

    def __call__(self, t: Scalar) -> Scalar:
        secant = self.first + self.rate * (t - self.t0)
        return jnp.where(self.is_steep, secant, evaluate(self.coefficient, t))


def bridged(coefficient: Coefficient, t0: Scalar, t1: Scalar) -> Coefficient:
    """It, in a form whose slopes in a step tell how much it changes there."""
    value = lambda t: evaluate(coefficient, from_right(t))
    if not may_switch(coefficient) or switch_reader(value, t0) is None:
        return coefficient
    h = t1 - t0
    ts = t0 + h * jnp.array(_NODES_AROUND_STEP, t0.dtype)
    values = jax.vmap(value)(ts)
    first, last = value(t0), value(t1)
    slopes = jax.vmap(lambda t: slope(coefficient, from_right(t)))(ts[1:-1])
    by_slopes = h * abs(slopes).max()
    rounding = _ROUNDINGS * float(jnp.finfo(h.dtype).eps) * abs(first)
    misses_spike = abs(last - first) > _STEEP * by_slopes + rounding
    hits_spike = (
        by_slopes > _STEEP * (jnp.nanmax(values) - jnp.nanmin(values)) + rounding
    )
    # A true jump is carried by `across`.
    read = switch_reader(value, t0, only_jumps=True)
    is_instant = (h > 0) & (roundings_between(t0, t1) <= INSTANT)
    is_steep = (misses_spike | hits_spike | is_instant) & ~switches_between(
        read, t0, t1
    )
    rate = (last - first) / jnp.where(is_steep, h, 1)
    return _Bridged(coefficient, t0, first, rate, is_steep)
