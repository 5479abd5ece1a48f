"""Approximations of the Hessian: quasi-Newton updates and finite differences of the gradient."""

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.linalg.finite_differences import compute_jacobian
from hurdlemix.optimize.objective import Objective
from hurdlemix.optimize.options import CURVATURE_RIDGE


def update_bfgs(curvature: Floats, secants: list[tuple[Floats, Floats]]) -> Floats:
    """Return `curvature` (n, n), made positive definite and updated by each (step, decrease in gradient) pair."""
    if not secants:
        return curvature
    eigenvalues, eigenvectors = np.linalg.eigh(curvature)
    curvature = (eigenvectors * (np.abs(eigenvalues) + CURVATURE_RIDGE)) @ eigenvectors.T
    for step, change in secants:
        product = curvature @ step
        update = np.outer(change, change) / (step @ change) - np.outer(product, product) / (step @ product)
        if np.isfinite(update).all():  # eigenvalues of very different sizes can round a divisor to zero
            curvature = curvature + update
    return curvature


def select_difference_steps(eigenvalues: Floats, max_step: float, scaled_step: float) -> Floats:
    """Return `min(max_step, scaled_step / sqrt(|eigenvalue|))` for each eigendirection."""
    return scaled_step / np.sqrt(np.maximum(np.abs(eigenvalues), (scaled_step / max_step) ** 2))


def compute_by_differences(
    objective: Objective, theta: Floats, directions: Floats, steps: Floats, is_central: bool
) -> tuple[Floats, Floats]:
    """Return the gradient (n,) and Hessian (n, n) at `theta` of a linear fit to the gradients on a feasible stencil.

    Args:
        objective: The function whose gradient is differenced.
        theta: (n,) the centre of the stencil.
        directions: (n, n) orthonormal columns; near the Hessian's eigenvectors, so that each has a suitable step.
        steps: (n,) the step along each direction.
        is_central: Whether to take central differences (2n gradients) or one-sided ones (n + 1).
    """
    constraints, samples = objective.linearize_constraints(theta), []

    def sample_gradient(point: Floats) -> Floats:
        point = constraints.project_to_feasible_set(point)
        samples.append(np.array([point, objective.evaluate_derivatives(point, hessian=False).gradient]))
        return samples[-1]

    signs = np.array([1 if constraints.is_feasible(theta + offset) else -1 for offset in (directions * steps).T])
    base_sample = None if is_central else sample_gradient(theta)
    differences = compute_jacobian(sample_gradient, theta, steps, (directions * signs).T, base_sample) @ directions
    # Each off-diagonal element is estimated twice, and the estimate from the longer step has less noise.
    weighted = np.linalg.pinv(differences[:, 0]) @ differences[:, 1] / (1 + (steps / steps[:, np.newaxis]) ** 2)
    hessian = directions @ (weighted + weighted.T) @ directions.T
    mean_point, mean_gradient = np.mean(samples, axis=0)
    return mean_gradient + hessian @ (theta - mean_point), hessian
