"""The log-likelihood of a model with structured terms, at parameters that the user gives."""

import warnings
from dataclasses import replace

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.design.types import Design
from hurdlemix.errors import DataError, FitWarning
from hurdlemix.estimation.objective import make_cluster_error
from hurdlemix.estimation.structured import options
from hurdlemix.estimation.structured.likelihood import make_site_integrator
from hurdlemix.estimation.structured.resolution import is_exact, iterate_resolutions
from hurdlemix.likelihood.gaussian.submodel import LatentSubmodel
from hurdlemix.likelihood.integrators.sites import SiteTolerance
from hurdlemix.likelihood.layout import PART_BY_KEY, Layout
from hurdlemix.likelihood.process_layout import make_process_layouts
from hurdlemix.likelihood.submodel import split_predictor_keys
from hurdlemix.likelihood.values import ParameterValues

_RESOLUTION_TOLERANCE = 0.1  # of the log-likelihood
_MAX_SWEEP_COST = 3 * options.MAX_SWEEP_COST  # one evaluation can afford more knots than a fit


def evaluate_structured_loglik(
    design: Design, layout: Layout, theta: Floats, values: ParameterValues, by_group: bool
) -> float:
    """Return the log-likelihood, where `layout` and `theta` encode all of `values` but the structured terms."""
    if by_group:
        raise make_cluster_error(design.spec)
    layout = replace(layout, structured=make_process_layouts(design, layout.size))
    encoded = [term.encode_values(values.structured[name]) for name, term in layout.structured.items()]
    parameters = layout.compute_linear_parameters(np.concatenate([theta, *encoded]))
    return sum(
        _evaluate_submodel(design, layout, parameters, keys) for keys in split_predictor_keys(design.spec, layout)
    )


def _evaluate_submodel(design: Design, layout: Layout, parameters: Floats, predictor_keys: str) -> float:
    value, change, sites, tolerance = np.inf, np.inf, None, SiteTolerance(options.POSTERIOR_RESIDUAL)
    for resolutions in iterate_resolutions(design.spec, {PART_BY_KEY[key] for key in predictor_keys}):
        submodel = LatentSubmodel(design, layout, predictor_keys, {}, resolutions)
        integrator = make_site_integrator(design, submodel)
        integrator.increase_order()
        if (evaluation := integrator.evaluate_loglik(parameters, sites, tolerance)) is None:
            raise DataError(
                "The log-likelihood cannot be computed at these parameters: use values nearer to the estimates."
            )
        value, change, sites = evaluation.value, abs(evaluation.value - value), evaluation.fixed_point.next_sites
        if change < _RESOLUTION_TOLERANCE or is_exact(resolutions):
            break
        if 4 * submodel.sweep_cost > _MAX_SWEEP_COST:
            message = f"At the limit on knots, their last doubling changed this log-likelihood by {change:.2g}."
            warnings.warn(message + " Give resolution= to fix the approximation.", FitWarning, stacklevel=6)
            break
    return value
