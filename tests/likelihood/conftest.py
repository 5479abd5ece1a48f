import warnings

import pytest

import hurdlemix as hm


@pytest.fixture(autouse=True)
def _ignore_fit_warnings():
    """These tests read `fit.problems` instead."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hm.FitWarning)
        yield
