"""Prentice's (1974) generalised gamma parent, parameterised by its mean e^c, with sigma = e^d and Q = s.

log Y = c - M + sigma Z, where Z = log(Q^2 G) / Q for G ~ Gamma(1 / Q^2), and M = log E[exp(sigma Z)]. The mean exists
if sigma Q > -1. Q = 0 is the lognormal and Q = sigma the gamma.
"""

from math import factorial
from typing import ClassVar

import numpy as np
from numpy.polynomial import polynomial
from scipy import special

from hurdlemix.arrays import Floats
from hurdlemix.distributions.families.base import (
    EXTREME_VARIANCE_MESSAGE,
    MIN_AMOUNT,
    ZERO_VARIANCE_MESSAGE,
    AmountFamily,
    AuxiliaryConstraint,
    make_bound,
)
from hurdlemix.distributions.numerics.gengamma_moments import compute_log_moment, compute_reciprocal_stirling_error
from hurdlemix.distributions.numerics.jets import (
    VALUE_KEYS,
    Jet,
    Keys,
    Predictors,
    list_outer_keys,
    substitute_jet,
)
from hurdlemix.distributions.numerics.special import HALF_LOG_TWO_PI

_MIN_FITTED_PRODUCT = -0.9  # of sigma Q; the mean diverges at -1
_Q_BOUND_RANGE = 3.0, 10.0  # of the bound on |Q|; the skewness of log Y is then 97.6% and 99.98% of its limit
_MIN_EDGE_COUNT = 10
# Beyond this Q z the fitted log density is quadratic. Newton's method lowers Q z by only 1 a step, and a larger
# curvature would make the random effects' prior precision vanish in rounding error.
_MAX_EXPONENT = 16.0
_MAX_SERIES_Q, _MAX_SERIES_EXPONENT = 0.02, 0.25
_EXP_REMAINDER_COEFFICIENTS = np.array([1 / factorial(power + 4) for power in range(11)])
_MAX_NORMAL_Q = 1e-5  # below this magnitude Z is normal with a first-order correction, to 1e-10


