"""Builds the design of a planned study from copies of a pilot's groups."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from hurdlemix.arrays import GOLDEN_RATIO_CONJUGATE, Flags, Ints
from hurdlemix.design import limits
from hurdlemix.design.build import build_design
from hurdlemix.design.encoding import count_design_columns, encode_table
from hurdlemix.design.groups import is_nested_in
from hurdlemix.design.types import Design, Spec
from hurdlemix.errors import DataError, format_names
from hurdlemix.tables import to_frame


@dataclass(frozen=True)
class Pilot:
    """The planned rows of a pilot study, which include missing responses and the visits lost to its dropout.

    Attributes:
        table: The model's columns, sorted by group and then by time.
        group_starts: (group_count + 1,): the first row of each group. Similar groups are adjacent.
        visits: (row_count,): the rank of each row's time within its group, from 0.
        nested_columns: The columns whose labels are new in each copy of a group.
    """

    spec: Spec
    table: pd.DataFrame
    group_starts: Ints
    visits: Ints
    nested_columns: list[str]

    @property
    def group_count(self) -> int:
        return len(self.group_starts) - 1

    def plan_study(self, group_count: int, dropout: float) -> tuple[Design, Flags]:
        """Return a design with `group_count` groups, and the mask of its rows that dropout leaves unobserved.

        Groups and dropouts are systematic samples, so each arm keeps its proportion of both.
        """
        spec, pilot_sizes = self.spec, np.diff(self.group_starts)
        row_count = int(group_count * pilot_sizes.mean())
        limits.check_cells(row_count, count_design_columns(spec), "simulate fewer groups")
        source_groups = ((np.arange(group_count) + 0.5) * self.group_count / group_count).astype(np.intp)
        sizes = pilot_sizes[source_groups]
        copy_indices, starts = np.arange(group_count).repeat(sizes), sizes.cumsum() - sizes
        row_indices = np.arange(len(copy_indices)) + (self.group_starts[source_groups] - starts)[copy_indices]
        table = self.table.take(row_indices).reset_index(drop=True)
        for name in self.nested_columns:
            codes, labels = pd.factorize(table[name])
            table[name] = pd.factorize(copy_indices * len(labels) + codes)[0]

        # The pilot's parameters refer to its own centres, scales and knots, so only the group labels are refitted.
        design = build_design(spec.options, table, response=False, formula_version=spec.formula_version)
        factors = {
            name: replace(factor, encoder=replace(spec.factors[name].encoder, groups=factor.encoder.groups))
            for name, factor in design.spec.factors.items()
        }
        if absent := [name for name, levels in spec.predictors.items() if design.spec.predictors[name] != levels]:
            raise DataError(
                f"A study of {group_count} groups lacks a level of {format_names(absent)}: use more groups."
            )
        spec = replace(spec, factors=factors)
        design = replace(design, spec=spec, rows=encode_table(spec, design.frame))

        visits = self.visits[row_indices]
        visit_counts = visits[starts + sizes - 1] + 1
        dropout_counts = np.floor(np.arange(group_count + 1) * dropout + 0.5)
        fractions = (dropout_counts[:-1] * GOLDEN_RATIO_CONJUGATE + 0.5) % 1
        completed_counts = np.minimum(1 + np.floor(fractions * (visit_counts - 1)), visit_counts - 1)
        return design, (np.diff(dropout_counts) > 0)[copy_indices] & (visits >= completed_counts[copy_indices])


def read_pilot(design: Design, group: str | None, time: str | None) -> Pilot:
    """Arrange the rows of `design` by the grouping factor or column `group`, and within it by the column `time`."""
    spec = design.spec
    if group is None and len(spec.factors) > 1:
        raise ValueError(f"The model has the grouping factors {format_names(spec.factors)}: name one in group=.")
    group = next(iter(spec.factors), None) if group is None else group
    group_columns = [] if group is None else spec.factors[group].variables if group in spec.factors else [group]
    table = _read_planned_rows(design, [*group_columns, *filter(None, [time])])
    codes = _compute_level_codes(table, group_columns) if group_columns else np.arange(len(table))
    time = time or _find_time_column(spec, table, codes)
    times = np.arange(len(table)) if time is None else _compute_level_codes(table, [time])
    if time is not None and _is_schedule(codes, times):
        table, codes, times = _restore_final_visits(table, codes, times)

    # Sorting by the predictors that are constant within groups, the coarsest first, stratifies a systematic sample.
    constant_codes = [
        each for name in spec.predictors if is_nested_in(codes, each := _compute_level_codes(table, [name]))
    ]
    constant_codes.sort(key=np.max, reverse=True)
    order = np.lexsort([times, codes, *constant_codes])
    table, codes, times = table.take(order), codes[order], times[order]
    is_start = np.append(True, codes[1:] != codes[:-1])
    visits = np.cumsum(is_start | np.append(True, times[1:] != times[:-1]))

    group_starts = np.append(np.flatnonzero(is_start), len(table))
    visits -= visits[is_start].repeat(np.diff(group_starts))
    return Pilot(spec, table, group_starts, visits, _list_nested_columns(spec, table, codes, group_columns))


def _list_nested_columns(spec: Spec, table: pd.DataFrame, codes: Ints, group_columns: Sequence[str]) -> list[str]:
    """Return the columns of the group and of the factors nested in it, except those that the rest of the model uses."""
    candidates, retained = list(group_columns), list(spec.predictors)
    for factor in spec.factors.values():
        is_nested = is_nested_in(_compute_level_codes(table, factor.variables), codes)
        (candidates if is_nested else retained).extend(factor.variables)
    if group_columns and set(group_columns) <= set(retained):
        raise ValueError(
            f"New groups need new labels of {format_names(group_columns)}, but that is a predictor or a crossed "
            "factor: change group=."
        )
    return [name for name in dict.fromkeys(candidates) if name not in retained]


def _read_planned_rows(design: Design, extra_columns: list[str]) -> pd.DataFrame:
    """Return the rows with complete predictors in the caller's order, each as often as its frequency weight."""
    spec, table = design.spec, design.frame.set_axis(design.row_indices)
    if (missing := design.missing_response) is not None:
        added = missing.frame.set_axis(missing.row_indices)
        for name, levels in spec.predictors.items():
            added = added if levels is None else added[added[name].isin(levels)]
        added = added.astype(table.dtypes[list(spec.predictors)])  # concat keeps the level order only of equal dtypes
        table = pd.concat([table[added.columns], added]).sort_index()
    if absent := [name for name in extra_columns if name not in table]:
        if design.source is None:
            raise DataError(f"This copy of the fit holds only the model's columns, and {absent[0]!r} is not one.")
        source = to_frame(design.source, absent).take(table.index)
        if source.isna().any(axis=None):
            raise DataError(f"group= and time= need complete columns, but {format_names(absent)} has missing values.")
        table = table.assign(**{name: source[name].array for name in absent})
    if (weights := spec.options.weights) is None:
        return table
    frequencies = pd.to_numeric(table[weights]).to_numpy(np.intp)
    limits.check_cells(int(frequencies.sum()), count_design_columns(spec), "power repeats each row by its weight")
    return table.take(np.arange(len(table)).repeat(frequencies)).assign(**{weights: 1})


