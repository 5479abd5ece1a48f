"""Quadrature nodes and weights for integrals over a standard normal vector."""

from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from hurdlemix.arrays import Floats, Ints

# A posterior that needs this many nodes in one dimension is far from normal.
NON_GAUSSIAN_NODE_COUNT = 39


@dataclass(frozen=True)
class GridProjection:
    """The distinct nodes of a grid in some of its dimensions. A term is evaluated only at those of its own."""

    nodes: Floats  # (distinct_count, 1 + dimension_count), with zeros in the other dimensions
    inverse_indices: Ints | None  # (node_count,) the distinct node of each grid node; `None` if all are distinct
    sort_order: Ints  # (node_count,) sorts the grid nodes by distinct node
    segment_starts: Ints  # (distinct_count,) offsets into `sort_order`

    def expand_nodes(self, array: Floats) -> Floats:
        """Broadcast (..., distinct_count) to (..., node_count)."""
        return array if self.inverse_indices is None else array.take(self.inverse_indices, axis=-1)

    def sum_nodes(self, array: Floats) -> Floats:
        """Sum (..., node_count) to (..., distinct_count)."""
        if self.inverse_indices is None:
            return array
        return np.add.reduceat(array.take(self.sort_order, axis=-1), self.segment_starts, axis=-1)


@dataclass(frozen=True)
class Grid:
    """`integral of f(z) dz / (2 pi)^(d / 2) = sum_k exp(log_weights[k]) f(nodes[k, 1:])`, in `d` dimensions."""

    nodes: Floats  # (node_count, 1 + d); the first column is 1, so that an affine map is one matrix product
    log_weights: Floats  # (node_count,)
    node_counts: tuple[int, ...] = ()  # by dimension, for a product rule; the last dimension varies fastest
    _projections: dict[tuple[bool, ...], GridProjection] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.nodes)

    @cached_property
    def node_products(self) -> Floats:
        """The products of each pair of columns of `nodes`, shape ((1 + d) ** 2, node_count)."""
        return (self.nodes.T[:, np.newaxis] * self.nodes.T).reshape(-1, len(self))

    def get_projection(self, active_dimensions: tuple[bool, ...]) -> GridProjection:
        if active_dimensions not in self._projections:
            nodes, inverse_indices = np.unique(self.nodes * (True, *active_dimensions), axis=0, return_inverse=True)
            inverse_indices = inverse_indices.ravel()
            sort_order = np.argsort(inverse_indices, kind="stable")
            segment_starts = np.searchsorted(inverse_indices[sort_order], np.arange(len(nodes)))
            self._projections[active_dimensions] = (
                GridProjection(nodes, inverse_indices, sort_order, segment_starts)
                if len(nodes) < len(self)
                else GridProjection(self.nodes, None, sort_order, segment_starts)
            )
        return self._projections[active_dimensions]


@lru_cache(maxsize=64)
def build_product_grid(node_counts: tuple[int, ...]) -> Grid:
    """Return the tensor product rule. Low-weight nodes are not pruned, since their mass adds up over groups."""
    nodes, log_weights = np.ones((1, 1)), np.zeros(1)
    for node_count in node_counts:
        points, point_log_weights = _build_univariate_rule(node_count)
        nodes = np.column_stack([nodes.repeat(node_count, axis=0), np.tile(points, len(nodes))])
        log_weights = np.add.outer(log_weights, point_log_weights).ravel()
    return Grid(nodes, log_weights, node_counts)


@cache
def _build_univariate_rule(node_count: int) -> tuple[Floats, Floats]:
    """Return points and log weights: Gauss-Hermite, or for many nodes the trapezoid rule in `z = 3 sinh(t)`."""
    if node_count < NON_GAUSSIAN_NODE_COUNT:
        points, weights = hermegauss(node_count)
        return points, np.log(weights / weights.sum()) + points**2 / 2
    # Gauss-Hermite would put most nodes far in the tails. These are over twice as dense near the centre.
    unit_points, step = np.linspace(-1, 1, node_count, retstep=True)
    max_t = np.arcsinh(np.sqrt(node_count) / 2)
    t = max_t * unit_points
    return 3 * np.sinh(t), np.log(3 * max_t * step * np.cosh(t) / np.sqrt(2 * np.pi))


@cache
def build_class_grid(class_count: int) -> Grid:
    """Return one indicator vector for each latent class. The caller supplies the log masses."""
    return Grid(np.column_stack([np.ones(class_count), np.eye(class_count)]), np.zeros(class_count))
