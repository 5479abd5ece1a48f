"""Detection of summary rows, which must not be fitted as observations."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from hurdlemix.arrays import Floats
from hurdlemix.errors import DataError

_match_summary_label = re.compile(r"(?:(?:grand |sub-?)?totals?|sum|mean|average):?", re.IGNORECASE).fullmatch
_MAX_COLUMN_COUNT = 50
_TRAILING_ROW_COUNT = 3  # a row of sums may be followed by rows of means and SDs
_MAX_SUBTOTAL_COUNT = 5
# A match is accepted as a coincidence below these counts of nonzero summands, or in a smaller fraction of columns.
_MIN_COLUMN_SUMMANDS = 3
_MIN_TOTAL_SUMMANDS = 5
_MIN_MATCH_FRACTION = 0.25
_ROUNDING_TOLERANCE = 1e-4  # relative, for sums of decimals


def check_no_summary_row(columns: list[pd.api.extensions.ExtensionArray | np.ndarray]) -> None:
    """Raise DataError if the first or a final row is a total, or a row labelled as a total sums the rows above it."""
    row_count = len(columns[0])
    numeric_columns = [column for column in columns if isinstance(column, np.ndarray) and column.dtype.kind in "if"]
    numeric_columns = numeric_columns[:_MAX_COLUMN_COUNT]
    candidates = [(index, slice(index)) for index in range(max(row_count - _TRAILING_ROW_COUNT, 1), row_count)]
    candidates.append((0, slice(1, None)))
    for labels in (pd.Series(column) for column in columns if column.dtype == "str"):
        last_label = labels.iloc[-1]
        if isinstance(last_label, str) and _match_summary_label(last_label) and (labels == last_label).sum() == 1:
            raise DataError(f"its last row is marked {last_label!r} and would count as an observation; remove that row")
        is_total = pc.match_substring(pc.ascii_lower(pa.array(labels)), "total").fill_null(False)
        indices = np.flatnonzero(is_total)[:_MAX_SUBTOTAL_COUNT]
        candidates += [(index, slice(start, index)) for start, index in zip([0, *indices + 1], indices, strict=False)]
    for row_index, summed_rows in candidates:
        if _is_sum_row([(column[row_index], column[summed_rows]) for column in numeric_columns]):
            raise DataError(
                f"row {row_index} (counting from 0) is the sum of other rows, and a total would count as an "
                "observation; remove that row, or move it to the middle of the table if it is an observation"
            )


def _is_sum_row(columns: list[tuple[float, Floats]]) -> bool:
    """Return whether enough of the (value, summands) pairs match. Sums of signed values often match by chance."""
    filled_count = match_count = summand_count = 0
    for value, summands in columns:
        if not value > 0 or (summands < 0).any():
            continue
        filled_count += 1
        total = np.nansum(summands)
        tolerance = 0 if total == np.round(total) else _ROUNDING_TOLERANCE * total
        if np.isfinite(total) and abs(value - total) <= tolerance:
            nonzero_count = np.count_nonzero(summands > 0)
            if nonzero_count >= _MIN_COLUMN_SUMMANDS:
                match_count += 1
                summand_count += int(nonzero_count)
    return summand_count >= _MIN_TOTAL_SUMMANDS and match_count >= _MIN_MATCH_FRACTION * filled_count
