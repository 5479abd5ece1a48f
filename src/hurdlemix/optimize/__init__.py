"""Maximisation of a smooth function under linear inequality constraints. It knows no statistics."""

from hurdlemix.optimize.constraints import LinearConstraints
from hurdlemix.optimize.implicit_filtering import maximize_noisy_objective
from hurdlemix.optimize.objective import Evaluation, Objective
from hurdlemix.optimize.options import OptimizerOptions
from hurdlemix.optimize.result import OptimizationResult, Termination
from hurdlemix.optimize.trust_region import maximize

__all__ = [
    "Evaluation",
    "LinearConstraints",
    "Objective",
    "OptimizationResult",
    "OptimizerOptions",
    "Termination",
    "maximize",
    "maximize_noisy_objective",
]
