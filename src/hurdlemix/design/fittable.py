"""Validation that applies only to fitting. A design that fails it can still be simulated or evaluated."""

import numpy as np

from hurdlemix.design.specification_checks import check_offset_magnitude, check_trial_counts
from hurdlemix.design.types import Design, StructuredRows, StructuredSpec
from hurdlemix.errors import DataError, FormulaError
from hurdlemix.tables.frames import get_column_names, require_columns

_MIN_ID_LEVEL_COUNT = 20


def require_fittable(design: Design) -> None:
    """Refuse a design from which the model cannot be estimated."""
    spec, y = design.spec, design.y
    if y is None:
        if spec.response is None:
            raise FormulaError("The formula has no response: write its column before the '~'.")
        if design.source is not None:
            require_columns([spec.response], get_column_names(design.source))
        raise DataError(f"The model was built without its response {spec.response!r}, so it cannot be fitted.")
    if not y.any():
        raise DataError(
            f"The response {spec.response!r} has only zeros, so there is nothing to estimate: "
            "check the column, and any filter that was applied."
        )
    if "occurrence" in spec.parts and y.all():
        raise DataError(
            f"The response {spec.response!r} has no zeros, so there is no occurrence part to estimate: "
            'use zeros="truncated".'
        )
    check_offset_magnitude(design)
    check_trial_counts(design)
    for name, term in spec.structured.items():
        if defect := _find_structured_defect(term, design.rows.structured[name]):
            raise DataError(f"The term {name!r} cannot be estimated, because {defect}.")
    for name, factor in spec.factors.items():
        codes = design.rows.codes[name]
        if codes.min() == codes.max():
            raise DataError(
                f"The grouping factor {name!r} has only one level, {str(factor.levels[codes[0]])!r}, "
                "so its variance cannot be estimated: remove its random terms."
            )
    for name, levels in spec.parts["count"].encoder.encoder_state.levels.items():
        if len(levels) == 1:
            raise DataError(f"The predictor {name!r} has only one level, {str(levels[0])!r}: remove it from the model.")
        if len(levels) == design.nobs >= _MIN_ID_LEVEL_COUNT:
            raise DataError(
                f"The predictor {name!r} has a level for each of the {len(levels):,} rows, the limit at which "
                "nothing else can be estimated: remove this ID column from the fixed effects."
            )


def _find_structured_defect(term: StructuredSpec, rows: StructuredRows) -> str | None:
    """Return the reason why the rows hold no information on one of a term's parameters, if there is one."""
    codes, coordinates = term.nodes.codes, term.nodes.coordinates
    if rows.by is not None and not rows.by.any():
        return f"{term.effect!r} is 0 in every row: remove the term"
    if term.matrix is not None:
        return "the data have only one of its levels: remove the term" if len(codes) == 1 else None
    varying_mask = (np.diff(coordinates, axis=0) != 0)[np.diff(codes) == 0].any(axis=0)
    if term.kind != "matern":
        return None if varying_mask[0] else "no series has two different times: use a random intercept instead"
    if not varying_mask[:2].any():
        return "no field has two different locations: use a random intercept instead"
    return None if varying_mask[2:].all() else "it has only one time: remove its ar1()"
