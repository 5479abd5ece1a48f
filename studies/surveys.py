"""Coverage of 95% intervals with few clusters, and in a stratified two-stage sample with informative weights."""

import argparse
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import special

import hurdlemix as hm

CLUSTER_COUNT = 15
STRATUM_COUNT, PSU_COUNT, UNIT_COUNT = 5, 2000, 60  # of the population; PSUs in each stratum, units in each PSU
SAMPLED_PSU_COUNT, SAMPLED_UNIT_COUNT = 8, 15
POPULATION_SEED = 0
FORMULA = "y ~ arm + x"

Intervals = dict[str, tuple[float, float, float]]  # by quantity: the truth, then the limits


def simulate_amounts(rng: np.random.Generator, table: pd.DataFrame, effects: np.ndarray) -> np.ndarray:
    """Return gamma hurdle responses, given each row's effects on the two parts: (2, row_count)."""
    occurrence = special.ndtr(0.3 + 0.3 * table["arm"] + 0.3 * table["x"] + effects[0])
    mean = np.exp(1 + 0.4 * table["arm"] + 0.3 * table["x"] + effects[1])
    return (rng.random(len(table)) < occurrence) * rng.gamma(2, mean / 2)


def collect_intervals(fit: hm.Fit, table: pd.DataFrame, truth: pd.Series, corrected: bool) -> Intervals:
    """Return the slopes' intervals, and those of the effect of arm on the mean of the rows of `table`."""
    coefficients = fit.coefficients(corrected=corrected).set_index(fit.params.index)
    intervals = {
        name: (truth[name], *coefficients.loc[name, ["conf_low", "conf_high"]])
        for name in truth.index
        if not name.endswith("Intercept")
    }
    means = []
    for arm in (0, 1):
        count, occurrence = (
            truth[f"{part}:Intercept"] + truth[f"{part}:arm"] * arm + truth[f"{part}:x"] * table["x"]
            for part in ("count", "occurrence")
        )
        means.append(np.average(special.ndtr(occurrence) * np.exp(count), weights=table.get("w")))
    effect = fit.marginal_effects("arm", corrected=corrected).query("kind == 'mean'").iloc[0]
    return intervals | {"effect of arm on the mean": (means[1] - means[0], effect["conf_low"], effect["conf_high"])}


def make_cluster_trial(has_random_effects: bool) -> Callable[[np.random.Generator], dict[str, Intervals]]:
    """Return a trial of 6 treated and 9 control clusters of 10 to 60 rows, whose random slopes every model omits."""
    sd, slope_sd = 0.4, 0.1
    names = [f"{part}:{term}" for part in ("count", "occurrence") for term in ("Intercept", "arm", "x")]

    def run_trial(rng: np.random.Generator) -> dict[str, Intervals]:
        g = np.repeat(np.arange(CLUSTER_COUNT), rng.integers(10, 61, CLUSTER_COUNT))
        table = pd.DataFrame({"g": g, "arm": (g < 6) * 1, "x": rng.choice([-1.0, 1.0], len(g))})
        intercepts, slopes = rng.normal(size=(2, 2, CLUSTER_COUNT))[..., g]
        table["y"] = simulate_amounts(rng, table, sd * intercepts + slope_sd * slopes * table["x"].to_numpy())
        variance = sd**2 + slope_sd**2  # the same in every row, so the marginal model has these coefficients
        truth = pd.Series([1 + variance / 2, 0.4, 0.3, *np.full(3, 0.3 / np.sqrt(1 + variance))], names)
        options = {"family": "gamma", "link": "probit"}
        if has_random_effects:
            fit = hm.fit(FORMULA + " + (1 | g)", table, coupling="independent", robust=True, **options)
        else:
            fit = hm.fit(FORMULA, table, cluster="g", **options)
        results = {
            "default": collect_intervals(fit, table, truth, corrected=True),
            "corrected=False": collect_intervals(fit, table, truth, corrected=False),
        }
        for intervals in results.values() if has_random_effects else ():
            for name in ("occurrence:arm", "occurrence:x"):  # given the intercept, only the slope attenuates them
                intervals[name] = (0.3 / np.sqrt(1 + slope_sd**2), *intervals[name][1:])
        return results

    return run_trial


