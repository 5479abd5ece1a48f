from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from hurdlemix.design import (
    build_design,
    make_options,
)
from hurdlemix.errors import FormulaError

DATA_DIRECTORY = Path(__file__).parent / "data"


def test_generated_formulas_match_r_model_matrix(build):
    """The summaries of R's matrices come from studies/formulas.py, which explains `indicator_rss`."""
    table = pd.read_csv(DATA_DIRECTORY / "formula_table.csv")
    summaries = pd.read_csv(DATA_DIRECTORY / "model_matrices.tsv", sep="\t")
    probe = table.probe.to_numpy()
    assert len(summaries) > 400
    for expected in summaries.itertuples():
        rows = build(f"~ {expected.formula}", table, zeros="plain").rows
        matrix, offset = rows.fixed["count"], rows.offset.get("count", 0 * probe)
        assert offset @ probe == pytest.approx(expected.offset_checksum, rel=1e-8), expected.formula
        if np.sum((probe @ matrix) ** 2) == pytest.approx(expected.column_checksum, rel=1e-8):
            assert matrix.shape[1] == expected.column_count, expected.formula
        else:
            residual = probe - matrix @ np.linalg.lstsq(matrix, probe, rcond=1e-11)[0]
            assert residual @ residual == pytest.approx(expected.indicator_rss, rel=1e-6), expected.formula


@pytest.mark.parametrize(
    ("terms", "expected", "expected_version_1"),
    [
        ("x %in% a", ["x:a"], ["a", "a:x"]),
        ("(x + z) %in% a", ["x:a", "z:a"], ["a", "a:x", "a:z"]),
        ("x %in% (a + b)", ["x:a:b"], ["a", "b", "a:b:x"]),
        ("z * x %in% a", ["z", "x:a", "z:x:a"], ["a", "a:z", "a:x", "a:z:x"]),
    ],
)
def test_in_operator_follows_formula_version(data, terms, expected, expected_version_1):
    for version, names in ((2, expected), (1, expected_version_1)):
        spec = build_design(make_options(f"y ~ {terms}"), data, formula_version=version).spec
        assert [term.name for term in spec.parts["count"].terms] == ["Intercept", *names]


def test_subtraction_accepts_absent_term_whose_names_are_used(build, data):
    terms = build("y ~ x + a / b - a * b", data).spec.parts["count"].terms
    assert [term.name for term in terms] == ["Intercept", "x"]


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("a * b - a:B", "subtracts 'a:B'.*Did you mean 'a:b'"),
        ("a * b - a:(b + typo)", "subtracts 'a:typo'"),
        ("-x + x", "subtracts 'x'"),
        ("a + (x - z | g)", "subtracts 'z'"),
        ("1 / x", r"inside I\(\)"),
        ("(1 + x):a", "no intercept"),
        ("(x - x) * a", "must hold terms"),
        ("(1 | C(g, contr.sum))", "takes no contrasts"),
    ],
)
def test_unused_operand_is_refused(terms, message):
    with pytest.raises(FormulaError, match=message):
        make_options(f"y ~ {terms}")
