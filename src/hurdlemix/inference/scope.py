"""Computes the `Predictors` of any rows in a scope. Random effects enter predictions only here."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np

from hurdlemix.arrays import Flags, Floats, Ints
from hurdlemix.design.types import FactorSpec, ModelMatrices
from hurdlemix.distributions import PREDICTOR_KEYS
from hurdlemix.errors import validate_choice
from hurdlemix.estimation import Estimate
from hurdlemix.inference.dual import DualArray, apply_chain_rule, make_dual
from hurdlemix.inference.fitted import Fitted
from hurdlemix.inference.joint_effects import JointEffects
from hurdlemix.inference.predictors import Component, Predictors
from hurdlemix.inference.row_grids import RowGrids
from hurdlemix.likelihood.layout import MEAN_PARTS
from hurdlemix.likelihood.values import ParameterValues
from hurdlemix.linalg.finite_differences import compute_jacobian
from hurdlemix.posterior.grids import MIN_SD, get_effect_columns

if TYPE_CHECKING:
    from hurdlemix.inference.latent.projection import ProjectedRows, Projection

SCOPES = ("group", "population", "mode", "typical")
_DIFFERENCE_STEP = 1e-6


def compute_values_jacobian(
    estimate: Estimate, parameter_slice: slice, function: Callable[[ParameterValues], Floats]
) -> Floats:
    """Return the derivatives of a function of the values in `theta[parameter_slice]`, which is the first axis."""
    directions = np.eye(len(estimate.theta))[parameter_slice]
    if not len(directions):
        return np.zeros((0, *function(estimate.values).shape))
    return compute_jacobian(
        lambda at: function(estimate.layout.decode_values(at)), estimate.theta, _DIFFERENCE_STEP, directions
    )


def compute_fixed_predictor(estimate: Estimate, rows: ModelMatrices, part: str) -> DualArray:
    """Return a part's predictor without random effects: infinite under separation, NaN where it is not estimable."""
    layout, matrix = estimate.layout.parts[part], rows.fixed[part]
    jacobian = layout.basis.T @ matrix.T
    value = estimate.theta[layout.slice] @ jacobian + rows.offset.get(part, 0.0)
    if (limit := layout.compute_limits(matrix)) is not None:
        value += limit
    value[~rows.complete_mask] = np.nan
    return make_dual(value, layout.slice, jacobian)


def _drop_if_zero(cov: DualArray) -> DualArray | None:
    return cov if cov.partials or np.any(np.abs(cov.value) > 1e-13) else None


