"""One latent Gaussian submodel's log-likelihood as an `optimize.Objective`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.estimation.constraints import append_bounds
from hurdlemix.estimation.options import ZERO_LOADING
from hurdlemix.estimation.structured import options
from hurdlemix.likelihood.covariance import CovarianceParameterization
from hurdlemix.likelihood.gaussian.linearization import compute_coefficient_information
from hurdlemix.likelihood.gaussian.sites import Site
from hurdlemix.likelihood.gaussian.working_auxiliary import WorkingAuxiliary
from hurdlemix.likelihood.gaussian.working_smooths import WorkingSmooths
from hurdlemix.likelihood.integrators.sites import SiteEvaluation, SiteIntegrator, SiteTolerance
from hurdlemix.likelihood.layout import Layout
from hurdlemix.likelihood.process_layout import ProcessLayout, encode_parameters
from hurdlemix.optimize import Evaluation, LinearConstraints, maximize

SEARCH_TOLERANCE = SiteTolerance(options.SEARCH_RESIDUAL, options.SEARCH_RESIDUAL_RATIO)


@dataclass(frozen=True)
class Point:
    """The objective at `theta`, with derivatives in the n free parameters. It holds no rows.

    Attributes:
        coefficients: (p,) the count and occurrence coefficients; under REML, their posterior mean.
        information: (p, p) about those coefficients given the other parameters, if requested.
        tangents: (p, n) the derivative of `coefficients` under REML.
        loading_curvature: (n,) a term of the Hessian's diagonal that is discontinuous where loadings are 0.
    """

    theta: Floats
    evaluation: Evaluation
    residual: float
    coefficients: Floats
    information: Floats
    tangents: Floats
    loading_curvature: Floats


class SiteObjective:
    """A function of the submodel's elements of theta; under REML, of those that are not `coefficient_indices`.

    Its Hessian is the average information. Each evaluation starts from the sites of the best point so far.

    Attributes:
        parameter_indices: The submodel's elements of theta.
        free_indices: Those that `evaluate` takes.
        base_theta: Supplies the others.
        last_point: Of the latest successful evaluation.
    """

    has_exact_hessian = False

    def __init__(
        self, integrator: SiteIntegrator, layout: Layout, base_theta: Floats, constraints: LinearConstraints
    ) -> None:
        self.integrator, self.layout, self.base_theta = integrator, layout, base_theta
        self.submodel = submodel = integrator.submodel
        self.parameter_indices = submodel.parameter_indices if layout.is_linear else np.arange(layout.size)
        is_integrated = submodel.is_restricted & np.isin(self.parameter_indices, submodel.coefficient_indices)
        self.free_indices = self.parameter_indices[~is_integrated]
        self.is_coefficient = np.isin(self.free_indices, submodel.coefficient_indices)
        self.is_smooth = np.isin(
            self.free_indices, [layout.structured[name].slice.start for name in submodel.dense.names]
        )
        self.process_bounds = self._bound_processes()
        self.constraints = append_bounds(constraints, self.process_bounds).select_parameters(self.free_indices)
        self.sites: Sequence[Site] | None = None
        self.tolerance = SEARCH_TOLERANCE
        self.last_point: Point | None = None
        self.last_evaluation: SiteEvaluation | None = None
        self._best_value, self._residuals = -np.inf, [0.0]

    @property
    def noise_tolerance(self) -> float:
        """The error of the value is of second order in the sites' residual."""
        return options.MIN_NOISE + max(self._residuals[-3:]) ** 2

    def linearize_constraints(self, theta: Floats) -> LinearConstraints:
        return self.constraints.linearize_at(theta)

    def restart_from(self, sites: Sequence[Site] | None) -> None:
        """Discard the history, after a change that makes earlier values incomparable."""
        self.sites, self._best_value, self._residuals = sites, -np.inf, [0.0]
        self.last_point = self.last_point and replace(self.last_point, residual=np.inf)

    def evaluate_derivatives(self, theta: Floats, hessian: bool = True) -> Evaluation:
        point = self.evaluate_point(theta, self.tolerance, hessian)
        return point.evaluation if point else replace(Evaluation.allocate_zeros(len(theta)), value=-np.inf)

    def evaluate_point(
        self, theta: Floats, tolerance: SiteTolerance, hessian: bool, is_probe: bool = False
    ) -> Point | None:
        """Return the point, or `None` on failure. A probe leaves the warm start and `last_point` unchanged."""
        if (
            (point := self.last_point)
            and point.theta is theta
            and point.residual <= tolerance.absolute
            and self.last_evaluation
        ):
            return point
        whole = self.embed_parameters(theta)
        if not is_probe:
            self.last_evaluation = None  # frees its factorisation
        result = self.integrator.evaluate_loglik(self.layout.compute_linear_parameters(whole), self.sites, tolerance)
        if result is None:
            return None
        jacobian = self._compute_jacobian(whole)
        evaluation = Evaluation(result.value, jacobian @ result.gradient, np.zeros((len(theta), len(theta))))
        submodel, approximation = self.submodel, result.fixed_point.approximation
        coefficients, is_flat = whole[submodel.coefficient_indices], submodel.dense.is_flat
        information: Floats = np.zeros((0, 0))
        tangents = np.zeros((len(coefficients), len(theta)))
        curvature: Floats = np.zeros(len(theta))
        if hessian:
            linearization = result.linearize_posterior()
            jacobian = jacobian[:, linearization.parameter_indices]
            curvature = self._compute_loading_curvature(theta, evaluation.gradient)
            evaluation.hessian = jacobian @ linearization.hessian @ jacobian.T + np.diag(curvature)
            if submodel.is_restricted:
                tangents = linearization.coefficients[is_flat] @ jacobian.T
        if submodel.is_restricted:
            factor = approximation.posterior.inverse_factor[:, is_flat]
            coefficients = coefficients + approximation.means.coefficients[is_flat, 0]
            information = np.linalg.inv(factor.T @ factor)
        elif hessian:
            information = -evaluation.hessian[np.ix_(self.is_coefficient, self.is_coefficient)]
        elif is_probe:
            information = compute_coefficient_information(submodel, approximation)
        point = Point(theta, evaluation, result.fixed_point.residual, coefficients, information, tangents, curvature)
        if not is_probe:
            self._residuals.append(point.residual)
            self.last_point, self.last_evaluation = point, result
            if result.value > self._best_value - self.noise_tolerance:
                self.sites, self._best_value = result.fixed_point.next_sites, result.value
        return point

    def fit_working_smooths(self, theta: Floats) -> Floats:
        """Return `theta` with the smooths' SDs, and any dispersion, that are best for the sites at `theta`."""
        if not self.is_smooth.any() or not self.evaluate_point(theta.copy(), SiteTolerance(np.inf), hessian=False):
            return theta
        assert self.last_evaluation is not None
        approximation, theta = self.last_evaluation.fixed_point.approximation, theta.copy()
        smooths = WorkingSmooths.from_approximation(approximation)
        theta[self.is_smooth] = maximize(smooths, theta[self.is_smooth], options.WORKING_SMOOTH_OPTIONS).theta
        is_auxiliary = ~self.is_coefficient & (self.free_indices < self.layout.fixed_size)
        has_many_rows = self.submodel.row_count > options.MIN_ROWS_PER_NODE * self.submodel.node_count
        if has_many_rows and is_auxiliary.any() and self.submodel.latent_keys == "".join(self.submodel.mean_keys):
            auxiliary = WorkingAuxiliary(
                self.submodel,
                self.last_evaluation.linear_parameters,
                self.free_indices[is_auxiliary],
                approximation.mean,
                self.constraints.select_parameters(np.flatnonzero(is_auxiliary)),
            )
            theta[is_auxiliary] = maximize(auxiliary, theta[is_auxiliary], options.WORKING_AUXILIARY_OPTIONS).theta
        self.restart_from(self.sites)
        return theta

    def embed_parameters(self, theta: Floats) -> Floats:
        whole = self.base_theta.copy()
        whole[self.free_indices] = theta
        return whole

    def list_latents(self) -> list[tuple[Ints, Ints]]:
        """Return the positions among the free parameters of each latent's loadings, and of its process's parameters."""
        positions = np.full(self.layout.size, -1)
        positions[self.free_indices] = np.arange(len(self.free_indices))
        latents = []
        bars = [each for each in self.layout.factors.values() if each.is_linear]
        terms: list[ProcessLayout | CovarianceParameterization] = [*self.layout.structured.values(), *bars]
        for term in terms:
            columns, count = term.pattern.nonzero()[1], np.count_nonzero(term.pattern)
            others = np.arange(term.slice.start + count, term.slice.stop).reshape(term.pattern.shape[1], -1)
            for latent_index, indices in enumerate(others):
                latents.append(
                    (positions[term.slice.start + np.flatnonzero(columns == latent_index)], positions[indices])
                )
        return [(loadings, parameters) for loadings, parameters in latents if loadings.min() >= 0]

    def find_inactive_parameters(self, point: Point) -> np.ndarray:
        """Return the mask of the ranges and autocorrelations that have no effect, because their loadings are zero."""
        sizes = np.abs(point.theta) * np.sqrt(np.abs(point.evaluation.hessian.diagonal())).clip(1)
        mask = np.zeros(len(sizes), dtype=bool)
        for loadings, parameters in self.list_latents():
            mask[parameters] = sizes[loadings].max() < ZERO_LOADING
        return mask

    def _compute_jacobian(self, whole: Floats) -> Floats:
        jacobian = np.eye(len(whole)) if self.layout.is_linear else self.layout.compute_linear_jacobian(whole)
        return jacobian[self.free_indices]

    def _compute_loading_curvature(self, theta: Floats, gradient: Floats) -> Floats:
        """A variance is the square of a loading, which adds curvature where the average information has none: at 0."""
        curvature = np.zeros(len(theta))
        for loadings, _ in self.list_latents():
            if not self.is_smooth[loadings[0]] and (squared_norm := theta[loadings] @ theta[loadings]):
                curvature[loadings] = min(float(theta[loadings] @ gradient[loadings] / squared_norm), 0.0)
        return curvature

    def _bound_processes(self) -> LinearConstraints:
        identity = np.eye(self.layout.size)
        rows, bounds = [identity[:0]], [np.zeros(0)]
        for component in self.submodel.components:
            if parameters := component.parameters:
                term = self.layout.structured[component.name]
                limits = np.array([[each.lower_bound, each.upper_bound] for each in parameters]).T
                lower, upper = encode_parameters(term.parameter_names, limits)
                selected = identity[term.parameter_indices[component.latent_index]]
                rows, bounds = [*rows, selected, -selected], [*bounds, lower, -upper]
        return LinearConstraints(np.vstack(rows), np.concatenate(bounds))
