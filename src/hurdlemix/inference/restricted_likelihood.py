"""Fisher scoring on the restricted likelihood of a working model.

With V_j the derivative of the covariance V in parameter j, and P = V^-1 - V^-1 X (X' V^-1 X)^-1 X' V^-1, the score is
(y' P V_j P y - trace(P V_j)) / 2 and the expected information is trace(P V_j P V_k) / 2 (Harville, 1977).
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hurdlemix.arrays import Floats, split_rows
from hurdlemix.inference.working_model import CovarianceBlock, WorkingModel
from hurdlemix.runtime.threads import map_blocks, stream_blocks

_MAX_ITERATIONS = 6
_STEP_TOLERANCE = 0.05  # in standard errors
_SINGULAR_VARIANCE = 1e-4  # relative to the sampling variance of one level's effect
_MIN_SCALE = 0.1


@dataclass(frozen=True)
class RestrictedEvaluation:
    """The restricted likelihood's derivatives in k parameters, and the estimator of p coefficients, at one point."""

    parameters: Floats  # (k,)
    quadratic_forms: Floats  # (k,); y' P V_j P y
    traces: Floats  # (k,); trace(P V_j)
    information: Floats  # (k, k)
    coefficient_step: Floats  # (p,); the generalised least-squares estimate
    coefficient_covariance: Floats  # (p, p)
    covariance_derivatives: Floats  # (k, p, p); of that estimator's covariance, with its weights fixed

    @cached_property
    def unrestricted_traces(self) -> Floats:
        """trace(V^-1 V_j), shape (k,)."""
        return self.traces + (self.covariance_derivatives * np.linalg.inv(self.coefficient_covariance)).sum(axis=(1, 2))

    @cached_property
    def parameter_factor(self) -> Floats:
        """A factor of the inverse information, shape (k, rank). It omits parameters aliased with the coefficients."""
        diagonal = self.information.diagonal()
        is_informed = diagonal > 1e-14 * self.unrestricted_traces**2 + 1e-200
        scales = is_informed / np.sqrt(np.where(is_informed, diagonal, 1))
        eigenvalues, eigenvectors = np.linalg.eigh(self.information * scales * scales[:, np.newaxis])
        is_positive = eigenvalues > 1e-8
        return scales[:, np.newaxis] * eigenvectors[:, is_positive] / np.sqrt(eigenvalues[is_positive])

    def solve_information(self, score: Floats) -> Floats:
        return self.parameter_factor @ (score @ self.parameter_factor)


