import numpy as np
import pandas as pd
import pytest
from simulators import simulate_hurdle_counts

import hurdlemix as hm
from hurdlemix.inference.row_functions import RowFunction


def evaluate_powers(rows, x):
    return np.exp([x, 2 * x])


def test_row_function_interpolates_shared_function():
    x = np.random.default_rng(0).uniform(-9, 3, 2000)
    function = RowFunction(evaluate_powers, x, [np.ones(2000)], 50)
    assert function.is_tabulated
    np.testing.assert_allclose(function(slice(None)), evaluate_powers(None, x), rtol=1e-9)
    assert not RowFunction(evaluate_powers, x, [x], 50).is_tabulated
    assert not RowFunction(evaluate_powers, np.append(x, -np.inf), [], 50).is_tabulated


@pytest.mark.parametrize(
    "options",
    [{"coupling": "independent", "link": "cloglog"}, {"link": "probit"}, {"coupling": "shared", "dispersion": "~ t"}],
)
def test_long_table_matches_rows_evaluated_directly(options):
    data = simulate_hurdle_counts()
    fit, long_table = hm.fit("y ~ x + (1 | g)", data, **options), pd.concat([data] * 12)
    expected, result = (fit.predict(table, scope="population")[: len(data)] for table in (data, long_table))
    np.testing.assert_allclose(result, expected, rtol=1e-7)
    expected, result = (
        fit.marginal_effects("x", data=table)[["estimate", "std_error"]] for table in (data, long_table)
    )
    np.testing.assert_allclose(result["estimate"], expected["estimate"], rtol=1e-6)
    # A slope's standard error comes from nested finite differences: adding 1e-13 to x moves it by up to 3e-6.
    np.testing.assert_allclose(result["std_error"], expected["std_error"], rtol=1e-5)
