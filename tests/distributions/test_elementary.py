import numpy as np

from hurdlemix.distributions.numerics.elementary import compute_expm1, compute_log1p

MAGNITUDES = 10 ** np.random.default_rng(0).uniform(-20, 3, 20_000)


def test_log1p_has_full_relative_accuracy():
    x = np.concatenate([MAGNITUDES, [0, 1e-300, 1e300]])
    np.testing.assert_allclose(compute_log1p(x, 1 + x), np.log1p(x), rtol=5e-16)


def test_expm1_is_accurate_on_both_sides_of_its_threshold():
    x = -np.concatenate([MAGNITUDES, [0, 1e-300, np.inf]])
    np.testing.assert_allclose(compute_expm1(x, np.exp(x)), np.expm1(x), rtol=1e-14)
