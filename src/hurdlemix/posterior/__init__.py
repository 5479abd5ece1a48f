"""The posterior of the random effects, given an estimate."""

from hurdlemix.posterior.moments import Posterior, compute_posterior

__all__ = ["Posterior", "compute_posterior"]
