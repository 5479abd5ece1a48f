"""The objective with its observed information, from finite differences in the parameters that set variances.

Under expectation propagation `X' R X` is the coefficients' information, so the number of differences does not grow with
the number of coefficients. Each difference moves the coefficients along their profile, so that a ridge is measured
directly and not as a small difference between large elements.
"""

from dataclasses import dataclass, replace

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.estimation.structured import options
from hurdlemix.estimation.structured.objective import Point, SiteObjective
from hurdlemix.likelihood.integrators.sites import SiteTolerance
from hurdlemix.optimize import Evaluation, LinearConstraints, OptimizationResult
from hurdlemix.optimize.hessian import select_difference_steps
from hurdlemix.optimize.options import MIN_TAIL_STEP, NULL_CURVATURE
from hurdlemix.runtime.threads import map_blocks


@dataclass(frozen=True)
class Differences:
    """Derivatives at `theta` in the n free parameters; p is the number of count and occurrence coefficients."""

    theta: Floats
    radii: Floats  # (n,) within which they are reused
    hessian_correction: Floats  # (n, n) the observed Hessian less the average information
    tangents: Floats  # (p, n); see `Point`
    information_slopes: Floats  # (p, p, n) of `Point.information`


class ObservedObjective:
    """Wraps an objective whose `last_point` is near the maximum. Differences are reused within `validity_radius`."""

    has_exact_hessian = True

    def __init__(self, objective: SiteObjective, validity_radius: float) -> None:
        self.objective, self.validity_radius = objective, validity_radius
        self.differences: Differences | None = None
        self._history: list[tuple[Point, Differences]] = []

    @property
    def noise_tolerance(self) -> float:
        return self.objective.noise_tolerance

    def linearize_constraints(self, theta: Floats) -> LinearConstraints:
        return self.objective.linearize_constraints(theta)

    def evaluate_derivatives(self, theta: Floats, hessian: bool = True) -> Evaluation:
        objective, failure = self.objective, replace(Evaluation.allocate_zeros(len(theta)), value=-np.inf)
        if (point := self.converge_sites(theta)) is None:
            return failure
        best_value = max((each.evaluation.value for each, _ in self._history), default=-np.inf)
        if point.evaluation.value < best_value - 2 * self.noise_tolerance:
            return point.evaluation  # the step will be rejected
        if self.differences is None or (np.abs(theta - self.differences.theta) > self.differences.radii).any():
            if (differences := self._compute_differences(point)) is None:
                return failure
            self.differences = differences
        is_active = ~objective.find_inactive_parameters(point)
        observed = self._correct_hessian(point) * np.outer(is_active, is_active)
        self._history.append((point, self.differences))
        return Evaluation(point.evaluation.value, point.evaluation.gradient * is_active, observed)

    def converge_sites(self, theta: Floats) -> Point | None:
        """Return the point, with sites that are accurate enough to be the base of finite differences."""
        objective = self.objective
        assert objective.last_point is not None
        tolerance = _select_tolerance(self._plan_steps(objective.last_point)[2].min(initial=1) / 2)
        if objective.last_point.theta is theta:  # the tolerance was only estimated, so it need not be met twice
            tolerance = SiteTolerance(3 * tolerance.absolute)
        point = objective.evaluate_point(theta, tolerance, hessian=True)
        objective.integrator.fix_order()
        return point

    def skip_asymptote(self, result: OptimizationResult) -> Floats:
        """Return a point far along a parameter that approaches a limit, without new differences; else the last one."""
        assert self.differences is not None
        evaluation, theta = result.last_evaluation, result.theta.copy()
        eigenvalues, eigenvectors = np.linalg.eigh(-evaluation.hessian)
        direction, index = eigenvectors[:, 0], np.abs(eigenvectors[:, 0]).argmax()
        step = direction[index] * (direction @ evaluation.gradient) / max(abs(eigenvalues[0]), NULL_CURVATURE)
        if abs(direction[index]) < options.MIN_AXIS_COSINE or abs(step) < MIN_TAIL_STEP:
            return result.last_theta
        theta[index] += options.ASYMPTOTE_STEP_COUNT * np.clip(step, -1, 1)
        theta = self.objective.constraints.project_to_feasible_set(theta)
        point = self.converge_sites(theta)
        if point is None or point.evaluation.value < evaluation.value - self.noise_tolerance:
            return result.last_theta
        is_curved = np.arange(len(theta)) != index
        correction = self.differences.hessian_correction * np.outer(is_curved, is_curved)
        radii = np.where(is_curved, self.differences.radii, np.inf)
        self.differences = replace(self.differences, theta=theta, radii=radii, hessian_correction=correction)
        return theta

    def get_point(self, theta: Floats) -> tuple[Point, Floats]:
        """Return the evaluated point nearest to `theta`, with its `Differences.information_slopes`."""
        point, differences = min(reversed(self._history), key=lambda each: np.linalg.norm(each[0].theta - theta))
        return replace(point, tangents=differences.tangents), differences.information_slopes

    def _correct_hessian(self, point: Point) -> Floats:
        if self.differences is None:
            return point.evaluation.hessian
        return point.evaluation.hessian - np.diag(point.loading_curvature) + self.differences.hessian_correction

    def _compute_scales(self, theta: Floats) -> Floats:
        scales = np.ones(len(theta))
        for loadings, _ in self.objective.list_latents():
            scales[loadings] = max(float(np.linalg.norm(theta[loadings])), options.MIN_LOADING_SCALE)
        return scales

    def _plan_steps(self, point: Point) -> tuple[Floats, Floats, Floats]:
        """Return the undifferenced axes (n, a), the steps (n, q), and the steps' lengths (q,) in standard errors."""
        objective = self.objective
        information = -self._correct_hessian(point)
        is_known = objective.is_coefficient & objective.integrator.has_accurate_information
        is_known |= objective.is_smooth & objective.integrator.has_insensitive_sites
        scaled_axes = np.diag(self._compute_scales(point.theta))
        known, directions = (
            scaled_axes[:, is_known],
            scaled_axes[:, ~is_known & ~objective.find_inactive_parameters(point)],
        )
        regression = np.linalg.lstsq(
            known.T @ information @ known + options.PROFILE_RIDGE * np.eye(known.shape[1]), known.T @ information
        )[0]
        directions = directions - known @ (regression @ directions).clip(
            -options.MAX_PROFILE_SLOPE, options.MAX_PROFILE_SLOPE
        )
        eigenvalues, eigenvectors = np.linalg.eigh(directions.T @ information @ directions)
        sizes = select_difference_steps(eigenvalues, options.MAX_DIFFERENCE_STEP, options.SCALED_DIFFERENCE_STEP)
        return known, directions @ eigenvectors * sizes, sizes * np.sqrt(np.abs(eigenvalues))

    def _compute_differences(self, point: Point) -> Differences | None:
        objective, (known, steps, lengths) = self.objective, self._plan_steps(point)
        for step in steps.T:
            # A process is defined slightly beyond its bounds, so only one direction need be preferred.
            step *= 1 if objective.constraints.is_feasible(point.theta + step) else -1

        def evaluate_probe(index: int) -> Point | None:
            tolerance = _select_tolerance(lengths[index])
            return objective.evaluate_point(point.theta + steps[:, index], tolerance, hessian=False, is_probe=True)

        is_costly = objective.submodel.sweep_cost > options.COSTLY_SWEEP
        indices = range(len(lengths))
        probes = list(filter(None, map_blocks(evaluate_probe, indices) if is_costly else map(evaluate_probe, indices)))
        if len(probes) < len(lengths):
            return None
        basis, count, size = np.hstack([known, steps]), known.shape[1], len(point.coefficients)
        changes = np.reshape([probe.evaluation.gradient - point.evaluation.gradient for probe in probes], steps.T.shape)
        errors = np.zeros((basis.shape[1],) * 2)
        errors[count:] = (changes - steps.T @ point.evaluation.hessian) @ basis
        # Each mixed derivative is measured twice. The change along the step with less curvature is the more precise.
        weights = np.ones(errors.shape)
        variances = np.square(lengths) + options.MIN_RESIDUAL**2
        weights[count:, count:] = variances / (variances + variances[:, np.newaxis])
        errors *= weights
        inverse = np.linalg.pinv(basis / np.linalg.norm(basis, axis=0)) / np.linalg.norm(basis, axis=0)[:, np.newaxis]
        moves = np.reshape([probe.coefficients - point.coefficients for probe in probes], (len(probes), size))
        tangents = point.tangents + (moves.T - point.tangents @ steps) @ inverse[count:]
        slopes = np.reshape([probe.information - point.information for probe in probes], (len(probes), size, size))
        radii = np.where(known.any(axis=1), options.UNDIFFERENCED_RADIUS_FACTOR, 1) * self.validity_radius
        for loadings, parameters in objective.list_latents():
            norm = np.linalg.norm(point.theta[loadings])
            radii[loadings] *= (
                2 * norm + options.MIN_PROCESS_LOADING_SCALE
                if len(parameters)
                else max(2 * norm, options.MIN_LOADING_SCALE)
            )
        return Differences(
            point.theta,
            radii,
            inverse.T @ (errors + errors.T) @ inverse + np.diag(point.loading_curvature),
            tangents,
            slopes.T @ inverse[count:],
        )


def _select_tolerance(step_length: float) -> SiteTolerance:
    return SiteTolerance(max(options.DIFFERENCE_ACCURACY * step_length, options.MIN_RESIDUAL))
