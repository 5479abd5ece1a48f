"""The robust and survey options through storage, the other interfaces, averages and diagnostics."""

import pickle

import numpy as np
import pandas as pd
import pytest
from simulators import simulate_survey

import hurdlemix as hm
from hurdlemix.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")

DATA = simulate_survey()
SURVEY = {"family": "poisson", "sampling_weights": "w", "cluster": "psu", "strata": "stratum"}
MULTILEVEL = SURVEY | {"occurrence": "~ x", "group_weights": {"g": "group_w"}}


@pytest.fixture(scope="module")
def fit():
    return hm.fit("y ~ x + (1 | g)", DATA, **MULTILEVEL)


def test_saved_fit_keeps_its_covariance_and_design(fit, tmp_path):
    fit.save(tmp_path / "fit.json")
    for loaded in (hm.load(tmp_path / "fit.json"), hm.load(tmp_path / "fit.json", DATA)):
        assert str(loaded.summary()) == str(fit.summary())
        pd.testing.assert_frame_equal(loaded.test_terms(), fit.test_terms())
        pd.testing.assert_frame_equal(loaded.marginal_effects("x", data=DATA), fit.marginal_effects("x"))
    assert "design-based (sandwich), from 18 clusters in 3 strata" in " ".join(str(fit.summary()).split())
    for column in ("w", "psu"):
        with pytest.raises(hm.DataError, match=f"column '{column}'"):
            hm.load(tmp_path / "fit.json", DATA.assign(**{column: DATA[column] + 1}))


def test_update_keeps_or_removes_the_design(fit):
    pd.testing.assert_series_equal(pickle.loads(pickle.dumps(fit)).update().bse, fit.bse)
    plain = fit.update(sampling_weights=None, cluster=None, strata=None, group_weights=None)
    assert np.isfinite(plain.bic)
    with pytest.raises(hm.FormulaError, match="robust=False has no effect"):
        fit.update(robust=False)


def test_command_line_matches_fit(fit, tmp_path, capsys):
    DATA.to_csv(tmp_path / "data.csv", index=False)
    flags = [
        "--family",
        "poisson",
        "--sampling-weights",
        "w",
        "--cluster",
        "psu",
        "--strata",
        "stratum",
        "--group-weights",
        "g=group_w",
    ]
    paths = [str(tmp_path / "data.csv"), str(tmp_path / "fit.json")]
    assert not main(["fit", paths[0], "y ~ x + (1 | g)", "--occurrence", "~ x", *flags, "--save", paths[1]])
    assert "Pseudo-log-likelihood" in capsys.readouterr().out
    pd.testing.assert_frame_equal(hm.load(paths[1]).coefficients(), fit.coefficients(), rtol=1e-6)


def test_fit_many_matches_fit_and_resumes(tmp_path):
    data = DATA.assign(partial=DATA["y"].where(DATA["g"] > 1))
    for _ in range(2):
        fits = hm.fit_many(["y", "partial"], "~ x", data, folder=tmp_path, **SURVEY)
        for index, (name, table) in enumerate(fits.coefficients().groupby("outcome", sort=False)):
            expected = hm.fit(f"{name} ~ x", data, **SURVEY)
            np.testing.assert_allclose(table["p_value"], expected.pvalues, rtol=1e-6)
            assert fits.status["aic"][index] == pytest.approx(expected.aic)


def test_regressor_fits_and_scores_with_the_weights():
    predictors = DATA.drop(columns="y")
    regressor = hm.HurdleRegressor("~ x", **SURVEY).fit(predictors, DATA["y"])
    pd.testing.assert_series_equal(regressor.fit_.bse, hm.fit("y ~ x", DATA, **SURVEY).bse)
    assert regressor.score(predictors, DATA["y"]) == pytest.approx(regressor.fit_.loglik / len(DATA))


def test_averages_equal_those_of_repeated_rows():
    data = DATA.assign(copies=np.where(DATA["x"] > 0, 3, 1), y=DATA["y"].mask(DATA.index % 9 == 0))
    weighted = hm.fit("y ~ x + arm", data.assign(w=data["copies"] / 7), family="poisson", sampling_weights="w")
    repeated = hm.fit("y ~ x + arm", data, family="poisson", weights="copies")
    for compute in (lambda fit: fit.marginal_effects(), lambda fit: fit.marginal_means(by="arm")):
        np.testing.assert_allclose(compute(weighted)["estimate"], compute(repeated)["estimate"], rtol=1e-4)
    pd.testing.assert_frame_equal(weighted.r2(), repeated.r2(), atol=1e-5)
    actual, expected = (fit.frequencies(largest=5)[["observed", "expected"]] for fit in (weighted, repeated))
    np.testing.assert_allclose(actual, expected * weighted.nobs / repeated.nobs, rtol=1e-4)
    actual, expected = (hm.compare(fit)[["zeros_observed", "zeros_fitted"]] for fit in (weighted, repeated))
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def simulate_informative_sample(seed, curvature=0.0):
    """Return rows of a Poisson population in which zeros and counts above 3 were oversampled."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=8000)
    y = rng.poisson(np.exp(0.6 + 0.3 * x - curvature * x**2))
    rates = np.where((y == 0) | (y > 3), 0.5, 0.1)
    table = pd.DataFrame({"y": y, "x": x, "w": 1 / rates, "psu": np.arange(len(y)) % 50})
    return table[rng.random(len(y)) < rates]


def test_checks_judge_the_population_and_not_the_sample():
    options = {"family": "poisson", "zeros": "plain", "cluster": "psu"}
    unweighted = hm.fit("y ~ x", simulate_informative_sample(0), **options)
    assert "zeros" in set(unweighted.check().flagged["check"])
    weighted = unweighted.update(sampling_weights="w")
    assert weighted.check().flagged.empty
    table = weighted.frequencies(largest=4)
    assert (table["observed"] / table["expected"] - 1).abs().max() < 0.2
    assert "trend" in set(weighted.update(data=simulate_informative_sample(1, 0.15)).check().flagged["check"])


def test_report_states_the_design(tmp_path):
    text = hm.fit("y ~ 1", DATA, **SURVEY).report(tmp_path / "report.html").read_text(encoding="utf-8")
    assert "design-based (sandwich)" in text
    assert "sampling_weights=" in text


def test_average_over_keeps_sampling_weights_of_levels():
    fit = hm.fit("y ~ x", DATA, family="poisson", sampling_weights="w", cluster="g")
    levels = DATA.assign(mean=fit.predict()["estimate"] * DATA["w"]).groupby("g")[["mean", "w"]].mean()
    expected = levels["mean"].sum() / levels["w"].sum()
    assert fit.marginal_means(average_over="g")["estimate"].item() == pytest.approx(expected)


def test_update_of_pickled_subpopulation_needs_data():
    data = DATA.assign(w=DATA["w"] * (DATA["g"] > 1))
    fit = hm.fit("y ~ x", data, **SURVEY)
    copy = pickle.loads(pickle.dumps(fit))
    with pytest.raises(hm.DataError, match="pass data="):
        copy.update()
    pd.testing.assert_series_equal(copy.update(data=data).bse, fit.bse)
