"""The fitted rows' linear predictors, given a value of every random effect."""

from collections.abc import Mapping

from hurdlemix.arrays import Floats
from hurdlemix.design.types import Design
from hurdlemix.estimation import Estimate


def compute_conditional_predictors(
    design: Design, estimate: Estimate, effects: Mapping[str, Floats]
) -> dict[str, Floats]:
    """Return each part's predictor (row_count,), given each factor's `effects` (level_count, effect_count)."""
    rows, coefficients = design.rows, estimate.finite_values.coefficients
    predictors: dict[str, Floats] = {
        part: matrix @ coefficients[part] + rows.offset.get(part, 0.0) for part, matrix in rows.fixed.items()
    }
    for name, factor in design.spec.factors.items():
        for index, effect in enumerate(factor.effects):
            predictors[effect.part] += rows.random[name][:, index] * effects[name][:, index].take(rows.codes[name])
    return predictors
