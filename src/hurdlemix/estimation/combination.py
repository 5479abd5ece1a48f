"""Assembling the solutions of independent submodels into one estimate."""

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.estimation.continuation import Solution
from hurdlemix.estimation.options import ZERO_LOADING
from hurdlemix.estimation.result import Estimate, Integration, Stage
from hurdlemix.likelihood.layout import Layout


def combine_solutions(
    layout: Layout, by_part: dict[str, Solution], start: Floats, trace: tuple[Stage, ...]
) -> Estimate:
    """Return the estimate, without its problems, from each submodel's solution by the name of its first part."""
    solutions = list(by_part.values())
    # Submodels share no parameter, so each one's vectors are embedded in `theta` by columns of the identity.
    embedded = [(np.eye(layout.size)[:, each.parameter_indices], each.result) for each in solutions]
    theta = np.sum([embedding @ result.theta for embedding, result in embedded], axis=0)
    factor = np.hstack([embedding @ result.covariance_factor for embedding, result in embedded])
    normals = np.hstack([embedding @ result.active_normals for embedding, result in embedded])
    is_sd_bound = np.abs(normals[layout.fixed_size :]).sum(axis=0) > 0.5  # an SD at `MAX_SD` has no standard error
    null_space = np.hstack(
        [*(embedding @ result.null_space for embedding, result in embedded), normals[:, is_sd_bound]]
    )
    if layout.is_linear:
        loadings, std_errors = theta[layout.fixed_size :], np.linalg.norm(factor[layout.fixed_size :], axis=1)
        loadings[np.abs(loadings) < ZERO_LOADING * np.minimum(std_errors, 1)] = 0
    methods = {}
    for name in (*layout.factors, *layout.structured):
        by_method = {part: each.methods[name] for part, each in by_part.items() if name in each.methods}
        labelled = " and ".join(f"{method} ({part})" for part, method in by_method.items())
        methods[name] = labelled if len(set(by_method.values())) > 1 else next(iter(by_method.values()))
    errors = [each.error.loglik for each in solutions if each.error]
    return Estimate(
        layout=layout,
        theta=theta,
        theta_covariance=factor @ factor.T,
        null_space=null_space,
        active_normals=normals[:, ~is_sd_bound],
        displacement=theta - start,
        loglik=float(sum(each.loglik for each in solutions)),
        converged=all(each.is_converged for each in solutions),
        integration=Integration(
            methods, float(sum(errors)) if errors else None, tuple(each.order for each in solutions)
        ),
        problems=(),
        trace=trace,
    )
