"""Joint tests of the count and occurrence parts, built from the corrected test of each.

One F test of both lets the part with the fewer degrees of freedom set the critical value, and inverts an estimated
correlation, which leaves Hotelling's test little power with few groups. Here each part's p-value is converted to a
chi-squared quantile first, so that only the correlation remains uncertain.
"""

from collections.abc import Sequence

import numpy as np
from scipy import special

from hurdlemix.arrays import Floats
from hurdlemix.inference.correction import Correction
from hurdlemix.inference.joint_tests import (
    UNTESTABLE,
    JointTest,
    NullDistribution,
    compute_inverse_factor,
    compute_wald_test,
)

_PRIOR_PRECISION = 5.0  # of the correlation, about 0; that of an LKJ(2) distribution
# Denominator df for each unit of the correlation's posterior precision. In a balanced normal model with 2 to 24 df and
# any correlation, the test then rejects at most 5.5% at a level of 5%, and 0.2% at 0.1%.
_DF_PER_PRECISION = 5.0


def combine_independent_tests(tests: Sequence[JointTest]) -> JointTest:
    """Return the joint test of hypotheses with independent statistics, whose chi-squared quantiles add exactly."""
    if len(tests := [test for test in tests if test.df]) < 2:
        return tests[0] if tests else UNTESTABLE
    statistic = sum(special.chdtri(test.df, test.p_value) for test in tests)
    return _convert_to_f_test(tests, special.chdtrc(sum(test.df for test in tests), statistic))


def compute_two_part_test(
    correction: Correction, wald_covariance: Floats, parts: Sequence[tuple[Floats, Floats]]
) -> JointTest:
    """Test that two sets of contrasts are 0. Each has values, shape (k,), and a Jacobian, (k, parameter_count).

    The statistic is u' R^-1 u, where u holds each set's whitened values scaled to its chi-squared quantile, and R is
    their correlation matrix, shrunk towards the identity by its sampling variance. It converges to Wald's statistic.
    """
    tests = [compute_wald_test(correction, *part) for part in parts]
    if not all(test.df for test in tests):
        return combine_independent_tests(tests)
    values, jacobian = map(np.concatenate, zip(*parts, strict=True))
    if not all(test.p_value > 0 for test in tests):  # underflow leaves no quantile
        return compute_wald_test(correction, values, jacobian)
    scores, whitened = [], []
    for test, (part_values, part_jacobian) in zip(tests, parts, strict=True):
        whitening = compute_inverse_factor(part_jacobian @ correction.covariance @ part_jacobian.T)
        direction = whitening @ part_values
        scores.append(direction * np.sqrt(special.chdtri(test.df, test.p_value) / max(direction @ direction, 1e-300)))
        whitened.append(whitening @ part_jacobian)
    first, second = whitened
    sampling_variance = np.square(first @ correction.derivatives @ second.T).sum() / min(len(first), len(second))
    shrinkage = 1 / (1 + _PRIOR_PRECISION * sampling_variance)
    correlation = shrinkage * first @ correction.covariance @ second.T
    residual_factor = compute_inverse_factor(np.eye(len(second)) - correlation.T @ correlation)
    statistic = scores[0] @ scores[0] + np.square(residual_factor @ (scores[1] - scores[0] @ correlation)).sum()
    wald_statistic = np.square(compute_inverse_factor(jacobian @ wald_covariance @ jacobian.T) @ values).sum()
    null = NullDistribution(df=_DF_PER_PRECISION / max(shrinkage * sampling_variance, 1e-300))
    test = null.test_wald(min(statistic, wald_statistic), len(first) + len(second))
    return _convert_to_f_test(tests, test.p_value)


def _convert_to_f_test(tests: Sequence[JointTest], p_value: float) -> JointTest:
    """Return the F statistic that has `p_value`, on Welch's degrees of freedom for the sum of `tests`."""
    df = sum(test.df for test in tests)
    inverse_df = sum((test.df / df) ** 2 / test.den_df for test in tests)
    den_df = 1 / inverse_df if inverse_df else np.inf
    if not p_value > 0:  # underflow
        return JointTest(df, den_df, sum(test.df * test.statistic for test in tests) / df, p_value)
    if not inverse_df:
        return JointTest(df, den_df, float(special.chdtri(df, p_value)) / df, p_value)
    odds = special.betainccinv(df / 2, den_df / 2, p_value) / special.betaincinv(den_df / 2, df / 2, p_value)
    return JointTest(df, den_df, float(odds * den_df / df), p_value)
