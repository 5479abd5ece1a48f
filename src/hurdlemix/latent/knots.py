"""Sets of knots in the plane. Each replicate of a field has its own, and is never a neighbour of another's."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from hurdlemix.arrays import Floats, Ints
from hurdlemix.runtime.caching import cached_property

_LATTICE_STEP = 2.0**-30  # normalised coordinates are rounded to this, so that units and origin change no result
_CELL_OFFSET = 0.4142135623730951  # keeps cell edges off regular sampling grids
_MAX_COORDINATE = 1e6  # a point farther from the data is uncorrelated with them at any permitted range


@dataclass(frozen=True)
class CoordinateFrame:
    """Maps the training locations into the unit square, with one scale for both axes."""

    origin: Floats
    scale: float

    @classmethod
    def from_points(cls, points: Floats) -> "CoordinateFrame":
        return cls(points.min(axis=0), float(np.ptp(points, axis=0).max()) or 1.0)

    def normalize_points(self, points: Floats) -> Floats:
        return _round_to_lattice(((points - self.origin) / self.scale).clip(-_MAX_COORDINATE, _MAX_COORDINATE))


@dataclass(frozen=True, eq=False)
class Knots:
    """Points (count, 2) in normalised coordinates, with the replicate that each belongs to."""

    points: Floats
    codes: Ints

    def __len__(self) -> int:
        return len(self.codes)

    def select_points(self, indices: np.ndarray) -> "Knots":
        return Knots(self.points[indices], self.codes[indices])

    def append_points(self, other: "Knots") -> "Knots":
        return Knots(np.concatenate([self.points, other.points]), np.append(self.codes, other.codes))

    def split_by_code(self) -> list[Ints]:
        """Return the indices of each replicate's points."""
        order = np.argsort(self.codes, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(self.codes[order])) + 1) if len(order) else []

    def thin_points(self, spacing: float) -> "Knots":
        """Return each replicate's centroid in each square cell of side `spacing`; at 0, its distinct points."""
        cells = np.floor(self.points / spacing + _CELL_OFFSET) if spacing > _LATTICE_STEP else self.points
        order = np.lexsort((cells[:, 1], cells[:, 0], self.codes))
        is_first = np.ones(len(order), dtype=bool)
        is_first[1:] = np.diff(cells[order], axis=0).any(axis=1) | (np.diff(self.codes[order]) != 0)
        starts = np.flatnonzero(is_first)
        sums = np.add.reduceat(self.points[order], starts) if len(order) else self.points
        centroids = sums / np.diff(starts, append=len(order))[:, np.newaxis]
        return Knots(_round_to_lattice(centroids), self.codes[order[starts]])

    def find_neighbors(self, queries: "Knots", count: int) -> tuple[Floats, Ints]:
        """Return the distances and indices (query_count, count) of the nearest knots of each query's replicate.

        Where the replicate has too few knots, the distance is infinite and the index repeats the nearest.
        """
        distances, indices = self._tree.query(queries.embed_codes(), list(range(1, count + 1)))
        is_missing = distances > 4 * _MAX_COORDINATE
        return np.where(is_missing, np.inf, distances), np.where(is_missing, indices[:, :1], indices)

    def embed_codes(self) -> Floats:
        return np.column_stack([self.points, self.codes * (8 * _MAX_COORDINATE)])

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.embed_codes())


def _round_to_lattice(points: Floats) -> Floats:
    return np.round(points / _LATTICE_STEP) * _LATTICE_STEP
