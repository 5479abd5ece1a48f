"""A worker pool on a Dask cluster. Imported only when the caller passes one."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from distributed import Client, WorkerPlugin

from hurdlemix.runtime.jobs import Job, WorkerPool

# An adaptive cluster adds workers only while its queued tasks exceed 5 seconds a worker. A batch takes about 0.2.
_BATCHES_PER_WORKER = 100


class _BroadcastPlugin(WorkerPlugin):
    """Caches a job on every worker, including those that join later or replace a dead one."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def setup(self, worker: Any) -> None:
        self.job.add_to_cache()

    def teardown(self, worker: Any) -> None:
        self.job.remove_from_cache()


@contextmanager
def open_dask_pool(client_or_executor: Any, job: Job) -> Iterator[WorkerPool]:
    executor = client_or_executor.get_executor() if isinstance(client_or_executor, Client) else client_or_executor
    client, plugin_name = executor._client, f"hurdlemix-{job.key}"

    @lru_cache(maxsize=1)
    def query_thread_count(second: int) -> int:  # `second` limits the queries to one a second
        return max(sum(client.nthreads().values()), 1)

    client.register_plugin(_BroadcastPlugin(job), name=plugin_name)
    try:
        yield WorkerPool(executor, job, lambda: query_thread_count(int(time.monotonic())), _BATCHES_PER_WORKER)
    finally:
        client.unregister_worker_plugin(plugin_name)
