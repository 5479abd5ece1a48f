"""Table columns as numeric arrays or categorical labels, with a mask of missing values."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from hurdlemix.arrays import Flags, Floats, Ints
from hurdlemix.errors import DataError
from hurdlemix.tables.numbers import parse_numbers, suggest_number_remedy

_MAX_EXACT_INTEGER = 2**53
_COUNT_ATOL, _COUNT_RTOL = 1e-9, 1e-14


@dataclass(frozen=True, eq=False)
class Labels:
    """A categorical column. Unlike `pd.Categorical`, construction skips validation, which is slow for small fits."""

    codes: Ints  # -1 where missing
    categories: pd.Index
    ordered: bool = False

    def __getitem__(self, rows: Any) -> Any:
        """One row's label, or the `Labels` of an array of rows."""
        codes = self.codes[rows]
        return replace(self, codes=codes) if codes.ndim else self.categories[codes]

    @cached_property
    def levels(self) -> tuple[Any, ...]:
        """The categories as built-in Python values."""
        return tuple(self.categories.tolist())

    def copy_codes(self) -> "Labels":
        return replace(self, codes=self.codes.copy())

    def to_pandas(self) -> pd.Categorical:
        return pd.Categorical.from_codes(self.codes, self.categories, self.ordered, validate=False)


Values: TypeAlias = np.ndarray | Labels  # an array holds booleans, integers or floats


@dataclass(frozen=True)
class RowLocator:
    """Maps a subset of rows to their indices in the caller's table, for error messages."""

    index: pd.Index
    row_indices: Ints | None = None  # None for all of them

    def __len__(self) -> int:
        return len(self.index if self.row_indices is None else self.row_indices)

    def format_row(self, row: int) -> str:
        row_index = int(row if self.row_indices is None else self.row_indices[row])
        label = self.index[row_index : row_index + 1].tolist()[0]
        is_default_index = isinstance(label, int) and label == row_index
        return f"row {row_index} (counting from 0)" if is_default_index else f"row {row_index} (index {label!r})"


def read_column(series: pd.Series) -> tuple[Values, Flags | None]:
    """Return a column's values and its missing-value mask (None if complete). Text is factorised here, once."""
    dtype = series.dtype
    values: Values
    if isinstance(dtype, pd.CategoricalDtype):
        values = Labels(series.array.codes, dtype.categories, bool(dtype.ordered))
    elif dtype.kind == "c":
        raise DataError(f"Column {series.name!r} holds complex numbers: convert it to real ones.")
    elif dtype.kind == "f":
        values = series.to_numpy(dtype=float, na_value=np.nan)
    elif dtype.kind in "iub":
        if isinstance(dtype, np.dtype):
            return series.to_numpy(), None
        missing = series.isna().to_numpy()
        numpy_type = {"i": np.int64, "u": np.uint64, "b": np.bool_}[dtype.kind]
        return series.to_numpy(dtype=numpy_type, na_value=numpy_type(0).item()), missing if missing.any() else None
    else:
        try:
            values = to_labels(series.array)
        except (TypeError, NotImplementedError):
            raise DataError(f"Column {series.name!r} holds lists or other containers: give one value a row.") from None
    missing = values.codes < 0 if isinstance(values, Labels) else np.isnan(values)
    if isinstance(values, Labels) and dtype.kind == "O" and not isinstance(dtype, pd.CategoricalDtype):
        values = _convert_numeric_objects(values)
    return values, missing if missing.any() else None


def _convert_numeric_objects(labels: Labels) -> Values:
    if isinstance(labels.categories.dtype, pd.StringDtype) and len(labels.categories):
        return labels
    if not all(isinstance(level, Real | Decimal | np.bool_) for level in labels.categories):
        return labels
    numbers = np.array([_convert_decimal(level) for level in labels.categories] or [0.0])
    is_lossless = numbers.dtype.kind in "biuf" and len(np.unique(numbers)) == len(numbers)
    return numbers[labels.codes] if is_lossless else labels


def _convert_decimal(value: Any) -> Any:
    """Convert a `Decimal` to a float, or to an int where a float would round it. Other values are unchanged."""
    if not isinstance(value, Decimal):
        return value
    return int(value) if _MAX_EXACT_INTEGER < abs(value) < 2**63 and value == int(value) else float(value)


def find_binary_values(values: Values) -> tuple[float, float] | None:
    """Return the lower and upper value of a numeric column that has exactly two distinct values."""
    if isinstance(values, Labels) or len(set(values[:16].tolist())) > 2:  # most columns need no full pass
        return None
    lower, upper = values.min(), values.max()
    is_binary = -np.inf < lower < upper < np.inf and ((values == lower) | (values == upper)).all()
    return (float(lower), float(upper)) if is_binary else None


def make_frame(columns: Mapping[str, Values], row_count: int) -> pd.DataFrame:
    arrays = {name: values.to_pandas() if isinstance(values, Labels) else values for name, values in columns.items()}
    return pd.DataFrame(arrays, index=pd.RangeIndex(row_count), copy=False)


def round_counts(values: Floats) -> Floats:
    """Return a copy of `values` with those that are within floating-point error of an integer rounded to it."""
    rounded = np.rint(values) + 0.0  # the sum turns -0.0 into 0.0
    inexact_indices = np.flatnonzero(rounded != values)
    inexact = values[inexact_indices]
    is_fractional = np.abs(rounded[inexact_indices] - inexact) > _COUNT_ATOL + _COUNT_RTOL * np.abs(inexact)
    rounded[inexact_indices[is_fractional]] = inexact[is_fractional]
    return rounded


