"""Refits of a model to simulated responses, with failures counted."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Generic, TypeVar

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.design import replace_response
from hurdlemix.design.encoding import count_design_columns
from hurdlemix.design.types import Design
from hurdlemix.errors import DataError, FitWarning
from hurdlemix.estimation import Estimate
from hurdlemix.estimation.options import EstimationOptions
from hurdlemix.inference import simulate_responses
from hurdlemix.inference.fitted import Fitted
from hurdlemix.inference.reml import estimate_parameters
from hurdlemix.inference.separation import RefitError
from hurdlemix.latent.process import Resolution
from hurdlemix.likelihood.values import ParameterValues
from hurdlemix.runtime.workers import map_each

Result = TypeVar("Result")
Seed = int | np.random.Generator | None

NUMERICAL_ERRORS = (ArithmeticError, np.linalg.LinAlgError)

# These two settings serve only the standard errors. The last Newton step is taken, so estimates err by its square.
_POINT_ESTIMATE_OPTIONS = EstimationOptions(
    min_step_tolerance=EstimationOptions.step_tolerance, std_error_tolerance=np.inf
)


@dataclass(frozen=True)
class Refits(Generic[Result]):
    """The results of the successful refits, in order, and the count of each reason for failure."""

    results: list[Result]
    failures: Counter[str]

    @property
    def failure_count(self) -> int:
        return self.failures.total()

    def warn_of_failures(self, tolerated_fraction: float, consequence: str) -> None:
        total = self.failure_count + len(self.results)
        if self.failure_count > tolerated_fraction * total:
            reason = self.failures.most_common(1)[0][0]
            message = (
                f"{self.failure_count} of {total} refits failed, {consequence}. The most frequent reason: {reason}"
            )
            warnings.warn(message, FitWarning, stacklevel=4)


def drop_source_table(design: Design) -> Design:
    """Return the design as a worker receives it, so that refits in this process get the same input."""
    return replace(design, source=None)


def count_design_elements(design: Design) -> int:
    return design.rows.row_count * count_design_columns(design.spec)


def refit_response(
    design: Design, y: Floats, start: ParameterValues | None, needs_covariance: bool = True
) -> tuple[Design, Estimate]:
    """Return the design with a new response, and its converged estimate."""
    try:
        new_design = replace_response(design, y)
        result = estimate_parameters(new_design, start, options=None if needs_covariance else _POINT_ESTIMATE_OPTIONS)
    except DataError as error:
        raise RefitError(str(error)) from None
    if not result.converged:
        raise RefitError("The optimiser did not converge.")
    if new_design.sampling is not None and needs_covariance:
        result = Fitted(new_design.spec, result, new_design, new_design.nobs).apply_sandwich(new_design).estimate
    return new_design, result


def run_simulations(
    analyze: Callable[[Floats], Result],
    design: Design,
    values: ParameterValues,
    n: int,
    seed: Seed,
    executor: Executor | None,
    title: str,
    resolutions: Mapping[str, tuple[Resolution, ...]] | None = None,
) -> Refits[Result]:
    """Apply `analyze` to `n` responses drawn by `simulate_responses`, for an unweighted design.

    Each draw has its own stream, keyed by the seed and its index, so it is the same on any worker.
    """
    if isinstance(n, bool) or not isinstance(n, Integral) or n < 1:
        raise ValueError(f"The number of simulations must be a whole number of at least 1, not {n!r}.")
    entropy = np.random.default_rng(seed).integers(2**63, size=2).tolist()
    simulate = partial(simulate_responses, design.spec, design.rows, values, n=1, resolutions=resolutions)
    run_replicate = partial(_run_replicate, analyze, simulate, entropy)
    attempts = map_each(
        run_replicate, range(n), title=title, element_count=count_design_elements(design), executor=executor
    )
    failures = Counter(attempt.reason for attempt in attempts if isinstance(attempt, _Failure))
    if failures.total() == n:
        raise DataError(f"All {n} refits failed. The most frequent reason: {failures.most_common(1)[0][0]}")
    return Refits([attempt for attempt in attempts if not isinstance(attempt, _Failure)], failures)


@dataclass(frozen=True)
class _Failure:
    reason: str


def _run_replicate(
    analyze: Callable[[Floats], Result],
    simulate: Callable[[np.random.Generator], Floats],
    entropy: list[int],
    number: int,
) -> Result | _Failure:
    rng = np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=(number,)))
    y = simulate(rng)[:, 0]
    try:
        return analyze(y)
    except NUMERICAL_ERRORS as error:
        return _Failure(str(error))
