"""Standard deviations, correlations and loadings of the random effects, with intervals valid at a boundary."""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from hurdlemix.arrays import Floats
from hurdlemix.design.types import Spec
from hurdlemix.errors import validate_choice
from hurdlemix.estimation import Estimate
from hurdlemix.inference.correction import (
    NORMAL_95,
    EffectVariance,
    compute_bounded_interval,
    compute_quadratic_forms,
    compute_t_quantile,
    require_level,
)
from hurdlemix.inference.fitted import Fitted
from hurdlemix.inference.latent.variances import list_structured_records
from hurdlemix.inference.rows import convert_records_to_columns
from hurdlemix.inference.scope import compute_values_jacobian
from hurdlemix.likelihood.layout import Layout
from hurdlemix.likelihood.values import ParameterValues

RANGES = {"sd": (0.0, np.inf), "correlation": (-1.0, 1.0), "mass": (0.0, 1.0)}

_COLUMNS = (
    dict.fromkeys(["group", "kind", "term"], str)
    | dict.fromkeys(["estimate", "std_error", "conf_low", "conf_high"], float)
    | {"effect": str}
)


@dataclass(frozen=True)
class Quantity:
    """One reported number about a factor's random effects.

    Attributes:
        group: The grouping factor.
        kind: `"sd"`, `"correlation"`, `"loading"`, or for classes `"mass"` and `"support"`.
        term: The effect, the two effects, or the class.
        effects: The indices of the effects that it concerns.
    """

    group: str
    kind: str
    term: str
    value: float
    effects: tuple[int, ...] = ()


def list_variance_quantities(spec: Spec, layout: Layout, values: ParameterValues) -> list[Quantity]:
    """Return the rows of `variance_components` at `values`. A correlation with an effect of no variance is NaN."""
    quantities = []
    for name, factor in spec.factors.items():
        structure, effects = layout.factors[name], values.effects[name]
        cov, labels = effects.covariance, [effect.label for effect in factor.effects]
        sd = np.sqrt(cov.diagonal())
        with np.errstate(all="ignore"):
            correlation, slope = (cov / (sd[:, np.newaxis] * sd)).clip(-1, 1), cov / np.square(sd)
        quantities += [Quantity(name, "sd", label, sd[i], (i,)) for i, label in enumerate(labels)]
        is_correlated = structure.correlation_mask
        for (i, first), (j, second) in combinations(enumerate(factor.effects), 2):
            if structure.is_shared and second.part == "occurrence":
                if first.term == second.term:
                    quantities.append(Quantity(name, "loading", first.term, slope[j, i], (i, j)))
            elif is_correlated[i, j] and spec.options.classes != 2:  # 2 classes give -1 or 1
                quantities.append(Quantity(name, "correlation", f"{labels[i]}, {labels[j]}", correlation[i, j], (i, j)))
        for k, mass in enumerate(() if effects.masses is None else effects.masses):
            quantities.append(Quantity(name, "mass", f"class {k + 1}", mass))
            points = zip(labels, effects.loadings[:, k], strict=True)
            quantities += [Quantity(name, "support", f"class {k + 1}, {label}", point) for label, point in points]
    return quantities


def covariance(fit: Fitted, group: str | None = None) -> pd.DataFrame:
    """The covariance matrix of one grouping factor's random effects, labelled as `count:Intercept`.

    Args:
        fit: The fit.
        group: The factor; it may be left out if there is only one. The inner factor of `a/b` is `"a:b"`.
    """
    factors = fit.spec.factors
    if not factors:
        if fit.spec.structured:
            raise ValueError("This fit has no grouping factor: variance_components() describes its structured terms.")
        raise ValueError("This fit has no random effects: add a term such as (1 | group) to its formula.")
    name = validate_choice("group", next(iter(factors)) if group is None and len(factors) == 1 else str(group), factors)
    labels = [effect.label for effect in factors[name].effects]
    return pd.DataFrame(fit.estimate.values.effects[name].covariance, index=labels, columns=labels)


def variance_components(fit: Fitted, level: float = 0.95, *, corrected: bool = True) -> pd.DataFrame:
    """The SDs, correlations and loadings of the random effects; for classes, their masses and support points too.

    A structured term is listed as written, also with its `rho` or `range`. A smooth has the SD of its penalised part.

    Args:
        fit: The fit.
        level: The confidence level.
        corrected: Whether intervals come from the restricted likelihood. `False` gives Wald's, on the log scale for
            an SD and on Fisher's for a correlation, except at a boundary, where Wald's do not exist.

    Returns:
        `group`, `kind`, `term`, `estimate`, `std_error`, `conf_low`, `conf_high` and `effect`, the random effects
        that the row concerns. At an SD of 0 or a correlation of 1 or -1 the interval is one-sided, and `std_error` is
        the length of the 95% interval over 1.96.
    """
    return pd.DataFrame(compute_variance_columns(fit, level, corrected))


def compute_variance_columns(fit: Fitted, level: float = 0.95, corrected: bool = True) -> dict[str, np.ndarray]:
    """Return the columns of `variance_components`, for callers that join many fits."""
    require_level(level)
    quantities = list_variance_quantities(fit.spec, fit.estimate.layout, fit.estimate.values)
    with np.errstate(all="ignore"):
        numbers = _compute_intervals(fit, quantities, level, corrected) if quantities else []
        structured_records = list(list_structured_records(fit, level, corrected))
    records = []
    for quantity, row in zip(quantities, numbers, strict=True):
        labels = [fit.spec.factors[quantity.group].effects[index].label for index in quantity.effects]
        records.append((quantity.group, quantity.kind, quantity.term, *row, ", ".join(labels)))
    return convert_records_to_columns(records + structured_records, _COLUMNS)


