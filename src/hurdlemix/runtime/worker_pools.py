"""Opens a worker pool on new local processes or on the caller's executor, and sends each worker the job once."""

import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import AbstractContextManager, contextmanager

from hurdlemix.runtime.jobs import Job, WorkerPool
from hurdlemix.runtime.threads import get_cpu_count, get_thread_count

_WORKER_ENVIRONMENT = dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "HURDLEMIX_THREADS"], "1"
)
_PARENT_POLL_SECONDS = 0.5


@contextmanager
def open_process_pool(worker_count: int, job: Job) -> Iterator[WorkerPool]:
    """Start processes that never import the caller's script, so that it needs no `__main__` guard."""
    import loky

    def initialize_worker(key: str, payload: bytes) -> None:
        # A local function is pickled by value, so a worker reads its arguments before importing NumPy. Otherwise the
        # parent would block on the pipe during that import.
        import signal

        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
        from hurdlemix.runtime.jobs import Job

        threading.Thread(target=exit_with_parent, args=(os.getppid(),), daemon=True).start()
        Job(key, payload).add_to_cache()

    def exit_with_parent(parent_id: int) -> None:
        while os.getppid() == parent_id:
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    worker_count = min(worker_count, max(get_cpu_count() - 1, 1))
    executor = loky.ProcessPoolExecutor(
        worker_count, initializer=initialize_worker, initargs=(job.key, job.payload), env=_WORKER_ENVIRONMENT
    )
    try:
        first_task = executor.submit(os.getpid)
        yield WorkerPool(executor, job, lambda: worker_count if first_task.done() else 0)
    finally:
        executor.shutdown(kill_workers=True)


def check_executor(executor: object) -> None:
    if executor is not None and not isinstance(executor, Executor) and not hasattr(executor, "get_executor"):
        raise ValueError(
            f"executor must be a concurrent.futures.Executor or a Dask client, not {executor!r}. "
            "To use fewer cores, set the environment variable HURDLEMIX_THREADS."
        )


def open_executor_pool(executor: Executor, job: Job) -> AbstractContextManager[WorkerPool]:
    """Use the caller's `executor`, which is left running."""
    if hasattr(executor, "get_executor") or hasattr(getattr(executor, "_client", None), "register_plugin"):
        from hurdlemix.runtime.dask_pool import open_dask_pool

        return open_dask_pool(executor, job)
    return _open_generic_pool(executor, job)


@contextmanager
def _open_generic_pool(executor: Executor, job: Job) -> Iterator[WorkerPool]:
    """An Executor cannot broadcast, so the job is sent with a batch only after a worker reports a cache miss."""
    worker_count = getattr(executor, "_max_workers", None) or get_thread_count()
    job.add_to_cache()  # for workers that are threads of this process
    try:
        yield WorkerPool(executor, job, lambda: worker_count)
    finally:
        job.remove_from_cache()
