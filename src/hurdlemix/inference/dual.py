"""Forward-mode differentiation of per-row values, for the delta method.

A prediction depends on the parameters only through a few moments of its row. Derivatives are kept with respect to
those moments, and multiplied out to the parameters once, at the end.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hurdlemix.arrays import Flags, Floats, Ints
from hurdlemix.runtime.caching import cached_property


@dataclass(frozen=True, eq=False)
class ParameterSource:
    """The derivatives of one row moment with respect to `theta[parameter_slice]`."""

    parameter_slice: slice
    jacobian: Floats  # (parameter_count, row_count)


@dataclass(frozen=True, eq=False)
class EffectSource:
    """The derivatives of one row moment with respect to the random effects, which are sparse."""

    effect_indices: Ints  # (entry_count, row_count), in the vector of `JointEffects`
    jacobian: Floats  # (entry_count, row_count)

    def sum_rows(self, weights: Floats) -> tuple[Ints, Floats]:
        """Return the distinct effect indices, and the weighted sum of the rows' derivatives for each."""
        indices, inverse = self._distinct_indices
        sums = np.bincount(inverse.ravel(), (self.jacobian * weights).ravel(), len(indices))
        return indices, np.asarray(sums, dtype=float)

    @cached_property
    def _distinct_indices(self) -> tuple[Ints, Ints]:
        return np.unique(self.effect_indices, return_inverse=True)


Source = ParameterSource | EffectSource


@dataclass(frozen=True, eq=False)
class DualArray:
    """A value for each row, and its partial derivatives with respect to the sources that it depends on."""

    value: Floats
    partials: dict[Source, Any] = field(default_factory=dict)

    def __add__(self, other: DualArray) -> DualArray:
        return apply_chain_rule(self.value + other.value, (1.0, self), (1.0, other))

    def __sub__(self, other: DualArray) -> DualArray:
        return apply_chain_rule(self.value - other.value, (1.0, self), (-1.0, other))

    def __mul__(self, other: DualArray) -> DualArray:
        return apply_chain_rule(self.value * other.value, (other.value, self), (self.value, other))

    def __truediv__(self, other: DualArray) -> DualArray:
        ratio = self.value / other.value
        return apply_chain_rule(ratio, (1 / other.value, self), (-ratio / other.value, other))

    def apply_mask(self, row_mask: Flags) -> DualArray:
        """Return a copy that is a constant zero outside `row_mask`, even where it was NaN."""
        if row_mask.all():
            return self
        partials = {source: np.where(row_mask, partial, 0.0) for source, partial in self.partials.items()}
        return DualArray(np.where(row_mask, self.value, 0.0), partials)

    def add_source(self, source: Source, partial: Any = 1.0) -> DualArray:
        return DualArray(self.value, self.partials | {source: partial})

    def compute_jacobian(self, parameter_count: int) -> Floats:
        """Return the derivatives in theta: (row_count, parameter_count)."""
        jacobian = np.zeros((parameter_count, len(self.value)))
        for source, partial in self.partials.items():
            if isinstance(source, ParameterSource):
                jacobian[source.parameter_slice] += source.jacobian * partial
        return jacobian.T

    def sum_gradients(self, weights: Floats, parameter_count: int) -> Floats:
        """Return the gradient in theta of `weights @ value`."""
        gradient = np.zeros(parameter_count)
        for source, partial in self.partials.items():
            if isinstance(source, ParameterSource):
                gradient[source.parameter_slice] += source.jacobian @ (weights * partial)
        return gradient

    def sum_effect_gradients(self, weights: Floats) -> Iterator[tuple[Ints, Floats]]:
        """Yield the indices and values whose sum is the gradient of `weights @ value` in the random effects."""
        for source, partial in self.partials.items():
            if isinstance(source, EffectSource):
                yield source.sum_rows(weights * partial)


def make_dual(value: Floats, parameter_slice: slice, jacobian: Floats) -> DualArray:
    """Return a row moment whose derivatives in `theta[parameter_slice]` are `jacobian`."""
    return DualArray(value, {ParameterSource(parameter_slice, jacobian): 1.0} if jacobian.any() else {})


def apply_chain_rule(value: Floats, *arguments: tuple[Any, DualArray | None]) -> DualArray:
    """Return a function's `value` with derivatives, given pairs of a partial derivative and its argument."""
    partials: dict[Source, Any] = {}
    for derivative, argument in arguments:
        for source, partial in argument.partials.items() if argument else ():
            term = derivative * partial
            partials[source] = partials[source] + term if source in partials else term
    return DualArray(value, partials)


def select_dual(row_mask: Flags, if_true: DualArray, if_false: DualArray) -> DualArray:
    """`np.where` for dual arrays."""
    return if_true.apply_mask(row_mask) + if_false.apply_mask(~row_mask)
