import base64
import html
import re
import warnings
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import hurdlemix as hm

SCRIPT = "<script>document.title=1</script>"
LABELS = {"GP": SCRIPT, "PR": "<img src=x.png>", "DM": r"$\frac{$", "DF": "{{ 7 * 7 }}", "EC-A": "山椒魚 & co"}


def fit_quietly(*args, **options):
    with warnings.catch_warnings(action="ignore", category=hm.FitWarning):
        return hm.fit(*args, **options)


def extract_figure_text(page):
    sources = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', page)
    trees = [ElementTree.fromstring(base64.b64decode(source)) for source in sources]
    return [node.text for tree in trees for node in tree.iter("{http://www.w3.org/2000/svg}text")]


@pytest.fixture(scope="module")
def page(salamander_fit, tmp_path_factory):
    return salamander_fit.report(tmp_path_factory.mktemp("report") / "fit.html", time="sample")


def test_browser_records_requests(browser, tmp_path):
    (tmp_path / "control.html").write_text('<img src="picture.png">')
    requests, _, _ = browser.open_page(tmp_path / "control.html")
    assert (tmp_path / "picture.png").as_uri() in requests


def test_report_renders_without_requests(browser, page):
    requests, errors, evaluate_script = browser.open_page(page)
    assert [url for url in requests if not url.startswith("data:")] == [page.as_uri()]
    assert errors == []
    assert evaluate_script("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 10
    headings = evaluate_script("[...document.querySelectorAll('h2')].map(heading => heading.innerText)")
    assert headings == ["Problems", "Model", "Estimates", "Marginal effects", "Groups", "Checks", "Reproduce"]
    assert evaluate_script("[...document.links].every(link => document.querySelector(link.getAttribute('href')))")
    assert evaluate_script("document.documentElement.scrollWidth <= innerWidth")


def test_report_escapes_labels(browser, tmp_path):
    data = hm.datasets.salamanders()
    data = data.assign(spp=data["spp"].astype(str).replace(LABELS), site=data["site"].astype(str) + "$^$")
    data = data.rename(columns={"count": "<i>n $1-$2", "site": "</title><u>"})
    fit = fit_quietly("`<i>n $1-$2` ~ spp + (1 | `</title><u>`)", data, family="poisson")
    with warnings.catch_warnings(action="error"):
        path = fit.report(tmp_path / "labels.html", labels=True)
    drawn = extract_figure_text(path.read_text(encoding="utf-8"))
    assert {LABELS["DM"], LABELS["PR"], LABELS["EC-A"], "VF-1$^$", "<i>n $1-$2"} <= set(drawn)

    requests, errors, evaluate_script = browser.open_page(path)
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()] and not errors
    assert evaluate_script("document.querySelectorAll('script, i, u, img:not([src^=data])').length") == 0
    assert all(label in evaluate_script("document.body.innerText") for label in LABELS.values())


def test_report_contains_estimates_and_checks(salamander_fit, page):
    text = html.unescape(page.read_text(encoding="utf-8"))
    assert text.index(salamander_fit.problems[0].message) < text.index('id="model"')
    assert f"{salamander_fit.coefficients()['estimate'][1]:.3f}" in text
    effect = salamander_fit.marginal_effects("mined").iloc[0]
    assert f"{effect['estimate']:.2f}<small>{effect['conf_low']:.2f} to {effect['conf_high']:.2f}" in text
    assert "sample within site" in text and f"hurdlemix {hm.__version__}" in text
    assert "do not by themselves show a cause" in text and "two stages in time" in text
    assert not pyplot.get_fignums()


