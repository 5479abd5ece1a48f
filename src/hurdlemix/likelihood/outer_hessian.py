"""An accurate Hessian for Laplace's approximation over outer factors, from few evaluations.

The analytic Hessian omits the log determinant's curvature, except within an outer factor's loadings. Relative to the
information, the remainder is of the order of outer effects per group for a variance or dispersion, and of outer effects
per row for a coefficient. So it is differenced at a low quadrature order, for the coefficients only if necessary. One
evaluation of the log-likelihood at the full order verifies the sum.
"""

from collections.abc import Iterator
from copy import copy

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.likelihood.integrators import QuadratureOrder, make_uniform_order
from hurdlemix.likelihood.integrators.conditional import MIN_GROUPS_PER_LEVEL, ConditionalIntegrator
from hurdlemix.likelihood.integrators.laplace import LaplaceIntegrator
from hurdlemix.likelihood.marginal import MarginalLikelihood
from hurdlemix.optimize import Evaluation, LinearConstraints

MAX_INFORMATION_ERROR = 0.005  # relative, for each parameter; its standard error has half of it

_MIN_ROW_COUNT = 5000  # on a smaller table, fewer nodes hardly shorten an evaluation
_MIN_CURVATURE = 1.0  # with less, the log-likelihood is not quadratic within a standard error
_PROBE_STEP, _MAX_PROBE_STEP = 0.3, 0.01  # in standard errors, and in each parameter
_DIFFERENCE_STEP = 1e-4
_DIFFERENCE_NODE_COUNT = 2


def condition_on_outer_effects(likelihood: MarginalLikelihood, order: QuadratureOrder) -> MarginalLikelihood:
    """Return a likelihood whose changes with the inner order estimate those of `likelihood`, or else itself."""
    if not _is_applicable(likelihood, order):
        return likelihood
    assert isinstance(likelihood.integrator, LaplaceIntegrator)
    if likelihood.integrator.groups_per_level < MIN_GROUPS_PER_LEVEL:
        return likelihood
    conditional = copy(likelihood)
    conditional.integrator = ConditionalIntegrator(likelihood.integrator)
    return conditional


def complete_hessian(
    likelihood: MarginalLikelihood,
    order: QuadratureOrder,
    constraints: LinearConstraints,
    theta: Floats,
    evaluation: Evaluation,
) -> Floats | None:
    """Return the Hessian (n, n) at `theta`, or `None` if it is not verified to `MAX_INFORMATION_ERROR`.

    `evaluation` is the log-likelihood at `theta` and `order`, with its analytic Hessian.
    """
    if not _is_applicable(likelihood, order):
        return None
    eigenvalues, eigenvectors = np.linalg.eigh(-evaluation.hessian)
    if eigenvalues[0] < _MIN_CURVATURE:
        return None
    whitening = (eigenvectors / np.sqrt(eigenvalues)) @ eigenvectors.T
    # The product of a matrix with random signs estimates the norm of each row.
    signs = np.random.default_rng(0).choice([-1.0, 1.0], len(theta))
    direction = whitening @ signs
    step = min(_PROBE_STEP, _MAX_PROBE_STEP / np.abs(direction).max())
    if not constraints.is_feasible(theta + step * direction):
        return None
    probe = likelihood.evaluate_loglik(theta + step * direction, order, 2)
    if not probe.is_finite:
        return None
    omitted_product = _compute_omitted_product(evaluation, probe, direction, step)
    for remainder in _iterate_remainders(likelihood, theta):
        errors = whitening @ (omitted_product - remainder @ direction)
        if np.abs(errors).max() < MAX_INFORMATION_ERROR:
            # A secant update that is diagonal after whitening, as the coefficients' remainder nearly is.
            factor = np.linalg.inv(whitening)
            return evaluation.hessian + remainder + (factor * errors * signs) @ factor
    return None


def _is_applicable(likelihood: MarginalLikelihood, order: QuadratureOrder) -> bool:
    submodel = likelihood.submodel
    is_outer_laplace = bool(submodel.outer_terms) and order.uses_inner_quadrature and not order.uses_outer_quadrature
    return is_outer_laplace and submodel.row_count >= _MIN_ROW_COUNT


def _compute_omitted_product(start: Evaluation, end: Evaluation, direction: Floats, step: float) -> Floats:
    """Return the part of the Hessian that both evaluations omit, times `direction`, by the trapezoid rule: (n,)."""
    return (end.gradient - start.gradient) / step - (start.hessian + end.hessian) @ direction / 2


def _iterate_remainders(likelihood: MarginalLikelihood, theta: Floats) -> Iterator[Floats]:
    """Yield approximations (n, n) of the omitted Hessian: zero, then all but the coefficients' block, then all."""
    yield np.zeros((len(theta), len(theta)))
    submodel, integrator, layout = likelihood.submodel, likelihood.integrator, likelihood.layout
    assert isinstance(integrator, LaplaceIntegrator)
    order = make_uniform_order(submodel, _DIFFERENCE_NODE_COUNT)
    parameters = likelihood.compute_linear_parameters(theta)
    axes = np.eye(len(parameters))
    jacobian = axes if layout.is_linear else layout.compute_linear_jacobian(theta)[:, submodel.parameter_indices]

    def differentiate_at(point: Floats, allows_update: bool) -> Evaluation:
        likelihood.cost += likelihood.predict_cost(order)
        return integrator.differentiate_log_determinant(point, order, allows_update)

    is_coefficient = np.concatenate(
        [(predictor.latent_indices == 0) & (key in "co") for key, predictor in submodel.predictors.items()]
    )
    # An updated inverse is far cheaper, but its error in an outer variance's information may fail the verification.
    for allows_update in (True, False) if integrator.can_update_inverse else (False,):
        base, rows = differentiate_at(parameters, allows_update), np.zeros_like(axes)
        is_differenced = np.zeros(len(axes))
        for mask in (~is_coefficient,) if allows_update else (~is_coefficient, is_coefficient):
            for index in np.flatnonzero(mask):
                shifted = differentiate_at(parameters + _DIFFERENCE_STEP * axes[index], allows_update)
                if not (base.is_finite and shifted.is_finite):
                    return
                rows[index] = _compute_omitted_product(base, shifted, axes[index], _DIFFERENCE_STEP)
            is_differenced[mask] = 1
            estimate_counts = np.maximum(is_differenced + is_differenced[:, np.newaxis], 1)
            yield jacobian @ ((rows + rows.T) / estimate_counts) @ jacobian.T
