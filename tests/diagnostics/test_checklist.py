import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import hurdlemix as hm
from hurdlemix.diagnostics.checks.dependence import check_clusters, check_serial
from hurdlemix.diagnostics.checks.trends import check_trends
from hurdlemix.diagnostics.score_tests import ScoreTestContext

FORMULA = "y ~ x + z + arm + (1 | g)"


def select_check(checks, **criteria):
    (result,) = (each for each in checks.table.itertuples() if criteria.items() <= each._asdict().items())
    return result


@pytest.mark.parametrize("case_index", range(14))
def test_check_flags_misspecification_with_advice(study, case_index):
    case = study.MISSPECIFIED_MODELS[case_index]
    tables = (study.run_case(case, [7, case_index, repeat]) for repeat in range(4))
    table = next(
        (table for table in tables if any(study.is_expected_flag(case, flag) for flag in study.list_flags(table))), None
    )
    assert table is not None
    assert table.loc[table["flagged"], "message"].str.contains("Try ").all()


def test_check_controls_false_alarm_rate(study):
    case = study.Case("small", study.DataProcess(40, 6))
    tables = [study.run_case(case, [8, repeat]) for repeat in range(40)]
    assert sum(table["flagged"].any() for table in tables) <= 4
    # The trend tests are not conservative: their p-values are uniform.
    trends = pd.concat(tables).query("check == 'trend' and part != 'dispersion'")
    assert stats.kstest(trends["p_value"], "uniform").pvalue > 0.01


@pytest.mark.parametrize("term", ["x", "arm"])
@pytest.mark.parametrize("shape", [(150, 8), (30, 60)])
def test_trend_statistic_approximates_likelihood_ratio(study, fit_quietly, term, shape):
    data = study.simulate_data(study.DataProcess(*shape, sd=(0.3, 1)), np.random.default_rng(9))
    data["x"] = pd.cut(data["x"] + np.random.default_rng(1).normal(0, 2, len(data)), [-99, -1, 1, 99]).astype(str)
    other_term = "arm" if term == "x" else "x"
    small = fit_quietly(f"y ~ {other_term} + z + (1 | g)", data, occurrence="~ x + z + arm + (1 | g)")
    ratio = 2 * (fit_quietly(FORMULA, data).loglik - small.loglik)
    result = select_check(small.check(), check="trend", part="count", variable=term)
    assert result.df == data[term].nunique() - 1
    assert result.statistic == pytest.approx(ratio, rel=0.25, abs=0.3)


def test_message_states_direction_of_misfit(study, fit_quietly):
    rng = np.random.default_rng(10)
    data = study.simulate_data(study.DataProcess(correlation=-0.8), rng)
    assert (
        "have lower count"
        in select_check(fit_quietly(FORMULA, data, coupling="independent").check(), check="correlation").message
    )
    assert "vary more" in select_check(fit_quietly(FORMULA, data, family="poisson").check(), check="dispersion").message

    narrow = data.assign(y=(data["y"] > 0) * rng.integers(2, 5, len(data)))
    for family in ("poisson", "nb2", "genpois"):
        result = select_check(fit_quietly("y ~ x", narrow, family=family).check(), check="dispersion")
        assert "vary less" in result.message and "compois" in result.message

    mean = np.exp(1.5 + data["x"])
    for family, size, message in (("nb1", 2, "faster"), ("nb2", mean / 3, "more slowly")):
        counts = data.assign(y=rng.negative_binomial(size, size / (size + mean)))
        assert message in select_check(fit_quietly("y ~ x", counts, family=family).check(), check="dispersion").message

    skewed = data.assign(y=rng.poisson(np.exp(rng.exponential(1, 200)[data["g"]] + 1)))
    result = select_check(
        fit_quietly("y ~ 1 + (1 | g)", skewed, family="poisson", zeros="plain").check(), check="normality"
    )
    assert "skewed to the right" in result.message


def test_outlier_message_names_index_label(study, fit_quietly):
    data = study.simulate_data(study.DataProcess(60), np.random.default_rng(11)).rename(index="r{}".format)
    data.loc["r3", "x"], data.loc["r77", "y"] = np.nan, 2000
    assert "2000 in row r77" in select_check(fit_quietly("y ~ x", data).check(), check="outlier").message


def test_advice_suggests_missing_random_intercept(study, fit_quietly):
    data = study.simulate_data(study.DataProcess(60), np.random.default_rng(12))
    checks = fit_quietly(FORMULA, data, occurrence="~ x + z + arm").check()
    for name in ("clustering", "zeros_by_group"):
        assert "Try adding (1 | g) to occurrence=." in select_check(checks, check=name).message


