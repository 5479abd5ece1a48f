from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from hurdlemix.design import (
    replace_response,
)
from hurdlemix.design.columns import to_labels
from hurdlemix.errors import DataError


@pytest.mark.parametrize(
    "convert",
    [
        lambda table, order: table.astype({"a": pd.CategoricalDtype(order)}),
        lambda table, order: pl.from_pandas(table).with_columns(pl.col("a").cast(pl.Enum(order))),
    ],
)
def test_categorical_level_order_is_kept(build, data, convert):
    assert build("y ~ a", convert(data, ["lo", "mid", "hi"])).spec.predictors["a"] == ("lo", "mid", "hi")


@pytest.mark.parametrize("convert", [int, Decimal, lambda value: Decimal(value + 10**30), str])
def test_long_ids_stay_distinct_with_missing_value(build, data, convert):
    ids = pd.Series([None, *(convert(10**18 + g) for g in data.g[1:].tolist())], dtype=object)
    assert_array_equal(build("y ~ (1 | g)", data.assign(g=ids)).rows.codes["g"], data.g[1:] - 10)


@pytest.mark.parametrize("terms", ["(1 | plot)", "C(plot)"])
def test_ids_merged_as_floats_are_refused(build, data, terms):
    with pytest.raises(DataError, match="'plot' is used as a factor"):
        build(f"y ~ {terms}", data.assign(plot=1e18 + data.g))


def test_counts_with_rounding_error_are_rounded(build):
    inexact = np.array([0.28 * 25, 0.57 * 100, 0.3 - 0.1 - 0.2])
    table = {"y": inexact, "n": [*inexact[:2], 1], "w": [*inexact[:2], 1]}
    design = build("y ~ 1", table, family="binomial", trials="n", weights="w")
    assert_array_equal([design.y, design.rows.trials, design.weights], [[7, 57, 0], [7, 57, 1], [7, 57, 1]])
    assert_array_equal(replace_response(design, inexact).y, [7, 57, 0])
    assert_array_equal(build("y ~ 1", {"y": inexact[:2]}, family="gamma").y, inexact[:2])


@pytest.mark.parametrize("value", [7.000001, 1e12 + 0.5])
def test_fractional_count_is_refused(build, value):
    with pytest.raises(DataError, match="not a whole number"):
        build("y ~ 1", {"y": [0, value]})


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
@pytest.mark.parametrize(("low", "high"), [(0, 128), (5, 9), (-4, 20)])
def test_integer_labels_match_sorted_distinct_values(dtype, low, high):
    values = np.random.default_rng(0).integers(low, high, 100).astype(dtype)
    labels, (expected_levels, expected_codes) = to_labels(values), np.unique(values, return_inverse=True)
    assert labels.categories.dtype == dtype
    assert labels.levels == tuple(expected_levels.tolist())
    assert np.array_equal(labels.codes, expected_codes)
