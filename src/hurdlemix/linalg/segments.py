"""Segmented sums and broadcasts over rows that are sorted by segment."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from hurdlemix.arrays import Floats, Ints, split_rows
from hurdlemix.runtime.caching import cached_property

# Below both limits, `reduceat` is faster than setting up a matrix product.
_MAX_DIRECT_ROW_COUNT = 4096
_MAX_DIRECT_TERM_COUNT = 150_000
_SEGMENT_COST_IN_ROWS = 16  # the overhead of one segment in `reduceat`
_MAX_RUN_COUNT, _MIN_RUN_ROW_COUNT = 16, 150  # more runs are worth a loop only if they average this many rows
_MIN_LONG_SEGMENT_ROW_COUNT = 64  # on segments that average this, `reduceat` sums faster than any matrix product


class _UniformRun(NamedTuple):
    """Consecutive segments of equal length, whose rows reshape to a dense array."""

    segment_slice: slice
    row_slice: slice
    ones: Floats  # (segment_length,)

    def reshape_rows(self, array: Floats) -> Floats:
        """Return a view of (..., row_count) as (..., segment_count, segment_length)."""
        segment_count = self.segment_slice.stop - self.segment_slice.start
        return array[..., self.row_slice].reshape(*array.shape[:-1], segment_count, len(self.ones))


class SegmentIndex:
    """Segment `i` is the rows `bounds[i]:bounds[i + 1]`, and may be empty."""

    def __init__(self, bounds: Ints) -> None:
        self.bounds = bounds
        self._segment_count, self._row_count = len(bounds) - 1, bounds.item(-1)

    def __len__(self) -> int:
        return self._segment_count

    @cached_property
    def row_counts(self) -> Ints:
        return self.bounds[1:] - self.bounds[:-1]

    @cached_property
    def segment_by_row(self) -> Ints:
        return np.arange(len(self)).repeat(self.row_counts)

    def allocate_caches(self) -> "SegmentIndex":
        """Build the large cached arrays now, so that they are on the calling thread's heap, and return `self`."""
        if self._row_count >= _MAX_DIRECT_ROW_COUNT and len(self) > 1:
            _ = self.segment_by_row, self._runs or self._summation_matrix
        return self

    def slice_rows(self, segment_slice: slice, start: int, stop: int) -> "SegmentIndex":
        """Return the index of the segments in `segment_slice`, restricted to the rows `start:stop`."""
        bounds = self.bounds[segment_slice.start : segment_slice.stop + 1]
        if (start, stop) != (bounds.item(0), bounds.item(-1)):
            return SegmentIndex(bounds.clip(start, stop) - start)
        # Deriving the caches saves array operations, each of which may wait for the GIL.
        sliced = SegmentIndex(bounds - start)
        sliced.segment_by_row = self.segment_by_row[start:stop] - segment_slice.start
        if self._runs is not None:
            sliced._runs = [
                _UniformRun(
                    _intersect_slice(run.segment_slice, segment_slice.start, segment_slice.stop),
                    _intersect_slice(run.row_slice, start, stop),
                    run.ones,
                )
                for run in self._runs
                if run.segment_slice.start < segment_slice.stop and segment_slice.start < run.segment_slice.stop
            ]
        return sliced

    def broadcast_to_rows(self, array: NDArray[Any]) -> NDArray[Any]:
        """Map (..., segment_count) to (..., row_count)."""
        return array.take(self.segment_by_row, axis=-1, mode="wrap")  # unlike `repeat`, this releases the GIL

    def sum_rows(self, array: Floats) -> Floats:
        """Map (k, row_count) to the segments' sums, (segment_count, k). The `k` axis may be absent."""
        if self._prefers_direct_sum(array.size) or self._row_count >= _MIN_LONG_SEGMENT_ROW_COUNT * len(self):
            return self._sum_directly(array).T
        if self._runs is None:
            return self._summation_matrix @ array.T
        sums = np.empty((*array.shape[:-1], len(self)))
        for run in self._runs:
            np.matmul(run.reshape_rows(array), run.ones, out=sums[..., run.segment_slice])
        return sums.T

    def sum_products(self, left: Floats, right: Floats) -> Floats:
        """Map (p, row_count) and (k, row_count) to the segments' sums of products, (p, segment_count, k)."""
        if self._prefers_direct_sum(len(left) * right.size):
            return self._sum_directly(left[:, np.newaxis] * right).swapaxes(1, 2)
        if self._runs is None:
            return (self._build_sparse_matrix(left) @ right.T).reshape(len(left), len(self), len(right))
        sums = np.empty((len(left), len(self), len(right)))
        for run in self._runs:
            np.matmul(
                run.reshape_rows(left).swapaxes(0, 1),
                run.reshape_rows(right).transpose(1, 2, 0),
                out=sums[:, run.segment_slice].swapaxes(0, 1),
            )
        return sums

    def multiply_rows(self, matrices: Floats, array: Floats) -> Floats:
        """Map (segment_count, p, k) and (k, row_count) to each row times its segment's matrix, (p, row_count)."""
        if self._runs is None:
            return np.einsum("pkn,kn->pn", self.broadcast_to_rows(matrices.transpose(1, 2, 0)), array)
        products = np.empty((matrices.shape[1], self._row_count))
        for run in self._runs:
            np.matmul(
                matrices[run.segment_slice],
                run.reshape_rows(array).swapaxes(0, 1),
                out=run.reshape_rows(products).swapaxes(0, 1),
            )
        return products

    def _prefers_direct_sum(self, term_count: int) -> bool:
        row_count = self._row_count
        cost = term_count * (row_count + _SEGMENT_COST_IN_ROWS * len(self))
        return row_count < _MAX_DIRECT_ROW_COUNT and cost < _MAX_DIRECT_TERM_COUNT * row_count

    @cached_property
    def _runs(self) -> list[_UniformRun] | None:
        """The runs of equal length, or `None` if they are many and short."""
        run_starts = (self.row_counts[1:] != self.row_counts[:-1]).nonzero()[0] + 1
        if len(run_starts) >= max(_MAX_RUN_COUNT, self._row_count / _MIN_RUN_ROW_COUNT):
            return None
        return [
            _UniformRun(
                slice(start, stop),
                slice(self.bounds.item(start), self.bounds.item(stop)),
                np.ones(self.row_counts.item(start)),
            )
            for start, stop in pairwise([0, *run_starts.tolist(), len(self)])
        ]

    def _sum_directly(self, array: Floats) -> Floats:
        nonempty_indices, starts = self._nonempty_segments
        sums = np.add.reduceat(array, starts, axis=-1)
        if len(nonempty_indices) == len(self):
            return sums
        padded_sums = np.zeros((*array.shape[:-1], len(self)))
        padded_sums[..., nonempty_indices] = sums
        return padded_sums

    @cached_property
    def _nonempty_segments(self) -> tuple[Ints, Ints]:
        """Their indices and first rows. `reduceat` would give an empty segment the next segment's first element."""
        (indices,) = self.row_counts.nonzero()
        return indices, self.bounds[indices]

    @cached_property
    def _summation_matrix(self) -> sparse.csr_array:
        return self._build_sparse_matrix(np.ones((1, self._row_count)))

    def _build_sparse_matrix(self, weights: Floats) -> sparse.csr_array:
        """Return the (p * segment_count, row_count) matrix that sums each segment with `weights` (p, row_count)."""
        weight_count, row_count = weights.shape
        row_pointers = np.full(weight_count * len(self) + 1, weight_count * row_count, dtype=np.int32)
        row_pointers[:-1] = (self.bounds[:-1] + row_count * np.arange(weight_count)[:, np.newaxis]).ravel()
        indices = np.arange(row_count, dtype=np.int32)[np.newaxis].repeat(weight_count, axis=0).ravel()
        return sparse.csr_array((weights.ravel(), indices, row_pointers), shape=(weight_count * len(self), row_count))


