"""The distribution of a new response, averaged over the random effects."""

from itertools import count
from typing import Any

import numpy as np
from scipy import special

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design import take_rows
from hurdlemix.design.types import ModelMatrices
from hurdlemix.distributions import Distribution
from hurdlemix.inference.fitted import Fitted
from hurdlemix.inference.mixtures import Mixture, compute_sharpness, generate_mixtures
from hurdlemix.inference.predictors import Predictors
from hurdlemix.inference.rows import encode_rows, map_row_blocks, split_row_indices
from hurdlemix.inference.scope import Scope
from hurdlemix.runtime.threads import map_blocks

_MAX_QUANTILE = 1e300
_RELATIVE_TOLERANCE, _MAX_SECANT_COUNT = 1e-7, 10  # of a continuous quantile; bisection follows the secant steps
_MIN_DENSITY_STEP = 1e-5
_MIN_CDF_STEP = 0.004
_VALUE_BATCH_SIZE = 8


def pmf(fit: Fitted, values: Any, data: Any = None, scope: str = "group", positive: bool = False) -> Floats:
    """The probability of each value for each row, averaged over the random effects.

    Args:
        fit: The fit.
        values: The responses to give probabilities for. A positive amount gets its density.
        data: New rows; by default the table that was fitted.
        scope: As in `predict`.
        positive: Give probabilities conditional on Y > 0.

    Returns:
        An array of rows by values.
    """
    try:
        responses = np.array(values, dtype=float, ndmin=1)
    except (TypeError, ValueError):
        responses = np.zeros((0, 0))
    if responses.ndim != 1 or np.isnan(responses).any():
        raise ValueError("values must be a number or a flat list of numbers, such as range(10).")
    row_scope = Scope(fit, scope)
    rows, _ = encode_rows(fit, data, "pmf", row_scope.uses_groups)
    row_scope = row_scope.restrict_rows(rows)

    def evaluate_block(rows: ModelMatrices) -> Floats:
        result = compute_probabilities(fit.spec.distribution, row_scope(rows), responses, positive)
        return np.where(rows.complete_mask[:, np.newaxis], result, np.nan)

    return np.vstack(map_row_blocks(evaluate_block, rows))


def compute_log_predictive(fit: Fitted, y: Floats, data: Any, scope: str = "group") -> Floats:
    """Return the log probability, or density, of each row's own response; NaN if that or a predictor is missing."""
    distribution, row_scope = fit.spec.distribution, Scope(fit, scope)
    rows, _ = encode_rows(fit, data, "log_predictive", row_scope.uses_groups)
    row_scope = row_scope.restrict_rows(rows)
    responses = np.asarray(y, dtype=float)

    def evaluate_block(row_indices: Ints) -> Floats:
        predictors, block_y = row_scope(take_rows(rows, row_indices)), responses[row_indices]
        result, sharpness = np.empty(len(block_y)), compute_sharpness(distribution, predictors, block_y)
        for mixture in generate_mixtures(distribution, predictors, sharpness, _MIN_DENSITY_STEP):
            result[mixture.rows] = mixture.compute_log_probability(distribution, block_y[mixture.rows])
        return result

    result = np.hstack(map_blocks(evaluate_block, split_row_indices(rows.row_count)))
    return np.where(rows.complete_mask & ~np.isnan(responses), result, np.nan)


def compute_probabilities(distribution: Distribution, predictors: Predictors, values: Floats, positive: bool) -> Floats:
    """Return the probability of each value, given Y > 0 if `positive`: (row_count, value_count)."""
    row_count = predictors.row_count
    result = np.zeros((row_count, len(values)))
    sharpness = np.array([compute_sharpness(distribution, predictors, y).max(initial=0) for y in values], dtype=np.intp)
    for value in np.unique(sharpness):
        positive_columns = np.flatnonzero((sharpness == value) & (values > 0))
        zero_columns = np.flatnonzero((sharpness == value) & (values == 0) & (not positive))
        for mixture in generate_mixtures(distribution, predictors, np.full(row_count, value), _MIN_DENSITY_STEP):
            rows = np.arange(row_count)[mixture.rows, np.newaxis]
            occurrence = np.ones((len(rows), 1)) if positive else mixture.occurrence[:, np.newaxis]
            for start in range(0, len(positive_columns), _VALUE_BATCH_SIZE):
                columns = positive_columns[start : start + _VALUE_BATCH_SIZE]
                density = mixture.compute_positive_density(distribution, values[columns])
                result[rows, columns] = np.where(occurrence == 0, 0.0, occurrence * density)
            if len(zero_columns):
                zero = np.exp(mixture.compute_log_probability(distribution, np.zeros(())))
                result[rows, zero_columns] = np.where(occurrence == 0, 1.0, zero[:, np.newaxis])
    return result


