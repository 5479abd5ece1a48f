from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import hurdlemix as hm
from hurdlemix.design.planning import read_pilot


def test_cluster_trial_power_matches_t_test():
    g = np.repeat(np.arange(12), 5)
    rows = {"g": g, "arm": g % 2, "x": np.tile(np.arange(5), 12)}
    model = hm.Model("y ~ arm + x + (1 | g)", rows, family="lognormal", zeros="plain")
    truth = {"Intercept": 0, "arm": 1.3, "x": 0}
    values = hm.Parameters(count=truth, dispersion={"Intercept": np.log(0.5)}, covariance={"g": [[1.0]]})
    result = hm.power(model, values, 400, seed=1).set_index("term")
    exact = stats.ncf.sf(stats.f.ppf(0.95, 1, 10), 1, 10, 1.3**2 / ((1 + 0.25 / 5) / 3))
    arm = result.loc["arm"]
    assert arm["power"] == pytest.approx(exact, abs=3 * arm["std_error"])
    assert result.loc["x", "power"] == pytest.approx(0.05, abs=0.035)
    wilson = stats.binomtest(round(400 * arm["power"]), 400).proportion_ci(method="wilson")
    np.testing.assert_allclose([arm["conf_low"], arm["conf_high"]], wilson)


@pytest.fixture
def small_study():
    model = hm.Model("~ arm", {"arm": list("ab") * 6}, family="poisson", occurrence="~ 1")
    return model, hm.Parameters(count={"Intercept": 2, "arm[T.b]": 3}, occurrence={"Intercept": 2})


def test_failed_simulations_count_as_not_rejecting(small_study):
    with pytest.warns(hm.FitWarning, match="count as not rejecting"):
        row = hm.power(*small_study, 100, seed=2).iloc[0]
    assert stats.binomtest(row["failed"], 100, (1 + np.exp(-2)) ** -12).pvalue > 0.001
    assert row["power"] == pytest.approx(1 - row["failed"] / 100)


@pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")
def test_custom_test_is_invariant_to_executor(small_study):
    options = {"n": 10, "seed": 3, "test": lambda fit: fit.marginal_effects("arm")}
    serial = hm.power(*small_study, **options)
    assert "mean" in set(serial["kind"])
    with ThreadPoolExecutor(2) as executor:
        pd.testing.assert_frame_equal(serial, hm.power(*small_study, executor=executor, **options), check_exact=True)


def test_bad_arguments_are_named(small_study):
    for options, message in [({"alpha": 5}, "alpha"), ({"n": 0.5}, "whole"), ({"test": lambda fit: 0.5}, "p_value")]:
        with pytest.raises(ValueError, match=message):
            hm.power(*small_study, **options)


@pytest.fixture(scope="module")
def pilot():
    """Twenty people at four times in three sites, in no order, with one missing response."""
    rng = np.random.default_rng(0)
    person, week = np.indices((20, 4)).reshape(2, -1)
    table = pd.DataFrame({"id": person, "week": 4 * week, "arm": person % 2, "site": person % 3})
    table["age"] = rng.normal(50, 10, 20)[person]
    table["y"] = np.exp(0.8 * table["arm"] + rng.normal(size=20)[person] + rng.normal(0, 0.5, 80))
    table.loc[3, "y"] = np.nan
    return table.sample(frac=1, random_state=0)


def test_pilot_power_matches_t_test_at_each_size(pilot):
    fit = hm.fit("y ~ arm + (1 | id)", pilot, family="lognormal", zeros="plain")
    truth = fit.parameters
    variance = truth.covariance["id"].iloc[0, 0] + np.exp(2 * truth.dispersion["Intercept"]) / 4
    with ThreadPoolExecutor(1) as executor:
        result = hm.power(fit, groups=[10, 50], n=60, seed=1, executor=executor)
    assert list(result["groups"]) == [10, 50]
    df, noncentrality = result["groups"] - 2, truth.count["arm"] ** 2 / (4 * variance / result["groups"])
    expected = stats.ncf.sf(stats.f.ppf(0.95, 1, df), 1, df, noncentrality)
    assert (np.abs(result["power"] - expected) < 3 * np.sqrt(expected * (1 - expected) / 60)).all()


