"""Cubic spline bases of one covariate, parameterised by their second derivatives at the knots.

The second derivative of a cubic spline is piecewise linear, so the penalty, the integral of its square, is a banded
quadratic form. The cubic regression splines are those of Wood (2017), Generalized Additive Models, section 5.3.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.linalg import null_space, solve_triangular

from hurdlemix.arrays import Floats, Ints

_CELL_COUNT = 2**15


@dataclass(frozen=True, eq=False)
class CubicBasis:
    """Splines f_j whose penalty matrix, the integrals of f_i'' f_j'' between the outer knots, is the identity.

    Each is 0 at both outer knots. Beyond them it is periodic if `is_cyclic`, and otherwise linear.
    """

    knots: Floats  # (knot_count,), increasing
    second_derivatives: Floats  # (knot_count, penalized_count)
    is_cyclic: bool

    @property
    def null_count(self) -> int:
        """The number of unpenalised functions: the constant and, unless cyclic, the covariate."""
        return 2 - self.is_cyclic

    def evaluate_columns(self, covariates: Floats) -> Floats:
        """Map shape (row_count, 1) to (row_count, null_count + penalized_count), unpenalised functions first."""
        x, lower, upper = covariates[:, 0], self.knots[0], self.knots[-1]
        if self.is_cyclic:
            x = lower + (x - lower) % (upper - lower)
        interval_indices = _count_knots_below(self.knots, x)
        offsets = x - np.append(lower, self.knots).take(interval_indices)
        powers, indices = np.ones((len(x), 4)), np.empty((len(x), 4), dtype=np.int32)
        indices[:, 0] = 4 * interval_indices
        for degree in (1, 2, 3):
            np.multiply(powers[:, degree - 1], offsets, out=powers[:, degree])
            np.add(indices[:, 0], degree, out=indices[:, degree])
        coefficients = self._compute_polynomials().reshape(4 * (len(self.knots) + 1), -1)
        row_starts = np.arange(0, powers.size + 1, 4, dtype=np.int32)
        return (
            sparse.csr_array((powers.ravel(), indices.ravel(), row_starts), (len(x), len(coefficients))) @ coefficients
        )

    def _compute_polynomials(self) -> Floats:
        """Return each function's coefficients on each interval, of shape (knot_count + 1, 4, function_count).

        Interval i + 1 is a cubic in x - knots[i]. The first interval, in x - knots[0], and the last are linear.
        """
        widths = np.diff(self.knots)[:, np.newaxis]
        left, right = self.second_derivatives[:-1], self.second_derivatives[1:]
        coefficients = np.zeros((len(self.knots) + 1, 4, self.null_count + left.shape[1]))
        values, slopes, quadratic, cubic = coefficients[:, :, self.null_count :].swapaxes(0, 1)
        slopes[2:] = np.cumsum(widths * (left + right) / 2, axis=0)
        values[2:] = np.cumsum(widths * (slopes[1:-1] + widths * (2 * left + right) / 6), axis=0)
        chord_slopes = values[-1] / (self.knots[-1] - self.knots[0])
        values[1:] -= np.outer(self.knots - self.knots[0], chord_slopes)
        slopes -= chord_slopes
        quadratic[1:-1], cubic[1:-1] = left / 2, (right - left) / (6 * widths)
        coefficients[:, 0, 0] = 1
        if not self.is_cyclic:
            coefficients[:, 0, 1], coefficients[:, 1, 1] = np.append(self.knots[0], self.knots), 1
        return coefficients


def _count_knots_below(knots: Floats, x: Floats) -> Ints:
    """Return `knots.searchsorted(x)`, by table lookup for each x whose cell of a uniform grid has no knot."""
    scale = _CELL_COUNT / (knots[-1] - knots[0])
    knot_cells, cells = (np.clip((values - knots[0]) * scale, 0, _CELL_COUNT).astype(np.intp) for values in (knots, x))
    table = np.cumsum(np.bincount(knot_cells, minlength=_CELL_COUNT + 1))
    table[knot_cells] = -1
    counts = table.take(cells)
    ambiguous_indices = np.flatnonzero(counts < 0)
    counts[ambiguous_indices] = knots.searchsorted(x[ambiguous_indices])
    return counts


def make_cubic_basis(knots: Floats, second_derivatives: Floats, is_cyclic: bool = False) -> CubicBasis:
    """Whiten splines, given by second derivatives of shape (knot_count, spline_count), under their penalty.

    Over an interval of width h, a line from a to b has the squared integral h ((a + b)^2 / 4 + (a - b)^2 / 12).
    """
    left, right = second_derivatives[:-1], second_derivatives[1:]
    sqrt_widths = np.sqrt(np.diff(knots))[:, np.newaxis]
    penalty_factor = np.vstack([sqrt_widths * (left + right) / 2, sqrt_widths * (left - right) / np.sqrt(12)])
    triangular_factor = np.linalg.qr(penalty_factor, mode="r")
    return CubicBasis(knots, solve_triangular(triangular_factor, second_derivatives.T, trans="T").T, is_cyclic)


def make_regression_spline(distinct_values: Floats, knot_count: int, is_cyclic: bool) -> CubicBasis:
    """Return mgcv's 'cr' basis, or 'cc' if `is_cyclic`, with knots at quantiles of the distinct values."""
    knots = np.quantile(distinct_values, np.linspace(0, 1, knot_count))
    if not is_cyclic:
        return make_cubic_basis(knots, np.eye(knot_count)[:, 1:-1])
    # Periodicity: f'' is equal at both ends, and integrates to 0 so that f' is too.
    second_derivatives = np.eye(knot_count - 1)[np.arange(knot_count) % (knot_count - 1)]
    integrals = np.diff(knots) @ (second_derivatives[:-1] + second_derivatives[1:]) / 2
    return make_cubic_basis(knots, second_derivatives @ null_space(integrals[np.newaxis]), is_cyclic=True)
