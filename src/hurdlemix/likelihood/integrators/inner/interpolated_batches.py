"""Quadrature batches that interpolate the occurrence term between a few values of its random intercept.

On the Cholesky grid of correlated parts, the occurrence predictor differs at every node. If its only random effect is
an intercept, all rows of a group move by the same shift, and the term is an analytic function of that one number. So
the rows are evaluated at Chebyshev points that span the nodes' shifts, and only the groups' sums go to the nodes.

The logit's log-probabilities are singular at a distance of pi from the real axis. On an interval of half-width `h`,
the error with `m` points is then below `rho^-m` per row, for `rho = exp(asinh(pi / h))` (Trefethen 2013, Approximation
Theory and Approximation Practice, theorem 8.2).
"""

from dataclasses import replace
from functools import cache

import numpy as np
from numpy.polynomial import chebyshev

from hurdlemix.arrays import Floats, compute_max
from hurdlemix.distributions.links import Logit
from hurdlemix.likelihood.integrators.inner.batches import BatchLimits, NodeDerivatives, QuadratureBatch
from hurdlemix.likelihood.integrators.inner.grids import Grid
from hurdlemix.likelihood.integrators.inner.modes import NodeTransform
from hurdlemix.likelihood.workspace import TermWorkspace
from hurdlemix.runtime.caching import cached_property

_MIN_POINT_COUNT = 3
_MIN_HALF_WIDTH = 1e-100
# In evaluations of one row at one node: one polynomial for one group at one node, and the set-up.
_POLYNOMIAL_COST, _SETUP_COST = 0.15, 5000
_MAX_COST_FRACTION = 0.7


def plan_interpolation(
    workspaces: list[TermWorkspace], grid: Grid, transform: NodeTransform, limits: BatchLimits
) -> list[TermWorkspace] | None:
    """Return `workspaces` with the occurrence term's `interpolation_count` set, or `None` if that would not pay."""
    for index, workspace in enumerate(workspaces):
        is_logit = workspace.term.predictor_keys == "o" and type(workspace.term.link) is Logit
        if not (is_logit and workspace.has_constant_loadings):
            continue
        scales = np.tensordot(workspace.inner_loadings["o"][:, 0], transform.cholesky_factor, 1)
        groups, row_count = workspace.groups, len(workspace.y)
        sizes = groups.row_counts if workspace.weights is None else groups.sum_rows(workspace.weights)
        log_errors = np.log(np.maximum(sizes, 1) / limits.interpolation_tolerance)
        count = np.ceil(compute_max(log_errors / np.arcsinh(np.pi / _compute_half_widths(scales, grid))))
        cost = _SETUP_COST + count * (row_count + _POLYNOMIAL_COST * len(groups) * len(grid))
        if cost < _MAX_COST_FRACTION * row_count * len(grid.get_projection(workspace.active_dimensions).nodes):
            interpolated = replace(workspace, interpolation_count=max(int(count), _MIN_POINT_COUNT))
            return [*workspaces[:index], interpolated, *workspaces[index + 1 :]]
    return None


def _compute_half_widths(scales: Floats, grid: Grid) -> Floats:
    """Return each group's largest `|scales . z|` over the nodes, for `scales` (inner_count, group_count)."""
    return np.maximum(grid.nodes[-1, 1:] @ np.abs(scales), _MIN_HALF_WIDTH)


@cache
def _build_chebyshev_rule(point_count: int) -> tuple[Floats, Floats]:
    """Return points in (-1, 1), and the matrix that maps values at them to coefficients of Chebyshev polynomials."""
    points = chebyshev.chebpts1(point_count)
    return points, np.linalg.inv(chebyshev.chebvander(points, point_count - 1))


class InterpolatedBatch(QuadratureBatch):
    """A `QuadratureBatch` in which one term's jets are at its `interpolation_count` points instead of at the nodes."""

    @cached_property
    def _interpolant(self) -> tuple[Floats, Floats]:
        """The shifts at the points, (point_count, group_count), and the points' Lagrange polynomials at the nodes.

        The second has shape (group_count, point_count, node_count).
        """
        assert self.affine_matrix is not None
        workspace = next(each for each in self._workspaces if each.interpolation_count)
        points, to_coefficients = _build_chebyshev_rule(workspace.interpolation_count)
        coefficients = np.einsum("a,abg->bg", workspace.inner_loadings["o"][:, 0], self.affine_matrix[1:])
        half_widths = _compute_half_widths(coefficients[1:], self.grid)
        positions = (coefficients[1:] / half_widths).T @ self.grid.nodes[:, 1:].T
        polynomials = chebyshev.chebvander(positions.ravel(), len(points) - 1).T
        lagrange = (to_coefficients.T @ polynomials).reshape(len(points), *positions.shape)
        return coefficients[0] + np.outer(points, half_widths), lagrange.swapaxes(0, 1)

    @cached_property
    def _second_moments(self) -> Floats:
        """Each point's weights for `E[(1, z) (1, z)' f]`, shape (group_count, (1 + inner_count)^2, point_count)."""
        return (self.weights[:, np.newaxis] * self.grid.node_products) @ self._interpolant[1].swapaxes(1, 2)

    def _evaluate_chunk(self, workspace: TermWorkspace, derivative_keys: tuple[str, ...]) -> NodeDerivatives:
        if not workspace.interpolation_count:
            return super()._evaluate_chunk(workspace, derivative_keys)
        assert self.affine_matrix is not None
        predictor = workspace.groups.broadcast_to_rows(self._interpolant[0])
        predictor += workspace.eta["o"]
        jet = workspace.compute_jet({"o": predictor}, derivative_keys)
        return NodeDerivatives(workspace, jet, workspace.groups.broadcast_to_rows(self.affine_matrix))

    def expand_nodes(self, chunk: NodeDerivatives, values: Floats) -> Floats:
        if not chunk.workspace.interpolation_count:
            return super().expand_nodes(chunk, values)
        by_group = values.reshape(-1, *values.shape[-2:]).swapaxes(0, 1)
        return (by_group @ self._interpolant[1]).swapaxes(0, 1).reshape(*values.shape[:-1], self.node_count)

    def compute_standard_moments(self, chunk: NodeDerivatives, key: str, multiplier_count: int) -> Floats:
        if not chunk.workspace.interpolation_count:
            return super().compute_standard_moments(chunk, key, multiplier_count)
        return chunk.workspace.groups.multiply_rows(self._second_moments[:, :multiplier_count], chunk.jet[key])

    def compute_mean_hessian(self, chunk: NodeDerivatives, derivative_key: str, shape: tuple[int, int]) -> Floats:
        if not chunk.workspace.interpolation_count:
            return super().compute_mean_hessian(chunk, derivative_key, shape)
        assert self.affine_matrix is not None
        affine_matrix = self.affine_matrix.transpose(2, 0, 1)
        products = np.einsum("gac,gbd->gabcd", affine_matrix, affine_matrix).reshape(
            self.group_count, shape[0] ** 2, -1
        )
        moments = chunk.workspace.groups.multiply_rows(products @ self._second_moments, chunk.jet[derivative_key])
        return moments.reshape(*shape, -1)
