"""Nested adaptive quadrature, for factors that are each nested in the next.

A *combination* is one node of each outer factor. Every group is integrated at every combination, and the results are
summed up the hierarchy. The outer nodes are centred and scaled by the conditional distributions of Laplace's normal
approximation.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, pairwise
from math import prod

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.likelihood.blocks import Block
from hurdlemix.likelihood.integrators.base import IntegratorOptions
from hurdlemix.likelihood.integrators.inner import derivatives
from hurdlemix.likelihood.integrators.inner.batches import make_key_selector
from hurdlemix.likelihood.integrators.inner.grids import build_product_grid
from hurdlemix.likelihood.integrators.laplace import LaplaceIntegrator
from hurdlemix.likelihood.integrators.order import QuadratureOrder
from hurdlemix.likelihood.integrators.posterior import LatentMoments, LatentPosterior
from hurdlemix.likelihood.submodel import SubmodelData
from hurdlemix.likelihood.workspace import EvaluationPoint, accumulate_group_gradients, compute_predictors
from hurdlemix.linalg.segments import build_summation_matrix
from hurdlemix.optimize import Evaluation
from hurdlemix.runtime.threads import map_blocks

_TILED_ROW_COUNT = 8192  # a smaller table is tiled, so that one pass serves several combinations
_MAX_CACHED_MODE_COUNT = 2_000_000  # groups times combinations
_MODE_TOLERANCE = 1e-2  # on the squared Newton decrement; the sum is insensitive to its centre


@dataclass
class _FactorNodes:
    """One outer factor's nodes. `*nodes` is one axis for each factor from the outermost to this one."""

    effect_indices: Ints  # (latent_count, level_count)
    parent_levels: Ints  # (level_count,) in the enclosing factor
    effects: Floats  # (*nodes, latent_count, level_count)
    log_weights: Floats  # (*nodes, level_count), including the prior density
    posterior_weights: Floats  # (*nodes, level_count), set by `_integrate_hierarchy`


@dataclass(frozen=True)
class _CombinationBatch:
    """Some combinations, each with a copy of the rows."""

    node_indices: tuple[Ints, ...]  # by factor, shape (copy_count,)
    point: EvaluationPoint
    blocks: tuple[Block, ...]
    posterior_weights: Floats  # (copy_count * group_count,), valid after `_integrate_hierarchy`


