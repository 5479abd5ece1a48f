import numpy as np
import pytest

from hurdlemix.linalg.block_diagonal import BlockDiagonalLayout
from hurdlemix.linalg.perturbation import PerturbedFactorization, ReferenceInverse, SubblockLayout

SIZE = 60


def make_matrix(seed, off_subblock_scale):
    """Return a symmetric matrix in which rows `i` and `i + SIZE / 2` form a subblock."""
    noise = np.random.default_rng(seed).uniform(-0.2, 0.2, (SIZE, SIZE))
    subblock_indices = np.arange(SIZE) % (SIZE // 2)
    return (noise + noise.T) * np.where(subblock_indices[:, np.newaxis] == subblock_indices, 1, off_subblock_scale)


@pytest.mark.parametrize(("off_subblock_scale", "step", "tolerance"), [(0, 0.5, 1e-12), (0.05, 0.01, 1e-4)])
def test_perturbed_factorization_matches_dense_algebra(off_subblock_scale, step, tolerance):
    layout = BlockDiagonalLayout.from_labels(np.zeros(SIZE, dtype=np.intp))
    subblock_layout = SubblockLayout(layout, [np.arange(SIZE).reshape(2, -1).T])
    base = 2 * np.eye(SIZE) + make_matrix(0, off_subblock_scale)
    matrix = base + step * make_matrix(1, off_subblock_scale)
    reference = ReferenceInverse(
        subblock_layout, subblock_layout.get_subblocks(base.ravel()), layout.factorize_matrix(base.flatten())
    )
    actual, expected = PerturbedFactorization(reference, matrix.flatten()), np.linalg.inv(matrix)
    assert (reference.coupling > 1e-12) == (off_subblock_scale > 0)
    assert 2 * actual.log_diagonal.sum() == pytest.approx(np.linalg.slogdet(matrix)[1], abs=tolerance)
    assert actual.compute_selected_inverse() == pytest.approx(expected.ravel(), abs=tolerance)
    assert actual.solve_system(np.eye(SIZE)) == pytest.approx(expected, abs=actual.relative_change**2 * 2)
