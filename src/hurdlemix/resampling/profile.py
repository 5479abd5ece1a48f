"""Intervals from the profile likelihood: each limit is where the likelihood ratio reaches its critical value."""

import math
import warnings
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import pandas as pd

from hurdlemix.arrays import Floats
from hurdlemix.design.types import Design
from hurdlemix.errors import FitWarning, format_names
from hurdlemix.estimation import Estimate, build_total_objective
from hurdlemix.inference import Fitted, list_variance_quantities
from hurdlemix.inference.reml import move_off_saddle_points
from hurdlemix.inference.separation import fit_constrained
from hurdlemix.resampling.constraint import Coordinate, ProfilePoint, compute_profile_point
from hurdlemix.resampling.refits import NUMERICAL_ERRORS, RefitError, count_design_elements, drop_source_table
from hurdlemix.resampling.targets import Target, extract_target_values
from hurdlemix.runtime.workers import map_each

_MAX_ITERATIONS = 60
_MAX_PREDICTOR_CHANGE = 40.0  # a profile that is still flat when a predictor has moved this far has no limit
_LOGLIK_TOLERANCE = 0.05  # a gain in log-likelihood that the integration rule cannot explain


@dataclass(frozen=True)
class _Scale:
    """The scale on which a kind of quantity is profiled, and its range on that scale."""

    transform: Callable[[float], float]
    inverse_transform: Callable[[float], float]
    low: float
    high: float


def _compute_tangent(angle: float) -> float:
    return math.tan(angle) if abs(angle) < math.pi / 2 else math.copysign(math.inf, angle)


_SCALES = {
    "coefficient": _Scale(float, float, -math.inf, math.inf),
    "sd": _Scale(float, float, 0.0, math.inf),
    "correlation": _Scale(math.asin, math.sin, -math.pi / 2, math.pi / 2),
    "loading": _Scale(math.atan, _compute_tangent, -math.pi / 2, math.pi / 2),
}


@dataclass(frozen=True)
class _Search:
    """One limit to find."""

    target: Target
    side: int
    estimate: float
    initial_limit: float  # the default interval's limit
    critical: float  # the square root of the likelihood-ratio statistic at the limit


def compute_profile_intervals(
    fit: Fitted, table: pd.DataFrame, targets: list[Target], level: float, executor: Executor | None
) -> pd.DataFrame:
    design = drop_source_table(fit.require_design("The profile"))
    fitted = fit_constrained(design, {}) if fit.spec.options.reml else fit.estimate
    origins = extract_target_values(fit.spec, fitted, targets) if fit.spec.options.reml else table["estimate"]
    searches = [
        _Search(target, side, value, initial_limit, _compute_critical_root(target, level))
        for target, value, low, high in zip(targets, origins, table["conf_low"], table["conf_high"], strict=True)
        for side, initial_limit in ((-1, low), (1, high))
    ]
    find_limit = partial(_find_limit, design, fitted)
    results = map_each(
        find_limit, searches, title="Profiling", element_count=count_design_elements(design), executor=executor
    )
    names = (table["part"].where(table["kind"] == "coefficient", table["kind"]) + " " + table["term"]).repeat(2)
    failures = {name: result for name, result in zip(names, results, strict=True) if isinstance(result, str)}
    if failures:
        message = f"Some profile limits of {format_names(failures)} are NaN. {next(iter(failures.values()))}"
        warnings.warn(message, FitWarning, stacklevel=3)
    limits = np.array([np.nan if isinstance(result, str) else result for result in results]).reshape(-1, 2)
    return table.assign(conf_low=limits[:, 0], conf_high=limits[:, 1])


def _compute_critical_root(target: Target, level: float) -> float:
    """Return the root of the statistic at a limit. In a normal model that is inflation * df * log(1 + t^2 / df)."""
    squared = target.compute_multiplier(level) ** 2
    ratio = squared / target.inflation * target.inverse_df
    if target.kind == "sd":
        squared /= target.inflation  # an SD's error is mainly bias, so its upper limit is scaled instead
    return math.sqrt(squared * (math.log1p(ratio) / ratio if ratio > 0 else 1))


