"""The one-inflated beta parent: 1 with probability expit(s), else beta. With a hurdle it is the zero-one beta."""

import numpy as np

from hurdlemix.arrays import Flags, Floats, Ints
from hurdlemix.distributions.families.base import ResponseCheck
from hurdlemix.distributions.families.beta import BetaFamily
from hurdlemix.distributions.links import LINKS
from hurdlemix.distributions.numerics.jets import Jet, Keys, Predictors, select_keys

_LOGIT = LINKS["logit"]


class ZoibFamily(BetaFamily):
    name = "zoib"
    title = "one-inflated beta"
    auxiliary_parts = ("dispersion", "shape")
    shape_meaning = "the log odds that a positive value is 1"

    def density(self, y: Floats, keys: Keys) -> Jet:
        jet = super().density(_replace_ones(y), select_keys(keys, "cd"))
        return {key: term * (y < 1) for key, term in jet.items()}

    @classmethod
    def constant(cls, y: Floats, eta: Predictors, keys: Keys, trials: Floats) -> Jet:
        beta = super().constant(_replace_ones(y), eta, select_keys(keys, "d"), trials)
        jet = {key: term * (y < 1) for key, term in beta.items()}
        bernoulli = _LOGIT.compute_jet(np.atleast_1d(y == 1), eta["s"], ("", "o", "oo"))
        shape = np.broadcast_shapes(np.shape(y), np.shape(eta["s"]))
        for key, term in bernoulli.items():
            jet[key.replace("o", "s")] = jet.get(key, 0.0) + term.reshape(shape)
        return jet

    @classmethod
    def mean_at(cls, eta: Predictors, trials: Floats) -> Floats:
        beta_mean = super().mean_at(eta, trials)
        return _LOGIT.compute_probability(eta["s"]) + _LOGIT.compute_probability(-eta["s"]) * beta_mean

    def variance(self) -> Floats:
        return _LOGIT.compute_probability(-self.s) * (
            super().variance() + _LOGIT.compute_probability(self.s) * self.q**2
        )

    def compute_local_variance(self) -> Floats:
        return _LOGIT.compute_probability(-self.s) ** 2 * super().variance()

    def cdf(self, y: Floats) -> Floats:
        return np.where(y < 1, _LOGIT.compute_probability(-self.s) * super().cdf(y), 1.0)

    def sample(self, rng: np.random.Generator) -> Floats:
        return np.where(rng.random(self.c.shape) < _LOGIT.compute_probability(self.s), 1.0, super().sample(rng))

    @classmethod
    def start(cls, y: Floats, trials: Floats) -> tuple[float, ...]:
        interior = y[y < 1]
        log_odds = np.log((len(y) - len(interior) + 0.5) / (len(interior) + 0.5))
        return *(super().start(interior, trials) if len(interior) else (0.0, 0.0)), log_odds

    @classmethod
    def rules(cls, y: Floats, trials: Floats) -> list[ResponseCheck]:
        return [(y > 1, "is above 1, the maximum for family='zoib': divide percentages by 100")]

    @classmethod
    def is_in_support(cls, y: Floats, trials: Floats) -> Flags:
        return (y > 0) & (y <= 1)

    @classmethod
    def is_atom(cls, y: Floats) -> Flags:
        return np.equal(y, 1)

    @classmethod
    def select_informative_rows(cls, part: str, y: Floats) -> Flags | None:
        return None if part == "shape" else y < 1

    @classmethod
    def get_shape_recession_signs(cls, y: Floats) -> Ints | None:
        return np.where(y == 1, 1, -1).astype(np.int8)

    @classmethod
    def describe_shape_separation(cls, y: Floats) -> tuple[str, str]:
        remedy = "Merge that level with another, or drop the term from shape=."
        if y.max() < 1:
            return "all below 1", f"{remedy} With no ones at all, use family='beta'."
        return "all 1" if y.min() == 1 else "split exactly into ones and smaller values", remedy

    @classmethod
    def select_degenerate_rows(cls, eta: Predictors) -> Flags | None:
        return np.equal(eta["s"], np.inf)


def _replace_ones(y: Floats) -> Floats:
    """Return `y` with an arbitrary interior value for each 1, whose beta terms are then multiplied by 0."""
    return np.where(y < 1, y, 0.5)