def test_advice_suggests_estimating_offset_slope(study, fit_quietly):
    data = study.simulate_data(study.DataProcess(60), np.random.default_rng(12)).assign(days=lambda d: d["t"] + 1)
    checks = fit_quietly(f"{FORMULA} + offset(log(days))", data).check()
    assert (
        "Try adding log(days) to the formula"
        in select_check(checks, check="trend", part="count", variable="days").message
    )


def test_weighted_diagnostics_equal_expanded_table(study, fit_quietly):
    data = study.simulate_data(study.DataProcess(30), np.random.default_rng(13)).assign(w=np.arange(300) % 3)
    weighted, expanded = (
        fit_quietly(FORMULA, data, weights="w"),
        fit_quietly(FORMULA, data.loc[data.index.repeat(data["w"])]),
    )
    first, second = (fit.check(time="t", cluster="rater").table for fit in (weighted, expanded))
    assert first["statistic"].to_numpy() == pytest.approx(second["statistic"].to_numpy(), abs=0.02)
    pd.testing.assert_frame_equal(weighted.frequencies(by="rater"), expanded.frequencies(by="rater"), rtol=1e-3)
    with pytest.raises(hm.DataError, match="past its limit"):
        fit_quietly("y ~ x", data.assign(w=10**6), weights="w").check()


def test_serial_check_accepts_unsorted_dates_with_gaps(study, fit_quietly):
    data = study.simulate_data(study.DataProcess(serial_sd=(0.9, 2)), np.random.default_rng(14)).sample(
        frac=1, random_state=1
    )
    data["day"] = (pd.Timestamp("2020-01-01") + pd.to_timedelta(data["t"] ** 2, "D")).mask(data["rater"] == 0)
    data["noise"] = np.random.default_rng(15).random(len(data))
    fit = fit_quietly(FORMULA, data)
    assert select_check(fit.check(time="day"), check="serial", part="occurrence").flagged
    assert not select_check(fit.check(time="noise"), check="serial", part="occurrence").flagged


def test_serial_check_is_invariant_to_time_dtype(fit_quietly):
    data = hm.datasets.salamanders().query("spp == 'GP'")
    days = pd.to_timedelta(data["sample"], "D")
    dates = pd.Timestamp("2020-01-28") + days
    times = {"arrow": data["sample"].astype("int64[pyarrow]"), "text": dates.astype(str), "duration": days}
    times["categorical"] = dates.astype("category")  # as the design holds the time of a structured term
    fit = fit_quietly("count ~ 1 + (1 | site)", data.assign(**times), family="poisson", zeros="plain")
    expected = fit.check(time="sample").table["p_value"]
    for name in times:
        pd.testing.assert_series_equal(fit.check(time=name).table["p_value"], expected)


def test_trend_check_omits_constant_shape(fit_quietly):
    table = fit_quietly("count ~ DOY", hm.datasets.salamanders()[:150], family="tweedie").check().table
    assert set(table.query("check == 'trend'")["part"]) == {"count", "dispersion"}


def test_check_is_reproducible_escaped_and_holm_adjusted(fit_quietly):
    data = hm.datasets.salamanders().rename(columns={"site": "<b>site</b>"})
    fit = fit_quietly("count ~ mined", data, family="poisson")
    checks = fit.check(cluster="<b>site</b>")
    pd.testing.assert_frame_equal(checks.table, fit.check(cluster=["<b>site</b>"]).table)
    p = np.sort(checks.table["p_value"])
    assert checks.table["flagged"].sum() == np.argmax(p > 0.05 / np.arange(len(p), 0, -1))
    assert "(1 | `<b>site</b>`)" in " ".join(str(checks).split())
    assert "<b>site" not in checks._repr_html_()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"time": "sampel"}, "Did you mean 'sample'"),
        ({"time": "spp"}, "no order"),
        ({"time": "same"}, "under two distinct"),
        ({"time": "twice"}, "three values"),
        ({"cluster": "id"}, "differs in every row"),
        ({"time": ["sample"]}, "name of one column"),
        ({"alpha": 5}, "between 0 and 1"),
    ],
)
def test_check_rejects_invalid_arguments(fit_quietly, arguments, message):
    fit = fit_quietly(
        "count ~ mined", hm.datasets.salamanders().assign(same=1, twice=np.arange(644) % 2, id=range(644))
    )
    with pytest.raises(ValueError, match=message):
        fit.check(**arguments)


