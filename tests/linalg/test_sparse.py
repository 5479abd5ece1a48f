import numpy as np
import pytest

from hurdlemix.linalg import elimination
from hurdlemix.linalg.banded import BandedLayout
from hurdlemix.linalg.sparse import SupernodalLayout, make_layout
from hurdlemix.linalg.tridiagonal import TridiagonalLayout


def make_pattern(name, rng):
    nodes = np.arange(120)
    if name == "path":
        return nodes[1:], nodes[:-1], nodes
    if name == "series_with_intercepts":
        return np.r_[nodes[1:100], nodes[:100]], np.r_[nodes[:99], 100 + nodes[:100] // 20], nodes
    if name == "coupled_series":
        return np.r_[nodes[1:60], nodes[61:], nodes[:60]], np.r_[nodes[:59], nodes[60:-1], nodes[60:]], nodes
    if name == "lattice":
        return np.r_[nodes[1:], nodes[10:]], np.r_[nodes[:-1], nodes[:-10]], nodes
    if name == "block_arrow":
        return nodes[20:], nodes[20:] % 20, nodes // 20
    return *rng.integers(120, size=(2, 200)), nodes


@pytest.mark.parametrize(
    "name", ["path", "coupled_series", "series_with_intercepts", "lattice", "block_arrow", "random"]
)
def test_factorization_matches_dense_linear_algebra(name):
    rng = np.random.default_rng(0)
    rows, columns, groups = make_pattern(name, rng)
    matrix = np.zeros((120, 120))
    matrix[rows, columns] = rng.normal(size=len(rows))
    matrix += matrix.T
    matrix += (0.5 - np.linalg.eigvalsh(matrix)[0]) * np.eye(120)
    layout = make_layout(rows, columns, groups)
    assert isinstance(layout, {"path": TridiagonalLayout, "coupled_series": BandedLayout}.get(name, SupernodalLayout))
    flat_indices, elements = layout.get_flat_indices(*matrix.nonzero()), np.zeros(layout.element_count)
    elements[flat_indices] = matrix[matrix.nonzero()]
    assert layout.factorize_matrix(-elements) is None

    factorization, inverse = layout.factorize_matrix(elements), np.linalg.inv(matrix)
    assert 2 * factorization.log_diagonal.sum() == pytest.approx(np.linalg.slogdet(matrix)[1])
    np.testing.assert_allclose(factorization.solve_system(np.eye(120)), inverse, atol=1e-12)
    selected = factorization.compute_selected_inverse()[flat_indices]
    np.testing.assert_allclose(selected, inverse[matrix.nonzero()], atol=1e-12)
    draws = factorization.transform_noise(np.eye(120))
    np.testing.assert_allclose(draws @ draws.T, inverse, atol=1e-12)


def test_elimination_of_a_long_path_has_few_stages():
    nodes = np.arange(20_000)
    assert len(elimination.eliminate_nodes(nodes[1:], nodes[:-1], nodes)) < 60


def test_elimination_refuses_excessive_fill():
    with pytest.raises(elimination.FillLimitError):
        elimination.eliminate_nodes(np.array([0]), np.array([1]), np.zeros(20_000, dtype=int))
