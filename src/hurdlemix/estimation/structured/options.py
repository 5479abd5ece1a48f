"""Every setting and tolerance of estimation with structured terms. A cost is about a nanosecond on one core."""

from hurdlemix.design.types import Design
from hurdlemix.optimize import OptimizerOptions

# The first stage, with the average information
MAX_ITERATIONS, INCREASE_TOLERANCE, INITIAL_RADIUS = 80, 0.02, 1.0
SEARCH_RESIDUAL, SEARCH_RESIDUAL_RATIO = 0.02, 0.25  # of the sites: in standard errors, and relative to the first
RIDGE_CURVATURE, RIDGE_INCREASE_TOLERANCE, RIDGE_RESIDUAL = 0.5, 3e-4, 2e-3  # with less curvature, these apply

# The second stage, with a Hessian by finite differences
MAX_FINAL_ITERATIONS, STEP_TOLERANCE, FINAL_RADIUS = 40, 0.01, 1.0
FINAL_INCREASE_TOLERANCE, LIMIT_INCREASE_TOLERANCE, MIN_REGULAR_CURVATURE = 2e-3, 1e-6, 0.03
MAX_DIFFERENCE_STEP, SCALED_DIFFERENCE_STEP = 0.005, 0.2  # relative to a parameter's scale; in standard errors
MIN_LOADING_SCALE, MIN_PROCESS_LOADING_SCALE = 0.1, 0.01  # the second if the process has a range or rho
PROFILE_RIDGE, MAX_PROFILE_SLOPE = 1e-6, 3  # of the regression by which the coefficients follow a difference step
DIFFERENCE_ACCURACY, MIN_RESIDUAL = 0.02, 1e-6  # the sites' residual relative to a step in standard errors; its floor
STALL_TOLERANCE, FLAT_CURVATURE = 3e-3, 0.05
MAX_STAGE_SWEEPS = 800
MAX_COST, MAX_COST_PER_ROW = 8e8, 2e6  # a submodel's budget is the larger, in derivative evaluations
RESTRICTED_BUDGET_FRACTION = 0.5  # the rest is for maximum likelihood, if REML fails
UNDETERMINED_STD_ERROR = 4.0  # of a loading, log(range) or atanh(rho)
MIN_AXIS_COSINE, ASYMPTOTE_STEP_COUNT = 0.95, 10  # an asymptote along one parameter is skipped by so many steps
COSTLY_SWEEP = 2e7
HESSIAN_VALIDITY_RADII = 0.012, 0.05  # relative to a parameter's scale; the second is for costly sweeps
UNDIFFERENCED_RADIUS_FACTOR = 10  # multiplies those for a parameter whose Hessian is analytic
MIN_NOISE = 2e-3  # the decrease in log-likelihood that an ascent step may show
LOGLIK_TOLERANCE, LOGLIK_TOLERANCE_PER_ROW = 0.01, 2e-6  # of the quadrature
MAX_ORDER_ROUNDS, ORDER_VALIDITY_RADIUS = 3, 0.3  # the error is measured again if a parameter moves farther
REPORTED_LOGLIK_ERROR = 10  # times the tolerance
POSTERIOR_RESIDUAL, PROFILE_RESIDUAL = 1e-5, 1e-7  # of the sites, in computations after a fit
MIN_INFORMATION = 1e-4  # a direction of the coefficients with less has no standard error

# Starts
RESTART_COST = 5e8  # no further start is tried after this much, unless the fit has not converged
MAX_RESTART_SWEEPS, RESTART_BUDGET_FRACTION = 400, 0.3
START_COUNT, RESTART_STD_ERROR = 4, 0.5  # further starts are tried if log(range) or atanh(rho) is less precise
RESTART_Z_SCORE = 1.0  # or if every loading of a process is within this many standard errors of 0
DOMINANCE_TOLERANCE = 1.0  # an unconverged result that is higher by this displaces a maximum
START_SHIFTS = {"range": (0.0, -1.3, 1.0, -2.3), "rho": (0.0, -0.6, 1.0, -1.2)}  # of log(range) or atanh(rho)
AUXILIARY_START_SD = 0.3  # of a smooth in the dispersion or the shape
WORKING_SMOOTH_OPTIONS = OptimizerOptions(initial_radius=0.2, increase_tolerance=1e-4)  # for their SDs at fixed sites
WORKING_AUXILIARY_OPTIONS = OptimizerOptions(6, 1.0, increase_tolerance=1.0)  # for the dispersion at fixed smooths
MIN_ROWS_PER_NODE = 100  # for the latter

# Problems
RHO_MARGIN = 10  # a rho is at its bound if it is at most this many times as far from 1
LOWER_BOUND_MARGIN = 1e-6  # the same for its lower bound, as a distance

# The resolution of a Matern field
INITIAL_KNOT_COUNT, MIN_KNOT_GROWTH = 280, 1.6
EXACT_FRACTION = 0.7  # with more knots than this fraction of the locations, every location is a knot
RESOLUTION_TOLERANCE = 0.1  # of the coefficients, in standard errors
MIN_UNDETERMINED_COSINE = 0.01  # a coefficient with a larger component in the null space is exempt from that
MIN_KNOTS_PER_RANGE, MIN_FIELD_Z_SCORE = 2.0, 3.0  # the first applies if a loading has more standard errors
MIN_RANGE_RATIO = 1.1  # a range within this factor of the data's spacing is at that bound
MAX_SWEEP_COST = 1.5e9  # of one factorisation; the resolution is not refined past it


def compute_loglik_tolerance(row_count: int) -> float:
    """Return the tolerance of one submodel's quadrature."""
    return max(LOGLIK_TOLERANCE, LOGLIK_TOLERANCE_PER_ROW * row_count)


def estimate_row_passes(design: Design) -> int:
    """Return the size of a submodel's work, in the rows of `map_columns`, which decides whether threads pay."""
    has_field = any(term.kind == "matern" and len(term.nodes.codes) > 200 for term in design.spec.structured.values())
    return 60 * (design.rows.row_count + 5000 * has_field)
