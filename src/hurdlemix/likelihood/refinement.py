"""The choice of quadrature order, and the estimate of the error that remains.

`LikelihoodObjective` is all that estimation sees of an integration method. Every limit on the order is named here.
"""

from dataclasses import astuple, dataclass, replace
from functools import reduce
from math import prod

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.errors import FormulaError
from hurdlemix.likelihood.covariance import rotate_loadings
from hurdlemix.likelihood.integrators import ANALYTIC_HESSIAN_NODE_COUNT, QuadratureOrder, make_uniform_order
from hurdlemix.likelihood.marginal import MarginalLikelihood
from hurdlemix.likelihood.outer_hessian import complete_hessian, condition_on_outer_effects
from hurdlemix.optimize import Evaluation, LinearConstraints
from hurdlemix.optimize.steps import compute_newton_step

NODE_COUNTS = (5, 7, 9, 13, 19, 27, 39, 55, 79, 111, 159, 223)  # the last is only for error estimates
NODE_INCREMENT = 40  # beyond those
MAX_OUTER_NODES = 19  # an outer level has many rows, so its posterior is near normal
MAX_GRID_NODES = 200_000  # in one group's grid
PILOT_NODES = 3  # per dimension, for a grid of three or more dimensions
INITIAL_NODES = 7  # per dimension, for a grid of one or two
SMALL_ROW_COUNT = 3000  # below this, spare nodes in one dimension cost less than refinement does
SMALL_TABLE_NODES = {10: 13, 20: 9, np.inf: INITIAL_NODES}  # on such a table, by an upper bound on the mean group size
NEAR_NORMAL_ROW_COUNT = 40  # per group and term; with more, the lowest order usually suffices

# One evaluation may use `NODES_PER_ROW`, or on a small table `NODES_PER_EVALUATION` up to `MAX_NODES_PER_ROW`.
NODES_PER_ROW, NODES_PER_EVALUATION, MAX_NODES_PER_ROW = 1_500, 2e7, 35_000
ERROR_ESTIMATE_FACTOR = 4  # multiplies those limits for the single evaluations of an error estimate
NESTED_FACTOR, MIN_NESTED_ROW_COUNT = 3, 1000  # with more rows the pilot ends near the maximum, so few follow
CROSSED_DIVISOR = 3  # each evaluation takes several passes, and the Hessian takes many evaluations

MIN_POSTERIOR_SD = 3e-4  # relative to the prior's; below it, Louis's identity loses its digits to cancellation
MAX_VARIANCE_PENALTY = 1e-3  # a larger penalty on the outer posterior's variance is reported
MOMENT_MATCHING_NOISE = 1e-3  # in the log-likelihood, from nodes that depend on the previous evaluation
NOISE, NOISE_PER_GROUP = 1e-4, 1e-7  # the decrease in log-likelihood that an ascent step may show
MULTILEVEL_NOISE, MULTILEVEL_NOISE_PER_GROUP = 0.05, 1e-5
MIN_REFINED_FRACTION = 0.25  # of the largest error; refining a dimension with less would not help
SPARE_ERROR_FRACTION = 0.01  # of the total; at the cost limit, a dimension with less is reset to few nodes
PROBE_STEP = 0.05  # in standard errors; the difference step for the error of a finite-difference Hessian
MIN_PROBED_SHIFT = 1e-3  # a smaller `estimate_shift` changes standard errors by under 0.5%
RIDGE_PRECISION = 0.5  # of the penalty on a subsample, which may not inform every parameter

Dimension = tuple[int, int]  # (factor index, latent index)


@dataclass(frozen=True)
class QuadratureError:
    """What the next order changes, or a tolerance for that. An infinite tolerance requires nothing.

    Attributes:
        loglik: The absolute change in the log-likelihood.
        estimate_shift: The largest change in any linear combination of the estimates, in standard errors.
        std_error_change: The largest relative change in the standard error of any such combination.
    """

    loglik: float = np.inf
    estimate_shift: float = np.inf
    std_error_change: float = np.inf

    def compute_ratio(self, tolerance: "QuadratureError") -> float:
        """Return the largest ratio of a component to its tolerance."""
        pairs = zip(vars(self).values(), vars(tolerance).values(), strict=True)
        return max(error / limit for error, limit in pairs if limit < np.inf)

    def __add__(self, other: "QuadratureError") -> "QuadratureError":
        return QuadratureError(*np.add(astuple(self), astuple(other)).tolist())


