"""A model's whole log-likelihood at fixed quadrature orders, for computations that follow a fit."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.design.groups import is_nested_in
from hurdlemix.design.types import Design, Spec
from hurdlemix.errors import DataError, format_names
from hurdlemix.estimation.constraints import build_constraints
from hurdlemix.estimation.estimability import find_estimable
from hurdlemix.estimation.result import Estimate
from hurdlemix.likelihood.marginal import build_likelihoods
from hurdlemix.likelihood.refinement import LikelihoodObjective
from hurdlemix.optimize import Evaluation, LinearConstraints

if TYPE_CHECKING:
    from hurdlemix.estimation.structured.likelihood import StructuredObjective


@dataclass(frozen=True)
class Objective:
    """The sum of the independent submodels, as an `optimize.Objective` of the whole of `theta`."""

    design: Design
    submodels: tuple[LikelihoodObjective, ...]
    constraints: LinearConstraints

    @property
    def has_exact_hessian(self) -> bool:
        return all(part.has_exact_hessian for part in self.submodels)

    @property
    def noise_tolerance(self) -> float:
        return sum(part.noise_tolerance for part in self.submodels)

    @property
    def outermost_factor(self) -> str | None:
        """The grouping factor whose levels hold independent data, if there is one."""
        factors, codes = self.design.spec.factors, self.design.rows.codes
        name = min(factors, key=lambda name: len(factors[name].levels), default=None)
        return name if name is not None and all(is_nested_in(each, codes[name]) for each in codes.values()) else None

    def linearize_constraints(self, theta: Floats) -> LinearConstraints:
        return self.constraints.linearize_at(theta)

    def evaluate_derivatives(self, theta: Floats, hessian: bool = True) -> Evaluation:
        total = Evaluation.allocate_zeros(len(theta))
        for part in self.submodels:
            indices = part.likelihood.parameter_indices
            total.set_summand(indices, part.evaluate_derivatives(theta[indices], hessian))
        return total

    def compute_group_logliks(self, theta: Floats) -> Floats:
        """Return the log-likelihood of each level of the outermost factor, or of each row if there are no factors."""
        outermost, factors = self.outermost_factor, self.design.spec.factors
        if factors and outermost is None:
            raise DataError(
                f"The factors {format_names(factors)} are crossed, so the log-likelihood is not a sum over independent "
                "groups: use the total, or a method that needs no groups."
            )
        logliks = np.zeros(self.design.rows.row_count)
        for part in self.submodels:
            linear_parameters = part.likelihood.compute_linear_parameters(theta[part.likelihood.parameter_indices])
            part.likelihood.integrator.add_row_logliks(linear_parameters, part.order, logliks)
        if outermost is None:
            return logliks
        return np.bincount(self.design.rows.codes[outermost], logliks, len(factors[outermost].levels)).astype(float)

    def compute_row_scores(self, theta: Floats) -> Floats:
        """Split the gradient by row, so that sums over independent clusters are exact: (len(theta), row_count)."""
        row_count = self.design.rows.row_count
        row_scores = np.empty((len(theta), row_count))
        for part in self.submodels:
            likelihood, indices = part.likelihood, part.likelihood.parameter_indices
            linear_parameters = likelihood.compute_linear_parameters(theta[indices])
            scores = likelihood.integrator.compute_row_scores(linear_parameters, part.order, row_count)
            if not likelihood.layout.is_linear:
                jacobian = likelihood.layout.compute_linear_jacobian(theta)
                scores = jacobian[:, likelihood.submodel.parameter_indices] @ scores
            row_scores[indices] = scores
        return row_scores


def make_cluster_error(spec: Spec) -> DataError:
    return DataError(
        f"With {format_names([*spec.structured, *(smooth.term for smooth in spec.smooths.values())])} the "
        "log-likelihood is not computed as a sum over independent groups: use a method that needs no groups."
    )


def build_total_objective(design: Design, estimate: Estimate) -> "Objective | StructuredObjective":
    """Return the log-likelihood that `estimate` maximises, for any model."""
    if design.spec.has_latent_terms:
        from hurdlemix.estimation.structured.likelihood import build_structured_objective

        return build_structured_objective(design, estimate)
    return build_objective(design, estimate)


def build_objective(design: Design, estimate: Estimate) -> Objective:
    """Return the log-likelihood that `estimate` maximises, as a sum over independent groups."""
    if design.spec.has_latent_terms:
        raise make_cluster_error(design.spec)
    layout, constraints = estimate.layout, build_constraints(design, estimate.layout)
    is_separated = any(part.recession_directions.size for part in layout.parts.values())
    masks = find_estimable(design).term_masks if is_separated else {}
    parts = tuple(
        LikelihoodObjective(likelihood, order, constraints.select_parameters(likelihood.parameter_indices))
        for likelihood, order in zip(build_likelihoods(design, layout, masks), estimate.integration.orders, strict=True)
    )
    return Objective(design, parts, constraints)
