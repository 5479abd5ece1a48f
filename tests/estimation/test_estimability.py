"""Separation and rank deficiency: each is reported, and the other estimates match the reduced fit."""

import numpy as np
import pandas as pd
import pytest
from fit_accessors import STRUCTURES, get_coefficients, get_message, predict_population
from simulators import simulate_hurdle_counts

import hurdlemix as hm
from hurdlemix.estimation.separation import find_direction_by_linprog, find_direction_by_newton

pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")


@pytest.mark.parametrize(("bars", "options"), [*STRUCTURES, (" + (1 | g)", {"zeros": "inflated"})])
@pytest.mark.parametrize("level", ["a", "c"])
def test_all_zero_level_is_separated(bars, options, level):
    data = simulate_hurdle_counts(group_size=12)
    is_empty = data["f"] == level
    data.loc[is_empty, "y"] = 0
    fit, reduced = (hm.fit("y ~ x + f" + bars, rows, **options) for rows in (data, data[~is_empty]))
    assert fit.converged
    assert f"f is '{level}'" in get_message(fit, "separation")
    assert f"f is '{level}'" in get_message(fit, "not_estimable")
    term = "Intercept" if level == "a" else "f[T.c]"
    assert get_coefficients(fit).loc[("occurrence", term), "estimate"] == -np.inf
    assert np.isnan(get_coefficients(fit).loc[("count", term), "estimate"])
    assert fit.loglik == pytest.approx(reduced.loglik, abs=0.005)
    for part in ("count", "occurrence"):
        assert get_coefficients(fit).loc[(part, "x")].tolist() == pytest.approx(
            get_coefficients(reduced).loc[(part, "x")].tolist(), abs=0.002
        )
    assert (predict_population(fit, is_empty) == 0).all()
    assert predict_population(fit, ~is_empty) == pytest.approx(predict_population(reduced, slice(None)), rel=0.01)


@pytest.mark.parametrize(("bars", "options"), STRUCTURES)
def test_all_positive_level_is_separated(bars, options):
    data = simulate_hurdle_counts(group_size=10)
    is_positive = data["f"] == "b"
    data.loc[is_positive, "y"] += 1
    fit = hm.fit("y ~ x + f" + bars, data, **options)
    assert "f is 'b'" in get_message(fit, "separation")
    assert get_coefficients(fit).loc[("occurrence", "f[T.b]"), "estimate"] == np.inf
    assert np.isfinite(get_coefficients(fit).loc["count"]).all(axis=None)
    assert (predict_population(fit, is_positive, "occurrence") == 1).all()
    model = hm.Model("y ~ x + f" + bars, data, **options)
    assert model.loglik(fit.parameters) == pytest.approx(fit.loglik, abs=0.01 if options.get("link") is None else 1)


@pytest.mark.parametrize("bars", ["", " + (1 | g)"])
@pytest.mark.parametrize("groups", [30, 1500])
def test_complete_separation_leaves_truncated_fit(bars, groups):
    data = simulate_hurdle_counts(group_count=groups)
    data["y"] = np.where(data["t"] > 0.2, np.maximum(data["y"], 1) + data["w"], 0)
    fit = hm.fit("y ~ x" + bars, data, occurrence="~ t" + bars)
    assert "'t'" in get_message(fit, "separation")
    assert predict_population(fit, slice(None), "occurrence") == pytest.approx((data["y"] > 0).astype(float))
    positives = hm.fit("y ~ x" + bars, data[data["y"] > 0], zeros="truncated")
    assert fit.loglik == pytest.approx(positives.loglik, abs=0.01)
    assert get_coefficients(fit).loc["count"].to_numpy() == pytest.approx(
        get_coefficients(positives).loc["count"].to_numpy(), abs=1e-3
    )


def test_opposite_limits_predict_nan():
    data = simulate_hurdle_counts(group_count=60).assign(wet=lambda rows: (rows["t"] > 0.7) & (rows["f"] != "c"))
    data["y"] = np.where(data["f"] == "c", 0, data["y"] + data["wet"])
    fit = hm.fit("y ~ 1", data, occurrence="~ f + wet")
    new = pd.DataFrame({"f": ["c", "a", "c"], "wet": [False, True, True]})
    np.testing.assert_array_equal(fit.predict(new, kind="occurrence")["estimate"], [0, 1, np.nan])


