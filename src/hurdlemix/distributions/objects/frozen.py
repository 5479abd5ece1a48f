"""The base classes of distribution objects."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hurdlemix.arrays import Floats
from hurdlemix.distributions.distribution import Distribution
from hurdlemix.distributions.numerics.jets import Predictors

Seed = int | np.random.Generator | None


class FrozenDistribution:
    """A distribution with fixed parameters. Parameters and arguments broadcast against each other."""

    shape: tuple[int, ...]
    discrete: bool
    max_value: Any

    def logpmf(self, y: ArrayLike) -> Floats:
        """log P(Y = y); for amounts, the log density where y > 0."""
        raise NotImplementedError

    def pmf(self, y: ArrayLike) -> Floats:
        """P(Y = y); for amounts, the density where y > 0."""
        return np.exp(self.logpmf(y))

    def cdf(self, y: ArrayLike) -> Floats:
        """P(Y <= y)."""
        raise NotImplementedError

    def ppf(self, q: ArrayLike) -> Floats:
        """The least y with P(Y <= y) >= q; NaN for q outside 0 to 1."""
        q = np.asarray(q, dtype=float)
        is_interior = (q > self.cdf(0.0)) & (q < 1)
        # The tolerance keeps ppf(cdf(y)) at y when the two sums round differently.
        target = np.where(is_interior, q, 0.0) * (1 - 1e-14 * self.discrete)
        quantiles = self._search_counts(target) if self.discrete else self._search_amounts(target)
        edge = np.where(q == 1, self.max_value, np.where((q >= 0) & (q < 1), 0.0, np.nan))
        return np.where(is_interior, quantiles, edge)[()]

    def mean(self) -> Floats:
        """E[Y]."""
        raise NotImplementedError

    def var(self) -> Floats:
        """Var(Y)."""
        raise NotImplementedError

    def rvs(
        self, size: int | tuple[int, ...] | None = None, seed: Seed = None, *, random_state: Seed = None
    ) -> np.ndarray:
        """Exact random draws: integers for counts, floats for amounts.

        Args:
            size: The shape of the result, to which the parameters must broadcast. By default, their own shape.
            seed: A seed or a NumPy generator.
            random_state: SciPy's name for `seed`.
        """
        shape = self.shape if size is None else np.broadcast_shapes(size)
        if np.broadcast_shapes(shape, self.shape) != shape:
            raise ValueError(f"size={size} cannot hold parameters of shape {self.shape}: end it with that shape.")
        draws = self._sample_values(np.random.default_rng(random_state if seed is None else seed), shape)
        return (draws.astype(np.int64) if self.discrete and np.all(draws < 2.0**63) else draws)[()]

    def _sample_values(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
        return np.asarray(self.ppf(rng.random(shape)))

    def _search_counts(self, target: Floats) -> Floats:
        low, high = np.zeros(target.shape) - 1, np.zeros(target.shape)
        while np.any(is_below := (self.cdf(high) < target) & (high < 2.0**52)):
            low, high = np.where(is_below, high, low), np.where(is_below, 2 * high + 1, high)
        while np.any(high - low > 1):
            middle = np.ceil((low + high) / 2)
            is_reached = self.cdf(middle) >= target
            low, high = np.where(is_reached, low, middle), np.where(is_reached, middle, high)
        return np.where(self.cdf(high) >= target, high, np.inf)

    def _search_amounts(self, target: Floats) -> Floats:
        # Positive floats sort as their bit patterns do, so bisection on those is exact.
        low, high = np.zeros(target.shape, dtype=np.int64), np.full(target.shape, np.inf).view(np.int64)
        for _ in range(63):
            middle = np.asarray(high - (high - low) // 2)
            is_reached = self.cdf(middle.view(float)) >= target
            low, high = np.where(is_reached, low, middle), np.where(is_reached, middle, high)
        return high.view(float)


class FamilyDistribution(FrozenDistribution):
    """One of the built-in families at fixed predictors."""

    def __init__(self, model: Distribution, eta: Predictors, trials: Any = None) -> None:
        self._model, self._eta, self._trials = model, eta, trials
        self.shape = np.broadcast_shapes(*map(np.shape, (*eta.values(), trials)))
        self.discrete = model.family.discrete
        self.max_value = trials if trials is not None else 1.0 if model.family.mean_link == "logit" else np.inf

    def condition_on_positive(self) -> "FamilyDistribution":
        """Return the same distribution given Y > 0."""
        return FamilyDistribution(Distribution(self._model.family.name, zeros="truncated"), self._eta, self._trials)

    def logpmf(self, y: ArrayLike) -> Floats:
        return self._model.logpmf(np.asarray(y, dtype=float), self._eta, self._trials)[()]

    def cdf(self, y: ArrayLike) -> Floats:
        return self._model.cdf(np.asarray(y, dtype=float), self._eta, self._trials)[()]

    def mean(self) -> Floats:
        return self._model.compute_expectation("mean", self._eta, self._trials) + np.zeros(self.shape)

    def var(self) -> Floats:
        return self._model.compute_variance(self._eta, self._trials) + np.zeros(self.shape)

    def _sample_values(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
        return self._model.sample(rng, {**self._eta, "c": np.broadcast_to(self._eta["c"], shape)}, self._trials)


def validate_parameter(
    name: str, value: ArrayLike, low: float = 0.0, high: float = np.inf, closed: bool = True
) -> Floats:
    """Return a copy of a parameter; raise `ValueError` unless it is finite and between `low` and `high`."""
    array = np.array(value, dtype=float)
    inside = (array >= low) & (array <= high) if closed else (array > low) & (array < high)
    if not np.all(is_valid := inside & np.isfinite(array)):
        bounds = [f"{'at least' if closed else 'above'} {low:g}"] * (low > -np.inf)
        bounds += [f"{'at most' if closed else 'below'} {high:g}"] * (high < np.inf)
        raise ValueError(
            f"`{name}` must be {' and '.join(bounds) or 'a number'}, and finite, not {array[~is_valid][0]:g}."
        )
    return array
