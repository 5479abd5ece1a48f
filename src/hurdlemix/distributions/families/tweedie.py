"""The Tweedie parent: variance = e^d mean^p, for a power p = s between 1 and 2.

Y is the sum of Poisson(rate) gamma variables, with rate = mean^(2 - p) / (e^d (2 - p)), shape (2 - p) / (p - 1) and
scale e^d (p - 1) mean^(p - 1). Its log density is minus half a scaled deviance, plus a series free of the mean.
"""

from typing import ClassVar

import numpy as np

from hurdlemix.arrays import Flags, Floats
from hurdlemix.distributions.families.base import (
    EXTREME_VARIANCE_MESSAGE,
    MIN_AMOUNT,
    ZERO_VARIANCE_MESSAGE,
    AmountFamily,
    AuxiliaryConstraint,
    ZeroMassFamily,
    make_bound,
    sample_poisson,
    sample_remaining_fraction,
)
from hurdlemix.distributions.numerics.jets import Jet, Keys, Predictors, compose_jet
from hurdlemix.distributions.numerics.special import compute_weighted_log1pmx
from hurdlemix.distributions.numerics.tweedie_series import compute_saturated_terms, sum_positive_mass

# At a power of 1 the density is unbounded on a lattice, and at 2 zeros are impossible.
_MIN_FITTED_POWER, _MAX_FITTED_POWER = 1.01, 1.99
POWER_BOUNDS = (1.0001, 1.99999)