class Scope:
    """Computes the predictors of any rows, under one fit and one treatment of the random effects.

    Smooths are part of the mean, so they count in every scope.

    Args:
        fit: The fit.
        name: One of `SCOPES`.

    Attributes:
        has_effects: Whether the scope involves any bar or structured term.
        uses_groups: Whether it needs each row's levels, times and locations.
        joint_effects: If set by `track_effects`, predictors carry their derivatives in its vector of effects.
    """

    def __init__(self, fit: Fitted, name: str) -> None:
        self.name, self.estimate, self._fit = validate_choice("scope", name, SCOPES), fit.estimate, fit
        self.joint_effects: Any = None
        self._substitute: Callable[[str, ModelMatrices, DualArray], DualArray] | None = None
        self._projection: Projection | None = None
        self._latent = fit.latent_posterior if fit.spec.has_latent_terms else None
        self.factors: Mapping[str, FactorSpec] = {} if name == "typical" else fit.spec.factors
        self.has_effects = name != "typical" and bool(fit.spec.factors or fit.spec.structured)
        self.uses_groups = self.has_effects and name != "population"
        self._effects = self.estimate.values.effects
        self.is_discrete = any(self._effects[factor].masses is not None for factor in self.factors)
        if self.uses_groups and self._latent is None:
            self.posterior = fit.posterior
            self._grids = fit.posterior_grids if name == "group" else ()
        self._jacobians = {
            (factor, attribute): self._compute_effect_jacobian(factor, attribute)
            for factor in self.factors
            for attribute in (("covariance", "loadings", "masses") if self.is_discrete else ("covariance",))
        }

    def restrict_rows(self, rows: ModelMatrices) -> "Scope":
        """Return a scope for subsets of `rows`, with any covariates. It forecasts or kriges them all at once."""
        scope = copy(self)
        if self._latent is not None and self.uses_groups:
            scope._projection = self._latent.project_rows(rows)
        return scope

    def track_effects(self, rows: ModelMatrices) -> "Scope":
        """As `restrict_rows`, with `joint_effects`. The new levels of `rows` must be numbered."""
        scope = self.restrict_rows(rows)
        if scope._projection is None:
            scope.joint_effects = JointEffects(self._fit, rows.codes, has_class_indicators=self.name == "group")
        else:
            from hurdlemix.inference.latent.joint import JointLatentEffects

            scope.joint_effects = JointLatentEffects(scope._projection, rows)
        return scope

    def substitute_predictors(self, substitute: Callable[[str, ModelMatrices, DualArray], DualArray] | None) -> "Scope":
        """Return a scope without `joint_effects` that uses `substitute(part, rows, predictor)` as a fixed predictor."""
        scope = copy(self)
        scope._substitute, scope.joint_effects = substitute, None
        return scope

    def __call__(self, rows: ModelMatrices) -> Predictors:
        """Return the distribution that a prediction in this scope averages over."""
        if self.is_discrete and self.name != "mode":
            return self._compute_class_predictors(rows, *self.factors.values())
        predictors = self.compute_moments(rows)
        return predictors.drop_variance() if self.name == "mode" else predictors

    def compute_moments(self, rows: ModelMatrices) -> Predictors:
        """Return the predictors as one component; in the mode scope its means are the modes."""
        c, o, auxiliary = self._compute_fixed_predictors(rows)
        if self._latent is not None and self.uses_groups:
            return self._compute_latent_moments(rows, c, o, auxiliary)
        between = self._compute_covariances_between_factors(rows)
        var_c, var_o = (self._compute_covariance(rows, part, rows, part, between) for part in MEAN_PARTS)
        cov = _drop_if_zero(self._compute_covariance(rows, "count", rows, "occurrence", between))
        if not self.uses_groups:
            return Predictors((Component(c, o),), auxiliary, rows.trials, var_c, var_o, cov)
        c, o = c + self._sum_group_effects(rows, "count"), o + self._sum_group_effects(rows, "occurrence")
        sources = None
        if self.joint_effects is not None:
            sources = self.joint_effects.make_sources(rows)
            c, o = c.add_source(sources[0]), o.add_source(sources[1])
        predictors = Predictors((Component(c, o),), auxiliary, rows.trials, var_c, var_o, cov, None, sources)
        return replace(predictors, grids=self._make_row_grids(rows, predictors))

    def compute_cross_covariance(self, count_rows: ModelMatrices, occurrence_rows: ModelMatrices) -> DualArray | None:
        """Return the covariance of one table's count predictor with another's occurrence predictor, row by row."""
        if self._latent is None or not self.uses_groups:
            between = self._compute_covariances_between_factors(count_rows)
            return _drop_if_zero(self._compute_covariance(count_rows, "count", occurrence_rows, "occurrence", between))
        if self.name == "mode":
            return None
        return self._compute_latent_covariances(self._locate_rows(count_rows), count_rows, occurrence_rows)[2]

    def compute_shrinkage(self, rows: ModelMatrices, name: str, combination: Floats) -> Floats:
        """Return each row's posterior over prior variance of `combination @ effects`.

        It is 1 for an unseen level or a prior variance of 0.
        """
        codes, is_fitted = self._get_level_codes(rows, name)
        prior_variance = float(combination @ self._effects[name].covariance @ combination)
        ratios = self.posterior.covariance[name][codes] @ combination @ combination / max(prior_variance, 1e-300)
        return np.where(is_fitted & (prior_variance > 0), ratios.clip(0, 1), 1.0)

    def _locate_rows(self, rows: ModelMatrices) -> "ProjectedRows":
        assert self._latent is not None
        return (self._projection or self._latent.project_rows(rows)).locate_rows(rows)

    def _compute_latent_moments(
        self, rows: ModelMatrices, c: DualArray, o: DualArray, auxiliary: Mapping[str, DualArray]
    ) -> Predictors:
        projected, sources = self._locate_rows(rows), None
        c, o = c + projected.compute_mean(rows, "count"), o + projected.compute_mean(rows, "occurrence")
        if self.joint_effects is not None:
            sources = self.joint_effects.make_sources(rows, projected)
            c, o = c.add_source(sources[0]), o.add_source(sources[1])
        covariances = self._compute_latent_covariances(projected, rows, rows)
        return Predictors((Component(c, o),), auxiliary, rows.trials, *covariances, None, sources)

    def _compute_latent_covariances(
        self, projected: "ProjectedRows", count_rows: ModelMatrices, occurrence_rows: ModelMatrices
    ) -> tuple[DualArray, DualArray, DualArray | None]:
        """Return the posterior's Var(c), Var(o) and Cov(c, o).

        A derivative is the prior's, times each side's ratio of posterior to prior variance. That is exact for one
        normal effect, and far from the data.
        """
        count, occurrence = (count_rows, "count"), (occurrence_rows, "occurrence")
        sides = [(*count, *count), (*occurrence, *occurrence), (*count, *occurrence)]
        values = [projected.compute_covariance(*each) for each in sides]
        priors = [self._compute_covariance(*each, {}) for each in sides]
        ratios = [np.clip(values[i] / np.maximum(priors[i].value, 1e-300), 0, 1) for i in (0, 1)]
        slopes = ratios[0] ** 2, ratios[1] ** 2, ratios[0] * ratios[1]
        var_c, var_o, cov = (apply_chain_rule(v, (s, p)) for v, s, p in zip(values, slopes, priors, strict=True))
        return var_c, var_o, _drop_if_zero(cov)

    def _compute_effect_jacobian(self, factor: str, attribute: str) -> Floats:
        parameter_slice = self.estimate.layout.factors[factor].slice
        return compute_values_jacobian(
            self.estimate, parameter_slice, lambda values: getattr(values.effects[factor], attribute)
        )

    def _get_level_codes(self, rows: ModelMatrices, name: str) -> tuple[Ints, Flags]:
        """Return valid indices into the fitted levels, and the mask of the rows to which they apply."""
        is_fitted = (rows.codes[name] >= 0) & (rows.codes[name] < len(self.factors[name].levels)) & self.uses_groups
        return rows.codes[name] * is_fitted, is_fitted

    def _compute_fixed_predictors(self, rows: ModelMatrices) -> tuple[DualArray, DualArray, dict[str, DualArray]]:
        predictors = {"o": DualArray(np.where(rows.complete_mask, np.inf, np.nan))}
        for part in self.estimate.layout.parts:
            predictor = compute_fixed_predictor(self.estimate, rows, part)
            predictors[PREDICTOR_KEYS[part]] = (
                self._substitute(part, rows, predictor) if self._substitute else predictor
            )
            if self._latent is not None:
                predictors[PREDICTOR_KEYS[part]] += self._latent.compute_smooth_predictor(rows, part)
        return predictors.pop("c"), predictors.pop("o"), predictors

    def _sum_group_effects(self, rows: ModelMatrices, part: str) -> DualArray:
        value, jacobian = np.zeros(rows.row_count), np.zeros((len(self.estimate.theta), rows.row_count))
        centers = self.posterior.mode if self.name == "mode" else self.posterior.mean
        for name, factor in self.factors.items():
            codes, is_fitted = self._get_level_codes(rows, name)
            for index, effect in enumerate(factor.effects):
                if effect.part == part:
                    column = rows.random[name][:, index] * is_fitted
                    value += column * centers[name][codes, index]
                    jacobian += column * self.posterior.sensitivity[name][codes, index].T
        return make_dual(value, slice(None), jacobian)

    def _compute_covariances_between_factors(self, rows: ModelMatrices) -> dict[tuple[str, str], Floats]:
        """Return, by ordered pair of factors, their effects' posterior covariance: (row_count, effects, effects)."""
        covariances = {}
        for first, second in combinations(self.factors if self.uses_groups else (), 2):
            levels = (self._get_level_codes(rows, name) for name in (first, second))
            codes = (np.where(is_fitted, indices, -1) for indices, is_fitted in levels)
            covariances[first, second] = self.posterior.compute_cross_covariance(first, second, *codes)
            covariances[second, first] = covariances[first, second].swapaxes(1, 2)
        return covariances

    def _compute_covariance(
        self,
        left_rows: ModelMatrices,
        left_part: str,
        right_rows: ModelMatrices,
        right_part: str,
        between_factors: Mapping[tuple[str, str], Floats],
    ) -> DualArray:
        if self._latent is not None and self.has_effects:
            return self._latent.compute_prior_covariance(left_rows, left_part, right_rows, right_part)
        left = {name: get_effect_columns(factor, left_rows, left_part) for name, factor in self.factors.items()}
        right = {name: get_effect_columns(factor, right_rows, right_part) for name, factor in self.factors.items()}
        levels = {name: self._get_level_codes(left_rows, name) for name in self.factors if self.uses_groups}
        prior_term, posterior_term = DualArray(np.zeros(left_rows.row_count)), np.zeros(left_rows.row_count)
        for name in self.factors:
            products = (left[name][:, np.newaxis] * right[name]).reshape(len(left[name]) ** 2, -1)
            if self.uses_groups:
                codes, is_fitted = levels[name]
                covariances = self.posterior.covariance[name][codes].reshape(-1, len(products))
                posterior_term += is_fitted * np.einsum("kn,nk->n", products, covariances)
                products = products * ~is_fitted
            jacobian = self._jacobians[name, "covariance"]
            prior_term += make_dual(
                self._effects[name].covariance.ravel() @ products,
                self.estimate.layout.factors[name].slice,
                jacobian.reshape(len(jacobian), len(products)) @ products,
            )
        for (first, second), cross in between_factors.items():
            posterior_term += np.einsum("an,nab,bn->n", left[first], cross, right[second])
        return DualArray(prior_term.value + posterior_term, prior_term.partials)

    def _make_row_grids(self, rows: ModelMatrices, predictors: Predictors) -> RowGrids | None:
        levels = {name: self._get_level_codes(rows, name) for name in self.factors}
        sd, slope, residual_sd = predictors.cholesky_factor
        grids = [grid for grid in self._grids if grid.weights[0].size > 1]
        row_mask = np.all([is_fitted for _, is_fitted in levels.values()], axis=0)
        # An axis that no grid has can carry only a negligible variance.
        has_axis = np.max([(1, 1), *(grid.weights.shape[1:] for grid in grids)], axis=0) > 1
        for axis_sd in np.array([np.hypot(sd, slope), residual_sd])[~has_axis]:
            row_mask &= axis_sd < 1e-3
        if not grids or not row_mask.any():
            return None
        covariances = np.zeros((2, rows.row_count))  # of the unscaled z and z' with the corresponding axis
        for grid in grids:
            factor, loadings = self.factors[grid.factor], grid.loadings[levels[grid.factor][0]]
            c, o = (np.einsum("en,nea->an", get_effect_columns(factor, rows, part), loadings) for part in MEAN_PARTS)
            covariances += [c[0], o[1] - slope / np.maximum(sd, MIN_SD) * c[1]]
        scales = np.array([sd, residual_sd])
        correlations = np.where(scales > MIN_SD, np.clip(covariances / scales, -1, 1), 1.0)
        return RowGrids(grids, [levels[grid.factor][0] for grid in grids], correlations, row_mask)

    def _compute_class_predictors(self, rows: ModelMatrices, factor: FactorSpec) -> Predictors:
        c, o, auxiliary = self._compute_fixed_predictors(rows)
        name, parameters = factor.name, self.estimate.layout.factors[factor.name].slice
        effects, jacobians = self._effects[name], self._jacobians
        assert effects.masses is not None
        codes, is_fitted = self._get_level_codes(rows, name)
        columns = [get_effect_columns(factor, rows, part) for part in MEAN_PARTS]
        components = []
        for k, point in enumerate(effects.loadings.T):
            shifts = [make_dual(point @ z, parameters, jacobians[name, "loadings"][:, :, k] @ z) for z in columns]
            mass_jacobian = np.outer(jacobians[name, "masses"][:, k], ~is_fitted)
            mass = make_dual(effects.masses[k] * ~is_fitted, parameters, mass_jacobian)
            if self.uses_groups:
                probabilities, sensitivity = self.posterior.class_probabilities, self.posterior.class_sensitivity
                assert probabilities is not None and sensitivity is not None
                mass += make_dual(probabilities[codes, k] * is_fitted, slice(None), sensitivity[codes, k].T * is_fitted)
            if self.joint_effects is not None:
                mass = mass.add_source(self.joint_effects.make_class_source(rows, k))
            components.append(Component(c + shifts[0], o + shifts[1], mass))
        zero = DualArray(np.zeros(rows.row_count))
        return Predictors(tuple(components), auxiliary, rows.trials, zero, zero)
