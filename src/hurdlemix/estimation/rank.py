"""The numerical rank of a model matrix, with a well-scaled basis of its column space."""

from dataclasses import dataclass

import numpy as np

from hurdlemix.arrays import Flags, Floats
from hurdlemix.estimation.options import GRAM_TOLERANCE, RANK_TOLERANCE
from hurdlemix.runtime.threads import map_blocks

_CHUNK_ROWS = 1 << 15


@dataclass(frozen=True)
class ColumnSpace:
    """A rank-revealing decomposition of a matrix with p columns.

    Attributes:
        is_independent: (p,) false for a column that is a linear combination of earlier ones.
        basis: (p, rank). `matrix @ basis` has orthogonal columns whose largest values are about 1.
        null_space: (p, p - rank). `matrix @ null_space` is zero.
        squared_norms: (rank,) of the columns of `matrix @ basis`.
        scale: (p,) each column's largest absolute value, or 1 for a column of zeros.
    """

    is_independent: Flags
    basis: Floats
    null_space: Floats
    squared_norms: Floats
    scale: Floats


def compute_column_space(matrix: Floats, row_mask: Flags | None = None) -> ColumnSpace:
    """Decompose the rows of `matrix` (n, p) in `row_mask`, in chunks: by Cholesky, or by QR if ill-conditioned."""
    size, starts = matrix.shape[1], range(0, len(matrix), _CHUNK_ROWS)
    row_count = len(matrix) if row_mask is None else np.count_nonzero(row_mask)
    if not row_count or not size:
        return ColumnSpace(np.zeros(size, dtype=bool), np.zeros((size, 0)), np.eye(size), np.zeros(0), np.ones(size))

    def get_chunk(start: int) -> Floats:
        columns = matrix.T[:, start : start + _CHUNK_ROWS]
        return columns if row_mask is None else columns.compress(row_mask[start : start + _CHUNK_ROWS], axis=1)

    def compute_moments(start: int) -> tuple[Floats, Floats, Floats, Floats]:
        chunk = get_chunk(start)
        return np.dot(chunk, chunk.T), chunk.sum(1), chunk.min(1, initial=np.inf), chunk.max(1, initial=-np.inf)

    grams, sums, minima, maxima = map(np.array, zip(*map_blocks(compute_moments, starts), strict=True))
    gram, mean, minimum, maximum = grams.sum(0), sums.sum(0) / row_count, minima.min(0), maxima.max(0)
    norms = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1.0))[:, np.newaxis]
    correlation = gram / (norms * norms.T)
    if np.linalg.eigvalsh(correlation)[0] > GRAM_TOLERANCE:
        is_independent, factor, null_space = np.ones(size, bool), np.linalg.cholesky(correlation).T, gram[:, :0]
    else:
        stacked = np.vstack(map_blocks(lambda start: np.linalg.qr((get_chunk(start) / norms).T, mode="r"), starts))
        is_independent, factor, null_space = _orthogonalize_in_order(np.asarray(np.linalg.qr(stacked, mode="r")))
    sd = np.sqrt(np.maximum(gram.diagonal() / row_count - mean**2, 0))
    max_deviation, is_varying = np.maximum(maximum - mean, mean - minimum), sd > GRAM_TOLERANCE * np.abs(mean)
    max_z_score = np.divide(max_deviation, sd, out=np.ones(size), where=is_varying)[is_independent]
    basis, scale = np.zeros((size, len(factor))), np.maximum(maximum, -minimum)
    basis[is_independent] = np.linalg.inv(factor) * (np.sqrt(row_count) / max_z_score)
    squared_norms = row_count / max_z_score**2
    return ColumnSpace(is_independent, basis / norms, null_space / norms, squared_norms, np.where(scale > 0, scale, 1))


def _orthogonalize_in_order(matrix: Floats) -> tuple[Flags, Floats, Floats]:
    """Return the mask of independent columns, their triangular factor and the null space, by Gram-Schmidt."""
    size = matrix.shape[1]
    is_independent, orthonormal = np.zeros(size, dtype=bool), np.zeros((size, len(matrix)))
    for index, column in enumerate(matrix.T):
        for _ in range(2):  # the second pass removes the first one's rounding error
            column = column - (orthonormal @ column) @ orthonormal
        if (length := np.linalg.norm(column)) > RANK_TOLERANCE:
            is_independent[index], orthonormal[index] = True, column / length
    coordinates, null_space = orthonormal[is_independent] @ matrix, np.eye(size)[:, ~is_independent]
    factor = np.triu(coordinates[:, is_independent])
    null_space[is_independent] = -np.linalg.solve(factor, coordinates[:, ~is_independent])
    return is_independent, factor, null_space
