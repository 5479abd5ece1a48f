"""The trust-region subproblem, solved in the eigenbasis of the negative Hessian."""

from dataclasses import dataclass

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.optimize import options as tolerances
from hurdlemix.optimize.constraints import LinearConstraints, solve_least_distance


@dataclass
class NewtonStep:
    """The step `eigenvectors @ coordinates`.

    Attributes:
        eigenvalues: (n,) of the negative Hessian, ascending.
        eigenvectors: (n, n).
        coordinates: (n,) the step in that basis.
        increases: (n,) the increase that the quadratic model predicts from each coordinate.
        active_normals: (n, k) an orthonormal basis of the normals of the active constraints.
    """

    eigenvalues: Floats
    eigenvectors: Floats
    coordinates: Floats
    increases: Floats
    active_normals: Floats

    def meets_step_tolerance(self, step_tolerance: float) -> bool:
        """Whether each coordinate is short, or follows an asymptote along which the increase is negligible."""
        is_short = (np.abs(self.coordinates) < step_tolerance) & (self.increases < tolerances.SMALL_INCREASE)
        return bool((is_short | (self.increases < tolerances.NEGLIGIBLE_INCREASE)).all())

    def meets_acceptable_tolerance(self) -> bool:
        """The weaker test for a polynomial tail, whose increase becomes negligible too slowly."""
        curved = self.increases[np.abs(self.eigenvalues) > tolerances.NULL_CURVATURE].sum()
        return self.increases.sum() < tolerances.ACCEPTABLE_INCREASE and curved < tolerances.ACCEPTABLE_CURVED_INCREASE


def compute_newton_step(
    gradient: Floats, curvature: Floats, theta: Floats, constraints: LinearConstraints, radius: float = np.inf
) -> NewtonStep:
    """Return the feasible step from `theta`, of length about `radius` at most, that maximises the quadratic model.

    `curvature` (n, n) is the negative Hessian. Its eigenvalues are taken in absolute value, so the step is an ascent
    direction everywhere (saddle-free Newton: Dauphin et al. 2014).
    """
    step = _solve_subproblem(gradient, curvature, theta, constraints, radius)
    if not step.active_normals.size:
        return step
    # Curvature along an active normal must not change the eigenvalues within the constraint surface.
    normal = step.active_normals @ step.active_normals.T
    tangent = np.eye(len(theta)) - normal
    reduced = tangent @ curvature @ tangent + normal * (1 + np.abs(curvature).max())
    if np.abs(normal @ step.eigenvectors @ step.coordinates).max() > tolerances.ACTIVE_TOLERANCE:
        return step  # `theta` is not yet on that surface
    return _solve_subproblem(gradient, reduced, theta, constraints, radius)


def _solve_subproblem(
    gradient: Floats, curvature: Floats, theta: Floats, constraints: LinearConstraints, radius: float
) -> NewtonStep:
    eigenvalues, eigenvectors = np.linalg.eigh(curvature)
    slopes, magnitudes = gradient @ eigenvectors, np.abs(eigenvalues)
    damped = magnitudes + tolerances.CURVATURE_RIDGE
    while radius < np.inf and (length := np.linalg.norm(slopes / damped)) > tolerances.RADIUS_SLACK * radius:
        # Newton's method on the secular equation 1 / length = 1 / radius (More and Sorensen 1983).
        damped = damped + (length / radius - 1) * length**2 / np.sum(slopes**2 / damped**3)
    coordinates, active_normals = slopes / damped, eigenvectors[:, :0]
    violations = constraints.compute_violations(theta + eigenvectors @ coordinates)
    if np.count_nonzero(violations > 0):
        correction, is_active = solve_least_distance(constraints.matrix @ eigenvectors / np.sqrt(damped), violations)
        coordinates += correction / np.sqrt(damped)
        active_normals = np.linalg.qr(constraints.matrix[is_active].T)[0]
    return NewtonStep(eigenvalues, eigenvectors, coordinates, magnitudes * coordinates**2 / 2, active_normals)
