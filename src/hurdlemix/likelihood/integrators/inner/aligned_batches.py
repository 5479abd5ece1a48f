"""Quadrature batches on the grids of `alignment`, where each part is evaluated only along its own dimensions."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.likelihood.integrators.inner.alignment import AlignedGrid
from hurdlemix.likelihood.integrators.inner.batches import (
    BatchLimits,
    KeySelector,
    NodeDerivatives,
    QuadratureBatch,
    iterate_quadrature_batches,
)
from hurdlemix.likelihood.integrators.inner.grids import build_product_grid
from hurdlemix.likelihood.predictors import compute_run_products
from hurdlemix.likelihood.workspace import EvaluationPoint, TermWorkspace
from hurdlemix.runtime.caching import cached_property

_WEIGHT_COST = 2  # of one group at one node, in derivative evaluations; it can exceed the cost of the group's rows
_WEIGHT_ARRAY_COUNT = 4  # of shape (group_count, node_count), in a `SeparableBatch`


def has_separable_terms(workspaces: list[TermWorkspace]) -> bool:
    """Whether no term depends on the random effects of both parts."""
    return all(len(workspace.inner_loadings) < 2 for workspace in workspaces)


def iterate_aligned_batches(
    workspaces: list[TermWorkspace],
    aligned: AlignedGrid,
    select_keys: KeySelector,
    group_array_count: float,
    limits: BatchLimits,
) -> Iterator[QuadratureBatch]:
    """As `iterate_quadrature_batches`."""
    grid, size = build_product_grid(aligned.node_counts), aligned.count_dimension_count
    dimension_keys = "c" * size + "o" * (len(aligned.node_counts) - size)
    workspaces = [
        replace(workspace, active_dimensions=tuple(key in workspace.inner_loadings for key in dimension_keys))
        for workspace in workspaces
    ]
    batch_type = AlignedBatch
    if has_separable_terms(workspaces):
        node_count = sum(len(grid.get_projection(workspace.active_dimensions).nodes) for workspace in workspaces)
        batch_type, group_array_count = SeparableBatch, _WEIGHT_ARRAY_COUNT + group_array_count * node_count / len(grid)
    return iterate_quadrature_batches(
        workspaces, grid, aligned.transform, select_keys, group_array_count, limits, batch_type
    )


class AlignedBatch(QuadratureBatch):
    """A `QuadratureBatch` on an aligned grid.

    The multipliers (1, u) at node (j, k) are `count_multipliers[j] + occurrence_multipliers[k]`. The occurrence term is
    evaluated only along k, so its moments take the multipliers' sums over j.
    """

    def __init__(self, workspaces: list[TermWorkspace], *arguments: Any) -> None:
        self._occurrence_dimensions = next(each.active_dimensions for each in workspaces if each.random_keys == "o")
        super().__init__(workspaces, *arguments)
        workspaces[0].cost_counter.evaluation_cost += _WEIGHT_COST * self.weights.size

    def _compute_joint_predictors(self, coefficients: dict[str, Floats]) -> dict[str, Floats]:
        nodes = self.grid.get_projection(self._occurrence_dimensions).nodes
        count_predictor = self.grid.nodes[:: len(nodes)] @ coefficients["c"]
        return {"c": count_predictor[:, np.newaxis], "o": (nodes @ coefficients["o"])[np.newaxis]}

    def _compute_log_prior(self) -> Floats:
        assert self.affine_matrix is not None
        products = np.einsum("abg,acg->gbc", self.affine_matrix[1:], self.affine_matrix[1:])
        return (-0.5 * products).reshape(self.group_count, -1) @ self.grid.node_products

    def _compute_multipliers(self, dimensions: tuple[bool, ...]) -> Floats:
        """Return (1, u) with the other dimensions at 0, shape (group_count, 1 + inner_count, distinct_node_count)."""
        assert self.affine_matrix is not None
        return np.tensordot(self.affine_matrix.transpose(2, 0, 1), self.grid.get_projection(dimensions).nodes.T, 1)

    @cached_property
    def occurrence_multipliers(self) -> Floats:
        """Shape (group_count, 1 + inner_count, n2)."""
        return self._compute_multipliers(self._occurrence_dimensions)

    @cached_property
    def count_multipliers(self) -> Floats:
        """Without the centre, shape (group_count, 1 + inner_count, n1)."""
        assert self.affine_matrix is not None
        multipliers = self._compute_multipliers(tuple(not each for each in self._occurrence_dimensions))
        return multipliers - self.affine_matrix[:, 0].T[..., np.newaxis]

    @cached_property
    def weight_matrices(self) -> Floats:
        """Shape (group_count, n1, n2)."""
        return self.weights.reshape(self.group_count, -1, self.occurrence_multipliers.shape[2])

    @cached_property
    def _count_sums(self) -> Floats:
        """The weighted sums over j of 1 and of each latent's count multiplier, (group_count, 1 + inner_count, n2)."""
        multipliers = self.count_multipliers.copy()
        multipliers[:, 0] = 1
        return multipliers @ self.weight_matrices

    @cached_property
    def _first_moments(self) -> Floats:
        """The weighted sums over j of (1, u), shape (group_count, 1 + inner_count, n2)."""
        moments = self.occurrence_multipliers * self._count_sums[:, :1]
        moments[:, 1:] += self._count_sums[:, 1:]
        return moments

    @cached_property
    def _second_moments(self) -> Floats:
        """The same for (1, u) (1, u)', shape (group_count, 1 + inner_count, 1 + inner_count, n2)."""
        count, occurrence = self.count_multipliers[:, 1:], self.occurrence_multipliers
        moments = occurrence[:, :, np.newaxis] * self._first_moments[:, np.newaxis]
        moments[:, 1:] += self._count_sums[:, 1:, np.newaxis] * occurrence[:, np.newaxis]
        products = count[:, :, np.newaxis] * count[:, np.newaxis]
        sums = products.reshape(self.group_count, -1, count.shape[2]) @ self.weight_matrices
        moments[:, 1:, 1:] += sums.reshape(*products.shape[:3], -1)
        return moments

    def compute_mean_score(self, chunk: NodeDerivatives, key: str, multiplier_count: int) -> Floats:
        if chunk.workspace.term.predictor_keys != "o":
            return super().compute_mean_score(chunk, key, multiplier_count)
        return chunk.workspace.groups.multiply_rows(self._first_moments, chunk.jet[key])

    def compute_mean_hessian(self, chunk: NodeDerivatives, derivative_key: str, shape: tuple[int, int]) -> Floats:
        if chunk.workspace.term.predictor_keys != "o":
            return super().compute_mean_hessian(chunk, derivative_key, shape)
        matrices = self._second_moments.reshape(self.group_count, shape[0] * shape[1], -1)
        return chunk.workspace.groups.multiply_rows(matrices, chunk.jet[derivative_key]).reshape(*shape, -1)


