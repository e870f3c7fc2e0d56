"""The NumPy arrays that a traced function read, as they are now.

Without x64, JAX narrows a float64 array once. It then hands out that copy for as long
as anything holds it, such as a jitted function, whatever happens to the array. So a
copy that outlives our trace may be stale, and is made again from its array.
"""

import gc
import weakref
from collections.abc import Iterator

import jax
import numpy as np
from jax.extend.core import Literal
from jaxtyping import ArrayLike

# By the id of the copy, since the search for one takes some 15 ms.
_originals = weakref.WeakValueDictionary[int, np.ndarray]()


def _is_copy_of(copy: np.ndarray, array: object) -> bool:
    if not isinstance(array, np.ndarray) or array is copy or array.shape != copy.shape:
        return False
    jaxpr = jax.make_jaxpr(lambda: array)()
    (result,) = jaxpr.outvars
    return copy is (result.val if isinstance(result, Literal) else jaxpr.consts[0])


def _candidates(copy: np.ndarray) -> Iterator[object]:
    yield _originals.get(id(copy))
    # JAX watches its copies and their arrays by weak references with one callback.
    callbacks = [ref.__callback__ for ref in weakref.getweakrefs(copy)]
    callbacks = [callback for callback in callbacks if callback is not None]
    for holder in gc.get_referrers(*callbacks) if callbacks else ():
        if type(holder) is weakref.ref:
            yield holder()


def as_it_is_now(copy: np.ndarray) -> np.ndarray:
    """A new array with the present values of the one that JAX made `copy` from."""
    is_view = copy.base is not None and weakref.getweakrefcount(copy.base) > 0
    for candidate in () if is_view else _candidates(copy):
        if isinstance(candidate, np.ndarray) and _is_copy_of(copy, candidate):
            _originals[id(copy)] = candidate
            return np.array(candidate, copy.dtype)
    return np.array(copy)


def take(holder: list[ArrayLike], index: int) -> None:
    """Swap JAX's array at this place for one of our own, with the present values."""
    watch = weakref.ref(holder[index])
    holder[index] = np.array(holder[index])
    if (held_elsewhere := watch()) is not None:
        holder[index] = as_it_is_now(held_elsewhere)  # pyright: ignore[reportArgumentType]
