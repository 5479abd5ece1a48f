"""Edge-case tables, tested through every method of a fit."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import hurdlemix as hm

pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")

FORMULA = "y ~ x + f + (1 | g)"


def collect_results(fit):
    return [
        fit.coefficients(),
        fit.variance_components(),
        fit.test_terms(),
        fit.marginal_effects("f"),
        fit.marginal_means("f", pairwise=True),
        fit.confint("sandwich"),
    ]


def assert_results_equal(first, second):
    for actual, expected in zip(first, second, strict=True):
        assert_frame_equal(actual, expected, rtol=1e-3, atol=1e-5)


def test_weights_equal_expanded_table(data):
    data.loc[5, "w"], data.loc[[8, 40], "x"], data.loc[9, "y"] = 0, np.nan, np.nan
    formula = "y ~ scale(x) + f + (1 | g)"
    fits = hm.fit(formula, data, weights="w"), hm.fit(formula, data.loc[data.index.repeat(data["w"])])
    assert_results_equal(
        *([*collect_results(fit), fit.frequencies(n=20), pd.DataFrame(fit.simulate(2, seed=1))] for fit in fits)
    )


def test_missing_values_drop_rows_and_keep_alignment(data):
    data.loc[3, "x"], data.loc[50, "days"], data.loc[70, "g"] = np.nan, np.nan, None
    data.index = data.index[::-1] // 2
    fit, clean = (hm.fit(FORMULA, rows, occurrence="~ f + days + (1 | g)") for rows in (data, data.dropna()))
    assert_results_equal(collect_results(fit), collect_results(clean))
    assert "3 of 120 rows" in str(fit.summary())
    assert fit.predict().index.equals(data.index)
    assert np.flatnonzero(fit.predict()["estimate"].isna()).tolist() == [3, 50]
    assert np.flatnonzero(fit.residuals("response").isna()).tolist() == [3, 50, 70]


def test_results_are_invariant_to_dtypes(data):
    stored = data.convert_dtypes().assign(
        y=data["y"].astype(float),
        f=pd.Categorical(data["f"], ["a", "unused", "b", "c"]),
        g=[(label, 1) for label in data["g"]],
    )
    before = stored.copy()
    assert_results_equal(
        collect_results(hm.fit(FORMULA, stored.sample(frac=1, random_state=0))), collect_results(hm.fit(FORMULA, data))
    )
    fit = hm.fit(FORMULA, stored)
    first = collect_results(fit)
    fit.predict(), fit.simulate(), fit.check(), fit.update(family="poisson")
    assert_results_equal(collect_results(fit), first)
    assert_frame_equal(stored, before)


def test_loaded_fit_predicts_single_row_with_training_transforms(data, tmp_path):
    fit = hm.fit("y ~ scale(x) + poly(t, 2) + bs(days, df=4) + (1 | g)", data, coupling="independent")
    fit.save(tmp_path / "fit.json")
    row = data.iloc[[17]].drop(columns="y")
    assert_frame_equal(hm.load(tmp_path / "fit.json").predict(row), fit.predict().iloc[[17]])


@pytest.mark.parametrize("options", [{}, {"family": "gamma", "coupling": "shared"}, {"classes": 2, "family": "nb1"}])
def test_reference_level_with_only_zeros_predicts_zero(data, options, tmp_path):
    empty = (data["f"] == "a").to_numpy()
    data.loc[empty, "y"] = 0
    fit, rest = hm.fit(FORMULA, data, **options), hm.fit(FORMULA, data[~empty], **options)
    assert {"separation", "not_estimable"} <= {problem.kind for problem in fit.problems}
    fit.save(tmp_path / "fit.json")
    actual = hm.load(tmp_path / "fit.json").predict(data)[["estimate", "std_error"]]
    assert (actual["estimate"][empty] == 0).all() and (fit.pmf([0])[empty] == 1).all()
    assert not fit.simulate(5, seed=1)[empty].any()
    assert_frame_equal(actual[~empty], rest.predict()[["estimate", "std_error"]], rtol=5e-3)
    assert fit.frequencies(n=5)["expected"].sum() == pytest.approx(120)


def test_levels_differing_in_case_stay_distinct(data):
    fit = hm.fit("y ~ f", data.replace({"f": {"b": "A"}}))
    assert [problem.kind for problem in fit.problems] == ["similar_levels"]
    assert fit.loglik == pytest.approx(hm.fit("y ~ f", data).loglik)


@pytest.mark.parametrize(
    ("right_side", "column", "value", "message"),
    [
        ("x", "y", -1, "negative"),
        ("x", "y", 1.5, "gamma"),
        ("x", "y", np.inf, "not finite"),
        ("x", "x", "n/a", "n/a"),
        ("t", "t", "<5", "<5"),
        ("offset(log(days))", "days", 0, "days is 0"),
        ("x", "w", 0.5, "fractional"),
        ("x", "w", -1, "negative"),
    ],
)
def test_invalid_value_error_names_column_and_row(data, right_side, column, value, message):
    data[column] = [value if row == 4 else old for row, old in enumerate(data[column])]
    with pytest.raises(hm.DataError, match=message) as error:
        hm.fit(f"y ~ {right_side}", data, weights="w")
    assert column in str(error.value) and "row 4" in str(error.value)


def test_predict_refuses_unseen_level_and_averages_unseen_group(data):
    fit = hm.fit(FORMULA, data)
    with pytest.raises(hm.DataError, match="'z'"):
        fit.predict(data.assign(f="z"))
    unseen, population = fit.predict(data.assign(g="z")), fit.predict(data.drop(columns="g"), scope="population")
    np.testing.assert_allclose(unseen["estimate"], population["estimate"])