def compute_quantity_jacobian(spec: Spec, estimate: Estimate) -> Floats:
    """Return the Jacobian in theta of `list_variance_quantities`, with SDs squared: they have no derivative at 0."""

    def evaluate_quantities(values: ParameterValues) -> Floats:
        quantities = list_variance_quantities(spec, estimate.layout, values)
        return np.array([q.value**2 if q.kind == "sd" else q.value for q in quantities])

    jacobian = np.zeros((len(evaluate_quantities(estimate.values)), len(estimate.theta)))
    for structure in estimate.layout.factors.values():
        jacobian[:, structure.slice] = compute_values_jacobian(estimate, structure.slice, evaluate_quantities).T
    return jacobian


@dataclass(frozen=True)
class _FittedEffect:
    """An effect's fitted variance and its sampling distribution."""

    variance: float
    distribution: EffectVariance

    @property
    def is_zero(self) -> bool:
        return not self.variance > 1e-6 * np.fmax(self.distribution.fitted_total, 0)

    def compute_sd_interval(self, level: float) -> Floats:
        low, high = np.sqrt(self.distribution.compute_quantiles(self.variance, np.array([1 - level, 1 + level]) / 2))
        sd = self.variance**0.5
        return np.array([0.0 if self.is_zero else np.minimum(low, sd), np.maximum(high, sd)])


def _compute_intervals(fit: Fitted, quantities: list[Quantity], level: float, corrected: bool) -> list[list[float]]:
    jacobian = compute_quantity_jacobian(fit.spec, fit.estimate)
    variance = fit.compute_sampling_variance(jacobian, corrected)
    observed_variances = compute_quadratic_forms(jacobian, fit.estimate.theta_covariance)  # flat directions are fixed
    is_normal = fit.spec.options.classes is None
    effects: dict[tuple[str, int], _FittedEffect] = {}
    records = []
    limits: Any
    for quantity, error, margin, observed_variance in zip(
        quantities, variance.std_error, variance.compute_margin(level), observed_variances, strict=True
    ):
        value, kind = quantity.value, quantity.kind
        if kind == "sd":
            distribution = fit.correction.effects[quantity.group, quantity.effects[0]]
            if (quantity.group, quantity.effects[0]) in fit.restricted_effects:
                distribution = distribution.limit_information(observed_variance)
            elif observed_variance > distribution.sampling_variance:
                distribution = replace(distribution, sampling_variance=observed_variance)
            effects[quantity.group, quantity.effects[0]] = _FittedEffect(value**2, distribution)
            error, margin = error / (2 * value), margin / (2 * value)
        involved = [effects[quantity.group, index] for index in quantity.effects]
        is_perfect_correlation = kind == "correlation" and abs(value) > 1 - 1e-4
        if kind == "sd" and ((is_normal and corrected) or involved[0].is_zero):
            error = involved[0].compute_sd_interval(0.95)[1] / NORMAL_95 if involved[0].is_zero else error
            limits = involved[0].compute_sd_interval(level) if np.isfinite(error) else (np.nan, np.nan)
        elif kind == "correlation" and any(effect.is_zero for effect in involved):
            value, error, limits = np.nan, np.nan, (-1.0, 1.0)
        elif kind == "correlation" and is_normal and (corrected or is_perfect_correlation):
            limits = _compute_correlation_interval(value, error, involved, level)
            if is_perfect_correlation:
                error = np.ptp(_compute_correlation_interval(value, error, involved, 0.95)) / NORMAL_95
        elif kind == "loading" and involved[0].is_zero:
            value, error, limits = np.nan, np.nan, (np.nan, np.nan)
        elif kind == "sd" and not is_normal:
            limits = (np.maximum(value - margin, 0), value + margin)
        elif kind in RANGES:
            limits = compute_bounded_interval(np.array(value), margin, *RANGES[kind])
        else:
            limits = (value - margin, value + margin)
        records.append([value, error, float(limits[0]), float(limits[1])])
    return records


def _compute_correlation_interval(value: float, error: float, pair: list[_FittedEffect], level: float) -> Floats:
    """Return Fisher's interval for the correlation of the levels' estimated effects, disattenuated."""
    if not all(effect.compute_sd_interval(level)[0] > 0 for effect in pair):
        return np.array([-1.0, 1.0])  # an effect that may have no variance may have any correlation
    reliabilities = [effect.variance / effect.distribution.fitted_total for effect in pair]
    attenuation = min(np.sqrt(np.prod(reliabilities)), 1 - 1e-9)
    df = min(effect.distribution.df for effect in pair)
    attenuated = attenuation * value
    z_error = attenuation * error / (1 - attenuated**2) * max(effect.distribution.inflation for effect in pair) ** 0.5
    z_error = np.fmax(z_error, df**-0.5)  # the standard error tends to 0 as the correlation nears 1
    margin = compute_t_quantile(level, np.array(1 / df)) * z_error
    return np.clip(np.tanh(np.arctanh(attenuated) + np.array([-margin, margin])) / attenuation, -1, 1)
