"""The ar1, ou, known and car processes against dense closed-form covariances."""

import numpy as np
import pandas as pd
import pytest

from hurdlemix.design import build_design, encode_table, make_options
from hurdlemix.latent.registry import make_process

LEVELS = list("abcdefg")
FACTOR = np.random.default_rng(0).normal(size=(7, 9))
RELATEDNESS = FACTOR @ FACTOR.T / 9
ADJACENCY = np.zeros((7, 7))  # a weighted cycle of four, a pair, and the island "g"
ADJACENCY[[0, 1, 2, 0, 4], [1, 2, 3, 3, 5]] = [1, 1, 2, 1, 1]
ADJACENCY += ADJACENCY.T
MATRICES = {"known(id)": RELATEDNESS, "car(id)": ADJACENCY}
CASES = [
    ("ar1(time | id)", [0.7]),
    ("ar1(time | id)", [-0.6]),
    ("ar1(time | id)", [0.0]),
    ("ar1(time)", [0.9]),
    ("ou(when | id)", [2.5]),
    ("ou(when)", [0.4]),
    ("known(id)", []),
    ("car(id)", [0.0]),
    ("car(id)", [0.8]),
    ("car(id)", [0.9998]),
]


def make_table():
    """Shuffled rows with a gap from time 6 to 10, repeated times, and a series of one row."""
    rng = np.random.default_rng(1)
    table = pd.DataFrame([(name, time) for name in "dabg" for time in [1, 2, 3, 3, 4, 5, 6, 10]] + [("e", 4)])
    table = table.set_axis(["id", "time"], axis=1).sample(frac=1, random_state=2)
    return table.assign(when=table["time"] + rng.integers(0, 3, len(table)) / 7)


def build_term(term, table, matrix=None):
    matrix = MATRICES.get(term) if matrix is None else matrix
    matrices = None if matrix is None else {"id": pd.DataFrame(matrix, LEVELS, LEVELS)}
    design = build_design(make_options(f"~ {term}", matrices=matrices), table)
    return design, make_process(design.spec.structured[term])


def compute_expected_covariance(term, parameters, table):
    if term in MATRICES:
        matrix = MATRICES[term]
        if term == "car(id)":
            laplacian = np.diag(matrix.sum(axis=1)) - matrix
            matrix = np.linalg.inv(parameters[0] * laplacian + (1 - parameters[0]) * np.eye(7))
            matrix /= matrix.diagonal().mean()
        labelled = pd.DataFrame(matrix, LEVELS, LEVELS).reindex(index=table["id"], columns=table["id"])
        return labelled.fillna(0).to_numpy() + np.diag(table["id"].isna()) * matrix.diagonal().mean()
    is_same_series = np.equal.outer(*[table["id"].to_numpy(object)] * 2) if "|" in term else True
    if term.startswith("ar1"):
        return is_same_series * parameters[0] ** np.abs(np.subtract.outer(*[table["time"].to_numpy()] * 2))
    return is_same_series * np.exp(-np.abs(np.subtract.outer(*[table["when"].to_numpy()] * 2)) / parameters[0])


def assemble_matrix(process, elements):
    rows, columns = process.precision_pattern
    matrix = np.zeros((process.node_count,) * 2)
    np.add.at(matrix, (rows, columns), np.where(rows == columns, elements / 2, elements))
    return matrix + matrix.T


def compute_row_covariance(process, parameters, rows):
    indices = process.locate_rows(rows).node_indices[:, 0]
    covariance = np.linalg.inv(assemble_matrix(process, process.build_prior(np.array(parameters)).precision))
    return covariance[np.ix_(indices, indices)]


@pytest.mark.parametrize(("term", "parameters"), CASES)
def test_precision_inverts_closed_form_covariance(term, parameters):
    table = make_table()
    design, process = build_term(term, table)
    rows, expected = design.rows.structured[term], compute_expected_covariance(term, parameters, table)
    assert compute_row_covariance(process, parameters, rows) == pytest.approx(expected, abs=1e-7)
    prior = process.build_prior(np.array(parameters))
    precision = assemble_matrix(process, prior.precision)
    assert prior.log_determinant == pytest.approx(np.linalg.slogdet(precision)[1], abs=1e-8)
    assert prior.multiply_covariance(precision) == pytest.approx(np.eye(len(precision)), abs=1e-8)
    assert tuple(parameter.name for parameter in process.parameters) == design.spec.structured[term].parameter_names
    assert all(item.lower_bound < item.start < item.upper_bound for item in process.parameters)


