"""Integrating the random effects out of one submodel's likelihood."""

from hurdlemix.likelihood.integrators.base import Integrator, IntegratorOptions
from hurdlemix.likelihood.integrators.laplace import LaplaceIntegrator
from hurdlemix.likelihood.integrators.nested import NestedQuadratureIntegrator
from hurdlemix.likelihood.integrators.order import ANALYTIC_HESSIAN_NODE_COUNT, QuadratureOrder, make_uniform_order
from hurdlemix.likelihood.integrators.posterior import LatentMoments, LatentPosterior
from hurdlemix.likelihood.integrators.quadrature import QuadratureIntegrator
from hurdlemix.likelihood.submodel import SubmodelData

__all__ = [
    "ANALYTIC_HESSIAN_NODE_COUNT",
    "Integrator",
    "IntegratorOptions",
    "LatentMoments",
    "LatentPosterior",
    "QuadratureOrder",
    "make_integrator",
    "make_uniform_order",
]


def make_integrator(submodel: SubmodelData, options: IntegratorOptions | None = None) -> Integrator:
    """Return the integrator for the submodel's factors. It accepts every order that they allow."""
    options = options or IntegratorOptions()
    if not submodel.outer_terms:
        return QuadratureIntegrator(submodel, options)
    return (NestedQuadratureIntegrator if submodel.is_nested else LaplaceIntegrator)(submodel, options)
