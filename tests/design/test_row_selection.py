import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hurdlemix.design import (
    encode_table,
    replace_response,
)


@pytest.mark.parametrize(
    "convert", [lambda t: t, lambda t: t.convert_dtypes(), lambda t: t.astype(object), pl.from_pandas]
)
def test_missing_value_drops_row_from_every_part(build, data, convert):
    incomplete = data.astype({"flag": "boolean"})
    used = ["y", "x", "z", "a", "g", "flag", "w"]
    for row, name in enumerate([*used, "c"]):
        incomplete[name] = incomplete[name].mask(incomplete.index == row)
    model = {"occurrence": "~ a + flag + (1 | g)", "dispersion": "~ log(z)", "weights": "w"}
    design, expected = build("y ~ scale(x)", convert(incomplete), **model), build("y ~ scale(x)", data[7:], **model)
    assert_allclose(design.rows.fixed["count"], expected.rows.fixed["count"], rtol=1e-14)
    assert_array_equal(design.rows.codes["g"], expected.rows.codes["g"])
    assert_array_equal(design.y, expected.y)
    assert_array_equal(design.rows.fixed["occurrence"], expected.rows.fixed["occurrence"])
    assert_array_equal(design.row_indices, np.arange(7, 120))
    (problem,) = design.problems
    assert problem.kind == "dropped_rows"
    assert "7 of 120" in problem.message
    assert [name for name in data if f"'{name}'" in problem.message] == [name for name in data if name in used]


def test_zero_weight_drops_row_and_level_without_problem(build, data):
    data.loc[data.a == "hi", ["w", "x"]] = [0, np.nan]
    design = build("y ~ x + a", data, weights="w")
    assert design.problems == ()
    assert design.nobs == data.w.sum()
    assert design.spec.predictors["a"] == ("lo", "mid")


def test_missing_response_rows_are_kept_for_averages(build, data):
    complete = build("y ~ x + a + (1 | g)", data, weights="w")
    table = data.astype({"y": float})
    table.loc[[3, 5, 8, 9], "y"] = np.nan
    table.loc[5, "x"], table.loc[8, "w"] = np.nan, 0
    design = build("y ~ x + a + (1 | g)", table, weights="w")
    assert complete.missing_response is None
    assert design.missing_response.row_indices.tolist() == [3, 9]
    missing = replace_response(design, np.where(design.row_indices == 20, np.nan, design.y)).missing_response
    assert missing.row_indices.tolist() == [3, 9, 20]
    assert_array_equal(missing.weights, data.w[[3, 9, 20]])
    assert_array_equal(
        encode_table(design.spec, missing.frame).fixed["count"], complete.rows.fixed["count"][[3, 9, 20]]
    )
