"""Tables of averages, of linear combinations of them, and of joint tests."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from hurdlemix.arrays import Floats, Ints
from hurdlemix.inference.averages import Sample
from hurdlemix.inference.estimand import Estimand, concatenate_estimands
from hurdlemix.inference.intervals import compute_mean_interval, compute_variance, find_bound_values, make_difference
from hurdlemix.inference.pairwise import MAX_COMPARED_COUNT, adjust_family
from hurdlemix.inference.pooling import pool_estimands
from hurdlemix.inference.prediction import make_interval_columns
from hurdlemix.inference.sample_set import SampleSet
from hurdlemix.inference.separation_limits import Substitution, list_substitutions, widen_limits
from hurdlemix.inference.wald import tabulate_joint_test

_SEPARATION_ROW_COUNT = 2000
_NORMAL_SCORES = np.array([0.0, 1, 2, 3, 4.5, 7, 11])  # at which a separated contrast is evaluated for its p-value


@dataclass(frozen=True)
class Contrasts:
    """The rows of a table, as `matrix @ compute_averages(sample)`.

    Attributes:
        matrix: Sparse (row_count, average_count).
        labels: The user's columns, one row for each row of `matrix`.
        names: The table's own descriptive columns, such as `kind`.
        families: (row_count,): rows with the same index are adjusted together.
        is_ratio: The averages are logs, and results are exponentiated.
    """

    compute_averages: Callable[[Sample], Estimand]
    matrix: Any
    labels: pd.DataFrame
    names: dict[str, np.ndarray]
    families: Ints
    is_ratio: bool

    def compare_pairs(self, sets: Ints, item_names: Sequence[str], column: str, dropped: Sequence[str]) -> Contrasts:
        """Contrast all pairs within each row of `sets` (set_count, item_count), which holds row indices."""
        earlier, later = np.triu_indices(sets.shape[1], k=1)
        pair_names = [
            format_contrast(item_names[j], item_names[i], self.is_ratio)
            for i, j in zip(earlier.tolist(), later.tolist(), strict=True)
        ]
        first, second = sets[:, earlier].ravel(), sets[:, later].ravel()
        names = {column: np.tile(pair_names, len(sets))} | {name: each[first] for name, each in self.names.items()}
        return replace(
            self,
            matrix=self.matrix[second] - self.matrix[first],
            labels=self.labels.drop(columns=dropped).take(first),
            names=names,
            families=np.arange(len(sets)).repeat(len(earlier)),
        )

    def take_rows(self, indices: Ints) -> Contrasts:
        names = {name: column[indices] for name, column in self.names.items()}
        labels, families = self.labels.take(indices), self.families[indices]
        return replace(self, matrix=self.matrix[indices], labels=labels, names=names, families=families)

    def apply_hypothesis(self, hypothesis: Any) -> Contrasts:
        """Return the linear combinations of the rows that `hypothesis` gives, by name."""
        from scipy import sparse

        if not isinstance(hypothesis, Mapping) or not hypothesis:
            raise ValueError("hypothesis= must be a dict of named weights, such as {'b - a': [-1, 1]}.")
        row_count, rows = self.matrix.shape[0], []
        for name, given in hypothesis.items():
            weights = pd.to_numeric(pd.Series(np.ravel(given)), errors="coerce").to_numpy(float)
            if np.shape(given) != (row_count,):
                raise ValueError(
                    f"Hypothesis {name!r} has {len(weights)} weights, but the table has {row_count} rows: give one "
                    "for each row of the table that the same call returns without hypothesis=."
                )
            if not (np.isfinite(weights).all() and weights.any()):
                raise ValueError(f"The weights of hypothesis {name!r} must be finite numbers, and not all 0.")
            rows.append(weights)
        matrix = sparse.csr_array(np.array(rows)) @ self.matrix
        names = {"contrast": np.array([str(name) for name in hypothesis])}
        labels, families = pd.DataFrame(index=range(len(rows))), np.zeros(len(rows), dtype=np.intp)
        return replace(self, matrix=matrix, labels=labels, names=names, families=families)


def concatenate_contrasts(items: Sequence[Contrasts]) -> Contrasts:
    from scipy import sparse

    if len(items) == 1:
        return items[0]
    starts = np.cumsum([0, *(item.families.max() + 1 for item in items[:-1])])
    return Contrasts(
        lambda sample: concatenate_estimands([item.compute_averages(sample) for item in items]),
        sparse.csr_array(sparse.block_diag([item.matrix for item in items])),
        pd.concat([item.labels for item in items], ignore_index=True),
        {name: np.concatenate([item.names[name] for item in items]) for name in items[0].names},
        np.concatenate([item.families + start for item, start in zip(items, starts, strict=True)]),
        items[0].is_ratio,
    )


def require_comparable(count: int, item_description: str) -> None:
    if not 2 <= count <= MAX_COMPARED_COUNT:
        raise ValueError(
            f"pairwise=True compares {item_description}: there must be 2 to {MAX_COMPARED_COUNT}, not {count:,}."
        )


def require_joint_options(hypothesis: Any, joint: bool, adjust: str | None) -> None:
    if joint and hypothesis is None:
        raise ValueError("joint=True tests the combinations in hypothesis=: give at least one.")
    if joint and adjust is not None:
        raise ValueError("joint=True gives one test, which adjust= does not apply to: leave one of them out.")


@np.errstate(all="ignore")
def tabulate_means(
    samples: SampleSet, compute_averages: Callable[[Sample], Estimand], level: float, corrected: bool
) -> dict[str, Floats]:
    """Return the numeric columns of averages or totals."""
    means_by_fit = samples.compute_estimands(compute_averages)
    means, variance, low, high = compute_mean_interval(samples.fit, means_by_fit, level, corrected)
    values, bounds = means.values, (means.bounds[:, 0], means.bounds[:, 1])
    scores = special.ndtri([(1 + level) / 2])
    (alternatives,) = _pool_alternatives(samples, compute_averages, means_by_fit, scores, np.positive)
    is_diverged = np.logical_or(*find_bound_values(values, *bounds)) & samples.has_separation
    columns = make_interval_columns(values, variance.std_error, (low, high), bounds, is_diverged, alternatives)
    return dict(zip(("estimate", "std_error", "conf_low", "conf_high"), columns, strict=True))


@np.errstate(all="ignore")
def tabulate_contrasts(
    samples: SampleSet, contrasts: Contrasts, adjust: str, level: float, corrected: bool
) -> pd.DataFrame:
    """Return each contrast's estimate, test and interval."""
    fit, averages = samples.fit, samples.compute_estimands(contrasts.compute_averages)
    difference = make_difference(averages, contrasts.matrix, use_link=corrected and not contrasts.is_ratio)
    values, variance = difference.linear.values, compute_variance(fit, difference.pivot, corrected)
    std_error = compute_variance(fit, difference.linear, corrected=False).std_error
    p_values, inverse_df = variance.compute_p_value(difference.pivot.values), variance.inverse_df
    separated = _SeparatedContrasts(samples, contrasts, averages, corrected) if samples.has_separation else None
    if separated is not None:
        p_values, inverse_df = separated.compute_p_values(p_values), separated.variance.inverse_df
    critical = np.empty(len(values))
    for family in np.unique(contrasts.families):
        rows = contrasts.families == family
        p_values[rows], critical[rows] = adjust_family(adjust, p_values[rows], inverse_df[rows], level)
    low, high = difference.compute_limits(fit, variance, critical, level)
    if separated is not None:
        low, high = separated.compute_limits((low, high), critical)
    invert: Callable[[Floats], Floats] = np.exp if contrasts.is_ratio else np.positive
    columns = {
        "estimate": invert(values),
        "std_error": std_error * (np.exp(values) if contrasts.is_ratio else 1),
        "statistic": values / std_error,
        "p_value": p_values,
        "conf_low": invert(low),
        "conf_high": invert(high),
    }
    return make_table(
        contrasts.labels, contrasts.names | columns | ({} if adjust == "none" else {"adjustment": adjust})
    )


