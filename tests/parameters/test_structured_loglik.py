"""With a lognormal parent, the log-likelihood of every term has a closed form."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import hurdlemix as hm


def compute_matern(table, nu, distance_range):
    points = table[["east", "north"]].to_numpy()
    x = np.maximum(np.linalg.norm(points[:, None] - points, axis=2) * np.sqrt(8 * nu) / distance_range, 1e-14)
    return 2 ** (1 - nu) / special.gamma(nu) * x**nu * special.kv(nu, x)


def compute_lags(table, column):
    return np.abs(table[column].to_numpy()[:, None] - table[column].to_numpy())


def compute_correlation(term, table, matrices):
    """Return the rows' covariance at unit SD, with rho = 0.6 and range = 30 (3 for ou)."""
    g, autocorrelation = table["g"].to_numpy(), 0.6 ** compute_lags(table, "time")
    same_series, adjacency = g[:, None] == g, matrices["car"].to_numpy()
    leroux = np.linalg.inv(0.6 * (np.diag(adjacency.sum(axis=0)) - adjacency) + 0.4 * np.eye(12))
    return {
        "ar1(time | g)": lambda: autocorrelation * same_series,
        "ar1(time)": lambda: autocorrelation,
        "ar1(time | g, by=x)": lambda: autocorrelation * same_series * np.outer(table["x"], table["x"]),
        "ou(when | g)": lambda: np.exp(-compute_lags(table, "when") / 3) * same_series,
        "matern(east, north)": lambda: compute_matern(table, 1, 30),
        "matern(east, north, nu=0.5)": lambda: compute_matern(table, 0.5, 30),
        "matern(east, north, nu=2.5)": lambda: compute_matern(table, 2.5, 30),
        "matern(east, north | block, nu=1.5)": lambda: (
            compute_matern(table, 1.5, 30) * (compute_lags(table, "block") == 0)
        ),
        "matern(east, north | ar1(time))": lambda: compute_matern(table, 1, 30) * autocorrelation,
        "known(g)": lambda: matrices["known"].to_numpy()[g][:, g],
        "car(g)": lambda: leroux[g][:, g] / leroux.diagonal().mean(),
    }[term]()


def evaluate_loglik(formula, table, structured, **options):
    parameters = hm.Parameters(
        count={"Intercept": 0.7, "x": 0.3},
        dispersion={"Intercept": np.log(0.5)},
        covariance={"block": [[0.09]]} if "(1 | block)" in formula else {},
        structured=structured,
    )
    return hm.Model(formula, table, family="lognormal", zeros="plain", **options).loglik(parameters)


def compute_gaussian_loglik(table, covariance):
    logs = np.log(table["size"])
    return (
        stats.multivariate_normal(0.7 + 0.3 * table["x"], covariance + 0.25 * np.eye(len(table))).logpdf(logs)
        - logs.sum()
    )


@pytest.mark.parametrize("integration", ["auto", "laplace"])
@pytest.mark.parametrize(
    ("term", "parameters"),
    [
        ("ar1(time | g)", {"rho": 0.6}),
        ("ar1(time)", {"rho": 0.6}),
        ("ar1(time | g, by=x)", {"rho": 0.6}),
        ("ou(when | g)", {"range": 3}),
        ("matern(east, north)", {"range": 30}),
        ("matern(east, north, nu=0.5)", {"range": 30}),
        ("matern(east, north, nu=2.5)", {"range": 30}),
        ("matern(east, north | block, nu=1.5)", {"range": 30}),
        ("matern(east, north | ar1(time))", {"range": 30, "rho": 0.6}),
        ("known(g)", {}),
        ("car(g)", {"rho": 0.6}),
    ],
)
def test_lognormal_loglik_equals_closed_form_beside_a_bar(panel, matrices, term, parameters, integration):
    options = {"matrices": {"g": matrices[term[:-3]]}} if term[:-3] in matrices else {}
    formula, structured = f"size ~ x + {term} + (1 | block)", {term: {"sd": 0.8} | parameters}
    covariance = 0.64 * compute_correlation(term, panel, matrices) + 0.09 * (compute_lags(panel, "block") == 0)
    loglik = evaluate_loglik(formula, panel, structured, integration=integration, **options)
    assert loglik == pytest.approx(compute_gaussian_loglik(panel, covariance), abs=1e-5)


def test_loglik_of_many_locations_approaches_closed_form(panel):
    rng = np.random.default_rng(0)
    table = panel.sample(520, replace=True, random_state=0).assign(
        east=rng.uniform(0, 100, 520), north=rng.uniform(0, 100, 520)
    )
    covariance = 0.64 * compute_matern(table, 1, 30)
    table["size"] = np.exp(
        0.7 + 0.3 * table["x"] + np.linalg.cholesky(covariance + 0.25 * np.eye(520)) @ rng.normal(size=520)
    )
    loglik = evaluate_loglik("size ~ x + matern(east, north)", table, {"matern(east, north)": {"sd": 0.8, "range": 30}})
    assert loglik == pytest.approx(compute_gaussian_loglik(table, covariance), abs=0.15)


def test_loglik_by_group_is_refused(panel):
    model = hm.Model(
        "size ~ 1 + known(g)", panel, family="lognormal", zeros="plain", matrices={"g": pd.DataFrame(np.eye(12))}
    )
    parameters = hm.Parameters({"Intercept": 0}, dispersion={"Intercept": 0}, structured={"known(g)": {"sd": 1}})
    with pytest.raises(hm.DataError, match="independent groups"):
        model.loglik(parameters, by_group=True)
