"""The posterior of the sparse components, given site precisions and with the dense coefficients fixed at zero."""

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.likelihood.gaussian.prior import SparsePrior
from hurdlemix.linalg.stacked import invert_matrices, multiply_matrices
from hurdlemix.runtime.caching import cached_property


class IndefiniteError(ArithmeticError):
    """The sites' negative precisions make the Gaussian approximation improper."""


class SparsePosterior:
    """Factorises `H = Q + A' T~ A`. With the noise covariance S, `T~ = N T` and `N = inverse(I + T S)`.

    Args:
        prior: Holds Q, A and S.
        site_precision: (k, k, n) T.

    Attributes:
        log_determinant: Of `I + C T`.

    Raises:
        IndefiniteError: If H is not positive definite.
    """

    def __init__(self, prior: SparsePrior, site_precision: Floats) -> None:
        self.prior, self.log_determinant = prior, -prior.log_determinant
        self.shrinkage: Floats | None = None
        self.precision = site_precision
        if prior.noise_covariance is not None:
            identity = np.eye(len(site_precision))[:, :, np.newaxis]
            inflation = identity + multiply_matrices(site_precision, prior.noise_covariance)
            self.shrinkage, determinants = invert_matrices(inflation)
            if not determinants.min(initial=1) > 0:
                raise IndefiniteError
            self.precision = multiply_matrices(self.shrinkage, site_precision)
            self.log_determinant += np.log(determinants).sum()
        coefficients = [each.coefficients for each in prior.components]
        self.pair_weights = [
            np.einsum("an,abn,bn->n", coefficients[pair.first], self.precision, coefficients[pair.second])
            for pair in prior.structure.pairs
        ]
        elements = self.assemble_row_elements()
        elements += prior.elements
        if (factorization := prior.structure.layout.factorize_matrix(elements)) is None:
            raise IndefiniteError
        self.factorization = factorization
        self.log_determinant += 2 * factorization.log_diagonal.sum()

    def assemble_row_elements(self) -> Floats:
        """Return `A' T~ A` in the layout's storage."""
        pairs = zip(self.prior.pair_matrices, self.pair_weights, strict=True)
        elements = next(terms := (matrix.T @ weights for matrix, weights in pairs))
        for term in terms:
            elements += term
        return elements

    def shrink_vectors(self, vectors: Floats) -> Floats:
        return vectors if self.shrinkage is None else multiply_matrices(self.shrinkage, vectors)

    def solve_means(self, vectors: Floats) -> tuple[Floats, Floats]:
        """Return the posterior means of the nodes (size, r) and predictors (k, r, n), for linear terms `vectors`."""
        nodes = self.factorization.solve_system(self.prior.multiply_transpose(self.shrink_vectors(vectors)))
        predictors = self.prior.multiply_design(nodes)
        if self.shrinkage is None or self.prior.noise_covariance is None:
            return nodes, predictors
        predictors += multiply_matrices(self.prior.noise_covariance, vectors)
        return nodes, multiply_matrices(self.shrinkage.swapaxes(0, 1), predictors)

    @cached_property
    def covariance(self) -> Floats:
        """(k, k, n) of each row's predictors."""
        if self.shrinkage is None or self.prior.noise_covariance is None:
            return self._design_covariance
        inner = multiply_matrices(self._design_covariance, self.shrinkage) + self.prior.noise_covariance
        return multiply_matrices(self.shrinkage.swapaxes(0, 1), inner)

    def add_traces(self, output: Floats) -> None:
        """Add `trace(R dC)`, the derivative of `log_determinant`, for each parameter to `output`."""
        prior, precision = self.prior, self.precision
        if prior.noise_covariance is not None:  # the diagonal blocks of R
            diagonal = precision - multiply_matrices(precision, multiply_matrices(self._design_covariance, precision))
        for position, each in enumerate(prior.components):
            covariance = np.zeros(each.coefficients.shape)  # of the component's value with the predictors
            for pair, values in zip(prior.structure.pairs, self._pair_covariances, strict=True):
                for first, other in ((pair.first, pair.second), (pair.second, pair.first)):
                    if first == position:
                        covariance += prior.components[other].coefficients * values
            slopes = np.einsum("abn,bn->an", precision, covariance)
            if each.interpolation and each.has_noise:
                noise_slopes = np.einsum("abn,bn->an", diagonal, each.coefficients)
                slopes += noise_slopes * each.interpolation.residual_variances
            for loading in each.component.loadings:
                output[loading.parameter_index] += 2 * np.sum(slopes[loading.key_index] * loading.column)
            if not len(each.slopes):
                continue
            selected = self.halved_inverse.take(prior.structure.prior_indices[position])
            traces = 2 * (each.process_prior.precision_derivatives @ selected)
            traces -= each.process_prior.log_determinant_gradient
            if each.interpolation and each.has_noise:
                traces += each.interpolation.residual_derivatives @ (noise_slopes * each.coefficients).sum(axis=0)
            if each.interpolation:
                traces += [self._trace_weights(position, weights) for weights in each.interpolation.weight_derivatives]
            output[each.component.parameter_indices] += each.slopes * traces

    @cached_property
    def halved_inverse(self) -> Floats:
        return self.prior.structure.compute_halved_inverse(self.factorization)

    @cached_property
    def _pair_covariances(self) -> list[Floats]:
        """For each pair, the covariance (n,) of the two components' values; half the variance for one component."""
        return [matrix @ self.halved_inverse for matrix in self.prior.pair_matrices]

    @cached_property
    def _design_covariance(self) -> Floats:
        """(k, k, n) of `A x`."""
        return self.prior.combine_covariances(self._pair_covariances)

    def _trace_weights(self, position: int, derivative: Floats) -> float:
        """Return the derivative of `log(det(H))` through one component's interpolation weights."""
        if not derivative.any():
            return 0.0
        weights, total = [each.weights for each in self.prior.components], 0.0
        for pair, row_weights in zip(self.prior.structure.pairs, self.pair_weights, strict=True):
            factors = [(derivative, weights[pair.second])] * (pair.first == position)
            for first, second in factors + [(weights[pair.first], derivative)] * (pair.second == position):
                traces = pair.pattern.build_matrix(pair.multiply_weights(first, second)) @ self.halved_inverse
                total += 2 * row_weights @ traces
        return total
