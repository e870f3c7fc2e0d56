"""Random keys as plain arrays, which can be stored."""

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _PlainKey:
    data: Array
    impl: Hashable = dataclasses.field(metadata={"static": True})


def is_key(array: Array | np.ndarray) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def with_plain_keys(tree: PyTree[Array]) -> PyTree[Array]:
    plain = lambda key: _PlainKey(jax.random.key_data(key), jax.random.key_impl(key))
    return jax.tree.map(lambda x: plain(x) if is_key(x) else x, tree)


def with_typed_keys(tree: PyTree[Array]) -> PyTree[Array]:
    is_plain = lambda x: isinstance(x, _PlainKey)
    typed = lambda key: jax.random.wrap_key_data(key.data, impl=key.impl)
    return jax.tree.map(
        lambda x: typed(x) if is_plain(x) else x, tree, is_leaf=is_plain
    )
