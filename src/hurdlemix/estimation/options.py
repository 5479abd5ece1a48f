"""Every setting and tolerance of estimation. The optimiser's are in `optimize.options`.

A cost counts derivatives of one row at one quadrature node, so a budget ends at the same point on every machine.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class EstimationOptions:
    """The settings of the multi-start continuation in `multistart` and `continuation`.

    Attributes:
        max_cost: The budget of a fit, or `max_cost_per_row` times its rows if that is more.
        exploration_cost: No further start is tried once the pilot runs have cost this much.
        random_start_cost: The same limit for the random starts, which follow the designed ones.
        restart_cost_factor: Multiplies both limits for the starts that follow a doubtful solution.
        trial_fraction: Of the budget, for continuing results below the best maximum, and for one evaluation.
        refinement_reserve: The order is raised only if the remaining budget covers this many evaluations.
        convergence_reserve: The same, until a local maximum has been found.
        final_reserve: Evaluations that are reserved for the final error estimate.
        loglik_tolerance: Of the quadrature, or `loglik_tolerance_per_group` times the groups if that is more.
        estimate_tolerance: Of the quadrature, in standard errors.
        std_error_tolerance: Of the quadrature, relative.
        error_validity_radius: An error estimate holds while no parameter moves by more than this.
        coarse_error_ratio: The error over its tolerance that suffices at a point that is not final. With a larger one
            at the final point, the analytic Hessian is verified.
        coarse_estimate_shift: The same in standard errors. With a larger one, further starts are tried.
        max_estimate_shift: With a larger one, and an error over `dominance_tolerance` in the log-likelihood, the
            maximum is an artefact of the quadrature.
        step_tolerance: The optimiser's, on a large table.
        min_step_tolerance: The optimiser's on a small one; it rises to `step_tolerance` by `step_tolerance_per_row`.
        pilot_tolerance: The predicted increase at which a single start's pilot run ends.
        ranking_tolerance: The same for pilot runs that are compared, or `ranking_noise_fraction` of their noise.
        stationarity_tolerance: A point with a larger predicted increase is not stationary, whatever the error.
        pilot_error_factor: A pilot result is dominated if it is lower than the best by this multiple of its error.
        dominance_tolerance: An unconverged solution that is higher by this, plus its error, displaces a maximum.
        duplicate_tolerance: Results whose values differ by less are the same local maximum.
        max_unexplored_fraction: Where starts disagree, more are tried until an unseen maximum is this improbable.
        pilot_iterations: The iteration limit of a pilot run.
        pilot_radius: The first trust radius of pilot runs that are compared, so that each stays in its basin.
        stage_iterations: The iteration limit of the first stage. It doubles at each stage, up to `max_stage_count`.
        min_stage_increase: A later stage that reaches its limit with a smaller increase is not repeated.
        provisional_tolerance: The predicted increase at which a stage ends if its order is not the final one.
        max_reference_ratio: The next order's quadratic model is the error estimate below this fraction of tolerance.
        max_hessian_correction: The Hessian of the next order is adopted if standard errors change by less than this.
    """

    max_cost: float = 1.3e9
    max_cost_per_row: float = 5e5
    exploration_cost: float = 1.5e8
    random_start_cost: float = 5e7
    restart_cost_factor: float = 2
    trial_fraction: float = 0.15
    refinement_reserve: int = 12
    convergence_reserve: int = 30
    final_reserve: int = 4
    loglik_tolerance: float = 0.01
    loglik_tolerance_per_group: float = 1e-7
    estimate_tolerance: float = 0.01
    std_error_tolerance: float = 0.01
    error_validity_radius: float = 0.04
    coarse_error_ratio: float = 10
    coarse_estimate_shift: float = 0.3
    max_estimate_shift: float = 1.0
    step_tolerance: float = 1e-3
    min_step_tolerance: float = 3e-5
    step_tolerance_per_row: float = 1e-7
    pilot_tolerance: float = 0.5
    ranking_tolerance: float = 1e-3
    ranking_noise_fraction: float = 0.1
    stationarity_tolerance: float = 0.05
    pilot_error_factor: float = 2
    dominance_tolerance: float = 0.1
    duplicate_tolerance: float = 0.01
    max_unexplored_fraction: float = 0.03
    pilot_iterations: int = 60
    pilot_radius: float = 0.3
    stage_iterations: int = 10
    max_stage_count: int = 6
    min_stage_increase: float = 1e-3
    provisional_tolerance: float = 2e-3
    max_reference_ratio: float = 0.1
    max_hessian_correction: float = 0.25

    def compute_loglik_tolerance(self, group_count: int) -> float:
        return max(self.loglik_tolerance, self.loglik_tolerance_per_group * group_count)


# The parameter space
MAX_SD = 15.0  # on the logit scale, this puts most groups within 0.001 of probability 0 or 1
RANK_TOLERANCE = 1e-10  # the smallest independent fraction of a column; a calendar year's cube has 1e-8
GRAM_TOLERANCE = 1e-7  # smaller eigenvalues of a correlation matrix have lost too many digits
MIN_LOG_VARIANCE_RATIO = -15.0  # of the residuals to the responses; below it, the sites lose too many digits

# Separation, in whitened columns
SEPARATION_TOLERANCE, SEPARATION_ROUNDING = (
    1e-8,
    1e-9,
)  # a smaller slope is zero along a computed, or a given, direction
MIN_SEPARATING_MARGIN, SEPARATED_MARGIN = 1e-6, 10.0  # along a unit direction; of a row that is diverging
MAX_SEPARATION_ITERATIONS, MAX_MARGIN_DECREASE = 100, 4.0  # of Newton's method; a step may also cancel a larger margin
SEPARATION_RIDGE, MIN_SEPARATION_INFORMATION = 1e-14, 1e-10  # the ridge is relative to the trace of the information
SEPARATION_SAMPLE_ROWS, RAYS_PER_DIMENSION, MAX_RAY_COUNT = 2_000, 32, 1024  # the rays sample the recession cone

# Starts
MIN_POSITIVES_PER_PARAMETER = 10  # fewer are sparse data
MIN_MIXTURE_POSITIVES_PER_PARAMETER = 200  # with fewer, a zero-inflated likelihood may be multimodal
RANDOM_START_COUNT, SPARSE_START_COUNT, IRREGULAR_START_COUNT = 60, 3, 14
MIN_LIMIT_COMPONENT = 0.1  # a null direction or active bound with a larger one may lead to further starts
CONSTANT_SAMPLE_ROWS = 5000  # for the constant from which each predictor starts
PERTURBATION_SDS = {"count": 0.3, "occurrence": 3.0}  # of a random start's whitened coefficients; 1 for other parts
STEP_FUNCTION_SD = (
    30.0  # the same in every second start of an inflation probability, whose limit can be a step function
)
WARM_START_RANGES = {"count": 12, "occurrence": 8, "dispersion": 3, "shape": 3}  # in which gradients are usable
WARM_START_SD, MAX_WARM_CLASS_PARAMETER = 0.07, 8  # the first is added in quadrature; the gradient vanishes at 0
DISPERSION_MARGIN, MIN_LINK_SLOPE = 0.1, 0.1  # above the dispersion's bound; in the occurrence part's working response
MAX_PLAIN_SHIFT, MAX_POSITIVE_SHIFT = 0.3, 0.2  # of the count intercept above the mean transformed response
CLASS_JITTER_SD, TIE_DECIMALS, CLASS_TIE_DECIMALS = 0.05, 8, 6  # of starting points; in sorting levels, and classes

# The approximate start
MAX_START_ROWS, START_SAMPLE_ROWS = 30_000, 8_000  # it takes a sample of a larger table
MAX_START_ELEMENTS = 20_000_000  # rows times parameters; it is not computed in blocks
START_TOLERANCE, START_SAMPLE_TOLERANCE, MAX_START_ITERATIONS = 0.025, 0.08, 8
LINEAR_START_STEP = 0.25  # shorter steps of that iteration converge linearly
ANDERSON_RATIO_RANGE, MAX_START_CORRELATION = (-0.4, 0.7), 0.99
MIN_DISPERSION_SLOPE = 10  # of the log-likelihood; with less and no curvature, the dispersion stays
MIN_START_VARIANCE = 0.0025  # the gradient vanishes at a zero variance
MAX_EFFECT_STEP, MAX_START_DISPERSION = 2, 20  # in absolute value
MIN_START_CURVATURE, MIN_START_PRECISION = 1e-8, 1e-9  # of a row or a coefficient; of a group

# The log-likelihood at given parameters
INPUT_TOLERANCE = 1e-7  # on the symmetry and definiteness of a covariance, and on bounds
GROUP_TOLERANCE, MULTILEVEL_GROUP_TOLERANCE = 1e-9, 1e-5  # of the quadrature, with one factor and with several

# Problems. Distances are in whitened parameters, or on the scale of a linear predictor.
ACTIVE_MARGIN = 1e-3  # a family's constraint within this of its bound is reported
ZERO_LOADING = 1e-3  # a loading within this of zero, and within this many standard errors, is rounding error
SINGULAR_SD, SINGULAR_CORRELATION, LARGE_OCCURRENCE_SD = 0.01, 0.999, 12.0
MIN_SINGULAR_SD = 1e-9  # `SINGULAR_SD` shrinks with a small standard error, down to this
MIN_CLASS_SIZE, MIN_CLASS_DISTANCE = 0.05, 0.02  # a class's expected number of levels, and distance from another
MIN_LEVEL_COUNT, MIN_ROWS_PER_LEVEL = 5, 1.1
NULL_STEP = 0.01  # along a null direction, to see which variances change
MIN_NULL_COSINE, MIN_LIMIT_LOADING = 2e-3, 0.01  # a smaller projection on the null space is rounding error
MIN_LIMIT_SHIFT, MIN_DIVERGENT_SHIFT, UNBOUNDED_SHIFT = 2.0, 3.0, 7.0  # displacements from the start
SEPARATED_PREDICTOR = 40.0  # a finite substitute for infinity, at which a probability rounds to 0 or 1
MAX_LISTED_LEVELS = 4  # in one message
MAX_STD_ERROR_CHANGE = 0.03  # a larger quadrature error in the standard errors is reported
