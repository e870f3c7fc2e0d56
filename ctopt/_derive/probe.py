"""What kind of step a method's code takes.

Its traced program decides whether it has memory or reads k, as no trial could show that
it never does. Trials only add reasons to refuse.
"""

import dataclasses
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

from .._core.equations import inputs_read
from .._core.program import holds_foreign, specialize
from .._core.tree import largest, subtract
from .._core.types import Flag, Scalar, SolverState, Y
from .._method.method import Method, MethodState, is_counter, with_real_count
from .._problem.operator import Operator
from .scrutiny import Vector, jumps, scan_schedule

STEP = np.float64(1e-2)
# A schedule in the time k·step is smooth at a step this short.
SHORT_STEP = 1e-4

_START = (0.3, -0.8, 1.4, 0.5)
_PUSH = (0.7, -1.3, 0.4, -0.9)
# A step that splits its vector takes only some sizes.
_SIZES = (3, 2, 4)
_STEPS_WATCHED = 64
_BARELY_POSITIVE = 1e-40
_SHRINKING = 1e-8
# What rounding alone can leave in each experiment.
_MEMORY_LIMIT = 1e-13
_MEMORY_LIMIT_OF_SCHEDULES = 1e-8  # Dividing a whole count gives a float32.
_JUMP_LIMIT = 1e-12
_RESIDUE_LIMIT = 1e-7


class Findings(NamedTuple):
    size: int  # Of a vector that the step takes.
    has_memory: bool
    reads_count: bool
    is_abrupt: bool  # In k.
    jumps: bool  # In the gradient or the position.
    has_residue: bool  # As the step tends to 0.


def start_and_push(size: int) -> tuple[Vector, Vector]:
    """A position and a gradient to try a step on."""
    return jnp.array(_START[:size]), jnp.array(_PUSH[:size])


def _curved(w: Vector) -> Vector:
    return jnp.sin(w) + jnp.roll(w, 1) / 3 + 0.2


def _start(method: Method, size: int) -> Vector:
    w, _ = start_and_push(size)
    # A flow whose state is not its position may be confined, as to the simplex.
    return w if method.flow.holds_position else abs(w) / abs(w).sum()


def _state_read(method: Method, size: int) -> list[jax.ShapeDtypeStruct]:
    """The leaves of the solver's state on which the next iterate depends."""
    f = Operator(_curved)
    start = lambda: method.start(
        f, jnp.ones(()), jnp.asarray(STEP), _start(method, size)
    )
    state = jax.eval_shape(start)

    def next_y(memory: SolverState, state: MethodState) -> Y:
        state = dataclasses.replace(state, solver_state=memory)
        return method.advance(f, state, made_jump=True).y

    read = inputs_read(next_y, state.solver_state, state)
    # What a library's integrator keeps is a cache, unless the trial shows otherwise.
    has_order = method.solver.order(diffrax.ODETerm(method.flow)) is not None
    return [] if has_order and not holds_foreign(method.solver) else read


def _memory(method: Method, size: int, reads_count: bool) -> Scalar:
    """How far a step strays from the one that a fresh start at the same point takes."""
    f = Operator(_curved)
    step = jnp.asarray(STEP)

    def both_ways(state: MethodState, _: None) -> tuple[MethodState, Scalar]:
        fresh = method.start_at(f, state.t, step, state.y)
        miscounts = []
        if reads_count:
            fresh = with_real_count(fresh, state.k.astype(float))
            counters = filter(is_counter, jax.tree.leaves(state.solver_state))
            miscounts = [(count - state.k).astype(float) for count in counters]
        state = method.advance(f, state)
        return state, largest(
            [subtract(method.advance(f, fresh).y, state.y), miscounts]
        )

    start = method.start(f, jnp.ones_like(step), step, _start(method, size))
    _, gaps = jax.lax.scan(both_ways, start, length=_STEPS_WATCHED)
    return gaps.max()


def _experiments(subject: tuple[Method, int, bool], step: Scalar) -> tuple[Flag, ...]:
    method, size, reads_count = subject
    w = _start(method, size)
    _, push = start_and_push(size)

    def move(g: Vector, w: Vector, step: Scalar, k: Scalar) -> Vector:
        f = Operator(lambda w: g)
        start = method.start(f, jnp.ones_like(step), step, w)
        start = with_real_count(start, k) if reads_count else start
        return method.flow.position(method.advance(f, start).y) - w

    is_abrupt, k = jnp.bool_(False), jnp.zeros(())
    if reads_count:
        short = jnp.asarray(SHORT_STEP)
        is_abrupt, k = scan_schedule(lambda k: move(push, w, short, k))
    pushes = (
        jnp.stack([push] * 3).at[:2, 0].set(jnp.array([1.0, -1.0]) * _BARELY_POSITIVE)
    )
    steps = step * jnp.array([1, 1, _SHRINKING])
    above, below, small = jax.vmap(lambda g, h: move(g, w, h, k))(pushes, steps)
    has_jump = ~(largest(above - below) <= _JUMP_LIMIT)
    if holds_foreign(method.solver):
        has_jump |= jumps(lambda g, w: move(g, w, step, k), push, w)
    limit = _MEMORY_LIMIT_OF_SCHEDULES if reads_count else _MEMORY_LIMIT
    has_memory = ~(_memory(method, size, reads_count) <= limit)
    return has_memory, is_abrupt, has_jump, ~(largest(small) <= _RESIDUE_LIMIT)


def _examine(method: Method, size: int) -> Findings:
    read = _state_read(method, size)
    holds_vectors = not all(map(is_counter, read))
    reads_count = bool(read) and not holds_vectors
    found = specialize(_experiments, (method, size, reads_count), STEP)(STEP)
    strays, is_abrupt, has_jump, has_residue = map(bool, found)
    return Findings(
        size=size,
        has_memory=holds_vectors or strays,
        reads_count=reads_count,
        is_abrupt=is_abrupt,
        jumps=has_jump,
        has_residue=has_residue,
    )


def examine(method: Method) -> Findings:
    """On the first size of vector that it takes. It raises if it takes none."""
    errors = []
    for size in _SIZES:
        try:
            with jax.enable_x64(True):
                return _examine(method, size)
        except (TypeError, ValueError, IndexError) as error:
            errors.append(error)
    raise errors[0]
