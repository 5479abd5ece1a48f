"""With a lognormal parent the latent model is Gaussian, so dense linear algebra gives every prediction exactly."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import hurdlemix as hm
from hurdlemix.design import encode_table

LEVELS = [f"r{index:02}" for index in range(14)]
ADJACENCY = np.eye(14, k=1) + np.eye(14, k=-1)
RELATEDNESS = 2 * 0.6 ** np.abs(np.subtract.outer(np.arange(14), np.arange(14)))


def get_gaps(table, name):
    return np.abs(np.subtract.outer(*[table[name].to_numpy()] * 2))


def is_same(table, name):
    return np.equal.outer(*[table[name].to_numpy()] * 2)


def correlate_matern(table, field_range):
    scaled = np.maximum(np.sqrt(8) * np.hypot(get_gaps(table, "east"), get_gaps(table, "north")) / field_range, 1e-12)
    return scaled * special.k1(scaled)


def select_levels(matrix, table):
    codes = pd.Index(LEVELS).get_indexer(table["region"])
    return matrix[np.ix_(codes, codes)]


def correlate_regions(table, rho):
    covariance = np.linalg.inv(rho * (np.diag(ADJACENCY.sum(axis=1)) - ADJACENCY) + (1 - rho) * np.eye(14))
    return select_levels(covariance / covariance.diagonal().mean(), table)


# By term: its correlation given its parameters, and the parameters to simulate from.
KERNELS = {
    "ar1(time | id)": (lambda table, rho: rho ** get_gaps(table, "time") * is_same(table, "id"), [0.6]),
    "ou(when | id, by=x)": (
        lambda table, scale: (
            np.exp(-get_gaps(table, "when") / scale) * is_same(table, "id") * np.outer(table.x, table.x)
        ),
        [2.0],
    ),
    "matern(east, north)": (correlate_matern, [4.0]),
    "matern(east, north | year)": (lambda table, scale: correlate_matern(table, scale) * is_same(table, "year"), [4.0]),
    "matern(east, north | ar1(year))": (
        lambda table, scale, rho: correlate_matern(table, scale) * rho ** get_gaps(table, "year"),
        [4.0, 0.5],
    ),
    "known(region)": (lambda table: select_levels(RELATEDNESS, table), []),
    "car(region)": (correlate_regions, [0.7]),
}


def make_table(rng, row_count, excess=0):
    """With `excess`, the rows also have new series, times, years and regions."""
    sites = rng.uniform(-excess, 10 + excess, (40, 2))[rng.integers(40, size=row_count)]
    return pd.DataFrame(
        {
            "x": rng.uniform(0.5, 2, row_count),
            "z": rng.uniform(0, 1, row_count),
            "id": rng.integers(8 + excess, size=row_count),
            "observer": rng.integers(6 + excess, size=row_count),
            "time": rng.integers(10 + excess, size=row_count),
            "when": rng.uniform(0, 10 + excess, row_count),
            "year": rng.integers(3 + excess, size=row_count),
            "region": rng.choice(LEVELS[: 12 + excess], row_count),
            "east": sites[:, 0],
            "north": sites[:, 1],
        }
    )


class GaussianModel:
    """A fit of one structured term beside a bar and a smooth, with its closed form for new rows."""

    def __init__(self, term):
        rng, self.term = np.random.default_rng(4), term
        self.data, self.new = make_table(rng, 150), make_table(rng, 25, excess=2)
        kernel, parameters = KERNELS[term]
        covariance = 0.5 * kernel(self.data, *parameters) + 0.3 * is_same(self.data, "observer") + 0.1 * np.eye(150)
        noise = np.linalg.cholesky(covariance) @ rng.standard_normal(150)
        self.data["y"] = np.exp(0.3 * self.data.x + 0.7 * np.sin(6 * self.data.z) + noise)
        matrix = {"known(region)": RELATEDNESS, "car(region)": ADJACENCY}.get(term)
        matrices = None if matrix is None else {"region": pd.DataFrame(matrix, LEVELS, LEVELS)}
        formula = f"y ~ x + s(z, k=6) + (1 | observer) + {term}"
        self.fit = hm.fit(formula, self.data, family="lognormal", zeros="truncated", matrices=matrices)
        self.table = pd.concat([self.data, self.new], ignore_index=True)
        self.rows = encode_table(self.fit.spec, self.table)

    def compute_moments(self, theta, smooth_shift=0.0):
        """Return the new rows' mean and covariance given the smooth, its covariance, and the residual variance."""
        values, old, new = self.fit.estimate.layout.decode_values(theta), slice(150), slice(150, None)
        process, basis = values.structured[self.term], self.rows.smooths["count:s(z, k=6)"]
        prior = process.loadings.item() ** 2 * KERNELS[self.term][0](self.table, *process.parameters[0])
        prior += values.effects["observer"].covariance.item() * is_same(self.table, "observer")
        variance = np.exp(2 * values.coefficients["dispersion"].item())
        fixed = self.rows.fixed["count"] @ values.coefficients["count"]
        inverse, residuals = np.linalg.inv(prior[old, old] + variance * np.eye(150)), np.log(self.data.y) - fixed[old]
        penalty = np.eye(basis.shape[1]) / values.structured["count:s(z, k=6)"].loadings.item() ** 2
        smooth_covariance = np.linalg.inv(basis[old].T @ inverse @ basis[old] + penalty)
        smooth = basis @ (smooth_covariance @ basis[old].T @ inverse @ residuals + smooth_shift)
        gain = prior[new, old] @ inverse
        mean = fixed[new] + smooth[new] + gain @ (residuals - smooth[old])
        return mean, prior[new, new] - gain @ prior[old, new], smooth_covariance, variance

    def compute_parameter_variance(self, function):
        """Return the delta-method variance of `function(*moments)`, over theta and the smooth's coefficients."""
        theta, covariance = self.fit.estimate.theta, self.compute_moments(self.fit.estimate.theta)[2]

        def compute_derivative(theta_step, smooth_step):
            above, below = (self.compute_moments(theta + h * theta_step, h * smooth_step) for h in (1e-5, -1e-5))
            return np.atleast_1d(function(*above) - function(*below)) / 2e-5

        by_theta = np.column_stack([compute_derivative(step, 0) for step in np.eye(len(theta))])
        by_smooth = np.column_stack([compute_derivative(0, step) for step in np.eye(len(covariance))])
        return np.diag(
            by_theta @ self.fit.estimate.theta_covariance @ by_theta.T + by_smooth @ covariance @ by_smooth.T
        )


