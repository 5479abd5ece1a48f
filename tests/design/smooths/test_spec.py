import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag

from hurdlemix.design.columns import to_labels
from hurdlemix.design.smooths import fit_smooth

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
BASES = [("tp", 1), ("cr", 1), ("cc", 1), ("tp", 2)]


def stack_columns(blocks, row_count):
    """Return the model matrix of an intercept and every block."""
    matrices = [np.ones((row_count, 1))]
    for block in blocks:
        columns = np.hstack([block.unpenalized, block.penalized])
        matrices.append(np.zeros((row_count, columns.shape[1])))
        matrices[-1][:] = columns
    return np.hstack(matrices)


def read_by_variable(table, name):
    if name in ("a", "ordered_a"):
        return replace(to_labels(table.a.array), ordered=name == "ordered_a")
    return None if name is None else table[name].to_numpy()


@pytest.mark.parametrize(
    ("term", "columns", "by", "options"),
    [
        ("s(x)", ["x"], None, {}),
        ("s(x, k=20)", ["x"], None, {"k": 20}),
        ("s(x, k=3)", ["x"], None, {"k": 3}),
        ("s(x, bs='cr')", ["x"], None, {"bs": "cr"}),
        ("s(z, bs='cr', k=6)", ["z"], None, {"bs": "cr", "k": 6}),
        ("s(x, bs='cc')", ["x"], None, {"bs": "cc"}),
        ("s(z, bs='cc', k=5)", ["z"], None, {"bs": "cc", "k": 5}),
        ("s(k, k=4)", ["k"], None, {}),
        ("s(k, bs='cr', k=4)", ["k"], None, {"bs": "cr"}),
        ("s(x, by=z)", ["x"], "z", {}),
        ("s(x, by=a)", ["x"], "a", {}),
        ("s(x, bs='cr', by=ordered_a)", ["x"], "ordered_a", {"bs": "cr"}),
        ("s(x, z)", ["x", "z"], None, {}),
        ("s(x, z, k=70)", ["x", "z"], None, {"k": 70}),
    ],
)
def test_penalized_fit_matches_mgcv(term, columns, by, options):
    """The fixture comes from studies/smooths.R. Its new rows include extrapolation on both sides."""
    fixture = json.loads((DATA_DIRECTORY / "mgcv_smooths.json").read_text())
    table, new_rows = pd.read_csv(DATA_DIRECTORY / "formula_table.csv"), pd.DataFrame(fixture["new_rows"])
    expected = fixture["cases"][term]
    spec, blocks = fit_smooth(table[columns].to_numpy(float), by=read_by_variable(table, by), **options)
    matrix = stack_columns(blocks, len(table))
    is_penalized = np.arange(spec.transform.shape[1]) >= spec.unpenalized_count
    penalties = [np.diag(value * spec.penalty_scale * is_penalized) for value in expected["smoothing_parameters"]]
    solver = np.linalg.solve(matrix.T @ matrix + block_diag(0, *penalties), matrix.T)
    coefficients = solver @ fixture["y"]
    new_blocks = spec.build_blocks(new_rows[columns].to_numpy(float), read_by_variable(new_rows, by))
    assert len(coefficients) == expected["coefficient_count"]
    assert np.trace(solver @ matrix) == pytest.approx(expected["edf"], rel=1e-6)
    assert coefficients[0] == pytest.approx(expected["intercept"], rel=1e-6)
    assert_allclose(stack_columns(new_blocks, len(new_rows)) @ coefficients, expected["predictions"], rtol=1e-6)


@pytest.mark.parametrize(("bs", "covariate_count"), BASES)
def test_columns_are_orthogonal_and_rebuilt_on_new_rows(bs, covariate_count):
    """More distinct values than knots, skewed and far from the origin."""
    covariates = 5e6 + 1e3 * np.random.default_rng(0).lognormal(size=(2_500, covariate_count))
    spec, blocks = fit_smooth(covariates, bs=bs)
    matrix = stack_columns(blocks, len(covariates))
    gram = matrix.T @ matrix / len(matrix)
    assert_allclose(gram, np.diag(np.diag(gram)), atol=1e-9)
    assert np.trace(gram) == pytest.approx(spec.unpenalized_count + 2)
    assert np.linalg.matrix_rank(matrix) == {1: 10, 2: 30}[covariate_count] - (bs == "cc")
    assert_allclose(stack_columns(spec.build_blocks(covariates[7:8]), 1), matrix[7:8], atol=1e-9)


@pytest.mark.parametrize(("bs", "covariate_count"), BASES)
def test_prior_covariance_is_invariant_to_weights_and_row_order(bs, covariate_count):
    rng = np.random.default_rng(1)
    covariates, weights = rng.normal(size=(60, covariate_count)), rng.integers(1, 4, 60)
    _, (weighted,) = fit_smooth(covariates, bs=bs, weights=weights)
    spec, _ = fit_smooth(rng.permutation(covariates.repeat(weights, axis=0)), bs=bs)
    (expanded,) = spec.build_blocks(covariates)
    assert_allclose(weighted.unpenalized, expanded.unpenalized, atol=1e-10)
    assert_allclose(weighted.penalized @ weighted.penalized.T, expanded.penalized @ expanded.penalized.T, atol=1e-10)


@pytest.mark.parametrize(("bs", "covariate_count"), BASES)
@pytest.mark.parametrize("extra_count", [0, 1, 3])
def test_basis_shrinks_to_distinct_values(bs, covariate_count, extra_count):
    distinct_count = covariate_count + 1 + (bs == "cc") + extra_count
    covariates = np.tile(np.random.default_rng(2).normal(size=(distinct_count, covariate_count)), (3, 1))
    matrix = stack_columns(fit_smooth(covariates, bs=bs)[1], len(covariates))
    assert matrix.shape[1] == np.linalg.matrix_rank(matrix) == distinct_count - (bs == "cc")


@pytest.mark.parametrize(
    ("covariates", "options", "message"),
    [
        (np.eye(5)[:, :1], {"bs": "ps"}, "Unknown bs 'ps'"),
        (np.eye(5)[:, :2], {"bs": "cr"}, "cannot take 2 covariates"),
        (np.eye(5)[:, :3], {}, "cannot take 3 covariates"),
        (np.eye(5)[:, :1], {"k": 2}, "from 3 to 500"),
        (np.ones((5, 1)), {}, "at least 2 distinct"),
        (np.eye(5)[:, :1], {"bs": "cc"}, "at least 3 distinct"),
        (np.outer(np.arange(9.0), [1, 2]), {}, "on a line"),
    ],
)
def test_invalid_smooth_is_refused(covariates, options, message):
    with pytest.raises(ValueError, match=message):
        fit_smooth(covariates, **options)


def test_unseen_by_level_is_refused():
    covariates = np.arange(6.0)[:, np.newaxis]
    spec, _ = fit_smooth(covariates, by=to_labels(pd.array(list("pqpqpq"))))
    with pytest.raises(ValueError, match="level 'r'"):
        spec.build_blocks(covariates[:1], to_labels(pd.array(["r"])))
