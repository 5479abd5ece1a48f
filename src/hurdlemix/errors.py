"""Exceptions, the warning and problem types of a fit, and helpers that validate arguments and format messages."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import TypeVar

Choice = TypeVar("Choice")


class FormulaError(ValueError):
    """A formula or a model option cannot be used. The message names the term or option."""


class DataError(ValueError):
    """The data cannot be used. The message names the column and the first bad row."""


class FitWarning(UserWarning):
    """A result was computed, but a problem may make it unreliable."""


@dataclass(frozen=True)
class Problem:
    """A condition that affects the interpretation of a fit.

    Attributes:
        kind: A fixed name such as `"boundary"` or `"separation"`.
        message: The cause and the remedy.
    """

    kind: str
    message: str


def suggest_name(word: object, candidates: Iterable[object]) -> str:
    """Return a spelling suggestion for `word` to append to a message, or "" if no candidate is similar."""
    by_lower_case = {str(candidate).lower(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[matches[0]]!r}?" if matches else ""


def validate_choice(
    name: str, value: Choice, allowed: Iterable[object], error: type[ValueError] = ValueError
) -> Choice:
    """Return `value` if it is one of `allowed`; otherwise raise `error` with the choices."""
    choices = list(allowed)
    if value not in choices:
        options = format_names(choices, max_count=12)
        raise error(f"Unknown {name} {value!r}: choose from {options}.{suggest_name(value, choices)}")
    return value


def validate_alpha(alpha: float) -> None:
    """Raise `ValueError` unless `alpha` is a significance level."""
    if not (isinstance(alpha, Real) and 0 < alpha < 1):
        raise ValueError(f"alpha must be between 0 and 1, such as 0.05, not {alpha!r}.")


def format_names(names: Iterable[object], max_count: int = 6) -> str:
    """Format quoted names for a message, truncated after `max_count` names."""
    quoted = [repr(str(name)) for name in names]
    return ", ".join(quoted[:max_count]) + (f" and {len(quoted) - max_count} more" if len(quoted) > max_count else "")
