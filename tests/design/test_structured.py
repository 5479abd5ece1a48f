import numpy as np
import pandas as pd
import polars as pl
import pytest

from hurdlemix import DataError
from hurdlemix.design import encode_table, find_coordinate_extrapolation, require_fittable, take_rows

DAYS = np.array([0, 1, 2, 5, 120])
DATES = pd.Timestamp("2024-02-27") + pd.to_timedelta(DAYS, unit="D")  # spans a leap day and a change of clocks


def get_term_rows(rows):
    [term_rows] = rows.structured.values()
    return term_rows


@pytest.mark.parametrize("kind", ["ar1", "ou"])
@pytest.mark.parametrize(
    "times",
    [
        DATES,
        DATES.as_unit("s"),
        DATES + pd.Timedelta(hours=9, minutes=17),
        DATES.date,
        DATES.strftime("%Y-%m-%d"),
        pd.Categorical(DATES),
        DATES - DATES[0],
        DATES.to_period("D"),
        DAYS.astype(str),
    ],
)
def test_dates_are_days(build, kind, times):
    coordinates = get_term_rows(build(f"~ {kind}(t)", pd.DataFrame({"t": times})).rows).coordinates[:, 0]
    assert coordinates - coordinates[0] == pytest.approx(DAYS, abs=1e-9)


def test_time_zone_gives_calendar_days_for_ar1_and_elapsed_time_for_ou(build):
    table = pd.DataFrame({"t": DATES.tz_localize("Europe/Paris")})
    assert np.ptp(get_term_rows(build("~ ar1(t)", table).rows).coordinates) == 120
    assert np.ptp(get_term_rows(build("~ ou(t)", table).rows).coordinates) == pytest.approx(120 - 1 / 24)


def test_new_dates_match_across_table_types(build):
    design = build("~ ar1(t)", pl.DataFrame({"t": DATES.date.tolist()}))
    assert get_term_rows(encode_table(design.spec, {"t": ["2024-02-25", "2024-03-01"]})).coordinates.T.tolist() == [
        [-2, 3]
    ]
    with pytest.raises(DataError, match="fitted as a date, but is now a number"):
        encode_table(design.spec, {"t": [3]})


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ([0.5, 1.5, 2.5], r"whole numbers, but 't' is 0.5 in row 0.*ou\(\)"),
        (pd.to_datetime(["2024-01-01 00:00", "2024-01-02 06:00"]), r"whole number of days.*ou\(\)"),
        (["03/04/2024", "05/04/2024"], "not in the form"),
        (["spring", "autumn"], "must hold numbers"),
        ([1, np.inf], "inf"),
    ],
)
def test_ar1_refuses_unusable_times(build, times, message):
    with pytest.raises(DataError, match=message):
        build("~ ar1(t)", {"t": times})


def test_ar1_step_is_common_divisor_within_series(build):
    design = build("~ ar1(t | id)", {"id": list("aaabb"), "t": [18, 0, 6, 1, 13]})
    assert get_term_rows(design.rows).coordinates[:, 0].tolist() == [3, 0, 1, 0, 2]
    assert [(problem.kind, "its step is 6" in problem.message) for problem in design.problems] == [("time_step", True)]
    new = get_term_rows(encode_table(design.spec, {"id": list("bzzy"), "t": [25, 4, 16, 4]}))
    assert (new.coordinates[:, 0].tolist(), new.codes.tolist()) == ([4, 0, 2, 0], [1, 3, 3, 2])
    with pytest.raises(DataError, match="step of 6"):
        encode_table(design.spec, {"id": ["a"], "t": [7]})


def test_matern_keeps_units_and_merges_repeated_locations(build):
    table = {"e": 5e6 + np.array([0.25, 10, 0.25, 0.25]), "n": [3, 4, 3, 3], "year": [2003, 2003, 2003, 2007]}
    spec = build("~ matern(e, n) + matern(e, n | year) + matern(I(e / 1000), n | ar1(year))", table).spec
    shared, replicated, space_time = (term.nodes for term in spec.structured.values())
    assert shared.coordinates.tolist() == [[5e6 + 0.25, 3], [5e6 + 10, 4]]
    assert replicated.codes.tolist() == [0, 0, 1]
    assert space_time.coordinates == pytest.approx(np.array([[5000.00025, 3, 0], [5000.00025, 3, 1], [5000.01, 4, 0]]))
    assert not spec.predictors


def test_extrapolation_is_reported_only_if_every_location_is_far(build, data):
    spec = build("y ~ matern(x, z)", data).spec

    def list_messages(table, **options):
        return list(find_coordinate_extrapolation(spec, encode_table(spec, table, **options)))

    [message] = list_messages(data.assign(z=data["z"] * 1000))
    assert "'x'" in message
    assert "'z'" in message
    assert not list_messages({"x": [0, 0], "z": [6, 6000]})
    assert not list_messages({"x": [np.nan], "z": [6000]})
    assert not list_messages(data.assign(z=data["z"] * 1000), groups=False)


def test_missing_values_drop_training_rows_and_mark_new_rows(build, data):
    table = data.assign(k=data["k"].where(data.index != 0), x=data["x"].where(data.index != 1))
    table["a"] = table["a"].where(~table.index.isin([2, 3]))
    design = build("y ~ ar1(k | a, by=x)", table)
    assert design.rows.row_count == len(data) - 4
    rows = encode_table(design.spec, table)
    assert rows.complete_mask[:5].tolist() == [False, False, True, True, True]
    assert get_term_rows(rows).codes[2:4].tolist() == [3, 4]
    for name, expected in vars(get_term_rows(design.rows)).items():
        assert np.array_equal(getattr(get_term_rows(take_rows(rows, slice(4, None))), name), expected)
    assert np.array_equal(get_term_rows(design.rows).by, data["x"][4:])


def test_population_rows_need_only_the_by_column(build, data):
    spec = build("y ~ ou(z | a, by=x)", data).spec
    rows = get_term_rows(encode_table(spec, {"x": [1.0, 2.0]}, groups=False))
    assert (rows.codes.tolist(), rows.by.tolist()) == ([3, 4], [1, 2])
    with pytest.raises(DataError, match="scope='population'"):
        encode_table(spec, {"x": [1.0], "a": ["lo"]})


def test_factor_as_by_is_refused(build, data):
    with pytest.raises(DataError, match="'a' must hold numbers"):
        build("y ~ ar1(k, by=a)", data)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("ar1(k | copy)", "no series has two different times"),
        ("matern(k, I(2 * k) | copy)", "no field has two different locations"),
        ("matern(x, z | ar1(zero))", "only one time"),
        ("ou(z, by=zero)", "0 in every row"),
    ],
)
def test_term_without_information_cannot_be_fitted(build, data, term, message):
    with pytest.raises(DataError, match=message):
        require_fittable(build(f"y ~ {term}", data.assign(copy=data["k"], zero=0)))
