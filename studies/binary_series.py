"""Compares expectation propagation and Laplace's approximation with the exact likelihood of binary AR(1) series.

    python studies/binary_series.py [--datasets 8] [--series 300] [--length 12] [--sd 2]

The exact likelihood is a forward filter on a grid of the latent value. Each row is a mean over the data sets.
"""

import argparse

import numpy as np
import pandas as pd
from scipy import optimize, special

import hurdlemix as hm

RHO, SLOPE = 0.7, 0.5
GRID = np.linspace(-6, 6, 61)


def simulate_series(rng, series_count, length, sd):
    """Return the covariate and the response, each of shape (length, series_count)."""
    values, x = rng.normal(size=(2, length, series_count))
    for time in range(1, length):
        values[time] = RHO * values[time - 1] + np.sqrt(1 - RHO**2) * values[time]
    return x, rng.logistic(size=x.shape) < SLOPE * x + sd * values


def compute_exact_loglik(parameters, x, y):
    intercept, slope, sd, rho = parameters
    transition = special.softmax(-np.square(GRID - rho * GRID[:, None]) / (2 * (1 - rho**2)), axis=1)
    masses, loglik = special.softmax(-np.square(GRID) / 2), 0.0
    for covariate, sign in zip(x, 2 * y - 1, strict=True):
        masses = masses * special.expit(sign[:, None] * (intercept + slope * covariate[:, None] + sd * GRID))
        totals = masses.sum(axis=1, keepdims=True)
        masses, loglik = (masses / totals) @ transition, loglik + np.log(totals).sum()
    return loglik


def fit_approximately(x, y, integration):
    time, series = np.indices(x.shape)
    table = pd.DataFrame({"y": y.ravel() * 1, "x": x.ravel(), "time": time.ravel(), "id": series.ravel(), "trials": 1})
    options = {"family": "binomial", "trials": "trials", "zeros": "plain", "integration": integration}
    fit = hm.fit("y ~ x + ar1(time | id)", table, **options)
    values = fit.estimate.values.structured["ar1(time | id)"]
    return np.array([*fit.params, abs(values.loadings.item()), values.parameters.item()]), fit.loglik


def compare_methods(x, y):
    """Yield each method's estimates, and the error of its log-likelihood at them."""
    fits = {"Laplace": fit_approximately(x, y, "laplace"), "expectation propagation": fit_approximately(x, y, "auto")}
    exact = optimize.minimize(
        lambda parameters: -compute_exact_loglik(parameters, x, y),
        fits["expectation propagation"][0],
        bounds=[(None, None)] * 3 + [(-0.95, 0.95)],
    )
    for method, (estimates, loglik) in {"exact": (exact.x, -exact.fun), **fits}.items():
        error = abs(loglik - compute_exact_loglik(estimates, x, y))
        yield {"method": method, "sd": estimates[2], "rho": estimates[3], "slope": estimates[1], "loglik error": error}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"datasets": 8, "series": 300, "length": 12, "sd": 2.0, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    args = parser.parse_args()
    rng = np.random.default_rng(args.seed)
    datasets = (simulate_series(rng, args.series, args.length, args.sd) for _ in range(args.datasets))
    means = pd.DataFrame(row for x, y in datasets for row in compare_methods(x, y)).groupby("method", sort=False).mean()
    print(means.assign(**{"sd / exact": means["sd"] / means["sd"]["exact"]}).round(3).to_string())


if __name__ == "__main__":
    main()
