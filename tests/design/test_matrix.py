import formulaic
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from hurdlemix.design import (
    encode_table,
    expand_weights,
    spec_from_json,
    spec_to_json,
)
from hurdlemix.errors import DataError


def assert_matches_formulaic(design, right_hand_side, table):
    expected = formulaic.model_matrix(right_hand_side, table, context={})
    assert design.spec.parts["count"].columns == tuple(expected.columns)
    assert_allclose(design.rows.fixed["count"], expected.to_numpy(dtype=float), atol=1e-12)
    term_columns = {str(term): tuple(columns) for term, columns in expected.model_spec.term_indices.items()}
    assert [term.columns for term in design.spec.parts["count"].terms] == list(term_columns.values())


@pytest.mark.parametrize(
    "right_hand_side",
    [
        "1",
        "x + a + flag",
        "0 + a + b",
        "a - 1",
        "-1 + x:a",
        "a * b * x",
        "a:b:c",
        "0 + a:b",
        "a / b + c / x",
        "(a + b + x)^2 - a:b",
        "(a + c)**2",
        "x:z + a",
        "C(k) * x",
        "C(a, contr.sum) * C(c, contr.helmert)",
        "C(a, contr.treatment('mid')) + C(k, contr.poly) + C(c, contr.diff)",
        "C(a, Treatment(reference='lo')) + C(k, contr.SAS)",
        "C(a, levels=['lo', 'mid', 'hi'])",
        "scale(x) + center(z) + scale(k, center=False) + scale(log(z), center=2, scale=3)",
        "poly(x, 3) * b + poly(z, 2, raw=True)",
        "bs(x, df=5):b + bs(z, knots=[2, 3], degree=2)",
        "bs(x, df=5, include_intercept=True)",
        "0 + bs(x, df=5, include_intercept=True)",
        "log(z + 1) + np.sqrt(z) + I(x ** 2) + I(x * z / 2 - 1) + I(x > 0) + I(a == 'lo') + C(x > 0)",
    ],
)
def test_columns_match_formulaic(build, data, right_hand_side):
    assert_matches_formulaic(build(f"y ~ {right_hand_side}", data), right_hand_side, data)


FACTORS = st.sampled_from(["a", "b", "c", "x", "z", "C(k, contr.sum)", "poly(x, 2)"])


TERMS = st.recursive(
    FACTORS, lambda inner: st.builds("({} {} {})".format, inner, st.sampled_from("+*:/"), inner), max_leaves=5
)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(["", "0 + "]), TERMS)
def test_generated_terms_match_formulaic(build, base_table, start, terms):
    assert_matches_formulaic(build(f"y ~ {start}{terms}", base_table), start + terms, base_table)


def test_parts_with_equal_terms_share_one_matrix(build, data):
    fixed = build("y ~ x + a", data, occurrence="~ x+a").rows.fixed
    assert fixed["count"] is fixed["occurrence"]
    assert fixed["count"].flags.f_contiguous


def test_weights_match_expanded_table(build, data):
    right_hand_side = "scale(x) + center(k) + poly(z, 3) + bs(x, df=7) + poly(scale(k), 2)"
    design = expand_weights(build(f"y ~ {right_hand_side}", data, weights="w"))
    assert design.weights is None
    assert design.nobs == data.w.sum()
    assert_matches_formulaic(design, right_hand_side, data.loc[data.index.repeat(data.w)].reset_index(drop=True))


@pytest.mark.parametrize("terms", ["{}:x", "0 + {}", "0 + {}:a", "a * {}", "{} / x", "(0 + {} | g)"])
@pytest.mark.parametrize("boolean", ["flag", "I(flag)", "I(label == 'yes')", "I(!(label != 'yes'))"])
def test_boolean_is_coded_as_two_level_factor(build, data, terms, boolean):
    data["label"] = np.where(data.flag, "yes", "no")
    design, expected = (build("y ~ " + terms.format(name), data) for name in (boolean, "label"))
    rows = encode_table(spec_from_json(spec_to_json(design.spec)), data.astype({"flag": int}))
    assert_array_equal(rows.fixed["count"], expected.rows.fixed["count"])
    assert_array_equal(rows.random.get("g", 0), expected.rows.random.get("g", 0))


def test_boolean_contrast_is_named_after_its_column(build, data):
    spec = build("y ~ flag + flag:x", data).spec
    assert spec.parts["count"].columns == ("Intercept", "flag", "flag[False]:x", "flag[True]:x")
    with pytest.raises(DataError, match=r"'flag' was fitted as a boolean, but is 2"):
        encode_table(spec, {"flag": [2], "x": [0]})
