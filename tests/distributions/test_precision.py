"""Densities and their derivatives against textbook formulas in 60-digit arithmetic, out to the limits."""

import mpmath as mp
import numpy as np
import pytest

from hurdlemix.distributions import FAMILIES, Distribution

lgamma = mp.loggamma


@pytest.fixture(autouse=True)
def high_precision():
    with mp.workdps(60):
        yield


def compute_nb_log_pmf(y, mean, size):
    choose = lgamma(y + size) - lgamma(size) - lgamma(y + 1)
    return choose - size * mp.log1p(mean / size) - y * mp.log1p(size / mean)


def compute_genpois_log_pmf(y, c, d, n):
    founders, offspring = mp.exp(c - d / 2), 1 - mp.exp(-d / 2)
    return mp.log(founders) + (y - 1) * mp.log(founders + offspring * y) - founders - offspring * y - lgamma(y + 1)


def get_beta_shapes(c, d):
    return mp.exp(d) / (1 + mp.exp(-c)), mp.exp(d) / (1 + mp.exp(c))


def compute_log_beta(a, b):
    return lgamma(a) + lgamma(b) - lgamma(a + b)


def compute_log_choose(n, y):
    return lgamma(n + 1) - lgamma(y + 1) - lgamma(n - y + 1)


def compute_betabinomial_log_pmf(y, c, d, n):
    a, b = get_beta_shapes(c, d)
    return compute_log_choose(n, y) + compute_log_beta(a + y, b + (n - y)) - compute_log_beta(a, b)


def compute_beta_log_pdf(y, c, d, n):
    a, b = get_beta_shapes(c, d)
    return (a - 1) * mp.log(y) + (b - 1) * mp.log1p(-y) - compute_log_beta(a, b)


REFERENCE_LOG_DENSITIES = {
    "poisson": lambda y, c, d, n: y * c - mp.exp(c) - lgamma(y + 1),
    "nb2": lambda y, c, d, n: compute_nb_log_pmf(y, mp.exp(c), mp.exp(d)),
    "nb1": lambda y, c, d, n: compute_nb_log_pmf(y, mp.exp(c), mp.exp(c - d)),
    "geometric": lambda y, c, d, n: y * c - (y + 1) * mp.log1p(mp.exp(c)),
    "genpois": compute_genpois_log_pmf,
    "binomial": lambda y, c, d, n: compute_log_choose(n, y) + y * c - n * mp.log1p(mp.exp(c)),
    "betabinomial": compute_betabinomial_log_pmf,
    "gamma": lambda y, c, d, n: mp.exp(d) * (d + mp.log(y) - c - y / mp.exp(c)) - lgamma(mp.exp(d)) - mp.log(y),
    "lognormal": lambda y, c, d, n: -(((mp.log(y) - c) / mp.exp(d)) ** 2 + mp.log(2 * mp.pi)) / 2 - d - mp.log(y),
    "beta": compute_beta_log_pdf,
}
MEANS = [1e-12, 1e-5, 0.02, 0.9, 7.3, 400.0, 1e6, 1e9]
KEYS = ("", "c", "cc", "ccc", "d", "cd", "ccd", "dd")


def apply_zero_model(log_parent, zeros, y, discrete=True, o=0.3):
    """The textbook log probability of y, from the parent's."""
    q = 1 / (1 + mp.exp(-mp.mpf(o))) if zeros in ("hurdle", "inflated") else 1
    if zeros in ("plain", "inflated"):
        return mp.log(q) + log_parent(y) if y else mp.log(1 - q + q * mp.exp(log_parent(y)))
    if y == 0:
        return mp.log(1 - q)
    return mp.log(q) + log_parent(y) - (mp.log(-mp.expm1(log_parent(mp.mpf(0)))) if discrete else 0)


