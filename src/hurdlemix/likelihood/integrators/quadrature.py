"""The likelihood with at most one grouping factor: a sum of independent integrals, one for each group."""

from functools import partial

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.likelihood.blocks import Block
from hurdlemix.likelihood.integrators.base import Integrator
from hurdlemix.likelihood.integrators.inner import derivatives
from hurdlemix.likelihood.integrators.inner.aligned_batches import SeparableBatch
from hurdlemix.likelihood.integrators.inner.batches import LaplaceBatch, make_key_selector
from hurdlemix.likelihood.integrators.order import QuadratureOrder, make_uniform_order
from hurdlemix.likelihood.integrators.posterior import LatentMoments, LatentPosterior
from hurdlemix.likelihood.workspace import EvaluationPoint, accumulate_gradient, add_row_gradients, compute_predictors
from hurdlemix.optimize import Evaluation
from hurdlemix.runtime.threads import map_blocks

_TRANSFORM_ADJOINT_TOLERANCE = 1e-5  # for high orders, where the derivative through the nodes is usually negligible


class QuadratureIntegrator(Integrator):
    """Adaptive quadrature, or an exact sum over classes. The gradient is that of the computed sum, at any order."""

    def _evaluate_integral(
        self, linear_parameters: Floats, order: QuadratureOrder, derivative_order: int, row_scores: Floats | None = None
    ) -> Evaluation:
        point = self.submodel.make_point(linear_parameters)
        evaluate_block = partial(
            self._evaluate_block, point=point, order=order, derivative_order=derivative_order, row_scores=row_scores
        )
        return Evaluation.sum_in_place(map_blocks(evaluate_block, self.submodel.blocks))

    def _evaluate_block(
        self,
        block: Block,
        point: EvaluationPoint,
        order: QuadratureOrder,
        derivative_order: int,
        row_scores: Floats | None,
    ) -> Evaluation:
        evaluation, workspaces = Evaluation.allocate_zeros(point.parameter_count), compute_predictors(block, point)
        is_laplace = bool(point.inner_count) and not order.uses_inner_quadrature and not self.submodel.class_count
        select_keys = make_key_selector(derivative_order, include_log_determinant=is_laplace and derivative_order > 0)
        group_array_count = point.parameter_count if derivative_order > 1 else 0
        transform, batches = self._group_integrator.build_batches(
            block, workspaces, point, order, select_keys, group_array_count, is_marginal_only=True
        )
        transform_adjoint = derivatives.allocate_transform_adjoint(transform, order.uses_inner_quadrature)
        group_weights = self.submodel.get_group_weights(block)
        for batch in batches:
            weights = None if group_weights is None else group_weights[batch.group_slice]
            evaluation.value += batch.log_integrals.sum() if weights is None else np.dot(batch.log_integrals, weights)
            if derivative_order > 0:
                derivatives.add_mean_scores(batch, point, transform_adjoint)
                if is_laplace and isinstance(batch, LaplaceBatch):
                    derivatives.add_log_determinant_adjoints(batch)
                if class_count := self.submodel.class_count:
                    mass_scores = batch.mean if weights is None else batch.mean * weights  # in the log masses
                    evaluation.gradient[-class_count:] += mass_scores.sum(axis=1)
                    if row_scores is not None:
                        level_rows = self.submodel.factors[0].get_row_index_by_level()
                        row_scores[-class_count:, level_rows[block.level_indices[batch.group_slice]]] += mass_scores
            if derivative_order > 1 and isinstance(batch, SeparableBatch):
                evaluation.hessian += derivatives.compute_hessian(batch, point, None, weights)
                evaluation.hessian += batch.compute_score_variance(point, weights)
            elif derivative_order > 1:
                evaluation.hessian += derivatives.compute_hessian(
                    batch, point, derivatives.compute_score_factor(batch, point) if point.inner_count else None, weights
                )
            del batch  # so that the next batch reuses its memory
        if derivative_order > 0:
            tolerance = _TRANSFORM_ADJOINT_TOLERANCE if order.has_analytic_hessian else 0
            derivatives.propagate_transform_adjoint(workspaces, transform, transform_adjoint, tolerance)
            evaluation.gradient += accumulate_gradient(workspaces, point, group_weights)
            if row_scores is not None:
                add_row_gradients(block, workspaces, point, group_weights, row_scores)
        return evaluation

    def _add_row_integrals(self, linear_parameters: Floats, order: QuadratureOrder, row_logliks: Floats) -> None:
        point = self.submodel.make_point(linear_parameters)
        if self.submodel.factors:
            self._add_group_integrals(point, order, row_logliks)
            return
        for block in self.submodel.blocks:
            for workspace, row_indices in zip(compute_predictors(block, point), block.row_indices, strict=True):
                row_logliks[row_indices] += workspace.compute_jet(workspace.eta, ("",))[""]

    def compute_posterior(self, linear_parameters: Floats, order: QuadratureOrder) -> LatentPosterior:
        submodel = self.submodel
        if not submodel.factors:
            return LatentPosterior([], [])
        point = submodel.make_point(linear_parameters)
        moments = LatentMoments.allocate_zeros(
            submodel.factors[0].level_count, point.inner_count, point.parameter_count
        )
        select_keys = make_key_selector(1 if order.uses_inner_quadrature else 2)

        def store_moments(block: Block) -> None:
            _, batches = self._group_integrator.build_batches(
                block, compute_predictors(block, point), point, order, select_keys, point.parameter_count
            )
            for batch in batches:
                moments.store_batch(block, batch, derivatives.compute_score_factor(batch, point))

        map_blocks(store_moments, submodel.blocks)
        if submodel.class_count:
            modes = np.eye(submodel.class_count)[moments.mean.argmax(axis=1)]
        else:
            modes = self._group_integrator.find_level_modes(point, make_uniform_order(submodel, 1))
        return LatentPosterior([moments], [modes])
