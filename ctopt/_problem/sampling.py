"""Which rows make up batch number k, in O(batch) work and with no state.

A permutation of n rows is Hoang, Morris and Rogaway's swap-or-not shuffle, which gives
any one place without the others. The random bits are a hash of the seed and k, since a
call of JAX's generator costs more on a CPU than a small step does.
"""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree, UInt32

from .._core.keys import is_key
from .._core.loops import update_if
from .._core.types import Count, CountLike

type Sampling = Literal["subset", "replace", "shuffle"]
type Seed = UInt32[Array, "2"]
type _Words = UInt32[Array, "..."]

# Each round halves the chance that two rows still keep their distance.
_ROUNDS = 24
# Those of Wellons's hash "lowbias32", and 2³² over the golden ratio.
_MULTIPLIERS = np.uint32([0x7FEB352D, 0x846CA68B])
_STRIDE = np.uint32(0x9E3779B9)


class Noise(NamedTuple):
    """What a run on minibatches holds beside its position."""

    seed: Seed
    model_state: PyTree[Array] = None


def seed_for_batches(key: object) -> Seed:
    if key is None:
        raise TypeError(
            "A `Minibatch` is random, so give a key: `key=jax.random.key(0)`."
        )
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(
            f"`key` must be made by `jax.random.key(seed)`, not be {key!r}."
        )
    if key.shape != (() if is_key(key) else (2,)):
        raise ValueError(
            f"`key` must be one random key, but its shape is {key.shape}. For many "
            "runs, use `ctopt.sweep` over the keys."
        )
    return jax.random.bits(key, (2,), "uint32")


def _mix(x: _Words) -> _Words:
    x = (x ^ (x >> 16)) * _MULTIPLIERS[0]
    x = (x ^ (x >> 15)) * _MULTIPLIERS[1]
    return x ^ (x >> 16)


def _branch(pair: tuple[_Words, _Words], number: CountLike) -> tuple[_Words, _Words]:
    """Two new words for each number."""
    first = _mix(pair[0] + _STRIDE * jnp.asarray(number, "uint32")) ^ pair[1]
    second = _mix(_mix(first) + pair[0])
    return _mix(first + second), second


def branch(seed: Seed, number: CountLike) -> Seed:
    """A seed that is independent of this one, and of those for other numbers."""
    return jnp.stack(_branch((seed[0], seed[1]), number))


def as_key(seed: Seed) -> Array:
    return jax.random.wrap_key_data(seed, impl="threefry2x32")


def _below(pair: tuple[_Words, _Words], n: int) -> _Words:
    """A uniform number below n. One word alone would favour the low ones."""
    bound = np.uint32(n)
    return (pair[0] % bound + pair[1] % bound) % bound


def _permuted(places: _Words, pair: tuple[_Words, _Words], n: int) -> _Words:
    def swap_or_not(x: _Words, secrets: tuple[_Words, _Words]) -> tuple[_Words, None]:
        total, salt = secrets
        partner = jnp.where(total >= x, total - x, total + np.uint32(n) - x)
        swaps = _mix(jnp.maximum(x, partner) ^ salt) >> 31 == 1
        return jnp.where(swaps, partner, x), None

    words = jax.vmap(lambda number: _branch(pair, number))(jnp.arange(_ROUNDS))
    rows, _ = jax.lax.scan(swap_or_not, places, (_below(words, n), _mix(words[1])))
    return rows


def _epoch_and_place(k: Count, n: int, size: int) -> tuple[Count, Count]:
    """divmod(k·size, n), whose product need not fit into 32 bits."""
    laps, rest = jnp.divmod(k, n)
    guess = (rest.astype("float32") * (size / n)).astype("int32")
    # Both products may wrap around, but their difference is small.
    correction, place = jnp.divmod(rest * size - guess * n, n)
    return laps * size + guess + correction, place


def in_random_order(
    places: Int[Array, " size"], seed: Seed, n: int
) -> Int[Array, " size"]:
    """The rows at these places, in one order of all n."""
    return _permuted(places.astype("uint32"), (seed[0], seed[1]), n).astype("int32")


def rows_of_batch(
    sampling: Sampling, seed: Seed, k: CountLike, n: int, size: int
) -> Int[Array, " size"]:
    k = jnp.asarray(k, "int32")
    pair = (seed[0], seed[1])
    places = jnp.arange(size, dtype="int32")
    if sampling == "replace" or (sampling == "subset" and size == 1):
        return _below(_branch(_branch(pair, k), places), n).astype("int32")
    order = lambda number, places: in_random_order(places, branch(seed, number), n)
    if sampling == "subset":
        return order(k, places)
    epoch, first = _epoch_and_place(k, n, size)
    places += first
    rows = order(epoch, places % n)
    if n % size == 0:
        return rows
    # The batch that ends an epoch is filled up from the next.
    filled = lambda: jnp.where(places < n, rows, order(epoch + 1, places % n))
    return update_if(places[-1] >= n, filled, rows)
