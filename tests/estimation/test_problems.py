"""Fits on the boundary of the parameter space, and the problems that report them."""

import numpy as np
import pandas as pd
import pytest
from fit_accessors import STRUCTURES, get_coefficients, get_kinds, get_message, predict_population
from scipy import optimize, special, stats
from simulators import simulate_hurdle_counts

import hurdlemix as hm

pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")


@pytest.mark.parametrize("family", ["nb2", "nb1", "genpois"])
@pytest.mark.parametrize(("bars", "options"), STRUCTURES[:3] + STRUCTURES[4:5])
def test_underdispersion_reaches_poisson_limit(family, bars, options):
    data = simulate_hurdle_counts()
    data["y"] = (data["y"] > 0) * np.random.default_rng(0).integers(2, 5, len(data))
    fit, poisson = (hm.fit("y ~ x" + bars, data, family=name, **options) for name in (family, "poisson"))
    assert fit.converged
    assert "compois" in get_message(fit, "boundary")
    assert fit.loglik == pytest.approx(poisson.loglik, abs=1e-5)
    pd.testing.assert_frame_equal(get_coefficients(fit).drop("dispersion"), get_coefficients(poisson), atol=1e-3)
    assert np.isnan(get_coefficients(fit).loc[("dispersion", "Intercept"), "std_error"])


def test_genpois_dispersion_respects_lower_bound():
    data = simulate_hurdle_counts(group_count=80)
    data["y"] = np.where(data["t"] < 0, np.clip(data["y"], 2, 3) * (data["y"] > 0), data["y"])
    fit = hm.fit("y ~ x", data, family="genpois", dispersion="~ t")
    d = fit.parameters.dispersion["Intercept"] + fit.parameters.dispersion["t"] * data["t"]
    assert fit.converged
    assert get_message(fit, "boundary")
    assert d.min() == pytest.approx(0, abs=1e-7)
    model = hm.Model("y ~ x", data, family="genpois", dispersion="~ t")

    def compute_loss(parameters):
        dispersion = {"Intercept": -parameters[2] * data["t"].min(), "t": parameters[2]}
        return -model.loglik(
            hm.Parameters({"Intercept": parameters[0], "x": parameters[1]}, fit.parameters.occurrence, dispersion)
        )

    best = optimize.minimize(compute_loss, [1, 0, 1], bounds=[(None, None), (None, None), (0, None)])
    assert fit.loglik == pytest.approx(-best.fun, abs=1e-5)


@pytest.mark.parametrize("integration", ["auto", "laplace"])
def test_heavy_tail_reaches_log_series_limit(integration):
    rng = np.random.default_rng(3)
    x, g = rng.normal(size=600), np.arange(600) % 30
    y = np.minimum(rng.zipf(1.9, 600), 3000) * (rng.uniform(size=600) < special.expit(rng.normal(size=30)[g]))
    fit = hm.fit("y ~ x", {"y": y, "x": x, "g": g}, occurrence="~ 1 + (1 | g)", integration=integration)
    assert fit.converged
    assert "'Intercept' in the count part" in get_message(fit, "boundary")
    assert get_coefficients(fit).loc[("count", "Intercept"), "estimate"] == -np.inf

    def compute_loss(parameters):
        return -stats.logser.logpmf(y[y > 0], special.expit(parameters[0] + parameters[1] * x[y > 0])).sum()

    best = optimize.minimize(compute_loss, [2.0, 0.0], method="Nelder-Mead", options={"xatol": 1e-8, "fatol": 1e-10}).x
    step = 1e-3 * np.eye(2)
    information = [
        [
            (
                compute_loss(best + a + b)
                + compute_loss(best - a - b)
                - compute_loss(best + a - b)
                - compute_loss(best - a + b)
            )
            / 4e-6
            for a in step
        ]
        for b in step
    ]
    expected = [best[1], np.linalg.inv(information)[1, 1] ** 0.5]
    assert get_coefficients(fit).loc[("count", "x")].tolist() == pytest.approx(expected, abs=1e-4)
    assert predict_population(fit, slice(None), "positive_mean") == pytest.approx(
        stats.logser.mean(special.expit(best[0] + best[1] * x)), rel=1e-4
    )


