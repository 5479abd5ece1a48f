import numpy as np
import pandas as pd
import pytest

from hurdlemix.design import build_design, make_options


@pytest.fixture(scope="session")
def base_table():
    rng = np.random.default_rng(7)
    n = 120
    return pd.DataFrame(
        {
            "y": rng.poisson(1.2, n),
            "x": rng.normal(size=n),
            "z": rng.uniform(1, 5, n),
            "k": rng.integers(1, 5, n),
            "w": rng.integers(1, 4, n),
            "a": rng.choice(["lo", "mid", "hi"], n),
            "b": rng.choice(["no", "yes"], n),
            "c": rng.choice(list("pqrs"), n),
            "g": rng.integers(10, 20, n),
            "flag": rng.uniform(size=n) < 0.5,
        }
    )


@pytest.fixture
def data(base_table):
    return base_table.copy()


@pytest.fixture(scope="session")
def build():
    return lambda formula, table, **options: build_design(make_options(formula, **options), table)
