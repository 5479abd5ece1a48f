"""Linear inequality constraints."""

from dataclasses import dataclass

import numpy as np

from hurdlemix.arrays import Flags, Floats, Ints
from hurdlemix.optimize.options import FEASIBILITY_TOLERANCE


@dataclass(frozen=True)
class LinearConstraints:
    """Require `matrix @ theta >= lower_bounds`. Zero rows means unconstrained."""

    matrix: Floats  # (constraint_count, parameter_count)
    lower_bounds: Floats

    @classmethod
    def make_empty(cls, parameter_count: int) -> "LinearConstraints":
        return cls(np.zeros((0, parameter_count)), np.zeros(0))

    def linearize_at(self, theta: Floats) -> "LinearConstraints":
        """Return the constraints that apply near `theta`. A subclass may describe a larger, curved feasible set."""
        return self

    def compute_violations(self, theta: Floats) -> Floats:
        """Return one value per constraint, positive if violated."""
        return self.lower_bounds - self.matrix @ theta

    def is_feasible(self, theta: Floats) -> bool:
        return not np.count_nonzero(self.compute_violations(theta) > FEASIBILITY_TOLERANCE)

    def project_to_feasible_set(self, theta: Floats) -> Floats:
        """Return the feasible point nearest to `theta` in the Euclidean norm."""
        if self.is_feasible(theta):
            return theta
        return theta + solve_least_distance(self.matrix, self.compute_violations(theta))[0]

    def select_parameters(self, parameter_indices: Ints) -> "LinearConstraints":
        """Return the constraints on a subset of the parameters. No constraint may link it to the others."""
        matrix = self.matrix[:, parameter_indices]
        row_mask = matrix.any(axis=1)
        return LinearConstraints(matrix[row_mask], self.lower_bounds[row_mask])


def solve_least_distance(matrix: Floats, lower_bounds: Floats) -> tuple[Floats, Flags]:
    """Return the shortest x with `matrix @ x >= lower_bounds`, and the mask of active rows.

    Least distance programming through its dual (Lawson and Hanson 1974, chapter 23). Some bound must be positive.
    """
    from scipy.optimize import nnls

    norms = np.linalg.norm(matrix, axis=1) + np.finfo(float).tiny
    scale = (lower_bounds / norms).max()
    dual_matrix = np.vstack([matrix.T, lower_bounds / scale]) / norms
    target = np.eye(len(dual_matrix))[-1]
    multipliers = nnls(dual_matrix, target)[0]
    residual = dual_matrix @ multipliers - target
    return -scale * residual[:-1] / residual[-1], multipliers > 0
