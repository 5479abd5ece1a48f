"""The generalised Poisson parent: variance = mean e^d, for d >= 0.

It is the total size of a branching process with Poisson(`founders`) founders and Poisson(`offspring`) children each.
"""

from math import lgamma
from typing import ClassVar

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.distributions.families.base import (
    POISSON_LIMIT_MESSAGE,
    CountFamily,
    compute_mean_and_dispersion_index,
    sample_poisson,
    sample_remaining_fraction,
)
from hurdlemix.distributions.numerics.jets import Jet, Keys, compose_jet, get_max_order
from hurdlemix.distributions.numerics.special import compute_poisson_log_ratio


class GenPoissonFamily(CountFamily):
    name = "genpois"
    title = "generalised Poisson"
    dispersion_meaning = "variance = mean exp(d)"
    dispersion_floor = 0.0
    collapses_to_one = False
    dispersion_limits: ClassVar = {
        -1: POISSON_LIMIT_MESSAGE,
        +1: "the counts are so heavy-tailed that the fitted mean has no finite value: try family='nb2'",
    }

    def prepare(self) -> None:
        self.log_founders = self.c - 0.5 * self.d
        self.founders, self.offspring = np.exp(self.log_founders), -np.expm1(-0.5 * self.d)

    def density(self, y: Floats, keys: Keys) -> Jet:
        # f(y) = founders / rate * Poisson(y; rate). Only a negative d can bring the rate down to its floor.
        rate = np.maximum(self.founders + self.offspring * y, 1e-6 * self.founders)
        log_rate, excess = np.log(rate), self.founders - np.exp(-0.5 * self.d) * y
        outer = [compute_poisson_log_ratio(y, log_rate, excess) + (self.log_founders - log_rate)]
        if get_max_order(keys) > 0:
            inverse = 1 / rate
            outer.append((-1 - excess) * inverse)
        if get_max_order(keys) > 1:
            outer.append((1 - y) * inverse * inverse)
        if get_max_order(keys) > 2:
            outer.append(-2 * inverse * outer[2])
        inner = self.hazard(keys)
        if "d" in keys:
            inner |= {"d": -0.5 * excess, "dd": 0.25 * excess}
        jet = compose_jet(outer, inner, keys)
        for key, slope in (("c", 1.0), ("d", -0.5)):
            if key in keys:
                jet[key] += slope
        return jet

    def hazard(self, keys: Keys) -> Jet:
        return {key: self.founders * (-0.5) ** key.count("d") if "d" in key else self.founders for key in keys}

    def compute_next_mass(self, mass: Floats, y: int) -> Floats:
        rate = self.founders + self.offspring * y
        return self.founders * np.exp((y - 1) * np.log(rate) - rate - lgamma(y + 1))

    def variance(self) -> Floats:
        return np.exp(self.c + self.d)

    def sample(self, rng: np.random.Generator) -> Floats:
        return self._add_descendants(rng, sample_poisson(rng, self.founders))

    def sample_positive(self, rng: np.random.Generator) -> Floats:
        return self._add_descendants(
            rng, 1 + sample_poisson(rng, self.founders * sample_remaining_fraction(rng, self.founders))
        )

    def _add_descendants(self, rng: np.random.Generator, total: Floats) -> Floats:
        offspring, active_rows = np.broadcast_to(self.offspring, total.shape), np.flatnonzero(total)
        generation = total[active_rows]
        while len(active_rows):
            generation = sample_poisson(rng, generation * offspring[active_rows])
            is_active = np.flatnonzero(generation)
            active_rows, generation = active_rows[is_active], generation[is_active]
            total[active_rows] += generation
        return total

    @classmethod
    def start(cls, y: Floats, trials: Floats) -> tuple[float, ...]:
        mean, ratio = compute_mean_and_dispersion_index(y)
        return np.log(mean), np.log(max(ratio, 1.2))
