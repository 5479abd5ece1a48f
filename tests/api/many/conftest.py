import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def cells():
    """Predictors for 240 rows in 12 groups, and a matrix of 40 outcomes."""
    rng = np.random.default_rng(0)
    g, x = np.repeat(np.arange(12), 20), rng.normal(size=240)
    mean = np.exp(0.7 + np.outer(x, rng.normal(0, 0.2, 40)) + rng.normal(0, 0.5, (12, 40))[g])
    occurs = rng.logistic(size=mean.shape) + rng.normal(size=(12, 40))[g] > 0
    return pd.DataFrame({"x": x, "arm": np.where(g % 2, "b", "a"), "g": g}), occurs * (1 + rng.poisson(mean))
