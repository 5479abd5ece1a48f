"""The interface of a latent Gaussian process: its nodes, their prior precision, and their relation to rows.

A process has unit variance. Its scale is in the loadings, which multiply it in the linear predictors, so an SD of zero
is an interior point of the parameter space.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hurdlemix.arrays import Floats, Ints

if TYPE_CHECKING:
    from hurdlemix.design.types import StructuredRows

MAX_RHO = 0.9998
RANGE_MARGIN = 10  # a range's bounds are this factor beyond the spacing and the extent of the nodes
MAX_PRIOR_ELEMENT_COUNT = 30_000_000


class Resolution(NamedTuple):
    """The knots of a spatial field. A `spacing` of 0 makes every location a knot.

    With `has_noise`, the variance that the knots leave unexplained is independent noise; otherwise there is none.
    """

    spacing: float
    has_noise: bool = True


class ProcessParameter(NamedTuple):
    """A parameter named "rho" or "range", with its starting value and bounds in natural units."""

    name: str
    start: float
    lower_bound: float
    upper_bound: float
    min_resolved: float = 0.0  # a range at or under this is too short for the spacing of the nodes

    def raise_lower_bound(self, bound: float) -> ProcessParameter:
        """Return a range that is at least `bound`."""
        if bound <= self.lower_bound:
            return self
        return ProcessParameter(self.name, max(self.start, 2 * bound), bound, self.upper_bound, bound)


@dataclass(frozen=True)
class ProcessPrior:
    """The nodes' precision Q at one value of the parameters. Derivatives are in natural units."""

    precision: Floats  # (element_count,) on `LatentProcess.precision_pattern`
    precision_derivatives: Floats  # (parameter_count, element_count)
    log_determinant: float  # of Q
    log_determinant_gradient: Floats  # (parameter_count,)
    multiply_covariance: Callable[[Floats], Floats]  # inverse(Q) @ v, for v of shape (node_count, k)


@dataclass(frozen=True)
class Interpolation:
    """Each row's value is `weights @ nodes[node_indices]`, plus independent noise with `residual_variances`."""

    weights: Floats  # (row_count, width)
    residual_variances: Floats  # (row_count,)
    weight_derivatives: Floats  # (parameter_count, row_count, width)
    residual_derivatives: Floats  # (parameter_count, row_count)


@dataclass(frozen=True)
class RowNodes:
    """The nodes on which each row depends. Without `interpolate`, the width is 1 and a row's value is its node's."""

    node_indices: Ints  # (row_count, width); the first determines the others, and a repeated one has weight 0
    interpolate: Callable[[Floats], Interpolation] | None = None  # takes the parameters


class LatentProcess(ABC):
    """A Gaussian Markov random field with mean zero. `parameters` arguments have shape (parameter_count,).

    Attributes:
        resolution: Its knots, or `None` if it is not a spatial field.
    """

    resolution: Resolution | None = None

    @property
    @abstractmethod
    def node_count(self) -> int: ...

    @property
    @abstractmethod
    def parameters(self) -> tuple[ProcessParameter, ...]: ...

    @property
    @abstractmethod
    def precision_pattern(self) -> tuple[Ints, Ints]:
        """The row and column indices of Q's elements, each (element_count,).

        An off-diagonal pair is listed in either order and stands for both triangles. Repeated elements are summed.
        """

    @property
    def node_groups(self) -> Ints:
        """Labels 0, 1, ... of shape (node_count,). Nodes with one label are factorised as a dense block."""
        return np.arange(self.node_count)

    @abstractmethod
    def build_prior(self, parameters: Floats) -> ProcessPrior: ...

    @abstractmethod
    def locate_rows(self, rows: StructuredRows) -> RowNodes:
        """Return the nodes of `rows`, which must be training rows or those that were passed to `extend_nodes`."""

    def extend_nodes(self, rows: StructuredRows, parameters: Floats) -> tuple[LatentProcess, Ints]:
        """Return a process that also covers `rows`, and the index in it of each node of this one, (node_count,).

        The marginal prior of the original nodes is unchanged. The default is for a process with a fixed set of nodes.
        """
        return self, np.arange(self.node_count)


def concatenate_groups(processes: Sequence[LatentProcess]) -> Ints:
    """Return `node_groups` for the nodes of all `processes`, end to end."""
    groups = [process.node_groups for process in processes]
    starts = np.cumsum([0, *(labels.max() + 1 for labels in groups)])
    return np.concatenate([labels + start for labels, start in zip(groups, starts, strict=False)])