def _compute_level_codes(table: pd.DataFrame, names: Sequence[str]) -> Ints:
    return table.groupby(list(names), observed=True).ngroup().to_numpy()


def _find_time_column(spec: Spec, table: pd.DataFrame, codes: Ints) -> str | None:
    """Return the first numeric predictor that is a schedule of visits."""
    for name in spec.predictors:
        is_numeric = pd.api.types.is_numeric_dtype(table[name].astype("category").cat.categories)
        if is_numeric and _is_schedule(codes, _compute_level_codes(table, [name])):
            return name
    return None


def _is_schedule(codes: Ints, times: Ints) -> bool:
    """Whether no group repeats a time, and the largest group has every time."""
    time_count = times.max() + 1
    return time_count == np.bincount(codes).max() and len(np.unique(codes * time_count + times)) == len(codes)


def _restore_final_visits(table: pd.DataFrame, codes: Ints, times: Ints) -> tuple[pd.DataFrame, Ints, Ints]:
    """Add the visits after each group's last. They copy that row, except in the columns that the time determines."""
    last_rows = pd.Series(times).groupby(codes).idxmax().to_numpy()
    groups, added_times = np.nonzero(times[last_rows, np.newaxis] < np.arange(times.max() + 1))
    row_by_time = np.unique(times, return_index=True)[1]
    added = table.take(last_rows[groups])
    for name in table:
        if is_nested_in(times, pd.factorize(table[name])[0]):
            added[name] = table[name].array.take(row_by_time[added_times])
    return pd.concat([table, added]), np.append(codes, codes[last_rows[groups]]), np.append(times, added_times)