@pytest.mark.parametrize(("term", "parameters"), [case for case in CASES if case[1]])
def test_derivatives_match_finite_differences(term, parameters):
    process, step = build_term(term, make_table())[1], 1e-5 * abs(1 - parameters[0])
    lower, prior, upper = (process.build_prior(np.array(parameters) + shift) for shift in (-step, 0, step))
    expected = (upper.precision - lower.precision) / (2 * step)
    assert prior.precision_derivatives[0] == pytest.approx(expected, abs=1e-6 * np.abs(expected).max())
    expected = (upper.log_determinant - lower.log_determinant) / (2 * step)
    assert prior.log_determinant_gradient[0] == pytest.approx(expected, rel=1e-6, abs=1e-7)


@pytest.mark.parametrize(("term", "parameters"), CASES)
def test_extension_covers_new_times_and_levels(term, parameters):
    table = make_table()
    design, process = build_term(term, table)
    new = pd.DataFrame({"id": ["a", "a", "b", "c", "c", "f", None], "time": [8, 14, -3, 2, 5, 3, 3]})
    both = pd.concat([table, new.assign(when=new["time"] + 0.3)])
    rows = encode_table(design.spec, both).structured[term]
    extended, node_indices = process.extend_nodes(rows, np.array(parameters))
    expected = compute_expected_covariance(term, parameters, both)
    np.fill_diagonal(expected, np.where(expected.diagonal() == 0, 1, expected.diagonal()))  # the missing series label
    assert compute_row_covariance(extended, parameters, rows) == pytest.approx(expected, abs=1e-7)
    training_rows = design.rows.structured[term]
    expected_indices = node_indices[process.locate_rows(training_rows).node_indices]
    assert np.array_equal(extended.locate_rows(training_rows).node_indices, expected_indices)


def test_singular_relatedness_with_negative_entries_has_a_finite_prior():
    matrix, table = FACTOR[:, :2] @ FACTOR[:, :2].T, make_table()
    assert matrix.min() < 0
    design, process = build_term("known(id)", table, matrix.round(6))
    codes = design.rows.structured["known(id)"].codes
    actual = compute_row_covariance(process, [], design.rows.structured["known(id)"])
    assert actual == pytest.approx(matrix[np.ix_(codes, codes)], abs=1e-5)


def test_nearly_equal_times_keep_the_precision_well_conditioned():
    table = pd.DataFrame({"when": [0.3, 0.1 + 0.2, 1.0, 2.0, 3.5]})
    design, process = build_term("ou(when)", table)
    actual = compute_row_covariance(process, [2.0], design.rows.structured["ou(when)"])
    assert actual == pytest.approx(compute_expected_covariance("ou(when)", [2.0], table), abs=1e-6)


def test_single_node_has_unit_variance():
    prior = build_term("ar1(time)", pd.DataFrame({"time": [3, 3]}))[1].build_prior(np.array([0.5]))
    assert (prior.precision.tolist(), prior.multiply_covariance(np.full((1, 1), 2.0)).item()) == ([1.0], 2.0)


def test_new_locations_among_many_knots_have_the_exact_covariance():
    rng, term = np.random.default_rng(0), "matern(east, north, nu=0.5)"
    table = pd.DataFrame(rng.random((1100, 2)), columns=["east", "north"])
    design, process = build_term(term, table[:900])
    rows = encode_table(design.spec, table).structured[term]
    extended, _ = process.extend_nodes(rows, np.array([0.2]))
    nodes = extended.locate_rows(rows).node_indices[:, 0]
    actual = extended.build_prior(np.array([0.2])).multiply_covariance(np.eye(1100)[:, nodes[900:]])[nodes]
    distances = np.linalg.norm(table.to_numpy()[:, np.newaxis] - table.to_numpy()[900:], axis=2)
    assert np.abs(actual - np.exp(-10 * distances)).max() < 0.02
