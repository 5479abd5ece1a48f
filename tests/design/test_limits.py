import tracemalloc

import numpy as np
import pandas as pd
import pytest

from hurdlemix.design import (
    expand_weights,
    make_options,
)
from hurdlemix.errors import DataError, FormulaError


def join_names(count, separator):
    return separator.join(f"v{i}" for i in range(count))


@pytest.mark.parametrize(
    "right_hand_side",
    [
        "x + " * 3000 + "x",
        "(" * 21 + "x" + ")" * 21,
        "I(" + "-" * 200 + "x)",
        join_names(1001, "+"),
        join_names(40, "*"),
        join_names(9, ":"),
        f"({join_names(30, '+')})^30",
        join_names(1200, "+") + " - 1",
        "(" + join_names(1200, "+") + "):a",
        "poly(x, 1000000000)",
        "bs(x, df=1000000000)",
        " + ".join(f"(1 | g{i})" for i in range(21)),
    ],
    ids=lambda right_hand_side: right_hand_side[:20],
)
def test_formula_over_limit_is_refused_without_data(right_hand_side):
    with pytest.raises(FormulaError, match=r"limit|from \d+ to"):
        make_options(f"y ~ {right_hand_side}")


@pytest.mark.parametrize(
    ("right_hand_side", "message"),
    [
        ("C(id)", r"\(1 \| id\)"),
        ("C(p) * C(q)", r"'C\(p\):C\(q\)' alone"),
        ("C(p)", "cells"),
        ("(C(r) | q)", "random effects"),
    ],
)
def test_design_over_limit_is_refused_before_allocation(build, right_hand_side, message):
    row = np.arange(600_000)
    table = pd.DataFrame({"y": row % 3, "id": row, "p": row % 900, "q": row % 700, "r": row % 13})
    tracemalloc.start()
    with pytest.raises(ValueError, match=message):
        build(f"y ~ {right_hand_side}", table)
    max_traced_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max_traced_bytes < 80e6


def test_expand_weights_refuses_over_limit(build, data):
    with pytest.raises(DataError, match="limit"):
        expand_weights(build("y ~ x", data.assign(w=10**9), weights="w"))
