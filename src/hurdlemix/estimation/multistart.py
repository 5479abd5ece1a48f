"""The optimisation policy for one submodel: multi-start continuation under one cost budget.

1. Maximise a cheap pilot approximation from each start, and rank the results.
2. Continue the best on the whole table, raising the quadrature order until its error is within tolerance.
3. Continue each other result unless it is dominated, allowing for the pilot's observed error.
4. If the best solution is unconverged or irregular, or the starts disagree, try more starts while the budget lasts.
"""

from dataclasses import replace

import numpy as np

from hurdlemix.estimation.continuation import Continuation, Solution
from hurdlemix.estimation.options import IRREGULAR_START_COUNT
from hurdlemix.estimation.starts import DESIGNED_START_COUNT, StartGenerator
from hurdlemix.likelihood.refinement import LikelihoodObjective
from hurdlemix.optimize import OptimizationResult, OptimizerOptions, Termination


class MultiStart:
    """The state of the policy.

    Attributes:
        pilot_values: The final value of each pilot run.
        continued_values: Those of the runs that were continued.
        best_pilot_value: That of the run that led to the best solution.
        pilot_error: A bound on the pilot's error, from how much the best solution's value differs from that.
        is_unbounded: Whether a run has interpolated amounts. Other runs that are not stationary are then dropped.
    """

    def __init__(self, objective: LikelihoodObjective, starts: StartGenerator, continuation: Continuation) -> None:
        self.objective, self.starts, self.continuation = objective, starts, continuation
        self.options, self.likelihood = continuation.options, objective.likelihood
        project, indices = objective.constraints.project_to_feasible_set, self.likelihood.parameter_indices
        # A reference to `self` here would be a cycle that keeps the submodel's blocks alive after the fit.
        self.points = (project(theta[indices]) for theta in starts)
        self.pilot = objective.make_pilot(starts.first[self.likelihood.parameter_indices])
        # Where the Hessian takes finite differences, the order should be chosen before they are paid for.
        self.needs_pilot = self.pilot is not objective or (continuation.is_adaptive and not objective.has_exact_hessian)
        self.start_count, self.exploration_cost, self.best_pilot_value, self.pilot_error = 0, 0.0, -np.inf, 0.0
        self.pilot_values: list[float] = []
        self.continued_values: list[float] = []
        self.is_unbounded = False

    def find_best_solution(self) -> Solution:
        if self.starts.initial_count > 1 or self.needs_pilot:
            best = self._continue_results(self._run_pilots(self.starts.initial_count, 1), None)
        else:
            best, self.start_count = self.continuation.find_solution(self.objective, next(self.points)), 1
            self.continued_values, self.is_unbounded = ([best.loglik], best.is_unbounded) if best else ([], False)
        while best and self._needs_restart(best):
            count = DESIGNED_START_COUNT - self.start_count % DESIGNED_START_COUNT
            if not (results := self._run_pilots(count, self.options.restart_cost_factor)):
                break
            best = self._continue_results(results, best)
        assert best is not None  # the first solution has no `min_loglik`
        return replace(best, is_unbounded=self.is_unbounded)

    def _run_pilots(self, count: int, cost_factor: float) -> list[OptimizationResult]:
        """Return the pilot results of the next `count` starts, or of as many as the budget allows; the best first."""
        options, results, pilot = self.options, [], self.pilot
        tolerance = max(options.ranking_tolerance, options.ranking_noise_fraction * pilot.noise_tolerance)
        settings = OptimizerOptions(
            options.pilot_iterations, increase_tolerance=options.pilot_tolerance, stall_tolerance=tolerance
        )
        if self.start_count + count > 1:
            settings = replace(settings, increase_tolerance=tolerance, initial_radius=options.pilot_radius)
        for _ in range(count):
            is_random = self.start_count >= self.starts.designed_count
            budget = cost_factor * min(options.exploration_cost, options.random_start_cost if is_random else np.inf)
            if self.exploration_cost > budget or self.likelihood.cost > self.continuation.max_cost:
                break
            if (theta := next(self.points, None)) is None:
                break
            initial_cost, min_loglik = pilot.likelihood.cost, max(self.pilot_values, default=-np.inf)
            max_trial_cost = initial_cost + cost_factor * options.exploration_cost - self.exploration_cost
            trial = replace(self.continuation, min_loglik=min_loglik, max_trial_cost=max_trial_cost)
            pilot.likelihood.integrator.clear_cache()
            results.append(trial.run_stage("pilot", pilot, theta, settings))
            self.pilot_values.append(results[-1].evaluation.value)
            self.start_count += 1
            self.exploration_cost += pilot.likelihood.cost - initial_cost
        # A run that is not stationary may be following the pilot's integration error, so it is ranked last.
        return sorted(results, key=lambda each: (not self.continuation.is_stationary(each), -each.evaluation.value))

    def _continue_results(self, results: list[OptimizationResult], best: Solution | None) -> Solution | None:
        """Return the best of `best` and the solutions from the pilot `results` that are not dominated."""
        options, continuation = self.options, self.continuation
        for result in results:
            if best and best.is_converged:  # the remaining results share one fraction of the budget
                max_trial_cost = self.likelihood.cost + options.trial_fraction * continuation.max_cost
                continuation = replace(
                    continuation,
                    min_loglik=best.loglik + options.duplicate_tolerance,
                    max_trial_cost=min(continuation.max_trial_cost, max_trial_cost),
                )
            max_cost = continuation.get_evaluation_budget(self.objective, bool(best and best.is_converged))
            if best and (
                self._is_dominated(result, best, continuation.max_trial_cost)
                or self.likelihood.predict_cost(self.objective.order) > max_cost
            ):
                continue
            solution = self._continue_result(result, continuation, max_cost)
            if solution and (best is None or self._is_better(solution, best)):
                best, self.best_pilot_value = solution, result.evaluation.value
                is_comparable = self.pilot.ridge_center is None  # a subsample's value is on another scale
                self.pilot_error = options.pilot_error_factor * abs(self.best_pilot_value - best.loglik) * is_comparable
        return best

    def _is_dominated(self, result: OptimizationResult, best: Solution, max_trial_cost: float) -> bool:
        """Whether the pilot `result` failed, repeats one that was continued, or cannot end above `best`."""
        value, is_stationary = result.evaluation.value, self.continuation.is_stationary(result)
        margin = self.pilot_error if is_stationary and self.likelihood.cost < max_trial_cost else 0
        return (
            result.termination in (Termination.NOT_FINITE, Termination.INTERRUPTED)
            or (self.is_unbounded and not is_stationary)
            or any(abs(value - other) < self.options.duplicate_tolerance for other in self.continued_values)
            or (best.is_converged and value < self.best_pilot_value - margin)
        )

    def _continue_result(
        self, result: OptimizationResult, continuation: Continuation, max_cost: float
    ) -> Solution | None:
        """Select the order on the pilot, with evaluations of `max_cost` at most, and continue on the whole table."""
        objective, error, theta = self.objective, None, result.theta
        if self.start_count > 1:
            self.likelihood.integrator.clear_cache()
        if self.needs_pilot and continuation.is_adaptive and result.termination is not Termination.NOT_FINITE:
            objective, error, theta = objective.refine_on_pilot(
                self.pilot, theta, result.covariance_factor, continuation.tolerance, max_cost
            )
        solution = continuation.find_solution(objective, theta, error)
        self.continued_values.append(result.evaluation.value)
        self.is_unbounded |= bool(solution and solution.is_unbounded)
        return solution

    def _is_better(self, solution: Solution, best: Solution) -> bool:
        """As for a normal mixture, any local maximum is preferred to a pole of the likelihood (Kiefer 1978)."""
        if solution.is_unbounded or best.is_unbounded:
            return (solution.is_converged, solution.is_unbounded) > (best.is_converged, best.is_unbounded)
        return self._compute_score(solution) > self._compute_score(best)

    def _compute_score(self, solution: Solution) -> float:
        """A maximum beats an unconverged solution unless that is clearly higher, which shows the maximum is local."""
        if solution.is_converged:
            return solution.loglik
        error = solution.error.loglik if solution.error else np.inf if solution.methods else 0
        return solution.loglik - self.options.dominance_tolerance - error

    def _needs_restart(self, best: Solution) -> bool:
        """Whether `best` is unconverged or irregular, or the starts so far are too few for the maxima they found."""
        if not best.is_converged or self._estimate_unexplored_fraction() > self.options.max_unexplored_fraction:
            return True
        is_inaccurate = best.error is not None and best.error.estimate_shift > self.options.coarse_estimate_shift
        if is_inaccurate or self.starts.suggests_other_maxima(best.parameter_indices, best.result):
            return self.start_count < IRREGULAR_START_COUNT
        return self.start_count < min(DESIGNED_START_COUNT, self.starts.initial_count)

    def _estimate_unexplored_fraction(self) -> float:
        """Return the expected fraction of starts that lead to a maximum not yet seen, or 0 if all starts agree.

        With w maxima from n starts it is w (w + 1) / (n (n - 1)) (Boender and Rinnooy Kan 1987).
        """
        gaps, count = np.diff(np.sort(self.pilot_values)), len(self.pilot_values)
        maximum_count = 1 + np.count_nonzero(gaps > self.pilot_error + self.options.stationarity_tolerance)
        return maximum_count * (maximum_count + 1) / (count * (count - 1)) if maximum_count > 1 else 0
