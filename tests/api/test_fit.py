import dataclasses
import inspect
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import stats

import hurdlemix as hm
from hurdlemix.cli.options import ModelFlags
from hurdlemix.design import Options


def test_public_names_load():
    assert all(getattr(hm, name).__doc__ for name in hm.__all__)
    assert set(hm.__all__) <= set(dir(hm))
    assert not hasattr(hm, "Distribution")


def test_fit_imports_no_slow_module():
    code = (
        "import sys, hurdlemix as hm; str(hm.fit('count ~ mined + (1|site)', hm.datasets.salamanders()).summary());"
        "print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    slow_modules = {"scipy.stats", "scipy.optimize", "matplotlib", "jinja2", "bs4", "rich", "sklearn", "cyclopts"}
    assert "hurdlemix.api.fit" in loaded
    assert not slow_modules & set(loaded)


def test_options_match_across_interfaces():
    defaults = {field.name: field.default for field in dataclasses.fields(Options)[1:]}
    defaults["zeros"] = None  # `Options` holds the value that the family selects
    parameters = inspect.signature(hm.fit).parameters.values()
    assert {item.name: item.default for item in parameters if item.kind is item.KEYWORD_ONLY} == defaults
    assert hm.HurdleRegressor("~ x").get_params() == {"formula": "~ x", "scope": "group", **defaults}
    assert {field.name.replace("matrix", "matrices") for field in dataclasses.fields(ModelFlags)} == set(defaults)


def test_unknown_option_gets_suggestion(salamanders):
    with pytest.raises(hm.FormulaError, match="Did you mean 'occurrence'"):
        hm.fit("count ~ mined", salamanders, occurence="~ 1")


@pytest.mark.filterwarnings("ignore:Only 5 positive")
def test_intercept_only_fit_matches_closed_form():
    y = np.array([0, 0, 0, 1, 1, 2, 3, 5])
    fit = hm.fit("y ~ 1", {"y": y}, family="poisson")
    parent = stats.poisson(np.exp(fit.params["count:Intercept"]))
    loglik = 3 * np.log(3 / 8) + np.sum(np.log(5 / 8) + parent.logpmf(y[3:]) - parent.logsf(0))
    assert parent.mean() / parent.sf(0) == pytest.approx(2.4)
    assert fit.params["occurrence:Intercept"] == pytest.approx(np.log(5 / 3))
    assert fit.bse["occurrence:Intercept"] == pytest.approx(np.sqrt(1 / 5 + 1 / 3), rel=1e-5)
    assert (fit.nobs, fit.n_params, fit.converged) == (8, 2, True)
    assert (fit.loglik, fit.aic, fit.bic) == pytest.approx((loglik, 4 - 2 * loglik, 2 * np.log(8) - 2 * loglik))


def test_statsmodels_names_match_coefficients(shared_fit):
    table = shared_fit.coefficients(level=0.9)
    assert shared_fit.params.index[-2:].tolist() == ["occurrence:mined[T.yes]", "dispersion:Intercept"]
    actual = np.column_stack([shared_fit.params, shared_fit.bse, shared_fit.tvalues, shared_fit.pvalues])
    np.testing.assert_array_equal(actual, table[["estimate", "std_error", "statistic", "p_value"]])
    np.testing.assert_allclose(shared_fit.conf_int(0.1)[[0, 1]], table[["conf_low", "conf_high"]])
    np.testing.assert_allclose(np.diag(shared_fit.cov_params().loc[shared_fit.bse.index]), shared_fit.bse**2)
    assert shared_fit.llf == shared_fit.loglik


def test_parameters_reproduce_the_log_likelihood(shared_fit, salamanders):
    model = hm.Model("count ~ spp + mined + (1 | site)", salamanders, coupling="shared")
    assert model.loglik(shared_fit.parameters) == pytest.approx(shared_fit.loglik, abs=1e-3)
    assert model.loglik(shared_fit.parameters, by_group=True).sum() == pytest.approx(shared_fit.loglik, abs=1e-3)


def test_model_simulates_expanded_table_without_response():
    model = hm.Model("y ~ 1", {"w": [3, 2]}, weights="w", family="poisson")
    values = hm.Parameters(count={"Intercept": np.log(0.5)}, occurrence={"Intercept": 0})
    draws = model.simulate(values, n=20_000, seed=1)
    assert draws.shape == (5, 20_000)
    assert draws.mean() == pytest.approx(0.6354, abs=0.01)
    np.testing.assert_array_equal(draws, model.simulate(values, n=20_000, seed=1))


def test_model_simulation_keeps_row_alignment():
    values = hm.Parameters(count={"Intercept": -30, "x": 0}, occurrence={"Intercept": 0, "x": 50})
    draws = hm.Model("y ~ x", {"x": [1, np.nan, -1]}, family="poisson").simulate(values, n=2, seed=0)
    np.testing.assert_array_equal(draws, [[1, 1], [np.nan, np.nan], [0, 0]])


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas, lambda table: table.to_dict("list")])
def test_fit_is_invariant_to_container(shared_fit, salamanders, convert):
    fit = shared_fit.update(data=convert(salamanders))
    pd.testing.assert_series_equal(fit.params, shared_fit.params)
    pd.testing.assert_frame_equal(fit.predict(convert(salamanders)), shared_fit.predict())
    assert fit.update(family="poisson").nobs == 644


