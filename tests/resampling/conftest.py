import numpy as np
import pytest

import hurdlemix as hm


@pytest.fixture(scope="session")
def one_way():
    """A balanced normal model of log y, whose intervals have closed forms: the fit, and log y as groups x rows."""
    rng = np.random.default_rng(3)
    logs = 1 + rng.normal(size=(10, 1)) + 0.5 * rng.normal(size=(10, 6))
    table = {"y": np.exp(logs).ravel(), "g": np.repeat(np.arange(10), 6)}
    return hm.fit("y ~ 1 + (1 | g)", table, family="lognormal", zeros="plain"), logs
