import warnings

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import hurdlemix as hm
from hurdlemix.presentation.plots import PLOTS
from hurdlemix.presentation.plots.volcano import plot_volcano

SINGLE_PANEL_OPTIONS = {
    "map": {"coordinates": ["Wtemp", "DOP"]},
    "qq": {"residual": "positive"},
    "trend": {"variable": "Wtemp"},
    "coefficients": {"part": "count"},
    "random_effects": {"effect": "count:Intercept"},
    "effects": {"variable": "cover", "quantity": "mean", "by": "mined"},
}


def get_marker_points(ax):
    """Return the points of the last line that has markers."""
    return [line for line in ax.lines if line.get_marker() not in ("None", "")][-1].get_xydata()


@pytest.mark.parametrize("kind", PLOTS)
def test_plot_draws_on_given_axes(salamander_fit, kind):
    figure, (ax, other) = pyplot.subplots(1, 2)
    assert salamander_fit.plot(kind, ax=ax, **SINGLE_PANEL_OPTIONS.get(kind, {})) is figure
    assert ax.has_data() and not other.has_data() and len(pyplot.get_fignums()) == 1
    assert ax.get_xlabel() and (ax.get_ylabel() or kind == "coefficients")


def test_rootogram_hangs_observed_from_expected(salamander_fit):
    table, (ax,) = salamander_fit.frequencies(), salamander_fit.plot("rootogram").axes
    bars = ax.containers[0]
    assert [bar.get_height() ** 2 for bar in bars] == pytest.approx(list(table["observed"]))
    assert [(bar.get_y() + bar.get_height()) ** 2 for bar in bars] == pytest.approx(list(table["expected"]))
    assert len(salamander_fit.plot("rootogram", by="spp").axes) == 7


@pytest.mark.parametrize("scope", ["group", "population"])
def test_calibration_of_saturated_model_equals_observed_proportions(scope):
    data = hm.datasets.salamanders()
    proportions = np.sort((data["count"] > 0).groupby(data["mined"]).mean())
    points = get_marker_points(hm.fit("count ~ mined", data).plot("calibration", scope=scope).axes[0])
    assert points == pytest.approx(np.column_stack([proportions, proportions]), abs=1e-5)


def test_plots_match_tables(salamander_fit):
    coefficients = salamander_fit.coefficients().query("term != 'Intercept'")
    for ax, part in zip(salamander_fit.plot("coefficients").axes, ("occurrence", "count"), strict=True):
        assert get_marker_points(ax)[:, 0] == pytest.approx(
            list(coefficients["estimate"][coefficients["part"] == part])
        )

    ax = salamander_fit.plot("random_effects").axes[0]
    effects = salamander_fit.random_effects().query("part == 'occurrence'").set_index("level")["estimate"]
    assert get_marker_points(ax)[:, 0] == pytest.approx([effects[tick.get_text()] for tick in ax.get_yticklabels()])
    assert get_marker_points(salamander_fit.plot("random_pairs").axes[0])[:, 0] == pytest.approx(list(effects))

    residuals, data = salamander_fit.residuals(), hm.datasets.salamanders()
    extremes = get_marker_points(salamander_fit.plot("qq").axes[0])[[0, -1], 1]
    assert list(extremes) == [residuals["quantile"].min(), residuals["quantile"].max()]
    means = residuals["positive"].groupby(data["spp"]).mean()
    assert get_marker_points(salamander_fit.plot("trend", "spp").axes[0])[:, 1] == pytest.approx(list(means))

    for ax, kind in zip(
        salamander_fit.plot("effects", "cover").axes, ("occurrence", "positive_mean", "mean"), strict=True
    ):
        x, y = get_marker_points(ax)[3]
        assert y == pytest.approx(salamander_fit.marginal_means(kind=kind, at={"cover": [x]})["estimate"].item())

    ax = salamander_fit.plot("effects", "spp", by="mined", quantity="mean").axes[0]
    means = salamander_fit.marginal_means(["spp", "mined"]).query("mined == 'yes'")
    assert get_marker_points(ax)[:, 1] == pytest.approx(list(means["estimate"]))
    assert ax.figure.legends[0].get_texts()[-1].get_text().strip() == "mined = yes"