def _find_limit(design: Design, fitted: Estimate, search: _Search) -> float | str:
    """Return one limit, or the message of its failure."""
    target, scale = search.target, _SCALES[search.target.kind]
    if math.isnan(search.estimate):
        return search.initial_limit  # NaN for a coefficient, and the whole range for a correlation with an SD of 0
    try:
        if target.kind == "coefficient" and math.isinf(search.estimate):
            return _find_diverging_limit(design, fitted, search)
        if target.kind == "correlation" and _is_zero_sd_plausible(design, fitted, search):
            return float(search.side)
        limit = scale.inverse_transform(_search_profile(design, fitted, search, scale))
    except NUMERICAL_ERRORS as error:
        return str(error)
    return limit * target.inflation**0.5 if target.kind == "sd" and search.side > 0 else limit


def _is_zero_sd_plausible(design: Design, fitted: Estimate, search: _Search) -> bool:
    """Whether an SD of 0 is plausible. Every correlation then is too, though a local search might miss that."""
    quantities = list_variance_quantities(design.spec, fitted.layout, fitted.values)
    pair = quantities[search.target.index]
    for index, sd in enumerate(quantities):
        if sd.kind == "sd" and sd.group == pair.group and sd.effects[0] in pair.effects:
            target = replace(search.target, kind="sd", index=index)
            lower_search = _Search(target, -1, sd.value, sd.value / 2, search.critical)
            if _search_profile(design, fitted, lower_search, _SCALES["sd"]) == 0:
                return True
    return False


def _build_coordinate(design: Design, fitted: Estimate, target: Target) -> tuple[Coordinate, float]:
    """Return the target as a function of theta, and the change in it that moves a predictor by about 1."""
    layout = fitted.layout
    if target.kind == "coefficient":
        part = layout.parts[target.source]
        direction = part.basis[target.index]
        return Coordinate(part.slice, direction.dot, direction), float(np.linalg.norm(direction))
    structure = layout.factors[target.source]
    effects = list_variance_quantities(design.spec, layout, fitted.values)[target.index].effects
    transform = _SCALES[target.kind].transform

    def evaluate_target(parameters: Floats) -> float:
        covariance = structure.decode_distribution(parameters).covariance
        first, last, cross_covariance = (covariance[effects[i], effects[j]] for i, j in ((0, 0), (-1, -1), (0, -1)))
        if target.kind == "sd":
            return math.sqrt(first)
        return transform(
            cross_covariance / first
            if target.kind == "loading"
            else np.clip(cross_covariance / np.sqrt(first * last), -1, 1)
        )

    unit = np.linalg.norm(structure.whitening[effects[0]]) if target.kind == "sd" else 1.0
    return Coordinate(structure.slice, evaluate_target), float(unit)


