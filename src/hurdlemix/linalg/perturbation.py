"""The inverse and determinant of a matrix near a factorised one, where small diagonal sub-blocks dominate both.

With `S` the inverse of the reference `H`, and `B` the sub-blocks of `S`, the inverse of `H + D` is approximated as `S`
with sub-blocks `inverse(inverse(B) + subblocks(D))`. That takes O(size^2) operations instead of O(size^3), and is exact
if all other elements are zero. Otherwise its error is the sub-blocks' relative change times the *coupling*, the mean of
`diag(B subblocks(H)) - 1`.
"""

from collections.abc import Sequence

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.linalg.block_diagonal import BlockDiagonalLayout
from hurdlemix.linalg.factorization import Factorization


class SubblockLayout:
    """Sub-blocks that cover `layout`'s diagonal. Each item of `members` has row indices, shape (count, size)."""

    def __init__(self, layout: BlockDiagonalLayout, members: Sequence[Ints]) -> None:
        self.layout, self.members = layout, members
        self.flat_indices = [layout.get_flat_indices(rows[:, :, np.newaxis], rows[:, np.newaxis]) for rows in members]

    def get_subblocks(self, elements: Floats) -> list[Floats]:
        """Return copies, one (count, size, size) array for each item of `members`."""
        return [elements[indices] for indices in self.flat_indices]


class ReferenceInverse:
    """The inverse of a matrix whose subblocks are `subblocks`.

    Attributes:
        coupling: The largest coupling of any item of `layout.members`.
    """

    def __init__(self, layout: SubblockLayout, subblocks: list[Floats], factorization: Factorization) -> None:
        self.layout, self.subblocks, self.log_diagonal = layout, subblocks, factorization.log_diagonal
        self.inverse = factorization.compute_selected_inverse()
        self.inverse_subblocks = layout.get_subblocks(self.inverse)
        self.coupling = max(
            float(np.vdot(left, right)) / rows.size - 1
            for left, right, rows in zip(subblocks, self.inverse_subblocks, layout.members, strict=True)
        )


class PerturbedFactorization:
    """An approximate `Factorization` of `elements`, which it keeps unchanged.

    Attributes:
        relative_change: The largest element of `B subblocks(D)`.
    """

    def __init__(self, reference: ReferenceInverse, elements: Floats) -> None:
        self.reference, self.elements = reference, elements
        self._inverse: Floats | None = None
        subblocks = zip(
            reference.inverse_subblocks, reference.layout.get_subblocks(elements), reference.subblocks, strict=True
        )
        self._changes = [inverse @ (new - old) for inverse, new, old in subblocks]
        self.relative_change = max(float(np.abs(changes).max()) for changes in self._changes)

    @property
    def log_diagonal(self) -> Floats:
        """Its sum over a block is exact to first order in `D`, and to all orders within the sub-blocks."""
        reference, layout = self.reference, self.reference.layout.layout
        log_diagonal = reference.log_diagonal.copy()
        for rows, inverses, blocks in zip(
            layout.block_members, layout.get_blocks(reference.inverse), layout.get_blocks(self.elements), strict=True
        ):
            log_diagonal[rows] += (np.einsum("gij,gij->gi", inverses, blocks) - 1) / 2
        for rows, changes in zip(reference.layout.members, self._changes, strict=True):
            log_determinants = np.linalg.slogdet(np.eye(rows.shape[1]) + changes)[1]
            log_diagonal[rows[:, 0]] += (log_determinants - np.einsum("gii->g", changes)) / 2
        return log_diagonal

    def solve_system(self, right_hand_side: Floats) -> Floats:
        """Take one step of iterative refinement, so that the error is of second order in `D`."""
        multiply_matrix, inverse = self.reference.layout.layout.multiply_matrix, self.reference.inverse
        solution = multiply_matrix(inverse, right_hand_side)
        return solution + multiply_matrix(inverse, right_hand_side - multiply_matrix(self.elements, solution))

    def compute_selected_inverse(self) -> Floats:
        if self._inverse is None:
            reference, self._inverse = self.reference, self.reference.inverse.copy()
            for indices, changes, subblocks in zip(
                reference.layout.flat_indices, self._changes, reference.inverse_subblocks, strict=True
            ):
                self._inverse[indices] = np.linalg.solve(np.eye(changes.shape[1]) + changes, subblocks)
        return self._inverse
