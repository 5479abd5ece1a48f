import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hurdlemix.design import (
    replace_response,
    take_rows,
)
from hurdlemix.errors import DataError


def test_take_rows_keeps_order_and_shared_matrices(build, data):
    rows = build("y ~ x + (x | g)", data).rows
    taken = take_rows(rows, [5, 2, 5])
    assert_array_equal(taken.fixed["count"][:, 1], data.x[[5, 2, 5]])
    assert_array_equal(taken.codes["g"], rows.codes["g"][[5, 2, 5]])
    assert taken.fixed["count"] is taken.fixed["occurrence"]
    assert taken.random["g"].flags.f_contiguous


def test_with_response_validates_and_drops_missing_rows(build, data):
    design = build("~ x + a", data)
    changed = replace_response(design, data.k.where(data.a != "hi"), "k")
    assert_array_equal(changed.y, data.k[data.a != "hi"])
    assert_array_equal(changed.row_indices, np.flatnonzero(data.a != "hi"))
    assert_array_equal(changed.frame.k, changed.y)
    assert changed.spec.parts["count"].columns == design.spec.parts["count"].columns
    assert (changed.spec.response, changed.problems[0].kind, design.y) == ("k", "dropped_rows", None)
    with pytest.raises(DataError, match=r"'x'.*row 0"):
        replace_response(design, data.x, "x")