@pytest.mark.parametrize("family", ["poisson", "nb2", "compois"])
@pytest.mark.parametrize("bars", ["", " + (1 | g)"])
def test_level_of_ones_has_zero_parent_mean(family, bars):
    data = simulate_hurdle_counts(group_size=10)
    is_unit = data["f"] == "b"
    data.loc[is_unit, "y"] = np.minimum(data.loc[is_unit, "y"], 1)
    fit = hm.fit("y ~ x + f" + bars, data, family=family)
    assert "f is 'b'" in get_message(fit, "separation")
    assert get_coefficients(fit).loc[("count", "f[T.b]"), "estimate"] == -np.inf
    assert predict_population(fit, is_unit, "positive_mean") == pytest.approx(1)


def test_nb1_level_of_ones_has_log_series_mean():
    data = simulate_hurdle_counts(group_size=10)
    is_unit = data["f"] == "b"
    data.loc[is_unit, "y"] = np.minimum(data.loc[is_unit, "y"], 1)
    fit = hm.fit("y ~ x + f", data, family="nb1")
    assert "f is 'b'" in get_message(fit, "separation")
    assert get_coefficients(fit).loc[("count", "f[T.b]"), "estimate"] == -np.inf
    odds = np.exp(fit.parameters.dispersion["Intercept"])
    assert predict_population(fit, is_unit, "positive_mean") == pytest.approx(odds / np.log1p(odds), rel=1e-6)


@pytest.mark.parametrize(("bars", "options"), STRUCTURES)
def test_collinear_column_is_aliased(bars, options):
    data = simulate_hurdle_counts().assign(sum=lambda rows: 2 * rows["x"] - rows["t"])
    fit, reduced = (hm.fit(f"y ~ x + t{extra}{bars}", data, **options) for extra in (" + sum", ""))
    assert "'sum'" in get_message(fit, "not_estimable")
    assert get_coefficients(fit).xs("sum", level="term").isna().all(axis=None)
    pd.testing.assert_frame_equal(get_coefficients(fit).drop("sum", level="term"), get_coefficients(reduced), atol=1e-4)
    assert (fit.n_params, fit.loglik) == (reduced.n_params, pytest.approx(reduced.loglik))
    assert predict_population(fit, slice(None)) == pytest.approx(predict_population(reduced, slice(None)), rel=1e-4)


def test_empty_interaction_cell_is_not_estimable():
    data = simulate_hurdle_counts(group_size=12).assign(h=lambda rows: np.where(rows["t"] > 0, "p", "q"))
    data = data[(data["f"] != "c") | (data["h"] != "q")]
    fit, cells = hm.fit("y ~ f * h", data), hm.fit("y ~ cell", data.assign(cell=data["f"] + data["h"]))
    assert "f[T.c]:h[T.q]" in get_message(fit, "not_estimable")
    assert predict_population(fit, slice(None)) == pytest.approx(predict_population(cells, slice(None)), rel=1e-5)
    assert np.isnan(fit.predict({"f": ["c"], "h": ["q"]})["estimate"][0])


@pytest.mark.parametrize("bars", ["", " + (1 + {0} | g)"])
def test_fit_is_invariant_to_predictor_scale(bars):
    data = simulate_hurdle_counts(group_size=10).assign(
        year=lambda rows: 2010 + np.round(10 * rows["t"]), big=lambda rows: 1e6 * rows["x"]
    )
    data["z"] = (data["year"] - 2010) / 10
    raw = hm.fit("y ~ big + year + I(year^2)" + bars.format("year"), data, coupling="independent")
    scaled = hm.fit("y ~ x + z + I(z^2)" + bars.format("z"), data, coupling="independent")
    assert raw.loglik == pytest.approx(scaled.loglik, abs=1e-5)
    assert [problem.kind for problem in raw.problems] == [problem.kind for problem in scaled.problems]
    assert raw.predict(corrected=False).to_numpy() == pytest.approx(
        scaled.predict(corrected=False).to_numpy(), rel=1e-3
    )
    for row in (3, 7):
        assert raw.coefficients()["statistic"][row] == pytest.approx(scaled.coefficients()["statistic"][row], abs=1e-3)


@pytest.mark.parametrize("seed", range(40))
def test_newton_and_linprog_find_same_separated_rows(seed):
    rng = np.random.default_rng(seed)
    matrix = np.c_[
        np.ones(12), rng.integers(2, size=(12, 2)), rng.normal(size=12) if seed % 2 else rng.integers(2, size=12)
    ]
    signed = matrix * rng.choice([-1, 1], size=(12, 1), p=[0.25, 0.75])
    newton, linprog = signed @ find_direction_by_newton(signed), signed @ find_direction_by_linprog(signed)
    assert min(newton.min(), linprog.min()) > -1e-7
    np.testing.assert_array_equal(newton > 0.5, linprog > 0.5)
