"""Standard test problems (More, Garbow and Hillstrom 1981; Hock and Schittkowski 1981), with known solutions."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy import optimize

from hurdlemix.likelihood.covariance import rotate_loadings
from hurdlemix.optimize import (
    Evaluation,
    LinearConstraints,
    OptimizationResult,
    OptimizerOptions,
    Termination,
    maximize,
    maximize_noisy_objective,
)
from hurdlemix.optimize.implicit_filtering import accept_within_noise

PRECISE = OptimizerOptions(step_tolerance=1e-6)
CURVATURE = np.array([[4.0, 1.0], [1.0, 30.0]])


@dataclass
class NegatedLoss:
    """`-loss`, differentiated by complex steps. Without `has_exact_hessian` the stated Hessian is `-9 I`."""

    loss: object
    constraints: LinearConstraints
    has_exact_hessian: bool = True
    noise_tolerance: float = 0.0

    def linearize_constraints(self, theta):
        return self.constraints

    def compute_gradient(self, theta):
        return -np.array([self.loss(theta + 1e-30j * unit).imag for unit in np.eye(len(theta))]) * 1e30

    def evaluate_derivatives(self, theta, hessian=True):
        assert self.constraints.is_feasible(theta)
        steps = 1e-6 * np.eye(len(theta))
        exact = np.array([self.compute_gradient(theta + step) - self.compute_gradient(theta - step) for step in steps])
        stated = exact / 2e-6 if self.has_exact_hessian else -9 * np.eye(len(theta))
        return Evaluation(-self.loss(theta), self.compute_gradient(theta), stated)


def make_objective(loss, parameter_count=2, **attributes):
    return NegatedLoss(loss, LinearConstraints.make_empty(parameter_count), **attributes)


def test_retraction_follows_circular_ridge_in_fewer_iterations():
    def compute_loss(x):
        return 100 * (x[0] ** 2 + x[1] ** 2 - 1) ** 2 - 0.01 * x[0]

    straight, curved = make_objective(compute_loss), make_objective(compute_loss)
    curved.retract_step = lambda theta, step: rotate_loadings(theta, step, [np.arange(2)])
    straight_result, curved_result = (maximize(each, np.array([0.0, 1.0]), PRECISE) for each in (straight, curved))
    assert curved_result.theta == pytest.approx([1, 0], abs=1e-4)
    assert len(curved_result.trace) < len(straight_result.trace) / 2


def compute_beale(x):
    return sum((constant - x[0] * (1 - x[1] ** power)) ** 2 for power, constant in enumerate([1.5, 2.25, 2.625], 1))


def compute_wood(x):
    valleys = 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2 + 90 * (x[3] - x[2] ** 2) ** 2 + (1 - x[2]) ** 2
    return valleys + 10 * (x[1] + x[3] - 2) ** 2 + 0.1 * (x[1] - x[3]) ** 2


def compute_powell_singular(x):
    return (x[0] + 10 * x[1]) ** 2 + 5 * (x[2] - x[3]) ** 2 + (x[1] - 2 * x[2]) ** 4 + 10 * (x[0] - x[3]) ** 4


def compute_rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def compute_noisy_quadratic(x):
    """The noise has amplitude 1e-4 and curvature 49."""
    return (x - [1, -2]) @ CURVATURE @ (x - [1, -2]) / 2 - 1e-4 * np.sin(700 * x).sum()


@pytest.mark.parametrize("has_exact_hessian", [True, False])
@pytest.mark.parametrize(
    ("loss", "start", "expected", "tolerance"),
    [
        (compute_rosenbrock, [-1.2, 1], [1, 1], 1e-6),
        (compute_rosenbrock, [0] * 8, [1] * 8, 1e-6),
        (compute_beale, [1, 0.5], [3, 0.5], 1e-6),
        (compute_wood, [-3, -1, -3, -1], [1, 1, 1, 1], 1e-6),
        (compute_powell_singular, [3, -1, 0, 1], [0, 0, 0, 0], 0.01),
    ],
)
def test_maximize_solves_standard_problem(loss, start, expected, tolerance, has_exact_hessian):
    objective = make_objective(loss, len(start), has_exact_hessian=has_exact_hessian)
    result = maximize(objective, np.array(start, dtype=float), PRECISE)
    assert result.termination is Termination.STEP_TOLERANCE
    assert result.theta == pytest.approx(expected, abs=tolerance)
    assert result.trace[0] == -loss(np.array(start, dtype=float))
    assert (np.diff(result.trace) >= -1e-12).all()


def test_maximize_solves_hock_schittkowski_35():
    hessian, linear = np.array([[4, 2, 2], [2, 4, 0], [2, 0, 2]]), np.array([8, 6, 4])
    constraints = LinearConstraints(np.vstack([np.eye(3), [-1, -1, -2]]), np.array([0, 0, 0, -3.0]))
    result = maximize(NegatedLoss(lambda x: 9 - linear @ x + x @ hessian @ x / 2, constraints), np.full(3, 0.5))
    assert result.theta == pytest.approx([4 / 3, 7 / 9, 4 / 9])
    assert result.evaluation.value == pytest.approx(-1 / 9)
    assert np.abs(result.active_normals.ravel()) == pytest.approx(np.array([1, 1, 2]) / 6**0.5)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("has_exact_hessian", [True, False])
def test_maximize_matches_bounded_least_squares(seed, has_exact_hessian):
    rng = np.random.default_rng(seed)
    matrix, target = rng.normal(size=(9, 4)), rng.normal(size=9)
    constraints = LinearConstraints(np.eye(4), np.zeros(4))
    objective = NegatedLoss(lambda x: ((matrix @ x - target) ** 2).sum(), constraints, has_exact_hessian)
    expected = optimize.lsq_linear(matrix, target, bounds=(0, np.inf), method="bvls").x
    assert maximize(objective, np.ones(4), PRECISE).theta == pytest.approx(expected, abs=1e-6)


def test_maximize_leaves_stationary_saddle():
    result = maximize(make_objective(lambda x: (x[0] ** 2 - 1) ** 2 + x[1] ** 2), np.zeros(2))
    assert result.is_local_maximum
    assert np.abs(result.theta) == pytest.approx([1, 0], abs=1e-5)


def test_maximize_extrapolates_exponential_tail():
    result = maximize(make_objective(lambda x: np.exp(-x[0]) + x[1] ** 2), np.zeros(2))
    assert result.is_converged
    assert len(result.trace) < 12  # Newton's method needs 21 iterations
    assert np.abs(result.null_space.ravel()) == pytest.approx([1, 0])
    assert result.covariance_factor @ result.covariance_factor.T == pytest.approx(np.diag([0, 0.5]))


@pytest.mark.parametrize("max_iterations", [0, 50])
def test_converged_result_has_verified_hessian(max_iterations):
    objective = make_objective(lambda x: x @ CURVATURE @ x / 2, has_exact_hessian=False)
    result = maximize(objective, np.array([2e-3, 1e-3]), OptimizerOptions(max_iterations, step_tolerance=3e-5))
    assert result.is_converged
    assert -result.evaluation.hessian == pytest.approx(CURVATURE, abs=1e-6)


@pytest.mark.parametrize(
    ("options", "callback", "expected"),
    [
        (OptimizerOptions(max_iterations=3), None, Termination.MAX_ITERATIONS),
        (OptimizerOptions(increase_tolerance=0.5), None, Termination.INCREASE_TOLERANCE),
        (OptimizerOptions(stall_tolerance=100), None, Termination.STALLED),
        (OptimizerOptions(), lambda value: value > -3, Termination.INTERRUPTED),
    ],
)
def test_maximize_names_termination(options, callback, expected):
    result = maximize(make_objective(compute_rosenbrock), np.array([-1.2, 1]), options, callback)
    assert result.termination is expected
    assert result.is_converged is (expected is Termination.INCREASE_TOLERANCE)


def test_maximize_reports_nonfinite_start():
    result = maximize(make_objective(lambda x: x.sum() * np.nan), np.zeros(2))
    assert result.termination is Termination.NOT_FINITE
    assert result.null_space.shape == (2, 2)


def test_implicit_filtering_recovers_smooth_maximum():
    objective = make_objective(compute_noisy_quadratic)
    result = maximize_noisy_objective(objective, maximize(objective, np.zeros(2), OptimizerOptions(3)))
    assert result.is_local_maximum
    assert result.theta == pytest.approx([1, -2], abs=0.07)
    assert np.diag(-result.evaluation.hessian) == pytest.approx([4, 30], rel=0.15)


def test_implicit_filtering_stays_feasible():
    objective = NegatedLoss(compute_noisy_quadratic, LinearConstraints(np.array([[1.0, 0.0]]), np.array([1.5])))
    result = maximize_noisy_objective(objective, maximize(objective, np.array([3.0, 0.0]), OptimizerOptions(3)))
    assert result.is_converged
    assert result.theta == pytest.approx([1.5, -2 - 0.5 / 30], abs=0.03)
    assert result.min_curvature == pytest.approx(30, rel=0.15)


@pytest.mark.parametrize(
    ("distance", "curvature", "is_accepted"), [(0.1, 1, True), (0.2, 1, False), (0.1, -0.1, True), (0.1, -1, False)]
)
def test_accept_within_noise_bounds_increase_and_negative_curvature(distance, curvature, is_accepted):
    """The predicted increase is `distance**2 / 2`, and the second coordinate has `curvature` and no gradient."""
    theta, hessian = np.array([distance, 0.0]), -np.diag([1.0, curvature])
    evaluation, no_normals = Evaluation(0.0, hessian @ theta, hessian), np.zeros((2, 0))
    stalled = OptimizationResult(
        theta, evaluation, Termination.STALLED, distance**2 / 2, no_normals, theta, evaluation, ()
    )
    result = accept_within_noise(stalled, 0.01)
    assert result.is_local_maximum is is_accepted
    assert result.null_space.shape[1] == (curvature < 0)
