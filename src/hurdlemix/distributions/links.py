"""Links of the occurrence part: from the predictor o to a probability q."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from scipy import special

from hurdlemix.arrays import Flags, Floats
from hurdlemix.distributions.numerics.elementary import compute_log1p
from hurdlemix.distributions.numerics.jets import Jet, Keys, compute_log1mexp_jet
from hurdlemix.distributions.numerics.special import compute_log1mexp

_NORMAL_DENSITY_AT_ZERO = (2 * np.pi) ** -0.5


class ZeroMixture(NamedTuple):
    """The two sources of a zero in a zero-inflated model. Arrays broadcast o with the parent's predictors.

    Attributes:
        jet: log(1 - q + q f(0)), and the posterior means of the sources' log-probabilities' derivatives in o.
        structural_weight: The posterior probability of a structural zero.
        sampling_weight: Its complement.
        log_odds: The derivatives of log((1 - q) / q) in o.
    """

    jet: Jet
    structural_weight: Floats
    sampling_weight: Floats
    log_odds: Jet


@dataclass(frozen=True)
class Link:
    """A link whose inverse is a symmetric distribution function, unless a subclass says otherwise."""

    name: ClassVar[str]
    extra_cost: ClassVar[int] = 0  # per point beyond the logit's, in derivative evaluations
    predictor_bounds: ClassVar[tuple[float, float]] = (-100.0, 100.0)  # the log-likelihood is extrapolated linearly
    scales_positive_mean: ClassVar[bool] = False  # whether the positive values depend on o too

    def __call__(self, q: Floats) -> Floats:
        """Return the predictor that gives probability `q`."""
        raise NotImplementedError

    def compute_probability(self, o: Floats) -> Floats:
        """Return the probability q."""
        raise NotImplementedError

    def compute_log_probability(self, o: Floats) -> Floats:
        """Return log q, for any o including the infinite."""
        raise NotImplementedError

    def compute_mean_scale(self, o: Floats) -> Floats:
        """Return the factor by which o scales the positive values."""
        return np.ones_like(o)

    def compute_log_complement(self, o: Floats) -> Floats:
        """Return log(1 - q), for any o including the infinite."""
        return self.compute_log_probability(-o)

    def compute_jet(self, is_positive: Flags, o: Floats, keys: Keys) -> Jet:
        """Return the jet of log q where `is_positive`, and of log(1 - q) elsewhere."""
        raise NotImplementedError

    def compute_zero_mixture(self, o: Floats, hazard: Floats, keys: Keys) -> ZeroMixture:
        """Return the mixture of structural zeros and those of a parent with f(0) = exp(-hazard)."""
        outcomes = self.compute_jet(np.array([False, True]).reshape(2, *[1] * o.ndim), o, keys)
        structural, at_risk = ({key: outcomes[key][index] for key in keys} for index in (0, 1))
        sampling = at_risk[""] - hazard
        odds = np.exp(structural[""] - sampling)  # may be 0 or infinite
        structural_weight, sampling_weight = 1 / (1 + 1 / odds), 1 / (1 + odds)
        jet = {"": np.maximum(structural[""], sampling) - np.log(np.maximum(structural_weight, sampling_weight))}
        jet |= {key: structural_weight * structural[key] + sampling_weight * at_risk[key] for key in keys if key}
        log_odds = {key: structural[key] - at_risk[key] for key in keys if key}
        return ZeroMixture(jet, structural_weight, sampling_weight, log_odds)


class Logit(Link):
    name = "logit"

    def __call__(self, q: Floats) -> Floats:
        return special.logit(q)

    def compute_probability(self, o: Floats) -> Floats:
        with np.errstate(over="ignore"):
            return 1 / (1 + np.exp(-o))

    def compute_log_probability(self, o: Floats) -> Floats:
        return np.minimum(o, 0) - np.log1p(np.exp(-np.abs(o)))

    def compute_jet(self, is_positive: Flags, o: Floats, keys: Keys) -> Jet:
        negative_sign = 1.0 - 2.0 * is_positive
        odds = negative_sign * o
        np.exp(odds, out=odds)
        total = 1 + odds
        value = compute_log1p(odds, total)
        jet = {"": np.negative(value, out=value)}
        if "o" in keys:
            negative_probability = np.divide(-1, total, out=total)
            negative_complement = np.multiply(odds, negative_probability, out=odds)
            jet["o"] = negative_complement * negative_sign
            if "oo" in keys:
                skew = (negative_complement - negative_probability) * negative_sign if "ooo" in keys else None
                negative_complement *= negative_probability
                jet["oo"] = np.negative(negative_complement, out=negative_complement)
                if skew is not None:
                    jet["ooo"] = jet["oo"] * skew
        return jet

    def compute_zero_mixture(self, o: Floats, hazard: Floats, keys: Keys) -> ZeroMixture:
        # The bounds on o keep the odds positive and finite, so no logarithm is needed until the last step.
        odds, zero_probability = np.exp(-o), np.exp(-hazard)
        probability, total = 1 / (1 + odds), odds + zero_probability
        jet = {"": np.log(total * probability)}
        inverse = np.reciprocal(total, out=total)
        structural_weight, sampling_weight = odds * inverse, zero_probability * inverse
        if "o" in keys:
            jet["o"] = structural_weight * probability
            jet["o"] *= np.expm1(-hazard)
        if "oo" in keys:
            jet["oo"] = np.multiply(odds * probability, -probability, out=inverse)
        if "ooo" in keys:
            jet["ooo"] = jet["oo"] * ((odds - 1) * probability)
        return ZeroMixture(jet, structural_weight, sampling_weight, {"o": -np.ones(())})


class Probit(Link):
    name = "probit"
    extra_cost = 5

    def __call__(self, q: Floats) -> Floats:
        return special.ndtri(q)

    def compute_probability(self, o: Floats) -> Floats:
        return special.ndtr(o)

    def compute_log_probability(self, o: Floats) -> Floats:
        return special.log_ndtr(o)

    def compute_jet(self, is_positive: Flags, o: Floats, keys: Keys) -> Jet:
        sign = 2.0 * is_positive - 1.0
        z = sign * o
        # One scaled error function gives both tails and the Mills ratio.
        exponent = -0.5 * o * o
        scaled, kernel = 0.5 * special.erfcx(np.abs(o) * 0.5**0.5), np.exp(np.maximum(exponent, -700))
        tail, is_lower_tail = scaled * kernel, z < 0
        jet = {"": _select_finite(np.log1p(-tail), is_lower_tail, np.log(scaled) + exponent)}
        if "o" in keys:
            mills = _select_finite(
                _NORMAL_DENSITY_AT_ZERO * kernel / (1 - tail), is_lower_tail, _NORMAL_DENSITY_AT_ZERO / scaled
            )
            jet["o"] = sign * mills
            if "oo" in keys:
                jet["oo"] = -mills * (z + mills)
            if "ooo" in keys:
                jet["ooo"] = -sign * (jet["oo"] * (z + 2 * mills) + mills)
        return jet


class Cauchit(Link):
    name = "cauchit"
    extra_cost = 2
    predictor_bounds = (-1e100, 1e100)

    def __call__(self, q: Floats) -> Floats:
        return np.tan(np.pi * (q - 0.5))

    def compute_probability(self, o: Floats) -> Floats:
        return np.arctan2(1.0, -o) / np.pi

    def compute_log_probability(self, o: Floats) -> Floats:
        tail = self.compute_probability(-np.abs(o))
        return np.where(o < 0, np.log(tail), np.log1p(-tail))

    def compute_jet(self, is_positive: Flags, o: Floats, keys: Keys) -> Jet:
        sign = 2.0 * is_positive - 1.0
        tail, is_lower_tail = self.compute_probability(-np.abs(o)), sign * o < 0
        jet = {"": _select_finite(np.log1p(-tail), is_lower_tail, np.log(tail))}
        if "o" in keys:
            kernel = 1 / (1 + o * o)
            slope = jet["o"] = sign / np.pi * kernel / _select_finite(tail, ~is_lower_tail, 1 - tail)
            if "oo" in keys:
                decay = 2 * o * kernel
                jet["oo"] = -slope * (slope + decay)
            if "ooo" in keys:
                jet["ooo"] = -jet["oo"] * (2 * slope + decay) - slope * (2 * kernel - decay * decay)
        return jet


class Cloglog(Link):
    name = "cloglog"

    def __call__(self, q: Floats) -> Floats:
        return np.log(-np.log1p(-q))

    def compute_probability(self, o: Floats) -> Floats:
        with np.errstate(over="ignore"):
            return -np.expm1(-np.exp(o))

    def compute_log_probability(self, o: Floats) -> Floats:
        return np.where(o < -40, o, compute_log1mexp(np.exp(o)))

    def compute_log_complement(self, o: Floats) -> Floats:
        return -np.exp(o)

    def compute_jet(self, is_positive: Flags, o: Floats, keys: Keys) -> Jet:
        rate = np.exp(o)
        zero_term = rate * (is_positive - 1.0)
        return {
            key: term * is_positive + zero_term
            for key, term in compute_log1mexp_jet(dict.fromkeys(keys, rate), keys).items()
        }


class PoissonLink(Cloglog):
    """Thorson's (2018) Poisson link: a density n = exp(o) gives q = 1 - exp(-n), and scales amounts by n / q."""

    name = "poisson"
    scales_positive_mean = True

    def compute_mean_scale(self, o: Floats) -> Floats:
        rate = np.exp(np.maximum(o, self.predictor_bounds[0]))
        return rate / -np.expm1(-rate)

    def compute_log_scale(self, o: Floats, keys: Keys) -> Jet:
        """Return the jet of log(n / q), the log mean of a zero-truncated Poisson with rate n."""
        o = np.maximum(o, self.predictor_bounds[0])  # beyond its bounds, the result is 0 or o to rounding error
        rate = np.exp(np.minimum(o, self.predictor_bounds[1]))
        jet = compute_log1mexp_jet(dict.fromkeys(keys, rate), keys, sign=-1)
        return jet | {key: jet[key] + shift for key, shift in (("", o), ("o", 1)) if key in keys}


def _select_finite(small: Floats, where: Flags, large: Floats) -> Floats:
    """Return `np.where(where, large, small)` for finite values, without its branch mispredictions."""
    return small + where * (large - small)


LINKS: dict[str, Link] = {link.name: link for link in (Logit(), Probit(), Cloglog(), Cauchit(), PoissonLink())}
