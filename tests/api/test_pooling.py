import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from simulators import simulate_hurdle_counts

import hurdlemix as hm

FIT_COUNT = 4
INTERVAL = ["conf_low", "conf_high"]


def impute_tables(data, count=FIT_COUNT):
    """Return copies of `data` whose first 40 values of x differ."""
    rng = np.random.default_rng(1)
    return [data.assign(x=np.append(rng.normal(size=40), data["x"][40:])) for _ in range(count)]


def apply_rubin_rules(estimates, variances, complete_df=np.inf):
    """Return the estimate, the total variance and Barnard and Rubin's df."""
    count, between = len(estimates), np.var(estimates, axis=0, ddof=1)
    total = np.mean(variances, axis=0) + (1 + 1 / count) * between
    fraction = (1 + 1 / count) * between / total
    observed_df = complete_df * (1 - fraction) * (1 - 2 / (complete_df + 3))
    return np.mean(estimates, axis=0), total, 1 / (fraction**2 / (count - 1) + 1 / observed_df)


def compute_interval(estimate, variance, df):
    return np.transpose(stats.t.interval(0.95, df, estimate, np.sqrt(variance)))


def stack_column(tables, name):
    return np.array([table[name] for table in tables])


@pytest.fixture(scope="module")
def tables():
    return impute_tables(simulate_hurdle_counts())


@pytest.fixture(scope="module")
def fits(tables):
    return [hm.fit("y ~ x * f + (1 | g)", table, family="poisson", coupling="independent") for table in tables]


def test_pool_of_normal_regressions_matches_least_squares(tables):
    tables = [table.assign(y=np.exp(table["t"] + table["y"] / 9)).iloc[25:55] for table in tables]
    pooled = hm.pool(hm.fit("y ~ x + t", table, family="lognormal", zeros="plain") for table in tables)
    estimates, variances = [], []
    for table in tables:
        matrix = np.column_stack([np.ones(30), table["x"], table["t"]])
        solution, (squares,), *_ = np.linalg.lstsq(matrix, np.log(table["y"]))
        estimates.append(solution)
        variances.append(np.linalg.inv(matrix.T @ matrix).diagonal() * squares / 27)
    estimate, variance, df = apply_rubin_rules(estimates, variances, 27)
    result = pooled.coefficients().query("part == 'count'")
    np.testing.assert_allclose(result["df"], df, rtol=1e-3)
    np.testing.assert_allclose(result[INTERVAL], compute_interval(estimate, variance, df), atol=1e-4)
    increase = variance / np.mean(variances, axis=0) - 1
    np.testing.assert_allclose(result["fmi"], (increase + 2 / (df + 3)) / (1 + increase), rtol=1e-3)
    np.testing.assert_allclose(pooled.test_terms()["p_value"], result["p_value"][1:], rtol=1e-6)


def test_pooled_term_test_matches_d1(fits):
    names = [name for name in fits[0].params.index if "x:f" in name]
    estimates = np.array([fit.params[names] for fit in fits])
    within = np.mean([fit.cov_params().loc[names, names] for fit in fits], axis=0)
    increase = (1 + 1 / FIT_COUNT) * np.trace(np.linalg.solve(within, np.cov(estimates.T))) / 4
    statistic = estimates.mean(axis=0) @ np.linalg.solve(within, estimates.mean(axis=0)) / (4 * (1 + increase))
    den_df = 4 + (12 - 4) * (1 + (1 - 2 / 12) / increase) ** 2
    expected = [statistic, 4, den_df, stats.f.sf(statistic, 4, den_df)]
    columns, pooled = ["statistic", "df", "den_df", "p_value"], hm.pool(fits)
    row = pooled.test_terms(corrected=False).query("term == 'x:f' and part == 'both'")
    np.testing.assert_allclose(row[columns], [expected], rtol=1e-8)
    redundant = [{name: 1} for name in names] + [dict.fromkeys(names, 2)]
    np.testing.assert_allclose(pooled.wald_test(redundant, corrected=False)[columns], [expected], rtol=1e-8)


def test_pool_of_equal_fits_keeps_type_two_tests(fits):
    fit, pool = fits[0], hm.pool([fits[0]] * 2)
    np.testing.assert_allclose(*(each.test_terms(corrected=False)["statistic"] for each in (pool, fit)), rtol=1e-6)
    # A corrected test of both parts combines their p-values in a fit, and is D1 in a pool.
    result, expected = (each.test_terms().query("part != 'both'") for each in (pool, fit))
    np.testing.assert_allclose(result["statistic"], expected["statistic"], rtol=1e-6)
    assert (result["den_df"] <= expected["den_df"]).all()


