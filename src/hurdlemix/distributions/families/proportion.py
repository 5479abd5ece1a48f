"""Base classes of the parents with a logit mean."""

import numpy as np

from hurdlemix.arrays import Flags, Floats
from hurdlemix.distributions.families.base import CountFamily, Family, ResponseCheck
from hurdlemix.distributions.links import LINKS
from hurdlemix.distributions.numerics.jets import Jet, Keys, Predictors
from hurdlemix.distributions.numerics.special import compute_saturated_poisson


class ProportionFamily(Family):
    """A parent built on p = expit(c) and q = 1 - p and, if it has a dispersion, on the beta shapes a and b."""

    mean_link = "logit"

    def prepare(self) -> None:
        odds = np.exp(self.c)
        self.q = 1 / (1 + odds)
        self.p = odds * self.q
        self.log_p, self.log_q = -np.log1p(1 / odds), -np.log1p(odds)
        if "dispersion" in self.auxiliary_parts:
            self.precision = np.exp(self.d)
            self.a, self.b = self.precision * self.p, self.precision * self.q

    @classmethod
    def mean_at(cls, eta: Predictors, trials: Floats) -> Floats:
        fraction = LINKS["logit"].compute_probability(eta["c"])
        return trials * fraction if cls.needs_trials else fraction

    def apply_shape_chain_rule(self, first: list[Floats], second: list[Floats], keys: Keys) -> Jet:
        """Return the derivatives that involve c of A(a) + B(b), for the beta shapes a = p e^d and b = q e^d.

        `first` and `second` list the derivatives of A in log a and of B in log b, from the first up.
        """
        p, q, jet = self.p, self.q, {}
        if "c" in keys:
            jet["c"] = q * first[0] - p * second[0]
        if "cc" in keys or "cd" in keys:
            left, right, product = q * first[1], p * second[1], p * q
            curvature = product * (first[0] + second[0])
            jet["cc"], jet["cd"] = q * left + p * right - curvature, left - right
        if "ccc" in keys or "ccd" in keys:
            left, right = q * q * first[2], p * p * second[2]
            jet["ccc"] = q * left - p * right - 3 * product * jet["cd"] - (q - p) * curvature
            jet["ccd"] = left + right - product * (first[1] + second[1])
        return jet


class TrialsFamily(ProportionFamily, CountFamily):
    """A count of successes in a known number of trials."""

    needs_trials = True

    @classmethod
    def constant(cls, y: Floats, eta: Predictors, keys: Keys, trials: Floats) -> Jet:
        return {
            "": compute_saturated_poisson(y) + compute_saturated_poisson(trials - y) - compute_saturated_poisson(trials)
        }

    @classmethod
    def rules(cls, y: Floats, trials: Floats) -> list[ResponseCheck]:
        has_invalid_trials: Flags = ~np.isfinite(trials) | (trials < 1) | (trials != np.floor(trials))
        return [
            (
                y != np.floor(y),
                "is not a whole number: give the number of successes, or use family='beta' for proportions",
            ),
            (has_invalid_trials, "has trials that are not a whole number of at least 1: correct or remove the row"),
            (y > trials, "is more than its number of trials: check the `trials` column"),
        ]

    @classmethod
    def start(cls, y: Floats, trials: Floats) -> tuple[float, float]:
        fraction = (y.sum() + 0.5) / (trials.sum() + 1)
        ratio = np.mean((y - fraction * trials) ** 2 / (trials * fraction * (1 - fraction)))
        correlation = np.clip((ratio - 1) / max(trials.mean() - 1, 1), 0.1 / trials.mean(), 0.5)
        return np.log(fraction / (1 - fraction)), np.log(1 / correlation - 1)
