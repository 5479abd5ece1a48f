"""Smooths as terms of a formula."""

import numpy as np
import pandas as pd
import pytest

from hurdlemix import DataError
from hurdlemix.design import encode_table, take_rows
from hurdlemix.design.smooths.cubic import make_regression_spline


def test_parts_share_one_basis(build, data):
    design = build("y ~ s(x) + z", data, dispersion="~ s(x)")
    assert design.spec.parts["count"].columns == ("Intercept", "z", "s(x)[x]")
    assert list(design.spec.smooths) == ["count:s(x)", "occurrence:s(x)", "dispersion:s(x)"]
    for rows in (design.rows, take_rows(design.rows, [3, 1])):
        first, *others = rows.smooths.values()
        assert first.flags.f_contiguous
        assert first.shape[1] == 8
        assert all(other is first for other in others)


def test_smooth_of_expression_equals_smooth_of_column(build, data):
    actual, expected = build("y ~ s(log(z + 1))", data), build("y ~ s(v)", data.assign(v=np.log(data["z"] + 1)))
    assert np.array_equal(actual.rows.smooths["count:s(log(z + 1))"], expected.rows.smooths["count:s(v)"])
    assert list(actual.spec.predictors) == ["z"]


@pytest.mark.parametrize(("value_count", "expected_counts"), [(5, [3, 3]), (2, [])])
def test_few_distinct_values_shrink_the_basis(build, data, value_count, expected_counts):
    spec = build("y ~ s(v)", data.assign(v=data.index % value_count)).spec
    assert [smooth.penalized_count for smooth in spec.smooths.values()] == expected_counts
    assert spec.parts["count"].columns == ("Intercept", "s(v)[v]")


def test_by_factor_gives_one_smooth_for_each_level(build, data):
    design = build("y ~ a + s(x, by=a)", data, occurrence="~ 1")
    assert [smooth.level for smooth in design.spec.smooths.values()] == ["hi", "lo", "mid"]
    for name, smooth in design.spec.smooths.items():
        columns = np.hstack([design.rows.fixed["count"][:, smooth.columns], design.rows.smooths[name]])
        assert np.array_equal(columns.all(axis=1), data["a"] == smooth.level)
        assert not columns[data["a"] != smooth.level].any()
    with pytest.raises(DataError, match="level 'new'"):
        encode_table(design.spec, data.assign(a="new"))


def test_by_ordered_factor_omits_the_first_level(build, data):
    table = data.assign(a=pd.Categorical(data["a"], ["lo", "mid", "hi"], ordered=True))
    design = build("y ~ s(x, by=a)", table, occurrence="~ 1")
    assert list(design.spec.smooths) == ["count:s(x, by=a)[mid]", "count:s(x, by=a)[hi]"]
    assert encode_table(design.spec, data).fixed["count"] == pytest.approx(design.rows.fixed["count"])


def test_by_number_includes_its_main_effect(build, data):
    design = build("y ~ s(x, by=z)", data)
    assert design.spec.parts["count"].columns[1:] == ("s(x, by=z)[Intercept]", "s(x, by=z)[x]")
    assert design.rows.fixed["count"][:, 1] == pytest.approx(data["z"])


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("s(a)", "must hold numbers"),
        ("s(I(0 * x))", "at least 2 distinct"),
        ("s(I(1e80 * x))", "rescale"),
        ("s(x, I(2 * x))", "on a line"),
        ("s(x, k=500, by=C(g))", "limit of 2,000"),
    ],
)
def test_unusable_smooth_is_refused(build, data, term, message):
    with pytest.raises(DataError, match=message):
        build(f"y ~ {term}", data)


def test_cubic_basis_matches_scipy_natural_spline():
    from scipy.interpolate import CubicSpline

    x = np.random.default_rng(0).lognormal(sigma=3, size=3000)  # many knots fall in one cell of the lookup table
    basis = make_regression_spline(np.unique(x), 30, is_cyclic=False)
    spline = CubicSpline(basis.knots, basis.evaluate_columns(basis.knots[:, np.newaxis]), bc_type="natural")
    assert basis.evaluate_columns(x[:, np.newaxis]) == pytest.approx(spline(x), rel=1e-6, abs=1e-5)
