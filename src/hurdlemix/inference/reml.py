"""Estimation by restricted maximum likelihood, for `reml=True`.

The count and occurrence coefficients beta are integrated out by Laplace's approximation. With psi the other parameters,
and I the information about beta, the criterion is max over beta of l(beta, psi), less log det(I / 2 pi) / 2.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.design.types import Design
from hurdlemix.errors import Problem
from hurdlemix.estimation import Estimate, build_objective, maximize_likelihood
from hurdlemix.estimation.options import EstimationOptions
from hurdlemix.estimation.problems.variances import find_variance_boundaries
from hurdlemix.inference.restricted_likelihood import evaluate_restricted_likelihood
from hurdlemix.inference.small_sample import select_factor_sets
from hurdlemix.inference.subspaces import compute_orthogonal_complement
from hurdlemix.inference.working_model import build_working_model
from hurdlemix.inference.working_rows import compute_working_rows
from hurdlemix.likelihood.layout import MEAN_PARTS
from hurdlemix.likelihood.values import ParameterValues
from hurdlemix.linalg.finite_differences import compute_jacobian
from hurdlemix.optimize import Evaluation, LinearConstraints, maximize
from hurdlemix.posterior import compute_posterior
from hurdlemix.runtime.threads import serial_blas

_MAX_NEWTON_STEPS = 40
_DIFFERENCE_STEP = 1e-3
_MIN_COEFFICIENT_NORM = 0.9  # a unit null direction with this norm in beta counts as one of beta alone


def estimate_parameters(
    design: Design,
    start: ParameterValues | None = None,
    progress: Callable[[str], None] | None = None,
    finds_modes: bool = False,
    options: EstimationOptions | None = None,
) -> Estimate:
    """Maximise the likelihood that the design's options ask for: the restricted one if `reml` is set."""
    if design.spec.has_latent_terms:
        return maximize_likelihood(design, start, progress, is_restricted=design.spec.options.reml)
    result = maximize_likelihood(
        design, start, progress, options, finds_modes=finds_modes and not design.spec.options.reml
    )
    if not (design.spec.options.reml and result.converged):
        return result
    with serial_blas, np.errstate(all="ignore"):
        return _maximize_restricted(design, result)


class _RestrictedObjective:
    """The restricted log-likelihood as a function of psi."""

    has_exact_hessian = False

    def __init__(self, design: Design, start: Estimate) -> None:
        self.likelihood, self.theta = build_objective(design, start), start.theta.copy()
        self.is_coefficient = np.zeros(len(start.theta), dtype=bool)
        for name, part in start.layout.parts.items():
            self.is_coefficient[part.slice] = name in MEAN_PARTS
        self.unit_vectors = np.eye(len(start.theta))[:, ~self.is_coefficient]
        # The integral over a direction with no information diverges, so such a coefficient stays fixed.
        informed = compute_orthogonal_complement(start.limit_directions[self.is_coefficient], _MIN_COEFFICIENT_NORM)
        self.basis = np.eye(len(start.theta))[:, self.is_coefficient] @ informed

    @property
    def noise_tolerance(self) -> float:
        return self.likelihood.noise_tolerance

    def linearize_constraints(self, theta: Floats) -> LinearConstraints:
        point = self.theta.copy()
        point[~self.is_coefficient] = theta
        constraints = self.likelihood.linearize_constraints(point)
        constant = constraints.matrix @ (point * self.is_coefficient)
        return LinearConstraints(constraints.matrix[:, ~self.is_coefficient], constraints.lower_bounds - constant)

    def maximize_coefficients(self, psi: Floats) -> tuple[Floats, Evaluation, Floats]:
        """Return the maximising theta, its evaluation, and the derivative of theta in psi."""
        theta = self.theta.copy()
        theta[~self.is_coefficient] = psi
        for _ in range(_MAX_NEWTON_STEPS):
            evaluation = self.likelihood.evaluate_derivatives(theta)
            covariance = self.invert_information(evaluation)
            step = covariance @ evaluation.gradient
            if step @ evaluation.gradient < 1e-13:
                self.theta = theta
                break
            theta = theta + step / max(float(np.abs(step).max()), 1.0)
        return theta, evaluation, self.unit_vectors + covariance @ evaluation.hessian @ self.unit_vectors

    def invert_information(self, evaluation: Evaluation) -> Floats:
        return self.basis @ np.linalg.solve(-self.basis.T @ evaluation.hessian @ self.basis, self.basis.T)

    def compute_penalty(self, evaluation: Evaluation) -> float:
        return -float(np.linalg.slogdet(-self.basis.T @ evaluation.hessian @ self.basis / (2 * np.pi))[1]) / 2

    def evaluate_derivatives(self, theta: Floats, hessian: bool = True) -> Evaluation:
        point, evaluation, tangents = self.maximize_coefficients(theta)
        penalty_gradient = compute_jacobian(
            lambda offset: self.compute_penalty(self.likelihood.evaluate_derivatives(point + tangents @ offset)),
            np.zeros(len(theta)),
            _DIFFERENCE_STEP,
        )
        return Evaluation(
            evaluation.value + self.compute_penalty(evaluation),
            evaluation.gradient @ tangents + penalty_gradient,
            tangents.T @ evaluation.hessian @ tangents,
        )


