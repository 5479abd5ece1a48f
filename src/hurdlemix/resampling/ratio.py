"""The likelihood-ratio test of two nested fits."""

from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.design import expand_weights
from hurdlemix.design.types import Design
from hurdlemix.inference import Fitted
from hurdlemix.inference.joint_tests import NullDistribution
from hurdlemix.likelihood.values import ParameterValues
from hurdlemix.resampling.contrasts import compute_added_coefficient_null, count_added_coefficients
from hurdlemix.resampling.nesting import ChiSquaredMixture
from hurdlemix.resampling.refits import Seed, drop_source_table, refit_response, run_simulations

ZERO_TOLERANCE = 1e-4  # a smaller statistic is the optimiser's rounding of 0
# Two integration rules may disagree by this much; beyond it the larger fit missed its maximum.
INTEGRATION_TOLERANCE = 0.05


def compute_ratio_test(
    small: Fitted,
    large: Fitted,
    null: ChiSquaredMixture,
    corrected: bool,
    bootstrap: int,
    seed: Seed,
    executor: Executor | None,
) -> dict[str, Any]:
    """Return the `statistic`, its `df`, the `p_value`, and a description of its `null` distribution."""
    raw_statistic = 2 * (large.estimate.loglik - small.estimate.loglik)
    statistic = 0.0 if -INTEGRATION_TOLERANCE < raw_statistic < ZERO_TOLERANCE else raw_statistic
    test = {"statistic": statistic, "df": large.estimate.n_params - small.estimate.n_params}
    if not (small.estimate.converged and large.estimate.converged):
        return test | {"null": "none: a fit did not converge"}
    if (small.spec.factors or small.spec.has_latent_terms) and uses_laplace(small) != uses_laplace(large):
        return test | {"null": "none: only one fit uses Laplace's approximation"}
    if statistic < 0:
        return test | {"null": "none: the larger model has the lower likelihood"}
    if large.spec.options.uses_sandwich:
        return test | _compute_rao_scott_test(small, large, null, statistic, corrected)
    if not bootstrap:
        return test | _compute_p_value(small, large, null, statistic, corrected)

    designs = [drop_source_table(expand_weights(fit.require_design("compare"))) for fit in (small, large)]
    starts = [_select_start(small), _select_start(large)]
    compute_statistic = partial(_compute_statistic, list(zip(designs, starts, strict=True)))
    values, resolutions = small.estimate.finite_values, small.estimate.integration.resolutions
    refits = run_simulations(
        compute_statistic, designs[0], values, bootstrap, seed, executor, "Bootstrap test", resolutions
    )
    refits.warn_of_failures(0.01, "and the p-value rests on the others")
    exceedance_count = len(refits.results) if statistic == 0 else np.sum(np.array(refits.results) >= statistic)
    source = f"bootstrap: {len(refits.results)} refits, {refits.failure_count} failed"
    return test | {"p_value": (1 + exceedance_count) / (1 + len(refits.results)), "null": source}


def uses_laplace(fit: Fitted) -> bool:
    """Whether the fit asked for Laplace's approximation, which is adaptive quadrature with one node."""
    return fit.spec.options.integration in ("laplace", 1)


def _compute_p_value(
    small: Fitted, large: Fitted, null: ChiSquaredMixture, statistic: float, corrected: bool
) -> dict[str, Any]:
    adjusted = compute_added_coefficient_null(small, large) if corrected else NullDistribution()
    if len(null.weights) == 1 and np.isfinite(adjusted.df):
        test = adjusted.test_likelihood_ratio(statistic, *null.weights)
        return {"p_value": test.p_value, "null": f"F({test.df}, {test.den_df:.1f})"}
    # A mixture has no F form, so the added coefficients supply a Bartlett factor.
    suffix = f", scaled by {adjusted.inflation:.2f}" if null.weights and adjusted.inflation > 1.005 else ""
    return {"p_value": null.compute_p_value(statistic / adjusted.inflation), "null": f"{null}{suffix}"}


def _compute_rao_scott_test(
    small: Fitted, large: Fitted, null: ChiSquaredMixture, statistic: float, corrected: bool
) -> dict[str, Any]:
    added_count = count_added_coefficients(small, large)
    if list(null.weights) != [added_count] or added_count != large.estimate.n_params - small.estimate.n_params:
        return {"null": "none: the design-adjusted test is for fixed terms only"}
    adjusted = compute_added_coefficient_null(small, large, corrected)
    p_value = adjusted.test_likelihood_ratio(statistic, added_count).p_value
    return {"p_value": p_value, "null": f"Rao-Scott, design effect {adjusted.inflation:.2f}, {adjusted.df:.1f} df"}


def _select_start(fit: Fitted) -> ParameterValues | None:
    """Return a warm start, or `None` for shared effects, whose local maxima would bias the statistics downwards."""
    couplings = [factor.coupling for factor in fit.spec.factors.values()]
    couplings += [term.coupling for term in fit.spec.structured.values()]
    return None if "shared" in couplings else fit.estimate.finite_values


def _compute_statistic(models: list[tuple[Design, ParameterValues | None]], y: Floats) -> float:
    small, large = (refit_response(design, y, start, needs_covariance=False)[1].loglik for design, start in models)
    return 2 * (large - small)