def evaluate_restricted_likelihood(model: WorkingModel, parameters: Floats) -> RestrictedEvaluation:
    """Evaluate by Woodbury's identity: P = B - F R F', with B the inverse of V's block-diagonal part and F = B U."""
    size, block_count, scale_count = len(model.constant_products), len(model.covariance_basis), model.scale_count
    precisions = 1 / parameters[:scale_count]
    scaled_products = model.scale_products * precisions[:, np.newaxis, np.newaxis]
    products = model.constant_products + scaled_products.sum(axis=0)
    sandwiches = np.zeros((len(parameters), size, size))  # F' V_j F
    sandwiches[:scale_count] = scaled_products = scaled_products * precisions[:, np.newaxis, np.newaxis]
    traces, information = np.zeros(len(parameters)), np.zeros((len(parameters), len(parameters)))

    if model.inner:
        basis = model.covariance_basis
        inverse = np.linalg.inv(model.constant_covariance + (basis.T @ parameters[:block_count]).T)
        level_blocks = split_rows(len(inverse), block_count * model.columns[0].size)

        def multiply_levels(levels: slice) -> tuple[Floats, Floats]:
            solved = inverse[levels] @ model.columns[levels]  # F
            stacked = solved.reshape(-1, size)
            applied = (basis[:, levels] @ solved).reshape(block_count, len(stacked), size)
            return model.columns[levels].reshape(-1, size).T @ stacked, stacked.T @ applied

        for level_products, level_sandwiches in stream_blocks(multiply_levels, level_blocks):
            products += level_products
            sandwiches[:block_count] += level_sandwiches
    solution = _invert_mixed_model_equations(model, parameters[block_count:], products)
    if model.outer:
        sandwiches[block_count:] = products @ model.outer_basis @ products
    residualizer = np.eye(size) - solution @ products
    weighted = solution @ sandwiches

    block_weighted, block_information = weighted[:block_count], information[:block_count, :block_count]
    traces[:block_count] -= block_weighted.trace(axis1=1, axis2=2)
    traces[:scale_count] += model.scale_residual_counts * precisions
    block_information += _compute_inner_products(block_weighted, block_weighted.swapaxes(1, 2))
    scale_terms = model.scale_residual_counts * precisions - 2 * (scaled_products * solution).sum(axis=(1, 2))
    block_information[:scale_count, :scale_count] += np.diag(precisions * scale_terms)
    if model.inner:
        ratios = inverse @ basis
        traces[:block_count] += np.einsum("kgii->k", ratios)
        block_information += _compute_inner_products(ratios, ratios.swapaxes(2, 3))

        def compute_leverages(levels: slice) -> Floats:
            columns = model.columns[levels]
            return (columns.reshape(-1, size) @ solution).reshape(columns.shape) @ columns.swapaxes(1, 2)

        # Only the diagonal blocks of U R U' enter trace(R F' V_j B V_k F).
        leverages = inverse @ np.concatenate(map_blocks(compute_leverages, level_blocks)) @ inverse
        block_information -= 2 * _compute_inner_products(basis @ leverages, ratios)
    if model.outer:
        information[block_count:] = _compute_inner_products(
            model.outer_basis, residualizer.T @ sandwiches @ residualizer
        )
        information[:block_count, block_count:] = information[block_count:, :block_count].T
        traces[block_count:] = (model.outer_basis * (products @ residualizer)).sum(axis=(1, 2))

    coefficients, residuals = slice(size - 1 - len(model.coefficient_indices), size - 1), residualizer[:, -1]
    return RestrictedEvaluation(
        parameters=parameters,
        quadratic_forms=sandwiches @ residuals @ residuals,
        traces=traces,
        information=(information + information.T) / 4,
        coefficient_step=-residuals[coefficients],
        coefficient_covariance=solution[coefficients, coefficients],
        covariance_derivatives=weighted[:, coefficients] @ solution[:, coefficients],
    )


def _invert_mixed_model_equations(model: WorkingModel, outer_parameters: Floats, products: Floats) -> Floats:
    """Return R, shape (m, m), by a form that allows a singular G. The response's row and column are 0."""
    size = len(products) - 1
    is_fixed = np.arange(size) >= size - len(model.coefficient_indices)
    prior = np.diag(1.0 * is_fixed)
    if model.outer:
        prior += (model.outer_basis.T @ outer_parameters)[:-1, :-1]
    ridge = np.where(is_fixed, 1e-12 * products.diagonal()[:-1] + 1e-14, 1.0)
    solution = np.zeros(products.shape)
    solution[:-1, :-1] = np.linalg.solve(prior @ products[:-1, :-1] + np.diag(ridge), prior)
    return solution


def _compute_inner_products(first: Floats, second: Floats) -> Floats:
    """Return the inner products of two stacks of equal-sized arrays."""
    size = math.prod(first.shape[1:])
    return first.reshape(len(first), size) @ second.reshape(len(second), size).T


