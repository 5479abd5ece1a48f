"""Estimation of a whole model with structured terms or smooths; independent submodels run on separate threads."""

from dataclasses import replace

from hurdlemix.design.types import Design
from hurdlemix.estimation.combination import combine_solutions
from hurdlemix.estimation.constraints import build_constraints
from hurdlemix.estimation.continuation import Progress
from hurdlemix.estimation.estimability import find_estimable
from hurdlemix.estimation.problems import find_problems
from hurdlemix.estimation.problems.coefficients import refuse_unbounded
from hurdlemix.estimation.result import Estimate, Integration
from hurdlemix.estimation.structured import options
from hurdlemix.estimation.structured.likelihood import select_resolutions
from hurdlemix.estimation.structured.problems import find_structured_problems
from hurdlemix.estimation.structured.restricted import restrict_loglik
from hurdlemix.estimation.structured.solve import StructuredSolution, SubmodelSolver
from hurdlemix.estimation.structured.starts import StructuredStarts
from hurdlemix.latent.process import Resolution
from hurdlemix.likelihood.layout import PART_BY_KEY
from hurdlemix.likelihood.submodel import split_predictor_keys
from hurdlemix.likelihood.values import ParameterValues
from hurdlemix.runtime.threads import map_columns


def fit_structured_model(
    design: Design,
    start: ParameterValues | None,
    progress: Progress,
    is_restricted: bool,
    integration: Integration | None = None,
) -> Estimate:
    """Return the maximum. With `integration`, use its resolutions. The caller sets `np.errstate` and serial BLAS."""
    estimable = find_estimable(design)
    layout, starts = estimable.layout, StructuredStarts(design, estimable, start)
    constraints, key_sets = build_constraints(design, layout), split_predictor_keys(design.spec, layout)

    def find_maximum(keys: str, is_restricted: bool, budget_fraction: float) -> StructuredSolution:
        masks = estimable.term_masks
        solver = SubmodelSolver(design, layout, keys, masks, constraints, is_restricted, progress, budget_fraction)
        return solver.find_maximum(starts, select_resolutions(integration, keys) if integration else None)

    def solve_submodel(keys: str) -> StructuredSolution:
        result = find_maximum(keys, is_restricted, options.RESTRICTED_BUDGET_FRACTION if is_restricted else 1)
        # If the likelihood does not vanish as a coefficient diverges, its integral over the coefficients is infinite.
        if is_restricted and design.spec.options.reml and not result.solution.is_converged:
            unrestricted = find_maximum(keys, False, 1 - options.RESTRICTED_BUDGET_FRACTION)
            if uncertainty := unrestricted.uncertainty:
                solution = restrict_loglik(unrestricted.solution, uncertainty.information, layout, keys)
                return replace(unrestricted, solution=solution)
        return result

    results = map_columns(solve_submodel, key_sets, options.estimate_row_passes(design))
    by_part = {PART_BY_KEY[keys[0]]: result.solution for keys, result in zip(key_sets, results, strict=True)}
    estimate = combine_solutions(
        layout, by_part, starts.first, tuple(stage for each in results for stage in each.trace)
    )
    resolutions: dict[str, tuple[Resolution, ...]] = {}
    for (name, _), resolution in sorted(item for result in results for item in result.resolutions.items()):
        resolutions[name] = (*resolutions.get(name, ()), resolution)
    errors = [result.resolution_error for result in results if result.resolution_error is not None]
    estimate = replace(
        estimate,
        integration=replace(
            estimate.integration, orders=(), resolutions=resolutions, resolution_error=max(errors, default=None)
        ),
        uncertainties=tuple(result.uncertainty for result in results if result.uncertainty),
        sites=tuple(result.sites for result in results),
        budget_fraction=max(result.budget_fraction for result in results),
    )
    refuse_unbounded(design, estimate)
    parameters = {key: value for result in results for key, value in result.process_parameters.items()}
    max_error = options.REPORTED_LOGLIK_ERROR * options.compute_loglik_tolerance(design.rows.row_count)
    problems = find_problems(design, estimable, estimate, list(by_part.values()))
    return replace(
        estimate, problems=(*problems, *find_structured_problems(design.spec, estimate, parameters, max_error))
    )
