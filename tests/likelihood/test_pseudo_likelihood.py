"""Multilevel sampling weights against a pseudo-likelihood summed on a fixed grid."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from simulators import simulate_survey

import hurdlemix as hm
from hurdlemix.estimation import build_objective
from hurdlemix.linalg.finite_differences import compute_jacobian

pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")

DATA = simulate_survey(1, (8, 8, 8), 6).assign(
    outer=lambda data: data["g"] // 3, outer_w=lambda data: 1 + data["outer"] % 3
)
NODES = np.linspace(-7, 7, 71)
LOG_MASSES = special.log_softmax(-(NODES**2) / 2)


def sum_by_level(values, codes):
    return np.add.reduceat(values, np.flatnonzero(np.diff(codes, prepend=-1)), axis=-1)


def scale_to_size(weights, codes):
    return np.asarray(weights) / (np.bincount(codes, weights) / np.bincount(codes))[codes]


def assert_fit_matches(fit, compute_logliks, parameters):
    """Require the value, a maximum and the sandwich of the outermost levels' weighted log-likelihoods."""
    assert fit.loglik == pytest.approx(compute_logliks(parameters).sum(), abs=2e-3)
    scores = compute_jacobian(compute_logliks, parameters, 1e-4)
    hessian = compute_jacobian(
        lambda point: compute_jacobian(compute_logliks, point, 1e-3, base_value=compute_logliks(point)).sum(axis=1),
        parameters - 5e-4,
        1e-3,
    )
    influence, count = np.linalg.solve(hessian, scores), len(fit.params)
    errors = np.sqrt(np.sum(influence**2, axis=1) * scores.shape[1] / (scores.shape[1] - 1))
    assert np.abs(influence.sum(axis=1) / errors).max() < 0.01
    np.testing.assert_allclose(fit.bse, errors[:count], rtol=5e-3)
    sds = fit.variance_components().query("kind == 'sd'")
    np.testing.assert_allclose(sds["std_error"], errors[count : count + len(sds)], rtol=1e-2)


@pytest.mark.parametrize("group_weights", [None, {"g": "group_w"}])
def test_two_level_hurdle_matches_brute_force(group_weights):
    options = {"family": "lognormal", "sampling_weights": "w", "group_weights": group_weights}
    fit = hm.fit("amount ~ x + (1 | g)", DATA, occurrence="~ x", **options)
    g, x, y = (DATA[name].to_numpy() for name in ("g", "x", "amount"))
    level_weights = DATA.groupby("g")["group_w" if group_weights else "w"].mean().to_numpy()
    level_weights = level_weights / level_weights[g].mean()

    def compute_logliks(parameters):
        mean = parameters[0] + parameters[1] * x + parameters[5] * NODES[:, np.newaxis]
        densities = stats.norm.logpdf(np.log(y + (y == 0)), mean, np.exp(parameters[4])) - np.log(y + (y == 0))
        rows = special.log_expit(np.where(y > 0, 1, -1) * (parameters[2] + parameters[3] * x)) + (y > 0) * densities
        sums = sum_by_level(rows * scale_to_size(DATA["w"], g), g)
        return level_weights * special.logsumexp(sums + LOG_MASSES[:, np.newaxis], axis=0)

    assert_fit_matches(fit, compute_logliks, np.append(fit.params, fit.variance_components()["estimate"]))


def test_three_level_model_matches_brute_force():
    data = DATA.assign(y=DATA["y"] + 2 * (DATA["outer"] % 2))
    options = {"sampling_weights": "w", "group_weights": {"g": "group_w", "outer": "outer_w"}}
    fit = hm.fit("y ~ x + (1 | g) + (1 | outer)", data, family="poisson", zeros="plain", **options)
    g, x, y = (data[name].to_numpy() for name in ("g", "x", "y"))
    parents = np.arange(24) // 3
    inner_weights = scale_to_size(data.groupby("g")["group_w"].first(), parents)
    outer_weights = data.groupby("outer")["outer_w"].first().to_numpy()
    outer_weights = outer_weights / (outer_weights[parents] * inner_weights)[g].mean()

    def compute_logliks(parameters):
        eta = parameters[0] + parameters[1] * x
        effects = (parameters[2] * NODES[:, np.newaxis] + parameters[3] * NODES)[..., np.newaxis]
        terms = scale_to_size(data["w"], g) * [y * eta - special.gammaln(y + 1), y, np.exp(eta)]
        constant, total, rate = sum_by_level(terms, g)
        inner = special.logsumexp(
            constant + total * effects - rate * np.exp(effects) + LOG_MASSES[:, None, None], axis=0
        )
        sums = sum_by_level(inner_weights * inner, parents)
        return outer_weights * special.logsumexp(sums + LOG_MASSES[:, np.newaxis], axis=0)

    assert_fit_matches(fit, compute_logliks, np.append(fit.params, fit.variance_components()["estimate"]))


@pytest.mark.parametrize("node_counts", [((1, 1), (1, 1)), ((7, 7), (1, 1))])
def test_weighted_laplace_scores_match_differences_and_quadrature(node_counts):
    from dataclasses import replace

    from hurdlemix.likelihood.integrators import QuadratureOrder

    options = {"sampling_weights": "w", "group_weights": {"outer": "outer_w"}, "integration": "laplace"}
    fit = hm.fit("amount ~ x + (1 | g) + (1 | outer)", DATA, family="lognormal", **options)
    theta = fit.estimate.theta + 0.1

    def make_objective(counts):
        integration = replace(fit.estimate.integration, orders=(QuadratureOrder(counts),))
        return build_objective(fit.design, replace(fit.estimate, integration=integration))

    objective = make_objective(node_counts)
    expected = compute_jacobian(objective.compute_group_logliks, theta, 1e-4)
    scores = sum_by_level(objective.compute_row_scores(theta), DATA["outer"].to_numpy())
    np.testing.assert_allclose(scores, expected, atol=2e-3)
    evaluation = objective.evaluate_derivatives(theta)
    np.testing.assert_allclose(evaluation.gradient, expected.sum(axis=1), atol=5e-3)
    assert evaluation.value == pytest.approx(objective.compute_group_logliks(theta).sum(), abs=1e-4)
    exact = make_objective(((7, 7), (5, 5))).evaluate_derivatives(theta, hessian=False).value
    assert evaluation.value == pytest.approx(exact, abs=0.1 if node_counts[0][0] > 1 else 0.6)


def test_whole_group_weights_repeat_groups():
    data = DATA.assign(copies=1 + DATA["g"] % 3)
    repeated = pd.concat([data[data["copies"] > copy].assign(g=data["g"] + 100 * copy) for copy in range(3)])
    weighted = hm.fit("y ~ x + (1 | g)", data, group_weights={"g": "copies"})
    expected = hm.fit("y ~ x + (1 | g)", repeated)
    np.testing.assert_allclose(weighted.params, expected.params, atol=3e-3)
    assert weighted.loglik == pytest.approx(expected.loglik * len(data) / len(repeated), abs=5e-3)
    pd.testing.assert_frame_equal(weighted.r2(), expected.r2(), atol=2e-3)
