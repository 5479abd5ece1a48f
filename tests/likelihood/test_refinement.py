"""The choice of quadrature order under a cost limit."""

import numpy as np
import pytest
from simulators import simulate_hurdle_counts

import hurdlemix as hm
from hurdlemix.estimation.estimability import find_estimable
from hurdlemix.likelihood.integrators import IntegratorOptions, QuadratureOrder
from hurdlemix.likelihood.integrators.quadrature import QuadratureIntegrator
from hurdlemix.likelihood.marginal import build_likelihoods
from hurdlemix.likelihood.refinement import LikelihoodObjective, QuadratureError
from hurdlemix.optimize import LinearConstraints


@pytest.fixture
def singular_problem():
    """An objective with 19 x 7 nodes, and parameters at which only the second latent has a loading."""
    design = hm.Model("y ~ 1 + (1 | g)", simulate_hurdle_counts(30, 4, occurrence_sd=6)).design
    layout = find_estimable(design).layout
    (likelihood,) = build_likelihoods(design, layout, {})
    theta = np.where(likelihood.parameter_indices == layout.size - 1, 6.0, 0.0)
    objective = LikelihoodObjective(likelihood, QuadratureOrder(((19, 7),)), LinearConstraints.make_empty(len(theta)))
    return objective, theta


def test_refine_order_reallocates_nodes_at_cost_limit(singular_problem):
    objective, theta = singular_problem
    for _ in range(3):  # converges the cached modes, as an optimisation does
        evaluation = objective.evaluate_derivatives(theta)
    max_cost = objective.likelihood.predict_cost(objective.order)
    refined, _, _ = objective.refine_order(theta, evaluation, np.eye(len(theta)), QuadratureError(1e-6), max_cost)
    expected = objective.likelihood.evaluate_loglik(theta, QuadratureOrder(((5, 223),)), 0).value
    assert refined.order.inner_counts[0] == 5
    assert abs(refined.evaluate_derivatives(theta).value - expected) < abs(evaluation.value - expected) / 3


def test_evaluation_fails_at_cost_limit_and_recovers(singular_problem):
    objective, theta = singular_problem
    expected, likelihood = objective.evaluate_derivatives(theta), objective.likelihood
    likelihood.max_evaluation_cost = 1
    assert not objective.evaluate_derivatives(theta).is_finite
    assert objective.refine_order(theta, expected, None, QuadratureError(1e-6), np.inf)[1] is None
    likelihood.max_evaluation_cost = np.inf
    assert objective.evaluate_derivatives(theta).value == pytest.approx(expected.value)


def test_failed_factorization_gives_nonfinite_evaluation(singular_problem):
    class FailingIntegrator(QuadratureIntegrator):
        def evaluate_loglik(self, *arguments):
            return np.linalg.cholesky(-np.eye(2))

    objective, theta = singular_problem
    objective.likelihood.integrator = FailingIntegrator(objective.likelihood.submodel, IntegratorOptions())
    assert not objective.evaluate_derivatives(theta).is_finite
