"""Finds the coefficients that would change their meaning in an outcome with missing values.

If the missing rows remove a reference level or a cell of an interaction, the outcome's fit reuses coefficient names for
other contrasts. A name keeps its meaning if that coefficient of the common model is estimable from the remaining rows.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from hurdlemix.api.fit import Fit
from hurdlemix.arrays import Floats
from hurdlemix.design import Design, Spec, encode_table, spec_from_json, spec_to_json
from hurdlemix.errors import Problem, format_names
from hurdlemix.estimation.rank import compute_column_space

_NULL_VECTOR_TOLERANCE = 1e-7


def mask_redefined_terms(common: Design, fit: Fit, tables: dict[str, dict[str, Any]]) -> Problem | None:
    """Set the numbers of redefined terms to NaN in `tables`, and return a problem that names them, if there are any."""
    design = fit.require_design("fit_many")
    has_aliased_columns = any(part.aliased.any() for part in fit.estimate.layout.parts.values())
    if design.rows.row_count == common.rows.row_count or (
        _list_labels(fit.spec) == _list_labels(common.spec) and not has_aliased_columns
    ):
        return None
    # The common levels, with this outcome's knots and scales.
    states = {"transform_states": spec_to_json(fit.spec)["transform_states"]}
    rows = encode_table(spec_from_json(spec_to_json(common.spec) | states), design.frame, groups=False)

    terms = {
        f"{name}:{column}"
        for name, part in common.spec.parts.items()
        for column in _find_nonestimable_columns(part.columns, common.rows.fixed[name], rows.fixed[name])
    }
    coefficients = tables["coefficients"]
    labels = [f"{part}:{term}" for part, term in zip(coefficients["part"], coefficients["term"], strict=True)]
    is_redefined = np.isin(labels, list(terms))
    _mask_rows(coefficients, is_redefined)
    masked_names = list(compress(labels, is_redefined))

    for name, factor in common.spec.factors.items():
        fitted_labels = {effect.label for effect in fit.spec.factors[name].effects}
        for part in common.spec.parts:
            is_in_part = np.array([effect.part == part for effect in factor.effects])
            labels = [effect.label for effect in compress(factor.effects, is_in_part)]
            matrices = common.rows.random[name][:, is_in_part], rows.random[name][:, is_in_part]
            if fitted_labels.intersection(_find_nonestimable_columns(labels, *matrices)):
                _mask_rows(tables["variance_components"], np.equal(tables["variance_components"]["group"], name))
                masked_names.append(f"the variance components of {name}")
                break
    if not masked_names:
        return None
    return Problem(
        "not_estimable",
        f"This outcome's missing values remove rows that define {format_names(masked_names)}, so these are NaN in "
        "the tables of all outcomes. Index the result by this outcome for a fit with the remaining levels.",
    )


def _list_labels(spec: Spec) -> list[Any]:
    return [*(part.columns for part in spec.parts.values()), *(factor.effects for factor in spec.factors.values())]


def _find_nonestimable_columns(names: Sequence[str], all_rows: Floats, remaining_rows: Floats) -> list[str]:
    """Return the names whose coefficients are estimable from `all_rows` but not from `remaining_rows`."""
    is_independent = compute_column_space(all_rows).is_independent
    column_space = compute_column_space(remaining_rows[:, is_independent])
    null_vectors = np.abs(column_space.null_space) * column_space.scale[:, np.newaxis]
    is_involved = (null_vectors > _NULL_VECTOR_TOLERANCE * null_vectors.max(axis=0, initial=0)).any(axis=1)
    return list(compress(compress(names, is_independent), is_involved))


def _mask_rows(table: dict[str, Any], row_mask: np.ndarray) -> None:
    for name, column in table.items():
        if np.asarray(column).dtype.kind == "f":
            table[name] = np.where(row_mask, np.nan, column)
