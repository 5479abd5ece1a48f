"""Files written by commit 44dc7e2 open with the numbers that it gave."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hurdlemix as hm

pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")

DIRECTORY = Path(__file__).parent / "fixtures" / "format_1"
NAMES = sorted(path.name.removesuffix(".expected.json") for path in DIRECTORY.glob("*.expected.json"))
TABLE = pd.read_csv(DIRECTORY / "table.csv")


def assert_columns_equal(actual, expected):
    expected = pd.DataFrame(expected)
    actual = actual[expected.columns].reset_index(drop=True)
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, check_categorical=False, rtol=1e-7, atol=1e-10)


def assert_released_numbers(fit, name):
    expected = json.loads((DIRECTORY / f"{name}.expected.json").read_text())
    assert (fit.loglik, fit.aic, fit.nobs) == (expected["loglik"], expected["aic"], expected["nobs"])
    assert [problem.kind for problem in fit.problems] == expected["problems"]
    assert_columns_equal(fit.coefficients(), expected["coefficients"])
    assert_columns_equal(fit.test_terms(), expected["test_terms"])
    for scope in ["group", "population", "mode", "typical"]:
        assert_columns_equal(fit.predict(TABLE.iloc[::24], scope=scope), expected[f"predict_{scope}"])
    if "random_effects" in expected:
        assert_columns_equal(fit.variance_components(), expected["variance_components"])
        assert_columns_equal(fit.random_effects().head(4), expected["random_effects"])


@pytest.mark.parametrize("name", NAMES)
def test_format_1_keeps_its_numbers(name):
    assert_released_numbers(hm.load(DIRECTORY / f"{name}.json"), name)


@pytest.mark.parametrize("name", NAMES)
def test_format_1_saved_again_accepts_its_table(name, tmp_path):
    original = hm.load(DIRECTORY / f"{name}.json")
    original.save(tmp_path / "fit.json")
    assert json.loads((tmp_path / "fit.json").read_text())["format_version"] == 2
    fit = hm.load(tmp_path / "fit.json", TABLE)
    assert str(fit.summary()) == str(original.summary())
    rows = fit.design.row_indices
    np.testing.assert_allclose(fit.predict(scope="mode").loc[rows], original.predict(TABLE, scope="mode").loc[rows])
    assert np.isfinite(fit.predict(TABLE.iloc[:2])["estimate"]).all()
