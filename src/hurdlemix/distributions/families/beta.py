"""The beta parent, for proportions between 0 and 1: shapes a = p e^d and b = q e^d."""

from typing import ClassVar

import numpy as np
from scipy import special

from hurdlemix.arrays import Flags, Floats
from hurdlemix.distributions.families.base import MIN_AMOUNT, ZERO_VARIANCE_MESSAGE, ResponseCheck
from hurdlemix.distributions.families.proportion import ProportionFamily
from hurdlemix.distributions.numerics.jets import Jet, Keys, Predictors, get_max_order, make_dispersion_jet
from hurdlemix.distributions.numerics.special import compute_reduced_lgamma, compute_weighted_log1pmx


class BetaFamily(ProportionFamily):
    name = "beta"
    title = "beta"
    max_value = 1.0
    dispersion_meaning = "precision = exp(d)"
    dispersion_limits: ClassVar = {
        +1: ZERO_VARIANCE_MESSAGE,
        -1: "the positive proportions are all but 0 or 1: model them as a yes/no outcome",
    }

    def density(self, y: Floats, keys: Keys) -> Jet:
        score = y * self.b - (1 - y) * self.a
        sides = (self.log_p, self.a, np.log(y), score), (self.log_q, self.b, np.log1p(-y), -score)
        dispersion_keys = [(rank, key) for rank, key in enumerate(("", "d", "dd")) if key in keys]
        jet: Jet = {}
        slopes = []
        for log_proportion, shape, log_y, deviation in sides:
            log_ratio = compute_weighted_log1pmx(shape, shape * (log_y - log_proportion), deviation)
            terms = [log_ratio - term for term in compute_reduced_lgamma(self.d + log_proportion, get_max_order(keys))]
            jet = {key: jet[key] + terms[rank] if jet else terms[rank] for rank, key in dispersion_keys}
            slopes.append(
                [term + (deviation - rank * shape if rank else deviation) for rank, term in enumerate(terms[1:])]
            )
        return jet | self.apply_shape_chain_rule(slopes[0], slopes[1], keys)

    @classmethod
    def constant(cls, y: Floats, eta: Predictors, keys: Keys, trials: Floats) -> Jet:
        return make_dispersion_jet(
            compute_reduced_lgamma(eta["d"], get_max_order(keys)), plus=-np.log(y) - np.log1p(-y)
        )

    def variance(self) -> Floats:
        return self.p * self.q / (self.precision + 1)

    def cdf(self, y: Floats) -> Floats:
        return special.betainc(self.a, self.b, y)

    def sample(self, rng: np.random.Generator) -> Floats:
        return np.clip(rng.beta(self.a, self.b), MIN_AMOUNT, np.nextafter(1, 0))

    @classmethod
    def start(cls, y: Floats, trials: Floats) -> tuple[float, ...]:
        mean = np.clip(y.mean(), 1e-30, 1 - 1e-12)
        return special.logit(mean), np.log(np.clip(mean * (1 - mean) / y.var() - 1, 0.1, 1e12))

    @classmethod
    def rules(cls, y: Floats, trials: Floats) -> list[ResponseCheck]:
        advice = "divide percentages by 100, or use family='betabinomial' for counts out of a total"
        return [
            (y > 1, f"is not below 1, as family='beta' needs: {advice}"),
            (y == 1, "is not below 1, as family='beta' needs: use family='zoib' for proportions with ones"),
        ]

    @classmethod
    def is_in_support(cls, y: Floats, trials: Floats) -> Flags:
        return (y > 0) & (y < 1)
