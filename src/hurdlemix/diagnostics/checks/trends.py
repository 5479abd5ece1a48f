"""Score tests for a residual trend in each predictor, in each part."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from hurdlemix.arrays import Floats
from hurdlemix.design.part_labels import get_part_label
from hurdlemix.design.types import Spec
from hurdlemix.diagnostics.checks.advice import (
    count_term_columns,
    find_smooth,
    get_formula_argument,
    quote_column,
    suggest_spline,
)
from hurdlemix.diagnostics.checks.result import CheckResult
from hurdlemix.diagnostics.score_tests import ScoreTestContext, Statistic
from hurdlemix.distributions import PREDICTOR_KEYS

_MAX_LEVEL_COUNT = 12
_MAX_DEGREE = 12
_MAX_BATCH_SIZE, _BATCH_ELEMENT_COUNT = 12, 2_500_000  # predictors that are tested together, and that times the rows


def check_trends(context: ScoreTestContext) -> Iterator[CheckResult]:
    """Test a Legendre polynomial in each numeric predictor's ranks, and each factor that a part omits."""
    spec, frame = context.design.spec, context.design.frame
    parts, variables = [part for part in spec.parts if PREDICTOR_KEYS[part] in context.columns], list(spec.predictors)
    if spec.distribution.family.shape_term:  # a constant shape cannot take predictors
        parts = [part for part in parts if part != "shape"]
    batch_size = min(max(_BATCH_ELEMENT_COUNT // len(frame), 1), _MAX_BATCH_SIZE)
    for start in range(0, len(variables), batch_size):
        batch = {
            name: _build_candidates(spec, parts, name, frame[name]) for name in variables[start : start + batch_size]
        }
        components: dict[tuple[str, str], Floats] = {}
        for part in parts:
            if tested := {(name, part): by_part[part][1] for name, by_part in batch.items() if part in by_part}:
                results = context.compute_added_column_components(PREDICTOR_KEYS[part], list(tested.values()))
                components |= dict(zip(tested, results, strict=True))
        for name, by_part in batch.items():
            for part, (column_count, _) in by_part.items():
                if len(z := components[name, part]):
                    yield _make_result(spec, part, name, column_count, Statistic.from_components(z))


def _build_candidates(spec: Spec, parts: list[str], variable: str, column: pd.Series) -> dict[str, tuple[int, Floats]]:
    """Return, by part, the number of columns that it has for `variable`, and the centred candidates (k, row_count)."""
    column_counts = {part: count_term_columns(spec, part, variable) for part in parts}
    if spec.predictors[variable] is not None:
        indicators = _encode_frequent_levels(column)
        indicators -= indicators.mean(axis=1, keepdims=True)
        return {part: (0, indicators) for part in parts if not column_counts[part]}
    for part in parts:
        smooth = find_smooth(spec, part, variable)
        column_counts[part] += smooth.penalized_count if smooth else 0
    degrees = {part: min(max(count + 2, 3), _MAX_DEGREE) for part, count in column_counts.items()}
    scaled_ranks = 2 * (column.rank().to_numpy(float) - 0.5) / len(column) - 1
    polynomials = 2 * np.polynomial.legendre.legvander(scaled_ranks, max(degrees.values())).T[1:]
    polynomials -= polynomials.mean(axis=1, keepdims=True)
    return {part: (column_counts[part], polynomials[: degrees[part]]) for part in parts}


def _encode_frequent_levels(column: pd.Series) -> Floats:
    codes, _ = pd.factorize(column)
    frequent_codes = np.argsort(-np.bincount(codes), kind="stable")[:_MAX_LEVEL_COUNT]
    return (frequent_codes[:, np.newaxis] == codes).astype(float)


def _find_offset(spec: Spec, part: str, variable: str) -> str | None:
    """Return the source text of the offset in `part` that uses `variable`."""
    for offset in spec.parts[part].encoder.offsets:
        if variable in offset.variables:
            return offset.text
    return None


def _make_result(spec: Spec, part: str, variable: str, column_count: int, statistic: Statistic) -> CheckResult:
    name, argument, label = quote_column(variable), get_formula_argument(spec, part), get_part_label(spec, part)
    if column_count:
        diagnosis = f"The {label} part misses a curve in {variable}."
        quadratic = f"poly({name}, 2) or " if column_count == 1 else ""
        advice = f"Try {quadratic}{suggest_spline(spec, part, variable)} for {variable} in {argument}."
    elif offset := _find_offset(spec, part, variable):
        diagnosis = f"The {label} part does not follow {variable} as its offset assumes."
        advice = f"Try adding {offset} to {argument}, which frees the offset's slope."
    else:
        diagnosis = f"The {label} part omits an effect of {variable}."
        advice = f"Try adding {name} to {argument}."
    alternative = f"a missed trend in {variable} in the {label} part"
    return CheckResult("trend", part, statistic, alternative, diagnosis, advice, variable)
