"""The small-sample correction of a fit, from the restricted likelihood of its working model."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from hurdlemix.arrays import Floats, is_broadcast
from hurdlemix.design.types import Design
from hurdlemix.estimation import Estimate
from hurdlemix.inference.correction import BoundaryExcess, Correction, EffectVariance, compute_quadratic_forms
from hurdlemix.inference.restricted_likelihood import (
    RestrictedEvaluation,
    clip_eigenvalues,
    evaluate_restricted_likelihood,
    maximize_restricted_likelihood,
)
from hurdlemix.inference.working_model import CovarianceBlock, build_working_model
from hurdlemix.inference.working_rows import absorb_factor, compute_working_rows

# Below about this df, Satterthwaite's interval widens as the estimated variance falls.
MONOTONE_DF = 4.0
_MARGIN_TOLERANCE = 0.008  # relative; it changes a coverage of 95% by under 0.2 points
_LEVELS_PER_DF = 10  # a binary part's variance can have far fewer df than levels
# A factor joins the dense columns while they number at most the first limit, or cost at most the second.
_MAX_DENSE_COLUMNS, _MAX_DENSE_COST = 64, 2e7


def compute_correction(design: Design, estimate: Estimate, modes: Mapping[str, Floats]) -> Correction:
    """Return the correction of `estimate`, given each factor's conditional modes, shape (level_count, effect_count)."""
    layout, size = estimate.layout, len(estimate.theta)
    working_rows = compute_working_rows(design, estimate, modes)
    if not any(layout.parts[part].basis.size for part in working_rows) and not layout.factors:
        return Correction.from_covariance(estimate.theta_covariance)

    increase, derivatives = np.zeros((size, size)), []
    aliased, excess = np.zeros((2, size, size))
    effects: dict[tuple[str, int], EffectVariance] = {}
    whitened_effects: dict[tuple[str, int], EffectVariance] = {}
    inflations, dfs = np.ones(size), np.full(size, np.inf)
    dispersion_scale, residual_df = 1.0, np.inf
    factor_sets = select_factor_sets(design)
    for index, factor_names in enumerate(factor_sets):
        model_rows = working_rows
        for larger_name, *_ in factor_sets[:index]:
            model_rows = absorb_factor(design, estimate, model_rows, larger_name, factor_names[0])
        model = build_working_model(design, estimate, modes, model_rows, factor_names)
        if not len(model.parameters):
            continue
        start = evaluate_restricted_likelihood(model, model.parameters)
        uses_pearson_scale = not (design.spec.distribution.family.discrete or index)
        restricted, projection = maximize_restricted_likelihood(
            model, start, design.spec.options.reml, uses_pearson_scale
        )

        # The first model supplies every parameter that it has, and a later model only its inner factor's.
        blocks = model.inner if index else model.blocks
        selected = blocks[0].parameter_slice if index else slice(None)
        rows, columns = model.coefficient_indices[:, np.newaxis], model.coefficient_indices
        slopes = start.covariance_derivatives[selected].T
        change = slopes @ (restricted.parameters - start.parameters)[selected]
        increase[rows, columns] += _remove_decrease(change, start.coefficient_covariance)
        excess[rows, columns] += slopes @ projection[selected]
        factor = restricted.parameter_factor[selected]
        if index:
            factor = np.linalg.qr(factor.T).R.T  # the same covariance, with fewer columns
        derivatives.append(np.zeros((factor.shape[1], size, size)))
        derivatives[-1][:, rows, columns] = (slopes @ factor).T

        for block in blocks:
            if start.parameter_factor.shape[1] < len(start.parameters):
                aliased[rows, columns] += _compute_aliased_covariance(block, start)
            structure = layout.factors[block.name]
            keys = [(block.name, effect_index) for effect_index in range(len(structure.whitening))]
            combinations = np.vstack([structure.whitening, np.eye(len(keys))])
            summaries = list(_summarize_effects(block, combinations, start, restricted))
            effects |= zip(keys, summaries[: len(keys)], strict=True)
            whitened_effects |= zip(keys, variances := summaries[len(keys) :], strict=True)
            if informed := [variance for variance in variances if np.isfinite(variance.df)]:
                inflations[structure.slice] = max(variance.inflation for variance in informed)
                dfs[structure.slice] = min(variance.df for variance in informed)
        if model.scale_count and not index:
            scales = slice(model.scale_count)
            estimates, variances_of_scales = restricted.parameters[scales], np.square(factor[scales]).sum(axis=1)
            scale_dfs = (2 * estimates**2 / variances_of_scales).clip(1, 1e12)
            dispersion_scale, residual_df = max(float(estimates.max()), 1.0), float(scale_dfs.min())
            # The interval stays centred on the estimate, so its squared bias joins its variance.
            biases = np.log(estimates.clip(1)) ** 2 * scale_dfs / 2
            # A constant shape is estimated from the same residuals, and can be nearly collinear with the dispersion.
            for part in ("dispersion", "shape") if design.spec.distribution.family.shape_term else ("dispersion",):
                inflations[layout.parts[part].slice], dfs[layout.parts[part].slice] = 1 + biases.max(), residual_df

    covariance = estimate.theta_covariance * np.sqrt(np.outer(inflations, inflations))
    return Correction(
        covariance=covariance + increase + aliased,
        df_matrix=covariance / np.sqrt(np.outer(dfs, dfs)) + aliased,
        derivatives=np.concatenate([np.zeros((0, size, size)), *derivatives]),
        min_df=float(min(dfs.min(), residual_df, MONOTONE_DF)),
        effects=effects,
        whitened_effects=whitened_effects,
        dispersion_scale=dispersion_scale,
        residual_df=residual_df,
        description=DESCRIPTION if derivatives else Correction.description,
        boundary=BoundaryExcess(excess, estimate.theta_covariance) if excess.any() else None,
    )