class GenGammaFamily(AmountFamily):
    name = "gengamma"
    title = "generalised gamma"
    auxiliary_parts = ("dispersion", "shape")
    dispersion_meaning = "sigma = exp(d)"
    shape_meaning = "Q, which is 0 for the lognormal and sigma for the gamma"
    shape_term = "Q"
    has_edge_at_shape_bound = True
    predictor_bounds = (-1e50, 1e50)
    dispersion_limits: ClassVar = {-1: ZERO_VARIANCE_MESSAGE, +1: EXTREME_VARIANCE_MESSAGE}

    def prepare(self) -> None:
        self.sigma, self.log_moment = np.exp(self.d), compute_log_moment(self.d, self.s)

    def density(self, y: Floats, keys: Keys) -> Jet:
        inverse, moment = 1 / self.sigma, self.log_moment
        z = self._standardize_response(y)
        inner: Jet = {"c": -inverse, "cd": inverse, "s": moment["s"] * inverse, "ss": moment["ss"] * inverse}
        if "d" in keys:
            inner |= {"d": moment["d"] * inverse - z, "ds": (moment["ds"] - moment["s"]) * inverse}
        if "dd" in keys:
            inner["dd"] = z + (moment["dd"] - 2 * moment["d"]) * inverse
        return substitute_jet(_compute_kernel(z, self.s, list_outer_keys(keys, tuple(inner), "cs")), inner, keys)

    @classmethod
    def constant(cls, y: Floats, eta: Predictors, keys: Keys, trials: Floats) -> Jet:
        q = eta["s"]
        value, first, second = compute_reciprocal_stirling_error(q * q)
        derivatives = {"d": np.full((), -1.0), "s": -2 * q * first, "ss": -2 * first - 4 * q * q * second}
        return {"": -np.log(y) - (eta["d"] + HALF_LOG_TWO_PI + value)} | derivatives

    def compute_log_density(self, y: Floats) -> Floats:
        z = self._standardize_response(y)  # unlike `density`, this is exact for any Q z
        kernel = -_compute_exp_remainders(z, self.s, self.s * z, 2)[1]
        return kernel + self.constant(y, self.eta, VALUE_KEYS, self.trials)[""]

    def variance(self) -> Floats:
        log_ratio = compute_log_moment(self.d + np.log(2), self.s)[""] - 2 * self.log_moment[""]
        return np.where(2 * self.sigma * self.s <= -1, np.inf, np.exp(2 * self.c) * np.expm1(log_ratio))

    def compute_local_variance(self) -> Floats:
        return np.exp(2 * (self.c + self.d)) / np.maximum(self.s * self.s, 1)

    def cdf(self, y: Floats) -> Floats:
        z, q = np.broadcast_arrays(self._standardize_response(y), self.s)
        result = special.ndtr(z + q * (np.clip(z, -40, 40) ** 2 + 2) / 6)
        for rows, is_lower_tail in ((q > _MAX_NORMAL_Q, True), (q < -_MAX_NORMAL_Q, False)):
            shape = q[rows] ** -2.0
            log_x = q[rows] * z[rows] + np.log(shape)
            # With a small shape, the lower tail is far from 0 where x underflows.
            log_tail = shape * log_x - special.gammaln(shape + 1)
            tail, underflow = (
                (special.gammainc, np.exp(log_tail)) if is_lower_tail else (special.gammaincc, -np.expm1(log_tail))
            )
            result[rows] = np.where(log_x < -100, underflow, tail(shape, np.exp(log_x)))
        return result

    def sample(self, rng: np.random.Generator) -> Floats:
        q, z = np.broadcast_to(self.s, self.c.shape), rng.standard_normal(self.c.shape)
        z -= q * (z * z + 2) / 6
        rows = np.abs(q) > _MAX_NORMAL_Q
        shape = q[rows] ** -2.0
        # Gamma(k) = Gamma(k + 1) U^(1 / k), taken in logs because it underflows for small k.
        log_draws = np.log(rng.standard_gamma(shape + 1) / shape) - rng.standard_exponential(len(shape)) / shape
        z[rows] = log_draws / q[rows]
        return np.maximum(np.exp(self.c - self.log_moment[""] + self.sigma * z), MIN_AMOUNT)

    def _standardize_response(self, y: Floats) -> Floats:
        return (np.log(y) + self.log_moment[""] - self.c) / self.sigma

    @classmethod
    def start(cls, y: Floats, trials: Floats) -> tuple[float, ...]:
        logs = np.log(np.maximum(y, MIN_AMOUNT))
        sd = max(logs.std(), 1e-6)
        # The skewness of log Y is near -Q. A start at Q >= 0 keeps the mean finite for any sigma.
        q = np.clip(-np.mean(((logs - logs.mean()) / sd) ** 3), 0, 1)
        d = np.log(sd) - 0.5 * np.log1p(0.5 * q * q)
        return logs.mean() + 0.5 * q * np.exp(d) + compute_log_moment(d, q)[""], d, q

    @classmethod
    def describe_invalid_predictors(cls, eta: Predictors, tolerance: float) -> str | None:
        has_mean = np.all(np.exp(eta["d"]) * eta["s"] > -1)
        return None if has_mean else "exp(dispersion) Q at or below -1, where the mean is infinite: raise Q"

    @classmethod
    def list_constraints(cls, y: Floats, weights: Floats | None) -> list[AuxiliaryConstraint]:
        def compute_mean_margin(eta: Predictors) -> Jet:
            bound = _MIN_FITTED_PRODUCT * np.exp(-eta["d"])
            return {"": eta["s"] - bound, "d": bound, "s": np.ones(())}

        heavy_tail = (
            f"The upper tail is so heavy that the mean may not exist, so sigma Q is held at {_MIN_FITTED_PRODUCT} and "
            "the intercept and the means depend on that bound: check the largest values, or use family='lognormal'."
        )
        truncated = (
            "the amounts have a sharp {} limit, or are too few to estimate Q, so look for a cap or a detection limit, "
            "or use family='gamma'"
        )
        min_q, max_q = _compute_q_bounds(y[y > 0], np.ones(np.count_nonzero(y)) if weights is None else weights[y > 0])
        return [
            AuxiliaryConstraint(compute_mean_margin, heavy_tail),
            make_bound("Q", "s", -1, min_q, truncated.format("lower")),
            make_bound("Q", "s", +1, max_q, truncated.format("upper")),
        ]


