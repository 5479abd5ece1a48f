"""Fits of extreme data, and invariances of the estimate."""

import numpy as np
import pandas as pd
import pytest
from fit_accessors import STRUCTURES, get_coefficients, get_kinds
from scipy import stats
from simulators import simulate_hurdle_counts

import hurdlemix as hm
from hurdlemix.runtime.threads import limit_threads

pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")


def test_loglik_is_finite_for_overflowing_dispersion():
    """Rows with a large `t` are Poisson long before exp(d) would overflow."""
    y, t = np.array([0, 9, 2, 3, 1, 2]), np.array([0, 0, 0.5, 1, 2, 3])
    model = hm.Model("y ~ 1", {"y": y, "t": t}, dispersion="~ t", zeros="plain")
    values = hm.Parameters({"Intercept": 1.0}, dispersion={"Intercept": 0.0, "t": 500.0})
    expected = stats.nbinom.logpmf(y[:2], 1, 1 / (1 + np.e)).sum() + stats.poisson.logpmf(y[2:], np.e).sum()
    assert model.loglik(values) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("family", ["poisson", "nb2"])
@pytest.mark.parametrize("integration", ["auto", "laplace"])
def test_fit_recovers_counts_up_to_a_billion(family, integration):
    rng = np.random.default_rng(0)
    g, x = np.arange(600) % 40, rng.normal(size=600)
    effects = rng.normal(size=40)
    mean = np.exp(17 + 0.5 * x + effects[g]) * (rng.gamma(4, 0.25, 600) if family == "nb2" else 1)
    data = {"y": rng.poisson(mean) * (rng.uniform(size=600) < 0.7), "x": x, "g": g}
    fit = hm.fit("y ~ x + (1 | g)", data, occurrence="~ 1", family=family, integration=integration)
    assert fit.converged
    assert not fit.problems
    slope, error = get_coefficients(fit).loc[("count", "x")]
    assert abs(slope - 0.5) < 3 * error
    assert get_coefficients(fit).loc[("count", "Intercept")].tolist() == pytest.approx(
        [17 + effects.mean(), effects.std() / 40**0.5], rel=0.03
    )


@pytest.mark.parametrize("seed", range(3))
def test_narrow_posteriors_keep_standard_errors(seed):
    rng = np.random.default_rng(seed)
    g, effects = np.arange(600) % 40, rng.normal(size=40)
    fit = hm.fit("y ~ (1 | g)", {"y": rng.poisson(np.exp(19 + effects[g])), "g": g}, family="poisson", zeros="plain")
    assert get_coefficients(fit).loc[("count", "Intercept"), "std_error"] == pytest.approx(
        effects.std() / 40**0.5, rel=1e-3
    )


def test_unbalanced_groups_converge():
    small, huge = (
        simulate_hurdle_counts(group_count=150, group_size=2),
        simulate_hurdle_counts(group_count=1, group_size=50_000, seed=1).assign(g=-1),
    )
    data = pd.concat([small[1:], huge])
    fit = hm.fit("y ~ x + (1 | g)", data)
    assert fit.converged
    assert not get_kinds(fit) - {"boundary"}
    assert fit.loglik == pytest.approx(
        hm.Model("y ~ x + (1 | g)", data, integration=15).loglik(fit.parameters), abs=0.01
    )


def test_large_occurrence_sd_is_recovered():
    data = simulate_hurdle_counts(group_count=1500, group_size=4, occurrence_sd=5 / 1.25**0.5, item_count=1)
    fit = hm.fit("y ~ x + (1 | g)", data, coupling="independent")
    assert not get_kinds(fit)
    assert fit.covariance("g").iloc[1, 1] ** 0.5 == pytest.approx(5, rel=0.15)


def test_cloglog_with_exposure_recovers_poisson():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=20_000), "days": rng.uniform(0.5, 4, 20_000)})
    data["y"] = rng.poisson(data["days"] * np.exp(-0.5 + 0.4 * data["x"]))
    fit = hm.fit(
        "y ~ x + offset(log(days))", data, occurrence="~ x + offset(log(days))", family="poisson", link="cloglog"
    )
    assert (
        np.abs(get_coefficients(fit)["estimate"] - [-0.5, 0.4, -0.5, 0.4]) < 3 * get_coefficients(fit)["std_error"]
    ).all()


@pytest.mark.parametrize(("bars", "options"), STRUCTURES)
def test_weights_equal_repeated_rows(bars, options):
    data = simulate_hurdle_counts()
    weighted = hm.fit("y ~ x" + bars, data, weights="w", **options)
    repeated = hm.fit("y ~ x" + bars, data.loc[data.index.repeat(data["w"])], **options)
    assert (weighted.nobs, weighted.loglik) == (repeated.nobs, pytest.approx(repeated.loglik, abs=1e-5))
    pd.testing.assert_frame_equal(weighted.coefficients(), repeated.coefficients(), atol=1e-4)


def test_blocks_correlate_only_through_shared_terms():
    data = simulate_hurdle_counts(group_count=12, group_size=10)
    uncorrelated = (
        hm.fit("y ~ x + (1 + t || g)", data, integration="laplace").estimate.layout.factors["g"].correlation_mask
    )
    np.testing.assert_array_equal(uncorrelated, np.tile(np.eye(2), (2, 2)))
    partial = hm.fit("y ~ x + (1 + t | g)", data, occurrence="~ x + (1 + t || g)", integration="laplace")
    assert partial.covariance("g").loc["occurrence:Intercept", "occurrence:t"] == 0
    assert partial.n_params == 5 + 9


def test_fit_is_invariant_to_thread_count():
    data = simulate_hurdle_counts(group_count=1500, group_size=8)
    fits = []
    for count in (1, 3):
        with limit_threads(count):
            fits.append(hm.fit("y ~ x + (1 | g)", data))
    np.testing.assert_array_equal(fits[0].estimate.theta, fits[1].estimate.theta)


def test_oversized_models_are_refused():
    rng = np.random.default_rng(0)
    data = {"y": rng.poisson(1, 60_000), "a": rng.integers(9000, size=60_000), "b": rng.integers(5000, size=60_000)}
    with pytest.raises(hm.DataError, match="limit beside the factor with most levels"):
        hm.fit("y ~ 1 + (1 | a) + (1 | b)", data)
    with pytest.raises(hm.FormulaError, match="nodes"):
        hm.fit("y ~ 1 + (1 | a)", data, integration=500)
