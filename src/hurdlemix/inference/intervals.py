"""Intervals and tests of estimands, on scales where they are close to normal."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from hurdlemix.arrays import Flags, Floats
from hurdlemix.inference.correction import SamplingVariance, compute_bounded_interval, compute_t_quantile
from hurdlemix.inference.estimand import Estimand
from hurdlemix.inference.pooling import FitOrPool, pool_estimands

_ANGLES = np.linspace(0, 2 * np.pi, 48, endpoint=False)[:, np.newaxis]
_MAX_EXPONENT = 300.0


def compute_variance(fit: FitOrPool, estimand: Estimand, corrected: bool) -> SamplingVariance:
    """Return the variance from the parameters and the random effects; NaN where the value is not finite."""
    jacobian = np.where(np.isfinite(estimand.values)[:, np.newaxis], estimand.jacobian, np.nan)
    return fit.compute_sampling_variance(jacobian, corrected).add_variance(estimand.compute_effect_covariance())


def compute_mean_interval(
    fit: FitOrPool, means_by_fit: Sequence[Estimand], level: float, corrected: bool
) -> tuple[Estimand, SamplingVariance, Floats, Floats]:
    """Return averages or totals, their variance, and their limits, which stay within their bounds."""
    means = _pool_on_link_scale(means_by_fit)
    effect_variance, (low, high) = means.compute_effect_covariance(), means.bounds.T
    variance = fit.compute_sampling_variance(means.jacobian, corrected)
    # Over the effects, an unbounded mean is taken as lognormal, with the posterior's mean and variance.
    excess = means.values - low
    is_lognormal = np.isinf(high) & (excess > 0)
    log_variance = np.where(is_lognormal, np.log1p(effect_variance / excess**2), 0)
    margin = variance.add_variance(np.where(is_lognormal, log_variance * excess**2, effect_variance)).compute_margin(
        level
    )
    shrinkage = np.exp(-log_variance / 2)
    upper_margin = _compute_upper_margin(fit, means, margin, np.isinf(high), level) if corrected else margin
    limits = [
        compute_bounded_interval(low + excess * shrinkage, each * shrinkage, low, high)[side]
        for side, each in enumerate([margin, upper_margin])
    ]
    if len(means_by_fit) == 1:
        return means, variance.add_variance(effect_variance), limits[0], limits[1]
    means = pool_estimands(means_by_fit)
    return means, compute_variance(fit, means, corrected), limits[0], limits[1]


def _compute_upper_margin(fit: FitOrPool, means: Estimand, margin: Floats, is_unbounded: Flags, level: float) -> Floats:
    """Return `margin` with the skewness of the variances, for the unbounded means of a population."""
    if means.joint_effects is not None:
        return margin
    return np.where(is_unbounded, np.sqrt(margin**2 + fit.compute_skewness_term(means.jacobian, level)), margin)


@dataclass(frozen=True)
class Difference:
    """Linear combinations of bounded averages, each written as P - N for two sums with positive weights.

    The log of a mean, or the logit of a probability, is much closer to normal than a difference is: a random-effect
    variance multiplies both P and N. With g that link, the test is of g(P) - g(N), and the limits are the extremes of
    P - N over the confidence ellipse of (g(P), g(N)). So an interval excludes 0 exactly when the test rejects.

    Attributes:
        linear: P - N.
        pivot: What is tested: g(P) - g(N) where `has_link`, else `linear`.
        midpoint: (g(P) + g(N)) / 2 where `has_link`.
        sides: P and N, if the averages are bounded.
    """

    linear: Estimand
    pivot: Estimand
    midpoint: Estimand | None = None
    sides: tuple[Estimand, Estimand] | None = None
    has_link: Flags | None = None

    def compute_limits(
        self, fit: FitOrPool, variance: SamplingVariance, critical: Floats, level: float
    ) -> tuple[Floats, Floats]:
        """Return the limits, given the pivot's `variance` and `critical` value."""
        margin = critical * np.sqrt(variance.corrected_variance)
        low, high = self.linear.values - margin, self.linear.values + margin
        if self.midpoint is None or self.sides is None or self.has_link is None:
            return low, high
        # Where one side is constant at a bound, the other has the interval of a mean.
        positive, negative = self.sides
        for side, other, sign in ((positive, negative, 1), (negative, positive, -1)):
            limits = sign * (np.array(compute_bounded_interval(side.values, margin, *side.bounds.T)) - other.values)
            is_single = _is_interior(side) & ~_is_interior(other)
            low, high = np.where(is_single, limits.min(axis=0), low), np.where(is_single, limits.max(axis=0), high)

        midpoint_variance = compute_variance(fit, self.midpoint, corrected=True)
        multiplier = critical / compute_t_quantile(level, variance.inverse_df)
        lower_margin, is_unbounded = midpoint_variance.compute_margin(level), np.isinf(positive.bounds[:, 1])
        upper_margin = _compute_upper_margin(fit, self.midpoint, lower_margin, is_unbounded, level)
        sds = [np.maximum(np.sqrt(each.corrected_variance), 1e-150) for each in (variance, midpoint_variance)]
        total = compute_variance(fit, self.pivot.scale(1 / sds[0]) + self.midpoint.scale(1 / sds[1]), corrected=True)
        phase = np.arccos(np.clip(total.corrected_variance / 2 - 1, -1, 1))  # the arccosine of their correlation

        def evaluate_difference(angles: Floats) -> Floats:
            assert self.midpoint is not None
            half = (self.pivot.values + margin * np.cos(angles)) / 2
            cosines = np.cos(angles - phase)
            middle = self.midpoint.values + multiplier * np.where(cosines > 0, upper_margin, lower_margin) * cosines
            return _invert_link(middle + half, positive.bounds) - _invert_link(middle - half, positive.bounds)

        extremes = []
        for sign in (-1, 1):
            angles, width = np.broadcast_to(_ANGLES, (len(_ANGLES), len(margin))), 2 * np.pi / len(_ANGLES)
            for _ in range(2):  # zoom in on the best angle
                best = np.take_along_axis(
                    angles, np.argmax(sign * evaluate_difference(angles), axis=0)[np.newaxis], axis=0
                )
                angles, width = best + width * np.linspace(-1, 1, 25)[:, np.newaxis], width / 12
            extremes.append(sign * np.max(sign * evaluate_difference(angles), axis=0))
        return np.where(self.has_link, extremes[0], low), np.where(self.has_link, extremes[1], high)


