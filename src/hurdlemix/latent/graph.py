"""The conditional autoregression of Leroux, Lei and Breslow (2000) on a neighbour graph.

With adjacency W and degrees D, let R = rho (D - W) + (1 - rho) I. The precision is c R, where c is the mean diagonal
of inverse(R), so the regions' variances average 1.
"""

from copy import copy

import numpy as np
from scipy import sparse

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design import StructuredRows
from hurdlemix.latent.process import MAX_RHO, LatentProcess, ProcessParameter, ProcessPrior, RowNodes
from hurdlemix.linalg.finite_differences import compute_derivative
from hurdlemix.linalg.sparse import SparseFactorization, make_layout

_DIFFERENCE_STEP = 1e-4  # for the derivative of c, relative to the distance from rho to the nearest pole of c


class GraphProcess(LatentProcess):
    """One node for each region of the graph. A code beyond the graph is an independent node with variance 1."""

    def __init__(self, adjacency: sparse.csr_array) -> None:
        edges, regions = sparse.tril(adjacency, k=-1).tocoo(), np.arange(adjacency.shape[0])
        degrees = np.asarray(adjacency.sum(axis=1)).ravel()
        self._region_count, self._extra_codes = len(regions), np.zeros(0, dtype=np.intp)
        self._pattern = np.append(regions, edges.row), np.append(regions, edges.col)
        self._slopes = np.append(degrees - 1, -edges.data)  # R = I + rho * slopes, on the pattern
        self._max_eigenvalue = 2 * degrees.max()  # an upper bound, for D - W
        self._layout = make_layout(*self._pattern, regions)
        self._flat_indices = self._layout.get_flat_indices(*self._pattern)

    @property
    def node_count(self) -> int:
        return self._region_count + len(self._extra_codes)

    @property
    def parameters(self) -> tuple[ProcessParameter, ...]:
        return (ProcessParameter("rho", 0.5, 0.0, MAX_RHO),)

    @property
    def precision_pattern(self) -> tuple[Ints, Ints]:
        extra_nodes = np.arange(self._region_count, self.node_count)
        return np.append(self._pattern[0], extra_nodes), np.append(self._pattern[1], extra_nodes)

    def build_prior(self, parameters: Floats) -> ProcessPrior:
        rho, size, extra_count = float(parameters[0]), self._region_count, len(self._extra_codes)
        elements, factorization, inverse = self._invert_structure(rho)
        scale = inverse[:size].mean()
        # The exact derivative needs the whole inverse, so it is a central difference of the selected inverse.
        step = _DIFFERENCE_STEP * min(1 - rho, rho + 1 / self._max_eigenvalue)
        scale_slope = compute_derivative(lambda shift: self._invert_structure(rho + shift)[2][:size].mean(), step)
        trace = 2 * inverse @ self._slopes - inverse[:size] @ self._slopes[:size]
        return ProcessPrior(
            precision=np.append(scale * elements, np.ones(extra_count)),
            precision_derivatives=np.append(scale_slope * elements + scale * self._slopes, np.zeros(extra_count))[None],
            log_determinant=float(size * np.log(scale) + 2 * factorization.log_diagonal.sum()),
            log_determinant_gradient=np.array([size * scale_slope / scale + trace]),
            multiply_covariance=lambda v: np.vstack([factorization.solve_system(v[:size]) / scale, v[size:]]),
        )

    def locate_rows(self, rows: StructuredRows) -> RowNodes:
        indices = np.minimum(rows.codes, self._region_count) + self._extra_codes.searchsorted(rows.codes)
        return RowNodes(indices[:, np.newaxis])

    def extend_nodes(self, rows: StructuredRows, parameters: Floats) -> tuple[LatentProcess, Ints]:
        extended = copy(self)
        extended._extra_codes = np.union1d(self._extra_codes, rows.codes[rows.codes >= self._region_count])
        extra_indices = self._region_count + extended._extra_codes.searchsorted(self._extra_codes)
        return extended, np.append(np.arange(self._region_count), extra_indices)

    def _invert_structure(self, rho: float) -> tuple[Floats, SparseFactorization, Floats]:
        """Return R on the pattern, its factorisation, and inverse(R) on the pattern."""
        elements = rho * self._slopes
        elements[: self._region_count] += 1
        storage = np.zeros(self._layout.element_count)
        storage[self._flat_indices] = elements
        factorization = self._layout.factorize_matrix(storage)
        assert factorization is not None
        return elements, factorization, factorization.compute_selected_inverse()[self._flat_indices]
