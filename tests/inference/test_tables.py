import numpy as np
import pandas as pd
import pytest
from scipy import stats

from hurdlemix import inference
from hurdlemix.inference import (
    coefficient_covariance,
    coefficients,
    covariance,
    random_effects,
    variance_components,
)


def index_table(table, *keys):
    return table.set_index(list(keys)).sort_index()


@pytest.fixture(scope="module")
def balanced():
    """A balanced Gaussian design, on the log scale, for which analysis of variance is exact."""
    rng = np.random.default_rng(4)
    g = np.repeat(np.arange(12), 6)
    table = pd.DataFrame({"g": g, "arm": np.array(list("abc"))[g % 3], "t": np.tile(np.arange(6.0), 12)})
    return table.assign(y=np.exp(0.4 * (g % 3) + rng.normal(size=12)[g] + 0.3 * rng.normal(size=72)))


def test_between_group_inference_is_that_of_the_group_means(kit, balanced):
    fit = kit.quiet_fit("y ~ arm + t + (1 | g)", balanced, family="lognormal", zeros="plain")
    means = np.log(balanced.y).groupby(balanced.g).mean().to_numpy().reshape(4, 3)
    anova, error = stats.f_oneway(*means.T), np.sqrt(means.var(axis=0, ddof=1).mean() / 2)
    table = index_table(coefficients(fit), "part", "term").loc["count"]
    margin = table.conf_high - table.estimate
    assert margin["arm[T.b]"] == pytest.approx(stats.t.ppf(0.975, 9) * error, rel=1e-3)
    assert margin["t"] == pytest.approx(stats.t.ppf(0.975, 59) * table.std_error["t"] * np.sqrt(60 / 59), rel=1e-4)
    test = index_table(inference.test_terms(fit), "term").loc["arm"]
    assert (test.df, test.den_df) == (2, pytest.approx(9, rel=1e-4))  # the tolerance of the optimiser
    assert (test.statistic, test.p_value) == pytest.approx((anova.statistic, anova.pvalue), rel=2e-3)

    noise = np.exp(2 * fit.estimate.values.coefficients["dispersion"][0]) / 6
    exact = np.sqrt(9 * 2 * error**2 / stats.chi2.ppf([0.975, 0.025], 9) - noise)
    np.testing.assert_allclose(variance_components(fit).loc[0, ["conf_low", "conf_high"]].tolist(), exact, rtol=5e-3)


def test_random_slope_test_matches_t_test_of_group_slopes(kit, balanced):
    slopes = np.random.default_rng(1).normal(size=12)
    table = balanced.assign(y=balanced.y * np.exp(slopes[balanced.g] * balanced.t))
    fit = kit.quiet_fit("y ~ t + (1 + t | g)", table, family="lognormal", zeros="plain")
    group_slopes = [np.polyfit(rows.t, np.log(rows.y), 1)[0] for _, rows in table.groupby("g")]
    assert coefficients(fit).p_value[1] == pytest.approx(stats.ttest_1samp(group_slopes, 0).pvalue, rel=5e-3)


def test_nearly_between_predictor_has_between_group_df(kit, balanced):
    table = balanced.assign(age=3.0 * balanced.g + balanced.t / 12)
    fit = kit.quiet_fit("y ~ age + (1 | g)", table, family="lognormal", zeros="plain")
    assert 10 < inference.test_terms(fit).den_df.item() < 10.5


def test_uncorrected_inference_is_wald(kit):
    fit = kit.named_fit("fixed")
    table, matrix = coefficients(fit, corrected=False), coefficient_covariance(fit)
    np.testing.assert_allclose(table.std_error**2, np.diag(matrix))
    np.testing.assert_allclose(table.p_value, 2 * stats.norm.sf(table.statistic.abs()))
    chosen = matrix.index.str.contains("arm")
    beta = table.estimate.to_numpy()[chosen]
    compute_wald_statistic = beta @ np.linalg.solve(matrix.loc[chosen, chosen], beta)
    joint = index_table(inference.test_terms(fit, corrected=False), "term", "part").loc[("arm", "both")]
    assert (joint.df, joint.statistic * 4, joint.p_value) == pytest.approx(
        (4, compute_wald_statistic, stats.chi2.sf(compute_wald_statistic, 4))
    )


def test_term_tests_respect_marginality(kit, data):
    recoded = data.assign(x=data.x * 1e3 + 5e3, arm=pd.Categorical(data.arm, list("cab")))
    first, second = (kit.quiet_fit("y ~ x * arm + (1 | g)", table, integration=9) for table in (data, recoded))
    pd.testing.assert_frame_equal(inference.test_terms(first), inference.test_terms(second), rtol=2e-3)

    # Type II: what the term and its interactions explain, less what the interactions do.
    table, matrix = coefficients(first), coefficient_covariance(first)

    def compute_wald_statistic(pattern):
        chosen = matrix.index.str.match(pattern)
        return table.estimate[chosen] @ np.linalg.solve(matrix.loc[chosen, chosen], table.estimate[chosen])

    actual = index_table(inference.test_terms(first, corrected=False), "term", "part").loc[("x", "count")]
    assert actual.statistic == pytest.approx(compute_wald_statistic("count:x") - compute_wald_statistic("count:x:"))


def test_variance_components_describe_the_covariance(fit, kit):
    table = variance_components(fit)
    assert ((table.conf_low <= table.estimate) & (table.estimate <= table.conf_high)).all()
    for name, rows in table.groupby("group"):
        sds = rows[rows.kind == "sd"]
        np.testing.assert_allclose(sds.estimate**2, np.diag(covariance(fit, name).loc[sds.term, sds.term]))
    if fit.spec.factors:
        inside = (table.kind != "correlation") | (table.estimate.abs() < 0.99)
        expected = kit.compute_delta_error(fit, lambda fit: variance_components(fit).estimate)
        np.testing.assert_allclose(table.std_error[inside], expected[inside], rtol=1e-3)


def test_each_coupling_reports_its_own_quantities(kit):
    kinds = {name: variance_components(kit.named_fit(name)) for name in ("independent", "correlated", "shared")}
    assert [table.kind.tolist()[2:] for table in kinds.values()] == [[], ["correlation"], ["loading"]]
    count, occurrence, loading = kinds["shared"].estimate
    assert occurrence == pytest.approx(abs(loading) * count)


def test_random_effects_list_each_levels_posterior(kit):
    fit = kit.named_fit("nested")
    table = random_effects(fit)
    assert table.groupby("group").size().to_dict() == {"top": 18, "top:g": 72}
    row = index_table(random_effects(fit, "top"), "level", "part").loc[(3, "occurrence")]
    assert (row.estimate, row.std_error**2) == pytest.approx(
        (fit.posterior.mean["top"][3, 1], fit.posterior.covariance["top"][3, 1, 1])
    )
    classes = random_effects(kit.named_fit("classes"))
    np.testing.assert_allclose(classes.filter(like="probability").sum(axis=1), 1)
    assert random_effects(kit.named_fit("fixed")).empty
