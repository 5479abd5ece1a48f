import numpy as np
import pandas as pd
import pytest
from scipy import stats

import hurdlemix as hm

pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")

MIXED = "y ~ x + (1 | g)"


@pytest.fixture(scope="module")
def table(hurdle_table):
    table = hurdle_table(20, 8, seed=9)
    return table.assign(label=table["g"].astype(str), year=2000 + table["x"], days=np.exp(table["arm"]), n=40)


def fit(table, formula="y ~ x", **options):
    return hm.fit(formula, table, **{"family": "poisson"} | options)


@pytest.mark.parametrize(
    ("small", "large", "null"),
    [
        ({}, {"formula": "y ~ x + arm"}, "chi2(2)"),
        ({}, {"formula": "y ~ year + I(year ** 2)"}, "chi2(2)"),
        ({"formula": "y ~ x + offset(log(days))"}, {"formula": "y ~ x + log(days)"}, "chi2(1)"),
        ({}, {"family": "nb2"}, "0.5 chi2(0) + 0.5 chi2(1)"),
        ({}, {"family": "nb1", "formula": "y ~ x + arm"}, "0.5 chi2(2) + 0.5 chi2(3)"),
        ({}, {"family": "compois"}, "chi2(1)"),
        ({"family": "geometric"}, {"family": "nb2"}, "chi2(1)"),
        ({"family": "binomial", "trials": "n"}, {"family": "betabinomial", "trials": "n"}, "0.5 chi2(0) + 0.5 chi2(1)"),
        ({}, {"family": "nb2", "dispersion": "~ arm"}, "unknown"),
        ({"zeros": "plain"}, {"zeros": "inflated", "occurrence": "~ 1"}, "0.5 chi2(0) + 0.5 chi2(1)"),
        ({"zeros": "plain"}, {"zeros": "inflated"}, "unknown"),
        ({}, {"formula": MIXED, "occurrence": "~ x"}, "0.5 chi2(0) + 0.5 chi2(1)"),
        ({}, {"formula": MIXED, "coupling": "independent"}, "0.25 chi2(0) + 0.5 chi2(1) + 0.25 chi2(2)"),
        ({}, {"formula": MIXED}, "at most 0.5 chi2(2) + 0.5 chi2(3)"),
        ({}, {"formula": MIXED, "coupling": "shared"}, "unknown"),
        ({"formula": MIXED, "coupling": "independent"}, {"formula": "y ~ x + (1 | label)"}, "chi2(1)"),
        ({"formula": MIXED, "coupling": "shared"}, {"formula": MIXED}, "0.5 chi2(0) + 0.5 chi2(1)"),
        ({"formula": MIXED, "occurrence": "~ x"}, {"formula": MIXED}, "0.5 chi2(1) + 0.5 chi2(2)"),
        ({"formula": MIXED, "occurrence": "~ x"}, {"formula": MIXED, "coupling": "shared"}, "chi2(1)"),
        ({"formula": MIXED, "classes": 2}, {"formula": MIXED, "classes": 3}, "unknown"),
        ({"formula": MIXED, "integration": "laplace"}, {"formula": MIXED + " + arm"}, "none: only one fit"),
        ({"formula": "y ~ arm"}, {"formula": "y ~ x + I(x ** 2)"}, None),
        ({"formula": "y ~ I(year ** 2)"}, {"formula": "y ~ year + arm"}, None),
        ({"formula": "y ~ x + offset(log(days))", "occurrence": "~ x"}, {"family": "nb2"}, None),
        ({"zeros": "plain"}, {}, None),
        ({"link": "probit"}, {"formula": "y ~ x + arm"}, None),
        ({"family": "nb1"}, {"family": "nb2", "formula": "y ~ x + arm"}, None),
        ({"formula": MIXED, "coupling": "shared"}, {"formula": MIXED + " + arm", "coupling": "independent"}, None),
        ({"formula": MIXED, "coupling": "independent"}, {"formula": MIXED + " + arm", "coupling": "shared"}, None),
        ({"formula": MIXED}, {"formula": MIXED, "classes": 3}, None),
    ],
)
def test_nested_pairs_get_their_null_and_others_no_test(table, small, large, null):
    tested, untested = (row for _, row in hm.compare(fit(table, **large), fit(table, **small)).iterrows())
    assert pd.isna(untested["p_value"])
    if null is None:
        assert tested[["against", "statistic", "p_value"]].isna().all()
    else:
        assert tested["null"].startswith(null)
        assert tested["against"] == untested["model"]
        assert pd.isna(tested["p_value"]) == null.startswith(("unknown", "none"))


def test_compare_reports_measures_and_boundary_p_value(table):
    fits = [fit(table), fit(table, family="nb2"), fit(table, zeros="plain")]
    result = hm.compare(*fits)
    assert list(result["model"]) == ["poisson, hurdle", "nb2, hurdle", "poisson, plain"]
    aic = np.array([one.aic for one in fits])
    np.testing.assert_allclose(result["delta_aic"], aic - aic.min())
    assert result["p_value"][1] == pytest.approx(stats.chi2.sf(2 * (fits[1].loglik - fits[0].loglik), 1) / 2)
    intercept, slope = fits[2].coefficients()["estimate"]
    fraction, plain = (table["y"] == 0).mean(), np.exp(-np.exp(intercept + slope * table["x"])).mean()
    np.testing.assert_allclose(result["zeros_observed"], fraction)
    np.testing.assert_allclose(result["zeros_fitted"], [fraction, fraction, plain], rtol=1e-5)


