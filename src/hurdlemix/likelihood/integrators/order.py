"""The numbers of quadrature nodes."""

from dataclasses import dataclass
from math import prod

from hurdlemix.likelihood.integrators.inner.grids import NON_GAUSSIAN_NODE_COUNT
from hurdlemix.likelihood.submodel import SubmodelData

# With this many nodes the sum barely depends on the node transform, so Louis's identity gives its Hessian.
ANALYTIC_HESSIAN_NODE_COUNT = 5


@dataclass(frozen=True)
class QuadratureOrder:
    """Node counts by factor, the inner factor first, and by latent dimension. One node is Laplace's approximation."""

    node_counts: tuple[tuple[int, ...], ...]

    @property
    def inner_counts(self) -> tuple[int, ...]:
        return self.node_counts[0] if self.node_counts else ()

    @property
    def node_count(self) -> int:
        """The number of nodes at which each row is evaluated."""
        return prod(prod(counts) for counts in self.node_counts)

    @property
    def uses_inner_quadrature(self) -> bool:
        return max(self.inner_counts, default=1) > 1

    @property
    def uses_outer_quadrature(self) -> bool:
        return any(max(counts) > 1 for counts in self.node_counts[1:])

    @property
    def uses_moment_matching(self) -> bool:
        return max(self.inner_counts, default=1) >= NON_GAUSSIAN_NODE_COUNT

    @property
    def has_analytic_hessian(self) -> bool:
        return all(count >= ANALYTIC_HESSIAN_NODE_COUNT for counts in self.node_counts for count in counts)


def make_uniform_order(submodel: SubmodelData, inner_node_count: int, outer_node_count: int = 1) -> QuadratureOrder:
    """Return the order with `inner_node_count` nodes in each inner dimension, and `outer_node_count` in the others."""
    return QuadratureOrder(
        tuple(
            (outer_node_count if index else inner_node_count,) * factor.latent_count
            for index, factor in enumerate(submodel.factors)
        )
    )
