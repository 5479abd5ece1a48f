"""Checks for residual serial correlation and residual clustering."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design import get_source_column
from hurdlemix.design.columns import Labels, read_column
from hurdlemix.design.groups import is_nested_in
from hurdlemix.design.times import convert_dates
from hurdlemix.design.types import Design, Spec
from hurdlemix.diagnostics.checks.advice import (
    RESPONSE_DESCRIPTIONS,
    get_formula_argument,
    list_random_terms,
    quote_column,
    suggest_families,
    suggest_spline,
)
from hurdlemix.diagnostics.checks.result import CheckResult
from hurdlemix.diagnostics.score_tests import ScoreTestContext, Statistic
from hurdlemix.errors import DataError
from hurdlemix.linalg.segments import build_summation_matrix


def encode_times(design: Design, time: str) -> Ints:
    """Return each row's index among the sorted distinct times, or -1 where `time` is missing."""
    column = _read_time_column(design, time)
    is_ordered = column.cat.ordered if isinstance(column.dtype, pd.CategoricalDtype) else False
    if not is_ordered and pd.api.types.infer_dtype(column) in ("string", "categorical", "mixed", "mixed-integer"):
        raise DataError(f"time={time!r} holds labels with no order: make it numbers, dates or an ordered categorical.")
    return _factorize_column(column, "time")


def _read_time_column(design: Design, time: str) -> pd.Series:
    """Return the column `time`, with dates, durations and periods as the numbers that a structured term uses."""
    column = get_source_column(design, time)
    values, _ = read_column(column)
    if not isinstance(values, Labels) or values.ordered:
        return column
    converted = convert_dates(time, values.categories, is_local=True)
    return column if converted is None else pd.Series(np.append(converted[0], np.nan)[values.codes], name=time)


def encode_clusters(design: Design, cluster: str) -> Ints:
    """Return each row's cluster index, or -1 where `cluster` is missing."""
    codes = _factorize_column(get_source_column(design, cluster), "cluster")
    if np.bincount(codes[codes >= 0]).max() < 2:
        raise DataError(f"cluster={cluster!r} differs in every row: name a column with repeated values.")
    return codes


def _factorize_column(column: pd.Series, argument: str) -> Ints:
    codes, distinct = pd.factorize(column, sort=argument == "time")
    if len(distinct) < 2:
        raise DataError(f"{argument}={column.name!r} has under two distinct values: name a column that varies.")
    return codes


def check_serial(context: ScoreTestContext, time: str, time_codes: Ints) -> Iterator[CheckResult]:
    """Test whether residuals adjacent in `time` are more correlated than other pairs of the same group."""
    design = context.design
    row_indices, time_count = np.flatnonzero(time_codes >= 0), time_codes.max() + 1
    is_tested = False
    series_codes = dict(design.rows.codes)
    for key, term in design.spec.structured.items():
        if term.kind != "matern" and term.encoder.term.group:
            series_codes.setdefault(":".join(term.encoder.term.group), design.rows.structured[key].codes)
    for name, codes in (series_codes or {"": np.zeros(design.rows.row_count, dtype=int)}).items():
        # An occasion is a (group, time) pair; the residuals of its rows are summed.
        row_keys = codes[row_indices].astype(np.int64) * time_count + time_codes[row_indices]
        occasion_keys, occasion_codes = np.unique(row_keys, return_inverse=True)
        group_codes, summation = occasion_keys // time_count, build_summation_matrix(occasion_codes, len(occasion_keys))
        if np.bincount(group_codes).max() < 3:
            continue
        is_tested = True
        for part in context.parts:
            observed, simulated = (
                summation @ (context.weights * responses.compute_residual(part))[:, row_indices].T
                for responses in (context.observed, context.simulated)
            )
            total, variance = _compute_lag_contrast(observed, group_codes)
            _, simulated_variance = _compute_lag_contrast(simulated, group_codes)
            if total < 0:  # each fitted numeric column biases the lag-one autocorrelation downwards
                total = min(total + _count_numeric_columns(design.spec, part) * float(np.mean(simulated**2)), 0)
            z = total / np.sqrt(max(variance, simulated_variance, 1e-300))
            series, response = f"{time} within {name}" if name else time, RESPONSE_DESCRIPTIONS[part]
            yield CheckResult(
                "serial",
                part,
                Statistic.from_z(z),
                f"serial dependence along {series} in {response}",
                f"Rows adjacent in {series} are {'positively' if z > 0 else 'negatively'} correlated in {response}, "
                "so standard errors are unreliable.",
                _suggest_serial_terms(design, part, time, name),
                series,
            )
    if not is_tested:
        raise DataError(f"No group has three values of time={time!r}, which a serial check needs: leave time= out.")


