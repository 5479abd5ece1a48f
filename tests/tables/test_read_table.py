import bz2
import datetime
import gzip
import sys
from importlib.resources import files

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyreadstat
import pytest

from hurdlemix.design import build_design, make_options
from hurdlemix.errors import DataError
from hurdlemix.tables import read_table, to_frame
from hurdlemix.tables.ambiguities import check_distinct_labels

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::DeprecationWarning:hurdlemix")

SOURCE = files("hurdlemix.datasets") / "salamanders.csv"
EXPECTED = pd.read_csv(SOURCE)
TEXT = SOURCE.read_text()
LINES = TEXT.splitlines()
EUROPEAN = TEXT.replace(",", ";").replace(".", ",")


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(content, name="table.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, **options)

    return write_and_read


TEXT_VARIANTS = {
    "plain": TEXT,
    "semicolons": TEXT.replace(",", ";"),
    "tabs": TEXT.replace(",", "\t"),
    "pipes": TEXT.replace(",", "|"),
    "spaces": TEXT.replace(",", " "),
    "padded": TEXT.replace(",", " , "),
    "decimal commas": EUROPEAN,
    "decimal commas and tabs": EUROPEAN.replace(";", "\t"),
    "quoted decimal commas": EXPECTED.to_csv(index=False, decimal=","),
    "all quoted": EXPECTED.to_csv(index=False, quoting=1),
    "windows line ends": TEXT.replace("\n", "\r\n"),
    "old mac line ends": TEXT.replace("\n", "\r"),
    "mixed line ends": TEXT.replace("\n", "\r\n", 9).rstrip(),
    "empty rows": "\n".join(["", *LINES[:5], "", "  ", ",,,,,,,,", *LINES[5:], ",,,,,,,,", ""]),
    "trailing separators": TEXT.replace("\n", ",\n"),
    "trailing separators under the header": "\n".join([LINES[0], *(line + "," for line in LINES[1:])]),
    "title": "Salamander counts\n" + TEXT,
    "padded title": "Salamander counts,,,,,,,,\n,,,,,,,,\n" + TEXT,
    "notes": 'Counts, by site\n# The "final" export\nDate;today\n\n' + EUROPEAN,
    "separator line": "sep=;\n" + EUROPEAN,
    "typographic minus": TEXT.replace(",-", ",\u2212"),
}


@pytest.mark.parametrize("kind", TEXT_VARIANTS)
def test_text_variants_give_same_table(read_content, kind):
    pd.testing.assert_frame_equal(read_content(TEXT_VARIANTS[kind]), EXPECTED)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252", "latin-1"])
@pytest.mark.parametrize("label", ["Rivière", "µ", "Åø°ß"])
def test_encoding_is_inferred(read_content, encoding, label):
    table = read_content(TEXT.replace("VF-1,", f"{label},", 1).encode(encoding))
    pd.testing.assert_frame_equal(table, EXPECTED.assign(site=[label, *EXPECTED.site[1:]]))


def test_encoding_option_is_applied(read_content):
    assert read_content("y,g\n1,Река\n".encode("cp1251"), encoding="cp1251").g.tolist() == ["Река"]


@pytest.mark.parametrize(
    ("name", "compress"),
    [("t.csv.gz", gzip.compress), ("t.tsv.BZ2", bz2.compress), ("t [1] é's.CSV", bytes), ("t", bytes)],
)
def test_compressed_and_unusual_file_names_are_read(read_content, name, compress):
    pd.testing.assert_frame_equal(read_content(compress(TEXT.encode()), name), EXPECTED)


def write_titled_sheet(table, path):
    with pd.ExcelWriter(path) as book:
        table.to_excel(book, index=False, startrow=3, startcol=1)
        book.sheets["Sheet1"]["A1"] = "Salamander counts"


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("t.xlsx", lambda table, path: table.to_excel(path, index=False)),
        ("t.xlsx", write_titled_sheet),
        ("t.parquet", lambda table, path: table.to_parquet(path)),
        ("t.parquet", lambda table, path: table.set_index("site").to_parquet(path)),
        ("t.dta", lambda table, path: table.to_stata(path, write_index=False)),
        ("t.sav", pyreadstat.write_sav),
        ("t.xpt", pyreadstat.write_xport),
    ],
)
def test_binary_formats_give_same_table(tmp_path, name, save):
    save(EXPECTED, str(tmp_path / name))
    pd.testing.assert_frame_equal(read_table(tmp_path / name), EXPECTED, rtol=1e-12)


