"""The sampling distribution behind every interval and test.

An estimand is its values and their Jacobian J in theta. A `Correction` turns J into a variance and degrees of freedom,
whichever covariance it holds: the restricted likelihood's, a sandwich, or none but Wald's.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from numbers import Real

import numpy as np
from scipy import special

from hurdlemix.arrays import Floats

NORMAL_95 = float(special.ndtri(0.975))
_MIN_TRIMMED_SIZE = 100_000  # of a Jacobian
_MAX_INFLATION = 1e4  # a fitted total can be 0, and an infinite variance would make every interval NaN


@dataclass(frozen=True)
class EffectVariance:
    """The sampling distribution of one random effect's variance. Every field is NaN if it is not estimable.

    A total is the effect's variance plus the sampling variance of one level's estimated effect.

    Attributes:
        fitted_total: The total at the fit's estimate.
        restricted_total: The total at the restricted estimate: the true total times chi-squared(df) / df.
        df: Its degrees of freedom.
        sampling_variance: Of the restricted estimate of the effect's variance.
    """

    fitted_total: float
    restricted_total: float
    df: float
    sampling_variance: float

    @property
    def inflation(self) -> float:
        return min(max(self.restricted_total / max(self.fitted_total, 1e-300), 1.0), _MAX_INFLATION)

    def limit_information(self, observed_variance: float) -> "EffectVariance":
        """Return the distribution with at most the information that the fit's `observed_variance` implies.

        The working model fixes its weights, so it overstates the information in binary data, the more so at a large SD.
        The ratio to its own variance of the unrestricted estimate divides the df. In a balanced normal model it is 1.
        """
        restricted_term = 2 * self.restricted_total**2 / self.df
        fitted_term = 2 * self.fitted_total**2 / (self.df * self.inflation)
        expected_variance = max(self.sampling_variance - restricted_term, 0) + fitted_term
        if not observed_variance > expected_variance > 0:
            return self
        ratio = observed_variance / expected_variance
        return replace(self, df=max(self.df / ratio, 1.0), sampling_variance=self.sampling_variance * ratio)

    def compute_excess(self, fitted_variance: float, min_df: float) -> float:
        """Return the corrected variance less the fitted one. It has the lower bound that `Correction.min_df` states."""
        minimum = np.sqrt(min_df * self.sampling_variance) / 4
        return float(np.nanmax([0, self.restricted_total - self.fitted_total, minimum - fitted_variance]))

    def compute_skewness_term(self, level: float) -> float:
        """Return the squared relative distance from the fitted total to its upper limit, less the delta method's."""
        distance = self.inflation * self.df / special.chdtri(self.df, (1 + level) / 2) - 1
        symmetric = special.stdtrit(self.df, (1 + level) / 2) ** 2 * self.inflation * 2 / self.df
        return float(np.fmax(distance**2 - symmetric, 0))

    def compute_quantiles(self, fitted_variance: float, probabilities: Floats) -> Floats:
        """Return confidence limits of the effect's variance, by the modified large-sample method.

        The total's chi-squared limit and the normal error of the rest add in quadrature (Graybill and Wang, 1980).
        """
        total = self.restricted_total
        distances = total * self.df / special.chdtri(self.df, probabilities) - total
        remainder = max(self.sampling_variance - 2 * total**2 / self.df, 0)
        distances = np.copysign(np.sqrt(distances**2 + remainder * special.ndtri(probabilities) ** 2), distances)
        return np.maximum(fitted_variance + total - self.fitted_total + distances, 0)


@dataclass(frozen=True)
class BoundaryExcess:
    """What raising a negative restricted variance estimate to 0 adds to the covariance of theta.

    Student's t allows for estimates that are too low, so it is conservative if they are raised as well. Intervals and
    tests therefore leave the excess out, as the analysis of variance does. Both arrays are (parameter_count,) * 2.
    """

    covariance: Floats
    wald_covariance: Floats  # no 95% interval becomes narrower than this gives


