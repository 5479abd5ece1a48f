"""Symmetric matrices that are block diagonal after a permutation, stored as dense blocks."""

from dataclasses import dataclass

import numpy as np

from hurdlemix.arrays import Floats, Ints

_MAX_BATCHED_SIZE = 48  # up to this block size, one batched NumPy call beats LAPACK's symmetric routines
_TILE_WIDTH = 128


@dataclass(frozen=True)
class BlockDiagonalLayout:
    """A `MatrixLayout` in which element (i, j) has flat index `row_offsets[i] + column_offsets[j]` within a block."""

    block_indices: Ints  # (size,) the block of each row
    row_offsets: Ints  # (size,)
    column_offsets: Ints  # (size,)
    block_members: tuple[Ints, ...]  # for each distinct block size, the row indices as (block_count, block_size)

    @classmethod
    def from_labels(cls, labels: Ints) -> "BlockDiagonalLayout":
        """Return the layout in which rows with equal `labels` (size,) form a block."""
        block_sizes = np.bincount(labels)[labels]
        order = np.lexsort((labels, block_sizes))
        members = tuple(order[block_sizes[order] == size].reshape(-1, size) for size in np.unique(block_sizes))
        row_offsets, column_offsets = np.empty_like(order), np.empty_like(order)
        row_offsets[order] = np.cumsum(block_sizes[order]) - block_sizes[order]
        for row_indices in members:
            column_offsets[row_indices] = np.arange(row_indices.shape[1])
        return cls(labels, row_offsets, column_offsets, members)

    @property
    def element_count(self) -> int:
        return sum(row_indices.size * row_indices.shape[1] for row_indices in self.block_members)

    def get_flat_indices(self, row_indices: Ints, column_indices: Ints) -> Ints:
        return self.row_offsets[row_indices] + self.column_offsets[column_indices]

    def get_blocks(self, elements: Floats) -> list[Floats]:
        """Return views of `elements`, one (block_count, block_size, block_size) array for each block size."""
        views, offset = [], 0
        for row_indices in self.block_members:
            block_count, size = row_indices.shape
            views.append(elements[offset : (offset := offset + block_count * size**2)].reshape(block_count, size, size))
        return views

    def multiply_matrix(self, elements: Floats, matrix: Floats) -> Floats:
        """Return the product of the matrix stored in `elements` with `matrix` (size, k)."""
        product = np.empty_like(matrix)
        for row_indices, blocks in zip(self.block_members, self.get_blocks(elements), strict=True):
            product[row_indices] = blocks @ matrix[row_indices]
        return product

    def factorize_matrix(self, elements: Floats) -> "BlockDiagonalFactorization | None":
        try:
            return BlockDiagonalFactorization(self, elements)
        except np.linalg.LinAlgError:
            return None


class BlockDiagonalFactorization:
    """A `Factorization` that works in place on `elements`.

    Small blocks are inverted at once. A large block holds its Cholesky factor until the inverse is requested, since
    inversion costs twice as much as factorisation.
    """

    def __init__(self, layout: BlockDiagonalLayout, elements: Floats) -> None:
        from scipy.linalg import lapack

        self._layout, self._elements, self._is_inverted = layout, elements, False
        self._small_blocks: list[tuple[Ints, Floats]] = []
        self._large_blocks: list[tuple[Ints, Floats]] = []
        self.log_diagonal = np.empty(len(layout.block_indices))
        for members, blocks in zip(layout.block_members, layout.get_blocks(elements), strict=True):
            if members.shape[1] <= _MAX_BATCHED_SIZE:
                self.log_diagonal[members] = np.log(np.einsum("gaa->ga", np.linalg.cholesky(blocks)))
                blocks[:] = np.linalg.inv(blocks)
                self._small_blocks.append((members, blocks))
                continue
            for row_indices, block in zip(members, blocks, strict=True):
                # The transpose is Fortran-contiguous, so LAPACK overwrites it without a copy.
                factor, status = lapack.dpotrf(block.T, lower=True, overwrite_a=True)
                if status:
                    raise np.linalg.LinAlgError("The matrix is not positive definite.")
                self.log_diagonal[row_indices] = np.log(factor.diagonal())
                self._large_blocks.append((row_indices, factor))

    def solve_system(self, right_hand_side: Floats) -> Floats:
        from scipy.linalg import lapack

        if self._is_inverted:
            return self._layout.multiply_matrix(self._elements, right_hand_side)
        solution = np.empty_like(right_hand_side)
        for members, inverses in self._small_blocks:
            solution[members] = inverses @ right_hand_side[members]
        for row_indices, factor in self._large_blocks:
            solution[row_indices] = lapack.dpotrs(factor, right_hand_side[row_indices], lower=True)[0]
        return solution

    def compute_selected_inverse(self) -> Floats:
        from scipy.linalg import lapack

        if not self._is_inverted:
            for _, factor in self._large_blocks:
                _mirror_lower_triangle(lapack.dpotri(factor, lower=True, overwrite_c=True)[0])
            self._is_inverted = True
        return self._elements


def _mirror_lower_triangle(matrix: Floats) -> None:
    """Fill the upper triangle in place, in tiles, since a whole transpose would miss the cache."""
    for start in range(0, len(matrix), _TILE_WIDTH):
        tile = slice(start, start + _TILE_WIDTH)
        matrix[:start, tile] = matrix[tile, :start].T
        matrix[tile, tile] = np.tril(matrix[tile, tile]) + np.tril(matrix[tile, tile], -1).T
