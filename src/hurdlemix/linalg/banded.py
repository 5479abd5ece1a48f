"""Symmetric matrices with a narrow band after a permutation, such as those of several processes on the same series."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.linalg import lapack

from hurdlemix.arrays import Floats, Ints


@dataclass(frozen=True, eq=False)
class BandedLayout:
    """A `MatrixLayout` that stores, for each node in `order`, its diagonal element and the `bandwidth` below it."""

    order: Ints
    ranks: Ints  # the inverse permutation
    bandwidth: int

    @property
    def element_count(self) -> int:
        return len(self.order) * (self.bandwidth + 1)

    def estimate_cost(self) -> float:
        """Return the approximate nanoseconds of a factorisation and a selected inverse."""
        return 25.0 * self.element_count * self.bandwidth

    def get_flat_indices(self, row_indices: Ints, column_indices: Ints) -> Ints:
        first, second = self.ranks[row_indices], self.ranks[column_indices]
        return np.minimum(first, second) * (self.bandwidth + 1) + np.abs(first - second)

    def factorize_matrix(self, elements: Floats) -> "BandedFactorization | None":
        factor, status = lapack.dpbtrf(elements.reshape(-1, self.bandwidth + 1).T, lower=True, overwrite_ab=True)
        return None if status or not np.isfinite(factor[0].sum()) else BandedFactorization(self, factor)


@dataclass(frozen=True, eq=False)
class BandedFactorization:
    """`factor[k, i]` is the element (i + k, i) of the Cholesky factor L."""

    layout: BandedLayout
    factor: Floats

    @property
    def log_diagonal(self) -> Floats:
        return np.log(self.factor[0])[self.layout.ranks]

    def solve_system(self, right_hand_side: Floats) -> Floats:
        return lapack.dpbtrs(self.factor, right_hand_side[self.layout.order], lower=True)[0][self.layout.ranks]

    def transform_noise(self, noise: Floats) -> Floats:
        return lapack.dtbtrs(self.factor, noise, uplo="L", trans="T")[0][self.layout.ranks]

    def compute_selected_inverse(self) -> Floats:
        """Takahashi's equations `S[i, j] + sum_k L[i + k, i] S[i + k, j] / L[i, i] = (i == j) / L[i, i]^2`.

        In the layout's order each unknown depends only on later ones, so they are one banded triangular system.
        """
        bandwidth, (width, size) = self.layout.bandwidth, self.factor.shape
        multipliers, right_hand_side = self.factor[1:] / self.factor[0], np.zeros((size, width))
        right_hand_side[:, 0] = self.factor[0] ** -2
        bands = np.zeros((size, width, bandwidth**2 + 1))  # of the system's transpose, which is lower triangular
        for offset, lag in product(range(width), range(1, width)):
            bands[:, offset, min(lag, offset) * width + abs(lag - offset) - offset] = multipliers[lag - 1]
        system = bands.reshape(size * width, -1).T
        return lapack.dtbtrs(system, right_hand_side.reshape(-1, 1), uplo="L", trans="T", diag="U")[0][:, 0]
