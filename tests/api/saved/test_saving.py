import base64
import copy
import json
import os
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hurdlemix as hm
from hurdlemix.api.saved.file import compute_checksum

pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")

FIXTURE = Path(__file__).parent / "fixtures" / "salamanders_format_1.json"
MODELS = {
    "fixed": ("y ~ arm * scale(x) + bs(w, df=3)", {"family": "poisson", "link": "cloglog"}),
    "slopes": ("y ~ poly(x, 2) + (1 + x | person)", {"coupling": "shared"}),
    "nested": ("y ~ x + (1 | school/person)", {"coupling": {"school": "independent"}, "integration": "laplace"}),
    "crossed": ("y ~ x + (1 | person) + (1 | item)", {"weights": "w", "dispersion": "~ arm"}),
    "classes": ("y ~ x + offset(log(w)) + (1 | person)", {"classes": 2, "occurrence": "~ 1 + (1 | person)"}),
    "inflated": ("y ~ x + (1 | person)", {"zeros": "inflated", "coupling": "independent"}),
    "separated": ("y ~ x + I(2 * x) + I(item > 6) + (1 | person)", {"family": "gamma"}),
}


@pytest.mark.parametrize("name", MODELS)
def test_loaded_fit_equals_original(people, tmp_path, name):
    formula, options = MODELS[name]
    table = people.assign(y=people["y"].where(people["item"] < 7, 0)) if name == "separated" else people
    fit = hm.fit(formula, table, **options)
    fit.save(tmp_path / "fit.json")
    loaded = hm.load(tmp_path / "fit.json")
    assert str(loaded.summary()) == str(fit.summary())
    assert (loaded.loglik, loaded.bic, loaded.problems) == (fit.loglik, fit.bic, fit.problems)
    new = people.drop(columns="y").iloc[::37].assign(person=lambda rows: rows["person"] + 20)
    for scope in ["group", "population", "mode", "typical"]:
        pd.testing.assert_frame_equal(loaded.predict(new, scope=scope), fit.predict(new, scope=scope), rtol=1e-10)
    for method in ["test_terms", "variance_components", *["random_effects"] * ("|" in formula)]:
        pd.testing.assert_frame_equal(getattr(loaded, method)(), getattr(fit, method)(), rtol=1e-10)
    with_data = hm.load(tmp_path / "fit.json", table)
    pd.testing.assert_frame_equal(with_data.marginal_effects("x"), fit.marginal_effects("x"), rtol=1e-10)
    loaded.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == (tmp_path / "fit.json").read_bytes()


def test_format_1_fit_can_be_refitted(salamanders):
    loaded = hm.load(FIXTURE, salamanders)
    fresh = loaded.update()
    assert loaded.loglik == pytest.approx(fresh.loglik, abs=0.02)
    # The saved fit keeps its between-within correction, so only the uncorrected intervals are the same.
    saved_table, fresh_table = (each.predict(salamanders, corrected=False) for each in (hm.load(FIXTURE), fresh))
    pd.testing.assert_frame_equal(saved_table, fresh_table, rtol=0.02)


@pytest.mark.parametrize("method", ["predict", "update", "simulate", "residuals", "frequencies", "check"])
def test_methods_without_data_request_it(method):
    with pytest.raises(hm.DataError, match=r"hm\.load\(path, data\)"):
        getattr(hm.load(FIXTURE), method)()


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.iloc[1:],
        lambda table: table.iloc[::-1],
        lambda table: table.assign(count=table["count"] + (table.index == 300)),
        lambda table: table.assign(DOY=table["DOY"] + 1e-4 * (table.index == 300)),
        lambda table: table.assign(site=table["site"].str.lower()),
        lambda table: table.drop(columns="count"),
        lambda table: table.assign(DOY=table["DOY"] * 2 + 1),  # poly() would hide this if it were recomputed
        lambda table: table.assign(mined=pd.Categorical(table["mined"], ["yes", "no"])),
    ],
)
def test_format_1_refuses_changed_table(salamanders, change):
    with pytest.raises(hm.DataError, match="not the table"):
        hm.load(FIXTURE, change(salamanders))


def test_format_1_accepts_other_dtypes(salamanders):
    table = salamanders.astype({"count": float, "site": "category"}).set_axis(range(644, 0, -1)).assign(more=1)
    np.testing.assert_allclose(hm.load(FIXTURE, table).predict(), hm.load(FIXTURE).predict(salamanders))


def test_file_contains_no_rows(people, tmp_path):
    sizes = []
    for table in [people, pd.concat([people] * 8)]:
        hm.fit("y ~ x + (1 | person) + (1 | item)", table).save(tmp_path / "fit.json")
        text = (tmp_path / "fit.json").read_text()
        content = json.loads(text)["fit"]
        # A grid's size depends on its node counts, which adapt to the posterior.
        assert [grid["weights"]["shape"][0] for grid in content.pop("posterior_grids")] == [60]
        sizes.append(len(json.dumps(content)))
        stored = b"".join(map(base64.b64decode, re.findall(r'"base64": "(.*?)"', text)))
        kept = {x for x in people["x"].to_numpy() if x.tobytes() in stored or repr(float(x)) in text}
        assert kept <= {people["x"].min(), people["x"].max()}  # a column's extreme serves as its scale
    assert sizes[1] < 1.05 * sizes[0]


