"""Any object with a `logpmf`, given Y > 0."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hurdlemix.arrays import Floats
from hurdlemix.distributions.distribution import ignore_float_errors
from hurdlemix.distributions.numerics.special import compute_log1mexp
from hurdlemix.distributions.objects.frozen import FrozenDistribution

_MAX_TERM_COUNT = 1 << 24


class SummedTruncation(FrozenDistribution):
    """A parent known only by its `logpmf`. Everything else comes from a table of its probabilities."""

    discrete = True
    max_value = np.inf

    @ignore_float_errors
    def __init__(self, parent: Any) -> None:
        self._parent = parent
        self._log_positive_probability = compute_log1mexp(-np.asarray(parent.logpmf(0), dtype=float))
        self.shape = self._log_positive_probability.shape

    @ignore_float_errors
    def logpmf(self, y: ArrayLike) -> Floats:
        y = np.asarray(y, dtype=float)
        possible = (y >= 1) & (y == np.floor(y)) & (y < 2.0**63)
        value = self._parent.logpmf(np.where(possible, y, 1).astype(np.int64)) - self._log_positive_probability
        return np.where(possible, value, np.where(np.isnan(y), np.nan, -np.inf))

    def cdf(self, y: ArrayLike) -> Floats:
        y, table = np.asarray(y, dtype=float), self._cumulative
        row = np.clip(np.nan_to_num(y), 0, len(table) - 1).astype(np.intp)
        column = np.arange(table.shape[1]).reshape(self.shape)
        return np.where(np.isnan(y), np.nan, table[row, column])

    def mean(self) -> Floats:
        return np.sum(self._list_counts(len(self._masses)) * self._masses, axis=0)

    def var(self) -> Floats:
        return np.sum((self._list_counts(len(self._masses)) - self.mean()) ** 2 * self._masses, axis=0)

    def _list_counts(self, length: int) -> Floats:
        return np.arange(float(length)).reshape(-1, *(1,) * len(self.shape))

    @cached_property
    def _cumulative(self) -> Floats:
        table = np.cumsum(self._masses.reshape(len(self._masses), -1), axis=0)
        return table / table[-1]

    @cached_property
    def _masses(self) -> Floats:
        length = 64
        while length * self._log_positive_probability.size <= _MAX_TERM_COUNT:
            masses = self.pmf(self._list_counts(length))
            if np.all((np.abs(masses.sum(axis=0) - 1) < 1e-6) & (masses[length // 2 :].sum(axis=0) < 1e-15)):
                return masses
            length *= 2
        raise ValueError(
            f"The parent's probabilities do not add up to 1 within {_MAX_TERM_COUNT:,} terms: "
            "check its `logpmf`, or give it `sf`, `mean` and `var` methods as SciPy's distributions have."
        )


class SciPyTruncation(SummedTruncation):
    """A parent that also has SciPy's `sf`, `mean` and `var`, so that nothing needs summing."""

    def __init__(self, parent: Any) -> None:
        if np.any(parent.sf(-1) < 1):
            raise ValueError(
                "The parent gives negative counts a positive probability: use a distribution on 0, 1, 2, ..."
            )
        super().__init__(parent)
        if hasattr(parent, "support"):
            self.max_value = parent.support()[1]

    def cdf(self, y: ArrayLike) -> Floats:
        return np.clip(1 - self._parent.sf(np.maximum(np.floor(y), 0)) / self._parent.sf(0), 0, 1)

    def mean(self) -> Floats:
        return self._parent.mean() / self._parent.sf(0)

    def var(self) -> Floats:
        zero = np.exp(self._parent.logpmf(0))
        return np.maximum(self._parent.var() / self._parent.sf(0) - zero * self.mean() ** 2, 0)


def truncate_at_zero(parent: Any) -> FrozenDistribution:
    """Return the parent given Y > 0, using its `sf`, `mean` and `var` if it has them."""
    has_moments = all(callable(getattr(parent, name, None)) for name in ("sf", "mean", "var"))
    return (SciPyTruncation if has_moments else SummedTruncation)(parent)
