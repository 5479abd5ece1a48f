"""The Conway-Maxwell-Poisson terms by interpolation, because summing them for every row is slow.

The (c, d) plane is cut into tiles, each summed once at Chebyshev points when it is first needed. With one d for all
rows, a row of tiles reduces to low-degree polynomials in c. Strong underdispersion, where the terms turn sharply at
every whole mean, and extreme means are summed directly.
"""

from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev

from hurdlemix.arrays import Floats
from hurdlemix.distributions.numerics.compois_series import TERM_NAMES, sum_series
from hurdlemix.distributions.numerics.piecewise import ChebyshevTiles, evaluate_polynomials, get_chebyshev_transform

_MIN_TABULATED_C, _MIN_TABULATED_D = -36.0, -2.0
_C_POINTS, _D_POINTS = 16, 14
_INTERVALS_PER_TILE = 64
_BLOCK_SIZE = 2048


class TermTable:
    """The terms of `TERM_NAMES` at given predictors, each evaluated lazily."""

    def __init__(self, c: Floats, d: Floats) -> None:
        self._cache: dict[str, Floats] = {}
        if uses_univariate_table(d) and np.size(c) and c.min() >= _MIN_TABULATED_C:
            width = _get_tile_width(int(np.floor(d)))
            tiles = ChebyshevTiles(int(c.min() // width), int(c.max() // width), width, _INTERVALS_PER_TILE)
            self._univariate_table, self._location = _build_univariate_table(float(d), tiles), tiles.locate_intervals(c)
        else:
            c, d = np.broadcast_arrays(c, d)
            self._cache = dict(
                zip(TERM_NAMES, _compute_terms(c.ravel(), d.ravel()).reshape(len(TERM_NAMES), *c.shape), strict=True)
            )

    def __getitem__(self, name: str) -> Floats:
        if name not in self._cache:
            self._cache[name] = evaluate_polynomials(
                self._univariate_table[:, TERM_NAMES.index(name)], *self._location, 0
            )[0]
        return self._cache[name]


def uses_univariate_table(d: Floats) -> bool:
    """Return whether one table in c serves every row."""
    return bool(np.ndim(d) == 0 and d >= _MIN_TABULATED_D)


def _compute_terms(c: Floats, d: Floats) -> Floats:
    terms = np.full((len(TERM_NAMES), len(c)), np.nan)
    tiled = (c >= _MIN_TABULATED_C) & (d >= _MIN_TABULATED_D)
    summed = np.flatnonzero(~tiled & np.isfinite(c + d))
    if len(summed):
        distinct, inverse_index = np.unique(c[summed] + 1j * d[summed], return_inverse=True)
        terms[:, summed] = sum_series(distinct.real, distinct.imag)[:, inverse_index]
    in_tiles = np.flatnonzero(tiled)
    for start in range(0, len(in_tiles), _BLOCK_SIZE):
        rows = in_tiles[start : start + _BLOCK_SIZE]
        terms[:, rows] = _interpolate_terms(c[rows], d[rows])
    return terms


def _interpolate_terms(c: Floats, d: Floats) -> Floats:
    bands, d_offsets = np.divmod(d, 1)
    tile_indices, c_offsets = np.divmod(c / _get_tile_width(bands), 1)
    order = np.lexsort((tile_indices, bands))
    bands, tile_indices = bands[order], tile_indices[order]
    along_c = chebyshev.chebvander(2 * c_offsets[order] - 1, _C_POINTS - 1).T
    along_d = chebyshev.chebvander(2 * d_offsets[order] - 1, _D_POINTS - 1).T
    changes = np.flatnonzero((np.diff(bands) != 0) | (np.diff(tile_indices) != 0)) + 1
    terms = np.empty((len(TERM_NAMES), len(c)))
    for start, stop in pairwise([0, *changes, len(c)]):
        at_c = _build_tile(int(tile_indices[start]), int(bands[start])) @ along_c[:, start:stop]
        terms[:, order[start:stop]] = np.einsum("tdn,dn->tn", at_c, along_d[:, start:stop])
    return terms


def _get_tile_width(band: Any) -> Any:
    """Return 2, narrowing fourfold with each band of underdispersion."""
    return 2 * 4.0 ** np.minimum(band, 0)


@lru_cache(maxsize=1024)
def _build_tile(tile_index: int, band: int) -> Floats:
    """Return Chebyshev coefficients of shape (terms, degree in d, degree in c)."""
    along_c = ChebyshevTiles(tile_index, tile_index, _get_tile_width(band), _INTERVALS_PER_TILE)
    along_d = ChebyshevTiles(band, band, 1.0, 1)
    c, d = np.meshgrid(along_c.get_nodes(_C_POINTS), along_d.get_nodes(_D_POINTS))
    return (
        get_chebyshev_transform(_D_POINTS).T
        @ sum_series(c.ravel(), d.ravel()).reshape(-1, *c.shape)
        @ get_chebyshev_transform(_C_POINTS)
    )


@lru_cache(maxsize=8)
def _build_univariate_table(d: float, tiles: ChebyshevTiles) -> Floats:
    """Return polynomial coefficients of shape (powers, terms, intervals), at one d."""
    band = int(np.floor(d))
    basis = np.cos(np.arange(_D_POINTS) * np.arccos(2 * (d - band) - 1))
    stacked = np.stack([_build_tile(tile_index, band) for tile_index in range(tiles.first, tiles.last + 1)], axis=1)
    return tiles.convert_to_polynomials(basis @ stacked)
