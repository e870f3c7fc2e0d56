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


def _is_in_forward_mode(leaf: object) -> bool:
    if not isinstance(leaf, Tracer):
        return False
    # One transformation's tracer holds that of the next one out.
    inner = getattr(leaf, "primal", None), getattr(leaf, "val", None)
    return isinstance(leaf, JVPTracer) or any(map(_is_in_forward_mode, inner))


def is_in_forward_mode(tree: PyTree) -> bool:
    """Whether `jvp`, `jacfwd` or `hessian` is at work, with no `jit` in between."""
    return any(map(_is_in_forward_mode, jax.tree.leaves(tree)))


def is_transformed(inputs: PyTree) -> bool:
    """Whether results will be traced: inside `jit`, even those of constants are."""
    if get_opaque_trace_state() == _TOP_LEVEL:
        return False
    return is_traced(inputs) or is_traced(jax.lax.neg(np.int32(0)))
