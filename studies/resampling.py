"""The simulations behind docs/resampling.md and docs/comparing.md.

python studies/resampling.py errors      delta-method against bootstrap standard errors, on 200 groups
python studies/resampling.py coverage    how often each method's 95% interval holds the truth, on 12 groups
python studies/resampling.py ratios      how often each likelihood-ratio test rejects a true null at 5%
"""

import argparse
import warnings
from functools import partial

import numpy as np
import pandas as pd

import hurdlemix as hm
from hurdlemix.runtime.workers import map_each

FORMULA = "y ~ x + arm + (1 | g)"
FIXED = {"count": {"Intercept": 0.8, "x": 0.3, "arm": 0.3}, "occurrence": {"Intercept": 0.2, "x": 0.5, "arm": 0.4}}
SIZE = {"Intercept": np.log(2)}
TRUTH = hm.Parameters(**FIXED, dispersion=SIZE, covariance={"g": [[0.36, 0.3], [0.3, 1.0]]})
TRUE_VALUES = [*FIXED["count"].values(), *FIXED["occurrence"].values(), SIZE["Intercept"], 0.6, 1.0, 0.5]


def simulate_table(
    groups: int, size: int, seed: int, truth: hm.Parameters = TRUTH, formula: str = FORMULA, **options
) -> pd.DataFrame:
    warnings.simplefilter("ignore", hm.FitWarning)
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(groups), size)
    rows = pd.DataFrame({"g": g, "arm": g % 2, "x": rng.normal(size=len(g))})
    return rows.assign(y=hm.Model(formula, rows, **options).simulate(truth, seed=rng)[:, 0])


def summarize_fit(fit: hm.Fit) -> pd.DataFrame:
    """Every parameter, the population predictions for one row, and the marginal effects."""
    row = {"x": [0.5], "arm": [1]}
    parameters, effects = (
        fit.confint(),
        pd.concat([fit.marginal_effects(name).assign(of=name) for name in ("x", "arm")]),
    )
    kinds = ["mean", "occurrence", "positive_mean"]
    tables = [
        parameters.assign(quantity=parameters["part"] + " " + parameters["term"]),
        *(fit.predict(row, kind=kind, scope="population").assign(quantity=f"predicted {kind}") for kind in kinds),
        effects.assign(quantity="effect of " + effects["of"] + " on " + effects["kind"]),
    ]
    return pd.concat(tables).set_index("quantity")[["estimate", "std_error"]]


def refit_summaries(fit: hm.Fit, data: pd.DataFrame, seed: int) -> pd.Series:
    warnings.simplefilter("ignore", hm.FitWarning)
    return summarize_fit(fit.update(data=data.assign(y=fit.simulate(seed=seed)[:, 0])))["estimate"]


def study_errors(n: int) -> pd.DataFrame:
    data = simulate_table(200, 10, seed=0)
    fit = hm.fit(FORMULA, data)
    draws = pd.concat(map_each(partial(refit_summaries, fit, data), range(1, n + 1), title="Refits"), axis=1)
    table = summarize_fit(fit).assign(bootstrap=draws.std(axis=1))
    return table.assign(ratio=table["std_error"] / table["bootstrap"])


def check_coverage(methods: list[str], seed: int) -> pd.DataFrame:
    fit = hm.fit(FORMULA, simulate_table(12, 25, seed))
    results = {}
    for method in methods:
        for corrected in (True,) if method == "bootstrap" else (True, False):  # the bootstrap is too slow to do twice
            options = {"n": 199, "seed": seed} if method == "bootstrap" else {}
            table = fit.confint(method, corrected=corrected, **options).set_index(["part", "term"])
            results[method, "corrected" if corrected else "textbook"] = (table["conf_low"] <= TRUE_VALUES) & (
                table["conf_high"] >= TRUE_VALUES
            )
    return pd.DataFrame(results)


def study_coverage(n: int, methods: list[str]) -> pd.DataFrame:
    """A missing interval counts as a miss."""
    return (
        100
        * sum(table.astype(int) for table in map_each(partial(check_coverage, methods), range(n), title="Data sets"))
        / n
    )


def compute_p_values(seed: int) -> dict[str, float]:
    fixed = "y ~ x + arm"
    data = simulate_table(40, 15, seed, hm.Parameters(**FIXED), fixed, family="poisson")
    small = hm.fit(fixed, data, family="poisson")
    larger = {
        "nb2's dispersion": {"family": "nb2"},
        "a count intercept": {"formula": FORMULA, "occurrence": "~ x + arm"},
        "two independent intercepts": {"formula": FORMULA, "coupling": "independent"},
        "two correlated intercepts": {"formula": FORMULA},
    }
    return {name: hm.compare(small, small.update(**changes))["p_value"][1] for name, changes in larger.items()}


def study_ratios(n: int) -> pd.DataFrame:
    results = pd.DataFrame(map_each(compute_p_values, range(n), title="Data sets"))
    return pd.DataFrame({"rejected, %": 100 * (results < 0.05).mean(), "no p-value": results.isna().sum()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=["errors", "coverage", "ratios"])
    parser.add_argument("-n", type=int, default=1000, help="refits or data sets")
    parser.add_argument("--methods", nargs="+", default=["wald", "profile", "sandwich"], help="for coverage")
    arguments = parser.parse_args()
    study = {
        "errors": study_errors,
        "coverage": partial(study_coverage, methods=arguments.methods),
        "ratios": study_ratios,
    }
    print(study[arguments.study](arguments.n).round(3).to_string())
