"""The derivatives of the map from `theta` to the linear parameters."""

import numpy as np
import pytest
from simulators import simulate_hurdle_counts

from hurdlemix.design import build_design, make_options
from hurdlemix.estimation.estimability import find_estimable
from hurdlemix.linalg.finite_differences import compute_gradient_and_hessian


@pytest.mark.parametrize("options", [{}, {"coupling": "shared"}, {"classes": 3}])
def test_linear_parameter_derivatives_match_differences(options):
    design = build_design(make_options("y ~ x + (1 + t | g)", **options), simulate_hurdle_counts(group_count=12))
    layout, rng = find_estimable(design).layout, np.random.default_rng(0)
    theta = rng.uniform(0.2, 0.7, layout.size)
    weights = rng.normal(size=len(layout.compute_linear_parameters(theta)))
    gradient, hessian = compute_gradient_and_hessian(
        lambda point: weights @ layout.compute_linear_parameters(point), theta, 1e-4
    )
    assert layout.compute_linear_jacobian(theta) @ weights == pytest.approx(gradient, abs=1e-6)
    assert layout.compute_linear_hessian(theta, weights) == pytest.approx(hessian, abs=1e-5)
