"""An Optax optimizer at any count, with its state as a list of moments."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .._core.tree import zeros_like
from .._core.types import Params, Scalar, ScalarLike
from .._method.method import is_counter
from .._recurrence.optax_step import OptaxFactory, as_optax_needs

if TYPE_CHECKING:
    import optax

# The parts of an optimizer's state that hold floats.
type Moments = list[PyTree[Array]]

LATE = 2**30  # A count at which bias corrections have vanished.


def _with(moments: Moments, index: int, moment: PyTree[Array]) -> Moments:
    return [*moments[:index], moment, *moments[index + 1 :]]


def _is_schedule(node: object) -> bool:
    """A schedule's state is a count alone. One beside moments corrects their bias."""
    fields = node if hasattr(node, "_fields") else ()
    return len(fields) == 1 and eqx.is_array(fields[0]) and is_counter(fields[0])  # pyright: ignore[reportArgumentType, reportIndexIssue]


def with_schedules_at(
    state: PyTree[Array], k: Array, like: PyTree[Array]
) -> PyTree[Array]:
    """The state with k as the count of each schedule that `like` has."""
    put = lambda model, node: type(node)(k) if _is_schedule(model) else node
    return jax.tree.map(put, like, state, is_leaf=_is_schedule)


def _past_first_step(
    optimizer: "optax.GradientTransformation", w: Params
) -> PyTree[Array]:
    """The first state, but for any flag that tells of the first step."""
    state = optimizer.init(w)
    is_flag = lambda leaf: jnp.issubdtype(jnp.result_type(leaf), bool)
    if not any(map(is_flag, jax.tree.leaves(state))):
        return state
    _, later = optimizer.update(w, state, w)
    return jax.tree.map(lambda old, new: new if is_flag(old) else old, state, later)


class LateOptimizer:
    """An optimizer at step k of its schedules, with its state as a list of moments.

    Its bias corrections are those of the step `late`.
    """

    def __init__(
        self,
        factory: OptaxFactory,
        step: Scalar,
        w: Params,
        sweeps: int,
        k: Scalar,
        late: ScalarLike = LATE,
    ):
        self._sweeps = sweeps  # One will do unless a moment is fed by a later one.
        self._optimizer = factory(step)
        is_like_w = lambda x: jax.tree.structure(x) == jax.tree.structure(w)
        with as_optax_needs():
            state = _past_first_step(self._optimizer, w)
        found, self._layout = jax.tree.flatten_with_path(state, is_leaf=is_like_w)
        parts = [part for _, part in found]
        is_float = lambda part: all(map(eqx.is_inexact_array, jax.tree.leaves(part)))
        # `optax.inject_hyperparams` keeps numbers in the state that are no memory.
        is_injected = lambda path: jax.tree_util.GetAttrKey("hyperparams") in path
        self._slots = [
            i
            for i, (path, part) in enumerate(found)
            if is_float(part) and not is_injected(path)
        ]
        at_late = lambda x: jnp.asarray(late) if is_counter(x) else x
        state = with_schedules_at(jax.tree.map(at_late, state), k, like=state)
        self._parts = self._layout.flatten_up_to(state)
        self.first = [parts[i] for i in self._slots]
        self._blank = zeros_like(self.first)
        self.anywhere = jax.tree.map(jnp.ones_like, (w, self._blank, w))
        self._decays = self.decays(self.anywhere)

    def decays(self, point: tuple[Params, Moments, Params]) -> Moments:
        """The share of each entry of each moment that one step keeps."""
        g, moments, w = point

        def decay(index: int) -> PyTree[Array]:
            advance = lambda x: self.update(g, _with(moments, index, x), w)[1][index]
            ones = jax.tree.map(jnp.ones_like, moments[index])
            return jax.jvp(advance, (moments[index],), (ones,))[1]

        return list(map(decay, range(len(moments))))

    def update(self, g: Params, moments: Moments, w: Params) -> tuple[Params, Moments]:
        parts = list(self._parts)
        for slot, moment in zip(self._slots, moments, strict=True):
            parts[slot] = moment
        with as_optax_needs():
            change, state = self._optimizer.update(g, self._layout.unflatten(parts), w)
        parts = self._layout.flatten_up_to(state)
        return change, [parts[slot] for slot in self._slots]

    def fixed_point(self, advance: Callable[[Moments], Moments]) -> Moments:
        """Solve s = advance(s), where each moment is an average fed by other ones.

        Unlike a Krylov solve, this is as accurate for small entries as for large.
        """
        moments = self._blank
        for index, decay in self._sweeps * list(enumerate(self._decays)):
            fed = advance(_with(moments, index, self._blank[index]))[index]
            settled = jax.tree.map(lambda x, kept: x / (1 - kept), fed, decay)
            moments = _with(moments, index, settled)
        return moments

    def settle(self, g: Params, w: Params) -> tuple[Params, Moments]:
        """The update and the moments, once it has long seen this gradient alone."""
        moments = self.fixed_point(lambda moments: self.update(g, moments, w)[1])
        change, _ = self.update(g, moments, w)
        return change, moments