def maximize_restricted_likelihood(
    model: WorkingModel, start: RestrictedEvaluation, is_restricted: bool, uses_pearson_scale: bool
) -> tuple[RestrictedEvaluation, Floats]:
    """Return the evaluation at the restricted estimates, and how far the constraint G >= 0 raises them, shape (k,).

    The working model only approximates the likelihood, so its score is first calibrated to make the fitted
    parameters a stationary point, as they are of the exact likelihood. Only the restriction then moves them.

    Args:
        model: The working model.
        start: Its evaluation at `model.parameters`.
        is_restricted: Whether the fit already maximised the restricted likelihood.
        uses_pearson_scale: Whether a scale rises to Pearson's estimate where that exceeds the family's.
    """
    scales = slice(model.scale_count)
    fitted_traces = start.traces if is_restricted else start.unrestricted_traces
    target = fitted_traces[scales]
    if uses_pearson_scale:
        target = np.maximum(target, model.pearson_statistics)
    residual_squares = target - start.quadratic_forms[scales]

    spurious_score = (start.quadratic_forms - fitted_traces) / 2
    spurious_score[scales] = 0
    metrics = [_factorize_metric(block, start) for block in model.blocks]
    for block, metric in zip(model.blocks, metrics, strict=True):
        spurious_score[block.parameter_slice] -= _compute_boundary_score(block, metric, start, spurious_score)
    shift = start.solve_information(spurious_score)

    current = start
    for iteration in range(_MAX_ITERATIONS):
        score = (current.quadratic_forms - current.traces) / 2
        score[scales] += residual_squares / (2 * current.parameters[scales] ** 2)
        proposal = current.parameters + current.solve_information(score) - shift
        proposal[scales] = np.maximum(proposal[scales], _MIN_SCALE)
        projection = np.zeros(len(proposal))
        for block, metric in zip(model.blocks, metrics, strict=True):
            projection[block.parameter_slice] = _compute_projection_step(block, metric, proposal)
        proposal += projection
        step = proposal - current.parameters
        if iteration and step @ current.information @ step < _STEP_TOLERANCE**2:
            break
        current = evaluate_restricted_likelihood(model, proposal)
    return current, projection


def _factorize_metric(block: CovarianceBlock, start: RestrictedEvaluation) -> tuple[Floats, Floats]:
    """Return S and its inverse, where S G S is in units of the total variance of a level's estimated effects."""
    precision = block.build_gradient_matrix(start.unrestricted_traces) / block.level_count
    eigenvalues, eigenvectors = np.linalg.eigh(precision)
    sqrt_values = np.sqrt(np.maximum(eigenvalues, 1e-10 * eigenvalues[-1] + 1e-30))
    return (eigenvectors * sqrt_values) @ eigenvectors.T, (eigenvectors / sqrt_values) @ eigenvectors.T


def _compute_boundary_score(
    block: CovarianceBlock, metric: tuple[Floats, Floats], start: RestrictedEvaluation, score: Floats
) -> Floats:
    """Return the part of `score` that a maximum can have: negative, and in the null space of G."""
    forward, backward = metric
    eigenvalues, eigenvectors = np.linalg.eigh(forward @ block.build_matrix(start.parameters) @ forward)
    null_space = eigenvectors[:, eigenvalues < _SINGULAR_VARIANCE]
    if not null_space.size:
        return np.zeros(len(block.basis))
    restricted = null_space.T @ backward @ block.build_gradient_matrix(score) @ backward @ null_space
    return -block.compute_gradient(forward @ null_space @ clip_eigenvalues(-restricted) @ null_space.T @ forward)


def _compute_projection_step(block: CovarianceBlock, metric: tuple[Floats, Floats], parameters: Floats) -> Floats:
    """Return the change in the block's parameters that makes G positive semidefinite; exactly 0 if it is already."""
    forward, backward = metric
    negative_part = clip_eigenvalues(-forward @ block.build_matrix(parameters) @ forward)
    return block.extract_parameters(backward @ negative_part @ backward)


def clip_eigenvalues(matrix: Floats) -> Floats:
    """Return the positive semidefinite matrix nearest to the symmetric `matrix`."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return (eigenvectors * np.maximum(eigenvalues, 0)) @ eigenvectors.T
