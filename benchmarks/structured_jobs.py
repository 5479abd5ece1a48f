"""The child processes of structured.py: `python structured_jobs.py NAME ARGUMENT...` prints its result as JSON."""

import json
import sys
import warnings
from typing import Any

import numpy as np
import pandas as pd
from harness import time_repeatedly
from scipy import signal, special, stats
from structured import MODELS

import hurdlemix as hm

SERIES_LENGTH, FEATURE_COUNT, FIELD_RANGE, CELL_AREA = 20, 2000, 0.2, 4


def simulate_series(rng: np.random.Generator, row_count: int) -> pd.DataFrame:
    """Hurdle NB2 counts, with an independent AR(1) in each part."""
    table = pd.MultiIndex.from_product([range(row_count // SERIES_LENGTH), range(SERIES_LENGTH)], names=["id", "time"])
    table = table.to_frame(index=False).assign(x1=rng.normal(size=len(table)), x2=rng.normal(size=len(table)))

    def sample_process(rho: float) -> np.ndarray:
        innovations = rng.normal(size=(len(table) // SERIES_LENGTH, SERIES_LENGTH))
        innovations[:, 1:] *= np.sqrt(1 - rho**2)
        return signal.lfilter([1], [1, -rho], innovations).ravel()

    mean = np.exp(table.eval("1 + 0.3 * x1 - 0.2 * x2") + 0.6 * sample_process(0.7))
    parent = stats.nbinom(1.5, 1.5 / (1.5 + mean))
    occurs = rng.logistic(size=len(table)) < table.eval("0.2 + 0.5 * x1 - 0.3 * x2") + sample_process(0.8)
    return table.assign(y=occurs * parent.isf((1 - rng.random(len(table))) * parent.sf(0)).clip(1).astype(int))


def simulate_field(rng: np.random.Generator, row_count: int) -> pd.DataFrame:
    """Hurdle gamma amounts on the unit square. A Matern field's spectral density is a t distribution with 2 nu df."""
    points, (x1, x2) = rng.random((row_count, 2)), rng.normal(size=(2, row_count))

    def sample_field() -> np.ndarray:
        field = np.zeros(row_count)
        for frequency in stats.multivariate_t(shape=np.eye(2), df=3).rvs(FEATURE_COUNT, rng) * 2 / FIELD_RANGE:
            field += np.cos(points @ frequency + 2 * np.pi * rng.random())
        return field * np.sqrt(2 / FEATURE_COUNT)

    y = _sample_amounts(
        rng, 0.2 + 0.5 * x1 - 0.3 * x2 + 1.2 * sample_field(), 1 + 0.3 * x1 + 0.2 * x2 + 0.7 * sample_field()
    )
    return pd.DataFrame({"y": y, "x1": x1, "x2": x2, "X": points[:, 0], "Y": points[:, 1]})


def simulate_smooths(rng: np.random.Generator, row_count: int) -> pd.DataFrame:
    table = pd.DataFrame(rng.random((row_count, 3)), columns=["x1", "x2", "x3"])
    occurrence = table.eval("sin(6.2832 * x1) + 4 * (x2 - 0.5) ** 2 - 0.8 * x3")
    log_mean = table.eval("1 + cos(6.2832 * x1) / 2 + exp(-30 * (x2 - 0.4) ** 2) + 0.3 * sin(9.4248 * x3)")
    return table.assign(y=_sample_amounts(rng, occurrence, log_mean))


def _sample_amounts(rng: np.random.Generator, occurrence: Any, log_mean: Any) -> np.ndarray:
    return rng.binomial(1, special.expit(occurrence)) * rng.gamma(2, np.exp(log_mean) / 2)


def write_table(name: str, row_count: str, seed: str, path: str) -> None:
    simulators = {"series": simulate_series, "field": simulate_field, "smooths": simulate_smooths}
    simulators[name](np.random.default_rng(int(seed)), int(row_count)).to_csv(path, index=False)


def time_totals(data: str, grid: str) -> dict[str, Any]:
    """Yearly totals over the survey grid, with the posterior that the first prediction computes."""
    table = pd.read_csv(data)
    cells = pd.read_csv(grid).merge(table[["year"]].drop_duplicates(), how="cross").assign(area=CELL_AREA)
    fitted = hm.fit(data=table, **MODELS["cod"])
    fitted.coefficients()
    return time_repeatedly(lambda: fitted.total(cells, by="year", weights="area"), 1)[0]


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:]) or {}))
