"""Coverage of 95% intervals with structured terms and smooths, and the level of a smooth's test.

Usage: python studies/latent_coverage.py FILE [--replicate-count N] [--first SEED] [--only DESIGN ...]
It appends one line of JSON to FILE for each data set, resumes from those there, and prints their averages.
"""

import argparse
import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special

import hurdlemix as hm

COEFFICIENTS = {
    ("x", "count"): 0.3,
    ("x", "occurrence"): 0.5,
    ("Intercept", "count"): 1,
    ("Intercept", "occurrence"): 0.5,
}


def draw_amounts(rng, occurrence, amount):
    """Return gamma hurdle responses with shape 2 for the two linear predictors."""
    is_positive = rng.random(len(amount)) < special.expit(occurrence)
    return is_positive * rng.gamma(2, np.exp(amount) / 2)


def compute_matern_correlation(points, field_range):
    scaled = np.maximum(np.linalg.norm(points[:, np.newaxis] - points, axis=2) * np.sqrt(8) / field_range, 1e-12)
    return scaled * special.k1(scaled)


def compute_coverage(table, truth):
    return float(np.mean((table["conf_low"].to_numpy() <= truth) & (truth <= table["conf_high"].to_numpy())))


def evaluate_process(rng, data, correlation, term, fitted_count, part_correlation):
    """Fit the first rows, and predict the others. Both parts have the process, as independent if they are."""
    u, v = (np.linalg.cholesky(correlation + 1e-9 * np.eye(len(data))) @ rng.standard_normal((len(data), 2))).T
    v = part_correlation * u + np.sqrt(1 - part_correlation**2) * v
    data["x"] = rng.standard_normal(len(data))
    occurrence, amount = 0.5 + 0.5 * data.x + 1.2 * v, 1 + 0.3 * data.x + 0.7 * u
    data["y"] = draw_amounts(rng, occurrence, amount)
    coupling = "correlated" if part_correlation else "independent"
    fit = hm.fit(f"y ~ x + {term}", data[:fitted_count], family="gamma", coupling=coupling)
    coefficients = fit.coefficients().set_index(["term", "part"])
    new, means = data[fitted_count:], (special.expit(occurrence) * np.exp(amount)).to_numpy()[fitted_count:]
    return {
        **{" ".join(key): compute_coverage(coefficients.loc[[key]], truth) for key, truth in COEFFICIENTS.items()},
        "means": compute_coverage(fit.predict(new), means),
        "total": compute_coverage(fit.total(new), means.sum()),
        "converged": fit.converged,
    }


def run_series(rng):
    """40 series of 8 times with rho 0.7, and a forecast of the ninth."""
    data = pd.DataFrame({"time": np.arange(9).repeat(40), "id": np.tile(np.arange(40), 9)})
    correlation = np.kron(0.7 ** np.abs(np.subtract.outer(np.arange(9), np.arange(9))), np.eye(40))
    return evaluate_process(rng, data, correlation, "ar1(time | id)", 320, 0.0)


def run_field(rng):
    """60 sites of 4 rows in the unit square, with a range of 0.3, and kriging to a grid of 64 cells."""
    grid = (np.indices((8, 8)).reshape(2, -1).T + 0.5) / 8
    points = np.vstack([rng.random((60, 2)).repeat(4, axis=0), grid])
    data = pd.DataFrame(points, columns=["east", "north"])
    return evaluate_process(rng, data, compute_matern_correlation(points, 0.3), "matern(east, north)", 240, 0.6)


def run_long_range(rng):
    """100 locations with a field of range 1 in the amounts: population means, and the spatial check of true models."""
    data = pd.DataFrame(rng.random((100, 2)), columns=["east", "north"])
    factor = np.linalg.cholesky(compute_matern_correlation(data.to_numpy(), 1.0) + 1e-9 * np.eye(100))
    data["y"] = draw_amounts(rng, 1.0, 0.7 * factor @ rng.standard_normal(100))
    fit = hm.fit("y ~ 1 + matern(east, north)", data, family="gamma", occurrence="~ 1")
    plain = hm.fit("y ~ 1", data.assign(y=draw_amounts(rng, 1.0, np.zeros(100))), family="gamma")
    mean = fit.predict(data[:1], kind="positive_mean", scope="population")
    result = {"population mean": compute_coverage(mean, np.exp(0.7**2 / 2)), "converged": fit.converged}
    result["limits over 100-fold apart"] = bool(mean["conf_high"].item() > 100 * mean["conf_low"].item())
    for name, each in (("field", fit), ("no field", plain)):
        checks = each.check(coordinates=["east", "north"]).table.query("check == 'spatial'")
        result[f"spatial check rejects: {name}"] = float((checks["p_value"] < 0.05).mean())
    return result


def run_smooths(rng):
    """300 rows, with a curve in x and no effect of z in each part."""
    data = pd.DataFrame(rng.random((300, 2)), columns=["x", "z"])
    occurrence, amount = 0.5 + np.sin(2 * np.pi * data.x.to_numpy()), 1.5 * np.exp(-20 * (data.x.to_numpy() - 0.4) ** 2)
    fit = hm.fit("y ~ s(x) + s(z)", data.assign(y=draw_amounts(rng, occurrence, amount)), family="gamma")
    p_values = fit.test_terms().query("term == 's(z)'").set_index("part")["p_value"]
    return {
        "occurrence curve": compute_coverage(fit.predict(kind="occurrence"), special.expit(occurrence)),
        "amount curve": compute_coverage(fit.predict(kind="positive_mean"), np.exp(amount)),
        **{f"null rejected: {part}": bool(p_value < 0.05) for part, p_value in p_values.items()},
        "converged": fit.converged,
    }


DESIGNS = {"series": run_series, "field": run_field, "long_range": run_long_range, "smooths": run_smooths}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--replicate-count", type=int, default=300)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--only", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", hm.FitWarning)
    arguments.file.touch()
    records = [json.loads(line) for line in arguments.file.read_text().splitlines()]
    finished = {(record["design"], record["seed"]) for record in records}
    for seed in range(arguments.first, arguments.first + arguments.replicate_count):
        for design in (name for name in arguments.only if (name, seed) not in finished):
            records.append({"design": design, "seed": seed, **DESIGNS[design](np.random.default_rng(seed))})
            with arguments.file.open("a") as file:
                print(json.dumps(records[-1]), file=file)
    for design, table in pd.DataFrame(records).groupby("design"):
        results = table.drop(columns=["design", "seed"]).dropna(axis=1).astype(float)
        print(f"\n{design}: {len(results)} data sets\n{(100 * results.agg(['mean', 'sem']).T).round(1)}")


if __name__ == "__main__":
    main()
