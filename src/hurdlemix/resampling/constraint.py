"""The maximum likelihood at a given value of any smooth function of the parameters.

A quadratic penalty holds the function near a target value. The penalised maximum is exactly a point of the profile,
and the Lagrange multiplier is the profile's slope there, so no equality constraint is needed.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.linalg.finite_differences import compute_gradient_and_hessian
from hurdlemix.optimize import Evaluation, OptimizerOptions, maximize

_DIFFERENCE_STEP = 1e-5
# A profile needs no Hessian, so finite differences are taken only if these iterations do not converge.
_QUASI_NEWTON_OPTIONS = OptimizerOptions(max_iterations=12, step_tolerance=1e-7, increase_tolerance=1e-6)


@dataclass(frozen=True)
class Coordinate:
    """A function of `theta[parameter_slice]`. If it is linear, `direction` is its gradient."""

    parameter_slice: slice
    function: Callable[[Floats], float]
    direction: Floats | None = None

    def __call__(self, theta: Floats) -> float:
        return float(self.function(theta[self.parameter_slice]))

    def compute_derivatives(self, theta: Floats) -> tuple[Floats, Floats]:
        parameters = theta[self.parameter_slice]
        if self.direction is not None:
            return self.direction, np.zeros((len(parameters), len(parameters)))
        return compute_gradient_and_hessian(self.function, parameters, _DIFFERENCE_STEP)


@dataclass(frozen=True)
class ProfilePoint:
    """A point of a profile. `is_at_bound` means that a constraint keeps it from moving towards its target."""

    theta: Floats
    position: float
    loglik: float
    slope: float
    converged: bool
    is_at_bound: bool


class _PenalizedObjective:
    def __init__(self, likelihood: Any, coordinate: Coordinate, target_value: float, penalty_scale: float) -> None:
        self._likelihood, self._coordinate = likelihood, coordinate
        self._target_value, self._penalty_weight = target_value, penalty_scale**-2
        self.has_exact_hessian = likelihood.has_exact_hessian
        self.linearize_constraints = likelihood.linearize_constraints

    @property
    def noise_tolerance(self) -> float:
        return self._likelihood.noise_tolerance

    def evaluate_derivatives(self, theta: Floats, hessian: bool = True) -> Evaluation:
        unpenalized = self._likelihood.evaluate_derivatives(theta, hessian=hessian)
        parameter_slice = self._coordinate.parameter_slice
        deviation = self._coordinate(theta) - self._target_value
        first, second = self._coordinate.compute_derivatives(theta)
        if not np.isfinite(deviation + second.sum()):
            return replace(unpenalized, value=-np.inf)
        gradient, curvature = unpenalized.gradient.copy(), unpenalized.hessian.copy()
        gradient[parameter_slice] -= self._penalty_weight * deviation * first
        curvature[parameter_slice, parameter_slice] -= self._penalty_weight * (
            np.outer(first, first) + deviation * second
        )
        return Evaluation(unpenalized.value - self._penalty_weight * deviation**2 / 2, gradient, curvature)


def compute_profile_point(
    likelihood: Any, coordinate: Coordinate, target_value: float, penalty_scale: float, start: Floats
) -> ProfilePoint:
    """Return the profile's point near `target_value`. A deviation of `penalty_scale` costs 1/2 in log-likelihood."""
    with np.errstate(all="ignore"):
        start = likelihood.linearize_constraints(start).project_to_feasible_set(start)
        objective = _PenalizedObjective(likelihood, coordinate, target_value, penalty_scale)
        optimum = maximize(objective, start, None if objective.has_exact_hessian else _QUASI_NEWTON_OPTIONS)
        if not (objective.has_exact_hessian or optimum.predicted_increase < _QUASI_NEWTON_OPTIONS.increase_tolerance):
            optimum = maximize(objective, optimum.theta)
        position = coordinate(optimum.theta)
    lagrange_multiplier = (position - target_value) / penalty_scale**2
    loglik = optimum.evaluation.value + lagrange_multiplier * (position - target_value) / 2
    is_at_bound = False
    if coordinate.direction is not None and optimum.active_normals.size:
        direction = np.zeros(len(start))
        direction[coordinate.parameter_slice] = coordinate.direction / np.linalg.norm(coordinate.direction)
        trial_theta = optimum.theta + np.copysign(_DIFFERENCE_STEP, target_value - position) * direction
        is_fixed = np.linalg.norm(direction @ optimum.active_normals) > 1 - _DIFFERENCE_STEP
        is_at_bound = bool(is_fixed) and not likelihood.linearize_constraints(optimum.theta).is_feasible(trial_theta)
    return ProfilePoint(optimum.theta, position, loglik, lagrange_multiplier, optimum.is_converged, is_at_bound)
