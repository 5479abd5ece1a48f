"""Quadrature refinement, the cost budget, and standard errors where the analytic Hessian is fragile."""

import numpy as np
import pytest
from fit_accessors import get_message
from scipy import special, stats
from simulators import simulate_hurdle_counts

import hurdlemix as hm
from hurdlemix.estimation import EstimationOptions, build_objective, maximize_likelihood
from hurdlemix.optimize import Termination

pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")


def simulate_skewed_posteriors(seed):
    """Many groups are always or never positive, so their posteriors are strongly skewed."""
    rng = np.random.default_rng(seed)
    g = np.arange(30).repeat(30)
    is_positive = rng.uniform(size=len(g)) < special.expit(3.5 * rng.normal(size=30))[g]
    return {"y": is_positive * (1 + rng.poisson(2, len(g))), "g": g}


def compute_dense_std_error(data, intercept, sd):
    u, positive_counts = np.linspace(-9, 9, 6001), np.bincount(data["g"], data["y"] > 0)[:, np.newaxis]

    def compute_loglik(point):
        o = point[0] + point[1] * u
        log_joint = (
            positive_counts * special.log_expit(o)
            + (30 - positive_counts) * special.log_expit(-o)
            + stats.norm.logpdf(u)
        )
        return special.logsumexp(log_joint, axis=1).sum()

    centre, steps = np.array([intercept, sd]), 1e-3 * np.eye(2)
    hessian = [
        [
            compute_loglik(centre + a + b)
            - compute_loglik(centre + a - b)
            - compute_loglik(centre - a + b)
            + compute_loglik(centre - a - b)
            for a in steps
        ]
        for b in steps
    ]
    return np.linalg.inv(-np.array(hessian) / 4e-6)[0, 0] ** 0.5


@pytest.mark.parametrize("seed", range(8))
def test_standard_errors_match_dense_grid(seed):
    data = simulate_skewed_posteriors(seed)
    fit = hm.fit("y ~ 1", data, occurrence="~ (1 | g)", family="poisson")
    assert not fit.problems
    intercept = fit.coefficients().iloc[1]
    expected = compute_dense_std_error(data, intercept["estimate"], fit.covariance("g").iloc[0, 0] ** 0.5)
    assert intercept["std_error"] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("log_mean", [11, 14])
def test_crossed_standard_error_matches_closed_form(log_mean):
    """Each effect is then effectively observed, so the intercept is a sum of two means of normal samples."""
    rng = np.random.default_rng(5)
    g, item, x = np.arange(30).repeat(8), rng.integers(10, size=240), rng.normal(size=240)
    y = rng.poisson(np.exp(log_mean + 0.3 * x + rng.normal(size=30)[g] + rng.normal(size=10)[item]))
    fit = hm.fit(
        "y ~ x + (1 | g) + (1 | item)", {"y": y, "x": x, "g": g, "item": item}, family="poisson", zeros="plain"
    )
    variance = fit.covariance("g").iloc[0, 0] / 30 + fit.covariance("item").iloc[0, 0] / 10
    assert fit.coefficients()["std_error"].iloc[0] == pytest.approx(variance**0.5, rel=0.015)


def test_inaccurate_standard_errors_are_reported():
    fit = hm.fit("y ~ 1", simulate_skewed_posteriors(1), occurrence="~ (1 | g)", family="poisson", integration=7)
    assert "Standard errors from adaptive quadrature with 7 nodes" in get_message(fit, "integration")


def test_budget_limits_order_and_reports_error():
    design = hm.Model("y ~ x + (1 | g)", simulate_hurdle_counts(200, 3, occurrence_sd=6)).design
    exact, limited = (
        maximize_likelihood(design),
        maximize_likelihood(design, options=EstimationOptions(max_cost=7e6, max_cost_per_row=0)),
    )
    assert limited.trace[-1].cost < 7e6
    assert f"{limited.integration.error:.2g}" in get_message(limited, "integration")
    assert 0.2 < limited.integration.error / abs(limited.loglik - exact.loglik) < 5


def test_exhausted_budget_is_reported_as_unconverged():
    design = hm.Model("y ~ x + (1 + t | g)", simulate_hurdle_counts(), zeros="plain").design
    result = maximize_likelihood(design, options=EstimationOptions(max_cost=0, max_cost_per_row=0))
    assert not result.converged
    assert [stage.termination for stage in result.trace] == [Termination.INTERRUPTED]
    assert "the cost budget was exhausted" in get_message(result, "not_converged")


def test_cost_counts_series_terms():
    fit = hm.fit("y ~ 1 + (1 | g)", simulate_hurdle_counts(), family="compois", integration=13)

    def compute_cost(log_dispersion):
        (part,), theta = build_objective(fit.design, fit.estimate).submodels, fit.estimate.theta.copy()
        theta[fit.estimate.layout.parts["dispersion"].slice] = log_dispersion
        part.evaluate_derivatives(theta[part.likelihood.parameter_indices])
        return part.likelihood.submodel.evaluation_cost

    assert 0 < 3 * compute_cost(0.0) < compute_cost(-3.0)


def test_defect_correction_starts_near_maximum():
    result = maximize_likelihood(hm.Model("y ~ x + (1 | g)", simulate_hurdle_counts(3000, 8, occurrence_sd=3.5)).design)
    pilot, continuation = result.trace[:2]
    assert continuation.order.node_count > 2 * pilot.order.node_count
    assert result.loglik - continuation.logliks[0] < 1


def test_crossed_standard_errors_match_high_order():
    """At 27 nodes the log-likelihood and the estimates are within tolerance, but a standard error is 2.5% off."""
    data = simulate_hurdle_counts(seed=1, occurrence_sd=5, group_size=3, group_count=80)
    actual, expected = (
        hm.fit("y ~ x + (1 | g) + (1 | item)", data, coupling="independent", integration=integration).estimate
        for integration in ("auto", 111)
    )
    np.testing.assert_allclose(np.diag(actual.theta_covariance), np.diag(expected.theta_covariance), rtol=0.02)
