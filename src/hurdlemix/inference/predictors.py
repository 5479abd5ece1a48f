"""The distribution of each row's linear predictors.

A row's count and occurrence predictors, c and o, are a bivariate normal, a normal reweighted to its levels' posterior,
or one point for each latent class.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.inference.dual import DualArray, EffectSource, make_dual
from hurdlemix.inference.quadrature import RowSelection, factorize_covariance
from hurdlemix.inference.row_grids import RowGrids
from hurdlemix.runtime.caching import cached_property


@dataclass(frozen=True)
class Component:
    """The means of c and o, and their probability (`None` if there is one component)."""

    c: DualArray
    o: DualArray
    mass: DualArray | None = None


@dataclass(frozen=True)
class Predictors:
    """Each row's linear predictors. A model with no occurrence part has o = +inf.

    Attributes:
        components: One for normal effects; one a class for discrete effects, which have no variance.
        auxiliary: By key, the predictors that have no random effects, such as the dispersion's.
        cov: The covariance of c and o, or `None` if the model makes them independent.
        grids: The departure of the posterior from the normal.
        effect_sources: If the uncertainty of normal effects is tracked: the sources of c, of o, and of the part of a
            prediction that is not linear in them.
    """

    components: tuple[Component, ...]
    auxiliary: Mapping[str, DualArray]
    trials: Floats | None
    var_c: DualArray
    var_o: DualArray
    cov: DualArray | None = None
    grids: RowGrids | None = None
    effect_sources: tuple[EffectSource, EffectSource, EffectSource] | None = None

    @property
    def row_count(self) -> int:
        return len(self.var_c.value)

    @cached_property
    def cholesky_factor(self) -> tuple[Floats, Floats, Floats]:
        cov = np.zeros(self.row_count) if self.cov is None else self.cov.value
        return factorize_covariance(self.var_c.value, self.var_o.value, cov)

    def get_auxiliary_values(self, rows: RowSelection = slice(None)) -> dict[str, Floats]:
        return {key: predictor.value[rows] for key, predictor in self.auxiliary.items()}

    def get_trials(self, rows: RowSelection) -> Floats | None:
        return None if self.trials is None else self.trials[rows]

    def compute_linear_variance(self, derivative_c: Any, derivative_o: Any) -> Floats:
        """Return Var(derivative_c c + derivative_o o)."""
        sd, slope, residual_sd = self.cholesky_factor
        return (derivative_c * sd + derivative_o * slope) ** 2 + (derivative_o * residual_sd) ** 2

    def compute_occurrence_nodes(self, rows: RowSelection) -> Floats:
        """Return o at the nodes (z, z') of `grids`: (row_count, count_node_count or 1, occurrence_node_count)."""
        assert self.grids is not None
        (z, inner_z), (_, slope, residual_sd) = self.grids.nodes, self.cholesky_factor
        nodes = (self.components[0].o.value[rows, np.newaxis] + residual_sd[rows, np.newaxis] * inner_z)[:, np.newaxis]
        return nodes if self.cov is None else nodes + (slope[rows, np.newaxis] * z)[..., np.newaxis]

    def drop_variance(self) -> "Predictors":
        zero = DualArray(np.zeros(self.row_count))
        return replace(self, var_c=zero, var_o=zero, cov=None, grids=None, effect_sources=None)

    def drop_auxiliary_derivatives(self) -> "Predictors":
        """Return a copy with constant auxiliary predictors, whose derivatives each cost one more evaluation."""
        return replace(self, auxiliary={key: DualArray(value) for key, value in self.get_auxiliary_values().items()})

    def parameterize_by_means(self) -> "Predictors":
        """Return the first component's means alone, with (c, o) as the parameter vector."""
        first, ones = self.components[0], np.ones((1, self.row_count))
        point = Component(make_dual(first.c.value, slice(0, 1), ones), make_dual(first.o.value, slice(1, 2), ones))
        return replace(self.drop_variance().drop_auxiliary_derivatives(), components=(point,))
