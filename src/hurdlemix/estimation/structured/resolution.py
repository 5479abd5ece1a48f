"""The knots of Matern terms without `resolution=`: the sequence that is tried, and the criteria that end it."""

from collections.abc import Iterator, Mapping

import numpy as np

from hurdlemix.design.types import Spec, StructuredSpec
from hurdlemix.estimation.structured import options
from hurdlemix.estimation.structured.objective import SiteObjective
from hurdlemix.latent.knots import CoordinateFrame, Knots
from hurdlemix.latent.matern import CELL_SIZE_RATIO, MAX_EXACT_COUNT
from hurdlemix.latent.process import Resolution
from hurdlemix.likelihood.gaussian.components import SparseComponent
from hurdlemix.optimize import OptimizationResult


def iterate_resolutions(spec: Spec, parts: set[str]) -> Iterator[dict[str, Resolution]]:
    """Yield ever finer spacings of the adaptive terms in `parts`, ending where all are 0: a knot at every location."""
    sequences = {
        name: _iterate_spacings(term)
        for name, term in spec.structured.items()
        if term.kind == "matern" and term.resolution is None and parts & set(term.parts)
    }
    while True:
        yield (resolutions := {name: Resolution(next(sequence, 0.0)) for name, sequence in sequences.items()})
        if is_exact(resolutions):
            return


def is_exact(resolutions: Mapping[str, Resolution]) -> bool:
    return not any(each.spacing for each in resolutions.values())


def resolves_ranges(objective: SiteObjective, result: OptimizationResult, spec: Spec) -> bool:
    """Whether every adaptive field that is distinguishable from zero has a range of several knots."""
    return all(
        _estimate_range(objective, result, each) >= options.MIN_KNOTS_PER_RANGE * spacing
        for each, spacing in _list_adaptive_fields(objective, spec)
    )


def limit_resolutions(objective: SiteObjective, result: OptimizationResult, spec: Spec) -> dict[str, Resolution] | None:
    """Return knots at the data's spacing, without noise, if finer knots have taken a range to its `min_range`.

    That field is then confounded with the residual variance, and finer knots would confound the other fields too.
    """
    fields = _list_adaptive_fields(objective, spec)
    limits = [
        each.min_range
        for each, spacing in fields
        if spacing <= each.min_range
        and _estimate_range(objective, result, each) < options.MIN_RANGE_RATIO * each.min_range
    ]
    return {each.name: Resolution(max(spacing, *limits), False) for each, spacing in fields} if limits else None


def measure_coefficient_shift(coarse: OptimizationResult, fine: OptimizationResult, objective: SiteObjective) -> float:
    """Return the largest change in a coefficient, in its standard errors."""
    embedding, shifts = np.eye(objective.layout.size)[:, objective.parameter_indices], [0.0]
    undetermined = np.hstack([fine.null_space, fine.active_normals])  # no standard error along these
    for part in objective.layout.parts.values():
        matrix = part.basis @ embedding[part.slice]
        std_errors = np.linalg.norm(matrix @ fine.covariance_factor, axis=1)
        is_finite = np.linalg.norm(matrix @ undetermined, axis=1) < options.MIN_UNDETERMINED_COSINE * np.linalg.norm(
            matrix, axis=1
        )
        shifts += list(np.abs(matrix @ (fine.theta - coarse.theta))[is_finite] / std_errors[is_finite])
    return float(max(shifts))


def _list_adaptive_fields(objective: SiteObjective, spec: Spec) -> list[tuple[SparseComponent, float]]:
    return [
        (each, each.process.resolution.spacing)
        for each in objective.submodel.components
        if each.process.resolution and spec.structured[each.name].resolution is None
    ]


def _estimate_range(objective: SiteObjective, result: OptimizationResult, component: SparseComponent) -> float:
    """Return a field's range, or infinity if its loadings are indistinguishable from 0."""
    theta, std_errors = objective.embed_parameters(result.theta), np.zeros(objective.layout.size)
    std_errors[objective.free_indices] = np.abs(result.evaluation.hessian.diagonal()) ** -0.5
    term = objective.layout.structured[component.name]
    loadings = term.loading_indices[term.pattern.nonzero()[1] == component.latent_index]
    is_detected = (np.abs(theta[loadings]) > options.MIN_FIELD_Z_SCORE * std_errors[loadings]).any()
    return float(np.exp(theta[term.parameter_indices[component.latent_index, 0]])) if is_detected else np.inf


def _iterate_spacings(term: StructuredSpec) -> Iterator[float]:
    frame = CoordinateFrame.from_points(term.nodes.coordinates[:, :2])
    locations = Knots(frame.normalize_points(term.nodes.coordinates[:, :2]), term.nodes.codes).thin_points(0)

    def count_knots(spacing: float) -> int:
        return int(np.bincount(locations.thin_points(spacing).codes).max())

    location_count, spacing = int(np.bincount(locations.codes).max()), options.INITIAL_KNOT_COUNT**-0.5
    min_count = options.INITIAL_KNOT_COUNT / options.MIN_KNOT_GROWTH
    while (
        location_count > MAX_EXACT_COUNT and (count := count_knots(spacing)) < options.EXACT_FRACTION * location_count
    ):
        if count >= min_count:
            yield float(spacing * frame.scale / CELL_SIZE_RATIO)
            min_count = options.MIN_KNOT_GROWTH * count
        spacing /= np.sqrt(2)
