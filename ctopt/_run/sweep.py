"""Many runs at once, on every core, device and host."""

import itertools
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jaxtyping import Array, PyTree
from tqdm.auto import tqdm

from .._core.compile import Compiler
from .._core.errors import collecting_outcomes, error_for, unwrapping_errors
from .._core.faults import Outcome
from .._core.inputs import as_array, as_count, is_number_list
from .._core.keys import is_key
from .._core.program import Program, trace
from .._core.reread import without_jit
from .._core.threads import map_in_threads, worker_devices
from .._core.tracing import is_traced, is_transformed
from .._core.tree import row

Result = TypeVar("Result")

_CPU_BLOCK = 256
_ACCELERATOR_BLOCK = 2**14
# On a CPU each worker gets about 2**3 blocks or more, so that their loads even out.
_BLOCKS_A_WORKER_LOG2 = 3
_SMALLEST_VECTORIZED = 8
_TRIALS = 2


class _Member(NamedTuple):
    """What `run` gives, as a flat list, so that no cache keeps the data in it."""

    leaves: list[Array]
    outcomes: list[Outcome]  # Of the runs in it that raise if they fail.


def _in_turn(program: Program[_Member], block: list[Array]) -> _Member:
    """One member after another, so that none waits for a slower one."""
    return jax.lax.map(program, block)


def _together(program: Program[_Member], block: list[Array]) -> _Member:
    """All members in lockstep, which turns their work into vector operations."""
    return jax.vmap(program)(block)


class _Division(NamedTuple):
    """The size of a block, and the ways to run one that are worth a try."""

    size: int
    ways: list[Callable[[Program[_Member], list[Array]], _Member]]


def _divide(share: int, block_size: int | None, is_cpu: bool) -> _Division:
    if block_size is not None or not is_cpu:
        return _Division(min(block_size or _ACCELERATOR_BLOCK, share), [_together])
    # A power of two, so that few batch sizes compile anew.
    size = min(_CPU_BLOCK, 2 ** max(share.bit_length() - 1 - _BLOCKS_A_WORKER_LOG2, 0))
    return _Division(size, [_in_turn, _together][: 1 + (size >= _SMALLEST_VECTORIZED)])


def _on_host(tree: PyTree[Array]) -> PyTree[Array]:
    return jax.tree.map(lambda x: x if is_key(x) else np.asarray(x), tree)


def _count_members(arrays: list[Array]) -> int:
    sizes = {x.shape[0] if x.ndim else 0 for x in arrays}
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(
            "All arrays given to `sweep` need the same leading axis, with one entry a "
            f"member, but their shapes are {[x.shape for x in arrays]}. Let `run` "
            "close over the rest."
        )
    return sizes.pop()


def _raise_first_failure(outcomes: list[Outcome], members: np.ndarray) -> None:
    for outcome in outcomes:
        if fault := outcome.fault():
            member = members[np.argmax(outcome.code != 0)]
            raise error_for(fault, prefix=f"Member {member} of the sweep failed. ")


