"""See through `stop_gradient` in a field.

In an objective it says which gradient is meant, as in temporal-difference learning.
Once that gradient is taken, the field depends on the stopped value as on any other. So
its Jacobian, and the derivative of its path, must not stop there.
"""

import itertools
from collections.abc import Callable

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var, primitives

from .equations import all_equations, apply, interpret
from .types import Params

# JAX's softmax and logsumexp stop at a shift that has no effect on their value.
_STOPS_IN_VAIN = ("softmax", "logsumexp")


def is_stop(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "stop_gradient":
        return False
    frames = equation.source_info.traceback.frames  # pyright: ignore[reportOptionalMemberAccess]
    names = [frame.function_name for frame in frames]
    return not any(
        name == "stop_gradient" and caller.endswith(_STOPS_IN_VAIN)
        for name, caller in itertools.pairwise(names)
    )


def _inside(parameter: object) -> object:
    is_function = isinstance(parameter, Jaxpr)
    return without_stops(parameter) if is_function else parameter


def without_stops(jaxpr: Jaxpr) -> Jaxpr:
    """A stop at a value that does not depend on the arguments is kept."""
    moving = set(jaxpr.invars)
    equations = []
    for equation in jaxpr.eqns:
        if any(isinstance(x, Var) and x in moving for x in equation.invars):
            moving.update(equation.outvars)
            if is_stop(equation):
                equation = equation.replace(primitive=primitives.copy_p)
            elif any(map(is_stop, all_equations([equation]))):
                equation = equation.replace(
                    params=jax.tree.map(_inside, equation.params)
                )
        equations.append(equation)
    return jaxpr.replace(eqns=equations)


def field_at(field: Callable[[Params], Params], w: Params) -> Params:
    """`field(w)`, with a derivative that passes through its stops."""
    jaxpr, like = jax.make_jaxpr(field, return_shape=True)(w)
    leaves = interpret(without_stops(jaxpr), jax.tree.leaves(w), apply)
    return jax.tree.structure(like).unflatten(leaves)