def test_interrupted_save_preserves_file(shared_fit, tmp_path, monkeypatch):
    path = tmp_path / "fit.json"
    shared_fit.save(path)
    old_content = path.read_text()

    def raise_interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        shared_fit.save(path)
    assert path.read_text() == old_content
    assert list(tmp_path.iterdir()) == [path]


def test_load_refuses_newer_format(tmp_path):
    (tmp_path / "fit.json").write_text(json.dumps({"format": "hurdlemix fit", "format_version": 3}))
    with pytest.raises(hm.DataError, match="upgrade"):
        hm.load(tmp_path / "fit.json")


def test_load_accepts_reformatted_json(tmp_path):
    (tmp_path / "fit.json").write_text(json.dumps(json.loads(FIXTURE.read_text()), indent=4), newline="\r\n")
    assert hm.load(tmp_path / "fit.json").loglik == hm.load(FIXTURE).loglik


@pytest.mark.parametrize("content", [b"", b"[]", b"{}", b"null", b"a,b\n1,2\n", b"\x80\x04\x95", b"[" * 100_000])
def test_load_refuses_other_files(tmp_path, content):
    (tmp_path / "fit.json").write_bytes(content)
    with pytest.raises(hm.DataError, match="not a saved fit"):
        hm.load(tmp_path / "fit.json")


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    relative_offset=st.floats(0, 1, exclude_max=True), deleted_count=st.integers(0, 30), insert=st.binary(max_size=3)
)
def test_corruption_is_detected_or_harmless(tmp_path_factory, relative_offset, deleted_count, insert):
    path, original = tmp_path_factory.getbasetemp() / "damaged.json", FIXTURE.read_bytes()
    start = int(relative_offset * len(original))
    path.write_bytes(original[:start] + insert + original[start + deleted_count :])
    with suppress(hm.DataError):
        assert str(hm.load(path).summary()) == str(hm.load(FIXTURE).summary())


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    """The text of one fit in each format."""
    path = tmp_path_factory.mktemp("documents") / "fit.json"
    hm.load(FIXTURE).save(path)
    return [FIXTURE.read_text(), path.read_text()]


def walk_nodes(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from walk_nodes(node[key])


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(random=st.randoms(use_true_random=True))
def test_edited_file_raises_only_data_error_and_runs_no_code(tmp_path_factory, documents, random):
    directory, document = tmp_path_factory.getbasetemp(), json.loads(random.choice(documents))
    code = f"open({str(directory / 'ran')!r}, 'w')"
    nodes = list(walk_nodes(document["fit"]))
    (node, key), (other, other_key) = random.sample(nodes, 2)
    plain = [None, True, -1, 10**30, 0.5, "", [], {}, {"float": "nan"}, copy.deepcopy(other[other_key])]
    node[key] = random.choice([*plain, code, f"count ~ I({code})", {"Path": {"name": code}}, {"eval": {"s": code}}])
    (directory / "edited.json").write_text(json.dumps(document | {"sha256": compute_checksum(document["fit"])}))
    with suppress(hm.DataError):
        assert "Log-likelihood" in str(hm.load(directory / "edited.json").summary())
    assert not (directory / "ran").exists()


def test_save_refuses_to_overwrite_other_file(tmp_path):
    (tmp_path / "data.csv").write_text("y,x\n1,2\n")
    with pytest.raises(ValueError, match="not a saved fit"):
        hm.load(FIXTURE).save(tmp_path / "data.csv")
    assert (tmp_path / "data.csv").read_text() == "y,x\n1,2\n"


def test_save_and_load_expand_tilde(tmp_path, monkeypatch):
    for name in ["HOME", "USERPROFILE"]:
        monkeypatch.setenv(name, str(tmp_path))
    hm.load(FIXTURE).save("~/fit.json")
    assert hm.load("~/fit.json").loglik == hm.load(tmp_path / "fit.json").loglik


def test_every_saved_key_is_documented(people, tmp_path):
    """Apart from the options, keys that are not in the schema are the user's own names."""
    table = people.assign(y=people["y"].where(people["item"] < 7, 0), x=people["x"].where(people.index > 0))
    keys = set()
    for formula in ["y ~ I(item > 6) + (1 | person)", "y ~ x + (1 | school) + (1 | item)"]:
        hm.fit(formula, table, family="poisson", coupling="independent").save(tmp_path / "fit.json")
        document = json.loads((tmp_path / "fit.json").read_text())
        del document["fit"]["model"]["options"]
        keys |= {key for _, key in walk_nodes(document) if isinstance(key, str) and key.isidentifier()}
    page = (Path(__file__).parents[3] / "docs" / "saved-format.md").read_text(encoding="utf-8")
    assert keys - {*re.findall(r"`(\w+)`", page), *people.columns, "count", "occurrence"} == set()
