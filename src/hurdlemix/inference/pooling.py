"""Rubin's rules over the fits of multiply imputed tables.

A pooled estimand is an ordinary `Estimand`. With m fits, its Jacobian is each fit's over sqrt(m), side by side, and
then each fit's deviation from the mean times sqrt((1 + 1/m) / (m - 1)). The first blocks give the within-imputation
variance and the last the between-imputation variance, and any linear function of the estimand keeps that form.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.design.types import Spec
from hurdlemix.inference.correction import SamplingVariance
from hurdlemix.inference.estimand import EffectCovariance, Estimand
from hurdlemix.inference.fitted import Fitted
from hurdlemix.inference.joint_tests import (
    UNTESTABLE,
    JointTest,
    NullDistribution,
    compute_contrast_covariance,
    compute_inverse_factor,
    compute_null_distribution,
)


@dataclass(frozen=True, eq=False, repr=False)
class Pooled:
    """Two or more fits of one model. Its methods take the Jacobians of `pool_estimands`."""

    fits: tuple[Fitted, ...]

    @property
    def spec(self) -> Spec:
        return self.fits[0].spec

    def compute_sampling_variance(self, jacobian: Floats, corrected: bool = True) -> SamplingVariance:
        """Return the total variance, with the degrees of freedom of Barnard and Rubin (1999)."""
        *blocks, deviations = self._split_jacobian(jacobian)
        items = [fit.compute_sampling_variance(block, corrected) for fit, block in zip(self.fits, blocks, strict=True)]
        within = SamplingVariance(
            *np.sum([(item.variance, item.corrected_variance, item.variance_over_df) for item in items], axis=0)
        )
        between = np.square(deviations).sum(axis=1)
        total = within.corrected_variance + between
        missing_fraction = between / np.maximum(total, 1e-300)
        inverse_df = missing_fraction**2 / (len(self.fits) - 1)
        inverse_df += _compute_observed_inverse_df(within.inverse_df, missing_fraction)
        return SamplingVariance(within.variance + between, total, total * inverse_df)

    def compute_skewness_term(self, jacobian: Floats, level: float) -> Floats:
        """Return the mean of the fits' terms."""
        blocks = zip(self.fits, self._split_jacobian(jacobian), strict=False)
        return np.sum([fit.compute_skewness_term(block, level) for fit, block in blocks], axis=0)

    def test_jointly(
        self, values: Floats, jacobian: Floats, corrected: bool = True, effect_covariance: Floats | float = 0.0
    ) -> JointTest:
        """Test that all `values` are 0, by the statistic D1 of Li, Raghunathan and Rubin (1991).

        Their degrees of freedom combine with the complete data's as in Barnard and Rubin's formula, so a test of one
        contrast is its t test. `effect_covariance` is the within-imputation covariance due to the random effects.
        """
        *blocks, deviations = self._split_jacobian(jacobian)
        blocks = [fit.mask_flat_gradients(block) for fit, block in zip(self.fits, blocks, strict=True)]
        if not (len(values) and all(np.isfinite(array).all() for array in (values, deviations, *blocks))):
            return UNTESTABLE
        covariances, nulls = [], []
        for fit, block in zip(self.fits, blocks, strict=True):
            correction = fit.select_correction(corrected, block.shape[1])
            covariances.append(compute_contrast_covariance(correction, block))
            nulls.append(compute_null_distribution(correction, correction.covariance, block))
        whitening = compute_inverse_factor(np.sum(covariances, axis=0) + effect_covariance)
        if not (count := len(whitening)):
            return UNTESTABLE
        relative_increase = np.square(whitening @ deviations).sum() / count
        inverse_df = _compute_between_inverse_df(relative_increase, count, len(self.fits))
        # Each fit's df count in proportion to its part of the within-imputation covariance.
        fractions = np.array([np.vdot(whitening @ covariance, whitening) for covariance in covariances]) / count
        complete_inverse_df, lost_fraction = fractions @ [(1 / null.df, null.lost_df / null.df) for null in nulls]
        inverse_df += _compute_observed_inverse_df(complete_inverse_df, relative_increase / (1 + relative_increase))
        df = float(max(1 / max(inverse_df, 1e-300), 1))
        null = NullDistribution(df=df, lost_df=df * lost_fraction)
        return null.test_wald(np.square(whitening @ values).sum() / (1 + relative_increase), count)

    def compute_within_covariance(self, jacobian: Floats) -> Floats:
        """Return the mean of the fits' uncorrected covariances."""
        blocks = zip(self.fits, self._split_jacobian(jacobian), strict=False)
        return np.sum(
            [block @ fit.select_correction(False, block.shape[1]).covariance @ block.T for fit, block in blocks], axis=0
        )

    def _split_jacobian(self, jacobian: Floats) -> list[Floats]:
        sizes = [fit.gradient_size for fit in self.fits]
        if jacobian.shape[1] < sum(sizes) + len(self.fits):  # a Jacobian in theta alone
            sizes = [len(fit.estimate.theta) for fit in self.fits]
        return np.split(jacobian, np.cumsum(sizes), axis=1)


