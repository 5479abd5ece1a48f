"""A safeguard for Laplace's approximation where the posterior is flat at its mode."""

import numpy as np

from hurdlemix.arrays import Floats, split_rows
from hurdlemix.linalg.block_diagonal import BlockDiagonalLayout


def compute_variance_penalty(
    layout: BlockDiagonalLayout, covariance: Floats, threshold: float
) -> tuple[Floats, Floats]:
    """Return the penalty `sum(max(log(eigenvalue / threshold), 0)^3) / 6` on the covariance's eigenvalues.

    As the Hessian at the mode becomes singular, Laplace's approximation diverges although the integral does not, and
    an optimiser would be drawn there. The eigenvalues are ratios to the variance of a standard normal prior.

    Returns:
        The penalty, split over the effects of each block, shape (effect_count,); and the matrix `W` for which the
        derivative of `log det(covariance) / 2 - penalty` is `-trace(W d precision) / 2`, in the same layout.
    """
    penalties, trace_weights = np.zeros(len(layout.block_indices)), covariance
    for index, (members, blocks) in enumerate(zip(layout.block_members, layout.get_blocks(covariance), strict=True)):
        # The infinity norm bounds the eigenvalues.
        norms = [
            np.linalg.norm(blocks[:, rows], np.inf, axis=(1, 2)) for rows in split_rows(members.shape[1], members.size)
        ]
        candidates = np.flatnonzero(np.max(norms, axis=0) > threshold)
        if len(candidates):
            eigenvalues, eigenvectors = np.linalg.eigh(blocks[candidates])
            log_excess = np.log(np.maximum(eigenvalues / threshold, 1))
            penalties[members[candidates]] = log_excess**3 / 6
            scaled_eigenvectors = eigenvectors * (eigenvalues * log_excess**2)[:, np.newaxis]
            trace_weights = trace_weights.copy()
            layout.get_blocks(trace_weights)[index][candidates] -= scaled_eigenvectors @ eigenvectors.swapaxes(1, 2)
    return penalties, trace_weights
