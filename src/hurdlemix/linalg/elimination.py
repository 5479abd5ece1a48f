"""Symbolic sparse Cholesky factorisation by multiple minimum-degree elimination (Liu 1985).

Each stage eliminates supernodes that are not adjacent, so their numerical work can be vectorised. On a path this is
cyclic reduction, and the number of stages is logarithmic in its length.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from hurdlemix.arrays import Ints

# A stage takes supernodes whose degree is at most `_DEGREE_RATIO * min_degree + _DEGREE_SLACK`.
_DEGREE_RATIO, _DEGREE_SLACK = 1.25, 12
_DENSE_FRACTION = 0.7  # the remaining matrix is one dense block once every row is this full
MAX_ELEMENT_COUNT = 120_000_000  # of the fronts; about 3 GB with their indices and the selected inverse


class FillLimitError(Exception):
    """The factorisation would exceed `MAX_ELEMENT_COUNT`."""


@dataclass(frozen=True)
class FrontBatch:
    """Supernodes of one stage that have equal sizes, with the later nodes that are adjacent to them after fill-in."""

    pivots: Ints  # (front_count, pivot_count)
    borders: Ints  # (front_count, border_count)


def eliminate_nodes(row_indices: Ints, column_indices: Ints, groups: Ints) -> list[FrontBatch]:
    """Return the fronts in elimination order.

    Args:
        row_indices: With `column_indices`, the pattern's elements, in either triangle.
        column_indices: The same shape.
        groups: (size,) labels 0, 1, ... of the initial supernodes.

    Raises:
        FillLimitError: Before any large allocation.
    """
    members = _make_indicator(groups)
    graph = _make_graph(groups[row_indices], groups[column_indices], members.shape[0])
    rng, element_count = np.random.default_rng(0), 0.0
    batches: list[FrontBatch] = []
    while members.shape[0]:
        graph, members = _merge_supernodes(graph, members, rng)
        sizes = np.diff(members.indptr)
        front_sizes = graph @ sizes.astype(float)
        mask = _select_independent_set(graph, front_sizes - sizes)
        element_count += np.square(front_sizes[mask]).sum()
        if element_count > MAX_ELEMENT_COUNT:
            raise FillLimitError
        adjacent, members_left = graph[mask][:, ~mask], members[~mask]
        batches += _batch_fronts(members[mask], adjacent @ members_left)
        graph, members = graph[~mask][:, ~mask] + adjacent.T @ adjacent, members_left
    return batches


def _make_indicator(labels: Ints) -> sparse.csr_array:
    shape = (int(labels.max(initial=-1)) + 1, len(labels))
    return sparse.csr_array((np.ones(len(labels), dtype=bool), (labels, np.arange(len(labels)))), shape=shape)


def _make_graph(first: Ints, second: Ints, size: int) -> sparse.csr_array:
    """Return the symmetric adjacency matrix, with a true diagonal."""
    graph = sparse.csr_array((np.ones(len(first), dtype=bool), (first, second)), shape=(size, size))
    return graph + graph.T + sparse.eye_array(size, dtype=bool, format="csr")


def _merge_supernodes(
    graph: sparse.csr_array, members: sparse.csr_array, rng: np.random.Generator
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Merge supernodes with equal neighbourhoods, or all of them if the graph is nearly complete.

    Neighbourhoods are compared by a hash. A collision would only add fill-in.
    """
    sizes = np.diff(members.indptr).astype(float)
    hashes = graph @ rng.integers(2**40, size=len(sizes))
    if (graph @ sizes).min() >= _DENSE_FRACTION * sizes.sum():
        hashes[:] = 0
    _, first_indices, labels = np.unique(hashes, return_index=True, return_inverse=True)
    if len(first_indices) == len(sizes):
        return graph, members
    indicator = _make_indicator(first_indices.argsort().argsort()[labels])
    return (indicator @ graph @ indicator.T).tocsr(), (indicator @ members).tocsr()


def _select_independent_set(graph: sparse.csr_array, degrees: np.ndarray) -> np.ndarray:
    """Return the mask of supernodes of low degree that precede all their neighbours in order of degree."""
    size = len(degrees)
    ranks = np.empty(size, dtype=np.intp)
    ranks[np.argsort(degrees + np.arange(size) * 0.6180339887498949 % 1)] = np.arange(size)
    is_candidate, mask = degrees <= _DEGREE_RATIO * degrees.min() + _DEGREE_SLACK, np.zeros(size, dtype=bool)
    for _ in range(2):
        ranks[~is_candidate] = size
        mask |= is_candidate & (ranks == np.minimum.reduceat(ranks[graph.indices], graph.indptr[:-1]))
        is_candidate &= ~(graph @ mask)
    return mask


def _batch_fronts(pivots: sparse.csr_array, borders: sparse.csr_array) -> Iterator[FrontBatch]:
    pivot_counts, border_counts = np.diff(pivots.indptr).astype(np.intp), np.diff(borders.indptr)
    shape_codes = pivot_counts * (pivots.shape[1] + 1) + border_counts
    order = np.argsort(shape_codes, kind="stable")
    for fronts in np.split(order, np.flatnonzero(np.diff(shape_codes[order])) + 1):
        yield FrontBatch(
            pivots.indices[pivots.indptr[fronts, np.newaxis] + np.arange(pivot_counts[fronts[0]])],
            borders.indices[borders.indptr[fronts, np.newaxis] + np.arange(border_counts[fronts[0]])],
        )
