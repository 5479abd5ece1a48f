"""Conversion of the between-within strata in format 1 files to a `Correction` with the same intervals and tests."""

import numpy as np

from hurdlemix.api.saved.values import Json
from hurdlemix.arrays import decode_array
from hurdlemix.design import Spec
from hurdlemix.estimation import Estimate
from hurdlemix.inference.correction import Correction, EffectVariance, compute_quadratic_forms
from hurdlemix.inference.variances import compute_quantity_jacobian, list_variance_quantities


def convert_strata(strata: list[Json], spec: Spec, estimate: Estimate) -> Correction:
    """Each stratum's part of the covariance is multiplied by level_count / df, and has that df."""
    if not strata:
        return Correction.from_covariance(estimate.theta_covariance)
    with np.errstate(all="ignore"):
        jacobian = compute_quantity_jacobian(spec, estimate)
        errors = np.sqrt(np.maximum(compute_quadratic_forms(jacobian, estimate.theta_covariance), 0))
    variances = {
        (quantity.group, quantity.effects[0]): (quantity.value**2, error)
        for quantity, error in zip(
            list_variance_quantities(spec, estimate.layout, estimate.values), errors, strict=True
        )
        if quantity.kind == "sd"
    }
    covariance, df_matrix = estimate.theta_covariance.copy(), np.zeros_like(estimate.theta_covariance)
    effects, dfs_by_factor = {}, dict[str, list[int]]()
    for stratum in strata:
        key = (stratum["grouping_factor"], stratum["effect_index"])
        level_count, df = stratum["level_count"], stratum["degrees_of_freedom"]
        factor, inflation = decode_array(stratum["covariance_factor"]), max(level_count / df, 1.0)
        covariance += (inflation - 1) * factor @ factor.T
        df_matrix += inflation / df * factor @ factor.T
        variance, error = variances[key]
        total = float(max(variance + float(stratum["sampling_variance"]), error * (level_count / 2) ** 0.5))
        effects[key] = EffectVariance(total, total * level_count / df, df, 0.0)
        dfs_by_factor.setdefault(key[0], []).append(df)
    df_ranges = ", ".join(
        f"{min(dfs):,}{'' if min(dfs) == max(dfs) else f' to {max(dfs):,}'} for {name}"
        for name, dfs in dfs_by_factor.items()
    )
    description = (
        "Intervals and p-values carry a between-within correction: variance that comes from comparing G groups "
        f"is widened by G / df and referred to t (df: {df_ranges})."
    )
    return Correction(covariance, df_matrix, np.zeros((0, *covariance.shape)), effects=effects, description=description)
