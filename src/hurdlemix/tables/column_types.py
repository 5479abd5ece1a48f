"""Infers each column's type from its cells, and converts them."""

import datetime
import re
import unicodedata
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from hurdlemix.arrays import Flags
from hurdlemix.tables.cells import CellColumn, to_mask
from hurdlemix.tables.numbers import (
    MAX_DECIMAL_LABELS,
    MISSING_MARKERS,
    NUMBER_PATTERNS,
    NUMERIC_MISSING_MARKERS,
    THOUSANDS_SEPARATORS,
    is_number,
)

_MAX_EXACT_DIGITS = 15
_ID_PATTERN = rf"0[0-9]+|[+-]?[0-9]{{{_MAX_EXACT_DIGITS + 1},}}"
_INTEGER_PATTERN = r"[+-]?[0-9]+"
_match_integer = re.compile(_INTEGER_PATTERN).fullmatch
_SAMPLE_SIZE = 16
_ANY_MARK = ""


@dataclass(frozen=True)
class _Candidates:
    """The ways in which a column can be converted to something other than labels.

    Attributes:
        values: By decimal mark, or under `_ANY_MARK` if the mark does not matter. Empty for a column of labels.
        spellings: Two different cells that are the same number, if there are any.
    """

    values: dict[str, Any] = field(default_factory=dict)
    spellings: tuple[str, str] | None = None


def convert_columns(
    columns: list[CellColumn], is_label: list[bool], decimal: str | None, missing: tuple[str, ...]
) -> tuple[list[Any], dict[int, tuple[str, str]]]:
    """Convert each column to numbers, booleans or dates if all its cells are of that type, and otherwise to labels.

    A column such as `1,234`, which is valid with both decimal marks, follows the mark of the other columns.

    Args:
        columns: The data cells.
        is_label: For each column, whether it must be labels.
        decimal: The decimal mark, or None to infer it.
        missing: Additional missing-value markers.

    Returns:
        An array for each column; and, by column index, two different cells that became the same number.
    """
    marks = [decimal] if decimal else [".", ","]
    markers = pa.array([*NUMERIC_MISSING_MARKERS, *(marker.encode().lower().decode() for marker in missing)])
    all_candidates = [
        _Candidates() if as_label else _list_candidates(column, marks, markers)
        for column, as_label in zip(columns, is_label, strict=True)
    ]
    evident_marks = {mark for item in all_candidates if len(item.values) == 1 for mark in item.values} - {_ANY_MARK}
    arrays, spellings = [], {}
    for index, (column, candidates) in enumerate(zip(columns, all_candidates, strict=True)):
        valid_marks = list(candidates.values)
        if len(valid_marks) == 2 and len(evident_marks) == 1:
            valid_marks = list(evident_marks)
        elif len(valid_marks) == 2:
            valid_marks = [] if pc.any(pc.match_substring(column.text, ",")).as_py() else ["."]
        arrays.append(candidates.values[valid_marks[0]] if valid_marks else _convert_labels(column, missing))
        if valid_marks and candidates.spellings:
            spellings[index] = candidates.spellings
    return arrays, spellings


def downcast_integers(values: np.ndarray) -> np.ndarray:
    """Return float `values` as int64 if all are exactly representable integers."""
    is_integer = (values == np.round(values)) & (np.abs(values) < 2**53)
    return values.astype(np.int64) if is_integer.all() else values


def _list_candidates(column: CellColumn, marks: list[str], markers: pa.Array) -> _Candidates:
    if column.values is None and (values := _cast_numbers(column.text, marks)):
        return _Candidates(values, _find_spellings(column.text, values))
    text = pc.utf8_trim_whitespace(column.text)
    lower_text = pc.ascii_lower(text)
    is_present = ~to_mask(pc.is_in(lower_text, markers))
    is_none = to_mask(pc.equal(text, "None"))
    if is_none.any() and pc.count_distinct(text).as_py() > MAX_DECIMAL_LABELS + 1:
        is_present &= ~is_none  # among a few numbers it is more likely a label, such as a dose of zero
    if not is_present.any():
        is_empty = pc.all(pc.is_in(text, pa.array(MISSING_MARKERS))).as_py()
        return _Candidates({_ANY_MARK: np.full(len(text), np.nan)} if is_empty else {})
    booleans = to_mask(pc.equal(lower_text, "true"))
    if np.array_equal(booleans | to_mask(pc.equal(lower_text, "false")), is_present):
        return _Candidates({_ANY_MARK: booleans if is_present.all() else pd.arrays.BooleanArray(booleans, ~is_present)})
    if column.values is not None:
        return _list_spreadsheet_candidates(column.values, text, is_present, marks)
    return _parse_cells(text, is_present, marks)


def _list_spreadsheet_candidates(
    values: np.ndarray, text: pa.Array, is_present: Flags, marks: list[str]
) -> _Candidates:
    """Keep the stored dates and numbers, and parse only the cells that are stored as text."""
    types = set(map(type, values[is_present]))
    if types <= {datetime.date, datetime.datetime}:
        dates = np.where(is_present, values, None).astype("datetime64[us]")  # type: ignore[call-overload]
        return _Candidates({_ANY_MARK: dates})
    if not types <= {int, float, str}:
        return _Candidates()
    is_stored_number = is_present & np.array([not isinstance(value, str) for value in values])
    candidates = _parse_cells(text, is_present & ~is_stored_number, marks)
    merged = {
        mark: downcast_integers(np.where(is_stored_number, values, parsed).astype(float))
        for mark, parsed in candidates.values.items()
    }
    spellings = _find_spellings(text, merged) if str in types else None
    return _Candidates(merged, spellings)


