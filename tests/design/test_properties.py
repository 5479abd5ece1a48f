"""Arbitrary formulas and damaged specs raise only FormulaError or DataError, and run no code."""

import builtins
import contextlib
import copy
import json

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hurdlemix.design import encode_table, spec_from_json, spec_to_json
from hurdlemix.errors import DataError, FormulaError

fuzz_settings = settings(max_examples=300, deadline=None, derandomize=True, database=None)

VALUES = ["x", "z", "a", "g", "k", "flag", "`x`", "0", "1", "2", "0.5", "1e999", "9" * 400, "'lo'", "True", "None"]
SETTINGS = ["np.pi", "contr.sum", "contr.treatment('lo')", "[2, 3]", "df=4", "levels=[1]"]
WORDS = st.sampled_from([*VALUES, *SETTINGS, "lambda", "__import__", "x.real", "."])
SYMBOLS = st.sampled_from(
    ["+", "-", "*", "/", ":", "^", "**", "|", "||", "%in%", "%%", "%/%", "!", ",", "==", "<", "&", "=", "%", "~"]
)
CALLS = st.sampled_from(["", "", "I", "C", "log", "scale", "poly", "bs", "ns", "offset", "eval", "np.load", "-"])
NESTED = st.recursive(
    WORDS,
    lambda inner: st.builds("{} {} {}".format, inner, SYMBOLS, inner) | st.builds("{}({})".format, CALLS, inner),
    max_leaves=6,
)
TOKEN_SEQUENCES = st.lists(WORDS | SYMBOLS | CALLS | st.sampled_from("()[]{}"), max_size=10).map(" ".join)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | NESTED.map("y ~ {}".format),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)


@contextlib.contextmanager
def assert_no_code_runs():
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        for name in ("eval", "open"):
            patch.setattr(builtins, name, lambda *args, **kwargs: calls.append(args))
        try:
            yield
        except (FormulaError, DataError) as error:
            assert "\n" not in str(error)
    assert not calls


@fuzz_settings
@given(NESTED | TOKEN_SEQUENCES | st.text(max_size=20))
@example("I(__import__('os').getcwd())")
@example("{print(1)}")
@example("I((lambda: 1)())")
@example("I([x for x in z])")
@example("C(a, f'{x}')")
@example("scale(x, **z)")
@example("I(x if z else k)")
def test_arbitrary_formula_runs_no_code(build, base_table, right_hand_side):
    with assert_no_code_runs():
        design = build(f"y ~ {right_hand_side}", base_table)
        assert np.isfinite(design.rows.fixed["count"]).all()


@pytest.fixture(scope="module")
def saved(build, base_table):
    formula = (
        "y ~ scale(x) * a + poly(z, 2) + bs(x, df=4) + C(k, contr.treatment(2)) + flag + offset(log(z)) + (1 | b/c)"
    )
    return json.loads(json.dumps(spec_to_json(build(formula, base_table).spec)))


def iter_paths(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(len(value), 2)):
            yield (*path, key)
            yield from iter_paths(value[key], (*path, key))


@fuzz_settings
@given(st.data(), JSON, st.booleans())
def test_damaged_spec_runs_no_code(saved, base_table, drawer, value, delete):
    container = damaged = copy.deepcopy(saved)
    *path, last = drawer.draw(st.sampled_from(list(iter_paths(saved))))
    for key in path:
        container = container[key]
    if delete:
        del container[last]
    else:
        container[last] = value
    with assert_no_code_runs():
        assert np.isfinite(encode_table(spec_from_json(damaged), base_table).fixed["count"]).all()


@pytest.mark.parametrize("value", [None, [], {}, "spec", {"options": {"formula": "y ~ exec('1')"}}])
def test_non_spec_json_is_refused(value):
    with pytest.raises((DataError, FormulaError)):
        spec_from_json(value)
