"""The base class of the negative binomial parents, in terms of the size k and the odds mean / k."""

import numpy as np
from scipy import special

from hurdlemix.arrays import Floats
from hurdlemix.distributions.families.base import CountFamilyWithTails, sample_poisson, sample_remaining_fraction
from hurdlemix.distributions.numerics.elementary import compute_log1p
from hurdlemix.distributions.numerics.special import compute_weighted_log1pmx


class NegativeBinomialFamily(CountFamilyWithTails):
    """f(y) is proportional to Gamma(k + y) p^y / y!, with p = odds / (1 + odds) and q = 1 - p."""

    def set_parameters(self, log_size: Floats, log_odds: Floats) -> None:
        self.log_size, self.size, self.odds = log_size, np.exp(log_size), np.exp(log_odds)
        total = 1 + self.odds
        self.minus_log_q, self.q = compute_log1p(self.odds, total), 1 / total
        self.p = self.odds * self.q
        self.minus_log_zero = self.size * self.minus_log_q
        self.size_p = self.size * self.p

    def compute_deviance_terms(self, y: Floats, log_growth: Floats) -> tuple[Floats, Floats, Floats]:
        """Return log f(y) minus its value at mean y, and its derivatives in log mean and in log k.

        `log_growth` is log(1 + y / k).
        """
        score = y * self.q - self.size_p
        log_ratio = log_growth - self.minus_log_q
        size_derivative = compute_weighted_log1pmx(self.size, self.size * log_ratio, score)
        log_ratio += self.c
        log_ratio -= np.log(np.maximum(y, 1.0))
        log_ratio *= y
        value = compute_weighted_log1pmx(y, log_ratio, -score)
        value += size_derivative
        return value, score, size_derivative

    def compute_hazard_size_derivative(self) -> Floats:
        """Return the derivative of -log f(0) in log k, at a fixed mean."""
        return compute_weighted_log1pmx(self.size, self.minus_log_zero, self.size_p, sign=-1)

    def variance(self) -> Floats:
        return self.size * self.odds * (1 + self.odds)

    def compute_next_mass(self, mass: Floats, y: int) -> Floats:
        return mass * (self.size_p + (y - 1) * self.p) / y

    def cdf(self, y: Floats) -> Floats:
        return self._compute_tail(y, special.betainc, special.betaincc)

    def survival(self, y: Floats) -> Floats:
        return self._compute_tail(y, special.betaincc, special.betainc)

    def _compute_tail(self, y: Floats, in_q: np.ufunc, in_p: np.ufunc) -> Floats:
        """Return an incomplete beta function, given the smaller of p and q because the larger has been rounded."""
        y, size, p, q = np.broadcast_arrays(y, self.size, self.p, self.q)
        tail, low = np.empty(y.shape), p < 1e-3
        tail[low] = in_p(y[low] + 1, size[low], p[low])
        tail[~low] = in_q(size[~low], y[~low] + 1, q[~low])
        return tail

    def sample(self, rng: np.random.Generator) -> Floats:
        return self._sample_with_size(rng, self.size)

    def sample_positive(self, rng: np.random.Generator) -> Floats:
        # The count is a Poisson number of log-series jumps: draw the first jump, then the rest of the process.
        decay = (1 - rng.random(self.c.shape)) * self.minus_log_q
        first = 1 + np.floor(rng.standard_exponential(self.c.shape) / np.log1p(1 / np.expm1(decay)))
        return first + self._sample_with_size(rng, self.size * sample_remaining_fraction(rng, self.minus_log_zero))

    def _sample_with_size(self, rng: np.random.Generator, size: Floats) -> Floats:
        return sample_poisson(rng, rng.standard_gamma(size, self.c.shape) * self.odds)
