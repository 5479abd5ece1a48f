"""Marginal likelihoods and posteriors against sums over a fine grid, written from the model's definition."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats
from simulators import simulate_hurdle_counts

import hurdlemix as hm
from hurdlemix.posterior import compute_posterior


def sum_row_logliks(rows, values, count_effect, occurrence_effect, inflated=False):
    """Return the sum over `rows` at each value of the effects."""
    total = 0
    size = np.exp(values.dispersion["Intercept"])
    for y, x in zip(rows["y"], rows["x"], strict=True):
        mean = np.exp(values.count["Intercept"] + values.count["x"] * x + count_effect)
        logit = values.occurrence["Intercept"] + values.occurrence["x"] * x + occurrence_effect
        log_zero = -size * np.log1p(mean / size)
        if y == 0:
            structural = special.log_expit(-logit)
            total = total + (np.logaddexp(structural, special.log_expit(logit) + log_zero) if inflated else structural)
        else:
            log_parent = special.gammaln(y + size) - special.gammaln(size) - special.gammaln(y + 1)
            log_parent = log_parent + log_zero + y * np.log(mean / (mean + size))
            total = total + special.log_expit(logit) + log_parent - (0 if inflated else np.log(-np.expm1(log_zero)))
    return total


def build_grid(covariance, point_count):
    """Return effects on a trapezoid grid, and their log prior masses."""
    z = np.stack(np.meshgrid(*[np.linspace(-7, 7, point_count)] * 2)).reshape(2, -1)
    log_masses = -(z**2).sum(axis=0) / 2
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    return (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))) @ z, log_masses - special.logsumexp(log_masses)


def make_parameters(**covariance):
    fixed = {"Intercept": 0.6, "x": 0.3}, {"Intercept": -0.2, "x": 0.5}, {"Intercept": 0.4}
    return hm.Parameters(*fixed, covariance=covariance)


@pytest.mark.parametrize("inflated", [False, True])
@pytest.mark.parametrize(
    ("group_size", "sd", "correlation"), [(6, 1.2, 0.6), (3, 3, 0.5), (3, 3, 0), (2, 5, -0.9), (4, 1, 1)]
)
def test_group_logliks_match_grid_sum(group_size, sd, correlation, inflated):
    data = simulate_hurdle_counts(group_count=10, group_size=group_size, occurrence_sd=sd)
    covariance = [[0.36, 0.6 * sd * correlation], [0.6 * sd * correlation, sd**2]]
    values, (effects, log_masses) = make_parameters(g=covariance), build_grid(covariance, 161)
    expected = [
        special.logsumexp(sum_row_logliks(group_rows, values, *effects, inflated) + log_masses)
        for _, group_rows in data.groupby("g")
    ]
    model = hm.Model("y ~ x + (1 | g)", data, zeros="inflated" if inflated else "hurdle")
    assert model.loglik(values, by_group=True).tolist() == pytest.approx(expected, abs=1e-6)
    assert model.loglik(values) == pytest.approx(sum(expected), abs=1e-6)


def test_fit_and_posterior_match_grid_sum_for_small_groups():
    data = simulate_hurdle_counts(group_count=120, group_size=3, occurrence_sd=3)
    fit = hm.fit("y ~ x + (1 | g)", data)
    effects, log_masses = build_grid(fit.covariance("g").to_numpy(), 101)
    log_joint = (
        np.array([sum_row_logliks(group_rows, fit.parameters, *effects) for _, group_rows in data.groupby("g")])
        + log_masses
    )
    error = abs(fit.loglik - special.logsumexp(log_joint, axis=1).sum())
    assert error < 0.01
    assert error < 3 * fit.estimate.integration.error + 1e-4
    weights = special.softmax(log_joint, axis=1)
    means = weights @ effects.T
    actual = fit.random_effects()
    assert actual["estimate"].to_numpy() == pytest.approx(means.ravel(), abs=0.005)
    assert actual["std_error"].to_numpy() == pytest.approx(np.sqrt(weights @ effects.T**2 - means**2).ravel(), abs=0.01)


def compute_nested_log_joint(data, values):
    outer, outer_masses = build_grid(np.asarray(values.covariance["top"]), 25)
    inner, inner_masses = build_grid(np.asarray(values.covariance["g"]), 25)
    total_effects = outer[:, :, np.newaxis] + inner[:, np.newaxis]
    by_group = {
        key: special.logsumexp(sum_row_logliks(group_rows, values, *total_effects) + inner_masses, axis=1)
        for key, group_rows in data.groupby(["top", "g"])
    }
    return outer, pd.DataFrame(by_group).T.groupby(level=0).sum().to_numpy() + outer_masses


def test_nested_quadrature_matches_grid_sum():
    data = simulate_hurdle_counts(group_count=24, group_size=3, seed=4).assign(top=lambda table: table["g"] // 3)
    formula = "y ~ x + (1 | top) + (1 | g)"
    values = make_parameters(top=[[0.2, 0.2], [0.2, 0.8]], g=[[0.25, 0.3], [0.3, 1.44]])
    expected = special.logsumexp(compute_nested_log_joint(data, values)[1], axis=1)
    assert hm.Model(formula, data).loglik(values, by_group=True).tolist() == pytest.approx(expected, abs=0.002)
    assert abs(hm.Model(formula, data, integration="laplace").loglik(values) - expected.sum()) > 0.1

    fit = hm.fit(formula, data)
    effects, log_joint = compute_nested_log_joint(data, fit.parameters)
    assert fit.loglik == pytest.approx(special.logsumexp(log_joint, axis=1).sum(), abs=0.02)
    means = special.softmax(log_joint, axis=1) @ effects.T
    assert fit.random_effects("top")["estimate"].to_numpy() == pytest.approx(means.ravel(), abs=0.005)
    assert hm.fit("y ~ x + (1 | top/g)", data).loglik == pytest.approx(fit.loglik, abs=1e-6)


def test_crossed_loglik_is_laplace_after_inner_integration():
    data = simulate_hurdle_counts(group_count=25, group_size=4, item_count=3)
    values = make_parameters(g=[[0.36, 0.5], [0.5, 2.25]], item=[[0.5]])
    effects, log_masses = build_grid(np.asarray(values.covariance["g"]), 31)

    def compute_log_joint(items):
        by_group = np.zeros((25, len(log_masses)))
        for (g, item), group_rows in data.groupby(["g", "item"]):
            by_group[g] += sum_row_logliks(group_rows, values, effects[0], effects[1] + items[item])
        return special.logsumexp(by_group + log_masses, axis=1).sum() + stats.norm.logpdf(items, scale=0.5**0.5).sum()

    mode, step = optimize.minimize(lambda items: -compute_log_joint(items), np.zeros(3), tol=1e-4).x, 0.01 * np.eye(3)
    precision = [
        [
            (
                compute_log_joint(mode + a - b)
                + compute_log_joint(mode - a + b)
                - compute_log_joint(mode + a + b)
                - compute_log_joint(mode - a - b)
            )
            / 4e-4
            for a in step
        ]
        for b in step
    ]
    expected = compute_log_joint(mode) - np.linalg.slogdet(np.array(precision) / (2 * np.pi))[1] / 2
    model = hm.Model("y ~ x + (1 | g)", data, occurrence="~ x + (1 | g) + (1 | item)")
    assert model.loglik(values) == pytest.approx(expected, abs=0.001)
    with pytest.raises(hm.DataError, match="crossed"):
        model.loglik(values, by_group=True)


def test_lognormal_loglik_and_posterior_match_closed_form():
    data = simulate_hurdle_counts(group_count=30, group_size=5)
    data = data.assign(y=np.exp(np.log1p(data["y"]) + np.random.default_rng(0).normal(size=7)[data["item"]]))
    for integration in ("laplace", "auto"):
        fit = hm.fit("y ~ x + (1 | g) + (1 | item)", data, family="lognormal", zeros="plain", integration=integration)
        columns = np.hstack([np.eye(30)[data["g"]], np.eye(7)[data["item"]]])
        prior = np.diag(np.repeat([fit.covariance("g").iloc[0, 0], fit.covariance("item").iloc[0, 0]], [30, 7]))
        noise, fixed = np.exp(2 * fit.parameters.dispersion["Intercept"]), fit.parameters.count
        residual, total = (
            np.log(data["y"]) - fixed["Intercept"] - fixed["x"] * data["x"],
            columns @ prior @ columns.T + noise * np.eye(150),
        )
        assert fit.loglik == pytest.approx(
            stats.multivariate_normal.logpdf(residual, cov=total) - np.log(data["y"]).sum(), abs=1e-5
        )
        covariance = np.linalg.inv(np.linalg.inv(prior) + columns.T @ columns / noise)
        actual = fit.random_effects()
        assert actual["estimate"].to_numpy() == pytest.approx(covariance @ columns.T @ residual / noise, abs=1e-5)
        assert actual["std_error"].to_numpy() == pytest.approx(np.sqrt(np.diag(covariance)), abs=1e-5)
        g, item = np.indices((30, 7)).reshape(2, -1)
        assert fit.posterior.compute_cross_covariance("g", "item", g, item).ravel() == pytest.approx(
            covariance[:30, 30:].ravel(), abs=1e-6
        )


@pytest.mark.parametrize(
    ("formula", "options"),
    [("(1 | g)", {}), ("(1 | g)", {"integration": 21}), ("(1 | g)", {"classes": 2}), ("(1 | g) + (1 | item)", {})],
)
def test_posterior_sensitivity_matches_differences(formula, options):
    fit = hm.fit(f"y ~ x + {formula}", simulate_hurdle_counts(), **options)
    direction = np.random.default_rng(0).normal(size=len(fit.estimate.theta))
    above, below = (
        compute_posterior(fit.design, replace(fit.estimate, theta=fit.estimate.theta + step * direction))
        for step in (1e-3, -1e-3)
    )
    for name in fit.spec.factors:
        differences = (above.mean[name] - below.mean[name]) / 2e-3
        assert fit.posterior.sensitivity[name] @ direction == pytest.approx(differences, abs=0.02)


def test_conditional_loglik_matches_row_sum():
    data, values = simulate_hurdle_counts(group_count=5), make_parameters(g=np.eye(2))
    effects = pd.DataFrame(
        np.random.default_rng(0).normal(size=(5, 2)), columns=["count:Intercept", "occurrence:Intercept"]
    )
    expected = [sum_row_logliks(group_rows, values, *effects.loc[g]) for g, group_rows in data.groupby("g")]
    model = hm.Model("y ~ x + (1 | g)", data)
    assert model.loglik(values, effects=effects, by_group=True).tolist() == pytest.approx(expected)
    assert model.loglik(values, effects=effects.assign(g=range(5))[::-1]) == pytest.approx(sum(expected))
    with pytest.raises(hm.DataError, match="lack the level '4'"):
        model.loglik(values, effects=effects[:4])


def test_class_likelihood_averages_product_of_parts():
    classes = {"mass": [0.5, 0.5], "count:Intercept": np.log([1, 2]), "occurrence:Intercept": special.logit([0.6, 0.8])}
    values = hm.Parameters(count={"Intercept": 0}, occurrence={"Intercept": 0}, classes={"g": pd.DataFrame(classes)})
    model = hm.Model("y ~ 1 + (1 | g)", {"y": [0, 1], "g": ["a", "a"]}, family="poisson", classes=2)
    assert np.exp(model.loglik(values)) == pytest.approx(0.0948800, abs=5e-8)


def test_fixed_effects_likelihood_matches_hand_calculation():
    values = hm.Parameters(count={"Intercept": np.log(2)}, occurrence={"Intercept": special.logit(0.8)})
    model = hm.Model("y ~ 1", {"y": [0, 0, 1, 2, 4]}, family="poisson")
    assert np.exp(model.loglik(values)) == pytest.approx(0.0002094057, abs=5e-11)
    fit = hm.fit("y ~ 1", {"y": [0, 0, 0, 1, 1, 2, 3, 5]}, family="poisson")
    assert fit.parameters.occurrence["Intercept"] == pytest.approx(np.log(5 / 3), abs=1e-6)
    assert fit.predict()["estimate"][0] == pytest.approx(1.5, abs=1e-6)
    assert fit.predict(kind="positive_mean")["estimate"][0] == pytest.approx(2.4, abs=1e-6)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"count": {"Intercept": 0}}, "count coefficient 'x'"),
        ({"count": {"intercept": 0, "x": 0}}, "Did you mean 'Intercept'"),
        ({"dispersion": {"Intercept": np.nan}}, "finite"),
        ({"covariance": {}}, "grouping factor 'g'"),
        ({"covariance": {"g": [[1]]}}, "2 x 2"),
        ({"covariance": {"g": [[1, 2], [2, 1]]}}, "correlation beyond 1"),
    ],
)
def test_loglik_refuses_invalid_parameters(change, cause):
    with pytest.raises(hm.DataError, match=cause):
        hm.Model("y ~ x + (1 | g)", simulate_hurdle_counts(group_count=3)).loglik(
            hm.Parameters(**vars(make_parameters(g=np.eye(2))) | change)
        )


def test_separated_classes_converge_to_limiting_loglik():
    g = np.arange(12).repeat(6)
    y = np.where(g % 3 == 0, 0, np.where(g % 3 == 1, 1, 20 + np.arange(72) % 7))
    fit = hm.fit("y ~ (1 | g)", {"y": y, "g": g}, family="poisson", classes=3)
    assert fit.converged
    large_counts = y[y > 1]
    assert fit.loglik == pytest.approx(
        12 * np.log(1 / 3) + stats.poisson.logpmf(large_counts, large_counts.mean()).sum(), abs=1e-3
    )
