"""Whether JAX is tracing. Only the boundary asks."""

import jax
import numpy as np
from jax.core import Tracer, eval_context
from jax.extend.core import get_opaque_trace_state
from jax.interpreters.ad import JVPTracer
from jaxtyping import PyTree

with eval_context():
    _TOP_LEVEL = get_opaque_trace_state()


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def _derivatives(leaf: object) -> list[Tracer]:
    """A tracer for each derivative that is being taken of it."""
    if not isinstance(leaf, Tracer):
        return []
    # One transformation's tracer holds that of the next one out.
    if hasattr(leaf, "primal"):
        return [leaf, *_derivatives(leaf.primal)]
    return _derivatives(getattr(leaf, "val", None))


def is_past_one_gradient(tree: PyTree) -> bool:
    """Whether forward mode or a second derivative is at work, with no `jit` between."""
    return any(
        len(tracers) > 1 or any(isinstance(x, JVPTracer) for x in tracers)
        for tracers in map(_derivatives, jax.tree.leaves(tree))
    )


def is_transformed(inputs: PyTree) -> bool:
    """Whether results will be traced: inside `jit`, even those of constants are."""
    if get_opaque_trace_state() == _TOP_LEVEL:
        return False
    return is_traced(inputs) or is_traced(jax.lax.neg(np.int32(0)))
