"""Maximum-likelihood estimation of a whole model, one independent submodel at a time."""

from dataclasses import replace
from functools import partial

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design import require_fittable
from hurdlemix.design.types import Design
from hurdlemix.estimation.combination import combine_solutions
from hurdlemix.estimation.constraints import build_constraints
from hurdlemix.estimation.continuation import Continuation, Progress, Solution
from hurdlemix.estimation.estimability import find_estimable
from hurdlemix.estimation.interpolation import has_interpolated_rows
from hurdlemix.estimation.multistart import MultiStart
from hurdlemix.estimation.options import EstimationOptions
from hurdlemix.estimation.problems import find_problems
from hurdlemix.estimation.problems.coefficients import refuse_unbounded
from hurdlemix.estimation.result import Estimate, Stage
from hurdlemix.estimation.starts import StartGenerator
from hurdlemix.likelihood.layout import PART_BY_KEY
from hurdlemix.likelihood.marginal import MarginalLikelihood
from hurdlemix.likelihood.refinement import QuadratureError, make_initial_objective
from hurdlemix.likelihood.submodel import make_submodel_builders
from hurdlemix.likelihood.values import ParameterValues
from hurdlemix.runtime.threads import serial_blas


def maximize_likelihood(
    design: Design,
    start: ParameterValues | None = None,
    progress: Progress = None,
    options: EstimationOptions | None = None,
    is_restricted: bool = False,
    finds_modes: bool = False,
) -> Estimate:
    """Maximise the likelihood of `design`, from `start` if given.

    `is_restricted` asks for REML, and needs structured terms or smooths; `inference.reml` handles the other models.
    `finds_modes` asks for `Estimate.modes`, which cost little while the integrators' warm starts exist.
    """
    require_fittable(design)
    if design.spec.has_latent_terms:
        from hurdlemix.estimation.structured.fit import fit_structured_model

        with serial_blas, np.errstate(all="ignore"):
            return fit_structured_model(design, start, progress, is_restricted)
    assert not is_restricted
    finds_modes = finds_modes and not design.spec.options.classes
    with serial_blas, np.errstate(all="ignore"):
        return _fit_submodels(design, start, progress, options or EstimationOptions(), finds_modes)


def _fit_submodels(
    design: Design, start: ParameterValues | None, progress: Progress, options: EstimationOptions, finds_modes: bool
) -> Estimate:
    estimable, integration = find_estimable(design), design.spec.options.integration
    layout, starts = estimable.layout, StartGenerator(design, estimable, start)
    constraints = build_constraints(design, layout)
    builders = make_submodel_builders(design, layout, estimable.term_masks)
    group_count = max((len(factor.levels) for factor in design.spec.factors.values()), default=0)
    loglik_tolerance = options.compute_loglik_tolerance(group_count) / len(builders)
    tolerance = QuadratureError(loglik_tolerance, options.estimate_tolerance, options.std_error_tolerance)
    budget = total_budget = max(options.max_cost, options.max_cost_per_row * design.rows.row_count)
    solutions: dict[str, Solution] = {}
    trace: list[Stage] = []
    latent_modes: list[tuple[str, Ints, Floats]] = []
    # The occurrence submodel is the cheaper, so it goes first and leaves the rest of its budget to the other.
    for keys, build_submodel in reversed(builders.items()):
        likelihood = MarginalLikelihood(build_submodel(), layout)
        objective = make_initial_objective(
            likelihood, integration, constraints.select_parameters(likelihood.parameter_indices)
        )
        max_cost = budget / (len(builders) - len(solutions))
        is_adaptive = integration == "auto" and objective.has_error_estimate
        if is_adaptive:
            likelihood.max_evaluation_cost = max(options.trial_fraction * max_cost, options.exploration_cost)
        interpolates = partial(has_interpolated_rows, design, layout, starts.first, likelihood.parameter_indices)
        continuation = Continuation(
            likelihood, tolerance, is_adaptive, max_cost, options, starts.sort_classes, interpolates, progress, trace
        )
        solution = MultiStart(objective, starts, continuation).find_best_solution()
        solutions = {PART_BY_KEY[keys[0]]: solution} | solutions
        latent_modes += _find_latent_modes(likelihood, solution) if finds_modes else []
        budget -= min(likelihood.cost, max_cost)
        del likelihood, objective, continuation  # so that only one submodel's rows are in memory
    result = combine_solutions(layout, solutions, starts.first, tuple(trace))
    refuse_unbounded(design, result)
    problems = find_problems(design, estimable, result, list(solutions.values()))
    modes = _combine_modes(result, latent_modes)
    return replace(result, problems=problems, modes=modes, budget_fraction=1 - budget / max(total_budget, 1))


def _find_latent_modes(likelihood: MarginalLikelihood, solution: Solution) -> list[tuple[str, Ints, Floats]]:
    """Return each factor's name, its latents' indices, and their modes, shape (level_count, latent_count)."""
    modes = likelihood.integrator.find_modes(likelihood.compute_linear_parameters(solution.result.theta))
    factors = likelihood.submodel.factors
    return [(factor.name, factor.latent_indices, each) for factor, each in zip(factors, modes, strict=True)]


def _combine_modes(estimate: Estimate, latent_modes: list[tuple[str, Ints, Floats]]) -> dict[str, Floats]:
    modes: dict[str, Floats] = {}
    for name, latent_indices, latents in latent_modes:
        loadings = estimate.values.effects[name].loadings
        modes[name] = modes.get(name, 0) + latents @ loadings[:, latent_indices].T
    return modes
