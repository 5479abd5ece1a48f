"""Optimisations that did not converge, and integrals that missed their tolerance."""

from collections.abc import Iterator

from hurdlemix.errors import Problem
from hurdlemix.estimation.continuation import Solution
from hurdlemix.estimation.options import MAX_STD_ERROR_CHANGE


def find_numerical_problems(solution: Solution, integration: str | int) -> Iterator[Problem]:
    result, error = solution.result, solution.error
    methods = ", and ".join(f"{method} over {name!r}" for name, method in solution.methods.items())
    if not solution.is_converged:
        reason = f"{result.termination.value}, with a predicted increase of {result.predicted_increase:.2g}"
        if result.is_converged:
            reason = "the maximum moves with more nodes" if result.is_local_maximum else "the Hessian is indefinite"
        remedy = "Use integration='auto', simplify" if solution.methods and integration != "auto" else "Simplify"
        yield Problem(
            "not_converged",
            f"Maximisation of the log-likelihood did not converge: {reason}. Do not report these estimates. {remedy} "
            "the random effects, drop terms that few rows inform, or change family=.",
        )
    elif solution.is_noisy:
        shift = f"{error.estimate_shift:.2g} standard errors" if error else "an amount that could not be estimated"
        yield Problem(
            "integration",
            f"Integration by {methods} gave a noisy or flat log-likelihood, or exhausted the cost budget. The Hessian "
            f"and the standard errors are approximate, and estimates may be off by {shift}. Remove random slopes or "
            "change family=.",
        )
    if solution.is_converged and solution.is_unbounded:
        yield Problem(
            "weak_identification",
            "The estimates are a local maximum. The likelihood is higher where the residual variance tends to zero, "
            "because the model can fit some positive amounts exactly: use fewer terms in the formula and in "
            "dispersion=, or more data.",
        )
    if not solution.is_accurate and not solution.is_noisy:
        detail = "its error could not be estimated within the node limit"
        if error:
            detail = (
                f"the estimated error is {error.loglik:.2g} in the log-likelihood, and in the estimates up to "
                f"{error.estimate_shift:.2g} standard errors"
            )
        yield Problem(
            "integration",
            f"Integration by {methods} missed its tolerance: {detail}. If that matters, remove random slopes, use "
            "coupling='independent', or set integration= to more nodes.",
        )
    if error and error.std_error_change > MAX_STD_ERROR_CHANGE:
        amount = f"up to {error.std_error_change:.0%}" if error.std_error_change < 1 else "over 100%"
        yield Problem(
            "integration",
            f"Standard errors from {methods} are approximate: more nodes change them by {amount}. Use profile or "
            "bootstrap intervals, or simplify the random effects.",
        )
    if solution.is_variance_penalized:
        yield Problem(
            "integration",
            "The posterior of the crossed random effects has a nearly singular Hessian, where Laplace's approximation "
            "overstates the likelihood. It was penalised, so the estimates are approximate. Make the factor with "
            "fewest levels a fixed effect, or change family=.",
        )
