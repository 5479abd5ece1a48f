import csv
import dataclasses
import inspect
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hurdlemix as hm
from hurdlemix.cli import main
from hurdlemix.cli.options import FileFlags, ModelFlags

FORMULA = "count ~ mined + (1 | site)"


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HURDLEMIX_THREADS", "1")
    table = hm.datasets.salamanders()
    table.to_csv("data.csv", index=False)
    return table


@pytest.fixture
def run_cli(capsys):
    return lambda *arguments: (main(arguments), *capsys.readouterr())


@pytest.fixture
def saved_fit(data):
    fit = hm.fit(FORMULA, data, coupling="shared")
    fit.save("fit.json")
    return fit


def test_help_does_not_import_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "hurdlemix", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in result.stdout for name in ["fit", "predict", "compare", "many"])
    assert "cyclopts" in result.stderr
    assert "numpy" not in result.stderr.split()


def test_fit_prints_summary_and_writes_files(run_cli, saved_fit):
    code, out, _ = run_cli(
        "fit", "data.csv", FORMULA, "--coupling", "site=shared", "--save", "a.json", "--report", "a.html"
    )
    assert (code, out) == (0, f"{saved_fit.summary()}\n")
    assert hm.load("a.json").loglik == pytest.approx(saved_fit.loglik)
    assert "mined[T.yes]" in Path("a.html").read_text(encoding="utf-8")


def test_fit_json_is_strict_and_applies_options(run_cli, data):
    data.assign(count=data["count"].where(data["spp"] != "PR", 0)).to_csv("data.csv", index=False)
    flags = ["--family", "poisson", "--integration", "5", "--occurrence", "~ spp", "--json"]
    code, out, err = run_cli("fit", "data.csv", "count ~ spp + (1 | site)", *flags)
    record = json.loads(out, parse_constant=pytest.fail)
    with pytest.warns(hm.FitWarning):
        fit = hm.fit(
            "count ~ spp + (1|site)", pd.read_csv("data.csv"), family="poisson", integration=5, occurrence="~ spp"
        )
    assert (code, err, record["nobs"], record["loglik"]) == (0, "", 644, pytest.approx(fit.loglik))
    pd.testing.assert_frame_equal(pd.DataFrame(record["coefficients"]), fit.coefficients().replace(-np.inf, np.nan))
    assert record["problems"] == [dataclasses.asdict(problem) for problem in fit.problems]


def test_file_flags_are_passed_to_read_table(run_cli, data):
    with pd.ExcelWriter("book.xlsx") as book:
        data.head(3).to_excel(book, sheet_name="notes")
        data.to_excel(book, sheet_name="counts")
    assert json.loads(run_cli("fit", "book.xlsx", "count ~ mined", "--sheet", "counts", "--json")[1])["nobs"] == 644


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["fit", "absent.csv", FORMULA], "absent.csv"),
        (["fit", "data.csv", "count ~ mned"], "Did you mean 'mined'"),
        (["fit", "data.csv", "cover ~ mined"], "negative"),
        (["fit", "data.csv", FORMULA, "--family", "poison"], "Did you mean 'poisson'"),
        (["fit", "data.csv", FORMULA, "--famly", "nb1"], "--family"),
        (["fit", "data.csv", FORMULA, "--classes", "two"], "--classes"),
        (["fit", "data.csv", FORMULA, "--integration", "1.5"], "laplace"),
        (["fit", "data.csv"], "FORMULA"),
        (["fit", "data.csv", "count", "~", "mined"], "in quotes"),
        (["fti"], "fit"),
        (["fit", "data.csv", FORMULA, "--save", "nowhere/fit.json"], "does not exist"),
        (["fit", "data.csv", FORMULA, "--report", "."], "is a directory"),
        (["fit", "data.csv", FORMULA, "--save", "data.csv"], "overwrite"),
        (["fit", "data.csv", FORMULA, "--save", "x", "--report", "./x"], "overwrite"),
        (["predict", "absent.json", "data.csv"], "absent.json"),
        (["predict", "data.csv", "fit.json"], "not a saved fit"),
        (["predict", "fit.json", "data.csv", "--kind", "means"], "Did you mean 'mean'"),
        (["many", "data.csv", "~ mined", "--outcomes", "gene_*"], "gene_*"),
        (["many", "data.csv", "~ mined"], "--outcomes"),
        (["many", "data.csv", "~ mined", "--outcomes", "count", "--table", "effects"], "--effects"),
        (["many", "data.csv", "~ mined", "--outcomes", "count", "--effects", "mined", "--table", "terms"], "--table"),
        (["many", "data.csv", "~ mined", "--outcomes", "count", "--sample-id", "site"], "--samples"),
        (["many", "data.csv", "~ mined", "--outcomes", "count", "--samples.sheet", "a"], "--samples"),
        (["many", "data.csv", "~ mined", "--outcomes", "count", "--out", "fit.json"], "not overwritten"),
        (["fit", "data.csv", FORMULA, "--report", "fit.json"], "not overwritten"),
        (["fit", "data.csv", FORMULA, "--ratios", "--json"], "--ratios"),
        (["fit", "data.csv", FORMULA, "--labels"], "--report"),
        (["fit", "data.csv", FORMULA, "--sheet", "counts"], "`sheet` does not apply"),
        (["fit", "data.csv", FORMULA, "--family", "nb1", "--family", "nb2"], "--family"),
        (["fit", "data.csv", FORMULA, "--coupling", "site=shared,site=independent"], "--coupling"),
        (["fit", "data.csv", FORMULA, "--column-types", "site"], "--column-types"),
        (["fit", "data.csv", FORMULA, "--column-types", "sit=label"], "Did you mean 'site'"),
    ],
)
def test_bad_input_exits_with_2_and_one_line(run_cli, saved_fit, arguments, cause):
    code, out, err = run_cli(*arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_no_convergence_exits_with_3(run_cli, monkeypatch, saved_fit):
    unconverged = dataclasses.replace(saved_fit.estimate, converged=False)
    monkeypatch.setattr("hurdlemix.api.fit.estimate_parameters", lambda *_, **__: unconverged)
    code, out, _ = run_cli("fit", "data.csv", FORMULA, "--coupling", "shared")
    assert code == 3
    assert "do not maximise the likelihood" in out


def test_predict_appends_columns(run_cli, saved_fit, data):
    new = data[["mined", "sample"]].iloc[::50].reset_index(drop=True).assign(estimate="mine")
    new.loc[1, "mined"] = np.nan
    new.to_csv("new.csv", index=False)
    code, out, _ = run_cli("predict", "fit.json", "new.csv", "--kind", "occurrence", "--scope", "population")
    expected = saved_fit.predict(new, kind="occurrence", scope="population").add_prefix("predicted_")
    assert code == 0
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(out)), new.join(expected))


