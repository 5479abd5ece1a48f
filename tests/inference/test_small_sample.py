"""The small-sample correction against closed forms and dense matrix algebra."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import hurdlemix as hm
from hurdlemix.inference.multiplicity import adjust_p_values

pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")


def fit_normal(formula, table, **options):
    return hm.fit(formula, table.assign(y=np.exp(table.z)), family="lognormal", zeros="plain", **options)


@pytest.fixture(scope="module")
def split_plot():
    """6 blocks of 3 plots of 4 rows: `arm` varies between blocks, and `dose` between plots."""
    rng = np.random.default_rng(0)
    block, plot, _ = np.indices((6, 3, 4)).reshape(3, -1)
    z = 1.5 * rng.normal(size=6)[block] + rng.normal(size=(6, 3))[block, plot] + 0.5 * rng.normal(size=72)
    return pd.DataFrame({"z": z, "block": block, "plot": plot, "arm": block % 2, "dose": np.array(list("abc"))[plot]})


@pytest.fixture(scope="module")
def unbalanced():
    rng = np.random.default_rng(1)
    g, h = rng.choice(9, 70, p=np.arange(1, 10) / 45), rng.integers(5, size=70)
    x = rng.normal(size=9)[g] + 0.3 * rng.normal(size=70)
    z = rng.normal(size=9)[g] + rng.normal(size=5)[h] + 0.7 * rng.normal(size=70)
    return pd.DataFrame({"z": z, "g": g, "h": h, "x": x})


def maximize_dense_likelihood(table, is_restricted):
    """Return the design, the covariance basis, the variance estimates and the maximum, for `z ~ x + (1|g) + (1|h)`."""
    design, z = np.c_[np.ones(len(table)), table.x], table.z.to_numpy()
    basis = np.array([np.equal.outer(*[codes.to_numpy()] * 2) for codes in (table.g, table.h, table.index)], float)

    def compute_deviance(log_variances):
        precision = np.linalg.inv(np.tensordot(np.exp(log_variances), basis, 1))
        information = design.T @ precision @ design
        residuals = z - design @ np.linalg.solve(information, design.T @ precision @ z)
        restriction = is_restricted * np.linalg.slogdet(information / (2 * np.pi))[1]
        return residuals @ precision @ residuals - np.linalg.slogdet(precision / (2 * np.pi))[1] + restriction

    result = optimize.minimize(compute_deviance, np.zeros(3))
    return design, basis, np.exp(result.x), -result.fun / 2 - z.sum()


@pytest.mark.parametrize(("dispersion", "equal_var"), [("~ 1", True), ("~ arm", False)])
def test_two_samples_give_student_or_welch(dispersion, equal_var):
    rng = np.random.default_rng(2)
    first, second = rng.normal(0, 2, 5), rng.normal(1, 0.5, 14)
    table = pd.DataFrame({"z": np.r_[first, second], "arm": ["a"] * 5 + ["b"] * 14})
    test = fit_normal("y ~ arm", table, dispersion=dispersion).test_terms().iloc[0]
    expected = stats.ttest_ind(first, second, equal_var=equal_var)
    assert (test.den_df, test.p_value) == pytest.approx((expected.df, expected.pvalue), rel=1e-3)


@pytest.mark.parametrize("reml", [False, True])
def test_split_plot_gives_exact_f_tests(split_plot, reml):
    means = split_plot.groupby(["block", "plot"]).z.mean().to_numpy().reshape(6, 3)
    residuals = means - means.mean(axis=0) - means.mean(axis=1, keepdims=True) + means.mean()
    dose_statistic = 6 * means.mean(axis=0).var(ddof=1) / (np.square(residuals).sum() / 10)
    arm_statistic = stats.f_oneway(means[::2].mean(axis=1), means[1::2].mean(axis=1)).statistic
    tests = fit_normal("y ~ arm + dose + (1 | block/plot)", split_plot, reml=reml).test_terms()
    np.testing.assert_allclose(tests.den_df, [4, 10], rtol=1e-3)
    np.testing.assert_allclose(tests.statistic, [arm_statistic, dose_statistic], rtol=2e-3)


@pytest.mark.parametrize("reml", [False, True])
def test_compare_gives_exact_f_test(split_plot, reml):
    small = fit_normal("y ~ dose + (1 | block/plot)", split_plot, reml=reml)
    large = small.update("y ~ arm + dose + (1 | block/plot)")
    means = split_plot.groupby("block").z.mean()
    test = hm.compare(small, large).iloc[1]
    assert test.null == "F(1, 4.0)"
    assert test.p_value == pytest.approx(stats.ttest_ind(means[::2], means[1::2]).pvalue, rel=2e-3)
    assert hm.compare(small, large, corrected=False).p_value[1] == pytest.approx(stats.chi2.sf(test.statistic, 1))


def test_joint_test_gives_hotelling():
    rng = np.random.default_rng(3)
    g, t = np.repeat(np.arange(9), 5), np.tile(np.arange(5.0), 9)
    z = rng.normal(size=9)[g] + (0.5 + rng.normal(size=9)[g]) * t + 0.2 * rng.normal(size=45)
    fit = fit_normal("y ~ t + (1 + t | g)", pd.DataFrame({"z": z, "g": g, "t": t}))
    lines = np.polyfit(t[:5], z.reshape(9, 5).T, 1)
    t_squared = 9 * lines.mean(axis=1) @ np.linalg.solve(np.cov(lines), lines.mean(axis=1))
    test = fit.test_jointly(*fit.estimate.evaluate_contrasts("count", np.array([[1, 0], [0, 1], [1, 1.0]])))
    assert test[:3] == pytest.approx((2, 7, t_squared * 7 / 16), rel=2e-3)


def test_crossed_correction_matches_dense_algebra(unbalanced):
    design, basis, fitted, _ = maximize_dense_likelihood(unbalanced, is_restricted=False)
    restricted = maximize_dense_likelihood(unbalanced, is_restricted=True)[2]
    fitted_precision, precision = (np.linalg.inv(np.tensordot(each, basis, 1)) for each in (fitted, restricted))
    estimator = np.linalg.solve(design.T @ fitted_precision @ design, design.T @ fitted_precision)[1]
    gradient = estimator @ basis @ estimator
    products = (
        precision - precision @ design @ np.linalg.solve(design.T @ precision @ design, design.T @ precision)
    ) @ basis
    information = np.einsum("jab,kba->jk", products, products) / 2

    fit = fit_normal("y ~ x + (1 | g) + (1 | h)", unbalanced)
    variance = fit.compute_sampling_variance(fit.estimate.evaluate_contrasts("count", np.array([[0, 1.0]]))[1])
    std_error = np.sqrt(gradient @ np.linalg.solve(information, gradient))
    increase = gradient @ (restricted - fitted)
    assert increase > 0.1 * std_error
    # Fisher scoring stops at a step of 0.05 standard errors.
    assert variance.corrected_variance - variance.variance == pytest.approx(increase, abs=0.05 * std_error)
    expected_df = 2 * variance.corrected_variance**2 / std_error**2
    assert 1 / variance.inverse_df == pytest.approx(expected_df, rel=0.02)


def test_reml_matches_dense_algebra_and_survives_saving(unbalanced, tmp_path):
    _, _, variances, loglik = maximize_dense_likelihood(unbalanced, is_restricted=True)
    fit = fit_normal("y ~ x + (1 | g) + (1 | h)", unbalanced, reml=True)
    estimates = [*fit.variance_components().estimate, np.exp(fit.params["dispersion:Intercept"])]
    np.testing.assert_allclose(estimates, np.sqrt(variances), rtol=1e-3)
    assert fit.loglik == pytest.approx(loglik, abs=1e-4)
    fit.save(tmp_path / "fit.json")
    loaded = hm.load(tmp_path / "fit.json")
    assert loaded.spec.options.reml
    pd.testing.assert_frame_equal(loaded.confint(), fit.confint())


def test_frequency_weights_equal_repeated_rows(unbalanced):
    table = unbalanced.assign(w=1 + unbalanced.index % 3)
    weighted = fit_normal("y ~ x + (1 | g)", table, weights="w")
    repeated = fit_normal("y ~ x + (1 | g)", table.loc[table.index.repeat(table.w)])
    pd.testing.assert_frame_equal(weighted.confint(), repeated.confint(), rtol=1e-3)


def test_heavy_tailed_gamma_uses_pearson_dispersion():
    y = np.random.default_rng(4).lognormal(0, 1.4, (2, 200))
    fit = hm.fit("y ~ arm", {"y": y.ravel(), "arm": np.repeat([0, 1], 200)}, family="gamma", zeros="plain")
    dispersion = np.square(y / y.mean(axis=1, keepdims=True) - 1).sum() / 398
    row = fit.coefficients().iloc[1]
    assert row.conf_high - row.estimate == pytest.approx(stats.t.ppf(0.975, 398) * np.sqrt(dispersion / 100), rel=1e-3)


def test_separated_coefficient_inverts_likelihood_ratio(tmp_path):
    data = {"y": [1, 2, 0] * 6 + [0] * 7, "arm": ["a"] * 18 + ["b"] * 7}
    hm.fit("y ~ arm", data, family="poisson").save(tmp_path / "fit.json")
    fit = hm.load(tmp_path / "fit.json")

    def compute_statistic(shift):
        def compute_deviance(intercept):
            return 2 * (18 * np.logaddexp(0, intercept) - 12 * intercept + 7 * np.logaddexp(0, intercept + shift))

        return optimize.minimize_scalar(compute_deviance).fun + 2 * (12 * np.log(2 / 3) + 6 * np.log(1 / 3))

    for level in (0.9, 0.95, 0.99):
        row = fit.coefficients(level, corrected=False).query("part == 'occurrence'").iloc[1]
        assert row.estimate == row.conf_low == -np.inf
        assert compute_statistic(row.conf_high) == pytest.approx(stats.chi2.ppf(level, 1), rel=0.01)
    expected_p_value = stats.chi2.sf(compute_statistic(0), 1)
    assert row.p_value == pytest.approx(expected_p_value, rel=1e-4)
    uncorrected, corrected = (fit.test_terms(corrected=each).set_index("part").p_value for each in (False, True))
    assert uncorrected["occurrence"] == pytest.approx(expected_p_value, rel=1e-4)
    f_statistic = 22 * np.expm1(compute_statistic(0) / 25)
    assert corrected["occurrence"] == pytest.approx(stats.f.sf(f_statistic, 1, 22), rel=1e-4)


@pytest.mark.filterwarnings("error::hurdlemix.FitWarning")
def test_singular_fit_is_reported_without_warning():
    fit = hm.fit("count ~ spp + mined + (1 | site)", hm.datasets.salamanders())
    assert [problem.kind for problem in fit.problems] == ["boundary"]


def test_large_sample_correction_is_continuous():
    """The first fit is corrected from its working model, and the second from its observed information alone."""
    rng = np.random.default_rng(5)
    for group_count, has_working_model in [(250, True), (600, False)]:
        g = np.repeat(np.arange(group_count), 4)
        data = {"y": rng.poisson(np.exp(2 + rng.normal(size=group_count)[g])), "g": g, "arm": g % 2}
        fit = hm.fit("y ~ arm + (1 | g)", data, family="poisson", zeros="plain")
        assert bool(len(fit.correction.derivatives)) == has_working_model
        table = fit.confint()
        np.testing.assert_allclose((table.conf_high - table.conf_low) / table.std_error, 2 * 1.96, rtol=0.02)


def test_p_value_adjustments_match_definitions():
    p_values = np.array([0.03, np.nan, 0.01, 0.4, 0.02])
    np.testing.assert_allclose(adjust_p_values(p_values, "holm"), [0.06, np.nan, 0.04, 0.4, 0.06])
    np.testing.assert_allclose(adjust_p_values(p_values, "bonferroni"), [0.12, np.nan, 0.04, 1, 0.08])
    for method in ("bh", "by"):
        expected = stats.false_discovery_control(np.delete(p_values, 1), method=method)
        np.testing.assert_allclose(np.delete(adjust_p_values(p_values, method), 1), expected)


def test_large_nested_factors_give_anova_total():
    """300 sites of 3 plots exceed the dense limit, so each factor has its own working model."""
    rng = np.random.default_rng(6)
    site, plot, _ = np.indices((300, 3, 2)).reshape(3, -1)
    z = 0.3 * rng.normal(size=300)[site] + rng.normal(size=(300, 3))[site, plot] + 0.5 * rng.normal(size=1800)
    fit = fit_normal("y ~ 1 + (1 | site/plot)", pd.DataFrame({"z": z, "site": site, "plot": plot}))
    effect = fit.correction.effects["site", 0]
    expected_total = z.reshape(300, -1).mean(axis=1).var(ddof=1)
    assert (effect.df, effect.restricted_total) == pytest.approx((299, expected_total), rel=0.01)


def test_aliased_variance_is_not_treated_as_known(split_plot):
    fit = fit_normal("y ~ arm + dose + (1 | block)", split_plot[split_plot.block < 2])
    between, within = fit.test_terms().den_df
    assert 1 < between < 2
    assert within == pytest.approx(24 - 4, rel=1e-3)
    assert np.isnan(fit.variance_components().conf_high[0])


def test_singular_unbalanced_fit_detects_large_difference():
    """Satterthwaite's df is near 0 here, but the 10 small groups show that the SD is far below the difference."""
    rng = np.random.default_rng(7)
    g = np.repeat(np.arange(12), [300, 300] + [4] * 10)
    fit = fit_normal("y ~ arm + (1 | g)", pd.DataFrame({"z": rng.normal(size=640) + g % 2, "g": g, "arm": g % 2}))
    test = fit.test_terms().iloc[0]
    assert fit.variance_components().estimate[0] == 0
    assert test.den_df == pytest.approx(4)
    assert test.p_value == pytest.approx(fit.pvalues["count:arm"])
    assert test.p_value < 0.02