class TweedieFamily(ZeroMassFamily, AmountFamily):
    name = "tweedie"
    title = "Tweedie"
    default_zeros = "plain"
    auxiliary_parts = ("dispersion", "shape")
    dispersion_meaning = "variance = exp(d) mean^power"
    shape_meaning = "the power of the mean in the variance"
    shape_term = "power"
    shape_bounds = (1.0, 2.0)
    dispersion_limits: ClassVar = {-1: ZERO_VARIANCE_MESSAGE, +1: EXTREME_VARIANCE_MESSAGE}

    def prepare(self) -> None:
        self.power = np.clip(self.s, *POWER_BOUNDS)
        self.rate_exponent, self.scale_exponent = 2 - self.power, self.power - 1
        self.scaled_rate = np.exp(self.rate_exponent * self.c - self.d)

    def density(self, y: Floats, keys: Keys) -> Jet:
        # With r = log(mean / y) and Y = y^(2 - p) / e^d, the value is V(1 - p) - V(2 - p) for
        # V(k) = Y (exp(k r) - 1 - k r) / k. A zero has Y = 0 and log y taken as 0.
        log_y = np.log(np.where(y > 0, y, 1.0))
        saturated = np.where(y > 0, np.exp(self.rate_exponent * log_y - self.d), 0.0)
        log_ratio = self.c - log_y
        exponents = -self.scale_exponent, self.rate_exponent
        powers = y * np.exp(exponents[0] * self.c - self.d), self.scaled_rate  # Y exp(k r)
        halves = [
            -compute_weighted_log1pmx(saturated, k * saturated * log_ratio, power - saturated) / k
            for k, power in zip(exponents, powers, strict=True)
        ]
        jet = {"": halves[0] - halves[1], "c": powers[0] - powers[1]}
        if "cc" in keys:
            jet["cc"] = exponents[0] * powers[0] - exponents[1] * powers[1]
        if "ccc" in keys:
            jet["ccc"] = exponents[0] ** 2 * powers[0] - exponents[1] ** 2 * powers[1]
        if "s" in keys:
            by_exponent = [
                log_ratio * (half + saturated * log_ratio) - half / k for k, half in zip(exponents, halves, strict=True)
            ]
            first = by_exponent[0] - by_exponent[1]
            jet["s"] = -log_y * jet[""] - first
            if "ss" in keys:
                second = [
                    (log_ratio * log_ratio * power - 2 * derivative) / k
                    for k, power, derivative in zip(exponents, powers, by_exponent, strict=True)
                ]
                jet["ss"] = log_y * (first - jet["s"]) + second[0] - second[1]
        if "cs" in keys:
            jet["cs"] = -self.c * jet["c"]
        if "ccs" in keys:
            jet["ccs"] = -self.c * jet["cc"] - jet["c"]
        # Every term is proportional to exp(-d).
        return {key: (-1) ** key.count("d") * jet[key.replace("d", "")] if "d" in key else jet[key] for key in keys}

    @classmethod
    def constant(cls, y: Floats, eta: Predictors, keys: Keys, trials: Floats) -> Jet:
        shape = np.broadcast_shapes(np.shape(y), np.shape(eta["d"]), np.shape(eta["s"]))
        is_positive = np.broadcast_to(y > 0, shape)
        log_y = np.log(np.broadcast_to(y, shape)[is_positive])
        d, power = (
            np.broadcast_to(values, shape)[is_positive] if np.ndim(values) else values
            for values in (eta["d"], np.clip(eta["s"], *POWER_BOUNDS))
        )
        rate_exponent, scale_exponent = 2 - power, power - 1
        log_rate = rate_exponent * log_y - d - np.log(rate_exponent)
        value, s_l, s_a, s_ll, s_la, s_aa = compute_saturated_terms(log_rate, rate_exponent / scale_exponent)
        l_s, a_s = 1 / rate_exponent - log_y, -1 / (rate_exponent * scale_exponent)
        terms = {"": value - log_y, "d": -s_l, "dd": s_ll, "s": s_l * l_s + s_a * a_s, "ds": -s_ll * l_s - s_la * a_s}
        curvature = (s_l - s_a) / rate_exponent**2 + s_a / scale_exponent**2
        terms["ss"] = (s_ll * l_s + 2 * s_la * a_s) * l_s + s_aa * a_s * a_s + curvature
        jet: Jet = {key: np.zeros(shape) for key in keys}
        for key in keys:
            jet[key][is_positive] = terms[key]
        return jet

    def hazard(self, keys: Keys) -> Jet:
        inverse, minus_one = 1 / self.rate_exponent, np.full((), -1.0)
        log_rate = {"c": self.rate_exponent, "d": minus_one, "s": inverse - self.c, "cs": minus_one, "ss": inverse**2}
        return compose_jet([self.scaled_rate * inverse] * 4, log_rate, keys)

    def variance(self) -> Floats:
        return np.exp(self.d + self.power * self.c)

    def compute_positive_mass(self, y: Floats) -> Floats:
        log_rate = self.rate_exponent * self.c - self.d - np.log(self.rate_exponent)
        alpha = np.broadcast_to(self.rate_exponent / self.scale_exponent, y.shape)
        return sum_positive_mass(log_rate, alpha, y / self._compute_scale())

    def sample(self, rng: np.random.Generator) -> Floats:
        return self._sum_gamma_draws(rng, sample_poisson(rng, self.scaled_rate / self.rate_exponent))

    def sample_positive(self, rng: np.random.Generator) -> Floats:
        rate = self.scaled_rate / self.rate_exponent
        return self._sum_gamma_draws(rng, 1 + sample_poisson(rng, rate * sample_remaining_fraction(rng, rate)))

    def _compute_scale(self) -> Floats:
        return self.scale_exponent * np.exp(self.d + self.scale_exponent * self.c)

    def _sum_gamma_draws(self, rng: np.random.Generator, counts: Floats) -> Floats:
        draws = rng.standard_gamma(counts * self.rate_exponent / self.scale_exponent) * self._compute_scale()
        return np.maximum(draws, MIN_AMOUNT * (counts > 0))

    @classmethod
    def start(cls, y: Floats, trials: Floats) -> tuple[float, ...]:
        log_mean, power = np.log(max(y.mean(), 1e-35)), 1.5
        relative_variance = np.clip((y / np.exp(log_mean)).var(), 1e-12, 5)
        return log_mean, np.log(relative_variance) + (2 - power) * log_mean, power

    @classmethod
    def list_constraints(cls, y: Floats, weights: Floats | None) -> list[AuxiliaryConstraint]:
        return [
            make_bound(
                "The power", "s", -1, _MIN_FITTED_POWER, "the amounts vary like scaled counts, so try a count family"
            ),
            make_bound(
                "The power", "s", +1, _MAX_FITTED_POWER, "the amounts vary like a gamma's, so use family='gamma'"
            ),
        ]

    @classmethod
    def is_in_support(cls, y: Floats, trials: Floats) -> Flags:
        return (y >= 0) & (y < np.inf)
