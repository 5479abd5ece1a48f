"""Sums of a smooth, unimodal function over long integer ranges, by discrete Gaussian quadrature.

The range is cut into panels whose lengths are powers of two. Each gets the Gauss rule of the discrete uniform
distribution, which is exact for polynomials of degree 15 and is the plain sum on panels of up to 8 integers.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from hurdlemix.arrays import Floats, Ints

_NODE_COUNT = 8


@dataclass(frozen=True)
class SummationRule:
    """Nodes and weights laid out as (nodes, panels), and the sum that each panel belongs to."""

    sum_indices: Ints
    nodes: Floats
    weights: Floats

    def sum_terms(self, terms: Floats) -> Floats:
        """Return each sum, from weighted `terms` (nodes, panels)."""
        return np.asarray(np.bincount(self.sum_indices, terms.sum(axis=0)), dtype=float)


def make_summation_rule(
    first: Floats, last: Floats, mean: Floats, sd: Floats, max_value: Floats | float, allow_overrun: bool = False
) -> SummationRule:
    """Return rules for the sums from `first` to `last` of functions shaped like densities on 0 to `max_value`.

    With `allow_overrun`, terms past `last` are negligible, so the final panel may include some.
    """
    sum_indices = np.arange(len(first))
    state = np.array(np.broadcast_arrays(first, np.minimum(last, 2.0**53 - 2), mean, sd, max_value))
    index_batches, starts, powers = [], [], []
    while len(sum_indices):
        start, last, mean, sd, max_value = state
        # Panels shorten towards the mode and towards the ends of the support, where gamma functions have poles.
        smoothness_length = np.fmin(
            np.minimum(start, (max_value - start) / 2), np.maximum(2 * sd, np.abs(start - mean) / 2)
        )
        length = np.maximum(smoothness_length, _NODE_COUNT)
        power = np.frexp(length if allow_overrun else np.minimum(length, last - start + 1))[1] - 1
        index_batches.append(sum_indices)
        starts.append(start.copy())
        powers.append(power)
        start += np.ldexp(1.0, power)
        if not (is_active := start <= last).all():
            sum_indices, state = sum_indices[is_active], state[:, is_active]
    offsets, weights = (table.take(np.concatenate(powers), axis=1) for table in _build_gauss_rules())
    return SummationRule(np.concatenate(index_batches), np.concatenate(starts) + offsets, weights)


@cache
def _build_gauss_rules() -> tuple[Floats, Floats]:
    """Return offsets and weights as (nodes, log2 of the length), from the recurrence of the Gram polynomials."""
    length, k = 2.0 ** np.arange(54)[:, None], np.arange(1, _NODE_COUNT)
    jacobi = np.zeros((len(length), _NODE_COUNT, _NODE_COUNT))
    jacobi[:, k, k - 1] = k / 2 * np.sqrt(np.maximum(length**2 - k**2, 0) / (4 * k**2 - 1))
    roots, vectors = np.linalg.eigh(jacobi)
    offsets, weights = roots + (length - 1) / 2, length * vectors[:, 0] ** 2
    is_short, node_index = length <= _NODE_COUNT, np.arange(_NODE_COUNT)
    offsets = np.where(is_short, np.minimum(node_index, length - 1), offsets)
    return offsets.T, np.where(is_short, node_index < length, weights).T
