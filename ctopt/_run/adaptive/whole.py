"""Run the adaptive driver under a transformation, where the host decides nothing."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ..._core.faults import Check
from ..._core.loops import update_if
from ..._core.tree import cast_like, without_derivatives, zeros_like
from ..._core.types import Flag, Scalar
from ..._solver.base import AbstractSolver
from ..step.halts import PATIENCE_GROWTH
from .advance import Leg, advance, merge_rows
from .default_solvers import stiff_choice
from .opening import Origin, Run, change_solver, open_run
from .regrowth import has_regrown, with_regrowth
from .result import FlowResult, result_of
from .segment import FlowPlan


class _Round(NamedTuple):
    leg: Leg
    patience: Scalar


def _after(plan: FlowPlan, last: Leg, run: Run) -> Leg:
    leg = advance(plan, run, None)
    return leg._replace(rows=merge_rows(last.rows, run.flight.num_rows, leg.rows))


def _marked(run: Run, is_stiff: jax.Array) -> Run:
    state = dataclasses.replace(run.flight.state, is_stiff=is_stiff)
    return run._replace(flight=run.flight._replace(state=state))


def _alternate(plan: FlowPlan, stiff: AbstractSolver, run: Run) -> Leg:
    """Each solver has a loop of its own, so that an explicit step holds no branch."""

    def stiff_spell(last: Leg, patience: Scalar) -> Leg:
        stiff_plan = plan._replace(solver=stiff, patience=patience)
        leg = _after(stiff_plan, last, change_solver(stiff_plan, last.run))
        run = _marked(change_solver(plan, leg.run), is_stiff=~leg.wants_other_solver)
        return cast_like(leg._replace(run=run), last)

    def next_round(old: _Round) -> _Round:
        leg = _after(plan._replace(patience=old.patience), old.leg, old.leg.run)
        patience = PATIENCE_GROWTH * old.patience
        spell = lambda: stiff_spell(leg, patience)
        return _Round(update_if(leg.wants_other_solver, spell, leg), patience)

    assert plan.patience is not None
    blank = zeros_like(jax.eval_shape(lambda: advance(plan, run, None)))
    first = blank._replace(
        run=_marked(run, is_stiff=jnp.bool_(False)), wants_other_solver=jnp.bool_(True)
    )
    goes_on = lambda carry: carry.leg.wants_other_solver
    return jax.lax.while_loop(goes_on, next_round, _Round(first, plan.patience)).leg


def _in_one_leg(
    plan: FlowPlan,
    origin: Origin,
    checks: Sequence[Check],
    stiff: AbstractSolver | None,
) -> Leg:
    run = open_run(plan, origin, checks)
    leg = advance(plan, run, None) if stiff is None else _alternate(plan, stiff, run)
    frozen = without_derivatives((plan, leg.run))
    confirm = lambda: has_regrown(*frozen)
    has_failed = update_if(leg.may_have_regrown, confirm, np.False_)
    t = leg.run.flight.state.t
    return leg._replace(outcome=with_regrowth(leg.outcome, t, has_failed))


@jax.custom_jvp
def _one_if_differentiated(arrays: list[Array]) -> Scalar:
    """Unlike a test for tracers, this sees a derivative from outside a `jit` too."""
    return jnp.float32(0)


_one_if_differentiated.defjvp(lambda *_: (jnp.float32(1), jnp.float32(0)))

_with_own_derivative = eqx.filter_custom_jvp(_in_one_leg)


@_with_own_derivative.def_jvp
def _(primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]) -> tuple[Leg, Leg]:
    """JAX calls this only to differentiate, so no other run pays for the tangent."""
    plan, setup = primals[0], tangents[0].setup
    is_varied = lambda _, tangent: tangent is not None
    field = (plan.setup.flow, plan.setup.problem)
    varied = jax.tree.map(is_varied, field, (setup.flow, setup.problem))
    floats = list(filter(eqx.is_inexact_array, jax.tree.leaves(primals)))
    is_second = _one_if_differentiated(floats) > 0

    def run(plan: FlowPlan, origin: Origin, checks: Sequence[Check], _: object) -> Leg:
        plan = plan._replace(
            varied=varied, is_second_derivative=is_second, patience=None, may_yield=None
        )
        return _in_one_leg(plan, origin, checks, stiff=None)

    return eqx.filter_jvp(run, primals, tangents)


class Whole(NamedTuple):
    result: FlowResult
    stiff: AbstractSolver | None  # The solver that it may have changed to.
    # A member of a sweep may have given up, for one of these two reasons.
    wants_stiff_solver: Flag
    has_yielded: Flag


def run_whole(plan: FlowPlan, origin: Origin, checks: Sequence[Check]) -> Whole:
    stiff = stiff_choice(plan, origin).solver if plan.alternates else None
    leg = _with_own_derivative(plan, origin, checks, stiff)
    return Whole(result_of(plan, leg), stiff, leg.wants_other_solver, leg.pause.is_due)
