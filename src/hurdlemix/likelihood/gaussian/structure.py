"""The sparsity of a set of components: what stays fixed while the parameters change."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise

import numpy as np
from scipy import sparse

from hurdlemix.arrays import Floats, Ints
from hurdlemix.errors import DataError
from hurdlemix.latent.independent import IndependentProcess
from hurdlemix.latent.process import concatenate_groups
from hurdlemix.likelihood.gaussian.components import SparseComponent
from hurdlemix.linalg.elimination import MAX_ELEMENT_COUNT, FillLimitError
from hurdlemix.linalg.sparse import SparseFactorization, make_layout
from hurdlemix.runtime.caching import cached_property

_CHUNK_SIZE = 1024  # rows whose products of weights stay in the CPU cache


@dataclass(frozen=True)
class RowPattern:
    """The column indices of a sparse matrix that has equally many elements in each row."""

    indices: Ints  # (row_count, width)
    column_count: int

    def build_matrix(self, values: Floats | None) -> sparse.csr_array:
        """Return the matrix with `values` (row_count, width), or with ones."""
        data = np.ones(self.indices.size) if values is None else values.ravel()
        bounds = np.arange(0, self.indices.size + 1, self.indices.shape[1], dtype=np.int32)
        return sparse.csr_array((data, self.indices.ravel(), bounds), shape=(len(self.indices), self.column_count))


@dataclass(frozen=True)
class ComponentPair:
    """The elements of the posterior precision that each row adds to, between two components or within one."""

    first: int
    second: int  # at most `first`
    first_slots: Ints  # (pair_count,) columns of the first component's `node_indices`
    second_slots: Ints
    flat_indices: Ints  # (distinct_row_count, pair_count) in the layout
    labels: Ints | slice  # each row's index among the distinct rows
    element_count: int

    @cached_property
    def pattern(self) -> RowPattern:
        return RowPattern(self.flat_indices.astype(np.int32)[self.labels], self.element_count)

    def multiply_weights(self, first_weights: Floats | None, second_weights: Floats | None) -> Floats | None:
        """Return the products of interpolation weights, shape (row_count, pair_count). `None` stands for 1."""
        if first_weights is None or second_weights is None:
            return second_weights if first_weights is None else first_weights
        products = np.empty((len(first_weights), len(self.first_slots)))
        for start in range(0, len(products), _CHUNK_SIZE):
            rows = slice(start, start + _CHUNK_SIZE)
            first = first_weights[rows].take(self.first_slots, axis=1)
            np.multiply(first, second_weights[rows].take(self.second_slots, axis=1), out=products[rows])
        return products


class SparseStructure:
    """The components' nodes as one vector, with the layout of its posterior precision."""

    def __init__(self, components: Sequence[SparseComponent]) -> None:
        self.components = components
        bounds = np.cumsum([0, *(component.process.node_count for component in components)]).tolist()
        self.size, self.node_slices = bounds[-1], [slice(*pair) for pair in pairwise(bounds)]
        self.row_nodes = [component.process.locate_rows(component.rows) for component in components]
        self.prior_patterns = [component.process.precision_pattern for component in components]
        self.design_patterns = [
            RowPattern(nodes.node_indices.astype(np.int32), component.process.node_count)
            for nodes, component in zip(self.row_nodes, components, strict=True)
        ]
        indices = [nodes.node_indices + start for nodes, start in zip(self.row_nodes, bounds, strict=False)]
        representatives: Ints | slice = slice(None)
        labels: Ints | slice = slice(None)
        if any(each.shape[1] > 1 for each in indices):
            representatives, labels = find_distinct_rows(*(each[:, :1] for each in indices))
        slots = {
            (first, second): _list_slot_pairs(indices[first].shape[1], indices[second].shape[1], first == second)
            for first in range(len(components))
            for second in range(first + 1)
        }
        row_pairs = [
            (indices[first][representatives][:, first_slots], indices[second][representatives][:, second_slots])
            for (first, second), (first_slots, second_slots) in slots.items()
        ]
        prior_pairs = [
            (rows + start, columns + start) for (rows, columns), start in zip(self.prior_patterns, bounds, strict=False)
        ]
        all_pairs = [*prior_pairs, *row_pairs, *self._list_level_pairs()]
        rows, columns = (np.concatenate([pair[side].ravel() for pair in all_pairs]) for side in (0, 1))
        try:
            self.layout = make_layout(rows, columns, concatenate_groups([each.process for each in components]))
        except FillLimitError:
            raise self._make_size_error("a Cholesky factor with too many elements") from None
        self.prior_indices = [self.layout.get_flat_indices(*pair) for pair in prior_pairs]
        self.diagonal_indices = self.layout.get_flat_indices(np.arange(self.size), np.arange(self.size))
        self.pairs = [
            ComponentPair(*key, *slots[key], self.layout.get_flat_indices(*pair), labels, self.layout.element_count)
            for key, pair in zip(slots, row_pairs, strict=True)
        ]
        self._row_pairs = row_pairs

    def list_row_elements(self) -> tuple[Ints, Ints, Ints]:
        """Return the row, column and flat index of each element that the rows add to, in the lower triangle."""
        first, second = (np.concatenate([pair[side].ravel() for pair in self._row_pairs]) for side in (0, 1))
        flat_indices, selected = np.unique(self.layout.get_flat_indices(first, second), return_index=True)
        return np.maximum(first, second)[selected], np.minimum(first, second)[selected], flat_indices

    def compute_halved_inverse(self, factorization: SparseFactorization) -> Floats:
        """Return the selected inverse with its diagonal halved, so that twice a sum over one triangle is a trace."""
        inverse = factorization.compute_selected_inverse()
        inverse[self.diagonal_indices] /= 2
        return inverse

    def require_storable_pairs(self) -> None:
        """Refuse rows that are too many for every pair's `pattern` to be stored."""
        count = sum(len(pair.first_slots) for pair in self.pairs) * len(self.row_nodes[0].node_indices)
        if count > MAX_ELEMENT_COUNT:
            raise self._make_size_error(f"{count:,} products of effects within rows")

    def _list_level_pairs(self) -> list[tuple[Ints, Ints]]:
        """Pair a bar's latents within each level, whose covariance is reported even if the level has no rows."""
        bars = [
            (component.name, np.arange(nodes.start, nodes.stop))
            for component, nodes in zip(self.components, self.node_slices, strict=True)
            if isinstance(component.process, IndependentProcess)
        ]
        return [(first[1], second[1]) for first, second in combinations(bars, 2) if first[0] == second[0]]

    def _make_size_error(self, finding: str) -> DataError:
        names = ", ".join(dict.fromkeys(repr(component.name) for component in self.components))
        return DataError(
            f"The {self.size:,} latent effects of {names} need {finding}, past the limit of {MAX_ELEMENT_COUNT:,}: "
            "give matern a larger resolution=, use coupling='independent', or remove a term."
        )


def find_distinct_rows(*matrices: Ints) -> tuple[Ints, Ints]:
    """Return one index for each distinct row of `matrices` side by side, and each row's position among those."""
    stacked = np.hstack(matrices).astype(np.uint64)
    hashes = stacked @ np.random.default_rng(0).integers(2**64, size=stacked.shape[1], dtype=np.uint64)
    return np.unique(hashes, return_index=True, return_inverse=True)[1:]


def _list_slot_pairs(first_width: int, second_width: int, is_triangular: bool) -> tuple[Ints, Ints]:
    if is_triangular:
        return np.tril_indices(first_width)
    return np.divmod(np.arange(first_width * second_width), second_width)