@pytest.mark.parametrize("header", ["," + LINES[0], LINES[0]])
def test_row_names_do_not_shift_the_columns(read_content, header):
    table = read_content("\n".join([header, *(f"{i},{line}" for i, line in enumerate(LINES[1:]))]))
    pd.testing.assert_frame_equal(table.drop(columns="column_1"), EXPECTED)


def test_value_labels_make_a_factor_only_if_they_cover_the_column(tmp_path):
    table = pd.DataFrame({"y": [0.0, 3, 9], "dose": [2.0, 1, np.nan], "note": ["a", "", "b"]})
    labels = {"y": {0: "none"}, "dose": {1: "low", 2: "high"}}
    pyreadstat.write_sav(table, str(tmp_path / "t.sav"), variable_value_labels=labels)
    table = read_table(tmp_path / "t.sav")
    assert table.y.tolist() == [0, 3, 9]
    assert table.dose.cat.categories.tolist() == ["low", "high"]
    assert table.dose.cat.codes.tolist() == [1, 0, -1]
    assert table.note.isna().tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["007", "7"], ["007", "7"]),
        (["90071992547409931", "90071992547409932"], ["90071992547409931", "90071992547409932"]),
        (["yes", "no"], ["yes", "no"]),
        (["None", "-", "some", "NA", ""], ["None", "-", "some", np.nan, np.nan]),
        (["None", "1", "2"], ["None", "1", "2"]),
        (["1", "NA", "n/a", "", ".", "NULL", "#N/A", "NaN", "-", "Missing"], [1] + [np.nan] * 9),
        (["3"] * 30_000 + ["2.6"], [3] * 30_000 + [2.6]),
        (["1,234.5", "12"], [1234.5, 12]),
        (["1.234,5", "12"], [1234.5, 12]),
        (["1 234", "12"], [1234, 12]),
        (["1,234,567", "1,234"], [1234567, 1234]),
        (["0,123", "1,234"], [0.123, 1.234]),
        (["1.234", "12"], [1.234, 12]),
        (["1e3", "-2.5E-1", "+.5"], [1000, -0.25, 0.5]),
        (["1.5", "2,5"], ["1.5", "2,5"]),
        (["1", "<5"], ["1", "<5"]),
        (["1"] * 99 + ["0x1F", "1"], ["1"] * 99 + ["0x1F", "1"]),
        (["1"] * 99 + ["01", "1"], ["1"] * 99 + ["01", "1"]),
        (["0,5"] * 99 + ["1.5", "1"], ["0,5"] * 99 + ["1.5", "1"]),
        (["+1", "-2"], [1, -2]),
        (['"NA"', "NA", '"EU"'], ["NA", np.nan, "EU"]),
        (['"NA"', "1"], [np.nan, 1]),
        (["e\u0301", " \u00e9"], ["\u00e9", "\u00e9"]),
    ],
)
def test_column_type_is_inferred(read_content, cells, expected):
    table = read_content("x;g\n" + "".join(f"{cell};a\n" for cell in cells))
    pd.testing.assert_series_equal(table.x, pd.Series(expected, name="x"), check_dtype=False)


def test_ambiguous_comma_follows_other_columns_or_is_rejected(read_content):
    assert read_content("x;z\n1,234;0,5\n7;1\n").x.tolist() == [1.234, 7]
    assert read_content("x;z\n1,234;0.5\n7;1\n").x.tolist() == [1234, 7]
    ambiguous = "y;x\n0;7\n1;1,234\n"
    assert read_content(ambiguous, decimal=",").x.tolist() == [7, 1.234]
    for formula in ("y ~ x", "x ~ y"):
        with pytest.raises(DataError, match=r"row 1.*'1,234'.*decimals or thousands"):
            build_design(make_options(formula), read_content(ambiguous))


