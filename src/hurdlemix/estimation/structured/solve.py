"""The optimisation policy for one latent Gaussian submodel.

1. Maximise with the average information and loosely converged sites, from further starts if the result is irregular.
2. Double the knots of each adaptive Matern term, and repeat, until the coefficients stop moving; see `resolution`.
3. Raise the quadrature order to its tolerance, and finish with the observed information.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

import numpy as np

from hurdlemix.arrays import Flags, Floats
from hurdlemix.design.types import Design
from hurdlemix.errors import DataError
from hurdlemix.estimation.continuation import Progress, Solution
from hurdlemix.estimation.result import CoefficientUncertainty, Stage
from hurdlemix.estimation.structured import options
from hurdlemix.estimation.structured.likelihood import make_site_integrator
from hurdlemix.estimation.structured.objective import SiteObjective
from hurdlemix.estimation.structured.observed_information import ObservedObjective
from hurdlemix.estimation.structured.resolution import (
    is_exact,
    iterate_resolutions,
    limit_resolutions,
    measure_coefficient_shift,
    resolves_ranges,
)
from hurdlemix.estimation.structured.restricted import append_coefficients
from hurdlemix.estimation.structured.starts import StructuredStarts
from hurdlemix.latent.process import ProcessParameter, Resolution
from hurdlemix.likelihood.gaussian.sites import Site
from hurdlemix.likelihood.gaussian.submodel import LatentSubmodel
from hurdlemix.likelihood.integrators import QuadratureOrder
from hurdlemix.likelihood.integrators.sites import SiteTolerance
from hurdlemix.likelihood.layout import PART_BY_KEY, Layout
from hurdlemix.likelihood.refinement import QuadratureError
from hurdlemix.optimize import (
    LinearConstraints,
    OptimizationResult,
    OptimizerOptions,
    Termination,
    maximize,
)
from hurdlemix.optimize.options import NOISY_INCREASE

_NO_ORDER = QuadratureOrder(())


@dataclass(frozen=True)
class StructuredSolution:
    """One submodel's end point. The mappings are by term and latent index."""

    solution: Solution
    trace: tuple[Stage, ...]
    process_parameters: Mapping[tuple[str, int], tuple[ProcessParameter, ...]]
    resolutions: Mapping[tuple[str, int], Resolution]
    resolution_error: float | None
    uncertainty: CoefficientUncertainty | None
    sites: Sequence[Site] | None
    budget_fraction: float