def test_report_call_reproduces_report(tmp_path, monkeypatch):
    data = hm.datasets.salamanders().assign(w=np.arange(644) % 3)
    fit = fit_quietly("count ~ mined", data, occurrence="~ 1", family="poisson", link="probit", weights="w")
    first = fit.report(tmp_path / "again.html", cluster="site", seed=None).read_text(encoding="utf-8")
    (tmp_path / "again.html").write_text(first.replace("Reproduce", "Older"), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec(html.unescape(re.search(r"<pre>(.*)</pre>", first, re.DOTALL)[1]), {"data": data})
    assert (tmp_path / "again.html").read_text(encoding="utf-8") == first


@pytest.mark.parametrize(
    ("formula", "options", "rows", "expected"),
    [
        ("count ~ 1", {"zeros": "plain", "family": "poisson"}, "count >= 0", "by a Poisson distribution"),
        ("count ~ cover", {"zeros": "truncated"}, "count > 0", "zero-truncated negative binomial"),
        ("count ~ 1 + (1 | site)", {"zeros": "inflated", "classes": 2}, "count >= 0", "one of 2 classes"),
        ("count ~ spp + (1 | site)", {"family": "gamma"}, "spp != 'PR' or count == 0", "not estimable"),
    ],
)
def test_report_describes_model_structure(tmp_path, formula, options, rows, expected):
    fit = fit_quietly(formula, hm.datasets.salamanders().query(rows), **options)
    text = fit.report(tmp_path / "other.html").read_text(encoding="utf-8")
    assert expected in text
    assert not re.search(r"\bnan\b", re.sub(r'src="[^"]*"', "", text))


@pytest.mark.parametrize("name", ["data.csv", "notes.html"])
def test_report_preserves_file_of_another_kind(salamander_fit, tmp_path, name):
    (tmp_path / name).write_text("y\n1\n")
    with pytest.raises(ValueError, match="not a hurdlemix report"):
        salamander_fit.report(tmp_path / name)
    assert (tmp_path / name).read_text() == "y\n1\n"


def read_all_text(path):
    """Return the page and the source of its figures, without the base64 text."""
    page = path.read_text(encoding="utf-8")
    pattern = r"data:image/svg\+xml;base64,([^\"]+)"
    return html.unescape(re.sub(pattern, lambda match: base64.b64decode(match[1]).decode(), page))


def test_report_names_no_row_or_group_by_default(tmp_path):
    data = hm.datasets.salamanders().query("site.str.startswith('V')").reset_index(drop=True)
    data["site"] = "O'Patient [" + data["site"].astype(str) + "]"
    data.loc[data.index[-40:], "site"] = data["site"].str.upper()  # named by a similar_levels problem
    data.loc[5, "count"] = 400
    data = data.rename(index="patient{}@example.org".format)
    fit = fit_quietly("count ~ site + (0 + cover | site)", data, family="poisson")
    assert "Patient" in str(fit.summary()) and "patient5@" in str(fit.check())
    text = read_all_text(fit.report(tmp_path / "report.html"))
    assert "400 in one row" in text
    assert not re.search(r"patient|VF-\d", text, re.IGNORECASE)


def test_report_names_outlier_row_with_labels(tmp_path):
    y = np.append(np.arange(50) % 4, 400)
    fit = fit_quietly("y ~ 1", pd.DataFrame({"y": y}).rename(index="id{}".format), family="poisson", zeros="plain")
    assert "400 in row id50" in read_all_text(fit.report(tmp_path / "report.html", labels=True))
    with pytest.raises(ValueError, match="labels must be True or False"):
        fit.report(tmp_path / "report.html", labels="no")


def test_report_shows_interaction_and_names_amount_part(trial, tmp_path):
    fit = fit_quietly("y ~ arm * week", trial, family="gamma")
    text = read_all_text(fit.report(tmp_path / "report.html"))
    for week in (0, 12):
        difference = np.diff(fit.predict(pd.DataFrame({"arm": ["control", "treated"], "week": week}))["estimate"])
        shown = re.search(rf"week = {week}</td><td>treated - control</td><td[^>]*>([^<]+)", text)[1]
        assert float(shown) == pytest.approx(difference.item(), abs=0.006)
    assert "arm = treated" in text and "Observed mean" in text
    assert "amount part" in text and not re.search(r"\bcount\b", text, re.IGNORECASE)


def test_report_flags_mean_that_contradicts_data(tmp_path):
    y = np.random.default_rng(0).gamma(0.5, 5000, 2000)
    fit = fit_quietly("y ~ 1", {"y": y}, family="lognormal", zeros="plain")
    problems = read_all_text(fit.report(tmp_path / "report.html")).partition('id="model"')[0]
    assert f"observed mean is {y.mean():,.5g}" in problems
    assert "mean_mismatch" in problems and "family='gamma'" in problems


def test_report_gives_r2_and_icc(salamander_fit, page):
    section = page.read_text(encoding="utf-8").partition("Explained variance")[2].partition("</table>")[0]
    assert "ICC" in section
    assert re.findall(r"0\.\d{3}", section) == [f"{value:.3f}" for value in salamander_fit.r2().iloc[:, 1:].stack()]
