"""Orthonormal bases of subspaces."""

import numpy as np
from scipy import linalg

from hurdlemix.arrays import Floats


def compute_orthogonal_complement(vectors: Floats, tolerance: float = 1e-7) -> Floats:
    """Return a basis of the complement of the columns of `vectors`, whose norms are at most about 1.

    `tolerance` is absolute, unlike that of `scipy.linalg.null_space`, because every column may be rounding error.
    """
    if not vectors.size:
        return np.eye(len(vectors))
    left_vectors, singular_values, _ = np.linalg.svd(vectors)
    return left_vectors[:, np.count_nonzero(singular_values > tolerance) :]


def compute_orthonormal_basis(vectors: Floats) -> Floats:
    """Return a basis of the columns of `vectors`, which may have any norms."""
    norms = np.linalg.norm(vectors, axis=0)
    is_nonzero = norms > 1e-12 * norms.max(initial=0)
    return linalg.orth(vectors[:, is_nonzero] / norms[is_nonzero], rcond=1e-9) if is_nonzero.any() else vectors[:, :0]