def test_coefficient_plot_annotates_non_finite_estimates():
    data = hm.datasets.salamanders()
    with warnings.catch_warnings(action="ignore", category=hm.FitWarning):
        fit = hm.fit("count ~ spp", data.assign(count=data["count"] * (data["spp"] != "PR")))
    message = [[text.get_text() for text in ax.texts] for ax in fit.plot("coefficients").axes]
    assert message == [["← diverges"], ["not estimable"]]


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("rootgram", {}, "Did you mean 'rootogram'"),
        ("qq", {"variable": "spp"}, "Unknown option of a qq plot"),
        ("effects", {"variable": "mine"}, "Did you mean 'mined'"),
        ("random_effects", {"group": "sites"}, "Did you mean 'site'"),
        ("random_effects", {"group": ""}, "Unknown group"),
        ("effects", {"variable": []}, "variable is empty"),
        ("effects", {"observed": "no"}, "True or False"),
        ("coefficients", {"ax": object()}, "2 panels and ax= holds one"),
    ],
)
def test_plot_rejects_invalid_arguments_without_opening_figure(salamander_fit, kind, options, message):
    with pytest.raises(ValueError, match=message):
        salamander_fit.plot(kind, **options)
    assert not pyplot.get_fignums()


@pytest.mark.parametrize("term", ["C(week)", "week"])
def test_effect_plot_overlays_weighted_observed_means_at_numeric_positions(trial, term):
    fit = hm.fit(f"y ~ arm * {term}", trial, family="gamma", weights="w")
    expanded = trial.loc[trial.index.repeat(trial["w"])]
    responses = [expanded["y"] > 0, expanded["y"].where(expanded["y"] > 0), expanded["y"]]
    for ax, response in zip(fit.plot("effects", "week", by="arm", observed=True).axes, responses, strict=True):
        points = np.array([line.get_xydata() for line in ax.lines if line.get_label() == "Observed"])
        expected = response.groupby([expanded["arm"], expanded["week"]]).mean()
        assert points[..., 1].ravel() == pytest.approx(expected.to_numpy())
        assert points[..., 0].mean(axis=0) == pytest.approx([0, 1, 4, 12])


def test_effect_plot_spaces_numeric_levels_by_value(trial):
    ax = hm.fit("y ~ C(week)", trial, family="gamma").plot("effects", quantity="mean").axes[0]
    assert get_marker_points(ax)[:, 0] == pytest.approx([0, 1, 4, 12])
    assert ax.get_xticks()[-1] == 12


def test_volcano_plot_classifies_and_labels_outcomes():
    table = pd.DataFrame(
        {
            "outcome": ["up", "down", "null", "diverging"],
            "estimate": [4, 0.5, 1.1, np.inf],
            "p_value": [1e-6, 1e-3, 0.04, np.nan],
            "p_adjusted": [3e-6, 2e-3, 0.06, np.nan],
        }
    ).assign(variable="arm", contrast="b / a")
    (ax,) = plot_volcano(table, label_count=1).axes
    points = np.vstack([line.get_xydata() for line in ax.lines[:3]])
    assert points == pytest.approx(np.array([[-1, 3], [2, 6], [np.log2(1.1), -np.log10(0.04)]]))
    assert [text.get_text() for text in ax.texts] == ["up"]
    assert ax.get_legend().get_texts()[-1].get_text() == "No finite ratio or p-value (1)"
    assert len(plot_volcano(pd.concat([table, table.assign(contrast="c / a")])).axes) == 2
    with pytest.raises(ValueError, match="Unknown contrast"):
        plot_volcano(table, contrast="c / a")


def test_effect_plot_of_long_table_includes_rows_with_missing_response():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"baseline": rng.normal(size=5000), "arm": np.tile(["a", "b"], 2500)})
    data["y"] = np.where(data["baseline"] < 0.7, rng.poisson(np.exp(0.6 * data["baseline"])), np.nan)
    fit = hm.fit("y ~ baseline + arm", data, family="poisson", zeros="plain")
    means = get_marker_points(fit.plot("effects", "arm", quantity="mean").axes[0])[:, 1]
    assert means == pytest.approx(np.exp(0.6**2 / 2), rel=0.08)  # the complete rows alone give 0.86
