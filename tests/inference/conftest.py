import warnings
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import hurdlemix as hm
from hurdlemix.inference import Fitted

MODELS = {
    "fixed": ("y ~ x + arm", {}),
    "independent": ("y ~ x + arm + (1 | g)", {"coupling": "independent"}),
    "correlated": ("y ~ x + arm + (1 | g)", {}),
    "shared": ("y ~ x + arm + (1 | g)", {"coupling": "shared"}),
    "slopes": ("y ~ x + arm + (1 + x | g)", {"occurrence": "~ x + arm + (1 | g)", "integration": "laplace"}),
    "nested": ("y ~ x + arm + (1 | top/g)", {"integration": "laplace"}),
    "crossed": ("y ~ x + arm + (1 | g) + (1 | item)", {"integration": "laplace"}),
    "classes": ("y ~ x + arm + (1 | g)", {"classes": 3}),
    "inflated": ("y ~ x + arm + (1 | g)", {"zeros": "inflated", "family": "poisson", "integration": 7}),
    "plain": ("y ~ x + arm + (1 | g)", {"zeros": "plain"}),
}


def simulate_data(groups=36, size=14, seed=3):
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(groups), size)
    x, item, arm, top = rng.normal(size=len(g)), rng.integers(8, size=len(g)), g % 3, g // 4
    z, u, w = rng.normal(size=(groups, 3)), rng.normal(size=(groups, 2)), rng.normal(size=(8, 2))
    c = 0.9 + (0.3 + 0.3 * z[g, 2]) * x + 0.3 * (arm == 1) + 0.6 * z[g, 0] + 0.4 * u[top, 0] + 0.3 * w[item, 0]
    o = 0.3 + 0.5 * x - 0.5 * (arm == 2) + 0.7 * z[g, 0] + z[g, 1] + 0.7 * u[top, 1] + 0.5 * w[item, 1]
    parent = stats.nbinom(3, 3 / (3 + np.exp(c)))
    y = parent.ppf(rng.uniform(parent.pmf(0), 1)) * (rng.random(len(g)) < special.expit(o))
    return pd.DataFrame({"y": y, "x": x, "arm": np.array(list("abc"))[arm], "g": g, "top": top, "item": item})


def quiet_fit(formula, data, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hm.FitWarning)
        return hm.fit(formula, data, **options)


@cache
def named_fit(name):
    formula, options = MODELS[name]
    return quiet_fit(formula, simulate_data(), **options)


def replace_theta(fit, theta):
    estimate = replace(fit.estimate, theta=theta)
    return Fitted(fit.spec, estimate, fit.design, fit.nobs, correction=fit.correction, profiles={})


def compute_delta_error(fit, function):
    """Standard errors from differences of the whole computation, which shares no derivative with the package."""
    theta = fit.estimate.theta
    slopes = np.array(
        [
            (np.asarray(function(replace_theta(fit, theta + h))) - np.asarray(function(replace_theta(fit, theta - h))))
            / 2e-4
            for h in 1e-4 * np.eye(len(theta))
        ]
    )
    return np.sqrt(np.einsum("pn,pq,qn->n", slopes, fit.estimate.theta_covariance, slopes))


def make_effect_draws(fit, draws):
    """For a row at x, a function giving quasi-random draws of what the effects add to its two predictors."""
    priors, effects = fit.estimate.values.effects, {}
    points = stats.qmc.Sobol(4 * len(priors) + 1, seed=0).random(draws)
    for index, (name, prior) in enumerate(priors.items()):
        uniforms = points[:, 4 * index :][:, : prior.loadings.shape[1]]
        if prior.masses is None:
            effects[name] = special.ndtri(uniforms) @ prior.loadings.T
        else:
            effects[name] = prior.loadings.T[np.searchsorted(prior.masses.cumsum()[:-1], uniforms[:, 0])]

    def compute_effects(x):
        total = {"count": np.zeros(draws), "occurrence": np.zeros(draws)}
        for name, drawn in effects.items():
            for effect, column in zip(fit.spec.factors[name].effects, drawn.T, strict=True):
                total[effect.part] += column * (x if effect.term == "x" else 1)
        return total

    return compute_effects


def compute_kinds(fit, x, arm, added):
    """The parent and each kind given the effects, for the models above, from SciPy's distributions."""
    beta = fit.estimate.values.coefficients
    row = np.array([1, x, arm == "b", arm == "c"], dtype=float)
    names = ["Intercept", "x", "arm[T.b]", "arm[T.c]"]
    eta = {
        part: row[[names.index(column) for column in fit.spec.parts[part].columns]] @ beta[part] + added[part]
        for part in added
        if part in beta
    }
    mu = np.exp(eta["count"])
    size = np.exp(beta["dispersion"][0]) if "dispersion" in beta else None
    parent = stats.poisson(mu) if size is None else stats.nbinom(size, size / (size + mu))
    nonzero = -np.expm1(-mu if size is None else -size * np.log1p(mu / size))
    occurrence_factor = special.expit(eta["occurrence"]) if "occurrence" in eta else 1.0
    occurrence = occurrence_factor if fit.spec.options.zeros == "hurdle" else occurrence_factor * nonzero
    kinds = {"occurrence": occurrence, "positive_mean": mu / nonzero, "parent_mean": mu, "at_risk": occurrence_factor}
    return kinds | {"mean": occurrence * mu / nonzero, "parent": parent, "nonzero": nonzero}


@pytest.fixture(scope="session")
def kit():
    """This module's helpers."""
    return SimpleNamespace(**globals())


@pytest.fixture(scope="session")
def data():
    return simulate_data()


@pytest.fixture(params=MODELS)
def fit(request):
    return named_fit(request.param)
