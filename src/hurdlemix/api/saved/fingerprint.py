"""Identifies the table that a model was fitted to, without storing its rows.

Labels and integers are hashed exactly. A column with fractions is compared by weighted sums, because text files and
spreadsheets change its last digits.
"""

import hashlib
import json
from typing import Any

import numpy as np
import pandas as pd

from hurdlemix.api.saved.values import Json
from hurdlemix.arrays import Floats, decode_array, encode_array
from hurdlemix.design import Design, Spec, spec_to_json
from hurdlemix.design.columns import Labels, Values, format_canonical_label, read_column
from hurdlemix.tables import to_frame

_COLUMN_TOLERANCE = 1e-13  # relative to the sum of absolute values; spreadsheets keep 15 digits
_DESIGN_TOLERANCE = 1e-11


def compute_fingerprint(design: Design) -> Json:
    """Summarise the model's raw columns, with their row order and level order."""
    fingerprint = {
        "row_count": len(design.index),
        "fitted_rows": _hash_integers(design.row_indices),
        "columns": {name: _summarize_column(values) for name, values in design.columns.items()},
    }
    # Predictions and averages use the dropped rows too.
    if design.source is not None and design.rows.row_count < len(design.index):
        dropped_indices = np.delete(np.arange(len(design.index)), design.row_indices)
        table = to_frame(design.source, design.columns).iloc[dropped_indices]
        fingerprint["dropped_rows"] = {name: _summarize_incomplete_column(table[name]) for name in design.columns}
    return fingerprint


def find_table_difference(design: Design, expected: Json) -> str | None:
    """Describe how the table of `design` differs from the one with the fingerprint `expected`; `None` if equal."""
    if "design_sums" in expected:
        is_equal = _are_sums_close(_compute_design_sums(design), expected["design_sums"], _DESIGN_TOLERANCE)
        return None if is_equal else "the values differ"
    actual = compute_fingerprint(design)
    if actual["row_count"] != expected["row_count"]:
        return f"it has {actual['row_count']:,} rows, not {expected['row_count']:,}"
    if actual["fitted_rows"] != expected["fitted_rows"]:
        return "other rows have missing values"
    for section in ("columns", "dropped_rows"):
        for name, summary in expected.get(section, {}).items():
            if name not in actual[section]:
                return f"it has no column {name!r}"
            if not _are_summaries_equal(actual[section][name], summary):
                return f"column {name!r} has other values or another order of levels"
    return None


def has_same_levels(first: Spec, second: Spec) -> bool:
    """Whether the factors and grouping factors of two specs have equal levels, in equal order."""
    first_node, second_node = spec_to_json(first), spec_to_json(second)
    return all(first_node[key] == second_node[key] for key in ("factor_levels", "group_levels"))


def _summarize_column(values: Values) -> Json:
    if not isinstance(values, Labels):
        return _summarize_numbers(values)
    if values.categories.dtype.kind in "biuf" and values.categories.is_monotonic_increasing:
        return _summarize_numbers(values.categories.to_numpy()[values.codes])  # the default order of numeric levels
    return {"sha256": _hash_integers(values.codes, list(map(format_canonical_label, values.levels)))}


def _summarize_numbers(values: np.ndarray) -> Json:
    if values.dtype.kind in "biu" or np.all((values == np.rint(values)) & (np.abs(values) < 2.0**63)):
        return {"sha256": _hash_integers(values)}
    phases = np.arange(len(values))
    return {"sums": encode_array(np.array([_compute_sums(values, 2 + wave(phases)) for wave in (np.cos, np.sin)]))}


def _summarize_incomplete_column(column: pd.Series) -> Json:
    """Summarise a column that can have missing, infinite or unparsed values, ignoring its order of levels."""
    is_present = ~(column.isna() | column.isin([np.inf, -np.inf])).to_numpy()
    values, _ = read_column(column[is_present].astype(object).infer_objects())
    return {"present": _hash_integers(is_present)} | (_summarize_column(values) if is_present.any() else {})


def _hash_integers(values: np.ndarray, labels: Any = None) -> str:
    return hashlib.sha256(json.dumps(labels).encode() + values.astype("<i8").tobytes()).hexdigest()


def _compute_sums(values: Floats, weights: Floats) -> list[float]:
    """Return the weighted sum of `values`, and that of their absolute values as its scale."""
    products = weights * values
    return [products.sum(), np.abs(products).sum()]


def _are_summaries_equal(actual: Json, expected: Json) -> bool:
    return actual.keys() == expected.keys() and all(
        _are_sums_close(decode_array(value), expected[key], _COLUMN_TOLERANCE)
        if key == "sums"
        else value == expected[key]
        for key, value in actual.items()
    )


def _are_sums_close(actual: Floats, encoded_expected: Json, tolerance: float) -> bool:
    """Compare arrays of shape (sum_count, 2) whose rows come from `_compute_sums`."""
    expected = decode_array(encoded_expected)
    return actual.shape == expected.shape and bool(np.all(np.abs(actual - expected) <= tolerance * expected[:, 1:]))


def _compute_design_sums(design: Design) -> Floats:
    """Return the fingerprint of format 1, which summarised the columns of the model matrices."""
    rows = design.rows
    arrays: list[np.ndarray | None] = [design.y, design.weights, rows.trials]
    arrays += [named[name] for named in (rows.fixed, rows.offset, rows.random, rows.codes) for name in sorted(named)]
    weights = 2 + np.cos(np.arange(rows.row_count))
    columns = [column for array in arrays if array is not None for column in np.atleast_2d(array.T)]
    return np.array([_compute_sums(column, weights) for column in columns])
