"""Mean-variance adaptive quadrature (Rabe-Hesketh, Skrondal and Pickles 2005, J. Econometrics 128, 301-323).

The mode and its Hessian describe a truncated, flat or bimodal posterior badly, and can be discontinuous in the
parameters. Here the nodes are centred and scaled by the posterior moments instead. They move only when the moments
have changed substantially, so near a maximum the sum is smooth, and its derivatives are plain posterior means.
"""

from collections.abc import Iterator

import numpy as np

from hurdlemix.arrays import Floats, get_identity
from hurdlemix.likelihood.integrators.inner.batches import (
    BatchLimits,
    KeySelector,
    QuadratureBatch,
    iterate_quadrature_batches,
)
from hurdlemix.likelihood.integrators.inner.grids import NON_GAUSSIAN_NODE_COUNT, Grid
from hurdlemix.likelihood.integrators.inner.modes import NodeTransform
from hurdlemix.likelihood.workspace import TermWorkspace

_MAX_ITERATIONS = 60
_MAX_REFINEMENTS = 2  # iterations within `_TOLERANCE`; the moments of a non-smooth posterior never converge exactly
# Mismatches between nodes and moments: in node SDs for a mean, and relative for an SD.
_TOLERANCE = 0.25
_LARGE_MISMATCH = 0.6  # another iteration is likely to follow, so derivatives are skipped
_FAILED_MISMATCH = 2.0


def build_prior_transform(inner_count: int, group_count: int) -> NodeTransform:
    """Return the identity transform, whose nodes cover the prior."""
    center = np.zeros((inner_count, group_count))
    return NodeTransform(center, get_identity(inner_count)[:, :, np.newaxis].repeat(group_count, axis=2), center)


def iterate_moment_matched_batches(
    workspaces: list[TermWorkspace],
    grid: Grid,
    transform: NodeTransform,
    select_keys: KeySelector,
    group_array_count: int,
    limits: BatchLimits,
) -> Iterator[QuadratureBatch]:
    """As `iterate_quadrature_batches`, updating `transform` in place until it matches the posterior moments."""

    def rebuild_batch(group_slice: slice, selector: KeySelector) -> QuadratureBatch:
        center = transform.center[:, group_slice]
        sliced = NodeTransform(center, transform.cholesky_factor[..., group_slice], center)
        log_weights = grid.log_weights + sliced.log_jacobian[:, np.newaxis]
        affine_matrix = sliced.build_affine_matrix()
        return QuadratureBatch(workspaces, group_slice, grid, affine_matrix, log_weights, selector, limits)

    unit_matrix = get_identity(len(transform.center))
    initial_selector = select_keys if transform.center.any() else _select_value_key
    for batch in iterate_quadrature_batches(workspaces, grid, transform, initial_selector, group_array_count, limits):
        center, factor = transform.center[:, batch.group_slice], transform.cholesky_factor[..., batch.group_slice]
        refinement_count, selector, failed_mask = 0, initial_selector, np.zeros(batch.group_count, dtype=bool)
        for iteration in range(_MAX_ITERATIONS):
            shift, scale = _compute_standardized_moments(batch)
            mismatch = np.maximum(np.abs(shift).max(axis=1), np.abs(scale - unit_matrix).max(axis=(1, 2)))
            mismatch[~np.isfinite(batch.log_integrals)] = 0
            # Louis's identity amplifies a mismatch by the posterior precision, so narrow posteriors need less of it.
            tolerance = _TOLERANCE * np.einsum("aag->ag", factor).min(axis=0).clip(0.01, 1)
            refinement_count += mismatch.max() < _TOLERANCE
            if (mismatch < tolerance).all() or refinement_count > _MAX_REFINEMENTS:
                break
            update_mask = mismatch > tolerance / 2
            center += np.where(update_mask, np.einsum("abg,gb->ag", factor, shift), 0)
            factor[:] = np.where(update_mask, np.einsum("abg,gbc->acg", factor, scale), factor)
            if not iteration:  # a posterior outside the cached nodes is located sooner from the prior
                reset_mask = (np.abs(shift) > 0.9 * grid.nodes[-1, 1:]).any(axis=1)
                center[:, reset_mask], factor[..., reset_mask] = 0, unit_matrix[:, :, np.newaxis]
            selector = select_keys if mismatch.max() < _LARGE_MISMATCH else _select_value_key
            batch = rebuild_batch(batch.group_slice, selector)
        else:
            failed_mask = mismatch > _FAILED_MISMATCH
        if selector(workspaces[0]) != select_keys(workspaces[0]):
            batch = rebuild_batch(batch.group_slice, select_keys)
        batch.log_integrals[failed_mask] = np.nan  # so that the optimiser rejects these parameters
        yield batch


def _select_value_key(workspace: TermWorkspace) -> tuple[str, ...]:
    return ("",)


def _compute_standardized_moments(batch: QuadratureBatch) -> tuple[Floats, Floats]:
    """Return the posterior mean (group_count, d) and covariance Cholesky factor (group_count, d, d) of `z`."""
    grid, size = batch.grid, len(batch.grid.node_counts)
    moments = np.nan_to_num(batch.weights @ grid.node_products.T).reshape(-1, size + 1, size + 1)[..., 1:]
    mean = moments[:, 0]
    covariance = moments[:, 1:] - mean[:, :, np.newaxis] * mean[:, np.newaxis]
    # If one node has all the weight, the SD is bounded only by the node spacing, and at the grid's edge not at all.
    resolution = [9 / count**2 if count >= NON_GAUSSIAN_NODE_COUNT else 1 / count for count in grid.node_counts]
    ridge = np.array(resolution) + (mean / 3) ** 2
    ridge *= (ridge / (ridge + np.abs(np.einsum("gaa->ga", covariance)))) ** 3
    return mean, np.linalg.cholesky(covariance + ridge[:, :, np.newaxis] * get_identity(size))
