"""The cost budget of the profiles of diverging coefficients."""

import pytest

import hurdlemix as hm
from hurdlemix.inference.separation import compute_profiles


def test_profiles_stop_when_shared_budget_ends():
    data = {"y": [0, 1, 2, 0, 3, 1, 2, 4] + [0] * 16, "arm": ["a"] * 8 + ["b"] * 8 + ["c"] * 8}
    with pytest.warns(hm.FitWarning):
        fit = hm.fit("y ~ arm", data, family="poisson")
    assert 0 < fit.estimate.budget_fraction < 0.01
    factors = [0, *(fit.estimate.budget_fraction * 1.5**power for power in range(0, 8, 2)), 1]
    counts = [len(compute_profiles(fit, budget_factor=factor)) for factor in factors]
    assert counts == sorted(counts)
    assert set(counts) == {0, 1, 2}
