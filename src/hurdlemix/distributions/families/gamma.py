"""The gamma parent, for positive amounts: shape = e^d, so variance = mean^2 / e^d."""

from typing import ClassVar

import numpy as np
from scipy import special

from hurdlemix.arrays import Floats
from hurdlemix.distributions.families.base import (
    EXTREME_VARIANCE_MESSAGE,
    MIN_AMOUNT,
    ZERO_VARIANCE_MESSAGE,
    AmountFamily,
)
from hurdlemix.distributions.numerics.jets import Jet, Keys, Predictors, get_max_order, make_dispersion_jet
from hurdlemix.distributions.numerics.special import compute_reduced_lgamma, compute_weighted_log1pmx


class GammaFamily(AmountFamily):
    name = "gamma"
    title = "gamma"
    dispersion_meaning = "shape = exp(d)"
    dispersion_limits: ClassVar = {+1: ZERO_VARIANCE_MESSAGE, -1: EXTREME_VARIANCE_MESSAGE}

    def prepare(self) -> None:
        self.shape, self.rate = np.exp(self.d), np.exp(self.d - self.c)

    def density(self, y: Floats, keys: Keys) -> Jet:
        scaled = y * self.rate
        score = scaled - self.shape
        value = compute_weighted_log1pmx(self.shape, self.shape * (np.log(y) - self.c), score)
        # The density is proportional to the shape, so differentiating in d changes nothing.
        by_order = [value, score, -scaled, scaled]
        return {key: by_order[key.count("c")] for key in keys}

    @classmethod
    def constant(cls, y: Floats, eta: Predictors, keys: Keys, trials: Floats) -> Jet:
        return make_dispersion_jet(
            [-term for term in compute_reduced_lgamma(eta["d"], get_max_order(keys))], plus=-np.log(y)
        )

    def variance(self) -> Floats:
        return self.shape / self.rate**2

    def cdf(self, y: Floats) -> Floats:
        return special.gammainc(self.shape, y * self.rate)

    def sample(self, rng: np.random.Generator) -> Floats:
        return np.maximum(rng.standard_gamma(self.shape, self.c.shape) / self.rate, MIN_AMOUNT)

    @classmethod
    def start(cls, y: Floats, trials: Floats) -> tuple[float, ...]:
        mean = max(y.mean(), MIN_AMOUNT)
        return np.log(mean), -np.log(np.clip((y / mean).var(), 1e-12, 5))
