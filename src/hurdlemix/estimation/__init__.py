"""From a design to its maximum-likelihood estimate, with the problems that qualify it."""

from hurdlemix.estimation.fit import maximize_likelihood
from hurdlemix.estimation.objective import Objective, build_objective, build_total_objective
from hurdlemix.estimation.options import EstimationOptions
from hurdlemix.estimation.result import Estimate, Integration

__all__ = [
    "Estimate",
    "EstimationOptions",
    "Integration",
    "Objective",
    "build_objective",
    "build_total_objective",
    "maximize_likelihood",
]
