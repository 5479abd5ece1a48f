"""Bias of the default integration and of Laplace's approximation, with people crossed with items.

python studies/crossed.py [--sets 100] [--workers 2]
"""

import argparse
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd

import hurdlemix as hm
from hurdlemix.runtime.threads import limit_threads

FORMULA = "y ~ x + (1 | person) + (1 | item)"
PERSON_COUNT, ROWS_PER_PERSON, ITEM_COUNT = 2000, 4, 40
TRUTH = hm.Parameters(
    count={"Intercept": 0.8, "x": 0.3},
    occurrence={"Intercept": -0.2, "x": 0.5},
    dispersion={"Intercept": 0.7},
    covariance={"person": [[0.36, 0.6], [0.6, 4.0]], "item": [[0.09, 0.075], [0.075, 0.25]]},
)


def compute_estimands(values):
    person, item = (np.asarray(values.covariance[name]) for name in ("person", "item"))
    count_sd, occurrence_sd = np.sqrt(np.diag(person))
    return {
        "occurrence SD of people": occurrence_sd,
        "count SD of people": count_sd,
        "their correlation": person[0, 1] / (count_sd * occurrence_sd),
        "occurrence SD of items": item[1, 1] ** 0.5,
        "occurrence slope": values.occurrence["x"],
    }


def run_replicate(seed):
    rng = np.random.default_rng(seed)
    items = np.concatenate([rng.choice(ITEM_COUNT, ROWS_PER_PERSON, replace=False) for _ in range(PERSON_COUNT)])
    data = pd.DataFrame(
        {"person": np.arange(PERSON_COUNT).repeat(ROWS_PER_PERSON), "item": items, "x": rng.normal(size=len(items))}
    )
    data["y"] = hm.Model(FORMULA, data).simulate(TRUTH, seed=rng)[:, 0]
    with warnings.catch_warnings(), limit_threads(1):
        warnings.simplefilter("ignore", hm.FitWarning)
        fits = {method: hm.fit(FORMULA, data, integration=method) for method in ("auto", "laplace")}
    return [
        {"integration": name, "converged": fit.converged, **compute_estimands(fit.parameters)}
        for name, fit in fits.items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=100)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    with ProcessPoolExecutor(args.workers) as pool:
        results = pd.DataFrame([row for rows in pool.map(run_replicate, range(args.sets)) for row in rows])
    by_method = results.groupby("integration")
    print("converged:", by_method["converged"].sum().to_dict(), "of", args.sets)
    print("| quantity | truth | default | Laplace |\n|---|---|---|---|")
    for name, truth in compute_estimands(TRUTH).items():
        cells = (f"{estimates[name].mean():.3f} ± {estimates[name].sem():.3f}" for _, estimates in by_method)
        print(f"| {name} | {truth:g} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
