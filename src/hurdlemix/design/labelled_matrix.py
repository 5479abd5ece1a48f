"""The relatedness and adjacency matrices of the `matrices` option."""

import hashlib
import json
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from hurdlemix.arrays import Floats
from hurdlemix.design import limits
from hurdlemix.design.columns import format_canonical_label, match_levels
from hurdlemix.errors import DataError, format_names
from hurdlemix.tables.frames import get_column_names, to_frame

JITTER = 1e-8  # times the mean diagonal; added to a relatedness matrix before it is factorised
_SYMMETRY_TOLERANCE = 1e-6  # times the largest magnitude
_EIGENVALUE_TOLERANCE = 1e-4  # times the mean diagonal; rounding a singular matrix gives small negative eigenvalues


class LabelledMatrix:
    """An immutable symmetric matrix, whose rows and columns are in the order of `labels`."""

    def __init__(self, name: str, labels: pd.Index, values: Floats) -> None:
        self.name, self.labels, self.values = name, labels, values
        values.flags.writeable = False

    def __repr__(self) -> str:
        return f"<matrix of {len(self.labels):,} levels>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "LabelledMatrix":
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LabelledMatrix) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    @cached_property
    def digest(self) -> str:
        """A SHA-256 hash of the labels and values."""
        labels = json.dumps([format_canonical_label(label) for label in self.labels.tolist()])
        return hashlib.sha256(labels.encode() + self.values.astype("<f8").tobytes()).hexdigest()

    @cached_property
    def covariance(self) -> Floats:
        """The values as a positive semidefinite matrix, with eigenvalues that rounding made negative set to 0."""
        if len(self.labels) > limits.MAX_RELATEDNESS_SIZE:
            raise DataError(
                f"The matrix for {self.name!r} has {len(self.labels):,} levels, past the limit of "
                f"{limits.MAX_RELATEDNESS_SIZE:,} for known(): keep only the levels that you fit or predict."
            )
        diagonal = self.values.diagonal()
        if not diagonal.any():
            raise DataError(
                f"The matrix for {self.name!r} has a diagonal of zeros, so it is not a covariance matrix: convert "
                "distances to covariances, or use car() for an adjacency matrix."
            )
        try:
            np.linalg.cholesky(self.values + np.diag(np.full(len(diagonal), JITTER / 2 * diagonal.mean())))
            return self.values
        except np.linalg.LinAlgError:
            eigenvalues, eigenvectors = np.linalg.eigh(self.values)
        if eigenvalues[0] < -_EIGENVALUE_TOLERANCE * diagonal.mean():
            raise DataError(
                f"The matrix for {self.name!r} is not positive semidefinite (its smallest eigenvalue is "
                f"{eigenvalues[0]:.3g}), so it is not a covariance matrix: check how it was computed and rounded."
            )
        factor = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))
        return factor @ factor.T

    @cached_property
    def adjacency(self) -> Any:
        """The values as a CSR array of edge weights. The diagonal cancels in D - W, so it is dropped."""
        from scipy import sparse

        if self.values.min() < 0:
            row, column = np.unravel_index(self.values.argmin(), self.values.shape)
            raise DataError(
                f"The matrix for {self.name!r} has the negative value {self.values[row, column]:g} at "
                f"{format_names(self.labels[[row, column]])}: car() needs 1 or a positive weight for neighbours, and 0 "
                "elsewhere."
            )
        upper = sparse.triu(sparse.csr_array(self.values), k=1)
        if not upper.nnz:
            raise DataError(f"The matrix for {self.name!r} has no neighbours: use (1 | {self.name}) instead of car().")
        return sparse.csr_array(upper + upper.T)


def read_matrix(name: str, table: Any) -> LabelledMatrix:
    """Validate a square table whose row labels are its index or its first column."""
    if isinstance(table, LabelledMatrix):
        return table
    if isinstance(table, np.ndarray | list | tuple | str) or hasattr(table, "tocsr"):
        raise DataError(
            f"The matrix for {name!r} must be a table with labels, not {type(table).__name__}: pass "
            "pandas.DataFrame(values, index=labels, columns=labels)."
        )
    frame = table if isinstance(table, pd.DataFrame) else to_frame(table, get_column_names(table))
    if len(frame) > limits.MAX_MATRIX_SIZE:
        raise DataError(
            f"The matrix for {name!r} has {len(frame):,} rows, past the limit of {limits.MAX_MATRIX_SIZE:,}: "
            "keep only the levels that you fit or predict."
        )
    if frame.shape[1] == len(frame) + 1:
        frame = frame.iloc[:, 1:].set_axis(pd.Index(frame.iloc[:, 0].tolist(), tupleize_cols=False))
    if frame.shape[1] != len(frame) or frame.empty:
        raise DataError(f"The matrix for {name!r} must be square, but has the shape {frame.shape}.")
    rows, columns = (pd.Index(axis.tolist(), tupleize_cols=False) for axis in frame.axes)
    for labels in (rows, columns):
        if labels.hasnans:
            raise DataError(f"The matrix for {name!r} has a missing label: label every row and column.")
        spellings = pd.Index([format_canonical_label(label) for label in labels.tolist()])
        if len(repeated := labels[spellings.duplicated()]):
            raise DataError(
                f"The matrix for {name!r} repeats the label {format_names(repeated[:1])}: list each level once."
            )
    column_indices = match_levels(rows, columns)
    if (column_indices < 0).any():
        if not frame.index.equals(pd.RangeIndex(len(frame))):
            raise DataError(
                f"The matrix for {name!r} has rows for {format_names(rows[column_indices < 0])} but no such "
                "columns: give its rows and columns the same labels."
            )
        rows, column_indices = columns, np.arange(len(columns))  # unlabelled rows follow the columns
    try:
        values = frame.to_numpy(dtype=float, na_value=np.nan)[:, column_indices]
    except (TypeError, ValueError):
        raise DataError(f"The matrix for {name!r} must hold only numbers, apart from its labels.") from None
    return make_labelled_matrix(name, rows, values)


def make_labelled_matrix(name: str, labels: pd.Index, values: Floats) -> LabelledMatrix:
    """Refuse values of shape (level_count, level_count) that are not finite or not symmetric."""
    if not (finite_mask := np.isfinite(values)).all():
        indices = list(np.unravel_index(finite_mask.argmin(), values.shape))
        raise DataError(f"The matrix for {name!r} has a missing or infinite value at {format_names(labels[indices])}.")
    asymmetry = values - values.T
    row, column = np.unravel_index(asymmetry.argmax(), values.shape)
    if asymmetry[row, column] > _SYMMETRY_TOLERANCE * np.abs(values).max():
        raise DataError(
            f"The matrix for {name!r} is not symmetric: it has {values[row, column]:g} at "
            f"{format_names(labels[[row, column]])} and {values[column, row]:g} at "
            f"{format_names(labels[[column, row]])}."
        )
    return LabelledMatrix(name, labels, np.ascontiguousarray((values + values.T) / 2))
