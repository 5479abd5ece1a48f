"""The syntax of numbers and missing values in text, for files and for in-memory tables."""

import re
from collections.abc import Iterable

import numpy as np

from hurdlemix.arrays import Floats

MISSING_MARKERS = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", ".")
# In lower case. The additions could be labels, so they are missing values only in a numeric column.
NUMERIC_MISSING_MARKERS = (*map(str.lower, MISSING_MARKERS), "n.a.", "missing", "-", "--", "\u2013", "?")
MAX_INTEGER_LABELS = 50
MAX_DECIMAL_LABELS = 10

_SPACE_SEPARATORS = " '\u00a0\u202f"
THOUSANDS_SEPARATORS = {".": f"[,{_SPACE_SEPARATORS}]", ",": f"[.{_SPACE_SEPARATORS}]"}  # by decimal mark


def _make_plain_pattern(mark: str) -> str:
    return rf"[+-]?(?:(?:[0-9]+(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?|[iI]nf(?:inity)?)"


NUMBER_PATTERNS = {
    mark: rf"{_make_plain_pattern(mark)}|[+-]?[1-9][0-9]{{0,2}}(?:{separator}[0-9]{{3}})+(?:[{mark}][0-9]*)?"
    for mark, separator in THOUSANDS_SEPARATORS.items()
}

_match_plain = re.compile(_make_plain_pattern(".")).fullmatch
_match_any_locale = re.compile("|".join(NUMBER_PATTERNS.values())).fullmatch
_match_formatted = re.compile(rf"\W{{0,3}}\d[\d.,{_SPACE_SEPARATORS}]*\W{{0,2}}").fullmatch  # 1,234 or 12% or (0.5)
_match_censored = re.compile(r"[<>≤≥]=?\s*[+-]?[\d.,]+").fullmatch
_match_ambiguous = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}").fullmatch


def is_number(text: str) -> bool:
    """Return whether `text` is a number with either decimal mark."""
    return _match_any_locale(text.strip().replace("\u2212", "-")) is not None


def parse_numbers(values: Iterable[object]) -> Floats:
    """Parse each value as a number with a decimal point and no thousands separator; NaN if it is not one."""
    texts = (str(value).strip() for value in values)
    return np.array([float(text) if _match_plain(text) else np.nan for text in texts])


def looks_like_numbers(distinct_labels: Iterable[object]) -> bool:
    """Return whether `distinct_labels` look like a numeric column with invalid entries, or one stored as text."""
    texts = [str(value).strip() for value in distinct_labels]
    non_numbers = [text for text in texts if not _match_plain(text)]
    number_count = len(texts) - len(non_numbers)
    if not non_numbers:
        return number_count > (MAX_INTEGER_LABELS if all(text.isdigit() for text in texts) else MAX_DECIMAL_LABELS)
    word_count = sum(not _match_formatted(text) for text in non_numbers)
    if len(texts) - word_count > max(MAX_DECIMAL_LABELS, word_count) or all(map(_match_ambiguous, non_numbers)):
        return True
    return number_count >= 2 and all(
        text.lower() in NUMERIC_MISSING_MARKERS or _match_censored(text) for text in non_numbers
    )


def suggest_number_remedy(text: str) -> str:
    """Return the remedy, for an error message, for `text` in a column that must be numeric."""
    if _match_ambiguous(text.strip()):
        return "its comma could mark decimals or thousands, so remove it or give `read_table` a `decimal` of ',' or '.'"
    return "replace it with a number or a missing value"
