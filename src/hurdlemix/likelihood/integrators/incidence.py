"""Which outer effects each group uses: the sparsity pattern of the outer effects' posterior precision."""

import numpy as np
from scipy import sparse

from hurdlemix.arrays import Floats, Ints
from hurdlemix.errors import DataError, format_names
from hurdlemix.likelihood.blocks import Block
from hurdlemix.likelihood.submodel import SubmodelData
from hurdlemix.likelihood.workspace import EvaluationPoint, TermWorkspace, compute_predictors
from hurdlemix.linalg.block_diagonal import BlockDiagonalLayout
from hurdlemix.linalg.factorization import MatrixLayout
from hurdlemix.linalg.segments import build_summation_matrix

MAX_COMPONENT_SIZE = 8_000
_MIN_DENSE_EFFECT_COUNT = 9
_MIN_DENSE_FRACTION = 0.25  # of a block's outer effects that its largest group uses


def build_precision_layout(submodel: SubmodelData) -> BlockDiagonalLayout:
    """Return one dense block for each connected component. Effects are connected by a group, or by their prior."""
    from scipy.sparse import csgraph

    inner, effect_count = submodel.factors[0], submodel.outer_effect_count
    edges = []  # the vertices are the outer effects, then the groups
    for term in submodel.outer_terms:
        edges.append(term.list_coupled_effects())
        edges += [(indices, effect_count + inner.codes) for indices in term.build_design(slice(None))]
    sources, targets = (np.concatenate(vertices) for vertices in zip(*edges, strict=True))
    graph = sparse.coo_array((np.ones(len(sources)), (sources, targets)), (effect_count + inner.level_count,) * 2)
    labels = csgraph.connected_components(graph, directed=False)[1][:effect_count]
    if (max_size := np.bincount(labels).max()) > MAX_COMPONENT_SIZE:
        raise DataError(
            f"The random effects of {format_names(term.name for term in submodel.outer_terms)} link {max_size:,} "
            f"effects to one another, and the limit beside the factor with most levels ({inner.name!r}) is "
            f"{MAX_COMPONENT_SIZE:,}: drop a random slope or a factor, pool rare levels, or fit the parts with "
            "coupling='independent'."
        )
    return BlockDiagonalLayout.from_labels(labels)


def build_sparse_design(indices: Ints, loadings: Floats, size: int) -> sparse.csc_array:
    """Return the (size, row_count) matrix that has `loadings` at `indices`, both (outer_count, row_count)."""
    outer_count, row_count = loadings.shape
    column_pointers = np.arange(row_count + 1) * outer_count
    return sparse.csc_array((loadings.T.ravel(), indices.T.ravel(), column_pointers), shape=(size, row_count))


class GroupIncidence:
    """For each group of one block, the list of its *local* outer effects, padded to `local_count`.

    If the groups use mostly the same effects they all have one list (`is_dense`), so that sums over groups are single
    matrix products.
    """

    def __init__(self, block: Block, layout: BlockDiagonalLayout) -> None:
        self._block, self._layout, self._effect_count = block, layout, len(layout.block_indices)
        group_count = len(block.level_indices)
        pair_codes = [data.groups.segment_by_row * self._effect_count + data.outer_indices for data in block.terms]
        distinct_codes, pair_indices = np.unique(np.concatenate(pair_codes, axis=None), return_inverse=True)
        groups, effects = np.divmod(distinct_codes, self._effect_count)
        self.group_counts = np.bincount(effects, minlength=self._effect_count)  # by outer effect
        group_starts = np.searchsorted(groups, np.arange(group_count))
        local_indices = np.arange(len(distinct_codes)) - group_starts[groups]
        block_effects, dense_indices = np.unique(effects, return_inverse=True)
        self.is_dense = bool(
            len(block_effects) >= _MIN_DENSE_EFFECT_COUNT
            and local_indices.max() > _MIN_DENSE_FRACTION * len(block_effects)
            and np.ptp(layout.block_indices[block_effects]) == 0
        )
        if self.is_dense:
            local_indices, self._outer_indices = dense_indices, block_effects[np.newaxis]
            self._local_counts = np.full(group_count, len(block_effects))
        else:
            self._local_counts = np.diff(group_starts, append=len(groups))
            # Padding repeats the group's first effect, which is in the same component, and contributes zeros.
            first_effects = np.append(effects, 0)[group_starts]
            self._outer_indices = first_effects[:, np.newaxis].repeat(local_indices.max(initial=0) + 1, axis=1)
            self._outer_indices[groups, local_indices] = effects
        self.local_count = self._outer_indices.shape[1]
        by_term = np.split(local_indices[pair_indices], np.cumsum([codes.size for codes in pair_codes])[:-1])
        self._local_indices = [indices.reshape(codes.shape) for indices, codes in zip(by_term, pair_codes, strict=True)]

    def compute_predictors(self, point: EvaluationPoint) -> list[TermWorkspace]:
        """Return the block's workspaces at `point`, with their `local_indices` set."""
        workspaces = compute_predictors(self._block, point)
        for workspace, local_indices in zip(workspaces, self._local_indices, strict=True):
            workspace.local_indices = local_indices
        return workspaces

    def slice_groups(self, group_slice: slice) -> "BatchIncidence":
        """Return the lists of some groups, without the padding that none of them needs."""
        outer_indices = self._outer_indices if self.is_dense else self._outer_indices[group_slice]
        local_counts = self._local_counts[group_slice]
        outer_indices = outer_indices[:, : local_counts.max(initial=1)]
        return BatchIncidence(self._layout, self._effect_count, outer_indices, len(local_counts), self.is_dense)


