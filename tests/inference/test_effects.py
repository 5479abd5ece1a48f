import numpy as np
import pandas as pd
import pytest
from scipy import stats

from hurdlemix.inference import marginal_effects, marginal_means, predict

ROWS = pd.DataFrame({"x": [-1.0, 0.3, 1.2], "arm": ["a", "c", "b"]})


def average_prediction(fit, rows, kind):
    return predict(fit, rows, kind, "population").estimate.mean()


def test_effects_are_changes_in_the_average_prediction(fit):
    levels = marginal_effects(fit, "arm", data=ROWS).set_index(["contrast", "kind"]).estimate
    ratios = marginal_effects(fit, "arm", scale="ratio", data=ROWS).set_index(["contrast", "kind"]).estimate
    slopes = marginal_effects(fit, "x", data=ROWS).set_index("kind").estimate
    for kind in ("mean", "occurrence", "positive_mean"):
        a, c = (average_prediction(fit, ROWS.assign(arm=arm), kind) for arm in "ac")
        assert levels["c - a", kind] == pytest.approx(c - a, rel=1e-9)
        assert ratios["c / a", kind] == pytest.approx(c / a, rel=1e-9)
        below, above = (average_prediction(fit, ROWS.assign(x=ROWS.x + h), kind) for h in (-1e-3, 1e-3))
        assert slopes[kind] == pytest.approx((above - below) / 2e-3, rel=1e-4)


def test_split_matches_monte_carlo(fit, kit):
    table = marginal_effects(fit, "x", values=[-1, 1], data=ROWS.iloc[[2]]).set_index("kind").estimate
    if fit.spec.distribution.mean_factors is None:
        assert "mean_via_count" not in table
        return
    added = kit.make_effect_draws(fit, 1 << 16)
    (q0, m0), (q1, m1) = (
        [kit.compute_kinds(fit, x, "b", added(x))[kind] for kind in fit.spec.distribution.mean_factors] for x in (-1, 1)
    )
    assert table["mean_via_occurrence"] == pytest.approx(np.mean((q1 - q0) * (m0 + m1) / 2), rel=3e-3)
    assert table["mean_via_count"] == pytest.approx(np.mean((m1 - m0) * (q0 + q1) / 2), rel=3e-3)
    assert table["mean_via_occurrence"] + table["mean_via_count"] == pytest.approx(table["mean"], rel=1e-12)


@pytest.mark.parametrize("name", ["independent", "slopes", "classes", "inflated"])
@pytest.mark.parametrize(("variable", "scale"), [("arm", "difference"), ("x", "difference"), ("x", "ratio")])
def test_standard_errors_match_differences(kit, name, variable, scale):
    fit = kit.named_fit(name)
    expected = kit.compute_delta_error(
        fit, lambda fit: marginal_effects(fit, variable, scale=scale, data=ROWS).estimate
    )
    np.testing.assert_allclose(marginal_effects(fit, variable, scale=scale, data=ROWS).std_error, expected, rtol=1e-3)


def test_by_accepts_column_outside_model(kit, data):
    fit = kit.named_fit("independent")
    table = marginal_effects(fit, "x", by=["arm", "item"])
    cell = table[(table.arm == "b") & (table["item"] == 2)].drop(columns=["arm", "item"]).reset_index(drop=True)
    alone = marginal_effects(fit, "x", data=data[(data.arm == "b") & (data["item"] == 2)])
    pd.testing.assert_frame_equal(cell, alone, rtol=1e-5)


@pytest.mark.parametrize("scale", ["difference", "ratio"])
def test_pairwise_compares_effect_between_subsets(kit, data, scale):
    fit = kit.quiet_fit("y ~ x * arm + (1 | g)", data, coupling="independent")

    def compare_subsets(fit):
        return marginal_effects(fit, "x", "arm", scale, pairwise=True, data=ROWS)

    cells, table = marginal_effects(fit, "x", "arm", scale, data=ROWS), compare_subsets(fit)
    b, c = (cells.estimate[cells.arm == arm].to_numpy() for arm in "bc")
    name, expected = ("c / b", c / b) if scale == "ratio" else ("c - b", c - b)
    np.testing.assert_allclose(table.estimate[table.between == name], expected)
    np.testing.assert_allclose(
        table.std_error, kit.compute_delta_error(fit, lambda fit: compare_subsets(fit).estimate), rtol=1e-3
    )


def test_level_batches_share_reference(kit, data):
    fit = kit.quiet_fit("y ~ x + C(item)", data)
    means = marginal_means(fit, "item").estimate.to_numpy()
    for scale, expected in (("difference", means[1:] - means[0]), ("ratio", means[1:] / means[0])):
        np.testing.assert_allclose(
            marginal_effects(fit, "item", scale=scale).query("kind == 'mean'").estimate, expected
        )


