"""Awkward inputs of structured terms and smooths, fitted with a lognormal parent so that the likelihood is exact."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import hurdlemix as hm

LEVELS = [f"r{index:02}" for index in range(16)]
LOADINGS = np.random.default_rng(1).normal(size=(16, 3))


@pytest.fixture(scope="module")
def table():
    """15 of the 16 levels at times 1 to 6 and 10, with repeated rows and a series of one row, shuffled."""
    rng = np.random.default_rng(0)
    codes, time = np.append(np.arange(14).repeat(8), 14), np.append(np.tile([1, 2, 3, 3, 4, 5, 6, 10], 14), 4)
    signal = 0.4 * LOADINGS[codes, 0] + np.sin(codes / 3) + np.sin(time / 2 + codes)
    columns = {"id": np.array(LEVELS)[codes], "time": time, "east": codes % 4 * 1.5, "north": codes // 4 * 2.0}
    return pd.DataFrame({"y": np.exp(signal + rng.normal(0, 0.4, len(codes))), **columns}).sample(
        frac=1, random_state=0
    )


def fit_amounts(terms, table, **options):
    with warnings.catch_warnings(action="error"):
        fit = hm.fit(f"y ~ {terms}", table, family="lognormal", zeros="plain", **options)
    assert fit.converged
    return fit


def get_process(fit):
    [process] = fit.parameters.structured.values()
    return process


def assert_gaussian_loglik(fit, table, correlation):
    parameters, log_y = fit.parameters, np.log(table["y"])
    noise = np.exp(2 * parameters.dispersion["Intercept"]) * np.eye(len(table))
    density = stats.multivariate_normal(cov=get_process(fit)["sd"] ** 2 * correlation + noise)
    assert fit.loglik == pytest.approx(density.logpdf(log_y - parameters.count["Intercept"]) - log_y.sum(), abs=1e-5)


def test_gaps_count_as_lags(table):
    fit = fit_amounts("ar1(time | id)", table)
    lags = np.abs(np.subtract.outer(*[table["time"].to_numpy()] * 2))
    is_same_series = np.equal.outer(*[table["id"].to_numpy(object)] * 2)
    assert_gaussian_loglik(fit, table, is_same_series * get_process(fit)["rho"] ** lags)


def test_weekly_dates_give_rho_per_week_and_range_in_days(table):
    dated = table.assign(time=pd.Timestamp("2023-12-20") + pd.to_timedelta(7 * table["time"], unit="D"))
    rho = get_process(fit_amounts("ar1(time | id)", table))["rho"]
    weekly = fit_amounts("ar1(time | id)", dated)
    assert get_process(weekly)["rho"] == pytest.approx(rho)
    assert "its step is 7 days" in " ".join(str(weekly.summary()).split())
    assert get_process(fit_amounts("ou(time | id)", dated))["range"] == pytest.approx(-7 / np.log(rho), rel=1e-2)


def test_coordinate_units_and_near_duplicates_leave_loglik_unchanged(table):
    kilometres = fit_amounts("matern(east, north)", table)
    jitter = np.random.default_rng(0).normal(0, 1e-6, len(table))
    metres = table.assign(east=5e6 + 1000 * table["east"] + jitter, north=5e6 + 1000 * table["north"])
    fit = fit_amounts("matern(east, north)", metres)
    assert fit.loglik == pytest.approx(kilometres.loglik, abs=1e-3)
    assert get_process(fit)["range"] == pytest.approx(1000 * get_process(kilometres)["range"], rel=1e-2)
    with pytest.warns(hm.FitWarning, match="far outside.*'east'.*'north'"):
        fit.predict(table)


def test_exponential_field_on_a_line_equals_ou(table):
    line = table.assign(east=table["id"].str[1:].astype(int), north=3.0)
    field, series = fit_amounts("matern(east, north, nu=0.5)", line), fit_amounts("ou(east)", line)
    assert field.loglik == pytest.approx(series.loglik, abs=1e-4)
    assert get_process(field)["range"] == pytest.approx(2 * get_process(series)["range"], rel=1e-2)


def test_singular_relatedness_fits_and_predicts_an_extra_level(table):
    matrix = pd.DataFrame(LOADINGS @ LOADINGS.T, LEVELS, LEVELS)
    fit = fit_amounts("known(id)", table, matrices={"id": matrix.iloc[::-1]})
    fitted = matrix.loc[table["id"], table["id"]].to_numpy()
    assert_gaussian_loglik(fit, table, fitted)
    parameters = fit.parameters
    noise_ratio = np.exp(2 * parameters.dispersion["Intercept"]) / get_process(fit)["sd"] ** 2
    residuals = np.log(table["y"]) - parameters.count["Intercept"]
    effect = matrix.loc["r15", table["id"]] @ np.linalg.solve(fitted + noise_ratio * np.eye(len(table)), residuals)
    mode, typical = (fit.predict({"id": ["r15"]}, scope=scope)["estimate"].item() for scope in ("mode", "typical"))
    assert np.log(mode / typical) == pytest.approx(effect, abs=1e-4)


def test_islands_have_independent_effects(table):
    adjacency = np.eye(16, k=1) * (np.arange(16) < 13)  # a path, and three islands
    adjacency += adjacency.T
    fit = fit_amounts("car(id)", table, matrices={"id": pd.DataFrame(adjacency, LEVELS, LEVELS)})
    rho, codes = get_process(fit)["rho"], table["id"].str[1:].astype(int)
    covariance = np.linalg.inv(rho * (np.diag(adjacency.sum(axis=1)) - adjacency) + (1 - rho) * np.eye(16))
    assert_gaussian_loglik(fit, table, covariance[np.ix_(codes, codes)] / covariance.diagonal().mean())
    mode, typical = (fit.predict({"id": ["r15"]}, scope=scope)["estimate"].item() for scope in ("mode", "typical"))
    assert mode == pytest.approx(typical)


def test_smooth_of_five_values_reproduces_their_means(table):
    values = table["time"] % 5
    expected = np.array([0.0, 2.0, -1.0, 3.0, 0.5])
    curved = table.assign(x=values, y=np.exp(expected[values]) * table["y"] ** 0.01)
    fit = fit_amounts("s(log(x + 1))", curved)
    assert np.log(fit.predict({"x": np.arange(5)})["estimate"].to_numpy()) == pytest.approx(expected, abs=0.02)
    assert not fit.problems


def test_smooth_of_two_values_is_a_line(table):
    binary = table.assign(x=table["time"] % 2)
    fit = fit_amounts("s(x)", binary)
    assert fit.loglik == pytest.approx(fit_amounts("x", binary).loglik)
    assert fit.test_terms()["p_value"].notna().all()