def _parse_cells(text: pa.Array, row_mask: Flags, marks: list[str]) -> _Candidates:
    """Parse the cells of `text` under `row_mask`. The other rows are NaN."""
    if not row_mask.any():
        return _Candidates({_ANY_MARK: np.full(len(text), np.nan)})
    if not all(map(is_number, _sample_cells(cells := text.filter(row_mask)))):
        return _Candidates()
    values = _cast_numbers(cells, marks) or _parse_formatted_numbers(cells, marks)
    spellings = _find_spellings(cells, values)
    if not row_mask.all():
        for mark, parsed in values.items():
            values[mark] = np.full(len(text), np.nan)
            values[mark][row_mask] = parsed
    return _Candidates(values, spellings)


@lru_cache(maxsize=1)
def _make_sample_indices(cell_count: int) -> pa.Array:
    return pa.array(np.arange(0, cell_count, max(cell_count // _SAMPLE_SIZE, 1)))


def _sample_cells(text: pa.Array) -> list[str]:
    return text.take(_make_sample_indices(len(text))).to_pylist()


def _cast_numbers(text: pa.Array, marks: list[str]) -> dict[str, np.ndarray]:
    """Convert unformatted numbers by Arrow's cast, which is several times faster than a regular expression.

    Returns an empty dict if `_parse_formatted_numbers` must decide.
    """
    sample = _sample_cells(text)
    try:
        if all(map(_match_integer, sample)):
            return {} if _may_hold_ids(text) else {_ANY_MARK: _cast_cells(text, pa.int64())}
        valid_marks = [mark for mark in marks if all(re.fullmatch(NUMBER_PATTERNS[mark], cell) for cell in sample)]
        if valid_marks == ["."] and any("." in cell for cell in sample):
            return {".": _cast_cells(text, pa.float64())}
        if valid_marks == [","] and "," in "".join(sample) and not pc.any(pc.match_substring(text, ".")).as_py():
            return {",": _cast_cells(pc.replace_substring(text, ",", "."), pa.float64())}
    except pa.ArrowInvalid:
        pass
    return {}


def _cast_cells(text: pa.Array, dtype: pa.DataType) -> np.ndarray:
    return text.cast(dtype).to_numpy(zero_copy_only=False, writable=True)


def _may_hold_ids(text: pa.Array) -> bool:
    """Return whether any cell has a leading zero or too many digits. Reads the Arrow buffers, for speed."""
    _, offset_buffer, character_buffer = text.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(text) + 1, 4 * text.offset)
    if offsets[-1] - offsets[0] <= len(text):  # each cell has one character, or else an empty cell fails the cast
        return False
    lengths = offsets[1:] - offsets[:-1]
    first_characters = np.frombuffer(character_buffer, np.uint8)[offsets[:-1][lengths > 1]]
    return bool(lengths.max() > _MAX_EXACT_DIGITS or (first_characters == ord("0")).any())


def _parse_formatted_numbers(text: pa.Array, marks: list[str]) -> dict[str, np.ndarray]:
    """Parse numbers with signs and thousands separators, under each decimal mark that is valid for every cell."""
    text = pc.replace_substring(text, "\u2212", "-")

    def match_cells(pattern: str) -> Flags:
        return to_mask(pc.match_substring_regex(text, f"^(?:{pattern})$"))

    if match_cells(_INTEGER_PATTERN).all():
        return {} if match_cells(_ID_PATTERN).any() else {_ANY_MARK: _cast_cells(text, pa.float64()).astype(np.int64)}
    values = {}
    for mark in marks:
        if match_cells(NUMBER_PATTERNS[mark]).all():
            digits = pc.replace_substring_regex(text, THOUSANDS_SEPARATORS[mark], "")
            values[mark] = _cast_cells(pc.replace_substring(digits, mark, "."), pa.float64())
    if len(values) == 2 and np.array_equal(values["."], values[","]):
        return {_ANY_MARK: values["."]}
    return values


def _find_spellings(text: pa.Array, values: dict[str, np.ndarray]) -> tuple[str, str] | None:
    """Return two different cells with the same value, such as the plot labels 1.1 and 1.10, if there are any."""
    numbers = next(iter(values.values()), None)
    if numbers is None or numbers.dtype.kind != "f":
        return None
    sorted_numbers = np.sort(numbers)
    repeated_numbers = sorted_numbers[1:][sorted_numbers[1:] == sorted_numbers[:-1]]
    if not len(repeated_numbers):
        return None
    is_repeated = pd.Index(numbers).isin(pd.unique(repeated_numbers))
    encoded = text.filter(is_repeated).dictionary_encode()
    number_by_code = np.empty(len(encoded.dictionary))
    number_by_code[encoded.indices.to_numpy()] = numbers[is_repeated]
    clashes = number_by_code[pd.Index(number_by_code).duplicated()]
    if not len(clashes):
        return None
    first, second = encoded.dictionary.filter(number_by_code == clashes[0]).to_pylist()[:2]
    return first, second


def _convert_labels(column: CellColumn, missing: tuple[str, ...]) -> pd.api.extensions.ExtensionArray:
    """Return trimmed, NFC-normalised labels, with nulls for the unquoted missing-value markers."""
    text = pc.utf8_trim_whitespace(column.text)
    if not pc.all(pc.string_is_ascii(text)).as_py():
        encoded = text.dictionary_encode()
        labels = [unicodedata.normalize("NFC", label) for label in encoded.dictionary.to_pylist()]
        text = pa.array(labels, pa.string()).take(encoded.indices)
    is_missing = to_mask(pc.is_in(text, pa.array([*MISSING_MARKERS, *missing])))
    if column.quoted_mask is not None:
        is_missing = is_missing & ~column.quoted_mask
    return pd.array(pc.if_else(is_missing, pa.scalar(None, pa.string()), text), dtype="str")
