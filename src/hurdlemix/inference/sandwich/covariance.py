"""The sandwich covariance, and its bias-reduced form with Satterthwaite's degrees of freedom.

The small-sample correction is CR2 (Bell and McCaffrey 2002) on the scale of the scores. In coordinates where the
information is the identity, let A be one cluster's information, with its eigenvalues raised to at least 1 / n in a
stratum of n clusters. The cluster's centred score is multiplied by (I - A)^(-1/2), and the cluster adds
2 (g' A (I - A)^(-1/2) g)^2 to the variance of the estimated variance along g. For two arms of equal clusters that is
Welch's test.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design.types import Design
from hurdlemix.errors import Problem
from hurdlemix.estimation import Estimate, build_objective
from hurdlemix.inference.correction import Correction
from hurdlemix.inference.sandwich.clusters import Clusters
from hurdlemix.inference.sandwich.effect_variances import compute_effect_variances
from hurdlemix.inference.sandwich.working_columns import WorkingColumns, build_working_columns
from hurdlemix.linalg.segments import sort_by_segment

# The clusters of highest total leverage get their own matrix A, and the others the minimum eigenvalue.
_MIN_TOTAL_LEVERAGE = 0.01
_MAX_ADJUSTED_COUNT = 100  # or twice the number of parameters, which covers every cluster of leverage above 1/2
_MAX_ELEMENT_COUNT = 2e7  # of those matrices
_NULL_LEVERAGE, _UNIT_LEVERAGE = 1e-14, 1 - 1e-6
_LIMIT_TOLERANCE = 1e-3  # of the dimension of the null space within a block
_MIN_SPECIFIC_VARIANCE = 1e-6  # of a direction whose working variance is 1
_MIN_INVERSE_DF = 0.004  # a smaller component of 1 / df is averaged over directions, to keep the correction small

_CLUSTER_SPECIFIC = Problem(
    "cluster_specific",
    "Some coefficients depend on one cluster alone, as a cluster's indicator does, so the variance between clusters "
    "cannot estimate their variance. That part of each standard error is model-based: for a robust one, drop the term "
    "or merge its rare levels.",
)


@dataclass(frozen=True)
class _Leverages:
    """The split of the working information by cluster, in coordinates where its total is the identity.

    A cluster's working score variance is its information times its mean sampling weight, `weight_scales`.

    Attributes:
        information_factor: (parameter_count, parameter_count) maps these coordinates to those of the scores.
        traces: (cluster_count,) each cluster's total leverage.
        indices: (adjusted_count,) the clusters that have eigenvalues.
        eigenvalues: (adjusted_count, parameter_count)
        eigenvectors: (adjusted_count, parameter_count, parameter_count)
        weight_scales: (cluster_count,)
        score_variance: (parameter_count, parameter_count) the working variance of the total score.
    """

    information_factor: Floats
    traces: Floats
    indices: Ints
    eigenvalues: Floats
    eigenvectors: Floats
    weight_scales: Floats
    score_variance: Floats

    def build_factors(self, eigenvalues: Floats) -> Floats:
        """Return F, shape (adjusted_count, parameter_count, rank), where F F' has these other `eigenvalues` >= 0."""
        rank = np.count_nonzero(self.eigenvalues > _NULL_LEVERAGE, axis=1).max(initial=0)
        order = np.argsort(-self.eigenvalues, axis=1)[:, np.newaxis, :rank]
        scales = np.sqrt(np.take_along_axis(eigenvalues[:, np.newaxis], order, axis=2).clip(0))
        return np.take_along_axis(self.eigenvectors, order, axis=2) * scales


