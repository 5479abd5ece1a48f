"""Log-gamma differences and deviances, in forms that avoid cancellation."""

from functools import cache
from math import factorial

import numpy as np
from scipy import special

from hurdlemix.arrays import Floats
from hurdlemix.distributions.numerics.piecewise import UniformGrid, evaluate_polynomials

HALF_LOG_TWO_PI = 0.5 * float(np.log(2 * np.pi))
# Up to this weight, weight * log(ratio) is good to about 1e-11 without a series.
_MAX_DIRECT_WEIGHT = 2000.0
_GRID = UniformGrid(first=-42 * 128, last=48 * 128, step=1 / 128)
_MIN_SERIES_ARGUMENT = 10.0
STIRLING_COEFFICIENTS = np.array(
    [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156, -3617 / 122400]
)
# Row n writes the n-th derivative in log x as a sum of x^m times the m-th derivative in x.
_TO_LOG_SCALE = np.array(
    [[1, 0, 0, 0, 0], [1, 1, 0, 0, 0], [1, 3, 1, 0, 0], [1, 7, 6, 1, 0], [1, 15, 25, 10, 1]], dtype=float
)


def compute_stirling_error(log_x: Floats, max_order: int = 0) -> list[Floats]:
    """Return lgamma(x) minus Stirling's approximation, and its derivatives in log x up to `max_order`."""
    return evaluate_polynomials(_build_stirling_table(), *_GRID.locate_intervals(log_x), max_order)


def compute_reduced_lgamma(log_x: Floats, max_order: int = 0) -> list[Floats]:
    """Return G(x) = lgamma(x) - x log x + x, and its derivatives in log x."""
    terms = compute_stirling_error(log_x, max_order)
    terms[0] += HALF_LOG_TWO_PI - 0.5 * log_x
    if max_order > 0:
        terms[1] -= 0.5
    return terms


def compute_saturated_poisson(y: Floats) -> Floats:
    """Return y log y - y - log y!: the Poisson log density at its own mean."""
    log_y = np.log(np.maximum(y, 1.0))
    return (y > 0) * (-compute_reduced_lgamma(log_y)[0] - log_y)


def compute_poisson_log_ratio(y: Floats, log_mean: Floats, excess: Floats) -> Floats:
    """Return the Poisson log density minus `compute_saturated_poisson`, given `excess` = mean - y."""
    return compute_weighted_log1pmx(y, y * (log_mean - np.log(np.maximum(y, 1.0))), excess)


def compute_lgamma_increment(log_size: Floats, log_growth: Floats, fraction: Floats, max_order: int) -> list[Floats]:
    """Return G(k + y) - G(k) for the G of `compute_reduced_lgamma`, and its derivatives in log k.

    Args:
        log_size: log k.
        log_growth: log(1 + y / k).
        fraction: y / (k + y).
        max_order: The highest derivative order.
    """
    if np.ndim(log_size) == 0 and np.ndim(log_growth) == 1:  # one look-up serves both ends
        ends = compute_stirling_error(log_size + np.concatenate([log_growth, [0.0]]), max_order)
        after, before = [term[:-1] for term in ends], [term[-1] for term in ends]
    else:
        after = compute_stirling_error(log_size + log_growth, max_order)
        before = compute_stirling_error(log_size, max_order)
    terms = [after[0] - before[0] - 0.5 * log_growth]
    if max_order > 0:
        complement = 1 - fraction
        terms.append(complement * after[1] - before[1] + 0.5 * fraction)
    if max_order > 1:
        product, square, slope = complement * fraction, complement * complement, after[1] - 0.5
        terms.append(square * after[2] + product * slope - before[2])
    if max_order > 2:
        terms.append(
            complement * (square * after[3] + 3 * product * after[2])
            + product * (fraction - complement) * slope
            - before[3]
        )
    return terms


def compute_weighted_log1pmx(weight: Floats, weighted_log: Floats, linear: Floats, sign: int = 1) -> Floats:
    """Return weight * (log(1 + z) - z), given weight * log(1 + z) and weight * z: minus half a Poisson deviance.

    `weighted_log`, `linear` and the result are all multiplied by `sign`.
    """
    direct = weighted_log - linear
    large = weight > _MAX_DIRECT_WEIGHT
    if not (np.count_nonzero(large) if isinstance(large, np.ndarray) else large):
        return direct
    # log(1 + z) = 2 atanh(t), whose series has no cancellation once its first term is taken out.
    t = linear / (2 * sign * weight + linear)
    square = t * t
    tail = 1 / 3 + square * (1 / 5 + square * (1 / 7 + square * (1 / 9 + square * (1 / 11 + square / 13))))
    return np.where(square < 0.004, t * (2 * sign * weight * square * tail - linear), direct)


def compute_log1mexp(hazard: Floats) -> Floats:
    """Return log(1 - exp(-hazard)), to full relative accuracy at both ends."""
    return np.where(hazard < 0.7, np.log(-np.expm1(-hazard)), np.log1p(-np.exp(-hazard)))


@cache
def _build_stirling_table() -> Floats:
    log_x = _GRID.centres
    ranks = np.arange(6)[:, None]
    small = log_x < np.log(_MIN_SERIES_ARGUMENT)
    powers = -(2.0 * np.arange(len(STIRLING_COEFFICIENTS)) + 1)
    asymptotic = np.einsum("rp,px->rx", STIRLING_COEFFICIENTS * powers**ranks, np.exp(np.outer(powers, log_x[~small])))

    u, x = log_x[small], np.exp(log_x[small])
    scaled = [x * special.digamma(x + 1)] + [(-x) ** m * factorial(m - 1) * special.zeta(m, x + 1) for m in range(2, 6)]
    exact = np.vstack(
        [special.gammaln(x + 1) - 0.5 * u - HALF_LOG_TWO_PI, np.einsum("rm,mx->rx", _TO_LOG_SCALE, scaled)]
    )
    exact -= x * (u + ranks - 1)
    exact[1] -= 0.5

    table = np.hstack([exact, asymptotic]) / special.factorial(ranks)
    # The remainder is linear below the grid and zero above it.
    table[2:, 0] = table[:, -1] = 0
    return table
