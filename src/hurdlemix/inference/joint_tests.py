"""F tests of several contrasts at once, from Wald's statistic or from the likelihood ratio."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from hurdlemix.arrays import Floats
from hurdlemix.inference.correction import Correction

_MAX_DF = 1e9


class JointTest(NamedTuple):
    """An F test. With infinite `den_df`, `df * statistic` is chi-squared."""

    df: int
    den_df: float
    statistic: float
    p_value: float


UNTESTABLE = JointTest(0, np.nan, np.nan, np.nan)


@dataclass(frozen=True)
class NullDistribution:
    """The small-sample null distribution of some contrasts' test statistics.

    Attributes:
        inflation: The contrasts' corrected variance over Wald's, on average.
        df: The degrees of freedom of their covariance.
        lost_df: Those that estimating its shape costs: the number of contrasts less 1 for Hotelling's T-squared.
    """

    inflation: float = 1.0
    df: float = np.inf
    lost_df: float = 0.0

    def test_wald(self, statistic: float, contrast_count: int) -> JointTest:
        """Test a quadratic form in the corrected covariance."""
        statistic = float(statistic) / contrast_count
        if self.df > _MAX_DF:
            return JointTest(
                contrast_count, np.inf, statistic, special.chdtrc(contrast_count, contrast_count * statistic)
            )
        den_df = max(self.df - self.lost_df, min(self.df, 1.0))
        statistic *= den_df / self.df
        return JointTest(contrast_count, den_df, statistic, special.fdtrc(contrast_count, den_df, statistic))

    def test_likelihood_ratio(self, statistic: float, contrast_count: int) -> JointTest:
        """Test twice a gain in log-likelihood. In a normal model it is inflation * df * log(1 + Wald / df) exactly."""
        scaled = max(statistic, 0.0) / self.inflation
        wald = scaled if self.df > _MAX_DF else self.df * np.expm1(min(scaled / self.df, 500))
        return self.test_wald(wald, contrast_count)

    def compute_critical_root(self, level: float) -> float:
        """Return the square root of the likelihood-ratio statistic at the limit of one contrast's interval."""
        df = min(self.df, _MAX_DF)
        return float(np.sqrt(self.inflation * df * np.log1p(special.stdtrit(df, (1 + level) / 2) ** 2 / df)))


def compute_wald_test(correction: Correction, values: Floats, jacobian: Floats) -> JointTest:
    """Test that `values`, shape (k,), with `jacobian`, shape (k, parameter_count), are all 0."""
    if not (np.isfinite(values).all() and np.isfinite(jacobian).all()):
        return UNTESTABLE
    if len(values) == 1 and correction.working_covariance is None:  # a t test needs no factorisation
        variance, variance_over_df = map(np.ndarray.item, correction.compute_variances(jacobian))
        if not variance > 0:
            return UNTESTABLE
        df = max(variance / variance_over_df, 1.0) if variance_over_df > 0 else np.inf
        return NullDistribution(df=df).test_wald(values[0] ** 2 / variance, 1)
    whitening = _compute_whitening(correction, jacobian)
    if not len(whitening):
        return UNTESTABLE
    if correction.working_covariance is not None:
        rank = len(compute_inverse_factor(jacobian @ correction.working_covariance @ jacobian.T))
        if len(whitening) < rank:  # a sandwich from too few clusters is singular
            return UNTESTABLE._replace(df=rank)
    null = _match_moments(correction, whitening @ jacobian, 1.0)
    return null.test_wald(np.square(_remove_excess(correction, whitening, jacobian) @ values).sum(), len(whitening))


def compute_null_distribution(correction: Correction, covariance: Floats, jacobian: Floats) -> NullDistribution:
    """Return the null distribution of the contrasts in `jacobian`, given the uncorrected `covariance` of theta.

    It keeps `correction.boundary`'s excess, because a likelihood ratio holds each variance at 0 or above too.
    """
    whitened = _compute_whitening(correction, jacobian) @ jacobian
    ratios = np.linalg.eigvalsh(whitened @ covariance @ whitened.T)
    ratios = ratios[ratios > 1e-9]
    return _match_moments(correction, whitened, float(np.mean(1 / ratios))) if len(ratios) else NullDistribution()


def compute_contrast_covariance(correction: Correction, jacobian: Floats) -> Floats:
    """Return the covariance, shape (k, k), whose inverse is the quadratic form of `compute_wald_test`."""
    whitening = _remove_excess(correction, _compute_whitening(correction, jacobian), jacobian)
    product = whitening @ jacobian @ correction.covariance @ jacobian.T
    factor = np.linalg.solve(product @ whitening.T, product)
    return factor.T @ factor


