import os
import time

import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Client, LocalCluster

import hurdlemix as hm
from hurdlemix.api.many import fitting
from hurdlemix.runtime import jobs
from hurdlemix.runtime.workers import map_each, run_each

pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")

OPTIONS = {"family": "poisson", "coupling": "independent"}
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}


def simulate_outcomes():
    """Return predictors for 240 rows in 12 groups, and a matrix of 40 outcomes."""
    rng = np.random.default_rng(0)
    g, x = np.repeat(np.arange(12), 20), rng.normal(size=240)
    mean = np.exp(0.7 + np.outer(x, rng.normal(0, 0.2, 40)) + rng.normal(0, 0.5, (12, 40))[g])
    is_positive = rng.logistic(size=mean.shape) + rng.normal(size=(12, 40))[g] > 0
    return pd.DataFrame({"x": x, "g": g}), is_positive * (1 + rng.poisson(mean))


@pytest.fixture(scope="module")
def client():
    with LocalCluster(n_workers=2, threads_per_worker=1, **LOOPBACK) as cluster, Client(cluster) as client:
        yield client


def test_job_is_sent_once_to_each_worker_and_then_removed(client, tmp_path):
    log = str(tmp_path / "log")

    class LoggedFunction:
        def __getstate__(self):
            return {"log": log}

        def __setstate__(self, state):
            with open(state["log"], "a") as file:
                print(os.getpid(), file=file)

        def __call__(self, item):
            time.sleep(0.002)
            return os.getpid()

    workers = sorted(client.run(os.getpid).values())
    assert sorted(set(map_each(LoggedFunction(), range(200), title="", executor=client.get_executor()))) == workers
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == workers
    assert set(client.run(lambda: len(jobs.job_cache)).values()) == {0}


def test_resampling_matches_local_results(client):
    data, counts = simulate_outcomes()
    model = hm.Model("y ~ x + (1 | g)", data.assign(y=counts[:, 0]), **OPTIONS)
    fit = model.fit()
    for job in (
        lambda **options: fit.confint("bootstrap", n=20, seed=1, **options),
        lambda **options: fit.confint("profile", terms="sd", **options),
        lambda **options: hm.power(model, fit.parameters, 10, seed=1, **options),
    ):
        pd.testing.assert_frame_equal(job(executor=client), job(), check_exact=True)


def test_fit_many_recovers_from_killed_worker(client, monkeypatch):
    data, counts = simulate_outcomes()
    expected = hm.fit_many(counts, "~ x + (1 | g)", data, **OPTIONS)
    worker_id = next(iter(client.run(os.getpid).values()))

    def run_and_kill_worker(function, items, item_count, on_result, **options):
        indices = []

        def record_result(index, result):
            on_result(index, result)
            indices.append(index)
            if len(indices) == 10:
                psutil.Process(worker_id).kill()

        run_each(function, items, item_count, record_result, **options)
        assert sorted(indices) == list(range(item_count))

    monkeypatch.setattr(fitting, "run_each", run_and_kill_worker)
    actual = hm.fit_many(counts, "~ x + (1 | g)", data, executor=client.get_executor(), **OPTIONS)
    assert worker_id not in client.run(os.getpid).values()
    pd.testing.assert_frame_equal(actual.coefficients(), expected.coefficients(), check_exact=True)
    pd.testing.assert_frame_equal(actual.status, expected.status, check_exact=True)


def test_adaptive_cluster_scales_up():
    with (
        LocalCluster(n_workers=1, threads_per_worker=1, processes=False, protocol="tcp://", **LOOPBACK) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        cluster.adapt(minimum=1, maximum=3, interval="100ms")

        def stop_after_scaling(index, result):
            if len(cluster.workers) > 1:
                raise InterruptedError

        with pytest.raises(InterruptedError):
            run_each(time.sleep, [0.1] * 150, 150, stop_after_scaling, title="", executor=client)
