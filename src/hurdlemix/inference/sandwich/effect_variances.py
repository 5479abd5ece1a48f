"""The sampling distribution of each random effect's variance under a sandwich covariance."""

from collections.abc import Mapping

import numpy as np
from scipy import special

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design.types import Design
from hurdlemix.estimation import Estimate
from hurdlemix.inference.correction import Correction, EffectVariance, compute_t_quantile
from hurdlemix.inference.sandwich.working_columns import WorkingColumns
from hurdlemix.linalg.finite_differences import compute_jacobian

_DIFFERENCE_STEP = 1e-5
_RIDGE = 1e-12  # relative to the trace of the total precision


def compute_effect_variances(
    design: Design, estimate: Estimate, columns: Mapping[str, WorkingColumns], correction: Correction
) -> dict[tuple[str, int], EffectVariance]:
    """Return, by factor and effect index, the chi-squared distribution of normal effects, widened to the sandwich.

    Each level gives one estimate of its effect, whose variance is the effect's plus the inverse of the level's
    information. The sandwich alone would rest on a fourth moment, which few clusters underestimate.
    """
    effects = {}
    for name, factor in design.spec.factors.items():
        codes = design.rows.codes[name]
        weights = design.pseudo_weights.levels[name] if design.pseudo_weights else np.ones(len(factor.levels))
        robust_variances = _compute_robust_variances(estimate, name, correction)
        for index, effect in enumerate(factor.effects):
            column, precisions = _isolate_effect(estimate, name, index, columns[effect.part], codes, weights)
            information = np.bincount(codes, column**2, len(weights))
            total = float(weights @ precisions / (weights @ precisions**2))
            df = float((weights @ precisions) ** 2 / np.sum((weights * precisions) ** 2))
            # The coefficients use the part of their leverage that lies along the effect's columns.
            projections = sum(
                np.bincount(codes, row * column, len(weights)) ** 2 for row in columns[effect.part].orthonormal
            )
            restricted_df = max(df - np.sum(projections / np.maximum(information, 1e-300)), 1.0)
            restricted_total = total * max(df / restricted_df, 1)
            effects[name, index] = EffectVariance(total, restricted_total, restricted_df, robust_variances[index])
    return effects


def _isolate_effect(
    estimate: Estimate, factor_name: str, index: int, columns: WorkingColumns, codes: Ints, weights: Floats
) -> tuple[Floats, Floats]:
    """Return an effect's working column (row_count,) and precisions (level_count,), given its part's other effects.

    A level with information A estimates its effects with precision Q = (G + A^-1)^-1. With T the inverse of the mean
    Q, both results are along T e / (e' T e), where e selects the effect. In a balanced design the precision is then
    1 / (e' T e), which for a slope does not depend on its covariate's origin.
    """
    indices = [other for name, other in columns.effect_columns if name == factor_name]
    whitening = estimate.layout.factors[factor_name].whitening[np.ix_(indices, indices)]
    whitened_columns = whitening.T @ [columns.effect_columns[factor_name, other] for other in indices]
    loadings = np.linalg.solve(whitening, estimate.values.effects[factor_name].loadings[indices])
    information = np.transpose(
        [[np.bincount(codes, left * right, len(weights)) for right in whitened_columns] for left in whitened_columns]
    )
    identity, contrast = np.eye(len(indices)), whitening[indices.index(index)]
    precisions = np.linalg.solve(identity + information @ loadings @ loadings.T, information)
    total = np.tensordot(weights, precisions, 1)
    direction = np.linalg.solve(total + (_RIDGE * np.trace(total) + 1e-150) * identity, contrast)
    direction /= contrast @ direction
    return direction @ whitened_columns, precisions @ direction @ direction


def _compute_robust_variances(estimate: Estimate, factor_name: str, correction: Correction) -> Floats:
    """Return the variance of each estimated variance, scaled so that its normal 95% interval is its t interval."""
    structure = estimate.layout.factors[factor_name]
    slopes = compute_jacobian(
        lambda parameters: structure.decode_distribution(parameters).covariance.diagonal(),
        estimate.theta[structure.slice],
        _DIFFERENCE_STEP,
    )
    jacobian = np.zeros((slopes.shape[1], len(estimate.theta)))
    jacobian[:, structure.slice] = slopes.T
    variances, variances_over_df = correction.compute_variances(jacobian)
    inverse_dfs = (variances_over_df / np.maximum(variances, 1e-300)).clip(0, 1)
    return variances * (compute_t_quantile(0.95, inverse_dfs) / special.ndtri(0.975)) ** 2
