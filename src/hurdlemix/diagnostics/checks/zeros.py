"""Checks of the proportion of zeros and of the calibration of P(Y > 0), given the random effects."""

from collections.abc import Iterator
from functools import partial
from operator import methodcaller

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.design.types import Spec
from hurdlemix.diagnostics.checks.advice import suggest_classes
from hurdlemix.diagnostics.checks.result import CheckResult
from hurdlemix.diagnostics.responses import Responses
from hurdlemix.diagnostics.score_tests import ScoreTestContext, Statistic


def make_zeros_result(spec: Spec, z: float, observed: float, expected: float, scope: str) -> CheckResult:
    """Return the result for the overall proportion of zeros, in either scope."""
    if spec.options.zeros == "hurdle":
        advice = f"Try another link=. {suggest_classes(spec) if spec.factors else ''}".strip()
    elif spec.options.zeros == "plain" and z > 0:
        advice = "Try zeros='hurdle' or zeros='inflated'."
    else:
        advice = "Try zeros='hurdle', which allows any proportion of zeros."
    direction = "many" if z > 0 else "few"
    diagnosis = f"There are too {direction} zeros: {observed:.1%} of rows, against {expected:.1%} expected."
    alternative = "too many or too few zeros"
    return CheckResult("zeros", "occurrence", Statistic.from_z(z), alternative, diagnosis, advice, scope=scope)


def check_zeros(context: ScoreTestContext) -> Iterator[CheckResult]:
    """Test the proportion of zeros, and the calibration of P(Y > 0) over its range."""
    if "occurrence" not in context.parts:
        return
    spec, observed = context.design.spec, context.observed
    z = 0.0 - context.compute_indicator_z(methodcaller("compute_residual", "occurrence"))  # 0.0 - 0.0 is not -0.0
    zero_fraction = context.average_rows(observed.y[0] == 0)
    expected_fraction = 1 - context.average_rows(observed.positive_probability)
    yield make_zeros_result(spec, z, zero_fraction, expected_fraction, "group")

    probability = spec.distribution.compute_expectation(
        "occurrence", context.sampler.fixed_predictors, context.design.rows.trials
    )
    low, high = np.quantile(probability, [0.02, 0.98])
    if high - low < 1e-3:
        return
    position = np.clip((probability - low) / (high - low), 0, 1)

    def compute_moment(order: int, responses: Responses) -> Floats:
        return responses.compute_residual("occurrence") * np.cos(order * np.pi * position)

    components = context.compute_components(*(partial(compute_moment, order) for order in (1, 2, 3)))
    is_hurdle = spec.options.zeros == "hurdle"
    yield CheckResult(
        "calibration",
        "occurrence",
        Statistic.from_components(components),
        "a miscalibrated P(Y > 0)",
        "The fitted P(Y > 0) is too high over part of its range and too low over another.",
        "Try another link=, or more flexible terms in occurrence=." if is_hurdle else "Try zeros='hurdle'.",
    )
