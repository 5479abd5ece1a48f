"""The chain rule from the linear parameters to `theta`."""

import numpy as np
import pytest
from simulators import simulate_hurdle_counts

import hurdlemix as hm
from hurdlemix.estimation.estimability import find_estimable
from hurdlemix.likelihood.integrators import make_uniform_order
from hurdlemix.likelihood.marginal import build_likelihoods
from hurdlemix.linalg.finite_differences import compute_jacobian


@pytest.mark.parametrize(("bar", "options"), [("(1 | g)", {"classes": 3}), ("(1 + t | g)", {"coupling": "shared"})])
def test_nonlinear_layout_derivatives_match_finite_differences(bar, options):
    design = hm.Model(f"y ~ x + {bar}", simulate_hurdle_counts(8, 5), **options).design
    layout = find_estimable(design).layout
    assert not layout.is_linear
    (likelihood,) = build_likelihoods(design, layout, {})
    order, theta = make_uniform_order(likelihood.submodel, 13), np.random.default_rng(0).normal(0, 0.4, layout.size)
    evaluation = likelihood.evaluate_loglik(theta, order, 2)
    gradient = compute_jacobian(lambda point: likelihood.evaluate_loglik(point, order, 0).value, theta, 1e-4)
    hessian = compute_jacobian(lambda point: likelihood.evaluate_loglik(point, order, 1).gradient, theta, 1e-4)
    assert evaluation.gradient == pytest.approx(gradient, abs=1e-4)
    assert evaluation.hessian == pytest.approx(hessian, abs=1e-3)


def test_modes_are_found_from_steep_side_of_gengamma_edge():
    """With sigma = 0.02 and Q = -3, each group's mode is within a few sigma of the effect that fits its least value."""
    table = {"y": np.exp(np.linspace(0, 1, 12)), "g": np.arange(12) // 2}
    design = hm.Model("y ~ 1 + (1 | g)", table, family="gengamma", zeros="plain").design
    layout = find_estimable(design).layout
    (likelihood,) = build_likelihoods(design, layout, {})
    with np.errstate(all="ignore"):
        for intercept in (-8.0, 8.0):  # the second search starts from the first one's modes
            theta = np.array([intercept, np.log(0.02), -3, 4])[likelihood.parameter_indices]
            (modes,) = likelihood.integrator.find_modes(theta)
            assert intercept + 4 * modes[:, 0] == pytest.approx(np.log(table["y"][::2]), abs=0.1)