def to_labels(values: Any) -> Labels:
    """Factorise with sorted levels; labels that are already categorical keep their order."""
    if isinstance(values, Labels):
        return values
    if isinstance(values, np.ndarray) and values.dtype.kind == "i" and len(values):
        min_value, max_value = values.min().item(), values.max().item()
        if min_value >= 0 and max_value < 2 * len(values):  # a lookup table is faster than hashing
            is_used = np.zeros(max_value + 1, dtype=bool)
            is_used[values] = True
            return _select_levels(values, pd.Index(np.arange(max_value + 1, dtype=values.dtype)), is_used.nonzero()[0])
    codes, distinct = pd.factorize(values)
    levels = pd.Index(distinct, tupleize_cols=False)
    try:
        order = levels.argsort()
    except TypeError:
        order = np.argsort([str(level) for level in levels])
    return _select_levels(codes, levels, order)


def drop_unused_levels(labels: Labels) -> Labels:
    """Return a copy of `labels` without the levels that no row has."""
    used = np.zeros(len(labels.categories), dtype=bool)
    used[labels.codes] = True
    if used.all():
        return labels.copy_codes()
    return replace(_select_levels(labels.codes, labels.categories, np.flatnonzero(used)), ordered=labels.ordered)


def _select_levels(codes: Ints, levels: pd.Index, level_indices: Ints) -> Labels:
    new_codes = np.full(len(levels) + 1, -1, dtype=np.min_scalar_type(-len(level_indices) - 2))
    new_codes[level_indices] = np.arange(len(level_indices))
    return Labels(new_codes.take(codes), levels.take(level_indices))


def to_floats(name: str, values: Values, locator: RowLocator) -> Floats:
    """Convert a column without missing values to floats, refusing any label that is not a number."""
    if not isinstance(values, Labels):
        return values.astype(float, copy=False)
    numbers = parse_numbers(values.categories)[values.codes]
    if np.isnan(numbers).any():
        row = int(np.isnan(numbers).argmax())
        raise DataError(
            f"Column {name!r} must hold numbers, but {locator.format_row(row)} has {str(values[row])!r}: "
            f"{suggest_number_remedy(str(values[row]))}."
        )
    return numbers


def match_levels(labels: pd.Index, fitted_levels: pd.Index) -> Ints:
    """Return each label's index in `fitted_levels`, or -1. The number 7 matches '7', but not '007'."""
    if labels.equals(fitted_levels):
        return np.arange(len(fitted_levels))
    if labels.dtype != fitted_levels.dtype:
        labels, fitted_levels = labels.astype(object), fitted_levels.astype(object)
    level_indices = fitted_levels.get_indexer(labels)
    unmatched = np.flatnonzero(level_indices < 0)
    if len(unmatched) and fitted_levels.dtype == object:
        by_spelling = {format_canonical_label(level): index for index, level in enumerate(fitted_levels)}
        level_indices[unmatched] = [by_spelling.get(format_canonical_label(level), -1) for level in labels[unmatched]]
    return level_indices


def refuse_similar_labels(name: str, labels: Labels, fitted_levels: pd.Index, level_indices: Ints) -> None:
    """Refuse an unseen label that differs from a fitted level only by case or whitespace.

    Args:
        name: The column.
        labels: Its values in new data.
        fitted_levels: Its levels in the training rows.
        level_indices: The result of `match_levels` for `labels.categories`.
    """
    if (level_indices >= 0).all() or not (may_hold_text(labels.categories) or may_hold_text(fitted_levels)):
        return
    levels_by_key = {normalize_label(level): level for level in fitted_levels.tolist()}
    for code in np.intersect1d(np.flatnonzero(level_indices < 0), labels.codes):
        if (key := normalize_label(labels.levels[code])) in levels_by_key:
            raise DataError(
                f"Column {name!r} has the label {labels.levels[code]!r}, which differs from the fitted level "
                f"{levels_by_key[key]!r} only by case or spaces, or a final period: correct its spelling, or "
                "rename it if it is new."
            )


def may_hold_text(levels: pd.Index) -> bool:
    """Whether `levels` has the object dtype, or a pandas or Arrow string dtype."""
    return pd.api.types.is_string_dtype(levels.dtype)


def normalize_label(label: Any) -> str:
    """Return a key that ignores case, whitespace, NUL padding, a final period and Unicode compatibility forms."""
    text = label if isinstance(label, str) else format_canonical_label(label)
    return "".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".\0")


def format_canonical_label(level: Any) -> str:
    """Format a level identically whether it was read as a number, a date or a string."""
    if isinstance(level, float) and level.is_integer():
        return str(int(level))
    return format_level(level)


def format_level(level: Any) -> str:
    """Format a level as text, omitting a time of midnight."""
    return level if isinstance(level, str) else str(level).removesuffix(" 00:00:00")


def make_level_index(levels: Any) -> pd.Index:
    return pd.Index(list(levels), tupleize_cols=False)


def combine_masks(masks: list[Flags | None]) -> Flags | None:
    """Return the logical OR of the masks that are not None, or None if there are none."""
    present = [mask for mask in masks if mask is not None]
    return np.logical_or.reduce(present) if present else None