def compute_sandwich(design: Design, estimate: Estimate, modes: Mapping[str, Floats]) -> tuple[Estimate, Correction]:
    """Return `estimate` with the sandwich as its covariance, and the small-sample correction of that.

    Args:
        design: Its `sampling` gives the clusters.
        estimate: With or without a sandwich already.
        modes: By factor, the random effects' conditional modes, shape (level_count, effect_count).
    """
    clusters, bread = Clusters(design), estimate.inverse_information
    if not len(bread):
        return replace(estimate, model_covariance=bread), Correction.from_covariance(bread)
    scores = clusters.sum_rows(build_objective(design, estimate).compute_row_scores(estimate.theta))
    residuals, meat = clusters.center_totals(scores if estimate.converged else np.nan_to_num(scores))
    columns = build_working_columns(design, estimate, modes)
    leverages = _compute_leverages(design, estimate, clusters, columns)
    indices, is_specific = leverages.indices, leverages.eigenvalues > _UNIT_LEVERAGE

    # Every cluster's score is 0 along a direction that one cluster determines, and along a loading of 0.
    is_zero_loading = (estimate.theta == 0) & (np.arange(len(bread)) >= estimate.layout.fixed_size)
    specific = leverages.information_factor @ leverages.eigenvectors.swapaxes(1, 2)[is_specific].T
    is_estimated = np.einsum("pk,pk->k", bread @ specific, specific) > _MIN_SPECIFIC_VARIANCE  # and not at a limit
    specific, specific_indices = specific[:, is_estimated], indices[is_specific.nonzero()[0][is_estimated]]
    directions = np.hstack([specific, np.eye(len(bread))[:, is_zero_loading]])
    scales = np.append(leverages.weight_scales[specific_indices], np.ones(is_zero_loading.sum()))
    weighted = directions * np.sqrt(scales)
    meat += weighted @ np.linalg.pinv(directions.T @ bread @ directions, hermitian=True) @ weighted.T

    eigenvalues, min_leverages = np.where(is_specific, 0, leverages.eigenvalues), clusters.min_leverages[indices]
    multipliers = (1 - np.maximum(eigenvalues, min_leverages[:, np.newaxis])) ** -0.5
    whitened = np.linalg.solve(leverages.information_factor, residuals[:, indices]).T[..., np.newaxis]
    coordinates = multipliers[..., np.newaxis] * (leverages.eigenvectors.swapaxes(1, 2) @ whitened)
    adjusted = leverages.information_factor @ (leverages.eigenvectors @ coordinates)[..., 0].T
    counts, replaced = clusters.multiplicities[indices], residuals[:, indices]
    adjusted_meat = meat + (adjusted * counts) @ adjusted.T - (replaced * counts / (1 - min_leverages)) @ replaced.T

    influence = bread @ leverages.information_factor
    derivatives, df_matrix = _compute_df_terms(clusters, leverages, eigenvalues * multipliers)
    correction = Correction(
        covariance=bread @ adjusted_meat @ bread,
        df_matrix=influence @ df_matrix @ influence.T,
        derivatives=influence @ derivatives @ influence.T,
        working_covariance=influence @ leverages.score_variance @ influence.T,
        description=_describe_sandwich(design, clusters),
    )
    problems = [problem for problem in estimate.problems if problem != _CLUSTER_SPECIFIC]
    problems += [_CLUSTER_SPECIFIC] * bool(is_estimated.any())
    estimate = replace(
        estimate, theta_covariance=bread @ meat @ bread, model_covariance=bread, problems=tuple(problems)
    )
    return estimate, replace(correction, effects=compute_effect_variances(design, estimate, columns, correction))


def _compute_leverages(
    design: Design, estimate: Estimate, clusters: Clusters, columns: Mapping[str, WorkingColumns]
) -> _Leverages:
    layout, size, weights = estimate.layout, len(estimate.theta), design.pseudo_weights
    codes = np.arange(clusters.count) if clusters.codes is None else clusters.codes
    weight_scales = np.ones(clusters.count)
    if weights is not None:
        weight_scales = np.bincount(codes, weights.rows**2) / np.bincount(codes, weights.rows)

    # A cluster's information about a factor's covariance is taken as its fraction of the levels.
    level_fractions = {}
    for name, factor in design.spec.factors.items():
        level_clusters = np.zeros(len(factor.levels), dtype=np.intp)
        level_clusters[design.rows.codes[name]] = codes
        totals = np.bincount(level_clusters, weights.levels[name] if weights else None, clusters.count)
        level_fractions[name] = totals / totals.sum()
    row_traces = sum(np.einsum("pn,pn->n", each.orthonormal, each.orthonormal) for each in columns.values())
    traces = clusters.sum_rows(np.atleast_2d(row_traces))[0] + sum(level_fractions.values())
    indices = np.flatnonzero(traces > _MIN_TOTAL_LEVERAGE)
    max_count = min(max(_MAX_ADJUSTED_COUNT, 2 * size), int(_MAX_ELEMENT_COUNT / size**2))
    indices = indices[np.argsort(-traces[indices], kind="stable")]
    counts = clusters.multiplicities[indices]
    indices = indices[counts.cumsum() - counts < max_count]

    information_factor, score_variance = np.eye(size), np.zeros((size, size))
    eigenvalues, eigenvectors = np.zeros((len(indices), size)), np.tile(np.eye(size), (len(indices), 1, 1))
    row_order, bounds = sort_by_segment(codes, clusters.count) if len(indices) else (codes, codes)
    for part, part_columns in columns.items():
        block, orthonormal = layout.parts[part].slice, part_columns.orthonormal
        information_factor[block, block] = part_columns.information_factor
        weighted = orthonormal if weights is None else orthonormal * weight_scales[codes]
        score_variance[block, block] = weighted @ orthonormal.T
        cluster_columns = (orthonormal.take(row_order[bounds[index] : bounds[index + 1]], axis=1) for index in indices)
        matrices = np.reshape([each @ each.T for each in cluster_columns], eigenvectors[:, block, block].shape)
        eigenvalues[:, block], eigenvectors[:, block, block] = np.linalg.eigh(matrices)
    eigenvalues /= clusters.multiplicities[indices, np.newaxis]
    for name, fractions in level_fractions.items():
        block = layout.factors[name].slice
        eigenvalues[:, block] = fractions[indices, np.newaxis]
        score_variance[block, block] = information_factor[block, block] * (fractions @ weight_scales)

    # Only the mean parts' working information has the right scale, so match every block's to the fit's.
    for block in [part.slice for part in layout.parts.values()] + [each.slice for each in layout.factors.values()]:
        if np.square(estimate.null_space[block]).sum() > block.stop - block.start - _LIMIT_TOLERANCE:
            continue  # the whole block is at a limit, so its variance is rounding error
        total = np.vdot(
            information_factor[block, block],
            estimate.inverse_information[block, block] @ information_factor[block, block],
        )
        information_factor[block, block] *= np.sqrt((block.stop - block.start) / total) if total > 0 else 1
    return _Leverages(information_factor, traces, indices, eigenvalues, eigenvectors, weight_scales, score_variance)


