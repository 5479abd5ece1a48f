"""Ambiguous values that `read_table` records, and that are errors only if a model uses their column.

The record is in `DataFrame.attrs`, which pandas passes on to subsets and columns. It is JSON text, because pandas
deep-copies `attrs` in every operation and writes it to Parquet files.
"""

import json
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from hurdlemix.errors import DataError

_VALUE_LABELS_KEY = "hurdlemix.value_labels"
_SPELLINGS_KEY = "hurdlemix.spellings"


def record_value_labels(table: pd.DataFrame, labels: dict[str, list[tuple[float, str]]]) -> None:
    """Record, by column, the (value, label) pairs that may be missing-value codes and not measurements."""
    if labels:
        table.attrs[_VALUE_LABELS_KEY] = json.dumps(labels)


def record_spellings(table: pd.DataFrame, spellings: dict[str, tuple[str, str]]) -> None:
    """Record, by column, two different cells that were parsed as the same number."""
    if spellings:
        table.attrs[_SPELLINGS_KEY] = json.dumps(spellings)


def check_value_labels(table: pd.DataFrame, names: list[str]) -> None:
    """Raise DataError if one of the columns `names` still holds a value recorded by `record_value_labels`."""
    labels = _parse_record(table.attrs.get(_VALUE_LABELS_KEY, "{}"))
    for name in filter(labels.__contains__, names):
        for value, label in labels[name]:
            if table[name].dtype.kind in "iuf" and (table[name] == value).any():
                raise DataError(
                    f"Column {name!r} has unlabelled numbers and the value {value:g}, labelled {label!r}, which may "
                    f"be a code. Pass `read_table` missing=[{label!r}] if it means a missing value, or column_types="
                    f"{{{name!r}: 'number'}} or 'label' (on the command line, --missing or --column-types)."
                )


def check_distinct_labels(column: pd.Series) -> None:
    """Raise DataError if storing `column` as floats may have merged levels. Call this on a column used as a factor."""
    if column.dtype.kind != "f":
        return
    name = column.name
    if spellings := _parse_record(column.attrs.get(_SPELLINGS_KEY, "{}")).get(name):
        raise DataError(
            f"Column {name!r} is used as a factor, but {spellings[0]!r} and {spellings[1]!r} in its file were read as "
            f"the same number. Pass `read_table` column_types={{{name!r}: 'label'}} to keep them distinct, or 'number' "
            "to merge them (on the command line, --column-types)."
        )
    values = np.abs(column.to_numpy(na_value=np.nan))
    if (np.isfinite(values) & (values >= 2.0 ** (np.finfo(values.dtype).nmant + 1))).any():
        raise DataError(
            f"Column {name!r} is used as a factor, but its values are too large for {column.dtype} to keep "
            "distinct IDs apart: read the IDs from their source as text or as integers."
        )


@lru_cache(maxsize=8)
def _parse_record(record: str) -> dict[Any, Any]:
    return json.loads(record)
