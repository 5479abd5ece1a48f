"""The beta-binomial parent: a binomial whose probability is beta with shapes a = p e^d and b = q e^d."""

from typing import ClassVar

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.distributions.families.proportion import TrialsFamily
from hurdlemix.distributions.numerics.jets import VALUE_KEYS, Jet, Keys, get_max_order
from hurdlemix.distributions.numerics.special import (
    compute_lgamma_increment,
    compute_poisson_log_ratio,
    compute_weighted_log1pmx,
)

# Below this value of -log q, differences between the precision and b are integrated, not subtracted.
_MIN_SUBTRACTED_DIFFERENCE = 1e-4


class RisingFactorial:
    """T = log of k (k + 1) ... (k + count - 1), whose derivatives in log k are a leading term and a remainder."""

    def __init__(self, log_size: Floats, size: Floats, count: Floats, max_order: int) -> None:
        self.size, self.count, self.max_order = size, count, max_order
        self.log_growth, self.inverse = np.log1p(count / size), 1 / (size + count)
        self.fraction = count * self.inverse
        self.remainder = compute_lgamma_increment(log_size, self.log_growth, self.fraction, max_order)

    def compute_derivatives(self, leading: Floats) -> list[Floats]:
        """Return the derivatives from the first up, given k log(1 + count / k) plus any multiple of k as `leading`."""
        slopes: list[Floats] = [leading + term for term in self.remainder[1:]]
        if self.max_order > 1:
            harmonic = self.size * self.fraction
            slopes[1] -= harmonic
        if self.max_order > 2:
            slopes[2] -= harmonic * (1 + self.fraction)
        return slopes


class BetaBinomialFamily(TrialsFamily):
    name = "betabinomial"
    title = "beta-binomial"
    dispersion_meaning = "precision = exp(d)"
    collapses_to_one = False
    tabulated = True
    dispersion_limits: ClassVar = {
        +1: "the counts vary no more than a binomial's, so this is the binomial fit: use family='binomial'",
        -1: "nearly every count is 0 or all of its trials: model that as a yes/no outcome",
    }

    def density(self, y: Floats, keys: Keys) -> Jet:
        max_order, failures = get_max_order(keys), self.trials - y
        total = RisingFactorial(self.d, self.precision, self.trials, max_order)
        score = (y * self.q - failures * self.p) * (self.precision * total.inverse)
        shift = np.log(self.trials) - total.log_growth
        jet = {key: -term for key, term in zip(("", "d", "dd"), total.remainder, strict=False) if key in keys}
        slopes = []
        for log_proportion, shape, count, deviation in (
            (self.log_p, self.a, y, score),
            (self.log_q, self.b, failures, -score),
        ):
            side = RisingFactorial(self.d + log_proportion, shape, count, max_order)
            size_derivative = compute_weighted_log1pmx(shape, shape * (side.log_growth - total.log_growth), deviation)
            log_ratio = compute_poisson_log_ratio(count, log_proportion + side.log_growth + shift, -deviation)
            jet[""] = jet[""] + size_derivative + side.remainder[0] + log_ratio
            if "d" in keys:
                jet["d"] = jet["d"] + size_derivative + side.remainder[1]
            if "dd" in keys:
                jet["dd"] = jet["dd"] + size_derivative + side.remainder[2] + deviation * deviation * side.inverse
            slopes.append(side.compute_derivatives(size_derivative + deviation))
        return jet | self.apply_shape_chain_rule(slopes[0], slopes[1], keys)

    def hazard(self, keys: Keys) -> Jet:
        # -log f(0) = T(precision) - T(b), a small difference when p is small.
        trials, deviation = self.trials, -self.log_q
        is_small = deviation < _MIN_SUBTRACTED_DIFFERENCE
        has_small_difference = bool(is_small.any())
        max_order = 3 if has_small_difference else get_max_order(keys)
        total = RisingFactorial(self.d, self.precision, trials, max_order)
        side = RisingFactorial(self.d - deviation, self.b, trials, max_order)
        leading = self.precision * total.log_growth, self.b * side.log_growth
        upper, lower = total.compute_derivatives(leading[0]), side.compute_derivatives(leading[1])
        value = leading[0] - leading[1] + trials * np.log1p(self.a * side.inverse)
        jet = {"": value + total.remainder[0] - side.remainder[0]}
        for rank, key in enumerate(("d", "dd")):
            if key in keys:
                jet[key] = upper[rank] - lower[rank]
                if np.any(is_large := self.precision > 100 * trials):
                    jet[key] = np.where(
                        is_large, _compute_near_binomial(total, rank) - _compute_near_binomial(side, rank), jet[key]
                    )
        if has_small_difference:
            for rank, key in enumerate(("", "d", "dd")):
                if key in keys:
                    jet[key] = np.where(is_small, 0.5 * deviation * (upper[rank] + lower[rank]), jet[key])
            jet[""] -= is_small * deviation * deviation * (upper[1] - lower[1]) / 12
        return jet | self.apply_shape_chain_rule([0.0] * 3, [-slope for slope in lower], keys)  # type: ignore[list-item]

    def compute_next_mass(self, mass: Floats, y: int) -> Floats:
        remaining = self.trials - y
        return mass * ((remaining + 1) / y) * (self.a + (y - 1)) / (self.b + np.maximum(remaining, 0))

    def variance(self) -> Floats:
        return self.trials * self.p * self.q * (self.precision + self.trials) / (self.precision + 1)

    def sample(self, rng: np.random.Generator) -> Floats:
        return rng.binomial(self.trials.astype(np.int64), rng.beta(self.a, self.b)).astype(float)

    def sample_positive(self, rng: np.random.Generator) -> Floats:
        draws = self.sample(rng)
        zeros = np.flatnonzero(draws == 0)
        draws[zeros] = self.select_rows(zeros)._sample_from_first_success(rng)
        return draws

    def _sample_from_first_success(self, rng: np.random.Generator) -> Floats:
        """Find the first success by bisection, then draw the later trials from the updated beta."""
        target = -np.log1p(rng.random(self.c.shape) * np.expm1(-self.hazard(VALUE_KEYS)[""]))
        failures, first = np.zeros(self.c.shape), self.trials + np.zeros(self.c.shape)
        while np.any(first - failures > 1):
            middle = np.ceil((failures + first) / 2)
            is_reached = (type(self)(self.eta, middle).hazard(VALUE_KEYS)[""] >= target) | (middle == first)
            failures, first = np.where(is_reached, failures, middle), np.where(is_reached, middle, first)
        return 1.0 + rng.binomial((self.trials - first).astype(np.int64), rng.beta(self.a + 1, self.b + failures))


def _compute_near_binomial(rising: RisingFactorial, rank: int) -> Floats:
    """Return T' - count, or T'', to full relative accuracy when size >> count."""
    deficit = compute_weighted_log1pmx(rising.size, rising.size * rising.log_growth, rising.count)
    return deficit + rising.remainder[rank + 1] + rank * rising.count * rising.fraction
