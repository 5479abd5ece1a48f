"""Validation of the training rows' values."""

from collections.abc import Mapping

import numpy as np

from hurdlemix.arrays import Flags, Floats
from hurdlemix.design.columns import Labels, RowLocator, Values, may_hold_text, normalize_label, round_counts, to_floats
from hurdlemix.distributions import Distribution
from hurdlemix.errors import DataError, Problem, format_names
from hurdlemix.tables.dates import looks_like_dates
from hurdlemix.tables.numbers import looks_like_numbers, parse_numbers, suggest_number_remedy

_TEMPORAL_TYPES = ("datetime64", "datetime", "date", "timedelta64", "timedelta", "time", "period")


def read_response(
    distribution: Distribution, name: str, values: Values, trials: Floats | None, locator: RowLocator
) -> Floats:
    """Return a validated, read-only copy of the response, with floating-point error removed from counts."""
    y = to_floats(name, values, locator)
    y = round_counts(y) if distribution.family.discrete else y.copy()
    if violation := distribution.check_response(y, trials):
        row, reason = violation
        raise DataError(f"The response {name!r} in {locator.format_row(row)} cannot be used, since {reason}.")
    y.flags.writeable = False
    return y


def check_text_predictor(
    name: str, expression_text: str, labels: Labels, locator: RowLocator, formula_version: int
) -> None:
    """Refuse a column of dates or of numbers stored as text, which would otherwise be coded as a factor."""
    levels = labels.categories
    if levels.inferred_type in _TEMPORAL_TYPES or (formula_version > 1 and looks_like_dates(labels.levels)):
        raise DataError(
            f"Column {name!r} holds dates or times: convert it to a number such as days since the start, "
            f"or write C({expression_text}) for one level a value."
        )
    if looks_like_numbers(labels.levels):
        is_text = np.isnan(parse_numbers(levels))[labels.codes]
        row = int(is_text.argmax())
        description = f"{len(levels):,} different numbers stored as text: convert it to numbers"
        if is_text.any():
            description = f"numbers, but {locator.format_row(row)} has the text {str(labels[row])!r}: "
            description += suggest_number_remedy(str(labels[row]))
        raise DataError(f"Column {name!r} holds {description}, or write C({expression_text}) if they are labels.")


def report_dropped_rows(missing: Mapping[str, Flags], dropped_count: int, row_count: int) -> Problem:
    counts = [f"{name!r} in {mask.sum():,}" for name, mask in missing.items() if mask.any()]
    column_counts = ", ".join(counts[:10]) + (f" and {len(counts) - 10} more columns" if len(counts) > 10 else "")
    return Problem(
        "dropped_rows",
        f"{dropped_count:,} of {row_count:,} rows {'was' if dropped_count == 1 else 'were'} left out of every part "
        f"for missing values ({column_counts}). Fill them in, or drop a column from the model, to keep those rows.",
    )


def report_similar_levels(name: str, labels: Labels) -> Problem | None:
    if not may_hold_text(labels.categories):
        return None
    levels_by_key: dict[str, list[object]] = {}
    for level in labels.levels:
        levels_by_key.setdefault(normalize_label(level), []).append(level)
    collisions = [format_names(group, max_count=4) for group in levels_by_key.values() if len(group) > 1]
    if not collisions:
        return None
    shown = "; ".join(collisions[:3]) + (f"; and {len(collisions) - 3} more sets" if len(collisions) > 3 else "")
    return Problem(
        "similar_levels",
        f"Column {name!r} has levels that differ only in case, spaces or a final period ({shown}). They were kept "
        "apart: if they mean the same, make their spelling agree.",
    )
