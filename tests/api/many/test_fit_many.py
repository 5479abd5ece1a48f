import pickle
import tracemalloc
from dataclasses import dataclass

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from scipy import sparse, stats

import hurdlemix as hm
from hurdlemix.api.many.outcomes import read_outcomes
from hurdlemix.design import build_design, make_options

pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")

FORMULA = "~ x + arm + (1 | g)"
OPTIONS = {"family": "poisson", "coupling": "independent"}


def assert_results_equal(first, second):
    pd.testing.assert_frame_equal(first.status, second.status, check_exact=True)
    for table in ("coefficients", "test_terms", "variance_components"):
        pd.testing.assert_frame_equal(getattr(first, table)(), getattr(second, table)(), check_exact=True)


def test_each_outcome_equals_single_fit(cells):
    data, counts = cells
    data = data.assign(a=counts[:, 0], b=np.where(data.index % 7, counts[:, 1], np.nan), w=1 + data.index % 2)
    data.loc[3, "x"] = np.nan
    fits = hm.fit_many(["a", "b"], FORMULA, data, weights="w", **OPTIONS)
    for name in fits:
        single_fit = hm.fit(f"{name} {FORMULA}", data, weights="w", **OPTIONS)
        assert fits.status.set_index("outcome").loc[name, ["nobs", "aic"]].tolist() == pytest.approx(
            [single_fit.nobs, single_fit.aic]
        )
        assert fits[name].loglik == pytest.approx(single_fit.loglik)
        for table in ("coefficients", "test_terms", "variance_components"):
            expected, actual = getattr(single_fit, table)(), getattr(fits, table)().query("outcome == @name")
            pd.testing.assert_frame_equal(actual[expected.columns].reset_index(drop=True), expected, rtol=1e-4)


def test_results_are_invariant_to_outcome_container(cells):
    data, counts = cells
    names, counts = ["a", "b"], counts[:, :2]
    table = pd.DataFrame(counts, columns=names)
    expected = hm.fit_many(names, FORMULA, data.join(table), **OPTIONS)
    for outcomes in (
        counts,
        sparse.csr_matrix(counts),
        sparse.coo_array(counts.astype("float32")),
    ):
        assert_results_equal(hm.fit_many(outcomes, FORMULA, data, names=np.array(names), **OPTIONS), expected)
    for outcomes in (table, table.astype("Int64"), pl.from_pandas(table), table.to_dict("list")):
        assert_results_equal(hm.fit_many(outcomes, FORMULA, data, **OPTIONS), expected)
    assert_results_equal(hm.fit_many(table.columns, FORMULA, pl.from_pandas(data.join(table)), **OPTIONS), expected)


def test_results_are_picklable_and_detect_changed_values(cells):
    data, counts = cells
    counts = np.ma.array(counts[:, :2], mask=np.eye(240, 2), copy=True)
    assert list(hm.fit_many(counts, FORMULA, data, **OPTIONS).status["nobs"]) == [239, 239]
    fits = hm.fit_many(counts.data, FORMULA, data, names=["x", "b"], **OPTIONS)  # a gene may share a predictor's name
    assert_results_equal(pickle.loads(pickle.dumps(fits)), fits)
    counts.data[5, 0] += 1
    with pytest.raises(hm.DataError, match="have changed"):
        fits["x"]


def test_invalid_outcomes_do_not_abort_others(cells):
    data, counts = cells
    y = counts[:, 0]
    outcomes = {"zeros": 0 * y, "good": y, "full": y + 1, "negative": -y, "text": ["<5"] * 240, "absent": np.nan * y}
    outcomes |= {"single": np.eye(240)[0], "one arm": y * (data["arm"] == "a").to_numpy()}
    with pytest.warns(hm.FitWarning, match="of 8 outcomes have problems.*5 refused") as caught:
        fits = hm.fit_many(outcomes, FORMULA, data, **OPTIONS)
    assert len(caught) == 1
    status = fits.status.set_index("outcome")
    assert list(status.index[status["status"] == "ok"]) == ["good", "single", "one arm"]
    assert "only zeros" in status.loc["zeros", "message"]
    assert "separation" in status.loc["one arm", "problems"]
    assert set(fits.coefficients()["outcome"]) == {"good", "single", "one arm"}
    assert hm.fit_many({"zeros": 0 * y}, FORMULA, data).test_terms().empty


