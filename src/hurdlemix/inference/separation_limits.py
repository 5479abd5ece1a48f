"""One-sided limits for estimates that depend on a diverging coefficient.

Separation puts some linear predictors at infinity, where the delta method gives no variance. Each diverging
coefficient has a profile likelihood. An estimate is evaluated again with its infinite predictors at the profile's
limit, and that change is combined with its Wald margin in quadrature (the MOVER method of Zou and Donner, 2008).
"""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.design.types import ModelMatrices
from hurdlemix.inference.dual import DualArray, select_dual
from hurdlemix.inference.fitted import Fitted

Substitution = Callable[[str, ModelMatrices, DualArray], DualArray]


def list_substitutions(fit: Fitted, normal_score: float) -> list[Substitution]:
    """Return, for each diverging coefficient, a `Scope` substitution by its limit at `normal_score`."""
    substitutions: list[Substitution] = []
    for (profiled_part, _), profile in fit.profiles.items():
        limit = profile.interpolate_coefficients(normal_score)
        coefficients = {part: _fill_nonestimable_directions(fit, part, each) for part, each in limit.items()}
        substitutions.append(partial(_substitute_predictor, profiled_part, coefficients))
    return substitutions


def _fill_nonestimable_directions(fit: Fitted, part: str, coefficients: Floats) -> Floats:
    """Set the directions that no row informs so that the coefficients, other than the intercept, are smallest.

    A level with only zeros has no count coefficient. Its limit takes its positives to be like the other levels'.
    """
    basis = fit.estimate.layout.parts[part]
    if not basis.nonestimable_directions.size:
        return coefficients
    scale = basis.scale * [column != "Intercept" for column in fit.spec.parts[part].columns]
    return (
        coefficients
        - basis.nonestimable_directions
        @ np.linalg.lstsq(basis.nonestimable_directions * scale[:, np.newaxis], coefficients * scale)[0]
    )


def _substitute_predictor(
    profiled_part: str, coefficients: Mapping[str, Floats], part: str, rows: ModelMatrices, predictor: DualArray
) -> DualArray:
    is_replaced = np.isinf(predictor.value) if part == profiled_part else np.isnan(predictor.value) & rows.complete_mask
    finite = rows.fixed[part] @ coefficients[part] + rows.offset.get(part, 0.0)
    return select_dual(is_replaced, DualArray(finite), predictor)


def widen_limits(values: Floats, limits: tuple[Floats, Floats], alternatives: Floats) -> tuple[Floats, Floats]:
    """Extend `limits` towards `alternatives` (substitution_count, estimate_count), the values at the profiles' limits.

    An infinite value is the log of a ratio with a zero term. Its `limits` hold the Wald margin of the other terms
    about 0, and a likelihood-ratio limit for the log of a zero count has a scale of 1.
    """
    result = []
    for sign, limit in zip((-1, 1), limits, strict=True):
        extreme = sign * np.fmax.reduce(sign * alternatives, axis=0)
        change = np.nan_to_num(np.maximum(sign * (extreme - values), 0), posinf=np.inf)
        finite_case = np.where(change > 0, values + sign * np.hypot(limit - values, change), limit)
        infinite_case = np.where(sign * values > 0, values, extreme + sign * (np.hypot(1, limit) - 1))
        result.append(np.where(np.isinf(values), infinite_case, finite_case))
    return result[0], result[1]
