"""Intervals for a new response."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy import special

from hurdlemix.arrays import Floats
from hurdlemix.distributions import Distribution
from hurdlemix.inference.correction import compute_t_quantile
from hurdlemix.inference.dual import DualArray, apply_chain_rule
from hurdlemix.inference.fitted import Fitted
from hurdlemix.inference.predictors import Predictors
from hurdlemix.inference.probabilities import compute_quantiles
from hurdlemix.linalg.finite_differences import compute_derivative

_COUNT_STEP, _AUXILIARY_STEP = 1e-3, 1e-5  # of finite differences in those predictors
_MAX_SCORE_FACTOR = 1.5  # a wider prediction interval would need probabilities that are lost in rounding


def compute_prediction_interval(
    fit: Fitted, predictors: Predictors, level: float, is_positive: bool, corrected: bool
) -> list[Floats]:
    """Return quantiles of a new response, widened for the uncertainty of the parameters.

    On the count link's scale a new response has a variance V, estimated on some degrees of freedom, about a location
    that is estimated too. The normal score of each quantile is multiplied by what Student's interval would multiply
    it by, which is exact for a lognormal regression.
    """
    distribution, tails = fit.spec.distribution, ((1 - level) / 2, (1 + level) / 2)
    if not corrected:
        return compute_quantiles(distribution, predictors, tails, is_positive)
    parameter_count = fit.gradient_size
    link_variance = predictors.var_c + _compute_residual_link_variance(distribution, predictors)
    location = predictors.components[0].c
    if len(predictors.components) > 1:
        location = sum(
            (each.mass * each.c for each in predictors.components if each.mass), DualArray(0 * location.value)
        )
    location_variance = fit.compute_sampling_variance(location.compute_jacobian(parameter_count), corrected=True)
    scale_variance = fit.compute_sampling_variance(link_variance.compute_jacobian(parameter_count), corrected=False)
    inflation = np.nan_to_num(np.fmax(location_variance.corrected_variance / location_variance.variance, 1))
    inverse_df = np.clip(np.nan_to_num(inflation * scale_variance.variance / (2 * link_variance.value**2)), 0, 1)
    factor = np.sqrt(inflation + np.nan_to_num(location_variance.corrected_variance / link_variance.value))
    factor *= compute_t_quantile(level, inverse_df) / special.ndtri(tails[1])
    is_wide = factor > _MAX_SCORE_FACTOR
    added_variance = DualArray(np.where(is_wide, (factor**2 - 1) * link_variance.value, 0))
    widened = replace(predictors, var_c=predictors.var_c + added_variance)
    return compute_quantiles(distribution, widened, tails, is_positive, np.where(is_wide, 1, factor))


def _compute_residual_link_variance(distribution: Distribution, predictors: Predictors) -> DualArray:
    """Return log(1 + Var(Y) / (dE[Y] / dc)^2), with its derivatives in the auxiliary predictors."""
    c, trials = predictors.components[0].c.value, predictors.trials
    eta = {"c": c, **predictors.get_auxiliary_values()}

    def evaluate_variance(key: str, offset: float) -> Floats:
        shifted = eta | {key: eta[key] + offset}
        slope = compute_derivative(
            lambda step: distribution.compute_expectation("parent_mean", shifted | {"c": c + step}, trials), _COUNT_STEP
        )
        return np.log1p(np.maximum(distribution.compute_variance(shifted, trials, is_local=True), 0) / slope**2)

    value = evaluate_variance("c", 0)
    derivatives = [
        (compute_derivative(partial(evaluate_variance, key), _AUXILIARY_STEP, value), predictor)
        for key, predictor in predictors.auxiliary.items()
    ]
    return apply_chain_rule(value, *derivatives)
