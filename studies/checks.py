"""The family-wise false alarm rate of `check` under true models, and its power under known misspecifications.

Usage: python studies/checks.py [--true 300] [--faulty 100] [--only WORD] [--seed 1]
Prints the two Markdown tables of docs/checking.md. The data come from NumPy and SciPy alone.
"""

import argparse
import warnings
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import special, stats

import hurdlemix as hm

FIXED = "y ~ x + z + arm"


@dataclass(frozen=True)
class DataProcess:
    """A data-generating process. Pairs are for the count and the occurrence predictor."""

    group_count: int = 200
    group_size: int = 10
    parent: str = "nb2"
    zeros: str = "hurdle"
    intercepts: tuple[float, float] = (0.8, 0.0)
    skewed_x: bool = False
    sd: tuple[float, float] = (0.6, 1.2)
    correlation: float = 0.5
    two_point: bool = False
    slope_sd: float = 0.0
    quadratic: tuple[float, float] = (0.0, 0.0)
    serial_sd: tuple[float, float] = (0.0, 0.0)
    rater_sd: tuple[float, float] = (0.0, 0.0)
    region_sd: tuple[float, float] = (0.0, 0.0)
    link: str = "logit"
    size_slope: float = 0.0
    outlier_fraction: float = 0.0


@dataclass(frozen=True)
class Case:
    """A process, the model fitted to it, and (check, part, variable) patterns of which one should be flagged."""

    name: str
    process: DataProcess
    options: dict = field(default_factory=dict)
    random: str = "(1 | g)"
    expected_flags: tuple[tuple[str, ...], ...] = ()


TRUE_MODELS = [
    Case("NB2 hurdle, 500 groups of 4", DataProcess(500, 4)),
    Case("NB2 hurdle, 20 groups of 100", DataProcess(20, 100)),
    Case("NB2 hurdle, 25 groups of 8", DataProcess(25, 8)),
    Case(
        "Poisson hurdle, independent parts, 200 groups of 10",
        DataProcess(parent="poisson", correlation=0),
        {"family": "poisson", "coupling": "independent"},
    ),
    Case("Plain NB2, 100 groups of 10", DataProcess(100, zeros="plain"), {"zeros": "plain"}),
    Case("Inflated NB2, 100 groups of 10", DataProcess(100, zeros="inflated"), {"zeros": "inflated"}),
    Case("Gamma hurdle, 100 groups of 10", DataProcess(100, parent="gamma"), {"family": "gamma"}),
    Case("NB2 hurdle, two classes, 100 groups of 10", DataProcess(100, two_point=True), {"classes": 2}),
    Case(
        "NB2 hurdle, random slope, 100 groups of 10",
        DataProcess(100, correlation=0, slope_sd=0.3),
        {"coupling": "independent", "occurrence": "~ x + z + arm + (1 | g)"},
        "(1 + x | g)",
    ),
    Case(
        "NB2 hurdle, 100 groups of 10 crossed with 25 raters",
        DataProcess(100, correlation=0, rater_sd=(0.3, 0.5)),
        {"coupling": "independent"},
        "(1 | g) + (1 | rater)",
    ),
    Case(
        "NB2 hurdle, 100 groups of 10 nested in 20 regions",
        DataProcess(100, correlation=0, region_sd=(0.4, 0.6)),
        {"coupling": "independent"},
        "(1 | g) + (1 | region)",
    ),
    Case("NB2 hurdle, 90% zeros, skewed x, 100 groups of 10", DataProcess(100, intercepts=(0, -3), skewed_x=True)),
    Case(
        "Poisson hurdle, counts near 200, 8 groups of 100",
        DataProcess(8, 100, parent="poisson", intercepts=(5, 1)),
        {"family": "poisson"},
    ),
    Case("NB2 hurdle, no random effects, 1,000 rows", DataProcess(100, sd=(0, 0)), random="1"),
    Case("Tweedie, 100 groups of 10", DataProcess(100, parent="tweedie", zeros="plain"), {"family": "tweedie"}),
    Case("Generalised gamma hurdle, 100 groups of 10", DataProcess(100, parent="gengamma"), {"family": "gengamma"}),
    Case("Zero-one beta, 100 groups of 10", DataProcess(100, parent="zoib"), {"family": "zoib"}),
    Case(
        "Gamma with the Poisson link, 100 groups of 10",
        DataProcess(100, parent="gamma", sd=(0.6, 0.6), link="poisson"),
        {"family": "gamma", "link": "poisson"},
    ),
]
MISSPECIFIED_MODELS = [
    Case("Poisson fitted to NB2 of size 1.5", DataProcess(), {"family": "poisson"}, expected_flags=(("dispersion",),)),
    Case("Plain NB2 fitted to hurdle data", DataProcess(), {"zeros": "plain"}, expected_flags=(("zeros",),)),
    Case(
        "Missed 0.15 x² in the count part", DataProcess(quadratic=(0.15, 0)), expected_flags=(("trend", "count", "x"),)
    ),
    Case(
        "Missed 0.3 x² in the occurrence part",
        DataProcess(quadratic=(0, 0.3)),
        expected_flags=(("trend", "occurrence", "x"),),
    ),
    Case(
        "AR(1) within groups: lag-one 0.7, SDs 0.7 and 1.5",
        DataProcess(serial_sd=(0.7, 1.5)),
        expected_flags=(("serial",),),
    ),
    Case(
        "Omitted crossed factor: 25 levels, SDs 0.25 and 0.4",
        DataProcess(rater_sd=(0.25, 0.4)),
        expected_flags=(("clustering",),),
    ),
    Case(
        "Omitted outer factor: 20 levels, SDs 0.4 and 0.8",
        DataProcess(region_sd=(0.4, 0.8)),
        expected_flags=(("clustering",),),
    ),
    Case("Two-point effects, ±0.6 and ±1.2", DataProcess(two_point=True), expected_flags=(("normality",),)),
    Case(
        "Correlation of 0.6 fitted as independent",
        DataProcess(correlation=0.6),
        {"coupling": "independent"},
        expected_flags=(("correlation",),),
    ),
    Case(
        "Log size of NB2 rises by 1 a unit of x",
        DataProcess(size_slope=1),
        expected_flags=(("trend", "dispersion", "x"),),
    ),
    Case("5% of positives ten times too large", DataProcess(outlier_fraction=0.05), expected_flags=(("tail",),)),
    Case(
        "Gamma fitted to lognormal amounts",
        DataProcess(parent="lognormal"),
        {"family": "gamma"},
        expected_flags=(("shape",),),
    ),
    Case(
        "Lognormal fitted to gamma amounts",
        DataProcess(parent="gamma"),
        {"family": "lognormal"},
        expected_flags=(("mean",),),
    ),
    Case(
        "Logit fitted where P(Y > 0) stays within 0.2 to 0.8",
        DataProcess(link="bounded"),
        expected_flags=(("calibration",),),
    ),
    Case(
        "Gamma hurdle fitted to Tweedie amounts of power 1.5",
        DataProcess(parent="tweedie", zeros="plain"),
        {"family": "gamma"},
        expected_flags=(("dispersion",),),
    ),
]


