import pickle
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hurdlemix.design import (
    build_design,
    encode_table,
    get_source_column,
    make_options,
)

FORMULA = "y ~ x + k + a + flag + (1 | g)"


def assert_designs_equal(design, other):
    assert design.spec.parts["count"].columns == other.spec.parts["count"].columns
    assert_allclose(design.rows.fixed["count"], other.rows.fixed["count"], rtol=1e-14)
    assert_array_equal(design.rows.codes["g"], other.rows.codes["g"])
    assert_array_equal(design.y, other.y)


@pytest.mark.parametrize(
    "convert",
    [
        lambda table: table.astype({"y": float}),
        lambda table: table.astype({"y": str}),
        lambda table: table.astype({"y": "category", "a": "category", "g": "category"}),
        lambda table: table.astype({"a": pd.CategoricalDtype(["absent", "hi", "lo", "mid", "unused"], ordered=True)}),
        lambda table: table.astype(object),
        lambda table: table.astype({"k": "uint8", "y": "Sparse[int]", "a": "string[python]"}),
        lambda table: table.assign(x=[Decimal(repr(x)) for x in table.x.tolist()]),
        lambda table: table.convert_dtypes(),
        lambda table: table.convert_dtypes(dtype_backend="pyarrow"),
        lambda table: table.set_axis([3] * len(table)),
        lambda table: table.set_axis(table.index[::-1]),
        lambda table: table.set_index(["b", "c"]),
        lambda table: table.to_dict("list"),
        lambda table: {name: column.to_numpy() for name, column in table.items()},
        pl.from_pandas,
        lambda table: pl.from_pandas(table).with_columns(pl.col("a").cast(pl.Categorical)),
        pa.Table.from_pandas,
    ],
)
def test_design_is_equal_for_every_table_type(build, data, convert):
    design, expected = build(FORMULA, convert(data)), build(FORMULA, data)
    assert_designs_equal(design, expected)
    assert design.problems == ()
    assert_allclose(encode_table(expected.spec, convert(data)).fixed["count"], expected.rows.fixed["count"])
    assert_allclose(get_source_column(design, "z").astype(float), data.z)


def test_design_is_independent_of_later_table_edits(build, data):
    arrays = {name: data[name].to_numpy(copy=True) for name in ("y", "x", "z", "w", "g")}
    arrays |= {"y": arrays["y"].astype(float), "a": pd.Categorical(data.a)}
    design = build("y ~ x + a + offset(z) + (1 | g)", pd.DataFrame(arrays, copy=False), weights="w")
    before = pickle.loads(pickle.dumps(design))
    for values in arrays.values():
        values[:] = values[0]
    assert_designs_equal(design, before)
    assert_array_equal(design.rows.offset["count"], data.z)
    assert_array_equal(design.weights, data.w)
    pd.testing.assert_frame_equal(design.frame, before.frame)


def test_frame_keeps_categorical_order(build, data):
    ordered = data.assign(a=pd.Categorical(data.a, sorted(set(data.a), reverse=True), ordered=True))
    pd.testing.assert_extension_array_equal(build("y ~ a", ordered).frame.a.array, ordered.a.array)
    assert build("y ~ a", ordered[ordered.a != "lo"]).frame.a.cat.ordered


def test_source_table_is_unchanged_and_snapshotted(build, data, base_table):
    design = build(FORMULA, data)
    pd.testing.assert_frame_equal(data, base_table)
    data.loc[:, "z"] = 0.0
    del data["z"]
    assert_array_equal(get_source_column(design, "z"), base_table.z)


def test_pickled_design_encodes_new_rows(build, data):
    design = pickle.loads(pickle.dumps(build("y ~ poly(x, 2) * C(a, contr.sum) + (1 | b/g)", data)))
    assert_array_equal(encode_table(design.spec, data).fixed["count"], design.rows.fixed["count"])
    assert design.rows.fixed["count"] is design.rows.fixed["occurrence"]


def test_memory_usage_is_near_matrix_size(build):
    rng = np.random.default_rng(1)
    table = pd.DataFrame(rng.normal(size=(200_000, 10)), columns=list("abcdefghij")).assign(y=1.0)
    tracemalloc.start()
    design = build("y ~ " + " + ".join("abcdefghij"), table)
    max_traced_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max_traced_bytes < 1.5 * design.rows.fixed["count"].nbytes


def test_response_is_optional(build, data):
    assert build("~ x", data).y is None
    assert build("y ~ x", data.drop(columns="y")).y is None
    assert build_design(make_options("y ~ x"), data.assign(y=np.nan), response=False).rows.row_count == 120
    assert build("~ 1", {"x": [1, 2, 3]}).rows.row_count == 3
