"""Parameters in the user's terms: their conversion to and from arrays, and the log-likelihood at them."""

from hurdlemix.parameters.conversion import Parameters, to_parameters, to_values
from hurdlemix.parameters.loglik import evaluate_loglik

__all__ = ["Parameters", "evaluate_loglik", "to_parameters", "to_values"]
