"""Supernodal Cholesky factorisation of a sparse matrix, with Takahashi's selected inverse.

Nodes are renumbered in elimination order. A front stores the panel [P; B], where P is its pivot block (the lower
triangle) and B the block between its border and its pivots. Fronts of equal shape are processed as one stack.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse import csgraph

from hurdlemix.arrays import Floats, Ints
from hurdlemix.linalg.banded import BandedFactorization, BandedLayout
from hurdlemix.linalg.elimination import eliminate_nodes
from hurdlemix.linalg.tridiagonal import TridiagonalFactorization, TridiagonalLayout

_MAX_BANDWIDTH = 4
_MIN_LAPACK_SIZE = 12  # from this pivot count, a loop over LAPACK's triangular inverse beats NumPy's stacked inverse


@dataclass(frozen=True)
class _Batch:
    node_slice: slice  # its pivots, in elimination order
    element_slice: slice
    pivot_count: int
    borders: Ints  # (front_count, border_count), ascending in each front

    def get_panels(self, elements: Floats) -> tuple[Floats, Floats]:
        """Return views of the pivot blocks and the border blocks."""
        panels = elements[self.element_slice].reshape(len(self.borders), -1, self.pivot_count)
        return panels[:, : self.pivot_count], panels[:, self.pivot_count :]

    def get_pivot_rows(self, vectors: Floats) -> Floats:
        return vectors[self.node_slice].reshape(len(self.borders), self.pivot_count, vectors.shape[1])

    @cached_property
    def border_sums(self) -> tuple[Ints, sparse.csr_array]:
        """The distinct border nodes, and the matrix that sums the flattened borders into them."""
        nodes, labels = np.unique(self.borders.ravel(), return_inverse=True)
        return nodes, sparse.csr_array((np.ones(len(labels)), (labels, np.arange(len(labels)))))


class SupernodalLayout:
    """A `MatrixLayout` for any pattern. The arguments are those of `eliminate_nodes`."""

    def __init__(self, row_indices: Ints, column_indices: Ints, groups: Ints) -> None:
        fronts, size = eliminate_nodes(row_indices, column_indices, groups), len(groups)
        self.size, self.element_count = size, 0
        self.order = np.concatenate([np.zeros(0, dtype=np.intp), *(batch.pivots.ravel() for batch in fronts)])
        self.ranks = np.argsort(self.order)
        # A panel row is found by its key: `size` times its front's first node, plus its own node.
        self._key_bases, self._strides, self._offsets = np.zeros((3, size), dtype=np.intp)
        self.batches: list[_Batch] = []
        keys, node_count, key_count = [np.zeros(0, dtype=np.intp)], 0, 0
        for batch in fronts:
            (front_count, pivot_count), borders = batch.pivots.shape, np.sort(self.ranks[batch.borders], axis=1)
            nodes = slice(node_count, node_count + batch.pivots.size)
            pivots = np.arange(nodes.start, nodes.stop).reshape(front_count, pivot_count)
            keys.append((pivots[:, :1] * size + np.hstack([pivots, borders])).ravel())
            self._key_bases[nodes], self._strides[nodes] = (pivots[:, 0] * size).repeat(pivot_count), pivot_count
            self._offsets[nodes] = self.element_count - key_count * pivot_count + (pivots - pivots[:, :1]).ravel()
            elements = slice(self.element_count, self.element_count + len(keys[-1]) * pivot_count)
            self.batches.append(_Batch(nodes, elements, pivot_count, borders))
            node_count, key_count, self.element_count = nodes.stop, key_count + len(keys[-1]), elements.stop
        self._keys = np.concatenate(keys)
        self.triangles = {count: index_triangle(count) for count in {batch.borders.shape[1] for batch in self.batches}}
        self.update_indices = [self._locate_updates(batch.borders) for batch in self.batches]

    def estimate_cost(self) -> float:
        """Return the approximate nanoseconds of a factorisation and a selected inverse."""
        shapes = [(*batch.borders.shape, batch.pivot_count) for batch in self.batches]
        return sum(1e5 + count * (border + pivots) ** 2 * (5 + pivots / 12) for count, border, pivots in shapes)

    def get_flat_indices(self, row_indices: Ints, column_indices: Ints) -> Ints:
        first, second = self.ranks[row_indices], self.ranks[column_indices]
        return self._locate_elements(np.maximum(first, second), np.minimum(first, second))

    def factorize_matrix(self, elements: Floats) -> "SupernodalFactorization | None":
        log_diagonal, inverse_factors, multipliers = np.empty(self.size), [], []
        for batch, update_indices in zip(self.batches, self.update_indices, strict=True):
            pivot_blocks, border_blocks = batch.get_panels(elements)
            if (inverse_factor := invert_cholesky(pivot_blocks)) is None:
                return None
            log_diagonal[batch.node_slice] = -np.log(inverse_factor.diagonal(axis1=1, axis2=2)).ravel()
            scaled = _multiply_stacks(border_blocks, inverse_factor.mT)
            updates = _multiply_stacks(scaled, scaled.mT).reshape(len(scaled), -1)
            np.subtract.at(
                elements, update_indices.ravel(), updates.take(self.triangles[scaled.shape[1]][0], 1).ravel()
            )
            inverse_factors.append(inverse_factor)
            multipliers.append(_multiply_stacks(scaled, inverse_factor))
        if not np.isfinite(log_diagonal.sum()):
            return None
        return SupernodalFactorization(self, log_diagonal[self.ranks], inverse_factors, multipliers)

    def _locate_elements(self, later: Ints, earlier: Ints) -> Ints:
        return self._offsets[earlier] + self._strides[earlier] * self._keys.searchsorted(
            self._key_bases[earlier] + later
        )

    def _locate_updates(self, borders: Ints) -> Ints:
        """Return the flat indices of each border's lower triangle, shape (front_count, triangle_size)."""
        rows, columns = np.divmod(self.triangles[borders.shape[1]][0], max(borders.shape[1], 1))
        return self._locate_elements(borders[:, rows], borders[:, columns])


