"""Gradients and Hessians against finite differences, for every integrator."""

import numpy as np
import pytest
from simulators import simulate_hurdle_counts

from hurdlemix.design import build_design, make_options
from hurdlemix.estimation.estimability import find_estimable
from hurdlemix.likelihood.integrators import IntegratorOptions, make_integrator, make_uniform_order
from hurdlemix.likelihood.integrators.inner.batches import BatchLimits
from hurdlemix.likelihood.submodel import make_submodel_builders
from hurdlemix.linalg.finite_differences import compute_jacobian

INTERCEPTS, SLOPES = "y ~ x + (1 | g)", "y ~ x + (1 + t | g)"
CROSSED, NESTED = "y ~ x + (1 | g) + (1 | item)", "y ~ x + (1 | top) + (1 | g)"


def build_submodels(data, formula, **options):
    """Return pairs of a submodel and arbitrary linear parameters."""
    design = build_design(make_options(formula, **options), data)
    layout = find_estimable(design).layout
    parameters = layout.compute_linear_parameters(np.random.default_rng(1).uniform(0.2, 0.7, layout.size))
    submodels = [build() for build in make_submodel_builders(design, layout, {}).values()]
    return [(submodel, parameters[submodel.parameter_indices]) for submodel in submodels]


def assert_derivatives(integrator, parameters, order, tolerance, check_hessian):
    """Compare along two random directions, either of which would expose a wrong element."""
    for _ in range(3):  # converges the warm starts
        actual = integrator.evaluate_loglik(parameters, order, 2)
    for direction in np.random.default_rng(2).normal(size=(2, len(parameters))):
        above, below = (integrator.evaluate_loglik(parameters + step * direction, order, 1) for step in (1e-4, -1e-4))
        expected_slope = (above.value - below.value) / 2e-4
        assert actual.gradient @ direction == pytest.approx(expected_slope, rel=tolerance, abs=tolerance)
        if check_hessian:
            expected = (above.gradient - below.gradient) / 2e-4
            assert actual.hessian @ direction == pytest.approx(expected, abs=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(
    ("formula", "options", "node_count"),
    [
        ("y ~ x + f + offset(t)", {"dispersion": "~ t", "weights": "w"}, 1),
        (INTERCEPTS, {}, 19),
        (INTERCEPTS, {"coupling": "independent", "link": "cloglog", "dispersion": "~ t", "weights": "w"}, 27),
        (INTERCEPTS, {"coupling": "shared", "family": "nb1"}, 27),
        (INTERCEPTS, {"zeros": "inflated", "coupling": "independent"}, 19),
        (INTERCEPTS, {"zeros": "inflated"}, 39),
        (INTERCEPTS, {"classes": 3}, 5),
        (SLOPES, {"occurrence": "~ x + (1 | g)"}, 13),
        (SLOPES, {"coupling": "shared"}, 19),
        (SLOPES, {"classes": 2, "zeros": "inflated"}, 5),
        ("y ~ x + (1 + t || g)", {"zeros": "plain"}, 13),
    ],
)
def test_quadrature_gradient_and_hessian_match_differences(formula, options, node_count):
    for submodel, parameters in build_submodels(simulate_hurdle_counts(group_count=12), formula, **options):
        assert_derivatives(make_integrator(submodel), parameters, make_uniform_order(submodel, node_count), 2e-5, True)


@pytest.mark.parametrize("node_count", [1, 2, 3])
@pytest.mark.parametrize("options", [{}, {"zeros": "inflated", "dispersion": "~ t"}, {"coupling": "shared"}])
def test_quadrature_gradient_is_exact_at_low_order(node_count, options):
    for submodel, parameters in build_submodels(simulate_hurdle_counts(group_count=12), SLOPES, **options):
        assert_derivatives(make_integrator(submodel), parameters, make_uniform_order(submodel, node_count), 1e-6, False)


@pytest.mark.parametrize("node_count", [1, 15])
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        (CROSSED, {}),
        (CROSSED, {"zeros": "inflated", "weights": "w"}),
        (NESTED + " + (1 + t | item)", {"coupling": {"g": "independent", "top": "shared"}}),
        (CROSSED, {"occurrence": "~ x + (1 | item)", "dispersion": "~ t"}),
        (NESTED, {"coupling": "independent"}),
    ],
)
def test_laplace_gradient_matches_differences(formula, options, node_count):
    for submodel, parameters in build_submodels(simulate_hurdle_counts(group_count=18), formula, **options):
        assert_derivatives(make_integrator(submodel), parameters, make_uniform_order(submodel, node_count), 2e-5, False)


