"""The parent distributions. To add one, write its file and list it here."""

from hurdlemix.distributions.families.base import CountFamily, Family
from hurdlemix.distributions.families.beta import BetaFamily
from hurdlemix.distributions.families.betabinomial import BetaBinomialFamily
from hurdlemix.distributions.families.binomial import BinomialFamily
from hurdlemix.distributions.families.compois import ComPoissonFamily
from hurdlemix.distributions.families.gamma import GammaFamily
from hurdlemix.distributions.families.gengamma import GenGammaFamily
from hurdlemix.distributions.families.genpois import GenPoissonFamily
from hurdlemix.distributions.families.lognormal import LogNormalFamily
from hurdlemix.distributions.families.nb1 import NB1Family
from hurdlemix.distributions.families.nb2 import GeometricFamily, NB2Family
from hurdlemix.distributions.families.poisson import PoissonFamily
from hurdlemix.distributions.families.tweedie import TweedieFamily
from hurdlemix.distributions.families.zoib import ZoibFamily

FAMILIES: dict[str, type[Family]] = {
    family.name: family
    for family in (
        NB2Family,
        PoissonFamily,
        NB1Family,
        GeometricFamily,
        GenPoissonFamily,
        ComPoissonFamily,
        BinomialFamily,
        BetaBinomialFamily,
        GammaFamily,
        LogNormalFamily,
        GenGammaFamily,
        TweedieFamily,
        BetaFamily,
        ZoibFamily,
    )
}

__all__ = ["FAMILIES", "CountFamily", "Family"]
