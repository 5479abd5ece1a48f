"""The problems that qualify a fit, found from its design and its estimate."""

from hurdlemix.design.types import Design
from hurdlemix.errors import Problem
from hurdlemix.estimation.continuation import Solution
from hurdlemix.estimation.estimability import Estimable
from hurdlemix.estimation.problems import coefficients, numerics, sample_size, variances
from hurdlemix.estimation.result import Estimate


def find_problems(
    design: Design, estimable: Estimable, estimate: Estimate, solutions: list[Solution]
) -> tuple[Problem, ...]:
    """Return the problems, the most serious first."""
    integration = design.spec.options.integration
    return (
        *(problem for solution in solutions for problem in numerics.find_numerical_problems(solution, integration)),
        *coefficients.find_separated(design, estimable, estimate),
        *coefficients.find_nonestimable(design, estimate),
        *coefficients.find_limits(design, estimate),
        *variances.find_variance_boundaries(design, estimate),
        *variances.find_unidentified(design, estimate),
        *sample_size.find_small_samples(design, estimate),
        *design.problems,
    )