@dataclass(frozen=True)
class LikelihoodObjective:
    """One submodel's log-likelihood at a fixed quadrature order, as an `optimize.Objective`.

    Attributes:
        likelihood: The submodel.
        order: The quadrature order.
        constraints: On the submodel's parameters.
        has_error_estimate: False if the integral is exact, or if Laplace's approximation was requested.
        ridge_center: For a subsample, the centre of a weak ridge penalty.
        is_hessian_trusted: If false, the optimiser verifies the analytic Hessian by finite differences.
        is_order_trusted: Whether the order is likely to suffice: it was chosen on a pilot, or the groups are large.
    """

    likelihood: MarginalLikelihood
    order: QuadratureOrder
    constraints: LinearConstraints
    has_error_estimate: bool = False
    ridge_center: Floats | None = None
    is_hessian_trusted: bool = True
    is_order_trusted: bool = False

    @property
    def has_exact_hessian(self) -> bool:
        return (
            self.is_hessian_trusted
            and self.order.has_analytic_hessian
            and self.likelihood.min_posterior_sd > MIN_POSTERIOR_SD
        )

    @property
    def noise_tolerance(self) -> float:
        # With several factors the gradient is that of the exact integral, and the value is a quadrature's.
        submodel = self.likelihood.submodel
        if len(submodel.factors) > 1:
            return MULTILEVEL_NOISE + MULTILEVEL_NOISE_PER_GROUP * submodel.group_count
        return NOISE + NOISE_PER_GROUP * submodel.group_count + self.likelihood.integrator.grid_noise

    @property
    def stall_tolerance(self) -> float:
        return MOMENT_MATCHING_NOISE if self.order.uses_moment_matching else -np.inf

    @property
    def is_variance_penalized(self) -> bool:
        return (
            not self.order.uses_outer_quadrature and self.likelihood.integrator.variance_penalty > MAX_VARIANCE_PENALTY
        )

    def linearize_constraints(self, theta: Floats) -> LinearConstraints:
        return self.constraints.linearize_at(theta)

    def evaluate_derivatives(self, theta: Floats, hessian: bool = True) -> Evaluation:
        result = self.likelihood.evaluate_loglik(theta, self.order, 1 + hessian)
        if self.ridge_center is not None:
            offset, curvature = theta - self.ridge_center, -RIDGE_PRECISION * np.eye(len(theta))
            result.add_in_place(Evaluation(float(offset @ curvature @ offset / 2), curvature @ offset, curvature))
        return result

    def complete_hessian(self, theta: Floats, evaluation: Evaluation) -> Floats | None:
        return complete_hessian(self.likelihood, self.order, self.linearize_constraints(theta), theta, evaluation)

    def retract_step(self, theta: Floats, step: Floats) -> Floats:
        return rotate_loadings(theta, step, self.likelihood.loading_rows) if self.has_exact_hessian else step

    def make_pilot(self, ridge_center: Floats) -> "LikelihoodObjective":
        """Return a cheaper approximation, or `self`: a subsample, Laplace for the outer factors, fewer inner nodes."""
        likelihood, inner = self.likelihood, self.order.inner_counts
        if len(inner) > 2 and not likelihood.submodel.class_count:
            inner = tuple(min(count, PILOT_NODES) for count in inner)
        order = QuadratureOrder(
            (inner, *make_uniform_order(likelihood.submodel, 1).node_counts[1:])[: len(self.order.node_counts)]
        )
        if subsample := likelihood.submodel.get_subsample():
            likelihood = MarginalLikelihood(subsample, likelihood.layout)
            return replace(self, likelihood=likelihood, order=order, ridge_center=ridge_center)
        return self if order == self.order else replace(self, order=order)

    def make_reference(self) -> "LikelihoodObjective | None":
        """Return the objective at the next order, if that costs hardly more than this one."""
        is_cheap = self.has_error_estimate and _is_small(self.likelihood) and self.has_exact_hessian
        return replace(self, order=increase_order(self.order, (0, 0))) if is_cheap else None

    def refine_on_pilot(
        self,
        pilot: "LikelihoodObjective",
        theta: Floats,
        whitening: Floats,
        tolerance: QuadratureError,
        max_cost: float,
    ) -> tuple["LikelihoodObjective", QuadratureError | None, Floats]:
        """As `refine_order`, for the inner order alone and on the pilot's rows, where it is cheaper.

        Returns the objective, its error if that was estimated on the objective itself, and a new starting point.
        """
        # Quadrature errors add over groups, while standard errors shrink as the square root of their number.
        fraction = max(pilot.likelihood.submodel.row_count, 1) / max(self.likelihood.submodel.row_count, 1)
        tolerance = QuadratureError(tolerance.loglik * fraction, tolerance.estimate_shift * fraction**0.5)
        proxy = replace(
            pilot, order=QuadratureOrder((self.order.inner_counts, *pilot.order.node_counts[1:])), ridge_center=None
        )
        proxy = replace(proxy, likelihood=condition_on_outer_effects(proxy.likelihood, proxy.order))
        is_whole = fraction == 1 and proxy.order == self.order
        max_cost = max_cost * fraction * proxy.order.node_count / self.order.node_count
        evaluation = proxy.evaluate_derivatives(theta, is_whole and self.has_exact_hessian)
        proxy, error, extrapolated = proxy.refine_order(theta, evaluation, whitening, tolerance, max_cost, is_whole)
        order = QuadratureOrder((proxy.order.inner_counts, *self.order.node_counts[1:]))
        refined = replace(self, order=order, is_order_trusted=fraction < 1)
        if fraction < 1 and refined.order.node_count > 2 * self.order.node_count:
            # Defect correction: a Newton step at the low order, with the subsample's estimate of its gradient's error.
            coarse = self.evaluate_derivatives(theta)
            coarse.gradient += (extrapolated.gradient - evaluation.gradient) / fraction
            if coarse.is_finite:
                step = compute_newton_step(
                    coarse.gradient, -coarse.hessian, theta, self.linearize_constraints(theta), radius=1
                )
                theta = theta + step.eigenvectors @ step.coordinates * (step.eigenvalues[0] > 0)
        return refined, error if is_whole else None, theta

    def refine_order(
        self,
        theta: Floats,
        evaluation: Evaluation,
        whitening: Floats | None,
        tolerance: QuadratureError,
        max_cost: float,
        hessian: bool = True,
        budget_factor: float = 1,
    ) -> tuple["LikelihoodObjective", QuadratureError | None, Evaluation]:
        """Raise the order at `theta`, one dimension at a time, until its estimated error is within `tolerance`.

        The dimension with the largest error goes first (Gerstner and Griebel 2003), since a binary part's intercept
        can need five times the nodes of a count's slope. If the limits stop that, it is repeated once without the
        nodes of dimensions that have almost no error, such as those whose variance has gone to zero.

        Args:
            theta: (n,) the parameters.
            evaluation: This objective at `theta`.
            whitening: (n, rank) a factor of the estimates' covariance, or `None` to compare values alone.
            tolerance: The error to reach.
            max_cost: The largest predicted cost of an evaluation at the new order; 0 only estimates the error.
            hessian: Whether to estimate the error of the standard errors too.
            budget_factor: Multiplies the limits on nodes per evaluation.

        Returns:
            The objective at the new order; its error, or `None` if the next order fails or exceeds the limits; and
            the evaluation extrapolated to the next order in every dimension.
        """
        likelihood, order = self.likelihood, self.order
        refinable = order.node_counts if order.uses_outer_quadrature else order.node_counts[:1]
        dimensions = [(factor, latent) for factor, counts in enumerate(refinable) for latent in range(len(counts))]
        limit = ERROR_ESTIMATE_FACTOR * budget_factor
        if not order.uses_inner_quadrature or not all(
            _is_within_limits(likelihood, increase_order(order, each), limit) for each in dimensions
        ):
            return self, None, evaluation
        derivative_order = 0 if whitening is None else 1 + bool(hessian and self.has_exact_hessian)

        def compare_with(next_order: QuadratureOrder) -> tuple[Evaluation, QuadratureError]:
            change = likelihood.evaluate_loglik(theta, next_order, derivative_order) - evaluation
            change.hessian *= derivative_order > 1
            error = measure_change(change, whitening)
            is_probed = hessian and derivative_order == 1 and MIN_PROBED_SHIFT < error.estimate_shift < np.inf
            if is_probed and whitening is not None:
                std_error_change = self._probe_hessian(theta, (order, next_order), change.gradient, whitening)
                error = replace(error, std_error_change=std_error_change)
            return change, error

        joint_order = reduce(increase_order, dimensions, order)
        if self.is_order_trusted and len(dimensions) > 1 and _is_within_limits(likelihood, joint_order, limit):
            change, error = compare_with(joint_order)  # cheaper than one evaluation for each dimension
            if error.compute_ratio(tolerance) <= 1:
                return self, error, evaluation + change
        changes: dict[Dimension, Evaluation] = {}
        errors: dict[Dimension, QuadratureError] = {}
        pending, best = dimensions, None
        while True:
            for dimension in pending:
                changes[dimension], errors[dimension] = compare_with(increase_order(order, dimension))
                if evaluation.is_finite and not changes[dimension].is_finite:
                    return best or (replace(self, order=order), None, evaluation)
            total = sum(list(errors.values())[1:], errors[dimensions[0]])
            ratios = {dimension: error.compute_ratio(tolerance) for dimension, error in errors.items()}
            candidates = [
                dimension
                for dimension in dimensions
                if ratios[dimension] > MIN_REFINED_FRACTION * max(ratios.values())
                and order.node_counts[dimension[0]][dimension[1]]
                < (MAX_OUTER_NODES if dimension[0] else NODE_COUNTS[-2])
                and likelihood.predict_cost(increase_order(order, dimension)) <= max_cost
                and _is_within_limits(likelihood, increase_order(order, dimension), budget_factor)
            ]
            if (ratio := total.compute_ratio(tolerance)) > 1 and candidates:
                pending = [max(candidates, key=ratios.__getitem__)]
                order, evaluation = increase_order(order, pending[0]), evaluation + changes[pending[0]]
                continue
            outcome = replace(self, order=order), total, sum(changes.values(), evaluation)
            if best:
                return outcome if ratio < best[1].compute_ratio(tolerance) else best
            spare = [each for each in dimensions if ratios[each] < SPARE_ERROR_FRACTION * ratio]
            coarse = reduce(_reset_order, spare, order)
            if ratio <= 1 or coarse == order or likelihood.predict_cost(coarse) > max_cost:
                return outcome
            pending, best, order = dimensions, outcome, coarse
            evaluation = likelihood.evaluate_loglik(theta, order, derivative_order)

    def _probe_hessian(
        self, theta: Floats, orders: tuple[QuadratureOrder, QuadratureOrder], gradient_change: Floats, whitening: Floats
    ) -> float:
        """Return the relative change in standard errors between two orders that have no analytic Hessian.

        The quadrature error oscillates along few directions, so its Hessian has low rank, and one finite difference
        along its own gradient, `gradient_change` (n,), gives that Hessian's norm.
        """
        shift = gradient_change @ whitening
        point = self.constraints.project_to_feasible_set(theta + PROBE_STEP * whitening @ shift / np.linalg.norm(shift))
        low, high = (self.likelihood.evaluate_loglik(point, order, 1).gradient for order in orders)
        change = float(np.linalg.norm((high - low) @ whitening - shift)) / PROBE_STEP / 2
        return change if np.isfinite(change) else np.inf

    def describe_methods(self) -> dict[str, str]:
        """Return the integration method of each grouping factor, by name."""
        submodel, methods = self.likelihood.submodel, {}
        for index, (factor, counts) in enumerate(zip(submodel.factors, self.order.node_counts, strict=True)):
            if submodel.class_count:
                methods[factor.name] = f"an exact sum over {len(counts)} classes"
            elif max(counts) > 1:
                methods[factor.name] = f"adaptive quadrature with {' x '.join(map(str, counts))} nodes"
            else:
                methods[factor.name] = "Laplace's approximation" + " to that integral" * (
                    index > 0 and self.order.uses_inner_quadrature
                )
        return methods


