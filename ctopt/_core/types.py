"""The vocabulary of ctopt's annotations."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

# Single values inside a run.
type Scalar = Float[Array, ""]
type Count = Int[Array, ""]
type Flag = Bool[Array, ""]

# The same where a Python or NumPy value will do.
type ScalarLike = float | np.floating | np.ndarray | Scalar
type CountLike = int | np.integer | np.ndarray | Count
type FlagLike = bool | np.bool_ | np.ndarray | Flag

# Numbers as users type them: an array, or lists of numbers.
type Numbers = ArrayLike | list | tuple | range

# A start as users give it: numbers, any pytree of them, or an Equinox model.
type Model = PyTree
# The float arrays of a model, which are what moves. A gradient has the same form.
type Params = PyTree[Float[Array, "..."]]
# The state of a flow, such as w or (w, v).
type Y = PyTree[Float[Array, "..."]]
# A pytree whose leaves have one more axis in front, with an entry for each time.
type Rows = PyTree[Array]
# Whatever a solver carries from one step to the next.
type SolverState = PyTree[Array]

# `save(t, w, v)` and `until(t, w, v)`.
type Observer = Callable[[Scalar, Model, Params], PyTree[ArrayLike]]
