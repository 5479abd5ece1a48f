"""Means and probabilities averaged over the random effects, with their derivatives.

Given the effects, every kind is the product of an occurrence factor, which is a function of o, and a conditional
mean, which is a function of c and the auxiliary predictors. The factor is q, or 1; under the Poisson link it also
holds the power of n / q by which the link scales the kind. `normal` averages that product over normal or discrete
effects, `grid` over a non-normal posterior, and `rows` selects between them for each row.
"""

from hurdlemix.inference.expectations.kinds import SECOND_MOMENT, SQUARED_POSITIVE_MEAN, factorize_kind, require_kind
from hurdlemix.inference.expectations.rows import Expectations

__all__ = ["SECOND_MOMENT", "SQUARED_POSITIVE_MEAN", "Expectations", "factorize_kind", "require_kind"]
