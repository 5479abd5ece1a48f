"""Derivatives of the groups' log integrals in the outer effects v, to the third order that Laplace's gradient needs.

Louis's identity gives the Hessian as `E[l_vv] + Var(l_v)`. If a group's data determine the sum of its inner and outer
effects precisely, both terms are huge and nearly cancel, and rounding at the nodes swamps the result. The integral is
invariant to the substitution `u -> u + M v` for any constant `M`, so the identity is applied after it. With
`g = l_u - u`, `C = E[l_uv]` and `P = I - E[l_uu]`:

    Hessian = E[l_vv] + M'C + C'M - M'P M + Var(l_v + M'g)

`M = inverse(P) C` makes the variance small, and the rest is a Schur complement, as in Laplace's approximation.
"""

from typing import NamedTuple

import numpy as np

from hurdlemix.arrays import Floats, Ints, get_identity
from hurdlemix.likelihood.derivative_keys import make_derivative_key
from hurdlemix.likelihood.integrators.incidence import BatchIncidence, build_sparse_design
from hurdlemix.likelihood.integrators.inner import derivatives
from hurdlemix.likelihood.integrators.inner.batches import Batch, LaplaceBatch, NodeDerivatives, QuadratureBatch
from hurdlemix.likelihood.integrators.inner.group_integrator import MIN_QUADRATURE_PIVOT
from hurdlemix.likelihood.workspace import EvaluationPoint, TermWorkspace
from hurdlemix.linalg.stacked import compute_inverse_cholesky, contract_first_axis


class _InnerElimination(NamedTuple):
    regression: Floats  # M, (group_count, inner_count, local_count)
    residual_factor: Floats  # the covariance factor of l_v + M'g, (group_count, local_count, node_count)
    schur_factors: tuple[Floats, Floats]  # A, B with A B' = M'C + C'M - M'P M, (group_count, local_count, inner_count)


