import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hurdlemix.design import (
    encode_table,
    spec_from_json,
    spec_to_json,
)
from hurdlemix.errors import DataError

FORMULA = "y ~ scale(x) * a + poly(z, 2) + bs(x, df=5) + C(k) + flag + offset(log(z)) + (scale(z) | b/g)"


def round_trip_spec(spec):
    return spec_from_json(json.loads(json.dumps(spec_to_json(spec), allow_nan=False)))


@pytest.mark.parametrize("transform_spec", [lambda spec: spec, round_trip_spec])
def test_single_row_encodes_as_in_training(build, data, transform_spec):
    design = build(FORMULA, data, weights="w", coupling={"b": "shared"})
    spec = transform_spec(design.spec)
    assert (spec.options, spec.predictors) == (design.spec.options, design.spec.predictors)
    for row in (0, 17, int(data.x.argmax())):
        for table in (data.drop(columns=["y", "w"]).iloc[[row]], design.frame.iloc[[row]], data.iloc[row].to_dict()):
            rows = encode_table(spec, table)
            for kind in ("fixed", "offset", "codes", "random"):
                for name, expected in getattr(design.rows, kind).items():
                    assert_allclose(getattr(rows, kind)[name], expected[[row]], atol=1e-14)


def test_incomplete_row_keeps_its_index(build, data):
    design = build(FORMULA, data)
    new = data[:4].assign(
        x=data.x[:4].mask([False, True, False, False]), a=data.a[:4].mask([False, False, True, False])
    )
    rows = encode_table(design.spec, new)
    assert rows.complete_mask.tolist() == [True, False, False, True]
    assert_allclose(rows.fixed["count"], design.rows.fixed["count"][:4] * rows.complete_mask[:, None])
    assert not encode_table(design.spec, new.assign(a=None)).complete_mask.any()
    assert encode_table(design.spec, data[:0]).fixed["count"].shape == (0, design.rows.fixed["count"].shape[1])


def test_non_json_levels_match_after_saving(build, data):
    data = data.assign(
        day=pd.to_datetime(data.g, unit="D"), band=pd.cut(data.z, 3), pair=list(zip(data.b, data.k, strict=True))
    )
    design = build("y ~ band + C(day) + (1 | day) + (1 | pair)", data)
    rows = encode_table(round_trip_spec(design.spec), data)
    assert_array_equal(rows.fixed["count"], design.rows.fixed["count"])
    assert_array_equal(list(rows.codes.values()), list(design.rows.codes.values()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": "mids"}, r"'a' has the level 'mids' in row 0.*Did you mean 'mid'"),
        ({"k": 9}, r"'C\(k\)' has the level '9'"),
        ({"x": "n/a"}, r"'x' must hold numbers.*'n/a'"),
        ({"x": np.inf}, r"'x' is inf"),
        ({"z": 0}, r"'log\(z\)' is -inf"),
    ],
)
def test_invalid_new_data_is_refused(build, data, change, message):
    with pytest.raises(DataError, match=message):
        encode_table(build(FORMULA, data).spec, data.assign(**change))


def test_unused_category_is_not_unseen_level(build, data):
    spec = build("y ~ a", data).spec
    new = pd.DataFrame({"a": pd.Categorical(["mid"], categories=["other", "mid"])})
    assert encode_table(spec, new).fixed["count"].tolist() == [[1, 0, 1]]