def iter_cases(name):
    """Responses near the mean and far from it, as (y, c, d, trials)."""
    family = FAMILIES[name]
    dispersions = {
        "genpois": [0, 1e-9, 0.7, 12],
        "lognormal": [-6, 0, 1.5],
        "gamma": [-9, 0.5, 20],
        "beta": [-9, 2, 12],
    }
    for mean in MEANS:
        for d in dispersions.get(name, [-35, -4, 0.5, 9, 35]) if family.has_dispersion else [0]:
            c, near = np.log(mean), round(mean + mean**0.5)
            if family.needs_trials:
                n = max(30.0, 4 * mean)
                yield from ((y, np.log(mean / (n - mean)), d, n) for y in {0, 1, 3, near, n})
            elif name == "beta":
                yield from ((y, c, d, None) for y in (1e-9, 0.3, mean / (1 + mean)))
            else:
                yield from ((y, c, d, None) for y in ({0, 1, 3, near} if family.discrete else {1.01 * mean, 0.3}))


def test_every_family_has_reference_density():
    assert set(REFERENCE_LOG_DENSITIES) | {"compois", "tweedie", "gengamma", "zoib"} == set(FAMILIES)


@pytest.mark.parametrize(
    ("name", "zeros"),
    [
        (name, zeros)
        for name in REFERENCE_LOG_DENSITIES
        for zeros in ("hurdle", "inflated", "plain", "truncated")
        if FAMILIES[name].discrete or zeros != "inflated"
    ],
)
def test_densities_match_mpmath_from_tiny_to_huge_means(name, zeros):
    model = Distribution(name, zeros=zeros)
    for y, c, d, n in iter_cases(name):
        exact = [mp.mpf(value or 0) for value in (c, d, n)]
        expected = apply_zero_model(
            lambda y, at=exact: REFERENCE_LOG_DENSITIES[name](y, *at), zeros, mp.mpf(y), model.family.discrete
        )
        actual = model.logpmf(y, {"c": c, "d": d, "o": 0.3}, n)
        assert actual == pytest.approx(float(expected), rel=1e-10, abs=1e-9), (y, c, d, n)


def compute_truncated_jet(name, y, c, d, n):
    (term,) = Distribution(name, zeros="truncated").terms
    y, trials = np.array([float(y)]), np.array([float(n)])
    with np.errstate(all="ignore"):
        jet, constant = (
            term.compute_jet(y, {"c": np.array([c]), "d": d}, KEYS, trials),
            term.compute_constant(y, {"d": d}, ("", "d", "dd"), trials),
        )
    return {key: (jet[key] + constant.get(key, 0)).item() for key in KEYS}


def compute_reference_derivative(name, key, y, c, d, n):
    def compute_log_pmf(c, d):
        return apply_zero_model(lambda y: REFERENCE_LOG_DENSITIES[name](y, c, d, mp.mpf(n)), "truncated", mp.mpf(y))

    return float(mp.diff(compute_log_pmf, (c, d), (key.count("c"), key.count("d")), h=mp.mpf(10) ** -10))


@pytest.mark.parametrize(
    ("name", "y", "c", "d", "n"),
    [
        ("nb2", 1, -35.0, -35.0, 0),
        ("nb2", 40, -33.0, -35.0, 0),
        ("nb2", 2, -30.0, 1.0, 0),
        ("nb2", 1e9, 20.0, 0.5, 0),
        ("nb2", 1e9, 20.7233, 30.0, 0),
        ("nb1", 3, -30.0, 1.0, 0),
        ("nb1", 1e9, 20.7, 15.0, 0),
        ("genpois", 1e9, 20.7, 15.0, 0),
        ("genpois", 4, 1.0, -1e-3, 0),
        ("betabinomial", 2, -25.0, 1.0, 30),
        ("betabinomial", 2, -9.1, 1.0, 30),
        ("betabinomial", 2, -9.3, 1.0, 30),
        ("betabinomial", 29, 25.0, -20.0, 30),
        ("betabinomial", 3e8, -1.0, 3.0, 1e9),
    ],
)
def test_derivatives_match_mpmath_near_the_limits(name, y, c, d, n):
    for key, actual in compute_truncated_jet(name, y, c, d, n).items():
        assert actual == pytest.approx(compute_reference_derivative(name, key, y, c, d, n), rel=1e-8, abs=1e-8), key


