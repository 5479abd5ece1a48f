"""Results of REML with structured terms, where the coefficients are integrated out with the latent effects."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.estimation.continuation import Solution
from hurdlemix.estimation.structured.objective import Point, SiteObjective
from hurdlemix.estimation.structured.options import MIN_INFORMATION
from hurdlemix.likelihood.gaussian.submodel import MEAN_KEYS
from hurdlemix.likelihood.layout import PART_BY_KEY, Layout
from hurdlemix.optimize import Evaluation, OptimizationResult


def append_coefficients(
    objective: SiteObjective, result: OptimizationResult, point: Point | None = None
) -> OptimizationResult:
    """Return `result` in all of the submodel's parameters. Under REML, the coefficients follow the others."""
    if not objective.submodel.is_restricted:
        return result
    is_free, identity = (
        np.isin(objective.parameter_indices, objective.free_indices),
        np.eye(len(objective.parameter_indices)),
    )
    theta, free = objective.embed_parameters(result.theta)[objective.parameter_indices], identity[:, is_free]
    hessian = free @ result.evaluation.hessian @ free.T
    if point := point or objective.last_point:
        theta[~is_free] = point.coefficients + point.tangents @ (result.theta - point.theta)
        deviations = identity[~is_free] - point.tangents @ free.T
        hessian -= deviations.T @ point.information @ deviations
    log_jacobian = _compute_log_jacobian(objective.layout, objective.submodel.mean_keys)
    evaluation = Evaluation(result.evaluation.value + log_jacobian, free @ result.evaluation.gradient, hessian)
    return replace(result, theta=theta, evaluation=evaluation, active_normals=free @ result.active_normals)


def restrict_loglik(solution: Solution, information: Floats, layout: Layout, keys: str) -> Solution:
    """Return a maximum likelihood `solution` with Laplace's approximation of the restricted log-likelihood there.

    `information` (p, p) is about the coefficients of the predictors in `keys`.
    """
    eigenvalues, result = np.linalg.eigvalsh(information), solution.result
    value = solution.loglik + _compute_log_jacobian(layout, set(keys) & set(MEAN_KEYS))
    value -= np.log(eigenvalues[eigenvalues > MIN_INFORMATION] / (2 * np.pi)).sum() / 2
    return replace(solution, result=replace(result, evaluation=replace(result.evaluation, value=float(value))))


def _compute_log_jacobian(layout: Layout, keys: Iterable[str]) -> float:
    """REML has a flat prior on the coefficients themselves, and theta holds whitened ones."""
    bases = [layout.parts[PART_BY_KEY[key]].basis for key in keys]
    return sum(float(np.linalg.slogdet(basis.T @ basis)[1]) / 2 for basis in bases)
