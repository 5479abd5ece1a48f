"""Laplace's approximation over the outer effects v, applied after the inner factor is integrated out.

With `h(v) = sum of the groups' log integrals + log prior(v)`, the log-likelihood is `h(mode) - log det(-h'') / 2`.
With one inner node this is Laplace's approximation over all effects, by block elimination of the inner factor.

With sampling weights the factors are nested. Each group's log integral in `h` has its weight relative to its outer
level, and each outer level's term of the log-likelihood has that level's weight.
"""

from dataclasses import replace

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.likelihood.integrators.base import Integrator, IntegratorOptions
from hurdlemix.likelihood.integrators.inner.group_integrator import GroupIntegrator
from hurdlemix.likelihood.integrators.loading_curvature import LoadingCurvature
from hurdlemix.likelihood.integrators.order import QuadratureOrder, make_uniform_order
from hurdlemix.likelihood.integrators.outer_log_joint import OuterApproximation, OuterLogJoint
from hurdlemix.likelihood.integrators.outer_mode import OuterModeSearch
from hurdlemix.likelihood.integrators.outer_posterior import allocate_moments, compute_moments
from hurdlemix.likelihood.integrators.posterior import LatentPosterior
from hurdlemix.likelihood.integrators.variance_penalty import compute_variance_penalty
from hurdlemix.likelihood.submodel import SubmodelData
from hurdlemix.optimize import Evaluation

# Tolerances on the squared Newton decrement of the mode search.
_VALUE_TOLERANCE = 1e-12
_ROW_TOLERANCE = 1e-14  # row log-likelihoods are differenced numerically
_POSTERIOR_TOLERANCE = 1e-10
_APPROXIMATE_MODE_TOLERANCE = 1e-2
_GRADIENT_TOLERANCE_RANGE = (1e-9, 1e-2)
_NEW_ORDER_TOLERANCE = 1e-4  # a change of order moves the mode too


