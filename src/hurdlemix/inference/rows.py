"""The rows that a method works on, and their division into blocks."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from hurdlemix.arrays import Ints, split_indices
from hurdlemix.design import encode_table, find_coordinate_extrapolation, find_exposure_extrapolation, take_rows
from hurdlemix.design.types import Design, ModelMatrices, Spec
from hurdlemix.errors import DataError, Problem
from hurdlemix.inference.fitted import Fitted
from hurdlemix.inference.problem_warnings import warn_of_problems
from hurdlemix.runtime.threads import map_blocks
from hurdlemix.tables import to_frame

Result = TypeVar("Result")

BLOCK_ROW_COUNT = 8192


def encode_rows(fit: Fitted, data: Any, method_name: str, groups: bool) -> tuple[ModelMatrices, pd.Index]:
    """Return one row for each row of `data`, or of the table that was fitted, and their index."""
    if data is not None:
        rows = encode_table(fit.spec, data, groups=groups)
        warn_of_problems(list_extrapolation_problems(fit.spec, rows))
        return rows, to_frame(data, []).index
    design = fit.require_design(f"{method_name} without new data")
    if design.rows.row_count == len(design.index):
        return design.rows, design.index
    if design.source is not None:
        # The fit never checked the rows that it dropped. If they cannot be encoded, they count as missing.
        with suppress(DataError):
            return encode_table(fit.spec, _read_source_table(design), groups=groups), design.index
    fitted_rows = design.frame.set_axis(design.row_indices).reindex(range(len(design.index)))
    return encode_table(fit.spec, fitted_rows, groups=groups), design.index


def list_extrapolation_problems(spec: Spec, rows: ModelMatrices) -> list[Problem]:
    messages = [*find_exposure_extrapolation(spec, rows), *find_coordinate_extrapolation(spec, rows)]
    return [Problem("extrapolation", message) for message in messages]


def list_group_columns(spec: Spec) -> list[str]:
    """Return the columns that give the levels, times and locations of the random effects."""
    variables = [item.variables for item in spec.factors.values()] + [
        item.variables for item in spec.structured.values()
    ]
    return list(dict.fromkeys(name for names in variables for name in names))


def list_independent_codes(spec: Spec, rows: ModelMatrices) -> list[Ints]:
    """Return, for each bar and structured term, codes (row_count,) whose distinct values have independent effects."""
    series = [item.codes * (spec.structured[name].matrix is None) for name, item in rows.structured.items()]
    return [*rows.codes.values(), *series]


def _read_source_table(design: Design) -> pd.DataFrame:
    """Return the caller's table, with any level that only dropped rows have made missing."""
    spec = design.spec
    frame = to_frame(design.source, [*spec.predictors, *list_group_columns(spec), *filter(None, [spec.options.trials])])
    for name, levels in spec.predictors.items():
        if levels is not None:
            frame[name] = frame[name].where(frame[name].isin(frame[name].iloc[design.row_indices].unique()))
    return frame


def number_new_levels(spec: Spec, rows: ModelMatrices, data: Any) -> ModelMatrices:
    """Number the unseen levels after the fitted ones. A row with no label is a level of its own."""
    codes = dict(rows.codes)
    for name, factor in spec.factors.items():
        unseen = np.flatnonzero(codes[name] < 0)
        if len(unseen):
            labels = np.arange(len(unseen), dtype=float)
            if data is not None:
                table = to_frame(data, list(factor.variables)).iloc[unseen]
                numbers = table.groupby(list(factor.variables), sort=False, observed=True).ngroup().to_numpy(float)
                labels = np.where(np.isnan(numbers), -1 - labels, numbers)
            codes[name] = codes[name].astype(np.intp)
            codes[name][unseen] = len(factor.levels) + np.unique(labels, return_inverse=True)[1]
    return replace(rows, codes=codes)


def split_row_indices(row_count: int, block_size: int = BLOCK_ROW_COUNT) -> list[Ints]:
    """Return the indices of the rows in blocks. No rows give one empty block, so results keep their columns."""
    return split_indices(np.arange(row_count), block_size) or [np.arange(0)]


def map_row_blocks(
    function: Callable[[ModelMatrices], Result], rows: ModelMatrices, size: int = BLOCK_ROW_COUNT
) -> list[Result]:
    """Apply `function` to each block of rows, in order, on every core."""
    blocks = split_row_indices(rows.row_count, size)
    return map_blocks(lambda block: function(rows if len(blocks) == 1 else take_rows(rows, block)), blocks)


def convert_records_to_columns(records: Sequence[Sequence[Any]], types: Mapping[str, type]) -> dict[str, np.ndarray]:
    """Return a table's records as typed columns, also when there are none."""
    return {name: np.array([record[i] for record in records], dtype=types[name]) for i, name in enumerate(types)}