@dataclass(frozen=True)
class SupernodalFactorization:
    """By batch, with P = L L' each pivot block of the reduced matrix: inverse(L), and `B @ inverse(P)`."""

    layout: SupernodalLayout
    log_diagonal: Floats
    inverse_factors: list[Floats]
    multipliers: list[Floats]

    def solve_system(self, right_hand_side: Floats) -> Floats:
        vectors = np.ascontiguousarray(right_hand_side[self.layout.order])
        for batch, factor, multiplier in zip(self.layout.batches, self.inverse_factors, self.multipliers, strict=True):
            pivot_rows = batch.get_pivot_rows(vectors)
            if batch.borders.size:
                nodes, sums = batch.border_sums
                vectors[nodes] -= sums @ _multiply_stacks(multiplier, pivot_rows).reshape(sums.shape[1], -1)
            pivot_rows[:] = _multiply_stacks(factor, pivot_rows)
        return self._substitute_backward(vectors)

    def transform_noise(self, noise: Floats) -> Floats:
        return self._substitute_backward(np.array(noise, order="C"))

    def compute_selected_inverse(self) -> Floats:
        layout, inverse = self.layout, np.empty(self.layout.element_count)
        stages = zip(layout.batches, layout.update_indices, self.inverse_factors, self.multipliers, strict=True)
        for batch, update_indices, factor, multiplier in reversed(list(stages)):
            pivot_blocks, border_blocks = batch.get_panels(inverse)
            pivot_blocks[:] = _multiply_stacks(factor.mT, factor)
            if batch.borders.size:
                among_borders = inverse.take(update_indices).take(layout.triangles[batch.borders.shape[1]][1], 1)
                product = _multiply_stacks(among_borders, multiplier)
                np.negative(product, out=border_blocks)
                pivot_blocks += _multiply_stacks(multiplier.mT, product)
        return inverse

    def _substitute_backward(self, vectors: Floats) -> Floats:
        stages = zip(self.layout.batches, self.inverse_factors, self.multipliers, strict=True)
        for batch, factor, multiplier in reversed(list(stages)):
            pivot_rows = batch.get_pivot_rows(vectors)
            pivot_rows[:] = _multiply_stacks(factor.mT, pivot_rows)
            if batch.borders.size:
                pivot_rows -= _multiply_stacks(multiplier.mT, vectors.take(batch.borders, 0))
        return vectors.take(self.layout.ranks, 0)


SparseLayout = SupernodalLayout | BandedLayout | TridiagonalLayout
SparseFactorization = SupernodalFactorization | BandedFactorization | TridiagonalFactorization


def make_layout(row_indices: Ints, column_indices: Ints, groups: Ints) -> SparseLayout:
    """Return the fastest layout for a pattern; the arguments are those of `eliminate_nodes`.

    All layouts store one element for each unordered pair. Their factorisations also have `transform_noise`, which
    maps standard normal columns (size, k) to draws whose covariance is the inverse of the matrix.
    """
    if len(groups) > 1 and np.abs(row_indices - column_indices).max(initial=0) <= 1:
        return TridiagonalLayout(len(groups))
    if (size := len(groups)) > 1 and groups.max() == size - 1:  # a declared dense block is never a narrow band
        graph = sparse.csr_array(
            (np.ones(len(row_indices), dtype=bool), (row_indices, column_indices)), shape=(size, size)
        )
        order = csgraph.reverse_cuthill_mckee(graph + graph.T, symmetric_mode=True).astype(np.intp)
        ranks = np.argsort(order)
        if (bandwidth := int(np.abs(ranks[row_indices] - ranks[column_indices]).max())) <= _MAX_BANDWIDTH:
            return BandedLayout(order, ranks, bandwidth)
    return SupernodalLayout(row_indices, column_indices, groups)


def invert_cholesky(blocks: Floats) -> Floats | None:
    """Return inverse(L) for each block L L', reading lower triangles only; `None` if one is not positive definite."""
    if blocks.shape[1] == 1:
        return 1 / np.sqrt(blocks) if blocks.min() > 0 else None
    try:
        factors = np.linalg.cholesky(blocks)
        if blocks.shape[1] < _MIN_LAPACK_SIZE:
            return np.linalg.inv(factors)
    except np.linalg.LinAlgError:
        return None
    for factor in factors:
        factor[:] = lapack.dtrtri(factor.T, overwrite_c=True)[0].T
    return factors


def _multiply_stacks(left: Floats, right: Floats) -> Floats:
    return left * right if left.shape[2] == 1 else left @ right


def index_triangle(size: int) -> tuple[Ints, Ints]:
    """Return the flat indices of the lower triangle in a square, and the index in that list of each (row, column)."""
    rows, columns = np.tril_indices(size)
    square = np.empty((size, size), dtype=np.intp)
    square[rows, columns] = square[columns, rows] = np.arange(len(rows))
    return rows * size + columns, square
