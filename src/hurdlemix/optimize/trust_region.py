"""Trust-region Newton maximisation with non-monotone step acceptance (Nocedal and Wright 2006, chapter 4)."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.optimize import options as tolerances
from hurdlemix.optimize.hessian import compute_by_differences, select_difference_steps, update_bfgs
from hurdlemix.optimize.objective import Evaluation, HessianCompletion, Objective, Retraction
from hurdlemix.optimize.options import OptimizerOptions
from hurdlemix.optimize.result import OptimizationResult, Termination
from hurdlemix.optimize.steps import NewtonStep, compute_newton_step

Callback = Callable[[float], bool | None]


def maximize(
    objective: Objective,
    theta: Floats,
    options: OptimizerOptions | None = None,
    callback: Callback | None = None,
) -> OptimizationResult:
    """Find a local maximum of `objective`.

    Args:
        objective: The function and its constraints.
        theta: (n,) a feasible starting point.
        options: The stopping rules.
        callback: Called with the value at each iteration. Returning true interrupts the optimisation.
    """
    options, evaluation = options or OptimizerOptions(), objective.evaluate_derivatives(theta)
    if not evaluation.is_finite:
        unknown, no_normals = replace(Evaluation.allocate_zeros(len(theta)), value=-np.inf), np.zeros((len(theta), 0))
        return OptimizationResult(theta, unknown, Termination.NOT_FINITE, np.inf, no_normals, theta, evaluation, ())
    state, termination = _TrustRegion(objective, theta, evaluation, options), None
    while termination is None:
        termination = state.run_iteration(is_interrupted=bool(callback and callback(state.evaluation.value)))
    return state.make_result(termination)


class _TrustRegion:
    """The optimiser's state. `curvature` is the current negative Hessian, and `step` the full Newton step."""

    def __init__(self, objective: Objective, theta: Floats, evaluation: Evaluation, options: OptimizerOptions) -> None:
        self.objective, self.theta, self.evaluation, self.options = objective, theta, evaluation, options
        self.radius, self.saddle_step = options.initial_radius, tolerances.MAX_SADDLE_STEP
        self.retraction = objective if isinstance(objective, Retraction) else None
        self.previous_move = np.zeros_like(theta)
        self.trace: list[float] = []
        self.secants: list[tuple[Floats, Floats]] = []
        self.differenced_theta: Floats | None = None
        self._set_curvature(-evaluation.hessian)

    def run_iteration(self, is_interrupted: bool) -> Termination | None:
        """Try one step or refresh the Hessian, unless there is a reason to stop."""
        options, step, trace = self.options, self.step, self.trace
        trace.append(self.evaluation.value)
        increase, is_concave = step.increases.sum(), step.eigenvalues.min(initial=0) > tolerances.SADDLE_CURVATURE
        is_short, is_stalled = step.meets_step_tolerance(options.step_tolerance), self.radius < tolerances.MIN_RADIUS
        if increase < options.increase_tolerance and is_concave:
            return Termination.INCREASE_TOLERANCE
        if len(trace) > options.max_iterations:
            return Termination.MAX_ITERATIONS
        if is_interrupted:
            return Termination.INTERRUPTED
        earlier = trace[: 1 - tolerances.HISTORY_LENGTH]
        if not is_short and len(earlier) > 1 and max(trace) - max(earlier) < options.stall_tolerance:
            return Termination.STALLED
        is_slow = is_stalled or len(trace) % tolerances.HESSIAN_REFRESH_INTERVAL == 0
        is_stale = (is_short and not self._is_hessian_accurate()) or (is_slow and not self._is_hessian_differenced())
        if is_stale and not options.increase_tolerance:
            self._difference_hessian()
            return None
        can_leave_saddle = self.saddle_step > tolerances.MIN_SADDLE_STEP
        is_saddle = not is_concave and increase < tolerances.SADDLE_INCREASE and can_leave_saddle
        if is_stalled or (is_short and not is_saddle):
            return Termination.STALLED  # `make_result` tests for convergence
        self._try_move(self._propose_move(is_saddle), is_saddle)
        return None

    def make_result(self, termination: Termination) -> OptimizationResult:
        """Test for convergence with an accurate Hessian, however the iteration ended, and take the last step."""
        options = self.options
        if not options.increase_tolerance and self._test_convergence() and not self._is_hessian_accurate():
            self._difference_hessian()
        termination, step, evaluation = self._test_convergence() or termination, self.step, self.evaluation
        increase = float(step.increases.sum())
        max_length = tolerances.MAX_FINAL_STEP * (termination is Termination.STEP_TOLERANCE)
        max_length = 1.0 if increase < options.increase_tolerance else max_length
        move = step.eigenvectors @ (step.coordinates * (np.abs(step.coordinates) < max_length))
        move *= self.constraints.is_feasible(self.theta + move)
        final = Evaluation(evaluation.value, evaluation.gradient, -self.curvature).extrapolate_to(move)
        return OptimizationResult(
            self.theta + move, final, termination, increase, step.active_normals, self.theta, evaluation, (*self.trace,)
        )

    def _test_convergence(self) -> Termination | None:
        if self.step.meets_step_tolerance(self.options.step_tolerance):
            return Termination.STEP_TOLERANCE
        return Termination.ACCEPTABLE_TOLERANCE if self.step.meets_acceptable_tolerance() else None

    def _compute_step(self, radius: float = np.inf) -> NewtonStep:
        return compute_newton_step(self.evaluation.gradient, self.curvature, self.theta, self.constraints, radius)

    def _set_curvature(self, base_curvature: Floats) -> None:
        self.base_curvature, self.curvature = base_curvature, update_bfgs(base_curvature, self.secants)
        self.constraints = self.objective.linearize_constraints(self.theta)
        self.step = self._compute_step()

    def _is_hessian_differenced(self) -> bool:
        distance = np.inf if self.differenced_theta is None else np.abs(self.theta - self.differenced_theta).max()
        return bool(distance < tolerances.HESSIAN_VALIDITY_STEPS * self.options.step_tolerance)

    def _is_hessian_accurate(self) -> bool:
        return self.objective.has_exact_hessian if self.differenced_theta is None else self._is_hessian_differenced()

    def _difference_hessian(self) -> None:
        objective, hessian = self.objective, None
        if self.differenced_theta is None and isinstance(objective, HessianCompletion):
            hessian = objective.complete_hessian(self.theta, self.evaluation)
        if hessian is None:
            eigenvalues, eigenvectors = np.linalg.eigh(self.curvature)
            steps = select_difference_steps(eigenvalues, tolerances.FORWARD_STEP, tolerances.SCALED_FORWARD_STEP)
            _, hessian = compute_by_differences(objective, self.theta, eigenvectors, steps, is_central=False)
        self.differenced_theta, self.secants = self.theta, []
        self.radius = max(self.radius, tolerances.RESTART_RADIUS)
        self._set_curvature(-hessian if np.isfinite(hessian).all() else self.curvature)

    def _propose_move(self, is_saddle: bool) -> Floats:
        """Return the trust-region step, extrapolated along an exponential tail or a direction of negative curvature."""
        length = np.sqrt(self.step.coordinates @ self.step.coordinates)
        step = self.step if length < self.radius else self._compute_step(self.radius)
        coordinates, move = step.coordinates, step.eigenvectors @ step.coordinates
        if length < tolerances.MIN_TAIL_STEP and not is_saddle:
            return move
        is_tail = (
            (np.abs(coordinates) > tolerances.MIN_TAIL_STEP)
            & (step.increases < tolerances.SMALL_INCREASE)
            & (step.increases > tolerances.MIN_TAIL_INCREASE)
            & (self.previous_move @ step.eigenvectors * coordinates > tolerances.MIN_TAIL_RATIO * coordinates**2)
        )
        tail_coordinates = (tolerances.STEP_FACTOR * coordinates).clip(-self.radius, self.radius)
        coordinates = np.where(is_tail, tail_coordinates, coordinates)
        if is_saddle:  # the gradient there may be exactly zero
            coordinates[0] = np.copysign(max(abs(coordinates[0]), self.saddle_step), coordinates[0])
        extrapolated = step.eigenvectors @ coordinates
        return extrapolated if self.constraints.is_feasible(self.theta + extrapolated) else move

    def _try_move(self, tangent: Floats, is_saddle: bool) -> None:
        """Accept or reject a move along `tangent`, and update the radius by the actual over the predicted increase."""
        move = self.retraction.retract_step(self.theta, tangent) if self.retraction else tangent
        move = move if move is tangent or self.constraints.is_feasible(self.theta + move) else tangent
        current, trial = (
            self.evaluation,
            self.objective.evaluate_derivatives(self.theta + move, self.differenced_theta is None),
        )
        length, actual_increase = float(np.sqrt(tangent @ tangent)), trial.value - current.value
        noise = self.objective.noise_tolerance + tolerances.RELATIVE_ROUNDING * abs(current.value)
        is_noisy_ascent = trial.value > max(self.trace) - noise and (current.gradient + trial.gradient) @ move > 0
        if not (trial.is_finite and (actual_increase > 0 or is_noisy_ascent)):
            self.radius, self.previous_move = length / tolerances.STEP_FACTOR, 0 * move
            self.saddle_step /= tolerances.STEP_FACTOR if is_saddle else 1
            return
        predicted_increase = current.gradient @ tangent - abs(tangent @ self.curvature @ tangent) / 2
        is_significant = predicted_increase > tolerances.MIN_SIGNAL_TO_NOISE * noise
        if is_significant and actual_increase < tolerances.MIN_INCREASE_RATIO * predicted_increase:
            self.radius = length / 2
        elif (radius := tolerances.RADIUS_GROWTH * length) > self.radius:
            self.radius = max(self.radius, min(radius, tolerances.MAX_RADIUS + np.abs(self.theta).max()))
        self.theta, self.evaluation, self.previous_move = self.theta + move, trial, move
        if self._is_hessian_accurate():
            self.secants = []
        elif move @ (change := current.gradient - trial.gradient) > 0:
            self.secants = [*self.secants, (move, change)][-tolerances.HISTORY_LENGTH :]
        self._set_curvature(-trial.hessian if self.differenced_theta is None else self.base_curvature)
