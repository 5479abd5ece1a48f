"""Derivatives against finite differences."""

import numpy as np
import pytest

import hurdlemix as hm
from hurdlemix.estimation.constraints import build_constraints
from hurdlemix.estimation.estimability import find_estimable
from hurdlemix.estimation.structured.likelihood import make_site_integrator
from hurdlemix.estimation.structured.objective import SiteObjective
from hurdlemix.estimation.structured.starts import StructuredStarts
from hurdlemix.latent.process import Resolution
from hurdlemix.likelihood.gaussian.sites import Site
from hurdlemix.likelihood.gaussian.submodel import LatentSubmodel
from hurdlemix.likelihood.integrators.sites import SiteTolerance
from hurdlemix.likelihood.integrators.sites.tilted_moments import update_site
from hurdlemix.likelihood.submodel import split_predictor_keys

TOLERANCE = SiteTolerance(1e-6)
MODELS = {
    "correlated_series": ("y ~ x + ar1(time | g) + (1 + x | block)", {"weights": "w"}),
    "inflated": ("y ~ x + ou(when | g) + s(z, k=5)", {"zeros": "inflated", "coupling": "independent"}),
    "shared_slopes": ("y ~ x + ar1(time) + (1 + x | g)", {"coupling": "shared", "family": "poisson"}),
    "poisson_link": ("amount ~ x + matern(east, north)", {"family": "lognormal", "link": "poisson"}),
    "knots_with_noise": (
        "amount ~ x + matern(east, north) + matern(east, north | block) + s(z, k=5)",
        {"family": "gamma"},
    ),
    "space_time_knots": ("y ~ x + matern(east, north | ar1(time), resolution=40)", {"coupling": "shared"}),
    "restricted": ("y ~ x + s(z, k=5) + ar1(time | g)", {"reml": True, "dispersion": "~ x"}),
}


def make_objective(table, formula, options, resolution=0.0):
    """Return the count submodel's objective, with fixed quadrature nodes, and a point near its start."""
    design = hm.Model(formula, table, **options).design
    estimable = find_estimable(design)
    layout, resolutions = (
        estimable.layout,
        {name: Resolution(resolution) for name in design.spec.structured if resolution},
    )
    keys = split_predictor_keys(design.spec, layout)[0]
    submodel = LatentSubmodel(design, layout, keys, {}, resolutions, design.spec.options.reml)
    theta = next(StructuredStarts(design, estimable, None).iterate_starts(submodel))
    objective = SiteObjective(make_site_integrator(design, submodel), layout, theta, build_constraints(design, layout))
    theta = theta[objective.free_indices] + np.random.default_rng(0).normal(0, 0.1, len(objective.free_indices))
    objective.evaluate_point(theta.copy(), SiteTolerance(0.01), hessian=False)
    objective.integrator.fix_order()
    return objective, theta


def assert_gradient_matches_differences(objective, theta):
    gradient = objective.evaluate_point(theta, TOLERANCE, hessian=False).evaluation.gradient
    for direction in np.random.default_rng(1).normal(size=(1, len(theta))):
        above, below = (
            objective.evaluate_point(theta + step * direction, TOLERANCE, False, True) for step in (1e-4, -1e-4)
        )
        assert gradient @ direction == pytest.approx((above.evaluation.value - below.evaluation.value) / 2e-4, abs=2e-3)


@pytest.mark.parametrize("integration", ["auto", "laplace"])
@pytest.mark.parametrize("name", MODELS)
def test_gradient_matches_finite_differences(panel, name, integration):
    formula, options = MODELS[name]
    with np.errstate(all="ignore"):
        objective, theta = make_objective(
            panel, formula, options | {"integration": integration}, 30.0 * ("noise" in name)
        )
        assert_gradient_matches_differences(objective, theta)


def test_gradient_matches_finite_differences_with_a_smooth_dispersion(panel):
    options = {"family": "gamma", "dispersion": "~ s(z, k=5)", "coupling": "independent"}
    with np.errstate(all="ignore"):
        assert_gradient_matches_differences(*make_objective(panel, "amount ~ x + ar1(time | g)", options))


def test_posterior_sensitivity_is_exact_for_gaussian_rows(panel):
    formula, options = "size ~ x + matern(east, north) + (1 | g) + s(z, k=5)", {"family": "lognormal", "zeros": "plain"}
    with np.errstate(all="ignore"):
        objective, theta = make_objective(panel, formula, options, 30.0)

        def evaluate_at(point):
            return objective.integrator.evaluate_loglik(point, None, TOLERANCE)

        linearization = evaluate_at(theta).linearize_posterior()
        direction = np.random.default_rng(2).normal(size=len(theta))
        above, below = (evaluate_at(theta + step * direction).fixed_point.approximation.means for step in (1e-5, -1e-5))
    for name in ("nodes", "coefficients"):
        expected = (getattr(above, name) - getattr(below, name))[:, 0] / 2e-5
        np.testing.assert_allclose(
            getattr(linearization, name) @ direction[linearization.parameter_indices], expected, atol=1e-4
        )


def test_tilted_distribution_beyond_the_nodes_is_not_a_fixed_point(panel):
    design = hm.Model("y ~ 1 + ar1(time | g)", panel, family="poisson", zeros="plain").design
    (term,) = LatentSubmodel(design, find_estimable(design).layout, "c", {}, {}).terms
    site, factor = Site(np.zeros((1, 1, 168)), np.zeros((1, 168))), np.full((1, 1, 168), 0.1)
    near, far = (
        update_site(term, site, np.log(term.y + 0.5)[np.newaxis] + shift, factor, {}, (7,)) for shift in (0, 3)
    )
    assert near.is_resolved and not far.is_resolved
