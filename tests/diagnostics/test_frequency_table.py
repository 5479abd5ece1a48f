import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from simulators import simulate_crossed_people

import hurdlemix as hm


@pytest.fixture(scope="module")
def salamanders(fit_quietly):
    return fit_quietly("count ~ mined + (1 | site)", hm.datasets.salamanders())


def test_frequencies_without_groups_are_binomial(fit_quietly):
    y = np.random.default_rng(1).poisson(2, 500)
    table = fit_quietly("y ~ 1", {"y": y}, family="poisson", zeros="plain").frequencies(largest=4, n=2000)
    probabilities = np.append(stats.poisson.pmf(range(5), y.mean()), stats.poisson.sf(4, y.mean()))
    assert list(table["value"]) == ["0", "1", "2", "3", "4", "5+"]
    assert list(table["observed"]) == list(np.bincount(np.minimum(y, 5)))
    assert table["expected"].to_numpy() == pytest.approx(500 * probabilities, rel=1e-5)
    assert table["band_low"].to_numpy() == pytest.approx(stats.binom.ppf(0.025, 500, probabilities), abs=2)
    assert table["band_high"].to_numpy() == pytest.approx(stats.binom.ppf(0.975, 500, probabilities), abs=2)


@pytest.mark.parametrize("scope", ["group", "population"])
def test_frequencies_by_unmodelled_column_match_pmf(salamanders, scope):
    data, table = hm.datasets.salamanders(), salamanders.frequencies(scope, by="spp", largest=2)
    probabilities = pd.DataFrame(salamanders.pmf([0, 1, 2], scope=scope)).assign(rest=lambda p: 1 - p.sum(axis=1))
    assert table["expected"].to_numpy() == pytest.approx(probabilities.groupby(data["spp"]).sum().to_numpy().ravel())
    assert list(table["observed"]) == list(pd.crosstab(data["spp"], data["count"].clip(upper=3)).to_numpy().ravel())
    assert list(table["spp"][::4]) == sorted(data["spp"].unique())


def test_population_scope_widens_band(salamanders):
    known, new = (salamanders.frequencies(scope).iloc[0] for scope in ("group", "population"))
    assert new["band_high"] - new["band_low"] > 1.2 * (known["band_high"] - known["band_low"])


@pytest.mark.parametrize(("family", "scale"), [("gamma", 0.001), ("gamma", 300), ("nb2", 1e8)])
def test_frequencies_bin_amounts_and_large_counts(fit_quietly, family, scale):
    rng = np.random.default_rng(2)
    y = rng.gamma(2, scale, 1000) * (rng.random(1000) < 0.7)
    y = y.round() if family == "nb2" else y
    fit = fit_quietly("y ~ 1", {"y": y}, family=family)
    table, values = fit.frequencies(), fit.parameters
    shape = np.exp(values.dispersion["Intercept"])
    below = stats.gamma.cdf(table["up_to"], shape, scale=np.exp(values.count["Intercept"]) / shape)
    assert 10 < len(table) < 25
    assert list(table["observed"].cumsum()) == [np.sum(y <= limit) for limit in table["up_to"]]
    assert table["expected"].cumsum().to_numpy() == pytest.approx(np.sum(y == 0) + np.sum(y > 0) * below, abs=4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"scope": "groups"}, "Did you mean 'group'"), ({"by": "sp"}, "Did you mean 'spp'"), ({"n": 1}, "at least 2")],
)
def test_frequencies_rejects_invalid_arguments(salamanders, arguments, message):
    with pytest.raises(ValueError, match=message):
        salamanders.frequencies(**arguments)


@pytest.mark.parametrize(("formula", "group_size"), [("y ~ 1", 1), ("y ~ (1 | g)", 50), ("y ~ (1 | top/g)", 50)])
def test_recombined_bands_of_long_table_match_closed_form(fit_quietly, formula, group_size):
    rng, g = np.random.default_rng(3), np.arange(50_000) // group_size
    eta = 0.5 * (rng.normal(size=50_000)[g] + rng.normal(size=50_000)[g // 5]) * (group_size > 1)
    data = {"y": rng.poisson(np.exp(eta)), "g": g, "top": g // 5}
    fit = fit_quietly(formula, data, family="poisson", zeros="plain")
    zeros = fit.frequencies("population", largest=1).iloc[0]

    # The law of total variance, with the effects integrated by Gauss-Hermite quadrature.
    nodes, weights = special.roots_hermitenorm(30)
    weights, sds = weights / weights.sum(), {name: fit.covariance(name).iloc[0, 0] ** 0.5 for name in fit.spec.factors}
    outer_sd = sds.pop("top", 0)
    inner_sd = sum(sds.values())
    p = np.exp(-np.exp(fit.params["count:Intercept"] + outer_sd * nodes[:, np.newaxis] + inner_sd * nodes))
    mean, within, between = weights @ p @ weights, weights @ p**2 @ weights, weights @ (p @ weights) ** 2
    variance = mean - within + group_size * (within - between) + 5 * group_size * (between - mean**2)
    limits = 50_000 * mean + np.array([-1.96, 1.96]) * np.sqrt(50_000 * variance)
    assert [zeros["band_low"], zeros["band_high"]] == pytest.approx(limits, abs=0.25 * np.sqrt(50_000 * variance))


def test_group_scope_bands_of_unequal_groups_match_closed_form(fit_quietly):
    rng, sizes = np.random.default_rng(4), 10_000 // np.arange(1, 81)
    g = np.arange(80).repeat(sizes)
    y = rng.poisson(np.exp(0.5 * rng.normal(size=80))[g])
    zeros = fit_quietly("y ~ (1 | g)", {"y": y, "g": g}, family="poisson", zeros="plain").frequencies(largest=1).iloc[0]
    means = np.bincount(g, y) / sizes
    p = np.exp(-means)
    sd = np.sqrt(sizes @ (p * (1 - p) + p**2 * means))  # the rows' variance, plus that from each mean's posterior
    assert zeros["band_high"] - zeros["band_low"] == pytest.approx(2 * 1.96 * sd, rel=0.15)


@pytest.mark.parametrize(
    "options",
    [{"family": "poisson"}, {"dispersion": "~ x"}, {"family": "binomial", "trials": "n", "zeros": "inflated"}],
)
def test_expected_counts_equal_summed_pmf_with_continuous_predictor(fit_quietly, options):
    data = simulate_crossed_people().assign(n=lambda table: table["y"] + 5 + table["item"])
    fit = fit_quietly("y ~ x + (1 | person)", data, occurrence="~ x", **options)
    expected = fit.pmf(range(21)).sum(axis=0)
    # The two use different quadrature rules, each accurate to a few parts in a million.
    assert fit.frequencies(largest=20, n=2)["expected"][:-1].to_numpy() == pytest.approx(expected, rel=1e-5)
