"""Rejection rates, coverage and power of the default inference on random designs.

    python studies/coverage.py designs RECORDS.jsonl [--design-count 40] [--replicate-count 400] [--seed 0]
    python studies/coverage.py shapes RECORDS.jsonl    # as designs, for tweedie, gengamma, zoib and the Poisson link
    python studies/coverage.py tail RECORDS.jsonl [--replicate-count 20000] [--seed 0]
    python studies/coverage.py report RECORDS.jsonl

A run appends one record for each batch of data sets, cycling over the designs, and skips those that the file already
holds. `--shard 0 2` and `--shard 1 2` divide a run between processes. The data are drawn with NumPy and SciPy alone.
Every data set counts, whatever its problems, unless it is refused or its predictors are collinear on the positive rows.
An interval that is NaN is a miss, unless its estimate is NaN too.

Random intercepts alone are correlated between the parts; with a second factor or a slope the parts are independent.
Each design has a null predictor `x0` and a predictor `x1` with an effect, both normal or both two-level. Power is that
of the joint test of `x1`, which has the distribution of `x0`, so `x0` gives the uncorrected test's true critical value.
The means are the population's at `x0` = 0 and `x1` = 1, its difference from `x1` = -1, and a row's in a random group.
"""

import argparse
import json
import time
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats

import hurdlemix as hm

BATCH_SIZE, TAIL_BATCH_SIZE = 25, 250
STRUCTURES = ("intercepts", "none", "intercepts", "nested", "intercepts", "crossed", "slopes")
FAMILIES = ("nb2", "lognormal", "poisson", "beta", "gamma", "binomial", "nb1", "inflated", "nb2", "poisson", "gamma")
SHAPE_MODELS = (  # family, zeros, link, and the true shape
    ("tweedie", "plain", "logit", 1.5),
    ("gengamma", "hurdle", "logit", 0.5),
    ("zoib", "hurdle", "logit", -1.5),
    ("gamma", "hurdle", "poisson", 0.0),
)
RANDOM_TERMS = {
    "none": "",
    "intercepts": " + (1 | g)",
    "nested": " + (1 | g/h)",
    "crossed": " + (1 | g) + (1 | h)",
    "slopes": " + (1 + x0 | g)",
}
TRIAL_COUNT = 12
DesignTable = dict[str, np.ndarray]


@dataclass(frozen=True)
class StudyDesign:
    """The sizes and parameters from which data sets are drawn."""

    structure: str
    family: str
    zeros: str
    group_sizes: tuple[int, ...]
    count_sd: float
    occurrence_sd: float
    second_sd: float  # of the second factor or the slope, in the count part
    zero_fraction: float
    between_fraction: float  # of the predictors' variance
    effect: float
    is_two_level: bool = True
    link: str = "logit"
    shape: float = 0.0


def draw_design(index: int, seed: int) -> StudyDesign:
    rng = np.random.default_rng([seed, index])
    structure, family, zeros = STRUCTURES[index % len(STRUCTURES)], FAMILIES[index % len(FAMILIES)], "hurdle"
    if family == "inflated":
        family, zeros = ("poisson", "nb2")[index % 2], "inflated"
    zero_fraction = rng.uniform(0.1, 0.9)
    if structure == "none":
        sizes = np.full(2, round(np.exp(rng.uniform(np.log(8), np.log(50)))))
        zero_fraction = min(zero_fraction, 1 - 5 / sizes[0])  # 3 coefficients and a dispersion need 10 positive rows
    else:
        group_count = round(np.exp(rng.uniform(np.log(5), np.log(200))))
        exponents = np.append([1, 0], rng.random(group_count - 2) ** 4)
        relative_sizes = rng.choice([1.0, 3.0, 10.0, 100.0]) ** exponents
        row_count = max(group_count * rng.uniform(3, 6), rng.uniform(40, 100) / (1 - zero_fraction))
        sizes = np.round(relative_sizes * max(row_count / relative_sizes.sum(), 1))
    count_sd, occurrence_sd, second_sd = (
        rng.uniform(0, 2, 3) * (rng.random(3) > 0.15) * (structure != "none")
    ).tolist()
    second_sd *= 0.5 * (structure != "intercepts")
    between_fraction = float(rng.choice([0, rng.random(), 0.95, 1])) * (structure not in ("none", "slopes"))
    variance = 1 / (sizes.sum() * (1 - zero_fraction)) + between_fraction**4 * count_sd**2 / len(sizes)
    return StudyDesign(
        structure,
        family,
        zeros,
        tuple(map(int, sizes)),
        count_sd,
        occurrence_sd,
        second_sd,
        zero_fraction,
        between_fraction,
        effect=float(2 * np.sqrt(variance)),
        is_two_level=structure == "none" or bool(rng.integers(2)),
    )


