"""The interface between an algorithm and the storage of its symmetric positive definite matrices."""

from typing import Protocol

from hurdlemix.arrays import Floats, Ints


class Factorization(Protocol):
    """The Cholesky factorisation `A = L L'` of a (size, size) matrix."""

    @property
    def log_diagonal(self) -> Floats:
        """`log(diag(L))`, shape (size,), in the order of `A`'s rows. Its sum is `log(det(A)) / 2`."""

    def solve_system(self, right_hand_side: Floats) -> Floats:
        """Return `inverse(A) @ right_hand_side`; both have shape (size, k)."""

    def compute_selected_inverse(self) -> Floats:
        """Return the elements of `inverse(A)` that the matrix's layout stores, shape (element_count,). Read only."""


class MatrixLayout(Protocol):
    """A sparsity pattern. A symmetric matrix with that pattern is a flat array of shape (element_count,)."""

    @property
    def element_count(self) -> int: ...

    def get_flat_indices(self, row_indices: Ints, column_indices: Ints) -> Ints:
        """Return the flat index of each (row, column) pair, broadcast together. All must be in the pattern."""

    def factorize_matrix(self, elements: Floats) -> Factorization | None:
        """Return the factorisation, or `None` if the matrix is not positive definite. May overwrite `elements`."""
