"""Converts pandas, Polars, Arrow and dict tables to pandas."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from hurdlemix.errors import DataError, FormulaError, format_names, suggest_name
from hurdlemix.tables.ambiguities import check_value_labels


class UnknownColumnError(FormulaError, DataError):
    """The model names a column that the table lacks. Either could be at fault, so it is both kinds of error."""


def get_column_names(data: Any) -> list[Any]:
    """Return the column names of a pandas, Polars or Arrow table, or of a dict of columns."""
    if isinstance(data, Mapping):
        return list(data)
    return data.columns.tolist() if isinstance(data, pd.DataFrame) else list(_wrap_table(data).columns)


def require_columns(required: Iterable[str], available: list[Any], advice: str = "") -> None:
    """Raise DataError if a `required` column is absent from `available` or occurs in it twice."""
    counts = Counter(available)
    for name in required:
        if counts[name] == 0:
            hint = (
                suggest_name(name, available)
                or advice
                or f" Its columns are {format_names(available, max_count=12) or 'none'}."
            )
            raise UnknownColumnError(f"The table has no column {name!r}.{hint}")
        if counts[name] > 1:
            raise DataError(f"The table has {counts[name]} columns named {name!r}: rename all but one.")


def to_frame(data: Any, columns: Iterable[str] | None = None) -> pd.DataFrame:
    """Return `columns` of `data` as a DataFrame, which may share memory with it.

    Args:
        data: A pandas, Polars or Arrow table, or a dict of columns.
        columns: The columns that a model uses, which are validated. By default, all columns, unvalidated.
    """
    available = get_column_names(data)
    names = available if columns is None else list(dict.fromkeys(columns))
    if columns is not None:
        require_columns(names, available)
    if isinstance(data, pd.DataFrame):
        if columns is None:
            return data.copy(deep=False)
        check_value_labels(data, names)
        return data.take(_get_indices(names, available), axis=1)
    if isinstance(data, Mapping):
        # If no column is requested, the first one still gives the row count.
        return _convert_dict({name: data[name] for name in names or available[:1]})[names]
    table = _wrap_table(data)
    if not names:
        return pd.DataFrame(index=pd.RangeIndex(len(table)))
    table = table.select(nw.nth(_get_indices(names, available)))
    frame = table.to_pandas()
    for name, dtype in table.schema.items():
        if dtype == nw.Categorical and table.implementation.is_polars():
            # Polars orders these alphabetically, but exports them in order of appearance.
            frame[name] = frame[name].cat.reorder_categories(frame[name].cat.categories.sort_values())
    return restore_large_integers(frame, lambda name: table[name].to_list())


def to_series_dict(data: Any, columns: Iterable[str]) -> tuple[dict[str, pd.Series], pd.Index]:
    """Return the columns that `to_frame` would, and their index, without the cost of building a DataFrame."""
    names = list(dict.fromkeys(columns))
    if isinstance(data, pd.DataFrame):
        require_columns(names, get_column_names(data))
        check_value_labels(data, names)
    else:
        data = to_frame(data, names)
    return {name: data[name] for name in names}, data.index


def make_snapshot(data: Any) -> Any:
    """Return a table that later edits of `data` do not affect. Only a dict's columns need a deep copy."""
    if isinstance(data, pd.DataFrame):
        return data.copy(deep=False)
    if isinstance(data, Mapping):
        return {name: copy(column) for name, column in data.items()}
    return _wrap_table(data).clone().to_native()


def restore_large_integers(frame: pd.DataFrame, get_values: Callable[[str], Any]) -> pd.DataFrame:
    """Restore, as nullable integers, the columns that lost digits when a null made pandas convert them to floats.

    Args:
        frame: The converted table, which is modified.
        get_values: Returns the original values of the named column.
    """
    for name in frame.columns[frame.dtypes == "float64"]:
        floats = frame[name].to_numpy()
        if (np.abs(floats) >= 2**53).any() and np.isnan(floats).any():
            values = get_values(name)
            if pd.api.types.infer_dtype(np.array(values, dtype=object)) in ("integer", "integer-na"):
                frame[name] = pd.array(values, dtype="UInt64" if np.nanmax(floats) >= 2**63 else "Int64")
    return frame


def _get_indices(names: list[str], available: list[Any]) -> list[int]:
    index_by_name = {name: index for index, name in enumerate(available)}
    return [index_by_name[name] for name in names]


def _wrap_table(data: Any) -> Any:
    try:
        return nw.from_native(data, eager_only=True)
    except TypeError:
        advice = " Read a file with `read_table(path)` first." if isinstance(data, str) else ""
        advice = " Call `.collect()` on it first." if hasattr(data, "collect") else advice
        raise DataError(
            f"The data must be a pandas, Polars or Arrow table or a dict of columns, not {type(data).__name__}.{advice}"
        ) from None
    except ValueError as error:
        raise DataError(f"The table cannot be used: {str(error).splitlines()[0]}") from None


def _convert_dict(columns: dict[str, Any]) -> pd.DataFrame:
    indexes = [column.index for column in columns.values() if isinstance(column, pd.Series)]
    if not all(index.equals(indexes[0]) for index in indexes):
        raise DataError("The Series in the dict have different indexes: join them in a DataFrame first.")
    is_single_row = all(pd.api.types.is_scalar(column) for column in columns.values())
    try:
        frame = pd.DataFrame(columns, index=[0] if columns and is_single_row else None, copy=False)
    except (ValueError, TypeError):
        raise DataError(f"The columns {format_names(columns)} must be one-dimensional and of one length.") from None
    return restore_large_integers(frame, columns.__getitem__)