def _maximize_restricted(design: Design, start: Estimate) -> Estimate:
    restricted, layout = _RestrictedObjective(design, start), start.layout
    # The criterion is defined for a flat prior on the coefficients themselves, and theta holds whitened ones.
    bases = [part.basis for name, part in layout.parts.items() if name in MEAN_PARTS]
    log_jacobian = sum(float(np.linalg.slogdet(basis.T @ basis)[1]) / 2 for basis in bases)
    if restricted.is_coefficient.all():
        penalty = restricted.compute_penalty(restricted.likelihood.evaluate_derivatives(start.theta))
        return replace(start, loglik=start.loglik + penalty + log_jacobian)

    result = maximize(restricted, move_off_saddle_points(start, start.theta)[~restricted.is_coefficient])
    theta, evaluation, tangents = restricted.maximize_coefficients(result.theta)
    factor = tangents @ result.covariance_factor
    is_fixed = np.linalg.norm(start.limit_directions[restricted.is_coefficient], axis=0) > _MIN_COEFFICIENT_NORM
    flat = np.hstack([tangents @ result.null_space, start.limit_directions[:, is_fixed]])
    covariance = restricted.invert_information(evaluation) + factor @ factor.T
    if layout.is_linear:
        loadings = theta[layout.fixed_size :]
        loadings[np.abs(loadings) < 1e-3 * np.sqrt(covariance.diagonal()[layout.fixed_size :]).clip(max=1)] = 0
    fitted = replace(
        start,
        theta=theta,
        theta_covariance=covariance,
        null_space=np.linalg.qr(flat)[0],
        active_normals=restricted.unit_vectors @ result.active_normals,
        displacement=start.displacement + theta - start.theta,
        loglik=evaluation.value + restricted.compute_penalty(evaluation) + log_jacobian,
        converged=result.is_converged,
    )
    if layout.factors and design.spec.options.integration in ("laplace", 1):
        fitted = _move_to_joint_mode(design, fitted)
    outdated = set(find_variance_boundaries(design, start))
    problems = [problem for problem in start.problems if problem not in outdated]
    problems += find_variance_boundaries(design, fitted)
    if not result.is_converged:
        problems.append(Problem("not_converged", "The restricted likelihood did not converge: fit with reml=False."))
    return replace(fitted, problems=tuple(problems))


def move_off_saddle_points(fitted: Estimate, theta: Floats) -> Floats:
    """Perturb loadings of 0, where the gradient vanishes whether or not the point is a maximum."""
    is_zero_loading = (np.arange(len(theta)) >= fitted.layout.fixed_size) & (np.abs(theta) < 1e-3)
    return np.where(is_zero_loading, 0.05, theta)


def _move_to_joint_mode(design: Design, fitted: Estimate) -> Estimate:
    """Return the coefficients at the joint mode with the random effects, which one Laplace step over both uses."""
    for _ in range(_MAX_NEWTON_STEPS):
        modes = compute_posterior(design, fitted).mode
        working_rows = compute_working_rows(design, fitted, modes)
        model = build_working_model(design, fitted, modes, working_rows, select_factor_sets(design)[0])
        step = np.zeros(len(fitted.theta))
        step[model.coefficient_indices] = evaluate_restricted_likelihood(model, model.parameters).coefficient_step
        step -= fitted.null_space @ (step @ fitted.null_space)
        fitted = replace(fitted, theta=fitted.theta + step)
        if np.abs(step).max() < 1e-6:
            break
    return fitted
