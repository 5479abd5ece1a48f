import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import loky
import psutil
import pytest
from threadpoolctl import threadpool_info

import hurdlemix
from hurdlemix.runtime import jobs, workers
from hurdlemix.runtime.threads import get_thread_count

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(hurdlemix.__file__).parents[1]), "HURDLEMIX_THREADS": "2"}
requires_two_cores = pytest.mark.skipif(os.cpu_count() < 2, reason="needs a second core")


def make_logged_function(log_path, sleep_seconds=0.0):
    """Return a callable that logs each process that unpickles it. Its class is local, so it is pickled by value."""

    class LoggedFunction:
        def __init__(self):
            self.log_path = str(log_path)

        def __setstate__(self, state):
            self.__dict__ = state
            with open(self.log_path, "a") as file:
                print(os.getpid(), file=file)

        def __call__(self, item):
            time.sleep(sleep_seconds)
            blas = {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}
            return item**2, os.getpid(), max([get_thread_count(), *blas])

    return LoggedFunction()


def test_short_job_runs_in_calling_process():
    assert workers.map_each(lambda item: (item, os.getpid()), range(50), title="") == [
        (item, os.getpid()) for item in range(50)
    ]


@requires_two_cores
def test_process_pool_receives_data_once_and_uses_one_thread(tmp_path, monkeypatch):
    monkeypatch.setenv("HURDLEMIX_THREADS", "2")
    log = tmp_path / "log"
    function, results = make_logged_function(log, 0.01), {}

    class StopJob(Exception):
        pass

    def record_result(index, result):
        results[index] = result
        if sum(pid != os.getpid() for _, pid, _ in results.values()) > 60:
            raise StopJob

    with pytest.raises(StopJob):
        workers.run_each(function, range(10_000), 10_000, record_result, title="")
    assert all(square == index**2 for index, (square, _, _) in results.items())
    (worker_id,) = map(int, log.read_text().split())
    assert {threads for _, pid, threads in results.values() if pid == worker_id} == {1}
    assert not psutil.pid_exists(worker_id)


@pytest.mark.parametrize("make_executor", [ThreadPoolExecutor, lambda n: ProcessPoolExecutor(n, get_context("spawn"))])
def test_executor_runs_job_and_is_not_shut_down(tmp_path, make_executor):
    with make_executor(2) as executor:
        results = workers.map_each(make_logged_function(tmp_path / "log"), range(100), title="", executor=executor)
        assert executor.submit(abs, -1).result() == 1
    assert [square for square, _, _ in results] == [item**2 for item in range(100)]
    assert {threads for _, _, threads in results} == {1}
    process_ids = (tmp_path / "log").read_text().split()
    assert len(process_ids) == len(set(process_ids))
    assert not jobs.job_cache


def test_worker_exception_is_raised_in_caller():
    with ThreadPoolExecutor(2) as executor, pytest.raises(ZeroDivisionError):
        workers.map_each(lambda item: 1 / item, range(20), title="", executor=executor)


def test_integer_executor_is_rejected():
    with pytest.raises(ValueError, match="HURDLEMIX_THREADS"):
        workers.map_each(abs, [1], title="", executor=4)


ENDLESS_SCRIPT = """
import os, time
from hurdlemix.runtime.workers import run_each
print("top", flush=True)
def record_result(index, pid):
    if pid != os.getpid():
        print(pid, flush=True)
run_each(lambda item: time.sleep(0.01) or os.getpid(), range(10**6), 10**6, record_result, title="")
"""


@requires_two_cores
@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGKILL"])
def test_unguarded_script_runs_once_and_workers_exit_with_it(tmp_path, signal_name):
    script = tmp_path / "script.py"
    script.write_text("import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + ENDLESS_SCRIPT)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, script], env=ENVIRONMENT, **pipes) as process:
        try:
            assert process.stdout.readline() == "top\n"
            assert int(process.stdout.readline()) != process.pid
            process.send_signal(getattr(signal, signal_name))
            remaining_output, _ = process.communicate(
                timeout=30
            )  # returns only when the worker has closed its pipes too
        finally:
            process.kill()
    assert "top" not in remaining_output
    assert process.returncode == -getattr(signal, signal_name)


@pytest.mark.parametrize("backend", ["concurrent.futures", "joblib"])
def test_worker_process_starts_no_nested_pool(monkeypatch, backend):
    def count_processes_after_long_job():
        def count_and_stop(index, result):
            if index == 5:
                raise InterruptedError(len(psutil.Process().children()))

        try:
            workers.run_each(time.sleep, [0.05] * 1000, 1000, count_and_stop, title="")
        except InterruptedError as error:
            return error.args[0]

    monkeypatch.setenv("HURDLEMIX_THREADS", "2")
    if backend == "joblib":
        executor = pytest.importorskip("joblib.externals.loky").ProcessPoolExecutor(1)
    else:
        executor = ProcessPoolExecutor(1, get_context("spawn"))
    with executor:
        assert executor.submit(loky.wrap_non_picklable_objects(count_processes_after_long_job)).result() == 0


def test_invalid_thread_count_is_rejected(monkeypatch):
    monkeypatch.setenv("HURDLEMIX_THREADS", "two")
    with pytest.raises(ValueError, match=r"HURDLEMIX_THREADS.*'two'"):
        get_thread_count()