@dataclass(frozen=True)
class Correction:
    """The covariance of theta for intervals and tests, and the uncertainty of that covariance.

    For a gradient g and v = g' covariance g, 1 / df = g' df_matrix g / v + sum_k (g' derivatives[k] g)^2 / (2 v^2).
    The first term states degrees of freedom directly, as for clusters. The second is Satterthwaite's.

    Attributes:
        covariance: Shape (parameter_count, parameter_count).
        df_matrix: The same shape.
        derivatives: Of `covariance` in k uncorrelated parameters of unit variance, shape (k, *covariance.shape).
        min_df: The lower bound of Satterthwaite's df. A variance is also at least sqrt(min_df) / 4 standard errors.
        effects: By grouping factor and effect index.
        whitened_effects: The same for the effects of the orthonormalised design columns, which do not depend on a
            slope covariate's origin or unit. Only a working model of normal effects gives them.
        dispersion_scale: The restricted estimate of the residual variance over the fitted one.
        residual_df: The degrees of freedom of the residual variance.
        description: One sentence for the summary.
        working_covariance: For a sandwich, its expectation under the working model. It replaces `covariance` in the
            formula for df, which then depends on the design alone.
        boundary: The part of `covariance` that counts towards df alone, if a restricted estimate is at its boundary.
    """

    covariance: Floats
    df_matrix: Floats
    derivatives: Floats
    min_df: float = 1.0
    effects: Mapping[tuple[str, int], EffectVariance] = field(default_factory=dict)
    whitened_effects: Mapping[tuple[str, int], EffectVariance] = field(default_factory=dict)
    dispersion_scale: float = 1.0
    residual_df: float = np.inf
    description: str = "Intervals and p-values are Wald's, from the normal distribution."
    working_covariance: Floats | None = None
    boundary: BoundaryExcess | None = None

    @classmethod
    def from_covariance(cls, covariance: Floats, df: float = np.inf) -> "Correction":
        """Return the correction that gives every estimand `df` degrees of freedom; by default Wald's z."""
        return cls(covariance, covariance / df, np.zeros((0, *covariance.shape)))

    def append_parameters(self, known_covariance: Floats) -> "Correction":
        """Return the correction with further, independent parameters whose covariance needs no correction."""
        size, padding = len(self.covariance), (0, len(known_covariance))

        def append_block(covariance: Floats) -> Floats:
            padded = np.pad(covariance, padding)
            padded[size:, size:] = known_covariance
            return padded

        return replace(
            self,
            covariance=append_block(self.covariance),
            df_matrix=np.pad(self.df_matrix, padding),
            derivatives=np.pad(self.derivatives, ((0, 0), padding, padding)),
            working_covariance=None if self.working_covariance is None else append_block(self.working_covariance),
            boundary=self.boundary
            and BoundaryExcess(np.pad(self.boundary.covariance, padding), append_block(self.boundary.wald_covariance)),
        )

    def compute_variances(self, jacobian: Floats, keeps_excess: bool = False) -> tuple[Floats, Floats]:
        """Return each row's variance, and that variance over its df. `keeps_excess` ignores `boundary`."""
        variance = np.maximum(compute_quadratic_forms(jacobian, self.covariance), 0)
        half_error = sum(compute_quadratic_forms(jacobian, matrix) ** 2 for matrix in self.derivatives) / 2
        if self.working_covariance is not None:
            working = np.maximum(compute_quadratic_forms(jacobian, self.working_covariance), 1e-150)
            return variance, variance * (
                compute_quadratic_forms(jacobian, self.df_matrix) + half_error / working
            ) / working
        min_variance = np.sqrt(self.min_df * half_error / 8)
        variance = np.maximum(variance, min_variance)
        divisor = np.maximum(variance, 1e-300)
        satterthwaite = np.minimum(half_error / divisor, variance / self.min_df)
        variance_over_df = compute_quadratic_forms(jacobian, self.df_matrix) + satterthwaite
        if self.boundary is None or keeps_excess:
            return variance, variance_over_df
        # An estimate whose df were raised to `min_df` keeps a corresponding fraction of the excess.
        fraction = satterthwaite / np.maximum(half_error / divisor, 1e-300)
        reduced = variance - fraction * compute_quadratic_forms(jacobian, self.boundary.covariance)
        inverse_df = variance_over_df / divisor
        quantile_ratio = NORMAL_95 / compute_t_quantile(0.95, inverse_df.clip(0, 1))
        wald_bound = quantile_ratio**2 * compute_quadratic_forms(jacobian, self.boundary.wald_covariance)
        reduced = np.minimum(np.maximum(reduced, np.maximum(min_variance, wald_bound)), variance)
        return reduced, reduced * inverse_df


