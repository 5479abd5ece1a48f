import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import hurdlemix as hm

Y = np.array([0, 0, 0, 1, 1, 2, 3, 5])


def test_residuals_of_intercept_model_match_closed_form(fit_quietly):
    residuals = fit_quietly("y ~ 1", {"y": Y}, family="poisson").residuals()
    rate = optimize.brentq(lambda rate: rate / -np.expm1(-rate) - 2.4, 0.1, 5)
    parent, q = stats.poisson(rate), 5 / 8

    def compute_positive_cdf(y):
        return np.maximum(parent.cdf(y) - parent.pmf(0), 0) / parent.sf(0)

    def compute_cdf(y):
        return np.where(y < 0, 0, 1 - q + q * compute_positive_cdf(y))

    uniform = residuals.apply(stats.norm.cdf)
    assert np.all((compute_cdf(Y - 1) <= uniform["quantile"]) & (uniform["quantile"] <= compute_cdf(Y)))
    assert np.all(
        ((compute_positive_cdf(Y - 1) <= uniform["positive"]) & (uniform["positive"] <= compute_positive_cdf(Y)))[Y > 0]
    )
    assert residuals["positive"][Y == 0].isna().all()
    assert np.array_equal(uniform["occurrence"] > 1 - q, Y > 0)
    assert residuals["response"].to_numpy() == pytest.approx(Y - 1.5, abs=1e-5)
    assert residuals["pearson"].to_numpy() == pytest.approx((Y - 1.5) / np.sqrt(1.5 * (1 + rate) - 1.5**2), abs=1e-4)


@pytest.mark.parametrize("parent", ["nb2", "gamma"])
def test_quantile_residuals_are_standard_normal_in_small_groups(study, fit_quietly, parent):
    data = study.simulate_data(study.DataProcess(2000, 3, parent=parent, sd=(1, 1.5)), np.random.default_rng(5))
    residuals = fit_quietly("y ~ x + z + arm + (1 | g)", data, family=parent).residuals()
    for name in ("quantile", "occurrence", "positive"):
        values = residuals[name].dropna()
        assert stats.kstest(values, "norm").pvalue > 0.01
        assert values.std() == pytest.approx(1, abs=0.04)
        by_group = residuals[name].to_numpy().reshape(-1, 3)
        assert np.nanmean(by_group[:, 0] * by_group[:, 1]) == pytest.approx(0, abs=0.1)


def test_residuals_align_with_input_rows(fit_quietly):
    data = hm.datasets.salamanders().sample(frac=1, random_state=1).assign(w=np.arange(644) % 3)
    data.index = pd.Index([f"row {number // 2}" for number in range(644)])
    data.iloc[4, data.columns.get_loc("cover")] = np.nan
    fit = fit_quietly("count ~ mined + cover + (1 | site)", data, weights="w")
    residuals, dropped = fit.residuals(), (data["cover"].isna() | (data["w"] == 0)).to_numpy()
    assert residuals.index.equals(data.index)
    assert np.array_equal(residuals["quantile"].isna(), dropped)
    expected = (data["count"] - fit.predict()["estimate"]).to_numpy()
    assert residuals["response"].to_numpy()[~dropped] == pytest.approx(expected[~dropped])
    assert np.array_equal(residuals["positive"].notna(), (data["count"] > 0).to_numpy() & ~dropped)
    pd.testing.assert_frame_equal(residuals, fit.residuals(seed=0))
    assert not residuals.equals(fit.residuals(seed=1))
