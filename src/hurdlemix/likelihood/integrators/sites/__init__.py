"""Integrators for latent Gaussian models, which replace each row's likelihood by a Gaussian site."""

from hurdlemix.likelihood.integrators.sites.base import SiteEvaluation, SiteIntegrator, SiteTolerance
from hurdlemix.likelihood.integrators.sites.expectation_propagation import ExpectationPropagation
from hurdlemix.likelihood.integrators.sites.laplace import SiteLaplace

__all__ = ["ExpectationPropagation", "SiteEvaluation", "SiteIntegrator", "SiteLaplace", "SiteTolerance"]
