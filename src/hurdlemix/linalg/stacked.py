"""Operations on many small matrices at once. The stack is the last axis, where NumPy's loops are fastest."""

import numpy as np

from hurdlemix.arrays import Floats


def contract_first_axis(left: Floats, right: Floats) -> Floats:
    """Return `sum(left[i] * right[i])`, broadcasting the other axes."""
    return left[0] * right[0] if len(left) == 1 else np.einsum("a...,a...->...", left, right)


def compute_inverse_cholesky(matrices: Floats, min_pivot: float) -> Floats:
    """Return lower triangular `L` with `L L' = inverse(matrix)`; both have shape (size, size, stack_size).

    Each pivot is replaced by `max(|pivot|, min_pivot)`, so an indefinite matrix gives a modified factorisation.
    """
    size = len(matrices)
    factor = np.zeros(matrices.shape)
    for column in reversed(range(size)):
        pivot, trailing = matrices[column, column], slice(column + 1, size)
        if column < size - 1:
            projection = contract_first_axis(factor[trailing, trailing], matrices[trailing, column])
            pivot = pivot - contract_first_axis(projection, projection)
        factor[column, column] = 1 / np.sqrt(np.maximum(np.abs(pivot), min_pivot))
        if column < size - 1:
            solved = contract_first_axis(factor[trailing, trailing].swapaxes(0, 1), projection)
            factor[trailing, column] = -solved * factor[column, column]
    return factor


def multiply_matrices(left: Floats, right: Floats) -> Floats:
    """Return the products of matrices (rows, inner, stack_size) and (inner, columns, stack_size)."""
    return left * right if len(right) == 1 else np.einsum("abn,bcn->acn", left, right)


def invert_matrices(matrices: Floats) -> tuple[Floats, Floats]:
    """Return the inverses and determinants of matrices (size, size, stack_size), by Gauss-Jordan without pivoting."""
    inverse, determinants = matrices.copy(), np.ones(matrices.shape[2])
    for column in range(len(matrices)):
        pivot = inverse[column, column].copy()
        determinants *= pivot
        inverse[column, column] = 1
        inverse[column] /= pivot
        for row in set(range(len(matrices))) - {column}:
            multiplier = inverse[row, column].copy()
            inverse[row, column] = 0
            inverse[row] -= multiplier * inverse[column]
    return inverse, determinants


def compute_cholesky(matrices: Floats, min_pivots: Floats) -> Floats:
    """Return lower triangular factors (size, size, stack_size), with squared pivots of at least `min_pivots`."""
    factor = np.zeros(matrices.shape)
    for column in range(len(matrices)):
        remainder = matrices[column:, column]
        if column:
            remainder = remainder - np.einsum("abn,bn->an", factor[column:, :column], factor[column, :column])
        factor[column, column] = np.sqrt(np.maximum(remainder[0], min_pivots[column]))
        factor[column + 1 :, column] = remainder[1:] / factor[column, column]
    return factor


def multiply_vectors(matrices: Floats, vectors: Floats) -> Floats:
    """Return the products of matrices (rows, inner, stack_size) and vectors (inner, stack_size)."""
    return multiply_matrices(matrices, vectors[:, np.newaxis])[:, 0]
