"""Segmented sums against dense indicator matrices and `bincount`."""

import numpy as np
import pytest

from hurdlemix.linalg.segments import SegmentIndex, build_summation_matrix, sort_by_segment


@pytest.mark.parametrize("scale", [1, 1000], ids=["direct", "matrix_product"])
@pytest.mark.parametrize("row_counts", [[3, 1, 4], [0, 2, 0, 0, 5, 0], [0, 0], [7], [0, 1] * 10])
def test_segment_sums_match_indicator_matrix(row_counts, scale):
    row_counts = scale * np.array(row_counts)
    index, indicators = SegmentIndex(np.cumsum([0, *row_counts])), np.eye(len(row_counts)).repeat(row_counts, axis=0)
    rng = np.random.default_rng(0)
    left, right = rng.normal(size=(2, len(indicators))), rng.normal(size=(3, len(indicators)))
    np.testing.assert_allclose(index.sum_rows(right), (right @ indicators).T)
    np.testing.assert_allclose(index.sum_rows(right[0]), right[0] @ indicators)
    np.testing.assert_allclose(index.sum_products(left, right), np.einsum("pn,kn,ng->pgk", left, right, indicators))
    matrices = rng.normal(size=(len(row_counts), 2, 3))
    expected_products = np.einsum("gpk,kn,ng->pn", matrices, right, indicators)
    np.testing.assert_allclose(index.multiply_rows(matrices, right), expected_products)


@pytest.mark.parametrize("seed", range(20))
def test_sliced_index_matches_bincount(seed):
    rng = np.random.default_rng(seed)
    row_counts = np.sort(rng.integers(rng.choice([5, 40]), size=6000))
    index, (first, last) = SegmentIndex(np.cumsum([0, *row_counts])), np.sort(rng.choice(6001, 2, replace=False))
    start, stop = index.bounds[[first, last]].tolist()
    start += seed % 2 * (stop - start) // 3  # inside a segment
    sliced = index.slice_rows(slice(first, last), start, stop)
    codes, values = np.arange(6000).repeat(row_counts)[start:stop] - first, rng.normal(size=(40, stop - start))
    assert sliced.broadcast_to_rows(np.arange(last - first)).tolist() == codes.tolist()
    np.testing.assert_allclose(sliced.sum_rows(values)[:, 3], np.bincount(codes, values[3], last - first), atol=1e-12)
    expected_products = np.bincount(codes, values[1] * values[3], last - first)
    np.testing.assert_allclose(sliced.sum_products(values[:2], values)[1, :, 3], expected_products, atol=1e-12)


def test_sort_is_stable_and_keeps_empty_segments():
    permutation, bounds = sort_by_segment(np.array([3, 1, 3, 1, 1]), 5)
    assert (permutation.tolist(), bounds.tolist()) == ([1, 3, 4, 0, 2], [0, 0, 3, 3, 5, 5])


def test_summation_matrix_accepts_unsorted_codes():
    assert (build_summation_matrix(np.array([2, 0, 2]), 4) @ np.array([1.0, 10.0, 100.0])).tolist() == [10, 0, 101, 0]
