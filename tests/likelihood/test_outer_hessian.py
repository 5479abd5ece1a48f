"""The Hessian of crossed models against differences of the gradient."""

import numpy as np
import pytest
from simulators import simulate_hurdle_counts

import hurdlemix as hm
from hurdlemix.design import build_design, make_options
from hurdlemix.estimation.estimability import find_estimable
from hurdlemix.estimation.objective import build_objective
from hurdlemix.likelihood.integrators import make_uniform_order
from hurdlemix.likelihood.marginal import build_likelihoods
from hurdlemix.likelihood.outer_hessian import condition_on_outer_effects
from hurdlemix.linalg.finite_differences import compute_jacobian

CROSSED = "y ~ x + (1 | g) + (1 | item)"


def fit_submodel(data, formula=CROSSED, **options):
    """Return the count submodel's objective, its maximum, the evaluation there, and the expected standard errors."""
    fit = hm.fit(formula, data, family="poisson", integration=7, **options)
    objective = build_objective(fit.design, fit.estimate).submodels[0]
    theta = fit.estimate.theta[objective.likelihood.parameter_indices]
    for _ in range(2):  # converges the warm starts
        evaluation = objective.evaluate_derivatives(theta)
    hessian = compute_jacobian(
        lambda point: objective.evaluate_derivatives(point).gradient, theta, 1e-5, base_value=evaluation.gradient
    )
    return objective, theta, evaluation, compute_std_errors(hessian)


def compute_std_errors(hessian):
    return np.sqrt(np.diag(np.linalg.inv(-hessian)))


@pytest.mark.parametrize("formula", [CROSSED, CROSSED + " + (1 | top)"])
def test_completed_hessian_is_accurate_or_rejected(formula):
    data = simulate_hurdle_counts(group_count=500, group_size=10, item_count=100)
    objective, theta, evaluation, expected = fit_submodel(data, formula, zeros="plain")
    assert compute_std_errors(objective.complete_hessian(theta, evaluation)) == pytest.approx(expected, rel=0.0025)
    evaluation.hessian[1, 1] *= 1.05
    assert objective.complete_hessian(theta, evaluation) is None


def test_analytic_hessian_includes_curvature_in_correlated_outer_loadings():
    data = simulate_hurdle_counts(group_count=40, group_size=30, item_count=15)
    _, _, evaluation, expected = fit_submodel(data, occurrence="~ x + (1 | item)")
    assert compute_std_errors(evaluation.hessian) == pytest.approx(expected, rel=0.03)


def test_conditional_likelihood_bounds_change_between_orders():
    data = simulate_hurdle_counts(group_count=1000, group_size=5, occurrence_sd=2.5, item_count=30)
    design = build_design(make_options(CROSSED, coupling="independent"), data)
    likelihood = build_likelihoods(design, find_estimable(design).layout, {})[1]
    theta, orders = np.array([0.3, 1.5, 1.2, 2.5]), [make_uniform_order(likelihood.submodel, n) for n in (7, 13)]

    def compute_change(source):
        for order in orders[0], orders[0]:  # converges the warm starts
            low = source.evaluate_loglik(theta, order, 1)
        return source.evaluate_loglik(theta, orders[1], 1) - low

    expected = compute_change(likelihood)
    actual = compute_change(condition_on_outer_effects(likelihood, orders[0]))
    assert 1 < actual.value / expected.value < 1.5
    assert 1 < np.linalg.norm(actual.gradient) / np.linalg.norm(expected.gradient) < 1.5
    assert np.corrcoef(actual.gradient, expected.gradient)[0, 1] > 0.99
