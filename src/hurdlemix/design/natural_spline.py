"""The natural cubic spline basis of R's `splines::ns`."""

import numpy as np

from hurdlemix.arrays import Floats

_DEGREE = 3


def evaluate_natural_spline(x: Floats, lower: float, upper: float, knots: Floats, intercept: bool) -> Floats:
    """Evaluate cubic B-splines constrained to a zero second derivative at both bounds, and linear beyond them.

    The constraints are absorbed by a QR decomposition (Chambers and Hastie, 1992, chapter 7).

    Args:
        x: Shape (row_count,).
        lower: The lower boundary knot.
        upper: The upper boundary knot.
        knots: The sorted inner knots, of shape (knot_count,).
        intercept: If False, the first B-spline is omitted, so that every column is 0 at `lower`.

    Returns:
        Shape (row_count, knot_count + 1 + intercept).
    """
    from scipy.interpolate import BSpline

    all_knots = np.concatenate([[lower] * (_DEGREE + 1), knots, [upper] * (_DEGREE + 1)])
    coefficients = np.eye(len(knots) + _DEGREE + 1)[:, 0 if intercept else 1 :]
    constraints = BSpline(all_knots, coefficients, _DEGREE)([lower, upper], nu=2)
    null_space = np.linalg.qr(constraints.T, mode="complete")[0][:, 2:]
    spline = BSpline(all_knots, coefficients @ null_space, _DEGREE)
    clipped = np.clip(x, lower, upper)
    basis = spline(clipped)
    outside = np.flatnonzero(clipped != x)
    basis[outside] += (x - clipped)[outside, np.newaxis] * spline(clipped[outside], nu=1)
    return basis


def separate_knots_from_bounds(knots: Floats, lower: float, upper: float) -> Floats:
    """Move quantile knots that tie with a bound an eighth of the way to the nearest other knot, as R does."""
    knots = knots.copy()
    for bound in (lower, upper):
        tied_mask = knots == bound
        if tied_mask.any() and not tied_mask.all():
            distances = knots[~tied_mask] - bound
            knots[tied_mask] += distances[np.abs(distances).argmin()] / 8
    return knots