def _suggest_serial_terms(design: Design, part: str, time: str, series_name: str) -> str:
    spec, term, remedies = design.spec, quote_column(time), []
    is_modelled = any(
        each.kind in ("ar1", "ou")
        and (part if part in spec.parts else "count") in each.parts
        and set(each.variables) == {time, *filter(None, series_name.split(":"))}
        for each in spec.structured.values()
    )
    kind = _select_serial_process(_read_time_column(design, time))
    if kind and not is_modelled and not spec.options.classes:
        series = f" | {':'.join(map(quote_column, series_name.split(':')))}" if series_name else ""
        remedies.append(f"{kind}({term}{series})")
    if series_name and not {time, term} & set(list_random_terms(spec, series_name, part)):
        remedies.append(f"a random slope of {term} by {series_name}")
    if not series_name and spec.predictors.get(time) is None:
        remedies.append(f"the curve {suggest_spline(spec, part, time)}")
    remedies.append(f"an earlier response as a predictor in {get_formula_argument(spec, part)}")
    can_be_robust = not (spec.has_latent_terms or spec.options.uses_sandwich)
    return f"Try {', or '.join(remedies)}" + "; robust=True allows for dependence within groups" * can_be_robust + "."


def _select_serial_process(times: pd.Series) -> str | None:
    """Return "ar1" for whole numbers or whole days, "ou" for other numbers or times, and `None` for labels."""
    if pd.api.types.is_any_real_numeric_dtype(times):
        return "ou" if (times.dropna().to_numpy(float) % 1).any() else "ar1"
    return None


def _count_numeric_columns(spec: Spec, part: str) -> int:
    terms = spec.parts.get(part, spec.parts["count"]).terms
    return sum(len(term.columns) for term in terms if any(spec.predictors.get(name) is None for name in term.variables))


def _compute_lag_contrast(residuals: Floats, group_codes: Ints) -> tuple[float, float]:
    """Return the sum of lag-one products minus that of as many average within-group pairs, and its variance.

    `residuals` is (occasion_count, draw_count), sorted by group and then by time.
    """
    sizes = np.bincount(group_codes)
    summation, adjacent_fraction = build_summation_matrix(group_codes, len(sizes)), 2 / np.maximum(sizes, 2)
    first_indices = np.flatnonzero(group_codes[1:] == group_codes[:-1])

    def split_pair_sums(values: Floats) -> tuple[np.ndarray, np.ndarray]:
        products = np.mean(values[first_indices] * values[first_indices + 1], axis=1)
        adjacent = np.bincount(group_codes[first_indices], products, len(sizes))
        return adjacent, np.mean(_sum_pair_products(values, summation), axis=1) - adjacent

    (adjacent, distant), (adjacent_squares, distant_squares) = split_pair_sums(residuals), split_pair_sums(residuals**2)
    contrast = (1 - adjacent_fraction) @ adjacent - adjacent_fraction @ distant
    variance = (1 - adjacent_fraction) ** 2 @ adjacent_squares + adjacent_fraction**2 @ distant_squares
    return float(contrast), float(variance)


def _sum_pair_products(values: Floats, summation: Any) -> Floats:
    """Return each group's sum of products over all pairs of its rows of `values`."""
    return ((summation @ values) ** 2 - summation @ values**2) / 2


def check_clusters(context: ScoreTestContext, requested: dict[str, Ints]) -> Iterator[CheckResult]:
    """Test for clustering by the `requested` columns, and by grouping factors without normal effects in a part."""
    spec, factor_codes = context.design.spec, context.design.rows.codes
    for name, codes in {**factor_codes, **requested}.items():
        for part in context.parts:
            is_modelled = name in factor_codes and any(effect.part == part for effect in spec.factors[name].effects)
            if is_modelled and name not in requested and not context.sampler.is_discrete:
                continue
            statistic = _compute_clustering_statistic(*_select_independent_units(context, part, codes))
            if statistic is None:
                continue
            advice = _suggest_cluster_terms(context, part, name, codes)
            response = RESPONSE_DESCRIPTIONS[part]
            diagnosis = f"Rows with the same {name} are more correlated in {response} than the model allows."
            yield CheckResult(
                "clustering", part, statistic, f"clustering by {name} in {response}", diagnosis, advice, name
            )


