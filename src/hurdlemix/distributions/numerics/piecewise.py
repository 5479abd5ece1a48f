"""Piecewise polynomials on a uniform grid, for fast evaluation of a smooth function and its derivatives."""

from dataclasses import dataclass
from functools import cache
from math import factorial

import numpy as np
from numpy.polynomial import chebyshev

from hurdlemix.arrays import Floats, Ints

_COEFFICIENT_COUNT = 5


@dataclass(frozen=True)
class UniformGrid:
    """Intervals of width `step`, centred on `first * step` to `last * step`."""

    first: int
    last: int
    step: float

    @property
    def centres(self) -> Floats:
        return np.arange(self.first, self.last + 1) * self.step

    def locate_intervals(self, x: Floats) -> tuple[Ints, Floats]:
        """Return each point's interval index and offset from its centre. The end intervals are unbounded."""
        nearest = np.minimum(np.maximum(np.rint(x * (1 / self.step)), self.first), self.last)
        return (nearest - self.first).astype(np.intp), x - nearest * self.step


def evaluate_polynomials(coefficients: Floats, interval: Ints, offset: Floats, max_order: int) -> list[Floats]:
    """Return the value and `max_order` derivatives by Horner's rule, for `coefficients` (powers, intervals)."""
    if coefficients.flags.c_contiguous:  # otherwise one `take` would first copy the whole table
        terms = list(coefficients.take(interval, axis=1, mode="clip"))
    else:
        terms = [row.take(interval, mode="clip") for row in coefficients]
    for rank in range(max_order + 1):
        for power in range(len(terms) - 2, rank - 1, -1):
            terms[power] += terms[power + 1] * offset
    for rank in range(2, max_order + 1):
        terms[rank] *= factorial(rank)
    return terms[: max_order + 1]


@dataclass(frozen=True)
class ChebyshevTiles:
    """Tiles `first` to `last` of equal `width`, each with a Chebyshev series and `interval_count` subintervals."""

    first: int
    last: int
    width: float
    interval_count: int

    def get_nodes(self, count: int) -> Floats:
        """Return the Chebyshev nodes, of shape (tiles, count)."""
        return (np.arange(self.first, self.last + 1)[:, None] + (chebyshev.chebpts1(count) + 1) / 2) * self.width

    def convert_to_polynomials(self, series: Floats) -> Floats:
        """Convert `series` (..., tiles, degree) to low-degree polynomials (powers, ..., intervals)."""
        matrix = _get_interval_transform(series.shape[-1], self.interval_count, self.width)
        return (series.reshape(-1, series.shape[-1]) @ matrix).reshape(_COEFFICIENT_COUNT, *series.shape[:-2], -1)

    def locate_intervals(self, x: Floats) -> tuple[Ints, Floats]:
        """Return each point's interval index and offset from its centre."""
        step = self.width / self.interval_count
        return UniformGrid(
            self.first * self.interval_count, (self.last + 1) * self.interval_count - 1, step
        ).locate_intervals(x - step / 2)


@cache
def get_chebyshev_transform(count: int) -> Floats:
    """Return the (count, count) matrix that maps values at Chebyshev nodes to coefficients."""
    return np.linalg.inv(chebyshev.chebvander(chebyshev.chebpts1(count), count - 1)).T


@cache
def _get_interval_transform(count: int, interval_count: int, width: float) -> Floats:
    nodes = chebyshev.chebpts1(_COEFFICIENT_COUNT)
    inside = (2 * np.arange(interval_count) + 1 + nodes[:, None]) / interval_count - 1
    fit = (
        np.linalg.inv(np.vander(nodes, increasing=True))
        / (width / interval_count / 2) ** np.arange(_COEFFICIENT_COUNT)[:, None]
    )
    return np.ascontiguousarray(np.einsum("pi,icm->pmc", fit, chebyshev.chebvander(inside, count - 1)))
