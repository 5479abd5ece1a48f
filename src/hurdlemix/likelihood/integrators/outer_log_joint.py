"""The log joint density `h(v)` of the data and the outer effects, with the inner factor integrated out.

Each method makes one pass over the blocks.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.likelihood.blocks import Block
from hurdlemix.likelihood.derivative_keys import list_derivative_keys
from hurdlemix.likelihood.integrators.base import IntegratorOptions
from hurdlemix.likelihood.integrators.incidence import GroupIncidence, build_precision_layout
from hurdlemix.likelihood.integrators.inner import derivatives
from hurdlemix.likelihood.integrators.inner.batches import LaplaceBatch, make_key_selector
from hurdlemix.likelihood.integrators.inner.group_integrator import GroupIntegrator
from hurdlemix.likelihood.integrators.inner.modes import NodeTransform
from hurdlemix.likelihood.integrators.order import QuadratureOrder
from hurdlemix.likelihood.integrators.outer_derivatives import OuterDerivatives
from hurdlemix.likelihood.integrators.outer_precision import OuterPrecision
from hurdlemix.likelihood.submodel import SubmodelData
from hurdlemix.likelihood.workspace import (
    EvaluationPoint,
    TermWorkspace,
    accumulate_gradient,
    accumulate_outer_gradient,
    add_row_gradients,
)
from hurdlemix.linalg.factorization import Factorization
from hurdlemix.optimize import Evaluation
from hurdlemix.runtime.threads import map_blocks, stream_blocks


@dataclass
class BlockPosterior:
    """One block's inner posteriors given `v`. Iterating `batches` adds their mean scores to the adjoints."""

    workspaces: list[TermWorkspace]
    transform: NodeTransform | None
    transform_adjoint: Floats | None
    batches: Iterable[OuterDerivatives]
    group_weights: Floats | None  # (group_count,)
    relative_weights: Floats | None  # `group_weights` over the weights of the groups' outer levels


@dataclass
class OuterApproximation:
    """The quadratic expansion of `h` at `effects`. Arrays have shape (outer_effect_count,)."""

    effects: Floats
    log_joint: float  # `h`, without `inner_log_jacobian`
    inner_log_jacobian: float  # nonzero only with one inner node, where the mode is that of all effects jointly
    gradient: Floats
    factorization: Factorization  # of `-h''`
    retained_posteriors: dict[Block, BlockPosterior]  # for the parameter derivatives to reuse, once

    @cached_property
    def newton_step(self) -> Floats:
        return self.factorization.solve_system(self.gradient[:, np.newaxis])[:, 0]

    @property
    def decrement(self) -> float:
        """The squared Newton decrement."""
        return float(self.gradient @ self.newton_step)


