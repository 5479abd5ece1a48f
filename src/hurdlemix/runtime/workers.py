"""Applies one function to many items: in this process, on a local process pool, or on the caller's executor.

The function carries the data that the items share, so it is sent to each worker once. Items are sent in batches.
No result depends on which worker or batch computed it.
"""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, Future
from contextlib import ExitStack
from itertools import islice
from multiprocessing import parent_process
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from hurdlemix.runtime.jobs import Batch, BatchResult, Job, WorkerPool
from hurdlemix.runtime.progress import show_progress_bar
from hurdlemix.runtime.threads import get_thread_count, limit_threads
from hurdlemix.runtime.worker_pools import check_executor, open_executor_pool, open_process_pool

Item = TypeVar("Item")
Result = TypeVar("Result")

_MIN_POOL_SECONDS = 2.0  # remaining work that justifies a process pool; a worker takes about 1 second to start
_WARM_UP_SECONDS = 0.1  # the first item's time includes imports
_BATCH_SECONDS = 0.2  # long enough to amortise the messages, short enough to cancel promptly
_POLL_SECONDS = 0.5  # on Windows, Ctrl-C cannot interrupt a wait without a timeout
_MAX_POOL_ELEMENT_COUNT = 5_000_000  # a larger fit uses every core itself, and a copy in each worker only costs memory

_process_pool_lock = threading.Lock()  # concurrent threads of the caller start at most one pool between them


class _WorkQueue:
    """The items that are not yet dispatched, and the mean duration of the finished ones."""

    def __init__(self, items: Iterable[Any], item_count: int, on_result: Callable[[int, Any], None]) -> None:
        self._indexed_items = enumerate(items)
        self._on_result = on_result
        self._finished_count = 0
        self._total_seconds = self._max_local_seconds = 0.0
        self.remaining_count = item_count

    def take_batch(self, worker_count: int) -> Batch:
        """Return items for about `_BATCH_SECONDS`; fewer near the end, so that the workers finish together."""
        target_size = _BATCH_SECONDS * self._finished_count / max(self._total_seconds, 1e-9)
        max_size = min(4 * self._finished_count, self.remaining_count / (4 * worker_count))
        return self._take_items(max(int(min(target_size, max_size)), 1))

    def record_results(self, results: Batch, seconds: float) -> None:
        self._finished_count += len(results)
        self._total_seconds += seconds
        for index, result in results:
            self._on_result(index, result)

    def run_next_item(self, function: Callable[[Any], Any]) -> None:
        start_time = time.perf_counter()
        results = [(index, function(item)) for index, item in self._take_items(1)]
        seconds = time.perf_counter() - start_time
        self._max_local_seconds = max(self._max_local_seconds, seconds)
        self.record_results(results, seconds)

    def compute_backlog(self, worker_count: int) -> float:
        """Return the items that keep the workers busy during the slowest local item, or fewer near the end."""
        item_count = self._max_local_seconds * self._finished_count / max(self._total_seconds, 1e-9)
        return worker_count * min(item_count, self.remaining_count / 2)

    def justifies_pool(self) -> bool:
        if self._total_seconds <= _WARM_UP_SECONDS or self.remaining_count <= 2:
            return False
        return self.remaining_count * self._total_seconds / self._finished_count > _MIN_POOL_SECONDS

    def _take_items(self, count: int) -> Batch:
        batch = list(islice(self._indexed_items, count))
        self.remaining_count -= len(batch)
        return batch


def run_each(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    item_count: int,
    on_result: Callable[[int, Result], None],
    *,
    title: str,
    element_count: int = 0,
    executor: Executor | None = None,
) -> None:
    """Call `on_result(index, function(item))` for each item, in any order, with a progress bar.

    Args:
        function: A picklable callable that holds the data that the items share.
        items: Consumed lazily.
        item_count: The length of `items`.
        on_result: Called in this thread.
        title: The progress bar's label.
        element_count: The element count of one fit's model matrices, which selects between threads and processes.
        executor: Where to run. By default this process, joined by a process pool if the job is long.
    """
    check_executor(executor)
    with show_progress_bar(title, item_count) as advance_progress:

        def report_result(index: int, result: Result) -> None:
            on_result(index, result)
            advance_progress(1)

        queue = _WorkQueue(items, item_count, report_result)
        if executor is None:
            _run_locally(function, queue, element_count)
        elif item_count:
            # Set here for workers that are threads, since only the thread that set the BLAS limit can restore it.
            with limit_threads(1), open_executor_pool(executor, Job.from_function(function)) as pool:
                _dispatch_batches(pool, queue, None)


def map_each(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    *,
    title: str,
    element_count: int = 0,
    executor: Executor | None = None,
) -> list[Result]:
    """Return the results of `run_each` as a list, in the order of `items`."""
    results: dict[int, Result] = {}
    run_each(
        function, items, len(items), results.__setitem__, title=title, element_count=element_count, executor=executor
    )
    return [results[index] for index in range(len(items))]


def _run_locally(function: Callable[[Any], Any], queue: _WorkQueue, element_count: int) -> None:
    thread_count = get_thread_count()
    # A worker of multiprocessing, concurrent.futures, joblib or Dask has a parent process, and starts no nested pool.
    allows_pool = thread_count > 1 and element_count <= _MAX_POOL_ELEMENT_COUNT and parent_process() is None
    with ExitStack() as stack:
        stack.enter_context(limit_threads(thread_count))
        while queue.remaining_count:
            if allows_pool and queue.justifies_pool() and _process_pool_lock.acquire(blocking=False):
                stack.callback(_process_pool_lock.release)
                stack.enter_context(limit_threads(1))
                worker_count = min(thread_count, queue.remaining_count) - 1
                pool = stack.enter_context(open_process_pool(worker_count, Job.from_function(function)))
                _dispatch_batches(pool, queue, function)
            else:
                queue.run_next_item(function)


def _dispatch_batches(pool: WorkerPool, queue: _WorkQueue, local_function: Callable[[Any], Any] | None) -> None:
    """Run all of `queue` on `pool`. Given `local_function`, this process runs items too, also while workers start."""
    pending: dict[Future[BatchResult], Batch] = {}
    completed: SimpleQueue[Future[BatchResult]] = SimpleQueue()
    runs_locally = local_function is not None

    def submit_batch(batch: Batch, include_job: bool) -> None:
        future = pool.submit_batch(batch, include_job)
        pending[future] = batch
        future.add_done_callback(completed.put)

    def needs_batch(worker_count: int) -> bool:
        if queue.remaining_count <= (len(pending) if runs_locally else 0):
            return False
        has_backlog = sum(map(len, pending.values())) >= queue.compute_backlog(worker_count)
        return len(pending) < pool.batches_per_worker * worker_count or not has_backlog

    try:
        while queue.remaining_count or pending:
            worker_count = pool.get_worker_count()
            while needs_batch(worker_count):
                submit_batch(queue.take_batch(worker_count + runs_locally), False)
            if local_function is not None and queue.remaining_count and completed.empty():
                queue.run_next_item(local_function)
                continue
            try:
                future = completed.get(timeout=_POLL_SECONDS)
            except Empty:
                continue
            batch, result = pending.pop(future), future.result()
            if result is None:
                submit_batch(batch, True)
            else:
                queue.record_results(*result)
    finally:
        for future in pending:
            future.cancel()
