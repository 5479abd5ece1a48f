import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import hurdlemix as hm

pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")

CRITICAL = stats.chi2.ppf(0.95, 1)
LIMITS = ["conf_low", "conf_high"]


def get_profile_limits(fit, terms, **options):
    return fit.confint("profile", terms=terms, **options)[LIMITS].to_numpy()


def normal_profile(logs, sd):
    """The balanced normal model's highest log-likelihood of y, given the SD of its groups."""

    def compute_loss(noise):
        covariance = sd**2 + noise**2 * np.eye(logs.shape[1])
        return -stats.multivariate_normal.logpdf(logs - logs.mean(), cov=covariance).sum()

    return -optimize.minimize_scalar(compute_loss, bounds=(0.1, 2)).fun - logs.sum()


@pytest.mark.parametrize("level", [0.8, 0.95])
def test_corrected_profile_matches_t_interval(one_way, level):
    fit, logs = one_way
    exact = stats.t.interval(level, 9, logs.mean(), stats.sem(logs.mean(axis=1)))
    np.testing.assert_allclose(get_profile_limits(fit, "count", level=level)[0], exact, atol=1e-3)


def test_uncorrected_profile_matches_closed_form(one_way):
    fit, logs = one_way
    reach = logs.mean(axis=1).std() * np.sqrt(np.expm1(CRITICAL / 10)) * np.array([-1, 1])
    np.testing.assert_allclose(get_profile_limits(fit, "count", corrected=False)[0], logs.mean() + reach, atol=1e-3)


def test_sd_profile_matches_closed_form(one_way):
    fit, logs = one_way
    for limit in get_profile_limits(fit, "sd", corrected=False)[0]:
        assert 2 * (fit.loglik - normal_profile(logs, limit)) == pytest.approx(CRITICAL, abs=0.01)


def test_zero_sd_has_one_sided_interval():
    logs = np.random.default_rng(0).normal(size=(12, 5))
    logs -= 0.8 * logs.mean(axis=1, keepdims=True)
    table = {"y": np.exp(logs).ravel(), "g": np.repeat(np.arange(12), 5)}
    fit = hm.fit("y ~ 1 + (1 | g)", table, family="lognormal", zeros="plain")
    low, high = get_profile_limits(fit, "sd", corrected=False)[0]
    assert low == 0
    assert 2 * (fit.loglik - normal_profile(logs, high)) == pytest.approx(CRITICAL, abs=0.01)


def test_coefficient_limit_matches_offset_refit(hurdle_table):
    table = hurdle_table(30, 8, seed=1)
    options = {"occurrence": "~ x + (1 | g)", "family": "poisson"}
    fit = hm.fit("y ~ x + arm + (1 | g)", table, **options)
    for limit in get_profile_limits(fit, "count:arm", corrected=False)[0]:
        constrained = hm.fit(
            "y ~ x + offset(constrained) + (1 | g)", table.assign(constrained=limit * table["arm"]), **options
        )
        assert 2 * (fit.loglik - constrained.loglik) == pytest.approx(CRITICAL, abs=0.02)


@pytest.mark.parametrize(("kind", "coupling"), [("correlation", "correlated"), ("loading", "shared")])
def test_covariance_limit_matches_brute_force(hurdle_table, kind, coupling):
    table = hurdle_table(40, 12, seed=2)
    fit = hm.fit("y ~ 1 + (1 | g)", table, family="poisson", coupling=coupling)
    model = hm.Model("y ~ 1 + (1 | g)", table, family="poisson", integration=11)

    def compute_loss(free, limit):
        count, occurrence, a, b = free
        b, correlation = (b, limit) if kind == "correlation" else (limit * a, 1)
        covariance = [[a * a, correlation * a * b], [correlation * a * b, b * b]]
        values = hm.Parameters({"Intercept": count}, {"Intercept": occurrence}, covariance={"g": covariance})
        return -model.loglik(values)

    for limit in get_profile_limits(fit, kind, corrected=False)[0]:
        best = optimize.minimize(compute_loss, [0.9, 0.3, 0.5, 1], (limit,), options={"eps": 1e-6, "gtol": 1e-2})
        assert 2 * (fit.loglik + best.fun) == pytest.approx(CRITICAL, abs=0.03)


@pytest.mark.parametrize("classes", [None, 3])
def test_correlation_is_unbounded_if_sd_may_be_zero(classes):
    fit = hm.fit("count ~ spp + mined + (1 | site)", hm.datasets.salamanders(), classes=classes)
    count_sd, _, correlation = get_profile_limits(fit, "random")
    assert count_sd[0] == 0
    assert list(correlation) == [-1, 1]


def test_perfect_correlation_has_lower_limit(hurdle_table):
    table = hurdle_table(20, 15, seed=0, correlation=1)
    fit = hm.fit("y ~ x + arm + (1 | g)", table, family="poisson")
    row = fit.confint("profile", terms="correlation").iloc[0]
    assert [row["estimate"], row["conf_high"]] == pytest.approx([1, 1])
    assert 0 < row["conf_low"] < 0.99


def test_separated_coefficient_has_one_finite_limit():
    table = pd.DataFrame({"y": [0, 1, 2, 3] * 10 + [0] * 20, "arm": ["a"] * 40 + ["b"] * 20})
    fit = hm.fit("y ~ 1", table, occurrence="~ arm", family="poisson")
    low, high = get_profile_limits(fit, "arm")[0]

    def compute_loss(intercept):
        reference, other = special.expit([intercept, intercept + high])
        return -(30 * np.log(reference) + 10 * np.log1p(-reference) + 20 * np.log1p(-other))

    best = 30 * np.log(0.75) + 10 * np.log(0.25)
    assert low == -np.inf
    assert 2 * (best + optimize.minimize_scalar(compute_loss, bounds=(-3, 3)).fun) == pytest.approx(CRITICAL, abs=0.01)


@pytest.mark.parametrize("positives", [[2, 3, 4] * 8, [1, 1, 1, 2, 2, 2, 3, 3, 4, 4, 5, 7] * 2])
def test_dispersion_near_poisson_has_no_upper_limit(positives):
    y = np.array(positives)
    fit = hm.fit("y ~ 1", {"y": [*y, 0, 0, 0]})
    low, high = fit.confint("profile", terms="dispersion", corrected=False).loc[0, ["conf_low", "conf_high"]]

    def compute_loss(mean):
        parent = stats.nbinom(np.exp(low), 1 / (1 + mean / np.exp(low)))
        return -(parent.logpmf(y) - parent.logsf(0)).sum()

    occurrence = 24 * np.log(24 / 27) + 3 * np.log(3 / 27)
    constrained = occurrence - optimize.minimize_scalar(compute_loss, bounds=(0.1, 9)).fun
    assert high == np.inf
    assert 2 * (fit.loglik - constrained) == pytest.approx(CRITICAL, abs=0.02)


def test_wald_is_the_default_and_bad_arguments_are_named(one_way):
    fit, _ = one_way
    expected = np.vstack([fit.coefficients(level=0.9)[LIMITS], fit.variance_components(level=0.9)[LIMITS]])
    np.testing.assert_array_equal(fit.confint(level=0.9)[LIMITS], expected)
    for arguments, message in [
        ({"method": "profil"}, "Did you mean 'profile'"),
        ({"terms": "Intercep"}, "Did you mean 'Intercept'"),
        ({"level": 95}, "between 0 and 1"),
        ({"cluster": "g"}, "method='sandwich'"),
        ({"method": "bootstrap", "n": 0}, "at least 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit.confint(**arguments)
