"""Truncated, bimodal and very narrow posteriors, against dense sums over one effect."""

import numpy as np
import pytest
from scipy import optimize, special, stats

import hurdlemix as hm
from hurdlemix.likelihood.integrators import QuadratureOrder, make_integrator
from hurdlemix.likelihood.submodel import make_submodel_builders

LATENT_GRID = np.linspace(-8, 8, 4001)


def integrate_on_grid(log_densities, codes):
    """Return the log-likelihood from `log_densities` (row_count, len(LATENT_GRID))."""
    log_joint = np.eye(codes.max() + 1)[codes].T @ log_densities + stats.norm.logpdf(LATENT_GRID)
    return (special.logsumexp(log_joint, axis=1) + np.log(LATENT_GRID[1] - LATENT_GRID[0])).sum()


def test_bimodal_posterior_fit_matches_dense_sum():
    """Under a truncated NB1, large counts come from a high mean or from a tiny mean with a long tail."""
    rng = np.random.default_rng(4)
    g = np.arange(60).repeat(2)
    parent = stats.nbinom(np.exp(2 + 3 * rng.normal(size=60))[g] / 20, 1 / 21)
    y = parent.ppf(rng.uniform(parent.pmf(0), 1))

    def compute_loglik(parameters):
        intercept, log_dispersion, sd = parameters
        size, p = np.exp(intercept + sd * LATENT_GRID - log_dispersion), special.expit(-log_dispersion)
        return integrate_on_grid(stats.nbinom.logpmf(y[:, None], size, p) - np.log(-np.expm1(size * np.log(p))), g)

    fit = hm.fit("y ~ (1 | g)", {"y": y, "g": g}, family="nb1", zeros="truncated")
    assert fit.estimate.integration.orders[0].uses_moment_matching
    assert not fit.problems
    estimates = np.append(fit.coefficients()["estimate"], fit.covariance("g").iloc[0, 0] ** 0.5)
    assert fit.loglik == pytest.approx(compute_loglik(estimates), abs=0.01)
    hessian = optimize.approx_fprime(estimates, lambda point: optimize.approx_fprime(point, compute_loglik, 1e-4), 1e-4)
    std_errors = np.sqrt(np.diag(np.linalg.inv(-hessian)))
    assert fit.coefficients()["std_error"].to_numpy() == pytest.approx(std_errors[:2], rel=0.02)
    newton_step = np.linalg.solve(hessian, optimize.approx_fprime(estimates, compute_loglik, 1e-6))
    assert np.abs(newton_step / std_errors).max() < 0.03


@pytest.mark.parametrize("sd", [0.01, 4, 15])
def test_truncated_and_narrow_posteriors_match_dense_sum(sd):
    g = np.arange(6).repeat([1, 3, 5, 40, 40, 400])
    y = np.where(g < 3, g % 2, np.arange(len(g)) % 3 == 0) * 1.0
    model = hm.Model("y ~ 1", {"y": y, "g": g}, occurrence="~ (1 | g)", family="poisson", integration=159)
    values = hm.Parameters({"Intercept": 0.0}, {"Intercept": 0.5}, covariance={"g": [[sd**2]]})
    occurrence_loglik = integrate_on_grid(special.log_expit((2 * y[:, None] - 1) * (0.5 + sd * LATENT_GRID)), g)
    assert model.loglik(values) == pytest.approx(occurrence_loglik - y.sum() * np.log(np.e - 1), abs=1e-3)


@pytest.mark.parametrize("log_mean", [5, 11, 17])
def test_cold_start_locates_narrow_truncated_posterior(log_mean):
    rng = np.random.default_rng(0)
    g, z = np.arange(60).repeat(8), rng.normal(size=(2, 60))
    is_positive = rng.uniform(size=len(g)) < special.expit(7 * (0.5 * z[0] + z[1]))[g]
    y = is_positive * rng.poisson(np.exp(log_mean + z[0, g]))
    fit = hm.fit("y ~ (1 | g)", {"y": y, "g": g}, family="poisson")
    assert fit.converged
    (order,), theta = fit.estimate.integration.orders, fit.estimate.theta
    assert order.uses_moment_matching
    (build_submodel,) = make_submodel_builders(fit.design, fit.estimate.layout, {}).values()
    integrator = make_integrator(build_submodel())

    def evaluate_loglik(point, order):
        return integrator.evaluate_loglik(point[integrator.submodel.parameter_indices], order, 0).value

    assert evaluate_loglik(theta, QuadratureOrder(((13, 37),))) == pytest.approx(fit.loglik, abs=0.1)
    assert evaluate_loglik(theta, order) == pytest.approx(fit.loglik, abs=0.01)
    # Louis's identity is ill-conditioned here, and second differences of the value are not.
    covariance = fit.estimate.theta_covariance
    direction = covariance[0] / np.sqrt(covariance[0, 0])
    below, center, above = (evaluate_loglik(theta + step * direction, order) for step in (-0.5, 0, 0.5))
    assert (2 * center - below - above) / 0.25 == pytest.approx(1, rel=0.1)
