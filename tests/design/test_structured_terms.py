import pandas as pd
import pytest

from hurdlemix import FormulaError
from hurdlemix.design import derive_options, make_options
from hurdlemix.design.model_parser import parse_model

MATRICES = {"g": pd.DataFrame([[1.0, 0.5], [0.5, 1.0]], ["a", "b"], ["a", "b"])}


def test_default_occurrence_copies_structured_terms_and_smooths():
    model = parse_model(
        make_options("y ~ s(x) + z + offset(log(w)) + matern(e, n | ar1(t), nu=1.5, resolution=2, by=z)")
    )
    [(name, coupled)] = model.structured.items()
    assert (name, coupled.parts) == ("matern(e, n | ar1(t), nu=1.5, resolution=2, by=z)", ("count", "occurrence"))
    assert (coupled.term.nu, coupled.term.resolution, coupled.term.by.name) == (1.5, 2.0, "z")
    assert [item.name for item in coupled.term.coordinates] == ["e", "n", "t"]
    assert [term[0].name for term in model.sides["occurrence"].terms[1:]] == ["z", "log(w)", "s(x)"]


def test_terms_that_differ_in_spelling_are_one_term():
    options = make_options(
        "y ~ ar1(t|a:b) + matern(e, n) + ou(t)",
        occurrence="~ ar1(t | b:a) + matern(e, n, nu=1) + matern(e, n, nu=2.5)",
        coupling={"ar1(t | a:b)": "shared"},
    )
    assert {name: (len(item.parts), item.coupling) for name, item in parse_model(options).structured.items()} == {
        "ar1(t|a:b)": (2, "shared"),
        "matern(e, n)": (2, "correlated"),
        "ou(t)": (1, "correlated"),
        "matern(e, n, nu=2.5)": (1, "correlated"),
    }


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("ar1()", "write ar1"),
        ("ar1(t, g)", "write ar1"),
        ("ar1(t | )", "write ar1"),
        ("ar1(t || g)", "write ar1"),
        ("ar1(t | g | h)", "write ar1"),
        ("ar1(t | a/b)", "joined by ':'"),
        ("ar1(t | t)", "both its time and its series"),
        ("ar1(factor(t) | g)", "one numeric column"),
        ("ar1(t, by=x | g)", "bar goes before"),
        ("ar1(t, nu=1)", "'nu' is unknown"),
        ("ou(t, by=x, by=z)", "'by' is unknown or repeated"),
        ("ou(t | ar1(u))", "only"),
        ("ou(y)", "response"),
        ("matern(e)", "write matern"),
        ("matern(e, e)", "must differ"),
        ("matern(e, n, t)", "write matern"),
        ("matern(e | g, n)", "write matern"),
        ("matern(e, n | ar1(t | g))", "write matern"),
        ("matern(e, n, nu=2)", "nu must be"),
        ("matern(e, n, resolution=0)", "resolution must be a positive"),
        ("known(g | h)", "write known"),
        ("known(g)", "needs a matrix"),
        ("x:ar1(t)", "by="),
        ("f * s(x)", "by="),
        ("(s(x) | g)", "a smooth"),
        ("log(s(x))", "separate term"),
        ("s()", "one or two different"),
        ("s(x, x)", "one or two different"),
        ("s(x, 10)", "one or two different"),
        ("s(x, k=2)", "k must be"),
        ("s(x, k=501)", "k must be"),
        ("s(x, bs='ps')", "Unknown bs"),
        ("s(x, z, bs='cr')", "cannot take 2"),
        ("s(x, fx=True)", "'fx' is unknown"),
        ("s(x, by=poly(z, 2))", "by must be"),
        ("te(x, z)", r"use s\(x, z\)"),
        (" + ".join(f"ou(t{i})" for i in range(21)), "limit is 20"),
    ],
)
def test_invalid_term_is_refused(term, message):
    with pytest.raises(FormulaError, match=message):
        make_options(f"y ~ {term}")


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ ar1(t) + (1 | g)", {"classes": 2}, "`classes` cannot"),
        ("y ~ s(x) + (1 | g)", {"integration": 5}, "quadrature"),
        ("y ~ x", {"dispersion": "~ s(x)", "integration": "laplace"}, "only in the count and occurrence"),
        ("y ~ x", {"dispersion": "~ ar1(t)"}, "fixed effects only"),
        ("y ~ s(x)", {"coupling": "shared"}, "in both parts"),
        ("y ~ ar1(t)", {"occurrence": "~ 1", "coupling": {"ar1(t)": "shared"}}, "in both parts"),
        ("y ~ ar1(t)", {"coupling": {"ar1(u)": "shared"}}, r"Did you mean 'ar1\(t\)'"),
        ("y ~ (1 | g)", {"matrices": MATRICES}, "no term uses it"),
        ("y ~ known(g)", {"matrices": MATRICES["g"]}, "must be a dict"),
    ],
)
def test_unusable_option_is_refused(formula, options, message):
    with pytest.raises(FormulaError, match=message):
        make_options(formula, **options)


def test_derived_options_keep_only_usable_matrices_and_couplings():
    inherited = vars(make_options("y ~ known(g)", matrices=MATRICES, coupling={"known(g)": "shared"}))
    kept = derive_options(inherited, formula="y ~ x + known(g)")
    assert (kept.matrices, kept.coupling) == (inherited["matrices"], inherited["coupling"])
    dropped = derive_options(inherited, formula="y ~ x")
    assert (dropped.matrices, dropped.coupling) == (None, {})
    assert derive_options(vars(make_options("y ~ (1 | g)", integration=7)), formula="y ~ s(x)").integration == "auto"
