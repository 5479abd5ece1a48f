"""The NB1 parent: variance = mean (1 + e^d)."""

from typing import ClassVar

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.distributions.families.base import POISSON_LIMIT_MESSAGE, compute_mean_and_dispersion_index
from hurdlemix.distributions.families.negative_binomial import NegativeBinomialFamily
from hurdlemix.distributions.numerics.jets import Jet, Keys, get_max_order
from hurdlemix.distributions.numerics.special import compute_lgamma_increment


class NB1Family(NegativeBinomialFamily):
    name = "nb1"
    title = "negative binomial"
    dispersion_meaning = "variance = mean (1 + exp(d))"
    collapses_to_one = False
    dispersion_limits: ClassVar = {
        -1: POISSON_LIMIT_MESSAGE,
        +1: "the counts are too heavy-tailed for this family: try family='nb2' or family='genpois'",
    }

    def prepare(self) -> None:
        self.set_parameters(self.c - self.d, self.d)

    def density(self, y: Floats, keys: Keys) -> Jet:
        log_growth, inverse = np.log1p(y / self.size), 1 / (self.size + y)
        fraction = y * inverse
        value, score, size_derivative = self.compute_deviance_terms(y, log_growth)
        remainder = compute_lgamma_increment(self.log_size, log_growth, fraction, get_max_order(keys))
        jet: Jet = {"": value + remainder[0]}
        if get_max_order(keys) > 0:
            jet["d"] = -size_derivative - remainder[1]
            jet["c"] = score - jet["d"]
        if get_max_order(keys) > 1:
            common, harmonic = size_derivative + remainder[2], fraction * self.size
            jet["cc"] = common + score - harmonic
            if "cd" in keys:
                jet["cd"] = -common - fraction * score
            if "dd" in keys:
                jet["dd"] = common + score * score * inverse
        if get_max_order(keys) > 2:
            common = size_derivative + remainder[3]
            jet["ccc"] = common + score - harmonic * (1 + fraction)
            if "ccd" in keys:
                jet["ccd"] = fraction * (self.size_p - fraction * score) - common
        return jet

    def hazard(self, keys: Keys) -> Jet:
        jet = dict.fromkeys(("", "c", "cc", "ccc"), self.minus_log_zero)
        if "d" in keys:
            size_derivative = self.compute_hazard_size_derivative()
            jet |= dict.fromkeys(("d", "cd", "ccd"), -size_derivative)
            jet["dd"] = size_derivative - self.size_p * self.p
        return jet

    @classmethod
    def start(cls, y: Floats, trials: Floats) -> tuple[float, ...]:
        mean, ratio = compute_mean_and_dispersion_index(y)
        return np.log(mean), np.log(max(ratio - 1, 0.2))
