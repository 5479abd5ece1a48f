"""The second derivatives of Laplace's log determinant in the outer factors' loadings.

The outer effects' precision is `H = I + L'W L`, where `L` holds the loadings and `W` is the data's information. Write
a change of loadings as `L A`. With `W` constant, `S = inverse(H)` and `R = I - S`, the second derivative of
`log det(H) / 2` along `A` and `B` is

    trace(S A'R B) - trace(R A'R B')

This is the only part of that Hessian that is as large as the information. The traces here omit the covariances between
different levels.
"""

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.likelihood.submodel import SubmodelData
from hurdlemix.linalg.factorization import MatrixLayout

_MIN_LOADING_VARIANCE = 1e-12  # `R` has no correct digits in a direction with less


class LoadingCurvature:
    """The log determinant's Hessian in the loadings of one outer factor.

    Attributes:
        parameter_indices: Those loadings' indices among the submodel's linear parameters, shape (loading_count,).
    """

    def __init__(self, submodel: SubmodelData, factor_index: int, layout: MatrixLayout) -> None:
        from scipy.linalg import block_diag

        factor = submodel.factors[factor_index]
        first_latent_index = 1 + sum(other.latent_count for other in submodel.factors[:factor_index])
        parameter_indices, latent_indices, gram_matrices = [], [], []
        for key, predictor in submodel.predictors.items():
            latents = predictor.latent_indices - first_latent_index
            (indices,) = ((latents >= 0) & (latents < factor.latent_count)).nonzero()
            parameter_indices.append(predictor.parameter_slice.start + indices)
            latent_indices.append(latents[indices])
            gram_matrix, row_count = np.zeros((len(indices), len(indices))), 0
            for data in (data for block in submodel.blocks for data in block.terms if key in data.columns):
                columns = data.columns[key][indices]
                gram_matrix, row_count = gram_matrix + columns @ columns.T, row_count + len(data.y)
            gram_matrices.append(gram_matrix / max(row_count, 1))
        self.parameter_indices, self._gram_matrix = np.concatenate(parameter_indices), block_diag(*gram_matrices)
        self._latent_indicators = np.eye(factor.latent_count)[np.concatenate(latent_indices)]
        self._effect_indices = effect_indices = factor.effect_indices.T
        self._flat_indices = layout.get_flat_indices(effect_indices[:, :, np.newaxis], effect_indices[:, np.newaxis])
        self._level_weights = np.full(factor.level_count, submodel.get_level_weights(factor_index)).reshape(-1, 1, 1)

    def compute_hessian(self, linear_parameters: Floats, covariance: Floats) -> Floats:
        """Return shape (loading_count, loading_count), given the outer effects' flat posterior `covariance`."""
        regressions, indicators = self._regress_columns(linear_parameters), self._latent_indicators
        level_covariances = covariance[self._flat_indices]
        reliabilities = np.eye(indicators.shape[1]) - level_covariances
        mixed = regressions @ reliabilities @ indicators.T
        terms = (indicators @ level_covariances @ indicators.T) * (regressions @ reliabilities @ regressions.T)
        return (self._level_weights * (terms - mixed * mixed.swapaxes(1, 2))).sum(axis=0)

    def compute_scoring_term(self, linear_parameters: Floats, covariance: Floats, effects: Floats) -> Floats:
        """Return what turns the log-likelihood's Hessian in the loadings into minus the expected information.

        Newton's method overshoots from an SD that is too large, and Fisher scoring does not. With `G` the sum of
        `v v' - R` over the levels, the term is `trace((A + A') R (B + B') G) - trace(A R B' G)`. It vanishes with `R`,
        since at a zero variance the expected information is zero and only the observed is of use.
        """
        changes = self._regress_columns(linear_parameters)[:, :, np.newaxis] * self._latent_indicators[:, np.newaxis]
        weights, level_effects = self._level_weights, effects[self._effect_indices]
        reliability = (weights * (np.eye(changes.shape[1]) - covariance[self._flat_indices])).sum(axis=0)
        residual = (level_effects.T * weights.ravel()) @ level_effects - reliability

        def compute_traces(matrices: Floats) -> Floats:
            return np.einsum("aij,bij->ab", residual @ matrices @ reliability, matrices) / weights.sum()

        return compute_traces(changes + changes.swapaxes(1, 2)) - compute_traces(changes)

    def _regress_columns(self, linear_parameters: Floats) -> Floats:
        """Return the one nonzero column of each loading's `A`, shape (loading_count, latent_count)."""
        loadings = linear_parameters[self.parameter_indices, np.newaxis] * self._latent_indicators
        cross_products = self._gram_matrix @ loadings
        ridge = _MIN_LOADING_VARIANCE * np.eye(loadings.shape[1])
        return cross_products @ np.linalg.pinv(loadings.T @ cross_products + ridge, hermitian=True)