class OuterDerivatives:
    """The derivatives for one batch. The Hessians, but not the adjoints, include `group_weights` (group_count,).

    Attributes:
        score_factor: The covariance factor of `l_v`, shape (group_count, local_count, factor_size).
    """

    def __init__(self, incidence: BatchIncidence, batch: Batch, group_weights: Floats | None = None) -> None:
        self.incidence, self.batch, self._group_weights = incidence, batch, group_weights
        scores = np.zeros((incidence.local_count, batch.group_count, batch.node_count))
        for chunk in batch.iterate_chunks():
            for key, loadings in chunk.workspace.outer_loadings.items():
                sums = incidence.sum_by_local_effect(chunk.workspace, loadings, batch.compute_node_scores(chunk, key))
                scores += batch.expand_nodes(chunk, sums)
        self.score_factor = batch.to_covariance_factor(scores).transpose(1, 0, 2)
        if isinstance(batch, QuadratureBatch):
            self._elimination = self._eliminate_inner_latents(batch)

    def compute_group_hessians(self) -> Floats:
        """Return the Hessian without `E[l_vv]`, to be added at `incidence.flat_indices`."""
        if isinstance(self.batch, LaplaceBatch):
            return self.incidence.sum_factor_products(self._weight_groups(self.score_factor, 0.5))
        _, residual_factor, (left, right) = self._elimination
        schur_factors = self._weight_groups(left), right
        return self.incidence.sum_factor_products(self._weight_groups(residual_factor, 0.5), schur_factors)

    def _weight_groups(self, values: Floats, power: float = 1) -> Floats:
        """Return `values` (group_count, any, any) times a power of the group weights."""
        weights = self._group_weights
        return values if weights is None else values * weights[:, np.newaxis, np.newaxis] ** power

    def list_row_hessians(self) -> list[tuple[Ints, Floats]]:
        """Return `E[l_vv]` as pairs of flat indices and values."""
        hessians: list[tuple[Ints, Floats]] = []
        for chunk in self.batch.iterate_chunks():
            outer_loadings = chunk.workspace.outer_loadings
            for key, loadings in outer_loadings.items():
                values = loadings[:, np.newaxis] * self._contract_mean_hessian(chunk, key, outer_loadings)
                weighted = chunk.workspace.weight_rows(values, self._group_weights)
                hessians.append((self.incidence.get_row_flat_indices(chunk.workspace), weighted))
        return hessians

    def compute_mixed_hessian(self, point: EvaluationPoint, parameter_score_factor: Floats) -> Floats:
        """Return the second derivatives in v and the parameters, shape (outer_effect_count, parameter_count).

        The adjoints must hold the mean scores and nothing else.
        """
        incidence, batch = self.incidence, self.batch
        covariances = self.score_factor @ parameter_score_factor.transpose(1, 2, 0)
        mixed = incidence.sum_by_outer_effect(self._weight_groups(covariances))
        for chunk in batch.iterate_chunks():
            workspace = chunk.workspace
            for key, loadings in workspace.outer_loadings.items():
                weighted_loadings = workspace.weight_rows(loadings, self._group_weights)
                design = build_sparse_design(workspace.outer_indices, weighted_loadings, len(mixed))
                for other_key in workspace.columns:
                    other = point.predictors[other_key]
                    derivative_key = make_derivative_key(key, other_key)
                    moments = batch.compute_mean_hessian(chunk, derivative_key, (1, other.multiplier_count))[0]
                    columns = workspace.compute_effective_columns(other_key, point)
                    values = mixed[:, other.parameter_slice]
                    for inner_index, run in other.runs:
                        values[:, run] += design @ np.multiply(
                            columns[run].T, moments[inner_index, :, np.newaxis], order="C"
                        )
                # An outer loading also multiplies the score directly.
                predictor = point.predictors[key]
                for index in np.flatnonzero(predictor.latent_indices > point.inner_count):
                    outer_indices = workspace.outer_indices[predictor.latent_indices[index] - point.inner_count - 1]
                    row_scores = workspace.adjoints[key][0] * workspace.columns[key][index]
                    row_scores = workspace.weight_rows(row_scores, self._group_weights)
                    mixed[:, predictor.parameter_slice.start + index] += np.bincount(
                        outer_indices, row_scores, len(mixed)
                    )
        return mixed

    def add_log_determinant_adjoints(self, point: EvaluationPoint, covariance: Floats) -> None:
        """Add the derivative of `trace(S Hessian) / 2` to the adjoints, with `S = covariance` flat and constant."""
        batch, local_covariance = self.batch, covariance.take(self.incidence.flat_indices)
        if isinstance(batch, QuadratureBatch):
            self._add_quadrature_adjoints(batch, point, covariance, local_covariance)
            return
        factor = batch.transform.cholesky_factor.transpose(2, 0, 1)
        regression = factor @ self.score_factor.swapaxes(1, 2)
        cross_covariance = regression @ local_covariance
        inner_covariance = factor @ factor.swapaxes(1, 2) + cross_covariance @ regression.swapaxes(1, 2)
        row_covariances = [
            self._assemble_row_covariance(chunk.workspace, inner_covariance, cross_covariance, covariance)
            for chunk in batch.iterate_chunks()
        ]
        derivatives.add_log_determinant_adjoints(batch, row_covariances)

    def _add_quadrature_adjoints(
        self, batch: QuadratureBatch, point: EvaluationPoint, covariance: Floats, local_covariance: Floats
    ) -> None:
        """With `r` the centred `l_v + M'g`, `H` the Hessian of `l` along `(M, I)`, and `q = r'S r + trace(S H)`:

        d trace(S Hessian) = Cov(q, dl) + E[trace(S dH)] + 2 E[r'S dr]
        """
        regression, residual_factor, _ = self._elimination
        outer_shift, cross_covariance = local_covariance @ residual_factor, regression @ local_covariance
        inner_covariance = cross_covariance @ regression.swapaxes(1, 2)
        weighted_traces = np.einsum("gck,gck->gk", residual_factor, outer_shift)
        chunk_terms = []
        for chunk in batch.iterate_chunks():
            workspace = chunk.workspace
            row_covariance = self._assemble_row_covariance(workspace, inner_covariance, cross_covariance, covariance)
            loadings = {key: workspace.stack_loadings(key, len(row_covariance)) for key in workspace.random_keys}
            # Each predictor's covariance with the row's latents, and with each predictor.
            latent_covariances = {
                key: contract_first_axis(values[:, np.newaxis], row_covariance) for key, values in loadings.items()
            }
            eta_covariances = [
                (make_derivative_key(key, other_key), contract_first_axis(loadings[key], latent_covariances[other_key]))
                for key in loadings
                for other_key in loadings
            ]
            chunk_terms.append((loadings, latent_covariances, eta_covariances))
            for pair_key, eta_covariance in eta_covariances:
                traces = workspace.groups.sum_rows(chunk.jet[pair_key] * eta_covariance)
                weighted_traces += batch.weights * batch.expand_nodes(chunk, traces)
        weight_changes = (weighted_traces - batch.weights * weighted_traces.sum(axis=1, keepdims=True)) / 2
        outer_shift *= np.sqrt(batch.weights)[:, np.newaxis]  # now weights * S r
        inner_shift, outer_shift = (regression @ outer_shift).swapaxes(0, 1), outer_shift.swapaxes(0, 1)

        for chunk, (loadings, latent_covariances, eta_covariances) in zip(
            batch.iterate_chunks(), chunk_terms, strict=True
        ):
            workspace, jet, weights = chunk.workspace, chunk.jet, batch.get_row_weights(chunk)
            latent_shifts = self._assemble_row_shifts(batch, chunk, inner_shift, outer_shift)
            eta_shifts = {
                key: contract_first_axis(values[:, np.newaxis], latent_shifts) for key, values in loadings.items()
            }
            row_weight_changes = batch.broadcast_to_rows(chunk, weight_changes)
            for target_key, adjoint in workspace.adjoints.items():
                node_adjoints = row_weight_changes * jet[target_key]
                for pair_key, eta_covariance in eta_covariances:
                    node_adjoints += weights * jet[make_derivative_key(pair_key, target_key)] * (eta_covariance / 2)
                for key, eta_shift in eta_shifts.items():
                    node_adjoints += jet[make_derivative_key(key, target_key)] * eta_shift
                count = point.predictors[target_key].multiplier_count
                adjoint[:count] += batch.to_latent_moments(
                    chunk, batch.compute_node_moments(chunk, node_adjoints, count)
                )
                if target_key in loadings:
                    adjoint[1:] += np.einsum("akn,kn->an", latent_shifts, jet[target_key])
                    for key, latent_covariance in latent_covariances.items():
                        mean_hessian = batch.get_mean_derivative(chunk, make_derivative_key(key, target_key))
                        adjoint[1:] += mean_hessian * latent_covariance

    def _eliminate_inner_latents(self, batch: QuadratureBatch) -> _InnerElimination:
        inner_count = len(batch.latents)
        gradient = -batch.latents
        cross_hessian = np.zeros((self.incidence.local_count, batch.group_count, inner_count))
        precision = get_identity(inner_count)[:, :, np.newaxis].repeat(batch.group_count, axis=2)
        for chunk in batch.iterate_chunks():
            workspace = chunk.workspace
            for key in workspace.random_keys if workspace.inner_loadings else ():
                row_hessian = self._contract_mean_hessian(chunk, key, workspace.inner_loadings)
                if (loadings := workspace.inner_loadings.get(key)) is not None:
                    gradient += batch.expand_nodes(chunk, workspace.groups.sum_products(loadings, chunk.jet[key]))
                    row_terms = (loadings[:, np.newaxis] * row_hessian).reshape(inner_count**2, -1)
                    precision -= workspace.groups.sum_rows(row_terms).T.reshape(precision.shape)
                if (loadings := workspace.outer_loadings.get(key)) is not None:
                    cross_hessian += self.incidence.sum_by_local_effect(workspace, loadings, row_hessian)
        factor = compute_inverse_cholesky(precision, MIN_QUADRATURE_PIVOT).transpose(2, 0, 1)
        whitened_cross_hessian = cross_hessian.swapaxes(0, 1) @ factor
        regression = factor @ whitened_cross_hessian.swapaxes(1, 2)
        gradient_factor = batch.to_covariance_factor(gradient).swapaxes(0, 1)
        residual_factor = self.score_factor + regression.swapaxes(1, 2) @ gradient_factor
        # The identity matrix, unless a pivot was modified.
        correction = 2 * get_identity(inner_count) - factor.swapaxes(1, 2) @ precision.transpose(2, 0, 1) @ factor
        return _InnerElimination(
            regression, residual_factor, (whitened_cross_hessian @ correction, whitened_cross_hessian)
        )

    def _contract_mean_hessian(self, chunk: NodeDerivatives, key: str, loadings: dict[str, Floats]) -> Floats:
        """Return the mean second derivative in predictor `key` and the latents of `loadings`: (latents, row_count)."""
        first, *others = (
            self.batch.get_mean_derivative(chunk, make_derivative_key(key, other_key)) * values
            for other_key, values in loadings.items()
        )
        return sum(others, first)

    def _assemble_row_covariance(
        self, workspace: TermWorkspace, inner_covariance: Floats, cross_covariance: Floats, outer_covariance: Floats
    ) -> Floats:
        """Return the covariance of each row's inner latents and outer effects, (latents, latents, row_count).

        The arguments have shapes (group_count, inner_count, inner_count), (group_count, inner_count, local_count) and
        (element_count,).
        """
        inner_count = inner_covariance.shape[1]
        latent_count = inner_count + len(workspace.outer_indices)
        covariance = np.empty((latent_count, latent_count, len(workspace.y)))
        inner, outer = slice(inner_count), slice(inner_count, None)
        by_pair = cross_covariance.transpose(1, 2, 0).reshape(inner_count, -1)
        covariance[inner, inner] = workspace.groups.broadcast_to_rows(inner_covariance.T)
        covariance[inner, outer] = by_pair.take(self.incidence.get_pair_indices(workspace), axis=1)
        covariance[outer, inner] = covariance[inner, outer].swapaxes(0, 1)
        covariance[outer, outer] = outer_covariance[self.incidence.get_row_flat_indices(workspace)]
        return covariance

    def _assemble_row_shifts(
        self, batch: QuadratureBatch, chunk: NodeDerivatives, inner_shift: Floats, outer_shift: Floats
    ) -> Floats:
        """Map (inner_count or local_count, group_count, node_count) to (latents, distinct_node_count, row_count)."""
        workspace, projection = chunk.workspace, batch.get_projection(chunk)
        by_pair = projection.sum_nodes(outer_shift).reshape(-1, len(projection.nodes)).T
        return np.concatenate(
            [
                workspace.groups.broadcast_to_rows(projection.sum_nodes(inner_shift).swapaxes(1, 2)),
                by_pair.take(self.incidence.get_pair_indices(workspace), axis=1).swapaxes(0, 1),
            ]
        )