@np.errstate(all="ignore")
def tabulate_joint_contrasts(samples: SampleSet, contrasts: Contrasts, corrected: bool) -> pd.DataFrame:
    """Return one test that all the contrasts are 0, or all the ratios 1."""
    dense, independent = contrasts.matrix.toarray(), list[int]()
    for index in range(len(dense)):
        if np.linalg.matrix_rank(dense[[*independent, index]]) > len(independent):
            independent.append(index)
    if not independent:
        raise ValueError("Every combination in hypothesis= is identically 0, so there is nothing to test.")
    contrasts = contrasts.take_rows(np.array(independent))
    use_link = corrected and not contrasts.is_ratio
    averages = samples.compute_estimands(contrasts.compute_averages)
    difference = make_difference(averages, contrasts.matrix, use_link)
    if samples.has_separation and _SeparatedContrasts(samples, contrasts, averages, corrected).mask.any():
        raise ValueError(
            "A hypothesis depends on a separated level, so it has no Wald test: use joint=False or hm.compare."
        )
    return tabulate_joint_test(samples.fit, difference.pivot, corrected)


def _pool_alternatives(
    samples: SampleSet,
    compute_averages: Callable[[Sample], Estimand],
    averages_by_fit: Sequence[Estimand],
    normal_scores: Floats,
    combine: Callable[[Floats], Floats],
) -> Floats:
    """Return `combine(averages)` at the limits of diverging coefficients: (score_count, alternative_count, row_count).

    A single fit has one alternative for each coefficient. A pool has two: the means of the fits' extremes.
    """
    items = []
    for sample, averages in zip(samples.samples, averages_by_fit, strict=True):
        limits = _evaluate_at_limits(sample, compute_averages, averages, normal_scores)
        alternatives = np.array([combine(each.T).T for each in limits])
        if len(samples.samples) == 1 or not samples.has_separation:
            return alternatives
        values = np.tile(combine(averages.values), (len(normal_scores), 1, 1))
        candidates = np.concatenate([alternatives, values], axis=1)
        items.append([extreme.reduce(candidates, axis=1) for extreme in (np.fmin, np.fmax)])
    return np.mean(items, axis=0).swapaxes(0, 1)


