"""The log-likelihood as a function of the smooths' SDs alone, with the sites held fixed. It needs no pass over rows."""

from dataclasses import dataclass

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.likelihood.gaussian.sites import Approximation
from hurdlemix.optimize import Evaluation, LinearConstraints


@dataclass(frozen=True)
class WorkingSmooths:
    """An `optimize.Objective` of the q SDs at `parameter_indices`, up to a constant.

    With scales D, the value is `(t' D inverse(H) D t - log(det(H))) / 2`, where `H = prior_precisions + D G D`.
    """

    parameter_indices: Ints
    membership: Floats  # (q, column_count) 1 where a column has that SD
    prior_precisions: Floats
    information: Floats  # G
    linear_term: Floats  # t
    has_exact_hessian = True
    noise_tolerance = 1e-8

    @classmethod
    def from_approximation(cls, approximation: Approximation) -> "WorkingSmooths":
        posterior, dense = approximation.posterior, approximation.posterior.prior.dense
        membership = np.zeros((len(dense.penalized), len(dense.is_flat)))
        for row, (_, columns) in zip(membership, dense.penalized, strict=True):
            row[columns] = 1
        linear_term = (posterior.residual_columns @ approximation.linear_term.mT).sum(axis=0)[:, 0]
        indices = np.array([index for index, _ in dense.penalized], dtype=np.intp)
        return cls(indices, membership, dense.prior_precisions, posterior.information, linear_term)

    def linearize_constraints(self, theta: Floats) -> LinearConstraints:
        return LinearConstraints.make_empty(len(theta))

    def evaluate_derivatives(self, theta: Floats, hessian: bool = True) -> Evaluation:
        scales = theta @ self.membership + ~self.membership.any(axis=0)
        precision = self.information * np.outer(scales, scales) + np.diag(self.prior_precisions)
        sign, log_determinant = np.linalg.slogdet(precision)
        covariance = np.linalg.inv(precision) * np.outer(scales, scales)
        mean = covariance @ self.linear_term
        scores = self.linear_term - self.information @ mean
        marginal = self.information - self.information @ covariance @ self.information
        slopes = self.membership @ (np.square(scores) - marginal.diagonal())
        curvature = self.membership @ (marginal * (2 * marginal - 4 * np.outer(scores, scores))) @ self.membership.T
        value = float(self.linear_term @ mean - log_determinant) / 2 if sign > 0 else -np.inf
        return Evaluation(value, theta * slopes, curvature * np.outer(theta, theta) + np.diag(slopes))
