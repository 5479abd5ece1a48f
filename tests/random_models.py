"""Seeded random models, each with a table that is simulated without hurdlemix."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

MAX_COUNT = 10_000_000
FAMILIES = ["poisson", "nb2", "nb1", "geometric", "genpois", "binomial", "betabinomial", "gamma", "lognormal", "beta"]
FIXED_TERMS = [
    "x + arm",
    "x * arm",
    "scale(x) + C(arm, contr.sum)",
    "poly(x, 2) + flag",
    "bs(x, df=4)",
    "x + offset(log(days))",
]
RANDOM_TERMS = [
    "",
    " + (1 | person)",
    " + (1 + x | person)",
    " + (1 | school/person)",
    " + (1 | person) + (1 | item)",
]


@dataclass(frozen=True)
class RandomModel:
    right_side: str
    options: dict
    table: pd.DataFrame


def simulate_model(seed):
    """Consecutive seeds cycle through `RANDOM_TERMS`; everything else is drawn at random."""
    rng = np.random.default_rng(seed)
    family, random_terms = str(rng.choice(FAMILIES, p=[0.2, 0.17, *[0.63 / 8] * 8])), RANDOM_TERMS[seed % 5]
    is_continuous = family in ("gamma", "lognormal", "beta")
    zeros = str(rng.choice(["hurdle", "truncated"] if is_continuous else ["hurdle", "inflated", "plain", "truncated"]))
    options = {"family": family, "zeros": zeros}
    if zeros in ("hurdle", "inflated"):
        options["link"] = str(rng.choice(["logit", "probit", "cloglog"]))
        if random_terms == RANDOM_TERMS[1] and rng.random() < 0.25:
            options["classes"] = 2
        elif random_terms == RANDOM_TERMS[1] or (random_terms and rng.random() < 0.3):
            options["coupling"] = str(rng.choice(["correlated", "independent", "shared"]))
        else:
            options["occurrence"] = "~ x"
    if family in ("nb2", "gamma") and rng.random() < 0.3:
        options["dispersion"] = "~ arm"
    if rng.random() < 0.25:
        options["weights"] = "w"
    if "binomial" in family:
        options["trials"] = "trials"
    table = _simulate_table(rng, family, zeros, random_terms)
    return RandomModel(f"~ {rng.choice(FIXED_TERMS)}{random_terms}", options, table)


def _simulate_table(rng, family, zeros, random_terms):
    row_count = 240
    person, item, x = np.arange(row_count) // 10, rng.integers(8, size=row_count), rng.normal(size=row_count).round(3)
    effects = {
        "person": rng.normal(0, 0.5, 24)[person],
        "school": rng.normal(0, 0.5, 8)[person // 3],
        "item": rng.normal(0, 0.4, 8)[item],
        "+ x |": rng.normal(0, 0.3, 24)[person] * x,
    }
    predictor = 0.3 * x + sum(values for term, values in effects.items() if term in random_terms)
    trials = rng.integers(8, 20, row_count)
    if "binomial" in family or family == "beta":
        mean = special.expit(predictor)
        y = mean if family == "binomial" else rng.beta(10 * mean, 10 * (1 - mean)).round(6).clip(1e-6, 1 - 1e-6)
        y = y if family == "beta" else rng.binomial(trials, y)
    else:
        mean = np.exp(predictor) * (1 if family == "poisson" else rng.gamma(4, 0.25, row_count))
        mean *= rng.choice([4, 100, 0.99 * MAX_COUNT / mean.max()])
        y = mean.round(4) if family in ("gamma", "lognormal") else rng.poisson(mean)
    if zeros == "truncated":
        y = np.where(y > 0, y, 1)
    elif zeros != "plain":
        y = y * (rng.logistic(size=row_count) < 0.8 + predictor + rng.normal(0, 0.8, 24)[person])
    columns = {
        "y": np.where(rng.random(row_count) < rng.choice([0, 0.1]), np.nan, y),
        "x": np.where(rng.random(row_count) < rng.choice([0, 0.03]), np.nan, x),
        "arm": rng.choice(["control", "high", "low"], row_count),
        "flag": rng.random(row_count) < 0.5,
        "days": rng.integers(10, 12, row_count),
        "w": rng.integers(1, 3, row_count),
    }
    groups = {"person": [f"p{index}" for index in person], "school": person // 3, "item": item}
    return pd.DataFrame(columns | groups | {"trials": trials})