def make_difference(averages_by_fit: Sequence[Estimand], matrix: Any, use_link: bool) -> Difference:
    """Describe `matrix @ averages`; without `use_link`, it has the symmetric Wald interval."""
    linear = pool_estimands([averages.apply_matrix(matrix) for averages in averages_by_fit])
    if not use_link:
        return Difference(linear, linear)
    sides_by_fit = [_split_sides(averages, matrix) for averages in averages_by_fit]
    positive, negative = map(_pool_on_link_scale, zip(*sides_by_fit, strict=True))
    has_link = _is_interior(positive) & _is_interior(negative)
    upper, lower = _apply_link(positive, has_link), _apply_link(negative, has_link)
    return Difference(linear, upper - lower, (upper + lower).scale(0.5), (positive, negative), has_link)


def _split_sides(averages: Estimand, matrix: Any) -> tuple[Estimand, Estimand]:
    """Return P and N, with common bounds."""
    positive, negative = (averages.apply_matrix(_keep_positive(sign * matrix)) for sign in (1, -1))
    # Unless the sides have the same range, only their logs are equal when they are.
    has_same_range = np.isclose(positive.bounds, negative.bounds, rtol=1e-9, atol=0).all(axis=1, keepdims=True)
    bounds = np.where(has_same_range, positive.bounds, [0, np.inf])
    return positive.with_bounds(bounds), negative.with_bounds(bounds)


def _pool_on_link_scale(estimands: Sequence[Estimand]) -> Estimand:
    """Apply Rubin's rules on the scale of `_apply_link`, where no fit is at a bound, and transform back."""
    if len(estimands) == 1:
        return estimands[0]
    mask = np.all([_is_interior(each) for each in estimands], axis=0)
    pooled = pool_estimands([_apply_link(each, mask) for each in estimands])
    bounds = np.mean([each.bounds for each in estimands], axis=0)
    values, (low, high) = np.where(mask, _invert_link(pooled.values, bounds), pooled.values), bounds.T
    slopes = (values - low) * (1 - (values - low) / (high - low))
    return pooled.apply_function(values, np.where(mask, slopes, 1)).with_bounds(bounds)


def _keep_positive(matrix: Any) -> Any:
    result = matrix.maximum(0)
    result.eliminate_zeros()
    return result


def _is_interior(estimand: Estimand) -> Flags:
    return ~np.logical_or(*find_bound_values(estimand.values, *estimand.bounds.T)) & np.isfinite(estimand.values)


def find_bound_values(values: Floats, low: Any, high: Any) -> tuple[Flags, Flags]:
    """Return the masks of the values that equal `low` and `high`, up to rounding."""
    return values <= np.multiply(low, 1 + 1e-12) + 1e-30, values >= np.multiply(high, 1 - 1e-12)


def _apply_link(estimand: Estimand, mask: Flags) -> Estimand:
    """Return log(x - low) - log(1 - (x - low) / (high - low)) where `mask`, and x elsewhere."""
    low, high = estimand.bounds.T
    excess = estimand.values - low
    complement = 1 - excess / (high - low)
    values = np.where(mask, np.log(excess / complement), estimand.values)
    return estimand.apply_function(values, np.where(mask, 1 / (excess * complement), 1))


def _invert_link(link_values: Floats, bounds: Floats) -> Floats:
    low, high = bounds.T
    bounded = (high - low) * special.expit(link_values - np.log(high - low))
    return low + np.where(np.isinf(high), np.exp(np.minimum(link_values, _MAX_EXPONENT)), bounded)
