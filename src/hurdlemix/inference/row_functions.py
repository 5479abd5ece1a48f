"""Evaluates a costly, smooth function of one predictor on many rows, by interpolation where that saves work."""

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np
from numpy.polynomial import polynomial

from hurdlemix.arrays import Floats
from hurdlemix.inference.quadrature import RowSelection, split_into_chunks

# Lagrange interpolation through 6 points at this step has a relative error near 1e-10 at the length scales of
# `quadrature`, far below that of its rules.
_STEP = 1 / 32
_STENCIL = np.arange(-2, 4, dtype=np.int32)
_LAGRANGE_COEFFICIENTS = np.linalg.inv(polynomial.polyvander(_STENCIL, len(_STENCIL) - 1))
_MIN_ROWS_PER_POINT = 4


class RowFunction:
    """A function of each row's `x`, tabulated on a grid if all rows agree in everything else that it reads.

    Args:
        function: Takes some rows and a value of x for each. The last axis of its result is theirs.
        x: (row_count,)
        other_inputs: The other arrays that `function` reads at its rows.
        node_count: How many values `function` computes for each row, which bounds the size of a chunk.
    """

    def __init__(
        self,
        function: Callable[[RowSelection, Floats], Floats],
        x: Floats,
        other_inputs: Iterable[Floats],
        node_count: int,
    ) -> None:
        self._function, self._x, self._node_count = function, x, node_count
        max_point_count = len(x) / _MIN_ROWS_PER_POINT - len(_STENCIL)
        self.is_tabulated = (
            node_count > len(_STENCIL)
            and max_point_count > 0
            and bool(np.ptp(x) / _STEP < max_point_count)  # false if any x is infinite or NaN
            and all(np.ptp(array) == 0 for array in other_inputs)
        )
        self.cost_per_row = 1 if self.is_tabulated else node_count

    def __call__(self, rows: RowSelection) -> Floats:
        if not self.is_tabulated:
            return self._function(rows, self._x[rows])
        from scipy import sparse

        table, weights, columns = self._table[1], self._stencils[0][rows], self._stencils[1][rows]
        row_starts = np.arange(0, weights.size + 1, len(_STENCIL), dtype=np.int32)
        matrix = sparse.csr_array((weights.ravel(), columns.ravel(), row_starts), (len(weights), len(table)))
        return np.moveaxis((matrix @ table.reshape(len(table), -1)).reshape(-1, *table.shape[1:]), 0, -1)

    @cached_property
    def _stencils(self) -> tuple[Floats, np.ndarray]:
        """Each row's interpolation weights, and their indices in the table: (row_count, stencil_size)."""
        positions = self._x / _STEP
        indices = np.floor(positions)
        weights = polynomial.polyvander(positions - indices, len(_STENCIL) - 1) @ _LAGRANGE_COEFFICIENTS
        return weights, (indices - self._table[0]).astype(np.int32)[:, np.newaxis] + _STENCIL

    @cached_property
    def _table(self) -> tuple[float, Floats]:
        """The index of the first grid point, and the function's values with the grid as their first axis."""
        indices = np.arange(self._x.min() // _STEP + _STENCIL[0], self._x.max() // _STEP + _STENCIL[-1] + 1)
        chunks = (indices[chunk] * _STEP for chunk in split_into_chunks(None, len(indices), self._node_count))
        values = np.concatenate([self._function(slice(len(points)), points) for points in chunks], axis=-1)
        return indices[0], np.ascontiguousarray(np.moveaxis(values, -1, 0))
