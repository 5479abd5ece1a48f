"""A field that evolves in time, with the Kronecker product of a temporal and a spatial precision."""

from dataclasses import dataclass, replace

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design.types import StructuredRows
from hurdlemix.errors import DataError
from hurdlemix.latent.process import (
    MAX_PRIOR_ELEMENT_COUNT,
    Interpolation,
    LatentProcess,
    ProcessParameter,
    ProcessPrior,
    RowNodes,
)
from hurdlemix.runtime.caching import cached_property


@dataclass(frozen=True, eq=False)
class SeparableProcess(LatentProcess):
    """Nodes are ordered by time, then by space. The last coordinate is the time, and so are the last parameters."""

    space: LatentProcess
    time: LatentProcess

    def __post_init__(self) -> None:
        object.__setattr__(self, "resolution", self.space.resolution)
        if 3 * self.time.node_count * len(self.space.precision_pattern[0]) > 2 * MAX_PRIOR_ELEMENT_COUNT:
            raise DataError(
                f"A space-time field with {self.space.node_count:,} knots at {self.time.node_count:,} times has a "
                f"precision matrix past the limit of {2 * MAX_PRIOR_ELEMENT_COUNT:,} elements: give a larger "
                "resolution=, or use coarser times."
            )

    @property
    def node_count(self) -> int:
        return self.space.node_count * self.time.node_count

    @property
    def parameters(self) -> tuple[ProcessParameter, ...]:
        return self.space.parameters + self.time.parameters

    @cached_property
    def precision_pattern(self) -> tuple[Ints, Ints]:
        times = [indices[:, np.newaxis] * self.space.node_count for indices in self.time.precision_pattern]
        spaces, (is_lagged, is_distant) = self.space.precision_pattern, self._off_diagonal_masks
        rows, columns = (
            np.append(times[side] + spaces[side], times[side][is_lagged] + spaces[1 - side][is_distant]).astype(
                np.int32
            )
            for side in (0, 1)
        )
        return rows, columns

    @property
    def node_groups(self) -> Ints:
        groups = self.space.node_groups
        return (np.arange(self.time.node_count)[:, np.newaxis] * (groups.max() + 1) + groups).ravel()

    def build_prior(self, parameters: Floats) -> ProcessPrior:
        split, space_count, time_count = len(self.space.parameters), self.space.node_count, self.time.node_count
        space, time = self.space.build_prior(parameters[:split]), self.time.build_prior(parameters[split:])

        def multiply_covariance(vectors: Floats) -> Floats:
            by_time = time.multiply_covariance(vectors.reshape(time_count, -1)).reshape(time_count, space_count, -1)
            by_space = space.multiply_covariance(by_time.swapaxes(0, 1).reshape(space_count, -1))
            return by_space.reshape(space_count, time_count, -1).swapaxes(0, 1).reshape(vectors.shape)

        derivatives = [self._multiply_elements(time.precision, each) for each in space.precision_derivatives]
        derivatives += [self._multiply_elements(each, space.precision) for each in time.precision_derivatives]
        return ProcessPrior(
            self._multiply_elements(time.precision, space.precision),
            np.array(derivatives),
            time_count * space.log_determinant + space_count * time.log_determinant,
            np.append(time_count * space.log_determinant_gradient, space_count * time.log_determinant_gradient),
            multiply_covariance,
        )

    def locate_rows(self, rows: StructuredRows) -> RowNodes:
        space = self.space.locate_rows(rows)
        indices = self.time.locate_rows(select_times(rows)).node_indices * self.space.node_count + space.node_indices

        def interpolate_rows(parameters: Floats) -> Interpolation:
            assert space.interpolate is not None
            spatial = space.interpolate(parameters[: len(self.space.parameters)])
            padding = (0, len(self.time.parameters))
            return replace(
                spatial,
                weight_derivatives=np.pad(spatial.weight_derivatives, (padding, (0, 0), (0, 0))),
                residual_derivatives=np.pad(spatial.residual_derivatives, (padding, (0, 0))),
            )

        return RowNodes(indices, interpolate_rows if space.interpolate else None)

    def extend_nodes(self, rows: StructuredRows, parameters: Floats) -> tuple[LatentProcess, Ints]:
        split = len(self.space.parameters)
        space, space_indices = self.space.extend_nodes(rows, parameters[:split])
        time, time_indices = self.time.extend_nodes(select_times(rows), parameters[split:])
        return SeparableProcess(space, time), (time_indices[:, np.newaxis] * space.node_count + space_indices).ravel()

    @cached_property
    def _off_diagonal_masks(self) -> tuple[np.ndarray, np.ndarray]:
        """A product of two off-diagonal elements stands for two distinct pairs of nodes."""
        return np.not_equal(*self.time.precision_pattern), np.not_equal(*self.space.precision_pattern)

    def _multiply_elements(self, time: Floats, space: Floats) -> Floats:
        is_lagged, is_distant = self._off_diagonal_masks
        return np.append(np.outer(time, space), np.outer(time[is_lagged], space[is_distant]))


def select_times(rows: StructuredRows) -> StructuredRows:
    return StructuredRows(rows.coordinates[:, -1:], rows.codes)
