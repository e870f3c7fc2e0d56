"""A stabilized explicit Runge-Kutta solver."""

import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._core.loops import bounded_while, update_if
from .._core.tree import (
    add,
    combine,
    dtype_of,
    norm,
    scatter_like,
    subtract,
    where,
    zeros_like,
)
from .._core.types import Count, FlagLike, Scalar, Y
from .._problem.base import Problem
from .base import AbstractSolver, Rates, Step
from .terms import Terms, as_one_term

_MOST_STAGES = 512
_STAGE_COUNTS_ON_OFFER = 90
_FIRST_POWER_ITERATIONS = 12
_MARGIN = 1.15  # Power iteration approaches the spectral radius from below.
# A difference of slopes is taken over √ε times the state's norm, or times this.
_SMALLEST_SCALE = 1e-2


class _Scheme(NamedTuple):
    rows: np.ndarray  # For each stage (μ, ν, μ̃, γ̃, c).
    reach: float  # The real stability boundary.


def _scheme(stages: int, order: int, damping: float) -> _Scheme:
    """The notation is that of Sommeijer, Shampine and Verwer's RKC."""
    w0 = 1 + damping / stages**2
    # Chebyshev's polynomials at w0, and their first two derivatives.
    t, dt, ddt = np.zeros((3, stages + 1))
    t[:2] = 1, w0
    dt[1] = 1
    for j in range(2, stages + 1):
        t[j] = 2 * w0 * t[j - 1] - t[j - 2]
        dt[j] = 2 * w0 * dt[j - 1] - dt[j - 2] + 2 * t[j - 1]
        ddt[j] = 2 * w0 * ddt[j - 1] - ddt[j - 2] + 4 * dt[j - 1]
    if order == 1:
        w1 = t[-1] / dt[-1]
        b = 1 / t
    else:
        w1 = dt[-1] / ddt[-1]
        b = np.pad(ddt[2:] / dt[2:] ** 2, (2, 0), mode="edge")
    ratio = 2 * b[2:] / b[1:-1]
    of_first_slope = -(1 - b * t)[1:-1] * w1 * ratio
    later = np.stack([w0 * ratio, -b[2:] / b[:-2], w1 * ratio, of_first_slope], axis=1)
    weights = np.vstack([[0, 0, b[1] * w1, 0], later])
    nodes = (w1 * b * dt)[1:]
    return _Scheme(rows=np.column_stack([weights, nodes]), reach=(w0 + 1) / w1)


class _Schemes(NamedTuple):
    """The schemes for all stage counts on offer, their rows one after another."""

    rows: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    reaches: np.ndarray


@functools.cache
def _schemes(order: int, damping: float, stages: int | None) -> _Schemes:
    spaced = np.geomspace(order, _MOST_STAGES, _STAGE_COUNTS_ON_OFFER).round()
    counts = np.unique(spaced if stages is None else [stages]).astype("int32")
    schemes = [_scheme(count, order, damping) for count in counts]
    return _Schemes(
        rows=np.vstack([scheme.rows for scheme in schemes]),
        starts=(np.cumsum(counts) - counts).astype("int32"),
        counts=counts,
        reaches=np.array([scheme.reach for scheme in schemes]),
    )


class _Spectrum(NamedTuple):
    direction: Y
    growth: Scalar
    radius: Scalar


def _power_step(field: Callable[[Y], Y], y: Y, slope: Y, old: _Spectrum) -> _Spectrum:
    """One power iteration on the Jacobian, by a difference of slopes."""
    root_eps = float(jnp.finfo(dtype_of(y)).eps) ** 0.5
    nudge = root_eps * jnp.maximum(norm(y), _SMALLEST_SCALE)
    image = subtract(field(combine((1, y), (nudge, old.direction))), slope)
    size = norm(image)
    growth = size / nudge
    spectrum = _Spectrum(
        direction=where(size > 0, combine((1 / size, image)), old.direction),
        growth=growth,
        # The growth alternates around the modulus of a complex pair, so take a mean.
        radius=jnp.sqrt(growth) * jnp.sqrt(old.growth),
    )
    return jax.lax.stop_gradient(spectrum)


class _Stage(NamedTuple):
    """Stages are held as offsets from y0, which keeps rounding small."""

    index: Count
    offset: Y
    previous_offset: Y
    slope: Y


class _State(NamedTuple):
    slope: Y
    spectrum: _Spectrum | None
    stiffness: Scalar
    work: Count