def make_survey() -> Callable[[np.random.Generator], dict[str, Intervals]]:
    """Return a survey that oversamples PSUs with large effects and units with large responses.

    The truth is the fit to the whole population.
    """
    rng = np.random.default_rng(POPULATION_SEED)
    psu = np.repeat(np.arange(STRATUM_COUNT * PSU_COUNT), UNIT_COUNT)
    population = pd.DataFrame({"stratum": psu // PSU_COUNT, "arm": psu % 2, "x": rng.normal(size=len(psu))})
    effects = 0.3 * rng.normal(size=(2, STRATUM_COUNT * PSU_COUNT))
    population["y"] = simulate_amounts(rng, population, effects[:, psu] + 0.1 * (psu // PSU_COUNT - 2))
    truth = hm.fit(FORMULA, population, family="gamma", link="probit").params.drop("dispersion:Intercept")
    psu_sizes = np.exp(2 * effects.sum(axis=0) * (population["arm"][::UNIT_COUNT].to_numpy() - 0.5))
    psu_sizes = psu_sizes.reshape(STRATUM_COUNT, -1) / psu_sizes.reshape(STRATUM_COUNT, -1).sum(axis=1, keepdims=True)
    unit_sizes = np.where((population["y"] > 2) & (population["x"] > 0), 2.5, 1).reshape(-1, UNIT_COUNT)

    def run_survey(rng: np.random.Generator) -> dict[str, Intervals]:
        draws = [rng.choice(PSU_COUNT, SAMPLED_PSU_COUNT, p=sizes) for sizes in psu_sizes]
        sampled = (np.array(draws) + PSU_COUNT * np.arange(STRATUM_COUNT)[:, np.newaxis]).ravel()
        rates = SAMPLED_UNIT_COUNT * unit_sizes[sampled] / unit_sizes[sampled].sum(axis=1, keepdims=True)
        draw_indices, units = np.nonzero(rng.random(rates.shape) < rates)
        weights = 1 / (SAMPLED_PSU_COUNT * psu_sizes.ravel()[sampled[draw_indices]] * rates[draw_indices, units])
        table = population.take(sampled[draw_indices] * UNIT_COUNT + units)
        table = table.assign(w=weights, psu=draw_indices % SAMPLED_PSU_COUNT)
        options = {"family": "gamma", "link": "probit", "cluster": "psu", "strata": "stratum"}
        fit = hm.fit(FORMULA, table, sampling_weights="w", **options)
        return {
            "default": collect_intervals(fit, table, truth, corrected=True),
            "no weights": collect_intervals(hm.fit(FORMULA, table, **options), table.drop(columns="w"), truth, True),
        }

    return run_survey


def main() -> None:
    designs = {
        "clusters": lambda: make_cluster_trial(has_random_effects=False),
        "mixed": lambda: make_cluster_trial(has_random_effects=True),
        "survey": make_survey,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("design", choices=designs)
    parser.add_argument("--count", type=int, default=1000, help="the number of data sets")
    parser.add_argument("--seed", type=int, default=2027)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", hm.FitWarning)
    run, records = designs[arguments.design](), []
    for rng in np.random.default_rng(arguments.seed).spawn(arguments.count):
        for method, intervals in run(rng).items():
            records += [
                (name, method, 100.0 * (low <= truth <= high)) for name, (truth, low, high) in intervals.items()
            ]
    table = pd.DataFrame(records, columns=["quantity", "method", "coverage"])
    print(table.pivot_table("coverage", "quantity", "method", sort=False).round(1))


if __name__ == "__main__":
    main()
