"""Runs blocks of array computation on a thread pool."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from multiprocessing import parent_process
from typing import TypeVar

import numpy as np
from threadpoolctl import LibController, ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

# glibc unmaps each freed array above its mmap threshold, and raises that threshold when a larger array is freed.
# Freeing this one avoids page faults on every block-sized temporary, which halves the time of a fit.
np.empty(4_000_000)

_MIN_THREADED_ROW_COUNT = 300_000

_thread_limit: ContextVar[int | None] = ContextVar("thread_limit", default=None)
_cancel_event: ContextVar[threading.Event | None] = ContextVar("cancel_event", default=None)


@cache
def get_cpu_count() -> int:
    """Return the number of usable cores, allowing for CPU affinity and a container's quota."""
    import loky

    return loky.cpu_count()


def get_thread_count() -> int:
    """Return the limit from `limit_threads`, or else from `HURDLEMIX_THREADS`, or else the number of usable cores."""
    if limit := _thread_limit.get():
        return limit
    if setting := os.environ.get("HURDLEMIX_THREADS", "").strip():
        if not setting.isdecimal():
            raise ValueError(f"The environment variable HURDLEMIX_THREADS must be a whole number, not {setting!r}.")
        return max(int(setting), 1)
    # joblib and Dask divide the cores between their worker processes through this variable.
    worker_setting = os.environ.get("OMP_NUM_THREADS", "") if parent_process() else ""
    return max(int(worker_setting), 1) if worker_setting.isdecimal() else get_cpu_count()


@contextmanager
def limit_threads(count: int) -> Iterator[None]:
    """Limit block computation in this context to `count` threads, and BLAS to one."""
    token = _thread_limit.set(count)
    try:
        with serial_blas:
            yield
    finally:
        _thread_limit.reset(token)


class _SerialBlas:
    """A reentrant, thread-safe context that limits BLAS to one thread, because idle BLAS threads busy-wait."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._entry_count:
                libraries = _list_blas_libraries("scipy.linalg" in sys.modules)
                self._original_counts = [(blas, blas.num_threads) for blas in libraries]
                for blas, _ in self._original_counts:
                    blas.set_num_threads(1)
            self._entry_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                for blas, thread_count in self._original_counts:
                    blas.set_num_threads(thread_count)


serial_blas = _SerialBlas()


@cache
def _list_blas_libraries(scipy_blas_loaded: bool) -> list[LibController]:
    # A controller lists only the libraries loaded at its creation, and SciPy bundles a second BLAS.
    return ThreadpoolController().select(user_api="blas").lib_controllers


@cache
def _get_thread_pool(process_id: int, thread_count: int, is_long_lived: bool) -> ThreadPoolExecutor:
    # Keyed by process, since a forked child inherits the pool but not its threads. Long-lived arrays get separate
    # threads: once they fill a thread's heap, glibc maps and unmaps another heap for every temporary.
    return ThreadPoolExecutor(thread_count, thread_name_prefix="hurdlemix")


def stream_blocks(
    function: Callable[[Item], Result], items: Sequence[Item], is_long_lived: bool = False
) -> Iterator[Result]:
    """Yield `function` of each item, in order, computed on threads with NumPy's warnings off.

    Set `is_long_lived` if the results are large and will be kept.
    """

    def call_without_warnings(item: Item) -> Result:
        with np.errstate(all="ignore"):
            return function(item)

    def call_in_pool(item: Item) -> Result:
        _thread_limit.set(1)  # a nested call that waited for this pool would deadlock
        _cancel_event.set(cancel_event)
        return call_without_warnings(item)

    thread_count = get_thread_count() if len(items) > 1 else 1
    if thread_count == 1:
        yield from map(call_without_warnings, items)
        return
    cancel_event = threading.Event()
    try:
        with serial_blas:
            yield from _get_thread_pool(os.getpid(), thread_count, is_long_lived).map(call_in_pool, items)
    finally:
        cancel_event.set()


def raise_if_cancelled() -> None:
    """Raise CancelledError if the caller of `stream_blocks` has stopped. Call this within long computations."""
    cancel_event = _cancel_event.get()
    if cancel_event is not None and cancel_event.is_set():
        raise CancelledError


def map_blocks(function: Callable[[Item], Result], items: Sequence[Item], is_long_lived: bool = False) -> list[Result]:
    """Return the results of `stream_blocks` as a list."""
    if len(items) == 1:
        with np.errstate(all="ignore"):
            return [function(items[0])]
    return list(stream_blocks(function, items, is_long_lived))


def map_columns(function: Callable[[Item], Result], items: Sequence[Item], row_count: int) -> list[Result]:
    """Map a `function` that makes a few passes over `row_count` values, on threads only if `row_count` is large."""
    if row_count < _MIN_THREADED_ROW_COUNT:
        return [function(item) for item in items]
    return map_blocks(function, items)
