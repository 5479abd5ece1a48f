"""Checks, residuals, maps and reports of two-part models with structured terms and smooths."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import hurdlemix as hm
from hurdlemix.diagnostics.latent_sampler import make_posterior_sampler
from hurdlemix.presentation.redaction import Redactor
from hurdlemix.presentation.report.figures import FigureRenderer

FIELD_MAPS = ["Map of the count field", "Map of the occurrence field"]

pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")


def draw_counts(rng, occurrence, count):
    positives = stats.poisson.ppf(rng.uniform(np.exp(-np.exp(count)), 1), np.exp(count))
    return np.where(rng.random(len(count)) < special.expit(occurrence), positives, 0)


@pytest.fixture(scope="module")
def series():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"id": np.arange(30).repeat(20), "time": np.tile(np.arange(20), 30), "x": rng.random(600)})
    factor = np.linalg.cholesky(0.7 ** np.abs(np.subtract.outer(np.arange(20), np.arange(20))))
    u, v = (rng.standard_normal((2, 30, 20)) @ factor.T).reshape(2, -1)
    return data.assign(y=draw_counts(rng, 0.5 + u + v, 1.2 + 0.6 * np.sin(6 * data.x) + 0.6 * u))


@pytest.fixture(scope="module")
def series_fit(series):
    return hm.fit("y ~ s(x) + ar1(time | id)", series, occurrence="~ ar1(time | id)", family="poisson")


@pytest.fixture(scope="module")
def survey():
    rng = np.random.default_rng(1)
    data = pd.DataFrame(rng.uniform(0, 100, (400, 2)) + 5123.456, columns=["east", "north"])
    field = np.sin(data.east / 12) + np.cos(data.north / 15)
    return data.assign(
        x=rng.random(400), year=rng.integers(2, size=400), y=draw_counts(rng, 1.2 * field, 1 + 0.5 * field)
    )


@pytest.fixture(scope="module")
def survey_fit(survey):
    return hm.fit("y ~ x + matern(east, north, resolution=14)", survey, family="poisson", coupling="shared")


def test_posterior_draws_match_exact_binary_posterior():
    rng = np.random.default_rng(2)
    data = pd.DataFrame({"id": np.arange(150).repeat(3), "time": np.tile([0, 1, 2], 150)})
    data["y"] = draw_counts(rng, 3 * rng.standard_normal(150).repeat(3) + 2 * rng.standard_normal(450), np.ones(450))
    fit = hm.fit("y ~ 1", data, occurrence="~ ar1(time | id)", family="poisson")
    process, intercept = fit.estimate.values.structured["ar1(time | id)"], fit.params["occurrence:Intercept"]
    lags = np.abs(np.subtract.outer(np.arange(3), np.arange(3)))
    prior = intercept + rng.multivariate_normal(np.zeros(3), process.loadings**2 * process.parameters**lags, 200_000)
    weights = special.expit(-prior).prod(axis=1)
    sampler = make_posterior_sampler(fit, fit.design)
    draws = sampler.compute_predictors(sampler.sample(rng, 100))["o"].reshape(100, 150, 3)
    draws = draws[:, (data.groupby("id").y.max() == 0).to_numpy(), 1].ravel()
    expected = np.quantile(prior[:, 1], [0.05, 0.5, 0.95], weights=weights, method="inverted_cdf")
    assert np.mean(draws[:, np.newaxis] < expected, axis=0) == pytest.approx([0.05, 0.5, 0.95], abs=0.02)


@pytest.mark.parametrize("name", ["series_fit", "survey_fit"])
def test_true_model_has_normal_residuals_and_no_flag(name, request):
    fit = request.getfixturevalue(name)
    assert stats.kstest(fit.residuals("quantile"), "norm").pvalue > 0.01
    assert fit.check(time="time" if name == "series_fit" else None).flagged.empty
    table = fit.frequencies(n=40)
    assert table["expected"].sum() == pytest.approx(fit.nobs)
    assert table["expected"][0] == pytest.approx(fit.pmf(0).sum())


def test_serial_check_suggests_ar1_unless_model_has_it(series, series_fit):
    fit = hm.fit("y ~ s(x) + (1 | id)", series, family="poisson")
    assert "Try ar1(time | id)" in fit.check(time="time").flagged.query("check == 'serial'")["message"].iloc[0]
    messages = series_fit.check(time="time", alpha=1 - 1e-12).table.query("check == 'serial'")["message"]
    assert len(messages) == 2
    assert not messages.str.contains("ar1").any()


def test_spatial_check_flags_omitted_field(survey, survey_fit):
    flagged = hm.fit("y ~ x", survey, family="poisson").check(coordinates=["east", "north"]).flagged
    assert set(flagged.query("check == 'spatial'")["part"]) == {"count", "occurrence"}
    assert "Try adding matern(east, north) to occurrence=" in " ".join(flagged["message"])
    assert list(survey_fit.check().table.query("check == 'spatial'")["variable"]) == ["east, north"] * 2
    with pytest.raises(ValueError, match="must name two columns"):
        survey_fit.check(coordinates="east")


def test_forecast_tends_to_population(series_fit):
    new = pd.DataFrame({"id": [0, 0, 999], "time": [20, 500, 0], "x": 0.5})
    group, population = series_fit.predict(new), series_fit.predict(new[["x"]], scope="population")
    assert group["estimate"][1:].to_numpy() == pytest.approx(population["estimate"][1:].to_numpy(), rel=1e-5)
    assert group["std_error"][0] / group["estimate"][0] < group["std_error"][1] / group["estimate"][1]


@pytest.mark.parametrize("scope", ["population", "group", "mode", "typical"])
def test_slope_passes_through_smooth(series, series_fit, scope):
    rows = series[::10]
    above, below = (series_fit.predict(rows.assign(x=0.5 + h), scope=scope)["estimate"].mean() for h in (1e-4, -1e-4))
    table = series_fit.marginal_effects("x", at={"x": [0.5]}, data=rows, scope=scope).set_index("kind")["estimate"]
    assert table["mean"] == pytest.approx((above - below) / 2e-4, rel=1e-4)
    assert table["mean"] < -3
    assert table["mean_via_count"] == pytest.approx(table["mean"], rel=1e-4)


def test_variance_components_and_effects_list_term_as_written(series_fit):
    table = series_fit.variance_components().query("group == 'ar1(time | id)'")
    assert list(table["kind"]) == ["sd", "sd", "correlation", "rho", "rho"]
    truth = [0.6, np.sqrt(2), np.sqrt(0.5), 0.7, 0.7]
    assert ((table["conf_low"] < truth) & (table["conf_high"] > truth)).all()
    effects = series_fit.random_effects().query("part == 'occurrence'")
    assert (effects["level"].iloc[23], effects["time"].iloc[23]) == (1, 3)
    modes = special.logit(series_fit.predict(kind="occurrence", scope="mode")["estimate"])
    assert effects["estimate"].to_numpy() == pytest.approx(modes - series_fit.params["occurrence:Intercept"])


def test_year_with_only_zeros_has_total_zero(survey):
    data = pd.concat([survey, survey[:30].assign(year=2, y=0)])
    formula = "y ~ C(year) + matern(east, north, resolution=20)"
    totals, expected = (
        hm.fit(formula, each, family="poisson", coupling="independent").total(each, by="year")
        for each in (data, survey)
    )
    assert totals["estimate"][2] == 0 < totals["conf_high"][2] < 30
    pd.testing.assert_frame_equal(totals[:2].iloc[:, :3], expected.iloc[:, :3], rtol=0.03)


def test_map_draws_predictions_in_panels(survey_fit):
    axis = np.linspace(5130, 5220, 10)
    grid = pd.MultiIndex.from_product([[0, 1], axis, axis], names=["x", "north", "east"]).to_frame(index=False)
    figure = survey_fit.plot("map", data=grid, by="x", kind="occurrence")
    expected = survey_fit.predict(grid, "occurrence")["estimate"].to_numpy().reshape(2, 10, 10)
    for ax, values in zip(figure.axes, expected, strict=False):
        assert np.asarray(ax.collections[0].get_array()) == pytest.approx(values)
    with pytest.raises(ValueError, match="leave data= out"):
        survey_fit.plot("map", data=grid, kind="residual")
    plt.close("all")


def test_report_maps_row_locations_only_with_labels(survey_fit):
    renderer = FigureRenderer(survey_fit, [], Redactor())
    assert [figure.name for figure in renderer.render_maps(labels=False, seed=0)] == FIELD_MAPS
    assert [figure.name for figure in renderer.render_maps(labels=True, seed=0)] == [*FIELD_MAPS, "Map of residuals"]
