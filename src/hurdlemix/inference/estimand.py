"""The one representation of anything that is estimated from a fit: values and their Jacobians."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from hurdlemix.arrays import Floats


class EffectCovariance(Protocol):
    """The joint posterior covariance of a vector of `size` random effects."""

    size: int

    def compute_covariance(self, jacobian: Any, is_diagonal: bool) -> Floats: ...


@dataclass(frozen=True)
class Estimand:
    """Functions of the parameters and, in the scopes that use the groups, of the random effects.

    Their covariance is the fit's covariance of theta through `jacobian`, plus the joint posterior covariance of the
    effects through `effect_jacobian`.

    Attributes:
        values: (estimand_count,)
        jacobian: (estimand_count, parameter_count)
        bounds: (estimand_count, 2): the range of each value.
        effect_jacobian: Sparse (estimand_count, joint_effects.size), or `None` with `joint_effects`.
    """

    values: Floats
    jacobian: Floats
    bounds: Floats
    effect_jacobian: Any = None
    joint_effects: EffectCovariance | None = None

    def apply_matrix(self, matrix: Any) -> Estimand:
        """Return `matrix @ self` for a sparse matrix, whose absent entries ignore NaN. Nonnegative ones keep bounds."""
        bounds = matrix @ self.bounds if np.all(matrix.data >= 0) else _make_unbounded(matrix.shape[0])
        effects = None if self.effect_jacobian is None else matrix @ self.effect_jacobian
        return Estimand(matrix @ self.values, matrix @ self.jacobian, bounds, effects, self.joint_effects)

    def apply_function(self, values: Floats, derivatives: Any) -> Estimand:
        """Return an elementwise function of this estimand, given its `values` and `derivatives`."""
        slopes = np.broadcast_to(derivatives, values.shape)[:, np.newaxis]
        effects = None if self.effect_jacobian is None else self.effect_jacobian.multiply(slopes).tocsr()
        return Estimand(values, self.jacobian * slopes, _make_unbounded(len(values)), effects, self.joint_effects)

    def log(self) -> Estimand:
        """Return the logarithm. A value of 0 is constant, at minus infinity."""
        return self.apply_function(np.log(self.values), np.where(self.values == 0, 0, 1 / self.values))

    def scale(self, factors: Any) -> Estimand:
        return self.apply_function(self.values * factors, factors)

    def __add__(self, other: Estimand) -> Estimand:
        effects = None if self.effect_jacobian is None else self.effect_jacobian + other.effect_jacobian
        values, jacobian = self.values + other.values, self.jacobian + other.jacobian
        return Estimand(values, jacobian, self.bounds + other.bounds, effects, self.joint_effects)

    def __sub__(self, other: Estimand) -> Estimand:
        return self + other.scale(-1.0)

    def __getitem__(self, indices: Any) -> Estimand:
        effects = None if self.effect_jacobian is None else self.effect_jacobian[indices]
        selected = self.values[indices], self.jacobian[indices], self.bounds[indices]
        return Estimand(*selected, effects, self.joint_effects)

    def with_bounds(self, bounds: Floats) -> Estimand:
        return replace(self, bounds=bounds)

    def compute_effect_covariance(self, is_diagonal: bool = True) -> Floats:
        """Return the covariance that is due to the random effects, or its diagonal."""
        if self.joint_effects is None:
            return np.zeros((len(self.values),) * (1 if is_diagonal else 2))
        return self.joint_effects.compute_covariance(self.effect_jacobian, is_diagonal)


def concatenate_estimands(estimands: Sequence[Estimand]) -> Estimand:
    from scipy import sparse

    first = estimands[0]
    arrays = (np.concatenate([getattr(each, name) for each in estimands]) for name in ("values", "jacobian", "bounds"))
    effects = [each.effect_jacobian for each in estimands]
    stacked = None if first.effect_jacobian is None else sparse.csr_array(sparse.vstack(effects))
    return Estimand(next(arrays), next(arrays), next(arrays), stacked, first.joint_effects)


def make_unbounded_estimand(values: Floats, jacobian: Floats) -> Estimand:
    return Estimand(values, jacobian, _make_unbounded(len(values)))


def _make_unbounded(count: int) -> Floats:
    return np.tile([-np.inf, np.inf], (count, 1))
