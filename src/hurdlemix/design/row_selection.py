"""Selects the rows to fit: those with no missing value and a positive weight."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from hurdlemix.arrays import Flags, Floats, Ints
from hurdlemix.design import limits, screening
from hurdlemix.design.columns import RowLocator, Values, combine_masks, make_frame, read_column, to_floats
from hurdlemix.design.encoding import to_whole_numbers
from hurdlemix.design.types import MissingResponseRows, Options
from hurdlemix.errors import DataError, Problem, format_names
from hurdlemix.runtime.threads import map_columns

_WEIGHTS_ADVICE = "weights count repeats of a row, so pass survey weights as sampling_weights="


def select_complete_rows(
    table: Mapping[str, pd.Series], index: pd.Index, options: Options, response: str | None
) -> tuple[dict[str, Values], Ints | None, list[Problem], MissingResponseRows | None]:
    """Read the columns and drop the rows that have a missing value or a weight of 0.

    Returns:
        The remaining rows of each column; their indices, or None if no row was dropped; the problem that reports
        the dropped rows, if any; and the rows whose response alone is missing, if any, without their weights.
    """
    if not len(index):
        raise DataError("The table has no rows: check the file, and any filter that was applied.")
    columns: dict[str, Values] = {}
    missing: dict[str, Flags] = {}
    for name, column_data in zip(table, map_columns(read_column, list(table.values()), len(index)), strict=True):
        columns[name], mask = column_data
        if mask is not None:
            missing[name] = mask
    weight_names = options.sampling_weight_columns if options.weights is None else [options.weights]
    read_values = _read_sampling_weights if options.weights is None else read_weights
    zero_weight_mask = np.zeros(len(index), dtype=bool) if weight_names else None
    if zero_weight_mask is not None:
        for name in weight_names:
            present = np.flatnonzero(~missing[name]) if name in missing else np.arange(len(index))
            zero_weight_mask[present] |= read_values(name, columns[name][present], RowLocator(index, present)) == 0
        missing = {name: mask & ~zero_weight_mask for name, mask in missing.items()}
    incomplete = combine_masks(list(missing.values()))
    dropped_count = 0 if incomplete is None else int(incomplete.sum())
    problems = [screening.report_dropped_rows(missing, dropped_count, len(index))] if dropped_count else []
    excluded_mask = combine_masks([incomplete, zero_weight_mask])
    if excluded_mask is None or not excluded_mask.any():
        return columns, None, problems, None
    if excluded_mask.all():
        missing_columns = sorted(missing, key=lambda name: -missing[name].sum())
        cause = (
            f"a missing value in {format_names(missing_columns)}"
            if dropped_count
            else f"a weight of 0 in {format_names(weight_names)}"
        )
        raise DataError(f"No rows are left: every row has {cause}; correct the data, or leave that column out.")
    row_indices = np.flatnonzero(~excluded_mask)
    missing_response = None
    if response is not None and response in missing:
        selected_mask = missing.pop(response)
        for mask in missing.values():
            selected_mask = selected_mask & ~mask
        if len(indices := np.flatnonzero(selected_mask)):
            others = {name: values[indices] for name, values in columns.items() if name != response}
            missing_response = MissingResponseRows(indices, make_frame(others, len(indices)), None)
    return {name: values[row_indices] for name, values in columns.items()}, row_indices, problems, missing_response


def _read_sampling_weights(name: str, values: Values, locator: RowLocator) -> Floats:
    weights = to_floats(name, values, locator)
    if (is_invalid := ~np.isfinite(weights) | (weights < 0)).any():
        row = int(is_invalid.argmax())
        raise DataError(
            f"The sampling weights in {name!r} must be finite and not negative, but {locator.format_row(row)} has "
            f"{weights[row]:.15g}: give a row outside the subpopulation a weight of 0."
        )
    return weights


def read_weights(name: str, values: Values, locator: RowLocator) -> Floats:
    weights = to_whole_numbers(name, values, locator, 0, _WEIGHTS_ADVICE)
    if weights.max(initial=0) > limits.MAX_TOTAL_WEIGHT or weights.sum() > limits.MAX_TOTAL_WEIGHT:
        raise DataError(f"The weights in {name!r} add up to more than the limit of {limits.MAX_TOTAL_WEIGHT:.0e}.")
    return weights