def test_planned_study_is_balanced_with_monotone_dropout(pilot):
    table = pilot.query("id > 4 or week < 8")
    fit = hm.fit("y ~ arm * week + scale(age) + (1 | id)", table, family="lognormal", zeros="plain")
    design, dropout_mask = read_pilot(fit.design, None, None).plan_study(150, 0.2)
    observed = design.frame[~dropout_mask]
    people = observed.groupby("id").agg(arm=("arm", "first"), size=("week", "size"), last=("week", "max"))
    assert (people["last"] == 4 * (people["size"] - 1)).all()
    counts = pd.crosstab(people["arm"], people["size"])
    assert list(counts[4]) == [60, 60]
    assert np.abs(counts[[1, 2, 3]] - 5).max(axis=None) <= 1
    assert len(design.frame) == 600
    scaled_ages = [np.unique(each.rows.fixed["count"][:, 3]) for each in (design, fit.design)]
    np.testing.assert_allclose(*scaled_ages)


def test_power_fits_without_dropouts_and_labels_settings(pilot):
    def count_rows(fit):
        return fit.marginal_effects("arm", at={"week": [0, 12]}, kind="mean").assign(contrast=str(fit.nobs))

    fit = hm.fit("y ~ arm * week", pilot, family="lognormal", zeros="plain")
    result = hm.power(fit, dropout=0.25, n=1, test=count_rows)
    assert list(result["week"]) == [0, 12]
    assert list(result["contrast"]) == ["60", "60"]


@pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")
@pytest.mark.parametrize(("group", "count", "expected"), [("id", 40, [3, 40]), ("site", 6, [6, 40])])
def test_planned_study_copies_nested_factors_only(pilot, group, count, expected):
    fit = hm.fit("y ~ arm + (1 | site) + (1 | id)", pilot, family="lognormal", zeros="plain")
    design, _ = read_pilot(fit.design, group, None).plan_study(count, 0)
    assert [len(factor.levels) for factor in design.spec.factors.values()] == expected
    with pytest.raises(ValueError, match="name one in group="):
        hm.power(fit, groups=count)


def test_planned_study_keeps_declared_level_order_with_missing_responses(pilot):
    table = pilot.assign(arm=pd.Categorical.from_codes(pilot["arm"], ["placebo", "drug", "unused"]))
    design, _ = read_pilot(hm.Model("y ~ arm + (1 | id)", table, family="gamma").design, None, None).plan_study(40, 0)
    assert design.frame["arm"].value_counts(sort=False).to_dict() == {"placebo": 80, "drug": 80}
    assert design.spec.predictors["arm"] == ("placebo", "drug")


def test_planned_study_without_factors_counts_weighted_rows():
    model = hm.Model("~ arm", {"arm": ["a", "b"], "w": [10, 30]}, weights="w")
    design, dropout_mask = read_pilot(model.design, None, None).plan_study(100, 0.2)
    assert list(design.frame["arm"][~dropout_mask].value_counts()) == [60, 20]


def test_pilot_power_refuses_bad_arguments(pilot):
    fit = hm.fit("y ~ arm", pilot, family="lognormal", zeros="plain")
    for options, message in [
        ({"groups": [10.5]}, "whole numbers"),
        ({"groups": 10**12}, "fewer groups"),
        ({"dropout": 20}, "fraction"),
        ({"time": "week"}, "only with dropout"),
        ({"groups": 10, "group": "person"}, "person"),
        ({"groups": 10, "group": "arm"}, "is a predictor"),
    ]:
        with pytest.raises(ValueError, match=message):
            hm.power(fit, **options)
