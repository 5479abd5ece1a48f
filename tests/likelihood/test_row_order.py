"""Estimates and standard errors do not depend on the order of the rows, even where the posterior is very narrow."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import hurdlemix as hm


@pytest.mark.parametrize("zeros", ["plain", "hurdle"])
@pytest.mark.parametrize("max_count", [1e3, 1e7])
@pytest.mark.parametrize("factors", [("g",), ("g", "top"), ("g", "item")], ids=["single", "nested", "crossed"])
def test_fit_is_invariant_to_row_order(factors, max_count, zeros):
    rng = np.random.default_rng(5)
    g = np.arange(30).repeat(8)
    data = pd.DataFrame({"g": g, "top": g // 5, "item": rng.integers(10, size=240), "x": rng.normal(size=240)})
    log_mean = 0.3 * data["x"] + sum(0.5 * rng.normal(size=30)[data[name]] for name in factors)
    data["y"] = rng.poisson(max_count * np.exp(log_mean - log_mean.max()))
    options = {"family": "poisson", "zeros": zeros}
    if zeros == "hurdle":
        data["y"] *= rng.uniform(size=240) < special.expit(1 + rng.normal(size=30)[g])
        options["occurrence"] = "~ x + (1 | g)"
    formula = "y ~ x + " + " + ".join(f"(1 | {name})" for name in factors)

    expected, actual = (hm.fit(formula, rows, **options) for rows in (data, data.sample(frac=1, random_state=0)))
    assert expected.converged
    expected, actual = expected.coefficients(), actual.coefficients()
    assert ((actual["estimate"] - expected["estimate"]) / expected["std_error"]).abs().max() < 1e-5
    np.testing.assert_allclose(actual["std_error"], expected["std_error"], rtol=1e-3)
