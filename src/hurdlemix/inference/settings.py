"""The values to which a user sets predictors, validated and expanded to their combinations."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from hurdlemix.errors import validate_choice
from hurdlemix.inference.averages import MAX_SUBSET_COUNT, Sample
from hurdlemix.inference.fitted import Fitted


def parse_values(fit: Fitted, variable: str, given: Any) -> list[Any]:
    """Validate the values that a user asks a predictor to take."""
    levels = fit.spec.predictors[variable]
    values = list(given) if np.ndim(given) else [given]
    if not values:
        raise ValueError(f"No values are given for {variable!r}: list at least one.")
    if levels is not None:
        return [levels[levels.index(validate_choice(f"level of {variable!r}", value, levels))] for value in values]
    parsed = pd.to_numeric(pd.Series(values), errors="coerce")
    numbers = parsed.astype(float)
    if not np.isfinite(numbers).all():
        raise ValueError(f"{variable!r} is numeric, so its values must be finite numbers, not {values!r}.")
    return (parsed if parsed.dtype.kind == "i" else numbers).tolist()


def parse_at(fit: Fitted, at: Mapping[str, Any] | None) -> dict[str, list[Any]]:
    if at is not None and not isinstance(at, Mapping):
        raise ValueError(f"at= must be a dict such as {{'dose': [0, 5, 10]}}, not {at!r}.")
    return {name: parse_values(fit, require_predictor(fit, name), given) for name, given in (at or {}).items()}


def expand_settings(values: Mapping[str, Sequence[Any]], sample: Sample) -> tuple[list[dict[str, Any]], pd.DataFrame]:
    """Return each combination of `values`, and the labels of each combination crossed with each subset."""
    if repeated := [name for name in values if name in sample.subsets]:
        raise ValueError(f"{repeated[0]!r} is both set to chosen values and in by=: leave it out of one.")
    if (count := prod(map(len, values.values())) * len(sample.subsets)) > MAX_SUBSET_COUNT:
        raise ValueError(f"That is {count:,} averages, over the limit of {MAX_SUBSET_COUNT:,}: choose fewer with `at`.")
    points = list(product(*values.values()))
    point_indices, subset_indices = np.indices((len(points), len(sample.subsets))).reshape(2, -1)
    tables = pd.DataFrame(points, columns=list(values)).take(point_indices), sample.subsets.take(subset_indices)
    labels = pd.concat([table.reset_index(drop=True) for table in tables], axis=1)
    return [dict(zip(values, point, strict=True)) for point in points], labels


def require_predictor(fit: Fitted, variable: str) -> str:
    if not fit.spec.predictors:
        raise ValueError(f"This fit has no predictors, so {variable!r} has no effect: add it to the formula.")
    return validate_choice("predictor", variable, fit.spec.predictors)
