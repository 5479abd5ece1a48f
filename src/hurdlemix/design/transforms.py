"""Stateful transforms of a column: `scale`, `center`, `poly`, `bs` and `ns`.

Each state is a tuple of numbers, fitted here so that frequency weights count. formulaic evaluates `poly` and `bs`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from formulaic.transforms import basis_spline, poly

from hurdlemix.arrays import Floats
from hurdlemix.design import limits
from hurdlemix.design.natural_spline import evaluate_natural_spline, separate_knots_from_bounds

State = tuple[float, ...]
Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Transform:
    """`check` and `fit_state` raise ValueError with a clause that the caller adds to its message."""

    defaults: Settings  # the arguments after the column, in order
    check: Callable[[Settings], None]
    fit_state: Callable[[Floats, Floats, Settings], State]  # from the values and their weights
    apply: Callable[[Floats, State, Settings], list[Floats]]
    count_state_values: Callable[[Settings], int]
    list_suffixes: Callable[[Settings], range] | None = None  # the columns' suffixes, if it gives a basis


def _require_integer(settings: Settings, name: str, min_value: int, max_value: int) -> None:
    if type(settings[name]) is not int or not min_value <= settings[name] <= max_value:
        raise ValueError(f"{name} must be a whole number from {min_value} to {max_value}")


def _require_type(settings: Settings, names: str, types: tuple[type, ...], expected: str) -> None:
    for name in names.split():
        if type(settings[name]) not in types:
            raise ValueError(f"{name} must be {expected}")


def _check_scale(settings: Settings) -> None:
    _require_type(settings, "center scale", (bool, int, float), "True, False or a number")
    _require_integer(settings, "ddof", 0, 1)


def _fit_scale(x: Floats, weights: Floats, settings: Settings) -> State:
    center, scale = settings["center"], settings["scale"]
    if center is True:
        center = x[0] + np.average(x - x[0], weights=weights)  # exact for a constant column
    if isinstance(scale, bool):
        scale = np.sqrt(weights @ (x - center) ** 2 / (weights.sum() - settings["ddof"])) if scale else 1
    if not abs(scale) > 0:
        raise ValueError("its values do not vary, so leave it out")
    return float(center), float(scale)


def _apply_scale(x: Floats, state: State, settings: Settings) -> list[Floats]:
    return [(x - state[0]) / state[1]]


def _fit_center(x: Floats, weights: Floats, settings: Settings) -> State:
    return _fit_scale(x, weights, {"center": True, "scale": False})


def _check_poly(settings: Settings) -> None:
    _require_integer(settings, "degree", 1, limits.MAX_POLYNOMIAL_DEGREE)
    _require_type(settings, "raw", (bool,), "True or False")


def _fit_poly(x: Floats, weights: Floats, settings: Settings) -> State:
    """Return the centers, then the squared norms, of the three-term recurrence for orthogonal polynomials."""
    degree = settings["degree"]
    if settings["raw"]:
        return ()
    if len(np.unique(x)) <= degree:
        raise ValueError("the degree must be below the number of distinct values")
    centers, norms = [], [float(weights.sum())]
    previous, current = np.zeros_like(x), np.ones_like(x)
    for k in range(degree):
        centers.append(float(weights @ (x * current**2)) / norms[k])
        previous, current = current, (x - centers[k]) * current - norms[k] / norms[k - 1] * previous
        norms.append(float(weights @ current**2))
        if not 0 < norms[-1] < np.inf:
            raise ValueError("its powers overflow or underflow, so rescale the column")
    return (*centers, *norms)


def _apply_poly(x: Floats, state: State, settings: Settings) -> list[Floats]:
    degree = settings["degree"]
    numbers = np.array(state)
    basis = poly(x, degree, raw=settings["raw"], _state={"alpha": numbers[:degree], "norms2": numbers[degree:]})
    return list(np.asarray(getattr(basis, "__wrapped__", basis)).T)


def _list_poly_suffixes(settings: Settings) -> range:
    return range(settings["degree"]) if settings["raw"] else range(1, settings["degree"] + 1)


def _count_inner_knots(settings: Settings) -> int:
    if settings["df"] is None:
        return len(settings["knots"] or ())
    return int(settings["df"] - settings["degree"] - settings["include_intercept"])


def _check_spline(settings: Settings) -> None:
    _require_integer(settings, "degree", 1, limits.MAX_SPLINE_DEGREE)
    _require_type(settings, "include_intercept", (bool,), "True or False")
    _require_type(settings, "lower_bound upper_bound", (int, float, type(None)), "a number")
    if settings["extrapolation"] not in ("extend", "clip"):
        raise ValueError("extrapolation must be 'extend' or 'clip'")
    _check_knots(settings, settings["degree"] + settings["include_intercept"])


def _check_knots(settings: Settings, min_df: int) -> None:
    """Check `df` and `knots` of a spline that has `min_df` columns without inner knots."""
    knots = settings["knots"]
    if settings["df"] is not None:
        if knots is not None:
            raise ValueError("give df or knots, not both")
        _require_integer(settings, "df", min_df, limits.MAX_SPLINE_COLUMN_COUNT)
    elif knots is not None:
        max_knot_count = limits.MAX_SPLINE_COLUMN_COUNT - min_df
        if not _is_number_list(knots) or len(knots) > max_knot_count:
            raise ValueError(f"knots must be a list of at most {max_knot_count} numbers")


def _is_number_list(value: Any) -> bool:
    return type(value) is tuple and all(type(item) in (int, float) for item in value)


def _fit_spline(x: Floats, weights: Floats, settings: Settings) -> State:
    bounds = settings["lower_bound"], settings["upper_bound"]
    return _pack_knots(*_select_knots(x, weights, bounds, settings["knots"], _count_inner_knots(settings)))


def _select_knots(
    x: Floats, weights: Floats, bounds: tuple[Any, Any], knots: State | None, knot_count: int
) -> tuple[float, float, Floats]:
    """Return the bounds, by default the range of `x`, and the inner knots, by default its quantiles within them."""
    lower = x.min() if bounds[0] is None else bounds[0]
    upper = x.max() if bounds[1] is None else bounds[1]
    inside = (x >= lower) & (x <= upper)
    if not (lower < upper and inside.any()):
        raise ValueError("its values must vary between its bounds")
    if knots is not None:
        return lower, upper, np.sort(np.array(knots, dtype=float))
    return lower, upper, compute_weighted_quantiles(x[inside], weights[inside], np.linspace(0, 1, knot_count + 2)[1:-1])


def _pack_knots(lower: float, upper: float, knots: Floats) -> State:
    """Return the two boundary knots, then the inner knots."""
    if not ((lower < knots) & (knots < upper)).all():
        raise ValueError(f"its knots must lie strictly between {lower:g} and {upper:g}, so lower df or give knots")
    return tuple(float(value) for value in (lower, upper, *knots))


def compute_weighted_quantiles(x: Floats, weights: Floats, probabilities: Floats) -> Floats:
    """Return `np.quantile` of `x` repeated by its frequency weights, without repeating it."""
    order = np.argsort(x)
    cumulative_weights = np.cumsum(weights[order])
    rank = probabilities * (cumulative_weights[-1] - 1)
    below, above = (
        x[order[np.searchsorted(cumulative_weights, rounded_rank, side="right")]]
        for rounded_rank in (np.floor(rank), np.ceil(rank))
    )
    return below + (rank - np.floor(rank)) * (above - below)


def _apply_spline(x: Floats, state: State, settings: Settings) -> list[Floats]:
    shape = {name: settings[name] for name in ("degree", "include_intercept", "extrapolation")}
    basis = basis_spline(x, knots=state[2:], lower_bound=state[0], upper_bound=state[1], _state={}, **shape)
    return list(basis.values())


def _list_spline_suffixes(settings: Settings) -> range:
    return range(0 if settings["include_intercept"] else 1, _count_inner_knots(settings) + settings["degree"] + 1)


def _count_natural_knots(settings: Settings) -> int:
    if settings["df"] is None:
        return len(settings["knots"] or ())
    return int(settings["df"] - 1 - settings["intercept"])


def _check_natural_spline(settings: Settings) -> None:
    _require_type(settings, "intercept", (bool,), "True or False")
    bounds = settings["Boundary.knots"]
    if bounds is not None and not (_is_number_list(bounds) and len(bounds) == 2):
        raise ValueError("Boundary.knots must be a list of two numbers")
    _check_knots(settings, 1 + settings["intercept"])


def _fit_natural_spline(x: Floats, weights: Floats, settings: Settings) -> State:
    bounds = settings["Boundary.knots"]
    bounds = (None, None) if bounds is None else (min(bounds), max(bounds))
    lower, upper, knots = _select_knots(x, weights, bounds, settings["knots"], _count_natural_knots(settings))
    if settings["knots"] is None:
        knots = separate_knots_from_bounds(knots, lower, upper)
    return _pack_knots(lower, upper, knots)


def _apply_natural_spline(x: Floats, state: State, settings: Settings) -> list[Floats]:
    return list(evaluate_natural_spline(x, state[0], state[1], np.array(state[2:]), settings["intercept"]).T)


_SPLINE_DEFAULTS = {
    "df": None,
    "knots": None,
    "degree": 3,
    "include_intercept": False,
    "lower_bound": None,
    "upper_bound": None,
    "extrapolation": "extend",
}
TRANSFORMS = {
    "scale": Transform({"center": True, "scale": True, "ddof": 1}, _check_scale, _fit_scale, _apply_scale, lambda _: 2),
    "center": Transform({}, lambda _: None, _fit_center, _apply_scale, lambda _: 2),
    "poly": Transform(
        {"degree": 1, "raw": False},
        _check_poly,
        _fit_poly,
        _apply_poly,
        lambda settings: 0 if settings["raw"] else 2 * settings["degree"] + 1,
        _list_poly_suffixes,
    ),
    "bs": Transform(
        _SPLINE_DEFAULTS,
        _check_spline,
        _fit_spline,
        _apply_spline,
        lambda settings: 2 + _count_inner_knots(settings),
        _list_spline_suffixes,
    ),
    "ns": Transform(
        {"df": None, "knots": None, "intercept": False, "Boundary.knots": None},
        _check_natural_spline,
        _fit_natural_spline,
        _apply_natural_spline,
        lambda settings: 2 + _count_natural_knots(settings),
        lambda settings: range(1, _count_natural_knots(settings) + settings["intercept"] + 2),
    ),
}
