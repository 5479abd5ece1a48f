"""Validation of the options of summaries, plots and reports."""

import numpy as np


def validate_flag(name: str, value: object) -> None:
    """Raise `ValueError` unless `value` is a boolean; a string such as "no" would count as true."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
