"""Predictions of every kind and scope, with their uncertainty."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from hurdlemix.arrays import Flags, Floats
from hurdlemix.design import take_rows
from hurdlemix.design.types import ModelMatrices
from hurdlemix.distributions import Distribution
from hurdlemix.errors import validate_choice
from hurdlemix.inference.correction import SamplingVariance, compute_bounded_interval, require_level
from hurdlemix.inference.expectations import Expectations, factorize_kind, require_kind
from hurdlemix.inference.fitted import Fitted
from hurdlemix.inference.intervals import find_bound_values
from hurdlemix.inference.prediction_intervals import compute_prediction_interval
from hurdlemix.inference.predictors import Predictors
from hurdlemix.inference.rows import encode_rows, map_row_blocks
from hurdlemix.inference.scope import Scope
from hurdlemix.inference.separation_limits import list_substitutions, widen_limits


def predict(
    fit: Fitted,
    data: Any = None,
    kind: str = "mean",
    scope: str = "group",
    *,
    level: float = 0.95,
    interval: str = "confidence",
    corrected: bool = True,
) -> pd.DataFrame:
    """Predict each row, with a standard error and an interval that stays in range.

    Args:
        fit: The fit.
        data: New rows; by default the table that was fitted.
        kind: `"mean"` for E[Y], `"occurrence"` for P(Y > 0), `"positive_mean"` for E[Y | Y > 0], `"parent_mean"`
            for the mean of the parent, or `"at_risk"` for P(not a structural zero) in an inflated fit.
        scope: `"group"` averages over each group's posterior, `"population"` over all groups that there could be,
            `"mode"` plugs in the conditional modes, and `"typical"` sets the random effects to zero. The group and
            mode scopes carry the uncertainty of the group's effect, which is large for an unseen group. They
            forecast or krige structured terms. Smooths count in every scope.
        level: The confidence level.
        interval: `"prediction"` adds `pred_low` and `pred_high`, between which a new response falls with
            probability at least `level`; given that it is positive, if `kind` is `"positive_mean"`.
        corrected: False turns off the small-sample correction, and takes the parameters as known in a prediction
            interval.

    Returns:
        `estimate`, `std_error`, `conf_low` and `conf_high` for each row, in order and with its index.
        A row with a missing predictor is NaN.
    """
    require_kind(fit.spec.distribution, kind)
    require_level(level)
    has_quantiles = validate_choice("interval", interval, ("confidence", "prediction")) == "prediction"
    if has_quantiles and kind not in ("mean", "positive_mean"):
        raise ValueError(f"A prediction interval is for a new response, not for kind={kind!r}: use kind='mean'.")
    row_scope = Scope(fit, scope)
    rows, index = encode_rows(fit, data, "predict", row_scope.uses_groups)
    row_scope = row_scope.restrict_rows(rows)
    # The correction and the profiles are computed once, before the threads ask for them.
    fit.compute_sampling_variance(np.zeros((1, len(fit.estimate.theta))), corrected)
    limit_scopes = [
        row_scope.substitute_predictors(each) for each in list_substitutions(fit, special.ndtri((1 + level) / 2))
    ]

    def predict_block(rows: ModelMatrices) -> Floats:
        predictors, distribution = row_scope(rows), fit.spec.distribution
        values, std_error, limits = _predict_with_interval(fit, row_scope, rows, predictors, kind, level, corrected)
        is_diverged = _find_diverged_rows(distribution, predictors)
        predictors_at_limits = [each(take_rows(rows, is_diverged)) for each in limit_scopes if is_diverged.any()]
        alternatives = np.tile(values, (len(predictors_at_limits), 1))
        for alternative, each in zip(alternatives, predictors_at_limits, strict=True):
            alternative[is_diverged] = Expectations(distribution, each.drop_auxiliary_derivatives()).predict(kind).value
        bounds = get_kind_range(distribution, kind, rows.trials)
        columns = make_interval_columns(values, std_error, limits, bounds, is_diverged, alternatives)
        if has_quantiles:
            is_positive = kind == "positive_mean"
            low, high = compute_prediction_interval(fit, predictors, level, is_positive, corrected)
            # A diverging coefficient has no variance, so the interval also spans those at its confidence limit.
            for each in predictors_at_limits if corrected else ():
                limit_low, limit_high = compute_prediction_interval(fit, each, level, is_positive, corrected)
                low[is_diverged] = np.where(limit_low < low[is_diverged], limit_low, low[is_diverged])
                high[is_diverged] = np.where(limit_high > high[is_diverged], limit_high, high[is_diverged])
            columns += [low, high]
        return np.where(rows.complete_mask, columns, np.nan)

    names = ["estimate", "std_error", "conf_low", "conf_high", *["pred_low", "pred_high"] * has_quantiles]
    return pd.DataFrame(np.hstack(map_row_blocks(predict_block, rows)).T, index=index, columns=names)


def predict_estimates(fit: Fitted, rows: ModelMatrices, kind: str, scope: str) -> Floats:
    """Return the estimates of `predict` without their uncertainty, shape (row_count,), for complete `rows`."""
    row_scope = Scope(fit, scope).restrict_rows(rows)

    def predict_block(block: ModelMatrices) -> Floats:
        predictors = row_scope(block).drop_auxiliary_derivatives()
        return Expectations(fit.spec.distribution, predictors).predict(kind).value

    return np.hstack(map_row_blocks(predict_block, rows))


def get_kind_range(distribution: Distribution, kind: str, trials: Floats | None) -> tuple[float, Floats | float]:
    """Return the minimum and maximum that a kind can take."""
    if kind in ("occurrence", "at_risk"):
        return 0.0, 1.0
    is_positive = kind == "positive_mean" or (kind == "mean" and distribution.zeros == "truncated")
    maximum = np.inf if distribution.family.mean_link == "log" else 1.0 if trials is None else trials
    return float(is_positive and distribution.family.discrete), maximum


def _predict_with_interval(
    fit: Fitted, scope: Scope, rows: ModelMatrices, predictors: Predictors, kind: str, level: float, corrected: bool
) -> tuple[Floats, Floats, tuple[Floats, Floats]]:
    """Return the estimates, their standard errors and their limits."""
    distribution, parameter_count = fit.spec.distribution, fit.gradient_size
    expectations = Expectations(distribution, predictors)
    estimate = expectations.predict(kind)
    is_average = scope.name in ("group", "population") and scope.has_effects

    # A group's own value is about as likely to lie above as below the value at its estimated effects, so the interval
    # is built there. The average over the posterior is higher than that for a convex function.
    moments = None
    if scope.uses_groups:
        moments = predictors if is_average and not scope.is_discrete else scope.compute_moments(rows)
    point = moments.drop_variance() if moments else predictors
    is_on_link = factorize_kind(distribution, kind) == (True, None) and (moments is not None or not is_average)
    if is_on_link:
        center = point.components[0].o
    else:
        center = Expectations(distribution, point).predict(kind) if moments and is_average else estimate
    jacobian = center.compute_jacobian(parameter_count)
    variance = fit.compute_sampling_variance(jacobian, corrected)
    shift: Floats = np.zeros(rows.row_count)
    if moments:
        derivatives = (0.0, 1.0) if is_on_link else _differentiate_in_means(distribution, moments, kind)
        variance = variance.add_variance(moments.compute_linear_variance(*derivatives))
        if corrected and fit.restricted_effects:
            variance = _add_shrinkage_error(fit, scope, rows, derivatives, variance)
        if is_average:
            shift = _compute_skewness_shift(moments, derivatives, variance.corrected_variance, level)
    margin = variance.compute_margin(level)
    if is_on_link:
        low, high = (distribution.link.compute_probability(center.value + shift + sign * margin) for sign in (-1, 1))
    else:
        bounds = get_kind_range(distribution, kind, rows.trials)
        low = compute_bounded_interval(center.value, margin - shift, *bounds)[0]
        if corrected and scope.name == "population" and np.isinf(bounds[1]).all():
            margin = np.sqrt(margin**2 + fit.compute_skewness_term(jacobian, level))
        high = compute_bounded_interval(center.value, margin + shift, *bounds)[1]

    if center is not estimate:  # the standard error is that of the estimate, and not of the interval's centre
        variance = fit.compute_sampling_variance(estimate.compute_jacobian(parameter_count), corrected=False)
        if moments and is_average:
            variance = variance.add_variance(expectations.compute_variance(kind))
        elif moments:
            derivatives = _differentiate_in_means(distribution, moments, kind)
            variance = variance.add_variance(moments.compute_linear_variance(*derivatives))
    return estimate.value, variance.std_error, (low, high)


def _add_shrinkage_error(
    fit: Fitted, scope: Scope, rows: ModelMatrices, derivatives: tuple[Any, Any], variance: SamplingVariance
) -> SamplingVariance:
    """Add the error of shrinking each group's effect with a variance that is estimated, and estimated too low.

    An effect that is shrunk by the fraction s has a mean squared error whose derivative in the true variance is s^2.
    So a variance that is fitted as 0 is not treated as known. The errors are added over the whitened effects: those of
    an intercept and the slope of an uncentred covariate are large, and nearly cancel.
    """
    added, half_error = np.zeros((2, rows.row_count))
    min_df = fit.correction.min_df
    for (name, index), distribution in fit.restricted_effects.items():
        whitening = fit.estimate.layout.factors[name].whitening
        column, combination = rows.random[name] @ whitening[:, index], np.linalg.inv(whitening)[index]
        fitted_variance = combination @ fit.estimate.values.effects[name].covariance @ combination
        derivative = derivatives[fit.spec.factors[name].effects[index].part == "occurrence"]
        slopes = np.square(derivative * column * scope.compute_shrinkage(rows, name, combination))
        added += slopes * distribution.compute_excess(fitted_variance, min_df)
        half_error += slopes**2 * np.nan_to_num(distribution.sampling_variance) / 2
    total = np.maximum(variance.corrected_variance + added, 1e-300)
    max_increase = np.maximum(total / min_df - variance.variance_over_df, 0)
    return variance.add_correction(added, np.minimum(half_error / total, max_increase))


def _differentiate_in_means(distribution: Distribution, moments: Predictors, kind: str) -> tuple[Floats, Floats]:
    """Return the derivatives of a prediction in c and in o, at their means."""
    jacobian = Expectations(distribution, moments.parameterize_by_means()).predict(kind).compute_jacobian(2)
    return jacobian[:, 0], jacobian[:, 1]


def _compute_skewness_shift(
    moments: Predictors, derivatives: tuple[Any, Any], variance: Floats, level: float
) -> Floats:
    """Return the Cornish-Fisher shift of both limits of a linear function of c and o, from the posterior's shape."""
    if moments.grids is None:
        return np.zeros(moments.row_count)
    sd, slope, residual_sd = moments.cholesky_factor
    loadings = np.array([derivatives[0] * sd + derivatives[1] * slope, derivatives[1] * residual_sd])
    means, third_cumulants = moments.grids.compute_cumulants()
    skewness_term = np.sum(loadings**3 * third_cumulants, axis=0) / np.maximum(6 * variance, 1e-300)
    return np.sum(loadings * means, axis=0) + skewness_term * (special.ndtri((1 + level) / 2) ** 2 - 1)


