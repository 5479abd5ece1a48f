"""Maximisation of a function with small-scale noise, by implicit filtering (Kelley 2011).

Noise of small amplitude can dominate the curvature at a point. Differences over steps wider than its wavelength give
the derivatives of the underlying smooth function.
"""

from dataclasses import dataclass, replace

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.optimize import options as tolerances
from hurdlemix.optimize.constraints import LinearConstraints
from hurdlemix.optimize.hessian import compute_by_differences, select_difference_steps
from hurdlemix.optimize.objective import Evaluation, Objective
from hurdlemix.optimize.options import FILTERING_STEP, NOISY_INCREASE
from hurdlemix.optimize.result import OptimizationResult, Termination
from hurdlemix.optimize.steps import compute_newton_step
from hurdlemix.optimize.trust_region import Callback, maximize


def accept_within_noise(result: OptimizationResult, noise: float) -> OptimizationResult:
    """Return `result` as converged if it predicts an increase under `noise`, and otherwise unchanged.

    Negative curvature is set to zero if it predicts under `NOISY_INCREASE` over a step of `FILTERING_STEP`.
    """
    eigenvalues, eigenvectors, _ = result.eigensystem
    if not (result.predicted_increase < noise and -result.min_curvature * FILTERING_STEP**2 / 2 < NOISY_INCREASE):
        return result
    hessian = result.evaluation.hessian + (eigenvectors * eigenvalues.clip(max=0)) @ eigenvectors.T
    evaluation = replace(result.evaluation, hessian=hessian)
    return replace(result, evaluation=evaluation, termination=Termination.INCREASE_TOLERANCE)


def maximize_noisy_objective(
    objective: Objective, result: OptimizationResult, callback: Callback | None = None
) -> OptimizationResult:
    """Continue from `result` until the filtered derivatives predict an increase under `NOISY_INCREASE`.

    The stencil extends `FILTERING_STEP * min(1, 1 / sqrt(curvature))` along each eigenvector.
    """
    theta, curvature = result.last_theta, -result.evaluation.hessian
    for _ in range(tolerances.MAX_FILTERING_ROUNDS):
        eigenvalues, eigenvectors = np.linalg.eigh(curvature)
        steps = select_difference_steps(eigenvalues, FILTERING_STEP, FILTERING_STEP)
        gradient, hessian = compute_by_differences(objective, theta, eigenvectors, steps, is_central=True)
        centre = objective.evaluate_derivatives(theta, hessian=False)
        if not (filtered := Evaluation(centre.value, gradient, hessian)).is_finite:
            break
        step = compute_newton_step(gradient, -hessian, theta, objective.linearize_constraints(theta))
        increase, directions = float(step.increases.sum()), step.eigenvectors
        # Steps that were scaled by a spurious curvature may have been too short to filter the noise.
        assumed_eigenvalues = np.einsum("ak,ab,bk->k", directions, curvature, directions)
        used, required = (select_difference_steps(each, 1, 1) for each in (assumed_eigenvalues, step.eigenvalues))
        trace = (*result.trace, centre.value)
        result = OptimizationResult(
            theta, filtered, Termination.STALLED, increase, step.active_normals, theta, centre, trace
        )
        accepted = accept_within_noise(result, NOISY_INCREASE)
        if accepted.is_converged and (tolerances.MAX_FILTERING_STEP_RATIO * used > required).all():
            return accepted
        if callback and callback(centre.value):
            return replace(result, termination=Termination.INTERRUPTED)
        noise_tolerance = max(objective.noise_tolerance, tolerances.FILTERING_NOISE)
        preconditioned = _FixedHessianObjective(objective, hessian, noise_tolerance)
        theta = maximize(preconditioned, theta, tolerances.FILTERING_OPTIONS, callback).last_theta
        curvature = -hessian
    return replace(result, termination=Termination.STALLED)


@dataclass(frozen=True)
class _FixedHessianObjective:
    objective: Objective
    hessian: Floats
    noise_tolerance: float
    has_exact_hessian = False

    def linearize_constraints(self, theta: Floats) -> LinearConstraints:
        return self.objective.linearize_constraints(theta)

    def evaluate_derivatives(self, theta: Floats, hessian: bool = True) -> Evaluation:
        return replace(self.objective.evaluate_derivatives(theta, hessian=False), hessian=self.hessian)