@pytest.mark.parametrize("formula", ["y ~ 1", "y ~ (1 | g)"])
@pytest.mark.parametrize(("zero_count", "is_flagged"), [(0, False), (1, False), (8, True)])
def test_zeros_absent_from_simulations_are_judged_by_their_number(fit_quietly, formula, zero_count, is_flagged):
    y = np.random.default_rng(0).poisson(20, 400) * (np.arange(400) >= zero_count)
    table = fit_quietly(formula, {"y": y, "g": np.arange(400) % 20}, family="poisson", zeros="plain").check().table
    zeros = table[table["check"] == "zeros"]
    assert list(zeros["flagged"]) == [is_flagged] * (1 + ("g" in formula))
    assert (zeros["p_value"] < 0.2).all() == (zero_count > 0)


def test_zeros_statistic_approximates_closed_form_score_test(fit_quietly):
    rng = np.random.default_rng(1)
    y = rng.poisson(2, 5000) * (rng.random(5000) < 0.97)
    p = np.exp(-y.mean())
    expected = (np.sum(y == 0) - 5000 * p) / np.sqrt(5000 * p * (1 - p - y.mean() * p))  # van den Broek (1995)
    checks = fit_quietly("y ~ 1", {"y": y}, family="poisson", zeros="plain").check()
    assert select_check(checks, check="zeros").statistic == pytest.approx(expected, rel=0.06)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_mean_statistic_approximates_closed_form_in_any_unit(fit_quietly, unit):
    y = np.random.default_rng(2).gamma(3, 1, 20_000)
    variance = np.log(y).var()
    mean = np.exp(np.log(y).mean() + variance / 2)
    # The mean's variance, less its projection on the scores of the lognormal's two parameters.
    expected = (y.mean() / mean - 1) * np.sqrt(len(y) / (special.expm1(variance) - variance - variance**2 / 2))
    result = select_check(
        fit_quietly("y ~ 1", {"y": y * unit}, family="lognormal", zeros="plain").check(), check="mean"
    )
    assert result.statistic == pytest.approx(expected, rel=0.1)
    assert result.flagged and "family='gamma'" in result.message


def test_mean_check_flags_population_mean_but_not_group_mean(fit_quietly):
    rng, g = np.random.default_rng(0), np.arange(600) // 12
    y = rng.negative_binomial(3, 3 / (3 + np.where(g % 5 < 3, 1.5, 3000))) * (rng.random(600) < 0.8)
    checks = fit_quietly("y ~ (1 | g)", {"y": y, "g": g}, occurrence="~ 1").check()
    result = select_check(checks, check="mean", scope="population")
    assert result.flagged and f"observed mean is {y.mean():,.5g}" in result.message and "classes=2" in result.message
    assert not select_check(checks, check="mean", scope="group").flagged


@pytest.mark.parametrize(
    ("terms", "criteria", "present", "absent"),
    [
        ("bs(t, df=5)", {"check": "trend", "variable": "t"}, "bs(t, df=7)", "poly"),
        ("bs(t, df=5)", {"check": "serial"}, "bs(t, df=7)", "df=5"),
        ("t:arm", {"check": "trend", "variable": "t"}, "bs(t, df=4)", "adding t"),
        ("t + (1 + t | g)", {"check": "serial"}, "earlier response", "random slope"),
        ("t + (1 | g)", {"check": "serial"}, "random slope of t by g", "bs("),
        ("t + (1 | g)", {"check": "clustering"}, "random slope", "(1 |"),
        ("t + (0 + t | g)", {"check": "clustering"}, "adding (1 | g)", "random slope"),
        ("t + C(g)", {"check": "clustering"}, "fixed effect of g", "(1 |"),
    ],
)
def test_advice_omits_terms_that_model_has(fit_quietly, terms, criteria, present, absent):
    rng, (g, t) = np.random.default_rng(3), np.divmod(np.arange(120), 12)
    data = pd.DataFrame({"y": 1 + rng.poisson(np.exp(1 + g / 5)), "g": g, "alias": -g, "t": t, "arm": g % 2 == 0})
    fit = fit_quietly(f"y ~ {terms}", data, family="poisson", zeros="truncated")
    context = ScoreTestContext(fit, fit.design, rng)
    results = [*check_trends(context), *check_serial(context, "t", t), *check_clusters(context, {"alias": 9 - g})]
    (advice,) = {result.advice for result in results if criteria.items() <= vars(result).items()}
    assert present in advice and absent not in advice
