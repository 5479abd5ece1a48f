"""Interpolating the occurrence term against evaluating it at every node."""

import numpy as np
import pytest
from simulators import simulate_hurdle_counts

from hurdlemix.design import build_design, make_options
from hurdlemix.estimation.estimability import find_estimable
from hurdlemix.likelihood.integrators import IntegratorOptions, make_integrator, make_uniform_order
from hurdlemix.likelihood.integrators.inner.batches import BatchLimits
from hurdlemix.likelihood.submodel import make_submodel_builders

INTERCEPTS, SLOPES = "y ~ x + (1 | g)", "y ~ x + (1 + t | g)"


def evaluate_both_ways(formula, options, node_count, loading, limits):
    """Return the evaluations without and with interpolation. Every loading is `loading`, so correlations are high."""
    data = simulate_hurdle_counts(group_count=12, group_size=30).iloc[7:].copy()
    data.loc[data["g"] == data["g"].iloc[0], "y"] = 0
    data["level_weight"] = 1 + data["g"].astype("category").cat.codes % 3
    design = build_design(make_options(formula, **options), data)
    layout = find_estimable(design).layout
    parameters = np.random.default_rng(1).uniform(0.1, 0.3, layout.size)
    parameters[layout.factors["g"].slice] = loading
    (build,) = make_submodel_builders(design, layout, {}).values()
    submodel = build()
    parameters, order = parameters[submodel.parameter_indices], make_uniform_order(submodel, node_count)
    all_limits = [
        BatchLimits(min_aligned_size=np.inf, interpolation_tolerance=tolerance, **limits)
        for tolerance in (1e-300, BatchLimits.interpolation_tolerance)
    ]
    return [
        make_integrator(submodel, IntegratorOptions(each)).evaluate_loglik(parameters, order, 2) for each in all_limits
    ]


@pytest.mark.parametrize(
    ("formula", "options", "node_count", "loading", "limits"),
    [
        (INTERCEPTS, {}, 9, 0.5, {}),
        (INTERCEPTS, {}, 19, 1.5, {}),
        (INTERCEPTS, {"dispersion": "~ t", "weights": "w"}, 13, 0.5, {}),
        (INTERCEPTS, {}, 13, 0.5, {"cache_size": 64, "memory_size": 64}),
        (INTERCEPTS, {"sampling_weights": "w", "group_weights": {"g": "level_weight"}}, 13, 0.5, {}),
        (SLOPES, {"occurrence": "~ x + (1 | g)"}, 4, 0.4, {}),
    ],
)
def test_interpolated_term_matches_direct_evaluation(formula, options, node_count, loading, limits):
    expected, actual = evaluate_both_ways(formula, options, node_count, loading, limits)
    assert not np.array_equal(actual.hessian, expected.hessian)
    assert actual.value == pytest.approx(expected.value, abs=1e-7)
    np.testing.assert_allclose(actual.gradient, expected.gradient, atol=1e-6)
    np.testing.assert_allclose(actual.hessian, expected.hessian, atol=1e-5)


@pytest.mark.parametrize(("formula", "options"), [(SLOPES, {}), (INTERCEPTS, {"link": "cloglog"})])
def test_slopes_and_other_links_are_not_interpolated(formula, options):
    expected, actual = evaluate_both_ways(formula, options, 9 if options else 4, 0.4, {})
    assert np.array_equal(actual.hessian, expected.hessian)


def test_zero_loadings_are_evaluated_exactly():
    expected, actual = evaluate_both_ways(INTERCEPTS, {}, 9, 0.0, {})
    np.testing.assert_allclose(actual.gradient, expected.gradient, atol=1e-9)
    np.testing.assert_allclose(actual.hessian, expected.hessian, atol=1e-8)