def test_fit_is_immutable_and_picklable(shared_fit):
    for name in ["loglik", "nobs", "estimate", "anything"]:
        with pytest.raises(AttributeError):
            setattr(shared_fit, name, 1)
    copy = pickle.loads(pickle.dumps(shared_fit))
    pd.testing.assert_frame_equal(copy.predict(), shared_fit.predict())
    assert copy.update().loglik == pytest.approx(shared_fit.loglik)


def test_update_changes_only_given_options(salamanders):
    first = hm.fit("count ~ mined", salamanders, occurrence="~ spp", link="probit", dispersion="~ mined")
    direct = hm.fit("count ~ spp", salamanders, occurrence="~ spp", link="probit", family="poisson")
    assert first.update("count ~ spp", family="poisson").loglik == direct.loglik
    plain = hm.fit("count ~ mined", salamanders, zeros="plain", dispersion="~ mined")
    assert first.update(zeros="plain").loglik == plain.loglik
    with pytest.raises(hm.FormulaError, match="no occurrence part"):
        first.update(zeros="plain", occurrence="~ 1")


def test_update_uses_snapshot_of_table(salamanders):
    table = salamanders.copy()
    fit = hm.fit("count ~ mined", table)
    table["count"] = table["count"] * 2
    assert fit.update().loglik == fit.loglik


@pytest.mark.parametrize("call", [hm.fit, lambda *arguments: hm.Model(*arguments).fit()])
def test_problems_raise_one_warning_at_call_site(salamanders, call):
    table = salamanders.assign(count=salamanders["count"].where(salamanders["spp"] != "PR", 0))
    with pytest.warns(hm.FitWarning) as caught:
        fit = call("count ~ spp", table)
    assert {"separation", "not_estimable"} <= {problem.kind for problem in fit.problems}
    assert [warning.filename for warning in caught] == [__file__]
    assert all(problem.message in str(caught[0].message) for problem in fit.problems)


def test_dropped_rows_raise_no_warning(salamanders):
    with warnings.catch_warnings(action="error"):
        fit = hm.fit("count ~ cover", salamanders.assign(cover=salamanders["cover"].shift(2)))
    assert [problem.kind for problem in fit.problems] == ["dropped_rows"]
    assert "dropped_rows" in repr(fit)


def test_loglik_refuses_effects_without_random_terms():
    model = hm.Model("y ~ 1", {"y": [0, 2]}, family="poisson", zeros="plain")
    with pytest.raises(ValueError, match="no random effects"):
        model.loglik(hm.Parameters(count={"Intercept": 0}), effects=pd.DataFrame({"count:Intercept": [1.0]}))
