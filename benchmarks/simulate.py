"""Draws the benchmarks' tables, with NumPy and SciPy alone."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import special, stats
from workloads import CROSSED, NESTED, SLOPE, Workload

NB2_SIZE = 1.5
TRIALS = 30
SUBJECT_COUNT = 30


def simulate_table(workload: Workload, row_count: int, seed: int, family: str | None = None) -> pd.DataFrame:
    """Rows in no order, in groups of unequal size. Every count family gets the same NB2 counts."""
    rng, family = np.random.default_rng(seed), family or workload.family
    groups = workload.groups or max(row_count // workload.group_rows, 10)
    relative_sizes = 1 / np.arange(1, groups + 1) if workload.unequal else np.ones(groups)
    g = rng.choice(groups, row_count, p=relative_sizes / relative_sizes.sum())
    arm = rng.permutation(np.arange(groups) % 3)[g]
    x1, x2, x3 = rng.normal(size=(3, row_count))
    t = rng.uniform(-1, 1, row_count)
    columns = {"x1": x1, "x2": x2, "x3": x3, "t": t, "arm": np.take(["a", "b", "c"], arm), "g": g}
    columns |= {f"z{k}": rng.normal(size=row_count) for k in range(workload.extra_columns)}
    if workload.site_count:
        columns["site"] = np.char.add("s", rng.choice(workload.site_count, row_count).astype(str))
    count = 0.6 + 0.3 * x1 - 0.2 * x2 + 0.1 * x3 + 0.25 * t + np.take([0, 0.3, -0.2], arm)
    occurrence = workload.occurrence_intercept + 0.5 * x1 - 0.3 * x3 + 0.4 * t + np.take([0, 0.4, -0.4], arm)

    def sample_effects(levels: np.ndarray) -> np.ndarray:
        return rng.normal(size=levels.max() + 1)[levels]

    if workload.count:
        correlation = 0.6 * (workload.coupling == "correlated")
        common = sample_effects(g)
        count += 0.6 * common
        occurrence += 1.2 * (correlation * common + (1 - correlation**2) ** 0.5 * sample_effects(g))
    if workload.count == SLOPE:
        slope = sample_effects(g)
        count += 0.4 * slope * t
        if workload.occurrence == SLOPE:
            occurrence += (0.3 * slope + 0.5 * sample_effects(g)) * t
    if workload.count in (NESTED, CROSSED):
        nested = workload.count == NESTED
        second = columns["top" if nested else "item"] = (
            g // 25 if nested else rng.choice(max(groups // 10, 10), row_count)
        )
        count += 0.3 * sample_effects(second)
        occurrence += 0.5 * sample_effects(second)
    if family.endswith("binomial"):
        columns["trials"] = np.full(row_count, TRIALS)
    return pd.DataFrame({"y": _sample_response(rng, count, occurrence, family)} | columns).round(5)


def simulate_outcomes(count: int, row_count: int, groups: int, seed: int) -> pd.DataFrame:
    """Outcomes `y0`, `y1`... on one design. Their abundance, effects and group variation differ."""
    rng = np.random.default_rng(seed)
    g, x = rng.choice(groups, row_count), rng.normal(size=row_count)
    columns = {"x": x.round(5), "arm": np.take(["a", "b"], g % 2), "g": g}

    def sample_predictor(mean: float, max_sd: float) -> np.ndarray:
        slope, arm = rng.normal(0, 0.2, 2)
        by_group = rng.normal(0, max_sd * rng.uniform(0.3, 1), groups)
        return rng.normal(mean, 0.7) + slope * x + arm * (g % 2) + by_group[g]

    responses = {
        f"y{k}": _sample_response(rng, sample_predictor(0.8, 0.6), sample_predictor(-0.5, 1.0), "nb2")
        for k in range(count)
    }
    return pd.DataFrame(columns | responses)


def make_gene_sampler(row_count: int, seed: int) -> tuple[dict[str, np.ndarray], Callable[[], np.ndarray]]:
    """Return the predictors of cells sorted by subject, and a sampler of plain NB2 genes with a median mean of 0.5."""
    rng = np.random.default_rng(seed)
    subject = np.sort(rng.choice(SUBJECT_COUNT, row_count))
    x, log_depth = rng.normal(size=row_count).round(5), rng.normal(0, 0.4, row_count).round(5)
    columns = {"subject": subject, "case": subject % 2, "x": x, "log_depth": log_depth}

    def sample_gene() -> np.ndarray:
        by_subject = rng.normal(0, rng.uniform(0.2, 0.6), SUBJECT_COUNT)
        fixed = rng.normal(-0.7, 1.2) + rng.normal(0, 0.3) * columns["case"] + rng.normal(0, 0.1) * x
        size = np.exp(rng.normal(0.5, 0.5))
        return rng.poisson(rng.gamma(size, np.exp(fixed + by_subject[subject] + log_depth) / size))

    return columns, sample_gene


def simulate_genes(count: int, row_count: int, seed: int) -> pd.DataFrame:
    """The predictors, and the genes `y0`, `y1`..."""
    columns, sample_gene = make_gene_sampler(row_count, seed)
    return pd.DataFrame(columns | {f"y{k}": sample_gene() for k in range(count)})


def _sample_response(rng: np.random.Generator, count: np.ndarray, occurrence: np.ndarray, family: str) -> np.ndarray:
    if family == "tweedie":  # power 1.5 and dispersion 2: a Poisson sum of exponentials
        return rng.gamma(rng.poisson(np.exp(count / 2)), np.exp(count / 2)).round(5)
    positive_mask = rng.random(len(count)) < special.expit(occurrence)
    positives = _sample_positives(rng, count[positive_mask], family)
    y = np.zeros(len(count), positives.dtype)
    y[positive_mask] = positives
    return y


def _sample_positives(rng: np.random.Generator, count: np.ndarray, family: str) -> np.ndarray:
    mean, proportion = np.exp(count), special.expit(count - 1.5)
    if family == "gamma":
        return rng.gamma(2, mean / 2) + 1e-4
    if family == "lognormal":
        return rng.lognormal(count, 0.7) + 1e-4
    if family == "gengamma":  # sigma = 0.7 and Q = 0.5
        return mean * rng.gamma(4, 0.25, len(mean)) ** 1.4 + 1e-4
    if family == "zoib":
        return np.where(rng.random(len(count)) < 0.15, 1, _sample_positives(rng, count, "beta"))
    if family.startswith("beta"):
        proportion = rng.beta(10 * proportion, 10 * (1 - proportion)).clip(1e-4, 1 - 1e-4)
    if family == "beta":
        return proportion
    binomial = family.endswith("binomial")
    parent = stats.binom(TRIALS, proportion) if binomial else stats.nbinom(NB2_SIZE, NB2_SIZE / (NB2_SIZE + mean))
    return parent.isf((1 - rng.random(len(count))) * parent.sf(0)).clip(1).astype(int)