@pytest.fixture(scope="module", params=KERNELS)
def model(request):
    return GaussianModel(request.param)


def test_group_scope_equals_gaussian_kriging(model):
    mean, covariance, _, variance = model.compute_moments(model.fit.estimate.theta)
    expected = np.exp(mean + (covariance.diagonal() + variance) / 2)
    assert model.fit.predict(model.new)["estimate"].to_numpy() == pytest.approx(expected, rel=1e-4)


def test_mode_scope_error_adds_parameters_smooth_and_effects(model):
    mean, covariance, _, variance = model.compute_moments(model.fit.estimate.theta)
    log_variance = model.compute_parameter_variance(lambda mean, _, __, variance: mean + variance / 2)
    table = model.fit.predict(model.new, scope="mode")
    assert np.log(table["estimate"]).to_numpy() == pytest.approx(mean + variance / 2, abs=1e-4)
    relative_errors = (table["std_error"] / table["estimate"]).to_numpy()
    assert relative_errors == pytest.approx(np.sqrt(log_variance + covariance.diagonal()), rel=2e-3)


def test_total_has_moments_of_lognormal_sum(model):
    def compute_means(mean, covariance, _, variance):
        return np.exp(mean + (covariance.diagonal() + variance) / 2)

    moments = model.compute_moments(model.fit.estimate.theta)
    means = compute_means(*moments)
    variance = means @ np.expm1(moments[1]) @ means
    variance += model.compute_parameter_variance(lambda *each: compute_means(*each).sum()).item()
    (row,) = model.fit.total(model.new).itertuples()
    assert row.estimate == pytest.approx(means.sum(), rel=1e-4)
    assert row.std_error == pytest.approx(np.sqrt(variance), rel=0.08)


