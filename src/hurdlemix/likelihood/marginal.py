"""The marginal log-likelihood of one submodel, as a function of its elements of `theta`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from hurdlemix.arrays import Flags, Floats, Ints
from hurdlemix.design.types import Design
from hurdlemix.likelihood.blocks import CostLimitError
from hurdlemix.likelihood.integrators import IntegratorOptions, QuadratureOrder, make_integrator
from hurdlemix.likelihood.layout import Layout
from hurdlemix.likelihood.submodel import SubmodelData, make_submodel_builders
from hurdlemix.optimize import Evaluation

EVALUATION_OVERHEAD = 60_000  # the fixed cost of one evaluation and one optimiser step
GROUP_NODE_COST = 15  # of one group at one node, with moment matching or nested quadrature


class MarginalLikelihood:
    """The whole log-likelihood, or one summand that shares no parameter with the rest.

    A cost counts derivatives of one row at one node.

    Attributes:
        parameter_indices: The indices in `theta` of its parameters, which are what its methods take.
        cost: The cost of all its evaluations.
        last_cost: The cost of the latest.
        max_evaluation_cost: An evaluation fails once one term of one block has cost this much. At extreme parameters,
            nested iterations that do not converge can take a hundred times the usual cost.
    """

    def __init__(self, submodel: SubmodelData, layout: Layout, options: IntegratorOptions | None = None) -> None:
        self.submodel, self.layout, self.integrator = submodel, layout, make_integrator(submodel, options)
        self.parameter_indices = submodel.parameter_indices if layout.is_linear else np.arange(layout.size)
        self.cost = self.last_cost = self._cost_per_node = 0.0
        self.max_evaluation_cost = np.inf

    @cached_property
    def min_posterior_sd(self) -> float:
        """The smallest posterior SD at the latest evaluation, relative to the prior's."""
        return self.integrator.min_posterior_sd

    @cached_property
    def loading_rows(self) -> list[Ints]:
        """For each normal effect that loads on several latents, the indices of those loadings among the parameters."""
        rows = []
        for structure in self.layout.factors.values() if self.layout.is_linear else ():
            effect_by_parameter = np.full(self.layout.size, -1)
            effect_by_parameter[structure.slice] = structure.pattern.nonzero()[0]
            effects = np.flatnonzero(structure.pattern.sum(axis=1) > 1)
            rows += [np.flatnonzero(effect_by_parameter[self.parameter_indices] == effect) for effect in effects]
        return [row for row in rows if len(row)]

    def compute_linear_parameters(self, theta: Floats) -> Floats:
        """Return the parameters in which every predictor is linear."""
        return (
            theta
            if self.layout.is_linear
            else self.layout.compute_linear_parameters(theta)[self.submodel.parameter_indices]
        )

    def predict_cost(self, order: QuadratureOrder) -> float:
        """Return the cost of one evaluation at `order`, scaled from the latest.

        Laplace's approximation over outer factors does as much work again for its log determinant.
        """
        has_group_cost = order.uses_moment_matching or order.uses_outer_quadrature
        group_cost = GROUP_NODE_COST * self.submodel.group_count * has_group_cost
        cost = EVALUATION_OVERHEAD + (self._cost_per_node + group_cost) * order.node_count
        return cost * (2 if self.submodel.outer_terms and not order.uses_outer_quadrature else 1)

    def evaluate_loglik(self, theta: Floats, order: QuadratureOrder, derivative_order: int) -> Evaluation:
        """Return the value and derivatives. The Hessian is accurate only if `order.has_analytic_hessian`."""
        initial_cost = self.submodel.evaluation_cost
        vars(self).pop("min_posterior_sd", None)
        self._limit_cost(self.max_evaluation_cost)
        try:
            linear = self.integrator.evaluate_loglik(self.compute_linear_parameters(theta), order, derivative_order)
        except (CostLimitError, np.linalg.LinAlgError):  # at extreme parameters, rounding can break a factorisation
            self.cost += self.submodel.evaluation_cost - initial_cost
            self.integrator.clear_cache()
            return replace(Evaluation.allocate_zeros(len(theta)), value=-np.inf)
        finally:
            self._limit_cost(np.inf)
        self._cost_per_node = (self.submodel.evaluation_cost - initial_cost) / order.node_count
        self.last_cost = self.predict_cost(order)
        self.cost += self.last_cost
        if self.layout.is_linear:
            return linear
        with np.errstate(all="ignore"):  # the chain rule
            jacobian, indices = self.layout.compute_linear_jacobian(theta), self.submodel.parameter_indices
            gradient = np.zeros(jacobian.shape[1])
            gradient[indices] = linear.gradient
            curvature = self.layout.compute_linear_hessian(theta, gradient) if derivative_order > 1 else 0
            hessian = jacobian[:, indices] @ linear.hessian @ jacobian[:, indices].T + curvature
            return Evaluation(linear.value, jacobian @ gradient, hessian)

    def _limit_cost(self, allowance: float) -> None:
        for block in self.submodel.blocks:
            for data in block.terms:
                data.cost_counter.max_cost = data.cost_counter.evaluation_cost + allowance


def build_likelihoods(
    design: Design, layout: Layout, separated_masks: Mapping[int, Flags], options: IntegratorOptions | None = None
) -> list[MarginalLikelihood]:
    """Return the independent log-likelihoods whose sum is the model's."""
    builders = make_submodel_builders(design, layout, separated_masks)
    return [MarginalLikelihood(build_submodel(), layout, options) for build_submodel in builders.values()]
