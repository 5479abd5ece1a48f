"""The interface of an integrator, and what all integrators share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.likelihood.blocks import Block
from hurdlemix.likelihood.constants import add_row_constant_scores, add_row_constants, evaluate_constants
from hurdlemix.likelihood.integrators.inner.batches import BatchLimits, make_key_selector
from hurdlemix.likelihood.integrators.inner.group_integrator import GroupIntegrator
from hurdlemix.likelihood.integrators.order import ANALYTIC_HESSIAN_NODE_COUNT, QuadratureOrder, make_uniform_order
from hurdlemix.likelihood.integrators.posterior import LatentPosterior
from hurdlemix.likelihood.submodel import SubmodelData
from hurdlemix.likelihood.workspace import EvaluationPoint, compute_predictors
from hurdlemix.optimize import Evaluation
from hurdlemix.runtime.threads import map_blocks


@dataclass(frozen=True)
class IntegratorOptions:
    batch_limits: BatchLimits = field(default_factory=BatchLimits)
    variance_ratio_threshold: float = 2.0  # see `compute_variance_penalty`
    min_updated_size: int = 600  # see `OuterPrecision`


class Integrator(ABC):
    """One submodel's marginal log-likelihood, as a function of its linear parameters (parameter_count,).

    An integrator caches the latest posterior as a warm start, so it must not be called from two threads at once.

    Attributes:
        variance_penalty: What the latest evaluation subtracted because Laplace's approximation was unreliable.
    """

    def __init__(self, submodel: SubmodelData, options: IntegratorOptions) -> None:
        self.submodel, self.options = submodel, options
        self.variance_penalty = 0.0
        self._group_integrator = GroupIntegrator(submodel, options.batch_limits)

    def evaluate_loglik(self, linear_parameters: Floats, order: QuadratureOrder, derivative_order: int) -> Evaluation:
        """Return the log-likelihood with derivatives up to `derivative_order`; it is not finite on failure.

        Unless `order.has_analytic_hessian`, the Hessian is only a preconditioner.
        """
        with np.errstate(all="ignore"):
            evaluation = self._evaluate_integral(linear_parameters, order, derivative_order)
            point = self.submodel.make_point(linear_parameters)
            for block in self.submodel.blocks:
                evaluation.add_in_place(evaluate_constants(block, point, derivative_order))
        return evaluation

    def add_row_logliks(self, linear_parameters: Floats, order: QuadratureOrder, row_logliks: Floats) -> None:
        """Add the log-likelihood to `row_logliks` (row_count,), so that sums over independent clusters are exact."""
        with np.errstate(all="ignore"):
            self._add_row_integrals(linear_parameters, order, row_logliks)
            point = self.submodel.make_point(linear_parameters)
            for block in self.submodel.blocks:
                add_row_constants(block, point, row_logliks)

    def compute_row_scores(self, linear_parameters: Floats, order: QuadratureOrder, row_count: int) -> Floats:
        """Split the gradient by row, so that sums over independent clusters are exact: (parameter_count, row_count)."""
        row_scores = np.zeros((len(linear_parameters), row_count))
        with np.errstate(all="ignore"):
            self._evaluate_integral(linear_parameters, order, 1, row_scores)
            point = self.submodel.make_point(linear_parameters)
            for block in self.submodel.blocks:
                add_row_constant_scores(block, point, row_scores)
        return row_scores

    @abstractmethod
    def compute_posterior(self, linear_parameters: Floats, order: QuadratureOrder) -> LatentPosterior:
        """Return the posterior of the latents. The caller sets `np.errstate`."""

    def find_modes(self, linear_parameters: Floats) -> list[Floats]:
        """Return each factor's approximate joint modes, (level_count, latent_count). The caller sets `np.errstate`."""
        return [self._find_inner_modes(self.submodel.make_point(linear_parameters))] if self.submodel.factors else []

    def _find_inner_modes(self, point: EvaluationPoint) -> Floats:
        order = make_uniform_order(self.submodel, ANALYTIC_HESSIAN_NODE_COUNT)
        return self._group_integrator.find_level_modes(point, order)

    def clear_cache(self) -> None:
        """Discard the inner warm starts. After a jump in the parameters they may lie on a distant plateau."""
        self._group_integrator.clear_cache()

    @property
    def grid_noise(self) -> float:
        """The jump in the log-likelihood that a change between inner grids may cause."""
        return self._group_integrator.grid_noise

    @property
    def min_posterior_sd(self) -> float:
        """The smallest conditional posterior SD of an inner latent in the latest evaluations. The prior's is 1."""
        return self._group_integrator.min_posterior_sd

    @abstractmethod
    def _evaluate_integral(
        self, linear_parameters: Floats, order: QuadratureOrder, derivative_order: int, row_scores: Floats | None = None
    ) -> Evaluation:
        """`evaluate_loglik` without the terms in `constants`. If given, `row_scores` gains the gradient by row."""

    @abstractmethod
    def _add_row_integrals(self, linear_parameters: Floats, order: QuadratureOrder, row_logliks: Floats) -> None:
        """`add_row_logliks` without the terms in `constants`."""

    def _add_group_integrals(self, point: EvaluationPoint, order: QuadratureOrder, row_logliks: Floats) -> None:
        """Add each group's log integral, given the outer effects, to one of its rows."""
        factor = self.submodel.factors[0]
        log_integrals = np.zeros(factor.level_count)

        def store_integrals(block: Block) -> None:
            workspaces = compute_predictors(block, point)
            _, batches = self._group_integrator.build_batches(block, workspaces, point, order, make_key_selector(0))
            for batch in batches:
                log_integrals[block.level_indices[batch.group_slice]] = batch.log_integrals

        map_blocks(store_integrals, self.submodel.blocks)
        np.add.at(row_logliks, factor.get_row_index_by_level(), log_integrals * self.submodel.get_level_weights(0))
