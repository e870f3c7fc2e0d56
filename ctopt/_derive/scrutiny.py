"""Whether a step jumps, or changes with k too abruptly for a flow to follow.

A step's traced program says where it may switch. Numbers then say by how much.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.switches import switch_reader
from .._core.tree import largest
from .._core.types import Flag, Scalar

Vector = Float[Array, " n"]
# From a gradient and a position to how far one step moves.
Move = Callable[[Vector, Vector], Vector]

_SIZES = np.geomspace(1e-12, 1e12, 1000)
_RAY = np.concatenate([-_SIZES[::-1], _SIZES])
_MOST_SWITCHES = 64
_HALVINGS = 100
# A change counts as a jump from this share of the move, and of the position.
_JUMP = 1e-6
_NEGLIGIBLE = 1e-12

_STEPS_SCANNED = 2**18
_LAST_STEP = 2**30
_LATE_SAMPLES = 2**12
# Over half a step, a schedule may bend by this share of its peak.
_SHARPEST_BEND = 2e-3


def _jumps_along(move: Move, ray: Callable[[Scalar], tuple[Vector, Vector]]) -> Flag:
    along = lambda s: move(*ray(s))
    read = switch_reader(along, jnp.ones(()), only_jumps=True)
    if read is None:
        return jnp.bool_(False)
    points = jnp.asarray(_RAY)
    labels = jax.vmap(lambda s: read(s).labels)(points)
    differs = jnp.any(labels[1:] != labels[:-1], axis=1)
    (cells,) = jnp.nonzero(differs, size=_MOST_SWITCHES)

    def halve(_: int, ends: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        low, high = ends
        middle = (low + high) / 2
        is_same = jnp.all(read(middle).labels == read(low).labels)
        return jnp.where(is_same, middle, low), jnp.where(is_same, high, middle)

    def jumps_in(cell: Array) -> Flag:
        low, high = jax.lax.fori_loop(
            0, _HALVINGS, halve, (points[cell], points[cell + 1])
        )
        before, after = along(low), along(high)
        least = _JUMP * abs(before) + _NEGLIGIBLE * largest([before, ray(low)[1]])
        return differs[cell] & jnp.any(abs(after - before) > least)

    return jax.vmap(jumps_in)(cells).any()


def jumps(move: Move, g: Vector, w: Vector) -> Flag:
    """Whether it jumps as the gradient or the position, or one entry, changes size."""
    # The entries that each ray scales: all of them, or one.
    masks = jnp.vstack([jnp.ones_like(g), jnp.eye(len(g))]) > 0

    def jumps_on(mask: Array) -> Flag:
        scaled = lambda x, s: jnp.where(mask, s * x, x)
        in_gradient = _jumps_along(move, lambda s: (scaled(g, s), w))
        return in_gradient | _jumps_along(move, lambda s: (g, scaled(w, s)))

    return jax.vmap(jumps_on)(masks).any()


def scan_schedule(move_at: Callable[[Scalar], Vector]) -> tuple[Flag, Scalar]:
    """Whether a move changes abruptly with k, and the k at which it is largest."""
    early = jnp.arange(0, _STEPS_SCANNED, 0.5)
    moves = jax.vmap(move_at)(early)
    sizes = abs(moves).max(axis=1)
    late = np.geomspace(_STEPS_SCANNED, _LAST_STEP, _LATE_SAMPLES).round()
    late_moves = jax.vmap(jax.vmap(move_at))(
        jnp.asarray(late[:, None] + [-0.5, 0, 0.5])
    )
    bends = [jnp.diff(moves, 2, axis=0), jnp.diff(late_moves, 2, axis=1)]
    is_abrupt = ~(largest(bends) <= _SHARPEST_BEND * sizes.max())
    return is_abrupt, early[sizes.argmax()]
