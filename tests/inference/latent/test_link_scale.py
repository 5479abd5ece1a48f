"""Coefficients of binary series whose scale is weakly identified."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import special

import hurdlemix as hm


def fit_binary_series(seed):
    """Fit 40 series of 8 with a slope of 0.5, an SD of 1.2 and a rho of 0.7."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"time": np.arange(9).repeat(40), "id": np.tile(np.arange(40), 9), "trials": 1})
    factor = np.linalg.cholesky(0.7 ** np.abs(np.subtract.outer(np.arange(9), np.arange(9))))
    effects = (factor @ rng.standard_normal((360, 2))[:, 1].reshape(9, 40)).ravel()
    table["x"] = rng.standard_normal(360)
    table["y"] = 1 * (rng.random(360) < special.expit(0.5 + 0.5 * table["x"] + 1.2 * effects))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hm.FitWarning)
        return hm.fit("y ~ x + ar1(time | id)", table[:320], family="binomial", trials="trials", zeros="plain")


def test_diverging_scale_leaves_the_true_slope_in_the_interval():
    slope = fit_binary_series(21).coefficients().iloc[1]
    assert slope["estimate"] - 3 * slope["std_error"] > 0.5
    assert 0 < slope["conf_low"] < 0.5 and slope["conf_high"] > slope["estimate"]


def test_weak_scale_gives_the_likelihood_ratio_test_and_the_profile_limit():
    fit = fit_binary_series(192)
    slope, null = fit.coefficients().iloc[1], fit.update("y ~ 1 + ar1(time | id)")
    assert -special.ndtri(slope["p_value"] / 2) == pytest.approx(np.sqrt(2 * (fit.loglik - null.loglik)), rel=0.1)
    assert fit.test_terms()["p_value"].item() == pytest.approx(slope["p_value"])
    at_limit = fit.update(f"y ~ 1 + offset({slope['conf_low']} * x) + ar1(time | id)")
    assert np.sqrt(2 * (fit.loglik - at_limit.loglik)) == pytest.approx(1.96, abs=0.2)
    assert slope["statistic"] < 0.6 * np.sqrt(2 * (fit.loglik - null.loglik))
