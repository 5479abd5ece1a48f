"""Locates the header and the data rows in a grid of cells."""

import unicodedata

import numpy as np
import pyarrow.compute as pc

from hurdlemix.arrays import Ints
from hurdlemix.errors import DataError
from hurdlemix.tables.cells import CellColumn, Grid, get_filled_mask
from hurdlemix.tables.numbers import NUMERIC_MISSING_MARKERS, is_number

_SAMPLE_ROW_COUNT = 200
_SAMPLE_COLUMN_COUNT = 50
_NUMERIC_SAMPLE_ROW_COUNT = 20


def extract_columns(grid: Grid) -> tuple[list[str], list[str], list[CellColumn]]:
    """Return the columns' names, their header cells as written, and their data cells.

    Titles, empty rows and empty unnamed columns are omitted.
    """
    row_indices = _find_nonempty_rows(grid)
    grid = grid if len(row_indices) == len(grid.field_counts) else grid[row_indices]
    header_index, has_row_names = _find_header(grid, row_indices)
    header = [column.text[header_index].as_py() for column in grid.columns[: grid.field_counts[header_index]]]
    header = ["", *header] if has_row_names else header
    body = grid[header_index + 1 :]
    if not len(body.field_counts):
        raise DataError("it has a header but no rows")
    names = [unicodedata.normalize("NFC", cell.strip()) for cell in header]
    _check_field_counts(body, names)
    indices = [index for index, name in enumerate(names) if name or get_filled_mask(body.columns[index].text).any()]
    return (
        [names[index] or f"column_{index + 1}" for index in indices],
        [header[index] for index in indices],
        [body.columns[index] for index in indices],
    )


def _find_nonempty_rows(grid: Grid) -> Ints:
    row_indices = empty_indices = np.arange(len(grid.field_counts))
    for column in grid.columns:
        empty_indices = empty_indices[~get_filled_mask(column.text.take(empty_indices))]
        if not len(empty_indices):
            break
    if len(empty_indices) == len(row_indices):
        raise DataError("it is empty")
    return np.delete(row_indices, empty_indices)


def _find_header(grid: Grid, file_row_indices: Ints) -> tuple[int, bool]:
    """Return the header's row index, and whether it omits a field for the row names, as R's write.table does."""
    samples = [column.text[:_SAMPLE_ROW_COUNT] for column in grid.columns[:_SAMPLE_COLUMN_COUNT]]
    cells = np.array([sample.to_pylist() for sample in samples], dtype=object).T
    filled_mask = np.array([get_filled_mask(sample) for sample in samples]).T
    is_numeric = np.array([_is_mostly_numeric(column[-_NUMERIC_SAMPLE_ROW_COUNT:]) for column in cells.T])

    def names_numeric_column(row_index: int) -> bool:
        return any(map(_is_word, cells[row_index, is_numeric]))

    width = grid.field_counts[-1]
    first_index = int((grid.field_counts == width).argmax())
    if (
        0 < first_index < len(cells)
        and grid.field_counts[first_index - 1] == width - 1
        and is_numeric.any()
        and not names_numeric_column(first_index)
        and _has_row_names(grid[first_index:], width)
    ):
        return first_index - 1, True

    is_required = filled_mask.mean(axis=0) > 0.5
    if is_required.sum() > 1:
        is_required[0] = False  # an index column often has no name
    is_complete: np.ndarray = np.all(filled_mask[:, is_required], axis=1)
    complete_index = int(is_complete.argmax())
    if not is_numeric.any():
        return complete_index, False
    if names_numeric_column(complete_index):
        # A complete row of words is a note, not the header, if another such row follows a gap.
        header_index = complete_index
        for row_index in range(complete_index + 1, len(cells)):
            if any(map(is_number, cells[row_index, is_numeric])):
                break
            follows_gap = not is_complete[row_index - 1] or np.ptp(file_row_indices[row_index - 1 : row_index + 1]) > 1
            if follows_gap and is_complete[row_index] and names_numeric_column(row_index):
                header_index = row_index
        return header_index, False
    # The first complete row holds numbers: it is data if a row above it names at least half of the columns.
    name_counts = filled_mask.sum(axis=1)
    for row_index in reversed(range(complete_index)):
        if names_numeric_column(row_index) and 2 * name_counts[row_index] >= name_counts[complete_index]:
            return row_index, False
    return complete_index, False


def _is_word(cell: str) -> bool:
    return any(map(str.isalpha, cell)) and not is_number(cell) and cell.strip().lower() not in NUMERIC_MISSING_MARKERS


def _is_mostly_numeric(cells: np.ndarray) -> bool:
    number_count = sum(map(is_number, cells))
    return number_count > 0 and number_count >= sum(map(_is_word, cells))


def _has_row_names(body: Grid, width: int) -> bool:
    """Return whether the first column is unique, and no column is the empty field after an extra separator."""
    is_unique = pc.count_distinct(body.columns[0].text).as_py() == len(body.field_counts)
    has_all_fields = width <= len(body.columns)
    return is_unique and has_all_fields and all(get_filled_mask(column.text).any() for column in body.columns[:width])


def _check_field_counts(body: Grid, names: list[str]) -> None:
    is_invalid = body.field_counts <= max(index for index, name in enumerate(names) if name)
    for column in body.columns[len(names) :]:
        is_invalid |= get_filled_mask(column.text)
    if is_invalid.any():
        row_index = int(is_invalid.argmax())
        raise DataError(
            f"row {row_index} (counting from 0), which starts {body.columns[0].text[row_index].as_py()[:40]!r}, has "
            f"{body.field_counts[row_index]} fields where the header has {len(names)}; complete or remove it, close "
            "any open quote, or quote a value that contains the separator"
        )