def _intersect_slice(original: slice, start: int, stop: int) -> slice:
    """Return the intersection of `original` with `start:stop`, relative to `start`."""
    return slice(max(original.start, start) - start, min(original.stop, stop) - start)


def sort_by_segment(codes: Ints, segment_count: int, ranks: Ints | None = None) -> tuple[Ints, Ints]:
    """Return the stable permutation that sorts `codes` (row_count,), and the segment bounds (segment_count + 1,).

    If given, `ranks` (segment_count,) is the segment of each code.
    """
    shift = len(codes).bit_length()
    sort_keys = np.left_shift(codes if ranks is None else ranks, shift, dtype=np.int64)
    sort_keys = sort_keys if ranks is None else sort_keys[codes]
    for rows in split_rows(len(codes), 1):
        sort_keys[rows] |= np.arange(*rows.indices(len(codes)))
    sort_keys.sort()  # several times as fast as a stable `argsort`
    bounds = sort_keys.searchsorted(np.arange(segment_count + 1) << shift)
    sort_keys &= (1 << shift) - 1
    return sort_keys, bounds


def build_summation_matrix(codes: Ints, segment_count: int) -> sparse.csc_array:
    """Return the (segment_count, row_count) indicator matrix of `codes`, which need not be sorted."""
    row_count = len(codes)
    return sparse.csc_array((np.ones(row_count), codes, np.arange(row_count + 1)), shape=(segment_count, row_count))
