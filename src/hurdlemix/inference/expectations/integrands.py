"""The two functions of the predictors whose product is averaged."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.distributions import Distribution
from hurdlemix.inference.dual import DualArray
from hurdlemix.inference.expectations.kinds import SECOND_MOMENT, SQUARED_POSITIVE_MEAN, FactorPowers
from hurdlemix.inference.predictors import Predictors
from hurdlemix.inference.quadrature import RowSelection
from hurdlemix.linalg.finite_differences import compute_derivative

FORWARD_STEP = 1e-6

MeanFunction = Callable[[Floats], Floats]  # maps c (..., row_count) to the conditional mean


@dataclass(frozen=True)
class Integrand:
    """The occurrence factor and the conditional mean of some rows, each raised to `power`."""

    distribution: Distribution
    predictors: Predictors
    power: int

    def compute_factor(self, powers: FactorPowers, o: Floats) -> Floats:
        link = self.distribution.link
        factor = link.compute_probability(o) if powers.probability else np.ones_like(o)
        if powers.scale:
            factor *= link.compute_mean_scale(o) ** powers.scale
        return factor if self.power == 1 else factor**self.power

    def make_mean_function(self, kind: str | None, rows: RowSelection) -> MeanFunction:
        return partial(self._compute_mean, kind, self.predictors.get_auxiliary_values(rows), rows)

    def differentiate_in_auxiliary(
        self, kind: str | None, rows: RowSelection, functional: Callable[[MeanFunction], Floats], value: Floats
    ) -> list[Floats]:
        """Return the derivatives of `value = functional(mean function)` in the predictors of `list_auxiliary_keys`."""
        auxiliary = self.predictors.get_auxiliary_values(rows)

        def evaluate_functional(key: str, offset: float) -> Floats:
            return functional(partial(self._compute_mean, kind, auxiliary | {key: auxiliary[key] + offset}, rows))

        keys = self.list_auxiliary_keys(kind)
        return [compute_derivative(partial(evaluate_functional, key), FORWARD_STEP, value) for key in keys]

    def list_auxiliary_keys(self, kind: str | None) -> list[str]:
        """Return the keys of the auxiliary predictors in which the conditional mean needs a derivative."""
        if kind is None or (kind == "parent_mean" and self.distribution.family.discrete):
            return []
        return [key for key, predictor in self.predictors.auxiliary.items() if predictor.partials]

    def pair_with_auxiliary(self, kind: str | None, derivatives: Floats) -> list[tuple[Floats, DualArray]]:
        """Return arguments of `apply_chain_rule`, given `derivatives` (key_count, row_count) in those predictors."""
        predictors = [self.predictors.auxiliary[key] for key in self.list_auxiliary_keys(kind)]
        return list(zip(derivatives, predictors, strict=True))

    def list_mean_inputs(self) -> list[Floats]:
        """Return the arrays (row_count,), other than c, on which a conditional mean depends."""
        trials = self.predictors.trials
        return [*self.predictors.get_auxiliary_values().values(), *([] if trials is None else [trials])]

    def mask_certain_zeros(self, average: DualArray, powers: FactorPowers) -> DualArray:
        """Return `average` with 0 wherever q is 0, even if the conditional mean is not estimable there."""
        return average.apply_mask(self.predictors.components[0].o.value != -np.inf) if powers.probability else average

    def _compute_mean(self, kind: str | None, auxiliary: dict[str, Floats], rows: RowSelection, c: Floats) -> Floats:
        eta, trials = {"c": c, **auxiliary}, self.predictors.get_trials(rows)
        compute_expectation = partial(self.distribution.compute_expectation, eta=eta, trials=trials)
        if kind == SECOND_MOMENT:
            return self.distribution.compute_variance(eta, trials) + compute_expectation("mean") ** 2
        if kind == SQUARED_POSITIVE_MEAN:
            return compute_expectation("mean") * compute_expectation("positive_mean")
        value = np.ones_like(c) if kind is None else compute_expectation(kind)
        return value if self.power == 1 else value**self.power
