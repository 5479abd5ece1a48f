import numpy as np
import pandas as pd
import pytest
from scipy import special


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    g, t = np.divmod(np.arange(120), 10)
    x, effects = rng.normal(size=120), rng.normal(size=(12, 2))[g] * [0.5, 0.8]
    size = 1 + rng.negative_binomial(3, 3 / (3 + np.exp(1 + 0.3 * x + effects[:, 0])))
    y = size * (rng.random(120) < special.expit(0.5 + 0.5 * x + effects[:, 1]))
    others = {"f": rng.choice(list("abc"), 120), "w": rng.integers(1, 3, 120), "days": rng.uniform(1, 3, 120)}
    return pd.DataFrame({"y": y, "x": x, "t": t, "g": [f"g{i}" for i in g], **others})