class OuterLogJoint:
    """Expands `h` in `v`, and differentiates that expansion in the parameters.

    Attributes:
        layout: The storage of matrices over the outer effects.
        precision: Factorises `-h''`.
        effect_weights: (outer_effect_count,) the sampling weight of each effect's level.
        relative_weights: Each group's sampling weight over its outer level's, or `None` without weights.
    """

    def __init__(self, submodel: SubmodelData, options: IntegratorOptions, group_integrator: GroupIntegrator) -> None:
        self.submodel, self.options, self._group_integrator = submodel, options, group_integrator
        self.layout = build_precision_layout(submodel)
        incidences = map_blocks(lambda block: GroupIncidence(block, self.layout), submodel.blocks)
        self._incidences = dict(zip(submodel.blocks, incidences, strict=True))
        self.precision = OuterPrecision(submodel, self.layout, options.min_updated_size)
        self.effect_weights, self.relative_weights = np.ones(submodel.outer_effect_count), None
        if submodel.level_weights:
            (inner, outer), (inner_weights, outer_weights) = submodel.factors, submodel.level_weights
            self.effect_weights = np.tile(outer_weights, outer.latent_count)
            self.relative_weights = inner_weights / outer_weights[outer.codes[inner.get_row_index_by_level()]]
        # Freed one block at a time during the next pass, so that the allocator reuses their pages.
        self._stale_posteriors: dict[Block, BlockPosterior] = {}

    @property
    def groups_per_level(self) -> float:
        """The mean number of groups that share an outer level, for the outer factor with the fewest."""
        group_counts = np.sum([incidence.group_counts for incidence in self._incidences.values()], axis=0)
        return min(group_counts[term.effect_slice].mean() for term in self.submodel.outer_terms)

    def expand_at(
        self, point: EvaluationPoint, order: QuadratureOrder, retain_posteriors: bool
    ) -> OuterApproximation | None:
        """Return the expansion at `point`, or `None` on failure. `retain_posteriors` serves `differentiate_at_mode`."""
        blocks, effects = self.submodel.blocks, point.outer_effects
        sizes = np.cumsum([max(len(data.y) for data in block.terms) for block in blocks]) * prod(order.inner_counts)
        retained_blocks = blocks[: sizes.searchsorted(self.options.batch_limits.retained_size) * retain_posteriors]
        retained_posteriors = {}

        def expand_block(block: Block) -> tuple[float, float, Floats, list[tuple[Ints, Floats]]]:
            is_retained = block in retained_blocks
            self._stale_posteriors.pop(block, None)
            posterior = self.integrate_block(block, point, order, is_retained)
            if is_retained:
                posterior.batches, retained_posteriors[block] = list(posterior.batches), posterior
            return _expand_posterior(posterior, point)

        log_densities, gradient = -np.square(effects) / 2, -effects
        log_joint, inner_log_jacobian = float(log_densities @ self.effect_weights), 0.0
        information = np.zeros(self.layout.element_count)
        for log_integral, log_jacobian, block_gradient, hessian_terms in stream_blocks(expand_block, blocks):
            log_joint += log_integral - log_jacobian
            inner_log_jacobian += log_jacobian
            gradient += block_gradient
            for flat_indices, values in hessian_terms:
                np.subtract.at(information, flat_indices.ravel(), values.ravel())
        if not np.isfinite(log_joint):
            return None
        factorization = self.precision.factorize_matrix(information)
        if factorization is None:
            return None
        return OuterApproximation(effects, log_joint, inner_log_jacobian, gradient, factorization, retained_posteriors)

    def integrate_block(
        self, block: Block, point: EvaluationPoint, order: QuadratureOrder, needs_derivatives: bool
    ) -> BlockPosterior:
        """Return lazy batches with the derivatives in `v`, and if `needs_derivatives` those for the parameters too."""
        incidence = self._incidences[block]
        workspaces = incidence.compute_predictors(point)
        select_keys = make_key_selector(2, include_log_determinant=True) if needs_derivatives else _select_random_keys
        array_count = incidence.local_count + point.parameter_count * needs_derivatives
        transform, batches = self._group_integrator.build_batches(
            block, workspaces, point, order, select_keys, array_count
        )
        transform_adjoint = derivatives.allocate_transform_adjoint(
            transform, needs_derivatives and order.uses_inner_quadrature
        )

        relative_weights = None if self.relative_weights is None else self.relative_weights[block.level_indices]

        def iterate_batches() -> Iterator[OuterDerivatives]:
            for batch in batches:
                derivatives.add_mean_scores(batch, point, transform_adjoint)
                weights = None if relative_weights is None else relative_weights[batch.group_slice]
                yield OuterDerivatives(incidence.slice_groups(batch.group_slice), batch, weights)

        group_weights = self.submodel.get_group_weights(block)
        return BlockPosterior(
            workspaces, transform, transform_adjoint, iterate_batches(), group_weights, relative_weights
        )

    def differentiate_at_mode(
        self,
        mode: OuterApproximation,
        point: EvaluationPoint,
        order: QuadratureOrder,
        trace_weights: Floats,
        derivative_order: int,
        row_scores: Floats | None = None,
        includes_log_joint: bool = True,
    ) -> tuple[Evaluation, Floats, Floats]:
        """Return the derivatives in the parameters, the gradient in `v` without the prior's, and `d mode / d theta`.

        The gradients are partial derivatives. The Hessian is that of `h` with `v` profiled out.
        """
        evaluation = Evaluation.allocate_zeros(point.parameter_count)
        outer_gradient = np.zeros_like(mode.effects)
        mixed_hessian = np.zeros((len(mode.effects), point.parameter_count))

        def differentiate_block(block: Block) -> tuple[Evaluation, Floats, Floats]:
            posterior = mode.retained_posteriors.get(block) or self.integrate_block(block, point, order, True)
            result = _differentiate_posterior(posterior, point, trace_weights, derivative_order, includes_log_joint)
            if row_scores is not None:
                add_row_gradients(block, posterior.workspaces, point, posterior.group_weights, row_scores)
            return result

        for block_evaluation, block_outer_gradient, block_mixed_hessian in stream_blocks(
            differentiate_block, self.submodel.blocks
        ):
            evaluation.add_in_place(block_evaluation)
            outer_gradient += block_outer_gradient
            mixed_hessian += block_mixed_hessian
        self._stale_posteriors = mode.retained_posteriors
        sensitivity = mode.factorization.solve_system(mixed_hessian)
        evaluation.hessian += (mixed_hessian.T * self.effect_weights) @ sensitivity
        return evaluation, outer_gradient, sensitivity


