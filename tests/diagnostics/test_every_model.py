"""Frequencies, residuals and checks on every family, kind of zeros and structure, and on degenerate fits."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import hurdlemix as hm
from hurdlemix.distributions import FAMILIES

rng = np.random.default_rng(0)
ROWS = pd.DataFrame({"g": np.arange(480) // 8, "x": rng.normal(size=480), "t": np.arange(480) % 8, "n": 12})
ROWS = ROWS.assign(top=ROWS["g"] // 5, item=rng.integers(12, size=480), arm=np.array(list("abc"))[ROWS["g"] % 3])
MODELS = [
    (name, zeros)
    for name, family in FAMILIES.items()
    for zeros in ("hurdle", "inflated", "plain", "truncated")
    if family.has_zero_mass or zeros in ("hurdle", "plain")
]
SHAPES = {"tweedie": {"power": 1.4}, "gengamma": {"Q": 0.4}, "zoib": {"Intercept": -1.0}}


def assert_diagnostics_are_valid(fit, is_true_model=True):
    checks, residuals = fit.check(time="t", cluster="item"), fit.residuals()
    assert np.isfinite(checks.table["statistic"]).all() and checks.table["p_value"].between(0, 1).all()
    estimable = np.isfinite(fit.predict()["estimate"])
    assert np.isfinite(residuals["quantile"]).all() and np.isfinite(residuals["pearson"][estimable]).all()
    for scope in ("group", "population"):
        table = fit.frequencies(scope, n=10)
        unknown = fit.predict(kind="occurrence", scope=scope)["estimate"][~estimable].sum()
        assert table["observed"].sum() == fit.nobs == pytest.approx(table["expected"].sum() + unknown)
    if is_true_model:
        assert checks.table["p_adjusted"].min() > 0.002
        assert stats.kstest(residuals["quantile"], "norm").pvalue > 0.001


@pytest.mark.parametrize(
    ("family", "zeros", "link"),
    [(*model, "logit") for model in MODELS] + [(name, "hurdle", "poisson") for name in ("gamma", "lognormal")],
)
def test_diagnostics_accept_data_from_fitted_family(fit_quietly, family, zeros, link):
    options = {"family": family, "zeros": zeros, "link": link, "trials": "n" if FAMILIES[family].needs_trials else None}
    has_occurrence_part = zeros in ("hurdle", "inflated")
    values = hm.Parameters(
        count={"Intercept": 0.8 * (FAMILIES[family].mean_link == "log"), "x": 0.3},
        occurrence={"Intercept": 0.5, "x": 0.5} if has_occurrence_part else {},
        dispersion={"Intercept": 1.5 if "beta" in family else 0.4} if FAMILIES[family].has_dispersion else {},
        shape=SHAPES.get(family, {}),
        covariance={"g": [[0.2, 0.1], [0.1, 0.8]] if has_occurrence_part else [[0.2]]},
    )
    y = hm.Model("y ~ x + (1 | g)", ROWS, **options).simulate(values, n=1, seed=1)[:, 0]
    assert_diagnostics_are_valid(fit_quietly("y ~ x + (1 | g)", ROWS.assign(y=y), **options))


@pytest.fixture(scope="module")
def counts():
    rng = np.random.default_rng(2)
    effect = rng.normal(size=60)[ROWS["g"]]
    mean = np.exp(1 + 0.3 * ROWS["x"] + 0.3 * effect)
    size = stats.poisson.ppf(rng.uniform(np.exp(-mean), 1), mean)
    return ROWS.assign(y=size * (rng.logistic(size=480) < 0.7 * effect))


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + (1 | g)", {"coupling": "shared", "link": "cauchit"}),
        ("y ~ x + (1 | g)", {"classes": 3}),
        ("y ~ x + (1 | g)", {"integration": "laplace", "link": "cloglog"}),
        ("y ~ x + (1 + x | g)", {"occurrence": "~ 1 + (1 | g)"}),
        ("y ~ x + (1 + x || g)", {"coupling": "independent"}),
        ("y ~ x + (1 | top/g)", {}),
        ("y ~ bs(x, df=4) + offset(log(n)) + (1 | g) + (1 | item)", {"occurrence": "~ (1 | g)"}),
        ("y ~ 0 + x + arm + (1 | g)", {"family": "nb2", "dispersion": "~ arm"}),
    ],
)
def test_diagnostics_accept_every_structure(fit_quietly, counts, formula, options):
    assert_diagnostics_are_valid(fit_quietly(formula, counts, **{"family": "poisson"} | options))


DEGENERATE_DATA = {
    "a level of only zeros": lambda d: d.assign(y=d["y"] * (d["arm"] != "a")),
    "a level with no zeros": lambda d: d[(d["arm"] != "b") | (d["y"] > 0)],
    "a level of only ones": lambda d: d.assign(y=d["y"].mask(d["arm"] == "c", d["y"].clip(upper=1))),
    "collinear columns": lambda d: d.assign(v=2 * d["x"]),
    "a tiny scale": lambda d: d.assign(x=d["x"] * 1e-6, v=d["v"] + 2000),
}
MISFITTING_DATA = {
    "a predictor that splits the zeros": lambda d: d.assign(v=d["v"] + 99 * (d["y"] > 0)),
    "only ones": lambda d: d.assign(y=d["y"].clip(upper=1)),
    "one positive": lambda d: d.assign(y=3 * (d.index == 5)),
    "counts of a billion": lambda d: d.assign(y=d["y"] * 10**8),
    "many groups of one row": lambda d: d.assign(g=d["g"].mask(d.index < 200, -1 - d.index.to_numpy())),
    "two groups": lambda d: d.assign(g=d["g"] % 2),
    "a dozen rows": lambda d: d.iloc[:12],
}


@pytest.mark.parametrize("family", ["poisson", "nb2"])
@pytest.mark.parametrize("case", [*DEGENERATE_DATA, *MISFITTING_DATA])
def test_diagnostics_are_finite_for_degenerate_fits(fit_quietly, counts, case, family):
    data = (DEGENERATE_DATA | MISFITTING_DATA)[case](counts.assign(v=np.cos(counts.index)))
    assert_diagnostics_are_valid(fit_quietly("y ~ x + v + arm + (1 | g)", data, family=family), case in DEGENERATE_DATA)


def test_diagnostics_of_loaded_fit_require_data(fit_quietly, counts, tmp_path):
    fit = fit_quietly("y ~ x + (1 | g)", counts)
    fit.save(tmp_path / "fit.json")
    for method in ("check", "residuals", "frequencies"):
        with pytest.raises(hm.DataError, match=f"{method} needs the data"):
            getattr(hm.load(tmp_path / "fit.json"), method)()
    pd.testing.assert_frame_equal(hm.load(tmp_path / "fit.json", counts).check().table, fit.check().table)
