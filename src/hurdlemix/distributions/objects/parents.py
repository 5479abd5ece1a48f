"""The parent distributions in their natural parameters."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from hurdlemix.arrays import Floats
from hurdlemix.distributions.distribution import Distribution
from hurdlemix.distributions.families.compois import MAX_COUNT
from hurdlemix.distributions.families.tweedie import POWER_BOUNDS
from hurdlemix.distributions.numerics.compois_series import MIN_D
from hurdlemix.distributions.objects.frozen import FamilyDistribution, validate_parameter


class ParentDistribution(FamilyDistribution):
    """A parent distribution with `pmf`, `logpmf`, `cdf`, `ppf`, `mean`, `var` and `rvs`."""

    def __init__(
        self, family: str, c: Floats, d: Any = 0.0, trials: Any = None, s: Any = 0.0, **arguments: ArrayLike
    ) -> None:
        if trials is not None:
            arguments, trials = {"trials": trials, **arguments}, validate_parameter("trials", trials, low=1)
            if np.any(trials != np.floor(trials)):
                raise ValueError("`trials` must be whole numbers.")
        super().__init__(Distribution(family, zeros="plain"), {"c": c, "d": d, "s": s}, trials)
        self._arguments = ", ".join(f"{name}={value!r}" for name, value in arguments.items())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._arguments})"


def _validate_log(name: str, value: ArrayLike, low: float = 0.0, high: float = np.inf, closed: bool = False) -> Floats:
    with np.errstate(divide="ignore"):
        return np.log(validate_parameter(name, value, low, high, closed))


def _validate_log_mean(mean: ArrayLike, high: float = 1e40) -> Floats:
    return _validate_log("mean", mean, high=high, closed=True)


class Poisson(ParentDistribution):
    """Counts whose variance is their `mean`."""

    def __init__(self, mean: ArrayLike) -> None:
        super().__init__("poisson", _validate_log_mean(mean), mean=mean)


class NB2(ParentDistribution):
    """Negative binomial counts with variance `mean + mean**2 / size`."""

    def __init__(self, mean: ArrayLike, size: ArrayLike) -> None:
        super().__init__("nb2", _validate_log_mean(mean), _validate_log("size", size), mean=mean, size=size)


class NB1(ParentDistribution):
    """Negative binomial counts with variance `mean * (1 + dispersion)`."""

    def __init__(self, mean: ArrayLike, dispersion: ArrayLike) -> None:
        super().__init__(
            "nb1", _validate_log_mean(mean), _validate_log("dispersion", dispersion), mean=mean, dispersion=dispersion
        )


class Geometric(ParentDistribution):
    """Counts from 0 up with variance `mean + mean**2`."""

    def __init__(self, mean: ArrayLike) -> None:
        super().__init__("geometric", _validate_log_mean(mean), mean=mean)


class GenPoisson(ParentDistribution):
    """Generalised Poisson counts with variance `mean * dispersion`, for `dispersion >= 1`."""

    def __init__(self, mean: ArrayLike, dispersion: ArrayLike) -> None:
        d = _validate_log("dispersion", dispersion, low=1, closed=True)
        super().__init__("genpois", _validate_log_mean(mean), d, mean=mean, dispersion=dispersion)


class ComPoisson(ParentDistribution):
    """Conway-Maxwell-Poisson counts with this `mean`. They vary less than a Poisson's when `nu > 1`."""

    def __init__(self, mean: ArrayLike, nu: ArrayLike) -> None:
        d = -_validate_log("nu", nu, high=np.exp(-MIN_D), closed=True)
        super().__init__("compois", _validate_log_mean(mean, MAX_COUNT), d, mean=mean, nu=nu)


class Binomial(ParentDistribution):
    """Successes in `trials` trials, each with probability `p`."""

    def __init__(self, trials: ArrayLike, p: ArrayLike) -> None:
        super().__init__("binomial", special.logit(validate_parameter("p", p, high=1)), trials=trials, p=p)


class BetaBinomial(ParentDistribution):
    """Successes in `trials` trials whose common probability is beta with mean `p` and this `precision`."""

    def __init__(self, trials: ArrayLike, p: ArrayLike, precision: ArrayLike) -> None:
        c, d = special.logit(validate_parameter("p", p, high=1)), _validate_log("precision", precision)
        super().__init__("betabinomial", c, d, trials, p=p, precision=precision)


class Gamma(ParentDistribution):
    """Positive amounts with variance `mean**2 / shape`."""

    def __init__(self, mean: ArrayLike, shape: ArrayLike) -> None:
        super().__init__(
            "gamma", _validate_log("mean", mean, 1e-40, 1e40), _validate_log("shape", shape), mean=mean, shape=shape
        )


class LogNormal(ParentDistribution):
    """Positive amounts whose logarithm is normal with mean `meanlog` and standard deviation `sdlog`."""

    def __init__(self, meanlog: ArrayLike, sdlog: ArrayLike) -> None:
        c = validate_parameter("meanlog", meanlog, low=-np.inf)
        super().__init__("lognormal", c, _validate_log("sdlog", sdlog), meanlog=meanlog, sdlog=sdlog)


class GenGamma(ParentDistribution):
    """Prentice's generalised gamma with this `mean`. `q = 0` is the lognormal, and `q = sigma` the gamma."""

    def __init__(self, mean: ArrayLike, sigma: ArrayLike, q: ArrayLike) -> None:
        c, d = _validate_log("mean", mean, 1e-40, 1e40), _validate_log("sigma", sigma)
        s = validate_parameter("q", q, -50, 50)
        validate_parameter("sigma * q", np.exp(d) * s, low=-0.999)
        super().__init__("gengamma", c, d, s=s, mean=mean, sigma=sigma, q=q)


class Tweedie(ParentDistribution):
    """Amounts with exact zeros and variance `dispersion * mean**power`, for a `power` between 1 and 2."""

    def __init__(self, mean: ArrayLike, dispersion: ArrayLike, power: ArrayLike) -> None:
        d, s = _validate_log("dispersion", dispersion), validate_parameter("power", power, *POWER_BOUNDS)
        super().__init__("tweedie", _validate_log_mean(mean), d, s=s, mean=mean, dispersion=dispersion, power=power)


class Beta(ParentDistribution):
    """Proportions between 0 and 1 with variance `mean * (1 - mean) / (1 + precision)`."""

    def __init__(self, mean: ArrayLike, precision: ArrayLike) -> None:
        c = special.logit(validate_parameter("mean", mean, high=1, closed=False))
        super().__init__("beta", c, _validate_log("precision", precision), mean=mean, precision=precision)
