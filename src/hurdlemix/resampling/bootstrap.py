"""Percentile intervals from refits to data simulated from the fit."""

import math
from concurrent.futures import Executor
from functools import partial
from numbers import Integral

import numpy as np
import pandas as pd
from scipy import special

from hurdlemix.arrays import Floats
from hurdlemix.design import expand_weights
from hurdlemix.design.types import Design
from hurdlemix.inference import Fitted
from hurdlemix.likelihood.values import ParameterValues
from hurdlemix.resampling.refits import Seed, drop_source_table, refit_response, run_simulations
from hurdlemix.resampling.targets import Target, extract_target_values


def compute_bootstrap_intervals(
    fit: Fitted,
    table: pd.DataFrame,
    targets: list[Target],
    level: float,
    corrected: bool,
    n: int,
    seed: Seed,
    executor: Executor | None,
) -> pd.DataFrame:
    if not isinstance(n, Integral) or n < 2:
        raise ValueError(f"n must be a whole number of refits, at least 2, not {n!r}.")
    design, values = drop_source_table(expand_weights(fit.require_design("The bootstrap"))), fit.estimate.finite_values
    refit, resolutions = partial(_refit_values, design, values, targets), fit.estimate.integration.resolutions
    refits = run_simulations(refit, design, values, n, seed, executor, "Bootstrap", resolutions)
    refits.warn_of_failures((1 - level) / 2, "enough to move the limits, which rest on the others")
    draws = np.array(refits.results).T
    rows = zip(draws, table["estimate"], targets, strict=True)
    summaries = np.array([_summarize_draws(*row, level, corrected) for row in rows]).reshape(-1, 3)
    is_shape = table["part"].eq("shape").to_numpy()
    summaries[is_shape, 1:] = summaries[is_shape, 1:].clip(*fit.spec.distribution.family.shape_bounds)
    return table.assign(
        std_error=summaries[:, 0],
        conf_low=summaries[:, 1],
        conf_high=summaries[:, 2],
        failed=refits.failure_count + np.isnan(draws).sum(axis=1),
        diverged=np.isinf(draws).sum(axis=1),
    )


def _refit_values(design: Design, start: ParameterValues, targets: list[Target], y: Floats) -> Floats:
    return extract_target_values(design.spec, refit_response(design, y, start, needs_covariance=False)[1], targets)


def _summarize_draws(draws: Floats, estimate: float, target: Target, level: float, corrected: bool) -> list[float]:
    """Return the standard error and the two limits, from one target's `draws` (refit_count,)."""
    draws = np.sort(draws[~np.isnan(draws)])
    finite = draws[np.isfinite(draws)]
    if not np.isfinite(estimate) or len(finite) < 2:
        return [np.nan] * 3  # data simulated at a limit only repeat that limit
    z = special.ndtri((1 + level) / 2)
    bias = 0.0
    if corrected and target.kind == "sd" and estimate > 1e-3 * finite.std():
        # The estimate is too low, and its refits lower again: Efron's bias correction moves the quantiles up.
        bias = special.ndtri((np.sum(draws < estimate) + 0.5) / (len(draws) + 1))
    ranks = (len(draws) + 1) * special.ndtr(2 * bias + np.array([-z, z]))
    low = draws[np.clip(math.floor(ranks[0] + 1e-9), 1, len(draws)) - 1]
    high = draws[np.clip(math.ceil(ranks[1] - 1e-9), 1, len(draws)) - 1]
    if target.kind == "coefficient":
        # The refits take the fitted variances as known, just as Wald's z does, and need the same widening.
        low, high = estimate + (np.array([low, high]) - estimate) * target.compute_multiplier(level) / z
    elif target.kind == "sd":
        high *= target.inflation**0.5
    return [finite.std(ddof=1), low, high]
