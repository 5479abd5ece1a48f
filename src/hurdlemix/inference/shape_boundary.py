"""The sampling error of the count coefficients when a generalised gamma's shape is at a bound.

The density then has a sharp edge, the fit follows the few amounts nearest to it, and the observed information
overstates the precision. The gamma quasi-likelihood needs only the mean and the variance function, so its covariance
is added. Intervals stay centred on the fitted coefficients, so the squared distance between the estimates is added too.
Both are conditional on the random effects and smooths, whose error is already in the correction.

A sandwich needs no addition: those few amounts have high leverage, which raises its variance and lowers its df.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.design.types import Design
from hurdlemix.estimation import Estimate
from hurdlemix.inference.correction import Correction


def has_sharp_edge(design: Design, estimate: Estimate) -> bool:
    """Return whether the shape has no standard error, in a family whose density then has a sharp edge."""
    if not design.spec.distribution.family.has_edge_at_shape_bound:
        return False
    return bool(np.isnan(estimate.evaluate_contrasts("shape", np.ones((1, 1)))[1]).any())


def add_boundary_covariance(
    correction: Correction, design: Design, estimate: Estimate, predictors: Mapping[str, Floats]
) -> Correction:
    """Return `correction` plus the quasi-likelihood's error, given each part's conditional predictor (row_count,)."""
    assert design.y is not None
    part, link, means = estimate.layout.parts["count"], design.spec.distribution.link, np.exp(predictors["count"])
    if link.scales_positive_mean:
        means *= link.compute_mean_scale(predictors["occurrence"])
    residuals = design.y / means - 1
    mask = (design.y > 0) & np.isfinite(residuals)
    frequencies = np.ones(np.count_nonzero(mask)) if design.weights is None else design.weights[mask]
    columns, residuals = design.rows.fixed["count"][mask] @ part.basis, residuals[mask]
    inverse = np.linalg.pinv((columns.T * frequencies) @ columns)
    step, df = inverse @ (columns.T @ (frequencies * residuals)), max(frequencies.sum() - len(inverse), 1)
    scale = frequencies @ (residuals - columns @ step) ** 2 / df
    added = np.zeros_like(correction.covariance)
    added[part.slice, part.slice] = scale * inverse + np.outer(step, step)
    return replace(correction, covariance=correction.covariance + added, df_matrix=correction.df_matrix + added / df)