@pytest.mark.parametrize("scope", ["population", "group"])
def test_pooled_effects_match_rubin_rules(fits, scope):
    options = {"at": {"x": [-1, 1]}, "average_over": "g", "scope": scope, "corrected": False}
    singles = [fit.marginal_effects("f", **options) for fit in fits]
    estimate, variance, df = apply_rubin_rules(
        stack_column(singles, "estimate"), stack_column(singles, "std_error") ** 2
    )
    result = hm.pool(fits).marginal_effects("f", **options)
    np.testing.assert_allclose(result[["estimate", "std_error"]], np.transpose([estimate, np.sqrt(variance)]))
    if scope == "population":
        np.testing.assert_allclose(result[INTERVAL], compute_interval(estimate, variance, df), rtol=1e-6)
    corrected = hm.pool(fits).marginal_effects("f", **options | {"corrected": True})
    np.testing.assert_allclose(corrected["estimate"], estimate)
    assert ((corrected["conf_low"] * corrected["conf_high"] > 0) == (corrected["p_value"] < 0.05)).all()


def test_pooled_ratios_and_probabilities_use_link_scale(fits):
    singles = [fit.marginal_effects("x", scale="ratio", corrected=False) for fit in fits]
    ratios, errors = stack_column(singles, "estimate"), stack_column(singles, "std_error")
    expected = np.exp(compute_interval(*apply_rubin_rules(np.log(ratios), (errors / ratios) ** 2)))
    np.testing.assert_allclose(hm.pool(fits).marginal_effects("x", scale="ratio", corrected=False)[INTERVAL], expected)
    singles = [fit.marginal_means("f", "occurrence", corrected=False) for fit in fits]
    means, errors = stack_column(singles, "estimate"), stack_column(singles, "std_error")
    expected = compute_interval(*apply_rubin_rules(special.logit(means), (errors / means / (1 - means)) ** 2))
    result = hm.pool(fits).marginal_means("f", "occurrence", corrected=False)
    np.testing.assert_allclose(result[INTERVAL], special.expit(expected))
    np.testing.assert_allclose(result["estimate"], means.mean(axis=0))


@pytest.mark.parametrize("scope", ["population", "group"])
def test_pooled_joint_test_of_one_contrast_is_its_t_test(fits, scope):
    options = {"hypothesis": {"b - a": [-1, 1, 0]}, "scope": scope}
    single, joint = (hm.pool(fits).marginal_means("f", joint=joint, **options) for joint in (False, True))
    np.testing.assert_allclose(joint["p_value"], single["p_value"], rtol=1e-6 if scope == "population" else 0.02)


@pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")
def test_pool_carries_separation_limits(tables):
    fit = hm.fit("y ~ x + f", tables[0].assign(y=tables[0]["y"] * (tables[0]["f"] != "c")), family="poisson")
    pooled = hm.pool([fit, fit])
    for method, options in [("marginal_means", {}), ("marginal_effects", {"kind": "mean", "scale": "ratio"})]:
        expected, result = (getattr(each, method)("f", **options) for each in (fit, pooled))
        pd.testing.assert_frame_equal(result, expected, rtol=1e-6)
    assert "1 of 2 contrasts" in pooled.test_terms().query("term == 'f'")["note"].iloc[0]


def test_pool_refuses_different_models(tables):
    fit = hm.fit("y ~ x + f", tables[0], family="poisson")
    hm.pool([fit, fit.update("y~x+f", tables[1])])
    for changes, message in [
        ({"formula": "y ~ x"}, "the count part is 'x \\+ f' in one and 'x' in the other"),
        ({"family": "geometric"}, "family= is 'poisson'"),
        ({"occurrence": "~ x"}, "occurrence part"),
        ({"data": tables[1].replace({"f": {"c": "d"}})}, "levels of 'f'"),
    ]:
        with pytest.raises(hm.DataError, match=message):
            hm.pool([fit, fit.update(**changes)])
    for argument, message in [(fit, "list of fits"), ([fit], "at least 2"), ([fit, tables[0]], "item 2")]:
        with pytest.raises(ValueError, match=message):
            hm.pool(argument)
    with pytest.warns(hm.FitWarning, match="from 140 to 180 rows"):
        hm.pool([fit, fit.update(data=tables[0][40:])])
    with pytest.raises(hm.DataError, match="different subsets"):
        hm.pool([fit, fit.update(data=tables[1])]).marginal_means(by="x")


def test_pool_warns_of_data_dependent_basis(tables):
    pooled = hm.pool(hm.fit("y ~ scale(x) + scale(t)", table, family="poisson") for table in tables[:2])
    with pytest.warns(hm.FitWarning, match=r"knots of 'scale\(x\)' differ"):
        pooled.coefficients()


def test_pool_takes_complete_df_from_clusters(tables):
    fit = hm.fit("y ~ x", tables[0], family="poisson", cluster="mid")
    complete_df = fit.test_terms()["den_df"].iloc[0]
    result = hm.pool([fit, fit]).coefficients().iloc[1]
    assert complete_df < 15
    assert result["df"] == pytest.approx(complete_df * (complete_df + 1) / (complete_df + 3))
    assert result["std_error"] == pytest.approx(fit.bse["count:x"])
