"""The tilt and the norm of the Conway-Maxwell-Poisson distribution, with their derivatives, by summation.

Weights exp(nu P(y) + tilt (y - mean)) form an exponential family, so each derivative is a ratio of its moments.
"slope" is mean / variance: the derivative of log lambda in c.
"""

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.distributions.numerics.special import compute_poisson_log_ratio, compute_saturated_poisson
from hurdlemix.distributions.numerics.summation import SummationRule, make_summation_rule

TERM_NAMES = (
    *("tilt", "tilt_d", "tilt_dd", "norm", "norm_d", "norm_dd"),
    *("slope", "slope_c", "slope_cc", "slope_d", "slope_cd"),
)
# Rounding grows with nu. At this d, any mean under 1,000 already has all its mass on two neighbouring counts.
MIN_D = -12.0
_LOG_TRUNCATION = 45.0  # Terms smaller than the largest by this log ratio are omitted.
_BLOCK_SIZE = 512


def sum_series(c: Floats, d: Floats) -> Floats:
    """Return the terms of `TERM_NAMES`, of shape (terms, rows), at finite 1-d predictors."""
    with np.errstate(all="ignore"):
        return np.hstack(
            [
                _sum_block(c[start : start + _BLOCK_SIZE], d[start : start + _BLOCK_SIZE])
                for start in range(0, len(c), _BLOCK_SIZE)
            ]
        )


def _sum_block(c: Floats, d: Floats) -> Floats:
    mean, nu = np.exp(c), np.exp(-d)
    rule, base = _make_rule(mean, nu), np.floor(mean)
    sum_indices, y = rule.sum_indices, rule.nodes
    deviation = y - mean[sum_indices]
    power = nu[sum_indices] * (compute_poisson_log_ratio(y, c[sum_indices], -deviation) + compute_saturated_poisson(y))
    power_at_base = nu * (compute_poisson_log_ratio(base, c, mean - base) + compute_saturated_poisson(base))
    tilt, weights = _solve_tilt(
        rule, power - power_at_base[sum_indices], y - base[sum_indices], deviation, _approximate_tilt(c, mean, nu)
    )

    total = rule.sum_terms(weights)
    log_total = np.where(base == 0, np.log1p(rule.sum_terms(weights * (y > 0))), np.log(total))
    norm = power_at_base + tilt * (base - mean) + log_total
    mass = weights / total[sum_indices]
    first_terms = mass * deviation
    second_terms = first_terms * deviation
    third_terms = second_terms * deviation
    variance = np.maximum(rule.sum_terms(second_terms), 1e-60)
    third, fourth = rule.sum_terms(third_terms), rule.sum_terms(third_terms * deviation) - 3 * variance**2

    # Raising d at a fixed mean moves the log density by minus the part of nu P that y does not explain.
    mean_power = rule.sum_terms(mass * power)
    power -= mean_power[sum_indices]
    tilt_d = rule.sum_terms(first_terms * power) / variance
    residual = power - tilt_d[sum_indices] * deviation
    tilt_dd = -tilt_d - rule.sum_terms(first_terms * residual * residual) / variance
    norm_dd = mean_power + rule.sum_terms(mass * residual * residual)

    slope = mean / variance
    log_variance_c = slope * third / variance
    log_variance_d = -rule.sum_terms(second_terms * residual) / variance
    slope_c, slope_d = slope * (1 - log_variance_c), -slope * log_variance_d
    log_variance_cc = (slope_c * third + slope**2 * fourth) / variance - log_variance_c**2
    log_variance_cd = (
        slope_d * third - slope * rule.sum_terms(third_terms * residual)
    ) / variance - log_variance_c * log_variance_d
    slope_cc = slope_c * (1 - log_variance_c) - slope * log_variance_cc
    slope_cd = slope_d * (1 - log_variance_c) - slope * log_variance_cd
    return np.array([tilt, tilt_d, tilt_dd, norm, -mean_power, norm_dd, slope, slope_c, slope_cc, slope_d, slope_cd])


def _make_rule(mean: Floats, nu: Floats) -> SummationRule:
    """Return a rule over the support, whose tails are bounded by a geometric and by a Poisson to the power nu."""
    normal_half_width = np.sqrt(2 * _LOG_TRUNCATION * mean / nu)
    above = np.minimum(_LOG_TRUNCATION / np.log1p(1 / mean), normal_half_width + _LOG_TRUNCATION / (1.5 * nu))
    sd = np.sqrt(mean * (1 + mean) / (1 + nu * mean))
    first = np.maximum(np.floor(mean - normal_half_width) - 1, 0)
    return make_summation_rule(first, np.ceil(mean + above) + 2, mean, sd, np.inf, allow_overrun=True)


def _approximate_tilt(c: Floats, mean: Floats, nu: Floats) -> Floats:
    """Return a tilt that is exact in the geometric, Poisson, normal and two-point limits."""
    smooth = (nu - 1) * np.log1p(1 / mean) * (1 + nu * mean / 2) / (1 + nu * mean)
    base = np.floor(mean)
    log_odds = np.maximum(np.log((mean - base) / (base + 1 - mean)), -0.5 * nu * np.log1p(1 / base))
    return np.where(nu > 4 * (base + 1), nu * (np.log1p(base) - c) + log_odds, smooth)


def _solve_tilt(
    rule: SummationRule, power: Floats, steps: Floats, deviation: Floats, tilt: Floats
) -> tuple[Floats, Floats]:
    """Return the tilt that gives the required mean, and its weights.

    Newton's method runs on the log ratio of the upper and lower partial moments about the mean, which is nearly
    linear in the tilt even where the mean itself is a step function.
    """
    above, below = np.maximum(deviation, 0), np.maximum(-deviation, 0)
    partial_moments = np.array([above, below, above * above, below * below]) * rule.weights
    log_ratio = np.ones(len(tilt))
    for _ in range(60):
        weights = np.exp(power + tilt[rule.sum_indices] * steps)
        if np.abs(log_ratio).max() < 1e-7:  # Convergence is quadratic, so the last step was sufficient.
            break
        upper_first, lower_first, upper_second, lower_second = (
            np.bincount(rule.sum_indices, panels) + 1e-300
            for panels in np.einsum("anp,np->ap", partial_moments, weights)
        )
        log_ratio = np.log(upper_first / lower_first)
        tilt = tilt - log_ratio / (upper_second / upper_first + lower_second / lower_first)
    return tilt, weights * rule.weights