def compute_quantiles(
    distribution: Distribution,
    predictors: Predictors,
    levels: tuple[float, ...],
    positive: bool,
    score_factors: Floats | None = None,
) -> list[Floats]:
    """Return, for each of `levels`, each row's smallest y whose distribution function reaches it.

    `score_factors` (row_count,) multiply the normal score of the level among the positive responses.
    """
    max_c = np.max([component.c.value for component in predictors.components], axis=0)
    eta = {"c": max_c + 2 * predictors.cholesky_factor[0], **predictors.get_auxiliary_values()}
    starts = distribution.compute_expectation("positive_mean", eta, predictors.trials)
    result, sharpness = np.empty((len(levels), len(max_c))), compute_sharpness(distribution, predictors, starts)
    for mixture in generate_mixtures(distribution, predictors, sharpness, _MIN_CDF_STEP):
        for quantiles, level in zip(result, levels, strict=True):
            target = 1 - (1 - level) / (np.ones_like(mixture.occurrence) if positive else mixture.occurrence)
            if score_factors is not None:
                # An interval only widens, also where the zeros put its limit on the other side of the median.
                scores = special.ndtri(np.maximum(target, 0))
                is_outward = (scores > 0) == (level > 0.5)
                target = np.where(is_outward, special.ndtr(scores * score_factors[mixture.rows]), target)
            quantiles[mixture.rows] = _invert_cdf(distribution, mixture, target, starts[mixture.rows])
    return list(result)


def _invert_cdf(distribution: Distribution, mixture: Mixture, target: Floats, start: Floats) -> Floats:
    """Invert the positives' distribution function; 0 where `target` is not above 0, and infinite past the maximum."""
    is_discrete, is_searched = distribution.family.discrete, (target > 0) & np.isfinite(start)
    low, high = np.zeros(len(target)), np.where(is_searched, np.inf, np.where(target <= 0, 0.0, np.nan))
    rows, growth = np.flatnonzero(is_searched), np.float64(2)
    trial = np.ceil(start[rows]) if is_discrete else start[rows]
    previous = np.full((2, len(target)), np.nan)  # the last trial's log, and its normal score less the target's
    for iteration in count():
        if not len(rows):
            break
        probabilities = mixture.compute_positive_cdf(distribution, trial, rows)
        is_above = ~(probabilities < target[rows])
        high[rows[is_above]], low[rows[~is_above]] = trial[is_above], trial[~is_above]
        # On these scales the function is nearly linear, and exactly so for a lognormal.
        point = np.array([np.log(trial), special.ndtri(probabilities) - special.ndtri(target[rows])])
        change, previous[:, rows] = point - previous[:, rows], point
        tolerance = np.maximum(_RELATIVE_TOLERANCE * low[rows], 1.0 if is_discrete else 1 / _MAX_QUANTILE)
        is_open = (high[rows] - low[rows] > tolerance) & (low[rows] < _MAX_QUANTILE)
        rows, secant = rows[is_open], np.exp(point[0] - point[1] * change[0] / change[1])[is_open]
        trial = _select_next_trial(low[rows], high[rows], growth)
        if is_discrete:
            trial = np.maximum(np.floor(trial), low[rows] + 1)
        elif iteration < _MAX_SECANT_COUNT:
            # A trial that is kept off the ends passes a root next to one of them, which closes the bracket.
            margin = 1 + _RELATIVE_TOLERANCE / 3
            is_inside = (low[rows] / margin < secant) & (secant < np.minimum(high[rows] * margin, _MAX_QUANTILE))
            trial = np.where(is_inside, secant.clip(low[rows] * margin, high[rows] / margin), trial)
        growth = growth**1.5
    return np.minimum(high, distribution.family.max_value)


def _select_next_trial(low: Floats, high: Floats, growth: float) -> Floats:
    """Expand an open bracket, and bisect a closed one on the log scale: a start can be out by many powers of 10."""
    interior = np.where(low == 0, high / growth, np.sqrt(low) * np.sqrt(high))
    return np.clip(np.where(np.isinf(high), low * growth, interior), 1 / _MAX_QUANTILE, _MAX_QUANTILE)
