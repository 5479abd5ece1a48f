"""Continuation from one start: optimisation at rising quadrature orders, then verification of the maximum."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.estimation.options import EstimationOptions
from hurdlemix.estimation.result import Stage
from hurdlemix.likelihood.integrators import QuadratureOrder
from hurdlemix.likelihood.marginal import MarginalLikelihood
from hurdlemix.likelihood.refinement import LikelihoodObjective, QuadratureError, measure_change
from hurdlemix.optimize import OptimizationResult, OptimizerOptions, Termination, maximize, maximize_noisy_objective
from hurdlemix.optimize.implicit_filtering import accept_within_noise
from hurdlemix.optimize.options import NOISY_INCREASE, NULL_CURVATURE

Progress = Callable[[str], None] | None


@dataclass(frozen=True)
class Solution:
    """One start's end point. It holds none of the submodel's rows.

    Attributes:
        result: The last optimisation.
        parameter_indices: The submodel's elements of `theta`.
        order: The final quadrature order.
        methods: Its description, by grouping factor.
        error: Its estimated error, or `None` if there is no estimate.
        is_accurate: Whether the error in the log-likelihood and the estimates is within tolerance, or not applicable.
        is_converged: Whether the result is a local maximum that is no artefact of the quadrature.
        is_noisy: Whether its Hessian is approximate: from implicit filtering, or unverified when the budget ended.
        is_variance_penalized: Whether Laplace's approximation was penalised there.
        is_unbounded: Whether this run, or one from another start, rose without limit by interpolating amounts.
    """

    result: OptimizationResult
    parameter_indices: Ints
    order: QuadratureOrder
    methods: dict[str, str]
    error: QuadratureError | None = None
    is_accurate: bool = True
    is_converged: bool = False
    is_noisy: bool = False
    is_variance_penalized: bool = False
    is_unbounded: bool = False

    @property
    def loglik(self) -> float:
        return self.result.evaluation.value


@dataclass(frozen=True)
class Continuation:
    """Runs one submodel's optimisations within `max_cost`, and records each in `trace`.

    The budget interrupts an optimisation, and the order is raised, only if `is_adaptive`. `to_canonical_form`
    chooses among equivalent parameter vectors, and returns its argument if that is already canonical. A run that is
    still below `min_loglik` is interrupted once the cost of its likelihood reaches `max_trial_cost`.
    """

    likelihood: MarginalLikelihood
    tolerance: QuadratureError
    is_adaptive: bool
    max_cost: float
    options: EstimationOptions
    to_canonical_form: Callable[[Floats], Floats]
    has_interpolated_rows: Callable[[Floats], bool]
    progress: Progress
    trace: list[Stage] = field(default_factory=list)
    min_loglik: float = -np.inf
    max_trial_cost: float = np.inf

    def find_solution(
        self, objective: LikelihoodObjective, theta: Floats, error: QuadratureError | None = None
    ) -> Solution | None:
        """Alternate optimisation and refinement from `theta`, where the objective's `error` may be known.

        Stages have low iteration limits, since too low an order can cause slow convergence, and a stage whose order is
        known to be too low is only provisional. Where the next order is as cheap, the first steps use it, and its
        quadratic model is then the error estimate. Returns `None` if the log-likelihood stays below `min_loglik`.
        """
        options, theta, reference = self.options, self.to_canonical_form(theta), None
        fallback: tuple[LikelihoodObjective, OptimizationResult] | None = None
        if self.is_adaptive and (finer := objective.make_reference()):
            settings = OptimizerOptions(max_iterations=2, increase_tolerance=options.provisional_tolerance)
            reference = self.run_stage("reference", finer, theta, settings)
            theta = reference.theta
        is_new_order = True
        for stage in range(1, options.max_stage_count + 1):
            can_refine = self.is_adaptive and stage < options.max_stage_count
            is_provisional = can_refine and is_new_order and 1 < self._compute_error_ratio(error) < np.inf
            settings = self._select_settings(objective, stage, is_provisional)
            result = self.run_stage("continuation", objective, theta, settings)
            # The dispersion also diverges at a finite limit, but then a stage adds nothing to the previous maximum.
            previous_maximum = fallback[1].evaluation.value if fallback else -np.inf
            is_higher = result.evaluation.value > previous_maximum + options.dominance_tolerance
            if stage > 1 and is_higher and not self.is_stationary(result) and self.has_interpolated_rows(result.theta):
                return replace(self._make_solution(objective, result), is_unbounded=True)
            if result.termination in (Termination.INTERRUPTED, Termination.NOT_FINITE):
                if result.evaluation.value < self.min_loglik:
                    return None
                if fallback and not self._accept_within_error(objective, result, error).is_local_maximum:
                    objective, (result, _, error) = fallback[0], self._refine_order(*fallback, max_cost=0)
                    break
            if stage == 1 and reference and reference.is_converged:
                change = reference.evaluation.extrapolate_to(result.theta - reference.theta) - result.evaluation
                error = measure_change(change, result.covariance_factor)
                error = error if self._compute_error_ratio(error) < options.max_reference_ratio else None
            refined = objective
            if self._needs_error_estimate(objective, result, error, theta):
                max_cost = can_refine * self.get_evaluation_budget(objective, result.is_local_maximum)
                is_early = stage == 1 and result.termination is Termination.MAX_ITERATIONS
                is_final = not is_early and result.evaluation.value >= self.min_loglik
                result, refined, error = self._refine_order(objective, result, max_cost, is_final)
            theta, is_new_order = self.to_canonical_form(result.theta), refined.order != objective.order
            is_unfinished = (
                can_refine and self._is_unfinished(result, settings, stage, error) and not self._is_exhausted(1)
            )
            if not is_new_order and theta is result.theta and not is_unfinished:
                break
            if self.is_adaptive and result.is_local_maximum:
                fallback = objective, result  # the solution if the next order cannot be completed
            objective = refined
        return None if result.evaluation.value < self.min_loglik else self._verify_maximum(objective, result, error)

    def run_stage(
        self, name: str, objective: LikelihoodObjective, theta: Floats, settings: OptimizerOptions
    ) -> OptimizationResult:
        callback = partial(self._report_iteration, objective)
        return self._record_stage(name, objective, maximize(objective, theta, settings, callback))

    def is_stationary(self, result: OptimizationResult) -> bool:
        return result.predicted_increase < self.options.stationarity_tolerance

    def get_evaluation_budget(self, objective: LikelihoodObjective, has_maximum: bool) -> float:
        """Return the largest cost per evaluation that leaves enough of the budget to finish.

        Without a maximum to fall back on, an interrupted optimisation is a failure, so the reserve is larger.
        """
        count = self.options.refinement_reserve if has_maximum else self.options.convergence_reserve
        count += len(self.likelihood.parameter_indices) * (not objective.has_exact_hessian)
        return (self.max_cost - self.likelihood.cost) / count

    def _select_settings(self, objective: LikelihoodObjective, stage: int, is_provisional: bool) -> OptimizerOptions:
        options, max_iterations = self.options, OptimizerOptions.max_iterations
        step_tolerance = options.step_tolerance_per_row * self.likelihood.submodel.row_count
        if self.is_adaptive:
            max_iterations = options.stage_iterations * 2 ** (stage - objective.has_exact_hessian)
        return OptimizerOptions(
            max_iterations,
            step_tolerance=min(max(step_tolerance, options.min_step_tolerance), options.step_tolerance),
            increase_tolerance=options.provisional_tolerance * (is_provisional and objective.has_exact_hessian),
            stall_tolerance=objective.stall_tolerance,
        )

    def _is_unfinished(
        self, result: OptimizationResult, settings: OptimizerOptions, stage: int, error: QuadratureError | None
    ) -> bool:
        """Whether the stage was provisional, or reached its iteration limit while it was making useful progress."""
        if len(result.trace) <= settings.max_iterations:
            return settings.increase_tolerance > 0 and result.termination is not Termination.STEP_TOLERANCE
        min_increase = max(
            self.options.min_stage_increase, self.min_loglik - result.trace[-1], error.loglik if error else 0
        )
        return stage == 1 or result.is_converged or result.trace[-1] - result.trace[0] > min_increase

    def _accept_within_error(
        self, objective: LikelihoodObjective, result: OptimizationResult, error: QuadratureError | None
    ) -> OptimizationResult:
        """Treat `result` as a maximum if its analytic Hessian predicts an increase below the quadrature's error."""
        if result.is_local_maximum or not objective.has_exact_hessian:
            return result
        return accept_within_noise(result, self._select_noise_tolerance(error))

    def _select_noise_tolerance(self, error: QuadratureError | None) -> float:
        return min(max(error.loglik if error else 0, NOISY_INCREASE), self.options.stationarity_tolerance)

    def _needs_error_estimate(
        self, objective: LikelihoodObjective, result: OptimizationResult, error: QuadratureError | None, start: Floats
    ) -> bool:
        """False if `error`, estimated at `start`, is complete, within tolerance and still valid at `result`."""
        if not objective.has_error_estimate or result.termination is Termination.NOT_FINITE:
            return False
        if error is None or result.termination is not Termination.STEP_TOLERANCE:
            return True
        lacks_hessian = objective.has_exact_hessian and error.std_error_change == 0
        is_far = np.abs(result.theta - start).max(initial=0) > self.options.error_validity_radius
        return lacks_hessian or is_far or error.compute_ratio(self.tolerance) > 1

    def _refine_order(
        self, objective: LikelihoodObjective, result: OptimizationResult, max_cost: float, is_final: bool = True
    ) -> tuple[OptimizationResult, LikelihoodObjective, QuadratureError | None]:
        """Estimate the error at `result`, and refine, only coarsely unless the point `is_final`.

        Returns `result`, with the next order's Hessian if the order stays; the refined objective; and its error.
        """
        is_maximum, whitening = result.is_local_maximum, result.covariance_factor
        theta, evaluation, tolerance = result.last_theta, result.last_evaluation, self.tolerance
        if not is_final:
            loglik_tolerance = self.options.coarse_error_ratio * tolerance.loglik
            tolerance = QuadratureError(loglik_tolerance, self.options.coarse_estimate_shift)
        is_analytic = np.array_equal(result.evaluation.hessian, evaluation.hessian)
        if is_maximum and objective.has_exact_hessian and not is_analytic:
            evaluation = objective.evaluate_derivatives(theta)  # the optimiser had stopped requesting the Hessian
        refined, error, extrapolated = objective.refine_order(
            theta, evaluation, whitening, tolerance, max_cost, is_maximum
        )
        if refined.order == objective.order and error and error.std_error_change < self.options.max_hessian_correction:
            projection = whitening / (whitening**2).sum(axis=0) @ whitening.T  # leaves the null space as it is
            hessian = result.evaluation.hessian + projection @ (extrapolated.hessian - evaluation.hessian) @ projection
            result = replace(result, evaluation=replace(result.evaluation, hessian=hessian))
        return result, refined, error

    def _verify_maximum(
        self, objective: LikelihoodObjective, result: OptimizationResult, error: QuadratureError | None
    ) -> Solution:
        """Replace a doubtful analytic Hessian by finite differences, with wide steps if there is still no maximum."""
        options, size, is_noisy, ratio = self.options, len(result.theta), False, 0.0
        if objective.has_error_estimate and result.termination is not Termination.NOT_FINITE:
            ratio = self._compute_error_ratio(error)
            # Louis's identity is only as accurate as the quadrature.
            is_doubtful = ratio > options.coarse_error_ratio or result.min_curvature < -NULL_CURVATURE
            if is_doubtful and result.is_converged and objective.has_exact_hessian and not self._is_exhausted(size):
                distrusted = replace(objective, is_hessian_trusted=False)
                result = self.run_stage(
                    "verification", distrusted, result.theta, self._select_settings(distrusted, 1, False)
                )
            result = self._accept_within_error(objective, result, error)
            if is_noisy := not result.is_local_maximum and not self._is_exhausted(2 * size):
                callback = partial(self._report_iteration, objective, reserve=2 * size)
                result = maximize_noisy_objective(objective, result, callback)
                whitening = self._record_stage("implicit filtering", objective, result).covariance_factor
                _, error, _ = objective.refine_order(
                    result.theta, result.last_evaluation, whitening, self.tolerance, max_cost=0, hessian=False
                )
            elif not result.is_local_maximum:  # the budget leaves only the approximate Hessian
                result = accept_within_noise(result, self._select_noise_tolerance(error))
                is_noisy = result.is_local_maximum
            if error and result.termination is Termination.INCREASE_TOLERANCE:
                error += QuadratureError(result.predicted_increase, (2 * result.predicted_increase) ** 0.5, 0)
                ratio = self._compute_error_ratio(error)
        # Along a flat direction any error is a large shift, so the log-likelihood must change too.
        has_large_error = self.is_adaptive and error is not None and error.loglik > options.dominance_tolerance
        is_spurious = has_large_error and error and error.estimate_shift > options.max_estimate_shift
        is_converged = result.is_local_maximum and not is_spurious
        return replace(
            self._make_solution(objective, result),
            error=error,
            is_accurate=ratio <= 1,
            is_converged=is_converged,
            is_noisy=is_noisy,
            is_unbounded=not is_converged and self.has_interpolated_rows(result.theta),
        )

    def _make_solution(self, objective: LikelihoodObjective, result: OptimizationResult) -> Solution:
        indices, methods = self.likelihood.parameter_indices, objective.describe_methods()
        return Solution(
            result, indices, objective.order, methods, is_variance_penalized=objective.is_variance_penalized
        )

    def _compute_error_ratio(self, error: QuadratureError | None) -> float:
        """Return the error of the log-likelihood and the estimates, as a multiple of its tolerance."""
        return QuadratureError(error.loglik, error.estimate_shift, 0).compute_ratio(self.tolerance) if error else np.inf

    def _record_stage(
        self, name: str, objective: LikelihoodObjective, result: OptimizationResult
    ) -> OptimizationResult:
        self.trace.append(Stage(name, objective.order, result.termination, result.trace, self.likelihood.cost))
        return result

    def _report_iteration(self, objective: LikelihoodObjective, loglik: float, reserve: int = 0) -> bool:
        if self.progress:
            self.progress(f"log-likelihood {loglik:,.3f}")
        is_dominated = loglik < self.min_loglik and objective.likelihood.cost > self.max_trial_cost
        return is_dominated or self._is_exhausted(reserve)

    def _is_exhausted(self, evaluation_count: int) -> bool:
        """Whether `evaluation_count` more evaluations would leave too little budget for the final error estimate."""
        reserve = (evaluation_count + self.options.final_reserve) * self.likelihood.last_cost
        return self.is_adaptive and self.likelihood.cost + reserve > self.max_cost
