"""The sandwich against R (sandwich 3, survey 4, pscl), closed forms and finite differences."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from simulators import simulate_crossed_people, simulate_survey

import hurdlemix as hm
from hurdlemix.estimation import build_objective
from hurdlemix.linalg.finite_differences import compute_jacobian

DATA = simulate_survey()
POISSON = {"family": "poisson", "zeros": "plain"}
SURVEY = {"sampling_weights": "w", "cluster": "psu", "strata": "stratum"}


def fit_poisson(data=DATA, **options):
    return hm.fit("y ~ x + arm", data, **POISSON | options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"cluster": "g"}, [0.2425728, 0.05634984, 0.2824778]),
        ({"robust": True}, [0.09516279, 0.06252576, 0.1376779]),
        ({"cluster": "g", "zeros": "hurdle"}, [0.169799, 0.05244097, 0.2165652, 0.388839, 0.108114, 0.4217026]),
    ],
)
def test_robust_errors_match_vcovcl(options, expected):
    np.testing.assert_allclose(fit_poisson(**options).bse, expected, rtol=2e-4)


def test_survey_fit_matches_svyglm_with_cluster_numbers_that_restart():
    fit = fit_poisson(**SURVEY)
    np.testing.assert_allclose(fit.params, [0.8698418, 0.433673, -0.4359773], atol=1e-5)
    np.testing.assert_allclose(fit.bse, [0.2219865, 0.06392279, 0.2798941], rtol=1e-4)
    pd.testing.assert_frame_equal(fit.coefficients(), fit.update(cluster="g").coefficients())
    assert fit.nobs == len(DATA)


@pytest.mark.parametrize(("column", "value"), [("w", 0), ("w", np.nan), ("x", np.nan), ("y", np.nan)])
def test_dropped_rows_keep_their_clusters(column, value):
    is_inside = ~DATA["g"].isin([0, 1, 7]) & (DATA["x"] > -1)
    fit = fit_poisson(DATA.assign(**{column: DATA[column].where(is_inside, value)}), **SURVEY)
    np.testing.assert_allclose(fit.params, [1.002419, 0.4263862, -0.455485], atol=1e-5)
    np.testing.assert_allclose(fit.bse, [0.1801015, 0.0634174, 0.2405722], rtol=1e-4)
    assert fit.nobs == is_inside.sum()


def test_subpopulation_of_unclustered_rows_matches_svyglm():
    fit = fit_poisson(DATA.assign(w=DATA["w"] * (DATA["x"] > 0)), sampling_weights="w", strata="stratum")
    np.testing.assert_allclose(fit.bse, [0.1932201, 0.124398, 0.2289902], rtol=1e-4)


def test_singleton_stratum_is_centred_on_the_grand_mean_and_named():
    with pytest.warns(hm.FitWarning, match="'z' has only one cluster"):
        fit = fit_poisson(DATA.assign(stratum=DATA["stratum"].where(DATA["g"] != 3, "z")), **SURVEY)
    assert [problem.kind for problem in fit.problems] == ["singleton_stratum"]
    np.testing.assert_allclose(fit.bse, [0.2195767, 0.06377326, 0.2715855], rtol=1e-4)


@pytest.mark.parametrize("formula", ["y ~ x + arm", "y ~ x + (1 | g)"])
def test_results_do_not_depend_on_the_scale_of_the_weights(formula):
    first, second = (
        hm.fit(formula, DATA.assign(w=DATA["w"] * scale), family="poisson", **SURVEY) for scale in (1, 1000)
    )
    pd.testing.assert_frame_equal(first.confint(), second.confint(), rtol=1e-6)
    pd.testing.assert_frame_equal(first.marginal_effects("x"), second.marginal_effects("x"), rtol=1e-6)
    assert (first.loglik, first.aic) == pytest.approx((second.loglik, second.aic))


def test_corrected_variance_is_cr2_in_a_linear_model():
    positives = DATA[DATA["amount"] > 0]
    fit = hm.fit("amount ~ x + arm", positives, family="lognormal", zeros="plain", cluster="g")
    jacobian = fit.estimate.evaluate_contrasts("count", np.eye(3))[1]
    ratios = np.sqrt(fit.compute_sampling_variance(jacobian).corrected_variance) / [0.1920918, 0.05002586, 0.2453799]
    assert np.all((ratios > 0.999) & (ratios < 1.025))  # the minimum leverage of 1 / 18 adds at most 3%


@pytest.mark.parametrize("formula", ["y ~ arm", "y ~ arm + (1 | g)"])
def test_two_arms_of_equal_clusters_give_welch_interval(formula):
    g = np.repeat(np.arange(15), 8)
    rng = np.random.default_rng(1)
    logs = rng.normal(size=15)[g] + rng.normal(size=120)
    data = {"y": np.exp(logs), "g": g, "arm": (g < 4) * 1}
    row = hm.fit(formula, data, family="lognormal", zeros="plain", cluster="g").coefficients().iloc[1]
    treated, control = np.split(logs.reshape(15, 8).mean(axis=1), [4])
    df = (1 / 4 + 1 / 11) ** 2 / (1 / 4**2 / 3 + 1 / 11**2 / 10)  # at equal variances
    margin = stats.t.ppf(0.975, df) * np.hypot(stats.sem(treated), stats.sem(control))
    assert row["conf_high"] - row["estimate"] == pytest.approx(margin, rel=2e-3)


def test_joint_test_of_means_is_hotelling_t_squared():
    rng = np.random.default_rng(2)
    logs = rng.normal(size=(12, 3)) + rng.normal(size=(12, 1))
    data = {"y": np.exp(logs).ravel(), "g": np.repeat(np.arange(12), 3), "time": np.tile(list("abc"), 12)}
    row = hm.fit("y ~ time", data, family="lognormal", zeros="plain", cluster="g").test_terms().iloc[0]
    differences = np.diff(logs)
    t_squared = 12 * differences.mean(axis=0) @ np.linalg.solve(np.cov(differences.T), differences.mean(axis=0))
    assert (row["statistic"], row["den_df"]) == pytest.approx((t_squared * 10 / 22, 10), rel=1e-4)


def test_stratified_mean_has_the_design_degrees_of_freedom():
    g = np.repeat(np.arange(40), 3)
    data = {"y": np.exp(np.random.default_rng(3).normal(size=120)), "g": g, "stratum": g // 2}
    fit = hm.fit("y ~ 1", data, family="lognormal", zeros="plain", cluster="g", strata="stratum")
    row = fit.coefficients().iloc[0]
    assert row["conf_high"] - row["estimate"] == pytest.approx(stats.t.ppf(0.975, 20) * row["std_error"], rel=1e-4)


@pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")
def test_cluster_indicators_get_model_based_variance_and_a_problem():
    data = DATA[DATA["amount"] > 0]
    plain = hm.fit("amount ~ 0 + C(g)", data, family="lognormal", zeros="plain")
    with pytest.warns(hm.FitWarning, match="one cluster alone"):
        robust = plain.update(cluster="g")
    np.testing.assert_allclose(robust.bse[:-1], plain.bse[:-1], rtol=1e-3)


def test_means_and_effects_use_the_sandwich():
    fit = hm.fit("y ~ 1", DATA, **POISSON | SURVEY)
    mean = fit.marginal_means().query("kind == 'mean'").iloc[0]
    assert (mean["estimate"], mean["std_error"]) == pytest.approx((2.119031, 0.3158292), rel=1e-4)  # svymean
    assert fit.total()["estimate"].item() == pytest.approx(14043.92, rel=1e-5)  # svytotal
    assert fit.total(weights="w")["estimate"].item() == pytest.approx(14043.92, rel=1e-5)
    fit = hm.fit("y ~ arm", DATA, **POISSON | SURVEY)
    row = fit.predict({"arm": [0]}, interval="confidence").iloc[0]
    assert row["std_error"] == pytest.approx(row["estimate"] * fit.bse.iloc[0])


def test_rao_scott_test_and_aic_match_the_survey_package():
    large, small = fit_poisson(**SURVEY), hm.fit("y ~ 1", DATA, **POISSON | SURVEY)
    row = hm.compare(small, large, corrected=False).iloc[1]
    design_effects = np.array([10.01780, 1.58478])  # regTermTest(method="LRT")
    information = np.linalg.inv(large.estimate.inverse_information)
    assert row["statistic"] == pytest.approx(131.4731, rel=1e-5)
    df = design_effects.sum() ** 2 / np.sum(design_effects**2)
    assert row["p_value"] == pytest.approx(special.chdtrc(df, df * 131.4731 / design_effects.sum()), rel=5e-3)
    assert large.aic == pytest.approx(2 * np.vdot(information, large.estimate.theta_covariance) - 2 * large.loglik)
    assert hm.compare(small, large)["p_value"][1] > row["p_value"]
    assert np.isnan(large.bic)


def test_likelihood_ratio_under_separation_is_divided_by_the_design_effect():
    data = DATA.assign(rare=(DATA["y"] == 0) & (DATA["x"] > 0.8))
    tables = []
    for options in ({}, {"cluster": "g"}):
        with pytest.warns(hm.FitWarning):
            fit = hm.fit("y ~ x", data, occurrence="~ rare", family="poisson", **options)
        tables.append(fit.test_terms().set_index("term").loc["rare"])
    assert tables[1]["note"].startswith("likelihood-ratio")
    assert tables[1]["p_value"] > 10 * tables[0]["p_value"]


@pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")
def test_joint_test_of_more_contrasts_than_clusters_is_nan():
    data = DATA[DATA["g"] < 4].assign(visit=lambda table: table.groupby("g").cumcount() % 6)
    row = hm.fit("y ~ C(visit)", data, cluster="g", **POISSON).test_terms().iloc[0]
    assert row["df"] == 5
    assert np.isnan(row["p_value"])


def test_methods_that_would_ignore_the_design_are_refused():
    fit = fit_poisson(**SURVEY)
    for method in ("profile", "bootstrap"):
        with pytest.raises(ValueError, match="would ignore"):
            fit.confint(method)
    with pytest.raises(ValueError, match="would ignore"):
        hm.compare(fit, fit.update("y ~ x"), bootstrap=9)
    with pytest.raises(ValueError, match="power simulates the model"):
        hm.power(hm.Model("y ~ x + arm", DATA, **POISSON | SURVEY), fit.parameters)
    with pytest.raises(hm.DataError, match="differ in their clusters"):
        hm.compare(fit, fit_poisson())
    assert hm.compare(fit, fit.update(family="nb2"))["null"][1].startswith("none")


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"w": -DATA["w"]}, {"sampling_weights": "w"}, "not negative, but row 0"),
        ({"w": np.inf}, {"sampling_weights": "w"}, "must be finite"),
        ({"w": 0}, {"sampling_weights": "w"}, "every row has a weight of 0 in 'w'"),
        ({"half": DATA["x"] > 0}, {"cluster": "half"}, "split a group of 'g'"),
        ({"half": DATA["x"] > 0}, {"strata": "half"}, "split a group of 'g'"),
        ({}, {"cluster": "arm"}, "at least 3 clusters"),
        ({"psu": DATA["psu"].shift()}, {"cluster": "psu"}, "missing in row 0"),
        ({}, {"cluster": "psuu"}, "'psu'"),
        ({}, {"group_weights": {"g": "w"}}, "constant within each level"),
        ({}, {"group_weights": {"h": "w"}}, "grouping factors are 'g'"),
        ({}, {"group_weights": "w"}, "must be a dict"),
        ({}, {"robust": "yes"}, "True or False"),
        ({}, {"sampling_weights": "w", "reml": True}, "no restricted form"),
        ({}, {"sampling_weights": "w", "weights": "arm"}, "cannot be combined"),
        ({}, {"robust": True, "occurrence": "~ s(x)"}, "smooths"),
    ],
)
def test_invalid_design_is_refused(changes, options, message):
    with pytest.raises((hm.DataError, hm.FormulaError), match=message):
        hm.fit("y ~ x + (1 | g)", DATA.assign(**changes), **options)


def test_crossed_factors_are_refused():
    with pytest.raises(hm.DataError, match="crossed factors"):
        hm.fit("y ~ x + (1 | person) + (1 | item)", simulate_crossed_people(), robust=True)


@pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"family": "nb2", "zeros": "inflated"},
        {"family": "nb1", "zeros": "plain"},
        {"family": "genpois", "dispersion": "~ x"},
        {"family": "betabinomial", "trials": "n"},
        {"family": "gamma", "link": "cloglog"},
        {"family": "poisson", "classes": 2},
        {"family": "poisson", "coupling": "shared", "integration": "laplace"},
    ],
)
def test_sandwich_matches_differences_of_the_group_likelihoods(options):
    formula, data = "y ~ x + (1 | g)", DATA.assign(n=DATA["y"].max() + 2)
    fit = hm.fit(formula, data, sampling_weights="w", **options)
    compute_logliks = build_objective(fit.design, fit.estimate).compute_group_logliks
    influence = fit.estimate.inverse_information @ compute_jacobian(compute_logliks, fit.estimate.theta, 1e-4)
    fixed = slice(fit.estimate.layout.fixed_size)
    expected = (influence @ influence.T * 18 / 17)[fixed, fixed]
    np.testing.assert_allclose(fit.estimate.theta_covariance[fixed, fixed], expected, atol=2e-3 * expected.max())
    assert np.isfinite(fit.coefficients().query("part == 'count'")["conf_low"]).all()


def test_slope_sd_interval_is_invariant_to_origin_of_covariate():
    data = DATA.assign(amount=DATA["amount"] * np.exp(0.4 * DATA["x"] * np.cos(DATA["g"])))
    options = {"family": "gamma", "occurrence": "~ x", **SURVEY}
    centered, shifted = (
        hm.fit("amount ~ x + (1 + x | g)", table, **options).variance_components().set_index("term").loc[["count:x"]]
        for table in (data, data.assign(x=data["x"] + 2020))
    )
    pd.testing.assert_frame_equal(shifted, centered, rtol=1e-3)


@pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")
def test_part_at_its_limit_leaves_other_intervals_unchanged():
    """Zeros are structural below a threshold of x, so the inflation diverges and the count part fits the other rows."""
    counts = np.random.default_rng(0).binomial(6, special.expit(0.5 * DATA["x"] - 0.5))
    data = DATA.assign(y=counts * (DATA["x"] > -1))
    fit = fit_poisson(data, zeros="inflated", cluster="g")
    expected = fit_poisson(data[fit.predict(kind="at_risk")["estimate"] > 0.5], cluster="g").coefficients()
    assert "cluster_specific" not in [problem.kind for problem in fit.problems]
    pd.testing.assert_frame_equal(fit.coefficients()[:3], expected, rtol=5e-3, atol=1e-4)
