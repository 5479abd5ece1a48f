import numpy as np
import pytest
from scipy import stats

import hurdlemix as hm

pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")
ARM = np.arange(16) % 2
TABLE = {"y": np.random.default_rng(0).uniform(size=16), "arm": ARM, "time": np.arange(16) // 2 % 4}


@pytest.mark.parametrize("term", ["", " + s(time, k=3)"])
def test_interval_at_shape_bound_is_at_least_as_wide_as_gamma_quasi_likelihood(term):
    fit = hm.fit("y ~ arm" + term, TABLE, family="gengamma", zeros="plain")
    assert fit.params["shape:Q"] == pytest.approx(3)
    means = np.bincount(ARM, TABLE["y"]) / 8
    pearson_scale = np.square(TABLE["y"] / means[ARM] - 1).sum() / 14
    quasi_margin = stats.t.ppf(0.975, 14) * np.sqrt(pearson_scale / 4)
    row = fit.coefficients().query("term == 'arm'").iloc[0]
    assert row["conf_low"] < np.log(means[1] / means[0]) < row["conf_high"]
    assert 2 * row["std_error"] < quasi_margin < (row["conf_high"] - row["conf_low"]) / 2


def test_slope_interval_stays_regular_when_only_mean_constraint_is_active():
    rng = np.random.default_rng(0)
    table = {"y": 1 / rng.gamma(0.6, size=400), "x": rng.normal(size=400)}
    fit = hm.fit("y ~ x", table, family="gengamma", zeros="plain")
    assert fit.estimate.active_normals.size
    row = fit.coefficients().query("term == 'x'").iloc[0]
    assert (row["conf_high"] - row["conf_low"]) / 2 == pytest.approx(1.96 * row["std_error"], rel=0.05)
