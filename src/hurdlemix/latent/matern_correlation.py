"""The Matern correlation 2^(1 - nu) / Gamma(nu) x^nu K_nu(x), at x = sqrt(8 nu) distance / range.

It is tabulated in log(x) by cubic Hermite interpolation, to about 1e-12, at a tenth of the cost of Bessel functions.
"""

from functools import cache

import numpy as np
from scipy import special

from hurdlemix.arrays import Floats

JITTER = 1e-8  # added at distance 0, so that nearly equal locations have a positive definite matrix
_MIN_LOG, _MAX_LOG, _STEPS_PER_UNIT = -28, 4, 256


def compute_log_distances(first: Floats, second: Floats) -> Floats:
    """Return the log distances between points that broadcast, with their two coordinates on the last axis."""
    squares = np.square(first[..., 0] - second[..., 0])
    squares += np.square(first[..., 1] - second[..., 1])
    with np.errstate(divide="ignore"):
        return np.log(squares) / 2


def compute_correlations(log_distances: Floats, nu: float, distance_range: float) -> tuple[Floats, Floats]:
    """Return the correlations and their derivatives in `distance_range`. A log distance may be infinite."""
    positions = log_distances + (np.log(np.sqrt(8 * nu) / distance_range) - _MIN_LOG)
    positions *= _STEPS_PER_UNIT
    indices = positions.clip(0, (_MAX_LOG - _MIN_LOG) * _STEPS_PER_UNIT, out=positions).astype(np.intp)
    positions -= indices
    constant, linear, quadratic, cubic = (coefficients.take(indices) for coefficients in _build_table(nu))
    cubic *= positions
    quadratic += cubic
    slopes = (2 * quadratic + cubic) * positions + linear
    slopes *= -_STEPS_PER_UNIT / distance_range
    return (quadratic * positions + linear) * positions + constant, slopes


@cache
def _build_table(nu: float) -> Floats:
    """Return each interval's polynomial coefficients, shape (4, interval_count + 1)."""
    x = np.exp(_MIN_LOG + np.arange((_MAX_LOG - _MIN_LOG) * _STEPS_PER_UNIT + 2) / _STEPS_PER_UNIT)
    scale = 2 ** (1 - nu) / special.gamma(nu) * x**nu
    values, slopes = scale * special.kv(nu, x), -scale * x * special.kv(nu - 1, x) / _STEPS_PER_UNIT
    rises, start, end = np.diff(values), slopes[:-1], slopes[1:]
    table = np.array([values[:-1], start, 3 * rises - 2 * start - end, start + end - 2 * rises])
    table[:, 0], table[:, -1] = (1 + JITTER, 0, 0, 0), 0
    return table