FitOrPool = Fitted | Pooled


def list_fits(fit: FitOrPool) -> tuple[Fitted, ...]:
    return fit.fits if isinstance(fit, Pooled) else (fit,)


def pool_estimands(estimands: Sequence[Estimand]) -> Estimand:
    """Return the mean of one estimand from each fit, on the scale that they are given in. One is returned as it is."""
    if (count := len(estimands)) == 1:
        return estimands[0]
    values = np.array([each.values for each in estimands])
    with np.errstate(invalid="ignore"):
        mean = values.mean(axis=0)
        deviations = np.where(np.all(values == values[0], axis=0), 0, values - mean)  # equal infinities do not vary
    blocks = [each.jacobian / np.sqrt(count) for each in estimands]
    jacobian = np.hstack([*blocks, deviations.T * np.sqrt((1 + 1 / count) / (count - 1))])
    bounds = np.mean([each.bounds for each in estimands], axis=0)
    effects = [each.joint_effects for each in estimands if each.joint_effects is not None]
    if not effects:
        return Estimand(mean, jacobian, bounds)
    from scipy import sparse

    effect_jacobian = sparse.csr_array(sparse.hstack([each.effect_jacobian for each in estimands])) / np.sqrt(count)
    return Estimand(mean, jacobian, bounds, effect_jacobian, _StackedEffects(effects))


class _StackedEffects:
    """The effects of every fit as one vector, with a block-diagonal covariance."""

    def __init__(self, items: Sequence[EffectCovariance]) -> None:
        self._items, self._stops = items, np.cumsum([item.size for item in items])
        self.size = int(self._stops[-1])

    def compute_covariance(self, jacobian: Any, is_diagonal: bool) -> Floats:
        pairs = zip(self._items, self._stops, strict=True)
        covariances = [item.compute_covariance(jacobian[:, end - item.size : end], is_diagonal) for item, end in pairs]
        return np.sum(covariances, axis=0)


def _compute_observed_inverse_df(complete_inverse_df: Any, missing_fraction: Any) -> Any:
    """Return 1 / df for the observed data: df = (v + 1) / (v + 3) * v * (1 - fraction), with v the complete data's."""
    inflation = (1 + 3 * complete_inverse_df) / (1 + complete_inverse_df)
    return complete_inverse_df * inflation / np.maximum(1 - missing_fraction, 1e-300)


def _compute_between_inverse_df(relative_increase: float, contrast_count: int, fit_count: int) -> float:
    """Return 1 / df of D1 in a large sample. The first formula is Rubin's when there is one contrast."""
    df = contrast_count * (fit_count - 1)
    if contrast_count == 1 or df <= 4:
        return (relative_increase / (1 + relative_increase)) ** 2 * 2 / (df * (1 + 1 / contrast_count))
    return relative_increase**2 / (4 * relative_increase**2 + (df - 4) * (relative_increase + 1 - 2 / df) ** 2)
