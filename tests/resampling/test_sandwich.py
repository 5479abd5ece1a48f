import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import hurdlemix as hm

pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")


def test_sandwich_matches_t_interval_of_group_means(one_way):
    fit, logs = one_way
    row, means = fit.confint("sandwich").iloc[0], logs.mean(axis=1)
    assert row["std_error"] == pytest.approx(stats.sem(means), rel=1e-4)
    margins = [means.mean() - row["conf_low"], row["conf_high"] - means.mean()]
    np.testing.assert_allclose(margins, stats.t.ppf(0.975, 9) * stats.sem(means), rtol=1e-4)


@pytest.mark.parametrize("cluster", [None, "g"])
def test_occurrence_sandwich_matches_logistic_regression(hurdle_table, cluster):
    table = hurdle_table(25, 8, seed=4).sample(frac=1, random_state=0)
    result = hm.fit("y ~ x + arm", table, family="poisson").confint("sandwich", cluster=cluster, terms="occurrence")
    matrix = np.column_stack([np.ones(len(table)), table["x"], table["arm"]])
    probability = special.expit(matrix @ result["estimate"].to_numpy())
    scores = pd.DataFrame(matrix * ((table["y"].to_numpy() > 0) - probability)[:, None])
    scores = scores.groupby(table["g"].to_numpy()).sum() if cluster else scores
    influence = scores.to_numpy() @ np.linalg.inv(matrix.T * probability * (1 - probability) @ matrix)
    errors = np.linalg.norm(influence, axis=0) * np.sqrt(len(scores) / (len(scores) - 1))
    np.testing.assert_allclose(result["std_error"], errors, rtol=1e-4)


@pytest.mark.parametrize(("formula", "cluster"), [("y ~ x", None), ("y ~ x", "g"), ("y ~ x + (1 | g)", None)])
def test_weights_are_repeated_rows(hurdle_table, formula, cluster):
    table = hurdle_table(20, 6, seed=5).assign(w=np.tile([1, 2, 3], 40))
    weighted = hm.fit(formula, table, family="poisson", weights="w")
    expanded = hm.fit(formula, table.loc[table.index.repeat(table["w"])], family="poisson")
    pd.testing.assert_frame_equal(
        *(fit.confint("sandwich", cluster=cluster) for fit in (weighted, expanded)), rtol=2e-3
    )


def test_coarser_clusters_sum_their_groups(one_way):
    _, logs = one_way
    table = {"y": np.exp(logs).ravel(), "g": np.repeat(np.arange(10), 6), "pair": np.repeat(list("abcde"), 12)}
    fit = hm.fit("y ~ 1 + (1 | g)", table, family="lognormal", zeros="plain")
    expected = stats.sem(logs.reshape(5, -1).mean(axis=1))
    assert fit.confint("sandwich", cluster="pair")["std_error"][0] == pytest.approx(expected, rel=1e-4)
    nested = fit.update(formula="y ~ 1 + (1 | pair/g)")
    assert nested.confint("sandwich")["std_error"][0] == pytest.approx(expected, rel=1e-3)


def test_clusters_that_cannot_be_independent_are_refused(hurdle_table):
    table = hurdle_table(12, 8, seed=6).assign(item=np.tile(np.arange(8), 12), gap=[None] + ["a"] * 95)
    fit = hm.fit("y ~ x + (1 | g)", table, family="poisson")
    refusals = {"item": "split a group", "gap": "missing in row 0", "arm": "at least 3", "itm": "'item'"}
    for cluster, message in refusals.items():
        with pytest.raises(hm.DataError, match=message):
            fit.confint("sandwich", cluster=cluster)
    with pytest.raises(hm.DataError, match="crossed"):
        fit.update(formula="y ~ x + (1 | g) + (1 | item)", occurrence="~ x").confint("sandwich")


@pytest.mark.parametrize("options", [{"robust": True}, {"cluster": "block"}])
def test_sandwich_intervals_equal_those_of_a_robust_fit(hurdle_table, options):
    table = hurdle_table(20, 10, seed=12).sample(frac=1, random_state=0).assign(block=lambda table: table["g"] // 2)
    table.loc[table.index[:5], "x"] = np.nan
    fit = hm.fit("y ~ x + arm + (1 | g)", table, family="poisson")
    actual = fit.confint("sandwich", cluster=options.get("cluster"))
    pd.testing.assert_frame_equal(actual, fit.update(**options).confint())
