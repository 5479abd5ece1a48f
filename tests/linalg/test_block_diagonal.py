"""The block diagonal factorisation against dense linear algebra."""

import numpy as np
import pytest

from hurdlemix.linalg.block_diagonal import BlockDiagonalLayout


def make_problem(block_sizes):
    """Return a layout, the dense matrix, its flat storage, and the stored (row, column) pairs."""
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.arange(len(block_sizes)).repeat(block_sizes))
    layout, pattern = BlockDiagonalLayout.from_labels(labels), labels[:, np.newaxis] == labels
    factor = rng.normal(size=pattern.shape) * pattern
    matrix, elements = factor @ factor.T + np.eye(len(labels)), np.empty(layout.element_count)
    elements[layout.get_flat_indices(*pattern.nonzero())] = matrix[pattern]
    return layout, matrix, elements, pattern.nonzero()


@pytest.mark.parametrize("block_sizes", [[1], [2, 3, 2, 1], [150], [3, 50, 70, 50]])
def test_factorization_matches_dense_algebra(block_sizes):
    layout, matrix, elements, pairs = make_problem(block_sizes)
    right_hand_side = np.random.default_rng(1).normal(size=(len(matrix), 3))
    assert layout.multiply_matrix(elements, right_hand_side) == pytest.approx(matrix @ right_hand_side)
    factorization = layout.factorize_matrix(elements)
    assert 2 * factorization.log_diagonal.sum() == pytest.approx(np.linalg.slogdet(matrix)[1])
    for _ in range(2):  # before and after the inverse replaces the factor
        assert factorization.solve_system(right_hand_side) == pytest.approx(np.linalg.solve(matrix, right_hand_side))
        inverse = factorization.compute_selected_inverse()
        assert inverse[layout.get_flat_indices(*pairs)] == pytest.approx(np.linalg.inv(matrix)[pairs])


@pytest.mark.parametrize("size", [2, 60])
def test_indefinite_matrix_has_no_factorization(size):
    layout, _, elements, _ = make_problem([size])
    elements[-1] = -1
    assert layout.factorize_matrix(elements) is None


def test_singular_matrix_is_refused_or_factorized_finitely():
    layout = BlockDiagonalLayout.from_labels(np.zeros(2, dtype=int))
    vectors = np.random.default_rng(0).normal(size=(200, 2))
    results = [layout.factorize_matrix(np.outer(vector, vector).ravel()) for vector in vectors]
    assert all(result is None or np.isfinite(result.log_diagonal).all() for result in results)
