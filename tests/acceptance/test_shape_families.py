"""Fits of the families that have a shape: their options, limits and comparisons."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import hurdlemix as hm
from hurdlemix.presentation.report.description import format_equations, format_fit_call

pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")
ROW_COUNT = 600


def make_table(parent, zero_fraction=0.3, seed=0):
    rng = np.random.default_rng(seed)
    y = parent.rvs(ROW_COUNT, seed=rng) * (rng.random(ROW_COUNT) >= zero_fraction)
    g = np.arange(ROW_COUNT) % 30
    return pd.DataFrame({"y": y, "x": rng.normal(size=ROW_COUNT), "g": g, "arm": np.take(list("abc"), g % 3)})


def get_boundary_message(fit):
    return " ".join(problem.message for problem in fit.problems if problem.kind == "boundary")


@pytest.fixture(scope="module")
def amounts():
    return make_table(hm.Tweedie(2, 1.5, 1.4), zero_fraction=0)


@pytest.fixture(scope="module")
def proportions():
    table = make_table(hm.Beta(0.4, 5))
    return table.assign(y=table["y"].mask((table.index % 7 == 0) & (table["y"] > 0), 1))


def test_default_zeros_follow_family(amounts):
    tweedie = hm.fit("y ~ x", amounts, family="tweedie")
    gamma = tweedie.update(family="gamma")
    assert (tweedie.spec.options.zeros, gamma.spec.options.zeros) == ("plain", "hurdle")
    assert gamma.update(family="tweedie").loglik == pytest.approx(tweedie.loglik)
    assert tweedie.update(zeros="hurdle").update(formula="y ~ 1").spec.options.zeros == "hurdle"


@pytest.mark.parametrize(("family", "message"), [("tweedie", "power is one constant"), ("gamma", "has no shape")])
def test_shape_formula_is_refused_without_shape_predictors(amounts, family, message):
    with pytest.raises(hm.FormulaError, match=message):
        hm.fit("y ~ x", amounts, family=family, shape="~ x")


@pytest.mark.parametrize(("family", "shape"), [("tweedie", {"power": 2.0}), ("gengamma", {"Q": -1.0})])
def test_parameters_outside_family_are_refused(amounts, family, shape):
    model = hm.Model("y ~ 1", amounts.query("y > 0"), family=family, zeros="plain")
    values = hm.Parameters(count={"Intercept": 0}, dispersion={"Intercept": 0}, shape=shape)
    for method in (model.loglik, model.simulate):
        with pytest.raises(hm.DataError, match="is no distribution"):
            method(values)


def test_power_has_interval_within_range_and_no_test_of_zero(amounts):
    rows = make_table(hm.Tweedie(2, 0.3, 1.9), zero_fraction=0)[:40]
    for table in (amounts, rows.assign(y=rows["y"] * np.exp(rows["x"] / 3))):
        fit = hm.fit("y ~ x", table, family="tweedie")
        power = fit.coefficients().set_index("term").loc["power"]
        assert power["part"] == "shape" and np.isnan(power["p_value"])
        for method in ("wald", "sandwich", "profile"):
            interval = fit.confint(method=method, terms="power").iloc[0]
            assert 1 <= interval["conf_low"] < power["estimate"] < interval["conf_high"] <= 2


@pytest.mark.parametrize("scale", [1e-6, 1e9])
def test_tweedie_fit_does_not_depend_on_units(amounts, scale):
    fit, scaled = (
        hm.fit("y ~ x + (1 | g)", amounts.assign(y=amounts["y"] * each), family="tweedie") for each in (1, scale)
    )
    assert scaled.converged
    assert scaled.loglik + (amounts["y"] > 0).sum() * np.log(scale) == pytest.approx(fit.loglik, abs=1e-4)
    for name in ("shape:power", "count:x"):
        assert (scaled.params[name], scaled.bse[name]) == pytest.approx((fit.params[name], fit.bse[name]), rel=1e-3)
    occurrence, expected = (each.predict(amounts[:2], "occurrence", "population") for each in (scaled, fit))
    pd.testing.assert_frame_equal(occurrence, expected, rtol=1e-3)


@pytest.mark.parametrize(("parent", "power", "side"), [(hm.Poisson(2), 1.01, "lower"), (hm.Gamma(2, 1), 1.99, "upper")])
def test_tweedie_power_at_limit_is_boundary(parent, power, side):
    fit = hm.fit("y ~ 1", make_table(parent, zero_fraction=0, seed=1), family="tweedie")
    assert fit.converged and fit.params["shape:power"] == pytest.approx(power)
    assert f"power is at its {side} bound" in get_boundary_message(fit)


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x + (1 | g)"])
def test_gengamma_without_mean_is_boundary_with_finite_mean(amounts, formula):
    table = amounts.assign(y=(amounts["y"] > 0) * stats.invgamma(0.5).rvs(ROW_COUNT, random_state=1))
    fit = hm.fit(formula, table, family="gengamma", dispersion="~ arm")
    assert fit.converged and "mean may not exist" in get_boundary_message(fit)
    d = fit.params["dispersion:Intercept"] + np.array([0, *fit.params.filter(like="dispersion:arm")])
    assert np.exp(d.max()) * fit.params["shape:Q"] == pytest.approx(-0.9, abs=1e-4)
    assert np.isfinite(fit.predict(table[:3], interval="prediction")).all(axis=None)
    assert fit.residuals("pearson").isna().all()


@pytest.mark.parametrize(("frequency", "expected"), [(1, 3), (5, 5), (100, 10)])
def test_gengamma_bound_on_q_grows_with_weighted_count(frequency, expected):
    table = {"y": np.linspace(0.02, 1, 50), "w": np.full(50, frequency)}
    fit = hm.fit("y ~ 1", table, family="gengamma", zeros="plain", weights="w")
    assert fit.params["shape:Q"] == pytest.approx(expected) and "Q is at its upper bound" in get_boundary_message(fit)


def test_gengamma_bound_on_q_includes_gamma_fit():
    table = {"y": stats.gamma.ppf((np.arange(40) + 0.5) / 40, 0.04)}
    gamma, gengamma = (hm.fit("y ~ 1", table, family=name, zeros="plain") for name in ("gamma", "gengamma"))
    assert gengamma.loglik > gamma.loglik - 1e-6


def test_bootstrap_interval_of_power_stays_in_range_after_widening():
    fit = hm.fit("y ~ 1", {"y": [0, 0.4, 1.1, 2.9, 0.2, 5.0]}, family="tweedie")
    with ThreadPoolExecutor(1) as executor:
        interval = fit.confint(method="bootstrap", terms="power", n=8, seed=1, executor=executor).iloc[0]
    assert 1 == interval["conf_low"] < interval["estimate"] < interval["conf_high"] <= 2


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_power_has_interval_beside_infinite_coefficient(amounts):
    table = amounts[:60].query("arm != 'c' or y > 0")
    rows = hm.fit("y ~ 1", table, family="tweedie", zeros="hurdle", occurrence="~ arm").coefficients()
    assert np.isposinf(rows["conf_high"]).any() and 1 < rows["conf_low"].iloc[-1] < rows["conf_high"].iloc[-1] < 2


def test_power_interval_is_symmetric_on_logit_scale(amounts):
    fit = hm.fit("y ~ x", amounts[:30], family="tweedie")
    wald, corrected = (fit.coefficients(corrected=each).iloc[-1] for each in (False, True))
    fraction = wald["estimate"] - 1
    margin = stats.norm.ppf(0.975) * wald["std_error"] / (fraction * (1 - fraction))
    expected = 1 + special.expit(special.logit(fraction) + np.array([-margin, margin]))
    assert [wald["conf_low"], wald["conf_high"]] == pytest.approx(expected)
    assert corrected["conf_low"] < wald["conf_low"] and wald["conf_high"] < corrected["conf_high"]


@pytest.mark.parametrize(("family", "parent"), [("lognormal", hm.LogNormal(0, 0.8)), ("gamma", hm.Gamma(2, 1.5))])
def test_compare_tests_special_cases_of_gengamma(family, parent):
    table = make_table(parent)
    small, large = (hm.fit("y ~ x", table, family=name) for name in (family, "gengamma"))
    test = hm.compare(small, large, corrected=False).iloc[1]
    assert test["null"] == "chi2(1)" and not large.problems
    assert 0.01 < test["p_value"] == pytest.approx(stats.chi2.sf(2 * (large.loglik - small.loglik), 1))
    assert hm.compare(small, large).loc[1, "p_value"] == pytest.approx(test["p_value"], abs=0.02)
    varying = (fit.update(dispersion="~ x") for fit in (small, large))
    assert hm.compare(*varying)["p_value"].isna().all()


def test_check_suggests_gengamma_and_compare_families_prefers_it():
    table = make_table(hm.GenGamma(2, 0.5, -0.9))
    assert "family='gengamma'" in str(hm.fit("y ~ x", table, family="gamma").check())
    assert hm.compare_families("y ~ x", table).loc[0, "family"] == "gengamma"


@pytest.mark.parametrize("family", ["gamma", "lognormal", "gengamma"])
def test_check_suggests_tweedie_when_variance_grows_more_slowly_than_squared_mean(family):
    x = np.random.default_rng(0).normal(size=ROW_COUNT)
    table = {"x": x, "y": hm.Tweedie(np.exp(1.5 + x), 1, 1.2).rvs(seed=1)}
    checks = hm.fit("y ~ x", table, family=family).check().table
    (message,) = checks.query("check == 'dispersion'")["message"]
    assert "more slowly" in message and "family='tweedie'" in message


def test_zoib_rootogram_has_one_panel_for_each_subset(proportions):
    fit = hm.fit("y ~ x", proportions, family="zoib")
    (ax,) = fit.plot("rootogram").axes
    assert [bar.get_height() ** 2 for bar in ax.containers[0]] == pytest.approx(list(fit.frequencies()["observed"]))
    assert len(fit.plot("rootogram", by="arm").axes) == 3


def test_zoib_mean_counts_zeros_and_ones():
    y = np.concatenate([np.zeros(20), np.ones(10), stats.beta.ppf((np.arange(70) + 0.5) / 70, 4, 6)])
    fit = hm.fit("y ~ 1", {"y": y}, family="zoib")
    prediction = fit.predict(interval="prediction").iloc[0]
    assert prediction["estimate"] == pytest.approx(0.38, abs=2e-4)
    assert (prediction["pred_low"], prediction["pred_high"]) == (0, 1)
    assert fit.pmf([0, 1])[0] == pytest.approx([0.2, 0.1])
    ones = fit.frequencies().iloc[-1]
    assert (ones["value"], ones["observed"]) == ("1", 10) and ones["expected"] == pytest.approx(10, abs=1)


def test_ones_are_refused_by_beta_and_not_compared_with_a_density(proportions):
    with pytest.raises(hm.DataError, match="zoib"):
        hm.fit("y ~ x", proportions, family="beta")
    with pytest.raises(hm.DataError, match="probability and the other a density"):
        hm.compare(*(hm.fit("y ~ x", proportions, family=name) for name in ("zoib", "gamma")))


def test_zoib_without_ones_is_beta(proportions):
    table = proportions.query("y < 1")
    zoib, beta = (hm.fit("y ~ x + (1 | g)", table, family=name) for name in ("zoib", "beta"))
    assert zoib.loglik == pytest.approx(beta.loglik, abs=1e-4)
    shape = zoib.coefficients().iloc[-1]
    assert shape["estimate"] == -np.inf and np.isfinite(shape["conf_high"])
    assert any("family='beta'" in problem.message for problem in zoib.problems)
    assert zoib.predict()["estimate"].tolist() == pytest.approx(beta.predict()["estimate"].tolist(), rel=1e-3)


def test_zoib_levels_with_only_ones_or_no_ones(proportions):
    table = proportions.query("arm != 'c' or y < 1")
    table = table.assign(y=table["y"].mask(table["arm"] == "b", np.ceil(table["y"])))
    fit = hm.fit("y ~ arm", table, family="zoib", shape="~ arm")
    assert fit.converged and fit.params.filter(like="shape:arm").tolist() == [np.inf, -np.inf]
    assert fit.loglik == pytest.approx(hm.Model("y ~ arm", table, family="zoib", shape="~ arm").loglik(fit.parameters))
    means = fit.predict(pd.DataFrame({"arm": list("abc")}), "positive_mean")
    assert means["estimate"].tolist() == pytest.approx(
        table.query("y > 0").groupby("arm")["y"].mean().tolist(), abs=0.01
    )
    assert 0.9 < means.loc[1, "conf_low"] < 1 == means.loc[1, "estimate"]
    assert np.isfinite(fit.residuals("quantile")).all() and np.isfinite(fit.check().table["statistic"]).all()


@pytest.mark.parametrize(
    "options",
    [{"family": "tweedie"}, {"family": "gengamma", "link": "poisson"}, {"family": "zoib", "shape": "~ x"}],
    ids=lambda options: options["family"],
)
def test_fit_is_saved_and_described(amounts, proportions, options, tmp_path):
    table = proportions if "shape" in options else amounts
    fit = hm.fit("y ~ x + (1 | g)", table, **options)
    fit.save(tmp_path / "fit.json")
    loaded = hm.load(tmp_path / "fit.json")
    assert str(loaded.summary()) == str(fit.summary())
    pd.testing.assert_frame_equal(loaded.predict(table[:3]), fit.predict(table[:3]))
    assert ("s", f"is {fit.spec.distribution.family.shape_meaning}") in format_equations(fit.spec)
    assert "zeros=" not in format_fit_call(fit.spec)
