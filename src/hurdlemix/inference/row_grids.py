"""Carries the levels' non-normal posteriors over to the standardised predictors of any rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from scipy import special

from hurdlemix.arrays import Flags, Floats, Ints
from hurdlemix.inference.quadrature import RowSelection
from hurdlemix.linalg.interpolation import build_lagrange_matrix
from hurdlemix.posterior.grids import PosteriorGrid, get_hermite_rule

_STENCIL_SIZE = 6
_LOG_COMPRESSION = 5.0  # log ratios beyond it are compressed, so that a far node cannot make the interpolant ring


@dataclass(frozen=True)
class RowGrids:
    """The posterior of each row's (z, z'), the standardised predictors of `factorize_covariance`.

    Attributes:
        grids: One with both axes, or one for each axis.
        level_codes: For each grid, (row_count,).
        correlations: (2, row_count): of z and z' with the grid's axes. They are 1 unless random slopes or other
            factors add a normal term.
        row_mask: The rows whose levels were all fitted. The other rows' predictors are normal.
    """

    grids: Sequence[PosteriorGrid]
    level_codes: Sequence[Ints]
    correlations: Floats
    row_mask: Flags

    @cached_property
    def nodes(self) -> list[Floats]:
        return [get_hermite_rule(count)[0] for count in np.max([grid.weights.shape[1:] for grid in self.grids], axis=0)]

    def compute_weights(self, rows: RowSelection) -> list[Floats]:
        """Return factors whose product is the rows' weights, each (row_count, node_count or 1, node_count or 1)."""
        factors = []
        for grid, codes in zip(self.grids, self.level_codes, strict=True):
            weights = grid.get_weights(codes[rows])
            for axis, correlations in enumerate(self.correlations[:, rows], start=1):
                if weights.shape[axis] > 1 and np.any(correlations < 1 - 1e-6):
                    weights = _convolve_with_normal(weights.swapaxes(axis, 2), correlations).swapaxes(axis, 2)
            factors.append(weights)
        return factors

    def integrate_second_axis(self, rows: RowSelection, values: Sequence[Floats]) -> tuple[Floats, Floats]:
        """Average each of `values` (row_count, node_count or 1, node_count) over z' given z.

        Returns:
            The probability of each z (node_count, row_count), and the averages (len(values), node_count, row_count).
        """
        *first, last = self.compute_weights(rows)
        if first and first[0].shape[2] > 1:
            first, last = [last], first[0]
        masses = np.einsum("nij->in", last)
        sums = np.array([np.einsum("nij,nij->in", last, value) for value in values])
        averages = sums / np.maximum(masses, 1e-300)
        masses = masses * first[0][..., 0].T if first else masses
        return masses, np.broadcast_to(averages, (len(values), *masses.shape))

    def compute_cumulants(self) -> tuple[Floats, Floats]:
        """Return the means and third cumulants of z and z', each (2, row_count); zero outside `row_mask`."""
        means, third_cumulants = np.zeros((2, *self.correlations.shape))
        for grid, codes in zip(self.grids, self.level_codes, strict=True):
            levels, inverse = np.unique(codes, return_inverse=True)
            for axis, correlations in enumerate(self.correlations * self.row_mask):
                weights = grid.get_weights(levels).sum(axis=2 - axis)
                nodes = get_hermite_rule(weights.shape[1])[0]
                mean = weights @ nodes
                means[axis] += mean[inverse] * correlations
                third = np.einsum("lk,lk->l", weights, (nodes - mean[:, np.newaxis]) ** 3)
                third_cumulants[axis] += third[inverse] * correlations**3
        return means, third_cumulants


def _convolve_with_normal(weights: Floats, correlations: Floats) -> Floats:
    """Return the weights of r z + sqrt(1 - r^2) e, for z on the last axis and a standard normal e.

    By Mehler's formula, coefficient k of the density's Hermite series is multiplied by r^k.
    """
    polynomials, normal_weights = _get_hermite_basis(weights.shape[2])
    coefficients = (weights.reshape(-1, len(polynomials)) @ polynomials).reshape(weights.shape)
    coefficients *= np.vander(correlations, len(polynomials), increasing=True)[:, np.newaxis]
    result = (coefficients.reshape(-1, len(polynomials)) @ (polynomials.T * normal_weights)).reshape(weights.shape)
    np.maximum(result, 0, out=result)
    return result / np.einsum("nij->n", result)[:, np.newaxis, np.newaxis]


@lru_cache(maxsize=32)
def _get_hermite_basis(node_count: int) -> tuple[Floats, Floats]:
    """Return the orthonormal Hermite polynomials (node, degree) and the normal weights of the nodes."""
    nodes, weights = get_hermite_rule(node_count)
    norms = np.sqrt(special.factorial(np.arange(node_count)))
    return np.polynomial.hermite_e.hermevander(nodes, node_count - 1) / norms, weights


def interpolate_weights(weights: Floats, points: Floats) -> Floats:
    """Turn weights at Gauss-Hermite nodes (node_count, row_count) into weights at equally spaced `points`.

    The log of their ratio to the normal weights is interpolated by local polynomials, and is constant past the last
    node. Each row's total is kept.
    """
    matrix, normal_weights = _make_interpolation_matrix(len(weights), tuple(points))
    totals = weights.sum(axis=0)
    log_ratios = np.log(np.maximum(weights / np.maximum(totals, 1e-300), 1e-300) / normal_weights[:, np.newaxis])
    # `arcsinh` and `sinh`, from `log` and `exp`, which are several times as fast. Only the absolute error matters.
    log_ratios /= _LOG_COMPRESSION
    result = np.exp(matrix @ np.log(log_ratios + np.sqrt(log_ratios**2 + 1)))
    result -= 1 / result
    result *= _LOG_COMPRESSION / 2
    result -= points[:, np.newaxis] ** 2 / 2
    np.exp(result, out=result)
    result *= totals / np.maximum(result.sum(axis=0), 1e-300)
    return result


@lru_cache(maxsize=64)
def _make_interpolation_matrix(node_count: int, points: tuple[float, ...]) -> tuple[Floats, Floats]:
    """Return the Lagrange interpolation matrix (point_count, node_count), and the normal weights of the nodes."""
    nodes, weights = get_hermite_rule(node_count)
    return build_lagrange_matrix(nodes, np.clip(points, nodes[0], nodes[-1]), _STENCIL_SIZE), weights
