"""Vector arithmetic on pytrees of arrays."""

import functools
import operator
from contextlib import AbstractContextManager, nullcontext

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, PyTree

from .sharding import may_be_sharded
from .threads import is_on_cpu
from .types import CountLike, Flag, FlagLike, Rows, Scalar, ScalarLike

_GOLDEN_RATIO = 0.618034
_NUMBERS_A_BLOCK = 2**20
_LARGEST_BLOCK = 32
# With more, code that is written out for each leaf takes too long to compile.
FEW_LEAVES = 4


def dtype_of(tree: PyTree[ArrayLike]) -> np.dtype:
    """The dtype for times and coefficients that go with `tree`: float32 or wider."""
    dtypes = {jnp.result_type(leaf) for leaf in jax.tree.leaves(tree)}
    return max([np.dtype("float32"), *dtypes], key=lambda dtype: dtype.itemsize)


def size_of(tree: PyTree[Array]) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def block_size(tree: PyTree[Array]) -> int:
    """On how many such points to run a user's function at once, in little memory."""
    return int(np.clip(_NUMBERS_A_BLOCK // size_of(tree), 1, _LARGEST_BLOCK))


def bytes_of(tree: PyTree[Array]) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def shapes_of(tree: PyTree[Array]) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in jax.tree.leaves(tree)]


def full_precision() -> AbstractContextManager[None]:
    """GPUs otherwise multiply float32 matrices with errors near 1e-3.

    A CPU is exact anyway, and asking takes it off its fast kernels.
    """
    if is_on_cpu():
        return nullcontext()
    return jax.default_matmul_precision("highest")


def combine(*pairs: tuple[ScalarLike, PyTree[Array]]) -> PyTree[Array]:
    """The sum of `weight * tree` over the pairs, in the trees' own dtypes."""
    weights, trees = zip(*pairs, strict=True)

    @functools.cache
    def cast(index: int, dtype: np.dtype) -> ScalarLike:
        weight = weights[index]
        # Python's numbers adapt to the leaf; NumPy's would widen it.
        return weight if type(weight) in (int, float) else jnp.asarray(weight, dtype)

    def scale(index: int, leaf: Array) -> ArrayLike:
        is_one = type(weights[index]) is int and weights[index] == 1
        return leaf if is_one else cast(index, leaf.dtype) * leaf

    def total(*leaves: Array) -> ArrayLike:
        return functools.reduce(operator.add, map(scale, range(len(leaves)), leaves))

    return jax.tree.map(total, *trees)


def add(a: PyTree[Array], b: PyTree[Array]) -> PyTree[Array]:
    return jax.tree.map(operator.add, a, b)


def subtract(a: PyTree[Array], b: PyTree[Array]) -> PyTree[Array]:
    return jax.tree.map(operator.sub, a, b)


def dot(a: PyTree[Array], b: PyTree[Array]) -> Scalar:
    dtype = dtype_of(a)
    sums = jax.tree.map(lambda x, y: jnp.sum(x * y, dtype=dtype), a, b)
    return functools.reduce(operator.add, jax.tree.leaves(sums))


def norm(tree: PyTree[Array]) -> Scalar:
    """The Euclidean norm, whose derivative at zero is taken as zero."""
    square = dot(tree, tree)
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


def _few_arrays(tree: PyTree[Array]) -> list[Array]:
    """Its leaves or, if they are many and small, one array of all their entries.

    Each reduction is compiled apart, and on such leaves that outlasts a whole run.
    """
    leaves = jax.tree.leaves(tree)
    is_uniform = len({jnp.result_type(leaf) for leaf in leaves}) == 1
    if len(leaves) <= FEW_LEAVES or not is_uniform:
        return leaves
    if size_of(tree) > _NUMBERS_A_BLOCK or may_be_sharded(leaves):
        return leaves
    return [jnp.concatenate(list(map(jnp.ravel, leaves)))]


def largest(tree: PyTree[Array]) -> Scalar:
    """The largest magnitude of any entry."""
    peaks = (jnp.max(abs(leaf), initial=0) for leaf in _few_arrays(tree))
    return functools.reduce(jnp.maximum, peaks)


def is_finite(tree: PyTree[Array]) -> Flag:
    flags = (jnp.isfinite(leaf).all() for leaf in _few_arrays(tree))
    return functools.reduce(operator.and_, flags, jnp.bool_(True))


def any_entry(flags: PyTree[Bool[Array, "..."]]) -> Flag:
    by_array = map(jnp.any, _few_arrays(flags))
    return functools.reduce(operator.or_, by_array, jnp.bool_(False))


def where[Tree](condition: FlagLike, a: Tree, b: Tree) -> Tree:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)


def zeros_like[Tree](tree: Tree) -> Tree:
    return jax.tree.map(jnp.zeros_like, tree)


def cast_like[Tree](tree: Tree, like: PyTree[ArrayLike]) -> Tree:
    def cast(leaf: ArrayLike, model: ArrayLike) -> ArrayLike:
        dtype = jnp.result_type(model)
        is_right = getattr(leaf, "dtype", None) == dtype
        return leaf if is_right else jnp.asarray(leaf, dtype)

    return jax.tree.map(cast, tree, like)


def cast_floats[Tree](tree: Tree, dtype: np.dtype) -> Tree:
    """The tree with its float arrays in `dtype`, and all else as it is."""
    cast = lambda x: jnp.asarray(x, dtype) if eqx.is_inexact_array(x) else x
    return jax.tree.map(cast, tree)


def row(rows: Rows, index: CountLike | slice) -> PyTree[Array]:
    return jax.tree.map(lambda leaf: leaf[index], rows)


def with_row(rows: Rows, index: CountLike, new: PyTree[Array]) -> Rows:
    # An unsigned index spares the test for a negative one.
    place = jnp.asarray(index, "uint32")
    put = lambda old, new: jax.lax.dynamic_update_index_in_dim(old, new, place, 0)
    return jax.tree.map(put, rows, new)


def with_rows_where(
    rows: Rows, flags: Bool[Array, " rows"], new: PyTree[Array]
) -> Rows:
    return jax.vmap(where, in_axes=(0, None, 0))(flags, new, rows)


def repeated(tree: PyTree[Array], count: int) -> Rows:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), tree)


def scatter_like[Tree](tree: Tree) -> Tree:
    """A fixed direction that is unlikely to be orthogonal to any eigenvector."""

    def scatter(index: int, leaf: Array) -> Array:
        counts = jnp.arange(1, leaf.size + 1, dtype="float32")
        phases = (counts * _GOLDEN_RATIO + index / 7) % 1
        return jnp.sin(1e3 * phases).reshape(leaf.shape).astype(leaf.dtype)

    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten([scatter(*pair) for pair in enumerate(leaves)])


def without_derivatives[Tree](tree: Tree) -> Tree:
    """`stop_gradient`, for a tree that may hold more than arrays."""
    stop = lambda x: jax.lax.stop_gradient(x) if isinstance(x, jax.Array) else x
    return jax.tree.map(stop, tree)


def valued_at(x: Array, value: Array) -> Array:
    """`value`, with the derivative of x, which is the same but for rounding."""
    return jax.lax.stop_gradient(value) + (x - jax.lax.stop_gradient(x))