class LaplaceIntegrator(Integrator):
    """Of the log determinant's second derivatives, its Hessian has only `LoadingCurvature`'s. See `outer_hessian`."""

    def __init__(self, submodel: SubmodelData, options: IntegratorOptions) -> None:
        super().__init__(submodel, options)
        self.log_joint = OuterLogJoint(submodel, options, self._group_integrator)
        self.mode_search = OuterModeSearch(self.log_joint)
        self._layout, self._effect_weights = self.log_joint.layout, self.log_joint.effect_weights
        self._loading_curvatures = [
            LoadingCurvature(submodel, index, self._layout) for index in range(1, len(submodel.factors))
        ]

    def _evaluate_integral(
        self, linear_parameters: Floats, order: QuadratureOrder, derivative_order: int, row_scores: Floats | None = None
    ) -> Evaluation:
        tolerance = _VALUE_TOLERANCE
        if derivative_order:  # the remaining Newton step is corrected for below, so a long move needs less accuracy
            squared_distance = np.sum((linear_parameters - self.mode_search.parameters) ** 2)
            tolerance = float(np.clip(squared_distance, *_GRADIENT_TOLERANCE_RANGE))
            if self.mode_search.order not in (None, order):
                tolerance = max(tolerance, _NEW_ORDER_TOLERANCE)
        evaluation = Evaluation.allocate_zeros(len(linear_parameters))
        self.variance_penalty = 0.0
        mode = self.mode_search.find_mode(linear_parameters, order, tolerance, needs_derivatives=derivative_order > 0)
        if mode is None:
            evaluation.value = -np.inf
            return evaluation
        penalties, trace_weights = self._compute_penalty(mode, order)
        self.variance_penalty = float(penalties @ self._effect_weights)
        log_determinant = 2 * float(mode.factorization.log_diagonal @ self._effect_weights)
        evaluation.value = mode.log_joint + mode.inner_log_jacobian - log_determinant / 2 - self.variance_penalty
        if derivative_order == 0 or not np.isfinite(evaluation.value):
            return evaluation

        point = self.submodel.make_point(linear_parameters, mode.effects)
        partial_derivatives, outer_gradient, self.mode_search.sensitivity = self.log_joint.differentiate_at_mode(
            mode, point, order, trace_weights, derivative_order, row_scores
        )
        evaluation.add_in_place(partial_derivatives)
        outer_gradient -= mode.effects
        correction = float((outer_gradient - mode.gradient / 2) @ (self._effect_weights * mode.newton_step))
        evaluation.value += correction if abs(correction) < 1 + 0.01 * len(outer_gradient) else -np.inf
        outer_gradient *= self._effect_weights
        evaluation.gradient += outer_gradient @ self.mode_search.sensitivity
        if derivative_order > 1:
            evaluation.hessian += self._compute_loading_hessian(linear_parameters, mode)
            self._add_scoring_terms(evaluation, linear_parameters, mode)
        if row_scores is not None:
            for factor in self.submodel.factors[1:]:
                indices = factor.effect_indices
                level_scores = np.einsum("ag,agp->gp", outer_gradient[indices], self.mode_search.sensitivity[indices])
                np.add.at(row_scores.T, factor.get_row_index_by_level(), level_scores)
        return evaluation

    @property
    def group_integrator(self) -> GroupIntegrator:
        return self._group_integrator

    @property
    def groups_per_level(self) -> float:
        return self.log_joint.groups_per_level

    @property
    def can_update_inverse(self) -> bool:
        return self.log_joint.precision.has_reference

    def differentiate_log_determinant(
        self, linear_parameters: Floats, order: QuadratureOrder, allows_update: bool
    ) -> Evaluation:
        """Return the gradient of `-log det(-h'') / 2`, and the part of its Hessian that `evaluate_loglik` includes.

        It takes one pass, at the latest mode's linear extrapolation, and leaves that mode cached. `order` must use
        inner quadrature. The result is not finite on failure. For `allows_update`, see `OuterPrecision`.
        """
        if not allows_update:
            self.log_joint.precision.discard_reference()
        point = self.submodel.make_point(linear_parameters, self.mode_search.extrapolate_mode(linear_parameters))
        if (mode := self.log_joint.expand_at(point, order, retain_posteriors=True)) is None:
            return replace(Evaluation.allocate_zeros(len(linear_parameters)), value=-np.inf)
        partial_derivatives, outer_gradient, sensitivity = self.log_joint.differentiate_at_mode(
            mode, point, order, self._compute_penalty(mode, order)[1], 1, includes_log_joint=False
        )
        gradient = partial_derivatives.gradient + (outer_gradient * self._effect_weights) @ sensitivity
        return Evaluation(0.0, gradient, self._compute_loading_hessian(linear_parameters, mode))

    def _compute_loading_hessian(self, linear_parameters: Floats, mode: OuterApproximation) -> Floats:
        hessian, covariance = np.zeros((len(linear_parameters),) * 2), mode.factorization.compute_selected_inverse()
        for curvature in self._loading_curvatures:
            indices = curvature.parameter_indices
            hessian[indices[:, np.newaxis], indices] = -curvature.compute_hessian(linear_parameters, covariance)
        return hessian

    def _add_scoring_terms(self, evaluation: Evaluation, linear_parameters: Floats, mode: OuterApproximation) -> None:
        """Use Fisher scoring for each outer factor whose loadings are over a standard error from their maximum."""
        is_far = np.square(evaluation.gradient) > -evaluation.hessian.diagonal()
        for curvature in self._loading_curvatures:
            if is_far[indices := curvature.parameter_indices].any():
                evaluation.hessian[indices[:, np.newaxis], indices] += curvature.compute_scoring_term(
                    linear_parameters, mode.factorization.compute_selected_inverse(), mode.effects
                )

    def _compute_penalty(self, mode: OuterApproximation, order: QuadratureOrder) -> tuple[Floats, Floats]:
        covariance = mode.factorization.compute_selected_inverse()
        if not order.uses_inner_quadrature:  # plain Laplace must agree with other packages
            return np.zeros(len(mode.effects)), covariance
        return compute_variance_penalty(self._layout, covariance, self.options.variance_ratio_threshold)

    def _add_row_integrals(self, linear_parameters: Floats, order: QuadratureOrder, row_logliks: Floats) -> None:
        """Each outer effect's terms go to a row of its level, so sums over connected components are exact."""
        mode = self.mode_search.find_mode(linear_parameters, order, _ROW_TOLERANCE)
        if mode is None:
            row_logliks[:] = -np.inf
            return
        self._add_group_integrals(self.submodel.make_point(linear_parameters, mode.effects), order, row_logliks)
        effect_terms = -np.square(mode.effects) / 2
        effect_terms -= mode.factorization.log_diagonal + self._compute_penalty(mode, order)[0]
        effect_terms *= self._effect_weights
        for factor in self.submodel.factors[1:]:
            np.add.at(row_logliks, factor.get_row_index_by_level(), effect_terms[factor.effect_indices].sum(axis=0))

    def compute_posterior(self, linear_parameters: Floats, order: QuadratureOrder) -> LatentPosterior:
        submodel, outer_factors = self.submodel, self.submodel.factors[1:]
        LaplaceIntegrator._evaluate_integral(self, linear_parameters, order, 1)  # updates `sensitivity`
        mode = self.mode_search.find_mode(linear_parameters, order, _POSTERIOR_TOLERANCE)
        if mode is None:
            moments = allocate_moments(submodel)
            for factor_moments in moments:
                factor_moments.mean[:] = np.nan
            return LatentPosterior(moments, [factor_moments.mean for factor_moments in moments])
        point = submodel.make_point(linear_parameters, mode.effects)
        moments, joint = compute_moments(self.log_joint, mode, self.mode_search.sensitivity, point, order)

        laplace_order = make_uniform_order(submodel, 1)
        effects = (
            self.mode_search.find_mode(linear_parameters, laplace_order, _VALUE_TOLERANCE, needs_inverse=False) or mode
        ).effects
        modes = [
            self._group_integrator.find_level_modes(submodel.make_point(linear_parameters, effects), laplace_order)
        ]
        modes += [effects[factor.effect_indices.T] for factor in outer_factors]
        return LatentPosterior(moments, modes, joint)

    def find_modes(self, linear_parameters: Floats) -> list[Floats]:
        mode = self.mode_search.find_mode(
            linear_parameters, make_uniform_order(self.submodel, 1), _APPROXIMATE_MODE_TOLERANCE, needs_inverse=False
        )
        effects = self.mode_search.effects if mode is None else mode.effects + mode.newton_step
        inner_modes = self._find_inner_modes(self.submodel.make_point(linear_parameters, effects))
        return [inner_modes, *(effects[factor.effect_indices.T] for factor in self.submodel.factors[1:])]