def make_initial_objective(
    likelihood: MarginalLikelihood, integration: str | int, constraints: LinearConstraints
) -> LikelihoodObjective:
    """Return the objective at the order that `integration` requests; for "auto", the cheapest likely to suffice."""
    submodel = likelihood.submodel
    if submodel.class_count or not submodel.factors:
        return LikelihoodObjective(likelihood, make_uniform_order(submodel, ANALYTIC_HESSIAN_NODE_COUNT), constraints)
    if integration == "auto":
        order, is_near_normal = _select_initial_order(likelihood), _is_near_normal(likelihood)
        return LikelihoodObjective(
            likelihood, order, constraints, has_error_estimate=True, is_order_trusted=is_near_normal
        )
    node_count = 1 if integration == "laplace" else int(integration)
    order = make_uniform_order(submodel, node_count, node_count if submodel.is_nested else 1)
    if order.node_count > MAX_GRID_NODES:
        raise FormulaError(
            f"integration={node_count} needs {order.node_count:,} nodes per group; the limit is {MAX_GRID_NODES:,}: "
            "use fewer, or integration='auto'."
        )
    return LikelihoodObjective(likelihood, order, constraints, has_error_estimate=node_count > 1)


def increase_order(order: QuadratureOrder, dimension: Dimension) -> QuadratureOrder:
    current = order.node_counts[dimension[0]][dimension[1]]
    count = next((count for count in NODE_COUNTS if count > current + 1), current + NODE_INCREMENT)
    return _replace_node_count(order, dimension, count)