def test_group_simulation_has_joint_posterior_covariance(model):
    mean, covariance, _, variance = model.compute_moments(model.fit.estimate.theta)
    draws = np.log(model.fit.simulate(8000, "group", data=model.new, seed=0))
    sds = np.sqrt(covariance.diagonal() + variance)
    assert (draws.mean(axis=1) - mean) / sds == pytest.approx(0, abs=0.05)
    assert (np.cov(draws) - covariance - variance * np.eye(len(mean))) / np.outer(sds, sds) == pytest.approx(
        0, abs=0.07
    )


def test_population_simulation_has_prior_covariance(model):
    values = model.fit.estimate.values
    process = values.structured[model.term]
    expected = process.loadings.item() ** 2 * KERNELS[model.term][0](model.new, *process.parameters[0])
    expected += values.effects["observer"].covariance.item() * is_same(model.new, "observer")
    expected += np.exp(2 * values.coefficients["dispersion"].item()) * np.eye(len(expected))
    covariance, sds = np.cov(np.log(model.fit.simulate(8000, data=model.new, seed=0))), np.sqrt(expected.diagonal())
    assert (covariance - expected) / np.outer(sds, sds) == pytest.approx(0, abs=0.07)


def test_loaded_fit_kriges_without_data(model, tmp_path):
    model.fit.save(tmp_path / "fit.json")
    loaded = hm.load(tmp_path / "fit.json")
    pd.testing.assert_frame_equal(loaded.predict(model.new), model.fit.predict(model.new), rtol=1e-5)
    pd.testing.assert_frame_equal(loaded.test_terms(), model.fit.test_terms(), rtol=1e-5)
    pd.testing.assert_frame_equal(loaded.random_effects(), model.fit.random_effects(), rtol=1e-5, atol=1e-7)


def test_smooth_edf_and_statistic_equal_penalized_regression():
    rng = np.random.default_rng(5)
    data = pd.DataFrame({"z": rng.random(300)})
    data["y"] = np.exp(0.3 * np.sin(6 * data.z) + 0.5 * rng.standard_normal(300))
    fit = hm.fit("y ~ s(z)", data, family="lognormal", zeros="truncated")
    values, rows, y = fit.estimate.values, fit.design.rows, np.log(data.y.to_numpy())
    variance, basis = np.exp(2 * values.coefficients["dispersion"].item()), rows.smooths["count:s(z)"]
    ratio = values.structured["count:s(z)"].loadings.item() ** 2 / variance
    columns, penalty = np.hstack([rows.fixed["count"], basis]), np.diag([0, 0, *[1 / ratio] * basis.shape[1]])
    smoother = columns @ np.linalg.solve(columns.T @ columns + penalty, columns.T)
    log_determinant = np.linalg.slogdet(np.eye(basis.shape[1]) + ratio * basis.T @ basis)[1]
    statistic = (300 * y.var() - y @ (y - smoother @ y)) / variance - log_determinant
    (row,) = fit.test_terms(corrected=False).itertuples()
    assert row.edf == pytest.approx(smoother.trace() - 1, abs=0.05)
    assert row.df * row.statistic == pytest.approx(statistic, rel=0.02)
    assert row.p_value == pytest.approx(special.chdtrc([1, 2], row.df * row.statistic).mean())


def test_dense_grid_matches_exact_kriging_for_long_range():
    rng = np.random.default_rng(5)
    east, north = rng.uniform(0, 10, (2, 60)).repeat(4, axis=1)
    log_y = 0.6 * np.sin(east / 2) + 0.4 * np.cos(north / 2) + rng.normal(0, 0.4, 240)
    data = {"y": np.exp(log_y), "east": east, "north": north}
    fit = hm.fit("y ~ matern(east, north)", data, family="lognormal", zeros="plain")
    grid = pd.MultiIndex.from_product([np.linspace(0, 10, 45)] * 2, names=["east", "north"]).to_frame(index=False)
    expected = fit.predict(grid[::7])  # few enough locations that each is a knot
    actual = fit.predict(grid)[::7]
    np.testing.assert_allclose(actual["estimate"], expected["estimate"], rtol=0.01)
    np.testing.assert_allclose(actual["std_error"], expected["std_error"], rtol=0.03)
