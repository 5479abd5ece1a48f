import pickle
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from sklearn.base import clone, is_regressor
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import hurdlemix as hm

pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")

FORMULA = "~ x + (1 | person)"


def test_predict_matches_fit(people):
    shuffled_index = people["y"].set_axis(people.index[::-1])
    regressor = hm.HurdleRegressor(FORMULA).fit(people.drop(columns="y"), shuffled_index)
    expected = hm.fit(f"y {FORMULA}", people).predict()["estimate"]
    np.testing.assert_allclose(regressor.predict(people), expected)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(regressor)).predict(pl.from_pandas(people)), expected)


def test_score_is_mean_log_likelihood(people):
    regressor = hm.HurdleRegressor("~ x + arm").fit(people[:300], people["y"][:300])
    test_loglik = hm.Model("y ~ x + arm", people[300:]).loglik(regressor.fit_.parameters)
    assert regressor.score(people[300:], people["y"][300:]) == pytest.approx(test_loglik / 180)


def test_score_integrates_over_unseen_groups(people):
    regressor = hm.HurdleRegressor(FORMULA).fit(people, people["y"])
    new_groups = people.assign(person=np.arange(480) + 1000)
    test_loglik = hm.Model(f"y {FORMULA}", new_groups).loglik(regressor.fit_.parameters)
    assert regressor.score(new_groups, people["y"]) == pytest.approx(test_loglik / 480, abs=1e-4)


def test_sample_weights_repeat_rows(people):
    repeated = people.loc[people.index.repeat(people["w"])]
    expected = hm.HurdleRegressor("~ x").fit(repeated, repeated["y"]).score(repeated, repeated["y"])
    arguments = people, people["y"], people["w"]
    assert hm.HurdleRegressor("~ x").fit(*arguments).score(*arguments) == pytest.approx(expected)
    assert hm.HurdleRegressor("~ x", weights="w").fit(*arguments[:2]).score(*arguments[:2]) == pytest.approx(expected)


def test_grid_search_selects_true_family(people):
    grid = {"family": ["poisson", "nb2"], "formula": ["~ 1", "~ x"]}
    search = GridSearchCV(hm.HurdleRegressor("~ 1"), grid, cv=GroupKFold(3), error_score="raise")
    assert search.fit(people, people["y"], groups=people["person"]).best_params_ == {"family": "nb2", "formula": "~ x"}


def test_regressor_works_in_pipeline(people):
    scale = make_column_transformer((StandardScaler(), ["x"]), remainder="passthrough", verbose_feature_names_out=False)
    regressor, folds = hm.HurdleRegressor(FORMULA), {"cv": GroupKFold(2), "groups": people["person"]}
    pipeline = make_pipeline(scale.set_output(transform="pandas"), regressor)
    direct = cross_val_predict(regressor, people, people["y"], **folds)
    np.testing.assert_allclose(cross_val_predict(pipeline, people, people["y"], **folds), direct, rtol=1e-3)
    assert "HurdleRegressor" in pipeline._repr_html_()


def test_array_columns_are_numbered(people):
    pipeline = make_pipeline(StandardScaler(), hm.HurdleRegressor("~ x1")).fit(people[["w", "x"]], people["y"])
    assert pipeline[-1].fit_.loglik == pytest.approx(hm.fit("y ~ x", people).loglik)


def test_clone_copies_parameters_only(people):
    regressor = hm.HurdleRegressor(FORMULA, coupling={"person": "shared"}).fit(people, people["y"])
    copy = clone(regressor)
    assert is_regressor(copy)
    assert repr(copy) == "HurdleRegressor(coupling={'person': 'shared'}, formula='~ x + (1 | person)')"
    with pytest.raises(NotFittedError):
        copy.predict(people)


def test_invalid_arguments_are_refused(people):
    with pytest.raises(hm.FormulaError, match="write '~ x'"):
        hm.HurdleRegressor("y ~ x").fit(people, people["y"])
    with pytest.raises(hm.DataError, match="one value for each"):
        hm.HurdleRegressor("~ x").fit(people, [1, 2])
    with pytest.raises(ValueError, match="Invalid parameter 'famly'"):
        hm.HurdleRegressor("~ x").set_params(famly="nb1")


@parametrize_with_checks([hm.HurdleRegressor("~ x0", family="gamma", zeros="truncated")])
def test_regressor_passes_estimator_checks(estimator, check):
    """The checks' responses are positive and continuous, which sets the family."""
    check(estimator)


def test_score_refuses_rows_without_prediction(people):
    regressor = hm.HurdleRegressor("~ x").fit(people, people["y"])
    with pytest.raises(hm.DataError, match="missing value in 'x'"):
        regressor.score(people.assign(x=people["x"].where(people["y"] < 3)), people["y"])
    with pytest.raises(hm.DataError, match="weights"):
        regressor.score(people, people["y"], np.where(people["y"] < 3, 1, np.nan))
    aliased = hm.HurdleRegressor("~ x + w").fit(people.assign(w=1), people["y"])
    with pytest.raises(hm.DataError, match="not estimable"):
        aliased.score(people, people["y"])


def test_score_omits_only_missing_responses(people):
    regressor, is_observed = hm.HurdleRegressor("~ x").fit(people, people["y"]), people.index % 3 > 0
    expected = regressor.score(people[is_observed], people["y"][is_observed])
    assert regressor.score(people, people["y"].where(is_observed)) == expected


@pytest.mark.parametrize("value", [-1, 0.5, np.inf])
def test_score_refuses_response_outside_support(people, value):
    regressor = hm.HurdleRegressor("~ x").fit(people, people["y"])
    with pytest.raises(hm.DataError, match="row 4"):
        regressor.score(people, people["y"].where(people.index != 4, value))


def test_pickle_contains_no_rows(people):
    regressor = hm.HurdleRegressor(FORMULA).fit(people, people["y"])
    content = pickle.dumps(regressor)
    assert {x for x in people["x"].to_numpy() if x.tobytes() in content} <= {people["x"].min(), people["x"].max()}
    assert pickle.loads(content).fit_.design is None
    assert len(regressor.fit_.residuals()) == len(people)


def test_package_imports_without_scikit_learn():
    code = "import sys; sys.modules['sklearn'] = None; from hurdlemix import *"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
