"""Over random models, every route to a fit gives the same numbers. HURDLEMIX_TEST_SEEDS=300 runs more models."""

import json
import os

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from random_models import simulate_model

import hurdlemix as hm
from hurdlemix.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")

TABLE_METHODS = ["coefficients", "test_terms", "variance_components"]
CONTAINERS = [
    pl.from_pandas,
    pa.Table.from_pandas,
    lambda table: table.to_dict("list"),
    lambda table: table.convert_dtypes().astype({"arm": "category"}).set_axis(table.index[::-1]),
]
FILE_WRITERS = {
    "csv": lambda table, path: table.to_csv(path, index=False),
    "txt": lambda table, path: table.to_csv(path, index=False, sep=";", decimal=",", encoding="utf-16"),
    "tsv": lambda table, path: table.to_csv(path, index=False, sep="\t", na_rep="NA"),
    "parquet": lambda table, path: table.to_parquet(path),
    "xlsx": lambda table, path: table.to_excel(path, index=False),
    "dta": lambda table, path: table.to_stata(path, write_index=False),
}


@pytest.fixture(scope="module", params=range(int(os.environ.get("HURDLEMIX_TEST_SEEDS", "5"))))
def model(request):
    return simulate_model(request.param)


@pytest.fixture(scope="module")
def fit(model):
    return hm.fit(f"y {model.right_side}", model.table, **model.options)


def assert_tables_equal(actual, expected):
    actual = actual[expected.columns].reset_index(drop=True)
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=1e-8, atol=1e-12)


def test_fit_many_equals_fit(model, fit):
    fits = hm.fit_many(["y"], model.right_side, model.table, **model.options)
    status = fits.status.iloc[0]
    assert (status["loglik"], status["nobs"], status["converged"]) == (fit.loglik, fit.nobs, fit.converged)
    assert all(problem.message in status["message"] for problem in fit.problems)
    for method in TABLE_METHODS:
        assert_tables_equal(getattr(fits, method)(), getattr(fit, method)())


def test_command_line_equals_api(model, fit, tmp_path, capsys):
    model.table.to_csv(tmp_path / "data.csv", index=False)
    flags = [f"--{name}={value}" for name, value in model.options.items()]
    exit_code = main(["fit", str(tmp_path / "data.csv"), f"y {model.right_side}", *flags, "--json"])
    assert exit_code == (0 if fit.converged else 3)
    output = json.loads(capsys.readouterr().out)
    assert output["loglik"] == fit.loglik
    assert_tables_equal(
        pd.DataFrame(output["coefficients"]).fillna(np.nan), fit.coefficients().replace([np.inf, -np.inf], np.nan)
    )


def test_loaded_fit_equals_original(model, fit, tmp_path):
    fit.save(tmp_path / "fit.json")
    loaded, new_rows = hm.load(tmp_path / "fit.json"), model.table.iloc[::40].reset_index(drop=True)
    assert str(loaded.summary()) == str(fit.summary())
    for method in TABLE_METHODS:
        assert_tables_equal(getattr(loaded, method)(), getattr(fit, method)())
    for scope in ["group", "population"]:
        assert_tables_equal(loaded.predict(new_rows, scope=scope), fit.predict(new_rows, scope=scope))
    np.testing.assert_array_equal(hm.load(tmp_path / "fit.json", model.table).simulate(seed=0), fit.simulate(seed=0))


def test_fit_is_invariant_to_row_order(model, fit):
    shuffled = fit.update(data=model.table.sample(frac=1, random_state=0))
    assert shuffled.converged == fit.converged
    assert shuffled.loglik == pytest.approx(fit.loglik, abs=1e-3)
    actual, expected = shuffled.coefficients(), fit.coefficients()
    np.testing.assert_allclose(actual["std_error"], expected["std_error"], rtol=5e-3)
    assert not ((actual["estimate"] - expected["estimate"]).abs() > 0.01 * expected["std_error"]).any()


def test_fit_is_invariant_to_container_and_file_format(model, fit, tmp_path):
    """Estimation sees only the design, so equal designs give equal fits. One table is also refitted."""
    tables = [convert(model.table) for convert in CONTAINERS]
    for extension, write in FILE_WRITERS.items():
        if extension != "dta" or "flag" not in model.right_side:  # Stata has no boolean type
            write(model.table, tmp_path / f"data.{extension}")
            tables.append(hm.read_table(tmp_path / f"data.{extension}"))
    fit.save(tmp_path / "fit.json")
    for table in tables:
        design = hm.Model(f"y {model.right_side}", table, **model.options).design
        for name, part in fit.spec.parts.items():
            assert design.spec.parts[name].columns == part.columns
            np.testing.assert_array_equal(design.rows.fixed[name], fit.design.rows.fixed[name])
        assert hm.load(tmp_path / "fit.json", table).nobs == fit.nobs  # compares every raw column
    assert_tables_equal(fit.update(data=tables[-2]).coefficients(), fit.coefficients())