def _compute_q_bounds(amounts: Floats, weights: Floats) -> tuple[float, float]:
    """Return the range of Q that `amounts` can resolve, given their frequency `weights`; both have shape (n,).

    As |Q| grows, the density tends to a power-function or Pareto one, with a discontinuous edge. About n / Q^2 amounts
    lie on that edge and locate it. With few of them the likelihood often has no maximum, and is not regular.
    The upper bound includes the gamma fit, whose Q^2 is under 2 log(arithmetic mean / geometric mean).
    """
    if not len(amounts):
        return -_Q_BOUND_RANGE[0], _Q_BOUND_RANGE[0]
    log_mean_ratio = np.log(np.average(amounts, weights=weights)) - np.average(np.log(amounts), weights=weights)
    lower, upper = np.sqrt(np.maximum(weights.sum() / _MIN_EDGE_COUNT, [0, 2 * log_mean_ratio])).clip(*_Q_BOUND_RANGE)
    return -float(lower), float(upper)


def _compute_kernel(z: Floats, q: Floats, keys: Keys) -> Jet:
    """Return the jet of (Q z - expm1(Q z)) / Q^2, in which "c" denotes z and "s" denotes Q."""
    exponent: Floats = q * z
    excess = None
    if exponent.max(initial=0) > _MAX_EXPONENT:
        clipped: Floats = np.where(exponent > _MAX_EXPONENT, _MAX_EXPONENT / q, z)
        z, excess, exponent = clipped, z - clipped, q * clipped
    p = _compute_exp_remainders(z, q, exponent, 4 if "ss" in keys else 3 if "s" in keys else 2)
    jet = {"": -p[1]}
    if keys != VALUE_KEYS or excess is not None:
        jet |= {"c": -p[0], "cc": -1 - q * p[0]}
    if excess is not None:
        jet |= {"": jet[""] + excess * (jet["c"] + excess * jet["cc"] / 2), "c": jet["c"] + excess * jet["cc"]}
    formulas = {
        "ccc": lambda: q * jet["cc"],
        "ccs": lambda: z * jet["cc"],
        "cs": lambda: p[1] - z * p[0],
        "s": lambda: 2 * p[2] - z * p[1],
        "ss": lambda: z * (4 * p[2] - z * p[1]) - 6 * p[3],
    }
    return jet | {key: formulas[key]() for key in keys if key in formulas}


def _compute_exp_remainders(z: Floats, q: Floats, exponent: Floats, count: int) -> list[Floats]:
    """Return P_n = (exp(Q z) minus its first n Taylor terms) / Q^n for n = 1 to `count`. P_n is z^n / n! at Q = 0."""
    remainders: list[Floats] = [np.expm1(exponent) / q]
    term = z
    for order in range(1, count):
        remainders.append((remainders[-1] - term) / q)
        term = term * z / (order + 1)
    if np.any(is_small := np.abs(q) < _MAX_SERIES_Q):
        # The upward recurrence divides rounding error by Q at each step, so recur downwards from a series.
        use_series, square = is_small & (np.abs(exponent) < _MAX_SERIES_EXPONENT), z * z
        series = [square * square * polynomial.polyval(exponent, _EXP_REMAINDER_COEFFICIENTS)]
        for term in (square * z / 6, square / 2, z):
            series.insert(0, term + q * series[0])
        remainders = [np.where(use_series, *pair) for pair in zip(series, remainders, strict=False)]
    return remainders