def _select_random_keys(workspace: TermWorkspace) -> tuple[str, ...]:
    return list_derivative_keys(2, workspace.random_keys)


def _expand_posterior(
    posterior: BlockPosterior, point: EvaluationPoint
) -> tuple[float, float, Floats, list[tuple[Ints, Floats]]]:
    """Return the block's log integral, its log Jacobian, and its gradient and flat Hessian terms in `v`."""
    log_integral, log_jacobian = 0.0, 0.0
    row_terms: list[tuple[Ints, Floats]] = []
    group_terms: list[tuple[Ints, Floats]] = []
    for outer in posterior.batches:
        weights = 1.0 if posterior.group_weights is None else posterior.group_weights[outer.batch.group_slice]
        log_integral += (outer.batch.log_integrals * weights).sum()
        if isinstance(outer.batch, LaplaceBatch):
            log_jacobian += (outer.batch.transform.log_jacobian * weights).sum()
        if outer.incidence.is_dense and group_terms:
            group_terms[0][1][:] += outer.compute_group_hessians()
        else:
            group_terms.append((outer.incidence.flat_indices, outer.compute_group_hessians()))
        row_terms += outer.list_row_hessians()
    gradient = accumulate_outer_gradient(posterior.workspaces, point, posterior.relative_weights)
    return log_integral, log_jacobian, gradient, row_terms + group_terms


def _differentiate_posterior(
    posterior: BlockPosterior,
    point: EvaluationPoint,
    trace_weights: Floats,
    derivative_order: int,
    includes_log_joint: bool,
) -> tuple[Evaluation, Floats, Floats]:
    """Return the block's derivatives in the parameters, its gradient in `v`, and its mixed Hessian.

    Both gradients are the log determinant's, plus the log integrals' if `includes_log_joint`.
    """
    evaluation, workspaces = Evaluation.allocate_zeros(point.parameter_count), posterior.workspaces
    mixed_hessian = np.zeros((len(point.outer_effects), point.parameter_count))
    for outer in posterior.batches:
        score_factor = derivatives.compute_score_factor(outer.batch, point)
        if derivative_order > 1:
            weights = None if posterior.group_weights is None else posterior.group_weights[outer.batch.group_slice]
            evaluation.hessian += derivatives.compute_hessian(outer.batch, point, score_factor, weights)
        mixed_hessian += outer.compute_mixed_hessian(point, score_factor)
        for chunk in () if includes_log_joint else outer.batch.iterate_chunks():
            for adjoint in chunk.workspace.adjoints.values():
                adjoint[:] = 0
        outer.add_log_determinant_adjoints(point, trace_weights)
    if includes_log_joint:
        derivatives.propagate_transform_adjoint(workspaces, posterior.transform, posterior.transform_adjoint)
    evaluation.gradient += accumulate_gradient(workspaces, point, posterior.group_weights)
    return evaluation, accumulate_outer_gradient(workspaces, point, posterior.relative_weights), mixed_hessian
