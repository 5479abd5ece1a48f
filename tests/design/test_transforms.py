import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import BSpline

from hurdlemix.design import (
    encode_table,
    spec_from_json,
    spec_to_json,
)
from hurdlemix.errors import DataError, FormulaError


def test_transforms_do_not_expand_large_weights(build, data):
    design = build("y ~ scale(x) + bs(z, df=5) + poly(k, 2)", data.assign(w=10**12), weights="w")
    assert design.nobs == 120 * 10**12
    assert_allclose(design.rows.fixed["count"][:, 1], (data.x - data.x.mean()) / data.x.std(ddof=0))


def test_bs_extends_boundary_polynomials(build, data):
    spec = build("y ~ 0 + bs(z, knots=[2, 3], lower_bound=1, upper_bound=5)", data).spec
    z = np.array([-1.0, 1.0, 2.5, 5.0, 7.0])
    expected = BSpline.design_matrix(z, [1] * 4 + [2, 3] + [5] * 4, 3, extrapolate=True).toarray()[:, 1:]
    assert_allclose(encode_table(spec, pd.DataFrame({"z": z})).fixed["count"], expected, atol=1e-12)


# Values of predict(splines::ns(...), c(-2, 4, 20)) in R 4.5.
@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("ns(x, 1)", [[-0.1233513], [0.2467027], [1.2335134]]),
        (
            "ns(x, 3)",
            [
                [0.6362191, -1.4394456, 0.8032266],
                [0.2608527, 0.5274522, -0.2324785],
                [-1.1234553, 0.4418176, 1.6816377],
            ],
        ),
        (
            "ns(x, 4)",
            [
                [0, 1.2216979, -2.8745833, 1.6528854],
                [0.5787885, 0.3446398, 0.1218345, -0.0474099],
                [0, -1.2559967, 0.4846981, 1.7712986],
            ],
        ),
        (
            "ns(-x, 4)",
            [
                [0, -3.7808219, 2.0273973, 2.7534247],
                [0.5787885, -0.0280618, 0.2718796, -0.2416707],
                [0, 0.0799755, -0.7197794, 0.6398039],
            ],
        ),
        (
            "ns(x, 3, intercept = TRUE)",
            [
                [-0.8412818, 0.6849719, -0.3634545],
                [0.3427733, 0.419285, -0.1254878],
                [-1.0231752, 0.3614672, 1.6653439],
            ],
        ),
        (
            "ns(x, knots = c(4, 2), Boundary.knots = c(1, 10))",
            [[0.7612432, -1.7762342, 1.014991], [0.2328619, 0.539989, -0.2728508], [-2.3918919, 0.5810811, 2.8108108]],
        ),
    ],
)
def test_ns_matches_r_on_new_data(build, term, expected):
    collapsed = {"x": [0, 1, 2, 3, 5, 8, 13], "w": [4, 1, 1, 1, 1, 1, 1]}
    spec = spec_from_json(spec_to_json(build(f"~ 0 + {term}", collapsed, weights="w").spec))
    assert_allclose(encode_table(spec, {"x": [-2, 4, 20]}).fixed["count"], expected, atol=1e-7)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("ns(x, 0)", "df must be a whole number from 1"),
        ("ns(x, 3, knots=[0])", "not both"),
        ("ns(x, Boundary.knots=1)", "two numbers"),
        ("ns(x, knots=[99])", "strictly between"),
    ],
)
def test_ns_refuses_invalid_arguments(build, data, term, message):
    with pytest.raises((DataError, FormulaError), match=message):
        build(f"y ~ {term}", data)