def _compute_df_terms(clusters: Clusters, leverages: _Leverages, eigenvalues: Floats) -> tuple[Floats, Floats]:
    """Return `Correction.derivatives` and `df_matrix` in the coordinates of `leverages`.

    `eigenvalues` (adjusted_count, parameter_count) are those of A (I - A)^(-1/2).
    """
    indices, size = leverages.indices, len(leverages.information_factor)
    scales, counts = leverages.weight_scales[indices, np.newaxis], clusters.multiplicities[indices, np.newaxis]
    score_factor = np.linalg.cholesky(leverages.score_variance + 1e-10 * np.eye(size))
    whitening = np.linalg.inv(score_factor)
    factors = whitening @ leverages.build_factors(eigenvalues * scales * np.sqrt(2 * counts))
    derivatives = factors @ factors.swapaxes(1, 2)
    other_variances = leverages.traces * leverages.weight_scales
    other_variances[indices] = 0
    if other_variances.any():  # the other clusters act as one Wishart matrix
        factors = leverages.build_factors(leverages.eigenvalues * scales * counts)
        remainder = leverages.score_variance - np.tensordot(factors, factors, ((0, 2), (0, 2)))
        squares = clusters.multiplicities @ (other_variances**2 / (1 - clusters.min_leverages))
        inverse_df = squares / (clusters.multiplicities @ other_variances) ** 2
        derivatives = np.concatenate([derivatives, [whitening @ remainder @ whitening.T * np.sqrt(2 * inverse_df)]])

    # An orthogonal rotation of the derivatives changes no df, and concentrates them in a few matrices.
    flat = derivatives.reshape(len(derivatives), -1)
    squared_norms, rotation = np.linalg.eigh(flat @ flat.T)
    derivatives = (rotation.T @ flat).reshape(derivatives.shape)
    is_kept = squared_norms / 2 > _MIN_INVERSE_DF  # Frobenius's norm bounds the spectral norm
    is_kept[is_kept] = np.abs(np.linalg.eigvalsh(derivatives[is_kept])).max(axis=1) ** 2 / 2 > _MIN_INVERSE_DF
    is_kept[-1] = True  # the principal component holds the common scale, and the others have a trace near 0
    averaged_rows = derivatives[~is_kept].reshape(-1, size)
    df_matrix = averaged_rows.T @ averaged_rows / (size + 2)
    return score_factor @ derivatives[is_kept] @ score_factor.T, score_factor @ df_matrix @ score_factor.T


def _describe_sandwich(design: Design, clusters: Clusters) -> str:
    options, count = design.spec.options, f"{clusters.multiplicities.sum():,.0f}"
    assert design.sampling is not None
    units = f"{count} rows" if clusters.codes is None else f"{count} clusters"
    strata = "" if options.strata is None else f" in {len(design.sampling.empty_counts):,} strata"
    return (
        f"Standard errors are {'design-based' if options.is_survey else 'robust'} (sandwich), from {units}{strata}. "
        "Intervals and p-values add the CR2 correction, and use t or F with Satterthwaite's degrees of freedom."
    )
