"""`Hurdle` and the parents as objects: worked numbers, SciPy's values, and foreign parents."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from hurdlemix import distributions as hm


class OnlyLogpmf:
    def __init__(self, logpmf):
        self.logpmf = logpmf


def make_parent(truncated, zero=0.3):
    """A parent on 0 to 9 with the given truncated probabilities, and the rest of its mass at 9."""
    masses = {0: zero} | {y: (1 - zero) * p for y, p in (truncated | {9: 1 - sum(truncated.values())}).items()}
    return stats.rv_discrete(values=(list(masses), list(masses.values())))


def test_worked_poisson_hurdle():
    hurdle = hm.Hurdle(occurrence=0.8, parent=hm.Poisson(mean=2))
    assert_allclose(hurdle.pmf([1, 2, 4]) / 0.8, [0.3130353, 0.3130353, 0.1043451], atol=5e-8)
    assert hurdle.pmf([0, 0, 1, 2, 4]).prod() == pytest.approx(0.0002094057, abs=5e-11)


@pytest.mark.parametrize(
    ("q", "truncated", "y", "likelihood"),
    [
        (0.8, {1: 0.25, 2: 0.20, 3: 0.39848}, [0, 0, 1, 2, 3], 0.00040804352),
        (0.7, {2: 0.25}, [0, 2, 0], 0.01575),
        (0.6, {1: 0.4, 2: 0.3}, [1, 2], 0.0432),
    ],
)
def test_worked_likelihoods_from_truncated_probabilities(q, truncated, y, likelihood):
    assert hm.Hurdle(q, make_parent(truncated)).pmf(y).prod() == pytest.approx(likelihood, rel=1e-12)


def test_two_classes_mix_the_product_of_both_parts():
    by_class = hm.Hurdle([0.6, 0.8], hm.Poisson([1, 2])).pmf([[0], [1]])
    assert by_class.prod(axis=0).mean() == pytest.approx(0.0948800, abs=5e-8)


def test_mean_uses_truncated_parent():
    assert hm.Hurdle(0.5, hm.Poisson(0.5)).mean() == pytest.approx(0.6354, abs=5e-5)
    mean = np.array([1e-12, 0.3, 5, 1e9])
    assert_allclose(hm.Hurdle(1, hm.NB2(mean, size=1)).mean(), 1 + mean, rtol=1e-12)


COUNTS = [
    (hm.Poisson(3), stats.poisson(3)),
    (hm.Poisson(500), stats.poisson(500)),
    (hm.NB2(3, size=2), stats.nbinom(2, 0.4)),
    (hm.NB1(3, dispersion=1.5), stats.nbinom(2, 0.4)),
    (hm.Geometric(3), stats.geom(0.25, loc=-1)),
    (hm.GenPoisson(3, dispersion=1), stats.poisson(3)),
    (hm.ComPoisson(3, nu=1), stats.poisson(3)),
    (hm.Binomial(30, 0.2), stats.binom(30, 0.2)),
    (hm.BetaBinomial(30, 0.2, precision=5), stats.betabinom(30, 1, 4)),
]
AMOUNTS = [
    (hm.Gamma(6, shape=2), stats.gamma(2, scale=3)),
    (hm.LogNormal(1, 0.5), stats.lognorm(0.5, scale=np.e)),
    (hm.GenGamma(6, sigma=0.5, q=0.5), stats.gamma(4, scale=1.5)),
    (hm.Beta(0.4, precision=5), stats.beta(2, 3)),
]
LEVELS = [1e-6, 0.1, 0.41, 0.77, 0.9999]


@pytest.mark.parametrize(("actual", "expected"), COUNTS + AMOUNTS, ids=lambda value: type(value).__name__)
def test_parents_match_scipy(actual, expected):
    y = np.r_[-1, 0.5, expected.ppf(LEVELS)]
    assert_allclose(actual.pmf(y), expected.pmf(y) if actual.discrete else expected.pdf(y), rtol=1e-9)
    assert_allclose(actual.cdf(y), expected.cdf(y), rtol=1e-9)
    assert_allclose(actual.ppf([*LEVELS, 1, 2]), expected.ppf([*LEVELS, 1, 2]), rtol=1e-9)
    assert_allclose([actual.mean(), actual.var()], [expected.mean(), expected.var()], rtol=1e-9)


@pytest.mark.parametrize(("actual", "expected"), COUNTS, ids=lambda value: type(value).__name__)
@pytest.mark.parametrize("bare", [False, True])
def test_foreign_parent_gives_same_hurdle(actual, expected, bare):
    actual, expected = hm.Hurdle(0.7, actual), hm.Hurdle(0.7, OnlyLogpmf(expected.logpmf) if bare else expected)
    y = np.r_[-1, 0, 0.5, np.nan, actual.ppf(LEVELS)]
    assert_allclose(expected.logpmf(y), actual.logpmf(y), rtol=1e-9)
    assert_allclose(expected.cdf(y), actual.cdf(y), rtol=1e-9)
    assert_array_equal(expected.ppf(LEVELS), actual.ppf(LEVELS))
    assert_array_equal(actual.ppf(actual.cdf(y[4:])), y[4:])
    assert_allclose([expected.mean(), expected.var()], [actual.mean(), actual.var()], rtol=1e-9)
    for hurdle in (actual, expected):
        assert abs(hurdle.rvs(2000, seed=1).mean() - actual.mean()) < 4 * np.sqrt(actual.var() / 2000)


@pytest.mark.parametrize("parent", [hm.Poisson, stats.poisson, lambda mean: OnlyLogpmf(stats.poisson(mean).logpmf)])
def test_parameters_broadcast(parent):
    q, mean = np.array([[0.2], [1.0]]), np.array([1e-12, 2, 40])
    hurdle = hm.Hurdle(q, parent(mean))
    assert_allclose(hurdle.mean(), q * mean / -np.expm1(-mean))
    assert_allclose(hurdle.cdf(np.ones((4, 1, 1)))[3], 1 - q + q * mean / np.expm1(mean), atol=1e-12)
    assert hurdle.var().shape == hurdle.ppf(0.9).shape == hurdle.rvs(seed=0).shape == (2, 3)
    draws = hurdle.rvs((50, 2, 3), seed=0)
    assert draws.dtype == np.int64
    assert (draws[:, 1, 0] == 1).all()
    assert_array_equal(draws, hurdle.rvs((50, 2, 3), seed=0))


def test_hurdle_of_amounts_matches_scipy():
    hurdle, gamma = hm.Hurdle(0.6, hm.Gamma(6, 2)), stats.gamma(2, scale=3)
    assert_allclose(hurdle.pmf([0, 2.5]), [0.4, 0.6 * gamma.pdf(2.5)])
    assert_allclose(hurdle.ppf([0.3, 0.7]), [0, gamma.median()])
    assert np.isscalar(hurdle.ppf(0.7)) and np.isscalar(hurdle.rvs(seed=0))


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: hm.Hurdle(0.5, hm.Poisson(0)), "always zero"),
        (lambda: hm.Hurdle(0.5, hm.Binomial(4, [0.5, 0])), "always zero"),
        (lambda: hm.Hurdle(0.5, stats.poisson(0)), "always zero"),
        (lambda: hm.Hurdle(0.5, stats.poisson(-1)), "NaN"),
        (lambda: hm.Hurdle(0.5, stats.skellam(2, 2)), "negative counts"),
        (lambda: hm.Hurdle(0.5, stats.norm()), "logpmf"),
        (lambda: hm.Hurdle(1.2, hm.Poisson(1)), "occurrence"),
        (lambda: hm.Hurdle([0.5, 0.5], hm.Poisson(1)).rvs(1), "size"),
        (lambda: hm.Tweedie(1, 1, power=2), "power"),
        (lambda: hm.GenGamma(1, sigma=2, q=-0.5), "sigma"),
        (lambda: hm.Poisson(-1), "mean"),
        (lambda: hm.NB2(1, np.nan), "size"),
        (lambda: hm.GenPoisson(1, 0.5), "at least 1"),
        (lambda: hm.Binomial(2.5, 0.5), "whole"),
    ],
)
def test_impossible_distributions_are_refused(construct, message):
    with pytest.raises(ValueError, match=message):
        construct()


def test_tweedie_with_power_one_and_half_is_scaled_noncentral_chi_squared():
    tweedie, y = hm.Tweedie(mean=4, dispersion=2, power=1.5), np.array([0.1, 3, 25])
    # The rate is 2 and the jumps are exponential with mean 2, which gives 0 degrees of freedom.
    assert_allclose(tweedie.cdf(y), stats.ncx2(2, y).sf(4), rtol=1e-9)
    assert_allclose([tweedie.pmf(0), tweedie.var()], [np.exp(-2), 16])
    assert_allclose(tweedie.ppf(tweedie.cdf(y)), y, rtol=1e-8)


def test_rvs_accepts_random_state():
    hurdle = hm.Hurdle(0.8, hm.Poisson(2))
    assert_array_equal(hurdle.rvs(size=20, random_state=1), hurdle.rvs(20, seed=1))
