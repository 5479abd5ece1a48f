"""The families with a shape, and the Poisson link, against their defining formulas in mpmath."""

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from hurdlemix.distributions import Distribution

KEYS = ("", "c", "d", "s", "cc", "cd", "cs", "dd", "ds", "ss", "ccc", "ccd", "ccs")


@pytest.fixture(autouse=True)
def high_precision():
    with mp.workdps(50):
        yield


def compute_tweedie_log_pdf(y, c, d, power):
    """Sum the Poisson mixture of gammas. A wide, smooth series is summed at a stride, which loses nothing."""
    rate, alpha = mp.exp((2 - power) * c - d) / (2 - power), (2 - power) / (power - 1)
    if y == 0:
        return -rate
    scaled = y / ((power - 1) * mp.exp(d + (power - 1) * c))
    mode = max(y ** (2 - power) / (mp.exp(d) * (2 - power)), 1)
    sd = mp.sqrt(mode / (1 + alpha))
    first = max(int(mode - 12 * sd) - 2, 1)
    stride = max(int(sd / 2), 1) if first > 1 else 1
    terms = (
        mp.exp(j * mp.log(rate) - mp.loggamma(j + 1) + j * alpha * mp.log(scaled) - mp.loggamma(j * alpha))
        for j in range(first, int(mode + 12 * sd + 40 / (1 + alpha)) + 3, stride)
    )
    return mp.log(stride * mp.fsum(terms) / y) - rate - scaled


def compute_gengamma_log_pdf(y, c, d, q):
    sigma, k = mp.exp(d), q**-2
    location = c - (mp.loggamma(k + sigma / q) - mp.loggamma(k) - sigma / q * mp.log(k))
    z = (mp.log(y) - location) / sigma
    return mp.log(abs(q) / (sigma * y)) + k * mp.log(k) - mp.loggamma(k) + k * (q * z - mp.exp(q * z))


def compute_total_jet(family, y, c, d, s):
    (term,) = Distribution(family, zeros="plain").terms
    y, eta = np.atleast_1d(y).astype(float), {"c": np.atleast_1d(c).astype(float), "d": d, "s": s}
    with np.errstate(all="ignore"):
        jet, constant = term.compute_jet(y, eta, KEYS), term.compute_constant(y, eta, ("", "d", "s", "dd", "ds", "ss"))
    return {key: jet[key] + constant.get(key, 0) for key in KEYS}


@pytest.mark.parametrize("power", [1.001, 1.01, 1.3, 1.7, 1.99, 1.999])
def test_tweedie_density_matches_series(power):
    model = Distribution("tweedie", zeros="plain")
    for mean in (1e-6, 0.3, 40.0, 1e9):
        for d in (-3.0, 0.5, 5.0):
            sd = np.exp(d / 2) * mean ** (power / 2)
            for y in (0.0, 1e-6, mean + 0.7 * sd, 3 * mean):
                expected = compute_tweedie_log_pdf(*map(mp.mpf, (y, np.log(mean), d, power)))
                actual = model.logpmf(y, {"c": np.log(mean), "d": d, "s": power})
                assert actual == pytest.approx(float(expected), rel=1e-9, abs=1e-8), (y, mean, d)


@pytest.mark.parametrize("power", [1.02, 1.5, 1.99])
def test_tweedie_interpolation_matches_direct_series(power):
    y = np.random.default_rng(0).lognormal(0, 1, 6000)
    interpolated = compute_total_jet("tweedie", y, 0 * y, 0.3, power)
    direct = compute_total_jet("tweedie", y, 0 * y, 0.3, np.full(len(y), power))
    assert not np.array_equal(interpolated[""], direct[""])
    assert_allclose(interpolated[""], direct[""], rtol=0, atol=1e-9)
    for key in KEYS:
        assert_allclose(interpolated[key], direct[key], rtol=0, atol=1e-7 * np.abs(direct[key]).max(), err_msg=key)


@pytest.mark.parametrize(
    ("family", "y", "c", "d", "s"),
    [
        ("tweedie", 2.5, 0.4, 0.3, 1.02),
        ("tweedie", 2.5, 0.4, 3.0, 1.99),
        ("tweedie", 1e9, 20.72, -2.0, 1.4),
        ("gengamma", 2.5, 0.4, 0.3, 1e-7),
        ("gengamma", 2.5, 0.4, 0.3, 0.019),
        ("gengamma", 2.5, 0.4, 0.3, -0.021),
        ("gengamma", 2.5, 0.4, 0.3, -0.66),
        ("gengamma", 1e-6, 0.4, -1.0, 8.0),
    ],
)
def test_derivatives_match_mpmath_near_limits(family, y, c, d, s):
    reference = compute_tweedie_log_pdf if family == "tweedie" else compute_gengamma_log_pdf
    for key, actual in compute_total_jet(family, y, c, d, s).items():
        orders = tuple(map(key.count, "cds"))
        expected = mp.diff(lambda *eta: reference(mp.mpf(y), *eta), (c, d, s), orders, h=mp.mpf(10) ** -12)
        assert actual.item() == pytest.approx(float(expected), rel=1e-6, abs=1e-7), key