DESCRIPTION = (
    "Intervals and p-values use restricted-likelihood (REML) variances and t or F with Satterthwaite's degrees of "
    "freedom."
)


def compute_large_sample_correction(design: Design, estimate: Estimate) -> Correction | None:
    """Return a correction from the observed information alone, if that is accurate to `_MARGIN_TOLERANCE`.

    With p coefficients and at least df degrees of freedom for every variance, the restriction widens a 95% interval by
    a fraction below p / (2 df), and Student's t by 1.2 / df. Pearson's scale for amounts has no such bound.
    """
    layout, covariance = estimate.layout, estimate.theta_covariance
    if (
        not (design.spec.distribution.family.discrete and layout.is_linear)
        or estimate.null_space.size
        or estimate.active_normals.size
    ):
        return None
    min_df = _compute_large_sample_df(layout.fixed_size)
    if min([design.nobs, *(len(factor.levels) for factor in design.spec.factors.values())]) < min_df:
        return None
    effects = {}
    for name, structure in layout.factors.items():
        loadings = estimate.values.effects[name].loadings
        for index, row in enumerate(loadings):
            gradient = 2 * np.outer(structure.whitening[index], row)[structure.pattern]
            variance = float(row @ row)
            error = float(gradient @ covariance[structure.slice, structure.slice] @ gradient)
            effects[name, index] = EffectVariance(variance, variance, 2 * variance**2 / (error + 1e-300), error)
    residual_df = np.inf
    if (part := layout.parts.get("dispersion")) and part.basis.size:
        matrix = part.basis @ covariance[part.slice, part.slice] @ part.basis.T
        rows = design.rows.fixed["dispersion"]
        residual_df = 2 / float(compute_quadratic_forms(rows[:1] if is_broadcast(rows) else rows, matrix).max())
    df = min([residual_df, *(effect.df for effect in effects.values())])
    if df < min_df:
        return None
    return replace(Correction.from_covariance(covariance), effects=effects, residual_df=residual_df)


def expects_working_model(design: Design) -> bool:
    """Predict that `compute_large_sample_correction` will not apply. Only speed depends on the prediction."""
    level_count = min((len(factor.levels) for factor in design.spec.factors.values()), default=0)
    min_df = _compute_large_sample_df(sum(len(part.columns) for part in design.spec.parts.values()))
    return not design.spec.distribution.family.discrete or level_count < _LEVELS_PER_DF * min_df


