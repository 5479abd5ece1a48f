"""Reads one sheet of a workbook into a grid of cells."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from hurdlemix.errors import validate_choice
from hurdlemix.tables.cells import CellColumn, Grid


def read_sheet(path: Path, sheet: str | int | None) -> Grid:
    """Read `sheet`, or by default the first visible sheet with at least two rows and two columns."""
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
        names = workbook.sheet_names
        if sheet is None:
            visible_names = [info.name for info in workbook.sheets_metadata if info.visible == SheetVisibleEnum.Visible]
            candidates = visible_names or names
        elif isinstance(sheet, str):
            candidates = [validate_choice("sheet", sheet, names)]
        else:
            candidates = [names[validate_choice("sheet", sheet, range(len(names)))]]
        sheets = []
        for name in candidates:
            sheets.append(workbook.get_sheet_by_name(name, load_merged_cells=True))
            if min(sheets[-1].height, sheets[-1].width) > 1:
                return _make_grid(sheets[-1])
        return _make_grid(max(sheets, key=lambda candidate: candidate.height))


def _make_grid(sheet: Any) -> Grid:
    values = np.array(sheet.to_python(skip_empty_area=False), dtype=object, ndmin=2)
    # A range that is merged over several rows stores its value in the first only, and displays it for all of them.
    for (first_row, column_index), (last_row, _) in sheet.merged_cell_ranges or []:
        if first_row < values.shape[0] and column_index < values.shape[1]:
            values[first_row : last_row + 1, column_index] = values[first_row, column_index]
    columns = [CellColumn(pa.array(map(_format_cell, column), pa.string()), column) for column in values.T]
    return Grid(columns, np.full(len(values), len(columns)))


def _format_cell(value: Any) -> str:
    """Return a stored value as text, with no `.0` after a whole number."""
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