def _reset_order(order: QuadratureOrder, dimension: Dimension) -> QuadratureOrder:
    current = order.node_counts[dimension[0]][dimension[1]]
    return _replace_node_count(order, dimension, min(current, ANALYTIC_HESSIAN_NODE_COUNT))


def _replace_node_count(order: QuadratureOrder, dimension: Dimension, count: int) -> QuadratureOrder:
    nodes = [list(counts) for counts in order.node_counts]
    nodes[dimension[0]][dimension[1]] = count
    return QuadratureOrder(tuple(map(tuple, nodes)))


def _is_small(likelihood: MarginalLikelihood) -> bool:
    submodel = likelihood.submodel
    return sum(len(factor.latent_indices) for factor in submodel.factors) == 1 and submodel.row_count < SMALL_ROW_COUNT


def _is_near_normal(likelihood: MarginalLikelihood) -> bool:
    return likelihood.submodel.min_term_row_count >= NEAR_NORMAL_ROW_COUNT * likelihood.submodel.group_count


def _select_initial_order(likelihood: MarginalLikelihood) -> QuadratureOrder:
    submodel = likelihood.submodel
    if _is_small(likelihood):
        group_size = submodel.row_count / submodel.group_count
        node_count = max(count for size, count in SMALL_TABLE_NODES.items() if group_size < size)
        return make_uniform_order(submodel, node_count)
    is_near_normal = _is_near_normal(likelihood)
    inner = (
        INITIAL_NODES if submodel.factors[0].latent_count <= 2 and not is_near_normal else ANALYTIC_HESSIAN_NODE_COUNT
    )
    outer = ANALYTIC_HESSIAN_NODE_COUNT if submodel.is_nested else 1
    orders = (make_uniform_order(submodel, *counts) for counts in ((inner, outer), (inner, 1), (PILOT_NODES, 1)))
    return next((order for order in orders if _is_within_limits(likelihood, order)), make_uniform_order(submodel, 1))


