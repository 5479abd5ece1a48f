"""Recognition of dates and times that are stored as text."""

import re
from collections.abc import Iterable

_MONTH_NAME = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?"
    r"|nov(?:ember)?|dec(?:ember)?)\.?"
)
_DAY = r"(?:0?[1-9]|[12]\d|3[01])"
_MONTH = r"(?:0?[1-9]|1[0-2])"
_FULL_YEAR = r"[12]\d{3}"
_YEAR = rf"(?:{_FULL_YEAR}|\d\d)"
_TIME = r"[0-2]?\d:[0-5]\d(?::[0-5]\d(?:[.,]\d+)?)?(?: ?[ap]m)?(?: ?(?:z|utc|gmt|[+-]\d\d(?::?\d\d)?))?"
_DATE = "|".join(
    [
        rf"{_FULL_YEAR}[-/.]{_MONTH}[-/.]{_DAY}",
        rf"(?:{_DAY}[-/.]{_MONTH}|{_MONTH}[-/.]{_DAY})[-/.]{_YEAR}",
        rf"{_DAY}(?:st|nd|rd|th|\.)?[-/ ]?{_MONTH_NAME},?[-/ ]?{_YEAR}",
        rf"{_MONTH_NAME} {_DAY}(?:st|nd|rd|th)?,? {_FULL_YEAR}",
    ]
)
_is_date = re.compile(rf"(?:[a-z]{{3,9}}, )?(?:{_DATE})(?:(?:t|,? ){_TIME})?|{_TIME}", re.IGNORECASE).fullmatch


def looks_like_dates(distinct_labels: Iterable[object]) -> bool:
    """Return whether more than half of `distinct_labels` are calendar dates or times of day written as text."""
    matches = [isinstance(label, str) and _is_date(label.strip()) is not None for label in distinct_labels]
    return 2 * sum(matches) > len(matches)
