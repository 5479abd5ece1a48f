"""The Conway-Maxwell-Poisson parent, by its mean: f(y) is proportional to lambda^y / y!^nu, with nu = e^-d.

With P the Poisson log density at the same mean, log f(y) = nu P(y) + tilt (y - mean) - norm. The tilt and the norm
have no closed form: `compois_series` sums them and `compois_table` interpolates the sums.
"""

from typing import ClassVar

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.distributions.families.base import CountFamily, ResponseCheck, compute_mean_and_dispersion_index
from hurdlemix.distributions.numerics.compois_series import MIN_D
from hurdlemix.distributions.numerics.compois_table import TermTable, uses_univariate_table
from hurdlemix.distributions.numerics.jets import Jet, Keys, Predictors
from hurdlemix.distributions.numerics.special import compute_poisson_log_ratio, compute_saturated_poisson

MAX_COUNT = 1e10


class ComPoissonFamily(CountFamily):
    name = "compois"
    title = "Conway-Maxwell-Poisson"
    dispersion_meaning = "decay = exp(-d)"
    predictor_bounds = (-100.0, 25.0)
    relative_cost = 8
    dispersion_limits: ClassVar = {
        +1: "the counts vary at least as much as a geometric's, which is the most this family allows: use family='nb2'",
        -1: "the counts barely vary, taking one value or two neighbouring ones: model them as a yes/no outcome",
    }

    def prepare(self) -> None:
        d = np.maximum(self.d, MIN_D)
        self.mean, self.nu, self.terms = np.exp(self.c), np.exp(-d), TermTable(self.c, d)

    @classmethod
    def estimate_extra_cost(cls, eta: Predictors) -> int:
        return 15 if uses_univariate_table(eta["d"]) else 250

    def density(self, y: Floats, keys: Keys) -> Jet:
        deviation = y - self.mean
        return self._compute_jet(
            deviation,
            self.nu * (compute_poisson_log_ratio(y, self.c, -deviation) + compute_saturated_poisson(y)),
            -1,
            keys,
        )

    def hazard(self, keys: Keys) -> Jet:
        return self._compute_jet(self.mean, self.nu * self.mean, 1, keys)

    def _compute_jet(self, deviation: Floats, power: Floats, sign: int, keys: Keys) -> Jet:
        """Return the jet of -sign log f(y), from -sign (y - mean) and -sign nu P(y)."""
        terms, shift = self.terms, np.add if sign > 0 else np.subtract
        jet = {"": shift(power + terms["tilt"] * deviation, terms["norm"])}
        if "c" in keys:
            jet["c"] = terms["slope"] * deviation
        if "cc" in keys:
            jet["cc"] = shift(terms["slope_c"] * deviation, terms["slope"] * self.mean)
        if "ccc" in keys:
            jet["ccc"] = shift(terms["slope_cc"] * deviation, (2 * terms["slope_c"] + terms["slope"]) * self.mean)
        if "d" in keys:
            jet["d"] = shift(terms["tilt_d"] * deviation - power, terms["norm_d"])
        if "dd" in keys:
            jet["dd"] = shift(terms["tilt_dd"] * deviation + power, terms["norm_dd"])
        if "cd" in keys:
            jet["cd"] = terms["slope_d"] * deviation
        if "ccd" in keys:
            jet["ccd"] = shift(terms["slope_cd"] * deviation, terms["slope_d"] * self.mean)
        return jet

    @classmethod
    def constant(cls, y: Floats, eta: Predictors, keys: Keys, trials: Floats) -> Jet:
        return {"": np.zeros(())}

    def compute_next_mass(self, mass: Floats, y: int) -> Floats:
        return mass * np.exp(self.terms["tilt"] + self.nu * (self.c - np.log(y)))

    def variance(self) -> Floats:
        return self.mean / self.terms["slope"]

    def sample(self, rng: np.random.Generator) -> Floats:
        return self._sample_from(rng, 0)

    def sample_positive(self, rng: np.random.Generator) -> Floats:
        return self._sample_from(rng, 1)

    def _sample_from(self, rng: np.random.Generator, min_value: int) -> Floats:
        """Sample by rejection from a uniform centre with geometric tails, which bounds any log-concave distribution."""
        c, mean, nu, tilt = shape = np.array(np.broadcast_arrays(self.c, self.mean, self.nu, self.terms["tilt"]))
        mode, width = np.maximum(np.floor(np.exp(c + tilt / nu)), min_value), np.floor(np.sqrt(self.variance()))
        below, above = np.maximum(mode - width, min_value) - 1, mode + width + 1
        left_decay = np.minimum(tilt + nu * (c - np.log(np.maximum(below, 0))), 1e300)
        right_decay = nu * (np.log(above + 1) - c) - tilt
        at_mode, at_below, at_above = (_compute_log_weight(y, *shape) for y in (mode, np.maximum(below, 0), above))
        flat = above - below - 1
        flat_and_right = flat - np.exp(at_above - at_mode) / np.expm1(-right_decay)
        total = flat_and_right - np.where(below < min_value, 0, np.exp(at_below - at_mode) / np.expm1(-left_decay))

        draws, rows = np.empty(len(mean)), np.arange(len(mean))
        while len(rows):
            position = rng.random(len(rows)) * total[rows]
            is_central, is_left = position < flat[rows], position >= flat_and_right[rows]
            decay = np.where(is_left, left_decay[rows], right_decay[rows])
            steps = np.floor(rng.standard_exponential(len(rows)) / decay)
            y = np.where(is_left, below[rows] - steps, above[rows] + steps)
            y = np.where(is_central, below[rows] + 1 + np.floor(position), y)
            log_envelope = np.where(
                is_central, at_mode[rows], np.where(is_left, at_below[rows], at_above[rows]) - steps * decay
            )
            accepted = _compute_log_weight(y, *shape[:, rows]) > log_envelope - rng.standard_exponential(len(rows))
            draws[rows] = y
            rows = rows[~accepted | (y < min_value)]
        return draws

    @classmethod
    def start(cls, y: Floats, trials: Floats) -> tuple[float, ...]:
        mean, ratio = compute_mean_and_dispersion_index(y)
        return np.log(mean), np.log(np.clip(ratio, 0.4, 1 + mean))

    @classmethod
    def get_min_dispersion(cls, y: Floats) -> float | None:
        # Below this d only one or two values have any mass, and the likelihood is not smooth.
        return -float(np.log(12 * y.max()))

    @classmethod
    def rules(cls, y: Floats, trials: Floats) -> list[ResponseCheck]:
        too_large = y > MAX_COUNT, "is above 1e10, the largest count for family='compois': use family='nb2'"
        return [*super().rules(y, trials), too_large]


def _compute_log_weight(y: Floats, c: Floats, mean: Floats, nu: Floats, tilt: Floats) -> Floats:
    return nu * (compute_poisson_log_ratio(y, c, mean - y) + compute_saturated_poisson(y)) + tilt * (y - mean)
