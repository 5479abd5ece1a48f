import runpy
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest

import hurdlemix as hm


@pytest.fixture(scope="session")
def study():
    """The simulation study, whose data generator does not use hurdlemix."""
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "studies" / "checks.py")))


@pytest.fixture(scope="session")
def fit_quietly():
    def fit_model(*args, **options):
        with warnings.catch_warnings(action="ignore", category=hm.FitWarning):
            return hm.fit(*args, **options)

    return fit_model