def test_bootstrap_p_value_matches_known_null(hurdle_table):
    table = hurdle_table(25, 10, seed=11, sds=(0.12, 0.35))
    fits = fit(table, "y ~ x + arm"), fit(table, "y ~ x + arm + (1 | g)", coupling="independent")
    known, simulated = hm.compare(*fits)["p_value"][1], hm.compare(*fits, bootstrap=199, seed=1).iloc[1]
    assert 0.02 < known < 0.6
    assert simulated["p_value"] == pytest.approx(known, abs=3 * np.sqrt(known * (1 - known) / 199))
    assert simulated["null"] == "bootstrap: 199 refits, 0 failed"


def test_different_rows_and_different_measures_are_refused(table):
    first, second = np.flatnonzero(table["y"] == 0)[:2]
    gaps = [table.assign(x=table["x"].mask(table.index == row)) for row in (first, second)]
    for a, b in [(table, table[1:]), (table, table.assign(y=2 * table["y"])), gaps, [gap.dropna() for gap in gaps]]:
        with pytest.raises(hm.DataError, match="different rows"):
            hm.compare(fit(a), fit(b))
    with pytest.raises(hm.DataError, match="count model"):
        hm.compare(fit(table), fit(table, family="gamma"))
    with pytest.raises(ValueError, match="separate arguments"):
        hm.compare([fit(table)])


def test_mixing_laplace_with_quadrature_warns(table):
    fits = fit(table, MIXED), fit(table, MIXED, integration="laplace")
    with pytest.warns(hm.FitWarning, match="Laplace"):
        hm.compare(*fits)


def test_compare_accepts_shuffled_or_collapsed_rows(table):
    collapsed = table.groupby(["y", "arm"]).size().reset_index(name="w")
    fits = (
        fit(table, "y ~ arm"),
        fit(table[::-1].astype({"arm": float}), "y ~ arm"),
        fit(collapsed, "y ~ arm", weights="w"),
    )
    np.testing.assert_allclose(hm.compare(*fits)["delta_bic"], 0, atol=1e-6)


def test_families_are_ranked_on_the_same_rows(table):
    incomplete = table.assign(arm=table["arm"].mask(table.index < 5))
    result = hm.compare_families("y ~ x", incomplete, occurrence="~ x + arm", dispersion="~ x")
    assert len(result) == 18
    assert result["aic"].is_monotonic_increasing
    plain = result.set_index(["family", "zeros"]).loc["poisson", "plain"]
    assert plain["message"] == "dropped_rows"
    assert plain["loglik"] == pytest.approx(fit(table[5:], zeros="plain").loglik)


def test_family_ranking_keeps_clusters_outside_the_subpopulation(table):
    survey = table.assign(stratum=table["g"] // 4, weight=2.0 * ((table["g"] % 4 > 0) | (table["g"] > 8)))
    options = {"sampling_weights": "weight", "cluster": "g", "strata": "stratum", "zeros": "plain"}
    ranking = hm.compare_families("y ~ x", survey, family="poisson", **options)
    assert ranking["aic"].item() == pytest.approx(fit(survey, **options).aic, rel=1e-12)


def test_candidate_families_depend_on_response(table):
    def list_candidates(y, **options):
        result = hm.compare_families("y ~ x", table.assign(y=y), **options)
        assert (result["status"] == "ok").all()
        return set(result["family"]), set(result["zeros"])

    amount_families, amounts = {"gamma", "lognormal", "gengamma", "tweedie"}, table["y"] * np.exp(table["x"] / 9)
    assert list_candidates(amounts / 50) == (amount_families | {"beta"}, {"hurdle", "plain"})
    assert list_candidates(amounts + 1.5) == (amount_families, {"plain"})
    assert list_candidates(np.minimum(amounts / 5, 1)) == ({"zoib"}, {"hurdle"})
    assert list_candidates(table["y"] + 1, family="nb2") == ({"nb2"}, {"truncated", "plain"})
    assert list_candidates(table["y"], trials="n", zeros="hurdle") == ({"binomial", "betabinomial"}, {"hurdle"})


def test_one_failure_does_not_stop_the_rest(table, monkeypatch):
    from hurdlemix.api import compare

    def fail_for_nb1(design, **options):
        if design.spec.options.family == "nb1":
            raise np.linalg.LinAlgError("singular")
        return make_fit(design, **options)

    make_fit = compare.make_fit
    monkeypatch.setattr(compare, "make_fit", fail_for_nb1)
    monkeypatch.setenv("HURDLEMIX_THREADS", "1")
    result = hm.compare_families("y ~ x", table, zeros="hurdle")
    assert list(result["status"]) == ["ok"] * 5 + ["failed"]
    assert result.iloc[-1][["family", "message"]].tolist() == ["nb1", "singular"]
