"""Stacked factorisations against NumPy's."""

import numpy as np
import pytest

from hurdlemix.linalg.stacked import compute_inverse_cholesky


@pytest.mark.parametrize("size", [1, 2, 4])
def test_inverse_cholesky_matches_numpy(size):
    factors = np.random.default_rng(0).normal(size=(5, size, size))
    matrices = factors @ factors.swapaxes(1, 2) + np.eye(size)
    actual = compute_inverse_cholesky(matrices.T, min_pivot=1e-4).transpose(2, 0, 1)
    assert actual == pytest.approx(np.linalg.cholesky(np.linalg.inv(matrices)))


def test_inverse_cholesky_modifies_small_and_negative_pivots():
    actual = compute_inverse_cholesky(np.diag([-4.0, 0.0])[:, :, np.newaxis], min_pivot=0.25)
    assert actual[:, :, 0] == pytest.approx(np.diag([0.5, 2.0]))