class Chebyshev(AbstractSolver, diffrax.AbstractAdaptiveSolver):
    """Runge-Kutta-Chebyshev: s gradients make a step stable up to about 0.65s²/ρ.

    It suits large stiff flows whose fast eigenvalues lie near the real axis. Elsewhere
    its error estimate keeps it right, at shorter steps. Each step takes the fewest
    stages that cover the spectral radius ρ, which one more gradient a step tracks.

    Args:
        accuracy: the order, 1 or 2. Order 1 reaches three times as far.
        damping: more of it contracts fast modes harder, and shortens the reach.
        stages: a fixed number of stages, in place of the estimate of ρ.

    Example:
        >>> method = ctopt.Method(ctopt.GradientFlow(), ctopt.Chebyshev(stages=10))
        >>> print(round(ctopt.max_stable_step(method, [1.0])))
        65
    """

    interpolation_cls: ClassVar = diffrax.ThirdOrderHermitePolynomialInterpolation
    is_stiff: ClassVar[bool] = True
    takes_flat_state: ClassVar[bool] = True

    accuracy: int = eqx.field(default=2, static=True)
    damping: float = eqx.field(default=2 / 13, static=True, converter=float)
    stages: int | None = eqx.field(default=None, static=True)

    def __check_init__(self) -> None:
        if self.accuracy not in (1, 2) or not self.damping > 0:
            raise ValueError("`accuracy` must be 1 or 2, and `damping` above 0.")
        if self.stages not in (None, *range(self.accuracy, _MOST_STAGES + 1)):
            raise ValueError(f"`stages` must be from `accuracy` to {_MOST_STAGES}.")

    def order(self, terms: Terms) -> int:
        return self.accuracy

    def error_order(self, terms: Terms) -> int:
        return self.accuracy + 1

    def work(self, state: _State) -> Count:
        return state.work

    def rates(self, terms: Terms, step: Step) -> Rates:
        # Its polynomial is above 1 + z for a mode that grows, so it damps none.
        return Rates(step.state.stiffness, growth=jnp.zeros_like(step.state.stiffness))

    def init(
        self, terms: Terms, t0: Scalar, t1: Scalar, y0: Y, args: Problem
    ) -> _State:
        terms = as_one_term(terms)
        field = lambda y: terms.vf(t0, y, args)
        zero = jnp.zeros((), dtype_of(y0))
        state = _State(field(y0), spectrum=None, stiffness=zero, work=jnp.int32(0))
        if self.stages is not None:
            return state
        direction = scatter_like(y0)
        guess = _Spectrum(combine((1 / norm(direction), direction)), zero, zero)
        improve = lambda _, spectrum: _power_step(field, y0, state.slope, spectrum)
        spectrum = jax.lax.fori_loop(0, _FIRST_POWER_ITERATIONS, improve, guess)
        return state._replace(spectrum=spectrum)

    def step(
        self,
        terms: Terms,
        t0: Scalar,
        t1: Scalar,
        y0: Y,
        args: Problem,
        solver_state: _State,
        made_jump: FlagLike,
    ) -> Step:
        terms = as_one_term(terms)
        h = terms.contr(t0, t1)
        dtype = dtype_of(y0)
        field = lambda y: terms.vf(t0, y, args)
        first = update_if(made_jump, lambda: field(y0), solver_state.slope)
        state = solver_state._replace(work=solver_state.work + jnp.int32(made_jump))
        if state.spectrum is not None:
            spectrum = _power_step(field, y0, first, state.spectrum)
            state = state._replace(
                spectrum=spectrum,
                stiffness=jnp.asarray(abs(h), dtype) * spectrum.radius,
                work=state.work + 1,
            )

        schemes = _schemes(self.accuracy, self.damping, self.stages)
        choice = jnp.sum(schemes.reaches[:-1].astype(dtype) < _MARGIN * state.stiffness)
        start = jnp.asarray(schemes.starts)[choice]
        count = jnp.asarray(schemes.counts)[choice]
        rows = jnp.asarray(schemes.rows, dtype)

        def next_stage(old: _Stage) -> _Stage:
            mu, nu, of_latest, of_first, node = rows[start + old.index]
            offset = combine(
                (mu, old.offset),
                (nu, old.previous_offset),
                (jnp.asarray(h, dtype) * of_latest, old.slope),
                (jnp.asarray(h, dtype) * of_first, first),
            )
            t = t0 + node.astype(jnp.result_type(t0)) * (t1 - t0)
            slope = terms.vf(t, add(y0, offset), args)
            return _Stage(old.index + 1, offset, old.offset, slope)

        zero = zeros_like(y0)
        last = bounded_while(
            lambda stage: stage.index < count,
            next_stage,
            _Stage(jnp.int32(0), offset=zero, previous_offset=zero, slope=first),
            limit=int(schemes.counts[-1]),
        )
        y1 = add(y0, last.offset)
        k0 = combine((h, first))
        k1 = combine((h, last.slope))
        return Step(
            y=y1,
            error=combine(
                (0.8, last.offset), (-0.4, k0), (-0.4, k1)
            ),  # RKC's estimate.
            dense_info={"y0": y0, "y1": y1, "k0": k0, "k1": k1},
            state=state._replace(slope=last.slope, work=state.work + count),
        )
