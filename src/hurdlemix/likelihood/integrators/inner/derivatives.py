"""Derivatives of the groups' log integrals, from either kind of batch.

With `l` the log-likelihood given the latents, the gradient is `E[dl]` (Fisher's identity) and the Hessian is
`E[d2l] + Var(dl)` (Louis 1982, JRSS B 44, 226-233). Expectations are over each group's posterior.
"""

from itertools import combinations_with_replacement

import numpy as np

from hurdlemix.arrays import Floats, compute_max, get_identity
from hurdlemix.likelihood.derivative_keys import list_derivative_keys, make_derivative_key
from hurdlemix.likelihood.integrators.inner.batches import Batch, LaplaceBatch, QuadratureBatch
from hurdlemix.likelihood.integrators.inner.modes import NodeTransform, add_mode_adjoints
from hurdlemix.likelihood.predictors import compute_run_products
from hurdlemix.likelihood.workspace import EvaluationPoint, TermWorkspace


def allocate_transform_adjoint(transform: NodeTransform | None, uses_quadrature: bool) -> Floats | None:
    """Return zeros (inner_count, 1 + inner_count, group_count) if there are nodes that follow the modes."""
    if transform is None or not uses_quadrature:
        return None
    inner_count, group_count = transform.center.shape
    return np.zeros((inner_count, 1 + inner_count, group_count))


def add_mean_scores(batch: Batch, point: EvaluationPoint, transform_adjoint: Floats | None = None) -> None:
    """Add each row's posterior mean derivatives to its adjoints.

    If given, `transform_adjoint` gains `E[g (1, z)']`, where `g` is the gradient of the log joint density in the
    latents. That is the derivative of the quadrature sum with respect to the node transform.
    """
    for chunk in batch.iterate_chunks():
        workspace = chunk.workspace
        for key, adjoint in workspace.adjoints.items():
            if key not in chunk.jet:
                continue
            count = point.predictors[key].multiplier_count
            if isinstance(batch, LaplaceBatch) or transform_adjoint is None or count == 1:
                adjoint[:count] += batch.compute_mean_score(chunk, key, count)
                continue
            moments = batch.compute_standard_moments(chunk, key, count)
            products = (workspace.inner_loadings[key][:, np.newaxis] * moments).reshape(-1, len(workspace.y))
            sums = workspace.groups.sum_rows(products)
            transform_adjoint[..., batch.group_slice] += sums.T.reshape(count - 1, count, -1)
            adjoint[:count] += batch.to_latent_moments(chunk, moments)
    if transform_adjoint is not None and isinstance(batch, QuadratureBatch):
        prior_moments = (batch.latents * batch.weights) @ batch.grid.nodes
        transform_adjoint[..., batch.group_slice] -= prior_moments.transpose(0, 2, 1)


def propagate_transform_adjoint(
    workspaces: list[TermWorkspace],
    transform: NodeTransform | None,
    transform_adjoint: Floats | None,
    tolerance: float = 0,
) -> None:
    """Add the derivative through the mode and its Hessian, which makes the gradient exact for the quadrature sum.

    It vanishes for an exact integral, and is skipped if no element of the adjoint reaches `tolerance`.
    """
    if transform is None or transform_adjoint is None:
        return
    size, factor, center_adjoint = len(transform_adjoint), transform.cholesky_factor, transform_adjoint[:, 0]
    scale_adjoint = np.einsum("cag,cbg->abg", factor, transform_adjoint[:, 1:]) + get_identity(size)[:, :, np.newaxis]
    if max(compute_max(np.abs(scale_adjoint)), compute_max(np.abs(center_adjoint))) < tolerance:
        return
    for row in range(size - 1):
        scale_adjoint[row, row + 1 :] = scale_adjoint[row + 1 :, row]
    hessian_adjoint = np.einsum("abg,cbg->acg", np.einsum("abg,bcg->acg", factor, scale_adjoint), factor)
    workspaces = [workspace for workspace in workspaces if workspace.inner_loadings]
    jets = [
        workspace.compute_jet(
            workspace.add_inner_effects(transform.center),
            list_derivative_keys(1, workspace.term.predictor_keys, "".join(workspace.inner_loadings)),
        )
        for workspace in workspaces
    ]
    row_adjoints = [workspace.groups.broadcast_to_rows(hessian_adjoint) for workspace in workspaces]
    add_mode_adjoints(workspaces, jets, transform, row_adjoints, center_adjoint)


def add_log_determinant_adjoints(batch: LaplaceBatch, row_covariances: list[Floats] | None = None) -> None:
    """Add the derivative of Laplace's log determinant. The default `row_covariances` are the inner latents' alone."""
    chunks, factor = batch.iterate_chunks(), batch.transform.cholesky_factor
    workspaces, jets = [chunk.workspace for chunk in chunks], [chunk.jet for chunk in chunks]
    if row_covariances is None:
        covariance = np.einsum("abg,cbg->acg", factor, factor)
        row_covariances = [workspace.groups.broadcast_to_rows(covariance) for workspace in workspaces]
    add_mode_adjoints(workspaces, jets, batch.transform, row_covariances, np.zeros_like(batch.mean))


def compute_score_factor(batch: Batch, point: EvaluationPoint) -> Floats:
    """Return the covariance factor of each group's score `dl`, shape (parameter_count, group_count, factor_size)."""
    scores = np.zeros((point.parameter_count, batch.group_count, batch.node_count))
    for chunk in batch.iterate_chunks():
        workspace = chunk.workspace
        for key in workspace.columns:
            columns = workspace.compute_effective_columns(key, point)
            sums = workspace.groups.sum_products(columns, batch.compute_node_scores(chunk, key))
            scores[point.predictors[key].parameter_slice] += batch.expand_nodes(chunk, sums)
    for predictor in point.predictors.values():
        for inner_index, run in predictor.runs:
            if inner_index:
                batch.multiply_by_latent(scores[predictor.parameter_slice][run], inner_index - 1)
    if isinstance(batch, QuadratureBatch) and batch.affine_matrix is None:
        scores[-batch.node_count :] = batch.latents  # the scores of the classes' log masses
    return batch.to_covariance_factor(scores)


def compute_hessian(
    batch: Batch, point: EvaluationPoint, score_factor: Floats | None, group_weights: Floats | None = None
) -> Floats:
    """Return the sum of Louis's identity over the groups, shape (parameter_count, parameter_count).

    `score_factor` is `None` if there are no latents. `group_weights` has shape (group_count,).
    """
    hessian = np.zeros((point.parameter_count, point.parameter_count))
    for chunk in batch.iterate_chunks():
        workspace = chunk.workspace
        columns = {key: workspace.compute_effective_columns(key, point) for key in workspace.columns}
        for key, other_key in combinations_with_replacement(columns, 2):
            predictor, other = point.predictors[key], point.predictors[other_key]
            shape = predictor.multiplier_count, other.multiplier_count
            moments = batch.compute_mean_hessian(chunk, make_derivative_key(key, other_key), shape)
            if group_weights is not None:
                moments = moments * workspace.groups.broadcast_to_rows(group_weights)
            products = compute_run_products(columns[key], predictor, columns[other_key], other, moments)
            hessian[predictor.parameter_slice, other.parameter_slice] += products
            if key != other_key:
                hessian[other.parameter_slice, predictor.parameter_slice] += products.T
    if score_factor is not None:
        if group_weights is not None:
            score_factor = score_factor * np.sqrt(group_weights)[:, np.newaxis]
        flat_factor = score_factor.reshape(len(score_factor), -1)
        hessian += np.dot(flat_factor, flat_factor.T)
    return hessian
