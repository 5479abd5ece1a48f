"""The lognormal parent, for positive amounts: log Y is normal with mean c and standard deviation e^d."""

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
from hurdlemix.distributions.numerics.jets import Jet, Keys, Predictors
from hurdlemix.distributions.numerics.special import HALF_LOG_TWO_PI


class LogNormalFamily(AmountFamily):
    name = "lognormal"
    title = "lognormal"
    dispersion_meaning = "SD of the logarithm = exp(d)"
    predictor_bounds = (-1e50, 1e50)
    dispersion_limits: ClassVar = {-1: ZERO_VARIANCE_MESSAGE, +1: EXTREME_VARIANCE_MESSAGE}

    def density(self, y: Floats, keys: Keys) -> Jet:
        precision, residual = np.exp(-2 * self.d), np.log(y) - self.c
        score = precision * residual
        by_order = [-0.5 * score * residual, score, -precision]
        terms = {key: by_order[key.count("c")] for key in keys if key != "ccc"}
        return {key: term * (-2) ** key.count("d") if "d" in key else term for key, term in terms.items()}

    @classmethod
    def constant(cls, y: Floats, eta: Predictors, keys: Keys, trials: Floats) -> Jet:
        return {"": -np.log(y) - eta["d"] - HALF_LOG_TWO_PI, "d": np.full((), -1.0)}

    @classmethod
    def mean_at(cls, eta: Predictors, trials: Floats) -> Floats:
        return np.exp(eta["c"] + 0.5 * np.exp(2 * eta["d"]))

    @classmethod
    def compute_log_mean_shift(cls, eta: Predictors) -> Jet:
        variance = np.exp(2 * eta["d"])
        return {"": 0.5 * variance, "d": variance, "dd": 2 * variance}

    def variance(self) -> Floats:
        return np.expm1(np.exp(2 * self.d)) * self.mean_at(self.eta, self.trials) ** 2

    def cdf(self, y: Floats) -> Floats:
        return special.ndtr((np.log(y) - self.c) * np.exp(-self.d))

    def sample(self, rng: np.random.Generator) -> Floats:
        return np.maximum(np.exp(self.c + np.exp(self.d) * rng.standard_normal(self.c.shape)), MIN_AMOUNT)

    @classmethod
    def start(cls, y: Floats, trials: Floats) -> tuple[float, float]:
        logs = np.log(np.maximum(y, MIN_AMOUNT))
        return logs.mean(), np.log(max(logs.std(), 1e-6))
