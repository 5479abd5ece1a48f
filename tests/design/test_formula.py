import numpy as np
import pytest
from numpy.testing import assert_allclose

from hurdlemix.errors import FormulaError


def test_offsets_sum_and_enter_default_occurrence_as_predictors(build, data):
    design = build("y ~ x + offset(log(z)) + offset(k / 2)", data)
    assert_allclose(design.rows.offset["count"], np.log(data.z) + data.k / 2)
    assert list(design.rows.offset) == ["count"]
    assert design.spec.parts["occurrence"].columns == ("Intercept", "x", "log(z)", "I(k / 2)")
    assert_allclose(design.rows.fixed["occurrence"][:, 2:].T, [np.log(data.z), data.k / 2])


def test_offsets_are_separate_by_part(build, data):
    design = build("y ~ offset(z)", data, occurrence="~ offset(log(z))", dispersion="~ b + offset(x)")
    assert_allclose(list(design.rows.offset.values()), [data.z, np.log(data.z), data.x])


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + a | z", r"'y ~ x \+ a' with occurrence='~ z'"),
        ("y ~ x + flg", r"no column 'flg'\. Did you mean 'flag'"),
        ("y + x", "exactly one '~'"),
        ("y ~", "is empty"),
        ("y ~ x +", "expected a term"),
        ("y ~ x z", "no operator"),
        ("y ~ x > 0", r"inside I\(\)"),
        ("y ~ 2 * x", r"inside I\(\)"),
        ("y ~ x - -z", "expected a term"),
        ("y ~ x + z^2", r"I\(z\^2\)"),
        ("y ~ x**2", r"I\(x\^2\)"),
        ("y ~ log(z)^2", r"I\(log\(z\)\^2\)"),
        ("y ~ (x + z", r"closing '\)'"),
        ("y ~ (a + x - 1)", "outside the brackets"),
        ("y ~ .", "name the predictors"),
        ("y ~ data$x", "backticks"),
        ("y ~ log(y + 1)", "also on the right"),
        ("log(y) ~ x", "must be one column"),
        ("cbind(y, k) ~ x", "trials="),
        ("y ~ sclae(x)", "Did you mean 'scale'"),
        ("y ~ open('f')", "can call only"),
        ("y ~ np.load('f')", "can call only"),
        ("y ~ x.sum()", "can call only"),
        ("y ~ I(x[0])", "not a column"),
        ("y ~ log(z, 10)", "too many arguments"),
        ("y ~ log(poly(x, 2))", "several columns"),
        ("y ~ poly(x, z)", "must be a number"),
        ("y ~ bs(x, dof=4)", "'dof' is unknown"),
        ("y ~ C(a, contr.treatment('mod'))", "Did you mean 'mid'"),
        ("y ~ x * (1 | g)", r"joined to the rest by '\+'"),
        ("y ~ x - offset(z)", r"joined to the rest by '\+'"),
        ("y ~ (1 | log(g))", "group by columns"),
        ("y ~ (0 | g)", "needs an effect"),
        ("y ~ (1 | g | a)", "no operator"),
        ("y ~ (1 | g) + (x | g)", r"'Intercept' twice"),
    ],
)
def test_invalid_formula_is_refused(build, data, formula, message):
    with pytest.raises(FormulaError, match=message):
        build(formula, data)
