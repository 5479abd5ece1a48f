import html
import re

import markdown
import numpy as np
import pytest
from simulators import simulate_crossed_people

import hurdlemix as hm
from hurdlemix.distributions import FAMILIES

pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")


@pytest.fixture(scope="module")
def people():
    return simulate_crossed_people()


@pytest.fixture(scope="module")
def shared_fit():
    return hm.fit("count ~ spp + mined + (1 | site)", hm.datasets.salamanders(), coupling="shared")


def parse_row(text, heading, term):
    return re.search(rf"^{re.escape(heading)}.*?^  {re.escape(term)} +(.*?)$", text, re.M | re.S)[1].split()


def test_summary_describes_model(shared_fit):
    text = str(shared_fit.summary())
    for expected in ["count ~ spp + mined + (1 | site)", "387 zero", "257 positive", "site: 23", "quadrature"]:
        assert expected in text
    assert f"{shared_fit.loglik:.2f} with 19 parameters" in text
    assert text.index("P(Y > 0)") < text.index("size of positive counts") < text.index("Problems: none")
    assert "mined[T.yes]" in shared_fit.summary()
    assert max(map(len, text.splitlines())) <= 100


def test_summary_matches_coefficients(shared_fit):
    table = shared_fit.coefficients(0.9).set_index(["part", "term"])
    for heading in ["Occurrence:", "Count:"]:
        estimate, error, _, _, low, high = table.loc[heading[:-1].lower(), "mined[T.yes]"]
        plain = parse_row(str(shared_fit.summary(0.9)), heading, "mined[T.yes]")
        assert plain.pop(4) == "<0.001"
        np.testing.assert_allclose(np.double(plain), [estimate, error, low, high, np.exp(estimate)], atol=5e-4)
        ratios = parse_row(str(shared_fit.summary(0.9, ratios=True)), heading, "mined[T.yes]")
        np.testing.assert_allclose(np.double(ratios[2:5]), np.exp([estimate, low, high]), atol=5e-4)


@pytest.mark.parametrize(
    ("options", "present", "absent"),
    [
        ({"link": "probit"}, "probit link", "odds ratio"),
        ({"link": "cloglog"}, "hazard ratio", "odds ratio"),
        ({"zeros": "inflated"}, "P(not a structural zero)", "P(Y > 0)"),
        ({"zeros": "plain", "family": "poisson"}, "all counts", "Occurrence"),
        ({"family": "gamma"}, "Amount: size of positive amounts", "rate ratio"),
        ({"formula": "y ~ (1 | person)", "family": "gamma"}, "amount:Intercept, occurrence", "count:"),
        ({"reml": True}, "REML", "Groups"),
        ({"family": "nb1"}, "variance = mean (1 + exp(d))", "mean^2"),
        ({"dispersion": "~ arm"}, "~ arm", "Groups"),
        ({"formula": "y ~ x + (1 | person)", "classes": 2}, "2 classes", "correlated"),
        ({"formula": "y ~ x + (1 | person) + (1 | item)"}, "from the quadrature only", "classes"),
    ],
)
def test_summary_headings_match_model(people, options, present, absent):
    text = " ".join(str(hm.fit(data=people, **{"formula": "y ~ x", **options}).summary()).split())
    assert present in text
    assert absent not in text


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_family_has_description(family):
    assert family.title
    assert not family.has_dispersion or "d)" in family.dispersion_meaning


def test_summary_counts_weighted_rows(people):
    facts = hm.fit("y ~ x", people, weights="w").summary().facts
    assert facts["Rows"].startswith(f"{people['w'].sum():,}")
    assert f"{people['w'][people['y'] == 0].sum():,} zero" in facts["Rows"]


@pytest.mark.parametrize("scale", [1e-8, 1e3, 1e9])
def test_summary_keeps_significant_digits(people, scale):
    fit = hm.fit("y ~ x", people.assign(x=people["x"] * scale))
    shown = parse_row(str(fit.summary()), "Count:", "x")
    assert np.double(shown[:2]) == pytest.approx([fit.params["count:x"], fit.bse["count:x"]], rel=0.05, abs=0)


def test_summary_lists_problems():
    salamanders = hm.datasets.salamanders()
    table = salamanders.assign(count=salamanders["count"].where(salamanders["spp"] != "PR", 0).shift(3))
    table.loc[table["spp"] == "PR", "count"] = 0
    fit = hm.fit("count ~ spp", table)
    text = str(fit.summary())
    assert parse_row(text, "Occurrence:", "spp[T.PR]")[0] == "-inf"
    assert parse_row(text, "Count:", "spp[T.PR]") == ["NaN"]
    assert len(fit.problems) >= 3
    assert all(problem.message in " ".join(text.split()) for problem in fit.problems)


def test_summary_escapes_labels_in_every_format(people):
    label = r"<script>a|b $x_1$ \input{f} [c](d) 5% *e*"
    fit = hm.fit("y ~ arm", people.assign(arm=np.where(people["arm"] == "treated", "z" + label, "a")))
    summary = fit.summary()
    for page in [summary.to_html(), fit._repr_html_(), markdown.markdown(summary.to_markdown(), extensions=["tables"])]:
        assert "<script" not in page
        assert f"arm[T.z{label}]" in map(html.unescape, re.findall(r"<td[^>]*>(.*?)</td>", page))
    assert r"a\textbar{}b \$x\_1\$ \textbackslash{}input\{f\} {[}c{]}(d) 5\%" in summary.to_latex()


def test_summary_removes_terminal_escape_codes(people):
    fit = hm.fit("y ~ arm", people.assign(arm=people["arm"] + "\x1b[2J"))
    assert "\x1b" not in str(fit.summary())
