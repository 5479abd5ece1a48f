"""Non-finite numbers, mappings and optional values as strict JSON."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Json = dict[str, Any]
Source = TypeVar("Source")
Target = TypeVar("Target")


def encode_float(value: float) -> float | str:
    """Return `value`, or "nan", "inf" or "-inf", which JSON has no literal for. `float` inverts this."""
    return float(value) if math.isfinite(value) else repr(float(value))


def map_values(convert: Callable[[Source], Target], mapping: Mapping[str, Source]) -> dict[str, Target]:
    return {key: convert(value) for key, value in mapping.items()}


def map_optional(convert: Callable[[Source], Target], value: Source | None) -> Target | None:
    return None if value is None else convert(value)
