import numpy as np
import pandas as pd
import pytest
from scipy import stats

import hurdlemix as hm
from hurdlemix.inference import Fitted, compute_log_predictive, marginal_effects, pmf, predict, simulate
from hurdlemix.inference.sampling import EffectSampler

NEW = pd.DataFrame({"x": [-1.0, 0.8], "arm": ["a", "b"]})
DRAWS = 1 << 15


def list_kinds(fit):
    return ["mean", "occurrence", "positive_mean", "parent_mean", *["at_risk"] * (fit.spec.options.zeros == "inflated")]


def average_kind(given, kind):
    return np.mean(given["mean"]) / np.mean(given["occurrence"]) if kind == "positive_mean" else np.mean(given[kind])


def sample_posterior_effects(fit, index):
    """Return draws of what one fitted row's groups add to its predictors."""
    added, rows = {"count": np.zeros(DRAWS), "occurrence": np.zeros(DRAWS)}, fit.design.rows
    for name, draws in EffectSampler(fit).sample(np.random.default_rng(1), DRAWS).items():
        terms = draws[:, rows.codes[name][index]] * rows.random[name][index]
        for effect, term in zip(fit.spec.factors[name].effects, terms.T, strict=True):
            added[effect.part] += term
    return added


def test_population_matches_monte_carlo(fit, kit):
    added = kit.make_effect_draws(fit, DRAWS)
    given = [kit.compute_kinds(fit, x, arm, added(x)) for x, arm in NEW.to_numpy()]
    for kind in list_kinds(fit):
        expected = [average_kind(row, kind) for row in given]
        np.testing.assert_allclose(predict(fit, NEW, kind, "population").estimate, expected, rtol=2e-3)


def test_group_mode_and_typical_match_their_definitions(fit, kit, data):
    index = 100
    row, rows = data.iloc[[index]], fit.design.rows
    modes = {"count": np.zeros(1), "occurrence": np.zeros(1)}
    typical = {part: zero.copy() for part, zero in modes.items()}
    for name, factor in fit.spec.factors.items():
        products = fit.posterior.mode[name][rows.codes[name][index]] * rows.random[name][index]
        for effect, value in zip(factor.effects, products, strict=True):
            modes[effect.part] += value
    scopes = {
        "group": (sample_posterior_effects(fit, index), 0.015),
        "mode": (modes, 1e-10),
        "typical": (typical, 1e-10),
    }
    for scope, (added, tolerance) in scopes.items():
        given = kit.compute_kinds(fit, row.x.item(), row.arm.item(), added)
        for kind in list_kinds(fit):
            assert predict(fit, row, kind, scope).estimate.item() == pytest.approx(
                average_kind(given, kind), rel=tolerance
            )


def test_standard_errors_carry_every_parameter(fit, kit):
    def predict_means(fit):
        return pd.concat([predict(fit, NEW, kind, "population") for kind in ("mean", "positive_mean")])

    np.testing.assert_allclose(
        predict_means(fit).std_error, kit.compute_delta_error(fit, lambda fit: predict_means(fit).estimate), rtol=1e-4
    )


@pytest.mark.parametrize("name", ["correlated", "classes"])
def test_group_standard_error_adds_the_groups_own_uncertainty(name, kit, data):
    fit, row = kit.named_fit(name), data.iloc[[100]]
    given = kit.compute_kinds(fit, row.x.item(), row.arm.item(), sample_posterior_effects(fit, 100))
    from_parameters = kit.compute_delta_error(fit, lambda fit: predict(fit, row).estimate)
    expected = np.sqrt(from_parameters**2 + np.var(given["mean"]))
    np.testing.assert_allclose(predict(fit, row).std_error, expected, rtol=0.02)


@pytest.mark.parametrize("scope", ["group", "population", "mode", "typical"])
def test_kinds_multiply_and_intervals_stay_in_range(fit, scope, data):
    rows = data.iloc[::25].assign(x=lambda table: 4 * table.x)
    mean, occurrence, positive = (predict(fit, rows, kind, scope) for kind in ("mean", "occurrence", "positive_mean"))
    np.testing.assert_allclose(mean.estimate, occurrence.estimate * positive.estimate, rtol=1e-9)
    for table, low, high in ((mean, 0, np.inf), (occurrence, 0, 1), (positive, 1, np.inf)):
        assert ((low <= table.conf_low) & (table.conf_low <= table.estimate)).all()
        assert ((table.estimate <= table.conf_high) & (table.conf_high <= high) & (table.std_error > 0)).all()


def test_unseen_group_has_population_mean_and_wider_interval(fit):
    group = predict(fit, NEW.assign(g=-5, top=-5, item=-5))
    population = predict(fit, NEW, scope="population")
    np.testing.assert_allclose(group.estimate, population.estimate, rtol=1e-12)
    assert (group.std_error >= population.std_error * (1.5 if fit.spec.factors else 1)).all()


def test_prediction_is_independent_of_other_rows(fit, data):
    pd.testing.assert_frame_equal(predict(fit, data.iloc[[77]]), predict(fit).iloc[[77]], rtol=1e-7)


