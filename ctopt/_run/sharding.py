"""Run Diffrax on arrays whose sharding is part of their type."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec, auto_axes, use_abstract_mesh
from jaxtyping import Array, PyTree

from .._compile import join, split


def with_automatic_sharding(
    fn: Callable[..., dict[str, Any]], w0: PyTree[Array], saves_states: bool
) -> Callable[..., dict[str, Any]]:
    """Diffrax's buffers are typed as unsharded, so let the compiler place them.

    The states that come back are sharded like w0.
    """
    shardings = [jax.typeof(leaf).sharding for leaf in jax.tree.leaves(w0)]
    mesh = next((s.mesh for s in shardings if s.mesh.explicit_axes), None)
    if mesh is None:
        return fn

    def like_w0(state: PyTree, *leading: None) -> PyTree:
        specs = itertools.cycle(PartitionSpec(*leading, *s.spec) for s in shardings)
        return jax.tree.map(lambda _: next(specs), state)

    def run(*arguments: Any) -> dict[str, Any]:
        arrays, static = split(arguments)
        call = lambda arrays: fn(*join(arrays, static))
        with use_abstract_mesh(mesh):
            probe = auto_axes(call, out_sharding=PartitionSpec())
            specs = jax.tree.map(
                lambda _: PartitionSpec(), jax.eval_shape(probe, arrays)
            )
            specs["_last"] = like_w0(specs["_last"])
            if saves_states:
                specs["_rows"] = like_w0(specs["_rows"], None)
            return auto_axes(call, out_sharding=specs)(arrays)

    return run
