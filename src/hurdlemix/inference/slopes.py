"""Rows a small step to either side of their own value of a predictor."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.design.types import ModelMatrices
from hurdlemix.inference.averages import Counterfactual, Sample
from hurdlemix.inference.exposure import match_fixed_exposure
from hurdlemix.inference.rows import list_extrapolation_problems

_FIELDS = ("fixed", "offset", "random", "smooths")
_RELATIVE_STEP = 1e-4  # of a column's range


class NoSlopeError(ValueError):
    """The model has no derivative in a predictor."""


def make_slope_tables(
    sample: Sample, variable: str, setting: Mapping[str, Any]
) -> tuple[Counterfactual, Counterfactual, Floats]:
    """Return the rows below and above, with `setting` applied, and the distance between them in `variable`.

    The design's columns are differenced over a step small enough for any transformation. That difference is then
    extrapolated, so that the predictions differ by far more than the error of their integrals.
    """
    if variable == sample.fit.spec.options.trials:
        raise _make_error(variable, "takes only whole numbers of trials")
    observed = sample.get_numbers(variable)
    x = np.full(len(observed), setting[variable]) if variable in setting else observed
    known = np.append(observed[np.isfinite(observed)], x[0]) if variable in setting else x
    center = sample.encode_setting(setting)
    sample.problems += list_extrapolation_problems(sample.fit.spec, center)
    scale = float(known.std()) if np.ptp(known) > 0 else max(abs(x[0]), 1.0)
    step = np.maximum(1e-6 * np.clip(np.abs(x), 1e-3 * scale, scale), 1e-13 * np.abs(x))
    # Staying within the data keeps a log or a spline defined.
    bounds = (known.min(), known.max()) if np.ptp(known) > 0 else (x[0], np.inf)

    def differentiate_columns(step: Floats) -> dict[tuple[str, str], Floats]:
        below, above = np.clip(x - step, *bounds), np.clip(x + step, *bounds)
        lower, upper = (dict(_list_arrays(sample.encode_setting({**setting, variable: at}))) for at in (below, above))
        return {key: ((upper[key] - lower[key]).T / (above - below)).T for key in lower}

    slopes, coarse_slopes = differentiate_columns(step), differentiate_columns(4 * step)
    max_slope = np.zeros(center.row_count)
    for key, columns in _list_arrays(center):
        ranges = np.ptp(columns, axis=0) + 1e-9 * np.abs(columns).max(axis=0) + 1e-300
        ranges = np.maximum(ranges, np.abs(slopes[key]).min(axis=0) * scale)
        if np.any(np.abs(slopes[key] - coarse_slopes[key]) > 0.05 * np.abs(slopes[key]) + ranges / scale):
            raise _make_error(variable, "jumps, or is infinitely steep, at some rows")
        max_slope = np.maximum(
            max_slope, (np.abs(slopes[key]) / ranges).reshape(center.row_count, -1).max(axis=1, initial=0)
        )
    if not max_slope.any():
        raise _make_error(variable, "changes only in steps")
    half_distance = _RELATIVE_STEP / np.maximum(max_slope, 1 / scale)

    def shift_rows(distance: Floats) -> Counterfactual:
        arrays: dict[str, dict[str, Floats]] = {field: {} for field in (*_FIELDS, "by")}
        for (field, name), columns in _list_arrays(center):
            arrays[field][name] = columns + (slopes[field, name].T * distance).T
        covariates = arrays.pop("by")
        structured = {name: replace(item, by=covariates.get(name)) for name, item in center.structured.items()}
        rows = replace(center, structured=structured, **arrays)  # type: ignore[arg-type]
        rows, mean_scale, problems = match_fixed_exposure(sample.fit, rows, [*setting, variable])
        sample.problems += problems
        return Counterfactual(rows, mean_scale)

    return shift_rows(-half_distance), shift_rows(half_distance), 2 * half_distance


def _list_arrays(rows: ModelMatrices) -> Iterator[tuple[tuple[str, str], Floats]]:
    yield from (((field, name), array) for field in _FIELDS for name, array in getattr(rows, field).items())
    yield from ((("by", name), item.by) for name, item in rows.structured.items() if item.by is not None)


def _make_error(variable: str, reason: str) -> NoSlopeError:
    return NoSlopeError(
        f"The model {reason} in {variable!r}, so it has no slope: compare two values with values=[a, b]."
    )
