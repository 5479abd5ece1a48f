"""Reads a table from a file. Each format is parsed by one library."""

import bz2
import gzip
import lzma
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hurdlemix.errors import DataError, validate_choice
from hurdlemix.runtime.files import resolve_path
from hurdlemix.tables.ambiguities import record_spellings
from hurdlemix.tables.cells import Grid
from hurdlemix.tables.column_types import convert_columns
from hurdlemix.tables.delimited import MAX_TEXT_BYTES, decode_text, split_text
from hurdlemix.tables.frames import restore_large_integers
from hurdlemix.tables.layout import extract_columns
from hurdlemix.tables.numbers import parse_numbers
from hurdlemix.tables.spreadsheets import read_sheet
from hurdlemix.tables.statistical import READER_NAMES, read_statistical_file
from hurdlemix.tables.totals import check_no_summary_row

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_UNSUPPORTED_SUFFIXES = (".rds", ".rda", ".rdata", ".zip", ".json", ".pkl", ".pickle")
_FORMAT_BY_SUFFIX = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], "spreadsheet"),
    **dict.fromkeys([".parquet", ".pq"], "Parquet"),
    **dict.fromkeys(READER_NAMES, "Stata, SPSS or SAS"),
    ".por": "SPSS portable",
}
_OPTIONS_BY_FORMAT = {
    "text": ("separator", "decimal", "encoding"),
    "spreadsheet": ("sheet", "decimal"),
    "Stata, SPSS or SAS": ("encoding",),
}


@dataclass(frozen=True)
class FileContents:
    """A file's typed `table`, and a function that returns the same rows and columns as they were written."""

    table: pd.DataFrame
    get_cells: Callable[[], pd.DataFrame]


def read_table(
    path: str | os.PathLike[str],
    *,
    sheet: str | int | None = None,
    decimal: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    missing: str | float | Iterable[str | float] = (),
    column_types: Mapping[str, str] | None = None,
) -> pd.DataFrame:
    """Read a CSV, TSV, Excel, Parquet, Stata, SPSS or SAS file.

    The extension selects the format; an unknown one means text, which may be compressed (`.gz`, `.bz2`, `.xz`).
    In text and spreadsheets, titles above the header and empty rows are skipped, and a column becomes numeric only
    if every value in it is a number or missing. IDs such as `007`, and words such as `yes`, stay labels.

    Args:
        path: A local file, or a directory of partitioned Parquet files.
        sheet: A spreadsheet's sheet, by name or by index from 0. By default, the first visible one with a table.
        decimal: `"."` or `","`. Needed only if nothing in the file shows which `1,234` means.
        separator: Of a text file, if it is not a comma, semicolon, tab, `|` or single space.
        encoding: Of a text file that is not Unicode or Windows-1252, or of an old Stata, SPSS or SAS file.
        missing: Additional values, or value labels, that mean missing in every column, such as `[-999, "refused"]`.
        column_types: `"label"` or `"number"` by column name, to override the inferred type.

    Returns:
        The table, with rows numbered from 0.

    Raises:
        DataError: The file is absent, damaged or not one table, or an option does not apply to its format.
    """
    options: dict[str, Any] = {"sheet": sheet, "decimal": decimal, "separator": separator, "encoding": encoding}
    return read_file(path, missing=missing, column_types=column_types, **options).table


def read_file(
    path: str | os.PathLike[str],
    *,
    missing: str | float | Iterable[str | float] = (),
    column_types: Mapping[str, str] | None = None,
    label_columns: Iterable[str] = (),
    **options: Any,
) -> FileContents:
    """Read a file with the options of `read_table`. Text cells of any `label_columns` are not parsed as numbers."""
    validate_choice("decimal mark", options.get("decimal"), (None, ".", ","))
    column_types = dict(column_types or {})
    for column_type in column_types.values():
        validate_choice("column type", column_type, ("label", "number"))
    markers = tuple(map(str, [missing] if isinstance(missing, str) or not isinstance(missing, Iterable) else missing))
    file_path = resolve_path(path)
    with _translate_errors(path):
        file_format = _get_format(file_path, options)
        if file_format in ("text", "spreadsheet"):
            grid = (
                read_sheet(file_path, options.get("sheet")) if file_format != "text" else _read_text(file_path, options)
            )
            cell_types = dict.fromkeys(label_columns, "label") | column_types
            table, get_cells = _convert_grid(grid, options.get("decimal"), markers, cell_types)
        else:
            if file_format == "Parquet":
                table = _read_parquet(file_path)
            else:
                table = read_statistical_file(file_path, options.get("encoding"), markers, column_types)
            get_cells = table.convert_dtypes  # a missing value must not turn the ID 7 into 7.0
        return FileContents(_apply_column_types(_mask_missing(table, markers), column_types), get_cells)