@pytest.mark.parametrize("adjust", ["bh", "by"])
def test_p_values_are_adjusted_within_each_term(cells, adjust):
    data, counts = cells
    counts = np.column_stack([counts[:, :12], counts[:, 0], counts[:, 1] * (data["arm"] == "a")])
    fits = hm.fit_many(counts, "~ x + arm", data, family="poisson")
    for table in (fits.coefficients(adjust), fits.test_terms(adjust)):
        assert table["p_adjusted"].isna().equals(table["p_value"].isna())
        for _, family in table.dropna(subset="p_value").groupby(["part", "term"]):
            np.testing.assert_allclose(
                family["p_adjusted"], stats.false_discovery_control(family["p_value"], method=adjust)
            )


def test_invalid_arguments_are_refused(cells):
    data, counts = cells
    for outcomes, options, message in [
        (counts.T, {}, "transpose"),
        (counts, {"names": ["a"]}, "one name for each"),
        (counts[:, :2], {"names": ["a", "a"]}, "repeated"),
        (["xx"], {}, "Did you mean 'x'"),
        (["x"], {}, "also a predictor"),
        ([], {}, "no outcomes"),
        (counts[:, 0], {}, "rows by outcomes"),
        (pd.DataFrame(counts)[::-1], {}, "different orders"),
        (counts, {"effects": ["g"]}, "predictor in effects 'g'"),
        (counts, {"famly": "nb2"}, "Did you mean 'family'"),
    ]:
        with pytest.raises(ValueError, match=message):
            hm.fit_many(outcomes, FORMULA, data, **options)
    with pytest.raises(hm.FormulaError, match="no response"):
        hm.fit_many(counts, "y ~ x", data)


def test_memory_grows_only_by_result_tables(monkeypatch):
    monkeypatch.setenv("HURDLEMIX_THREADS", "1")  # tracemalloc does not see worker processes
    rng, row_count = np.random.default_rng(0), 4000
    data = pd.DataFrame(
        {"x": rng.normal(size=row_count), "arm": rng.choice(["a", "b"], row_count), "g": np.arange(row_count) % 20}
    )
    counts = rng.poisson(np.exp(rng.normal(0, 0.5, (20, 60))[data.g]))

    def measure_max_memory(outcome_count):
        tracemalloc.start()
        try:
            assert hm.fit_many(counts[:, :outcome_count], FORMULA, data, **OPTIONS).status["converged"].all()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    counts[:, 10:] = np.tile(counts[:, :10], 5)  # so that the costliest fit is the same in both runs
    measure_max_memory(10)  # imports and tables of constants
    small_run_bytes, large_run_bytes = measure_max_memory(10), measure_max_memory(60)
    assert (large_run_bytes - small_run_bytes) / 50 < counts[:, 0].nbytes / 4


def test_outcome_with_missing_values_gets_its_own_knots(cells, tmp_path):
    data, counts = cells
    data = data.assign(y=np.where(data["x"] < 0.5, counts[:, 0], np.nan))
    fits, expected = (
        hm.fit_many(["y"], "~ bs(x, df=4)", data, family="poisson"),
        hm.fit("y ~ bs(x, df=4)", data, family="poisson"),
    )
    np.testing.assert_array_equal(fits.coefficients()["estimate"], expected.params)
    fits["y"].save(tmp_path / "fit.json")
    assert str(hm.load(tmp_path / "fit.json", data).summary()) == str(expected.summary())


@pytest.mark.parametrize(
    ("formula", "missing_rows", "expected_terms"),
    [
        ("~ dose + x", "dose == 'a'", ["x"]),
        ("~ dose + x", "dose == 'b'", ["Intercept", "dose[T.c]", "x"]),
        ("~ 0 + dose + x", "dose == 'a'", ["dose[b]", "dose[c]", "x"]),
        ("~ dose * scale(x)", "dose == 'a'", []),
        ("~ C(dose, contr.sum) + x", "dose == 'c'", ["x"]),
        ("~ dose * arm", "dose == 'c' and arm == 'a'", ["Intercept", "dose[T.b]", "arm[T.b]", "dose[T.b]:arm[T.b]"]),
        ("~ dose + x + I(2 * x)", "dose == 'b'", ["Intercept", "dose[T.c]", "x"]),
    ],
)
def test_coefficient_is_nan_unless_it_keeps_its_meaning(cells, formula, missing_rows, expected_terms):
    data = cells[0].assign(dose=np.tile(["a", "b", "c"], 80))
    data["y"] = np.where(data.eval(missing_rows), np.nan, cells[1][:, 0])
    fits = hm.fit_many(["y"], formula, data, family="poisson", zeros="plain")
    table, single_fit = fits.coefficients(), fits["y"].coefficients()
    is_reported = table["estimate"].notna()
    assert table["term"][is_reported].tolist() == expected_terms
    assert table["p_adjusted"].notna().equals(is_reported)
    np.testing.assert_array_equal(table["estimate"][is_reported], single_fit["estimate"][is_reported])
    assert is_reported.all() or "not_estimable" in fits.status["problems"][0]


