"""Compiled code, in a bounded cache that keeps none of the users' data."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import NamedTuple, cast

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import Array, PyTree

from .sharding import call_with_automatic_sharding
from .tracing import is_transformed

# A run takes about three entries: its driver, its gradient and its readers.
CACHE_SIZE = 256

ARRAY_TYPES = (jax.Array, np.ndarray, np.generic)


class Uncompiled:
    """A leaf that compiled code never sees, so that no cache keeps it alive.

    All are equal, so that it does not tell the structures of two pytrees apart.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Uncompiled)

    def __hash__(self) -> int:
        return 0


class Skeleton(NamedTuple):
    """All of a pytree but its arrays."""

    structure: PyTreeDef  # pyright: ignore[reportInvalidTypeForm]
    leaves: tuple[Hashable, ...]  # None in the place of each array.

    def fill(self, arrays: list[Array]) -> PyTree:
        remaining = iter(arrays)
        leaves = [next(remaining) if leaf is None else leaf for leaf in self.leaves]
        return self.structure.unflatten(leaves)


_LEFT_OUT = Uncompiled()


def split(tree: PyTree, *, for_cache: bool = False) -> tuple[list[Array], Skeleton]:
    """A tree's arrays, and all else about it."""
    leaves, structure = jax.tree.flatten(tree)
    arrays = []
    others = []
    for leaf in leaves:
        if isinstance(leaf, ARRAY_TYPES):
            arrays.append(leaf)
            others.append(None)
        elif for_cache and isinstance(leaf, Uncompiled):
            others.append(_LEFT_OUT)
        else:
            others.append(leaf)
    return arrays, Skeleton(structure, tuple(others))


def signature(tree: PyTree) -> Hashable:
    """What code is compiled for: everything but the arrays' values."""
    arrays, skeleton = split(tree, for_cache=True)
    return skeleton, tuple((array.shape, array.dtype) for array in arrays)


@dataclasses.dataclass
class _Entry:
    functions: dict[Hashable, Callable[..., PyTree]]
    notes: dict[Hashable, list[float]]
    memory: dict[Hashable, PyTree]


@functools.lru_cache(CACHE_SIZE)
def _entry(skeleton: Skeleton, shapes: tuple[tuple[int, ...], ...]) -> _Entry:
    return _Entry(functions={}, notes=defaultdict(list), memory={})


def _jit(
    function: Callable[..., PyTree], skeleton: Skeleton, donate_last: bool
) -> Callable[..., PyTree]:
    def on_arrays(arrays: list[Array], states: tuple[PyTree, ...]) -> PyTree:
        return function(skeleton.fill(arrays), *states)

    def run(arrays: list[Array], states: tuple[PyTree, ...], last: tuple) -> PyTree:
        return call_with_automatic_sharding(on_arrays, arrays, states + last)

    run.__name__ = function.__name__
    return jax.jit(run, donate_argnums=2 if donate_last else ())


class Compiler[Plan]:
    """Runs functions of one plan, compiled for all that is not an array in it.

    It takes the plan apart once, as that takes as long as a small run does.
    """

    def __init__(self, plan: Plan, like: PyTree[Array] = None):
        """`like` has the shapes of the states, so that each size has its own entry."""
        self._arrays, self._skeleton = split(plan, for_cache=True)
        shapes = tuple([array.shape for array in self._arrays + jax.tree.leaves(like)])
        self._entry = _entry(self._skeleton, shapes)

    def call[Result](
        self,
        function: Callable[..., Result],
        *states: PyTree,
        donate_last: bool = False,
    ) -> Result:
        """`function(plan, *states)`. The states and the result hold only arrays."""
        key = (function, donate_last)
        if key not in self._entry.functions:
            self._entry.functions[key] = _jit(function, self._skeleton, donate_last)
        return self._entry.functions[key](self._arrays, states[:-1], states[-1:])

    def is_transformed(self, *states: PyTree) -> bool:
        return is_transformed((self._arrays, states))

    def remembered[Result](self, topic: Hashable, make: Callable[[], Result]) -> Result:
        """What `make` gave at the first call of this code. It holds no user's data."""
        if topic not in self._entry.memory:
            self._entry.memory[topic] = make()
        return self._entry.memory[topic]

    def notes(self, topic: Hashable) -> list[float]:
        """Timings that earlier calls of the same compiled code left behind."""
        return self._entry.notes[topic]


def compiled[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Compile for any positional arguments. The result holds only arrays."""

    def on_tuple(arguments: tuple[PyTree, ...]) -> Result:
        return function(*arguments)  # pyright: ignore[reportCallIssue]

    on_tuple.__name__ = function.__name__

    @functools.wraps(function)
    def call(*arguments: PyTree) -> Result:
        return Compiler(arguments).call(on_tuple)

    return cast(Callable[Arguments, Result], call)
