from dataclasses import asdict

import numpy as np
import pytest

from hurdlemix.design import (
    derive_options,
    make_options,
)
from hurdlemix.errors import FormulaError


def test_coupling_is_set_by_factor(build, data):
    coupling = {"g": "independent", "c": "independent"}
    spec = build("y ~ (1 | g) + (1 | a) + (1 | c)", data, occurrence="~ (1 | g) + (1 | a)", coupling=coupling).spec
    assert [factor.coupling for factor in spec.factors.values()] == ["independent", "correlated", "correlated"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"famly": "nb2"}, "Did you mean 'family'"),
        ({"ziformula": "~ x"}, "Did you mean 'occurrence'"),
        ({"offset": "z"}, r"offset\(log"),
        ({"family": "poison"}, "Did you mean 'poisson'"),
        ({"family": "truncated_nbinom2"}, "Did you mean 'nb2'"),
        ({"link": "logitt"}, "Did you mean 'logit'"),
        ({"link": None}, "must be a string"),
        ({"coupling": "indep"}, "Unknown coupling"),
        ({"coupling": {"gg": "shared"}}, "Did you mean 'g'"),
        ({"coupling": "shared", "occurrence": "~ (x | g)"}, "same random terms"),
        ({"classes": 2, "coupling": "independent"}, "default coupling"),
        ({"classes": 2, "occurrence": "~ (1 | a)"}, "exactly one grouping factor"),
        ({"classes": 21}, "limit of 20"),
        ({"classes": 2.5}, "whole number"),
        ({"integration": 0}, "number of nodes"),
        ({"integration": True}, "number of nodes"),
        ({"integration": "laplase"}, "Did you mean 'laplace'"),
        ({"weights": np.ones(120)}, "name of a column"),
        ({"trials": "k"}, "takes no trials"),
        ({"family": "binomial"}, "needs trials"),
        ({"occurrence": "y ~ x"}, "occurrence='~ x'"),
        ({"occurrence": "~ x", "zeros": "plain"}, "no occurrence part"),
        ({"dispersion": "~ (1 | g)"}, "fixed effects only"),
        ({"dispersion": "~ x", "family": "poisson"}, "no dispersion"),
    ],
)
def test_invalid_option_is_refused(build, data, options, message):
    with pytest.raises(FormulaError, match=message):
        build("y ~ x + (1 | g)", data, **options)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x", {"coupling": "shared"}, "both parts"),
        ("y ~ (1 | g)", {"coupling": "shared", "zeros": "plain"}, "both parts"),
        ("y ~ (1 | g) + (1 | a)", {"coupling": {"a": "shared"}, "occurrence": "~ (1 | g)"}, "'a' in both parts"),
        ("y ~ x", {"integration": 9}, "needs a random term"),
        ("y ~ (1 | g)", {"integration": "laplace", "classes": 2}, "exact sum"),
        ("y ~ x", {"weights": "y"}, "also given as `weights`"),
        ("y ~ x", {"trials": "y", "family": "binomial"}, "also given as `trials`"),
    ],
)
def test_unused_option_is_refused(formula, options, message):
    with pytest.raises(FormulaError, match=message):
        make_options(formula, **options)


@pytest.mark.parametrize(
    ("changes", "expected_resets"),
    [
        ({"link": "probit"}, {}),
        ({"formula": "y ~ x", "occurrence": None}, {"coupling": {}, "integration": "auto"}),
        ({"zeros": "plain"}, {"occurrence": None, "link": "logit", "coupling": {}}),
        ({"family": "poisson"}, {"dispersion": "~ 1", "trials": None}),
        ({"classes": 2, "coupling": "correlated"}, {"integration": "auto"}),
    ],
)
def test_derive_options_drops_only_unusable_inherited_options(changes, expected_resets):
    options = {"occurrence": "~ (1 | g)", "link": "cloglog", "family": "betabinomial", "trials": "n"}
    options |= {"dispersion": "~ x", "coupling": {"g": "shared"}, "integration": 7}
    inherited = asdict(make_options("y ~ (1 | g)", **options))
    assert asdict(derive_options(inherited, **changes)) == inherited | changes | expected_resets


def test_derive_options_refuses_unusable_explicit_option():
    with pytest.raises(FormulaError, match="both parts"):
        derive_options({"formula": "y ~ x"}, coupling="shared")
