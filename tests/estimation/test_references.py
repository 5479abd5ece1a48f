"""Estimates against those of pscl, glmmTMB, GLMMadaptive and brute-force integration."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hurdlemix as hm

DATA_DIRECTORY = Path(__file__).parent / "data"
pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")

CASES = json.loads((DATA_DIRECTORY / "references.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_fit_matches_reference(name):
    case = CASES[name]
    data = (
        hm.datasets.salamanders() if case["data"] == "salamanders.csv" else pd.read_csv(DATA_DIRECTORY / case["data"])
    )
    fit = hm.fit(data=data, **case["model"])
    assert fit.converged
    same_approximation = case["model"].get("integration") == "laplace" or not case["covariances"]
    assert fit.loglik == pytest.approx(case["loglik"], abs=0.002 if same_approximation else 0.02)
    table = fit.coefficients().set_index(["part", "term"])
    assert len(table) == len(case["coefficients"])
    for part, term, estimate, error in case["coefficients"]:
        actual = table.loc[(part, term), ["estimate", "std_error"]].tolist()
        assert actual == pytest.approx([estimate, error], abs=0.02 * error)
    for block in case["covariances"]:
        scale = np.outer(block["sd"], block["sd"])
        actual = fit.covariance(block["group"]).loc[block["effects"], block["effects"]].to_numpy()
        assert (np.abs(actual - scale * block["correlation"]) <= 0.001 + 0.03 * scale).all()
    model = hm.Model(data=data, **case["model"])
    assert model.loglik(fit.parameters) == pytest.approx(fit.loglik, abs=0.01)