class BatchIncidence:
    """The local effects of one batch's groups, with sums and gathers between rows, local effects and outer effects.

    Attributes:
        outer_indices: Their indices among all outer effects, shape (group_count, local_count).
        flat_indices: Those of their pairs in the layout, (group_count, local_count, local_count); one group if dense.
    """

    def __init__(
        self, layout: MatrixLayout, effect_count: int, outer_indices: Ints, group_count: int, is_dense: bool
    ) -> None:
        self._layout, self._effect_count, self.is_dense = layout, effect_count, is_dense
        self.local_count = outer_indices.shape[1]
        self.outer_indices = np.broadcast_to(outer_indices, (group_count, self.local_count))
        self.flat_indices = layout.get_flat_indices(outer_indices[:, :, np.newaxis], outer_indices[:, np.newaxis])

    def get_row_flat_indices(self, workspace: TermWorkspace) -> Ints:
        """Return the flat indices of the pairs within each row, shape (outer_count, outer_count, row_count)."""
        return self._layout.get_flat_indices(workspace.outer_indices[:, np.newaxis], workspace.outer_indices)

    def sum_factor_products(self, symmetric_factor: Floats, factor_pair: tuple[Floats, Floats] | None = None) -> Floats:
        """Return `F F' + A B'` like `flat_indices`, for `F` and `(A, B)` of shapes (group_count, local_count, any)."""
        if self.is_dense:
            flat_factor = self._flatten_groups(symmetric_factor)
            products = flat_factor @ flat_factor.T
            if factor_pair:
                products += self._flatten_groups(factor_pair[0]) @ self._flatten_groups(factor_pair[1]).T
            return products[np.newaxis]
        # One product of C-contiguous stacks is several times faster than two, or than any other memory order.
        group_count, _, rank = symmetric_factor.shape
        left = np.empty((group_count, rank + (factor_pair[0].shape[2] if factor_pair else 0), self.local_count))
        left[:, :rank] = symmetric_factor.swapaxes(1, 2)
        right = left.copy()
        if factor_pair:
            left[:, rank:], right[:, rank:] = (factor.swapaxes(1, 2) for factor in factor_pair)
        return left.swapaxes(1, 2) @ right

    def _flatten_groups(self, factor: Floats) -> Floats:
        return factor.swapaxes(0, 1).reshape(self.local_count, -1)

    def get_pair_indices(self, workspace: TermWorkspace) -> Ints:
        """Return each row's indices into a flattened (local_count, group_count), shape (outer_count, row_count)."""
        return workspace.local_indices * len(workspace.groups) + workspace.groups.segment_by_row

    def sum_by_local_effect(self, workspace: TermWorkspace, loadings: Floats, values: Floats) -> Floats:
        """Sum `loadings` (outer_count, row_count) times `values` (k, row_count) to (local_count, group_count, k)."""
        matrix = build_sparse_design(
            self.get_pair_indices(workspace), loadings, self.local_count * len(workspace.groups)
        )
        return (matrix @ values.T).reshape(self.local_count, len(workspace.groups), len(values))

    def sum_by_outer_effect(self, values: Floats) -> Floats:
        """Sum `values` (group_count, local_count, k) to (outer_effect_count, k)."""
        outer_indices = self.outer_indices.ravel()
        return build_summation_matrix(outer_indices, self._effect_count) @ values.reshape(len(outer_indices), -1)
