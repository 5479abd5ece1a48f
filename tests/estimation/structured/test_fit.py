"""Whole fits with structured terms: references, invariances and hard cases."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import special

import hurdlemix as hm
from hurdlemix.estimation import build_total_objective
from hurdlemix.latent.registry import make_process

GAUSSIAN = {"family": "lognormal", "zeros": "plain"}
COUNTS = {"family": "poisson", "coupling": "independent"}


def fit_quietly(formula, table, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hm.FitWarning)
        return hm.fit(formula, table, **options)


def list_kinds(fit):
    return [problem.kind for problem in fit.problems]


def get_values(fit):
    return next(iter(fit.estimate.values.structured.values()))


def test_std_errors_match_central_differences_of_the_gradient(panel):
    fit = hm.fit("y ~ x + ar1(time | g)", panel, family="poisson", zeros="plain")
    objective, theta = build_total_objective(fit.design, fit.estimate), fit.estimate.theta
    gradient = objective.evaluate_derivatives(theta).gradient
    changes = [
        objective.evaluate_derivatives(theta + step).gradient - objective.evaluate_derivatives(theta - step).gradient
        for step in 1e-3 * np.eye(4)
    ]
    covariance = np.linalg.inv(-np.array(changes) / 2e-3)
    assert gradient @ covariance @ gradient < 1e-4
    np.testing.assert_allclose(fit.estimate.theta_covariance.diagonal(), covariance.diagonal(), rtol=0.04)


def test_restricted_fit_equals_closed_form(panel):
    fit = hm.fit("size ~ x + ar1(time | g)", panel, reml=True, **GAUSSIAN)
    values, logs, x = get_values(fit), np.log(panel["size"].to_numpy()), np.column_stack([np.ones(168), panel["x"]])
    time, g = panel["time"].to_numpy(), panel["g"].to_numpy()
    covariance = (
        values.loadings.item() ** 2 * values.parameters.item() ** np.abs(time[:, None] - time) * (g[:, None] == g)
    )
    precision = np.linalg.inv(covariance + np.exp(2 * fit.params["dispersion:Intercept"]) * np.eye(168))
    coefficients = np.linalg.solve(x.T @ precision @ x, x.T @ precision @ logs)
    residuals = logs - x @ coefficients
    determinants = (
        np.linalg.slogdet(precision / (2 * np.pi))[1] - np.linalg.slogdet(x.T @ precision @ x / (2 * np.pi))[1]
    )
    assert fit.loglik == pytest.approx((determinants - residuals @ precision @ residuals) / 2 - logs.sum(), abs=1e-3)
    np.testing.assert_allclose(fit.params[:2], coefficients, atol=1e-4)


def test_bar_beside_a_structured_term_has_the_gaussian_posterior(panel):
    fit = fit_quietly("size ~ 1 + ar1(time) + (1 | g)", panel, **GAUSSIAN)
    values, time, indicators = get_values(fit), panel["time"].to_numpy(), np.eye(12)[panel["g"]]
    variance = fit.estimate.values.effects["g"].covariance.item()
    covariance = values.loadings.item() ** 2 * values.parameters.item() ** np.abs(time[:, None] - time)
    covariance += variance * indicators @ indicators.T + np.exp(2 * fit.params["dispersion:Intercept"]) * np.eye(168)
    gain = variance * np.linalg.solve(covariance, indicators).T
    np.testing.assert_allclose(
        fit.posterior.mean["g"][:, 0], gain @ (np.log(panel["size"]) - fit.params.iloc[0]), atol=1e-6
    )
    np.testing.assert_allclose(
        fit.posterior.covariance["g"].ravel(), variance * (1 - (gain @ indicators).diagonal()), atol=1e-6
    )


def test_frequency_weights_equal_repeated_shuffled_rows(panel):
    table = panel[(panel["g"] < 10) | (panel.index % 14 == 0)]  # two series have one row
    weighted = fit_quietly("y ~ x + ar1(time | g)", table, weights="w", occurrence="~ x", **COUNTS)
    repeated = table.loc[table.index.repeat(table["w"])].sample(frac=1, random_state=0)
    expanded = fit_quietly("y ~ x + ar1(time | g)", repeated, occurrence="~ x", **COUNTS)
    assert weighted.loglik == pytest.approx(expanded.loglik, abs=1e-3)
    np.testing.assert_allclose(weighted.params, expanded.params, atol=1e-3)


@pytest.mark.parametrize("resolution", [None, 15])
def test_fit_is_invariant_to_the_units_and_origin_of_coordinates(panel, resolution):
    def fit_in_units(scale, origin):
        table = panel.assign(east=panel["east"] * scale + origin, north=panel["north"] * scale + origin)
        option = f", resolution={resolution * scale}" if resolution else ""
        return fit_quietly(f"size ~ x + matern(east, north{option})", table, **GAUSSIAN)

    kilometres, metres = fit_in_units(1, 0), fit_in_units(1000, 5e6)
    assert metres.loglik == pytest.approx(kilometres.loglik, abs=1e-4)
    assert get_values(metres).parameters == pytest.approx(1000 * get_values(kilometres).parameters, rel=2e-3)


def test_nearly_equal_locations_act_as_repeated_ones(panel):
    jittered = panel.assign(east=panel["east"] + 1e-6 * panel["x"])
    logliks = [
        fit_quietly("size ~ x + matern(east, north, nu=2.5)", each, **GAUSSIAN).loglik for each in (panel, jittered)
    ]
    assert logliks[0] == pytest.approx(logliks[1], abs=2e-3)


def test_exponential_field_on_a_line_equals_ou(panel):
    field = fit_quietly("size ~ x + matern(east, north, nu=0.5)", panel.assign(north=7.0), **GAUSSIAN)
    series = fit_quietly("size ~ x + ou(east)", panel, **GAUSSIAN)
    assert field.loglik == pytest.approx(series.loglik, abs=1e-3)
    assert get_values(field).parameters == pytest.approx(2 * get_values(series).parameters, rel=0.01)


def make_paired_table(panel, location_effects):
    """Return two rows at each location whose deviations cancel, so that only `location_effects` varies in space."""
    table = panel.drop_duplicates(["east", "north"]).reset_index(drop=True)
    effects = location_effects(table)
    return pd.concat([table.assign(size=np.exp(1 + effects + sign * (0.1 + table["z"] / 2))) for sign in (1, -1)])


def test_field_without_variation_is_singular_and_leaves_the_rest_unchanged(panel):
    table = make_paired_table(panel, lambda table: 0)
    fit, plain = fit_quietly("size ~ 1 + matern(east, north)", table, **GAUSSIAN), hm.fit("size ~ 1", table, **GAUSSIAN)
    assert fit.converged and list_kinds(fit) == ["boundary"]
    assert fit.loglik == pytest.approx(plain.loglik, abs=1e-4)
    np.testing.assert_allclose(fit.bse, plain.bse, rtol=0.01)


@pytest.mark.parametrize(
    ("location_effects", "finding"),
    [(lambda table: table["east"] / 20, "beyond the extent"), (lambda table: table["x"], "under the spacing")],
)
def test_extreme_range_converges_with_a_boundary_problem(panel, location_effects, finding):
    fit = fit_quietly("size ~ 1 + matern(east, north)", make_paired_table(panel, location_effects), **GAUSSIAN)
    assert fit.converged and list_kinds(fit) == ["boundary"] and finding in fit.problems[0].message
    assert np.isfinite(fit.bse).all()


def test_series_that_copies_an_intercept_converges_with_a_problem(panel):
    table = panel.assign(size=np.exp(np.sin(3.0 * panel["g"]) + 0.3 * (-1.0) ** panel.index))
    fit = fit_quietly("size ~ 1 + (1 | block/g) + ar1(time | g)", table, **GAUSSIAN)
    assert fit.converged and {"weak_identification", "boundary"} & set(list_kinds(fit))
    assert fit.loglik == pytest.approx(fit_quietly("size ~ 1 + (1 | block/g)", table, **GAUSSIAN).loglik, abs=0.01)


def test_series_without_residual_variance_converges_to_that_limit():
    table = pd.DataFrame({"time": np.arange(80.0)}).eval("size = exp(sin(time / 3) + cos(time / 1.7))")
    fit = fit_quietly("size ~ 1 + ar1(time)", table, **GAUSSIAN)
    assert fit.converged and list_kinds(fit) == ["boundary"] and "nugget" in fit.problems[0].message
    assert np.isfinite(fit.bse["count:Intercept"])


def test_year_with_only_zeros_leaves_the_other_years_estimable(panel):
    table = panel.assign(amount=panel["amount"] * (panel["block"] != 2))
    options = {"family": "lognormal", "coupling": "independent"}
    fit = fit_quietly("amount ~ 0 + C(block) + matern(east, north)", table, **options)
    without = fit_quietly("amount ~ 0 + C(block) + matern(east, north)", table[table["block"] != 2], **options)
    assert fit.converged and "separation" in list_kinds(fit)
    assert fit.loglik == pytest.approx(without.loglik, abs=5e-3)


def test_singular_relatedness_matrix_fits(panel, matrices):
    fit = fit_quietly("y ~ x + known(g)", panel, matrices={"g": matrices["known"]}, **COUNTS)
    assert fit.converged and np.isfinite(fit.bse).all()


def test_straight_smooth_equals_the_linear_fit_without_a_problem(panel):
    table = make_paired_table(panel, lambda table: table["x"])
    fit, linear = (hm.fit(f"size ~ {term}", table, reml=True, **GAUSSIAN) for term in ("s(x)", "x"))
    assert fit.converged and not fit.problems
    assert fit.params["dispersion:Intercept"] == pytest.approx(linear.params["dispersion:Intercept"], abs=1e-3)


def test_smooth_fits_with_positives_on_part_of_its_range(panel):
    table = panel.assign(amount=panel["amount"] * (panel["z"] < 0.6))
    assert fit_quietly("amount ~ s(log(z + 1))", table, family="gamma", reml=True).converged


def test_default_integration_has_less_bias_than_laplace_on_binary_series():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(12, 150))
    for time in range(1, 12):
        values[time] = 0.7 * values[time - 1] + np.sqrt(0.51) * values[time]
    time, series = np.divmod(np.arange(1800), 150)
    table = pd.DataFrame(
        {"y": 1 * (rng.uniform(size=1800) < special.expit(2 * values.ravel())), "time": time, "id": series}
    )
    options = {"family": "binomial", "trials": "trials", "zeros": "plain"}
    default, laplace = (
        abs(
            get_values(
                hm.fit("y ~ 1 + ar1(time | id)", table.assign(trials=1), integration=each, **options)
            ).loadings.item()
        )
        for each in ("auto", "laplace")
    )
    assert default == pytest.approx(2, abs=0.5) and laplace < 0.8 * default


@pytest.fixture(scope="module")
def automatic_fit():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.uniform(size=(1200, 3)), columns=["east", "north", "x"])
    table["size"] = np.exp(table["x"] + np.sin(9 * table["east"]) * np.cos(7 * table["north"]) + rng.normal(size=1200))
    return hm.fit("size ~ x + matern(east, north, nu=2.5)", table, **GAUSSIAN)


def test_automatic_resolution_is_refined_and_reported(automatic_fit):
    integration = automatic_fit.estimate.integration
    ((resolution,),) = integration.resolutions.values()
    assert 0 < resolution.spacing < 0.07 and integration.resolution_error < 0.1


def test_checks_and_bootstrap_simulate_at_the_selected_resolution(automatic_fit, monkeypatch):
    monkeypatch.setattr("hurdlemix.latent.matern.MAX_PRIOR_ELEMENT_COUNT", 200_000)
    with pytest.raises(hm.DataError, match="1,200 knots"):
        make_process(*automatic_fit.spec.structured.values())
    checks = automatic_fit.check().table.query("scope == 'population'")
    assert len(checks) and not checks["flagged"].any()
    assert automatic_fit.confint("bootstrap", terms="x", n=2, seed=0)["failed"].item() == 0


def simulate_lognormal_grid(side):
    """Return skewed, spatially independent amounts on a grid of step 2, which a gamma parent fits badly."""
    table = pd.DataFrame(2.0 * np.indices((side, side)).reshape(2, -1).T, columns=["east", "north"])
    return table.assign(size=np.exp(1.5 * np.random.default_rng(0).normal(size=side**2)))


def test_unreplicated_field_cannot_replace_the_dispersion():
    fit = fit_quietly("size ~ 1 + matern(east, north)", simulate_lognormal_grid(12), family="gamma", zeros="plain")
    assert fit.converged and get_values(fit).parameters.item() == pytest.approx(2)
    assert list_kinds(fit) == ["boundary"] and "spacing of its data" in fit.problems[0].message


def test_refinement_that_reaches_the_spacing_of_the_data_equals_that_resolution():
    table, options = simulate_lognormal_grid(23), {"family": "gamma", "zeros": "plain"}
    automatic = fit_quietly("size ~ 1 + matern(east, north)", table, **options)
    ((resolution,),) = automatic.estimate.integration.resolutions.values()
    given = fit_quietly("size ~ 1 + matern(east, north, resolution=2)", table, **options)
    assert not resolution.has_noise and any("as with resolution=" in each.message for each in automatic.problems)
    assert automatic.loglik == pytest.approx(given.loglik, abs=0.01)


def test_field_past_the_size_limit_is_refused():
    table = pd.DataFrame(np.random.default_rng(0).uniform(1, 2, (40_000, 3)), columns=["east", "north", "size"])
    with pytest.raises(hm.DataError, match="larger resolution="):
        hm.fit("size ~ 1 + matern(east, north, resolution=0.0001)", table, **GAUSSIAN)


def test_infinite_restricted_likelihood_gives_maximum_likelihood_estimates():
    # Log-series counts are the limit of a truncated NB1 as its mean vanishes, so nothing bounds the intercept.
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.random(40), "y": rng.logseries(0.8, 40)})
    restricted, unrestricted = (
        fit_quietly("y ~ s(x, k=4)", table, family="nb1", zeros="truncated", reml=each) for each in (True, False)
    )
    assert restricted.converged and any("REML" in problem.message for problem in restricted.problems)
    np.testing.assert_allclose(restricted.estimate.theta, unrestricted.estimate.theta)
