"""Run on arrays whose sharding is part of their type."""

import itertools
from collections import defaultdict
from collections.abc import Callable

import jax
from jax.sharding import PartitionSpec, auto_axes, use_abstract_mesh
from jaxtyping import Array, PyTree

from .tracing import is_traced


def may_be_sharded(tree: PyTree[Array]) -> bool:
    """Whether any array lies on several devices. Under `jit` that is not yet known."""
    if jax.device_count() == 1:
        return False
    arrays = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]
    return is_traced(arrays) or any(len(x.devices()) > 1 for x in arrays)


def _specs_like(states: PyTree[Array], results: PyTree) -> PyTree[PartitionSpec]:
    """Shard each result as the state's array of its shape is, rows of them too.

    Both hold whole copies of a model in order, so equal shapes take turns.
    """
    given = defaultdict(list)
    for leaf in jax.tree.leaves(states):
        given[leaf.shape].append(jax.typeof(leaf).sharding.spec)
    turns = {
        shape: itertools.cycle(specs)
        for shape, specs in given.items()
        if any(map(any, specs))
    }

    def spec(result: jax.ShapeDtypeStruct) -> PartitionSpec:
        if result.shape in turns:
            return next(turns[result.shape])
        if result.shape[1:] in turns:
            return PartitionSpec(None, *next(turns[result.shape[1:]]))
        return PartitionSpec()

    return jax.tree.map(spec, results)


def call_with_automatic_sharding(
    function: Callable[[PyTree[Array], PyTree[Array]], PyTree[Array]],
    data: PyTree[Array],
    states: PyTree[Array],
) -> PyTree[Array]:
    """Let the compiler place a driver's buffers, which are typed as unsharded."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves((data, states)))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(data, states)
    with use_abstract_mesh(mesh):
        replicated = auto_axes(function, out_sharding=PartitionSpec())
        specs = _specs_like(states, jax.eval_shape(replicated, data, states))
        placed: Callable[..., PyTree] = auto_axes(function, out_sharding=specs)
        return placed(data, states)
