import dataclasses
import inspect
import io
import json

import pandas as pd
import pytest

import hurdlemix as hm
from hurdlemix.cli import main
from hurdlemix.cli.analysis_options import AverageFlags, SumFlags, parse_combination

FORMULA = "count ~ mined * DOY + C(sample) + (1 | site)"
MODEL = {"family": "poisson", "coupling": "shared"}
FIT_ARGUMENTS = ["data.csv", FORMULA, "--family", "poisson", "--coupling", "shared"]
DATA = hm.datasets.salamanders().assign(area=lambda table: 1 + table["cover"].abs(), n=2)


@pytest.fixture(scope="module")
def fit():
    return hm.fit(FORMULA, DATA, **MODEL)


@pytest.fixture(autouse=True)
def files(fit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HURDLEMIX_THREADS", "1")
    DATA.to_csv("data.csv", index=False)
    fit.save("fit.json")


@pytest.fixture
def assert_output(capsys):
    def compare_output(arguments, expected):
        assert main(arguments) == 0
        result, reread = (
            pd.read_csv(io.StringIO(text)) for text in (capsys.readouterr().out, expected.to_csv(index=False))
        )
        pd.testing.assert_frame_equal(result, reread, rtol=1e-6)

    return compare_output


@pytest.mark.parametrize(
    ("method", "flags", "extra_names"),
    [
        (hm.Fit.marginal_effects, AverageFlags, {"variable", "values"}),
        (hm.Fit.marginal_means, AverageFlags, {"variables"}),
        (hm.Fit.total, SumFlags, set()),
    ],
)
def test_flags_cover_method_arguments(method, flags, extra_names):
    names = {field.name.removeprefix("un") for field in dataclasses.fields(flags)}
    assert names | extra_names == set(inspect.signature(method).parameters) - {"fit"}


@pytest.mark.parametrize(
    ("command", "flags", "method", "options"),
    [
        (
            "effects",
            "--variable mined --at DOY=-1,1 sample=2 --average-over site --kind mean occurrence --level 0.9",
            "marginal_effects",
            {"variable": "mined", "at": {"DOY": [-1, 1], "sample": 2}, "average_over": "site", "level": 0.9}
            | {"kind": ["mean", "occurrence"]},
        ),
        (
            "effects",
            "--variable DOY --values=-1,1 --by mined --pairwise --scale ratio --scope group --uncorrected",
            "marginal_effects",
            {"variable": "DOY", "values": [-1, 1], "by": "mined", "pairwise": True, "scale": "ratio"}
            | {"scope": "group", "corrected": False},
        ),
        (
            "means",
            "--variable sample --hypothesis a=-1,1,0,0 --hypothesis b=0,0,-1,1 --joint --weights area",
            "marginal_means",
            {"variables": "sample", "hypothesis": {"a": [-1, 1, 0, 0], "b": [0, 0, -1, 1]}}
            | {"joint": True, "weights": "area"},
        ),
        ("total", "--by spp --weights area", "total", {"by": "spp", "weights": "area"}),
        ("r2", "", "r2", {}),
    ],
)
def test_command_matches_method(fit, assert_output, command, flags, method, options):
    assert_output([command, "fit.json", "data.csv", *flags.split()], getattr(fit, method)(**options))


def test_commands_fit_a_formula(fit, assert_output):
    DATA[:50].to_csv("grid.csv", index=False)
    expected = fit.total(DATA[:50], weights="area")
    assert_output(["total", *FIT_ARGUMENTS, "--data", "grid.csv", "--weights", "area"], expected)
    expected = hm.fit("count ~ mined", DATA, weights="n").marginal_means("mined")
    assert_output(["means", "data.csv", "count ~ mined", "--variable", "mined", "--frequency-weights", "n"], expected)


def test_json_output_has_dates_as_text(capsys):
    DATA.assign(day=pd.Timestamp("2020-01-01") + pd.to_timedelta(DATA["sample"], "D")).to_parquet("dated.parquet")
    assert main(["total", "fit.json", "dated.parquet", "--by", "day", "--json"]) == 0
    assert [row["day"] for row in json.loads(capsys.readouterr().out)] == [f"2020-01-0{day}" for day in range(2, 6)]


def test_wald_test_and_term_tests(fit, assert_output):
    assert_output(["test", "fit.json"], fit.test_terms())
    expected = fit.wald_test([{"count:DOY": 1, "occurrence:DOY": -0.5}, {"count:mined[T.yes]": 1}])
    assert_output(
        ["test", "fit.json", "--hypothesis", "count:DOY=1, occurrence:DOY=-.5", "count:mined[T.yes]"], expected
    )
    assert parse_combination("count:bs(x, df=4)[1]=2,count:C(a, Sum)[S.b]=-1") == {
        "count:bs(x, df=4)[1]": 2,
        "count:C(a, Sum)[S.b]": -1,
    }


def test_pooling_accepts_each_input_form(assert_output):
    tables = [DATA.assign(cover=DATA["cover"].shift(shift, fill_value=0), imputation=shift) for shift in (0, 1)]
    fits = [hm.fit("count ~ cover", table) for table in tables]
    for number, (table, fit) in enumerate(zip(tables, fits, strict=True)):
        table.to_csv(f"{number}.csv", index=False)
        fit.save(f"{number}.json")
    pd.concat(tables).to_csv("long.csv", index=False)
    pooled = hm.pool(fits)
    assert_output(["effects", "0.csv", "1.csv", "count ~ cover", "--pool"], pooled.marginal_effects())
    assert_output(["test", "long.csv", "count ~ cover", "--pool-by", "imputation"], pooled.test_terms())
    assert_output(["coefficients", "0.json", "1.json", "--pool"], pooled.coefficients())
    assert_output(["total", "0.json", "1.json", "data.csv", "--pool"], pooled.total(DATA))


def test_power_from_saved_fit(assert_output):
    pilot = hm.fit("count ~ mined", DATA, family="poisson")
    pilot.save("pilot.json")
    options = {"groups": [60, 90], "dropout": 0.1, "n": 4, "seed": 1}
    expected = hm.power(pilot, test=lambda fit: fit.marginal_effects("mined", kind="mean"), **options)
    flags = "--groups 60 90 --dropout 0.1 --simulations 4 --seed 1 --variable mined"
    assert_output(["power", "pilot.json", "data.csv", *flags.split()], expected)


def test_output_replaces_only_results(fit, capsys):
    for command in ["effects", "means", "r2", "total"]:
        assert main([command, "fit.json", "data.csv", "--out", "out.csv"]) == 0
    for arguments in [["test"], ["test", "--hypothesis", "count:DOY"], ["coefficients"], ["test"]]:
        assert main([*arguments[:1], "fit.json", *arguments[1:], "--out", "out.csv"]) == 0
    assert main(["test", "fit.json", "--out", "data.csv"]) == 2
    assert main(["test", "fit.json", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)) == len(fit.test_terms())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("effects", "input is missing"),
        ("effects data.csv", "a formula in quotes"),
        ("effects y~x", "a formula in quotes"),
        ("effects typo.json data.csv", "Cannot use"),
        ("effects fit.json", "holds no rows"),
        ("effects fit.json y~x", "already has its formula"),
        ("effects fit.json data.csv --family gamma", "cannot change a saved fit"),
        ("effects data.csv data.csv count~mined", "add --pool"),
        ("effects data.csv count~mined --pool", "at least 2 fits"),
        ("effects data.csv count~mined --pool-by imp", "Unknown column 'imp'"),
        ("effects fit.json data.csv --at DOY", "Invalid --at"),
        ("effects fit.json data.csv --at DOY=soon", "is numeric"),
        ("effects fit.json data.csv --values 1,2", "name it in --variable"),
        ("means fit.json data.csv --variable mined --hypothesis a=1,2,3", "has 3 weights"),
        ("test fit.json data.csv", "needs only the saved fit"),
        ("test fit.json --hypothesis count:doy=1", "Did you mean 'count:DOY'"),
        ("power fit.json data.csv --at DOY=1", "name its predictor"),
    ],
)
def test_bad_input_gives_one_line(capsys, arguments, message):
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
