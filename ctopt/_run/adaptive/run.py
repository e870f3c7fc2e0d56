"""Run a flow: from the host in legs, or whole under a transformation."""

from collections.abc import Sequence
from typing import NamedTuple

import diffrax
import jax

from ..._core.compile import Compiler
from ..._core.faults import Check
from ..._core.inputs import as_array
from ..._core.legs import ProgressBar
from ..._core.sharding import may_be_sharded
from ..._core.tracing import is_past_one_gradient, is_transformed
from ..._core.tree import size_of
from ..._core.types import Y
from ..._solver.adapt import for_adaptive_steps
from ..deferral import current_deferral
from ..step.halts import PATIENCE
from .default_solvers import first_choice
from .legs import run_from_host
from .opening import Origin, values_of
from .result import FlowResult
from .segment import FlowPlan
from .whole import Whole, run_whole

# Larger leaves are not copied into one array, as their runs outlast their compilation.
_LARGEST_MEAN_LEAF = 2**16


class FlowRun(NamedTuple):
    result: FlowResult
    default_solvers: str  # The names of those that were used,
    stiff_solver: str = ""  # and of one that the compiled code may have changed to.


def _may_flatten(plan: FlowPlan, like: Y) -> bool:
    assert plan.solver is not None
    is_taken = for_adaptive_steps(plan.solver).takes_flat_state
    is_small = size_of(like) <= _LARGEST_MEAN_LEAF * len(jax.tree.leaves(like))
    return is_taken and is_small and not may_be_sharded(like)


def _run_transformed(plan: FlowPlan, origin: Origin, checks: Sequence[Check]) -> Whole:
    if plan.adjoint is None and is_past_one_gradient((plan, origin)):
        # It has both modes, in case a reverse derivative is taken of this one.
        plan = plan._replace(adjoint=diffrax.DirectAdjoint())
    deferral = current_deferral()
    if deferral is None:
        plan = plan._replace(alternates=plan.patience is not None)
    else:
        # Restarts take the members out of step.
        may_yield = deferral.may_yield if plan.restart is None else None
        plan = plan._replace(is_deferred=True, may_yield=may_yield)
    whole = Compiler(plan, values_of(origin)).call(run_whole, origin, checks)
    if deferral is not None:
        deferral.note(is_stiff=whole.wants_stiff_solver, is_slow=whole.has_yielded)
    return whole


def run_flow(
    plan: FlowPlan,
    origin: Origin,
    checks: Sequence[Check] = (),
    progress: bool = False,
) -> FlowRun:
    """Run from a start or a state. A plan without a solver asks for the default."""
    is_whole = is_transformed((plan, origin, checks))
    choices = []
    if plan.solver is None:
        choices.append(first_choice(plan, origin, is_whole))
        solver = choices[0].solver
        may_change = not (is_whole and solver.is_stiff)
        patience = as_array(PATIENCE, origin.t0.dtype) if may_change else None
        plan = plan._replace(solver=solver, patience=patience)
    plan = plan._replace(may_flatten=_may_flatten(plan, values_of(origin)))
    names = lambda: ", ".join(choice.name for choice in choices)
    if is_whole:
        whole = _run_transformed(plan._replace(shows_bar=progress), origin, checks)
        stiff = "" if whole.stiff is None else type(whole.stiff).__name__
        return FlowRun(whole.result, names(), stiff)
    with ProgressBar(progress) as bar:
        return FlowRun(run_from_host(plan, origin, choices, bar), names())
