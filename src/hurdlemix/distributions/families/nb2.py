"""The NB2 parent: variance = mean + mean^2 / e^d. The geometric parent is its case d = 0."""

from typing import ClassVar

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.distributions.families.base import POISSON_LIMIT_MESSAGE, compute_mean_and_dispersion_index
from hurdlemix.distributions.families.negative_binomial import NegativeBinomialFamily
from hurdlemix.distributions.numerics.jets import Jet, Keys, Predictors, get_max_order, make_dispersion_jet
from hurdlemix.distributions.numerics.special import compute_lgamma_increment, compute_saturated_poisson


class NB2Family(NegativeBinomialFamily):
    name = "nb2"
    title = "negative binomial"
    dispersion_meaning = "variance = mean + mean^2 / exp(d)"
    dispersion_limits: ClassVar = {
        +1: POISSON_LIMIT_MESSAGE,
        -1: "the counts are so heavy-tailed that the size and the mean go to 0 together (the log-series limit): "
        "slopes and predictions hold, and family='genpois' or family='nb1' may give a finite intercept",
    }

    def prepare(self) -> None:
        self.set_parameters(self.d, self.c - self.d)

    def density(self, y: Floats, keys: Keys) -> Jet:
        value, score, size_derivative = self.compute_deviance_terms(y, np.log1p(y / self.size))
        jet = {"": value, "c": score, "d": size_derivative}
        if "cc" in keys:
            jet["cc"] = self.p * self.q
            jet["cc"] *= -self.size - y
        if "cd" in keys:
            jet["cd"] = score * self.p
        if "dd" in keys:
            jet["dd"] = score * score
            jet["dd"] *= 1 / (self.size + y)
            jet["dd"] += size_derivative
        if "ccc" in keys:
            jet["ccc"] = jet["cc"] * (self.q - self.p)
        if "ccd" in keys:
            jet["ccd"] = jet["cc"] * self.p + jet["cd"] * self.q
        return jet

    def hazard(self, keys: Keys) -> Jet:
        jet = {"": self.minus_log_zero, "c": self.size_p}
        if "cc" in keys:
            jet["cc"] = self.size_p * self.q
        if "d" in keys:
            jet["d"] = self.compute_hazard_size_derivative()
        if "cd" in keys or "dd" in keys:
            jet["cd"] = self.size_p * self.p
        if "dd" in keys:
            jet["dd"] = jet["d"] - jet["cd"]
        if "ccc" in keys:
            jet["ccc"] = jet["cc"] * (self.q - self.p)
        if "ccd" in keys:
            jet["ccd"] = 2 * jet["cd"] * self.q
        return jet

    @classmethod
    def constant(cls, y: Floats, eta: Predictors, keys: Keys, trials: Floats) -> Jet:
        d = eta.get("d", 0.0)
        size = np.exp(d)
        terms = compute_lgamma_increment(d, np.log1p(y / size), y / (size + y), get_max_order(keys))
        if "" not in keys:
            return dict(zip(("d", "dd"), terms[1:], strict=False))
        return make_dispersion_jet(terms, plus=compute_saturated_poisson(y))

    @classmethod
    def start(cls, y: Floats, trials: Floats) -> tuple[float, ...]:
        mean, ratio = compute_mean_and_dispersion_index(y)
        return np.log(mean), np.log(min(max(mean / max(ratio - 1, 0.1), 0.5), 20))


class GeometricFamily(NB2Family):
    name = "geometric"
    title = "geometric"
    auxiliary_parts = ()
    dispersion_limits: ClassVar = {}
