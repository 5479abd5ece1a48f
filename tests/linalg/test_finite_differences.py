"""Numerical derivatives against closed forms."""

import numpy as np
import pytest

from hurdlemix.linalg import finite_differences

MATRIX = np.array([[0.5, -1.0, 0.2], [0.3, 0.4, -0.7]])
POINT = np.array([0.1, -0.4, 0.8])
EXPECTED_JACOBIAN = MATRIX.T * np.exp(MATRIX @ POINT)


def compute_exponentials(point):
    return np.exp(point @ MATRIX.T)


@pytest.mark.parametrize(("base_value", "expected_order"), [(None, 2), (1.0, 1)])
def test_derivative_error_has_documented_order(base_value, expected_order):
    errors = [finite_differences.compute_derivative(np.exp, step, base_value) - 1 for step in (1e-2, 1e-3)]
    assert np.log10(errors[0] / errors[1]) == pytest.approx(expected_order, abs=0.01)


def test_jacobian_matches_closed_form():
    assert finite_differences.compute_jacobian(compute_exponentials, POINT, 1e-5) == pytest.approx(EXPECTED_JACOBIAN)


def test_forward_jacobian_evaluates_each_direction_once_at_its_step():
    directions, steps, points = np.array([[1.0, 2.0, 0.0], [0.0, -1.0, 1.0]]), np.array([1e-7, 1e-6]), []
    jacobian = finite_differences.compute_jacobian(
        lambda point: points.append(point) or compute_exponentials(point),
        POINT,
        steps,
        directions,
        compute_exponentials(POINT),
    )
    assert jacobian == pytest.approx(directions @ EXPECTED_JACOBIAN, rel=1e-5)
    assert np.array(points) - POINT == pytest.approx(steps[:, np.newaxis] * directions)


def test_jacobian_without_directions_keeps_value_shape():
    assert finite_differences.compute_jacobian(compute_exponentials, POINT, 1e-5, np.zeros((0, 3))).shape == (0, 2)


def test_gradient_and_hessian_match_closed_form():
    gradient, hessian = finite_differences.compute_gradient_and_hessian(
        lambda point: compute_exponentials(point).sum(), POINT, 1e-4
    )
    assert gradient == pytest.approx(EXPECTED_JACOBIAN.sum(axis=1))
    assert hessian == pytest.approx(EXPECTED_JACOBIAN @ MATRIX, abs=1e-6)


def test_complex_step_jacobian_is_exact_to_rounding():
    jacobian = finite_differences.compute_complex_step_jacobian(compute_exponentials, POINT)
    np.testing.assert_allclose(jacobian, EXPECTED_JACOBIAN, rtol=1e-14)
