"""The group scope against the posterior on a dense grid, or by importance sampling from the prior."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import hurdlemix as hm
from hurdlemix.diagnostics.posterior_sampler import PosteriorSampler

pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")

STRUCTURES = {
    "correlated": {},
    "independent": {"coupling": "independent"},
    "shared": {"coupling": "shared"},
    "laplace": {"integration": "laplace"},
    "inflated": {"zeros": "inflated"},
}


def simulate_skewed_groups(group_count=80, size=5):
    """An occurrence SD of 3 leaves many groups with only zeros, whose posterior is skewed."""
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(group_count), size)
    x, z = rng.normal(size=len(g)), rng.normal(size=(group_count, 3))[g]
    parent = stats.poisson(np.exp(0.8 + (0.3 + 0.3 * z[:, 2]) * x + 0.7 * z[:, 0]))
    is_positive = rng.random(len(g)) < special.expit(1.5 * z[:, 0] + 2.6 * z[:, 1] + 0.5 * (g % 4))
    y = parent.ppf(rng.uniform(parent.pmf(0), 1)) * is_positive
    return pd.DataFrame({"y": y, "x": x, "g": g, "top": g // 2})


DATA = simulate_skewed_groups()


@cache
def fit_structure(name):
    return hm.fit("y ~ x + (1 | g)", DATA, family="poisson", **STRUCTURES[name])


def compute_pmf(fit, y, count, occurrence):
    mean, q = np.exp(count), special.expit(occurrence)
    if fit.spec.options.zeros == "inflated":
        return q * stats.poisson.pmf(y, mean) + (1 - q) * (y == 0)
    return np.where(y > 0, q * stats.poisson.pmf(y, mean) / -np.expm1(-mean), 1 - q)


def compute_mean(fit, count, occurrence):
    mean = special.expit(occurrence) * np.exp(count)
    return mean if fit.spec.options.zeros == "inflated" else mean / -np.expm1(-np.exp(count))


def compute_posterior(fit, rows, effects, log_prior):
    """Return the weights of the points, and the predictors (point, row), given each part's effects (point, row)."""
    coefficients = fit.estimate.values.coefficients
    eta = [np.polyval(coefficients[part][::-1], rows.x.to_numpy()) + effects[part] for part in ("count", "occurrence")]
    with np.errstate(divide="ignore"):
        return special.softmax(np.log(compute_pmf(fit, rows.y.to_numpy(), *eta)).sum(axis=1) + log_prior), eta


def compute_grid_posterior(fit, rows):
    loadings = fit.estimate.values.effects["g"].loadings
    axes = np.meshgrid(*[np.linspace(-6, 6, 97)] * loadings.shape[1])
    latents = np.stack(axes, axis=-1).reshape(-1, loadings.shape[1])
    effects = latents @ loadings.T
    parts = {"count": effects[:, :1], "occurrence": effects[:, 1:]}
    return *compute_posterior(fit, rows, parts, -np.sum(latents**2, axis=1) / 2), effects


def select_groups():
    positive_counts = (DATA.y > 0).groupby(DATA.g).sum()
    return [DATA[DATA.g == positive_counts.index[positive_counts == count][0]] for count in (0, 1, 5)]


@pytest.mark.parametrize("name", STRUCTURES)
def test_group_scope_matches_exact_posterior(name):
    fit = fit_structure(name)
    for rows in select_groups():
        weights, eta, _ = compute_grid_posterior(fit, rows)
        np.testing.assert_allclose(fit.predict(rows).estimate, weights @ compute_mean(fit, *eta), rtol=2e-3)
        expected = np.array([weights @ compute_pmf(fit, y, *eta) for y in range(4)]).T
        np.testing.assert_allclose(fit.predict(rows, "occurrence").estimate, 1 - expected[:, 0], rtol=2e-3)
        actual = fit.pmf(range(4), rows)
        np.testing.assert_allclose(actual[:, 0], expected[:, 0], atol=5e-4)
        np.testing.assert_allclose(actual[:, 1:], expected[:, 1:], rtol=0.01)


@pytest.mark.parametrize("name", ["correlated", "independent", "shared"])
def test_sampler_matches_exact_posterior_moments(name):
    fit = fit_structure(name)
    sampler = PosteriorSampler(fit, fit.design)
    draws = sampler.get_effects(sampler.sample(np.random.default_rng(1), 4000), "g")
    for rows in select_groups():
        weights, _, effects = compute_grid_posterior(fit, rows)
        drawn, centered = draws[:, rows.g.iloc[0]], effects - weights @ effects
        variance = weights @ centered**2
        assert np.all(np.abs(drawn.mean(axis=0) - weights @ effects) < 4 * np.sqrt(variance / 4000))
        np.testing.assert_allclose(drawn.var(axis=0), variance, rtol=0.1)
        np.testing.assert_allclose(stats.skew(drawn), weights @ centered**3 / variance**1.5, atol=0.17)


def test_simulate_keeps_skewness_of_all_zero_group():
    fit, rows = fit_structure("correlated"), select_groups()[0]
    fraction = np.mean(fit.simulate(8000, "group", data=rows, seed=0) > 0)
    assert fraction == pytest.approx(fit.predict(rows, "occurrence").estimate.mean(), rel=0.06)


@pytest.mark.parametrize(
    ("formula", "occurrence"), [("y ~ x + (1 + x | g)", "~ x + (1 | g)"), ("y ~ x + (1 | top/g)", None)]
)
def test_group_scope_approximates_slopes_and_nesting(formula, occurrence):
    fit = hm.fit(formula, DATA, occurrence=occurrence, family="poisson", coupling="independent")
    group = select_groups()[0]
    rows = DATA[DATA.top == group.top.iloc[0]]
    normals = iter(special.ndtri(stats.qmc.Sobol(8, seed=0).random(1 << 15)).T)
    effects = {"count": 0.0, "occurrence": 0.0}
    for name, factor in fit.spec.factors.items():
        loadings, labels = fit.estimate.values.effects[name].loadings, rows[factor.variables[-1]].to_numpy()
        for label in np.unique(labels):
            for effect, draws in zip(factor.effects, loadings @ [next(normals) for _ in loadings.T], strict=True):
                column = (labels == label) * (rows.x.to_numpy() if effect.term == "x" else 1)
                effects[effect.part] = effects[effect.part] + np.outer(draws, column)
    weights, eta = compute_posterior(fit, rows, effects, 0)
    np.testing.assert_allclose(fit.predict(rows).estimate, weights @ compute_mean(fit, *eta), rtol=0.03)


def test_loaded_fit_keeps_posterior_without_data(tmp_path):
    fit, rows = fit_structure("correlated"), select_groups()[0]
    fit.save(tmp_path / "fit.json")
    loaded = hm.load(tmp_path / "fit.json")
    pd.testing.assert_frame_equal(loaded.predict(rows), fit.predict(rows))
    pd.testing.assert_frame_equal(loaded.total(rows), fit.total(rows))
    np.testing.assert_array_equal(*(each.simulate(5, "group", data=rows, seed=0) for each in (loaded, fit)))
