"""The Poisson parent: variance = mean."""

import numpy as np
from scipy import special

from hurdlemix.arrays import Floats
from hurdlemix.distributions.families.base import (
    CountFamilyWithTails,
    compute_mean_and_dispersion_index,
    sample_poisson,
    sample_remaining_fraction,
)
from hurdlemix.distributions.numerics.jets import Jet, Keys
from hurdlemix.distributions.numerics.special import compute_poisson_log_ratio


class PoissonFamily(CountFamilyWithTails):
    name = "poisson"
    title = "Poisson"
    auxiliary_parts = ()

    def prepare(self) -> None:
        self.mean = np.exp(self.c)

    def density(self, y: Floats, keys: Keys) -> Jet:
        excess = self.mean - y
        jet = {"": compute_poisson_log_ratio(y, self.c, excess)}
        return jet | {key: -excess if key == "c" else -self.mean for key in keys if key}

    def hazard(self, keys: Keys) -> Jet:
        return dict.fromkeys(keys, self.mean)

    def variance(self) -> Floats:
        return self.mean

    def compute_next_mass(self, mass: Floats, y: int) -> Floats:
        return mass * self.mean / y

    def cdf(self, y: Floats) -> Floats:
        return special.gammaincc(y + 1, self.mean)

    def survival(self, y: Floats) -> Floats:
        return special.gammainc(y + 1, self.mean)

    def sample(self, rng: np.random.Generator) -> Floats:
        return sample_poisson(rng, self.mean)

    def sample_positive(self, rng: np.random.Generator) -> Floats:
        return 1 + sample_poisson(rng, self.mean * sample_remaining_fraction(rng, self.mean))

    @classmethod
    def start(cls, y: Floats, trials: Floats) -> tuple[float, ...]:
        return (np.log(compute_mean_and_dispersion_index(y)[0]),)
