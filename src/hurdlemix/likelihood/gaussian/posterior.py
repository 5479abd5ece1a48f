"""The posterior of all latent components given site precisions: the dense coefficients by a Schur complement."""

from dataclasses import dataclass

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.likelihood.gaussian.prior import PredictorPrior
from hurdlemix.likelihood.gaussian.sparse_posterior import IndefiniteError, SparsePosterior
from hurdlemix.linalg.stacked import multiply_matrices
from hurdlemix.runtime.caching import cached_property

_CHUNK_SIZE = 4096  # rows whose dense columns stay in the CPU cache


@dataclass(frozen=True)
class PosteriorMeans:
    """The posterior means for r linear terms s, which are `C u`, `inverse(Q) A' u` and `D Z u` respectively."""

    predictors: Floats  # (k, r, n)
    nodes: Floats  # (size, r)
    coefficients: Floats  # (column_count, r) the dense coefficients before their scales D
    scores: Floats  # (k, r, n) u = s - T predictors


class GaussianPosterior:
    """The posterior given `site_precision` T (k, k, n).

    Attributes:
        log_determinant: Of `I + C T`; under a flat prior, with `-log(2 pi)` in place of each log prior variance.
        information: `Z R Z'` under the sparse components alone, shape (column_count, column_count).
        inverse_factor: F with `F' F` the posterior covariance of the dense coefficients before their scales.

    Raises:
        IndefiniteError: If the posterior is improper.
    """

    def __init__(self, prior: PredictorPrior, site_precision: Floats) -> None:
        self.prior, self.site_precision = prior, site_precision
        self.sparse = SparsePosterior(prior.sparse, site_precision) if prior.sparse else None
        self.log_determinant = self.sparse.log_determinant if self.sparse else 0.0
        columns, scales = prior.dense.columns, prior.dense_scales
        # The dense columns less their regression on the sparse components
        self.residual_columns = columns
        self.regression = np.zeros((prior.sparse.structure.size if prior.sparse else 0, len(scales)))
        if self.sparse and len(scales):
            self.regression, fitted = self.sparse.solve_means(multiply_matrices(site_precision, columns))
            self.residual_columns = columns - fitted
        self.information = np.zeros((len(scales), len(scales)))
        for rows in self._split_rows():
            weighted = multiply_matrices(site_precision[..., rows], self.residual_columns[..., rows])
            self.information += (weighted @ columns[..., rows].mT).sum(axis=0)
        try:
            factor = np.linalg.cholesky(
                self.information * np.outer(scales, scales) + np.diag(prior.dense.prior_precisions)
            )
        except np.linalg.LinAlgError:
            raise IndefiniteError from None
        self.inverse_factor = np.linalg.inv(factor)
        self._scaled_factor = self.inverse_factor * scales
        self.log_determinant += 2 * np.log(factor.diagonal()).sum() - np.log(2 * np.pi) * prior.dense.is_flat.sum()

    def solve_means(self, vectors: Floats) -> PosteriorMeans:
        """Return the posterior means for the linear terms `vectors` (k, r, n)."""
        nodes, predictors = (
            self.sparse.solve_means(vectors) if self.sparse else (np.zeros((0, vectors.shape[1])), 0 * vectors)
        )
        coefficients = np.zeros((0, vectors.shape[1]))
        if len(self.information):
            products = (self.residual_columns @ vectors.mT).sum(axis=0)
            coefficients = self.inverse_factor.T @ (self._scaled_factor @ products)
            scaled = coefficients * self.prior.dense_scales[:, np.newaxis]
            nodes, predictors = nodes - self.regression @ scaled, predictors + scaled.T @ self.residual_columns
        scores = vectors - multiply_matrices(self.site_precision, predictors)
        return PosteriorMeans(predictors, nodes, coefficients, scores)

    @cached_property
    def covariance(self) -> Floats:
        """(k, k, n) of each row's predictors."""
        covariance = self.sparse.covariance.copy() if self.sparse else np.zeros(self.site_precision.shape)
        for rows in self._split_rows():
            factor = self._scaled_factor @ self.residual_columns[..., rows]
            covariance[..., rows] += np.einsum("arn,brn->abn", factor, factor)
        return covariance

    @cached_property
    def marginal_information(self) -> Floats:
        """`Z R Z'`, shape (column_count, column_count)."""
        explained = self._scaled_factor @ self.information
        return self.information - explained.T @ explained

    def add_gradient(self, means: PosteriorMeans, signs: Floats, output: Floats) -> None:
        """Add `(sum(signs * u' dC u) - trace(R dC)) / 2` for each parameter to `output`; u is `means.scores`."""
        twice, prior = np.zeros(len(output)), self.prior
        if self.sparse and prior.sparse:
            self.sparse.add_traces(twice)
            twice *= -1
            prior.sparse.add_quadratic_forms(means.scores, means.nodes, signs, twice)
            if len(self.information):  # R is the sparse components' less a low-rank term
                vectors = multiply_matrices(self.site_precision, self._scaled_factor @ self.residual_columns)
                nodes = self.regression @ self._scaled_factor.T
                prior.sparse.add_quadratic_forms(vectors, nodes, np.ones(len(self.information)), twice)
        if prior.dense.penalized:
            products = (prior.dense.columns @ means.scores.mT).sum(axis=0)
            slopes = 2 * prior.dense_scales * (np.square(products) @ signs - self.marginal_information.diagonal())
            for parameter_index, columns in prior.dense.penalized:
                twice[parameter_index] += slopes[columns].sum()
        output += twice / 2

    def _split_rows(self) -> list[slice]:
        _, column_count, row_count = self.prior.dense.columns.shape
        return [slice(start, start + _CHUNK_SIZE) for start in range(0, row_count * bool(column_count), _CHUNK_SIZE)]
