import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hurdlemix as hm

pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")

FORMULA = "~ scale(x) + arm"
FORMAT_1 = Path(__file__).parent / "fixtures" / "format_1"


@pytest.fixture
def counts(cells):
    """Four outcomes: one is refused, and one has infinite and NaN coefficients."""
    data, counts = cells
    return np.column_stack([counts[:, 0], 0 * counts[:, 0], counts[:, 1] * (data["arm"] == "a"), counts[:, 2]])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new" / "results" / "results.jsonl"


@pytest.fixture
def run(cells, counts, path):
    def run_fit_many(data=cells[0], **options):
        return hm.fit_many(counts, FORMULA, data, **{"family": "poisson", "folder": path.parent} | options)

    return run_fit_many


def list_stored_outcomes(path):
    """Parse the file as strict JSON Lines. A refitted outcome is appended."""
    lines = [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]
    return [line["outcome"] for line in lines[1:]]


def assert_results_equal(actual, expected):
    pd.testing.assert_frame_equal(actual.status, expected.status, check_exact=True)
    for method in ("coefficients", "test_terms", "variance_components"):
        pd.testing.assert_frame_equal(getattr(actual, method)(), getattr(expected, method)(), check_exact=True)


def test_resume_refits_only_missing_or_changed_outcomes(run, counts, path):
    expected, content = run(), path.read_bytes()
    assert_results_equal(run(), expected)
    assert path.read_bytes() == content
    for lost_byte_count in (1, 100):  # as a kill during a write leaves it
        path.write_bytes(content[:-lost_byte_count])
        assert_results_equal(run(), expected)
        assert path.read_bytes() == content
    counts[0, 0] += 1
    assert_results_equal(run(), run(folder=None))
    assert list_stored_outcomes(path) == ["0", "1", "2", "3", "0"]


def test_resume_refits_corrupted_record(run, path):
    expected = run()
    estimate = repr(float(expected.coefficients()["estimate"][0]))
    path.write_text(path.read_text().replace(estimate, str(float(estimate) + 1)))
    with pytest.warns(hm.FitWarning, match="1 damaged record"):
        assert_results_equal(run(), expected)
    assert list_stored_outcomes(path) == ["1", "2", "3", "0"]


def test_resume_computes_newly_requested_effects(run, path):
    run()
    expected = run(effects="arm", folder=None).marginal_effects()
    for _ in range(2):
        pd.testing.assert_frame_equal(run(effects="arm").marginal_effects(), expected)
    assert len(list_stored_outcomes(path)) == 8


def test_resume_refuses_other_model_or_predictors(run, cells, path):
    data = cells[0]
    run()
    content = path.read_bytes()
    for changes, message in [
        ({"data": data.assign(x=2 * data["x"])}, "other predictors.*'x'"),
        ({"data": data.assign(arm=pd.Categorical(data["arm"], ["b", "a"]))}, "other predictors.*'arm'"),
        ({"family": "nb2"}, "another model"),
    ]:
        with pytest.raises(hm.DataError, match=message):
            run(**changes)
    assert path.read_bytes() == content


def test_folder_does_not_overwrite_other_file(run, tmp_path):
    (tmp_path / "results.jsonl").write_text('{"id": 1}\n')
    with pytest.raises(hm.DataError, match="not a results file"):
        run(folder=tmp_path)
    with pytest.raises(ValueError, match="is a file"):
        run(folder=tmp_path / "results.jsonl")
    assert (tmp_path / "results.jsonl").read_text() == '{"id": 1}\n'


def test_folder_expands_tilde(run, path, tmp_path, monkeypatch):
    for name in ["HOME", "USERPROFILE"]:
        monkeypatch.setenv(name, str(tmp_path))
    run()
    content = path.read_bytes()
    run(folder="~/new/results")
    assert path.read_bytes() == content


def test_format_1_results_resume(tmp_path):
    shutil.copy(FORMAT_1 / "results.jsonl", tmp_path)
    table, formula = hm.datasets.salamanders(), "~ mined + scale(cover) + (1 | site)"
    table = table.assign(incomplete=table["count"].where(table["cover"] < 1), zeros=0)
    options = {"family": "poisson", "folder": tmp_path}
    with pytest.raises(hm.DataError, match="other predictors"):
        hm.fit_many(["count"], formula, table.assign(cover=2 * table["cover"]), **options)
    expected = pd.read_csv(FORMAT_1 / "coefficients.csv").drop(columns="p_adjusted")
    refitted = hm.fit(f"incomplete {formula}", table, family="poisson")
    for _ in range(2):
        with pytest.warns(hm.FitWarning, match="1 resumed results were computed by hurdlemix 0.1.0"):
            fits = hm.fit_many(["count", "incomplete", "zeros"], formula, table, **options)
        assert fits.status["aic"][0] == pytest.approx(fits["count"].aic)
        coefficients = fits.coefficients()
        pd.testing.assert_frame_equal(coefficients.query("outcome == 'count'")[expected.columns], expected, rtol=1e-11)
        np.testing.assert_array_equal(coefficients.query("outcome == 'incomplete'")["estimate"], refitted.params)
        assert list_stored_outcomes(tmp_path / "results.jsonl") == ["count", "incomplete", "zeros"]
