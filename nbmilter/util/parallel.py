"""Processing of files on all available cores."""

import gc
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched, chain
from typing import Any
lazy import multiprocessing
lazy import signal

_BATCH_SIZE = 100
_MAX_PROCESS_COUNT = 8

type _Job[Result] = Callable[[Sequence[str]], Iterable[Result]]

_worker_job: _Job[Any]  # Set only in pool workers.


def get_default_process_count() -> int:
    return min(os.process_cpu_count() or 1, _MAX_PROCESS_COUNT)


def map_in_order[Result](job: _Job[Result], paths: Sequence[str]) -> Iterator[Result]:
    """Call `job` on batches of `paths` in a process pool, and yield its results in order.

    Workers inherit `job` by fork, so only its results must be picklable. It runs in this process
    if there are few `paths`, or if one is "-", since workers have no standard input.
    """
    gc.freeze()  # Collections in the workers and at exit then skip the imported objects.
    batches = list(batched(paths, _BATCH_SIZE, strict=False))
    process_count = min(get_default_process_count(), len(batches) // 2)
    if process_count < 2 or "-" in paths:
        yield from job(paths)
        return
    # Unlike ProcessPoolExecutor's workers, Pool's exit if this process is killed.
    with multiprocessing.get_context("fork").Pool(process_count, _initialize_worker, [job]) as pool:
        yield from chain.from_iterable(pool.imap(_run_batch, batches))


def _initialize_worker(job: _Job[Any]) -> None:
    global _worker_job
    _worker_job = job
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent terminates the pool on Ctrl-C.


def _run_batch(paths: Sequence[str]) -> list[Any]:
    return list(_worker_job(paths))
