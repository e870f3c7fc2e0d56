"""Parts of the controller that shorten a step for what its error estimate misses."""

import jax.numpy as jnp

from ..._core.tree import where
from ..._core.types import Scalar
from .controller import (
    LEAST_FACTOR,
    SAFETY,
    TOO_ROUGH,
    AbstractPart,
    Attempt,
    Control,
    Verdict,
    instant,
)

# The step times a rate of growth is at most this, and less for a tight tolerance.
_LONGEST_GROWTH = 1.5
_GROWTH_ALLOWANCE = 1000
# Of the rule that sums a coefficient's slopes, and the noise in its values.
_RULE_ORDER = 8
_COEFFICIENT_ROUNDINGS = 100
# A step that moves a gate may err by this share of its length, or so many `rtol`.
_COARSE = 3e-4
_SWAY_ALLOWANCE = 30
_SHORTEST_CUT = 2  # In roundings of t.
# A stiff solver sees growth only where a step begins, so it takes at least so many.
_FEWEST_STIFF_STEPS = 20
# How much a step may grow after `until` turned in it 0, 1, 2 and more times.
_MOST_FACTOR_BY_TURNS = (5, 2, 1, 0.3)


class FollowGrowth(AbstractPart):
    """Resolves a mode that grows, even while it is too small to show in the error."""

    inner: AbstractPart
    rtol: Scalar
    is_stiff: bool

    def __call__(self, attempt: Attempt, old: Control) -> Verdict:
        verdict = self.inner(attempt, old)
        if attempt.report.rates is None:
            return verdict
        new = verdict.control
        order = jnp.asarray(attempt.error_order, new.h.dtype)
        allowed = _GROWTH_ALLOWANCE * self.rtol * old.slack
        longest = jnp.minimum(2 * allowed ** (1 / (order + 1)), _LONGEST_GROWTH)
        factor = longest / attempt.report.rates.growth
        # Noise can pass for growth at any step, so this never rejects twice in a row.
        rejects = verdict.keep & (factor < 0.5) & (old.last_error <= 1)
        least = jnp.where(rejects, LEAST_FACTOR, 1).astype(factor.dtype)
        h = jnp.minimum(new.h, jnp.fmax(factor * new.last_h, least * old.h))
        if self.is_stiff:
            h = jnp.minimum(h, attempt.end / _FEWEST_STIFF_STEPS)
        return verdict.with_control(
            h=h, last_error=jnp.where(rejects, jnp.inf, new.last_error)
        )._replace(keep=verdict.keep & ~rejects)


class EnterStrips(AbstractPart):
    """Ends a step inside a narrow feature of the field, where its error can be seen."""

    inner: AbstractPart
    rtol: Scalar

    def __call__(self, attempt: Attempt, old: Control) -> Verdict:
        verdict = self.inner(attempt, old)
        clear = attempt.report.clear
        if clear is None:
            return verdict
        new = verdict.control
        # A path that slides along the kink of a norm passes it in each step.
        may_slide = (old.slack > 1) | (old.roughness > TOO_ROUGH)
        share = jnp.minimum(clear.of_gates, jnp.where(may_slide, 1, clear.of_norms))
        rounding = float(jnp.finfo(share.dtype).eps) * attempt.t1
        share = jnp.where(share * new.last_h > _SHORTEST_CUT * rounding, share, 1)
        # Far from the start, the tolerance can be wider than a well.
        is_coarse = verdict.coarseness > jnp.maximum(
            _COARSE, _SWAY_ALLOWANCE * self.rtol
        )
        share = jnp.minimum(share, jnp.where(is_coarse, clear.of_sway, 1))
        h = share * new.last_h
        cuts = (
            verdict.keep
            & (share < 1)
            & (attempt.end - attempt.t0 > instant(attempt.end))
        )
        return verdict.with_control(h=jnp.where(cuts, h, new.h))._replace(
            keep=verdict.keep & ~cuts
        )


class FollowSignal(AbstractPart):
    """Keeps steps short enough for their samples to follow `until` and restarts."""

    inner: AbstractPart

    def __call__(self, attempt: Attempt, old: Control) -> Verdict:
        verdict = self.inner(attempt, old)
        assert attempt.report.turns is not None
        factors = jnp.array(_MOST_FACTOR_BY_TURNS, old.h.dtype)
        factor = factors.at[attempt.report.turns.astype("int32")].get(mode="clip")
        keep = verdict.keep & (factor >= 1)
        longest = factor * jnp.where(keep, old.h, verdict.control.last_h)
        h = jnp.minimum(verdict.control.h, longest)
        return verdict.with_control(h=h)._replace(keep=keep)


class FollowCoefficient(AbstractPart):
    """Shortens a step in which a coefficient's slopes don't add up to its change.

    Error estimates take the field for smooth, and see a hundredth of such a miss.
    """

    inner: AbstractPart
    rtol: Scalar

    def __call__(self, attempt: Attempt, old: Control) -> Verdict:
        verdict = self.inner(attempt, old)
        missed, new = attempt.report.missed_change, verdict.control
        if missed is None:
            return verdict
        noise = _COEFFICIENT_ROUNDINGS * float(jnp.finfo(missed.dtype).eps)
        error = missed / (self.rtol + noise)
        factor = jnp.maximum(SAFETY * error ** (-1 / _RULE_ORDER), LEAST_FACTOR)
        # The field is not to blame, so nothing that the other parts saw is to count.
        retry = old._replace(
            h=jnp.minimum(factor, 0.5) * new.last_h, steps=new.steps, units=new.units
        )
        longest = jnp.fmax(factor * new.last_h, old.h)
        onward = new._replace(h=jnp.minimum(new.h, longest))
        return verdict._replace(
            keep=verdict.keep & (error <= 1), control=where(error <= 1, onward, retry)
        )