def _suggest_cluster_terms(context: ScoreTestContext, part: str, name: str, codes: Ints) -> str:
    """Suggest a random intercept for the clusters `codes`, unless `part` has one, or a fixed factor, for them."""
    design, spec = context.design, context.design.spec
    factor_names = [factor for factor, other in design.rows.codes.items() if _is_same_partition(codes, other)]
    if factor_names and part not in spec.parts:
        return "Try zeros='hurdle', which gives the zeros separate random effects."
    if any("Intercept" in list_random_terms(spec, factor, part) for factor in factor_names):
        if context.sampler.is_discrete:
            return "Try more classes=, or normal effects."
        return f"Try a further random slope by {name}, or a predictor that tells its levels apart."
    factor_terms = [term for term in spec.parts.get(part, spec.parts["count"]).terms if len(term.variables) == 1]
    for variable in (variable for term in factor_terms for variable in term.variables if spec.predictors[variable]):
        if _is_same_partition(codes, pd.factorize(design.frame[variable])[0]):
            return f"The model has a fixed effect of {variable}. {suggest_families(spec)}"
    group = factor_names[0] if factor_names else quote_column(name)
    return f"Try adding (1 | {group}) to {get_formula_argument(spec, part)}."


def _is_same_partition(codes: Ints, other_codes: Ints) -> bool:
    codes, other_codes = codes[codes >= 0], other_codes[codes >= 0]
    return is_nested_in(codes, other_codes) and is_nested_in(other_codes, codes)


def _select_independent_units(context: ScoreTestContext, part: str, codes: Ints) -> tuple[Floats, Ints]:
    """Return (unit_count, draw_count) values that are independent under the model, and each unit's cluster.

    The random intercepts of a factor nested in the clusters absorb the cluster effects, so they are the units.
    Otherwise the units are the rows' residuals.
    """
    design = context.design
    for name, factor in sorted(design.spec.factors.items(), key=lambda item: len(item[1].levels)):
        level_clusters = np.full(len(factor.levels), -1)
        level_clusters[design.rows.codes[name]] = codes
        is_finer = len(factor.levels) > codes.max() + 1
        is_nested = is_finer and np.array_equal(level_clusters[design.rows.codes[name]], codes)
        for index, effect in enumerate(factor.effects):
            if is_nested and effect.part == part and effect.term == "Intercept":
                means = context.fit.posterior.mean[name][:, [index]]
                if means.std() > 1e-2:
                    weights = design.pseudo_weights.levels[name] if design.pseudo_weights else np.ones(len(means))
                    return weights[:, np.newaxis] * (means - np.average(means, 0, weights)), level_clusters
    # Centre the residuals: a wrong family shifts them all, which is not clustering.
    residuals, row_mask = context.observed.compute_residual(part), (context.sampler.y > 0) | (part == "occurrence")
    weights = context.weights * row_mask
    return (weights * (residuals - np.average(residuals, 1, weights, keepdims=True))).T, codes


def _compute_clustering_statistic(values: Floats, codes: Ints) -> Statistic | None:
    """Return the variance-component score test, or `None` if no cluster has two informative units."""
    values, codes = values[codes >= 0], codes[codes >= 0]
    summation = build_summation_matrix(codes, codes.max() + 1)
    total = _sum_pair_products(values, summation).mean(axis=1).sum()
    variances = _sum_pair_products(values**2, summation).mean(axis=1)
    if not variances.sum() > 1e-12:
        return None
    z = total / np.sqrt(variances.sum())
    # A large cluster contributes a chi-square with 1 df, so use the chi-square with the same skewness as the total.
    df = variances.sum() ** 3 / np.sum(variances**1.5) ** 2
    return Statistic(float(z), float(special.chdtrc(df, max(df + z * np.sqrt(2 * df), 0))))
