"""The time of a structured term: dates as days, and the whole steps of an AR(1)."""

import datetime
from collections.abc import Callable

import numpy as np
import pandas as pd

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design.columns import Labels, round_counts
from hurdlemix.design.evaluation import Evaluator
from hurdlemix.design.expressions import Expression
from hurdlemix.errors import DataError
from hurdlemix.tables.dates import looks_like_dates

_MAX_WHOLE_TIME = 2.0**53
_DAY = pd.Timedelta(days=1)


def read_times(expression: Expression, evaluator: Evaluator, is_discrete: bool) -> tuple[Floats, str]:
    """Return each row's time and its unit: "number", "date" (days since 1970), "duration" (days) or a period's name.

    Args:
        expression: The time as written in the term.
        evaluator: Holds the rows.
        is_discrete: If True, dates with a time zone are read in local time, so that a day is always 1.
    """
    values = evaluator.columns[expression.name] if expression.function == "column" else None
    if isinstance(values, Labels) and (converted := convert_dates(expression.name, values.categories, is_discrete)):
        return converted[0][values.codes], converted[1]
    return evaluator.compute_basis(expression)[0], "number"


def convert_dates(name: str, labels: pd.Index, is_local: bool) -> tuple[Floats, str] | None:
    """Return `labels` as numbers with their unit, as `read_times` does, or `None` if they are not times."""
    if isinstance(labels, pd.PeriodIndex):
        return labels.asi8.astype(float), f"period {labels.freqstr}"
    if labels.inferred_type in ("timedelta", "timedelta64"):
        return np.asarray(pd.to_timedelta(labels) / _DAY), "duration"
    if not isinstance(labels, pd.DatetimeIndex):
        has_date_objects = len(labels) > 0 and all(isinstance(label, datetime.date) for label in labels)
        if not (has_date_objects or looks_like_dates(labels)):
            return None
        dates = pd.to_datetime(labels.astype(str), format="ISO8601", errors="coerce", utc=True)
        if dates.hasnans:
            raise DataError(
                f"Column {name!r} has the date {str(labels[dates.isna()][0])!r}, which is not in the form 2024-03-31: "
                "convert the column to dates."
            )
        labels = dates
    if labels.tz is not None:
        labels = labels.tz_localize(None) if is_local else labels.tz_convert(None)
    return np.asarray((labels - pd.Timestamp(0, unit="s")) / _DAY), "date"


def find_series_origins(times: Floats, codes: Ints, series_count: int) -> Floats:
    """Return the first time of each series, shape (series_count,); infinite for a series without rows."""
    origins = np.full(series_count, np.inf)
    np.minimum.at(origins, codes, times)
    return origins


def find_time_step(elapsed: Floats) -> float:
    """Return the greatest common divisor of whole numbers, or 1 if they are all 0."""
    return float(np.gcd.reduce(elapsed.astype(np.int64))) or 1.0


def require_whole_numbers(values: Floats, describe_error: Callable[[int], str]) -> Floats:
    """Return `values` rounded, or raise `DataError` with the message for the first row that is not whole."""
    rounded = round_counts(values)
    invalid_mask = (rounded != np.floor(rounded)) | (np.abs(rounded) > _MAX_WHOLE_TIME)
    if invalid_mask.any():
        raise DataError(describe_error(int(invalid_mask.argmax())))
    return rounded
