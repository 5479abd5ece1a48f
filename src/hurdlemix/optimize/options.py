"""Every setting and tolerance of the optimiser.

Curvature means an eigenvalue of the negative Hessian. An increase is a change in the objective's value.
"""

from dataclasses import dataclass

MAX_MAGNITUDE = 1e60  # of a usable value or derivative
RELATIVE_ROUNDING, EIGENVALUE_ROUNDING = 1e-13, 1e-15  # of a value; of an eigenvalue, relative to the largest
FEASIBILITY_TOLERANCE, ACTIVE_TOLERANCE = 1e-9, 1e-7  # a violation; a distance from an active constraint

CURVATURE_RIDGE = 1e-10  # added to each absolute curvature, so that a step is finite
NULL_CURVATURE = 1e-5  # a direction with less is in the null space
SADDLE_CURVATURE = -1e-4  # a direction with less gets a negative-curvature step
MIN_CURVATURE_AT_MAXIMUM = -0.01

NEGLIGIBLE_INCREASE = 1e-9  # a step that predicts less has converged, whatever its length
SMALL_INCREASE = 0.02  # a step that predicts less may be the last, or be extrapolated
SADDLE_INCREASE = 0.01  # with negative curvature, a step that predicts less is near a saddle
ACCEPTABLE_INCREASE, ACCEPTABLE_CURVED_INCREASE = 5e-3, 1e-4  # in all directions; outside the null space
NOISY_INCREASE = 0.01  # implicit filtering has converged below this

MIN_RADIUS, RESTART_RADIUS, MAX_RADIUS = 1e-6, 0.1, 20.0
RADIUS_SLACK, RADIUS_GROWTH = 1.1, 2.5  # a step may exceed the radius by the first; success allows the second
MIN_INCREASE_RATIO, MIN_SIGNAL_TO_NOISE = 0.125, 10  # halve the radius below that ratio, if it is not noise
MAX_FINAL_STEP = 0.01  # of the unevaluated last step, in each eigendirection
MIN_TAIL_INCREASE = 1e-10
MIN_TAIL_STEP, MIN_TAIL_RATIO = 0.25, 0.7  # steps this long, that shrink no faster than this, follow a tail
STEP_FACTOR = 4.0  # lengthens a step on a tail, and shortens a rejected one
MIN_SADDLE_STEP, MAX_SADDLE_STEP = 0.004, 0.3

HISTORY_LENGTH = 8  # secant pairs in the BFGS update, and iterations in the stall test
HESSIAN_REFRESH_INTERVAL = 30  # iterations between finite-difference Hessians
FORWARD_STEP, SCALED_FORWARD_STEP = 1e-4, 0.01  # at most this long, and this many units of 1 / sqrt(curvature)
HESSIAN_VALIDITY_STEPS = 3  # a finite-difference Hessian holds within this multiple of `step_tolerance`
MAX_FILTERING_ROUNDS, MAX_FILTERING_STEP_RATIO = 5, 3  # the ratio is of the required to the used difference step
FILTERING_STEP = 0.3  # its difference step, at most, and in units of 1 / sqrt(curvature)
FILTERING_NOISE = 2e-3  # the smallest `noise_tolerance` of implicit filtering


@dataclass(frozen=True)
class OptimizerOptions:
    """The settings that differ between calls of `maximize`.

    Attributes:
        max_iterations: The limit on trial steps and finite-difference Hessians.
        initial_radius: The first trust radius.
        step_tolerance: Converge once the Newton step is shorter than this in every eigendirection. The final Hessian
            precedes that step, so its relative error is of the same order.
        increase_tolerance: If positive, also stop once the predicted increase is less than this. The result is then
            approximate: its Hessian is not verified by finite differences.
        stall_tolerance: Stop if the last `HISTORY_LENGTH` iterations increased the value by less than this.
    """

    max_iterations: int = 250
    initial_radius: float = 5.0
    step_tolerance: float = 1e-3
    increase_tolerance: float = 0.0
    stall_tolerance: float = -float("inf")


FILTERING_OPTIONS = OptimizerOptions(max_iterations=15, initial_radius=1, increase_tolerance=1e-3, stall_tolerance=1e-4)