@pytest.mark.parametrize("formula", ["y ~ x + (1 + x | g)", "y ~ x + (1 | g) + (1 | h)", "y ~ x + (1 | g/h)"])
def test_estimate_modes_match_posterior_modes(unbalanced, formula):
    y = np.random.default_rng(8).poisson(np.exp(1 + unbalanced.z / 2))
    fit = hm.fit(formula, unbalanced.assign(y=y), family="poisson", zeros="plain")
    assert fit.estimate.modes.keys() == fit.posterior.mode.keys()
    for name, modes in fit.estimate.modes.items():
        np.testing.assert_allclose(modes, fit.posterior.mode[name], atol=1e-3)


@pytest.mark.parametrize(("ratio", "is_exact"), [(0.85, True), (0.05, False)])
def test_negative_variance_estimate_gives_exact_t_test_within_wald_bound(ratio, is_exact, tmp_path):
    """The group means have `ratio` times the variance that the residuals imply, so the fitted SD is 0."""
    g, within = np.repeat(np.arange(6), 10), np.tile(np.linspace(-1, 1, 10), 6)
    means = np.tile([-1, 0, 1], 2) * np.sqrt(ratio * within[:10].var(ddof=1) / 10) + 0.4 * (np.arange(6) > 2)
    fit = fit_normal("y ~ arm + (1 | g)", pd.DataFrame({"z": means[g] + within, "g": g, "arm": 1 * (g > 2)}))
    fit.save(tmp_path / "fit.json")
    row = hm.load(tmp_path / "fit.json").coefficients().iloc[1]
    assert fit.variance_components().estimate[0] == 0
    expected = stats.ttest_ind(means[3:], means[:3])
    expected_high = expected.confidence_interval().high if is_exact else fit.coefficients(corrected=False).conf_high[1]
    assert row.conf_high == pytest.approx(expected_high, rel=1e-3)
    assert (row.p_value == pytest.approx(expected.pvalue, rel=1e-3)) == is_exact
    assert fit.test_terms().p_value[0] == pytest.approx(row.p_value)
    # The likelihood ratio is scaled by the residual mean square over the fitted variance, whatever the group means.
    test = hm.compare(fit.update("y ~ 1 + (1 | g)"), fit).iloc[1]
    inflation = within[:10].var(ddof=1) / np.exp(2 * fit.params["dispersion:Intercept"])
    assert test.p_value == pytest.approx(stats.f.sf(4 * np.expm1(test.statistic / inflation / 4), 1, 4), rel=1e-2)


