"""The multi-start policy, on likelihoods with several local maxima."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from simulators import simulate_hurdle_counts

import hurdlemix as hm
from hurdlemix.estimation import EstimationOptions, maximize_likelihood
from hurdlemix.estimation.continuation import Continuation
from hurdlemix.estimation.estimability import find_estimable
from hurdlemix.estimation.multistart import MultiStart
from hurdlemix.estimation.starts import DESIGNED_START_COUNT, StartGenerator
from hurdlemix.likelihood.marginal import build_likelihoods
from hurdlemix.likelihood.refinement import QuadratureError, make_initial_objective
from hurdlemix.optimize import LinearConstraints, Termination

pytestmark = pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")


def test_class_order_is_invariant_to_row_order():
    data = simulate_hurdle_counts(group_count=80, group_size=10)
    first, second = (
        hm.fit("y ~ x + (1 | g)", rows, classes=3).parameters.classes["g"]
        for rows in (data, data.sample(frac=1, random_state=0))
    )
    pd.testing.assert_frame_equal(first, second, atol=1e-4)
    assert first["count:Intercept"].is_monotonic_increasing
    assert first["mass"] @ first.drop(columns="mass").to_numpy() == pytest.approx([0, 0], abs=1e-12)


def test_restart_escapes_log_series_limit():
    data = pd.DataFrame({"g": np.arange(180) % 45})
    truth = hm.Parameters(count={"Intercept": 0.3}, dispersion={"Intercept": 2.3}, covariance={"g": [[8.0]]})
    for seed in (0, 1, 2, 3, 24):
        options = {"family": "nb1", "zeros": "truncated"}
        data["y"] = hm.Model("~ 1 + (1 | g)", data[["g"]], **options).simulate(truth, seed=seed)[:, 0]
        model = hm.Model("y ~ 1 + (1 | g)", data, **options)
        assert model.fit().loglik > model.loglik(truth)


def simulate_inflated_counts(seed):
    rng = np.random.default_rng(seed)
    predictors = (rng.random((300, 3)) < [0.5, 0.3, 0.3]).astype(int)
    counts = rng.negative_binomial(0.3, 0.3 / (0.3 + np.exp(2 + predictors @ [0.3, -1, 0.5])))
    is_at_risk = rng.random(300) < special.expit(-1.2 + predictors @ [0.5, -0.8, 0.5])
    return pd.DataFrame(predictors, columns=list("abc")).assign(y=counts * is_at_risk)


def test_inflated_fit_exceeds_first_local_maximum():
    data = simulate_inflated_counts(137)
    model = hm.Model("y ~ a + b + c", data, zeros="inflated")
    result, single_start = (
        maximize_likelihood(model.design, options=EstimationOptions(exploration_cost=cost)) for cost in (1e8, 0)
    )
    assert result.converged
    assert result.loglik > single_start.loglik + 0.1
    matrix, coefficients = np.c_[np.ones(300), data[list("abc")]], result.values.coefficients
    mean, size = np.exp(matrix @ coefficients["count"]), np.exp(coefficients["dispersion"][0])
    at_risk = special.expit(matrix @ coefficients["occurrence"])
    probabilities = (1 - at_risk) * (data["y"] == 0) + at_risk * stats.nbinom.pmf(data["y"], size, size / (size + mean))
    assert result.loglik == pytest.approx(np.log(probabilities).sum(), abs=1e-4)


def compute_step_function_loglik(predictors, y):
    """Return the best Poisson log-likelihood after a half-plane that holds only zeros is made structural."""
    logliks = []
    for first, second in combinations(predictors[y > 0], 2):
        offsets = (predictors - first) @ (np.array([1, -1]) * (second - first)[::-1])
        for is_at_risk in (offsets > -1e-9, offsets < 1e-9):
            if is_at_risk[y > 0].all():
                logliks.append(stats.poisson.logpmf(y[is_at_risk], y[is_at_risk].mean()).sum())
    return max(logliks)


@pytest.mark.parametrize("seed", [1, 2])
def test_inflated_fit_reaches_step_function_limit(seed):
    rng = np.random.default_rng(seed)
    predictors, y = rng.normal(size=(40, 2)), rng.poisson(1.2, 40) * (rng.random(40) < 0.8)
    data = pd.DataFrame(predictors, columns=["a", "b"]).assign(y=y)
    design = hm.Model("y ~ 1", data, occurrence="~ a + b", family="poisson", zeros="inflated").design
    result = maximize_likelihood(design, options=EstimationOptions(random_start_cost=2.5e7))
    assert result.loglik == pytest.approx(compute_step_function_loglik(predictors, y), abs=0.01)


def test_restart_follows_initial_starts_that_budget_ended():
    design = hm.Model("y ~ a + b + c", simulate_inflated_counts(137), zeros="inflated").design
    traces = [
        maximize_likelihood(design, options=EstimationOptions(exploration_cost=2e6, restart_cost_factor=factor)).trace
        for factor in (1, 4)
    ]
    limited_count, restarted_count = (sum(stage.name == "pilot" for stage in trace) for trace in traces)
    assert limited_count < min(restarted_count, DESIGNED_START_COUNT)


def test_regular_fit_uses_one_start():
    result = maximize_likelihood(hm.Model("y ~ x + (1 | g)", simulate_hurdle_counts(100, 10)).design)
    assert [(stage.name, stage.termination) for stage in result.trace] == [("continuation", Termination.STEP_TOLERANCE)]


def make_policy_inputs(continuation_class, options):
    design = hm.Model("y ~ x", simulate_hurdle_counts(), zeros="plain").design
    estimable = find_estimable(design)
    (likelihood,), starts = build_likelihoods(design, estimable.layout, {}), StartGenerator(design, estimable, None)
    objective = make_initial_objective(likelihood, "auto", LinearConstraints.make_empty(estimable.layout.size))
    arguments = likelihood, QuadratureError(), False, 1e9, options, starts.sort_classes, lambda theta: False, None
    return objective, starts, continuation_class(*arguments)


@pytest.mark.parametrize(("lead", "is_converged"), [(-1, True), (0.05, True), (1, False)])
def test_restart_replaces_unconverged_solution_unless_clearly_lower(lead, is_converged):
    solutions = []

    class FailingContinuation(Continuation):
        """Reports its first solution as unconverged, and higher than the maximum by `lead`."""

        def find_solution(self, *arguments):
            solutions.append(solution := super().find_solution(*arguments))
            if len(solutions) > 1:
                return solution
            evaluation = replace(solution.result.evaluation, value=solution.loglik + lead)
            return replace(solution, result=replace(solution.result, evaluation=evaluation), is_converged=False)

    objective, starts, continuation = make_policy_inputs(FailingContinuation, EstimationOptions(exploration_cost=1e6))
    assert MultiStart(objective, starts, continuation).find_best_solution().is_converged is is_converged
    assert len(solutions) == 2


def test_continuation_interrupts_dominated_run():
    objective, starts, continuation = make_policy_inputs(Continuation, EstimationOptions())
    assert replace(continuation, min_loglik=0, max_trial_cost=0).find_solution(objective, starts.first) is None
    assert replace(continuation, min_loglik=-1e9, max_trial_cost=0).find_solution(objective, starts.first).is_converged
    assert [stage.termination for stage in continuation.trace] == [Termination.INTERRUPTED, Termination.STEP_TOLERANCE]


def test_diverging_classes_converge():
    g = np.arange(12).repeat(6)
    y = np.where(g % 3 == 0, 0, np.where(g % 3 == 1, 1, 20 + np.arange(72) % 7))
    fit = hm.fit("y ~ (1 | g)", {"y": y, "g": g}, family="poisson", classes=3)
    assert fit.converged
    large = y[y > 1]
    assert fit.loglik == pytest.approx(12 * np.log(1 / 3) + stats.poisson.logpmf(large, large.mean()).sum(), abs=1e-3)


def test_local_maximum_is_preferred_to_interpolation():
    """Two slopes and seven intercepts can fit nine amounts exactly. The local maximum is least squares."""
    rng = np.random.default_rng(10)
    data = pd.DataFrame({"g": np.arange(9) % 7, "x": rng.normal(size=9), "t": rng.normal(size=9)})
    data["y"] = rng.lognormal(size=9)
    fit = hm.fit("y ~ x + t + (1 | g)", data, family="lognormal", zeros="truncated")
    matrix, logs = np.c_[np.ones(9), data[["x", "t"]]], np.log(data["y"])
    residuals = logs - matrix @ np.linalg.lstsq(matrix, logs)[0]
    assert fit.converged
    assert fit.loglik == pytest.approx((stats.norm.logpdf(residuals, scale=np.std(residuals)) - logs).sum(), abs=1e-6)
    assert any("local maximum" in problem.message for problem in fit.problems)


@pytest.mark.parametrize(("seed", "has_restarts"), [(0, False), (5, True)])
def test_restarts_follow_only_starts_that_disagree(seed, has_restarts):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"g": np.arange(30) % 15, "x": rng.normal(size=30)})
    data["y"] = rng.lognormal(size=30) * (rng.random(30) < 0.7)
    design = hm.Model("y ~ x + (1 | g)", data, family="lognormal", classes=3).design
    initial_count = StartGenerator(design, find_estimable(design), None).initial_count
    values = [stage.logliks[-1] for stage in maximize_likelihood(design).trace if stage.name == "pilot"]
    assert (np.ptp(values[:initial_count]) > 0.05) == (len(values) > initial_count) == has_restarts