class SeparableBatch(AlignedBatch):
    """An `AlignedBatch` whose terms each depend on one part, so that only the weights span the whole grid."""

    def compute_score_variance(self, point: EvaluationPoint, group_weights: Floats | None) -> Floats:
        """Return the sum over groups of the posterior variance of the score, (parameter_count, parameter_count).

        The other parameters' scores depend only on j, so their covariance with an occurrence score is that with its
        conditional mean given j.
        """
        weights, occurrence = self.weight_matrices, point.predictors["o"]
        scores = np.zeros((point.parameter_count, *weights.shape[:2]))
        sums = np.zeros((len(occurrence.inner_indices), self.group_count, weights.shape[2]))
        for chunk in self.iterate_chunks():
            for key, columns in chunk.workspace.columns.items():
                target = sums if key == "o" else scores[point.predictors[key].parameter_slice]
                target += chunk.workspace.groups.sum_products(columns, chunk.jet[key])
        count = point.predictors["c"]
        for index, run in count.runs:
            if index:  # a count latent is constant along k
                latent = self.count_multipliers[:, index] + self.occurrence_multipliers[:, index, :1]
                scores[count.parameter_slice][run] *= latent

        count_weights = weights @ np.ones(weights.shape[2])
        conditional_weights = (weights / count_weights[..., np.newaxis]).swapaxes(1, 2)
        conditional_means, indices = scores[occurrence.parameter_slice], occurrence.inner_indices
        group_sums, loading_mask = sums.swapaxes(0, 1), indices > 0
        np.matmul(
            group_sums * self.occurrence_multipliers[:, indices],
            conditional_weights,
            out=conditional_means.swapaxes(0, 1),
        )
        count_terms = (group_sums[:, loading_mask] @ conditional_weights) * self.count_multipliers[
            :, indices[loading_mask]
        ]
        conditional_means[loading_mask] += count_terms.swapaxes(0, 1)

        scale = np.ones((self.group_count, 1)) if group_weights is None else np.sqrt(group_weights)[:, np.newaxis]
        means = np.einsum("pgj,gj->pg", scores, count_weights)
        scores -= means[..., np.newaxis]
        scores *= scale * np.sqrt(count_weights)
        flat_scores = scores.reshape(len(scores), -1)
        variance = np.dot(flat_scores, flat_scores.T)

        sums *= scale
        means = means[occurrence.parameter_slice] * scale.T
        block = variance[occurrence.parameter_slice, occurrence.parameter_slice]
        moments = self._second_moments.transpose(1, 2, 0, 3)
        block[:] = compute_run_products(sums, occurrence, sums, occurrence, moments) - np.dot(means, means.T)
        return variance
