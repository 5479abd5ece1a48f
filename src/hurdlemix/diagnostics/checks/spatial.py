"""The check for residual spatial correlation."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design import get_source_column
from hurdlemix.design.types import Design, Spec
from hurdlemix.diagnostics.checks.advice import RESPONSE_DESCRIPTIONS, get_formula_argument, quote_column
from hurdlemix.diagnostics.checks.result import CheckResult
from hurdlemix.diagnostics.score_tests import ScoreTestContext, Statistic
from hurdlemix.errors import DataError
from hurdlemix.linalg.segments import build_summation_matrix

_NEIGHBOR_COUNT = 8
_MIN_LOCATION_COUNT = 10


def require_coordinate_names(coordinates: Sequence[str]) -> tuple[str, str]:
    is_pair = isinstance(coordinates, Sequence) and not isinstance(coordinates, str) and len(coordinates) == 2
    if not (is_pair and all(isinstance(name, str) for name in coordinates)):
        raise ValueError(f"coordinates must name two columns, such as ['east', 'north'], not {coordinates!r}.")
    return coordinates[0], coordinates[1]


def read_coordinate(column: pd.Series) -> Floats:
    if not pd.api.types.is_any_real_numeric_dtype(column):
        raise DataError(f"The coordinate {column.name!r} must hold numbers, not {column.dtype}.")
    return column.to_numpy(float, na_value=np.nan)


def encode_locations(design: Design, coordinates: Sequence[str] | None) -> dict[tuple[str, ...], Floats]:
    """Return the rows' locations (row_count, 2) by their names: `coordinates`, or else those of each field."""
    if coordinates is None:
        return {
            tuple(each.name for each in term.encoder.term.locations): design.rows.structured[name].coordinates[:, :2]
            for name, term in design.spec.structured.items()
            if term.kind == "matern"
        }
    names = require_coordinate_names(coordinates)
    points = np.column_stack([read_coordinate(get_source_column(design, name)) for name in names])
    if len(np.unique(points[np.isfinite(points).all(axis=1)], axis=0)) < _MIN_LOCATION_COUNT:
        raise DataError(
            f"coordinates={list(names)!r} has under {_MIN_LOCATION_COUNT} distinct locations, which a spatial check "
            "needs: use cluster= for the sites."
        )
    return {names: points}


def check_spatial(context: ScoreTestContext, names: tuple[str, ...], points: Floats) -> Iterator[CheckResult]:
    """Test Moran's I between each location and its nearest neighbours, against positive correlation."""
    row_indices = np.flatnonzero(np.isfinite(points).all(axis=1))
    locations, codes = np.unique(points[row_indices], axis=0, return_inverse=True)
    for part in context.parts:
        values = _sum_by_location(context, part, row_indices, codes.ravel())
        is_informative = values.any(axis=1)
        if is_informative.sum() < _MIN_LOCATION_COUNT:
            continue
        values, (first, second) = values[is_informative], _list_neighbor_pairs(locations[is_informative])
        products = values[first] * values[second]
        z = products.mean(axis=1).sum() / np.sqrt(max(np.square(products).mean(axis=1).sum(), 1e-300))
        variable, response = ", ".join(names), RESPONSE_DESCRIPTIONS[part]
        yield CheckResult(
            "spatial",
            part,
            Statistic.from_z(z, sides=1),
            f"spatial correlation over {variable} in {response}",
            f"Neighbouring locations in {variable} are more correlated in {response} than the model allows, so "
            "standard errors are unreliable.",
            _suggest_spatial_terms(context.design.spec, part, names),
            variable,
        )


def _sum_by_location(context: ScoreTestContext, part: str, row_indices: Ints, codes: Ints) -> Floats:
    """Return centred values (location_count, draw_count) that are independent under the model.

    Random intercepts with one level for each location absorb the spatial pattern, so they are tested in place of the
    residuals.
    """
    design, location_count = context.design, codes.max() + 1
    for name, factor in design.spec.factors.items():
        levels = np.zeros(location_count, dtype=np.intp)
        levels[codes] = row_levels = design.rows.codes[name][row_indices]
        if np.array_equal(levels[codes], row_levels) and len(np.unique(levels)) == location_count:
            for index, effect in enumerate(factor.effects):
                means = context.fit.posterior.mean[name][levels, index]
                if effect.part == part and effect.term == "Intercept" and means.std() > 1e-2:
                    return (means - means.mean())[:, np.newaxis]
    residuals = context.observed.compute_residual(part)[:, row_indices]
    weights = (context.weights * ((context.sampler.y > 0) | (part == "occurrence")))[row_indices]
    centered = weights * (residuals - (residuals @ weights)[:, np.newaxis] / max(weights.sum(), 1e-300))
    return build_summation_matrix(codes, location_count) @ centered.T


def _list_neighbor_pairs(locations: Floats) -> Ints:
    """Return each unordered pair of a location and one of its nearest neighbours once: (2, pair_count)."""
    from scipy.spatial import KDTree

    count = min(_NEIGHBOR_COUNT, len(locations) // 4)
    neighbors = KDTree(locations).query(locations, list(range(2, count + 2)))[1].ravel()
    centers = np.arange(len(locations)).repeat(count)
    keys = np.unique(np.minimum(centers, neighbors) * len(locations) + np.maximum(centers, neighbors))
    return np.array(np.divmod(keys, len(locations)))


def _suggest_spatial_terms(spec: Spec, part: str, names: tuple[str, ...]) -> str:
    fields = [
        term
        for term in spec.structured.values()
        if term.kind == "matern" and {each.name for each in term.encoder.term.locations} == set(names)
    ]
    in_part = [term for term in fields if (part if part in spec.parts else "count") in term.parts]
    if any(term.levels is None and term.encoder.term.by is None and term.encoder.term.time is None for term in in_part):
        return "Try a smaller nu= or resolution= in matern(), or a further predictor that varies over space."
    text = ", ".join(names if fields else map(quote_column, names))
    normal_effects = " with normal effects in place of classes=" * bool(spec.options.classes)
    return f"Try adding matern({text}) to {get_formula_argument(spec, part)}{normal_effects}."