def _compute_large_sample_df(coefficient_count: int) -> float:
    return (coefficient_count / 2 + 1.2) / _MARGIN_TOLERANCE


def select_factor_sets(design: Design) -> list[list[str]]:
    """Return the factors of each working model, the inner factor first.

    One model holds all factors unless several have many levels. Each of those then has a model with the small factors.
    """
    sizes = {name: len(factor.levels) * len(factor.effects) for name, factor in design.spec.factors.items()}
    if not sizes:
        return [[]]
    *others, largest = sorted(sizes, key=sizes.__getitem__)
    limit = max(_MAX_DENSE_COLUMNS, (_MAX_DENSE_COST / sizes[largest]) ** 0.5)
    dense_count = np.count_nonzero(np.cumsum([sizes[name] for name in others]) <= limit)
    return [[inner, *others[:dense_count]] for inner in [largest, *reversed(others[dense_count:])]]


def _compute_aliased_covariance(block: CovarianceBlock, start: RestrictedEvaluation) -> Floats:
    """Return the coefficients' covariance due to variances that they alias, which enters with 1 degree of freedom.

    The fixed terms then fit every level exactly, and the variance is fitted as 0. It is not known to be 0, so it takes
    the sum of the levels' sampling variances. No finite value makes those intervals valid.
    """
    indices = np.arange(len(start.parameters))[block.parameter_slice][np.einsum("kii->k", block.basis) > 0]
    indices = indices[~start.parameter_factor[indices].any(axis=1) & (start.unrestricted_traces[indices] > 0)]
    return start.covariance_derivatives[indices].T @ (block.level_count**2 / start.unrestricted_traces[indices])


def _remove_decrease(change: Floats, covariance: Floats) -> Floats:
    """Return `change` without the directions in which it would make an interval narrower than Wald's."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    scales = np.sqrt(np.maximum(eigenvalues, 1e-16 * eigenvalues.max(initial=0)))
    factor, inverse = eigenvectors * scales, eigenvectors / scales
    return factor @ clip_eigenvalues(inverse.T @ change @ inverse) @ factor.T


def _summarize_effects(
    block: CovarianceBlock, combinations: Floats, start: RestrictedEvaluation, restricted: RestrictedEvaluation
) -> Iterator[EffectVariance]:
    """Match the variance of each row of `combinations` @ whitened effects to a scaled chi-squared variable.

    The match is exact in a balanced design, where the traces form the matrix df * T^-1, with T the total covariance of
    a level's estimated effects.
    """
    parameter_slice = block.parameter_slice
    eigenvalues, eigenvectors = np.linalg.eigh(block.build_gradient_matrix(restricted.traces))
    is_informed = eigenvalues > 1e-8 * np.trace(block.build_gradient_matrix(restricted.unrestricted_traces))
    inverse = (eigenvectors[:, is_informed] / eigenvalues[is_informed]) @ eigenvectors[:, is_informed].T
    uninformed_fractions = np.square(combinations @ eigenvectors) @ ~is_informed / np.square(combinations).sum(axis=1)
    for row, solved, uninformed_fraction in zip(
        combinations, combinations @ inverse, uninformed_fractions, strict=True
    ):
        gradient = block.compute_gradient(row[:, np.newaxis] * row)
        fitted = gradient @ start.parameters[parameter_slice]
        variance = gradient @ restricted.parameters[parameter_slice]
        direction = block.extract_parameters(solved[:, np.newaxis] * solved)
        trace = direction @ restricted.traces[parameter_slice]
        information = direction @ restricted.information[parameter_slice, parameter_slice] @ direction
        if uninformed_fraction > 1e-6 or not information > 0:
            yield EffectVariance(np.nan, np.nan, np.nan, np.nan)
            continue
        df = max(float(trace**2 / (2 * information)), 1.0)
        total = max(float(df * trace), float(variance))
        sampling_variance = np.square(gradient @ restricted.parameter_factor[parameter_slice]).sum()
        noise = total - variance
        yield EffectVariance(float(fitted + noise), float(total), float(df), float(sampling_variance))
