"""Matern fields: a Gaussian density on knots, and kriging from the nearest knots to every other location.

Up to `MAX_EXACT_COUNT` knots in a replicate have their exact density. More are cut into strips that form a Markov
chain, which keeps the exact covariance within and between adjacent strips.

Every location has variance 1. With `has_noise`, what the knots leave unexplained is independent noise (the modified
predictive process of Finley et al. 2009), which converges fastest to the exact field as knots are added. Without it
the kriging weights are rescaled, so that a field whose resolution the user set has no variation below that scale,
and cannot take the place of the dispersion.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design.types import StructuredRows
from hurdlemix.errors import DataError
from hurdlemix.latent.conditional_blocks import Block, BlockDensity
from hurdlemix.latent.knots import CoordinateFrame, Knots
from hurdlemix.latent.matern_correlation import JITTER, compute_correlations, compute_log_distances
from hurdlemix.latent.process import (
    MAX_PRIOR_ELEMENT_COUNT,
    RANGE_MARGIN,
    Interpolation,
    LatentProcess,
    ProcessParameter,
    ProcessPrior,
    Resolution,
    RowNodes,
)
from hurdlemix.runtime.caching import cached_property

MAX_EXACT_COUNT = 500
CELL_SIZE_RATIO = 1.2  # to the resolution: the density of points that are at least the resolution apart, as in a mesh
_NEIGHBOR_COUNT = 9
_BLOCK_WIDTH = 3  # in rows of knots
_MAX_NEW_KNOT_COUNT, _MAX_PARENT_COUNT = 500, 800  # of one replicate, in prediction
_NEW_KNOTS_PER_RANGE, _PARENT_NEIGHBOR_COUNT = 5, 24
_MIN_EXPLAINED_VARIANCE = 1e-30
_SPACING_SAMPLE_SIZE = 4096
_CHUNK_SIZE = 4096  # rows whose kriging matrices stay in the CPU cache


@dataclass(frozen=True, eq=False)
class MaternProcess(LatentProcess):
    """Independent replicates of a field, with one parameter: the range."""

    nu: float
    frame: CoordinateFrame
    knots: Knots
    blocks: tuple[Block, ...]
    resolution: Resolution = Resolution(0.0)  # noqa: RUF009 (a tuple)

    @classmethod
    def from_nodes(cls, nodes: StructuredRows, nu: float, resolution: Resolution) -> "MaternProcess":
        """Return the field at `resolution`, whose spacing becomes 0 if it merges no locations."""
        frame = CoordinateFrame.from_points(nodes.coordinates[:, :2])
        locations = Knots(frame.normalize_points(nodes.coordinates[:, :2]), nodes.codes).thin_points(0)
        knots = locations.thin_points(CELL_SIZE_RATIO * resolution.spacing / frame.scale)
        blocks = tuple(block for indices in knots.split_by_code() for block in _partition_knots(knots.points, indices))
        if sum((len(each.parents) + len(each.members)) ** 2 for each in blocks) / 2 > MAX_PRIOR_ELEMENT_COUNT:
            raise DataError(
                f"A matern field with {len(knots):,} knots has a precision matrix past the limit of "
                f"{MAX_PRIOR_ELEMENT_COUNT:,} elements: give a larger resolution=, in the coordinates' units."
            )
        return cls(nu, frame, knots, blocks, resolution if len(knots) < len(locations) else Resolution(0.0))

    @property
    def node_count(self) -> int:
        return len(self.knots)

    @cached_property
    def parameters(self) -> tuple[ProcessParameter, ...]:
        gaps = self.knots.find_neighbors(self.knots, 2)[0][:, 1] * self.frame.scale
        diameter = max(float(np.hypot(*np.ptp(self.knots.points, axis=0))), 1.0) * self.frame.scale
        spacing = min(max(float(np.median(gaps.clip(max=diameter))), self.resolution.spacing), diameter)
        start = max(diameter / 5, min(3 * spacing, diameter))
        parameter = ProcessParameter("range", start, spacing / RANGE_MARGIN, diameter * RANGE_MARGIN, spacing)
        # Under the knots' spacing, rescaled kriging weights would make the field a step function.
        return (parameter if self.resolution.has_noise else parameter.raise_lower_bound(spacing),)

    @property
    def precision_pattern(self) -> tuple[Ints, Ints]:
        return self._density.precision_pattern

    @cached_property
    def node_groups(self) -> Ints:
        groups = np.empty(self.node_count, dtype=np.intp)
        for label, block in enumerate(self.blocks):
            groups[block.members] = label
        return groups

    def build_prior(self, parameters: Floats) -> ProcessPrior:
        return self._density.build_prior(partial(self._compute_correlations, parameters))

    def locate_rows(self, rows: StructuredRows) -> RowNodes:
        locations = self._locate_points(rows)
        distances, nearest = self.knots.find_neighbors(locations, 1)
        if not distances.any():
            return RowNodes(nearest)
        # Rows with the same nearest knot share its neighbours, and so their kriging matrix.
        centers, cells = np.unique(nearest[:, 0], return_inverse=True)
        distances, neighbors = self.knots.find_neighbors(self.knots.select_points(centers), _NEIGHBOR_COUNT)
        points, is_missing = self.knots.points[neighbors], np.isinf(distances)
        among = compute_log_distances(points[:, :, np.newaxis], points[:, np.newaxis])
        among[(is_missing[:, np.newaxis] | is_missing[:, :, np.newaxis]) & ~np.eye(_NEIGHBOR_COUNT, dtype=bool)] = (
            np.inf
        )
        to_rows = compute_log_distances(locations.points[:, np.newaxis], points[cells])
        to_rows[is_missing[cells]] = np.inf
        return RowNodes(neighbors[cells], partial(self._interpolate_rows, among, to_rows, cells))

    def extend_nodes(self, rows: StructuredRows, parameters: Floats) -> tuple[LatentProcess, Ints]:
        """Add knots at the new locations or, in a replicate with many, wherever the old knots are sparse."""
        locations = self._locate_points(rows).thin_points(0)
        cell_size = 0.0 if self.resolution.has_noise else CELL_SIZE_RATIO * self.resolution.spacing / self.frame.scale
        is_uncovered = self.knots.find_neighbors(locations, 1)[0][:, 0] > cell_size
        locations = locations.select_points(is_uncovered).thin_points(cell_size)
        knots, blocks, stage = self.knots, list(self.blocks), max(block.stage for block in self.blocks) + 1
        for indices in locations.split_by_code():
            new = locations.select_points(indices)
            # Kriging from the nearest knots jumps between cells, so a long range needs dense knots too.
            finest_spacing = np.ptp(new.points, axis=0).max() / np.sqrt(_MAX_NEW_KNOT_COUNT)
            spacing = min(parameters[0] / _NEW_KNOTS_PER_RANGE / self.frame.scale, finest_spacing)
            spacing = max(spacing, self.resolution.spacing / self.frame.scale)
            while len(new) > _MAX_NEW_KNOT_COUNT:
                new = locations.select_points(indices).thin_points(spacing)
                new = new.select_points(self.knots.find_neighbors(new, 1)[0][:, 0] > spacing / 2)
                spacing = 1.2 * spacing
            if len(new):
                blocks += self._condition_new_knots(new, stage, len(knots))
                knots = knots.append_points(new)
        return replace(self, knots=knots, blocks=tuple(blocks)), np.arange(self.node_count)

    def _condition_new_knots(self, new: Knots, stage: int, first_index: int) -> Iterator[Block]:
        """Yield blocks for one replicate's `new` knots, given all its old knots or, if those are many, the nearest."""
        old = np.flatnonzero(self.knots.codes == new.codes[0])
        if len(old) <= _MAX_PARENT_COUNT:
            yield Block(stage, old, first_index + np.arange(len(new)))
            return
        neighbors = self.knots.find_neighbors(new, _PARENT_NEIGHBOR_COUNT)[1]
        block_count = -(-2 * len(np.unique(neighbors)) // _MAX_PARENT_COUNT)
        previous: Ints = old[:0]
        for offset, members in enumerate(np.array_split(_sort_along_longer_axis(new.points), block_count)):
            parents = np.append(np.unique(neighbors[members]), first_index + previous)
            yield Block(stage + offset, parents, first_index + members)
            previous = members

    @cached_property
    def _density(self) -> BlockDensity:
        return BlockDensity(self.knots.points, self.blocks)

    def _locate_points(self, rows: StructuredRows) -> Knots:
        return Knots(self.frame.normalize_points(rows.coordinates[:, :2]), rows.codes)

    def _compute_correlations(self, parameters: Floats, log_distances: Floats) -> tuple[Floats, Floats]:
        return compute_correlations(log_distances + np.log(self.frame.scale), self.nu, parameters[0])

    def _interpolate_rows(self, among: Floats, to_rows: Floats, cells: Ints, parameters: Floats) -> Interpolation:
        """Krige, given log distances `among` each cell's neighbours (cell_count, m, m) and `to_rows` (row_count, m)."""
        matrices, changes = self._compute_correlations(parameters, among)
        inverses = np.linalg.inv(matrices)
        weights, derivatives = np.empty((2, *to_rows.shape))
        explained, slopes = np.empty((2, len(cells)))  # the slopes are of the unexplained variance
        for start in range(0, len(cells), _CHUNK_SIZE):
            rows = slice(start, start + _CHUNK_SIZE)
            covariances, covariance_slopes = self._compute_correlations(parameters, to_rows[rows])
            inverse = inverses[cells[rows]]
            weights[rows] = np.einsum("nab,nb->na", inverse, covariances)
            residuals = covariance_slopes - np.einsum("nab,nb->na", changes[cells[rows]], weights[rows])
            derivatives[rows] = np.einsum("nab,nb->na", inverse, residuals)
            explained[rows] = np.einsum("na,na->n", weights[rows], covariances)
            slopes[rows] = -np.einsum("na,na->n", weights[rows], covariance_slopes + residuals)
        if self.resolution.has_noise:
            return Interpolation(weights, (1 + JITTER - explained).clip(0), derivatives[np.newaxis], slopes[np.newaxis])
        explained = explained[:, np.newaxis] + _MIN_EXPLAINED_VARIANCE
        derivatives = (derivatives + weights * slopes[:, np.newaxis] / (2 * explained)) / np.sqrt(explained)
        return Interpolation(weights / np.sqrt(explained), 0 * slopes, derivatives[np.newaxis], 0 * slopes[np.newaxis])


def compute_location_spacing(nodes: StructuredRows) -> float:
    """Return the median spacing of distinct locations within a replicate or time, or 0 if it is undefined.

    It is the step of a square grid, and about 1 / sqrt(density) for scattered locations. Close pairs lower it.
    """
    frame = CoordinateFrame.from_points(nodes.coordinates[:, :2])
    replicates = np.unique(nodes.coordinates[:, 2], return_inverse=True)[1] if nodes.coordinates.shape[1] > 2 else 0
    locations = Knots(frame.normalize_points(nodes.coordinates[:, :2]), nodes.codes + replicates)
    sample = locations.select_points(np.arange(0, len(locations), 1 + len(locations) // _SPACING_SAMPLE_SIZE))
    distances = locations.find_neighbors(sample, 5)[0]
    spacing = np.median(np.minimum(2 * distances[:, 1], distances[:, 4])) * frame.scale
    return float(spacing) if np.isfinite(spacing) else 0.0


def _sort_along_longer_axis(points: Floats) -> Ints:
    axis = int(points.std(axis=0).argmax())
    return np.lexsort((points[:, 1 - axis], points[:, axis]))


def _partition_knots(points: Floats, indices: Ints) -> Iterator[Block]:
    """Yield one replicate's blocks, in order along the longer axis of its knots `points[indices]`."""
    block_count = 1 if len(indices) <= MAX_EXACT_COUNT else int(np.sqrt(len(indices)) / _BLOCK_WIDTH)
    ordered = indices[_sort_along_longer_axis(points[indices])]
    for stage, (parents, members) in enumerate(pairwise([indices[:0], *np.array_split(ordered, block_count)])):
        yield Block(stage, parents, members)
