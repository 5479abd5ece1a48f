import copy
import json
import pickle

import numpy as np
import pandas as pd
import pytest

from hurdlemix import DataError
from hurdlemix.design import encode_table, spec_from_json, spec_to_json, take_rows

FORMULA = (
    "y ~ s(x) + s(log(z + 1), bs='cc', by=a) + s(x, z, k=8, by=w) + ar1(day | a:b, by=scale(x)) + ou(z)"
    " + matern(x, z | ar1(k)) + matern(x, z | b) + known(c) + car(g)"
)


@pytest.fixture(scope="module")
def design(build, base_table):
    table = base_table.assign(day=pd.Timestamp("2024-01-01") + pd.to_timedelta(7 * base_table["k"], unit="D"))
    matrices = {
        "c": pd.DataFrame(np.eye(5) + 0.3, list("tsrqp"), list("tsrqp")),
        "g": pd.DataFrame(np.eye(20, k=1) + np.eye(20, k=-1)),
    }
    return build(FORMULA, table, matrices=matrices, dispersion="~ s(z, bs='cr')")


def assert_rows_equal(actual, expected):
    for name in ("fixed", "smooths"):
        assert getattr(actual, name).keys() == getattr(expected, name).keys()
        for key, array in getattr(expected, name).items():
            np.testing.assert_allclose(getattr(actual, name)[key], array, atol=1e-11)
    np.testing.assert_equal(*({k: vars(v) for k, v in rows.structured.items()} for rows in (actual, expected)))


def test_saved_spec_rebuilds_rows(design):
    saved = json.loads(json.dumps(spec_to_json(design.spec), allow_nan=False))
    spec = spec_from_json(saved)
    assert spec_to_json(spec) == saved
    assert spec.options == design.spec.options
    assert_rows_equal(encode_table(spec, design.frame.iloc[5::9]), take_rows(design.rows, slice(5, None, 9)))


def test_pickled_design_rebuilds_rows(design):
    restored = pickle.loads(pickle.dumps(design))
    assert_rows_equal(encode_table(restored.spec, restored.frame), design.rows)


def test_empty_table_is_encoded(design):
    assert_rows_equal(encode_table(design.spec, design.frame.iloc[:0]), take_rows(design.rows, slice(0)))


@pytest.mark.parametrize("section", ["matrices", "structured_terms", "smooths"])
def test_misshapen_array_is_refused(design, section):
    saved = spec_to_json(design.spec)
    paths = [(name, key) for name, node in saved[section].items() for key in node if "base64" in str(node[key])]
    assert paths
    for name, key in paths:
        damaged = copy.deepcopy(saved)
        damaged[section][name][key]["shape"].append(1)
        with pytest.raises(DataError, match="damaged"):
            spec_from_json(damaged)
