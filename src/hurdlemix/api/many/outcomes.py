"""The outcomes of `fit_many`, read one at a time from a table or from a dense or sparse matrix."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from hurdlemix.design.types import Design
from hurdlemix.errors import DataError, FormulaError, format_names
from hurdlemix.tables import to_frame

_SPARSE_CHUNK_COUNT = 32


class _SparseColumns:
    """A sparse matrix that is converted to CSC a chunk of columns at a time, since a whole copy would double memory."""

    def __init__(self, matrix: Any) -> None:
        self._matrix, self.shape = matrix if matrix.format == "csr" else matrix.tocsc(), matrix.shape
        self._chunk_width = self.shape[1] // _SPARSE_CHUNK_COUNT + 1
        self._cached_chunk: tuple[int, Any] = -1, None

    def get_column(self, index: int) -> np.ndarray:
        offset, (start, chunk) = index % self._chunk_width, self._cached_chunk
        if start != index - offset:
            start = index - offset
            chunk = self._matrix[:, start : start + self._chunk_width].tocsc()
            self._cached_chunk = start, chunk
        entries = slice(chunk.indptr[offset], chunk.indptr[offset + 1])
        return np.bincount(chunk.indices[entries], chunk.data[entries], self.shape[0])  # sums duplicate entries


@dataclass(frozen=True)
class Outcomes:
    names: list[Any]
    values: pd.DataFrame | np.ndarray | _SparseColumns  # (row_count, outcome_count)

    def get_column(self, index: int) -> np.ndarray:
        """Return one outcome's value in every row of the caller's table."""
        values = self.values
        if isinstance(values, pd.DataFrame):
            return values.iloc[:, index].to_numpy()
        return values[:, index] if isinstance(values, np.ndarray) else values.get_column(index)


def is_anndata(outcomes: Any) -> bool:
    """Whether `outcomes` has AnnData's interface. The class is not imported, since that package is optional."""
    return all(hasattr(type(outcomes), name) for name in ("X", "obs", "var_names"))


def read_outcomes(outcomes: Any, data: Any, design: Design, names: Iterable[Any] | None) -> Outcomes:
    """Validate the `outcomes` and `names` of `fit_many` against `data` and its `design`."""
    values, default_names = _read_values(outcomes, data)
    (row_count, outcome_count), expected_row_count = values.shape, len(design.index)
    if not outcome_count:
        raise DataError("There are no outcomes: give column names, or a matrix with one column for each outcome.")
    if row_count != expected_row_count:
        remedy = "transpose them" if outcome_count == expected_row_count else "give one row for each row of the data"
        raise DataError(f"The outcomes have {row_count:,} rows and the data has {expected_row_count:,}: {remedy}.")
    names = [names] if isinstance(names, str) else list(default_names if names is None else names)
    if len(names) != outcome_count:
        raise ValueError(
            f"There are {outcome_count:,} outcomes but {len(names):,} names: give one name for each outcome."
        )
    result = Outcomes(_require_unique_names(names), values)
    for index, name in enumerate(default_names):
        if name in design.columns and np.array_equal(result.get_column(index)[design.row_indices], design.frame[name]):
            raise FormulaError(f"The outcome {name!r} is also a predictor, group, weight or trials: leave it out.")
    return result


def _read_values(outcomes: Any, data: Any) -> tuple[Any, Iterable[Any]]:
    """Return the values for `Outcomes`, and the name that each column has."""
    from scipy import sparse

    if is_anndata(outcomes):
        if outcomes.isbacked or outcomes.X is None:
            raise DataError("The AnnData has no matrix X in memory: call .to_memory(), or assign a layer to X.")
        _require_aligned_rows(outcomes.obs, data)
        return _read_values(outcomes.X, data)[0], outcomes.var_names
    if sparse.issparse(outcomes) and outcomes.ndim == 2:
        return _SparseColumns(outcomes), range(outcomes.shape[1])
    if isinstance(outcomes, np.ndarray) and outcomes.ndim == 2:
        values = np.ma.filled(outcomes.astype(float), np.nan) if np.ma.is_masked(outcomes) else outcomes
        return np.asarray(values), range(outcomes.shape[1])
    if isinstance(outcomes, dict) or hasattr(outcomes, "columns"):
        table = to_frame(outcomes)
        if isinstance(outcomes, pd.DataFrame) or not isinstance(table.index, pd.RangeIndex):
            _require_aligned_rows(table, data)
        return table, table.columns
    names = list(outcomes) if isinstance(outcomes, Iterable) and not isinstance(outcomes, str) else [outcomes]
    if not all(isinstance(name, str) for name in names):
        raise DataError("outcomes must be column names, a table, an AnnData, or a matrix of rows by outcomes.")
    return to_frame(data, _require_unique_names(names)), names


def _require_aligned_rows(outcomes: pd.DataFrame, data: Any) -> None:
    """Rows are matched by position, so refuse row labels that show the two tables to be in different orders."""
    if not isinstance(data, pd.DataFrame) or len(outcomes) != len(data) or outcomes.index.equals(data.index):
        return
    is_shared = outcomes.index.isin(data.index)
    # Integer labels overlap by accident, as after reset_index on one of two filtered tables.
    if is_shared.all() or (is_shared.any() and outcomes.index.dtype.kind not in "iu"):
        raise DataError(
            "The outcomes and the data have different row labels, or their rows in different orders: align them, "
            "as with outcomes.loc[data.index]."
        )


def _require_unique_names(names: list[Any]) -> list[Any]:
    duplicates = [name for name, count in Counter(map(str, names)).items() if count > 1]
    if duplicates:
        raise DataError(f"Outcome names must be unique, but these are repeated: {format_names(duplicates)}.")
    return [name.item() if isinstance(name, np.generic) else name for name in names]
