"""The log-likelihood and its derivatives at the fixed point of a site approximation."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.likelihood.gaussian.linearization import Linearization, linearize_posterior
from hurdlemix.likelihood.gaussian.prior import PredictorPrior
from hurdlemix.likelihood.gaussian.sites import Approximation, Site
from hurdlemix.likelihood.gaussian.submodel import LatentSubmodel

_MAX_ROUNDING_ERROR = 1e-2  # of the log-likelihood, from the cancellation that very precise sites cause


@dataclass(frozen=True)
class SiteTolerance:
    """Iteration stops once the residual is below `absolute`, or below `relative` times the first residual.

    The residual bounds the error of the gradient, in standard errors of the estimates.
    """

    absolute: float = 1e-6
    relative: float = 0.0


@dataclass(frozen=True)
class FixedPoint:
    """The end of a site iteration."""

    approximation: Approximation
    next_sites: Sequence[Site]  # the best warm start
    value: float  # the log-likelihood without the rows' constants
    residual: float
    fixed_scores: list[dict[str, Floats]]  # by term and key, the unweighted row scores of predictors without latents
    implicit_term: Floats | None = None  # (k, n) the derivative of `value` in the posterior mean, if not zero
    is_resolved: bool = True  # whether quadrature covered every row, so that `value` is meaningful


@dataclass(frozen=True)
class SiteEvaluation:
    """The log-likelihood at `linear_parameters`, with its gradient in all of them."""

    linear_parameters: Floats
    value: float
    gradient: Floats
    fixed_point: FixedPoint
    submodel: LatentSubmodel

    def linearize_posterior(self) -> Linearization:
        fixed_predictors = self.submodel.compute_fixed_predictors(self.linear_parameters)
        return linearize_posterior(self.submodel, self.fixed_point.approximation, fixed_predictors)


class SiteIntegrator(ABC):
    """One submodel's marginal log-likelihood, as a function of the linear parameters.

    Attributes:
        description: The method, for the summary.
        factorization_count: The cost of all evaluations.
    """

    description: ClassVar[str]

    def __init__(self, submodel: LatentSubmodel) -> None:
        self.submodel, self.factorization_count = submodel, 0

    @property
    def has_accurate_information(self) -> bool:
        """Whether `X' R X` is accurate enough to be the coefficients' observed information."""
        return False

    @property
    def has_insensitive_sites(self) -> bool:
        """Whether the rows determine the predictors so well that the sites hardly depend on the smooths' SDs."""
        return False

    def evaluate_loglik(
        self, linear_parameters: Floats, start: Sequence[Site] | None, tolerance: SiteTolerance
    ) -> SiteEvaluation | None:
        """Iterate from the sites `start`, if any. Return `None` on failure. The caller sets `np.errstate`."""
        submodel, fixed_predictors = self.submodel, self.submodel.compute_fixed_predictors(linear_parameters)
        try:
            fixed_point = self._find_fixed_point(
                submodel.build_prior(linear_parameters), fixed_predictors, start, tolerance
            )
        except (ArithmeticError, np.linalg.LinAlgError):
            return None
        approximation, value, gradient = fixed_point.approximation, fixed_point.value, np.zeros(len(linear_parameters))
        means, signs = approximation.means, np.ones(1)
        if fixed_point.implicit_term is not None:
            # It adds u' dC g, which is a difference of quadratic forms in g + u and in u.
            implicit = fixed_point.implicit_term[:, np.newaxis]
            means = approximation.posterior.solve_means(
                np.concatenate([approximation.linear_term + implicit, implicit], axis=1)
            )
            signs = np.array([1.0, -1.0])
        approximation.posterior.add_gradient(means, signs, gradient)
        for key, scores in zip(submodel.latent_keys, means.scores[:, 0], strict=True):
            gradient[submodel.fixed[key].parameter_slice] += submodel.fixed[key].columns @ scores
        for term, fixed, row_scores in zip(submodel.terms, fixed_predictors, fixed_point.fixed_scores, strict=True):
            constant = term.evaluate_constant(fixed, 1)
            value += term.apply_weights(constant[""]).sum() if constant else 0.0
            for key, scores in row_scores.items():
                effects = submodel.fixed[key]
                weighted = term.apply_weights(scores + constant.get(key, 0.0))
                gradient[effects.parameter_slice] += effects.columns[:, term.rows] @ weighted
        rounding = np.finfo(float).eps * np.abs(approximation.linear_term * approximation.means.predictors).sum()
        is_usable = np.isfinite(value + gradient.sum()) and rounding < _MAX_ROUNDING_ERROR
        return SiteEvaluation(linear_parameters, float(value), gradient, fixed_point, submodel) if is_usable else None

    def fix_order(self) -> None:  # noqa: B027
        """Keep the current node counts, so that the log-likelihood is a smooth function."""

    def estimate_error(self, evaluation: SiteEvaluation) -> float | None:
        """Return the change in log-likelihood from more quadrature nodes, or `None` if there is no quadrature."""
        return None

    def increase_order(self) -> bool:
        """Use more quadrature nodes, and return whether that was possible."""
        return False

    @abstractmethod
    def _find_fixed_point(
        self,
        prior: PredictorPrior,
        fixed_predictors: list[dict[str, Any]],
        start: Sequence[Site] | None,
        tolerance: SiteTolerance,
    ) -> FixedPoint:
        """Raises ArithmeticError on failure."""