@dataclass
class SubmodelSolver:
    """Runs the policy for the terms that depend on `predictor_keys`."""

    design: Design
    layout: Layout
    predictor_keys: str
    separated_masks: Mapping[int, Flags]
    constraints: LinearConstraints
    is_restricted: bool
    progress: Progress
    budget_fraction: float
    trace: list[Stage] = field(default_factory=list)
    total_cost: float = 0.0

    def find_maximum(
        self, starts: StructuredStarts, resolutions: Mapping[str, Resolution] | None
    ) -> StructuredSolution:
        """Return the maximum, at resolutions that it selects; given `resolutions`, the one nearest the first start."""
        parts = {PART_BY_KEY[key] for key in self.predictor_keys}
        sequence = iterate_resolutions(self.design.spec, parts) if resolutions is None else iter([resolutions])
        objective = self._make_objective(first := next(sequence), starts.first)
        objective, result = self._search_starts(objective, starts, options.START_COUNT if resolutions is None else 1)
        if resolutions is not None or is_exact(first):
            return self._complete_solution(objective, result, None)
        return self._complete_solution(*self._select_resolution(objective, result, sequence))

    def _make_objective(self, resolutions: Mapping[str, Resolution], theta: Floats) -> SiteObjective:
        submodel = LatentSubmodel(
            self.design, self.layout, self.predictor_keys, self.separated_masks, resolutions, self.is_restricted
        )
        return SiteObjective(make_site_integrator(self.design, submodel), self.layout, theta, self.constraints)

    def _search_starts(
        self, objective: SiteObjective, starts: StructuredStarts, max_count: int
    ) -> tuple[SiteObjective, OptimizationResult]:
        best: tuple[SiteObjective, OptimizationResult] | None = None
        for index, theta in enumerate(islice(starts.iterate_starts(objective.submodel), max_count)):
            if best and _compute_budget_fraction(objective) > options.RESTART_BUDGET_FRACTION * self.budget_fraction:
                break
            candidate = SiteObjective(objective.integrator, self.layout, theta, self.constraints)
            result = self._maximize_approximately(
                candidate,
                candidate.fit_working_smooths(
                    candidate.constraints.project_to_feasible_set(theta[candidate.free_indices])
                ),
            )
            if best is None or _compute_score(result) > _compute_score(best[1]) + options.INCREASE_TOLERANCE:
                best = candidate, result
            if best[1].is_converged and index + 1 >= starts.min_count:
                if self.total_cost > options.RESTART_COST or not (starts.is_multimodal or self._is_irregular(*best)):
                    break
            elif (
                objective.integrator.factorization_count > options.MAX_RESTART_SWEEPS and index + 1 >= starts.min_count
            ):
                break
        assert best is not None
        return best

    def _is_irregular(self, objective: SiteObjective, result: OptimizationResult) -> bool:
        """A process whose variance is 0, or whose range or rho is imprecise, may have a maximum at another value."""
        sizes = np.abs(result.theta) * np.sqrt(np.abs(result.evaluation.hessian.diagonal()))
        std_errors = np.linalg.norm(result.covariance_factor, axis=1)
        return bool(result.active_normals.size) or any(
            len(others)
            and (
                sizes[loadings].max() < options.RESTART_Z_SCORE or std_errors[others].max() > options.RESTART_STD_ERROR
            )
            for loadings, others in objective.list_latents()
        )

    def _maximize_approximately(self, objective: SiteObjective, theta: Floats) -> OptimizationResult:
        settings = OptimizerOptions(
            options.MAX_ITERATIONS, options.INITIAL_RADIUS, increase_tolerance=options.INCREASE_TOLERANCE
        )
        theta = objective.constraints.project_to_feasible_set(theta)
        return self._run_stage("continuation", objective, partial(maximize, objective, theta, settings))

    def _select_resolution(
        self, objective: SiteObjective, result: OptimizationResult, sequence: Iterator[Mapping[str, Resolution]]
    ) -> tuple[SiteObjective, OptimizationResult, float | None]:
        """Return the maximum at the coarsest adequate resolution within the limits of size and cost, and its error."""
        error: float | None = np.inf
        with suppress(DataError):
            while True:
                limited = limit_resolutions(objective, result, self.design.spec)
                if (resolutions := limited or next(sequence, None)) is None:
                    break
                other = self._make_objective(resolutions, objective.base_theta)
                if other.submodel.sweep_cost > options.MAX_SWEEP_COST:
                    break
                other.restart_from(objective.sites)
                objective.last_evaluation = None  # frees its factorisation
                other_result = self._maximize_approximately(other, result.theta)
                if result.is_converged and not other_result.is_converged:
                    break
                if limited:
                    return other, other_result, None
                error = measure_coefficient_shift(
                    append_coefficients(objective, result), append_coefficients(other, other_result), other
                )
                is_accurate = result.is_converged and error < options.RESOLUTION_TOLERANCE
                if is_accurate and resolves_ranges(objective, result, self.design.spec):
                    break
                objective, result, error = other, other_result, None if is_exact(resolutions) else error
        return objective, result, error

    def _complete_solution(
        self, objective: SiteObjective, result: OptimizationResult, resolution_error: float | None
    ) -> StructuredSolution:
        integrator, submodel = objective.integrator, objective.submodel
        is_costly = submodel.sweep_cost > options.COSTLY_SWEEP
        if result.is_converged and result.min_curvature < options.RIDGE_CURVATURE and not is_costly:
            result = self._follow_ridge(objective, result)
        tolerance = options.compute_loglik_tolerance(submodel.row_count)
        error, point, uncertainty = None, None, None
        is_near = np.abs(result.theta - result.last_theta).max(initial=0) < options.STEP_TOLERANCE / 2
        theta = result.last_theta if is_near else result.theta
        for _ in range(options.MAX_ORDER_ROUNDS if result.termination is not Termination.NOT_FINITE else 0):
            observed = ObservedObjective(objective, options.HESSIAN_VALIDITY_RADII[is_costly])
            error, is_raised = self._refine_order(observed, theta, tolerance)
            if point and (not is_raised or _compute_budget_fraction(objective) > self.budget_fraction):
                break
            final = _accept_flat_maximum(self._maximize_accurately(observed, theta, is_costly))
            if final.termination is Termination.NOT_FINITE:
                result = result if point else replace(result, termination=Termination.STALLED)
                break
            result, (point, slopes) = final, observed.get_point(final.last_theta)
            directions = result.covariance_factor.T @ np.eye(self.layout.size)[objective.free_indices]
            slopes = (slopes @ result.covariance_factor).T
            indices = submodel.coefficient_indices
            others = np.setdiff1d(objective.parameter_indices, indices)
            uncertainty = CoefficientUncertainty(
                indices, others, point.information, directions, slopes, self.is_restricted
            )
            if error is None or np.abs(result.theta - theta).max(initial=0) < options.ORDER_VALIDITY_RADIUS:
                break
            theta = result.last_theta
        names = [component.name for component in submodel.components] + list(submodel.dense.names)
        solution = Solution(
            append_coefficients(objective, result, point),
            objective.parameter_indices,
            _NO_ORDER,
            dict.fromkeys(names, integrator.description),
            None if error is None else QuadratureError(error, 0, 0),
            is_accurate=True,  # `structured.problems` reports the quadrature's error
            is_converged=result.is_local_maximum,
        )
        processes = {(each.name, each.latent_index): each.process for each in submodel.components}
        return StructuredSolution(
            solution,
            tuple(self.trace),
            {(each.name, each.latent_index): each.parameters for each in submodel.components},
            {key: process.resolution for key, process in processes.items() if process.resolution is not None},
            resolution_error,
            uncertainty,
            objective.sites,
            _compute_budget_fraction(objective),
        )

    def _follow_ridge(self, objective: SiteObjective, result: OptimizationResult) -> OptimizationResult:
        """Continue with tighter tolerances: such a step is much cheaper than one with a differenced Hessian."""
        settings = OptimizerOptions(
            options.MAX_ITERATIONS,
            options.FINAL_RADIUS,
            increase_tolerance=options.RIDGE_INCREASE_TOLERANCE,
            stall_tolerance=options.RIDGE_INCREASE_TOLERANCE,
        )
        objective.tolerance = SiteTolerance(options.RIDGE_RESIDUAL)
        continued = self._run_stage(
            "continuation", objective, partial(maximize, objective, result.last_theta, settings)
        )
        return result if continued.termination is Termination.NOT_FINITE else continued

    def _maximize_accurately(self, observed: ObservedObjective, theta: Floats, is_costly: bool) -> OptimizationResult:
        """Finish with the observed information, whose error is of the order of the last step.

        If evaluations are costly, that step may be longer, unless the log-likelihood approaches a limit.
        """
        objective = observed.objective
        settings = OptimizerOptions(
            options.MAX_FINAL_ITERATIONS,
            options.FINAL_RADIUS,
            options.STEP_TOLERANCE,
            options.LIMIT_INCREASE_TOLERANCE,
            options.STALL_TOLERANCE,
        )
        if is_costly:
            quick = replace(settings, increase_tolerance=options.FINAL_INCREASE_TOLERANCE)
            result = self._run_stage("verification", objective, partial(maximize, observed, theta, quick))
            if (
                result.termination is not Termination.INCREASE_TOLERANCE
                or result.min_curvature > options.MIN_REGULAR_CURVATURE
            ):
                return result
            theta = observed.skip_asymptote(result)
        return self._run_stage("verification", objective, partial(maximize, observed, theta, settings))

    def _refine_order(self, observed: ObservedObjective, theta: Floats, tolerance: float) -> tuple[float | None, bool]:
        """Raise the quadrature order until its error is within `tolerance`; return the error, and whether it rose."""
        objective, is_raised = observed.objective, False
        if observed.converge_sites(theta) is None or (evaluation := objective.last_evaluation) is None:
            return None, False
        error = objective.integrator.estimate_error(evaluation)
        while error is not None and error > tolerance and objective.integrator.increase_order():
            error, is_raised = objective.integrator.estimate_error(evaluation), True
            objective.restart_from(objective.sites)
        return error, is_raised

    def _run_stage(
        self, name: str, objective: SiteObjective, run: Callable[..., OptimizationResult]
    ) -> OptimizationResult:
        initial_count = objective.integrator.factorization_count

        def report_iteration(loglik: float) -> bool:
            if self.progress:
                self.progress(f"{objective.submodel.node_count:,} latent effects, log-likelihood {loglik:,.3f}")
            sweep_count = objective.integrator.factorization_count - initial_count
            return sweep_count > options.MAX_STAGE_SWEEPS or _compute_budget_fraction(objective) > self.budget_fraction

        result = run(report_iteration)
        self.total_cost += (objective.integrator.factorization_count - initial_count) * objective.submodel.sweep_cost
        self.trace.append(Stage(name, _NO_ORDER, result.termination, result.trace, self.total_cost))
        return result


