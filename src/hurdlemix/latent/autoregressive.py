"""First-order Markov processes in time: the AR(1), and the Ornstein-Uhlenbeck process.

With correlation phi_i between node i and the next node of its series, the precision is tridiagonal: the pair adds
phi_i^2 / (1 - phi_i^2) to both diagonal elements of the identity, and -phi_i / (1 - phi_i^2) between them.
"""

from abc import abstractmethod
from copy import copy

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design import StructuredRows
from hurdlemix.latent.process import MAX_RHO, RANGE_MARGIN, LatentProcess, ProcessParameter, ProcessPrior, RowNodes
from hurdlemix.linalg.tridiagonal import TridiagonalLayout

_START_CORRELATION = 0.5  # across the median gap
_MIN_RELATIVE_GAP = 1e-7  # of the median gap; bounds the precision between nearly equal times


class MarkovProcess(LatentProcess):
    """Independent stationary series, with one node for each distinct pair of series and time."""

    def __init__(self, nodes: StructuredRows) -> None:
        self._set_nodes(np.unique(_make_keys(nodes)))
        gaps = self._distinct_gaps[self._gap_indices[self._linked_indices]]
        self._median_gap = float(np.median(gaps)) if len(gaps) else 1.0
        spans = np.bincount(self._keys.real[self._linked_indices].astype(np.intp), gaps)
        self._max_span = float(spans.max(initial=self._median_gap))

    @abstractmethod
    def _compute_correlations(self, parameter: float, gaps: Floats) -> tuple[Floats, Floats, Floats]:
        """Return phi, 1 - phi^2, and the derivative of phi in the parameter, each with the shape of `gaps`."""

    @property
    def node_count(self) -> int:
        return len(self._keys)

    @property
    def precision_pattern(self) -> tuple[Ints, Ints]:
        diagonal = np.arange(self.node_count)
        return np.append(diagonal, self._linked_indices + 1), np.append(diagonal, self._linked_indices)

    def build_prior(self, parameters: Floats) -> ProcessPrior:
        phi, innovation_variance, slope = self._compute_correlations(float(parameters[0]), self._distinct_gaps)
        # One column for each distinct gap, and a last column of zeros for the end of a series.
        table = np.zeros((4, len(phi) + 1))
        table[0, :-1], table[1, :-1] = phi**2 / innovation_variance, 2 * phi * slope / innovation_variance**2
        table[2, :-1], table[3, :-1] = -phi / innovation_variance, -(1 + phi**2) * slope / innovation_variance**2
        size = self.node_count
        by_node = table.take(self._gap_indices, axis=1)
        elements = np.empty((2, size + len(self._linked_indices)))
        elements[:, :size] = by_node[:2]
        elements[:, 1:size] += by_node[:2, :-1]
        elements[0, :size] += 1
        elements[:, size:] = by_node[2:].take(self._linked_indices, axis=1)

        def multiply_covariance(vectors: Floats) -> Floats:
            # An extra independent node satisfies the layout's minimum size.
            bands = np.concatenate([elements[0, :size], [1.0], by_node[2]])
            factorization = TridiagonalLayout(size + 1).factorize_matrix(bands)
            assert factorization is not None
            return factorization.solve_system(np.pad(vectors, [(0, 1), (0, 0)]))[:-1]

        return ProcessPrior(
            precision=elements[0],
            precision_derivatives=elements[1:],
            log_determinant=float(-self._gap_counts @ np.log(innovation_variance)),
            log_determinant_gradient=np.array([self._gap_counts @ (2 * phi * slope / innovation_variance)]),
            multiply_covariance=multiply_covariance,
        )

    def locate_rows(self, rows: StructuredRows) -> RowNodes:
        return RowNodes(self._keys.searchsorted(_make_keys(rows))[:, np.newaxis])

    def extend_nodes(self, rows: StructuredRows, parameters: Floats) -> tuple[LatentProcess, Ints]:
        extended = copy(self)
        extended._set_nodes(np.union1d(self._keys, _make_keys(rows)))
        return extended, extended._keys.searchsorted(self._keys)

    def _set_nodes(self, keys: np.ndarray) -> None:
        self._keys = keys
        differences = np.diff(keys)
        self._linked_indices = np.flatnonzero(differences.real == 0)  # the nodes that have a successor
        self._distinct_gaps, gap_indices, self._gap_counts = np.unique(
            differences.imag[self._linked_indices], return_inverse=True, return_counts=True
        )
        self._gap_indices = np.full(len(keys), len(self._distinct_gaps))
        self._gap_indices[self._linked_indices] = gap_indices


class AutoregressiveProcess(MarkovProcess):
    """The correlation across a whole number of steps is rho^steps."""

    @property
    def parameters(self) -> tuple[ProcessParameter, ...]:
        # The bound applies across the median gap, so that sparse sampling of a fine step does not lower it.
        start, bound = np.array([_START_CORRELATION, MAX_RHO]) ** (1 / self._median_gap)
        return (ProcessParameter("rho", float(start), -float(bound), float(bound)),)

    def _compute_correlations(self, parameter: float, gaps: Floats) -> tuple[Floats, Floats, Floats]:
        phi = parameter**gaps
        return phi, (1 - phi) * (1 + phi), gaps * parameter ** (gaps - 1)


class OrnsteinUhlenbeckProcess(MarkovProcess):
    """The correlation across a gap is exp(-gap / range)."""

    @property
    def parameters(self) -> tuple[ProcessParameter, ...]:
        start = np.sqrt(self._median_gap * self._max_span / 2)
        bounds = self._median_gap / RANGE_MARGIN, self._max_span * RANGE_MARGIN
        return (ProcessParameter("range", float(start), *bounds, self._median_gap / 4),)

    def _compute_correlations(self, parameter: float, gaps: Floats) -> tuple[Floats, Floats, Floats]:
        scaled_gaps = np.maximum(gaps, _MIN_RELATIVE_GAP * self._median_gap) / parameter
        phi = np.exp(-scaled_gaps)
        return phi, -np.expm1(-2 * scaled_gaps), phi * scaled_gaps / parameter


def _make_keys(rows: StructuredRows) -> np.ndarray:
    """Return complex numbers, which NumPy sorts by real part (the series) and then imaginary part (the time)."""
    return rows.codes + 1j * rows.coordinates[:, 0]
