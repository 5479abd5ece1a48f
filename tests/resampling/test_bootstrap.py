from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import hurdlemix as hm

pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")


def test_delta_method_errors_match_the_bootstrap_on_200_groups(hurdle_table):
    fit = hm.fit(
        "y ~ x + arm + (1 | g)", hurdle_table(200, 8, seed=7, correlation=0), family="poisson", coupling="independent"
    )
    bootstrap = fit.confint("bootstrap", n=500, seed=1)  # its own Monte Carlo error is 3%
    np.testing.assert_allclose(fit.confint()["std_error"], bootstrap["std_error"], rtol=0.1)
    assert not bootstrap["failed"].any()


def test_bootstrap_approximates_exact_normal_intervals(one_way):
    fit, logs = one_way
    result = fit.confint("bootstrap", n=600, seed=2, level=0.8).set_index("part")[["conf_low", "conf_high"]]
    error = stats.sem(logs.mean(axis=1))
    np.testing.assert_allclose(result.loc["count"], stats.t.interval(0.8, 9, logs.mean(), error), atol=0.2 * error)
    totals = 10 * logs.mean(axis=1).var() / stats.chi2.ppf([0.9, 0.1], 9)
    np.testing.assert_allclose(result.loc["random"], np.sqrt(totals - logs.var(axis=1, ddof=1).mean() / 6), rtol=0.12)


def test_bootstrap_is_invariant_to_workers_and_weights(hurdle_table):
    table = hurdle_table(15, 6, seed=8).assign(w=np.tile([1, 2], 45))
    options = {"family": "poisson", "coupling": "independent"}
    fit = hm.fit("y ~ x + (1 | g)", table, weights="w", **options)
    alone = fit.confint("bootstrap", n=20, seed=3)
    with ThreadPoolExecutor(3) as executor:
        pd.testing.assert_frame_equal(
            alone, fit.confint("bootstrap", n=20, seed=3, executor=executor), check_exact=True
        )
    assert not alone.equals(fit.confint("bootstrap", n=20, seed=4))
    expanded = hm.fit("y ~ x + (1 | g)", table.loc[table.index.repeat(table["w"])], **options)
    pd.testing.assert_frame_equal(alone, expanded.confint("bootstrap", n=20, seed=3), rtol=1e-2, atol=1e-3)


def test_refits_that_fail_or_diverge_are_counted():
    fit = hm.fit("y ~ 1", {"y": [0, 1, 1, 1, 1, 1, 1, 2]}, family="poisson")
    with pytest.warns(hm.FitWarning, match=r"\d+ of 200 refits failed.*zeros"):
        count = fit.confint("bootstrap", n=200, seed=5).iloc[0]
    assert stats.binomtest(count["failed"], 200, (7 / 8) ** 8).pvalue > 0.001  # no zeros were drawn
    assert count["diverged"] > 20  # every positive was 1
    assert count["conf_low"] == -np.inf
