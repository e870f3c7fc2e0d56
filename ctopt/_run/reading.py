"""Work out values, velocities and the like from a run's rows, batched or not."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import equinox as eqx
import jax
from jaxtyping import Array, PyTree

from .._core.compile import compiled
from .._core.program import calls_host
from .._core.tracing import is_traced
from .._core.tree import block_size, norm, row
from .._core.types import Rows, Scalar, Y
from .setup import Setup

type Quantity = Literal["ws", "vs", "values", "gradient_norms"]

# A smaller array is cheap to copy for each member of a batch.
_LARGEST_COPIED = 16


@dataclasses.dataclass(frozen=True, eq=False)
class _Shared:
    """Hides constant data from `vmap`, which would copy it for each member."""

    array: Array

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Shared) and other.array is self.array

    def __hash__(self) -> int:
        return id(self.array)


def _is_shared(leaf: object) -> bool:
    return isinstance(leaf, _Shared)


def shared[Tree](tree: Tree) -> Tree:
    is_data = lambda x: (
        eqx.is_array(x) and x.size > _LARGEST_COPIED and not is_traced(x)
    )
    return jax.tree.map(lambda x: _Shared(x) if is_data(x) else x, tree)


def unshared[Tree](tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x.array if _is_shared(x) else x, tree)


def _read_row(
    setup: Setup, quantity: Quantity, clock: Scalar, y: Y, model_state: PyTree[Array]
) -> PyTree[Array]:
    flow, problem = setup.flow, setup.problem.with_state(model_state)
    readers = {
        "ws": lambda: flow.position(y),
        "vs": lambda: flow.velocity(clock, y, problem),
        "values": lambda: problem.value(flow.position(y)),
        "gradient_norms": lambda: norm(problem.gradient(flow.position(y))),
    }
    return readers[quantity]()


@compiled
def _for_each_member(
    function: Callable[..., PyTree],
    axes: int,
    data: PyTree,
    own: PyTree,
    *arguments: PyTree,
) -> PyTree:
    def of_member(own: PyTree, *arguments: PyTree) -> PyTree:
        return function(eqx.combine(own, data), *arguments)

    for _ in range(axes):
        of_member = eqx.filter_vmap(of_member)
    return of_member(own, *arguments)


def for_each_member(
    function: Callable[..., PyTree], axes: int, parts: PyTree, *arguments: PyTree
) -> PyTree:
    """`function(parts, *arguments)`, behind so many axes of a batch.

    The parts are those of a run's definition, in which members may share data.
    """
    data, own = eqx.partition(parts, _is_shared)
    return _for_each_member(function, axes, unshared(data), own, *arguments)


def _read(
    parts: tuple[Setup, Quantity], clocks: Array, ys: Rows, model_states: Rows
) -> Rows:
    setup, quantity = parts
    read = functools.partial(_read_row, setup, quantity)
    if clocks.ndim == 0:
        return read(clocks, ys, model_states)
    # One row of a run on a data set fills the memory that is meant for it.
    is_alone = calls_host(setup) or setup.problem.data_set is not None
    size = None if is_alone else block_size(row(ys, 0))
    rows = (clocks, ys, model_states)
    return jax.lax.map(lambda one: read(*one), rows, batch_size=size)


def read(
    quantity: Quantity,
    setup: Setup,
    clocks: Array,
    ys: Rows,
    axes: int,
    model_states: Rows = None,
) -> Rows:
    """The quantity at one state or at rows of them, behind so many axes of a batch."""
    parts = (Setup(setup.flow, setup.problem), quantity)
    return for_each_member(_read, axes, parts, clocks, ys, model_states)
