"""Structured terms at a boundary of the parameter space, and fields whose knots are too coarse."""

from collections.abc import Iterator, Mapping

import numpy as np

from hurdlemix.design.types import Spec, StructuredSpec
from hurdlemix.errors import Problem, format_names
from hurdlemix.estimation.options import ACTIVE_MARGIN, LARGE_OCCURRENCE_SD
from hurdlemix.estimation.problems.variances import select_singular_tolerance
from hurdlemix.estimation.result import Estimate
from hurdlemix.estimation.structured.options import (
    LOWER_BOUND_MARGIN,
    RESOLUTION_TOLERANCE,
    RHO_MARGIN,
    UNDETERMINED_STD_ERROR,
)
from hurdlemix.latent.process import RANGE_MARGIN, ProcessParameter


def find_singular_terms(spec: Spec, estimate: Estimate) -> Iterator[Problem]:
    """Yield each structured term with an SD of 0 or a correlation of 1. A straight smooth is no problem."""
    for name, term in spec.structured.items():
        loadings, is_zero = _find_zero_loadings(estimate, name)
        if is_zero.all(axis=1).any():
            parts = format_names([part for part, row in zip(term.parts, is_zero, strict=True) if row.all()])
            yield Problem(
                "boundary",
                f"Singular fit: the SD of {name!r} in the part {parts} is estimated as zero. The other estimates are "
                "those of the model without it there.",
            )
        elif is_zero.all(axis=0).any():
            yield Problem(
                "boundary",
                f"Singular fit: the correlation of {name!r} between the parts is estimated as "
                f"{np.sign(loadings[:, 0].prod()):+.0f}, so the fit equals that of coupling='shared'.",
            )


def find_structured_problems(
    spec: Spec, estimate: Estimate, parameters: Mapping[tuple[str, int], tuple[ProcessParameter, ...]], max_error: float
) -> Iterator[Problem]:
    """Yield all problems of the structured terms, given the bounds of each term's latent processes."""
    yield from find_singular_terms(spec, estimate)
    for name, term in spec.structured.items():
        (loadings, is_zero), layout = _find_zero_loadings(estimate, name), estimate.layout.structured[name]
        if term.parts[-1] == "occurrence" and (sd := np.linalg.norm(loadings[-1])) > LARGE_OCCURRENCE_SD:
            yield Problem(
                "weak_identification",
                f"The occurrence SD of {name!r} is about {sd:.0f}: the term alone separates zeros from positive "
                "values, so that SD and the scale of the occurrence coefficients may have no finite estimate. Report "
                "population averages, or use a simpler term in the occurrence part.",
            )
        for latent_index in np.flatnonzero(~is_zero.all(axis=0)).tolist():
            values, part = estimate.values.structured[name].parameters[latent_index], term.parts[latent_index]
            is_on_knots = term.kind == "matern" and not estimate.integration.resolutions[name][latent_index].has_noise
            findings = [
                _describe_boundary(spec, term, part, parameter, float(value), is_on_knots)
                for parameter, value in zip(parameters[name, latent_index], values, strict=True)
            ]
            yield from filter(None, findings)
            indices = np.append(
                layout.loading_indices[layout.pattern.nonzero()[1] == latent_index],
                layout.parameter_indices[latent_index],
            )
            is_undetermined = estimate.is_at_boundary(np.eye(len(estimate.theta))[indices]).any()
            is_undetermined |= estimate.theta_covariance.diagonal()[indices].max() > UNDETERMINED_STD_ERROR**2
            if (
                is_undetermined
                and estimate.converged
                and not any(findings)
                and np.abs(loadings).max() < LARGE_OCCURRENCE_SD
            ):
                yield Problem(
                    "weak_identification",
                    f"The data do not determine the parameters of {name!r} in the {part} part: the "
                    "likelihood is nearly flat in them, so their intervals are unreliable. Drop it, or a similar term.",
                )
    if spec.options.reml and not all(each.is_restricted for each in estimate.uncertainties):
        yield Problem(
            "weak_identification",
            "The restricted likelihood (REML) has no maximum, usually because the data do not bound some coefficient. "
            "The parts concerned have maximum likelihood estimates, with the default small-sample correction.",
        )
    limited = {
        name: field.spacing
        for name, fields in estimate.integration.resolutions.items()
        for field in fields
        if not field.has_noise and spec.structured[name].resolution is None
    }
    if limited:
        yield Problem(
            "boundary",
            "With fine knots a range fell to the spacing of the data, where a field is confounded with residual "
            f"variance. So {format_names(limited)} use that spacing, as with resolution={min(limited.values()):.3g}, "
            "and finer variation counts as residual. A heavier-tailed family may fit better.",
        )
    if (error := estimate.integration.error) is not None and error > max_error:
        yield Problem(
            "integration",
            f"The quadrature within expectation propagation reached its node limit, with an error of {error:.2g} in "
            "the log-likelihood. Very large SDs are the usual cause: simplify the terms that have them.",
        )
    if (error := estimate.integration.resolution_error) is not None and error > RESOLUTION_TOLERANCE:
        amount = f"up to {error:.2g} standard errors" if np.isfinite(error) else "an unknown amount"
        yield Problem(
            "integration",
            f"The knots of {format_names(estimate.integration.resolutions)} reached the limit of automatic refinement, "
            f"where the last doubling moved the coefficients by {amount}. If that matters, give a smaller resolution=.",
        )