def _compute_budget_fraction(objective: SiteObjective) -> float:
    """Return the fraction of its budget of derivative evaluations that the submodel's rows have used."""
    submodel = objective.submodel
    budget = max(options.MAX_COST, options.MAX_COST_PER_ROW * submodel.row_count)
    return sum(sum(term.costs) for term in submodel.terms) / budget


def _accept_flat_maximum(result: OptimizationResult) -> OptimizationResult:
    """Accept a point on a ridge so flat that neither its end nor the sign of its curvature can be measured."""
    tangents = np.eye(len(result.theta)) - result.active_normals @ result.active_normals.T
    if result.predicted_increase > NOISY_INCREASE:
        return result
    eigenvalues, eigenvectors = np.linalg.eigh(tangents @ result.evaluation.hessian @ tangents)
    # The step tolerance is met only after steps along any negative curvature have failed. What remains is then the
    # bend of a ridge, seen from slightly beside it, which grows with the curvature across the ridge.
    ridge_curvature = options.STEP_TOLERANCE * np.abs(eigenvalues).max(initial=0)
    tolerance = options.FLAT_CURVATURE + ridge_curvature * (result.termination is Termination.STEP_TOLERANCE)
    if result.min_curvature < -tolerance:
        return result
    changes = np.where(eigenvalues > 0, eigenvalues + eigenvalues.clip(max=options.FLAT_CURVATURE), 0)
    hessian = result.evaluation.hessian - (eigenvectors * changes) @ eigenvectors.T
    termination = result.termination if result.is_converged else Termination.ACCEPTABLE_TOLERANCE
    return replace(result, evaluation=replace(result.evaluation, hessian=hessian), termination=termination)


def _compute_score(result: OptimizationResult) -> float:
    """A maximum beats an unconverged result unless that is clearly higher."""
    return result.evaluation.value - (0 if result.is_converged else options.DOMINANCE_TOLERANCE)
