"""The posterior moments of all factors, from the normal approximation to the outer effects."""

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.likelihood.blocks import Block
from hurdlemix.likelihood.integrators.inner import derivatives
from hurdlemix.likelihood.integrators.order import QuadratureOrder
from hurdlemix.likelihood.integrators.outer_log_joint import OuterApproximation, OuterLogJoint
from hurdlemix.likelihood.integrators.posterior import JointPosterior, LatentMoments, OuterRegression
from hurdlemix.likelihood.submodel import SubmodelData
from hurdlemix.likelihood.workspace import (
    EvaluationPoint,
)
from hurdlemix.linalg.segments import sort_by_segment
from hurdlemix.runtime.threads import map_blocks


def allocate_moments(submodel: SubmodelData) -> list[LatentMoments]:
    """Return zeros for each factor."""
    size = len(submodel.parameter_indices)
    return [LatentMoments.allocate_zeros(factor.level_count, factor.latent_count, size) for factor in submodel.factors]


def compute_moments(
    log_joint: OuterLogJoint,
    mode: OuterApproximation,
    sensitivity: Floats,
    point: EvaluationPoint,
    order: QuadratureOrder,
) -> tuple[list[LatentMoments], JointPosterior]:
    """Return each factor's moments and their dependence, given the `sensitivity` of `mode` to the parameters."""
    moments, outer_factors = allocate_moments(log_joint.submodel), log_joint.submodel.factors[1:]
    covariance = mode.factorization.compute_selected_inverse()
    regressions = [_store_inner_moments(log_joint, moments[0], point, order, covariance, sensitivity)]
    for factor, factor_moments in zip(outer_factors, moments[1:], strict=True):
        indices, level_count = factor.effect_indices.T, factor.level_count
        flat_indices = log_joint.layout.get_flat_indices(indices[:, :, np.newaxis], indices[:, np.newaxis])
        factor_moments.mean, factor_moments.covariance = mode.effects[indices], covariance[flat_indices]
        factor_moments.sensitivity = sensitivity[indices]
        unit_vectors = np.tile(np.eye(factor.latent_count), (level_count, 1))
        level_bounds = np.arange(level_count + 1) * factor.latent_count
        regressions.append(OuterRegression(level_bounds, indices.ravel(), unit_vectors))
    return moments, JointPosterior(log_joint.layout, covariance, tuple(regressions))


def _store_inner_moments(
    log_joint: OuterLogJoint,
    moments: LatentMoments,
    point: EvaluationPoint,
    order: QuadratureOrder,
    covariance: Floats,
    sensitivity: Floats,
) -> OuterRegression:
    """Fill in the inner factor's `moments`, linearised in `v`, and return its regression on `v`."""

    def store_block(block: Block) -> list[tuple[Ints, Ints, Floats]]:
        elements: list[tuple[Ints, Ints, Floats]] = []
        for outer in log_joint.integrate_block(block, point, order, needs_derivatives=True).batches:
            batch, outer_indices = outer.batch, outer.incidence.outer_indices
            moments.store_batch(block, batch, derivatives.compute_score_factor(batch, point))
            levels = block.level_indices[batch.group_slice]
            # d E[u] / d v = Cov(u, l_v), as (group_count, local_count, inner_count).
            regression = outer.score_factor @ batch.latent_factor.transpose(1, 2, 0)
            local_covariance = covariance[outer.incidence.flat_indices]
            moments.covariance[levels] += regression.swapaxes(1, 2) @ (local_covariance @ regression)
            moments.sensitivity[levels] += regression.swapaxes(1, 2) @ sensitivity[outer_indices]
            nonzero = np.nonzero(regression.any(axis=2))
            elements.append((levels[nonzero[0]], outer_indices[nonzero], regression[nonzero]))
        return elements

    batch_elements = [item for items in map_blocks(store_block, log_joint.submodel.blocks) for item in items]
    levels, outer_indices, coefficients = (np.concatenate(arrays) for arrays in zip(*batch_elements, strict=True))
    permutation, level_bounds = sort_by_segment(levels, len(moments.mean))
    return OuterRegression(level_bounds, outer_indices[permutation], coefficients[permutation])