def test_pmf_and_prediction_intervals_match_monte_carlo(fit, kit):
    given = kit.compute_kinds(fit, 0.8, "b", kit.make_effect_draws(fit, DRAWS)(0.8))
    positives = [np.mean(given["occurrence"] * given["parent"].pmf(y) / given["nonzero"]) for y in (1, 2, 9)]
    probability = np.mean(given["occurrence"])
    actual = pmf(fit, [0, 1, 2, 9, -1, 1.5], NEW, "population")[1]
    np.testing.assert_allclose(actual, [1 - probability, *positives, 0, 0], rtol=2e-3)
    row_values = compute_log_predictive(fit, np.array([0, 1, 2, 9, np.nan, 1e5]), NEW.iloc[[1] * 6], "population")
    np.testing.assert_allclose(row_values[:5], [*np.log(actual[:4]), np.nan], rtol=1e-6)
    assert -np.inf < row_values[5] < -30
    given_positive = pmf(fit, [0, 1, 2, 9], NEW, "population", positive=True)[1]
    np.testing.assert_allclose(given_positive, [0, *actual[1:4] / (1 - actual[0])], rtol=1e-6)
    for kind, positive in (("mean", False), ("positive_mean", True)):
        cdf = pmf(fit, range(60), NEW, "population", positive)[1].cumsum()
        table = predict(fit, NEW, kind, "population", level=0.8, interval="prediction", corrected=False)
        assert table.loc[1, ["pred_low", "pred_high"]].tolist() == np.searchsorted(cdf, [0.1, 0.9]).tolist()


@pytest.mark.parametrize("scope", ["group", "population", "mode", "typical"])
def test_draws_have_the_predicted_mean_and_zeros(fit, scope, data):
    rows = data.iloc[[0, 1, 100, 300]]
    draws = simulate(fit, 20_000, scope, data=rows, seed=1)
    assert draws.shape == (4, 20_000)
    for kind, values in (("mean", draws), ("occurrence", draws > 0)):
        error = values.mean(axis=1) - predict(fit, rows, kind, scope).estimate
        assert np.all(np.abs(error) < 4.5 * values.std(axis=1) / 20_000**0.5)


def test_rows_of_one_new_group_share_its_effects(kit):
    rows = pd.DataFrame({"x": 0.0, "arm": "a", "g": [900, 900, 901]})
    fit = kit.named_fit("correlated")
    draws = simulate(fit, 5000, data=rows, seed=2)
    correlation = stats.spearmanr(draws.T).statistic
    assert correlation[0, 1] > 0.2
    assert abs(correlation[0, 2]) < 0.05
    np.testing.assert_array_equal(draws, simulate(fit, 5000, data=rows, seed=2))


def test_results_align_with_input_rows(kit, data):
    table = data.set_axis(data.index[::-1] % 100).assign(days=1.0)
    table.iloc[3, table.columns.get_loc("x")] = np.nan
    table.iloc[[5, 7], table.columns.get_loc("y")] = np.nan
    table.iloc[7, table.columns.get_loc("arm")] = "never fitted"
    fit = kit.quiet_fit("y ~ x + arm + (1 | g)", table)
    actual = predict(fit, interval="prediction")
    assert actual.index.equals(table.index)
    for result in (actual.to_numpy(), pmf(fit, [0, 1]), simulate(fit, 2, seed=0)):
        assert np.flatnonzero(np.isnan(result).any(axis=1)).tolist() == [3, 7]
        assert np.isnan(result[[3, 7]]).all()
    assert predict(fit, data.iloc[:0]).shape == (0, 4)

    table.iloc[5, table.columns.get_loc("days")] = 0
    with_offset = predict(kit.quiet_fit("y ~ x + arm + offset(log(days))", table, occurrence="~ x"))
    assert np.flatnonzero(with_offset.estimate.isna()).tolist() == [3, 5, 7]


def test_fit_without_data_predicts_new_rows(kit, data):
    fit = kit.named_fit("nested")
    loaded = Fitted(
        fit.spec, fit.estimate, None, fit.nobs, fit.posterior, fit.correction, None, {}, {}, fit.posterior_grids
    )
    pd.testing.assert_frame_equal(predict(loaded, data), predict(fit))
    pd.testing.assert_frame_equal(marginal_effects(loaded, "x", data=data), marginal_effects(fit, "x"))
    for method in (predict, simulate, lambda fit: marginal_effects(fit, "x")):
        with pytest.raises(hm.DataError, match=r"hm.load\(path, data\)"):
            method(loaded)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": "means"}, "Did you mean 'mean'"),
        ({"kind": "at_risk"}, "inflated"),
        ({"scope": "populaton"}, "Did you mean 'population'"),
        ({"level": 95}, "between 0 and 1"),
        ({"kind": "occurrence", "interval": "prediction"}, "new response"),
    ],
)
def test_invalid_argument_is_named(kit, arguments, message):
    with pytest.raises(ValueError, match=message):
        predict(kit.named_fit("fixed"), **arguments)
