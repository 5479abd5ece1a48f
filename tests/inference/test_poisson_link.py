"""Fits with the Poisson link, against brute-force integration over both random effects."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import hurdlemix as hm
from hurdlemix.inference import predict
from hurdlemix.inference.restricted_likelihood import evaluate_restricted_likelihood
from hurdlemix.inference.working_model import build_working_model
from hurdlemix.inference.working_rows import compute_working_rows

FORMULA = "y ~ x + offset(log(area)) + (1 | g)"
GRID = np.stack(np.meshgrid(*[np.linspace(-9, 9, 181)] * 2)).reshape(2, -1)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(4)
    g, x, area = np.arange(360) // 9, rng.normal(size=360), rng.uniform(0.5, 2, 360)
    effects = rng.multivariate_normal([0, 0], [[0.4, -0.25], [-0.25, 0.9]], 40)[g]
    n, w = area * np.exp(0.5 * x + effects[:, 1]), np.exp(1 - 0.2 * x + effects[:, 0])
    q = -np.expm1(-n)
    y = rng.gamma(3, n * w / q / 3) * (rng.random(360) < q)
    return pd.DataFrame({"y": y, "x": x, "area": area, "g": g, "arm": np.take(list("abc"), g % 3)})


@pytest.fixture(scope="module", params=["correlated", "independent", "shared"])
def fit(request, table):
    return hm.fit(FORMULA, table, family="gamma", link="poisson", coupling=request.param)


class BruteForce:
    """The model on a grid of both effects."""

    def __init__(self, fit):
        self.values = fit.parameters
        eigenvalues, eigenvectors = np.linalg.eigh(fit.covariance("g"))
        self.effects = eigenvectors * np.sqrt(eigenvalues.clip(0)) @ GRID
        self.prior = special.softmax(-0.5 * np.square(GRID).sum(axis=0))
        self.shape = np.exp(self.values.dispersion["Intercept"])

    def compute_factors(self, row):
        count, occurrence = (
            part["Intercept"] + part["x"] * row.x for part in (self.values.count, self.values.occurrence)
        )
        n = row.area * np.exp(occurrence + self.effects[1])
        return n, np.exp(count + self.effects[0]), -np.expm1(-n)

    def compute_density(self, row, y):
        n, w, q = self.compute_factors(row)
        return np.exp(-n) if y == 0 else q * stats.gamma.pdf(y, self.shape, scale=n * w / q / self.shape)

    def compute_joint(self, rows):
        return self.prior * np.prod([self.compute_density(row, row.y) for row in rows.itertuples()], axis=0)


def test_loglik_matches_brute_force(fit, table):
    rows = table[table["g"] < 3]
    model = hm.Model(FORMULA, rows, family="gamma", link="poisson")
    expected = sum(np.log(BruteForce(fit).compute_joint(group).sum()) for _, group in rows.groupby("g"))
    assert model.loglik(fit.parameters) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(("scope", "tolerance"), [("population", 1e-5), ("group", 3e-3)])
def test_predictions_match_brute_force(fit, table, scope, tolerance):
    brute_force, rows = BruteForce(fit), table.iloc[[40]]
    (row,) = rows.itertuples()
    weights = brute_force.prior if scope == "population" else brute_force.compute_joint(table[table["g"] == row.g])
    weights, (n, w, q) = weights / weights.sum(), brute_force.compute_factors(row)
    expected = {
        "mean": weights @ (n * w),
        "occurrence": weights @ q,
        "positive_mean": weights @ (n * w) / (weights @ q),
        "parent_mean": weights @ (n * w / q),
    }
    for kind, value in expected.items():
        assert fit.predict(rows, kind, scope)["estimate"].item() == pytest.approx(value, rel=tolerance), kind
    assert fit.total(rows, scope=scope)["estimate"].item() == pytest.approx(expected["mean"], rel=tolerance)

    densities = [weights @ brute_force.compute_density(row, y) for y in (0, 1.5, 8)]
    assert fit.pmf([0, 1.5, 8], rows, scope)[0] == pytest.approx(densities, rel=tolerance)
    high = fit.predict(rows, scope=scope, interval="prediction", corrected=False)["pred_high"].item()
    tail = q * stats.gamma.sf(high, brute_force.shape, scale=n * w / q / brute_force.shape)
    assert weights @ tail == pytest.approx(0.025, rel=3 * tolerance)


def test_r2_matches_brute_force(fit, table):
    brute_force, rows = BruteForce(fit), table.iloc[:4]
    n, w, q = np.swapaxes([brute_force.compute_factors(row) for row in rows.itertuples()], 0, 1)
    means, squares = (n * w) @ brute_force.prior, (n * w) ** 2 @ brute_force.prior
    variance = np.mean((n * w) ** 2 / q @ brute_force.prior) * (1 + 1 / brute_force.shape) - means.mean() ** 2
    expected = [means.var() / variance, (squares.mean() - means.mean() ** 2) / variance]
    assert fit.r2(rows).loc[0, ["marginal", "conditional"]].tolist() == pytest.approx(expected, rel=1e-5)


def test_effect_splits_into_density_and_amount(fit, table):
    effects = fit.marginal_effects("x", data=table.iloc[:5]).set_index("kind")["estimate"]
    mean = fit.predict(table.iloc[:5], scope="population")["estimate"].mean()
    expected = [mean * fit.params[f"{part}:x"] for part in ("occurrence", "count")]
    assert effects[["mean_via_occurrence", "mean_via_count"]].tolist() == pytest.approx(expected, rel=1e-4)


def test_correction_keeps_cross_information_of_parts(fit):
    """The mean depends on the sum of the predictors, which is estimated far better than either of them."""
    rows = compute_working_rows(fit.design, fit.estimate, fit.estimate.modes)
    model = build_working_model(fit.design, fit.estimate, fit.estimate.modes, rows, ["g"])
    covariance = evaluate_restricted_likelihood(model, model.parameters).coefficient_covariance
    expected = fit.estimate.theta_covariance[np.ix_(model.coefficient_indices, model.coefficient_indices)]
    sds = np.sqrt(expected.diagonal())
    assert (expected / np.outer(sds, sds)).min() < -0.5
    np.testing.assert_allclose((covariance - expected) / np.outer(sds, sds), 0, atol=0.15)


@pytest.mark.parametrize("kind", ["mean", "positive_mean", "parent_mean"])
def test_standard_errors_match_delta_method(kit, table, kind):
    fit = kit.quiet_fit(FORMULA, table, family="lognormal", link="poisson")
    expected = kit.compute_delta_error(fit, lambda each: predict(each, table[:2], kind, "population").estimate)
    np.testing.assert_allclose(predict(fit, table[:2], kind, "population").std_error, expected, rtol=2e-3)


@pytest.mark.parametrize("family", ["gamma", "lognormal", "gengamma"])
@pytest.mark.parametrize("options", [{}, {"occurrence": "~ x"}, {"occurrence": "~ offset(log(area))"}, {"classes": 2}])
def test_mean_is_proportional_to_exposure(table, family, options):
    fit = hm.fit(FORMULA, table, family=family, link="poisson", **options)
    assert fit.spec.parts["count"].formula == "x + (1 | g)"
    for scope in ("group", "population"):
        single, double = (fit.predict(table[:5].assign(area=area), scope=scope)["estimate"] for area in (3, 6))
        assert double.tolist() == pytest.approx((2 * single).tolist(), rel=1e-12)


@pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")
def test_levels_with_only_zeros_or_no_zeros_have_their_observed_means(table):
    rows = table.assign(y=table["y"] * (table["arm"] != "b")).query("arm != 'c' or y > 0")
    fit = hm.fit("y ~ arm", rows, family="gamma", link="poisson")
    assert fit.converged and "separation" in {problem.kind for problem in fit.problems}
    means = fit.predict(pd.DataFrame({"arm": list("abc")}))["estimate"]
    assert means.tolist() == pytest.approx(rows.groupby("arm")["y"].mean().tolist(), rel=1e-4)


def test_positive_amounts_identify_density_of_level_with_no_zeros(table):
    rows = table.query("arm != 'c' or y > 0")
    fit = hm.fit("y ~ 1", rows, occurrence="~ arm", family="gamma", link="poisson")
    assert np.isfinite(fit.bse).all()