def test_spreadsheet_sheet_is_selected_and_text_cells_are_parsed(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"note": ["first"]}).to_excel(book, index=False)
        pd.DataFrame({"x": [1.234, None], "id": ["007", 7], "z": ["1,5", "NA"]}).to_excel(
            book, sheet_name="b", index=False
        )
    assert read_table(tmp_path / "t.xlsx", sheet=0).note.tolist() == ["first"]
    with pytest.raises(DataError, match="choose from 'Sheet1', 'b'"):
        read_table(tmp_path / "t.xlsx", sheet="c")
    table = read_table(tmp_path / "t.xlsx")
    pd.testing.assert_frame_equal(table, read_table(tmp_path / "t.xlsx", sheet="b", decimal=","))
    assert table.z[0] == 1.5
    assert (table.x[0], table.id.tolist(), table.isna().sum().tolist()) == (1.234, ["007", "7"], [1, 0, 1])


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "t.csv", "empty"),
        (TEXT.encode("utf-16-le"), "t.csv", "encoding"),
        (LINES[0], "t.csv", "no rows"),
        ("\n".join([*LINES[:9], "R-1,no,3", *LINES[9:]]), "t.csv", "row 8 .* 3 fields where the header has 9"),
        ("\n".join([*LINES[:9], LINES[9] + ",4", *LINES[10:]]), "t.csv", "row 8 .* 10 fields where the header has 9"),
        (TEXT + "Total,,,,,,,,852\n", "t.csv", "'Total'"),
        (TEXT.replace("VF-2", '"VF-2', 1), "t.csv", "quote"),
        (TEXT.replace("VF-2", '"VF-2', 1).replace("R-9", 'R-9"', 1), "t.csv", "quote before 'VF-2"),
        ('y,note\n1,ok\n2,"big\n3,ok\n4,ok\n', "t.csv", "quote before 'big'"),
        ('g,note\na,"big\nb,5"\n', "t.csv", "quote before 'big'"),
        (TEXT + ",,,,,,,,852\n", "t.csv", "row 644 .* sum"),
        (TEXT + "Gesamt,,0.1,1610,,,,,852\n,,,2.5,,,,,1.3\n", "t.csv", "row 644 .* sum"),
        ("\n".join([LINES[0], "all,,,,,,,,852", *LINES[1:]]), "t.csv", "row 0 .* sum"),
        ("g,y\n" + "a,2\n" * 6 + "a Total,12\n" + "b,1\n" * 6, "t.csv", "row 6 .* sum"),
        ("a b c\n1 2  3\n4 5  6\n", "t.txt", "4 fields where the header has 3"),
        ("y,x\n1,2,a\n1,3,b\n", "t.csv", "3 fields where the header has 2"),
        (gzip.compress(TEXT.encode())[:500], "t.csv.gz", "ended"),
        *((TEXT, f"t.{suffix}", "Cannot read") for suffix in ("xlsx", "parquet", "dta", "sav", "sas7bdat", "rds")),
    ],
    ids=lambda value: str(value)[:12],
)
def test_invalid_file_is_rejected(read_content, content, name, message):
    with pytest.raises(DataError, match=message) as error_info:
        read_content(content, name)
    assert name in str(error_info.value)
    assert "\n" not in str(error_info.value)


def test_path_is_not_a_glob(read_content, tmp_path):
    read_content(TEXT)
    with pytest.raises(DataError, match="No such file"):
        read_table(tmp_path / "*.csv")