def _find_diverged_rows(distribution: Distribution, predictors: Predictors) -> Flags:
    first = predictors.components[0]
    is_diverged = np.isinf([first.c.value, *predictors.get_auxiliary_values().values()]).any(axis=0)
    return is_diverged | (np.isinf(first.o.value) & (distribution.mean_factors is not None))


def make_interval_columns(
    values: Floats,
    std_error: Floats,
    limits: tuple[Floats, Floats],
    bounds: tuple[Any, Any],
    is_diverged: Flags,
    alternatives: Floats,
) -> list[Floats]:
    """Return `estimate`, `std_error`, `conf_low` and `conf_high`.

    An estimate that separation puts at one of its `bounds` has no standard error. Its open limit comes from
    `alternatives` (see `widen_limits`), and is NaN if they do not move it.
    """
    is_at_low, is_at_high = (is_diverged & mask for mask in find_bound_values(values, *bounds))
    is_unknown, is_at_bound = ~np.isfinite(values), is_at_low | is_at_high
    values = np.where(is_at_low, bounds[0], np.where(is_at_high, bounds[1], np.clip(values, *bounds)))
    low = np.where(is_at_bound, values, np.minimum(limits[0], values))
    high = np.where(is_at_bound, values, np.maximum(limits[1], values))
    if len(alternatives):
        low, high = (np.clip(limit, *bounds) for limit in widen_limits(values, (low, high), alternatives))
    low = np.where((is_at_high & (low >= values)) | is_unknown, np.nan, low)
    high = np.where((is_at_low & (high <= values)) | is_unknown, np.nan, high)
    return [values, np.where(is_at_bound | is_unknown, np.nan, std_error), low, high]
