import numpy as np
import pandas as pd
import pytest

from hurdlemix.errors import DataError


def test_similar_levels_stay_distinct_and_are_reported(build, data):
    data.loc[:1, "b"] = ["Yes", "no "]
    design = build("y ~ b + a", data)
    assert design.spec.predictors["b"] == ("Yes", "no", "no ", "yes")
    (problem,) = design.problems
    assert problem.kind == "similar_levels"
    assert "'Yes', 'yes'" in problem.message
    assert "'no', 'no '" in problem.message


@pytest.mark.parametrize("labels", [["1", "2", "3"], ["0", "1", "2+"], ["<5", "5-10", ">10"], ["none", "1", "2"]])
def test_few_numerals_are_labels(build, data, labels):
    assert build("y ~ a", data.assign(a=labels * 40)).spec.predictors["a"] == tuple(sorted(labels))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("y", -1, "negative"),
        ("y", 2.5, "gamma.*lognormal"),
        ("y", np.inf, "not finite"),
        ("y", "<5", "'<5'"),
        ("x", "n/a", r"'n/a'.*C\(x\)"),
        ("x", "<5", "'<5'"),
        ("x", -np.inf, "-inf"),
        ("k", "n/a", "'n/a'"),
        ("z", 0, r"'log\(z\)' is -inf.*z is 0"),
        ("z", -1, "undefined"),
        ("z", "high", "'high'"),
        ("w", -1, "negative"),
        ("w", 0.5, "fractional.*survey"),
    ],
)
def test_invalid_value_error_names_column_and_row(build, data, name, value, message):
    table = data.astype({name: object}).set_axis([f"r{i}" for i in range(120)])
    table.loc["r2", "a"] = None
    table.loc[["r9", "r30"], name] = value
    with pytest.raises(DataError, match=message) as error_info:
        build("y ~ x + k + a + offset(log(z))", table, weights="w")
    assert "row 9 (index 'r9')" in str(error_info.value)
    assert name in str(error_info.value)


@pytest.mark.parametrize(
    ("right_hand_side", "change", "message"),
    [
        ("x", lambda t: t.assign(x=np.nan), "No rows are left.*'x'"),
        ("x", lambda t: t[:0], "no rows"),
        ("x", lambda t: t.astype({"x": str}), "stored as text"),
        ("x", lambda t: t.assign(x=pd.to_datetime(t.g, unit="D")), "dates"),
        ("x", lambda t: t.assign(x=[[1]] * 120), "one value a row"),
        ("x", lambda t: t.assign(x=1j), "complex"),
        ("x", lambda t: t.rename(columns={"z": "x"}), "2 columns named 'x'"),
        ("x", lambda t: t.to_numpy(), "not ndarray"),
        ("x", lambda t: "counts.csv", "read_table"),
        ("x", lambda t: {"y": [0, 1], "x": [1, 2, 3]}, "one length"),
        ("x", lambda t: {"y": t.y, "x": t.x.sort_values()}, "different indexes"),
        ("scale(x)", lambda t: t.assign(x=0.1), "do not vary"),
        ("poly(k, 4)", lambda t: t, "distinct values"),
        ("I(a == 'mod')", lambda t: t, "Did you mean 'mid'"),
        ("C(a, levels=['lo', 'hi'])", lambda t: t, "'mid'.*does not list"),
        ("I(x + 9^9^9^9)", lambda t: t, "is inf"),
        ("I(log(x) > 0)", lambda t: t, "undefined"),
        ("x:z", lambda t: t.assign(x=1e200, z=1e200), "overflows"),
    ],
)
def test_invalid_table_is_refused(build, data, right_hand_side, change, message):
    with pytest.raises(DataError, match=message):
        build(f"y ~ {right_hand_side}", change(data))


@pytest.mark.parametrize("date_format", ["%Y-%m-%d", "%d/%m/%Y", "%Y-%m-%dT%H:%M:%S"])
def test_text_dates_are_factor_only_on_request(build, data, date_format):
    table = data.assign(day=pd.to_datetime(data.g, unit="D").dt.strftime(date_format))
    assert len(build("y ~ C(day) + (1 | day:b)", table).spec.predictors["day"]) == 10
    with pytest.raises(DataError, match=r"'day' holds dates.*C\(day\)"):
        build("y ~ day", table)
