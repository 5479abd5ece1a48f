import numpy as np
import pytest
from scipy import special, stats

from hurdlemix.diagnostics.posterior_sampler import PosteriorSampler


def compute_hurdle_loglik(y, count, occurrence):
    mean = np.exp(count)
    positive = special.log_expit(occurrence) + stats.poisson.logpmf(y, mean) - np.log(-np.expm1(-mean))
    return np.where(y > 0, positive, special.log_expit(-occurrence))


def compute_moments(values, weights=None):
    mean = np.average(values, weights=weights, axis=0)
    variance = np.average((values - mean) ** 2, weights=weights, axis=0)
    return mean, variance, np.average((values - mean) ** 3, weights=weights, axis=0) / variance**1.5


def test_draws_match_posterior_moments_on_grid(study, fit_quietly):
    data = study.simulate_data(study.DataProcess(40, 4, parent="poisson", sd=(0.9, 2.5)), np.random.default_rng(1))
    fit = fit_quietly("y ~ 1 + (1 | g)", data, family="poisson")
    sampler = PosteriorSampler(fit, fit.design)
    draws = sampler.get_effects(sampler.sample(np.random.default_rng(2), 4000), "g")

    values, axis = fit.parameters, np.linspace(-6, 6, 121)
    u = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    b = u @ np.linalg.cholesky(fit.covariance("g").to_numpy()).T
    exact = []
    for _, y in data.groupby("g")["y"]:
        predictors = values.count["Intercept"] + b[:, :1], values.occurrence["Intercept"] + b[:, 1:]
        log_weights = compute_hurdle_loglik(y.to_numpy(), *predictors).sum(axis=1) - (u**2).sum(axis=1) / 2
        exact.append(compute_moments(b, special.softmax(log_weights)))
    mean, variance, skew = np.moveaxis(exact, 1, 0)
    drawn = compute_moments(draws)
    assert np.abs((drawn[0] - mean) / np.sqrt(variance / 4000)).max() < 4
    assert drawn[1] == pytest.approx(variance, rel=0.1)
    assert np.abs(skew).max() > 0.25  # so a normal approximation would fail here
    assert drawn[2] == pytest.approx(skew, abs=0.17)


def test_nested_effects_are_drawn_jointly(study, fit_quietly):
    process = study.DataProcess(40, 6, parent="poisson", sd=(0.6, 0), region_sd=(0.7, 0))
    data = study.simulate_data(process, np.random.default_rng(3))
    fit = fit_quietly("y ~ 1 + (1 | region) + (1 | g)", data, occurrence="~ 1", family="poisson")
    sampler, rng = PosteriorSampler(fit, fit.design), np.random.default_rng(4)
    draws = sampler.sample(rng, 2000)
    drawn = np.column_stack([sampler.get_effects(draws, "region")[:, 0], sampler.get_effects(draws, "g")[:, :2, 0]])

    sds = np.sqrt([fit.covariance(name).iloc[0, 0] for name in ("region", "g", "g")])
    prior, rows = rng.normal(size=(100_000, 3)) * sds, data[data["region"] == 0]
    count = fit.parameters.count["Intercept"] + prior[:, :1] + prior[:, 1 + rows["g"].to_numpy()]
    weights = special.softmax(compute_hurdle_loglik(rows["y"].to_numpy(), count, 0.0).sum(axis=1))
    exact = np.cov(prior.T, aweights=weights)
    assert exact[0, 1] < -0.3 * exact[0, 0]
    assert np.cov(drawn.T) == pytest.approx(exact, abs=0.1 * exact.max())
    assert drawn.mean(axis=0) == pytest.approx(weights @ prior, abs=0.04)