def test_negative_variance_estimate_gives_exact_f_test():
    g, within = np.repeat(np.arange(9), 10), np.tile(np.linspace(-1, 1, 10), 9)
    means = np.tile([-1, 0, 1], 3) * np.sqrt(0.085 * within[:10].var(ddof=1)) + np.repeat([0, 0.5, 0.2], 3)
    fit = fit_normal("y ~ C(arm) + (1 | g)", pd.DataFrame({"z": means[g] + within, "g": g, "arm": g // 3}))
    assert fit.test_terms().p_value[0] == pytest.approx(stats.f_oneway(*means.reshape(3, 3)).pvalue, rel=1e-3)


def test_population_mean_upper_limit_follows_variance_interval(split_plot):
    """The MOVER limit for a lognormal mean, from the 6 block means, which the residuals hardly affect."""
    means = split_plot.groupby("block").z.mean().to_numpy()
    fit = fit_normal("y ~ 1 + (1 | block)", split_plot.assign(z=means[split_plot.block] + 0.01 * split_plot.z))
    variance = means.var(ddof=1)
    distance = (5 * variance / stats.chi2.ppf(0.025, 5) - means.var()) / 2
    expected = np.hypot(stats.t.ppf(0.975, 5) * np.sqrt(variance / 6), distance)
    for table in fit.predict(split_plot[:1], scope="population"), fit.marginal_means():
        assert np.log(table.conf_high / table.estimate).item() == pytest.approx(expected, rel=0.05)


def test_group_prediction_does_not_treat_zero_variance_as_known():
    g, within = np.repeat(np.arange(30), 4), np.tile([-1.5, -0.5, 0.5, 1.5], 30)
    table = pd.DataFrame({"z": within + 0.55 * (-1) ** g, "g": g})
    fit = fit_normal("y ~ 1 + (1 | g)", table)
    assert fit.variance_components().estimate[0] == 0
    group, typical = (fit.predict(table[:1], scope=scope).iloc[0] for scope in ("group", "typical"))
    assert group.std_error == pytest.approx(typical.std_error)
    assert 1.5 < np.log(group.conf_high / group.conf_low) / np.log(typical.conf_high / typical.conf_low) < 3


@pytest.mark.parametrize("slope_sd", [0, 0.5])
def test_prediction_intervals_are_invariant_to_origin_of_slope_covariate(unbalanced, slope_sd, tmp_path):
    rng = np.random.default_rng(2)
    table = unbalanced.assign(z=unbalanced.z + slope_sd * rng.normal(size=9)[unbalanced.g] * unbalanced.h)
    centered = fit_normal("y ~ h + (1 + h | g)", table.assign(h=table.h - 2))
    fit_normal("y ~ h + (1 + h | g)", table.assign(h=table.h + 2020)).save(tmp_path / "fit.json")
    for scope in ("group", "mode", "population"):
        actual = hm.load(tmp_path / "fit.json").predict(table.assign(h=table.h + 2020), scope=scope)
        np.testing.assert_allclose(actual, centered.predict(table.assign(h=table.h - 2), scope=scope), rtol=1e-3)


def test_balanced_sd_interval_is_exact_without_residual_noise(split_plot):
    means = split_plot.groupby("block").z.mean().to_numpy()
    fit = fit_normal("y ~ 1 + (1 | block)", split_plot.assign(z=means[split_plot.block] + 0.001 * split_plot.z))
    expected = np.sqrt(5 * means.var(ddof=1) / stats.chi2.isf([0.025, 0.975], 5))
    np.testing.assert_allclose(
        fit.variance_components().loc[0, ["conf_low", "conf_high"]].tolist(), expected, rtol=5e-3
    )


def test_binary_sd_interval_is_as_wide_as_profile_interval():
    """The working model's degrees of freedom alone put the lower limit one standard error below the estimate."""
    successes = np.array([0, 0, 0, 0, 0, 1, 1, 2, 3, 4, 5, 7, 8, 10, 11, 12, 13, 13, 0, 2])
    data = {"y": successes, "n": np.full(20, 13), "g": np.arange(20)}
    fit = hm.fit("y ~ 1 + (1 | g)", data, family="binomial", zeros="plain", trials="n")
    default, profile = (fit.confint(method, terms="sd").iloc[0] for method in ("wald", "profile"))
    assert default.conf_low == pytest.approx(profile.conf_low, rel=0.1)
    assert profile.conf_high < default.conf_high < 1.5 * profile.conf_high


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_intervals_are_finite_where_fitted_total_variance_is_zero():
    data = {"g": [0, 4, 4, 4], "t": [0.047, -0.441, -0.831, 0.361], "x": [1.265, -0.966, 0.482, -0.469]}
    fit = hm.fit("y ~ x + (1 + t | g)", data | {"y": [5.05, 2.08, 5.701, 3.357]}, family="lognormal", zeros="plain")
    table = fit.coefficients()
    assert (table["conf_high"] - table["estimate"] > 1.96 * table["std_error"]).all()
    assert np.isfinite(table["conf_high"]).all()
