"""Many runs at once, on every core, device and host."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jaxtyping import Array, PyTree
from tqdm.auto import tqdm

from .._core.errors import collecting_outcomes, unwrapping_errors
from .._core.inputs import as_array, as_count, is_number_list
from .._core.program import Program, trace
from .._core.reread import without_jit
from .._core.threads import is_on_cpu, worker_devices
from .._core.tracing import is_traced, is_transformed
from .._core.types import Flag
from .blocks import CPU_BLOCK, Job, Member, on_host, raise_first_failure, run_members
from .deferral import deferring


def _count_members(arrays: list[Array]) -> int:
    sizes = {x.shape[0] if x.ndim else 0 for x in arrays}
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(
            "All arrays given to `sweep` need the same leading axis, with one entry a "
            f"member, but their shapes are {[x.shape for x in arrays]}. Let `run` "
            "close over the rest."
        )
    return sizes.pop()


def _run_on_all_hosts(
    job: Job, program: Program[Member], trace_patient: Callable[[], Program[Member]]
) -> list[Array]:
    count = len(job.arrays[0])
    hosts = jax.process_count()
    # Hosts take every nth member, which evens out a trend in cost along the batch.
    members = np.arange(-(-count // hosts)) * hosts + jax.process_index()
    members = np.minimum(members, count - 1)
    with job.bar, unwrapping_errors():
        results = run_members(job, members, program, trace_patient)
    if hosts > 1:
        interleave = lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:])[:count]
        results = jax.tree.map(interleave, process_allgather(on_host(results)))
        raise_first_failure(results, np.arange(count))
    return jax.device_put(results.leaves)


def sweep[Result](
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

    def patient_member(arrays: list[Array], may_yield: Flag) -> Member:
        with collecting_outcomes() as outcomes:
            leaves, layout = jax.tree.flatten(run_member(arrays))
        layouts.append(layout)
        no = jnp.bool_(False)
        return Member(list(map(jnp.asarray, leaves)), outcomes, is_stiff=no, is_slow=no)

    def member(arrays: list[Array], may_yield: Flag) -> Member:
        with deferring(None if is_on_cpu() else may_yield) as deferral:
            result = patient_member(arrays, may_yield)
        return result._replace(
            is_stiff=jnp.asarray(deferral.is_stiff),
            is_slow=jnp.asarray(deferral.is_slow),
        )

    if not is_transformed(arrays):
        like = [jax.ShapeDtypeStruct(x.shape[1:], jax.typeof(x).dtype) for x in arrays]
        program = trace(member, like, np.True_)
        # `run` may close over a value that an enclosing `grad` or `vmap` traces.
        if not is_traced(program):
            bar = tqdm(total=0, unit="run", disable=not progress)
            job = Job(
                on_host(arrays) if is_on_cpu() else arrays,
                block_size,
                worker_devices(),
                bar,
            )
            trace_patient = lambda: trace(patient_member, like, np.True_)
            leaves = _run_on_all_hosts(job, program, trace_patient)
            return layouts[-1].unflatten(leaves)
    return jax.lax.map(run_member, arrays, batch_size=block_size or CPU_BLOCK)
