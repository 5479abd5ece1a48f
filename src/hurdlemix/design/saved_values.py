"""Levels and arrays of a saved `Spec`, validated as they are read."""

import math
from typing import Any

import numpy as np

from hurdlemix.arrays import decode_array
from hurdlemix.design.columns import format_canonical_label, make_level_index
from hurdlemix.design.groups import GroupLevels
from hurdlemix.errors import DataError


def require_valid(is_valid: object, key: str) -> None:
    if not is_valid:
        raise DataError(f"The saved model is damaged (at {key!r}): fit and save it again.")


def get_field(saved: Any, key: str, kind: type) -> Any:
    require_valid(isinstance(saved, dict) and isinstance(saved.get(key), kind), key)
    return saved[key]


def read_array(saved: Any, key: str, shape: tuple[int | None, ...], dtype: str = "float64") -> np.ndarray:
    """Decode a finite array whose shape is `shape`, where None stands for any length."""
    node = get_field(saved, key, dict)
    try:
        array = decode_array(node)
    except (KeyError, TypeError, ValueError):
        array = np.array(np.nan)
    has_shape = array.ndim == len(shape) and all(n in (None, m) for n, m in zip(shape, array.shape, strict=True))
    require_valid(has_shape and array.dtype == dtype and np.isfinite(array).all(), key)
    return array


def encode_levels(levels: Any) -> list[Any]:
    values = (level.item() if isinstance(level, np.number | np.bool_) else level for level in levels)
    return [value if _is_json_scalar(value) else format_canonical_label(value) for value in values]


def decode_levels(saved: Any) -> tuple[Any, ...]:
    require_valid(
        isinstance(saved, list) and all(map(_is_json_scalar, saved)) and 0 < len(set(saved)) == len(saved), "levels"
    )
    require_valid(all(abs(level) < 1e300 for level in saved if isinstance(level, int)), "levels")
    return tuple(saved)


def encode_group_levels(groups: GroupLevels) -> dict[str, Any]:
    return {
        "levels": [encode_levels(levels.tolist()) for levels in groups.by_column],
        "combinations": None if groups.combinations is None else groups.combinations.tolist(),
    }


def decode_group_levels(saved: dict[str, Any], column_count: int) -> GroupLevels:
    by_column = tuple(make_level_index(decode_levels(levels)) for levels in get_field(saved, "levels", list))
    require_valid(len(by_column) == column_count, "group_levels")
    if column_count == 1:
        return GroupLevels(by_column, None)
    combinations = get_field(saved, "combinations", list)
    require_valid(len(combinations) == column_count, "combinations")
    for codes, levels in zip(combinations, by_column, strict=True):
        require_valid(isinstance(codes, list) and 0 < len(codes) == len(combinations[0]), "combinations")
        require_valid(all(type(code) is int and 0 <= code < len(levels) for code in codes), "combinations")
    require_valid(len(set(zip(*combinations, strict=True))) == len(combinations[0]), "combinations")
    return GroupLevels(by_column, np.array(combinations, dtype=np.intp))


def _is_json_scalar(value: Any) -> bool:
    return isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