@contextmanager
def _translate_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each library raises different exceptions for a damaged file
        reason = getattr(error, "strerror", None) or str(error).strip().split("\n")[0] or type(error).__name__
        raise DataError(f"Cannot read {str(path)!r}: {reason}{'' if reason.endswith(('.', '?')) else '.'}") from error


def _get_format(path: Path, options: Mapping[str, Any]) -> str:
    """Return the format of `path`, and reject the options that do not apply to it."""
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise DataError(f"{suffix} files are not supported; save the table as CSV or Parquet")
    path.stat()  # gives every format the same message for an absent file
    file_format = _FORMAT_BY_SUFFIX.get(suffix, "text")
    for name, value in options.items():
        if value is not None and name not in _OPTIONS_BY_FORMAT.get(file_format, ()):
            raise DataError(f"`{name}` does not apply to a {file_format} file; remove that option")
    return file_format


def _read_text(path: Path, options: Mapping[str, Any]) -> Grid:
    separator = "\t" if options.get("separator") == r"\t" else options.get("separator")
    if separator is not None and not (len(separator) == 1 and separator.isascii()):
        raise DataError(f"`separator` must be one ASCII character, not {separator!r}")
    with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
        content = file.read(MAX_TEXT_BYTES + 1)
    if len(content) > MAX_TEXT_BYTES:
        raise DataError("it exceeds the limit of 2 GiB of text; save it as Parquet")
    is_tsv = ".tsv" in map(str.lower, path.suffixes)
    return split_text(decode_text(content, options.get("encoding")), separator, is_tsv)


def _read_parquet(path: Path) -> pd.DataFrame:
    from pyarrow import dataset, parquet

    # Partition keys are decoded, so that a numeric one does not become a factor.
    arrow_table = parquet.read_table(path, partitioning=dataset.partitioning(flavor="hive") if path.is_dir() else None)
    table = arrow_table.to_pandas()
    table = table.reset_index(drop=not any(table.index.names) or table.index.name in table.columns)
    return restore_large_integers(table, lambda name: arrow_table[name].to_pylist())


def _convert_grid(
    grid: Grid, decimal: str | None, markers: tuple[str, ...], column_types: Mapping[str, str]
) -> tuple[pd.DataFrame, Callable[[], pd.DataFrame]]:
    names, header, columns = extract_columns(grid)
    arrays, spellings = convert_columns(
        columns, [column_types.get(name) == "label" for name in names], decimal, markers
    )
    check_no_summary_row(arrays)
    table = _make_frame(arrays, names)
    record_spellings(table, {names[i]: pair for i, pair in spellings.items() if names[i] not in column_types})
    return table, lambda: _make_frame([pd.array(column.text, dtype="str") for column in columns], header)


def _make_frame(arrays: list[Any], names: list[str]) -> pd.DataFrame:
    return pd.DataFrame(dict(enumerate(arrays)), copy=False).set_axis(names, axis=1)  # `names` may have duplicates


def _mask_missing(table: pd.DataFrame, markers: tuple[str, ...]) -> pd.DataFrame:
    if not markers:
        return table
    numbers = parse_numbers(markers)
    return table.mask(
        table.isin([*markers, *numbers[~np.isnan(numbers)]]) & np.array([dtype.kind != "b" for dtype in table.dtypes])
    )


def _apply_column_types(table: pd.DataFrame, column_types: Mapping[str, str]) -> pd.DataFrame:
    table = table.copy(deep=False) if column_types else table
    for name, column_type in column_types.items():
        column = table[validate_choice("column in `column_types`", name, table.columns)]
        if column_type == "label":
            table[name] = column.astype("category")
        elif column.dtype.kind not in "iuf":
            table[name] = pd.to_numeric(column.astype("str"), errors="coerce")
            invalid_cells = column[table[name].isna() & column.notna()]
            if len(invalid_cells):
                raise DataError(
                    f"column {name!r} has {str(invalid_cells.iloc[0])!r} in row {invalid_cells.index[0]} (counting "
                    "from 0), which is not a number; correct it, or list it in `missing`"
                )
    return table