def _search_profile(design: Design, fitted: Estimate, search: _Search, scale: _Scale) -> float:
    """Newton's method on the root of the likelihood ratio, which is nearly linear, safeguarded by a bracket."""
    likelihood, side, critical = build_total_objective(design, fitted), search.side, search.critical
    coordinate, unit = _build_coordinate(design, fitted, search.target)
    origin, end = scale.transform(search.estimate), scale.high if side > 0 else scale.low
    if abs(end - origin) < 1e-3 * unit:
        return end
    # The coordinate is not smooth at a finite end.
    max_distance = 0.99 * abs(end - origin) if math.isfinite(end) else _MAX_PREDICTOR_CHANGE * unit
    maximum_loglik = likelihood.evaluate_derivatives(fitted.theta, hessian=False).value
    distance = side * (scale.transform(search.initial_limit) - origin) if math.isfinite(search.initial_limit) else unit
    distance = min(distance if distance > 0 else 0.1 * unit, 3 * unit, max_distance)
    inner_distance, outer_distance = 0.0, math.inf  # the bracket
    start, slope = _predict_start(fitted, coordinate, side * distance), critical**2 / distance
    for _ in range(_MAX_ITERATIONS):
        # The penalised maximum falls short by penalty_scale^2 x slope: keep that small, and add it to the target.
        penalty_scale = distance * (
            0.02 if distance > 0.95 * max_distance else 0.2 / math.sqrt(max(slope * distance, 4))
        )
        target_value = origin + side * min(distance + penalty_scale**2 * slope, max_distance)
        point = compute_profile_point(
            likelihood, coordinate, target_value, penalty_scale, move_off_saddle_points(fitted, start)
        )
        if point.loglik > maximum_loglik + _LOGLIK_TOLERANCE:
            raise RefitError("The profile found a higher likelihood than the fit's, so the fit is not at the maximum.")
        root, actual_distance = math.sqrt(2 * max(maximum_loglik - point.loglik, 0)), side * (point.position - origin)
        if point.is_at_bound and root < critical and side * (target_value - point.position) > 0:
            return point.position
        slope = max(-side * point.slope, 0)
        newton = (
            actual_distance + (critical - root) * root / slope if slope * root > 0 and point.converged else math.inf
        )
        if abs(root - critical) < 0.02 and abs(newton - actual_distance) < 0.02 * actual_distance:
            return origin + side * min(newton, abs(end - origin))
        if root < critical:  # its log-likelihood bounds the profile from below, converged or not
            if newton > max_distance and math.isclose(abs(target_value - origin), max_distance):
                return end
            inner_distance, start = max(inner_distance, actual_distance), point.theta
        else:
            outer_distance = min(outer_distance, actual_distance if point.converged else distance)
        if outer_distance - inner_distance < 1e-3 * inner_distance:
            return _accept_bracketed_limit(point, origin + side * inner_distance)
        fallback = 3 * distance if math.isinf(outer_distance) else (inner_distance + outer_distance) / 2
        distance = min(
            newton if inner_distance < newton < min(outer_distance, 3 * distance) else fallback, max_distance
        )
        if not inner_distance:
            start = _predict_start(fitted, coordinate, side * distance)
        slope *= critical / max(root, critical / 3)
    raise RefitError("The search along the profile did not converge.")


def _accept_bracketed_limit(last: ProfilePoint, position: float) -> float:
    if not last.converged:
        raise RefitError("The optimiser did not converge along the profile.")
    return position


def _predict_start(fitted: Estimate, coordinate: Coordinate, change: float) -> Floats:
    """Return the maximum of the quadratic approximation of the log-likelihood, given this change in a coefficient."""
    if coordinate.direction is None:
        return fitted.theta
    covariances = fitted.theta_covariance[:, coordinate.parameter_slice] @ coordinate.direction
    variance = covariances[coordinate.parameter_slice] @ coordinate.direction
    return fitted.theta + covariances * change / variance if variance > 0 else fitted.theta


def _find_diverging_limit(design: Design, fitted: Estimate, search: _Search) -> float:
    """A coefficient that diverges has left theta, so it is fixed by moving its column into the offset and refitting."""
    from scipy.optimize import brentq

    if search.side * search.estimate > 0:
        return search.estimate
    part, column_index = search.target.source, search.target.index
    column = design.rows.fixed[part][:, column_index]
    unit = 1 / np.abs(column[column != 0]).mean()

    @cache
    def compute_excess(distance: float) -> float:
        result = fit_constrained(design, {part: [column_index]}, search.side * distance * unit)
        return math.sqrt(2 * max(fitted.loglik - result.loglik, 0)) - search.critical

    near, far = 0.0, -1.0 if compute_excess(0.0) > 0 else 1.0
    while compute_excess(near) * compute_excess(far) > 0:
        if abs(far) > _MAX_PREDICTOR_CHANGE:
            return search.side * math.copysign(math.inf, far)
        near, far = far, 2 * far
    return float(search.side * unit * brentq(compute_excess, near, far, xtol=1e-3))
