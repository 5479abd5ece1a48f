"""Each row's prediction of any kind: on its posterior's grid if it has one, and otherwise over a normal."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.distributions import Distribution
from hurdlemix.inference.dual import DualArray, select_dual
from hurdlemix.inference.expectations.grid import GridAverager
from hurdlemix.inference.expectations.integrands import Integrand
from hurdlemix.inference.expectations.kinds import FactorPowers, factorize_kind, get_factor_powers
from hurdlemix.inference.expectations.normal import NormalAverager
from hurdlemix.inference.predictors import Predictors
from hurdlemix.inference.quadrature import compute_sd


class Expectations:
    """Averages each kind, raised to `power`, over the predictors of some rows. Results have shape (row_count,)."""

    def __init__(self, distribution: Distribution, predictors: Predictors, power: int = 1) -> None:
        self.distribution, self.predictors, self.power = distribution, predictors, power
        integrand = Integrand(distribution, predictors, power)
        self._normal, self._grid = NormalAverager(integrand), GridAverager(integrand)
        self._averages: dict[str, DualArray] = {}

    def predict(self, kind: str) -> DualArray:
        """Return the prediction of `kind`. The positive mean is the mean divided by P(Y > 0)."""
        predictors, zeros = self.predictors, self.distribution.zeros
        is_separable = predictors.cov is None and len(predictors.components) == 1
        is_separable &= not self.distribution.link.scales_positive_mean
        if kind != "positive_mean" or zeros == "truncated" or (zeros == "hurdle" and is_separable):
            return self.compute_average(kind)
        occurrence = self.compute_average("occurrence")
        ratio = self.compute_average("mean") / occurrence
        # Where no response is positive, or the count part is at its limit, that part alone gives the answer.
        is_regular = (occurrence.value > 0) & ~np.isinf(predictors.components[0].c.value)
        return ratio if is_regular.all() else select_dual(is_regular, ratio, self.compute_average(kind))

    def compute_average(self, kind: str) -> DualArray:
        """Return the average of the value that `kind` has given the effects."""
        if kind not in self._averages:
            mean_kind, powers = self._factorize_kind(kind)
            average = self._average_product(mean_kind, self if any(powers) else None, self.predictors.cov, powers)
            if (sources := self.predictors.effect_sources) is not None and self.power == 1:
                linear = self.predictors.compute_linear_variance(*(average.partials.get(s, 0.0) for s in sources[:2]))
                residual_variance = self._average_square(kind) - average.value**2 - linear
                average = average.add_source(sources[2], compute_sd(residual_variance))
            self._averages[kind] = average
        return self._averages[kind]

    def compute_variance(self, kind: str) -> Floats:
        """Return the variance, over the effects, of the value that `kind` has given them."""
        return np.maximum(self._average_square(kind) - self.compute_average(kind).value ** 2, 0)

    def average_product(self, kind: str, other: "Expectations", cov: DualArray | None) -> DualArray:
        """Average these rows' conditional mean times the occurrence factor of `other`; Cov(c, its o) is `cov`."""
        return self._average_product(kind, other, cov, get_factor_powers(self.distribution, True, kind))

    def _factorize_kind(self, kind: str) -> tuple[str | None, FactorPowers]:
        has_occurrence, mean_kind = factorize_kind(self.distribution, kind)
        return mean_kind, get_factor_powers(self.distribution, has_occurrence, mean_kind)

    def _average_product(
        self, kind: str | None, other: "Expectations | None", cov: DualArray | None, powers: FactorPowers
    ) -> DualArray:
        other_normal, other_grid = (other._normal, other._grid) if other else (None, None)
        if (grids := (other or self).predictors.grids) is None:
            return self._normal.average_product(kind, other_normal, cov, powers)
        average = self._grid.average_product(kind, other_grid, powers)
        if grids.row_mask.all():
            return average
        return select_dual(grids.row_mask, average, self._normal.average_product(kind, other_normal, cov, powers))

    def _average_square(self, kind: str) -> Floats:
        if (grids := self.predictors.grids) is None:
            return self._normal_squares.compute_average(kind).value
        squares = self._grid.average_square(*self._factorize_kind(kind))
        if grids.row_mask.all():
            return squares
        return np.where(grids.row_mask, squares, self._normal_squares.compute_average(kind).value)

    @cached_property
    def _normal_squares(self) -> "Expectations":
        predictors = replace(self.predictors.drop_auxiliary_derivatives(), grids=None)
        return Expectations(self.distribution, predictors, power=2)