def test_predict_echoes_input_cells(run_cli, saved_fit):
    lines = ["mined,site,visit,id,,code", "no,R-1,7,007,0.50,NA", 'yes, new,,7,-1e-5,"a,b"', "no,R-1,-,8,2,TRUE"]
    Path("new.csv").write_text("\n".join(lines))
    assert [line.rsplit(",", 4)[0] for line in run_cli("predict", "fit.json", "new.csv")[1].splitlines()] == lines


@pytest.mark.parametrize("group", ["site", "mined:site"])
def test_predict_keeps_numerals_as_text_labels(run_cli, data, group):
    plots = data["site"].replace({"R-1": "1.1", "VF-1": "1.10"})
    fit = hm.fit(f"count ~ (1 | {group})", data.assign(site=plots), family="poisson", zeros="plain")
    fit.save("fit.json")
    Path("new.csv").write_text("site,mined\n1.10,yes\n1.1,no\n")
    estimates = pd.read_csv(io.StringIO(run_cli("predict", "fit.json", "new.csv")[1]))["estimate"]
    np.testing.assert_allclose(estimates, fit.predict({"site": ["1.10", "1.1"], "mined": ["yes", "no"]})["estimate"])


def test_predict_prints_utf8_in_any_console_encoding(saved_fit, monkeypatch):
    Path("new.csv").write_text("mined,site\nno,Łódź\n", encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="cp1252"))
    assert main(["predict", "fit.json", "new.csv"]) == 0
    assert sys.stdout.buffer.getvalue().decode().splitlines()[1].startswith("no,Łódź,")


@pytest.mark.parametrize(
    "arguments",
    [
        ["predict", "fit.json", "data.csv"],
        *(
            ["many", "data.csv", "~ (1 | site)", "--zeros", "plain", "--outcomes", "count", "--table", table]
            for table in ["coefficients", "terms", "variances", "status"]
        ),
    ],
)
def test_out_replaces_earlier_output_but_not_other_csv(run_cli, saved_fit, arguments):
    assert [run_cli(*arguments, "--out", "out.csv")[0] for _ in range(2)] == [0, 0]
    Path("other.csv").write_text("outcome,age,status\n1,2,3\n")
    assert run_cli(*arguments, "--out", "other.csv")[0] == 2
    assert Path("other.csv").read_text() == "outcome,age,status\n1,2,3\n"


@pytest.mark.parametrize(("flags", "function"), [(ModelFlags, hm.fit), (FileFlags, hm.read_table)])
def test_flags_match_keyword_options(flags, function):
    parameters = inspect.signature(function).parameters.values()
    expected = {parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY}
    assert {field.name.replace("matrix", "matrices") for field in dataclasses.fields(flags)} == expected


def test_predict_escapes_spreadsheet_formulas(run_cli, saved_fit):
    formulas, safe = ["=1+1", "+A1", "-A1", "@SUM(A1)"], ["-5", "007", "naïve", "a=b", "a\r=b"]
    pd.DataFrame({"mined": "no", "site": "R-1", "=note": formulas + safe, "n": -1}).to_parquet("new.parquet")
    assert run_cli("predict", "fit.json", "new.parquet", "--out", "out.csv") == (0, "", "")
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["'=note"] for row in rows] == ["'" + text for text in formulas] + safe
    assert {row["n"] for row in rows} == {"-1"}