def simulate_data(process: DataProcess, rng: np.random.Generator) -> pd.DataFrame:
    row_count = process.group_count * process.group_size
    g, t = np.divmod(np.arange(row_count), process.group_size)
    x, z = rng.normal(size=row_count), rng.normal(size=process.group_count)[g]
    x = np.exp(0.6 * x) - 1 if process.skewed_x else x
    arm, rater, region = g % 2, rng.integers(25, size=row_count), g // max(process.group_count // 20, 2)
    if process.two_point:
        effects = np.repeat(rng.choice([-1.0, 1.0], (process.group_count, 1)), 2, axis=1)
    else:
        effects = rng.multivariate_normal(
            [0, 0], [[1, process.correlation], [process.correlation, 1]], process.group_count
        )
    serial = rng.normal(size=(process.group_count, process.group_size, 2))
    for step in range(1, process.group_size):
        serial[:, step] = 0.7 * serial[:, step - 1] + np.sqrt(1 - 0.7**2) * serial[:, step]
    predictors = np.column_stack([np.ones(row_count), x, z, arm]) @ [
        process.intercepts,
        [0.3, 0.5],
        [-0.2, 0.3],
        [0.3, 0.4],
    ]
    predictors += (
        effects[g] * process.sd
        + np.outer(x**2 - 1, process.quadratic)
        + serial.reshape(row_count, 2) * process.serial_sd
    )
    predictors += rng.normal(size=(25, 2))[rater] * process.rater_sd
    predictors += rng.normal(size=(region.max() + 1, 2))[region] * process.region_sd
    mean = np.exp(predictors[:, 0] + process.slope_sd * rng.normal(size=process.group_count)[g] * x)
    probability = special.expit(predictors[:, 1] + (process.zeros == "inflated"))
    if process.link == "poisson":
        probability = -np.expm1(-np.exp(predictors[:, 1]))
        mean *= np.exp(predictors[:, 1]) / probability
    y = sample_parent(process, mean, 1.5 * np.exp(process.size_slope * x), rng)
    y *= np.where(rng.random(row_count) < process.outlier_fraction, 10, 1)
    if process.link == "bounded":
        probability = 0.2 + 0.6 * special.expit(predictors[:, 1] + 5 * x)
    if process.zeros != "plain":
        y *= rng.random(row_count) < probability
    labels = np.array(["a", "b"])[arm]
    return pd.DataFrame({"y": y, "x": x, "z": z, "arm": labels, "g": g, "t": t, "rater": rater, "region": region})