def _evaluate_at_limits(
    sample: Sample, compute_averages: Callable[[Sample], Estimand], averages: Estimand, normal_scores: Floats
) -> Floats:
    """Return `averages` with each diverging coefficient at its limits: (score_count, profile_count, average_count)."""
    if not sample.fit.profiles:
        return np.zeros((len(normal_scores), 0, len(averages.values)))

    def evaluate_averages(substitution: Substitution | None) -> Floats:
        return compute_averages(sample.apply_substitution(substitution, _SEPARATION_ROW_COUNT)).values

    # A long table is thinned, so the difference that thinning makes is added back.
    is_thinned = len(sample.weights) > _SEPARATION_ROW_COUNT
    shift = np.nan_to_num(averages.values - evaluate_averages(None)) if is_thinned else 0
    return (
        np.array([list(map(evaluate_averages, list_substitutions(sample.fit, score))) for score in normal_scores])
        + shift
    )


class _SeparatedContrasts:
    """The tests and limits of the contrasts that a diverging coefficient changes."""

    def __init__(
        self, samples: SampleSet, contrasts: Contrasts, averages_by_fit: Sequence[Estimand], corrected: bool
    ) -> None:
        linear = pool_estimands([averages.apply_matrix(contrasts.matrix) for averages in averages_by_fit])
        self._values = linear.values
        self.variance = compute_variance(
            samples.fit, linear.apply_function(np.zeros(len(linear.values)), 1.0), corrected
        )
        self._alternatives = _pool_alternatives(
            samples, contrasts.compute_averages, averages_by_fit, _NORMAL_SCORES[1:], contrasts.matrix.dot
        )
        changes = np.abs(self._alternatives[1] - self._values)
        self.mask = np.any(changes > 1e-6 * np.sqrt(self.variance.corrected_variance) + 1e-12, axis=0)

    def compute_p_values(self, wald_p_values: Floats) -> Floats:
        """Return the level at which the interval reaches 0, where `mask`."""
        if not self.mask.any():
            return wald_p_values
        scores = np.linspace(0, _NORMAL_SCORES[-1], 221)[1:]
        critical = -special.stdtrit(
            1 / np.maximum(self.variance.inverse_df, 1e-10), special.ndtr(-scores)[:, np.newaxis]
        )
        p_values = wald_p_values.copy()
        for row in np.flatnonzero(self.mask).tolist():
            value, margins = self._values[row], critical[:, row] * np.sqrt(self.variance.corrected_variance[row])
            center = np.nan_to_num(value, posinf=0, neginf=0)
            alternatives = self._interpolate_contrast(row, scores)
            low, high = widen_limits(np.full(len(scores), value), (center - margins, center + margins), alternatives)
            distance = np.maximum.accumulate(high if value < 0 else -low)
            p_values[row] = 2 * special.ndtr(-np.interp(0, distance, scores, left=0))
        return p_values

    def compute_limits(self, limits: tuple[Floats, Floats], critical: Floats) -> tuple[Floats, Floats]:
        low, high = limits[0].copy(), limits[1].copy()
        scores = -special.ndtri(special.stdtr(1 / self.variance.inverse_df, -critical))
        margins = critical * np.sqrt(self.variance.corrected_variance)
        for row in np.flatnonzero(self.mask).tolist():
            value = self._values[[row]]
            wald = (-margins[[row]], margins[[row]]) if np.isinf(value) else (low[[row]], high[[row]])
            (low[row],), (high[row],) = widen_limits(value, wald, self._interpolate_contrast(row, scores[[row]]))
        return low, high

    def _interpolate_contrast(self, row: int, scores: Floats) -> Floats:
        """Return one contrast at each substitution and normal score: (substitution_count, len(scores))."""
        value = self._values[row]
        if np.isinf(value):  # the log of a limit on a zero count is linear in the log of the score
            nodes = np.log(_NORMAL_SCORES[1:])
            return np.array([np.interp(np.log(scores), nodes, each) for each in self._alternatives[..., row].T])
        roots = np.sqrt(np.abs(changes := self._alternatives[..., row].T - value)) * np.sign(changes)
        # A limit on a zero count is quadratic in the score.
        interpolated = np.array([np.interp(scores, _NORMAL_SCORES, [0, *each]) for each in roots])
        return value + interpolated * np.abs(interpolated)


def make_table(labels: pd.DataFrame, columns: Mapping[str, Any]) -> pd.DataFrame:
    """Start a table with the user's columns, after `variable`. One named like a result gains an underscore."""
    renamed = {f"{name}_" if name in columns else name: column.array for name, column in labels.items()}
    return pd.DataFrame({name: columns[name] for name in columns if name == "variable"} | renamed | dict(columns))


def format_contrast(first: str, second: str, is_ratio: bool) -> str:
    return f"{first} {'/' if is_ratio else '-'} {second}"
