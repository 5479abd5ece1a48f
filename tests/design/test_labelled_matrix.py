import numpy as np
import pandas as pd
import polars as pl
import pytest

from hurdlemix import DataError
from hurdlemix.design import encode_table, limits

LABELS = ["c", "a", "d", "b"]
VALUES = np.array([[2, 1, 0, 0.5], [1, 3, 0.2, 0], [0, 0.2, 1, 0], [0.5, 0, 0, 4]])
MATRIX = pd.DataFrame(VALUES, LABELS, LABELS)
TABLE = {"g": list("abca")}


def set_element(row, column, value, is_symmetric=True):
    matrix = MATRIX.copy()
    matrix.iloc[row, column] = value
    if is_symmetric:
        matrix.iloc[column, row] = value
    return matrix


@pytest.mark.parametrize(
    "matrix",
    [
        MATRIX,
        MATRIX[sorted(LABELS)],
        MATRIX.sort_index(),
        MATRIX.reset_index(),
        MATRIX.reset_index(drop=True),
        pl.DataFrame({"g": LABELS, **MATRIX.to_dict("list")}),
    ],
)
def test_matrix_is_matched_by_label(build, matrix):
    spec = build("~ known(g)", TABLE, matrices={"g": matrix}).spec
    codes = encode_table(spec, {"g": list("abcd")}).structured["known(g)"].codes
    assert np.array_equal(
        spec.structured["known(g)"].matrix[np.ix_(codes, codes)], MATRIX.loc[list("abcd"), list("abcd")]
    )


def test_numeric_labels_match_text_headers(build):
    matrix = pd.DataFrame(VALUES, [30, 10, 40, 20], ["30", "10", "40", "20"])
    assert build("~ car(g)", {"g": [10.0, 20.0]}, matrices={"g": matrix}).rows.structured["car(g)"].codes.tolist() == [
        1,
        3,
    ]


def test_matrix_is_detached_from_the_callers_table(build):
    matrix = MATRIX.copy()
    spec = build("~ known(g)", TABLE, matrices={"g": matrix}).spec
    matrix.iloc[0, 0] = 9
    assert np.array_equal(spec.structured["known(g)"].matrix, VALUES)


def test_level_absent_from_matrix_is_refused_by_name(build):
    with pytest.raises(DataError, match="lacks 'e'"):
        build("~ known(g)", {"g": list("abe")}, matrices={"g": MATRIX})
    with pytest.raises(DataError, match="lacks 'e'"):
        encode_table(build("~ car(g)", TABLE, matrices={"g": MATRIX}).spec, {"g": ["e"]})


@pytest.mark.parametrize(
    ("kind", "matrix", "message"),
    [
        ("known", VALUES, "table with labels"),
        ("known", MATRIX.iloc[:, :3], "must be square"),
        ("known", MATRIX.rename(columns={"a": "z"}), "rows for 'a'"),
        ("known", MATRIX.rename(index={"a": "b"}), "repeats the label 'b'"),
        ("known", MATRIX.assign(a="text"), "only numbers"),
        ("known", set_element(0, 1, np.nan), "missing or infinite value at 'c', 'a'"),
        ("known", set_element(0, 1, 0.9, is_symmetric=False), "not symmetric"),
        ("known", set_element(0, 1, 2.5), "not positive semidefinite"),
        ("known", MATRIX * (1 - np.eye(4)), "diagonal of zeros"),
        ("car", set_element(0, 1, -1), "negative value"),
        ("car", MATRIX * np.eye(4), "no neighbours"),
    ],
)
def test_invalid_matrix_is_refused(build, kind, matrix, message):
    with pytest.raises(DataError, match=message):
        build(f"~ {kind}(g)", TABLE, matrices={"g": matrix})


def test_matrix_past_limit_is_refused(build):
    size = limits.MAX_MATRIX_SIZE + 1
    matrix = pd.DataFrame(np.broadcast_to(1.0, (size, size)), copy=False)
    with pytest.raises(DataError, match=f"limit.* {size - 1:,}"):
        build("~ known(g)", {"g": [0, 1]}, matrices={"g": matrix})
