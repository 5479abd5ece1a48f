"""Cubic regression splines whose knots come from the positive rows."""

import numpy as np
import pandas as pd
import pytest

import hurdlemix as hm
from hurdlemix.design import replace_response

FORMULA, NAME = "~ s(x, bs='cr', k=6)", "count:s(x, bs='cr', k=6)"


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    x = rng.random(200)
    return pd.DataFrame({"x": x, "y": (rng.random(200) < x) * np.exp(np.sin(7 * x) + 0.3 * rng.normal(size=200))})


def test_count_part_equals_the_fit_to_the_positive_rows_after_loading(table, tmp_path):
    options, new = {"family": "lognormal", "reml": True}, pd.DataFrame({"x": [-0.2, 0.01, 0.5, 1.3]})
    hm.fit(f"y {FORMULA}", table, **options).save(tmp_path / "fit.json")
    actual = hm.load(tmp_path / "fit.json").predict(new, kind="positive_mean")
    expected = hm.fit(f"y {FORMULA}", table.query("y > 0"), zeros="truncated", **options).predict(new)
    np.testing.assert_allclose(actual[["estimate", "std_error"]], expected[["estimate", "std_error"]], rtol=5e-3)


@pytest.mark.parametrize("positive_count", [5, 50])
def test_replaced_response_gives_the_columns_of_a_new_design(build, table, positive_count):
    y = 1.0 * (table.index < positive_count)
    original, expected = (build(f"y {FORMULA}", each, family="gamma") for each in (table, table.assign(y=y)))
    actual = replace_response(original, y)
    assert np.array_equal(actual.rows.smooths[NAME], expected.rows.smooths[NAME])
    assert actual.rows.smooths[NAME].shape == original.rows.smooths[NAME].shape
    assert np.array_equal(*actual.rows.smooths.values()) == (positive_count < 6)
