"""The binomial parent: successes in a known number of trials."""

import numpy as np
from scipy import special

from hurdlemix.arrays import Floats
from hurdlemix.distributions.families.base import CountFamilyWithTails, sample_remaining_fraction
from hurdlemix.distributions.families.proportion import TrialsFamily
from hurdlemix.distributions.numerics.jets import Jet, Keys
from hurdlemix.distributions.numerics.special import compute_poisson_log_ratio


class BinomialFamily(TrialsFamily, CountFamilyWithTails):
    name = "binomial"
    title = "binomial"
    auxiliary_parts = ()

    def density(self, y: Floats, keys: Keys) -> Jet:
        failures, log_trials = self.trials - y, np.log(self.trials)
        score = y * self.q - failures * self.p
        value = compute_poisson_log_ratio(y, log_trials + self.log_p, -score)
        value += compute_poisson_log_ratio(failures, log_trials + self.log_q, score)
        return {"": value, "c": score} | self._compute_curvature(-self.trials, keys)

    def hazard(self, keys: Keys) -> Jet:
        return {"": -self.trials * self.log_q, "c": self.trials * self.p} | self._compute_curvature(self.trials, keys)

    def _compute_curvature(self, weight: Floats, keys: Keys) -> Jet:
        jet = {"cc": weight * self.p * self.q} if "cc" in keys else {}
        return jet | ({"ccc": jet["cc"] * (self.q - self.p)} if "ccc" in keys else {})

    def compute_next_mass(self, mass: Floats, y: int) -> Floats:
        return mass * ((self.trials - y + 1) / y) * self.p / self.q

    def variance(self) -> Floats:
        return self.trials * self.p * self.q

    def cdf(self, y: Floats) -> Floats:
        return special.betaincc(y + 1, self.trials - y, self.p)

    def survival(self, y: Floats) -> Floats:
        return special.betainc(y + 1, self.trials - y, self.p)

    def sample(self, rng: np.random.Generator) -> Floats:
        return rng.binomial(self.trials.astype(np.int64), self.p).astype(float)

    def sample_positive(self, rng: np.random.Generator) -> Floats:
        remaining = np.minimum(self.trials * sample_remaining_fraction(rng, -self.trials * self.log_q), self.trials - 1)
        return 1.0 + rng.binomial(remaining.astype(np.int64), self.p)
