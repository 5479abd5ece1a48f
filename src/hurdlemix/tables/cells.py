"""The cells of a text file or a spreadsheet, before the header and the column types are known."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hurdlemix.arrays import Flags, Ints


@dataclass(frozen=True)
class CellColumn:
    """One column of cells. Every array has shape (row_count,).

    Attributes:
        text: Each cell as written; "" if it is empty or past the end of its line.
        values: For a spreadsheet, each cell's stored string, number, boolean or date.
        quoted_mask: For a text file, True where a missing-value marker is in quotes, and so is a label.
    """

    text: pa.StringArray
    values: np.ndarray | None = None
    quoted_mask: Flags | None = None

    def __getitem__(self, rows: slice | Ints) -> "CellColumn":
        def select_rows(array: Any) -> Any:
            return None if array is None else array[rows]

        text = self.text[rows] if isinstance(rows, slice) else self.text.take(rows)
        return CellColumn(text, select_rows(self.values), select_rows(self.quoted_mask))


@dataclass(frozen=True)
class Grid:
    """Columns of equal length, and the number of fields that each row had in the file."""

    columns: list[CellColumn]
    field_counts: Ints  # (row_count,)

    def __getitem__(self, rows: slice | Ints) -> "Grid":
        return Grid([column[rows] for column in self.columns], self.field_counts[rows])


def to_mask(flags: pa.BooleanArray) -> Flags:
    return flags.to_numpy(zero_copy_only=False)


def get_filled_mask(text: pa.StringArray) -> Flags:
    """Return where `text` has a character other than whitespace."""
    return pc.binary_length(pc.utf8_trim_whitespace(text)).to_numpy() > 0
