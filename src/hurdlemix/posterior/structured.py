"""The joint posterior of all latent effects at an estimate."""

from itertools import product

import numpy as np
from scipy import sparse

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design.types import Design
from hurdlemix.errors import DataError
from hurdlemix.estimation.result import Estimate
from hurdlemix.estimation.structured import options
from hurdlemix.estimation.structured.likelihood import build_structured_objective
from hurdlemix.estimation.structured.objective import SiteObjective
from hurdlemix.likelihood.gaussian.posterior import GaussianPosterior
from hurdlemix.likelihood.gaussian.state import LatentState
from hurdlemix.likelihood.integrators.sites import SiteEvaluation, SiteTolerance
from hurdlemix.linalg.stacked import multiply_matrices
from hurdlemix.runtime.threads import map_columns


def compute_latent_posterior(
    design: Design, estimate: Estimate
) -> tuple[LatentState, dict[str, Floats], dict[str, Floats], dict[str, Floats]]:
    """Return the joint posterior, and by grouping factor the `mean`, `covariance` and `sensitivity` of `Posterior`."""
    layout, theta = estimate.layout, estimate.theta
    objectives = build_structured_objective(design, estimate, keeps_unused_nodes=True).objectives

    def evaluate_submodel(objective: SiteObjective) -> SiteEvaluation:
        tolerance = SiteTolerance(options.POSTERIOR_RESIDUAL)
        if evaluation := objective.integrator.evaluate_loglik(
            layout.compute_linear_parameters(theta), objective.sites, tolerance
        ):
            return evaluation
        raise DataError(
            "The latent effects cannot be found at these estimates: see the fit's problems and simplify the model."
        )

    evaluations = map_columns(evaluate_submodel, objectives, options.estimate_row_passes(design))
    state = _assemble_state(evaluations, layout.compute_linear_jacobian(theta))
    means: dict[str, Floats] = {}
    covariances: dict[str, Floats] = {}
    sensitivities: dict[str, Floats] = {}
    for name, structure in layout.factors.items():
        slices = [state.slices[name, index] for index in range(structure.pattern.shape[1])]
        latents = np.column_stack([state.mean[each] for each in slices])
        loadings = estimate.values.effects[name].loadings
        covariance = np.zeros((len(latents), len(slices), len(slices)))
        for evaluation in evaluations:
            _store_level_covariances(evaluation, name, covariance)
        slopes = layout.compute_linear_jacobian(theta)[:, layout.get_linear_slices()[name]]
        moved = np.stack([structure.build_loadings(row) for row in slopes], axis=-1)
        means[name], covariances[name] = latents @ loadings.T, loadings @ covariance @ loadings.T
        sensitivities[name] = loadings @ np.stack([state.sensitivity[each] for each in slices], axis=1)
        sensitivities[name] += np.tensordot(latents, moved, (1, 1))
    return state, means, covariances, sensitivities


def _assemble_state(evaluations: list[SiteEvaluation], jacobian: Floats) -> LatentState:
    submodels = [evaluation.submodel for evaluation in evaluations]
    components = [
        (each.name, each.latent_index, each.process.node_count) for one in submodels for each in one.components
    ]
    node_start, smooth_start = 0, sum(size for _, _, size in components)
    for dense in (submodel.dense for submodel in submodels):
        components += [
            (name, 0, each.stop - each.start) for name, (_, each) in zip(dense.names, dense.penalized, strict=True)
        ]
    size, column_start = sum(size for _, _, size in components), smooth_start
    mean = np.zeros(size)
    sensitivity = np.zeros((size, len(jacobian)))
    covariance = np.zeros((size - smooth_start,) * 2)
    triplets: list[tuple[Floats, Ints, Ints]] = [(np.zeros(0), np.zeros(0, dtype=np.intp), np.zeros(0, dtype=np.intp))]
    for evaluation in evaluations:
        approximation, linearization = evaluation.fixed_point.approximation, evaluation.linearize_posterior()
        means, posterior = approximation.means, approximation.posterior
        nodes, columns = node_start + np.arange(len(means.nodes)), column_start + np.arange(len(means.coefficients))
        mean[nodes], mean[columns] = means.nodes[:, 0], means.coefficients[:, 0]
        chain = jacobian[:, linearization.parameter_indices].T
        sensitivity[nodes], sensitivity[columns] = linearization.nodes @ chain, linearization.coefficients @ chain
        covariance[np.ix_(*[columns - smooth_start] * 2)] = posterior.inverse_factor.T @ posterior.inverse_factor
        triplets += _list_data_precision(posterior, nodes, columns)
        node_start, column_start = node_start + len(nodes), column_start + len(columns)
    values, *indices = map(np.concatenate, zip(*triplets, strict=True))
    precision = sparse.coo_array((values, tuple(indices)), shape=(size, size))
    precision.eliminate_zeros()
    return LatentState(tuple(components), mean, sensitivity, precision, covariance)


def _list_data_precision(posterior: GaussianPosterior, nodes: Ints, columns: Ints) -> list[tuple[Floats, Ints, Ints]]:
    """Return values, rows and columns; `nodes` and `columns` give the submodel's indices in the latent vector."""
    if posterior.sparse is None:
        return []
    prior, (later, earlier, flat_indices) = posterior.prior, posterior.sparse.prior.structure.list_row_elements()
    triplets = [(posterior.sparse.assemble_row_elements()[flat_indices], nodes[later], nodes[earlier])]
    if len(columns):
        weighted = multiply_matrices(posterior.sparse.precision, prior.dense.columns)
        cross = posterior.sparse.prior.multiply_transpose(weighted) * prior.dense_scales
        triplets.append((cross.ravel(), np.tile(columns, len(nodes)), nodes.repeat(len(columns))))
    return triplets


def _store_level_covariances(evaluation: SiteEvaluation, name: str, output: Floats) -> None:
    """Set the elements of `output` (level_count, latent_count, latent_count) for one submodel's latents of a bar."""
    posterior, structure = evaluation.fixed_point.approximation.posterior, evaluation.submodel.structure
    if posterior.sparse is None or structure is None:
        return
    factor = posterior.regression * posterior.prior.dense_scales @ posterior.inverse_factor.T
    latents = [
        (component.latent_index, np.arange(nodes.start, nodes.stop))
        for component, nodes in zip(structure.components, structure.node_slices, strict=True)
        if component.name == name
    ]
    for (first, rows), (second, columns) in product(latents, repeat=2):
        selected = posterior.sparse.halved_inverse[structure.layout.get_flat_indices(rows, columns)]
        output[:, first, second] = selected * (1 + (first == second)) + (factor[rows] * factor[columns]).sum(axis=1)
