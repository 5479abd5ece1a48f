"""Partitioning rows into blocks, and selecting the subsample on which the optimisation of a large table starts."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from hurdlemix.arrays import GOLDEN_RATIO_CONJUGATE, Flags, Ints
from hurdlemix.linalg.segments import sort_by_segment

MIN_SAMPLED_GROUP_COUNT = 100  # fewer groups estimate their variance too poorly to be subsampled

# Block sizes are fixed, so that results do not depend on the number of cores.
_BLOCK_ROW_COUNT = 1 << 15
_MAX_BLOCK_ROW_COUNT = 1 << 17
_MAX_BLOCK_ELEMENT_COUNT = 3 << 19
_MIN_PARALLEL_ROW_COUNT = 2000
_MIN_PARALLEL_COST = 40_000


@dataclass(frozen=True)
class BlockIndices:
    """The levels and rows assigned to one block."""

    level_indices: Ints  # (group_count,)
    row_indices: Ints  # (row_count,), sorted by group
    group_bounds: Ints  # (group_count + 1,) offsets into `row_indices`
    is_sampled: bool = False


def partition_rows(row_count: int) -> list[BlockIndices]:
    """Return the blocks of a table with no grouping factor. Each block is one group of consecutive rows."""
    block_count = _compute_block_count(row_count, _BLOCK_ROW_COUNT, _benefits_from_threads(row_count, 0))
    sample_mask = _select_sample(block_count, block_count)
    return [
        BlockIndices(
            np.zeros(1, dtype=np.intp), np.arange(start, stop), np.array([0, stop - start]), sample_mask.item(index)
        )
        for index, (start, stop) in enumerate(pairwise(np.arange(block_count + 1) * row_count // block_count))
    ]


def partition_groups(
    codes: Ints,
    level_count: int,
    latent_counts: list[int],
    column_count: int,
    positive_mask: Flags,
    row_mask: Flags | None,
) -> list[BlockIndices]:
    """Return blocks of whole groups.

    Args:
        codes: Each row's level of the inner factor, shape (row_count,).
        level_count: The number of levels of the inner factor.
        latent_counts: The number of latents of each factor, the inner factor first.
        column_count: The number of parameters that multiply a column.
        positive_mask: The rows with a positive response.
        row_mask: The rows that the submodel uses; `None` for all.
    """
    is_single_factor, latent_count = len(latent_counts) == 1, sum(latent_counts)
    # With many nodes a row, a subsample repays its cost on a smaller table.
    relative_row_cost = {1: 1, 2: 5}.get(latent_count if is_single_factor else 1, 8)
    base_size = min(max(_BLOCK_ROW_COUNT // relative_row_cost, len(codes) // 16), _BLOCK_ROW_COUNT)
    is_parallel = _benefits_from_threads(len(codes), latent_count)
    base_block_count = _compute_block_count(len(codes), base_size, is_parallel)
    if is_single_factor and (
        base_block_count == 1 or (base_block_count == 2 and not is_parallel and len(codes) < _BLOCK_ROW_COUNT)
    ):
        return [BlockIndices(np.arange(level_count), *sort_by_segment(codes, level_count))]

    used_indices = None if row_mask is None else row_mask.nonzero()[0]
    if used_indices is not None:
        codes, positive_mask = codes[used_indices], positive_mask[used_indices]
    levels = _sort_levels_by_size(codes, level_count, positive_mask)
    # Sampling the sorted levels stratifies by group size and by fraction of zeros.
    sample_mask = _select_sample(level_count, base_block_count if is_single_factor else 1)
    levels = np.concatenate([levels[~sample_mask], levels[sample_mask]])
    sample_start = level_count - int(np.count_nonzero(sample_mask))
    ranks = np.empty(level_count, dtype=np.intp)
    ranks[levels] = np.arange(level_count)
    row_indices, bounds = sort_by_segment(codes, level_count, ranks)
    row_indices = row_indices if used_indices is None else used_indices[row_indices]

    block_size = base_size
    if is_single_factor:  # longer arrays mean less contention for the GIL
        max_size = min(_MAX_BLOCK_ROW_COUNT, _MAX_BLOCK_ELEMENT_COUNT // column_count)
        block_size = max(base_size, min(len(codes) // 6, max_size))
    cumulative_cost = bounds + np.arange(level_count + 1)  # a group costs about as much as a row
    edges = {0, sample_start, level_count}
    for start, stop in pairwise(sorted(edges)):
        row_count = bounds.item(stop) - bounds.item(start)
        is_parallel = sample_start < level_count or _benefits_from_threads(row_count, latent_count)
        block_count = _compute_block_count(row_count, block_size, is_parallel)
        cost_quantiles = np.linspace(cumulative_cost[start], cumulative_cost[stop], block_count + 1)[1:-1]
        edges.update(cumulative_cost.searchsorted(cost_quantiles).tolist())
    if not is_single_factor:  # `GroupIncidence` pads a block's groups to the size of its largest
        sizes = np.diff(bounds)
        edges.update(sizes.searchsorted(max(sizes[level_count // 2], 8) * 3 ** np.arange(1, 12)).tolist())
    return [
        BlockIndices(
            levels[start:stop],
            row_indices[bounds[start] : bounds[stop]],
            bounds[start : stop + 1] - bounds[start],
            start >= sample_start,
        )
        for start, stop in pairwise(sorted(edges))
    ]


def _sort_levels_by_size(codes: Ints, level_count: int, positive_mask: Flags) -> Ints:
    """Return the levels by row count, then positive count: groups of equal size are summed as a dense array."""
    zero_counts, positive_counts = np.bincount(2 * codes + positive_mask, minlength=2 * level_count).reshape(-1, 2).T
    sort_keys = (zero_counts + positive_counts) * (positive_counts.max() + 1) + positive_counts
    return sort_keys.astype(np.min_scalar_type(sort_keys.max())).argsort(kind="stable")  # radix sort up to 16 bits


def _benefits_from_threads(row_count: int, latent_count: int) -> bool:
    return row_count > _MIN_PARALLEL_ROW_COUNT and row_count * 4**latent_count // 4 > _MIN_PARALLEL_COST


def _compute_block_count(row_count: int, block_size: int, is_parallel: bool) -> int:
    """Return 1 or an even number, so that two threads finish together."""
    block_count = max(-(-row_count // block_size), 2 if is_parallel else 1)
    return block_count + block_count % 2 if block_count > 1 else 1


def _select_sample(item_count: int, block_count: int) -> Flags:
    """Return the subsample of items that fill `block_count` blocks: one to four blocks, or 1/32 of a huge table."""
    if block_count < 4 or item_count < MIN_SAMPLED_GROUP_COUNT:
        return np.zeros(item_count, dtype=bool)
    return select_low_discrepancy_sample(item_count, 1 / min(max(block_count // 4, min(block_count // 2, 8), 4), 32))


def select_low_discrepancy_sample(item_count: int, fraction: float) -> Flags:
    """Return a mask of `fraction` of the items from the golden-ratio sequence, which aliases with no period."""
    sequence = 0.5 + GOLDEN_RATIO_CONJUGATE * np.arange(item_count)
    return sequence - np.floor(sequence) < fraction
