import numpy as np
import pytest
from simulators import simulate_hurdle_counts

import hurdlemix as hm
from hurdlemix.estimation.estimability import find_estimable
from hurdlemix.estimation.starts import StartGenerator


def test_crossed_start_is_within_one_standard_error_of_maximum():
    data = simulate_hurdle_counts(group_count=100, group_size=20, item_count=20)
    fit = hm.fit("y ~ x + (1 | g) + (1 | item)", data, coupling="independent")
    start = StartGenerator(fit.design, find_estimable(fit.design), None).first
    assert (np.abs(start - fit.estimate.theta) < np.sqrt(np.diag(fit.estimate.theta_covariance))).all()


def simulate_large_groups(seed, intercept, sd, size):
    rng = np.random.default_rng(seed)
    g, x = np.arange(3000) % 20, rng.normal(size=3000)
    mean = np.exp(intercept + 0.3 * x + sd * rng.normal(size=20)[g])
    return {"y": rng.negative_binomial(size, size / (size + mean)), "x": x, "g": g}


@pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")
@pytest.mark.parametrize(
    ("arguments", "part"),
    [((0, 2, 1.2, 8), "dispersion"), ((1, -2, 0.3, 1e3), "count")],
    ids=["dispersion without curvature", "dispersion at its limit"],
)
def test_start_is_near_maximum_with_irregular_dispersion(arguments, part):
    fit = hm.fit("y ~ x + (1 | g)", simulate_large_groups(*arguments), coupling="independent")
    start = StartGenerator(fit.design, find_estimable(fit.design), None).first
    indices = fit.estimate.layout.parts[part].slice
    assert start[indices] == pytest.approx(fit.estimate.theta[indices], abs=0.3)
