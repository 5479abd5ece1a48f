"""Reads the sampling design of a robust or survey fit: its clusters, strata and weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design.columns import Labels, RowLocator, drop_unused_levels, read_column
from hurdlemix.design.groups import is_nested_in
from hurdlemix.design.types import Design, PseudoWeights, SamplingDesign
from hurdlemix.errors import DataError, Problem, format_names

_MIN_CLUSTER_COUNT = 3
_MAX_WEIGHTED_FACTOR_COUNT = 2
_CONSTANT_TOLERANCE = 1e-9  # relative, between the group weights of one level's rows


def add_sampling_design(design: Design, table: Mapping[str, pd.Series]) -> Design:
    """Return `design` with the sampling design that its options describe.

    Args:
        design: Its columns must include the weights.
        table: Every row of the cluster, stratum and grouping columns, since dropped rows keep their clusters.
    """
    options, locator = design.spec.options, design.locator
    factor_names = _sort_nested_factors(design)
    columns, label_codes = dict(design.columns), {}
    for option in ("cluster", "strata"):
        if (name := getattr(options, option)) is None:
            continue
        label_codes[option] = _factorize_columns([table[name]])
        if (is_missing := label_codes[option][design.row_indices] < 0).any():
            row = locator.format_row(int(is_missing.argmax()))
            raise DataError(f"The {option} column {name!r} is missing in {row}: every fitted row needs a value.")
        if name not in columns:
            values = read_column(table[name])[0][design.row_indices]
            columns[name] = drop_unused_levels(values) if isinstance(values, Labels) else values

    unit_codes = label_codes.get("cluster")
    if factor_names:
        factor = design.spec.factors[factor_names[-1]]
        for option, codes in label_codes.items():
            if not is_nested_in(design.rows.codes[factor.name], codes[design.row_indices]):
                raise DataError(
                    f"The values of {option}={getattr(options, option)!r} split a group of {factor.name!r}, whose rows "
                    "share a random effect: name a column that is constant within each group, or give distinct "
                    "groups distinct labels."
                )
        if unit_codes is None:
            unit_codes = _factorize_columns([table[name] for name in factor.variables])
    sampling, stratum_indices = _index_clusters(design, unit_codes, label_codes.get("strata"))
    counts = np.bincount(sampling.stratum_codes, design.weights if unit_codes is None else None)
    if counts.sum() < _MIN_CLUSTER_COUNT:
        raise DataError(
            f"A cluster-robust covariance needs at least {_MIN_CLUSTER_COUNT} clusters; there are {counts.sum():.0f}."
        )
    problems = design.problems
    if options.strata is not None and (is_singleton := counts + sampling.empty_counts == 1).any():
        labels = pd.unique(table[options.strata].dropna())[stratum_indices[is_singleton]]
        problems = (_report_singleton_strata(options.strata, list(labels)), *problems)
    if design.spec.sampling_weight_column is not None:
        sampling = replace(sampling, weights=_scale_weights(design, factor_names, locator))
    return replace(design, sampling=sampling, columns=columns, problems=problems)


def _sort_nested_factors(design: Design) -> list[str]:
    """Return the grouping factors from the innermost to the outermost, and refuse crossed ones."""
    factors, codes = design.spec.factors, design.rows.codes
    names = sorted(factors, key=lambda name: -len(factors[name].levels))
    if not all(is_nested_in(codes[inner], codes[names[-1]]) for inner in names[:-1]):
        raise DataError(
            f"A cluster-robust or survey covariance needs independent clusters, and the crossed factors "
            f"{format_names(names)} leave none: make one of them a fixed effect."
        )
    return names


def _factorize_columns(columns: Sequence[pd.Series]) -> Ints:
    """Return the index of each row's combination of values, or -1 if one is missing."""
    codes = pd.factorize(columns[0])[0]
    for column in columns[1:]:
        codes = _combine_codes(codes, pd.factorize(column)[0])
    return codes


def _combine_codes(first: Ints, second: Ints) -> Ints:
    is_complete, codes = (first >= 0) & (second >= 0), np.full(len(first), -1)
    codes[is_complete] = pd.factorize((first * (second.max() + 1) + second)[is_complete])[0]
    return codes


