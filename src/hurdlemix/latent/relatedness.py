"""Effects of levels whose covariance is a known matrix, such as a pedigree's or a phylogeny's."""

from functools import cached_property

import numpy as np
from scipy import linalg

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design import StructuredRows
from hurdlemix.design.labelled_matrix import JITTER
from hurdlemix.latent.process import LatentProcess, ProcessParameter, ProcessPrior, RowNodes


class RelatednessProcess(LatentProcess):
    """One node for each level in use. A code beyond the matrix is an unrelated level with the mean variance.

    Args:
        matrix: Positive semidefinite, of shape (level_count, level_count).
        codes: The levels in use, in any order and with any repeats.
    """

    def __init__(self, matrix: Floats, codes: Ints) -> None:
        self._matrix, self._codes = matrix, np.unique(codes)
        self._related_count = int(self._codes.searchsorted(len(matrix)))
        self._mean_variance = float(matrix.diagonal().mean())

    @property
    def node_count(self) -> int:
        return len(self._codes)

    @property
    def parameters(self) -> tuple[ProcessParameter, ...]:
        return ()

    @property
    def precision_pattern(self) -> tuple[Ints, Ints]:
        rows, columns = np.tril_indices(self._related_count)
        unrelated = np.arange(self._related_count, self.node_count)
        return np.append(rows, unrelated), np.append(columns, unrelated)

    @property
    def node_groups(self) -> Ints:
        return np.maximum(np.arange(self.node_count) - max(self._related_count - 1, 0), 0)

    def build_prior(self, parameters: Floats) -> ProcessPrior:
        return self._prior

    def locate_rows(self, rows: StructuredRows) -> RowNodes:
        return RowNodes(self._codes.searchsorted(rows.codes)[:, np.newaxis])

    def extend_nodes(self, rows: StructuredRows, parameters: Floats) -> tuple[LatentProcess, Ints]:
        extended = RelatednessProcess(self._matrix, np.append(self._codes, rows.codes))
        return self if extended.node_count == self.node_count else extended, extended._codes.searchsorted(self._codes)

    @cached_property
    def _prior(self) -> ProcessPrior:
        size, unrelated_count = self._related_count, self.node_count - self._related_count
        covariance = self._matrix[np.ix_(self._codes[:size], self._codes[:size])]
        covariance[np.diag_indices(size)] += JITTER * self._mean_variance
        factor = np.linalg.cholesky(covariance)
        inverse = linalg.lapack.dpotri(factor, lower=True)[0] if size else factor
        precision = np.append(inverse[np.tril_indices(size)], np.full(unrelated_count, 1 / self._mean_variance))
        return ProcessPrior(
            precision=precision,
            precision_derivatives=np.zeros((0, len(precision))),
            log_determinant=float(-2 * np.log(factor.diagonal()).sum() - unrelated_count * np.log(self._mean_variance)),
            log_determinant_gradient=np.zeros(0),
            multiply_covariance=lambda v: np.vstack([covariance @ v[:size], self._mean_variance * v[size:]]),
        )
