"""Parts of the controller that halt a run, for its driver to go on in another way."""

import jax.numpy as jnp

from ..._core.loops import share_at_maximum
from ..._core.types import Count, Flag, Scalar
from ..._solver.base import UNKNOWN_RATE
from .controller import (
    LONG_WAY,
    ROUGH,
    AbstractPart,
    Attempt,
    Control,
    Verdict,
    instant,
)
from .dense_cost import DenseCost

# A change of solver waits for so many votes, and for more after each stiff spell.
PATIENCE = 15
PATIENCE_GROWTH = 8
# An explicit solver needs about this many evaluations for each unit of h·ρ.
_EXPLICIT_COST = 2.0
_WAY_TO_START_OVER = 5000  # In steps.

DENSE_PATIENCE = 3
# Steps tend to grow, so no more than these are counted on to pay for a dense solver.
_MOST_STEPS_FORESEEN = 100
_MOST_DRIFT = 0.3

# A member in lockstep gives up once this share of all is left, if it is still in this
# early share of its span, and the steps so far are worth another compilation.
FEW_MEMBERS = 0.25
_EARLY = 0.75
_STEPS_BEFORE_YIELDING = 100


class WatchStiffness(AbstractPart):
    """Halts once the other kind of solver, stiff or explicit, has long been cheaper."""

    inner: AbstractPart
    patience: Scalar
    is_stiff: bool
    starts_over: bool  # As a member of a sweep does, in code that is compiled for it.

    def __call__(self, attempt: Attempt, old: Control) -> Verdict:
        verdict = self.inner(attempt, old)
        assert attempt.report.rates is not None
        explicit_units = _EXPLICIT_COST * attempt.report.rates.decay
        if self.is_stiff:
            prefers_other = explicit_units < attempt.report.units / 2
        else:
            # Its step is held back by stability from a third of the limit on.
            prefers_other = explicit_units > attempt.report.units / 3
            # Steps that are lost in rounding show no mode, and lose the slow motion.
            # But steps that follow a noisy `until` are short with any solver.
            if attempt.report.turns is None:
                prefers_other |= verdict.is_creeping & verdict.keep
        against = jnp.where(attempt.report.rates.decay == UNKNOWN_RATE, 0.0, -1.0)
        votes = jnp.maximum(old.votes + jnp.where(prefers_other, 1.0, against), 0)
        if not self.is_stiff:
            # A kink looks like stiffness. A stiff spell that loosened has shown one.
            is_known_kink = (self.patience > PATIENCE) & (old.slack > 1)
            is_rough = verdict.control.roughness > ROUGH
            votes = jnp.where(is_rough | is_known_kink, 0, votes)
        way = _WAY_TO_START_OVER if self.starts_over else LONG_WAY
        is_worth_it = verdict.has_long_way(attempt, way)
        votes = jnp.where(is_worth_it, votes, jnp.minimum(votes, self.patience - 1))
        halts = verdict.halts | (votes >= self.patience)
        return verdict.with_control(votes=votes)._replace(halts=halts)


class WatchDenseCost(AbstractPart):
    """Halts once a dense solver would pay, or once its Hessian is out of date."""

    inner: AbstractPart
    cost: DenseCost

    def __call__(self, attempt: Attempt, old: Control) -> Verdict:
        verdict = self.inner(attempt, old)
        assert attempt.report.rates is not None
        drift = attempt.report.rates.drift
        if drift is None:
            steps_left = (attempt.end - attempt.t1) / verdict.control.h
            saving = attempt.report.units - self.cost.step
            saving *= jnp.minimum(steps_left, _MOST_STEPS_FORESEEN)
            prefers_other = verdict.keep & (saving > self.cost.opening)
            votes = jnp.where(prefers_other, old.dense_votes + 1, 0)
        else:
            # It could damp a mode that has begun to grow, so one such step is too many.
            is_stale = verdict.keep & ~(drift < _MOST_DRIFT)
            votes = jnp.where(is_stale, DENSE_PATIENCE, 0).astype(drift.dtype)
            verdict = verdict._replace(keep=verdict.keep & ~is_stale)
        halts = verdict.halts | (votes >= DENSE_PATIENCE)
        return verdict.with_control(dense_votes=votes)._replace(halts=halts)


class YieldIfFew(AbstractPart):
    """Halts a member of a `vmap` that has far to go when most others have arrived."""

    inner: AbstractPart
    may_yield: Flag

    def __call__(self, attempt: Attempt, old: Control) -> Verdict:
        verdict = self.inner(attempt, old)
        is_among_few = share_at_maximum(old.steps) <= FEW_MEMBERS
        has_far_to_go = attempt.t1 < _EARLY * attempt.end
        is_worth_it = has_far_to_go & (old.steps > _STEPS_BEFORE_YIELDING)
        halts = verdict.halts | (self.may_yield & is_among_few & is_worth_it)
        return verdict._replace(halts=halts)


class PauseAfter(AbstractPart):
    """Halts when a budget of work is spent, at a point from which no number changes."""

    inner: AbstractPart
    first_units: Count
    budget: Count

    def __call__(self, attempt: Attempt, old: Control) -> Verdict:
        verdict = self.inner(attempt, old)
        is_last = attempt.t1 + verdict.control.h > attempt.end - instant(attempt.end)
        is_spent = verdict.control.units - self.first_units >= self.budget
        return verdict._replace(
            halts=verdict.halts | (is_spent & verdict.keep & ~is_last)
        )