@pytest.mark.parametrize("formula", [CROSSED, NESTED])
def test_laplace_gradient_includes_variance_penalty(formula):
    ((submodel, parameters),) = build_submodels(simulate_hurdle_counts(group_count=18), formula)
    integrator = make_integrator(submodel, IntegratorOptions(variance_ratio_threshold=0.2))
    assert_derivatives(integrator, parameters, make_uniform_order(submodel, 15), 2e-5, False)
    assert integrator.variance_penalty > 0.01


@pytest.mark.parametrize(
    ("formula", "options"), [(NESTED, {}), (NESTED + " + (1 | mid)", {"zeros": "plain", "family": "poisson"})]
)
def test_nested_gradient_and_hessian_match_differences(formula, options):
    for submodel, parameters in build_submodels(simulate_hurdle_counts(group_count=12), formula, **options):
        assert_derivatives(make_integrator(submodel), parameters, make_uniform_order(submodel, 11, 7), 1e-4, True)


@pytest.mark.parametrize("formula", [SLOPES, CROSSED])
def test_evaluation_is_invariant_to_batch_size(formula):
    data = simulate_hurdle_counts(group_count=8, group_size=150)
    ((submodel, parameters),) = build_submodels(data, formula, occurrence="~ x + (1 | g)")
    expected, actual = (
        make_integrator(submodel, IntegratorOptions(limits)).evaluate_loglik(
            parameters, make_uniform_order(submodel, 5), 2
        )
        for limits in (BatchLimits(), BatchLimits(cache_size=256, memory_size=256))
    )
    assert actual.value == pytest.approx(expected.value, rel=1e-12)
    np.testing.assert_allclose(actual.gradient, expected.gradient, rtol=1e-8)
    np.testing.assert_allclose(actual.hessian, expected.hessian, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("dispersion", ["~ 1", "~ t"])
def test_row_scores_sum_to_differences_of_group_logliks(dispersion):
    data = simulate_hurdle_counts(group_count=6)
    ((submodel, parameters),) = build_submodels(data, INTERCEPTS, dispersion=dispersion, weights="w")
    integrator, order = make_integrator(submodel), make_uniform_order(submodel, 19)
    indicators = np.eye(6)[submodel.factors[0].codes]

    def evaluate_group_logliks(point):
        row_logliks = np.zeros(len(data))
        integrator.add_row_logliks(point, order, row_logliks)
        return row_logliks @ indicators

    actual = integrator.compute_row_scores(parameters, order, len(data)) @ indicators
    assert actual == pytest.approx(compute_jacobian(evaluate_group_logliks, parameters, 1e-5), rel=1e-5, abs=1e-6)


def test_updated_outer_inverse_matches_refactorization():
    data = simulate_hurdle_counts(group_count=400, group_size=30, item_count=200)
    ((submodel, parameters),) = build_submodels(data, CROSSED, zeros="plain", family="poisson")
    parameters[-2:], order, evaluations = (0.3, 0.1), make_uniform_order(submodel, 3), []
    for min_updated_size in (200, 201):
        integrator = make_integrator(submodel, IntegratorOptions(min_updated_size=min_updated_size))
        evaluations.append([integrator.evaluate_loglik(parameters + shift, order, 2) for shift in (0, 0.002)][1])
    actual, expected = evaluations
    assert 0 < abs(actual.value - expected.value) < 1e-3
    assert (np.abs(actual.gradient - expected.gradient) < 1e-3 * np.abs(expected.hessian.diagonal()) ** 0.5).all()