def _run_locally(
    program: Program[_Member],
    arrays: list[Array],
    members: np.ndarray,
    block_size: int | None,
    progress: bool,
) -> _Member:
    devices = worker_devices()
    share = -(-len(members) // len(devices))
    size, ways = _divide(share, block_size, is_cpu=devices[0].platform == "cpu")
    # The last block repeats a member, to keep the compiled shape.
    blocks = np.pad(members, (0, -len(members) % size), "edge").reshape(-1, size)
    compiler = Compiler(program)
    timings = [compiler.notes((way, size)) for way in ways]
    bar = tqdm(total=blocks.size, unit="run", disable=not progress)

    def work(block: np.ndarray, way: int) -> _Member:
        began = time.perf_counter()
        result = _on_host(compiler.call(ways[way], row(arrays, block)))
        if len(timings[way]) <= _TRIALS:
            timings[way].append(time.perf_counter() - began)
        if jax.process_count() == 1:  # Otherwise the other hosts would wait for ever.
            _raise_first_failure(result.outcomes, block)
        bar.update(size)
        return result

    results: list[_Member] = []
    rounds = 1 + _TRIALS if len(ways) > 1 else 1
    with bar, unwrapping_errors():
        # The first round compiles each way once; the next ones time them.
        while len(timings[0]) < rounds and len(results) < len(blocks):
            results += map_in_threads(work, blocks[len(results) :], range(len(ways)))
        best = min(range(len(ways)), key=lambda way: sum(timings[way][1:]))
        results += map_in_threads(work, blocks[len(results) :], itertools.repeat(best))
    join = lambda *x: (jnp if is_key(x[0]) else np).concatenate(x)[: len(members)]
    return jax.tree.map(join, *results)


def _run_on_all_hosts(
    program: Program[_Member],
    arrays: list[Array],
    block_size: int | None,
    progress: bool,
) -> list[Array]:
    count = len(arrays[0])
    hosts = jax.process_count()
    # Hosts take every nth member, which evens out a trend in cost along the batch.
    members = np.arange(-(-count // hosts)) * hosts + jax.process_index()
    members = np.minimum(members, count - 1)
    results = _run_locally(program, _on_host(arrays), members, block_size, progress)
    if hosts > 1:
        interleave = lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:])[:count]
        results = jax.tree.map(interleave, process_allgather(results))
        _raise_first_failure(results.outcomes, np.arange(count))
    return jax.device_put(results.leaves)


def sweep(
    run: Callable[..., Result],
    *batched: PyTree,
    block_size: int | None = None,
    progress: bool = False,
) -> Result:
    """What `jax.vmap(run)(*batched)` returns, in blocks over all cores and devices.

    On a CPU it times the first blocks member by member and vectorized, and goes on the
    faster way. After `jax.distributed.initialize`, each host passes the whole batch and
    gets all results.

    Args:
        run: a function of one member. If its runs use `throw=False`, a member's failure
            only sets its `ok`.
        *batched: its arguments, with one entry a member along each array's first axis.
        block_size: how many members to vectorize over. Set it to bound memory, or where
            results must repeat to the last bit, as the two ways differ by rounding.
        progress: whether to show a progress bar.

    Returns:
        The results of `run`, with one more axis in front.

    Example:
        >>> method, f = ctopt.gradient_descent(), lambda w: w**2 / 2
        >>> batch = ctopt.sweep(lambda s: ctopt.iterate(method, f, 1.0, s, 2), [0.5, 1])
        >>> print(batch.w, batch[0].ws)
        [0.25 0.  ] [1.   0.5  0.25]
    """
    as_batch = lambda x: as_array(x) if is_number_list(x) or isinstance(x, range) else x
    batched = jax.tree.map(as_batch, batched, is_leaf=is_number_list)
    varying, constant = eqx.partition(batched, eqx.is_array)
    arrays, layout = jax.tree.flatten(varying)
    _count_members(arrays)
    if block_size is not None:
        block_size = as_count("block_size", block_size, 1)
    run = without_jit(run)
    run_member = lambda arrays: run(*eqx.combine(layout.unflatten(arrays), constant))
    layouts = []

    def flat_member(arrays: list[Array]) -> _Member:
        with collecting_outcomes() as outcomes:
            leaves, layout = jax.tree.flatten(run_member(arrays))
        layouts.append(layout)
        return _Member(list(map(jnp.asarray, leaves)), outcomes)

    if not is_transformed(arrays):
        like = [jax.ShapeDtypeStruct(x.shape[1:], jax.typeof(x).dtype) for x in arrays]
        program = trace(flat_member, like)
        # `run` may close over a value that an enclosing `grad` or `vmap` traces.
        if not is_traced(program):
            leaves = _run_on_all_hosts(program, arrays, block_size, progress)
            return layouts[-1].unflatten(leaves)
    return jax.lax.map(run_member, arrays, batch_size=block_size or _CPU_BLOCK)