def _is_within_limits(likelihood: MarginalLikelihood, order: QuadratureOrder, budget_factor: float = 1) -> bool:
    row_count, term = likelihood.submodel.row_count, likelihood.submodel.blocks[0].terms[0].term
    if order.uses_outer_quadrature:
        budget_factor *= NESTED_FACTOR if row_count > MIN_NESTED_ROW_COUNT else 1
    elif likelihood.submodel.outer_terms:
        budget_factor /= CROSSED_DIVISOR
    small_limit = min(NODES_PER_EVALUATION, MAX_NODES_PER_ROW * row_count) / (
        term.family.relative_cost if "c" in term.predictor_keys else 1
    )
    limit = budget_factor * max(NODES_PER_ROW * row_count, small_limit)
    return prod(order.inner_counts) <= MAX_GRID_NODES and row_count * order.node_count <= limit


def measure_change(change: Evaluation, whitening: Floats | None) -> QuadratureError:
    if whitening is None:
        return QuadratureError(abs(change.value), 0, 0)
    if not change.is_finite:
        return QuadratureError()
    relative = np.abs(np.linalg.eigvalsh(whitening.T @ change.hessian @ whitening)).max(initial=0) / 2
    return QuadratureError(abs(change.value), float(np.linalg.norm(change.gradient @ whitening)), float(relative))