def test_variance_components_are_nan_without_reference_level(cells):
    data = cells[0].assign(dose=np.tile(["a", "b", "c"], 80))
    outcomes = {level: np.where(data["dose"] == level, np.nan, cells[1][:, 0]) for level in "ac"}
    table = hm.fit_many(outcomes, "~ (1 + dose | g)", data, family="poisson", zeros="plain").variance_components()
    assert table["estimate"].isna().equals(table["outcome"] == "a")


@pytest.mark.parametrize("effects", [None, "arm"])
def test_status_reports_mean_that_contradicts_data(effects):
    rng, subject = np.random.default_rng(0), np.repeat(np.arange(50), 12)
    bimodal = rng.poisson(np.where(subject % 5 < 3, 1.5, 3000))
    outcomes = {"bimodal": bimodal, "normal": rng.poisson(np.exp(rng.normal(1, 0.5, 50))[subject])}
    data, options = {"g": subject, "arm": subject % 2}, {"family": "poisson", "zeros": "plain", "effects": effects}
    with pytest.warns(hm.FitWarning, match="1 mean_mismatch") as caught:
        status = hm.fit_many(outcomes, "~ arm + (1 | g)", data, **options).status
    assert len(caught) == 1
    assert status["problems"].str.contains("mean_mismatch").tolist() == [True, False]
    assert "classes=" in status["message"][0]


def test_marginal_effects_are_ratios_of_means(cells):
    """With one factor and the Poisson family, the model's means are the sample means."""
    data, counts = cells
    fits = hm.fit_many(counts[:, :4], "~ arm", data, family="poisson", effects=["arm"])
    table, means = fits.marginal_effects(), pd.DataFrame(counts[:, :4]).groupby(data["arm"]).mean()
    np.testing.assert_allclose(table["estimate"], means.loc["b"] / means.loc["a"], rtol=1e-5)
    np.testing.assert_allclose(table["p_adjusted"], stats.false_discovery_control(table["p_value"]))
    expected = fits[2].marginal_effects("arm", scale="ratio").query("kind == 'mean'").iloc[0]
    assert table.loc[2, ["contrast", "conf_low"]].tolist() == [
        expected["contrast"],
        pytest.approx(expected["conf_low"]),
    ]
    with pytest.raises(ValueError, match="effects="):
        hm.fit_many(counts[:, :1], "~ arm", data).marginal_effects()


def test_volcano_plot_draws_each_fold_change(cells):
    fits = hm.fit_many(cells[1][:, :3], "~ arm", cells[0], family="poisson", effects="arm")
    axes = Figure().subplots()
    fits.plot("volcano", ax=axes)
    plotted = np.concatenate([line.get_xdata() for line in axes.lines if line.get_marker() in ("v", "^", "o")])
    np.testing.assert_allclose(np.sort(plotted), np.sort(np.log2(fits.marginal_effects()["estimate"])))


@dataclass
class AnnDataStub:
    X: object = None
    obs: object = None
    var_names: object = None
    isbacked: bool = False


@pytest.mark.parametrize("matrix_type", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array])
def test_sparse_columns_are_read_in_any_order(matrix_type):
    rng = np.random.default_rng(0)
    counts = rng.poisson(0.5, (12, 150))
    design = build_design(make_options("~ x"), {"x": np.arange(12.0)}, response=False)
    outcomes = read_outcomes(matrix_type(counts), None, design, None)
    for index in (*range(150), *rng.permutation(150)):
        assert outcomes.get_column(index).tolist() == counts[:, index].tolist()


def test_anndata_supplies_outcomes_names_and_predictors(cells):
    data, counts = cells
    adata = AnnDataStub(sparse.csr_matrix(counts[:, :2]), data.rename("cell{}".format), pd.Index(["a", "b"]))
    expected = hm.fit_many(counts[:, :2], "~ arm", data, names=["a", "b"])
    assert_results_equal(hm.fit_many(adata, "~ arm"), expected)
    for other_rows in (adata.obs[::-1], adata.obs.rename({"cell0": "other"})):
        with pytest.raises(hm.DataError, match="different orders"):
            hm.fit_many(adata, "~ arm", other_rows)


@pytest.mark.filterwarnings("error::hurdlemix.FitWarning")
def test_singular_fit_is_listed_without_warning():
    data = {"y": np.tile([0, 1, 2, 4, 0, 3], 10), "g": np.repeat(np.arange(10), 6)}
    fits = hm.fit_many(["y"], "~ (1 | g)", data, family="poisson", coupling="independent")
    assert fits.status["problems"].tolist() == ["boundary"]
