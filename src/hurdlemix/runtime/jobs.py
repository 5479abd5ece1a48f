"""A job's shared data, its cache in each worker, and the task that runs one batch of its items."""

import pickle
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any

from hurdlemix.runtime.threads import limit_threads

Batch = list[tuple[int, Any]]  # (index, item) or (index, result)
BatchResult = tuple[Batch, float] | None  # the results and their seconds; None if the worker lacks the job

_MAX_EVICTABLE_JOBS = 2

job_cache: dict[str, Callable[[Any], Any]] = {}  # by job key, in each worker
_eviction_queue: deque[str] = deque()  # keys of the cached jobs that no teardown will remove
_cache_lock = threading.Lock()


@dataclass(frozen=True)
class Job:
    """A pickled function with its data, and the key by which tasks refer to it."""

    key: str
    payload: bytes

    @classmethod
    def from_function(cls, function: Callable[[Any], Any]) -> "Job":
        import cloudpickle

        return cls(uuid.uuid4().hex, cloudpickle.dumps(function))

    def add_to_cache(self) -> None:
        job_cache[self.key] = pickle.loads(self.payload)

    def remove_from_cache(self) -> None:
        job_cache.pop(self.key, None)


@dataclass(frozen=True)
class WorkerPool:
    """An executor whose workers run the batches of one job.

    Attributes:
        get_worker_count: Returns the number of workers that are ready now.
        batches_per_worker: The number of batches to keep submitted for each of them.
    """

    executor: Executor
    job: Job
    get_worker_count: Callable[[], int]
    batches_per_worker: int = 2

    def submit_batch(self, batch: Batch, include_job: bool) -> Future[BatchResult]:
        # Pickled here, since Dask would otherwise search the items for nested tasks.
        return self.executor.submit(_run_batch, self.job.key, pickle.dumps(batch), self.job if include_job else None)


def _run_batch(key: str, pickled_batch: bytes, job: Job | None) -> BatchResult:
    with _cache_lock:
        if job is not None and key not in job_cache:
            job.add_to_cache()
            _eviction_queue.append(key)
            if len(_eviction_queue) > _MAX_EVICTABLE_JOBS:
                job_cache.pop(_eviction_queue.popleft(), None)
        function = job_cache.get(key)
    if function is None:
        return None
    start_time = time.perf_counter()
    with limit_threads(1):
        results = [(index, function(item)) for index, item in pickle.loads(pickled_batch)]
    return results, time.perf_counter() - start_time