def sample_parent(process: DataProcess, mean: np.ndarray, size: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a draw for each row, truncated for a hurdle. `mean` is the exponential of the count predictor."""
    if process.parent == "tweedie":  # power 1.5 and dispersion 2: a Poisson sum of exponential variables
        return rng.gamma(rng.poisson(np.sqrt(mean)), np.sqrt(mean))
    if process.parent == "zoib":
        return np.maximum(rng.beta(12 * mean / (2 + mean), 24 / (2 + mean)), rng.random(len(mean)) < 0.2)
    parent = {
        "nb2": stats.nbinom(size, size / (size + mean)),
        "lognormal": stats.lognorm(0.8, scale=mean),
        "poisson": stats.poisson(mean),
        "gamma": stats.gamma(1.5, scale=mean / 1.5),
        "gengamma": stats.gengamma(9, -0.5, scale=50 * mean),  # Q = -1/3 and sigma = 2/3
    }[process.parent]
    return parent.ppf(rng.uniform(parent.cdf(0) if process.zeros == "hurdle" else 0, 1, len(mean)))


def run_case(case: Case, seed: list[int]) -> pd.DataFrame:
    """Return the table of checks for one data set, with every optional check switched on."""
    rng = np.random.default_rng(seed)
    with warnings.catch_warnings(action="ignore", category=hm.FitWarning):
        fit = hm.fit(f"{FIXED} + {case.random}", simulate_data(case.process, rng), **case.options)
    clusters = [name for name in ("rater", "region") if name not in case.random]
    return fit.check(time="t", cluster=clusters, seed=rng).table


def list_flags(table: pd.DataFrame) -> list[tuple[str, ...]]:
    return list(table.loc[table["flagged"], ["check", "part", "variable"]].itertuples(index=False, name=None))


def is_expected_flag(case: Case, flag: tuple[str, ...]) -> bool:
    return any(flag[: len(pattern)] == pattern for pattern in case.expected_flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--true", type=int, default=300, help="data sets for each true model")
    parser.add_argument("--faulty", type=int, default=100, help="data sets for each misspecification")
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()

    print("| true model | checks | data sets with any flag |\n|---|---:|---:|")
    for case_index, case in enumerate(TRUE_MODELS):
        if args.true and args.only in case.name:
            tables = [run_case(case, [args.seed, 0, case_index, replicate]) for replicate in range(args.true)]
            false_alarm_count = sum(bool(list_flags(table)) for table in tables)
            count = np.median([len(table) for table in tables])
            print(f"| {case.name} | {count:.0f} | {false_alarm_count / args.true:.1%} |", flush=True)

    print("\n| misspecification | expected check | power | other checks flagged in 20% or more |\n|---|---|---:|---|")
    for case_index, case in enumerate(MISSPECIFIED_MODELS):
        if args.faulty and args.only in case.name:
            flag_lists = [
                list_flags(run_case(case, [args.seed, 1, case_index, replicate])) for replicate in range(args.faulty)
            ]
            power = np.mean([any(is_expected_flag(case, flag) for flag in flagged) for flagged in flag_lists])
            other_counts = Counter(
                name for flagged in flag_lists for name in {f[0] for f in flagged if not is_expected_flag(case, f)}
            )
            others = [
                f"`{name}` {count / args.faulty:.0%}"
                for name, count in other_counts.most_common()
                if count >= args.faulty / 5
            ]
            print(f"| {case.name} | `{case.expected_flags[0][0]}` | {power:.0%} | {', '.join(others)} |", flush=True)


if __name__ == "__main__":
    main()
