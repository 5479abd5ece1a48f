"""The parameter vector `theta`, and its maps to coefficients, covariances and the linear parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from hurdlemix.arrays import Flags, Floats
from hurdlemix.distributions import PREDICTOR_KEYS
from hurdlemix.likelihood.covariance import CovarianceParameterization
from hurdlemix.likelihood.process_layout import ProcessLayout
from hurdlemix.likelihood.values import ParameterValues
from hurdlemix.linalg.finite_differences import compute_complex_step_jacobian, compute_jacobian

PART_BY_KEY = {key: part for part, key in PREDICTOR_KEYS.items()}
MEAN_PARTS = ("count", "occurrence")  # the parts that can have random effects

_RELATIVE_TOLERANCE = 1e-7  # below which a row is orthogonal to a direction
_CHUNK_ROW_COUNT = 8192
_DIFFERENCE_STEP = 1e-5


@dataclass(frozen=True)
class PartBasis:
    """One part's coefficients as `basis @ theta[slice]`, and the directions in which they are not estimable.

    Each array of directions has shape (column_count, direction_count).
    """

    slice: slice
    basis: Floats  # (column_count, parameter_count)
    aliased: Flags  # (column_count,) linear combinations of earlier columns; their coefficients are fixed at zero
    collinear_directions: Floats  # the null space of the design matrix
    nonestimable_directions: Floats  # further null directions of the rows that inform this part
    recession_directions: Floats  # directions of recession of the likelihood: an interior one, then the extreme rays
    scale: Floats  # (column_count,) the columns' magnitudes, for the tolerance

    def compute_limits(self, matrix: Floats) -> Floats | None:
        """Return what to add to `matrix @ coefficients` (row_count,): 0, an infinity, or NaN if not estimable.

        Return `None` if the coefficients are all finite and estimable.
        """
        return self.compute_limits_along(
            matrix, np.concatenate([self.collinear_directions, self.nonestimable_directions], axis=1)
        )

    def compute_limits_along(self, matrix: Floats, null_directions: Floats) -> Floats | None:
        """As `compute_limits`, with `null_directions` as the directions that are not estimable."""
        if not null_directions.size and not self.recession_directions.size:
            return None
        limits = np.zeros(len(matrix))
        for start in range(0, len(matrix), _CHUNK_ROW_COUNT):
            rows, out = matrix[start : start + _CHUNK_ROW_COUNT], limits[start : start + _CHUNK_ROW_COUNT]
            increases, decreases = self._compute_sign_masks(rows, self.recession_directions)
            out[increases], out[decreases] = np.inf, -np.inf
            out[(increases & decreases) | np.logical_or(*self._compute_sign_masks(rows, null_directions))] = np.nan
        return limits

    def _compute_sign_masks(self, rows: Floats, directions: Floats) -> tuple[Flags, Flags]:
        """Return whether each row's predictor increases, and whether it decreases, along any of `directions`."""
        slopes = rows @ directions
        norms = np.abs(directions * self.scale[:, np.newaxis]).max(axis=0, initial=0)
        tolerances = _RELATIVE_TOLERANCE * np.outer(np.abs(rows / self.scale).max(axis=1, initial=0), norms)
        return (slopes > tolerances).any(axis=1), (slopes < -tolerances).any(axis=1)


def make_identity_basis(start: int, column_count: int) -> PartBasis:
    """Return the identity basis, with parameters from index `start`."""
    empty = np.zeros((column_count, 0))
    aliased = np.zeros(column_count, dtype=bool)
    return PartBasis(
        slice(start, start + column_count), np.eye(column_count), aliased, empty, empty, empty, np.ones(column_count)
    )


@dataclass(frozen=True)
class Layout:
    """The slices of `theta`: the parts' coefficients, the grouping factors, then structured terms and smooths."""

    parts: Mapping[str, PartBasis]
    factors: Mapping[str, CovarianceParameterization]
    structured: Mapping[str, ProcessLayout] = field(default_factory=dict)

    @cached_property
    def size(self) -> int:
        return max((term.slice.stop for term in self.structured.values()), default=self.structured_start)

    @cached_property
    def structured_start(self) -> int:
        return max((structure.slice.stop for structure in self.factors.values()), default=self.fixed_size)

    @cached_property
    def fixed_size(self) -> int:
        return max(part.slice.stop for part in self.parts.values())

    @cached_property
    def is_linear(self) -> bool:
        return all(structure.is_linear for structure in self.factors.values())

    def decode_values(self, theta: Floats) -> ParameterValues:
        return ParameterValues(
            {name: part.basis @ theta[part.slice] for name, part in self.parts.items()},
            {name: structure.decode_distribution(theta[structure.slice]) for name, structure in self.factors.items()},
            {name: term.decode_values(theta[term.slice]) for name, term in self.structured.items()},
        )

    def compute_linear_parameters(self, theta: Floats) -> Floats:
        """Return the linear parameters (coefficients, then loadings), and the structured terms' parameters."""
        factors = [
            structure.compute_linear_parameters(theta[..., structure.slice]) for structure in self.factors.values()
        ]
        return np.concatenate([theta[..., : self.fixed_size], *factors, theta[..., self.structured_start :]], axis=-1)

    def get_linear_slices(self) -> dict[str, slice]:
        """Return each grouping factor's slice of the linear parameters."""
        slices, start = {}, self.fixed_size
        for name, structure in self.factors.items():
            count = structure.compute_linear_parameters(np.zeros(structure.slice.stop - structure.slice.start)).size
            slices[name], start = slice(start, start + count), start + count
        return slices

    def compute_linear_jacobian(self, theta: Floats) -> Floats:
        """Return the derivatives of the linear parameters, shape (len(theta), linear_parameter_count)."""
        return compute_complex_step_jacobian(self.compute_linear_parameters, theta)

    def compute_linear_hessian(self, theta: Floats, gradient: Floats) -> Floats:
        """Return the Hessian in `theta` of `gradient @ linear_parameters`, for a constant `gradient`."""
        hessian = np.zeros((len(theta), len(theta)))
        for structure, linear_slice in zip(self.factors.values(), self.get_linear_slices().values(), strict=True):
            if not structure.is_linear:
                compute_slopes = partial(compute_complex_step_jacobian, structure.compute_linear_parameters)
                second_derivatives = compute_jacobian(compute_slopes, theta[structure.slice], _DIFFERENCE_STEP)
                hessian[structure.slice, structure.slice] = second_derivatives @ gradient[linear_slice]
        return hessian
