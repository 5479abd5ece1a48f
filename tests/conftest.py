import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

os.environ["MPLBACKEND"] = "Agg"
# Processes that tests start must import the source under test, as the tests themselves do.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parents[1] / "src"), os.environ.get("PYTHONPATH")])
)


@pytest.fixture(scope="session")
def hurdle_table():
    """Makes Poisson hurdle counts with correlated intercepts, a predictor within groups and one between."""

    def make_table(groups, size, seed, sds=(0.5, 1.0), correlation=0.4):
        rng = np.random.default_rng(seed)
        g = np.repeat(np.arange(groups), size)
        x, (u, v) = rng.normal(size=len(g)), rng.normal(size=(2, groups))[:, g]
        mean = np.exp(0.8 + 0.3 * x + 0.2 * (g % 2) + sds[0] * u)
        probability = special.expit(0.3 + 0.5 * x + sds[1] * (correlation * u + np.sqrt(1 - correlation**2) * v))
        positive = stats.poisson.ppf(rng.uniform(np.exp(-mean), 1), mean)
        return pd.DataFrame({"y": positive * (rng.random(len(g)) < probability), "x": x, "arm": g % 2, "g": g})

    return make_table


@pytest.fixture(scope="session")
def panel():
    """Twelve series at 40 locations, with a correlated AR(1) in both parts of hurdle counts and amounts."""
    rng = np.random.default_rng(3)
    g, step = np.divmod(np.arange(168), 14)
    table = pd.DataFrame({"g": g, "time": np.array([1, 2, 3, 4, 5, 6, 10])[step // 2], "block": g // 3})
    table["when"], table["x"], table["z"] = table["time"] + 0.1 * g, rng.normal(size=168), rng.uniform(size=168)
    table[["east", "north"]] = rng.uniform(0, 100, (40, 2))[rng.integers(40, size=168)]
    times = table["time"].to_numpy()
    covariance = 0.7 ** np.abs(times[:, None] - times) * (g[:, None] == g) + 1e-9 * np.eye(168)
    u, v = (np.linalg.cholesky(covariance) @ rng.normal(size=(168, 2))).T
    field = np.sin(table["east"] / 20) + np.cos(table["north"] / 25)
    count = 0.8 + 0.3 * table["x"] + 0.6 * u + 0.5 * field + 0.5 * np.sin(6 * table["z"])
    occurs = rng.uniform(size=168) < special.expit(0.5 + 0.5 * table["x"] + 0.6 * u + 0.8 * v + 0.8 * field)
    parent = stats.nbinom(4, 4 / (4 + np.exp(count)))
    table["y"] = occurs * np.maximum(parent.ppf(rng.uniform(parent.pmf(0), 1)), 1)
    table["size"] = np.exp(count + 0.4 * rng.normal(size=168))
    return table.assign(amount=occurs * table["size"], w=rng.integers(1, 4, 168))


@pytest.fixture(scope="session")
def matrices():
    """A relatedness matrix of rank 5 with negative elements, and a path graph whose last two nodes are islands."""
    adjacency = np.eye(12, k=1) * (np.arange(12) < 10)
    related = np.corrcoef(np.random.default_rng(0).normal(size=(12, 6)))
    return {"known": pd.DataFrame(related), "car": pd.DataFrame(adjacency + adjacency.T)}
