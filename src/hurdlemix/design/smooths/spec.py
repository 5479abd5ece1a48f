"""A fitted smooth term: its basis, identifiability constraint and `by` variable."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hurdlemix.arrays import Flags, Floats
from hurdlemix.design import limits
from hurdlemix.design.columns import Labels, Values, make_level_index, match_levels
from hurdlemix.design.smooths.cubic import CubicBasis, make_regression_spline
from hurdlemix.design.smooths.thin_plate import (
    SurfaceBasis,
    find_distinct_points,
    make_thin_plate_curve,
    make_thin_plate_surface,
)
from hurdlemix.errors import format_names, validate_choice

_MIN_BASIS_SIZES = {("tp", 1): 3, ("tp", 2): 4, ("cr", 1): 3, ("cc", 1): 4}  # by basis and covariate count
_DEFAULT_BASIS_SIZES = {1: 10, 2: 30}
_COLLINEARITY_TOLERANCE = 1e-6
_MAX_RADIUS = 1e60  # half the range of a covariate; its fourth power must not overflow


@dataclass(frozen=True, eq=False)
class SmoothBlock:
    """The columns of one function, f = unpenalized @ beta + penalized @ b, where b is iid normal.

    Each block has its own variance. Its columns are in Fortran order, and 0 on the rows of other levels.
    """

    level: Any  # of a `by` factor; None otherwise
    unpenalized: Floats  # (row_count, unpenalized_count)
    penalized: Floats  # (row_count, penalized_count)


@dataclass(frozen=True, eq=False)
class SmoothSpec:
    """Everything needed to rebuild a smooth's columns on new rows.

    Over the training rows, before `by` is applied, the unpenalised columns are orthonormal in mean square, and the
    penalised columns are orthogonal to them, to the constant and to each other. The penalised columns' mean squares
    sum to 1, so the SD of b is the root mean square of the penalised part of f under the prior.
    """

    basis: CubicBasis | SurfaceBasis
    center: Floats  # (covariate_count,), subtracted before the basis is evaluated
    transform: Floats  # maps the columns [constant, null space, penalised basis] to [unpenalized, penalized]
    unpenalized_count: int
    penalty_scale: float  # the integrated squared second derivative of f is penalty_scale * |b|^2
    by_levels: tuple[Any, ...] | None  # None unless `by` is a factor
    is_by_ordered: bool  # if True, the first level has no block

    @property
    def penalized_count(self) -> int:
        return self.transform.shape[1] - self.unpenalized_count

    @property
    def block_levels(self) -> tuple[Any, ...]:
        """The `level` of each block."""
        return (None,) if self.by_levels is None else self.by_levels[self.is_by_ordered :]

    def build_blocks(self, covariates: Floats, by: Values | None = None) -> list[SmoothBlock]:
        """Return the columns for finite covariates of shape (row_count, covariate_count), and `by` as when fitted."""
        return self.split_columns(self.basis.evaluate_columns(covariates - self.center), by)

    def move_knots(self, covariates: Floats, mask: Flags, weights: Floats | None) -> "SmoothSpec":
        """Return a 'cr' smooth with knots from the training rows in `mask`, if they have enough distinct values."""
        values = np.unique((covariates - self.center)[mask])
        if len(values) < len(self.basis.knots):
            return self
        basis = make_regression_spline(values, len(self.basis.knots), is_cyclic=False)
        columns = basis.evaluate_columns(covariates - self.center)
        transform, penalty_scale = _orthogonalize_columns(columns, weights, basis.null_count)
        return replace(
            self, basis=basis, transform=transform[:, -self.transform.shape[1] :], penalty_scale=penalty_scale
        )

    def split_columns(self, basis_columns: Floats, by: Values | None) -> list[SmoothBlock]:
        """Apply `transform` and `by` to the result of `basis.evaluate_columns`."""
        columns = (self.transform.T @ basis_columns.T).T

        def make_block(level: Any, values: Floats) -> SmoothBlock:
            return SmoothBlock(level, *np.hsplit(np.asfortranarray(values), [self.unpenalized_count]))

        if isinstance(by, Labels) != (self.by_levels is not None):
            raise ValueError("by must be a factor if and only if it was fitted as one")
        if not isinstance(by, Labels):
            return [make_block(None, columns if by is None else columns * by[:, np.newaxis])]
        levels = self.by_levels or ()
        codes = match_levels(by.categories, make_level_index(levels))[by.codes]
        if (codes < 0).any():
            raise ValueError(f"by has the level {by[codes.argmin()]!r}, but was fitted with {format_names(levels)}")
        return [
            make_block(level, columns * (codes == code)[:, np.newaxis])
            for code, level in enumerate(self.block_levels, start=self.is_by_ordered)
        ]


def fit_smooth(
    covariates: Floats,
    *,
    bs: str = "tp",
    k: int | None = None,
    by: Values | None = None,
    weights: Floats | None = None,
) -> tuple[SmoothSpec, list[SmoothBlock]]:
    """Construct a smooth on the training rows, and return it with their columns.

    The smooth sums to 0 over all rows, unless `by` is a number that varies: then it includes the constant.

    Args:
        covariates: Finite values, of shape (row_count, 1 or 2).
        bs: "tp" (thin plate), "cr" (cubic regression) or "cc" (cyclic over the covariate's range).
        k: The basis size before the constraint: by default 10, or 30 for two covariates. It is reduced to the
            number of distinct covariate values.
        by: Numbers that multiply the smooth, or a factor with one smooth for each level, of shape (row_count,).
        weights: Frequency weights, of shape (row_count,).

    Raises:
        ValueError: With a clause for the caller's message, if an argument or the covariates cannot be used.
    """
    basis_size = select_basis_size(bs, k, covariates.shape[1])
    center = (covariates.min(axis=0) + covariates.max(axis=0)) / 2
    centered = covariates - center
    if 0 < (radius := centered.max()) < 1 / _MAX_RADIUS or radius > _MAX_RADIUS:
        raise ValueError("its values are too large or too small, so rescale the column")
    basis = _make_basis(centered, bs, basis_size)
    columns = basis.evaluate_columns(centered)
    transform, penalty_scale = _orthogonalize_columns(columns, weights, basis.null_count)
    is_centered = int(by is None or isinstance(by, Labels) or bool((by == by[0]).all()))
    spec = SmoothSpec(
        basis=basis,
        center=center,
        transform=transform[:, is_centered:],
        unpenalized_count=basis.null_count - is_centered,
        penalty_scale=penalty_scale,
        by_levels=by.levels if isinstance(by, Labels) else None,
        is_by_ordered=isinstance(by, Labels) and by.ordered,
    )
    return spec, spec.split_columns(columns, by)


def select_basis_size(bs: str, k: int | None, covariate_count: int) -> int:
    """Return `k` or its default, or raise ValueError if the arguments of `s` are invalid."""
    validate_choice("bs", bs, dict.fromkeys(name for name, _ in _MIN_BASIS_SIZES))
    if (min_size := _MIN_BASIS_SIZES.get((bs, covariate_count))) is None:
        raise ValueError(f"bs={bs!r} cannot take {covariate_count} covariates; 'tp' takes one or two")
    if k is None:
        return _DEFAULT_BASIS_SIZES[covariate_count]
    if type(k) is not int or not min_size <= k <= limits.MAX_SMOOTH_BASIS_SIZE:
        raise ValueError(f"k must be a whole number from {min_size} to {limits.MAX_SMOOTH_BASIS_SIZE}")
    return k


def _make_basis(covariates: Floats, bs: str, basis_size: int) -> CubicBasis | SurfaceBasis:
    if covariates.shape[1] == 2:
        points = find_distinct_points(covariates)[0]
        deviations = (points - points.mean(axis=0)) / np.maximum(np.ptp(points, axis=0), 1 / _MAX_RADIUS)
        singular_values = np.linalg.svd(deviations, compute_uv=False)
        if len(points) < 3 or singular_values[1] <= _COLLINEARITY_TOLERANCE * singular_values[0]:
            raise ValueError("its points lie on a line, so smooth one covariate")
        return make_thin_plate_surface(points, min(basis_size, len(points)))
    values = np.unique(covariates)
    if len(values) < (min_count := 3 if bs == "cc" else 2):
        raise ValueError(f"its covariate needs at least {min_count} distinct values")
    if bs == "tp":
        return make_thin_plate_curve(values, min(basis_size, len(values)))
    return make_regression_spline(values, min(basis_size, len(values)), is_cyclic=bs == "cc")


def _orthogonalize_columns(columns: Floats, weights: Floats | None, null_count: int) -> tuple[Floats, float]:
    """Return the transform to the Demmler-Reinsch form, of shape (column_count, column_count), and `penalty_scale`.

    Adding unpenalised functions to the penalised ones, or rotating the penalised ones, leaves the penalty unchanged.
    Rounding in the Gram matrix therefore affects only the orthogonality of the result, and never the model.

    Args:
        columns: Shape (row_count, column_count): the constant, the other unpenalised columns, then the penalised.
        weights: Frequency weights, of shape (row_count,).
        null_count: The number of unpenalised columns.
    """
    gram = columns.T @ (columns if weights is None else columns * weights[:, np.newaxis])
    gram /= gram[0, 0]
    null, penalized = slice(null_count), slice(null_count, None)
    transform = np.zeros(gram.shape)
    transform[null, null] = np.linalg.inv(np.linalg.cholesky(gram[null, null]).T)
    projections = transform[null, null].T @ gram[null, penalized]
    variances, rotation = np.linalg.eigh(gram[penalized, penalized] - projections.T @ projections)
    penalty_scale = 1 / variances.sum() if len(variances) else 1.0
    transform[penalized, penalized] = np.sqrt(penalty_scale) * rotation[:, ::-1]
    transform[null, penalized] = -transform[null, null] @ projections @ transform[penalized, penalized]
    return transform, float(penalty_scale)
