"""What `Spectral` would cost, in gradients of the problem at hand.

It is a model and no timing, so that a run's numbers don't depend on the machine's load.
"""

from typing import NamedTuple

import jax

from ..._core.compile import split
from ..._core.inputs import as_array
from ..._core.program import abstract
from ..._core.tree import dtype_of, size_of
from ..._core.types import Params, Scalar
from ..._problem.base import AbstractProblem
from ..._solver.spectral import SOLVES_A_STEP

# The time to read a byte, and the least for any gradient, in floating-point operations.
_OPERATIONS_A_BYTE = 4
_LEAST_OPERATIONS = 1e5
# For n unknowns, an eigendecomposition takes this many times n³.
_EIGENDECOMPOSITION = 10


class DenseCost(NamedTuple):
    opening: Scalar  # Of forming the Hessian and decomposing it.
    step: Scalar


def dense_cost(problem: AbstractProblem, w: Params, parts: int) -> DenseCost:
    arrays, skeleton = split(problem, for_cache=True)
    gradient = jax.jit(lambda arrays, w: skeleton.fill(arrays).gradient(w))
    lowered = gradient.lower(*abstract((arrays, w)))
    counts = lowered.cost_analysis() or {}
    operations = counts.get("flops", 0)
    reading = _OPERATIONS_A_BYTE * counts.get("bytes accessed", 0)
    one_gradient = operations + reading + _LEAST_OPERATIONS

    n, dtype = size_of(w), dtype_of(w)
    # The Hessian's columns share their reading of the data.
    opening = 2 * n * operations + _EIGENDECOMPOSITION * n**3
    one_solve = 2 * parts * _OPERATIONS_A_BYTE * dtype.itemsize * n**2
    return DenseCost(
        opening=as_array(opening / one_gradient, dtype),
        step=as_array(SOLVES_A_STEP * (1 + one_solve / one_gradient), dtype),
    )