def test_missing_extra_is_named(read_content, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(DataError, match=r"hurdlemix\[stats\]"):
        read_content("", "t.sav")


@pytest.mark.parametrize(
    ("content", "name", "expected"),
    [
        ("y\tlist,a,b\nk\t1,2,3\n", "t.tsv", {"y": ["k"], "list,a,b": ["1,2,3"]}),
        ("y,genus;species\n1,a;b\n", "t.csv", {"y": [1], "genus;species": ["a;b"]}),
        ("y;mass, kg\n1;2,5\n", "t.csv", {"y": [1], "mass, kg": [2.5]}),
        ("y x\n1 2,5\n2 3,5\n", "t.txt", {"y": [1, 2], "x": [2.5, 3.5]}),
        ("mass\n1,5\n2,5\n3,25\n", "t.csv", {"mass": [1.5, 2.5, 3.25]}),
        ("body mass\n1\n2\n", "t.csv", {"body mass": [1, 2]}),
        ("city\nNew York\nSan Jose\n", "t.csv", {"city": ["New York", "San Jose"]}),
        ('"y" "x"\n"1" 0 0.5\n"2" 3 1\n', "t.txt", {"column_1": [1, 2], "y": [0, 3], "x": [0.5, 1]}),
        ("y,x,\n1,2,a\n3,4,b\n5,6,c\n", "t.csv", {"y": [1, 3, 5], "x": [2, 4, 6], "column_3": ["a", "b", "c"]}),
        ("Date,today\n\ny,x\n1,2\n3,4\n5,6\n", "t.csv", {"y": [1, 3, 5], "x": [2, 4, 6]}),
        ("# Counts, raw\n# 2 sites\ny,x\n1,2\n3,4\n5,6\n", "t.csv", {"y": [1, 3, 5], "x": [2, 4, 6]}),
        ("Title\ny,x\n1,2\n3,4\n", "t.csv", {"y": [1, 3], "x": [2, 4]}),
        ("Title,,\nsite,2019,2020\na,1,2\nb,3,4\n", "t.csv", {"site": ["a", "b"], "2019": [1, 3], "2020": [2, 4]}),
        ('y,address\n1,"Main St,\nBern"\n', "t.csv", {"y": [1], "address": ["Main St,\nBern"]}),
        ('y,size\n1,5" nail\n2,6" nail\n', "t.csv", {"y": [1, 2], "size": ['5" nail', '6" nail']}),
        ('y,shape\n1,"' + "1 2," * 600_000 + '"\n', "t.csv", {"y": [1], "shape": ["1 2," * 600_000]}),
        ("y,x\n0,1\n1,2\n2,3\n3,4\n", "t.csv", {"y": [0, 1, 2, 3], "x": [1, 2, 3, 4]}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_layout_is_inferred(read_content, content, name, expected):
    assert read_content(content, name).to_dict("list") == expected


def test_quoted_marker_is_missing_if_every_field_is_quoted(read_content):
    assert read_content('"y","g"\n"1","NA"\n"2","a"\n').g.isna().tolist() == [True, False]


@pytest.mark.parametrize("seed", range(8))
def test_random_table_is_same_in_every_format(tmp_path, seed):
    rng = np.random.default_rng(seed)
    row_count = rng.integers(10, 60)
    expected = pd.DataFrame(
        {
            "y": rng.negative_binomial(1, 0.2, row_count),
            "x": rng.normal(size=row_count) * 10.0 ** rng.integers(-6, 9),
            "z": np.where(rng.random(row_count) < 0.2, np.nan, rng.gamma(2, size=row_count).round(2)),
            "b": rng.random(row_count) < 0.5,
            "g": rng.choice(["a b", "c,d", 'e"f', "g;h", "é", "007"], row_count),
        }
    ).sample(frac=1, axis=1, random_state=seed)
    text_options = {"sep": rng.choice(list(",;\t| ")), "decimal": rng.choice([".", ","]), "quoting": seed % 2}
    expected.to_csv(tmp_path / "t.csv", index=False, encoding=["utf-8", "cp1252", "utf-16"][seed % 3], **text_options)
    expected.to_excel(tmp_path / "t.xlsx", index=False)
    expected.to_parquet(tmp_path / "t.parquet")
    for path in tmp_path.iterdir():
        pd.testing.assert_frame_equal(read_table(path), expected, rtol=1e-14, atol=0)


def test_booleans_with_missing_values_are_nullable(read_content):
    assert read_content("y,b\n1,TRUE\n2,NA\n3,false\n").b.array.equals(pd.array([True, None, False]))


def test_result_is_writable(read_content):
    table = read_content(TEXT)
    table.loc[0, ["cover", "count"]] = 9
    assert table.loc[0, "count"] == 9


def test_spreadsheet_keeps_cell_types_and_skips_hidden_sheet(tmp_path):
    workbook = openpyxl.Workbook()
    hidden, sheet = workbook.active, workbook.create_sheet("data")
    hidden.append(["old", "data"])
    hidden.append([1, 2])
    hidden.sheet_state, workbook.active = "hidden", 1
    sheet.append(["site", "x", "day", "wet", "plot"])
    sheet.append(["a", 1.234, datetime.date(2020, 1, 2), True, 1.1])
    sheet.append([None, "2,5", datetime.datetime(2020, 3, 4, 5), False, "1.10"])
    sheet.merge_cells("A2:A3")
    workbook.save(tmp_path / "t.xlsx")
    table = read_table(tmp_path / "t.xlsx")
    assert table.to_dict("list") == {
        "site": ["a", "a"],
        "x": [1.234, 2.5],
        "day": [pd.Timestamp("2020-01-02"), pd.Timestamp("2020-03-04 05:00")],
        "wet": [True, False],
        "plot": [1.1, 1.1],
    }
    with pytest.raises(DataError, match="same number"):
        check_distinct_labels(table["plot"])


def test_decimal_like_labels_are_rejected_as_factor_unless_typed(read_content):
    content = "plot,x\n1.1,0.5\n1.10,0.5\n1.2,1.5\n"
    table = read_content(content)
    check_distinct_labels(table["x"])
    with pytest.raises(DataError, match=r"'1\.1' and '1\.10'"):
        check_distinct_labels(table[table["x"] > 0]["plot"])
    assert read_content(content, column_types={"plot": "label"})["plot"].tolist() == ["1.1", "1.10", "1.2"]
    check_distinct_labels(read_content(content, column_types={"plot": "number"})["plot"])


def test_missing_and_column_types_options_are_applied(read_content):
    content = "y,x,g,id\n1,-999.0,unknown,007\nunknown,2.5,a,8\n"
    table = read_content(content, missing=[-999, "unknown"], column_types={"id": "number"})
    expected = pd.DataFrame({"y": [1, np.nan], "x": [np.nan, 2.5], "g": [np.nan, "a"], "id": [7, 8]})
    pd.testing.assert_frame_equal(table, expected)
    with pytest.raises(DataError, match="'unknown' in row 1"):
        read_content(content, column_types={"y": "number"})


def test_value_labels_that_may_be_codes_are_rejected_on_use(tmp_path):
    path = tmp_path / "t.sav"
    labels = {"age": {99: "refused"}, "job": {1: "nurse", 2: "other", 3: "other"}, "mood": {1: "poor", 3: "good"}}
    columns = {"age": [99, 20, 30], "job": [1, 2, 3], "mood": [1, 2, 3]}
    pyreadstat.write_sav(pd.DataFrame(columns), str(path), variable_value_labels=labels)
    table = read_table(path)
    assert to_frame(table, ["job", "mood"]).to_dict("list") == {
        "job": ["nurse", "other (2)", "other (3)"],
        "mood": [1, 2, 3],
    }
    with pytest.raises(DataError, match="99, labelled 'refused'"):
        build_design(make_options("mood ~ age"), table)
    assert to_frame(table[1:], ["age"])["age"].tolist() == [20, 30]
    assert to_frame(read_table(path, missing="refused"), ["age"])["age"].isna().tolist() == [True, False, False]
    assert read_table(path, column_types={"age": "label"})["age"].tolist() == ["refused", "20", "30"]
    numbers = read_table(path, column_types={"age": "number", "job": "number"})
    assert to_frame(numbers, columns).to_dict("list") == columns


def test_encoding_option_applies_to_xport(tmp_path):
    path = tmp_path / "t.xpt"
    pyreadstat.write_xport(pd.DataFrame({"site": ["GenXve"]}), str(path))
    path.write_bytes(path.read_bytes().replace(b"GenXve", "Genève".encode("cp1252")))
    assert read_table(path, encoding="cp1252").site[0] == "Genève"


def test_partitioned_parquet_keeps_numeric_key(tmp_path):
    EXPECTED.to_parquet(tmp_path / "t.parquet", partition_cols=["sample"], index=False)
    table = read_table(tmp_path / "t.parquet")
    assert table["sample"].dtype.kind == "i"
    assert table.groupby("sample")["count"].sum().to_dict() == EXPECTED.groupby("sample")["count"].sum().to_dict()


def test_long_ids_with_missing_value_stay_exact(tmp_path):
    ids = [None, 10**18, 10**18 + 1]
    table = pl.DataFrame({"id": ids})
    table.write_parquet(tmp_path / "t.parquet")
    for data in table, table.to_arrow(), {"id": ids}, read_table(tmp_path / "t.parquet"):
        assert to_frame(data, ["id"])["id"].dropna().tolist() == ids[1:]
    with pytest.raises(DataError, match="too large"):
        check_distinct_labels(pd.Series(ids, dtype=float))


@pytest.mark.parametrize(
    ("name", "option"), [("t.csv", "sheet"), ("t.xlsx", "separator"), ("t.parquet", "encoding"), ("t.sav", "decimal")]
)
def test_inapplicable_option_is_rejected(read_content, name, option):
    with pytest.raises(DataError, match=f"`{option}` does not apply"):
        read_content(TEXT, name, **{option: ","})


@pytest.mark.parametrize("label", ["pr", "PR.", "\uff30\uff32", "PR\0"])
def test_mistyped_label_is_reported(read_content, label):
    design = build_design(make_options("count ~ spp"), read_content(TEXT.replace(",PR,", f",{label},", 1)))
    assert "similar_levels" in {problem.kind for problem in design.problems}


@pytest.mark.parametrize(("row_count", "note_length"), [(2500, 2000), (1, 9_000_000)])
def test_records_are_read_across_blocks(read_content, row_count, note_length):
    rows = [f"{index},{'x' * note_length}" for index in range(row_count)]
    rows[-1] += ","  # an irregular record in the last block
    table = read_content("\n".join(["id,note", *rows]))
    assert table["id"].tolist() == list(range(row_count))
    assert table["note"].str.len().iloc[-1] == note_length
