"""Calls that a user makes without opening the reference."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import hurdlemix as hm
from hurdlemix.inference.mixtures import Mixture

pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")


def test_population_draws_need_no_group_column(data):
    fit = hm.fit("y ~ x + (1 | g)", data)
    new = {"x": [0.5, 0.5]}
    draws = fit.simulate(20_000, data=new, seed=1)
    np.testing.assert_allclose(draws.mean(axis=1), fit.predict(new, scope="population")["estimate"], rtol=0.04)
    assert abs(np.corrcoef(draws)[0, 1]) < 0.03
    assert np.corrcoef(fit.simulate(20_000, data=new | {"g": ["new", "new"]}, seed=1))[0, 1] > 0.06


def test_effects_of_several_predictors_are_concatenated(data):
    fit = hm.fit("y ~ x + f", data)
    table = fit.marginal_effects()
    pd.testing.assert_frame_equal(table, fit.marginal_effects(["x", "f"]))
    single = table[table.pop("variable") == "f"].reset_index(drop=True)
    pd.testing.assert_frame_equal(single, fit.marginal_effects("f"))


def test_residuals_select_one_kind(data):
    fit = hm.fit("y ~ x", data)
    pd.testing.assert_series_equal(fit.residuals("pearson"), fit.residuals()["pearson"])
    with pytest.raises(ValueError, match="Did you mean 'pearson'"):
        fit.residuals("Pearson")


def test_frequencies_group_by_several_columns(data):
    fit = hm.fit("y ~ x", data)
    table = fit.frequencies(by=["f", "w"], n=5)
    assert table.groupby(["f", "w"])["observed"].sum().to_dict() == data.groupby(["f", "w"]).size().to_dict()
    assert fit.plot("rootogram", by=["f", "w"]).axes[1].get_title("left") == "f = a, w = 2"


def test_report_handles_predictors_without_slope(data, tmp_path):
    data = data.assign(n=data["y"] + data["t"] + 1, arm=data["w"] - 1)
    fit = hm.fit("y ~ I(x > 0) + n + arm", data, family="binomial", trials="n")
    with pytest.raises(ValueError, match="whole numbers of trials"):
        fit.marginal_effects("n")
    page = fit.report(tmp_path / "report.html").read_text()
    assert f"{data['n'].max()} - 1" in page and ">1 - 0<" in page and "Effect curves" in page


def test_report_handles_jointly_constrained_predictors(data, tmp_path):
    fit = hm.fit("y ~ log(end - t)", data.assign(end=data["t"] + data["days"]))
    assert fit.report(tmp_path / "report.html").read_text().count(">per unit<") == 2


def test_prediction_interval_converges_quickly_for_large_variance(monkeypatch):
    amounts = np.exp(np.random.default_rng(0).normal(0, 12, 60)) * (np.arange(60) % 3 > 0)
    fit = hm.fit("y ~ 1", {"y": amounts}, family="lognormal")
    calls, original = [], Mixture.compute_positive_cdf
    monkeypatch.setattr(Mixture, "compute_positive_cdf", lambda *arguments: calls.append(1) or original(*arguments))
    limits = fit.predict(kind="positive_mean", interval="prediction", corrected=False)[["pred_low", "pred_high"]].iloc[
        0
    ]
    logs = np.log(amounts[amounts > 0])
    np.testing.assert_allclose(np.log(limits), logs.mean() + logs.std() * special.ndtri([0.025, 0.975]), atol=1e-3)
    assert len(calls) < 100


def test_prediction_interval_matches_exact_quantile(data):
    fit = hm.fit("y ~ x", data.assign(y=data["y"] * 1000), family="poisson")
    actual = fit.predict(kind="positive_mean", interval="prediction", corrected=False)
    parent = stats.poisson(fit.predict(kind="parent_mean")["estimate"])
    np.testing.assert_array_equal(actual[["pred_low", "pred_high"]].T, parent.ppf([[0.025], [0.975]]))
