"""The averages over normal effects, against a dense grid, at SDs far larger than usual."""

import numpy as np
import pytest
from scipy import special, stats

from hurdlemix.distributions import Distribution
from hurdlemix.inference.correction import compute_bounded_interval, compute_t_quantile
from hurdlemix.inference.dual import make_dual
from hurdlemix.inference.expectations import Expectations
from hurdlemix.inference.pairwise import StudentizedRange
from hurdlemix.inference.predictors import Component, Predictors
from hurdlemix.inference.probabilities import compute_probabilities, compute_quantiles


@pytest.fixture(autouse=True)
def ignore_floating_point_errors():
    with np.errstate(all="ignore"):
        yield


def make_predictors(moments, trials=None):
    """One row whose six moments are the parameters."""
    c, o, d, var_c, var_o, cov = (
        make_dual(np.array([value]), slice(i, i + 1), np.ones((1, 1))) for i, value in enumerate(moments)
    )
    return Predictors((Component(c, o),), {"d": d}, trials, var_c, var_o, cov if moments[5] else None)


def make_moments(sd_c, sd_o, rho):
    return np.array([0.4, -1.0, 0.3, sd_c**2, sd_o**2, rho * sd_c * sd_o])


def integrate_on_grid(moments, link, function, step=0.02):
    """The average of occurrence_factor * function(c), on a plain grid."""
    c, o, _, var_c, var_o, cov = moments
    z, other = np.arange(-8, 12, step), np.arange(-8, 8, 0.04)
    slope = cov / np.sqrt(var_c)
    occurrence_factor = link.compute_probability(
        o + slope * z[:, None] + np.sqrt(max(var_o - slope**2, 0)) * other
    ) @ stats.norm.pdf(other)
    return np.sum(stats.norm.pdf(z) * occurrence_factor * function(c + np.sqrt(var_c) * z)) * step * 0.04


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog", "cauchit"])
@pytest.mark.parametrize("shape", [(0.3, 0.5, 0), (0.7, 1.4, 0.6), (3, 5, 0), (3, 5, -0.8), (3, 5, 1), (0.01, 2, -1)])
def test_mean_matches_dense_grid(link, shape):
    distribution, moments = Distribution("poisson", link), make_moments(*shape)
    actual = Expectations(distribution, make_predictors(moments))
    mean = integrate_on_grid(moments, distribution.link, lambda c: np.exp(c) / -np.expm1(-np.exp(c)))
    assert actual.predict("mean").value[0] == pytest.approx(mean, rel=1e-6)
    assert actual.predict("occurrence").value[0] == pytest.approx(
        integrate_on_grid(moments, distribution.link, np.ones_like), rel=1e-6
    )


@pytest.mark.parametrize("family", ["nb2", "nb1", "genpois", "compois", "betabinomial", "gamma", "lognormal", "beta"])
@pytest.mark.parametrize("rho", [0, 0.5])
def test_derivatives_match_differences(family, rho):
    distribution, moments = Distribution(family), make_moments(0.8, 2.1, rho)
    trials = np.array([12.0]) if distribution.family.needs_trials else None

    def mean(at):
        return Expectations(distribution, make_predictors(at, trials)).predict("mean")

    steps = 1e-3 * np.eye(6)[: 6 if rho else 5]
    differences = [(mean(moments + h).value[0] - mean(moments - h).value[0]) / 2e-3 for h in steps]
    np.testing.assert_allclose(mean(moments).compute_jacobian(6)[0, : len(steps)], differences, rtol=2e-4, atol=1e-6)


@pytest.mark.parametrize("shape", [(1, 1, 0), (3, 5, 0.7)])
def test_probabilities_of_large_counts_are_resolved(shape):
    distribution, moments = Distribution("poisson"), make_moments(*shape)
    values = np.array([1.0, 4, 30, 150])
    actual = compute_probabilities(distribution, make_predictors(moments), values, positive=False)[0]
    for y, probability in zip(values, actual, strict=True):

        def compute_truncated_pmf(c, y=y):
            return stats.poisson.pmf(y, np.exp(c)) / -np.expm1(-np.exp(c))

        assert probability == pytest.approx(
            integrate_on_grid(moments, distribution.link, compute_truncated_pmf, step=0.01), rel=1e-5
        )


def test_lognormal_quantiles_match_closed_form():
    moments = np.array([0.4, 1.0, np.log(0.2), 1.5**2, 0, 0])
    low, high = compute_quantiles(Distribution("lognormal"), make_predictors(moments), (0.025, 0.975), positive=False)
    assert low[0] == 0
    among_positives = 1 - 0.025 / special.expit(1.0)
    assert high[0] == pytest.approx(np.exp(0.4 + np.hypot(1.5, 0.2) * special.ndtri(among_positives)), rel=1e-5)


@pytest.mark.parametrize("level", [0.5, 0.95, 0.99999])
@pytest.mark.parametrize("copies", [1, 20])
def test_critical_values_are_those_of_t(level, copies):
    df = np.tile([1, 2, 3.7, 10, 250, 1e12], copies)
    np.testing.assert_allclose(compute_t_quantile(level, 1 / df), stats.t.ppf((1 + level) / 2, df), rtol=1e-7)


@pytest.mark.parametrize(("means", "df", "t"), [(3, 10, 2.7), (7, 4, 4.0), (20, 200, 3.5)])
def test_tukey_tail_matches_scipy(means, df, t):
    actual = StudentizedRange(means, np.array([1 / df])).compute_survival(np.array([t]))[0]
    assert actual == pytest.approx(stats.studentized_range.sf(t * 2**0.5, means, df), rel=1e-3)


def test_intervals_are_symmetric_on_the_log_and_logit_scales():
    np.testing.assert_allclose(
        compute_bounded_interval(np.array(3.0), np.array(1.0), 1, np.inf), 1 + 2 * np.exp([-0.5, 0.5])
    )
    logits = special.logit(0.2) + np.array([-1, 1]) * 0.1 / 0.16
    np.testing.assert_allclose(compute_bounded_interval(np.array(0.2), np.array(0.1), 0, 1), special.expit(logits))
