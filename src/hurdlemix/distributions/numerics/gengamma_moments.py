"""The log moment-generating function of the generalised gamma's standardised logarithm, smooth through Q = 0."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.polynomial import polynomial

from hurdlemix.arrays import Floats
from hurdlemix.distributions.numerics.jets import Jet, compose_jet
from hurdlemix.distributions.numerics.special import STIRLING_COEFFICIENTS, compute_stirling_error

_KEYS = ("", "d", "s", "dd", "ds", "ss")
_MAX_SERIES_ARGUMENT = 0.1
_MIN_PRODUCT = -1 + 1e-6  # of sigma Q; at -1 the moment is infinite


def _differentiate_series(coefficients: Floats) -> Floats:
    """Return the coefficients of a power series and its first two derivatives, of shape (powers, 3)."""
    return np.column_stack([np.pad(polynomial.polyder(coefficients, order), (0, order)) for order in range(3)])


_STIRLING_SERIES = _differentiate_series(np.column_stack([0 * STIRLING_COEFFICIENTS, STIRLING_COEFFICIENTS]).ravel())
_ENTROPY_SERIES = _differentiate_series(np.array([(-1) ** n / ((n + 1) * (n + 2)) for n in range(18)]))


def compute_log_moment(d: Floats, q: Floats) -> Jet:
    """Return the jet in d = log sigma and s = Q of M = log E[exp(sigma Z)], for Z = log(Q^2 Gamma(1 / Q^2)) / Q.

    With t = sigma Q and R(v) the error of Stirling's formula at 1 / v,
    M = sigma^2 ((1 + t) log(1 + t) - t) / t^2 - log(1 + t) / 2 + R(Q^2 / (1 + t)) - R(Q^2).
    """
    return _compute_log_moment(d, q) if np.ndim(d) or np.ndim(q) else _compute_scalar_log_moment(float(d), float(q))


def compute_reciprocal_stirling_error(v: Floats) -> Floats:
    """Return R(v), the error of Stirling's formula at 1 / v, and its first two derivatives: shape (3, ...)."""

    def compute_directly(v: Floats) -> list[Floats]:
        value, first, second = compute_stirling_error(-np.log(v), 2)
        return [value, -first / v, (second + first) / (v * v)]

    return _evaluate_with_series(v, compute_directly, _STIRLING_SERIES)


@lru_cache(maxsize=8)
def _compute_scalar_log_moment(d: float, q: float) -> Jet:
    return _compute_log_moment(np.asarray(d), np.asarray(q))


def _compute_log_moment(d: Floats, q: Floats) -> Jet:
    sigma = np.exp(d)
    t = np.maximum(sigma * q, _MIN_PRODUCT)
    product, inverse, square = {"d": t, "dd": t, "s": sigma, "ds": sigma}, 1 / (1 + t), q * q

    entropy = compose_jet(list(_evaluate_with_series(t, _compute_entropy_ratio, _ENTROPY_SERIES)), product, _KEYS)
    # Multiplying by sigma^2 = exp(2 d) adds 2 to the derivative operator in d.
    entropy["dd"] = entropy["dd"] + 4 * (entropy["d"] + entropy[""])
    entropy["d"], entropy["ds"] = entropy["d"] + 2 * entropy[""], entropy["ds"] + 2 * entropy["s"]
    log_term = compose_jet([-0.5 * np.log1p(t), -0.5 * inverse, 0.5 * inverse**2], product, _KEYS)

    ratio = {
        "d": -square * t * inverse**2,
        "dd": square * t * (t - 1) * inverse**3,
        "s": q * (2 + t) * inverse**2,
        "ds": -q * t * (3 + t) * inverse**3,
        "ss": 2 * inverse**3,
    }
    shifted = compose_jet(list(compute_reciprocal_stirling_error(square * inverse)), ratio, _KEYS)
    base = compose_jet(list(compute_reciprocal_stirling_error(square)), {"s": 2 * q, "ss": np.full((), 2.0)}, _KEYS)
    return {key: sigma * sigma * entropy[key] + log_term[key] + shifted[key] - base.get(key, 0.0) for key in _KEYS}


def _compute_entropy_ratio(t: Floats) -> list[Floats]:
    """Return ((1 + t) log(1 + t) - t) / t^2 and its first two derivatives."""
    log = np.log1p(t)
    value = ((1 + t) * log - t) / (t * t)
    first = (log / t - 2 * value) / t
    return [value, first, ((1 / (1 + t) - 2 * value) / t - 4 * first) / t]


def _evaluate_with_series(x: Floats, compute_directly: Callable[[Floats], list[Floats]], series: Floats) -> Floats:
    """Return a function and two derivatives, from `series` near 0, where the direct formulas cancel."""
    is_small = np.abs(x) < _MAX_SERIES_ARGUMENT
    direct = compute_directly(np.where(is_small, 1.0, x))
    return np.where(is_small, polynomial.polyval(np.where(is_small, x, 0.0), series), direct)
