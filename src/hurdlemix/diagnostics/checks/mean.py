"""Checks that the model reproduces the mean response, which maximum likelihood does not guarantee."""

from collections.abc import Iterator

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.design.types import Spec
from hurdlemix.diagnostics.checks.advice import suggest_classes, suggest_families
from hurdlemix.diagnostics.checks.result import CheckResult
from hurdlemix.diagnostics.fitted_rows import get_estimable_mask
from hurdlemix.diagnostics.responses import Responses
from hurdlemix.diagnostics.score_tests import ScoreTestContext, Statistic


def make_mean_result(spec: Spec, statistic: Statistic, observed: float, expected: float, scope: str) -> CheckResult:
    """Return the result for the mean response, in either scope."""
    if scope == "population":
        subject, advice = "population mean", f"Try scope='group' for the observed groups. {suggest_classes(spec)}"
    else:
        subject, advice = "mean", suggest_families(spec)
    diagnosis = (
        f"The model's {subject} is {expected:,.5g}, but the observed mean is {observed:,.5g}, so predicted means "
        "and their differences are biased."
    )
    return CheckResult("mean", "both", statistic, f"a biased {subject}", diagnosis, advice.strip(), scope=scope)


def check_mean(context: ScoreTestContext) -> Iterator[CheckResult]:
    """Test the sum of `y - E[Y | effects]` over the rows whose mean is estimable.

    Each residual is rescaled to zero random effects. Otherwise the largest group would dominate the sum.
    """
    design, distribution = context.design, context.design.spec.distribution
    row_mask = get_estimable_mask(context.fit, design) | (context.sampler.y > 0)
    typical_mean = distribution.compute_expectation(
        "positive_mean", context.sampler.fixed_predictors, design.rows.trials
    )

    def compute_residuals(responses: Responses) -> Floats:
        weights = typical_mean / distribution.compute_expectation("positive_mean", responses.eta, responses.trials)
        return np.where(row_mask, weights * (responses.y - responses.mean), 0)

    # The score tests' variance floor assumes residuals of order 1.
    scale = np.median(typical_mean[context.sampler.y > 0])
    z = context.compute_z(lambda responses: compute_residuals(responses) / scale)
    observed, expected = (context.average_rows(each, row_mask) for each in (context.sampler.y, context.observed.mean))
    yield make_mean_result(design.spec, Statistic.from_z(z), observed, expected, "group")
