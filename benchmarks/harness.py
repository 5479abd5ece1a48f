"""Runs each measurement in a fresh process, and prints Markdown tables. For Linux and macOS.

This process imports nothing large, because a child's peak memory starts from its parent's.
"""

import argparse
import json
import os
import platform
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
ENVIRONMENT = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # an installed package is compiled already
SKIPPED = "skipped: not installed"
MAX_RUN_COUNT, TIME_BUDGET_SECONDS = 25, 10  # peer.R repeats by the same rule


@dataclass(frozen=True)
class Measurement:
    """The median time of some runs and the peak memory of the largest process, or why there is none."""

    seconds: float = float("nan")
    megabytes: float = float("nan")
    details: dict[str, Any] = field(default_factory=dict)
    failure: str | None = None

    def __str__(self) -> str:
        return self.failure or f"{format_duration(self.seconds)}, {self.megabytes:,.0f} MB"


def format_duration(seconds: float) -> str:
    return f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds:,.{(seconds < 99.95) + (seconds < 9.995)}f} s"


def time_repeatedly(call: Callable[[], Any], runs: int = MAX_RUN_COUNT) -> tuple[dict[str, Any], Any]:
    """Return the median and first times of a call, and its result."""
    times: list[float] = []
    while len(times) < runs and sum(times) < TIME_BUDGET_SECONDS:
        result = None  # frees the last run's memory
        start_time = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start_time)
    return {"seconds": statistics.median(times), "first": times[0]}, result


def run_command(command: Sequence[Any], timeout: float | None = None, **environment: str) -> Measurement:
    """Time a command. If its last line is a JSON object with `seconds`, that is the time; if not, all of it is."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=errors, env=ENVIRONMENT | environment, start_new_session=True
        )
        timer = threading.Timer(timeout or threading.TIMEOUT_MAX, os.killpg, (process.pid, signal.SIGKILL))
        timer.start()
        try:
            _, status, usage = os.wait4(process.pid, 0)
        except KeyboardInterrupt:
            os.killpg(process.pid, signal.SIGKILL)
            raise
        finally:
            timer.cancel()
        seconds = time.perf_counter() - start_time
        process.returncode = os.waitstatus_to_exitcode(status)
        if timeout and seconds >= timeout:
            return Measurement(failure=f"over {timeout:g} s")
        if process.returncode:
            return Measurement(
                failure=f"failed: {_read_last_line(errors)[:100] or process.returncode}".replace("|", "/")
            )
        last_line = _read_last_line(output)
    details = json.loads(last_line) if last_line.startswith('{"') else {}
    if details.get("absent"):
        return Measurement(failure=SKIPPED)
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return Measurement(details.get("seconds", seconds), megabytes, details)


def _read_last_line(file: Any) -> str:
    file.seek(0)
    return file.read().strip().rpartition("\n")[2]


def run_job(
    name: str,
    /,
    *,
    timeout: float | None = None,
    threads: int | None = None,
    environment: dict[str, str] | None = None,
    **arguments: Any,
) -> Measurement:
    """Run one function of `jobs.py`."""
    limits = {} if threads is None else dict.fromkeys(["HURDLEMIX_THREADS", "OPENBLAS_NUM_THREADS"], str(threads))
    return run_command(
        [sys.executable, BENCHMARK_DIRECTORY / "jobs.py", name, json.dumps(arguments, default=str)],
        timeout,
        **limits,
        **environment or {},
    )


def make_table(path: Path, kind: str = "workload", **arguments: Any) -> Path:
    """Write a table to `path`, as CSV or as a pickle by its suffix, unless it is there already."""
    if not path.exists():
        result = run_job(f"write_{kind}", path=path, **arguments)
        if result.failure:
            raise SystemExit(f"Could not make {path.name}: {result.failure}")
    return path


def format_ratio(numerator: Measurement, denominator: Measurement) -> str:
    if numerator.failure or denominator.failure:
        return ""
    value = numerator.seconds / denominator.seconds
    return f"{value:,.{(value < 30) + (value < 3) + (value < 0.3)}f}x"


def print_header(*columns: str) -> None:
    print()
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def make_parser(description: str | None, names: Iterable[str], scalable: bool = True) -> argparse.ArgumentParser:
    """Return a parser with the arguments that every benchmark takes."""
    known_names = list(names)

    def validate_name(text: str) -> str:
        if text not in known_names:
            raise argparse.ArgumentTypeError(f"unknown row {text!r}; choose from {', '.join(known_names)}")
        return text

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "names", nargs="*", type=validate_name, default=known_names, help=f"rows to run: {', '.join(known_names)}"
    )
    parser.add_argument("--seed", type=int, default=1, help="of the simulated data")
    if scalable:
        parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size, for a quick trial")
    return parser


def describe_machine(seed: int) -> None:
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    print(f"{machine}, Python {platform.python_version()}, seed {seed}")
