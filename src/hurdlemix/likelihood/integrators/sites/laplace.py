"""Laplace's approximation: each site is the Taylor expansion of its term at the posterior mode."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.likelihood.derivative_keys import list_derivative_keys, make_derivative_key
from hurdlemix.likelihood.gaussian.prior import PredictorPrior
from hurdlemix.likelihood.gaussian.row_terms import RowTerm
from hurdlemix.likelihood.gaussian.sites import Approximation, Site, condition_on_sites
from hurdlemix.likelihood.gaussian.sparse_posterior import IndefiniteError
from hurdlemix.likelihood.integrators.sites.base import FixedPoint, SiteIntegrator, SiteTolerance
from hurdlemix.runtime.threads import raise_if_cancelled

_MAX_ITERATIONS, _MAX_HALVINGS = 100, 30
_MAX_STEP = 10.0  # of any predictor; a longer Newton step comes from a region with no curvature
_MODE_TOLERANCE = 1e-7  # of the square root of Newton's decrement
_ROUNDING_DECREMENT = 1e-9  # a smaller decrement that no longer falls is rounding error


@dataclass(frozen=True)
class _Iterate:
    """Predictors `prior.mean + C @ scores`, with the log joint density and the Taylor expansions there."""

    predictors: Floats
    scores: Floats
    log_joint: float
    row_scores: Floats
    sites: list[Site]


class ModeSearch:
    """Newton's method with step halving on the log joint density of the rows and the latents."""

    def __init__(self, prior: PredictorPrior, terms: Sequence[RowTerm], fixed_predictors: list[dict[str, Any]]) -> None:
        self.prior, self.terms, self.fixed_predictors = prior, terms, fixed_predictors
        self.factorization_count = 0

    def find_mode(self, start: Sequence[Site] | None, tolerance: float, is_exact: bool) -> tuple[Approximation, float]:
        """Return the approximation at the mode, and the log joint density there.

        Args:
            start: Sites whose posterior mean is the first iterate, if it is usable.
            tolerance: Of the square root of Newton's decrement.
            is_exact: Whether the result must have the exact Hessian; otherwise it may be made positive definite.

        Raises:
            ArithmeticError: If the search fails.
        """
        iterate = None
        with suppress(IndefiniteError):
            if start:
                warm = self._condition_on_sites(start)
                iterate = self._evaluate_iterate(warm.mean, warm.means.scores[:, 0])
        cold = self._evaluate_iterate(self.prior.mean, np.zeros(self.prior.mean.shape))
        iterate, previous = iterate if iterate and iterate.log_joint > cold.log_joint else cold, np.inf
        for _ in range(_MAX_ITERATIONS):
            raise_if_cancelled()
            try:
                approximation, is_usable = self._condition_on_sites(iterate.sites), True
            except IndefiniteError:
                pairs = zip(self.terms, iterate.sites, strict=True)
                sites = [site.make_concave(term.select_vector(iterate.predictors)) for term, site in pairs]
                approximation, is_usable = self._condition_on_sites(sites), not is_exact
            decrement = float(np.vdot(iterate.row_scores - iterate.scores, approximation.mean - iterate.predictors))
            if is_usable and (decrement < tolerance**2 or previous / 2 < decrement < _ROUNDING_DECREMENT):
                return approximation, iterate.log_joint + decrement / 2
            iterate, previous = self._search_line(iterate, approximation), decrement
        raise ArithmeticError("the posterior mode was not found")

    def _condition_on_sites(self, sites: Sequence[Site]) -> Approximation:
        self.factorization_count += 1
        return condition_on_sites(self.prior, self.terms, sites)

    def _search_line(self, iterate: _Iterate, target: Approximation) -> _Iterate:
        step, score_step = target.mean - iterate.predictors, target.means.scores[:, 0] - iterate.scores
        fraction = _MAX_STEP / max(np.abs(step).max(), _MAX_STEP)
        for _ in range(_MAX_HALVINGS):
            trial = self._evaluate_iterate(iterate.predictors + fraction * step, iterate.scores + fraction * score_step)
            if trial.log_joint > iterate.log_joint - 1e-10 * (1 + abs(iterate.log_joint)):
                return trial
            fraction /= 2
        raise ArithmeticError("no step increases the log joint density")

    def _evaluate_iterate(self, predictors: Floats, scores: Floats) -> _Iterate:
        log_joint = -np.vdot(scores, predictors - self.prior.mean) / 2
        row_scores, sites = np.zeros(predictors.shape), []
        for term, fixed in zip(self.terms, self.fixed_predictors, strict=True):
            center, keys = term.select_vector(predictors), term.latent_keys
            jet = term.compute_jet(center, fixed, list_derivative_keys(2, keys))
            log_joint += term.apply_weights(jet[""]).sum()
            for key_index, key in zip(term.key_indices, keys, strict=True):
                row_scores[key_index, term.rows] += term.apply_weights(jet[key])
            precision = -np.array([[jet[make_derivative_key(first, second)] for second in keys] for first in keys])
            sites.append(Site.from_score(precision, np.array([jet[key] for key in keys]), center))
        return _Iterate(predictors, scores, float(log_joint), row_scores, sites)


class SiteLaplace(SiteIntegrator):
    """The gradient includes the log determinant's dependence on the mode, through third derivatives."""

    description = "Laplace"

    def _find_fixed_point(
        self,
        prior: PredictorPrior,
        fixed_predictors: list[dict[str, Any]],
        start: Sequence[Site] | None,
        tolerance: SiteTolerance,
    ) -> FixedPoint:
        terms, search = self.submodel.terms, ModeSearch(prior, self.submodel.terms, fixed_predictors)
        try:
            approximation, log_joint = search.find_mode(start, _MODE_TOLERANCE, is_exact=True)
        finally:
            self.factorization_count += search.factorization_count
        posterior, implicit_term = approximation.posterior, np.zeros(prior.mean.shape)
        jets, slopes = [], []
        for term, fixed in zip(terms, fixed_predictors, strict=True):
            keys = list_derivative_keys(1, term.term.predictor_keys, term.latent_keys)
            jets.append(term.compute_jet(term.select_vector(approximation.mean), fixed, keys))
            covariance, indexed_keys = term.select_matrix(posterior.covariance), list(enumerate(term.latent_keys))
            slopes.append({key: np.zeros(len(term.y)) for key in term.term.predictor_keys})  # of -log(det(H)) / 2
            for key, (i, first), (j, second) in product(slopes[-1], indexed_keys, indexed_keys):
                slopes[-1][key] += covariance[i, j] * jets[-1][make_derivative_key(first, second, key)] / 2
            for key_index, key in zip(term.key_indices, term.latent_keys, strict=True):
                implicit_term[key_index, term.rows] += term.apply_weights(slopes[-1][key])
        adjoint = posterior.solve_means(implicit_term[:, np.newaxis]).predictors[:, 0]
        fixed_scores = []
        for term, jet, slope in zip(terms, jets, slopes, strict=True):
            pairs = list(zip(term.latent_keys, term.select_vector(adjoint), strict=True))
            fixed_scores.append(
                {
                    key: jet[key] + slope[key] + sum(jet[make_derivative_key(key, other)] * row for other, row in pairs)
                    for key in term.fixed_keys
                }
            )
        value = log_joint - posterior.log_determinant / 2
        return FixedPoint(approximation, approximation.sites, value, 0.0, fixed_scores, implicit_term)