@pytest.mark.parametrize("q", [-0.6, -1e-3, -1e-9, 1e-6, 0.03, 0.5, 3.0, 10.0])
def test_gengamma_density_matches_definition(q):
    model = Distribution("gengamma", zeros="plain")
    for y, c, d in [(1e-6, -13.0, 0.3), (0.7, 0.2, -2.0), (30.0, 2.0, 0.0), (1e9, 21.0, 0.4)]:
        expected = compute_gengamma_log_pdf(*map(mp.mpf, (y, c, d, q)))
        assert model.logpmf(y, {"c": c, "d": d, "s": q}) == pytest.approx(float(expected), rel=1e-9, abs=1e-9)


@pytest.mark.parametrize("q", [-0.7, -2e-5, -5e-6, 0.0, 5e-6, 2e-5, 0.8, 10.0])
def test_gengamma_draws_and_cdf_agree_with_density(q):
    model, eta = Distribution("gengamma", zeros="plain"), {"c": 0.3, "d": -0.2, "s": q}
    y = np.array([1e-3, 0.4, 1.5])
    derivative = (model.cdf(y * (1 + 1e-4), eta) - model.cdf(y * (1 - 1e-4), eta)) / (2e-4 * y)
    assert_allclose(derivative, np.exp(model.logpmf(y, eta)), rtol=1e-4, atol=1e-12)
    draws = model.sample(np.random.default_rng(0), eta | {"c": np.full(4000, 0.3)})
    assert stats.kstest(model.cdf(draws, eta), "uniform").pvalue > 1e-3


def test_gengamma_nests_lognormal_and_gamma():
    y, model, sigma = np.array([0.01, 0.8, 9.0]), Distribution("gengamma", zeros="plain"), 0.7
    for q, reference in [
        (0.0, stats.lognorm(sigma, scale=np.exp(1 - sigma**2 / 2))),
        (sigma, stats.gamma(sigma**-2, scale=np.e * sigma**2)),
    ]:
        eta = {"c": 1.0, "d": np.log(sigma), "s": q}
        assert_allclose(model.logpmf(y, eta), reference.logpdf(y), rtol=1e-11)
        assert_allclose(model.cdf(y, eta), reference.cdf(y), rtol=1e-9)
        assert_allclose(model.compute_variance(eta), reference.var(), rtol=1e-11)


def test_zoib_is_mixture_of_zero_one_and_beta():
    eta = {"c": special.logit(0.4), "d": np.log(5), "o": special.logit(0.8), "s": special.logit(0.125)}
    model = Distribution("zoib")
    assert_allclose(np.exp(model.logpmf([0, 0.3, 1], eta)), [0.2, 0.7 * stats.beta(2, 3).pdf(0.3), 0.1])
    assert model.compute_expectation("mean", eta) == pytest.approx(0.38)


@pytest.mark.parametrize("family", ["gamma", "lognormal", "gengamma"])
def test_poisson_link_mean_is_density_times_weight(family):
    o = np.array([-30.0, -1.0, 0.5, 6.0])
    model, eta = Distribution(family, "poisson"), {"c": 0.7, "o": o, "d": 0.2, "s": 0.3}
    assert_allclose(model.compute_expectation("mean", eta), np.exp(0.7 + o), rtol=1e-12)
    assert_allclose(model.compute_expectation("occurrence", eta), -np.expm1(-np.exp(o)), rtol=1e-12)


def test_tweedie_zero_has_no_positive_log_probability_beyond_predictor_bounds():
    (term,), c = Distribution("tweedie", zeros="plain").terms, np.array([-90.0, -100, -300, -1e4])
    jet = term.compute_jet(np.zeros(4), {"c": c, "d": np.float64(-3), "s": np.float64(1.99)}, ("", "c", "cc"))
    assert_allclose(jet[""], -np.exp(3 + 0.01 * c.clip(-100)) / 0.01)
    assert not jet["c"][2:].any() and not jet["cc"][2:].any()


@pytest.mark.parametrize("family", ["gamma", "lognormal", "gengamma"])
def test_poisson_link_term_depends_on_sum_of_predictors_at_large_density(family):
    term, o = Distribution(family, "poisson").terms[0], np.array([30.0, 99, 150, 2000])
    eta = {"c": 0.5 - o, "o": o, "d": np.float64(-0.3), "s": np.float64(0.4)}
    jet = term.compute_jet(np.full(4, 3.0), eta, ("", "c", "o", "cc", "co", "oo"))
    for key, values in jet.items():
        assert_allclose(values, jet["c" * len(key)][0], rtol=1e-10)