@pytest.mark.parametrize("out", ["data.csv", "./nested/../data.csv", "link.csv", "twin.csv", "fit.json"])
def test_predict_never_overwrites_its_input(run_cli, saved_fit, out):
    Path("nested").mkdir()
    Path("link.csv").symlink_to("data.csv")
    Path("twin.csv").hardlink_to("data.csv")
    before = Path(out).read_bytes()
    assert run_cli("predict", "fit.json", "data.csv", "--out", out)[0] == 2
    assert Path(out).read_bytes() == before


def test_compare_ranks_by_aic(run_cli, data):
    code, out, _ = run_cli("compare", "data.csv", "count ~ mined", "--family", "poisson", "--json")
    aics = {zeros: hm.fit("count ~ mined", data, family="poisson", zeros=zeros).aic for zeros in ["hurdle", "plain"]}
    ranking = pd.DataFrame(json.loads(out)).set_index("zeros")["aic"]
    assert code == 0
    assert ranking.is_monotonic_increasing
    assert ranking[list(aics)].to_dict() == pytest.approx(aics)
    assert f"{aics['plain']:.2f}" in run_cli("compare", "data.csv", "count ~ mined", "--family", "poisson")[1]


def test_many_fits_each_matching_column(run_cli, data):
    table = data.assign(gene_a=data["count"], gene_b=data["count"] * 2, gene_none=0)
    table.to_csv("genes.csv", index=False)
    code, out, err = run_cli("many", "genes.csv", "~ mined", "--outcomes", "gene_*", "--folder", "results")
    coefficients = pd.read_csv(io.StringIO(out)).groupby("outcome")["estimate"]
    assert code == 0
    assert "1 refused" in err
    np.testing.assert_allclose(coefficients.get_group("gene_b"), hm.fit("gene_b ~ mined", table).params, atol=1e-5)
    assert run_cli("many", "genes.csv", "~ mined", "--outcomes", "gene_none", "--table", "status")[0] == 2


@pytest.mark.parametrize("outcomes_in", ["rows", "columns"])
def test_many_joins_shuffled_samples_by_id(run_cli, data, outcomes_in):
    ids = pd.Index([f"{index:03}" for index in range(len(data))], name="id")
    counts = pd.DataFrame({"a": data["count"], "b": data["count"] * 2}).set_axis(ids)
    (counts.T if outcomes_in == "rows" else counts).to_csv("counts.tsv", sep="\t")
    samples = data[["mined"]].assign(id=ids).iloc[1:].sample(frac=1, random_state=0)
    samples.to_csv("samples.csv", index=False, sep=":")
    flags = ["--samples", "samples.csv", "--sample-id", "id", "--samples.separator", ":"]
    code, out, err = run_cli("many", "counts.tsv", "~ mined", *flags)
    expected = hm.fit_many(counts.iloc[1:].to_numpy(), "~ mined", data.iloc[1:], names=["a", "b"]).coefficients()
    assert code == 0
    assert "not in samples.csv: '000'" in err
    columns = ["outcome", "term", "estimate"]
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(out))[columns], expected[columns], atol=1e-5)


@pytest.mark.parametrize(
    ("counts", "samples", "cause"),
    [
        ("gene,s1,s2\na,1,2\n", "id,x\ns1,0\ns3,1\n", "no samples 's3'"),
        ("gene,s1,s2\na,1,2\n", "id,x\ns1,0\ns1,1\n", "samples file must be unique"),
        ("gene,s1,s1,s2\na,1,2,3\n", "id,x\ns1,0\ns2,1\n", "outcomes file must be unique"),
        ("gene,s1,s2\na,1,2\na,3,4\n", "id,x\ns1,0\ns2,1\n", "outcome names"),
        ("gene,s1,s2\na,1,<2\n", "id,x\ns1,0\ns2,1\n", "'s2' have values that are not numbers"),
        ("gene,1,2\n1,1,2\n2,3,4\n", "id,x\n1,0\n2,1\n", "--outcomes-in"),
    ],
)
def test_many_rejects_invalid_join(run_cli, counts, samples, cause):
    Path("counts.csv").write_text(counts)
    Path("samples.csv").write_text(samples)
    code, _, err = run_cli("many", "counts.csv", "~ x", "--samples", "samples.csv")
    assert code == 2
    assert cause in err


def test_many_writes_marginal_effects(run_cli, data):
    arguments = ["many", "data.csv", "~ mined", "--outcomes", "count", "--effects", "mined", "--out", "out.csv"]
    assert [run_cli(*arguments)[0] for _ in range(2)] == [0, 0]
    expected = hm.fit_many(["count"], "~ mined", data, effects="mined").marginal_effects()
    np.testing.assert_allclose(pd.read_csv("out.csv")["estimate"], expected["estimate"])
