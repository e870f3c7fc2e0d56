"""Run compiled code on every core and device at once."""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Protocol

import jax


class Device(Protocol):
    """As much of `jax.Device` as is read here."""

    def memory_stats(self) -> dict[str, int] | None: ...


# A new thread starts with none of the caller's settings.
_SETTINGS = (
    jax.enable_x64,
    jax.debug_nans,
    jax.debug_infs,
    jax.default_prng_impl,
    jax.threefry_partitionable,
    jax.default_matmul_precision,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
)


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # macOS and Windows have none.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def is_on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def worker_devices() -> list[Device]:
    """Each worker's device. A CPU has a worker for each core that it may use."""
    devices = jax.local_devices()
    cores = _usable_cores() if is_on_cpu() else 1
    return list(itertools.islice(itertools.cycle(devices), max(len(devices), cores)))


def map_in_threads[Result](
    function: Callable[..., Result], *arguments: Iterable
) -> list[Result]:
    """`map`, on all workers, with the worker's device as the last argument.

    After an error or Ctrl-C it returns without waiting.
    """
    settings = [(setting, setting.value) for setting in _SETTINGS]
    # Workers share one iterator. A future for each job would take seconds to make.
    jobs = enumerate(zip(*arguments, strict=False))
    taking = threading.Lock()
    is_over = threading.Event()
    results: dict[int, Result] = {}

    def next_job() -> tuple[int, tuple] | None:
        with taking:
            return None if is_over.is_set() else next(jobs, None)

    def work(device: Device) -> None:
        with contextlib.ExitStack() as stack:
            for setting, value in [*settings, (jax.default_device, device)]:
                stack.enter_context(setting(value))
            for index, job in iter(next_job, None):
                results[index] = function(*job, device)

    devices = worker_devices()
    pool = ThreadPoolExecutor(len(devices))
    try:
        workers = [pool.submit(work, device) for device in devices]
        for worker in wait(workers, return_when=FIRST_EXCEPTION).done:
            worker.result()
    finally:
        is_over.set()
        pool.shutdown(wait=False)
    return [results[index] for index in range(len(results))]
