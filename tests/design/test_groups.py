import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from hurdlemix.design import (
    encode_table,
)
from hurdlemix.errors import DataError


def test_unseen_and_missing_groups_have_code_minus_one(build, data):
    spec = build("y ~ x + (1 | b/g)", data[(data.b == "yes") | (data.g != 12)]).spec
    new = {"x": 0.0, "b": ["yes", "no", "maybe", "yes", None], "g": [12, 12, 12, None, 12]}
    codes = encode_table(spec, new).codes
    assert codes["b"].tolist() == [1, 0, -1, 1, -1]
    assert codes["b:g"].tolist() == [spec.factors["b:g"].levels.get_loc("yes:12"), -1, -1, -1, -1]
    assert encode_table(spec, {"x": [0.0]}, groups=False).codes["b:g"].tolist() == [-1]
    with pytest.raises(DataError, match=r"no column 'b'.*population"):
        encode_table(spec, {"x": [0.0]})


def test_labels_match_across_number_and_text(build):
    spec = build("y ~ (1 | g)", {"y": [0, 1, 2], "g": ["007", "7", "8"]}).spec
    assert encode_table(spec, {"g": [7, 8, 9]}).codes["g"].tolist() == [1, 2, -1]
    spec = build("y ~ (1 | g)", {"y": [0, 1, 2], "g": [7, 8, 9]}).spec
    assert encode_table(spec, {"g": ["007", "8"]}).codes["g"].tolist() == [-1, 1]
    assert encode_table(spec, {"g": [9.0, np.nan]}).codes["g"].tolist() == [2, -1]


def test_slash_nests_and_colon_combines(build, data):
    design = build("y ~ (1 | a/b/g)", data, occurrence="~ (1 | b:a)")
    assert list(design.spec.factors) == ["a", "a:b", "a:b:g"]
    assert [len(factor.effects) for factor in design.spec.factors.values()] == [1, 2, 1]
    labels = design.spec.factors["a:b:g"].levels[design.rows.codes["a:b:g"]]
    assert list(labels) == list(data.a + ":" + data.b + ":" + data.g.astype(str))


def test_colliding_combination_labels_stay_distinct(build):
    table = {"y": [0, 1], "a": ["1:2", "1"], "b": ["3", "2:3"]}
    design = build("y ~ (1 | a:b)", table)
    assert sorted(design.rows.codes["a:b"]) == [0, 1]
    assert design.spec.factors["a:b"].levels.is_unique


@pytest.mark.parametrize(
    "relabel",
    [
        str,
        float,
        lambda g: g * 10**17,
        lambda g: 10**30 + g,
        lambda g: (g % 2, g),
        lambda g: g if g % 2 else f"id{g}",
        lambda g: pd.Timestamp(2020, 1, g),
        lambda g: pd.Timestamp(2020, 1, g).date(),
        lambda g: pd.Interval(g, g + 1),
        lambda g: str(g).encode(),
    ],
)
def test_group_labels_may_have_any_type(build, data, relabel):
    table = data.assign(g=[relabel(g) for g in data.g.tolist()])
    design = build("y ~ (1 | g)", table)
    assert_array_equal(pd.factorize(design.rows.codes["g"])[0], pd.factorize(data.g)[0])
    assert_array_equal(encode_table(design.spec, table.iloc[5:9]).codes["g"], design.rows.codes["g"][5:9])


@pytest.mark.parametrize("terms", ["(1 | site)", "(1 | b/site)", "I(site == 'Süd 1')"])
@pytest.mark.parametrize("label", ["süd 1", "Süd 1 ", "Süd1", "Su\u0308d\u00a01"])
def test_label_similar_to_fitted_level_is_refused(build, data, terms, label):
    spec = build(f"y ~ {terms}", data.assign(site="Süd " + data.k.astype(str))).spec
    with pytest.raises(DataError, match="fitted level 'Süd 1' only by case or spaces"):
        encode_table(spec, {"site": ["Süd 2", label], "b": "no"})


def test_similar_labels_are_detected_in_arrow_strings(build):
    table = pd.DataFrame({"y": [0, 1, 2], "g": ["A", "a", "b"]}).convert_dtypes(dtype_backend="pyarrow")
    design = build("y ~ (1 | g)", table)
    assert [problem.kind for problem in design.problems] == ["similar_levels"]
    with pytest.raises(DataError, match="fitted level 'b' only by case"):
        encode_table(design.spec, table.assign(g=table["g"].str.upper()))


def test_similar_label_is_accepted_if_fitted_or_unused(build):
    spec = build("y ~ (1 | g)", {"y": [0, 1, 2], "g": ["A", "a", "b"]}).spec
    labels = pd.Categorical(["a", "A", "new"], categories=["a", "A", "B", "new"])
    assert encode_table(spec, {"g": labels}).codes["g"].tolist() == [1, 0, -1]
