"""Responses paired with draws of their linear predictors, and the residuals and scores computed from them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.diagnostics.posterior_sampler import PosteriorSampler
from hurdlemix.distributions import Distribution
from hurdlemix.inference.effects import list_reported_kinds
from hurdlemix.likelihood.row_loglik import iterate_term_rows

Predictors = Mapping[str, Any]

_MAX_EXTRAPOLATION = 2.0  # of a simulated count predictor, past the maximum among the positive rows


def allows_zeros(distribution: Distribution) -> bool:
    """Return whether a response can be zero."""
    return "occurrence" in list_reported_kinds(distribution)


def _compute_row_scores(distribution: Distribution, y: Floats, eta: Predictors, trials: Any) -> dict[str, Floats]:
    """Return, by predictor key, the derivative of each row's log-likelihood: (row_count,)."""
    scores: dict[str, Floats] = {key: np.zeros(len(y)) for key in eta}
    for rows in iterate_term_rows(distribution, y, trials):
        term, keys = rows.term, rows.term.auxiliary_keys
        jet = rows.compute_jet(eta, ("", *term.predictor_keys))
        for key in term.predictor_keys:
            scores[key][rows.indices] += jet[key]
        if keys and (constant := term.compute_constant(rows.y, rows.select_predictors(eta), ("", *keys), rows.trials)):
            for key in constant.keys() & set(keys):
                scores[key][rows.indices] += constant[key]
    return scores


@dataclass(frozen=True)
class Responses:
    """Responses and linear predictors for several draws of the random effects.

    Attributes:
        y: (draw_count, row_count). Every method returns this shape.
        eta: By predictor key; each value broadcasts to the shape of `y`.
        trials: (row_count,), or `None`.
    """

    distribution: Distribution
    y: Floats
    eta: Predictors
    trials: Floats | None

    @classmethod
    def from_data(cls, sampler: PosteriorSampler, draws: Floats) -> "Responses":
        """Return the observed responses at each of `draws` (draw_count, effect_count)."""
        y = np.broadcast_to(sampler.y, (len(draws), len(sampler.y)))
        return cls(sampler.distribution, y, sampler.compute_predictors(draws), sampler.design.rows.trials)

    @classmethod
    def from_simulation(cls, sampler: PosteriorSampler, draws: Floats, rng: np.random.Generator) -> "Responses":
        """Return new responses, simulated at each of `draws`."""
        distribution, eta, trials = sampler.distribution, sampler.compute_predictors(draws), sampler.design.rows.trials
        if distribution.zeros == "hurdle":  # the likelihood does not constrain the count predictor of a zero row
            fixed = sampler.fixed_predictors["c"]
            eta["c"] -= np.maximum(fixed - fixed[sampler.y > 0].max() - _MAX_EXTRAPOLATION, 0)
        return cls(distribution, distribution.sample(rng, eta, trials), eta, trials)

    @cached_property
    def scores(self) -> dict[str, Floats]:
        """By predictor key, the derivative of each row's log-likelihood."""
        y, eta, trials = self._select_flat(slice(None))
        scores = _compute_row_scores(self.distribution, y, eta, trials)
        return {key: values.reshape(self.y.shape) for key, values in scores.items()}

    @cached_property
    def positive_probability(self) -> Floats:
        """P(Y > 0)."""
        return np.broadcast_to(self.distribution.compute_expectation("occurrence", self.eta, self.trials), self.y.shape)

    @cached_property
    def mean(self) -> Floats:
        """E[Y]."""
        return np.broadcast_to(self.distribution.compute_expectation("mean", self.eta, self.trials), self.y.shape)

    @cached_property
    def cdf_interval(self) -> tuple[Floats, Floats]:
        """P(Y < y | Y > 0) and P(Y <= y | Y > 0), or 0 and 1 where y = 0."""
        positive_indices = np.flatnonzero(self.y > 0)
        y, eta, trials = self._select_flat(positive_indices)
        lower, upper = np.zeros(self.y.shape), np.ones(self.y.shape)
        cdf = self.distribution.positive_cdf(y, eta, trials)
        upper.flat[positive_indices] = cdf
        if (is_atom := self.distribution.family.is_atom(y)).any():
            cdf = np.where(is_atom, np.maximum(cdf - np.exp(self.distribution.positive_logpmf(y, eta, trials)), 0), cdf)
        lower.flat[positive_indices] = cdf
        return lower, upper

    def compute_cosine_component(self, order: int) -> Floats:
        """Return E[cos(order * pi * u)] for u uniform on `cdf_interval`: a component of Neyman's smooth test."""
        positive_mask = self.y > 0
        lower, upper = (limit[positive_mask] for limit in self.cdf_interval)
        result = np.zeros(self.y.shape)
        result[positive_mask] = np.cos(order * np.pi / 2 * (lower + upper)) * np.sinc(order / 2 * (upper - lower))
        return result

    def compute_exceedance_residual(self, level: float) -> Floats:
        """Return the fraction of `cdf_interval` above `level`, minus its expectation `1 - level`."""
        lower, upper = self.cdf_interval
        fraction = np.where(lower >= level, 1.0, np.maximum(upper - level, 0) / np.maximum(upper - lower, 1e-300))
        return fraction - (1 - level)

    def compute_residual(self, part: str) -> Floats:
        """Return a bounded residual that increases with the occurrence indicator, or with a positive response."""
        return (self.y > 0) - self.positive_probability if part == "occurrence" else -self.compute_cosine_component(1)

    def _select_flat(self, flat_indices: Any) -> tuple[Floats, dict[str, Any], Any]:
        def select_elements(array: Any) -> Any:
            return np.broadcast_to(array, self.y.shape).ravel()[flat_indices] if np.ndim(array) else array

        eta = {key: select_elements(array) for key, array in self.eta.items()}
        return select_elements(self.y), eta, select_elements(self.trials)
