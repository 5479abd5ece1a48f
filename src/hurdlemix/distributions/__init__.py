"""Families, links and kinds of zeros. This layer knows only arrays."""

from hurdlemix.distributions.distribution import KINDS, ZEROS, Distribution
from hurdlemix.distributions.families import FAMILIES, Family
from hurdlemix.distributions.families.base import AuxiliaryConstraint
from hurdlemix.distributions.links import LINKS, Link
from hurdlemix.distributions.numerics.jets import Jet
from hurdlemix.distributions.objects.hurdle import Hurdle
from hurdlemix.distributions.objects.parents import (
    NB1,
    NB2,
    Beta,
    BetaBinomial,
    Binomial,
    ComPoisson,
    Gamma,
    GenGamma,
    GenPoisson,
    Geometric,
    LogNormal,
    Poisson,
    Tweedie,
)
from hurdlemix.distributions.terms import PREDICTOR_KEYS, LoglikTerm

__all__ = [
    "FAMILIES",
    "KINDS",
    "LINKS",
    "NB1",
    "NB2",
    "PREDICTOR_KEYS",
    "ZEROS",
    "AuxiliaryConstraint",
    "Beta",
    "BetaBinomial",
    "Binomial",
    "ComPoisson",
    "Distribution",
    "Family",
    "Gamma",
    "GenGamma",
    "GenPoisson",
    "Geometric",
    "Hurdle",
    "Jet",
    "Link",
    "LogNormal",
    "LoglikTerm",
    "Poisson",
    "Tweedie",
]