@pytest.mark.parametrize(("name", "sign"), [("nb2", 1), ("nb1", -1), ("betabinomial", 1)])
@pytest.mark.parametrize("distance", [8.0, 20.0, 35.0])
def test_vanishing_dispersion_slopes_keep_their_digits(name, sign, distance):
    at = (5, -0.4, sign * distance, 12)
    jet = compute_truncated_jet(name, *at)
    for key in ("d", "dd"):
        assert jet[key] == pytest.approx(compute_reference_derivative(name, key, *at), rel=1e-8, abs=0), key


def make_compois_log_pmf(mean, nu):
    """The log pmf from the defining series. Wide, bell-shaped series are summed at a stride, which loses nothing."""
    sd = (mean * (1 + mean) / (1 + nu * mean)) ** 0.5
    is_normal = mean * nu > 400
    span = (
        (int(mean - 14 * sd), int(mean + 14 * sd) + 3, max(int(sd / 3), 1))
        if is_normal
        else (0, int(mean + 45 * sd) + 20, 1)
    )
    terms = [(j, nu * lgamma(j + 1)) for j in range(*span)]
    log_rate = (
        nu * mp.log(mean) if is_normal or (nu > 1 and mean > 1) else nu * mp.log1p(mean) - mp.log1p(1 / mp.mpf(mean))
    )
    for _ in range(200):
        weights = [mp.exp(j * log_rate - penalty) for j, penalty in terms]
        total, first, second = (mp.fdot(weights, [j**power for j, _ in terms]) for power in range(3))
        step = mp.log(first / total / mean) * first / (second - first**2 / total)
        log_rate -= max(min(step, 2), -2)
        if abs(step) < 1e-25:
            return lambda y, total=total, log_rate=log_rate: y * log_rate - nu * lgamma(y + 1) - mp.log(total * span[2])
    raise AssertionError("The oracle did not converge.")


def test_compois_rows_from_many_tiles_come_back_in_their_own_order():
    rng = np.random.default_rng(0)
    c, d, y = rng.uniform(-3, 3, 5000), rng.uniform(-3, 2, 5000), rng.poisson(2, 5000).astype(float)
    actual = Distribution("compois", zeros="plain").logpmf(y, {"c": c, "d": d})
    for row in range(0, 5000, 250):
        expected = make_compois_log_pmf(float(np.exp(c[row])), mp.exp(-d[row]))(mp.mpf(y[row]))
        assert actual[row] == pytest.approx(float(expected), rel=1e-9, abs=1e-9)


@pytest.mark.parametrize(
    ("mean", "nu"),
    [(mean, nu) for mean in MEANS for nu in (0.05, 0.6, 2.5, 7.0, 25.0) if (mean, nu) not in ((400, 0.05), (400, 0.6))]
    + [(1e-20, 0.5), (1.02, 2.7), (1.0, 7.3), (2.03, 7.3), (3.0, 1e-9), (40.0, 0.3)],
)
def test_compois_matches_its_defining_series(mean, nu):
    log_parent = make_compois_log_pmf(mean, mp.mpf(nu))
    y = np.array([0, 1, 3, round(mean + (mean / nu) ** 0.5)], dtype=float)
    for zeros in ("hurdle", "inflated", "plain", "truncated"):
        expected = [float(apply_zero_model(log_parent, zeros, mp.mpf(count))) for count in y]
        # A d that differs between rows takes another path from a single d.
        for d in (-np.log(nu), np.array([[-np.log(nu)], [0.0]])):
            actual = Distribution("compois", zeros=zeros).logpmf(y, {"c": np.log(mean), "d": d, "o": 0.3})
            assert np.atleast_2d(actual)[0] == pytest.approx(expected, rel=1e-9, abs=1e-9)
