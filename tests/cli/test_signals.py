"""Ctrl-C and closed pipes, on real processes that each test starts."""

import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pandas as pd
import psutil
import pytest

import hurdlemix as hm

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

# Prints a line once the fit has begun. With this many nodes the fit would take many minutes.
ANNOUNCING_SCRIPT = """
import signal, sys, threading
import hurdlemix.api.many
from hurdlemix.cli import main
from hurdlemix.tables import reader

def read_and_announce(*arguments, read_file=reader.read_file, **options):
    contents = read_file(*arguments, **options)
    threading.Timer(1, print, ["working"], {"flush": True}).start()
    return contents

reader.read_file = read_and_announce
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(main())
"""
SLOW_MODEL = ["~ x + (1 + x | g)", "--family", "compois", "--integration", "15"]


@contextmanager
def start_process(*arguments, directory):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *arguments], cwd=directory, **pipes) as process:
        timeout = threading.Timer(120, process.kill)  # ends a readline that would otherwise block
        timeout.start()
        try:
            yield process
        finally:
            timeout.cancel()
            process.kill()


@pytest.mark.parametrize(
    "arguments",
    [
        ["fit", "data.csv", f"y {SLOW_MODEL[0]}", *SLOW_MODEL[1:], "--save"],
        ["many", "data.csv", *SLOW_MODEL, "--outcomes", "y", "z", "--out"],
    ],
    ids=["fit", "many"],
)
def test_sigint_stops_job_and_writes_nothing(tmp_path, arguments):
    rng, g = np.random.default_rng(0), np.arange(20_000) // 10
    y = rng.poisson(np.exp(rng.normal(size=2000)[g]))
    pd.DataFrame({"y": y, "z": y[::-1], "x": rng.normal(size=len(g)), "g": g}).to_csv(tmp_path / "data.csv")
    with start_process("-c", ANNOUNCING_SCRIPT, *arguments, "out", directory=tmp_path) as process:
        assert process.stdout.readline() == "working\n"
        workers = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30) == ("", "hurdlemix: interrupted.\n")
        assert process.returncode == 130
    _, running = psutil.wait_procs(workers, timeout=1)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in running)
    assert [path.name for path in tmp_path.iterdir()] == ["data.csv"]


def test_closed_pipe_prints_no_error(tmp_path):
    data = hm.datasets.salamanders()
    hm.fit("count ~ mined", data).save(tmp_path / "fit.json")
    pd.concat([data] * 5).to_csv(tmp_path / "data.csv", index=False)
    with start_process("-m", "hurdlemix", "predict", "fit.json", "data.csv", directory=tmp_path) as process:
        assert process.stdout.readline().startswith("site,")
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 141)
