"""The outcome of an optimisation."""

from dataclasses import dataclass
from enum import Enum
from functools import cached_property

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.optimize.objective import Evaluation
from hurdlemix.optimize.options import EIGENVALUE_ROUNDING, MIN_CURVATURE_AT_MAXIMUM, NULL_CURVATURE


class Termination(Enum):
    """Why the optimiser stopped. The first three are convergence."""

    STEP_TOLERANCE = "the Newton step was within step_tolerance"
    ACCEPTABLE_TOLERANCE = "the predicted increase was negligible outside the null space of the Hessian"
    INCREASE_TOLERANCE = "the predicted increase was within increase_tolerance"
    MAX_ITERATIONS = "the iteration limit was reached"
    STALLED = "steps no longer increased the value"
    INTERRUPTED = "the cost budget was exhausted"
    NOT_FINITE = "the value or its derivatives were not finite at the starting point"


@dataclass(frozen=True)
class OptimizationResult:
    """The end point of an optimisation, converged or not.

    Attributes:
        theta: (n,) the final point. The short last step to it is not evaluated.
        evaluation: The quadratic model at `theta`.
        termination: Why the optimiser stopped.
        predicted_increase: Half the squared Newton decrement at `last_theta`; infinite if nothing could be evaluated.
        active_normals: (n, k) an orthonormal basis of the normals of the active constraints.
        last_theta: (n,) the last iterate that was evaluated.
        last_evaluation: The objective at `last_theta`.
        trace: The value at each iteration.
    """

    theta: Floats
    evaluation: Evaluation
    termination: Termination
    predicted_increase: float
    active_normals: Floats
    last_theta: Floats
    last_evaluation: Evaluation
    trace: tuple[float, ...]

    @property
    def is_converged(self) -> bool:
        return self.termination.name.endswith("TOLERANCE")

    @cached_property
    def is_local_maximum(self) -> bool:
        return self.is_converged and self.min_curvature >= MIN_CURVATURE_AT_MAXIMUM

    @property
    def min_curvature(self) -> float:
        return float(self.eigensystem[0].min(initial=np.inf))

    @cached_property
    def covariance_factor(self) -> Floats:
        """(n, rank) F, where F @ F.T is the pseudo-inverse of the negative Hessian within the active constraints."""
        eigenvalues, eigenvectors, is_null = self.eigensystem
        return eigenvectors[:, ~is_null] / np.sqrt(eigenvalues[~is_null])

    @property
    def null_space(self) -> Floats:
        """(n, n - k - rank) an orthonormal basis of the directions within the active constraints with no curvature."""
        _, eigenvectors, is_null = self.eigensystem
        return eigenvectors[:, is_null]

    @cached_property
    def eigensystem(self) -> tuple[Floats, Floats, np.ndarray]:
        curvature = -self.evaluation.hessian
        if self.active_normals.size:
            tangents = np.linalg.qr(self.active_normals, mode="complete")[0][:, self.active_normals.shape[1] :]
            eigenvalues, eigenvectors = np.linalg.eigh(tangents.T @ curvature @ tangents)
            eigenvectors = tangents @ eigenvectors
        else:
            eigenvalues, eigenvectors = np.linalg.eigh(curvature)
        threshold = max(NULL_CURVATURE, EIGENVALUE_ROUNDING * eigenvalues.max(initial=0))
        return eigenvalues, eigenvectors, eigenvalues <= threshold