def test_weights_equal_repeated_rows(kit, data):
    weighted = data.assign(w=1 + (data.x > 0) * 2)
    fits = [
        kit.quiet_fit("y ~ x + arm + (1 | g)", weighted, weights="w"),
        kit.quiet_fit("y ~ x + arm + (1 | g)", weighted.loc[weighted.index.repeat(weighted.w)]),
    ]
    for method in (lambda fit: marginal_effects(fit, "arm"), lambda fit: marginal_means(fit, "x")):
        tables = [method(fit).eval("width = conf_high - conf_low")[["estimate", "std_error", "width"]] for fit in fits]
        pd.testing.assert_frame_equal(*tables, rtol=1e-3)


def test_slope_follows_transformations(kit, data):
    table = data.assign(dose=np.round(np.exp(3 * data.x + 2)), year=2000 + data["item"])
    fit = kit.quiet_fit("y ~ log(dose + 1) + year + I(year**2)", table, zeros="plain")
    _, by_dose, by_year, by_square = fit.estimate.values.coefficients["count"]
    mean = predict(fit).estimate
    dose, year = (marginal_effects(fit, name).estimate[0] for name in ("dose", "year"))
    assert dose == pytest.approx(np.mean(mean * by_dose / (table.dose + 1)), rel=1e-5)
    assert year == pytest.approx(np.mean(mean * (by_year + 2 * by_square * table.year)), rel=1e-3)
    assert np.isfinite(marginal_effects(kit.quiet_fit("y ~ bs(x, df=5)", data), "x").std_error).all()


@pytest.mark.parametrize("term", ["I(item > 3)", "I(item > 3.5)", "sqrt(item)"])
def test_slope_is_refused_at_discontinuity(kit, data, term):
    fit = kit.quiet_fit(f"y ~ {term}", data)
    with pytest.raises(ValueError, match=r"values=\[a, b\]"):
        marginal_effects(fit, "item")
    assert np.isfinite(marginal_effects(fit, "item", values=[0, 7]).std_error).all()


def test_numeric_and_boolean_factors_give_contrasts(kit, data):
    fit = kit.quiet_fit("y ~ C(k) + high", data.assign(k=data["item"] % 3, high=data.x > 0))
    assert marginal_effects(fit, "k").contrast.unique().tolist() == ["1 - 0", "2 - 0"]
    assert marginal_effects(fit, "high").contrast.unique().tolist() == ["True - False"]


def test_pairwise_means_match_effects_and_are_adjusted(kit, data):
    fit = kit.quiet_fit("y ~ x + arm + (1 | g)", data.assign(y=data.y * (1 + (data.arm == "b"))))
    means = marginal_means(fit, "arm", at={"x": [0.5]})
    rows = predict(fit, means[["arm", "x"]], scope="population")
    pd.testing.assert_frame_equal(means[rows.columns], rows, rtol=1e-7)

    plain, tukey, holm, bonferroni = (
        marginal_means(fit, "arm", pairwise=True, adjust=adjust) for adjust in ("none", "tukey", "holm", "bonferroni")
    )
    assert plain.contrast.tolist() == ["b - a", "c - a", "c - b"]
    effects = marginal_effects(fit, "arm").query("kind == 'mean'").reset_index(drop=True)
    pd.testing.assert_frame_equal(plain.iloc[:2], effects, rtol=1e-7)
    np.testing.assert_allclose(bonferroni.p_value, np.minimum(3 * plain.p_value, 1))
    assert holm.p_value.min() == pytest.approx(3 * plain.p_value.min())
    assert ((plain.conf_high < tukey.conf_high) & (tukey.conf_high < bonferroni.conf_high)).all()
    assert marginal_means(fit).estimate.item() == pytest.approx(average_prediction(fit, data, "mean"))


def test_tukey_without_groups_is_the_studentised_range(kit):
    table = marginal_means(
        kit.quiet_fit("y ~ x + arm", kit.simulate_data(), family="poisson"), "arm", pairwise=True, corrected=False
    )
    expected = stats.studentized_range.sf(table.statistic.abs() * 2**0.5, 3, np.inf)
    np.testing.assert_allclose(table.p_value, expected, rtol=1e-3)
    critical = stats.studentized_range.ppf(0.95, 3, np.inf) / 2**0.5
    np.testing.assert_allclose((table.conf_high - table.estimate) / table.std_error, critical, rtol=1e-4)


def test_invalid_argument_is_named(kit):
    fit = kit.named_fit("fixed")
    with pytest.raises(ValueError, match="Did you mean 'arm'"):
        marginal_effects(fit, "arms")
    with pytest.raises(ValueError, match="Unknown level of 'arm'"):
        marginal_means(fit, at={"arm": ["z"]})
    with pytest.raises(ValueError, match="finite numbers"):
        marginal_means(fit, at={"x": ["low"]})
    with pytest.raises(ValueError, match="over the limit"):
        marginal_means(fit, at={"x": np.arange(2000)})
