import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hurdlemix.design import (
    build_design,
    make_options,
)
from hurdlemix.errors import DataError


def test_caret_in_call_is_power(build, data):
    matrix = build("y ~ I(k^2) + I(-k^2 + 1) + I(k > 1 & k < 4) + I(k %% 2)", data).rows.fixed["count"][:, 1:]
    k = data.k.to_numpy()
    assert_array_equal(matrix.T, [k**2, 1 - k**2, (k > 1) & (k < 4), k % 2])


def test_integer_columns_do_not_overflow(build, data):
    data["k"] = (data.k + 100).astype("int8")
    assert_array_equal(build("y ~ 0 + I(k * k)", data).rows.fixed["count"][:, 0], data.k.astype(float) ** 2)


def test_names_allow_dots_backticks_and_keywords(build, data):
    names = {"y": "n seen", "x": "body.mass", "z": "dose (mg)", "a": "class", "g": "site-id", "k": "2nd"}
    formula = "`n seen` ~ body.mass + scale(body.mass):class + log(`dose (mg)`) + `2nd` + (1 | `site-id`)"
    design = build(formula, data.rename(columns=names))
    expected = build("y ~ x + scale(x):a + log(z) + k + (1 | g)", data)
    assert_array_equal(design.rows.fixed["count"], expected.rows.fixed["count"])
    assert design.spec.parts["count"].columns[1:5] == (
        "body.mass",
        "log(`dose (mg)`)",
        "2nd",
        "scale(body.mass):class[hi]",
    )
    assert list(design.spec.factors) == ["site-id"]


def test_column_may_have_function_name(build, data):
    design = build("y ~ log(log) + offset + C", data.rename(columns={"z": "log", "x": "offset", "k": "C"}))
    assert_allclose(design.rows.fixed["count"][:, 1:].T, [np.log(data.z), data.x, data.k])


@pytest.mark.parametrize(
    ("expression", "version", "compute_expected"),
    [
        ("2 * g %% 3", 2, lambda g: 2 * (g % 3)),
        ("2 * g %% 3", 1, lambda g: (2 * g) % 3),
        ("(2 * g) %% 3", 2, lambda g: (2 * g) % 3),
        ("60 / g %/% 4 %% 5 * 2", 2, lambda g: 60 / ((g // 4) % 5) * 2),
        ("-g %% 3", 2, lambda g: (-g) % 3),
        ("3 * g %in% c(11, 12.0, 99)", 2, lambda g: 3 * g.isin([11, 12])),
    ],
)
def test_special_operators_bind_tighter_than_product(data, expression, version, compute_expected):
    design = build_design(make_options(f"y ~ I({expression})"), data, formula_version=version)
    assert_allclose(design.rows.fixed["count"][:, 1], compute_expected(data.g))


def test_membership_label_must_occur(build, data):
    with pytest.raises(DataError, match="Did you mean 'mid'"):
        build("y ~ I(a %in% c('lo', 'mod'))", data)
