"""What an Optax update is given, as a method's parameters, gradient and problem."""

import inspect
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from .._core.errors import enforce
from .._core.faults import Fault, first_fault
from .._core.inputs import COMPLEX_PARAMETERS
from .._core.loops import update_if
from .._core.tracing import is_traced
from .._core.tree import cast_like, norm, scatter_like, subtract, without_derivatives
from .._core.types import Model, Params, Scalar
from .._problem.base import AbstractProblem
from .._problem.memo import Memoized
from .._problem.objective import Objective

# `grads` count as changed if they differ from the loss's gradient by this share, and by
# more than that does when w moves by so many roundings.
_CHANGED = 0.05
_ROUNDINGS = 30

_GRADS_CHANGED = Fault(
    "This method takes gradients from `value_fn`, and `grads` is not the gradient of "
    "that. So a transformation before it in a chain would miss some or all of them. "
    "Put weight decay into the loss and clip after it, or use a method that needs only "
    "`grads`, such as `nesterov(sequence='lookahead')`."
)


def parameters_of(params: Model) -> tuple[Params, Model]:
    """Float arrays and, outside an Equinox module, Python floats; and the rest."""
    is_module = lambda x: isinstance(x, eqx.Module)
    as_array = lambda x: jnp.asarray(x, float) if type(x) is float else x
    params = jax.tree.map(as_array, params, is_leaf=is_module)
    w, fixed = eqx.partition(params, eqx.is_inexact_array)
    if any(map(jnp.iscomplexobj, jax.tree.leaves(w))):
        raise TypeError(COMPLEX_PARAMETERS)
    return w, fixed


def _is_none(x: object) -> bool:
    return x is None


def gradients_for(grads: PyTree, w: Params, fixed: Model) -> Params:
    """The gradients of the parameters alone. One of None stands for zero."""

    def gradient(x: PyTree, other: PyTree, g: PyTree) -> PyTree:
        if x is not None:
            return jnp.zeros_like(x) if g is None else g
        if eqx.is_array_like(other) and eqx.is_inexact_array(g):
            raise TypeError(
                "A whole number among the parameters has a gradient. Make it a float, "
                "or give it a gradient of None."
            )
        return None

    return jax.tree.map(gradient, w, fixed, grads, is_leaf=_is_none)


def updates_for(change: Params, grads: PyTree) -> PyTree:
    """The change in the structure of `grads`, with zeros for whole numbers."""

    def update(x: PyTree, g: PyTree) -> PyTree:
        if g is None:
            return None
        return jnp.zeros(jnp.shape(g), "int32") if x is None else x

    return jax.tree.map(update, change, grads, is_leaf=_is_none)


def _keywords(
    value_fn: Callable[..., Scalar], given: dict[str, PyTree]
) -> dict[str, PyTree]:
    """Those that it names, or all if it takes any. `value` and `grad` are Optax's."""
    parameters = inspect.signature(value_fn).parameters
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    names = given.keys() if takes_any else given.keys() & parameters.keys()
    return {name: given[name] for name in names - {"value", "grad"}}


class OptaxProblem(AbstractProblem):
    """The loss `value_fn` of one update, which notes whether its gradient was taken."""

    is_objective = True

    def __init__(
        self,
        label: str,
        value_fn: Callable[..., Scalar] | None,
        extra_args: dict[str, PyTree],
        like: Params,
        fixed: Model,
    ):
        self._label = label
        self._value_fn = value_fn
        self._keywords = _keywords(value_fn, extra_args) if value_fn else {}
        self._like = like
        self._fixed = fixed
        self._gave_gradient = False

    def _loss(self, w: Params) -> Scalar:
        if self._value_fn is None:
            raise TypeError(
                f"{self._label} evaluates the loss away from the stored parameters, "
                "so it needs `update(grads, state, params, value_fn=loss)`, and no "
                "wrapper that drops that, such as `optax.MultiSteps`. Nesterov "
                "needs only `grads` with `sequence='lookahead'`."
            )
        model = eqx.combine(cast_like(w, self._like), self._fixed)
        return self._value_fn(model, **self._keywords)

    def value(self, w: Params) -> Scalar:
        return Objective(self._loss).value(w)

    def gradient(self, w: Params) -> Params:
        self._gave_gradient = True
        return Objective(self._loss).gradient(w)

    def given(self, w: Params, g: Params) -> Memoized:
        """It, with g as its gradient at w."""
        return Memoized(self, (w, g))

    def _noise(self, w: Params, true: Params) -> Scalar:
        """How much the gradient changes when w moves by a few roundings."""

        def wobbled(x: jax.Array, noise: jax.Array, like: jax.Array) -> jax.Array:
            return x * (1 + _ROUNDINGS * float(jnp.finfo(like.dtype).eps) * noise)

        nearby = self.gradient(jax.tree.map(wobbled, w, scatter_like(w), self._like))
        return jax.lax.stop_gradient(norm(subtract(nearby, true)))

    def checked(self, change: Params, w: Params, g: Params) -> Params:
        """The change, unless it mixes gradients that were transformed with plain ones.

        That takes the gradient at w again, which the compiler shares with the caller's.
        """
        if not self._gave_gradient:
            return change
        w, g = without_derivatives((w, g))
        true = jax.lax.stop_gradient(self.gradient(w))
        excess = norm(subtract(g, true)) - _CHANGED * norm(true)
        is_above_noise = lambda: excess > self._noise(w, true)
        if is_traced(excess):
            has_failed = update_if(excess > 0, is_above_noise, jnp.bool_(False))
        else:  # A branch would be compiled anew at each call.
            has_failed = bool(excess > 0) and is_above_noise()
        return enforce(
            first_fault([_GRADS_CHANGED.when(has_failed)], jnp.zeros(())), True, change
        )
