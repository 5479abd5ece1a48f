"""Series of the Tweedie distribution: a Poisson(rate) sum of gamma variables with shape alpha.

The saturated log density, log f(y; mean = y) + log y, is S(L, A) = log sum_j exp(t_j) in L = log rate and
A = log alpha. Each t_j is a Poisson log probability plus a gamma log density, both written as deviances so that
nothing large cancels (Dunn and Smyth 2005 give the plain series).
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from hurdlemix.arrays import Floats, Ints, split_indices
from hurdlemix.distributions.numerics.piecewise import ChebyshevTiles, evaluate_polynomials, get_chebyshev_transform
from hurdlemix.distributions.numerics.special import (
    HALF_LOG_TWO_PI,
    compute_poisson_log_ratio,
    compute_reduced_lgamma,
    compute_saturated_poisson,
)

_LOG_TRUNCATION = 36.0  # Terms smaller than the largest by this log ratio are omitted.
_MIN_SD_PER_STRIDE = 1.3  # The trapezoid rule's relative error is then exp(-2 pi^2 1.3^2) = 3e-15.
_MIN_SADDLEPOINT_PRECISION = 1e5  # mean^2 / variance above which the expansion's error is under 1e-10
_TILE_WIDTH, _TILE_NODE_COUNT, _INTERVALS_PER_TILE = 2.0, 16, 64
_BLOCK_SIZE = 2048


def compute_saturated_terms(log_rate: Floats, alpha: Floats) -> Floats:
    """Return S, S_L, S_A, S_LL, S_LA and S_AA, of shape (6, rows), for 1-d `log_rate` and 1-d or scalar `alpha`."""
    if not np.ndim(alpha) and len(log_rate) and np.isfinite(scaled := (1 + alpha) * log_rate).all():
        # S is analytic within pi of the real axis in (1 + alpha) L, so tiles of fixed width interpolate it.
        first, last = int(scaled.min() // _TILE_WIDTH), int(scaled.max() // _TILE_WIDTH)
        if (last - first + 1) * _TILE_NODE_COUNT < len(log_rate):
            tiles = ChebyshevTiles(first, last, _TILE_WIDTH, _INTERVALS_PER_TILE)
            nodes = tiles.get_nodes(_TILE_NODE_COUNT)
            values = _compute_direct_terms(nodes.ravel() / (1 + alpha), alpha).reshape(-1, *nodes.shape)
            polynomials = tiles.convert_to_polynomials(values @ get_chebyshev_transform(_TILE_NODE_COUNT))
            location = tiles.locate_intervals(scaled)
            return np.array([evaluate_polynomials(term, *location, 0)[0] for term in polynomials.swapaxes(0, 1)])
    return _compute_direct_terms(log_rate, alpha)


def sum_positive_mass(log_rate: Floats, alpha: Floats, scaled_y: Floats) -> Floats:
    """Return sum_{j >= 1} Poisson(j; rate) P(Gamma(j alpha, 1) <= scaled_y), for 1-d arrays of one length."""
    mass = np.full(len(log_rate), np.nan)
    for rows in split_indices(np.flatnonzero(np.isfinite(log_rate + alpha)), _BLOCK_SIZE):
        rate = np.exp(log_rate[rows])
        rule = _make_strided_rule(rate, np.ones(len(rows)), 1 + alpha[rows])
        counts, node_rows = rule.counts, rows[rule.sum_indices]
        log_masses = compute_poisson_log_ratio(counts, log_rate[node_rows], rate[rule.sum_indices] - counts)
        terms = np.exp(log_masses + compute_saturated_poisson(counts))
        terms *= special.gammainc(counts * alpha[node_rows], scaled_y[node_rows])
        mass[rows] = rule.strides * np.add.reduceat(terms, rule.starts)
    return mass


@dataclass(frozen=True)
class _StridedRule:
    """Equally spaced counts for several sums, concatenated."""

    counts: Floats  # (nodes,)
    sum_indices: Ints  # (nodes,)
    starts: Ints  # (sums,): index of each sum's first node
    strides: Floats  # (sums,)


def _make_strided_rule(rate: Floats, tail_power: Floats, resolution_power: Floats) -> _StridedRule:
    """Cover Poisson(rate)^tail_power on j >= 1, finely enough to resolve Poisson(rate)^resolution_power."""
    centre = np.maximum(rate, 1.0)
    half_width = np.sqrt(2 * _LOG_TRUNCATION * centre / tail_power) + 1
    first = np.maximum(np.floor(centre - half_width), 1.0)
    last = centre + half_width + _LOG_TRUNCATION / (1.5 * tail_power)
    # A stride is valid only where the terms have decayed before j = 1.
    strides = np.maximum(np.floor((first > 1) * np.sqrt(centre / resolution_power) / _MIN_SD_PER_STRIDE), 1.0)
    node_counts = ((last - first) / strides).astype(np.intp) + 2
    starts, sum_indices = np.cumsum(node_counts) - node_counts, np.repeat(np.arange(len(rate)), node_counts)
    steps = np.arange(len(sum_indices)) - starts[sum_indices]
    return _StridedRule(first[sum_indices] + strides[sum_indices] * steps, sum_indices, starts, strides)


def _compute_direct_terms(log_rate: Floats, alpha: Floats) -> Floats:
    alpha = np.broadcast_to(alpha, log_rate.shape)
    terms = _expand_saddlepoint(log_rate, alpha)
    needs_series = log_rate < np.log(_MIN_SADDLEPOINT_PRECISION * (1 + 1 / alpha))
    for rows in split_indices(np.flatnonzero(needs_series), _BLOCK_SIZE):
        terms[:, rows] = _sum_series(log_rate[rows], alpha[rows])
    return terms


def _expand_saddlepoint(log_rate: Floats, alpha: Floats) -> Floats:
    """Return the saddlepoint approximation with its correction of order 1 / rate."""
    fraction, scale = alpha / (1 + alpha), np.exp(-log_rate) / 24
    product = fraction * (1 - fraction)
    correction, correction_a = -scale * (3 + 2 / alpha - fraction), scale * (2 / alpha + product)
    correction_aa = scale * (product * (1 - 2 * fraction) - 2 / alpha)
    value = 0.5 * (log_rate + np.log(fraction)) - HALF_LOG_TWO_PI + correction
    gradient = 0.5 - correction, 0.5 * (1 - fraction) + correction_a
    return np.array([value, *gradient, correction, -correction_a, correction_aa - 0.5 * product])


def _sum_series(log_rate: Floats, alpha: Floats) -> Floats:
    """Return S and its derivatives, which are cumulants of the derivatives of t_j under the weights exp(t_j)."""
    rate = np.exp(log_rate)
    rule = _make_strided_rule(rate, 1 + alpha, 1 + alpha)
    counts, indices = rule.counts, rule.sum_indices
    deviation, node_alpha = counts - rate[indices], alpha[indices]
    log_ratio = compute_poisson_log_ratio(counts, log_rate[indices], -deviation)
    gamma_terms = compute_reduced_lgamma(np.log(counts * node_alpha), 2)
    log_terms = (1 + node_alpha) * log_ratio + compute_saturated_poisson(counts) - gamma_terms[0]
    max_log_term = np.maximum.reduceat(log_terms, rule.starts)
    weights = np.exp(log_terms - max_log_term[indices])
    total = np.add.reduceat(weights, rule.starts)

    def compute_mean(values: Floats) -> Floats:
        return np.add.reduceat(weights * values, rule.starts) / total

    score_a = node_alpha * log_ratio - gamma_terms[1]
    mean_deviation, mean_score_a = compute_mean(deviation), compute_mean(score_a)
    centred_l = (1 + node_alpha) * (deviation - mean_deviation[indices])
    centred_a = score_a - mean_score_a[indices]
    return np.array(
        [
            max_log_term + np.log(total * rule.strides),
            (1 + alpha) * mean_deviation,
            mean_score_a,
            compute_mean(centred_l * centred_l) - (1 + alpha) * rate,
            compute_mean(centred_l * centred_a) + alpha * mean_deviation,
            compute_mean(centred_a * centred_a + node_alpha * log_ratio - gamma_terms[2]),
        ]
    )
