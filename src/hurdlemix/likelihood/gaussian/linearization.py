"""How the posterior mean moves with the parameters while the sites' precisions stay fixed."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.likelihood.derivative_keys import list_derivative_keys, make_derivative_key
from hurdlemix.likelihood.gaussian.sites import Approximation
from hurdlemix.likelihood.gaussian.submodel import LatentSubmodel
from hurdlemix.likelihood.gaussian.working_smooths import WorkingSmooths
from hurdlemix.linalg.stacked import multiply_matrices, multiply_vectors


@dataclass(frozen=True)
class Linearization:
    """Derivatives in the linear parameters `parameter_indices`, of which there are p."""

    parameter_indices: Ints
    hessian: Floats  # (p, p); exact among coefficients and among smooths, and otherwise the average information
    nodes: Floats  # (size, p) of the nodes' posterior mean
    coefficients: Floats  # (column_count, p) of the dense coefficients' posterior mean


def compute_coefficient_information(submodel: LatentSubmodel, approximation: Approximation) -> Floats:
    """Return `X' R X` for the submodel's `coefficient_indices`."""
    indices, variates = _list_coefficient_variates(submodel)
    variates = variates[:, np.isin(indices, submodel.coefficient_indices)]
    posterior = approximation.posterior
    return _multiply_stacks(
        variates, posterior.solve_means(multiply_matrices(posterior.site_precision, variates)).scores
    )


def linearize_posterior(
    submodel: LatentSubmodel, approximation: Approximation, fixed_predictors: list[dict[str, Any]]
) -> Linearization:
    """Return the derivatives, with the average information of Gilmour, Thompson and Cullis (1995).

    A parameter of the prior has the working variate w = X or dC g, for the posterior score g. It moves the posterior
    mean by `(I - Sigma T) w`, and the information is `w' R w`, halved between two parameters that set variances.
    """
    posterior, means, prior = approximation.posterior, approximation.means, approximation.posterior.prior
    indices, variates = _list_coefficient_variates(submodel)
    coefficient_count, variate_list = len(indices), [variates]
    node_changes, dense_changes = [], []
    for perturbation in prior.sparse.list_perturbations(means.scores, means.nodes) if prior.sparse else ():
        node_changes.append((len(indices), perturbation.node_slice, perturbation.nodes))
        indices.append(perturbation.parameter_index)
        variate_list.append(perturbation.predictors[:, np.newaxis])
    for parameter_index, columns in prior.dense.penalized:
        products = (prior.dense.columns[:, columns] @ means.scores.mT).sum(axis=0)[:, 0]
        dense_changes.append((len(indices), columns, products))
        indices.append(parameter_index)
        variate_list.append((2 * prior.dense_scales[columns] * products)[np.newaxis] @ prior.dense.columns[:, columns])
    variates = np.concatenate(variate_list, axis=1)
    fixed_indices, cross_derivatives, fixed_hessian = _differentiate_rows(submodel, approximation, fixed_predictors)

    count = len(indices)
    weighted = multiply_matrices(posterior.site_precision, variates)
    response = posterior.solve_means(np.concatenate([-weighted, cross_derivatives], axis=1))
    hessian = np.zeros((count + len(fixed_indices),) * 2)
    hessian[:count] = _multiply_stacks(variates, response.scores)
    hessian[count:, :count] = hessian[:count, count:].T
    hessian[count:, count:] = _multiply_stacks(cross_derivatives, response.predictors[:, count:])
    hessian[coefficient_count:, coefficient_count:] /= 2
    hessian[count:, count:] += fixed_hessian
    if dense_changes:
        smooths, positions = WorkingSmooths.from_approximation(approximation), [each[0] for each in dense_changes]
        sds = np.array([prior.dense_scales[columns.start] for _, columns in prior.dense.penalized])
        hessian[np.ix_(positions, positions)] = smooths.evaluate_derivatives(sds).hessian
    for matrix, changes in ((response.nodes, node_changes), (response.coefficients, dense_changes)):
        for position, rows, change in changes:
            matrix[rows, position] += change
    all_indices = np.array(indices + fixed_indices, dtype=np.intp)
    return Linearization(all_indices, (hessian + hessian.T) / 2, response.nodes, response.coefficients)


def _multiply_stacks(first: Floats, second: Floats) -> Floats:
    """Return the inner products between two stacks of vectors (k, r, n)."""
    return (first @ second.mT).sum(axis=0)


def _list_coefficient_variates(submodel: LatentSubmodel) -> tuple[list[int], Floats]:
    """Return the indices and the columns (k, coefficient_count, n) of the latent predictors' coefficients."""
    effects = [submodel.fixed[key] for key in submodel.latent_keys]
    variates = np.zeros((len(effects), sum(len(each.columns) for each in effects), submodel.row_count))
    indices: list[int] = []
    for key_index, each in enumerate(effects):
        variates[key_index, len(indices) : len(indices) + len(each.columns)] = each.columns
        indices += range(each.parameter_slice.start, each.parameter_slice.stop)
    return indices, variates


def _differentiate_rows(
    submodel: LatentSubmodel, approximation: Approximation, fixed_predictors: list[dict[str, Any]]
) -> tuple[list[int], Floats, Floats]:
    """Differentiate the rows' log-likelihood at the posterior mean, in the coefficients of predictors without latents.

    Returns:
        Their q indices, the derivatives (k, q, n) of the latent predictors' scores, and their own Hessian (q, q).
    """
    indices: list[int] = []
    positions = {}
    for key, effects in submodel.fixed.items():
        if key not in submodel.latent_keys:
            positions[key] = slice(len(indices), len(indices) + len(effects.columns))
            indices += range(effects.parameter_slice.start, effects.parameter_slice.stop)
    cross_derivatives = np.zeros((len(submodel.latent_keys), len(indices), submodel.row_count))
    hessian = np.zeros((len(indices), len(indices)))
    for term, site, fixed in zip(submodel.terms, approximation.sites, fixed_predictors, strict=True):
        if not fixed:
            continue
        jet = term.compute_jet(
            term.select_vector(approximation.mean), fixed, list_derivative_keys(2, term.term.predictor_keys)
        )
        constant = term.evaluate_constant(fixed, 2)
        columns = {key: submodel.fixed[key].columns[:, term.rows] for key in fixed}
        covariance = term.select_matrix(approximation.posterior.covariance)
        leverages = (site.precision * covariance).sum(axis=(0, 1)).clip(0, 1)
        slopes = {key: np.array([jet[make_derivative_key(key, other)] for other in term.latent_keys]) for key in fixed}
        for key, other_key in product(fixed, repeat=2):
            second = jet[name := make_derivative_key(key, other_key)] + constant.get(name, 0.0)
            # A row that its latents fit closely informs these coefficients as a Gaussian row does its variance.
            explained = (slopes[key] * multiply_vectors(covariance, slopes[other_key])).sum(axis=0)
            second = (1 - leverages) * second - explained / 2
            hessian[positions[key], positions[other_key]] += (
                term.apply_weights(second) * columns[key] @ columns[other_key].T
            )
        for key, (key_index, latent_key) in product(fixed, zip(term.key_indices, term.latent_keys, strict=True)):
            second = term.apply_weights(jet[make_derivative_key(key, latent_key)])
            cross_derivatives[key_index][positions[key], term.rows] += second * columns[key]
    return indices, cross_derivatives, hessian
