"""The log-likelihood at parameters that the user gives."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from hurdlemix.arrays import Floats
from hurdlemix.design.types import Design, FactorSpec
from hurdlemix.distributions import PREDICTOR_KEYS
from hurdlemix.errors import DataError, FitWarning, format_names
from hurdlemix.estimation import options as tolerances
from hurdlemix.estimation.objective import Objective
from hurdlemix.estimation.options import EstimationOptions
from hurdlemix.likelihood.covariance import CovarianceParameterization, LatentClasses
from hurdlemix.likelihood.integrators import IntegratorOptions
from hurdlemix.likelihood.integrators.inner.batches import BatchLimits
from hurdlemix.likelihood.layout import Layout, make_identity_basis
from hurdlemix.likelihood.marginal import MarginalLikelihood, build_likelihoods
from hurdlemix.likelihood.refinement import LikelihoodObjective, QuadratureError, make_initial_objective
from hurdlemix.likelihood.values import ParameterValues
from hurdlemix.optimize import LinearConstraints
from hurdlemix.parameters.conversion import to_finite_array
from hurdlemix.runtime.threads import serial_blas

# At this tolerance a near-normal posterior needs as many nodes as, in a fit, would call for moment matching.
_INTEGRATOR_OPTIONS = IntegratorOptions(
    BatchLimits(interpolation_tolerance=tolerances.GROUP_TOLERANCE, max_aligned_node_count=np.inf)
)


def evaluate_loglik(
    design: Design, values: ParameterValues, by_group: bool = False, effects: Any = None
) -> float | pd.Series:
    """Return the log-likelihood, marginal or conditional on `effects`; in total, or by outermost group."""
    if design.y is None:
        raise DataError("A log-likelihood needs the response: put it left of the ~ and in the table.")
    validate_auxiliary_values(design, values)
    offsets, factors = dict(design.rows.offset), design.spec.factors
    for name, factor in factors.items():
        if effects is not None:
            row_effects = _read_effects(factor, effects, len(factors))[design.rows.codes[name]].T
        elif (masses := values.effects[name].masses) is not None:
            row_effects = values.effects[name].loadings @ masses  # classes are encoded centred on this mean
        else:
            continue
        for effect, column, value in zip(factor.effects, design.rows.random[name].T, row_effects, strict=True):
            offsets[effect.part] = offsets.get(effect.part, 0) + column * value
    design = replace(design, rows=replace(design.rows, offset=offsets))
    layout, theta = _encode_values(values if effects is None else replace(values, effects={}))
    if design.spec.has_latent_terms:
        from hurdlemix.parameters.structured_loglik import evaluate_structured_loglik

        with serial_blas, np.errstate(all="ignore"):
            return evaluate_structured_loglik(design, layout, theta, values, by_group)
    with serial_blas, np.errstate(all="ignore"):
        likelihoods = build_likelihoods(design, layout, {}, _INTEGRATOR_OPTIONS)
        parts, totals = zip(
            *[_refine_order(design, each, theta[each.parameter_indices]) for each in likelihoods], strict=True
        )
    if not by_group:
        return float(sum(totals))
    objective = Objective(design, parts, LinearConstraints.make_empty(len(theta)))
    logliks, outermost = objective.compute_group_logliks(theta), objective.outermost_factor
    index = design.index[design.row_indices] if outermost is None else factors[outermost].levels.set_names(outermost)
    return pd.Series(logliks, index=index, name="loglik")


def validate_auxiliary_values(design: Design, values: ParameterValues) -> None:
    """Refuse a dispersion or shape at which the family is no distribution."""
    family, rows = design.spec.distribution.family, design.rows
    eta = {
        PREDICTOR_KEYS[part]: rows.fixed[part] @ values.coefficients[part] + rows.offset.get(part, 0)
        for part in family.auxiliary_parts
    }
    if reason := family.describe_invalid_predictors(eta, tolerances.INPUT_TOLERANCE):
        raise DataError(f"family={family.name!r} is no distribution with {reason}.")


def _refine_order(design: Design, likelihood: MarginalLikelihood, theta: Floats) -> tuple[LikelihoodObjective, float]:
    """Return the objective at an order within tolerance, and its value extrapolated to the next order."""
    integration, submodel = design.spec.options.integration, likelihood.submodel
    objective = make_initial_objective(likelihood, integration, LinearConstraints.make_empty(len(theta)))
    evaluation = likelihood.evaluate_loglik(theta, objective.order, 0)
    if integration != "auto" or not objective.has_error_estimate:
        return objective, evaluation.value
    max_error = EstimationOptions().compute_loglik_tolerance(submodel.group_count)
    per_group = tolerances.MULTILEVEL_GROUP_TOLERANCE if submodel.outer_terms else tolerances.GROUP_TOLERANCE
    tolerance = QuadratureError(min(per_group * max(submodel.group_count, 10), max_error / 2))
    objective, error, extrapolated = objective.refine_order(theta, evaluation, None, tolerance, np.inf, budget_factor=8)
    if error is None or error.loglik > max_error:
        amount = f"of about {error.loglik:.2g}" if error else "that could not be estimated"
        warnings.warn(f"The node limit leaves this log-likelihood with an error {amount}.", FitWarning, stacklevel=5)
    return objective, extrapolated.value


def _encode_values(values: ParameterValues) -> tuple[Layout, Floats]:
    """Return a layout with no whitening, and `theta` in it."""
    parts, factors, theta = {}, {}, np.zeros(0)
    for name, coefficients in values.coefficients.items():
        parts[name], theta = make_identity_basis(len(theta), len(coefficients)), np.append(theta, coefficients)
    for name, effects in values.effects.items():
        structure = CovarianceParameterization(slice(0), effects.loadings != 0, np.eye(len(effects.loadings)), False)
        segment = effects.loadings[structure.pattern]
        if effects.masses is not None:
            structure = LatentClasses(slice(0), np.ones_like(structure.pattern), structure.whitening, False)
            segment = structure.encode_parameters(effects)
        factors[name] = replace(structure, slice=slice(len(theta), len(theta) + len(segment)))
        theta = np.append(theta, segment)
    return Layout(parts, factors), theta


def _read_effects(factor: FactorSpec, effects: Any, factor_count: int) -> Floats:
    """Return (levels, effects) from the long table of `random_effects()`, a wide one, or a dict of them by factor."""
    labels, subject = [effect.label for effect in factor.effects], f"The effects of {factor.name!r}"
    is_by_factor = isinstance(effects, Mapping) and factor.name in effects and not set(labels) <= set(effects)
    table = pd.DataFrame(effects[factor.name] if is_by_factor else effects)
    if {"group", "level", "part", "term", "estimate"} <= set(table):
        table = table[table["group"] == factor.name]
        table = table.assign(effect=table["part"] + ":" + table["term"])
        table = table.pivot(index="level", columns="effect", values="estimate")
    elif factor_count > 1 and not is_by_factor:
        raise DataError(
            "With several grouping factors, give effects= as fit.random_effects() does, or as a dict by factor."
        )
    elif key := next((name for name in (factor.name, "level") if name in table), None):
        table = table.set_index(key)
    if missing := [label for label in labels if label not in table]:
        raise DataError(f"{subject} lack {format_names(missing)}: give one row per level and one column per effect.")
    table, levels = table.set_axis(table.index.to_flat_index().map(str)), factor.levels.to_flat_index().map(str)
    if table.index.has_duplicates or len(absent := levels.difference(table.index)):
        fault = "repeat a level" if table.index.has_duplicates else f"lack the level {format_names(absent)}"
        raise DataError(f"{subject} {fault}: give one row per level, named in the index or a {factor.name!r} column.")
    return to_finite_array(table.loc[levels, labels], subject)
