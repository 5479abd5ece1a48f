"""Coverage of the 95% intervals of totals and of differences of means: `python studies/totals.py --count 300`."""

import argparse
import warnings

import numpy as np
import pandas as pd
from scipy import special

import hurdlemix as hm

FORMULAS = {
    "total, year fixed": "y ~ x + C(year) + (1 | site)",
    "total, year random": "y ~ x + (1 | year) + (1 | site)",
}


def check_total(formula: str, rng: np.random.Generator) -> bool:
    """Survey 30 of 40 sites 3 times in each of 8 years; the target is one year's total over all 40."""
    year, site = np.indices((8, 40)).reshape(2, -1)
    grid = pd.DataFrame({"year": year, "site": site, "x": rng.normal(size=320), "area": rng.uniform(1, 3, 320)})
    effects = rng.normal(0, [0.7, 1.0], (40, 2))[site] + rng.normal(0, 0.5, (8, 2))[year]
    grid["q"], grid["size"] = special.expit(0.5 * grid.x + effects[:, 1]), np.exp(0.3 * grid.x + effects[:, 0])
    survey = grid.loc[grid.index[site < 30].repeat(3)]
    survey["y"] = rng.gamma(2, survey["size"] / 2) * (rng.random(len(survey)) < survey.q)
    fit = hm.fit(formula, survey, family="gamma", coupling="independent")
    rows = grid[year == 0]
    total = fit.total(rows, weights="area").iloc[0]
    return bool(total.conf_low < rows.area @ (rows.q * rows["size"]) < total.conf_high)


def check_difference(rng: np.random.Generator) -> bool:
    """Compare two arms of 10 groups with a count SD of 1.5, whose means have the ratio e."""
    group = np.repeat(np.arange(20), 30)
    amounts = np.exp(rng.normal(0, 1.5, 20)[group] + group % 2 + rng.normal(0, 0.5, 600))
    y = amounts * (rng.random(600) < special.expit(rng.normal(size=20)[group]))
    table = {"y": y, "group": group, "arm": group % 2}
    fit = hm.fit("y ~ arm + (1 | group)", table, family="lognormal", coupling="independent")
    effect = fit.marginal_effects("arm", kind="mean").iloc[0]
    return bool(effect.conf_low < 0.5 * np.exp((1.5**2 + 0.5**2) / 2) * (np.e - 1) < effect.conf_high)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", hm.FitWarning)
    rng = np.random.default_rng(arguments.seed)
    print(
        f"difference, count SD 1.5: {np.mean([check_difference(rng) for _ in range(arguments.count)]):.1%}", flush=True
    )
    for name, formula in FORMULAS.items():
        print(f"{name}: {np.mean([check_total(formula, rng) for _ in range(arguments.count)]):.1%}", flush=True)


if __name__ == "__main__":
    main()
