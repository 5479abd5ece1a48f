"""Symmetric tridiagonal matrices, factorised by LAPACK in linear time."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from hurdlemix.arrays import Floats, Ints


@dataclass(frozen=True)
class TridiagonalLayout:
    """A `MatrixLayout` that stores the diagonal, then the subdiagonal. `size` must be at least 2."""

    size: int

    @property
    def element_count(self) -> int:
        return 2 * self.size - 1

    def estimate_cost(self) -> float:
        """Return the approximate nanoseconds of a factorisation and a selected inverse."""
        return 30.0 * self.size

    def get_flat_indices(self, row_indices: Ints, column_indices: Ints) -> Ints:
        return np.minimum(row_indices, column_indices) + self.size * (row_indices != column_indices)

    def factorize_matrix(self, elements: Floats) -> "TridiagonalFactorization | None":
        pivots, multipliers, status = lapack.dpttrf(elements[: self.size], elements[self.size :])
        return None if status or not np.isfinite(pivots.sum()) else TridiagonalFactorization(pivots, multipliers)


@dataclass(frozen=True)
class TridiagonalFactorization:
    """`A = L D L'`, with `pivots` on the diagonal of D and `multipliers` below the unit diagonal of L."""

    pivots: Floats
    multipliers: Floats

    @property
    def log_diagonal(self) -> Floats:
        return np.log(self.pivots) / 2

    def solve_system(self, right_hand_side: Floats) -> Floats:
        return lapack.dpttrs(self.pivots, self.multipliers, right_hand_side)[0]

    def compute_selected_inverse(self) -> Floats:
        """Takahashi's recurrence s[i] = 1 / pivots[i] + multipliers[i]^2 s[i + 1] is a bidiagonal system."""
        diagonal = _solve_upper_bidiagonal(-np.square(self.multipliers), 1 / self.pivots[:, np.newaxis])[:, 0]
        return np.concatenate([diagonal, -self.multipliers * diagonal[1:]])

    def transform_noise(self, noise: Floats) -> Floats:
        return _solve_upper_bidiagonal(self.multipliers, noise / np.sqrt(self.pivots)[:, np.newaxis])


def _solve_upper_bidiagonal(superdiagonal: Floats, right_hand_side: Floats) -> Floats:
    bands = np.ones((2, len(right_hand_side)), order="F")
    bands[0, 1:] = superdiagonal
    return lapack.dtbtrs(bands, right_hand_side, diag="U")[0]
