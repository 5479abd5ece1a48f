"""Separation, what cannot be estimated, and boundaries, carried through every table."""

import numpy as np
import pandas as pd
import pytest

import hurdlemix as hm
from hurdlemix import inference
from hurdlemix.inference import (
    coefficients,
    marginal_effects,
    marginal_means,
    pmf,
    predict,
    simulate,
    variance_components,
)

FORMULA = "y ~ x + arm + (1 | g)"


@pytest.mark.parametrize("level", ["a", "c"])
@pytest.mark.parametrize("coupling", ["correlated", "independent"])
def test_all_zero_level_is_separated(kit, data, level, coupling):
    empty = data.arm == level
    fit = kit.quiet_fit(FORMULA, data.assign(y=data.y.mask(empty, 0)), coupling=coupling)
    without = kit.quiet_fit(FORMULA, data[~empty], coupling=coupling)
    for scope in ("population", "group"):
        table = predict(fit, scope=scope, interval="prediction")
        assert (table.loc[empty, ["estimate", "conf_low", "pred_low"]] == 0).all(axis=None)
        assert table.std_error[empty].isna().all()
        assert table.conf_high[empty].between(1e-4, table.estimate[~empty].mean(), inclusive="neither").all()
        pd.testing.assert_frame_equal(table[~empty].iloc[:, :4], predict(without, scope=scope), rtol=5e-3)
    assert predict(fit, kind="positive_mean").estimate.isna().equals(empty)
    assert (pmf(fit, [0, 3])[empty] == [1, 0]).all()
    assert not simulate(fit, 3, seed=0)[empty].any()

    slopes, others = (marginal_effects(f, "x").set_index("kind").estimate for f in (fit, without))
    for kind in ("mean", "mean_via_count", "mean_via_occurrence", "occurrence"):
        assert slopes[kind] == pytest.approx(others[kind] * 2 / 3, rel=5e-3)
    assert marginal_means(fit, "arm").set_index("arm").estimate[level] == 0
    tests, smaller = inference.test_terms(fit), inference.test_terms(without)
    is_separated = tests.note.str.contains("likelihood-ratio")
    assert tests.part[is_separated].tolist() == ["occurrence", "both"]
    assert (tests.p_value[is_separated] < 1e-10).all()
    np.testing.assert_allclose(tests.statistic[~is_separated], smaller.statistic[~is_separated], rtol=5e-3)
    assert tests.note.ne("").equals(tests.term.eq("arm"))


@pytest.mark.parametrize(("row_count", "can_be_positive"), [(5, True), (40, True), (200, False)])
def test_prediction_interval_of_all_zero_level_is_one_sided(kit, row_count, can_be_positive):
    """After n zeros the upper limit of P(Y > 0) is about 1.92 / n, which is under 2.5% from 77 rows."""
    table = {"y": [0, 1, 2, 3, 5, 4] * 30 + [0] * row_count, "arm": ["a"] * 180 + ["b"] * row_count}
    fit, new = kit.quiet_fit("y ~ arm", table, family="poisson"), {"arm": ["b"]}
    row = predict(fit, new, interval="prediction").iloc[0]
    assert (row.pred_low, row.pred_high > 0) == (0, can_be_positive)
    assert row.pred_high <= 7
    assert predict(fit, new, interval="prediction", corrected=False).pred_high.item() == 0
    assert predict(fit, new, "positive_mean", interval="prediction").isna().all(axis=None)


def test_prediction_interval_of_small_level_with_no_zeros_includes_zero(kit):
    table = {"y": [0, 1, 2, 3, 5, 4] * 30 + [3, 4, 5], "arm": ["a"] * 180 + ["b"] * 3}
    fit = kit.quiet_fit("y ~ arm", table, family="poisson")
    assert predict(fit, {"arm": ["b"]}, interval="prediction").pred_low.item() == 0


def test_levels_with_no_zeros_or_only_ones(kit, data):
    y = data.y.mask((data.arm == "b") & (data.y == 0), 2).mask((data.arm == "c") & (data.y > 0), 1)
    fit = kit.quiet_fit(FORMULA, data.assign(y=y))
    for scope in ("population", "group", "typical"):
        assert (predict(fit, kind="occurrence", scope=scope).estimate[data.arm == "b"] == 1).all()
        assert (predict(fit, kind="positive_mean", scope=scope).estimate[data.arm == "c"] == 1).all()
        assert np.isfinite(predict(fit, scope=scope)).all(axis=None)


def test_collinear_columns_touch_nothing_else(kit, data):
    fit = kit.quiet_fit("y ~ x + twice + arm + (1 | g)", data.assign(twice=2 * data.x))
    plain = kit.named_fit("correlated")
    pd.testing.assert_frame_equal(predict(fit), predict(plain), rtol=1e-3)
    tests = inference.test_terms(fit)
    assert tests.p_value.isna().equals(tests.term.eq("twice"))
    np.testing.assert_allclose(tests.statistic.dropna(), inference.test_terms(plain).statistic, rtol=1e-3)
    assert marginal_effects(fit, "x").estimate.isna().all()


def test_perfect_correlation_gives_finite_tables(kit):
    fit = kit.quiet_fit("count ~ spp + mined + (1 | site)", hm.datasets.salamanders())
    assert np.isfinite(coefficients(fit).select_dtypes("number")).all(axis=None)
    table = variance_components(fit)
    assert np.isfinite(table.select_dtypes("number")).all(axis=None)
    correlation = table.iloc[2]
    assert abs(correlation.estimate) == pytest.approx(1, abs=1e-4)
    assert correlation.conf_high - correlation.conf_low > 0.2
    assert np.isfinite(predict(fit)).all(axis=None)


def test_no_group_variation(kit, data):
    same = pd.concat([data.iloc[::9].assign(g=g) for g in range(8)], ignore_index=True)
    fit = kit.quiet_fit("y ~ x + (1 | g)", same)
    assert np.isfinite(coefficients(fit).select_dtypes("number")).all(axis=None)
    table = variance_components(fit)
    sds, correlation = table.iloc[:2], table.iloc[2]
    assert (sds.conf_low == 0).all()
    assert sds.conf_high.between(0.1, 1).all()
    assert (correlation.conf_low, correlation.conf_high) == (-1, 1)
    fixed = predict(kit.quiet_fit("y ~ x", same))
    for scope in ("population", "group"):
        pd.testing.assert_frame_equal(predict(fit, scope=scope).iloc[:, :2], fixed.iloc[:, :2], rtol=1e-3)


def test_poisson_limit_matches_poisson_fit(kit, data):
    narrow = data.assign(y=np.where(data.y > 0, 2 + data["item"] % 3, 0))
    nb2, poisson = (kit.quiet_fit("y ~ x + arm", narrow, family=family) for family in ("nb2", "poisson"))
    for method in (predict, lambda fit: marginal_effects(fit, "x")):
        columns = ["estimate", "std_error"]
        pd.testing.assert_frame_equal(method(nb2)[columns], method(poisson)[columns], rtol=2e-3)
    pd.testing.assert_frame_equal(*(inference.test_terms(fit, corrected=False) for fit in (nb2, poisson)), rtol=2e-3)
    assert (inference.test_terms(nb2).query("part == 'count'").den_df < (narrow.y > 0).sum()).all()
