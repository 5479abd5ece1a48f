"""What the benchmarks' child processes do: `python jobs.py NAME JSON_ARGUMENTS` prints its result as JSON."""

import importlib.metadata
import importlib.util
import json
import pickle
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from harness import MAX_RUN_COUNT, time_repeatedly
from workloads import SHAPES, WORKLOADS

import hurdlemix as hm


def read_table(path: str) -> pd.DataFrame:
    return pd.read_csv(path) if path.endswith(".csv") else pd.read_pickle(path)


def write_table(table: pd.DataFrame, path: str) -> None:
    table.to_csv(path, index=False) if path.endswith(".csv") else table.to_pickle(path)


def write_workload(path: str, workload: str, rows: int, seed: int, family: str | None = None) -> None:
    import simulate

    write_table(simulate.simulate_table((WORKLOADS | SHAPES)[workload], rows, seed, family), path)


def write_weighted_workload(path: str, workload: str, rows: int, seed: int) -> None:
    import simulate

    table = simulate.simulate_table(WORKLOADS[workload], rows, seed)
    write_table(table.assign(area=1 + table["g"] % 7 / 4), path)


def write_outcomes(path: str, count: int, rows: int, groups: int, seed: int) -> None:
    import simulate

    write_table(simulate.simulate_outcomes(count, rows, groups, seed), path)


def write_genes(path: str, count: int, rows: int, seed: int) -> None:
    import simulate

    write_table(simulate.simulate_genes(count, rows, seed), path)


def write_salamanders(path: str) -> None:
    write_table(hm.datasets.salamanders(), path)


def time_fit(
    data: str, model: dict[str, Any], runs: int = MAX_RUN_COUNT, fit_path: str | None = None
) -> dict[str, Any]:
    """From a loaded table to a table of coefficients with standard errors."""
    table, fit_model = read_table(data), hm.fit

    def run_fit() -> Any:
        fitted = fit_model(data=table, **model)
        fitted.coefficients()
        return fitted

    times, fitted = time_repeatedly(run_fit, runs)
    if fit_path:
        with open(fit_path, "wb") as file:
            pickle.dump(fitted, file)
    return times | {"loglik": fitted.loglik, "converged": fitted.converged}


def time_method(
    data: str, model: dict[str, Any], name: str, arguments: dict[str, Any], runs: int = 1
) -> dict[str, Any]:
    """A method's first call on a new fit, which includes the fit's lazily computed state."""
    table = read_table(data)
    fits = [hm.fit(data=table, **model) for _ in range(runs)]
    return time_repeatedly(lambda: getattr(fits.pop(), name)(**arguments), runs)[0]


def time_call(label: str, fit_path: str, data: str, model: dict[str, Any], seed: int) -> dict[str, Any]:
    """One row of methods.py, on the fit that `time_fit` pickled."""
    from calls import CALLS, CallContext

    saved_fit = pickle.loads(Path(fit_path).read_bytes())
    fresh = type(saved_fit)(saved_fit.spec, saved_fit.estimate, saved_fit.design, saved_fit.nobs)
    context = CallContext(hm, fresh, read_table(data), model, Path(fit_path).with_suffix(""), seed)
    return time_repeatedly(lambda: CALLS[label](context), 1)[0]


def time_answers(data: str, names: list[str]) -> dict[str, Any]:
    """The calls of answers.py, after a run on a few groups that loads their modules."""
    from answers import CALLS, MODEL

    full_table, times = read_table(data), {}
    for table in full_table[full_table["g"] < 30], full_table:
        fit_time, fitted = time_repeatedly(partial(hm.fit, data=table, **MODEL), 1)
        make_fit = partial(type(fitted), fitted.spec, fitted.estimate, fitted.design, fitted.nobs)
        times["fit"] = fit_time["seconds"] + time_repeatedly(make_fit().coefficients, 1)[0]["seconds"]
        for name in names:
            times[name] = time_repeatedly(partial(CALLS[name], hm, make_fit, table), 1)[0]["seconds"]
    return {"times": times}


def time_long_total(data: str) -> dict[str, Any]:
    from answers import MODEL, TOTAL_ROW_COUNT

    table = read_table(data)
    fitted, grid = hm.fit(data=table, **MODEL), table.sample(TOTAL_ROW_COUNT, replace=True, random_state=0)
    return time_repeatedly(lambda: fitted.total(grid, by="arm", weights="area"), 1)[0]


def time_fit_many(data: str, model: dict[str, Any]) -> dict[str, Any]:
    table, fit_all = read_table(data), hm.fit_many
    names = [column for column in table if column.startswith("y")]

    def run_fit() -> Any:
        fits = fit_all(names, data=table, **model)
        fits.coefficients()
        return fits

    times, fits = time_repeatedly(run_fit, 1)
    return times | {"logliks": fits.status["loglik"][:20].tolist(), "converged": bool(fits.status["converged"].all())}


def time_reading(data: str, package: str) -> dict[str, Any]:
    return time_repeatedly(partial(hm.read_table if package == "hurdlemix" else pd.read_csv, data))[0]


def time_edi_kernels(data: str, model: dict[str, Any]) -> dict[str, Any]:
    if importlib.util.find_spec("edi_kernels") is None:
        return {"absent": True}
    import formulaic
    import numpy as np
    from edi_kernels import fast_hurdle_negbin

    table = read_table(data)

    def run_fit() -> Any:
        matrix = np.asfortranarray(formulaic.model_matrix(model["occurrence"], table, output="numpy"))
        return fast_hurdle_negbin(matrix, table["y"].to_numpy(float), matrix)

    return time_repeatedly(run_fit)[0] | {"version": importlib.metadata.version("edi-kernels")}


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2])) or {}))
