from pathlib import Path

import pytest

from hurdlemix.runtime.files import REPORT, SAVED_FIT, resolve_output_path, resolve_path, write_output

FIT_CONTENT = '{"format": "hurdlemix fit", "format_version": 1}'
REPORT_CONTENT = '\n<!DOCTYPE html>\n<html><head><meta name="generator" content="hurdlemix 1.0">'


@pytest.fixture(autouse=True)
def home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def test_resolve_path_expands_tilde_and_is_absolute(tmp_path):
    assert resolve_path("~/a.csv") == resolve_path(Path("a.csv")) == tmp_path / "a.csv"
    assert resolve_path("~$lock.xlsx") == tmp_path / "~$lock.xlsx"


@pytest.mark.parametrize("path", ["", None, 3])
def test_resolve_path_rejects_non_paths(path):
    with pytest.raises(ValueError, match="path"):
        resolve_path(path)


@pytest.mark.parametrize(("kind", "content"), [(SAVED_FIT, FIT_CONTENT), (REPORT, REPORT_CONTENT)])
@pytest.mark.parametrize("existing", ["", "y,x\n1,2\n", '{"a": 1}', "<!doctype html><p>", FIT_CONTENT, REPORT_CONTENT])
def test_write_output_replaces_only_empty_file_or_same_kind(tmp_path, kind, content, existing):
    (tmp_path / "out").write_text(existing)
    if existing in ("", content):
        assert write_output("~/out", content + " ", kind).read_text() == content + " "
    else:
        with pytest.raises(ValueError, match="not overwritten"):
            write_output("~/out", content, kind)
        assert (tmp_path / "out").read_text() == existing
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_resolve_output_path_rejects_reserved_path_in_another_spelling(tmp_path):
    (tmp_path / "fit.json").write_text(FIT_CONTENT)
    with pytest.raises(ValueError, match="overwrite"):
        resolve_output_path("fit.json", SAVED_FIT, ["~/fit.json"])
