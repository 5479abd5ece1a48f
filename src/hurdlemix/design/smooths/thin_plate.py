"""Thin plate regression splines with a second-order penalty (Wood, 2003, JRSS B 65, 95-114).

A thin plate spline is f(x) = sum_i delta_i eta(|x - knot_i|) plus a linear function, with T' delta = 0 for the
matrix T of linear functions at the knots. Its penalty is delta' E delta, where E_ij = eta(|knot_i - knot_j|). The
regression spline restricts delta to the eigenvectors of E with the eigenvalues of largest magnitude.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.design.smooths.cubic import CubicBasis, make_cubic_basis
from hurdlemix.runtime.threads import map_blocks

MAX_KNOT_COUNT = 2_000
_MAX_DENSE_KNOT_COUNT = 200  # above this, Lanczos iteration is faster than a full eigendecomposition
_CHUNK_ELEMENT_COUNT = 2**16  # keeps a chunk of the kernel matrix in cache
_BATCH_CHUNK_COUNT = 64  # of one thread's task


@dataclass(frozen=True, eq=False)
class SurfaceBasis:
    """Thin plate splines of two covariates whose penalty matrix is the identity."""

    knots: Floats  # (knot_count, 2)
    coefficients: Floats  # delta, of shape (knot_count, penalized_count)

    @property
    def null_count(self) -> int:
        """The number of unpenalised functions: the constant and both covariates."""
        return 3

    def evaluate_columns(self, covariates: Floats) -> Floats:
        """Map shape (row_count, 2) to (row_count, null_count + penalized_count), unpenalised functions first."""
        points, point_indices = find_distinct_points(covariates)
        values = np.empty((len(points), self.coefficients.shape[1]))
        chunk_size = _CHUNK_ELEMENT_COUNT // len(self.knots)

        def evaluate_batch(first: int) -> None:
            for start in range(first, min(first + _BATCH_CHUNK_COUNT * chunk_size, len(points)), chunk_size):
                chunk = slice(start, start + chunk_size)
                values[chunk] = _compute_surface_kernel(points[chunk], self.knots) @ self.coefficients

        map_blocks(evaluate_batch, range(0, len(points), _BATCH_CHUNK_COUNT * chunk_size))
        return np.column_stack([np.ones(len(covariates)), covariates, values[point_indices]])


def find_distinct_points(covariates: Floats) -> tuple[Floats, np.ndarray]:
    """Return the sorted distinct rows of a (row_count, 2) array, and each row's index into them."""
    # Sorting complex numbers is several times faster than np.unique(axis=0).
    points, point_indices = np.unique(covariates[:, 0] + 1j * covariates[:, 1], return_inverse=True)
    return np.column_stack([points.real, points.imag]), point_indices


def make_thin_plate_curve(distinct_values: Floats, basis_size: int) -> CubicBasis:
    """Return the basis for one covariate, where eta(r) = r^3 / 12 makes each function a natural cubic spline."""
    knot_count = min(len(distinct_values), MAX_KNOT_COUNT)
    knots = distinct_values[np.linspace(0, len(distinct_values) - 1, knot_count).round().astype(int)]
    scaled_knots = knots / np.abs(knots).max()
    multiply_kernel = partial(_multiply_distance_powers, scaled_knots, 3)
    coefficients = _truncate_basis(multiply_kernel, scaled_knots[:, np.newaxis], basis_size)
    return make_cubic_basis(knots, _multiply_distance_powers(scaled_knots, 1, coefficients))


def _multiply_distance_powers(knots: Floats, power: int, vectors: Floats) -> Floats:
    """Return M @ vectors in linear time, for M_ij = |knot_i - knot_j|^power with an odd power and sorted knots.

    Expanding (knot_i - knot_j)^power leaves sums over j <= i minus sums over j > i, which Horner's rule combines.
    """
    x, moments = knots[:, np.newaxis], vectors.reshape(len(knots), -1)
    result = np.zeros(moments.shape)
    for degree in range(power + 1):
        sums = np.cumsum(moments, axis=0)
        result = result * x + math.comb(power, degree) * (2 * sums - sums[-1])
        moments = -x * moments
    return result


def make_thin_plate_surface(distinct_points: Floats, basis_size: int) -> SurfaceBasis:
    """Return the isotropic basis for sorted distinct points of shape (point_count, 2)."""
    knots = distinct_points
    if len(knots) > MAX_KNOT_COUNT:
        knots = np.random.default_rng(0).choice(knots, MAX_KNOT_COUNT, replace=False)
    kernel = _compute_surface_kernel(knots, knots)
    coefficients = _truncate_basis(kernel.dot, knots, basis_size)
    eigenvalues, eigenvectors = np.linalg.eigh(coefficients.T @ kernel @ coefficients)
    # Nearly coincident knots give directions whose penalty, and whose values, are rounding error.
    is_resolved = eigenvalues > np.finfo(float).eps * len(knots) * np.abs(kernel).max()
    return SurfaceBasis(knots, coefficients @ (eigenvectors[:, is_resolved] / np.sqrt(eigenvalues[is_resolved])))


def _compute_surface_kernel(points: Floats, knots: Floats) -> Floats:
    """Return eta(r) = r^2 log(r) / (8 pi), of shape (point_count, knot_count)."""
    from scipy.spatial.distance import cdist

    squared_distances = cdist(points, knots, "sqeuclidean")
    kernel = np.log(squared_distances + np.finfo(float).tiny)
    kernel *= squared_distances
    kernel *= 1 / (16 * np.pi)
    return kernel


def _truncate_basis(multiply_kernel: Callable[[Floats], Floats], knots: Floats, basis_size: int) -> Floats:
    """Return orthonormal vectors delta in the leading eigenspace of E that satisfy T' delta = 0.

    Args:
        multiply_kernel: Multiplies vectors of length knot_count by a multiple of E.
        knots: Shape (knot_count, dimension).
        basis_size: The number of eigenvectors, at most `knot_count`.

    Returns:
        Shape (knot_count, basis_size - dimension - 1).
    """
    from scipy.sparse.linalg import LinearOperator, eigsh

    if len(knots) <= max(_MAX_DENSE_KNOT_COUNT, 4 * basis_size):
        eigenvalues, eigenvectors = np.linalg.eigh(multiply_kernel(np.eye(len(knots))))
        eigenvectors = eigenvectors[:, np.argsort(-np.abs(eigenvalues))[:basis_size]]
    else:
        kernel = LinearOperator((len(knots), len(knots)), multiply_kernel, dtype=float)
        eigenvectors = eigsh(kernel, basis_size, which="LM", v0=np.random.default_rng(0).normal(size=len(knots)))[1]
    linear_functions = np.column_stack([np.ones(len(knots)), knots - knots.mean(axis=0)])
    orthogonal_factor = np.linalg.qr(eigenvectors.T @ linear_functions, mode="complete")[0]
    return eigenvectors @ orthogonal_factor[:, linear_functions.shape[1] :]
