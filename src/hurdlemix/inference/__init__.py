"""What a fit says: tables, predictions, effects and tests."""

from hurdlemix.inference.correction import Correction
from hurdlemix.inference.effects import marginal_effects
from hurdlemix.inference.expectations import Expectations
from hurdlemix.inference.fitted import Fitted
from hurdlemix.inference.fixed_effects import coefficient_covariance, coefficients
from hurdlemix.inference.group_effects import random_effects
from hurdlemix.inference.means import marginal_means, total
from hurdlemix.inference.prediction import predict
from hurdlemix.inference.predictors import Predictors
from hurdlemix.inference.probabilities import compute_log_predictive, pmf
from hurdlemix.inference.r_squared import r2
from hurdlemix.inference.scope import SCOPES, Scope
from hurdlemix.inference.simulation import simulate, simulate_responses
from hurdlemix.inference.term_tests import test_terms
from hurdlemix.inference.variances import Quantity, covariance, list_variance_quantities, variance_components
from hurdlemix.inference.wald import wald_test

__all__ = [
    "SCOPES",
    "Correction",
    "Expectations",
    "Fitted",
    "Predictors",
    "Quantity",
    "Scope",
    "coefficient_covariance",
    "coefficients",
    "compute_log_predictive",
    "covariance",
    "list_variance_quantities",
    "marginal_effects",
    "marginal_means",
    "pmf",
    "predict",
    "r2",
    "random_effects",
    "simulate",
    "simulate_responses",
    "test_terms",
    "total",
    "variance_components",
    "wald_test",
]
