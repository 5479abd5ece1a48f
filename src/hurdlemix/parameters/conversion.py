"""Conversion between parameters by name, as users give them, and arrays in the model's order."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from hurdlemix.arrays import Floats
from hurdlemix.design.types import FactorSpec, Spec
from hurdlemix.distributions import PREDICTOR_KEYS
from hurdlemix.errors import DataError, format_names, suggest_name
from hurdlemix.estimation.options import INPUT_TOLERANCE
from hurdlemix.likelihood.covariance import compute_pivoted_cholesky
from hurdlemix.likelihood.values import EffectDistribution, ParameterValues, ProcessValues

_CORRELATION_RULES: dict[str, tuple[Callable[[Floats], Any], str]] = {
    "correlated": (lambda x: np.abs(x) <= 1, "from -1 to 1"),
    "independent": (lambda x: x == 0, "which is 0 with independent coupling"),
    "shared": (lambda x: np.abs(x) == 1, "which is 1 or -1 with shared coupling"),
}


@dataclass(frozen=True)
class Parameters:
    """Values for all of a model's parameters, to compute a likelihood at or to simulate from.

    A fit's own `parameters` reproduce it with finite numbers: a coefficient that is NaN in `coefficients()` is 0
    here, and one that diverges is large.

    Attributes:
        count: The count part's coefficients, by the term names of `coefficients()`.
        occurrence: The occurrence part's, for P(Y > 0).
        dispersion: The dispersion's, on the log scale.
        covariance: For each grouping factor, its effects' covariance matrix, count effects first.
        classes: In place of `covariance`: a table with one row per class, a `mass` column, and a column for each
            effect, named like `count:Intercept`.
        structured: For each structured term as written, a dict with its `sd` in each part, its `rho` or `range` for
            each of its processes, and the `correlation` between the parts (0 by default, or 1 if shared). One number
            stands for both parts. Each smooth, named like `count:s(x)`, has an `sd`: the root mean square of its
            nonlinear part under the prior.
        shape: The shape's coefficients, such as `{"power": 1.5}`, if the family has a shape.
    """

    count: Mapping[str, float] = field(default_factory=dict)
    occurrence: Mapping[str, float] = field(default_factory=dict)
    dispersion: Mapping[str, float] = field(default_factory=dict)
    covariance: Mapping[str, Any] = field(default_factory=dict)
    classes: Mapping[str, Any] = field(default_factory=dict)
    structured: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    shape: Mapping[str, float] = field(default_factory=dict)


def to_parameters(spec: Spec, values: ParameterValues) -> Parameters:
    fields: dict[str, dict[str, Any]] = {"covariance": {}, "classes": {}}
    for name, part in spec.parts.items():
        fields[name] = dict(zip(part.columns, values.coefficients[name].tolist(), strict=True))
    for name, factor in spec.factors.items():
        effects, labels = values.effects[name], [effect.label for effect in factor.effects]
        if effects.masses is None:
            fields["covariance"][name] = pd.DataFrame(effects.covariance, index=labels, columns=labels)
        else:
            fields["classes"][name] = pd.DataFrame(
                {"mass": effects.masses, **dict(zip(labels, effects.loadings, strict=True))}
            )
    fields["structured"] = {
        name: _describe_process(spec, name, values.structured[name]) for name in (*spec.structured, *spec.smooths)
    }
    return Parameters(**fields)


def to_values(spec: Spec, parameters: Parameters, with_effects: bool = True) -> ParameterValues:
    """Check `parameters` against the model and put them in its order."""
    if not isinstance(parameters, Parameters):
        raise DataError(
            f"The values must be an hm.Parameters, such as fit.parameters, not a {type(parameters).__name__}."
        )
    coefficients = {}
    for name in PREDICTOR_KEYS:
        supplied = dict(_default_to_empty(getattr(parameters, name)))
        columns = spec.parts[name].columns if name in spec.parts else ()
        _validate_names(f"{name} coefficient", supplied, columns)
        if name in spec.parts:
            coefficients[name] = to_finite_array([supplied[column] for column in columns], f"The {name} coefficients")
    if not with_effects:
        return ParameterValues(coefficients, {})
    normal, discrete = _default_to_empty(parameters.covariance), _default_to_empty(parameters.classes)
    _validate_names("covariance or classes for the grouping factor", [*normal, *discrete], list(spec.factors))
    if discrete and (len(spec.factors) > 1 or normal):
        raise DataError("Classes are for a model with one grouping factor, and take the place of its covariance.")
    effects = {
        name: _read_classes(factor, discrete[name]) if name in discrete else _read_covariance(factor, normal[name])
        for name, factor in spec.factors.items()
    }
    processes, names = _default_to_empty(parameters.structured), [*spec.structured, *spec.smooths]
    _validate_names("structured term or smooth", processes, names)
    if discrete and names:
        raise DataError("Classes cannot be combined with structured terms or smooths: give a covariance.")
    return ParameterValues(coefficients, effects, {name: _read_process(spec, name, processes[name]) for name in names})


def _default_to_empty(supplied: Any) -> Any:
    return {} if supplied is None else supplied


def _validate_names(subject: str, supplied: Any, expected: Any) -> None:
    for name in supplied:
        if name not in expected:
            remedy = f"it has {format_names(expected)}" if len(expected) else "leave it out"
            raise DataError(f"The model has no {subject} {name!r}: {remedy}.{suggest_name(name, expected)}")
    if missing := [name for name in expected if name not in supplied]:
        raise DataError(f"No value is given for the {subject} {format_names(missing)}: add it.")


def to_finite_array(supplied: Any, subject: str) -> Floats:
    try:
        array = np.array(supplied, dtype=float)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    if not np.isfinite(array).all():
        raise DataError(f"{subject} must all be finite numbers.")
    return array


def _read_covariance(factor: FactorSpec, supplied: Any) -> EffectDistribution:
    labels, subject = [effect.label for effect in factor.effects], f"The covariance of {factor.name!r}"
    if isinstance(supplied, pd.DataFrame) and not isinstance(supplied.columns, pd.RangeIndex):
        _validate_names(f"effect of {factor.name!r} named", supplied.columns, labels)
        if isinstance(supplied.index, pd.RangeIndex) and len(supplied) == len(labels):
            supplied = supplied.set_axis(supplied.columns)
        supplied = supplied.reindex(index=labels, columns=labels)
    matrix = np.atleast_2d(to_finite_array(supplied, f"The entries of the covariance of {factor.name!r}"))
    if matrix.shape != (len(labels), len(labels)):
        raise DataError(f"{subject} must be {len(labels)} x {len(labels)}, for {format_names(labels)} in that order.")
    sds = np.sqrt(np.abs(np.diag(matrix))) + 1e-150
    scaled = matrix / np.outer(sds, sds)
    if not np.allclose(scaled, scaled.T, atol=INPUT_TOLERANCE) or np.linalg.eigvalsh(scaled)[0] < -INPUT_TOLERANCE:
        raise DataError(
            f"{subject} must be symmetric, with no negative variance and no correlation beyond 1: correct it."
        )
    return EffectDistribution(compute_pivoted_cholesky(matrix, np.arange(len(labels))))


def _read_classes(factor: FactorSpec, supplied: Any) -> EffectDistribution:
    table, labels = pd.DataFrame(supplied), [effect.label for effect in factor.effects]
    _validate_names(f"column for the classes of {factor.name!r} named", table.columns, ["mass", *labels])
    masses, *points = to_finite_array(table[["mass", *labels]], f"The classes of {factor.name!r}").T
    if not len(masses) or masses.min() < 0 or abs(masses.sum() - 1) > 1e-6:
        raise DataError(f"The masses of the classes of {factor.name!r} must be at least 0 and add up to 1.")
    return EffectDistribution(np.array(points), masses / masses.sum())


def _describe_process(spec: Spec, name: str, values: ProcessValues) -> dict[str, Any]:
    sds = np.linalg.norm(values.loadings, axis=1)
    names = spec.structured[name].parameter_names if name in spec.structured else ()
    arrays = {"sd": sds, **dict(zip(names, values.parameters.T, strict=True))}
    if names and spec.structured[name].kind == "car":
        arrays["rho"] = arrays["rho"].clip(0)  # an active bound holds only to rounding
    description = {key: array.tolist() if len(array) > 1 else array.item() for key, array in arrays.items()}
    if len(sds) == 2 and spec.structured[name].coupling != "independent":
        first, second = values.loadings[:, 0]
        description["correlation"] = float(np.copysign(1, first) * (second / sds[1] if sds[1] else 1))
    return description


def _read_process(spec: Spec, name: str, supplied: Any) -> ProcessValues:
    term = spec.structured.get(name)
    parameter_names, part_count = (term.parameter_names, len(term.parts)) if term else ((), 1)
    is_shared = term is not None and term.coupling == "shared"
    latent_count = 1 if is_shared else part_count
    if not isinstance(supplied, Mapping):
        raise DataError(f"The values of {name!r} must be a dict with {format_names(['sd', *parameter_names])}.")
    defaults = {"correlation": float(is_shared)} if part_count == 2 else {}
    supplied = defaults | dict(supplied)
    _validate_names(f"parameter of {name!r} named", supplied, ["sd", *parameter_names, *defaults])

    def read_values(key: str, count: int, is_valid: Callable[[Floats], Any], expected: str) -> Floats:
        array = to_finite_array(supplied[key], f"The values of {key} in {name!r}")
        if array.shape not in ((), (count,)) or not np.all(is_valid(array)):
            raise DataError(f"The {key} of {name!r} must be one number{' or two' * (count == 2)}, {expected}.")
        return np.broadcast_to(array, count)

    parameters = np.empty((latent_count, len(parameter_names)))
    for index, key in enumerate(parameter_names):
        if key == "range":
            parameters[:, index] = read_values(key, latent_count, lambda x: x > 0, "above 0")
        elif term is not None and term.kind == "car":
            parameters[:, index] = read_values(key, latent_count, lambda x: (x >= 0) & (x < 1), "from 0 to below 1")
        else:
            parameters[:, index] = read_values(key, latent_count, lambda x: np.abs(x) < 1, "between -1 and 1")
    sds = read_values("sd", part_count, lambda x: x >= 0, "at least 0")
    if term is None or part_count == 1:
        return ProcessValues(sds[:, np.newaxis].copy(), parameters)
    is_valid, expected = _CORRELATION_RULES[term.coupling]
    correlation = read_values("correlation", 1, is_valid, expected).item()
    factor = np.array([[1, 0], [correlation, np.sqrt(1 - correlation**2)]])
    return ProcessValues(sds[:, np.newaxis] * factor[:, :latent_count], parameters)
