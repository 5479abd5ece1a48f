"""The log-likelihood of a model with structured terms at an estimate's resolutions, for use after a fit."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.design.types import Design
from hurdlemix.estimation.constraints import append_bounds, build_constraints
from hurdlemix.estimation.estimability import find_estimable
from hurdlemix.estimation.result import Estimate, Integration
from hurdlemix.estimation.structured import options
from hurdlemix.estimation.structured.objective import SiteObjective
from hurdlemix.latent.process import Resolution
from hurdlemix.likelihood.gaussian.submodel import LatentSubmodel
from hurdlemix.likelihood.integrators.sites import ExpectationPropagation, SiteIntegrator, SiteLaplace, SiteTolerance
from hurdlemix.likelihood.submodel import split_predictor_keys
from hurdlemix.optimize import Evaluation, LinearConstraints


@dataclass(frozen=True)
class StructuredObjective:
    """The sum of the independent submodels, as an `optimize.Objective` of the whole of `theta`."""

    design: Design
    objectives: tuple[SiteObjective, ...]
    constraints: LinearConstraints
    has_exact_hessian = False

    @property
    def noise_tolerance(self) -> float:
        return sum(each.noise_tolerance for each in self.objectives)

    def linearize_constraints(self, theta: Floats) -> LinearConstraints:
        return self.constraints.linearize_at(theta)

    def evaluate_derivatives(self, theta: Floats, hessian: bool = True) -> Evaluation:
        total = Evaluation.allocate_zeros(len(theta))
        for objective in self.objectives:
            indices = objective.free_indices
            with np.errstate(all="ignore"):
                total.set_summand(indices, objective.evaluate_derivatives(theta[indices], hessian))
            objective.integrator.fix_order()
        return total


def make_site_integrator(design: Design, submodel: LatentSubmodel) -> SiteIntegrator:
    is_laplace = design.spec.options.integration in ("laplace", 1)
    return SiteLaplace(submodel) if is_laplace else ExpectationPropagation(submodel)


def select_resolutions(integration: Integration, predictor_keys: str) -> Mapping[str, Resolution]:
    """Return the knots of one submodel. Only the occurrence part, whose field is last, can differ."""
    return {name: values[0 if "c" in predictor_keys else -1] for name, values in integration.resolutions.items()}


def build_structured_objective(
    design: Design, estimate: Estimate, keeps_unused_nodes: bool = False
) -> StructuredObjective:
    layout, constraints, objectives = estimate.layout, build_constraints(design, estimate.layout), []
    has_separation = any(part.recession_directions.size for part in layout.parts.values())
    masks = find_estimable(design).term_masks if has_separation else {}
    for keys, sites in zip_longest(split_predictor_keys(design.spec, layout), estimate.sites):
        resolutions = select_resolutions(estimate.integration, keys)
        submodel = LatentSubmodel(design, layout, keys, masks, resolutions, keeps_unused_nodes=keeps_unused_nodes)
        objectives.append(SiteObjective(make_site_integrator(design, submodel), layout, estimate.theta, constraints))
        if sites and [site.shift.shape[1] for site in sites] == [len(term.y) for term in submodel.terms]:
            objectives[-1].restart_from(sites)
        objectives[-1].tolerance = SiteTolerance(options.PROFILE_RESIDUAL)
    for objective in objectives:
        constraints = append_bounds(constraints, objective.process_bounds)
    return StructuredObjective(design, tuple(objectives), constraints)