def _index_clusters(design: Design, unit_codes: Ints | None, strata: Ints | None) -> tuple[SamplingDesign, Ints]:
    """Number the clusters and the strata that have a fitted row. Return also those strata's values of `strata`.

    Both arrays cover the caller's whole table. With no `unit_codes`, each row is a cluster.
    """
    fitted_rows = design.row_indices
    if strata is None:
        strata = np.zeros(len(design.index), dtype=np.intp)
    elif unit_codes is not None:
        unit_codes = _combine_codes(strata, unit_codes)  # cluster numbers may restart in each stratum
    if unit_codes is None:
        cluster_codes, unit_strata, fitted_units = None, strata, fitted_rows
    else:
        cluster_codes, fitted_units = pd.factorize(unit_codes[fitted_rows])
        unit_strata, has_unit = np.zeros(unit_codes.max() + 1, dtype=np.intp), unit_codes >= 0
        unit_strata[unit_codes[has_unit]] = strata[has_unit]
    stratum_codes, stratum_indices = pd.factorize(unit_strata[fitted_units])
    empty_counts = np.zeros(len(stratum_indices), dtype=np.intp)
    if design.spec.options.is_survey:
        empty_counts = np.bincount(unit_strata[unit_strata >= 0])[stratum_indices] - np.bincount(stratum_codes)
    return SamplingDesign(cluster_codes, stratum_codes, empty_counts), stratum_indices


def _report_singleton_strata(name: str, labels: list[object]) -> Problem:
    return Problem(
        "singleton_stratum",
        f"In {name!r}, {format_names(labels)} {'has' if len(labels) == 1 else 'each have'} only one cluster, whose "
        "score is therefore centred on the grand mean. That overstates the variance: merge it with a similar stratum.",
    )


def _scale_weights(design: Design, factor_names: list[str], locator: RowLocator) -> PseudoWeights:
    """Scale the weights within each level to sum to its number of members (Pfeffermann et al. 1998, method 2)."""
    if len(factor_names) > _MAX_WEIGHTED_FACTOR_COUNT:
        raise DataError(
            f"A weighted fit has a limit of {_MAX_WEIGHTED_FACTOR_COUNT} nested grouping factors, and this "
            f"model has {len(factor_names)}: drop the outermost random effect, and name its column in cluster=."
        )
    population = np.array(design.columns[str(design.spec.sampling_weight_column)], dtype=float)
    # Each stage maps a row to its unit at that stage, and holds the unscaled weight of each unit.
    stages: list[tuple[Ints, Floats]] = [(np.arange(len(population)), population)]
    stages += [
        (design.rows.codes[name], _read_level_weights(design, name, population, locator)) for name in factor_names
    ]
    scaled = [stages[-1][1] / stages[-1][1].max()]
    for (codes, weights), (parent_codes, _) in zip(stages[-2::-1], stages[:0:-1], strict=True):
        parents = np.zeros(len(weights), dtype=np.intp)
        parents[codes] = parent_codes
        scaled.insert(0, weights * (scaled[0] * np.bincount(parents) / np.bincount(parents, weights))[parents])
    rows, *levels = (weights / scaled[0].mean() for weights in scaled)
    return PseudoWeights(population, rows, dict(zip(factor_names, levels, strict=True)))


def _read_level_weights(design: Design, factor_name: str, row_weights: Floats, locator: RowLocator) -> Floats:
    """Return each level's `group_weights`, or else the mean of its `row_weights`."""
    codes, name = design.rows.codes[factor_name], (design.spec.options.group_weights or {}).get(factor_name)
    if name is None:
        return np.bincount(codes, row_weights) / np.bincount(codes)
    values, weights = np.asarray(design.columns[name], dtype=float), np.zeros(codes.max() + 1)
    weights[codes[::-1]] = values[::-1]
    if (differs := np.abs(values - weights[codes]) > _CONSTANT_TOLERANCE * values).any():
        raise DataError(
            f"The group weights in {name!r} must be constant within each level of {factor_name!r}, but "
            f"{locator.format_row(int(differs.argmax()))} differs from its level's first row: pass weights of rows as "
            "sampling_weights=."
        )
    return weights