class NestedQuadratureIntegrator(LaplaceIntegrator):
    """With one node for each outer factor, it is Laplace's approximation."""

    def __init__(self, submodel: SubmodelData, options: IntegratorOptions) -> None:
        super().__init__(submodel, options)
        inner, parent = submodel.factors[:2]
        self._parent_levels = parent.codes[inner.get_row_index_by_level()]
        self._parent_summation = build_summation_matrix(self._parent_levels, parent.level_count)
        if self.log_joint.relative_weights is not None:
            self._parent_summation.data = self.log_joint.relative_weights  # the matrix has one element in each column
        self._tiling = (0, 0)  # the copy count and batch count of `_tiled_blocks`
        self._tiled_blocks: list[tuple[Block, ...]] = []

    def _evaluate_integral(
        self, linear_parameters: Floats, order: QuadratureOrder, derivative_order: int, row_scores: Floats | None = None
    ) -> Evaluation:
        if not order.uses_outer_quadrature:
            return super()._evaluate_integral(linear_parameters, order, derivative_order, row_scores)
        self.variance_penalty = 0.0
        hierarchy = self._build_hierarchy(linear_parameters, order)
        if hierarchy is None:
            return replace(Evaluation.allocate_zeros(len(linear_parameters)), value=-np.inf)
        level_values, evaluation = self._integrate_hierarchy(hierarchy, linear_parameters, order, derivative_order)
        if row_scores is not None:
            row_scores[:, self.submodel.factors[-1].get_row_index_by_level()] += level_values[:, 1:].T
        if derivative_order > 1:
            for combinations in self._iterate_combinations(hierarchy, linear_parameters):
                compute_hessian = partial(self._compute_block_hessian, combinations=combinations, order=order)
                evaluation.hessian += sum(map_blocks(compute_hessian, combinations.blocks))
        return evaluation

    def _add_row_integrals(self, linear_parameters: Floats, order: QuadratureOrder, row_logliks: Floats) -> None:
        if not order.uses_outer_quadrature:
            super()._add_row_integrals(linear_parameters, order, row_logliks)
            return
        hierarchy = self._build_hierarchy(linear_parameters, order)
        logliks = self._integrate_hierarchy(hierarchy, linear_parameters, order, 0)[0][:, 0] if hierarchy else -np.inf
        np.add.at(row_logliks, self.submodel.factors[-1].get_row_index_by_level(), logliks)

    def compute_posterior(self, linear_parameters: Floats, order: QuadratureOrder) -> LatentPosterior:
        """Means and covariances come from the quadrature, and the rest from Laplace's approximation."""
        posterior = super().compute_posterior(linear_parameters, order)
        if order.uses_outer_quadrature and (hierarchy := self._build_hierarchy(linear_parameters, order)):
            self._store_quadrature_moments(posterior.moments, hierarchy, linear_parameters, order)
        return posterior

    def _store_quadrature_moments(
        self,
        moments: list[LatentMoments],
        hierarchy: list[_FactorNodes],
        linear_parameters: Floats,
        order: QuadratureOrder,
    ) -> None:
        self._integrate_hierarchy(hierarchy, linear_parameters, order, 0)
        for factor_moments, nodes in zip(moments[:0:-1], hierarchy, strict=True):
            effects = nodes.effects.reshape(-1, *nodes.effect_indices.shape)
            weights = nodes.posterior_weights.reshape(-1, len(nodes.parent_levels))
            factor_moments.mean = np.einsum("kg,kag->ga", weights, effects)
            factor_moments.covariance = np.einsum("kg,kag,kbg->gab", weights, effects, effects)
        inner = moments[0]
        inner.mean[:], inner.covariance[:] = 0, 0
        for combinations in self._iterate_combinations(hierarchy, linear_parameters):
            for block in combinations.blocks:
                point, workspaces = combinations.point, compute_predictors(block, combinations.point)
                _, batches = self._group_integrator.build_batches(block, workspaces, point, order, make_key_selector(0))
                for batch in batches:
                    tiled_levels, mean, factor = block.level_indices[batch.group_slice], batch.mean, batch.latent_factor
                    levels, weights = tiled_levels % len(inner.mean), combinations.posterior_weights[tiled_levels]
                    second_moments = np.einsum("agk,bgk->abg", factor, factor) + mean[:, np.newaxis] * mean
                    np.add.at(inner.mean, levels, (weights * mean).T)
                    np.add.at(inner.covariance, levels, (weights * second_moments).T)
        for factor_moments in moments:
            factor_moments.covariance -= factor_moments.mean[:, :, np.newaxis] * factor_moments.mean[:, np.newaxis]

    def _build_hierarchy(self, linear_parameters: Floats, order: QuadratureOrder) -> list[_FactorNodes] | None:
        """Return the nodes from the outermost factor inwards, or `None` if there is no mode."""
        mode = self.mode_search.find_mode(linear_parameters, order, _MODE_TOLERANCE)
        if mode is None:
            return None
        center, covariance = mode.effects + mode.newton_step, mode.factorization.compute_selected_inverse()
        hierarchy, parent = [], None
        ancestor_indices = np.zeros((0, 1), dtype=np.intp)  # the effects of each level and of its ancestors
        standard_nodes = np.zeros(0)  # (*nodes, the number of those effects)
        for factor, node_counts in zip(self.submodel.factors[:0:-1], order.node_counts[:0:-1], strict=True):
            parent_levels: Ints = np.zeros(factor.level_count, dtype=np.intp)
            if parent is not None:
                parent_levels = parent.codes[factor.get_row_index_by_level()]
            ancestor_indices = np.vstack([ancestor_indices[:, parent_levels], factor.effect_indices])
            indices, grid, latent_count = ancestor_indices.T, build_product_grid(node_counts), factor.latent_count
            flat_indices = self._layout.get_flat_indices(indices[:, :, np.newaxis], indices[:, np.newaxis])
            cholesky_rows = np.linalg.cholesky(covariance[flat_indices])[:, -latent_count:]
            shape = (*standard_nodes.shape[:-1], len(grid))
            ancestor_nodes = np.broadcast_to(standard_nodes[..., np.newaxis, :], (*shape, standard_nodes.shape[-1]))
            factor_nodes = np.broadcast_to(grid.nodes[:, 1:], (*shape, latent_count))
            standard_nodes = np.concatenate([ancestor_nodes, factor_nodes], axis=-1)
            effects = center[factor.effect_indices] + np.einsum("gab,...b->...ag", cholesky_rows, standard_nodes)
            log_jacobian = np.log(np.einsum("gaa->ga", cholesky_rows[:, :, -latent_count:])).sum(axis=1)
            log_weights = grid.log_weights[:, np.newaxis] + log_jacobian - (effects**2).sum(axis=-2) / 2
            hierarchy.append(
                _FactorNodes(factor.effect_indices, parent_levels, effects, log_weights, np.zeros_like(log_weights))
            )
            parent = factor
        return hierarchy

    def _iterate_combinations(
        self, hierarchy: list[_FactorNodes], linear_parameters: Floats
    ) -> Iterator[_CombinationBatch]:
        shape, effect_count = hierarchy[-1].log_weights.shape[:-1], self.submodel.outer_effect_count
        combination_count, group_count = prod(shape), len(self._parent_levels)
        batch_count = -(-combination_count // max(_TILED_ROW_COUNT // max(self.submodel.row_count, 1), 1))
        copy_count = -(-combination_count // batch_count)
        if (copy_count, batch_count) != self._tiling:
            tiled = [block.tile_rows(copy_count, group_count, effect_count) for block in self.submodel.blocks]
            # Warm starts are cached by block identity, so each batch gets shallow copies if memory allows.
            cache_count = batch_count if combination_count * group_count < _MAX_CACHED_MODE_COUNT else 1
            self._tiling = copy_count, batch_count
            self._tiled_blocks = [tuple(map(replace, tiled)) for _ in range(cache_count)]
        for start, blocks in zip(range(0, combination_count, copy_count), cycle(self._tiled_blocks)):
            node_indices = np.unravel_index(np.arange(start, start + copy_count).clip(max=combination_count - 1), shape)
            effects = np.empty((copy_count, effect_count))
            for depth, nodes in enumerate(hierarchy):
                effects[:, nodes.effect_indices] = nodes.effects[node_indices[: depth + 1]]
            weights = hierarchy[-1].posterior_weights[node_indices][:, self._parent_levels]
            weights[combination_count - start :] = 0  # the copies that pad the last batch
            point = self.submodel.make_point(linear_parameters, effects.ravel())
            yield _CombinationBatch(node_indices, point, blocks, weights.ravel())

    def _integrate_hierarchy(
        self, hierarchy: list[_FactorNodes], linear_parameters: Floats, order: QuadratureOrder, derivative_order: int
    ) -> tuple[Floats, Evaluation]:
        """Return each outermost level's weighted log integral, then its scores, in one row; and their sum.

        The Hessian holds only the outer factors' part of the score variance in Louis's identity.
        """
        score_count = len(linear_parameters) if derivative_order else 0
        sums = np.empty((*hierarchy[-1].log_weights.shape, 1 + score_count))  # the log integral, then the scores
        for combinations in self._iterate_combinations(hierarchy, linear_parameters):
            group_values = np.empty((len(combinations.posterior_weights), 1 + score_count))
            store_values = partial(self._store_group_values, point=combinations.point, order=order, out=group_values)
            map_blocks(store_values, combinations.blocks)
            copies = group_values.reshape(-1, len(self._parent_levels), 1 + score_count)
            sums[combinations.node_indices] = [self._parent_summation @ copy for copy in copies]
        centered_scores = []
        for depth, nodes in reversed(list(enumerate(hierarchy))):
            log_joint = sums[..., 0] + nodes.log_weights
            max_log_joint = log_joint.max(axis=-2, keepdims=True)
            masses = np.exp(log_joint - max_log_joint)
            total_mass = masses.sum(axis=-2, keepdims=True)
            nodes.posterior_weights = masses / total_mass  # conditional on the ancestors' nodes
            means = (nodes.posterior_weights[..., np.newaxis] * sums).sum(axis=-3, keepdims=True)
            centered_scores.append((sums - means)[..., 1:])
            means[..., 0] = max_log_joint + np.log(total_mass)
            sums = means[..., 0, :, :]
            if depth:
                by_level = np.moveaxis(sums, -2, 0)
                summation = build_summation_matrix(nodes.parent_levels, len(hierarchy[depth - 1].parent_levels))
                by_parent = summation @ by_level.reshape(len(by_level), -1)
                sums = np.moveaxis(by_parent.reshape(-1, *by_level.shape[1:]), 0, -2)
        for parent_nodes, nodes in pairwise(hierarchy):
            nodes.posterior_weights *= parent_nodes.posterior_weights[..., np.newaxis, nodes.parent_levels]
        sums *= np.reshape(self.submodel.get_level_weights(-1), (-1, 1))
        evaluation = replace(Evaluation.allocate_zeros(len(linear_parameters)), value=sums[:, 0].sum())
        if derivative_order:
            evaluation.gradient += sums[:, 1:].sum(axis=0)
            for depth, (nodes, scores) in enumerate(zip(hierarchy, reversed(centered_scores), strict=True)):
                weights = nodes.posterior_weights * self.submodel.get_level_weights(-1 - depth)
                score_factor = (scores * np.sqrt(weights)[..., np.newaxis]).reshape(-1, score_count)
                evaluation.hessian += score_factor.T @ score_factor
        return sums, evaluation

    def _store_group_values(self, block: Block, point: EvaluationPoint, order: QuadratureOrder, out: Floats) -> None:
        """Write each group's log integral to `out[:, 0]`, and its scores to any further columns."""
        workspaces, has_scores = compute_predictors(block, point), out.shape[1] > 1
        select_keys = make_key_selector(int(has_scores))
        transform, batches = self._group_integrator.build_batches(block, workspaces, point, order, select_keys)
        transform_adjoint = derivatives.allocate_transform_adjoint(transform, uses_quadrature=True)
        for batch in batches:
            out[block.level_indices[batch.group_slice], 0] = batch.log_integrals
            if has_scores:
                derivatives.add_mean_scores(batch, point, transform_adjoint)
        if has_scores:
            derivatives.propagate_transform_adjoint(workspaces, transform, transform_adjoint)
            out[block.level_indices, 1:] = accumulate_group_gradients(workspaces, point)

    def _compute_block_hessian(self, block: Block, combinations: _CombinationBatch, order: QuadratureOrder) -> Floats:
        """Return the groups' Hessians given the outer effects, weighted by the combinations' probabilities."""
        point = combinations.point
        hessian = np.zeros((point.parameter_count, point.parameter_count))
        _, batches = self._group_integrator.build_batches(
            block, compute_predictors(block, point), point, order, make_key_selector(2), point.parameter_count
        )
        for batch in batches:
            tiled_levels = block.level_indices[batch.group_slice]
            weights = combinations.posterior_weights[tiled_levels]
            if self.submodel.level_weights:
                weights = weights * self.submodel.level_weights[0].take(tiled_levels, mode="wrap")
            hessian += derivatives.compute_hessian(
                batch, point, derivatives.compute_score_factor(batch, point), weights
            )
        return hessian
