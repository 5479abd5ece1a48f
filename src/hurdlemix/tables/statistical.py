"""Reads Stata, SPSS and SAS files, and applies their value labels."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from hurdlemix.errors import DataError
from hurdlemix.tables.ambiguities import record_value_labels
from hurdlemix.tables.column_types import downcast_integers

READER_NAMES = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}

_MAX_SCALE_POINT = 10


def read_statistical_file(
    path: Path, encoding: str | None, missing: tuple[str, ...], column_types: Mapping[str, str]
) -> pd.DataFrame:
    """Read `path`. A column becomes a factor if all its values have labels, unless `column_types` says otherwise."""
    try:
        import pyreadstat
    except ImportError:
        raise DataError("Stata, SPSS and SAS files need an extra: pip install 'hurdlemix[stats]'") from None

    options = {"encoding": encoding} if encoding else {}
    table, metadata = getattr(pyreadstat, READER_NAMES[path.suffix.lower()])(str(path), **options)
    columns, possible_codes = {}, {}
    for name, column in table.items():
        labels = metadata.variable_value_labels.get(name, {})
        column = column.mask(column.isin([code for code, label in labels.items() if label in missing]))
        if column.dtype.kind == "O":
            column = column.mask(column == "")
        elif column.dtype.kind == "f":
            column = pd.Series(downcast_integers(column.to_numpy()))
        codes = sorted(column.dropna().unique().tolist()) if labels else []
        column_type = column_types.get(name)
        if codes and column_type != "number" and (column_type == "label" or set(codes) <= set(labels)):
            column = _make_factor(column, codes, labels)
        elif codes and column_type is None and column.dtype.kind in "if" and not _is_rating_scale(codes, labels):
            possible_codes[name] = [(code, labels[code]) for code in codes if code in labels and code != 0]
        columns[name] = column
    table = pd.DataFrame(columns)
    record_value_labels(table, {name: pairs for name, pairs in possible_codes.items() if pairs})
    return table


def _make_factor(column: pd.Series, codes: list[Any], labels: dict[Any, str]) -> pd.Categorical:
    """Return one level for each code, in order. Codes that share a label are told apart by their value."""
    code_texts = [str(code).removesuffix(".0") for code in codes]
    names = [labels.get(code, text) for code, text in zip(codes, code_texts, strict=True)]
    counts = Counter(names)
    levels = [name if counts[name] == 1 else f"{name} ({text})" for name, text in zip(names, code_texts, strict=True)]
    return pd.Categorical.from_codes(pd.Index(codes).get_indexer(column), levels)


def _is_rating_scale(codes: list[Any], labels: dict[Any, str]) -> bool:
    """Return whether only the two ends of a short scale have labels, as in 1 "poor" to 5 "excellent"."""
    anchors = sorted(code for code in labels if not isinstance(code, str))
    if len(anchors) != 2:
        return False
    lower, upper = anchors
    return lower in (0, 1) and upper <= _MAX_SCALE_POINT and lower <= codes[0] and upper - 1 in codes[-2:]
