"""The aligned grid against the Cholesky grid, whose derivatives are tested by finite differences."""

import numpy as np
import pytest
from simulators import simulate_hurdle_counts

from hurdlemix.design import build_design, make_options
from hurdlemix.estimation.estimability import find_estimable
from hurdlemix.likelihood.integrators import IntegratorOptions, make_integrator, make_uniform_order
from hurdlemix.likelihood.integrators.inner.batches import BatchLimits
from hurdlemix.likelihood.submodel import make_submodel_builders

INTERCEPTS, SLOPES = "y ~ x + (1 | g)", "y ~ x + (1 + t | g)"


def build_submodel(formula, **options):
    """Return a submodel, and linear parameters at which the parts are moderately correlated."""
    data = simulate_hurdle_counts(group_count=12)
    data.loc[data["g"] == data["g"].iloc[0], "y"] = 0
    data["level_weight"] = 1 + data["g"].astype("category").cat.codes % 3
    design = build_design(make_options(formula, **options), data)
    layout = find_estimable(design).layout
    structure, parameters = layout.factors["g"], np.random.default_rng(1).uniform(0.1, 0.3, layout.size)
    parameters[structure.slice] += 0.4 * np.eye(len(structure.pattern))[structure.pattern]
    (build,) = make_submodel_builders(design, layout, {}).values()
    submodel = build()
    return submodel, parameters[submodel.parameter_indices]


def make_integrators(submodel, **limits):
    """Return one that never aligns its grid, and one that may."""
    return [
        make_integrator(submodel, IntegratorOptions(BatchLimits(min_aligned_size=size, **limits)))
        for size in (np.inf, 0)
    ]


@pytest.mark.parametrize(
    ("formula", "options", "node_count", "limits"),
    [
        (INTERCEPTS, {"dispersion": "~ t", "weights": "w"}, 19, {}),
        (INTERCEPTS, {}, 19, {"cache_size": 64, "memory_size": 64}),
        (INTERCEPTS, {"sampling_weights": "w", "group_weights": {"g": "level_weight"}}, 19, {}),
        (INTERCEPTS, {"zeros": "inflated"}, 19, {}),
        (SLOPES, {"occurrence": "~ x + (1 | g)", "link": "cloglog"}, 13, {}),
        (INTERCEPTS, {"occurrence": "~ x + (1 + t | g)"}, 13, {}),
        (SLOPES, {}, 9, {}),
        ("y ~ x + (1 + t || g)", {}, 9, {}),
    ],
)
def test_aligned_grid_matches_cholesky_grid(formula, options, node_count, limits):
    submodel, parameters = build_submodel(formula, **options)
    order, integrators = make_uniform_order(submodel, node_count), make_integrators(submodel, **limits)
    expected, actual = (integrator.evaluate_loglik(parameters, order, 2) for integrator in integrators)
    assert not np.array_equal(actual.hessian, expected.hessian)
    assert actual.value == pytest.approx(expected.value, abs=1e-5)
    np.testing.assert_allclose(actual.gradient, expected.gradient, atol=2e-4)
    np.testing.assert_allclose(actual.hessian, expected.hessian, atol=2e-3)


@pytest.mark.parametrize("correlation", [0.3, 0.6, 0.75, 0.85])
def test_aligned_grid_offsets_correlation_with_extra_nodes(correlation):
    submodel, parameters = build_submodel(INTERCEPTS)
    is_loading = np.concatenate([predictor.inner_indices > 0 for predictor in submodel.predictors.values()])
    parameters[is_loading] = 0.5, 0.7 * correlation, 0.7 * np.sqrt(1 - correlation**2)
    cholesky, aligned = make_integrators(submodel)
    expected = cholesky.evaluate_loglik(parameters, make_uniform_order(submodel, 27), 2)
    actual = aligned.evaluate_loglik(parameters, make_uniform_order(submodel, 7), 2)
    assert actual.value == pytest.approx(expected.value, abs=2e-4)
    np.testing.assert_allclose(actual.hessian, expected.hessian, atol=0.02)


@pytest.mark.parametrize("loadings", [(0.8, 1.0, 0.0), (0.8, 1.0, 0.02), (0.5, 0.2, 6.0)])
def test_aligned_grid_is_left_at_high_correlation_or_variance(loadings):
    submodel, parameters = build_submodel(INTERCEPTS)
    order, (cholesky, aligned) = make_uniform_order(submodel, 7), make_integrators(submodel)
    for integrator in (cholesky, aligned):
        integrator.evaluate_loglik(parameters, order, 0)
    is_loading = np.concatenate([predictor.inner_indices > 0 for predictor in submodel.predictors.values()])
    parameters[is_loading] = loadings
    assert aligned.evaluate_loglik(parameters, order, 0).value == cholesky.evaluate_loglik(parameters, order, 0).value
