"""Singular fits, and random-effect distributions that the data do not identify."""

from collections.abc import Iterator

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.design.types import Design, FactorSpec
from hurdlemix.errors import Problem, format_names
from hurdlemix.estimation import options as tolerances
from hurdlemix.estimation.result import Estimate
from hurdlemix.likelihood.covariance import CovarianceParameterization


def find_variance_boundaries(design: Design, estimate: Estimate) -> Iterator[Problem]:
    """Yield singular covariances, redundant classes, and occurrence SDs near their upper bound."""
    for name, structure in estimate.layout.factors.items():
        factor, effects = design.spec.factors[name], structure.decode_distribution(estimate.theta[structure.slice])
        whitened = np.linalg.solve(structure.whitening, effects.loadings)
        if effects.masses is not None:
            yield from _find_redundant_classes(factor, whitened, effects.masses)
            continue
        std_error = np.sqrt(np.diag(estimate.theta_covariance)[structure.slice].max(initial=0))
        yield from _find_singular(factor, structure, whitened, select_singular_tolerance(std_error))
        sd = np.linalg.norm(whitened[[effect.part == "occurrence" for effect in factor.effects]])
        if sd > tolerances.LARGE_OCCURRENCE_SD:
            yield Problem(
                "weak_identification",
                f"The occurrence SD of {name!r} is about {sd:.0f}: nearly every level is always zero or never zero, so "
                "that SD and the scale of the occurrence coefficients may have no finite estimate. Report population "
                "averages, or analyse occurrence with one row per level.",
            )


def select_singular_tolerance(std_error: float) -> float:
    """Return the size under which a whitened loading with this standard error is zero."""
    return tolerances.SINGULAR_SD * min(2 * std_error, 1) + tolerances.MIN_SINGULAR_SD


def _find_singular(
    factor: FactorSpec, structure: CovarianceParameterization, whitened: Floats, tolerance: float
) -> Iterator[Problem]:
    labels, loadings = np.array([effect.label for effect in factor.effects]), structure.whitening @ whitened
    sds = np.linalg.norm(loadings, axis=1)
    is_zero = sds < tolerance * np.linalg.norm(structure.whitening, axis=1)
    if is_zero.any():
        yield Problem(
            "boundary",
            f"Singular fit: the SD of {format_names(labels[is_zero])} between levels of {factor.name!r} is estimated "
            "as zero. The true SD may still be positive, so keep the random effect if the design calls for it.",
        )
    if structure.is_shared or np.linalg.matrix_rank(whitened, tolerance) >= np.count_nonzero(~is_zero):
        return
    normalized, labels = loadings[~is_zero] / sds[~is_zero, np.newaxis], labels[~is_zero].tolist()
    correlation = np.triu(normalized @ normalized.T, 1)
    i, j = np.unravel_index(np.abs(correlation).argmax(), correlation.shape)
    finding = f"one random effect of {factor.name!r} is estimated as an exact linear combination of the others"
    if abs(correlation[i, j]) > tolerances.SINGULAR_CORRELATION:
        pair = f"{labels[i]!r} and {labels[j]!r}"
        finding = f"the correlation of {pair} in {factor.name!r} is estimated as {correlation[i, j]:+.0f}"
    yield Problem(
        "boundary", f"Singular fit: {finding}. This is common with few groups, and is no reason to simplify the model."
    )


def _find_redundant_classes(factor: FactorSpec, points: Floats, masses: Floats) -> Iterator[Problem]:
    is_empty = masses * len(factor.levels) < tolerances.MIN_CLASS_SIZE
    distances = np.abs(points[:, :, np.newaxis] - points[:, np.newaxis]).max(axis=0)
    is_duplicate = np.triu((distances < tolerances.MIN_CLASS_DISTANCE) & np.outer(~is_empty, ~is_empty), 1).any(axis=0)
    class_count = np.count_nonzero(~is_empty & ~is_duplicate)
    simpler = f"classes={class_count}" if class_count > 1 else "a model with no random effects"
    for mask, finding in ((is_empty, "is empty"), (is_duplicate, "duplicates another")):
        if mask.any():
            yield Problem(
                "boundary",
                f"Latent class {', '.join(map(str, np.flatnonzero(mask) + 1))} of {factor.name!r} {finding}, so its "
                f"parameters are not identified: {simpler} fits as well.",
            )


def find_unidentified(design: Design, estimate: Estimate) -> Iterator[Problem]:
    """Yield null directions of the Hessian that change a factor's distribution, not just its parameterisation."""
    if not estimate.null_space.size or not estimate.converged:
        return
    coefficients = []
    for name, part in estimate.layout.parts.items():
        values, gradients = estimate.evaluate_contrasts(name, np.eye(len(part.basis)))
        columns = np.array(design.spec.parts[name].columns)[np.isfinite(values) & np.isnan(gradients).any(axis=1)]
        coefficients += [f"{name}:{column}" for column in columns]
    others = f", nor {format_names(coefficients)}" if coefficients else ""
    for name, structure in estimate.layout.factors.items():
        points = estimate.theta + tolerances.NULL_STEP * np.vstack([0 * estimate.theta, estimate.null_space.T])
        inverse = np.linalg.inv(structure.whitening)
        covariances = np.array([structure.decode_distribution(point[structure.slice]).covariance for point in points])
        changes = np.abs(inverse @ (covariances - covariances[0]) @ inverse.T).sum(axis=0).max(axis=1)
        labels = np.array([effect.label for effect in design.spec.factors[name].effects])
        if not len(labels := labels[changes > tolerances.NULL_STEP**2 / 2]) and not coefficients:
            continue
        if design.spec.options.classes:
            yield Problem(
                "boundary",
                f"A latent class of {name!r} has no finite or no unique support point (its levels may be always zero, "
                f"or never), so the data do not determine the variance of the classes{others}. Try fewer classes.",
            )
        else:
            yield Problem(
                "weak_identification",
                f"The data do not determine the variance of {format_names(labels) or 'the effects'} between levels of "
                f"{name!r}{others}: the Hessian is singular, so there is no standard error. Drop that random effect.",
            )