def _find_zero_loadings(estimate: Estimate, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return a term's loadings (part_count, latent_count) in the units of theta, and whether each is zero."""
    layout = estimate.layout.structured[name]
    loadings = layout.decode_values(estimate.theta[layout.slice]).loadings * layout.scale
    std_error = np.sqrt(estimate.theta_covariance.diagonal()[layout.loading_indices].max())
    return loadings, np.abs(loadings) < select_singular_tolerance(std_error)


def _describe_boundary(
    spec: Spec, term: StructuredSpec, part: str, parameter: ProcessParameter, value: float, is_on_knots: bool
) -> Problem | None:
    subject = f"The {parameter.name} of {term.name!r} in the {part} part"
    if parameter.name == "range":
        if value > parameter.upper_bound / RANGE_MARGIN:
            return Problem(
                "boundary",
                f"{subject} is {value:.3g}, beyond the extent of the data, so the term acts as a trend or intercept. "
                "Its range and SD are not separately determined; the other estimates hold.",
            )
        if value < parameter.min_resolved * (1 + ACTIVE_MARGIN):
            if parameter.min_resolved > parameter.lower_bound:
                finding = "under the spacing of its data, so the term acts as independent noise"
            elif is_on_knots and term.resolution is None:
                finding = "the spacing of its knots and its lower bound"
            elif is_on_knots:
                finding = "the spacing of its knots and its lower bound, which a smaller resolution= may reduce"
            else:
                finding = "the spacing of its data and its lower bound: finer variation counts as residual variance"
            return Problem("boundary", f"{subject} is {value:.3g}, {finding}. The range itself is not determined.")
    elif 1 - abs(value) < RHO_MARGIN * (1 - parameter.upper_bound):
        has_intercept = any(effect.part == part for factor in spec.factors.values() for effect in factor.effects)
        if value > 0 and term.kind == "ar1" and has_intercept:
            return Problem(
                "weak_identification",
                f"{subject} is estimated as 1, where each series is constant like a random intercept, so the two "
                "variances are not separately determined: drop one of the terms.",
            )
        return Problem("boundary", f"{subject} is at its bound of {np.sign(value):.0f}; the other estimates hold.")
    elif abs(value - parameter.lower_bound) < LOWER_BOUND_MARGIN:
        return Problem(
            "boundary", f"{subject} is at its bound of {parameter.lower_bound:g}: the effects are independent."
        )
    return None
