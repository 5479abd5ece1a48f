"""The table of coefficients, and their covariance."""

from typing import Any

import numpy as np
import pandas as pd

from hurdlemix.arrays import Floats, get_identity
from hurdlemix.distributions import Family
from hurdlemix.inference.correction import SamplingVariance, compute_bounded_interval, require_level
from hurdlemix.inference.fitted import Fitted
from hurdlemix.inference.separation import FAMILY_LIMIT_LABEL, compute_profile_inference


def coefficients(fit: Fitted, level: float = 0.95, *, corrected: bool = True) -> pd.DataFrame:
    """The fixed effects of every part, on the scale of its link.

    Args:
        fit: The fit.
        level: The confidence level.
        corrected: Whether p-values and intervals carry the small-sample correction. `False` gives Wald's z.

    Returns:
        `part`, `term`, `estimate`, `std_error` (of the observed information), `statistic` (their ratio), `p_value`,
        `conf_low` and `conf_high`. A diverging estimate is infinite, with a likelihood-ratio p-value and limit.
        A non-estimable one is NaN.
    """
    return pd.DataFrame(compute_coefficient_columns(fit, level, corrected), copy=False)


def compute_coefficient_columns(fit: Fitted, level: float = 0.95, corrected: bool = True) -> dict[str, Any]:
    """The columns of `coefficients`, for callers that join many fits."""
    labels, estimates, gradient = linearize_coefficients(fit)
    variance = fit.compute_sampling_variance(gradient, corrected)
    columns = tabulate_coefficients(labels, estimates, variance, require_level(level))
    if corrected and fit.spec.structured:
        from hurdlemix.inference.latent.link_scale import iterate_scaled_inference

        for rows, *scaled in iterate_scaled_inference(fit, estimates, gradient, level):
            columns["p_value"][rows], columns["conf_low"][rows], columns["conf_high"][rows] = scaled
    for row in np.flatnonzero(np.isinf(estimates)):
        part, term = labels[row]
        if labels[row] == FAMILY_LIMIT_LABEL:
            continue
        if profile := fit.profiles.get((part, fit.spec.parts[part].columns.index(term))):
            profiled = compute_profile_inference(fit, profile, level, corrected)
            columns["p_value"][row], columns["conf_low"][row], columns["conf_high"][row] = profiled
    return restrict_to_shape_bounds(fit.spec.distribution.family, columns)


def restrict_to_shape_bounds(family: type[Family], columns: Any) -> Any:
    """Put a bounded shape's interval on the logit scale, and drop its test if 0 is out of range. Modifies `columns`."""
    low, high = family.shape_bounds
    if np.isinf([low, high]).all():
        return columns
    is_shape = np.equal(np.asarray(columns["part"], dtype=object), "shape")
    estimates = np.where(is_shape, columns["estimate"], np.nan)  # other parts' estimates may be infinite
    limits = compute_bounded_interval(estimates, columns["conf_high"] - estimates, low, high)
    for name, limit in zip(("conf_low", "conf_high"), limits, strict=True):
        columns[name] = np.where(is_shape, limit, columns[name])
    for name in ("statistic", "p_value"):
        if name in columns and not low < 0 < high:
            columns[name] = np.where(is_shape, np.nan, columns[name])
    return columns


def tabulate_coefficients(
    labels: list[tuple[str, str]], estimates: Floats, variance: SamplingVariance, level: float
) -> dict[str, Any]:
    """Return the columns of `coefficients`, with Wald tests and intervals. `labels` are each part and term."""
    margin = variance.compute_margin(level)
    with np.errstate(all="ignore"):
        statistic = estimates / variance.std_error
    return {
        "part": [part for part, _ in labels],
        "term": [term for _, term in labels],
        "estimate": estimates,
        "std_error": variance.std_error,
        "statistic": statistic,
        "p_value": variance.compute_p_value(estimates),
        "conf_low": estimates - margin,
        "conf_high": estimates + margin,
    }


def coefficient_covariance(fit: Fitted) -> pd.DataFrame:
    """The coefficients' covariance from the observed information, labelled as `count:Intercept`."""
    labels, _, gradient = linearize_coefficients(fit)
    names = [f"{part}:{term}" for part, term in labels]
    return pd.DataFrame(gradient @ fit.estimate.theta_covariance @ gradient.T, index=names, columns=names)


def linearize_coefficients(fit: Fitted) -> tuple[list[tuple[str, str]], Floats, Floats]:
    """Each coefficient's part and term, its estimate, and its gradient, which is NaN if it has no standard error."""
    parts = fit.spec.parts
    by_part = [fit.estimate.evaluate_contrasts(name, get_identity(len(part.columns))) for name, part in parts.items()]
    labels = [(name, column) for name, part in parts.items() for column in part.columns]
    gradient = fit.mask_flat_gradients(np.concatenate([gradient for _, gradient in by_part]))
    return labels, np.concatenate([estimates for estimates, _ in by_part]), gradient
