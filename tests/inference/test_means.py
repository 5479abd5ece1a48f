"""The arguments that means and effects share, totals, R-squared and joint tests, against direct calculations."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import hurdlemix as hm
from hurdlemix.inference.sampling import EffectSampler


def average_predictions(fit, rows, weights=None, scope="population"):
    return np.average(fit.predict(rows, scope=scope).estimate, weights=weights)


@pytest.mark.parametrize("scope", ["population", "group", "mode", "typical"])
def test_means_and_effects_follow_at_by_weights_and_scope(kit, data, scope):
    fit, table = kit.named_fit("correlated"), data.assign(half=data["item"] % 2, area=1 + data["item"] ** 2)
    options = {"at": {"x": [-1, 2]}, "by": "half", "weights": "area", "scope": scope, "data": table.drop(columns="x")}
    means = fit.marginal_means("arm", **options).set_index(["arm", "x", "half"]).estimate
    effects = fit.marginal_effects("arm", kind="mean", **options).set_index(["contrast", "x", "half"]).estimate
    rows = table[table.half == 1].assign(x=2)
    a, c = (average_predictions(fit, rows.assign(arm=arm), rows.area, scope) for arm in "ac")
    assert (len(means), len(effects)) == (12, 8)
    assert (means["c", 2, 1], effects["c - a", 2, 1]) == pytest.approx((c, c - a), rel=1e-7)


def test_slope_at_chosen_value_matches_difference(kit, data):
    fit = kit.named_fit("independent")
    below, above = (average_predictions(fit, data.assign(x=1 + step)) for step in (-1e-3, 1e-3))
    slope = fit.marginal_effects("x", at={"x": [1]}, kind="mean").estimate.item()
    assert slope == pytest.approx((above - below) / 2e-3, rel=1e-4)


def test_average_over_weights_levels_equally(kit, data):
    fit, rows = kit.named_fit("fixed"), data[data.x < data.g / 12 - 1]
    expected = fit.predict(rows).estimate.groupby(rows.g).mean().mean()
    assert fit.marginal_means(data=rows, average_over="g").estimate.item() == pytest.approx(expected)


def test_averages_include_rows_with_missing_response(kit, data):
    table = data.assign(y=data.y.mask(data.x > 1))
    fit = kit.quiet_fit("y ~ x + arm + (1 | g)", table, coupling="independent")
    for scope in ("population", "group"):
        options = {"by": "item", "scope": scope}
        pd.testing.assert_frame_equal(fit.marginal_means(**options), fit.marginal_means(data=data, **options))


def test_hypothesis_matches_pairwise_contrast_and_joint_test(kit):
    fit = kit.named_fit("correlated")
    hypothesis = {"b - a": [-1, 1, 0], "c - a": [-1, 0, 1], "c - b": [0, -1, 1]}
    for scale in ("difference", "ratio"):
        pairs = fit.marginal_means("arm", pairwise=True, adjust="holm", scale=scale)
        table = fit.marginal_means("arm", hypothesis=hypothesis, adjust="holm", scale=scale)
        pd.testing.assert_frame_equal(table.iloc[:, 1:], pairs.iloc[:, 2:])
        assert set(table.adjustment) == {"holm"}
    single = {"b - a": hypothesis["b - a"]}
    expected = fit.marginal_means("arm", hypothesis=single).p_value.item()
    assert fit.marginal_means("arm", hypothesis=single, joint=True).p_value.item() == pytest.approx(expected, rel=1e-3)

    table = fit.marginal_means("arm", hypothesis=hypothesis, corrected=False)
    variances = table.std_error.to_numpy() ** 2
    covariance = (variances[0] + variances[1] - variances[2]) / 2
    values = table.estimate.to_numpy()[:2]
    chi_squared = values @ np.linalg.solve([[variances[0], covariance], [covariance, variances[1]]], values)
    joint = fit.marginal_means("arm", hypothesis=hypothesis, joint=True, corrected=False).iloc[0]
    assert (joint.df, joint.p_value) == pytest.approx((2, stats.chi2.sf(chi_squared, 2)))
    of_effects = fit.marginal_effects("arm", kind="mean", hypothesis={"c - b": [-1, 1]}, corrected=False)
    np.testing.assert_allclose(of_effects.iloc[0, 1:].astype(float), table.iloc[2, 1:].astype(float))


def test_joint_test_in_group_scope_uses_posterior_covariance(kit):
    fit, options = kit.named_fit("crossed"), {"by": "item", "scope": "group", "corrected": False}
    hypothesis = {"first two": [1, -1, 0, 0, 0, 0, 0, 0]}
    expected = fit.marginal_means(hypothesis=hypothesis, **options).p_value.item()
    assert fit.marginal_means(hypothesis=hypothesis, joint=True, **options).p_value.item() == pytest.approx(expected)


def test_wald_test_matches_quadratic_form(kit):
    fit = kit.named_fit("correlated")
    hypotheses = [{"count:arm[T.b]": 1, "count:arm[T.c]": -1}, {"count:x": 2, "occurrence:x": -1}]
    matrix = pd.DataFrame(hypotheses, columns=fit.params.index).fillna(0).to_numpy(float)
    values = matrix @ fit.params
    chi_squared = values @ np.linalg.solve(matrix @ fit.cov_params().to_numpy() @ matrix.T, values)
    test = fit.wald_test([*hypotheses, hypotheses[0]], corrected=False).iloc[0]
    assert (test.df, test.statistic, test.p_value) == pytest.approx((2, chi_squared / 2, stats.chi2.sf(chi_squared, 2)))
    assert fit.wald_test({"count:x": 1}).p_value.item() == pytest.approx(fit.pvalues["count:x"], rel=1e-6)


@pytest.mark.parametrize("name", ["correlated", "slopes", "nested", "crossed", "classes"])
def test_total_matches_draws_from_joint_posterior(kit, data, name):
    fit = kit.named_fit(name)
    rows = data[data.g < 8].assign(area=lambda table: 1 + table["item"])
    effects = EffectSampler(fit).sample(np.random.default_rng(0), 6000)
    added = {"count": 0.0, "occurrence": 0.0}
    for factor_name, factor in fit.spec.factors.items():
        codes, columns = (getattr(fit.design.rows, field)[factor_name][rows.index] for field in ("codes", "random"))
        for index, effect in enumerate(factor.effects):
            added[effect.part] = added[effect.part] + (effects[factor_name][:, codes, index] * columns[:, index]).T
    totals = sum(
        row.area * kit.compute_kinds(fit, row.x, row.arm, {part: each[i] for part, each in added.items()})["mean"]
        for i, row in enumerate(rows.itertuples())
    )
    total = fit.total(rows, weights="area").iloc[0]
    assert total.estimate == pytest.approx(rows.area @ fit.predict(rows).estimate, rel=1e-9)
    assert total.estimate == pytest.approx(totals.mean(), rel=0.01)
    parameter_error = kit.compute_delta_error(fit, lambda fit: hm.inference.total(fit, rows, weights="area").estimate)
    assert total.std_error == pytest.approx(np.hypot(totals.std(), parameter_error.item()), rel=0.05)


def test_total_with_crossed_factors_is_invariant_to_slope_covariate_scale():
    rng = np.random.default_rng(0)
    g, item = np.indices((20, 6)).reshape(2, -1)
    x, effects = rng.normal(size=120), rng.normal(0, 0.5, (3, 20))
    y = np.exp(effects[0, g] + effects[1, g] * x + effects[2, item] + rng.normal(0, 0.7, 120))
    expected, shifted, rescaled = (
        hm.fit("y ~ x + (1 + x | g) + (1 | item)", table, family="lognormal", zeros="plain").total()
        for table in ({"y": y, "x": values, "g": g, "item": item} for values in (x, x + 2020, 1e8 * x))
    )
    np.testing.assert_allclose(shifted, expected, rtol=1e-3)
    np.testing.assert_allclose(rescaled, expected, rtol=1e-3)


def test_total_of_new_levels_has_lognormal_variance(kit, data):
    fit = kit.quiet_fit("y ~ 1 + (1 | g)", data, family="poisson", zeros="plain")
    rows = pd.DataFrame({"g": [-1, -1, -1, -2], "year": 1})
    population, group = (fit.total(rows, "year", scope=scope).iloc[0] for scope in ("population", "group"))
    expected_variance = (3**2 + 1) * (population.estimate / 4) ** 2 * np.expm1(fit.covariance("g").iloc[0, 0])
    assert group.estimate == pytest.approx(population.estimate)
    assert group.std_error**2 - population.std_error**2 == pytest.approx(expected_variance, rel=1e-4)


@pytest.mark.parametrize("name", ["fixed", "correlated", "classes", "inflated", "plain"])
def test_r2_matches_monte_carlo(kit, name):
    fit, rows = kit.named_fit(name), pd.DataFrame({"x": [-1.0, 0.3, 1.2], "arm": ["a", "c", "b"]})
    add_effects = kit.make_effect_draws(fit, 1 << 15)
    kinds = [kit.compute_kinds(fit, x, arm, add_effects(x)) for x, arm in rows.to_numpy()]
    q, mean = (np.array([each[kind] for each in kinds]) for kind in ("occurrence", "mean"))
    second = np.array(
        [each["occurrence"] * (each["parent"].var() + each["parent_mean"] ** 2) / each["nonzero"] for each in kinds]
    )
    table = fit.r2(rows).set_index("part")
    parts = {"overall": (1 + 0 * q, mean, second), "occurrence": (1 + 0 * q, q, q), "count": (q, mean / q, second / q)}
    for part, (weights, given_both, square) in parts.items():
        center = np.average(given_both, weights=weights)
        variance = np.average(square, weights=weights) - center**2
        given_x = np.average(given_both, weights=weights, axis=1)
        marginal = np.average((given_x - center) ** 2, weights=weights.sum(axis=1)) / variance
        conditional = np.average((given_both - center) ** 2, weights=weights) / variance
        expected = [marginal, conditional, (conditional - marginal) / (1 - marginal)]
        np.testing.assert_allclose(table.loc[part], expected, atol=0.005)


def test_difference_interval_is_extreme_over_ellipse_of_log_means(kit):
    """With 504 rows and no groups the correction is slight, so the limits follow from the two means alone."""
    fit = kit.quiet_fit("y ~ arm", kit.simulate_data(), family="poisson")
    means = fit.marginal_means("arm", corrected=False).iloc[:2]
    radii = special.ndtri(0.975) * (means.std_error / means.estimate).to_numpy()
    angles = np.linspace(0, 2 * np.pi, 1000)
    a, b = means.estimate.to_numpy()[:, None] * np.exp(radii[:, None] * [np.cos(angles), np.sin(angles)])
    difference, ratio = (fit.marginal_effects("arm", scale=s, kind="mean").iloc[0] for s in ("difference", "ratio"))
    assert (difference.conf_low, difference.conf_high) == pytest.approx(((b - a).min(), (b - a).max()), abs=0.005)
    assert difference.p_value == pytest.approx(ratio.p_value)


def test_separated_level_has_likelihood_ratio_limit(kit):
    table = pd.DataFrame({"y": np.r_[np.tile([0, 0, 1, 1, 2], 20), np.zeros(6)], "a": ["a"] * 100 + ["b"] * 6})
    fit = kit.quiet_fit("y ~ a", table, family="poisson")
    expected = -np.expm1(-stats.chi2.ppf(0.95, 1) / 12)  # solves -2 log((1 - q)^6) = 3.84
    for row in fit.predict({"a": ["b"]}, "occurrence").iloc[0], fit.marginal_means("a", "occurrence").iloc[1]:
        assert (row.estimate, row.conf_low) == (0, 0)
        assert row.conf_high == pytest.approx(expected, rel=0.08)
    likelihood_ratio_p = stats.chi2.sf(2 * (fit.loglik - kit.quiet_fit("y ~ 1", table, family="poisson").loglik), 1)
    for scale in ("difference", "ratio"):
        effect = fit.marginal_effects("a", scale=scale, kind="occurrence").iloc[0]
        assert np.log(effect.p_value) == pytest.approx(np.log(likelihood_ratio_p), rel=0.2)
        assert effect.conf_high == pytest.approx(expected / 0.6 if scale == "ratio" else expected - 0.6, abs=0.05)


@pytest.mark.parametrize(("row_count", "x"), [(6, 0.0), (12, 1.0), (12, 9.0), (60, 2.0)])
def test_lognormal_prediction_interval_is_students(kit, row_count, x):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=row_count), "y": rng.lognormal(size=row_count)})
    matrix, row = np.vander(table.x, 2), np.array([x, 1])
    coefficients, (squares,), *_ = np.linalg.lstsq(matrix, np.log(table.y))
    sd = np.sqrt(squares / (row_count - 2) * (1 + row @ np.linalg.solve(matrix.T @ matrix, row)))
    fit = kit.quiet_fit("y ~ x", table, family="lognormal", zeros="plain")
    limits = np.log(fit.predict({"x": [x]}, interval="prediction")[["pred_low", "pred_high"]].iloc[0])
    np.testing.assert_allclose(
        (limits - row @ coefficients) / sd, stats.t.ppf([0.025, 0.975], row_count - 2), rtol=0.01
    )


def test_two_valued_predictor_gets_contrast(kit, data):
    fit = kit.quiet_fit("y ~ dose + x", data.assign(dose=2 + 3 * (data.arm == "b")))
    pd.testing.assert_frame_equal(fit.marginal_effects("dose"), fit.marginal_effects("dose", values=[2, 5]))


def test_exposure_fixed_by_design_gives_rate_contrast(kit, data):
    table = data.assign(weeks=np.where(data.arm == "a", 8, 2))
    fit = kit.quiet_fit("y ~ arm + offset(log(weeks))", table, family="poisson")
    rates = (table.y / table.weeks).groupby(table.arm).mean()
    with pytest.warns(hm.FitWarning, match="per unit of exposure"):
        effects = fit.marginal_effects("arm").set_index(["contrast", "kind"]).estimate["b - a"]
    assert effects["mean"] == pytest.approx((rates["b"] - rates["a"]) * table.weeks.mean(), rel=1e-4)
    assert effects["mean_via_count"] + effects["mean_via_occurrence"] == pytest.approx(effects["mean"])


def test_exposure_extrapolation_warns(kit, data):
    fit = kit.quiet_fit("y ~ x + offset(log(days))", data.assign(days=1 + data["item"]))
    rows = pd.DataFrame({"x": [0.0], "days": [365]})
    for call in (
        fit.predict,
        fit.total,
        lambda rows: fit.pmf(0, rows),
        lambda rows: fit.marginal_effects("x", data=rows),
    ):
        with pytest.warns(hm.FitWarning, match="extrapolation") as record:
            call(rows)
        assert record[0].filename == __file__


def test_mean_mismatch_warns_with_remedy(kit):
    y = np.random.default_rng(0).gamma(0.5, 5000, 1000)
    table = {"y": y, "arm": np.tile(["a", "b"], 500)}
    with pytest.warns(hm.FitWarning, match="observed mean.*family='gamma'"):
        kit.quiet_fit("y ~ arm", table, family="lognormal", zeros="plain").marginal_effects("arm")
    assert (
        hm.inference.mean_check.check_population_mean(kit.quiet_fit("y ~ arm", table, family="gamma", zeros="plain"))
        is None
    )


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("marginal_means", {"variables": "arm", "hypothesis": {"h": [1, -1]}}, "2 weights, but the table has 3 rows"),
        ("marginal_means", {"variables": "arm", "hypothesis": {"h": [0, 0, 0]}}, "not all 0"),
        ("marginal_means", {"variables": "arm", "joint": True}, "give at least one"),
        ("marginal_means", {"variables": "arm", "adjust": "holm"}, "apply to contrasts"),
        ("marginal_means", {"variables": "arm", "scale": "ratio"}, "apply to contrasts"),
        ("marginal_means", {"variables": "arm", "by": "arm"}, "leave it out of one"),
        ("marginal_means", {"weights": "x"}, "not negative"),
        ("marginal_means", {"average_over": "site"}, "site"),
        ("marginal_effects", {"variable": "arm", "adjust": "tukey"}, "for all pairs"),
        ("marginal_effects", {"variable": "arm", "by": {"x": [1]}}, "use at="),
        ("marginal_effects", {"variable": "arm", "at": {"arm": ["a"]}}, "values="),
        ("marginal_effects", {"variable": "arm", "pairwise": True}, "2 to 100"),
        ("total", {"data": {"x": [0, np.nan], "arm": ["a", "a"]}}, "missing predictor"),
        ("wald_test", {"hypotheses": [{"count:xx": 1}]}, "Did you mean 'count:x'"),
        ("wald_test", {"hypotheses": "count:x = 0"}, "list of dicts"),
    ],
)
def test_invalid_argument_is_refused(kit, method, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(kit.named_fit("fixed"), method)(**arguments)