def test_absent_inflation_matches_plain_fit():
    data = simulate_hurdle_counts().assign(y=np.random.default_rng(0).binomial(4, 0.4, 180))
    fit, plain = (
        hm.fit("y ~ x", data, family="poisson", **extra)
        for extra in ({"zeros": "inflated", "occurrence": "~ 1"}, {"zeros": "plain"})
    )
    assert "zeros='plain'" in get_message(fit, "boundary")
    assert get_coefficients(fit).loc[("occurrence", "Intercept"), "estimate"] == np.inf
    pd.testing.assert_frame_equal(get_coefficients(fit).drop("occurrence"), get_coefficients(plain), atol=1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"coupling": "independent"}, {"coupling": "shared"}, {"integration": "laplace"}]
)
def test_identical_groups_have_zero_variance(options):
    group = simulate_hurdle_counts(group_count=1, group_size=40)
    data = pd.concat([group.assign(g=g) for g in range(8)])
    fit, fixed = hm.fit("y ~ x + (1 | g)", data, **options), hm.fit("y ~ x", data)
    assert fit.converged
    assert "estimated as zero" in get_message(fit, "boundary")
    assert (fit.covariance("g") == 0).all(axis=None)
    pd.testing.assert_frame_equal(get_coefficients(fit), get_coefficients(fixed), atol=1e-4)


def test_unit_correlation_is_singular_fit():
    fit = hm.fit("count ~ spp + mined + (1 | site)", hm.datasets.salamanders())
    assert fit.converged
    assert get_kinds(fit) == {"boundary"}
    assert "Singular fit: the correlation" in get_message(fit, "boundary")
    assert np.isfinite(get_coefficients(fit)).all(axis=None)


def test_redundant_class_is_reported():
    group = simulate_hurdle_counts(group_count=2, group_size=30, count_sd=1.5)
    data = pd.concat([group.assign(g=group["g"] + 2 * copy) for copy in range(6)])
    two_classes, three_classes = (hm.fit("y ~ x + (1 | g)", data, classes=k, family="poisson") for k in (2, 3))
    assert not get_message(two_classes, "boundary")
    assert "classes=2" in get_message(three_classes, "boundary")
    assert three_classes.loglik == pytest.approx(two_classes.loglik, abs=1e-6)
    assert get_coefficients(three_classes).to_numpy() == pytest.approx(
        get_coefficients(two_classes).to_numpy(), abs=1e-3
    )


def test_small_samples_are_reported():
    assert "few_groups" in get_kinds(hm.fit("y ~ x + (1 | g)", simulate_hurdle_counts(group_count=4, group_size=30)))
    assert "sparse_positives" in get_kinds(hm.fit("y ~ x + t + f", simulate_hurdle_counts(group_count=10)))
    assert "weak_identification" in get_kinds(
        hm.fit("y ~ x + (1 | g)", simulate_hurdle_counts(group_count=200, group_size=1))
    )
    assert not get_kinds(hm.fit("y ~ x + (1 | g)", simulate_hurdle_counts(group_count=100, group_size=10)))


def test_ridge_has_no_standard_error():
    fit = hm.fit("y ~ x", simulate_hurdle_counts(group_count=200, group_size=1), occurrence="~ 1 + (1 | g)")
    assert "do not determine" in get_message(fit, "weak_identification")
    assert np.isnan(get_coefficients(fit).loc[("occurrence", "Intercept"), "std_error"])


def test_interpolated_amounts_are_refused():
    with pytest.raises(hm.DataError, match="no maximum"):
        hm.fit("y ~ x", {"y": [0, 0, 1.5, 2.5], "x": [0, 1, 0, 1]}, family="gamma")
    data = simulate_hurdle_counts().assign(y=lambda rows: rows["y"] * (rows["f"] != "c"))
    data.loc[data.index[data["f"] == "c"][0], "y"] = 2.0
    with pytest.raises(hm.DataError, match="where f is 'c'"):
        hm.fit("y ~ f", data, family="lognormal", dispersion="~ f")
