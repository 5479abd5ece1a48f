"""Structured terms and smooths through the public functions that build, copy, store and compare models."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import hurdlemix as hm
from hurdlemix.cli import main
from hurdlemix.parameters import to_parameters, to_values
from hurdlemix.resampling.latent_nesting import Restrictions, match_latent_terms

pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")

LEVELS = [f"s{index:02}" for index in range(25)]
DISTANCES = np.abs(np.subtract.outer(np.arange(25), np.arange(25)))
RELATEDNESS = pd.DataFrame(0.6**DISTANCES, LEVELS, LEVELS)
ADJACENCY = pd.DataFrame(1 * (DISTANCES == 1), LEVELS, LEVELS)
MODELS = {
    "y ~ x + ar1(time | id) + (1 | block)": {"coupling": "independent"},
    "y ~ s(x) + known(id)": {"matrices": {"id": RELATEDNESS}, "coupling": "shared"},
    "y ~ matern(east, north) + car(id)": {"matrices": {"id": ADJACENCY}, "occurrence": "~ x"},
}


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(3)
    codes, time = np.divmod(np.arange(24 * 12), 12)
    x, lags = rng.uniform(-2, 2, len(codes)), np.abs(np.subtract.outer(np.arange(12), np.arange(12)))
    effects = rng.multivariate_normal(np.zeros(12), 0.8**lags, 24).ravel() + np.sin(codes / 2) + np.sin(2 * x)
    y = (rng.logistic(size=len(x)) < 1 + effects) * np.exp(0.7 * effects + rng.normal(0, 0.5, len(x)))
    columns = {"time": time, "block": codes // 3, "east": codes % 6, "north": codes // 6}
    return pd.DataFrame({"y": y, "x": x, "id": np.array(LEVELS)[codes], **columns})


@pytest.fixture(scope="module", params=MODELS)
def fit(request, table):
    return hm.fit(request.param, table, family="lognormal", **MODELS[request.param])


def test_loaded_fit_equals_original(fit, table, tmp_path):
    fit.save(tmp_path / "fit.json")
    new = table.iloc[::40].assign(time=14, east=2.5, id=["s24", *LEVELS[:7]])
    for restored in (
        hm.load(tmp_path / "fit.json"),
        hm.load(tmp_path / "fit.json", table),
        pickle.loads(pickle.dumps(fit)),
    ):
        assert str(restored.summary()) == str(fit.summary())
        pd.testing.assert_frame_equal(restored.predict(new), fit.predict(new), rtol=1e-8)
    hm.load(tmp_path / "fit.json").save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == (tmp_path / "fit.json").read_bytes()


def test_fitted_parameters_reproduce_loglik(fit, table):
    model = hm.Model(data=table, **vars(fit.spec.options))
    assert model.loglik(fit.parameters) == pytest.approx(fit.loglik, abs=1e-3)


def test_update_inherits_matrices(table):
    first = hm.fit("y ~ known(id)", table, family="lognormal", occurrence="~ 1", matrices={"id": RELATEDNESS})
    expected = hm.fit("y ~ x + known(id)", table, family="lognormal", occurrence="~ 1", matrices={"id": RELATEDNESS})
    assert first.update("y ~ x + known(id)").loglik == expected.loglik
    assert first.update("y ~ x").spec.options.matrices is None


def test_fit_many_checkpoint_depends_on_matrix(table, tmp_path):
    options = {"family": "lognormal", "occurrence": "~ 1", "matrices": {"id": RELATEDNESS}}
    table = table.assign(partial=table["y"].where(table.index % 7 > 0))
    fits = hm.fit_many(["y", "partial"], "~ s(x) + known(id)", table, folder=tmp_path, **options)
    expected = [hm.fit(f"{name} ~ s(x) + known(id)", table, **options).loglik for name in ("y", "partial")]
    assert fits.status["loglik"].tolist() == pytest.approx(expected)
    options["matrices"] = {"id": RELATEDNESS**2}
    with pytest.raises(hm.DataError, match="another model"):
        hm.fit_many(["y"], "~ s(x) + known(id)", table, folder=tmp_path, **options)


def test_regressor_takes_matrices(table):
    from sklearn.base import clone

    options = {"family": "lognormal", "occurrence": "~ 1", "matrices": {"id": RELATEDNESS}}
    regressor = clone(hm.HurdleRegressor("~ known(id)", **options)).fit(table[["id"]], table["y"])
    expected = hm.fit("y ~ known(id)", table, **options).predict()["estimate"]
    assert pickle.loads(pickle.dumps(regressor)).predict(table[["id"]]) == pytest.approx(expected)


def test_command_reads_matrix_and_coupling_by_term(table, tmp_path, capsys):
    table.to_csv(tmp_path / "data.csv", index=False)
    RELATEDNESS.to_csv(tmp_path / "matrix.csv")
    formula, coupling = "y ~ known(id, by=x)", {"known(id, by=x)": "independent"}
    arguments = ["fit", str(tmp_path / "data.csv"), formula, "--family", "lognormal", "--json"]
    assert (
        main([*arguments, "--matrix", f"id={tmp_path / 'matrix.csv'}", "--coupling", "known(id, by=x)=independent"])
        == 0
    )
    expected = hm.fit(formula, table, family="lognormal", coupling=coupling, matrices={"id": RELATEDNESS})
    assert json.loads(capsys.readouterr().out)["loglik"] == pytest.approx(expected.loglik)
    assert main([*arguments, "--matrix", "matrix.csv"]) == 2
    assert "COLUMN=FILE" in capsys.readouterr().err


def make_parameters(**process):
    intercept = {"Intercept": 0.0}
    return hm.Parameters(intercept, intercept, {"Intercept": -1.0}, structured={"ar1(time | id)": process})


def test_loglik_and_simulation_match_gaussian_closed_form(table):
    table = table[table["y"] > 0].iloc[:20]
    model = hm.Model("y ~ ar1(time | id)", table, family="lognormal", zeros="plain")
    parameters = replace(make_parameters(sd=0.8, rho=-0.6), occurrence={})
    lags = np.abs(np.subtract.outer(*[table["time"].to_numpy()] * 2))
    covariance = 0.64 * (-0.6) ** lags * np.equal.outer(*[table["id"].to_numpy(object)] * 2) + np.exp(-2) * np.eye(20)
    expected = stats.multivariate_normal(cov=covariance).logpdf(np.log(table["y"])) - np.log(table["y"]).sum()
    assert model.loglik(parameters) == pytest.approx(expected, abs=1e-6)
    assert np.cov(np.log(model.simulate(parameters, 20_000, seed=1))) == pytest.approx(covariance, abs=0.04)


@pytest.mark.parametrize(
    ("coupling", "process", "loadings"),
    [
        ("correlated", {"sd": [1.0, 2.0], "rho": [0.5, 0.7], "correlation": -0.6}, [[1, 0], [-1.2, 1.6]]),
        ("independent", {"sd": [1.0, 2.0], "rho": [0.5, 0.7]}, [[1, 0], [0, 2]]),
        ("shared", {"sd": [1.0, 2.0], "rho": 0.5, "correlation": -1.0}, [[1], [-2]]),
    ],
)
def test_parameters_round_trip_through_loadings(table, coupling, process, loadings):
    spec = hm.Model("y ~ ar1(time | id)", table, family="lognormal", coupling=coupling).design.spec
    values = to_values(spec, make_parameters(**process))
    [term] = values.structured.values()
    assert term.loadings == pytest.approx(np.array(loadings))
    negated = replace(values, structured={"ar1(time | id)": replace(term, loadings=-term.loadings)})
    [actual] = to_parameters(spec, negated).structured.values()
    assert actual == {key: pytest.approx(value) for key, value in process.items()}


@pytest.mark.parametrize(
    ("process", "message"),
    [
        ({"sd": 1}, "No value is given.*'rho'"),
        ({"sd": 1, "rho": 0.5, "range": 2}, "no parameter.*'range'"),
        ({"sd": -1, "rho": 0.5}, "at least 0"),
        ({"sd": 1, "rho": 1}, "between -1 and 1"),
        ({"sd": [1, 2, 3], "rho": 0.5}, "one number or two"),
        ({"sd": 1, "rho": 0.5, "correlation": 0.3}, "0 with independent"),
    ],
)
def test_invalid_parameters_are_refused(table, process, message):
    model = hm.Model("y ~ ar1(time | id)", table, family="lognormal", coupling="independent")
    with pytest.raises(hm.DataError, match=message):
        model.loglik(make_parameters(**process))


@pytest.mark.parametrize(
    ("small", "large", "expected"),
    [
        (("ar1(time)", {}), ("x + ar1( time )", {}), Restrictions()),
        (("ar1(time)", {"coupling": "independent"}), ("ar1(time)", {}), Restrictions()),
        (("ar1(time)", {"occurrence": "~ 1"}), ("ar1(time)", {"coupling": "shared"}), Restrictions()),
        (("ar1(time)", {"coupling": "shared"}), ("ar1(time)", {}), Restrictions(["both"], True)),
        (("ar1(time)", {"occurrence": "~ 1"}), ("ar1(time)", {}), Restrictions(["occurrence"], True)),
        (("1", {}), ("ar1(time)", {}), Restrictions(["count", "occurrence"], True)),
        (("s(x)", {"occurrence": "~ x"}), ("s(x)", {}), Restrictions(["occurrence"], False, True)),
        (("ar1(time)", {"coupling": "shared"}), ("ar1(time)", {"coupling": "independent"}), None),
        (("ar1(time)", {}), ("x + ar1(time | id)", {}), None),
        (("ar1(time)", {}), ("x + ar1(time, by=x)", {}), None),
        (("ar1(time)", {}), ("x + ou(time)", {}), None),
        (("s(x)", {}), ("time + s(x, k=20)", {}), None),
        (("s(x)", {}), ("x + time", {}), None),
    ],
)
def test_nesting_of_latent_terms(table, small, large, expected):
    designs = [
        hm.Model(f"y ~ {terms}", table, family="lognormal", **options).design for terms, options in (small, large)
    ]
    assert match_latent_terms(*designs) == expected


def test_compare_selects_null_distribution(table):
    def compare_terms(small, large, **options):
        fits = [hm.fit(f"y ~ {terms}", table, family="lognormal", occurrence="~ 1") for terms in (small, large)]
        return hm.compare(*fits, **options).iloc[1]

    assert compare_terms("x", "s(x)", corrected=False)["null"] == "at most 0.5 chi2(0) + 0.5 chi2(1)"
    assert compare_terms("x", "x + ar1(time | id)")["null"] == "unknown: pass bootstrap=999"
    assert compare_terms("ar1(time | id)", "x + ar1(time | id)", corrected=False)["null"] == "chi2(1)"
    assert pd.isna(compare_terms("ar1(time | id)", "x + time + east")["against"])


@pytest.fixture(scope="module")
def series_fit(table):
    return hm.fit("y ~ x + ar1(time | id)", table[table["y"] > 0], family="lognormal", zeros="plain")


def test_bootstrap_intervals_resemble_wald_intervals(series_fit):
    wald = series_fit.confint()
    with ThreadPoolExecutor(1) as executor:
        bootstrap = series_fit.confint("bootstrap", n=30, seed=1, executor=executor)
    assert bootstrap["kind"].tolist() == wald["kind"].tolist() == [*["coefficient"] * 3, "sd", "rho"]
    assert bootstrap["std_error"].to_numpy() == pytest.approx(wald["std_error"], rel=0.5)
    assert bootstrap["estimate"].between(bootstrap["conf_low"], bootstrap["conf_high"]).all()


def test_power_simulates_a_pilot_with_a_structured_term(series_fit):
    values = replace(series_fit.parameters, count={"Intercept": 0.0, "x": 1.0})
    with ThreadPoolExecutor(1) as executor:
        result = hm.power(series_fit, values, 4, seed=1, executor=executor)
    assert result[["power", "failed"]].iloc[-1].tolist() == [1, 0]


def test_unsupported_methods_are_refused(series_fit, table):
    for method in ("profile", "sandwich"):
        with pytest.raises(ValueError, match="does not support structured terms"):
            series_fit.confint(method)
    with pytest.raises(ValueError, match="not supported with structured terms"):
        hm.power(series_fit, groups=50)
    with pytest.raises(ValueError, match="effects= is not supported with structured terms"):
        hm.Model("y ~ ar1(time) + (1 | id)", table, family="gamma").loglik(series_fit.parameters, effects={})
    with pytest.raises(ValueError, match=r"does not support s\(\)"):
        hm.power(hm.Model("~ s(x)", table), series_fit.parameters)


def test_car_rho_at_bound_is_not_negative_by_rounding(table):
    data = table.assign(y=table["y"] * np.exp(2 * (table["id"].factorize()[0] % 2)))
    fit = hm.fit("y ~ car(id)", data, family="gamma", occurrence="~ 1", matrices={"id": ADJACENCY})
    theta = fit.estimate.theta.copy()
    assert theta[-1] == pytest.approx(0, abs=1e-9)
    theta[-1] = -1e-18
    rounded = type(fit)(fit.spec, replace(fit.estimate, theta=theta), fit.design, fit.nobs)
    assert rounded.variance_components()["estimate"].iloc[-1] == 0
    assert to_values(fit.spec, rounded.parameters).structured["car(id)"].parameters.item() == 0