@dataclass(frozen=True)
class SamplingVariance:
    """The sampling variance of some estimates, before and after the correction.

    Attributes:
        variance: From the observed information.
        corrected_variance: The variance that intervals and p-values use.
        variance_over_df: The corrected variance over its degrees of freedom.
    """

    variance: Floats
    corrected_variance: Floats
    variance_over_df: Floats

    @property
    def std_error(self) -> Floats:
        return np.sqrt(self.variance)

    @cached_property
    def inverse_df(self) -> Floats:
        return np.divide(
            self.variance_over_df,
            self.corrected_variance,
            where=self.corrected_variance > 0,
            out=0 * self.variance_over_df,
        ).clip(0, 1)

    def add_variance(self, variance: Floats) -> "SamplingVariance":
        """Add an independent source of error that needs no correction."""
        return SamplingVariance(self.variance + variance, self.corrected_variance + variance, self.variance_over_df)

    def add_correction(self, variance: Floats, variance_over_df: Floats) -> "SamplingVariance":
        """Add an independent source of error that only the correction allows for."""
        return SamplingVariance(
            self.variance, self.corrected_variance + variance, self.variance_over_df + variance_over_df
        )

    def compute_margin(self, level: float) -> Floats:
        """Return half the width of an interval."""
        return compute_t_quantile(level, self.inverse_df) * np.sqrt(self.corrected_variance)

    def compute_p_value(self, distance: Floats) -> Floats:
        """Return the two-sided p-value of estimates that lie `distance` from their null value."""
        with np.errstate(all="ignore"):
            return 2 * special.stdtr(1 / self.inverse_df, -np.abs(distance) / np.sqrt(self.corrected_variance))


def compute_sampling_variance(jacobian: Floats, covariance: Floats, correction: Correction | None) -> SamplingVariance:
    """Return the sampling variance of estimates with this Jacobian in theta. No `correction` gives Wald's z."""
    variance = np.maximum(compute_quadratic_forms(jacobian, covariance), 0)
    if correction is None:
        return SamplingVariance(variance, variance, 0 * variance)
    return SamplingVariance(variance, *correction.compute_variances(jacobian))


def compute_quadratic_forms(jacobian: Floats, matrix: Floats) -> Floats:
    """Return the diagonal of `jacobian @ matrix @ jacobian.T`."""
    if jacobian.size > _MIN_TRIMMED_SIZE:  # many matrices are 0 outside one part's block
        indices = np.flatnonzero(matrix.any(axis=0) | matrix.any(axis=1))
        block = slice(indices.min(initial=len(matrix)), indices.max(initial=0) + 1)
        if np.isfinite(jacobian.sum()):
            jacobian, matrix = jacobian[:, block], matrix[block, block]
    return np.einsum("pn,pn->n", matrix @ jacobian.T, jacobian.T)


def require_level(level: float) -> float:
    """Return `level` if it is a confidence level."""
    if not (isinstance(level, Real) and 0 < level < 1):
        raise ValueError(f"level must be between 0 and 1, such as 0.95, not {level!r}.")
    return float(level)


def compute_t_quantile(level: float, inverse_df: Floats) -> Floats:
    """Return the two-sided critical value of t."""
    series = _interpolate_log_quantile(level)
    if np.size(inverse_df) > 64:
        return np.exp(series(inverse_df))
    # The same Chebyshev series as cosines, since its recurrence takes three array operations a term.
    angles = np.arccos(2 * np.asarray(inverse_df) - 1)[..., np.newaxis]
    return np.exp(np.cos(angles * np.arange(len(series.coef))) @ series.coef)


@lru_cache(maxsize=16)
def _interpolate_log_quantile(level: float) -> np.polynomial.Chebyshev:
    # Inverting t for each of 100,000 rows would cost more than the fit; this is smooth in 1 / df and good to 1e-10.
    return np.polynomial.Chebyshev.interpolate(
        lambda inverse_df: np.log(-special.stdtrit(1 / inverse_df, (1 - level) / 2)), 24, domain=[0, 1]
    )


def compute_bounded_interval(
    center: Floats, margin: Floats, low: Floats | float, high: Floats | float
) -> tuple[Floats, Floats]:
    """Return limits that are symmetric in log(x - low), or in the logit if `high` is finite, and so in range."""
    with np.errstate(all="ignore"):
        excess = np.maximum(center - low, 0)
        fraction = np.minimum(excess / np.subtract(high, low), 1)
        factor = np.exp(np.minimum(margin / (excess * (1 - fraction)), 300))
        limits = [low + excess / (fraction + (1 - fraction) * multiplier) for multiplier in (factor, 1 / factor)]
        is_degenerate = (margin == 0) | (np.isfinite(margin) & ((excess == 0) | (fraction == 1)))
    return np.where(is_degenerate, center, limits[0]), np.where(is_degenerate, center, np.minimum(limits[1], high))
