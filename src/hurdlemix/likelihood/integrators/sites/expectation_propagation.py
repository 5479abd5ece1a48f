"""Parallel expectation propagation (Minka 2001; van Gerven et al. 2009), with Anderson acceleration.

At a fixed point the approximate log-likelihood is stationary in the sites, so its gradient is that of the Gaussian
model with the sites held fixed. A row with frequency weight w has w equal sites.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.likelihood.gaussian.prior import PredictorPrior
from hurdlemix.likelihood.gaussian.sites import Approximation, Site, condition_on_sites
from hurdlemix.likelihood.gaussian.sparse_posterior import IndefiniteError
from hurdlemix.likelihood.gaussian.submodel import LatentSubmodel
from hurdlemix.likelihood.integrators.sites.anderson import AndersonMixer
from hurdlemix.likelihood.integrators.sites.base import FixedPoint, SiteEvaluation, SiteIntegrator, SiteTolerance
from hurdlemix.likelihood.integrators.sites.laplace import ModeSearch
from hurdlemix.likelihood.integrators.sites.tilted_moments import factorize_marginals, update_site
from hurdlemix.runtime.threads import raise_if_cancelled

# The node count of one dimension, and the largest typical posterior SD at which it is the first choice
_NODE_COUNTS = (3, 5, 7, 9, 13, 19, 27, 41, 61, 101, 161)
_MAX_SDS = (0.08, 0.25, 0.55, 0.9, 1.4, 2.0, 3.0, 4.5, 7.0)
_MAX_PRODUCT_LEVEL = 7  # of a term with several latent predictors

_TYPICAL_NODE_COUNT, _POINT_COST = 9, 35  # the cost is in nanoseconds

_MAX_SWEEPS, _MAX_STALLED_SWEEPS = 80, 15  # in all; since the smallest residual
_MAX_WARM_RESIDUAL = 0.7  # root mean square over rows; beyond it, a mode search is the faster start
_START_TOLERANCE = 3.0  # of the mode search that gives the first sites
_DIVERGENCE_RATIO = 2.0  # a warm start whose residual grows by this factor is replaced by the mode
_ROUNDING_RESIDUAL = 2e-5  # a smaller residual that no longer falls is rounding error
_MAX_RESIDUAL = 0.05  # the iteration has failed if it ends above this and above its tolerance


class ExpectationPropagation(SiteIntegrator):
    """Node counts follow the posterior SDs until `fix_order` is called."""

    description = "expectation propagation"

    def __init__(self, submodel: LatentSubmodel) -> None:
        super().__init__(submodel)
        self._levels = [np.zeros(len(term.latent_keys), dtype=np.intp) for term in submodel.terms]
        # More nodes make the gradient more consistent with the value, and are free beside a costly factorisation.
        point_cost = (
            sum(len(term.y) * _TYPICAL_NODE_COUNT ** len(term.latent_keys) for term in submodel.terms) * _POINT_COST
        )
        self._extra_level = self._initial_level = sum(ratio * point_cost < submodel.sweep_cost for ratio in (2, 4))
        self._is_order_fixed = False

    @property
    def has_accurate_information(self) -> bool:
        return all(len(term.latent_keys) == 1 for term in self.submodel.terms)

    @property
    def has_insensitive_sites(self) -> bool:
        return self.has_accurate_information and not self.submodel.structure and not any(map(np.any, self._levels))

    def fix_order(self) -> None:
        self._is_order_fixed = True

    def increase_order(self) -> bool:
        self._extra_level += 1
        return self._list_node_counts(self._extra_level) != self._list_node_counts(self._extra_level - 1)

    def estimate_error(self, evaluation: SiteEvaluation) -> float:
        approximation = evaluation.fixed_point.approximation
        fixed_predictors = self.submodel.compute_fixed_predictors(evaluation.linear_parameters)
        value = evaluation.fixed_point.value
        if self._extra_level > self._initial_level:  # the evaluation may precede `increase_order`
            value = self._update_sites(approximation, fixed_predictors, self._extra_level, is_adaptive=False)[0].value
        return abs(
            self._update_sites(approximation, fixed_predictors, self._extra_level + 1, is_adaptive=False)[0].value
            - value
        )

    def _find_fixed_point(
        self,
        prior: PredictorPrior,
        fixed_predictors: list[dict[str, Any]],
        start: Sequence[Site] | None,
        tolerance: SiteTolerance,
    ) -> FixedPoint:
        with suppress(ArithmeticError):
            if start:
                return self._iterate_sites(
                    self._condition_on_sites(prior, start), fixed_predictors, tolerance, _DIVERGENCE_RATIO
                )
        search = ModeSearch(prior, self.submodel.terms, fixed_predictors)
        try:
            approximation = search.find_mode(start, _START_TOLERANCE, is_exact=False)[0]
        finally:
            self.factorization_count += search.factorization_count
        return self._iterate_sites(approximation, fixed_predictors, tolerance, np.inf)

    def _iterate_sites(
        self,
        approximation: Approximation,
        fixed_predictors: list[dict[str, Any]],
        tolerance: SiteTolerance,
        divergence_ratio: float,
    ) -> FixedPoint:
        prior, is_adaptive = approximation.posterior.prior, not self._is_order_fixed
        if is_adaptive:  # within one iteration they only rise, so that it cannot cycle
            self._levels = [np.zeros_like(levels) for levels in self._levels]
        current, residuals = self._update_sites(approximation, fixed_predictors, self._extra_level, is_adaptive)
        first_residual, mixer = current.residual, AndersonMixer()
        target = max(tolerance.absolute, min(tolerance.relative * first_residual, self.submodel.row_count**0.5 / 20))
        if divergence_ratio < np.inf and first_residual > _MAX_WARM_RESIDUAL * self.submodel.row_count**0.5:
            raise ArithmeticError("the warm start is far from the fixed point")
        mixer.add_iterate(approximation.sites, current.next_sites, residuals)
        min_residual, best_sweep = first_residual, 0
        for sweep in range(_MAX_SWEEPS):
            if current.residual < min_residual:
                min_residual, best_sweep = current.residual, sweep
            is_converged = current.residual <= target and current.is_resolved
            if is_converged or not np.isfinite(current.residual) or sweep > best_sweep + _MAX_STALLED_SWEEPS:
                break
            raise_if_cancelled()
            try:
                approximation = self._condition_on_sites(prior, mixer.propose_sites())
            except IndefiniteError:
                if mixer.increase_damping():
                    continue
                break
            previous = current.residual
            current, residuals = self._update_sites(approximation, fixed_predictors, self._extra_level, is_adaptive)
            if current.residual > max(divergence_ratio * first_residual, _MAX_RESIDUAL):
                break
            if previous < current.residual < _ROUNDING_RESIDUAL:
                break
            mixer.add_iterate(approximation.sites, current.next_sites, residuals)
            if current.residual > previous:
                mixer.increase_damping()
        if not (current.residual <= max(target, _MAX_RESIDUAL) and current.is_resolved):
            raise ArithmeticError("expectation propagation did not converge")
        return current

    def _condition_on_sites(self, prior: PredictorPrior, sites: Sequence[Site]) -> Approximation:
        self.factorization_count += 1
        return condition_on_sites(prior, self.submodel.terms, sites)

    def _update_sites(
        self, approximation: Approximation, fixed_predictors: list[dict[str, Any]], extra_level: int, is_adaptive: bool
    ) -> tuple[FixedPoint, Floats]:
        """Propose new sites for all rows at once, and return their scaled changes too."""
        terms, sites, covariance = self.submodel.terms, approximation.sites, approximation.posterior.covariance
        factors = [
            factorize_marginals(site, term.select_matrix(covariance)) for term, site in zip(terms, sites, strict=True)
        ]
        if is_adaptive:
            self._levels = [
                np.maximum(old, _select_levels(new)) for old, new in zip(self._levels, factors, strict=True)
            ]
        updates = [
            update_site(term, site, term.select_vector(approximation.mean), factor, fixed, node_counts)
            for term, site, factor, fixed, node_counts in zip(
                terms, sites, factors, fixed_predictors, self._list_node_counts(extra_level), strict=True
            )
        ]
        residuals = np.concatenate([np.zeros(0), *(update.residuals for update in updates)])
        fixed_point = FixedPoint(
            approximation,
            [update.site for update in updates],
            approximation.log_prior_ratio + sum(update.log_normalizer for update in updates),
            float(np.linalg.norm(residuals)),
            [update.fixed_scores for update in updates],
            is_resolved=all(update.is_resolved for update in updates),
        )
        return fixed_point, residuals

    def _list_node_counts(self, extra_level: int) -> list[tuple[int, ...]]:
        return [
            tuple(
                _NODE_COUNTS[min(level + extra_level, _MAX_PRODUCT_LEVEL if len(levels) > 1 else len(_NODE_COUNTS) - 1)]
                for level in map(int, levels)
            )
            for levels in self._levels
        ]


def _select_levels(factor: Floats) -> np.ndarray:
    """Return an index into `_NODE_COUNTS` for each column of the marginals' factors, from its fourth-power mean."""
    variances = np.square(factor).sum(axis=0)
    return np.searchsorted(_MAX_SDS, np.square(variances).mean(axis=1) ** 0.25)