def draw_shape_design(index: int, seed: int) -> StudyDesign:
    """Return a design with random intercepts for an even `index`, and with no groups for an odd one."""
    family, zeros, link, shape = SHAPE_MODELS[index // 2 % len(SHAPE_MODELS)]
    design = draw_design(index // 2 * len(STRUCTURES) + index % 2, seed)
    return replace(design, family=family, zeros=zeros, link=link, shape=shape)


TAIL_DESIGNS = (
    StudyDesign("none", "nb2", "hurdle", (10, 10), 0, 0, 0, 0.4, 0, 0),
    StudyDesign("intercepts", "poisson", "hurdle", (100, 100, *[4] * 10), 0.5, 1, 0, 0.4, 0, 0),
)


def draw_predictor(design: StudyDesign, groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a predictor of unit variance, shape (row_count,). Two levels are allocated in equal numbers."""
    between, within = (
        rng.permutation(np.resize([-1.0, 1.0], size)) if design.is_two_level else rng.normal(size=size)
        for size in (len(design.group_sizes), len(groups))
    )
    return np.sqrt(design.between_fraction) * between[groups] + np.sqrt(1 - design.between_fraction) * within


def draw_table(design: StudyDesign, rng: np.random.Generator) -> DesignTable:
    """Return the data, and each row's true random effects."""
    group_count = len(design.group_sizes)
    g = np.repeat(np.arange(group_count), design.group_sizes)
    row_count = len(g)
    x0, x1 = (draw_predictor(design, g, rng) for _ in range(2))
    h = rng.integers(3 if design.structure == "nested" else 8, size=row_count)
    second = {
        "nested": rng.normal(size=(group_count, 8))[g, h],
        "crossed": rng.normal(size=8)[h],
        "slopes": rng.normal(size=group_count)[g] * x0,
    }.get(design.structure, 0)
    first, other = rng.normal(size=(2, group_count))[:, g]
    count_effects, occurrence_effects = combine_effects(design, first, other)
    count_effects = count_effects + design.second_sd * second
    count, probability = compute_predictors(design, x1, count_effects, occurrence_effects)
    y = draw_parent(design, count, rng) * (rng.random(row_count) < probability)
    table = {"y": y, "g": g, "h": h, "x0": x0, "x1": x1, "trials": np.full(row_count, TRIAL_COUNT)}
    return table | {"count_effect": count_effects, "occurrence_effect": occurrence_effects}


def combine_effects(design: StudyDesign, first: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the count and occurrence intercepts, given independent standard normal variables."""
    correlation = 0.5 * (design.structure == "intercepts")
    return design.count_sd * first, design.occurrence_sd * (correlation * first + np.sqrt(1 - correlation**2) * other)


def compute_predictors(design: StudyDesign, x1: Any, count_effects: Any, occurrence_effects: Any) -> tuple[Any, Any]:
    """Return the parent's predictor, less its intercept, and the probability of a draw from the parent."""
    count = count_effects + design.effect * x1
    intercept = special.logit(1 - design.zero_fraction) * np.sqrt(1 + 0.35 * design.occurrence_sd**2)
    occurrence = intercept + occurrence_effects + design.effect * x1
    if design.link == "poisson":
        probability = -np.expm1(-np.exp(occurrence))
        return count + occurrence - np.log(probability), probability
    return count, 1.0 if design.zeros == "plain" else special.expit(occurrence)


def compute_mean(design: StudyDesign, x1: Any, count_effects: Any, occurrence_effects: Any) -> Any:
    """Return E[Y] given the random effects. The constants are those of `draw_parent`."""
    predictor, probability = compute_predictors(design, x1, count_effects, occurrence_effects)
    mean, fraction = np.exp(1.5 + predictor), special.expit(predictor - 0.3)
    if design.family == "gengamma":
        power, gamma_shape = 0.7 / design.shape, design.shape**-2
        return probability * mean * special.poch(gamma_shape, power) / gamma_shape**power
    if design.family in ("beta", "zoib"):
        return probability * (fraction + (design.family == "zoib") * special.expit(design.shape) * (1 - fraction))
    log_zero_probability = {
        "poisson": -mean,
        "nb2": -2 * np.log1p(mean / 2),
        "nb1": mean / 1.5 * np.log(0.4),
        "binomial": TRIAL_COUNT * special.log_expit(0.3 - predictor),
    }.get(design.family, -np.inf)
    mean = {"lognormal": mean * np.exp(0.8**2 / 2), "binomial": TRIAL_COUNT * fraction}.get(design.family, mean)
    return probability * mean / (-np.expm1(log_zero_probability) if design.zeros == "hurdle" else 1)


@cache
def compute_population_mean(design: StudyDesign, x1: float) -> float:
    nodes, weights = special.roots_hermitenorm(40)
    first, other, second = np.meshgrid(nodes, nodes, nodes * (design.structure in ("nested", "crossed")), sparse=True)
    count_effects, occurrence_effects = combine_effects(design, first, other)
    means = compute_mean(design, x1, count_effects + design.second_sd * second, occurrence_effects)
    weights /= weights.sum()
    return float(np.broadcast_to(means, (40, 40, 40)) @ weights @ weights @ weights)


def draw_parent(design: StudyDesign, predictor: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    mean, fraction = np.exp(1.5 + predictor), special.expit(predictor - 0.3)
    if design.family == "lognormal":
        return mean * rng.lognormal(0, 0.8, len(mean))
    if design.family == "gamma":
        return mean * rng.gamma(1.5, 1 / 1.5, len(mean))
    if design.family == "gengamma":  # sigma = 0.7
        return mean * rng.gamma(design.shape**-2, design.shape**2, len(mean)) ** (0.7 / design.shape)
    if design.family == "tweedie":  # a Poisson sum of gamma variables, with `zero_fraction` zeros at a predictor of 0
        rate = -np.log(design.zero_fraction) * np.exp((2 - design.shape) * predictor)
        gamma_shape = (2 - design.shape) / (design.shape - 1)
        return rng.gamma(gamma_shape * rng.poisson(rate), mean / rate / gamma_shape)
    if design.family in ("beta", "zoib"):
        y = rng.beta(12 * fraction, 12 * (1 - fraction)).clip(1e-25, 1 - 1e-15)
        return y if design.family == "beta" else np.maximum(y, rng.random(len(y)) < special.expit(design.shape))
    parent, parameters = {
        "poisson": (stats.poisson, [mean]),
        "nb2": (stats.nbinom, [2, 2 / (2 + mean)]),
        "nb1": (stats.nbinom, [mean / 1.5, 0.4]),
        "binomial": (stats.binom, [TRIAL_COUNT, fraction]),
    }[design.family]
    if design.zeros == "inflated":
        return parent.rvs(*parameters, random_state=rng)
    return np.maximum(parent.ppf(rng.uniform(parent.pmf(0, *parameters), 1), *parameters), 1)


def list_rows(table: pd.DataFrame) -> list[dict[str, Any]]:
    return [dict(zip(table, row, strict=True)) for row in table.to_numpy()]


def check_means(design: StudyDesign, table: DesignTable, fit: hm.Fit, row_index: int) -> dict[str, float]:
    """Return 1 or 0 for the coverage of each mean. `row_index` selects the fitted row."""
    new_row = {name: table[name][[row_index]] for name in ("g", "h", "trials")} | {"x0": [0.0], "x1": [1.0]}
    mean = compute_population_mean(design, 1.0)
    checks = {
        "prediction": (fit.predict(new_row, scope="population"), mean),
        "difference": (
            fit.marginal_means(at={"x1": [-1.0, 1.0]}, data=new_row, pairwise=True),
            mean - compute_population_mean(design, -1.0),
        ),
    }
    if design.structure != "none":
        fitted_row = {name: column[[row_index]] for name, column in table.items()}
        expected = compute_mean(design, *(fitted_row[name] for name in ("x1", "count_effect", "occurrence_effect")))
        checks["group prediction"] = fit.predict(fitted_row), expected.item()
    rows = {name: (list_rows(result)[0], expected) for name, (result, expected) in checks.items()}
    return {
        f"mean {name}": float(row["conf_low"] <= expected <= row["conf_high"])
        for name, (row, expected) in rows.items()
        if not np.isnan(row["estimate"])
    }


def analyze_table(design: StudyDesign, table: DesignTable, rng: np.random.Generator) -> dict[str, float]:
    """Return the p-values, and 1 or 0 for each interval's coverage."""
    if np.linalg.matrix_rank(np.column_stack([table[name] for name in ("trials", "x0", "x1")])[table["y"] > 0]) < 3:
        return {"excluded": 1.0}
    options: dict[str, Any] = {"family": design.family, "zeros": design.zeros}
    options |= {"trials": "trials"} if design.family == "binomial" else {}
    if design.zeros != "plain":
        options |= {"occurrence": "~ x0 + x1" + " + (1 | g)" * (design.structure != "none"), "link": design.link}
    options |= {} if design.structure in ("none", "intercepts") else {"coupling": "independent"}
    fit = hm.fit(f"y ~ x0 + x1{RANDOM_TERMS[design.structure]}", table, **options)
    result = {"converged": float(fit.converged)}
    for label, corrected in ("p", True), ("uncorrected", False):
        tests = list_rows(fit.test_terms(corrected=corrected))
        result |= {f"{label} {test['term']} {test['part']}": test["p_value"] for test in tests}
    for row in list_rows(fit.coefficients()):
        if row["term"] == "x1" and not np.isnan(row["estimate"]):
            result[f"covers {row['part']} x1"] = float(row["conf_low"] <= design.effect <= row["conf_high"])
        elif row["part"] == "shape" and not np.isnan(row["conf_low"]):  # a shape at its bound has no interval
            result["covers shape"] = float(row["conf_low"] <= design.shape <= row["conf_high"])
    for row in list_rows(fit.variance_components()):
        if row["kind"] == "sd":
            is_first = row["group"] == "g" and row["term"].endswith("Intercept")
            name = row["term"].partition(":")[0] if is_first else "second"
            result[f"covers {name} sd"] = float(row["conf_low"] <= getattr(design, f"{name}_sd") <= row["conf_high"])
    group_rows = np.flatnonzero(table["g"] == rng.integers(len(design.group_sizes)))
    return result | check_means(design, table, fit, rng.choice(group_rows))


def run_design_batch(design: StudyDesign, rng: np.random.Generator) -> Iterator[dict[str, float]]:
    for _ in range(BATCH_SIZE):
        try:
            yield analyze_table(design, draw_table(design, rng), rng)
        except hm.DataError:
            yield {"excluded": 1.0}


def run_tail_batch(design: StudyDesign, rng: np.random.Generator) -> Iterator[dict[str, float]]:
    """Test null outcomes with `fit_many`. The groups alternate between two arms."""
    tables = [draw_table(design, rng) for _ in range(TAIL_BATCH_SIZE)]
    outcomes, groups = np.column_stack([table["y"] for table in tables]), tables[0]["g"]
    formula = f"~ x0{RANDOM_TERMS[design.structure]}"
    fits = hm.fit_many(outcomes, formula, {"x0": groups % 2, "g": groups}, family=design.family)
    for p_values in fits.test_terms().pivot(index="outcome", columns="part", values="p_value").to_dict("records"):
        yield {f"p x0 {part}": p_value for part, p_value in p_values.items()}


def read_records(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def run_study(designs: dict[int, StudyDesign], arguments: argparse.Namespace) -> None:
    completed = {tuple(record["key"]) for record in read_records(arguments.records)}
    shard_index, shard_count = arguments.shard
    run_batch, batch_size = (
        (run_tail_batch, TAIL_BATCH_SIZE) if arguments.command == "tail" else (run_design_batch, BATCH_SIZE)
    )
    for batch_index in range(shard_index, -(-arguments.replicate_count // batch_size), shard_count):
        for index, design in designs.items():
            key = [arguments.seed, index, batch_index]
            if tuple(key) not in completed:
                start = time.process_time()
                results = list(run_batch(design, np.random.default_rng([*key, 1])))
                record = {"key": key, "design": asdict(design), "results": results}
                with arguments.records.open("a") as file:
                    file.write(json.dumps(record | {"cpu_seconds": time.process_time() - start}) + "\n")


def summarize_design(records: list[dict[str, Any]]) -> dict[str, Any]:
    design = records[0]["design"]
    results = pd.DataFrame([result for record in records for result in record["results"]])
    joint_part = "count" if design["zeros"] == "plain" else "both"
    null_p_values = results.filter(regex="^p x0 ")
    rejections = 100 * (null_p_values < 0.05).sum() / null_p_values.count()
    summary = {
        "model": f"{design['family']} {design['zeros']} {design['structure']}",
        "kind": "inflated" if design["zeros"] == "inflated" else design["structure"],
        "groups": len(design["group_sizes"]),
        "rows": sum(design["group_sizes"]),
        "size_ratio": max(design["group_sizes"]) / min(design["group_sizes"]),
        "sets": int(results[f"p x0 {joint_part}"].count()),
        "excluded": int(results.get("excluded", pd.Series()).count()),
        "cpu": sum(record["cpu_seconds"] for record in records),
        "rejects": rejections.mean(),
        "max_rejects": rejections.max(),
        "max_test": rejections.idxmax()[2:],
        "max_tail": (100 * (null_p_values < 0.001).sum() / null_p_values.count()).max(),
    }
    if not design["effect"]:
        return summary
    coverage = 100 * results.filter(like="covers").mean()
    summary |= {
        "min_covers": coverage.min(),
        "min_interval": coverage.idxmin().removeprefix("covers "),
        **{name.removeprefix("mean "): 100 * results[name].mean() for name in results.filter(regex="^mean ")},
        "uncorrected_rejects": 100 * (results.filter(like="uncorrected x0").dropna() < 0.05).mean().max(),
    }
    if design["structure"] == "slopes":  # with a random slope on x0 alone, x1 has another null distribution
        return summary
    p_values = results[[f"{name} {joint_part}" for name in ("p x1", "uncorrected x0", "uncorrected x1")]].dropna()
    resamples = np.random.default_rng(0).choice(p_values, (200, len(p_values)))
    return summary | {
        "power": 100 * (p_values.iloc[:, 0] < 0.05).mean(),
        "power_loss": compute_power_loss(p_values.to_numpy()),
        "loss_error": np.std([compute_power_loss(resample) for resample in resamples]),
    }


def compute_power_loss(p_values: np.ndarray) -> float:
    """Return the loss in points, given columns of p-values: corrected, uncorrected of a true null, and uncorrected."""
    corrected, null, uncorrected = p_values.T
    return 100 * float(np.mean(uncorrected < np.quantile(null, 0.05)) - np.mean(corrected < 0.05))


def print_report(path: Path) -> None:
    records_by_design: dict[tuple[int, int], list[dict[str, Any]]] = {}
    for record in read_records(path):
        records_by_design.setdefault(tuple(record["key"][:2]), []).append(record)
    table = pd.DataFrame.from_dict({key: summarize_design(each) for key, each in records_by_design.items()}, "index")
    print(table.round(2).to_string())
    if "power" in table:
        statistics = {"sets": ["count", "min", "max"], "rejects": "median", "max_rejects": "max", "min_covers": "min"}
        statistics |= {name: ["median", "min"] for name in ("prediction", "difference", "group prediction")}
        statistics |= {"uncorrected_rejects": "max", "power_loss": ["median", "max"]}
        statistics = {name: functions for name, functions in statistics.items() if name in table}
        print(table.groupby("kind").agg(statistics).round(1).to_string())
    print(table.select_dtypes("number").agg(["min", "median", "mean", "max"]).round(2).to_string())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["designs", "shapes", "tail", "report"])
    parser.add_argument("records", type=Path)
    parser.add_argument("--design-count", type=int)
    parser.add_argument("--only", type=int, nargs="+", help="indices of the designs to run")
    parser.add_argument("--replicate-count", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shard", type=int, nargs=2, default=[0, 1], metavar=("INDEX", "COUNT"))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", hm.FitWarning)
    if arguments.command != "report":
        is_tail = arguments.command == "tail"
        arguments.replicate_count = arguments.replicate_count or (20_000 if is_tail else 400)
        draw, design_count = (draw_shape_design, 8) if arguments.command == "shapes" else (draw_design, 40)
        design_count = arguments.design_count or design_count
        designs = TAIL_DESIGNS if is_tail else [draw(i, arguments.seed) for i in range(design_count)]
        run_study({i: each for i, each in enumerate(designs) if not arguments.only or i in arguments.only}, arguments)
    print_report(arguments.records)


if __name__ == "__main__":
    main()
