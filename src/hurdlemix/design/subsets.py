"""Designs and rows derived from others: fewer rows, repeated rows, another response."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from hurdlemix.arrays import Ints, take_columns
from hurdlemix.design import limits, screening
from hurdlemix.design.columns import read_column
from hurdlemix.design.encoding import count_design_columns, make_read_only, map_arrays
from hurdlemix.design.positive_smooths import fit_positive_smooths
from hurdlemix.design.specification_checks import report_offset_scale
from hurdlemix.design.types import Design, MissingResponseRows, ModelMatrices, SamplingDesign
from hurdlemix.errors import DataError
from hurdlemix.tables import to_frame


def take_rows(rows: ModelMatrices, selection: Any) -> ModelMatrices:
    """Select rows by a mask, a slice, or indices that may repeat."""
    if isinstance(selection, slice) or np.asarray(selection).dtype == bool:
        selection = np.arange(rows.row_count)[selection]
    row_indices = np.asarray(selection, dtype=np.intp)
    # Taking along the last axis of the transpose keeps Fortran order.
    return map_arrays(rows, len(row_indices), lambda array: take_columns(array.T, row_indices).T)


def replace_response(design: Design, y: Any, name: str | None = None) -> Design:
    """Replace the response with `y`, of shape (row_count,), and drop the rows where it is missing."""
    name = name or design.spec.response or "y"
    if np.shape(y) != (design.rows.row_count,):
        raise DataError(
            f"The response {name!r} needs {design.rows.row_count:,} values in one column, not {np.shape(y)}."
        )
    values, missing = read_column(pd.Series(y, name=name))
    if missing is not None:
        if missing.all():
            raise DataError(f"No rows are left: every row has a missing value in {name!r}; check how it was read.")
        problem = screening.report_dropped_rows({name: missing}, int(missing.sum()), len(missing))
        design = replace(
            _take_design_rows(design, np.flatnonzero(~missing)),
            problems=(*design.problems, problem),
            missing_response=_add_missing_response_rows(design, np.flatnonzero(missing)),
        )
        values = values[~missing]
    locator = design.locator
    numbers = screening.read_response(design.spec.distribution, name, values, design.rows.trials, locator)
    columns = dict(design.columns)
    grouping = [column for factor in design.spec.factors.values() for column in factor.variables]
    grouping += [column for term in design.spec.structured.values() for column in term.variables]
    options = design.spec.options
    option_columns = [
        options.weights,
        options.trials,
        options.cluster,
        options.strata,
        *options.sampling_weight_columns,
    ]
    if name not in (*design.spec.predictors, *grouping, *option_columns):
        columns[name] = numbers
    design = fit_positive_smooths(replace(design, spec=replace(design.spec, response=name), y=numbers, columns=columns))
    problems = [problem for problem in design.problems if problem.kind != "offset_scale"]
    return replace(design, problems=(*report_offset_scale(design), *problems))


def expand_weights(design: Design) -> Design:
    """Repeat each row as many times as its frequency weight."""
    if design.weights is None:
        return design
    limits.check_cells(design.nobs, count_design_columns(design.spec), "this method repeats each row by its weight")
    expanded = _take_design_rows(design, np.repeat(np.arange(design.rows.row_count), design.weights.astype(np.intp)))
    return replace(expanded, weights=None)


def get_source_column(design: Design, name: str) -> pd.Series:
    """Return any column of the caller's table, at the kept rows and indexed like `design.frame`."""
    if name in design.columns:
        return design.frame[name].copy()
    if design.source is None:
        raise DataError(f"This copy of the model holds only the columns that it uses, and {name!r} is not one.")
    series = to_frame(design.source, [name])[name]
    if len(series) != len(design.index):
        raise DataError(f"Column {name!r} has {len(series):,} rows, but the model's table had {len(design.index):,}.")
    return series.take(design.row_indices).reset_index(drop=True)


def _add_missing_response_rows(design: Design, row_indices: Ints) -> MissingResponseRows:
    """Return `design.missing_response` extended by some of the design's rows."""
    frame = design.frame.take(row_indices).drop(columns=[design.spec.response], errors="ignore")
    table_indices = design.row_indices[row_indices]
    weights = None if design.average_weights is None else design.average_weights[row_indices]
    if (previous := design.missing_response) is not None:
        frame, table_indices = pd.concat([previous.frame, frame]), np.append(previous.row_indices, table_indices)
        if previous.weights is not None:
            weights = np.append(previous.weights, np.ones(len(row_indices)) if weights is None else weights)
    return MissingResponseRows(table_indices, frame.reset_index(drop=True), weights)


def _take_design_rows(design: Design, row_indices: Ints) -> Design:
    return replace(
        design,
        rows=take_rows(design.rows, row_indices),
        y=None if design.y is None else make_read_only(design.y[row_indices]),
        weights=None if design.weights is None else make_read_only(design.weights[row_indices]),
        columns={name: values[row_indices] for name, values in design.columns.items()},
        kept_indices=make_read_only(design.row_indices[row_indices]),
        sampling=None if design.sampling is None else _take_sampling_rows(design.sampling, row_indices),
    )


def _take_sampling_rows(sampling: SamplingDesign, row_indices: Ints) -> SamplingDesign:
    if (weights := sampling.weights) is not None:
        weights = replace(weights, population=weights.population[row_indices], rows=weights.rows[row_indices])
    if sampling.cluster_codes is None:
        return replace(sampling, stratum_codes=sampling.stratum_codes[row_indices], weights=weights)
    return replace(sampling, cluster_codes=sampling.cluster_codes[row_indices], weights=weights)
