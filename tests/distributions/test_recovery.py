"""For every family and kind of zeros, a fit recovers the parameters that simulated its data."""

import numpy as np
import pytest

import hurdlemix as hm
from hurdlemix.distributions import FAMILIES, ZEROS, Distribution

MODELS = [(name, zeros) for name in FAMILIES for zeros in ZEROS if FAMILIES[name].has_zero_mass or zeros != "inflated"]
GROUP_SD = 0.4


def simulate_table(model, dispersion_slope, groups=150, size=12):
    rng = np.random.default_rng(11)
    g = np.repeat(np.arange(groups), size)
    x, trials = rng.normal(size=len(g)), rng.integers(8, 31, len(g)).astype(float)
    logit_mean = model.family.mean_link == "logit"
    truth = {"count": (-1.0 if logit_mean else 1.0, 0.3), "occurrence": (0.6, -0.5)}
    truth["dispersion"] = (
        2.0 if logit_mean else -0.5 if model.family.name in ("compois", "tweedie") else 0.9,
        dispersion_slope,
    )
    truth["shape"] = (1.4 if model.family.shape_term == "power" else 0.5, 0.0)
    eta = {part[0]: intercept + slope * x for part, (intercept, slope) in truth.items()}
    eta["c"] += rng.normal(0, GROUP_SD, groups)[g]
    return {"y": model.sample(rng, eta, trials), "x": x, "g": g, "n": trials}, truth


def assert_recovered(name, zeros, dispersion_slope=0.0):
    model = Distribution(name, zeros=zeros)
    data, truth = simulate_table(model, dispersion_slope)
    options = {"occurrence": "~ x"} if "occurrence" in model.parts else {}
    options |= {"trials": "n"} if model.family.needs_trials else {}
    options |= {"dispersion": "~ x"} if dispersion_slope else {}
    fit = hm.fit("y ~ x + (1 | g)", data, family=name, zeros=zeros, **options)
    assert fit.converged
    table = fit.coefficients()
    assert tuple(table["part"].unique()) == model.parts
    for row in table.itertuples():
        assert row.std_error < 0.25, row
        assert abs(row.estimate - truth[row.part][row.term == "x"]) < 3.5 * row.std_error, row
    assert np.sqrt(fit.covariance("g").iloc[0, 0]) == pytest.approx(GROUP_SD, abs=0.15)


@pytest.mark.parametrize(("name", "zeros"), MODELS)
def test_fit_recovers_simulated_parameters(name, zeros):
    assert_recovered(name, zeros)


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.has_dispersion])
def test_fit_recovers_dispersion_formula(name):
    assert_recovered(name, "hurdle", dispersion_slope=0.2)
