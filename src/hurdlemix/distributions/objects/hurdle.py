"""The hurdle distribution as an object."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hurdlemix.arrays import Floats
from hurdlemix.distributions.distribution import ignore_float_errors
from hurdlemix.distributions.objects.foreign import truncate_at_zero
from hurdlemix.distributions.objects.frozen import FamilyDistribution, FrozenDistribution, validate_parameter


class Hurdle(FrozenDistribution):
    """Zero with probability `1 - occurrence`; otherwise a draw from `parent` given that it is positive.

    It has `pmf`, `logpmf`, `cdf`, `ppf`, `mean`, `var` and `rvs`, all of which broadcast.

    Args:
        occurrence: P(Y > 0).
        parent: `Poisson` or another built-in parent, a frozen SciPy distribution of counts, or any object whose
            `logpmf` takes an array of counts. Its own probability of zero only normalises.

    Raises:
        ValueError: If `occurrence` is not a probability, or the parent has no `logpmf` or is always zero.

    Example:
        >>> round(float(Hurdle(occurrence=0.5, parent=Poisson(mean=0.5)).mean()), 4)
        0.6354
    """

    @ignore_float_errors
    def __init__(self, occurrence: ArrayLike, parent: Any) -> None:
        self.occurrence, self.parent = validate_parameter("occurrence", occurrence, high=1), parent
        if isinstance(parent, type) or not callable(getattr(parent, "logpmf", None)):
            raise ValueError("`parent` needs a `logpmf`: give a distribution such as Poisson(mean=2) or Gamma(2, 1).")
        log_zero = np.asarray(parent.logpmf(0))
        if np.isnan(log_zero).any():
            raise ValueError("The parent's `logpmf(0)` is NaN: check its parameters.")
        if np.any(log_zero >= 0):
            raise ValueError("The parent is always zero (f(0) = 1), so it has no positive part: raise its mean.")
        self._positives = (
            parent.condition_on_positive() if isinstance(parent, FamilyDistribution) else truncate_at_zero(parent)
        )
        self.shape = np.broadcast_shapes(self.occurrence.shape, self._positives.shape)
        self.discrete, self.max_value = (
            self._positives.discrete,
            np.where(self.occurrence, self._positives.max_value, 0),
        )

    def __repr__(self) -> str:
        return f"Hurdle(occurrence={self.occurrence}, parent={self.parent!r})"

    @ignore_float_errors
    def logpmf(self, y: ArrayLike) -> Floats:
        positive = np.log(self.occurrence) + self._positives.logpmf(y)
        return np.where(np.asarray(y) == 0, np.log1p(-self.occurrence), positive)[()]

    def cdf(self, y: ArrayLike) -> Floats:
        return np.where(np.asarray(y) < 0, 0.0, 1 - self.occurrence + self.occurrence * self._positives.cdf(y))[()]

    def mean(self) -> Floats:
        return self.occurrence * self._positives.mean()

    def var(self) -> Floats:
        return self.occurrence * (self._positives.var() + (1 - self.occurrence) * self._positives.mean() ** 2)

    def _sample_values(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
        return np.where(
            rng.random(shape) < self.occurrence, np.asarray(self._positives._sample_values(rng, shape)), 0.0
        )
