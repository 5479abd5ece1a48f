"""Joint tests of both parts, against closed forms and their exact null distribution in a normal model."""

import numpy as np
import pytest
from scipy import stats

import hurdlemix as hm
from hurdlemix.inference.correction import Correction
from hurdlemix.inference.joint_tests import UNTESTABLE, JointTest, NullDistribution
from hurdlemix.inference.two_part_tests import combine_independent_tests, compute_two_part_test

pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")


def run_wishart_test(values, covariance, df):
    """Test two values whose estimated `covariance` is a Wishart matrix over its `df`."""
    factor = np.linalg.cholesky(covariance)
    basis = np.array([[[2**0.5, 0], [0, 0]], [[0, 1], [1, 0]], [[0, 0], [0, 2**0.5]]])
    correction = Correction(covariance, 0 * covariance, factor @ basis @ factor.T / np.sqrt(df))
    parts = [(values[[index]], np.eye(2)[[index]]) for index in range(2)]
    return compute_two_part_test(correction, covariance, parts)


def test_independent_parts_add_chi_squared_quantiles():
    data = {"y": [0, 0, 0, 1.2, 0.7, 2.1, 0, 3.3, 4.1, 2.6, 5.9, 1.8], "arm": ["a"] * 6 + ["b"] * 6}
    fit = hm.fit("y ~ arm", data, family="lognormal")
    tests = fit.test_terms().set_index("part")
    both = tests.loc["both"]
    assert both.p_value == pytest.approx(stats.chi2.sf(stats.chi2.isf(tests.p_value[:2], 1).sum(), 2))
    assert stats.f.sf(both.statistic, both.df, both.den_df) == pytest.approx(both.p_value)
    wald = fit.wald_test([{"count:arm[T.b]": 1}, {"occurrence:arm[T.b]": 1}])
    assert wald.p_value[0] == pytest.approx(both.p_value)


def test_combination_skips_untestable_part_and_survives_underflow():
    test = NullDistribution(df=5).test_wald(4.0, 1)
    assert combine_independent_tests([UNTESTABLE, test]) == test
    assert combine_independent_tests([UNTESTABLE, UNTESTABLE]).df == 0
    combined = combine_independent_tests([JointTest(1, np.inf, 5000.0, 0.0), test])
    assert (combined.statistic, combined.p_value) == (2502, 0)


def test_two_part_test_converges_to_wald():
    values, covariance = np.array([1.5, -1.0]), np.array([[1, 0.6], [0.6, 2.0]])
    expected = stats.chi2.sf(values @ np.linalg.solve(covariance, values), 2)
    assert run_wishart_test(values, covariance, 1e6).p_value == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("correlation", [0, 0.9])
def test_two_part_test_holds_level_and_beats_hotelling_on_three_df(correlation):
    rng = np.random.default_rng(0)
    draws = rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], (400, 4))
    values, covariances = draws[:, 0], draws[:, 1:].swapaxes(1, 2) @ draws[:, 1:] / 3
    null_p_values = [run_wishart_test(*pair, 3).p_value for pair in zip(values, covariances, strict=True)]
    assert 0.02 < np.mean(np.less(null_p_values, 0.05)) < 0.075
    shifted = list(zip(values[:150] + 2.2, covariances, strict=False))
    power = np.mean([run_wishart_test(*pair, 3).p_value < 0.05 for pair in shifted])
    hotelling_power = np.mean(
        [each @ np.linalg.solve(matrix, each) / 3 > stats.f.isf(0.05, 2, 2) for each, matrix in shifted]
    )
    assert power > hotelling_power + 0.08
