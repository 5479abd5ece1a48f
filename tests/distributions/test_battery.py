"""For every family and kind of zeros: the moments, the cdf and the sampler agree with the pmf."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

from hurdlemix.distributions import FAMILIES, LINKS, ZEROS, Distribution
from hurdlemix.errors import FormulaError

COUNTS = [Distribution(name, zeros=zeros) for name, family in FAMILIES.items() for zeros in ZEROS if family.discrete]
AMOUNTS = [
    Distribution(name, zeros=zeros)
    for name, family in FAMILIES.items()
    for zeros in ZEROS
    if not family.discrete and (family.has_zero_mass or zeros != "inflated")
] + [Distribution(name, "poisson") for name in ("gamma", "lognormal", "gengamma")]
SHAPES = {"tweedie": 1.3, "gengamma": 0.4, "zoib": -1.0}


def parametrize_models(models):
    return pytest.mark.parametrize(
        "model", models, ids=lambda model: f"{model.family.name}-{model.zeros}-{model.link.name}"
    )


def iter_settings(model):
    """(predictors, trials) over a range of means and dispersions."""
    for c, d, trials in [
        (-6, 0.3, 7),
        (0.4, -1.5, 30),
        (1.2, 2.0, 30),
        (2.5, -3.0, 50),
        (4.5, 0.8, 400),
        (-0.5, 6, 900),
    ]:
        if model.family.name in ("nb1", "genpois"):
            d = min(abs(d), 3)
        eta = {"c": float(c), "d": float(d), "o": 0.6, "s": SHAPES.get(model.family.name)}
        yield eta, float(trials) if model.family.needs_trials else None


@parametrize_models(COUNTS)
def test_probabilities_sum_to_one_and_give_the_moments_and_cdf(model):
    y = np.arange(12_000.0)
    for eta, trials in iter_settings(model):
        pmf = np.exp(model.logpmf(y, eta, trials))
        positive = np.exp(model.positive_logpmf(y, eta, trials))
        mean = y @ pmf
        assert_allclose([pmf.sum(), positive.sum()], 1, rtol=1e-10)
        assert_allclose(model.compute_expectation("mean", eta, trials), mean, rtol=1e-9)
        assert_allclose(model.compute_expectation("occurrence", eta, trials), pmf[1:].sum(), rtol=1e-9)
        assert_allclose(model.compute_expectation("positive_mean", eta, trials), y @ positive, rtol=1e-9)
        assert_allclose(model.compute_variance(eta, trials), (y - mean) ** 2 @ pmf, rtol=1e-8)
        subset = np.r_[0:70, 70:1000:13, 899, 900, 11_999]
        assert_allclose(model.cdf(y[subset], eta, trials), pmf.cumsum()[subset], rtol=1e-9, atol=1e-14)
        assert_allclose(
            model.positive_cdf(y[subset] + 0.5, eta, trials), positive.cumsum()[subset], rtol=1e-9, atol=1e-14
        )
        if model.mean_factors:
            assert_allclose(
                np.prod([model.compute_expectation(kind, eta, trials) for kind in model.mean_factors]), mean, rtol=1e-9
            )


@parametrize_models(AMOUNTS)
@pytest.mark.parametrize(("c", "d"), [(0.3, 0.2), (-1.0, 0.5)])
def test_densities_integrate_to_one_and_give_the_moments_and_cdf(model, c, d):
    is_proportion = model.family.mean_link == "logit"
    eta = {"c": c, "d": d + 2 * is_proportion, "o": 0.6, "s": SHAPES.get(model.family.name)}
    maximum = -1e-16 if is_proportion else 8 if model.family.has_zero_mass else 30
    one = np.exp(model.logpmf(1.0, eta)) * model.family.is_atom(1.0)

    def integrate_moment(power, upto=maximum):
        result = integrate.tanhsinh(lambda u: np.exp((power + 1) * u + model.logpmf(np.exp(u), eta)), -40, upto)
        return result.integral + one * (upto == maximum)

    zero = np.exp(model.logpmf(0.0, eta))
    assert_allclose(zero + integrate_moment(0), 1, rtol=1e-8)
    assert_allclose(model.compute_expectation("mean", eta), integrate_moment(1), rtol=1e-8)
    assert_allclose(model.compute_variance(eta), integrate_moment(2) - integrate_moment(1) ** 2, rtol=1e-8)
    assert_allclose(
        model.cdf([-1, 0, 0.4, np.inf], eta), [0, zero, zero + integrate_moment(0, np.log(0.4)), 1], rtol=1e-8
    )


def assert_draws_follow_the_cdf(model, eta, trials, n):
    """Randomised quantiles of exact draws are uniform."""
    rng = np.random.default_rng(7)
    draws = model.sample(rng, eta | {"c": np.broadcast_to(eta["c"], n)}, trials)
    upper = model.cdf(draws, eta, trials)
    lower = model.cdf(draws - 1, eta, trials) if model.family.discrete else upper * (draws > 0)
    if not model.family.discrete:
        lower = lower - np.where(model.family.is_atom(draws), np.exp(model.logpmf(draws, eta)), 0)
    assert stats.kstest(lower + (upper - lower) * rng.random(n), "uniform").pvalue > 1e-4, eta
    return draws


@parametrize_models(COUNTS + AMOUNTS)
def test_draws_follow_the_cdf(model):
    for eta, trials in iter_settings(model):
        if not model.family.discrete:
            eta |= {"c": eta["c"] / 4, "d": np.clip(eta["d"], 0, 2)}
        assert_draws_follow_the_cdf(model, eta, trials, 4000)
    rng, n = np.random.default_rng(3), 20_000
    by_row = {"c": rng.normal(0, 0.6, n), "d": rng.uniform(0.5, 2, n), "o": rng.normal(size=n)}
    by_row["s"] = SHAPES.get(model.family.name, 0) + rng.uniform(-0.2, 0.2, n)
    assert_draws_follow_the_cdf(model, by_row, rng.integers(1, 20, n).astype(float), n)


@parametrize_models([model for model in COUNTS if model.zeros == "truncated"])
@pytest.mark.parametrize("mean", [1e-12, 1e6])
def test_truncated_draws_are_exact_and_positive_at_extreme_means(model, mean):
    trials = 4e6 if model.family.needs_trials else None
    c = np.log(mean / (trials - mean) if trials else mean)
    assert assert_draws_follow_the_cdf(model, {"c": c, "d": 1.0}, trials, 2000).min() >= 1


@pytest.mark.parametrize("odds", [0.5, 30.0, 1e8])
def test_nb2_becomes_the_log_series(odds):
    model, eta = Distribution("nb2", zeros="truncated"), {"c": np.log(odds) - 35, "d": -35.0}
    y = np.arange(1, 200)
    pmf = (odds / (1 + odds)) ** y / y / np.log1p(odds)
    assert_allclose(np.exp(model.logpmf(y, eta)), pmf, rtol=1e-10)
    assert_allclose(model.cdf(y, eta), pmf.cumsum(), rtol=1e-9)
    assert_allclose(model.compute_expectation("mean", eta), odds / np.log1p(odds), rtol=1e-10)
    assert assert_draws_follow_the_cdf(model, eta, None, 5000).min() >= 1


@parametrize_models(COUNTS + AMOUNTS)
def test_infinite_predictors_give_limits_and_missing_ones_give_nan(model):
    eta = {"c": np.array([-np.inf, np.nan, np.nan, 0.2]), "o": np.array([np.inf, -np.inf, 0, np.nan]), "d": 0.5}
    eta["s"] = SHAPES.get(model.family.name)
    if model.link.scales_positive_mean:
        eta["o"][0] = 3.0
    has_occurrence, truncated = "occurrence" in model.parts, model.zeros in ("hurdle", "truncated")
    mean = model.compute_expectation("mean", eta, 9.0)
    draws = model.sample(np.random.default_rng(0), eta, 9.0)
    assert np.isnan(mean[2])
    assert np.isnan(model.logpmf(0.5 + 0.5 * model.family.discrete, eta, 9.0)[2])
    assert np.isnan(model.cdf(0.5 + model.family.discrete, eta, 9.0)[2])
    if truncated and model.family.discrete:
        assert mean[0] == pytest.approx(1) if model.family.collapses_to_one else 1 < mean[0] < 9
    else:
        assert mean[0] == (pytest.approx(1 / (1 + np.e)) if model.family.name == "zoib" else 0)
    if has_occurrence:
        assert mean[1] == draws[1] == model.compute_variance(eta, 9.0)[1] == model.logpmf(0, eta, 9.0)[1] == 0
        assert model.cdf(0, eta, 9.0)[1] == 1
        assert np.isnan([mean[3], draws[3]]).all()
    else:
        assert np.isnan(draws[1])


@pytest.mark.parametrize("name", ["nb2", "compois"])
def test_positives_that_are_all_one_need_no_dispersion(name):
    model, eta = Distribution(name), {"c": np.array([-np.inf, 0.0]), "o": np.inf, "d": np.nan}
    assert_allclose(model.compute_expectation("positive_mean", eta), [1, np.nan])
    assert_allclose(model.logpmf(1, eta), [0, np.nan], atol=1e-10)
    assert_allclose(model.cdf(1, eta), [1, np.nan])
    assert_allclose(model.sample(np.random.default_rng(0), eta), [1, np.nan])


@pytest.mark.parametrize(
    ("name", "d", "limit"),
    [
        ("nb2", np.inf, "poisson"),
        ("nb1", -np.inf, "poisson"),
        ("genpois", -np.inf, "poisson"),
        ("compois", 0.0, "poisson"),
        ("compois", np.inf, "geometric"),
        ("nb2", 0.0, "geometric"),
        ("betabinomial", np.inf, "binomial"),
    ],
)
def test_families_meet_at_their_limits(name, d, limit):
    y, eta = np.array([0, 1, 5, 20, 90.0])[:, None], {"c": np.array([-4, 0.5, 4]), "o": 0.2, "d": d}
    for method in (Distribution.logpmf, Distribution.cdf):
        assert_allclose(method(Distribution(name), y, eta, 99.0), method(Distribution(limit), y, eta, 99.0), rtol=1e-9)


@pytest.mark.parametrize(
    ("link", "reference"),
    [("logit", stats.logistic), ("probit", stats.norm), ("cloglog", stats.gumbel_l), ("cauchit", stats.cauchy)],
)
def test_links_are_the_textbook_distribution_functions(link, reference):
    o = np.array([-30, -8, -1, 0, 0.5, 3, 30.0])
    occurrence = Distribution(link=link).terms[1]
    assert_allclose(LINKS[link].compute_probability(o), reference.cdf(o), rtol=1e-12)
    assert_allclose(LINKS[link](reference.cdf(o[1:-2])), o[1:-2], atol=1e-9)
    assert_allclose(
        occurrence.compute_jet(np.ones(7), {"o": o}, ("",))[""], reference.logcdf(o), rtol=1e-12, atol=1e-15
    )
    assert_allclose(
        occurrence.compute_jet(np.zeros(7), {"o": o}, ("",))[""], reference.logsf(o), rtol=1e-12, atol=1e-15
    )


@parametrize_models(COUNTS)
def test_recession_signs_give_increasing_likelihood(model):
    for term in model.terms[:2]:
        y = np.array([0, 1, 2, 5.0])[int(term.row_subset == "positive" or model.zeros == "truncated") :]
        trials = np.full(len(y), 5.0)
        directions = term.get_recession_signs(y, trials)
        for direction in (-1, 1):
            path = np.r_[-3:12, 60][:, None] * np.full(len(y), float(direction))
            with np.errstate(all="ignore"):
                value = term.compute_jet(y, {term.predictor_keys[0]: path, "d": 0.5}, ("",), trials)[""]
            value = value + (term.compute_constant(y, {"d": 0.5}, ("",), trials) or {"": 0})[""]
            assert np.array_equal((np.diff(value, axis=0) > 0).all(axis=0), directions == direction)
            if direction < 0 and np.any(directions < 0):
                assert np.allclose(value[-1, directions < 0], 0) == term.has_unit_limit


@parametrize_models(COUNTS + AMOUNTS)
def test_starts_are_finite_even_for_degenerate_data(model):
    for y in ([0, 0, 1, 1], [0, 2, 2, 2], [1, 1, 1], [0, 0], [0, 1, 1e9]):
        y = np.array(y, dtype=float)
        y = y / (1 + y.max()) if model.family.mean_link == "logit" else y
        start = model.estimate_start(y, np.full(len(y), max(y.max(), 2)))
        assert sorted(start) == sorted(part[0] for part in model.parts)
        assert np.isfinite(list(start.values())).all()


@pytest.mark.parametrize(
    ("family", "zeros", "bad", "message"),
    [
        ("nb2", "hurdle", -1, "negative"),
        ("nb2", "hurdle", 2.5, "gamma"),
        ("poisson", "plain", np.inf, "not finite"),
        ("nb1", "truncated", 0, "zeros='hurdle'"),
        ("gamma", "plain", 0, "zeros='hurdle'"),
        ("gamma", "hurdle", 1e60, "units"),
        ("compois", "hurdle", 1e11, "largest count"),
        ("binomial", "hurdle", 6, "trials"),
        ("beta", "hurdle", 1, "zoib"),
        ("beta", "hurdle", 40, "percentages"),
        ("zoib", "hurdle", 1.5, "above 1"),
    ],
)
def test_impossible_responses_are_found(family, zeros, bad, message):
    model, good, trials = Distribution(family, zeros=zeros), 0.5 if family == "beta" else 1.0, np.full(3, 5.0)
    assert model.check_response(np.full(3, good), trials) is None
    position, reason = model.check_response(np.array([good, bad, bad]), trials)
    assert position == 1
    assert message in reason


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "poison"}, "Did you mean 'poisson'"),
        ({"family": "gamma", "zeros": "inflated"}, "zeros='hurdle'"),
        ({"link": "poisson", "family": "nb2"}, "positive amounts"),
        ({"link": "probit", "zeros": "plain"}, "occurrence part"),
    ],
)
def test_invalid_combinations_are_refused(options, message):
    with pytest.raises(FormulaError, match=message):
        Distribution(**options)


def test_distribution_survives_pickling():
    model = Distribution("compois", "probit", "inflated")
    assert pickle.loads(pickle.dumps(model)) == model != Distribution("compois", "logit", "inflated")
