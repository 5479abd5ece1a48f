"""The small-sample null distribution of the coefficients that one nested model adds to another."""

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.inference import Fitted
from hurdlemix.inference.joint_tests import NullDistribution, compute_null_distribution
from hurdlemix.inference.sandwich.rao_scott import compute_rao_scott_null
from hurdlemix.inference.separation import compute_conservative_null
from hurdlemix.inference.subspaces import compute_orthogonal_complement, compute_orthonormal_basis


def compute_added_coefficient_null(small: Fitted, large: Fitted, corrected: bool = True) -> NullDistribution:
    """Return the null distribution of the likelihood ratio for the fixed terms that only `large` has."""
    parts = [part for part in small.spec.parts if _count_coefficients(large, part) > _count_coefficients(small, part)]
    if not parts:
        return NullDistribution()
    jacobian = np.concatenate([_build_added_contrasts(small, large, part) for part in parts])
    added_count = sum(_count_coefficients(large, part) - _count_coefficients(small, part) for part in parts)
    if len(jacobian) < added_count or large.estimate.is_at_boundary(jacobian).any():
        return compute_conservative_null(large, parts, corrected)
    if large.spec.options.uses_sandwich:
        return compute_rao_scott_null(large.estimate, large.select_correction(corrected), jacobian)
    return compute_null_distribution(large.correction, large.estimate.theta_covariance, jacobian)


def count_added_coefficients(small: Fitted, large: Fitted) -> int:
    """Return how many more estimable coefficients `large` has in the parts that both fits have."""
    return sum(_count_coefficients(large, part) - _count_coefficients(small, part) for part in small.spec.parts)


def _count_coefficients(fit: Fitted, part: str) -> int:
    basis = fit.estimate.layout.parts[part]
    return int(np.count_nonzero(~basis.aliased) - basis.nonestimable_directions.shape[1])


def _build_added_contrasts(small: Fitted, large: Fitted, part: str) -> Floats:
    """Return the functions of the larger fit's theta that are 0 in the smaller model, one in each row."""
    layout = large.estimate.layout.parts[part]
    small_columns, large_columns = (fit.require_design("compare").rows.fixed[part] for fit in (small, large))
    # The rows that inform the part identify theta; the remaining directions are absorbed by the last columns.
    spanning = np.hstack(
        [
            layout.basis,
            compute_orthonormal_basis(np.hstack([layout.nonestimable_directions, layout.recession_directions])),
        ]
    )
    targets = small_columns @ small.estimate.layout.parts[part].basis
    coordinates = np.linalg.lstsq(large_columns @ spanning, targets, rcond=1e-12)[0][: layout.basis.shape[1]]
    complement = compute_orthogonal_complement(compute_orthonormal_basis(coordinates))
    contrasts = np.zeros((complement.shape[1], len(large.estimate.theta)))
    contrasts[:, layout.slice] = complement.T
    return contrasts