def compute_inverse_factor(covariance: Floats, tolerance: float = 1e-12) -> Floats:
    """Return W (rank, k) with W covariance W' = I. The rank counts the correlation's eigenvalues over `tolerance`."""
    scales = 1 / np.sqrt(np.where(covariance.diagonal() > 0, covariance.diagonal(), np.inf))
    eigenvalues, eigenvectors = np.linalg.eigh(covariance * scales * scales[:, np.newaxis])
    is_positive = eigenvalues > tolerance
    return (eigenvectors[:, is_positive] / np.sqrt(eigenvalues[is_positive])).T * scales


def _compute_whitening(correction: Correction, jacobian: Floats) -> Floats:
    """Return combinations of the contrasts with unit corrected covariance, shape (rank, k)."""
    whitening = compute_inverse_factor(jacobian @ correction.covariance @ jacobian.T)
    # Apply the variance's lower bound along the principal axes of the covariance's uncertainty.
    whitened = whitening @ jacobian
    derivatives = whitened @ correction.derivatives @ whitened.T
    axes = np.linalg.eigh((derivatives @ derivatives).sum(axis=0))[1].T
    variances = correction.compute_variances(axes @ whitened, keeps_excess=True)[0]
    return axes @ whitening / np.sqrt(variances)[:, np.newaxis]


def _remove_excess(correction: Correction, whitening: Floats, jacobian: Floats) -> Floats:
    """Return `whitening` rescaled along the principal axes of `correction.boundary`, to leave that excess out."""
    if correction.boundary is None:
        return whitening
    whitened = whitening @ jacobian
    axes = np.linalg.eigh(whitened @ correction.boundary.covariance @ whitened.T)[1].T
    full, reduced = (correction.compute_variances(axes @ whitened, keeps_excess)[0] for keeps_excess in (True, False))
    return axes @ whitening * np.sqrt(full / reduced)[:, np.newaxis]


def _match_moments(correction: Correction, whitened: Floats, inflation: float) -> NullDistribution:
    """Split the covariance's uncertainty into a common scale and a Wishart matrix.

    The two moments are A1 and A2 of Kenward and Roger (1997). The first kind alone gives the exact F of the analysis
    of variance, and the second alone Hotelling's T-squared.
    """
    if correction.working_covariance is not None:
        return _match_wishart(correction, whitened, inflation)
    count = len(whitened)
    derivatives = whitened @ correction.derivatives @ whitened.T
    inverse_dfs = np.square(np.einsum("kii->ki", derivatives)).sum(axis=0) / 2
    scales = np.maximum(correction.min_df * inverse_dfs, 1) ** -0.25  # each contrast then has at least `min_df`
    derivatives *= np.outer(scales, scales)
    squared_traces, squared_norms = np.square(np.einsum("kii->k", derivatives)).sum(), np.square(derivatives).sum()
    wishart = max(count * squared_norms - squared_traces, 0) / (count * (count + 2) * max(count - 1, 1))
    scale = max(squared_traces - 2 * count * wishart, 0) / (2 * count**2)
    inverse_df = scale + wishart + np.vdot(whitened @ correction.df_matrix, whitened) / count
    if inverse_df < 1 / _MAX_DF:
        return NullDistribution(inflation)
    return NullDistribution(inflation, float(max(1 / inverse_df, 1)), float((count - 1) * wishart / inverse_df))


def _match_wishart(correction: Correction, jacobian: Floats, inflation: float) -> NullDistribution:
    """Treat a sandwich as a Wishart matrix of equal total variance: the HTZ test of Pustejovsky and Tipton (2018)."""
    assert correction.working_covariance is not None
    eigenvalues, eigenvectors = np.linalg.eigh(jacobian @ correction.working_covariance @ jacobian.T)
    whitened = (eigenvectors / np.sqrt(np.maximum(eigenvalues, 1e-14 * eigenvalues[-1]))).T @ jacobian
    count, derivatives = len(whitened), whitened @ correction.derivatives @ whitened.T
    total_variance = (np.square(np.einsum("kii->k", derivatives)).sum() + np.square(derivatives).sum()) / 2
    inverse_df = total_variance / (count * (count + 1)) + np.vdot(whitened @ correction.df_matrix, whitened) / count
    return NullDistribution(inflation, float(1 / np.clip(inverse_df, 1e-300, 1)), count - 1)
