"""The joint posterior covariance of all random effects, for sums over rows."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design.types import ModelMatrices
from hurdlemix.inference.dual import EffectSource
from hurdlemix.inference.fitted import Fitted
from hurdlemix.likelihood.layout import MEAN_PARTS
from hurdlemix.posterior.grids import get_effect_columns


class JointEffects:
    """The effects of every level as one vector, given the data and the parameters.

    Each level has a block. With normal effects it holds the effects and one standardised residual, which stands for
    what a prediction has beyond its linear term in them. With classes it holds the class indicators.

    Args:
        fit: The fit.
        level_codes: By factor, the codes of the rows to sum over, with new levels numbered after the fitted ones.
        has_class_indicators: False describes the effects themselves even if they are discrete.
    """

    def __init__(self, fit: Fitted, level_codes: Mapping[str, Ints], has_class_indicators: bool) -> None:
        self._factors, self._posterior, self._priors = fit.spec.factors, fit.posterior, fit.estimate.values.effects
        self._probabilities = self._posterior.class_probabilities if has_class_indicators else None
        self._starts: dict[str, int] = {}
        self._shapes: dict[str, tuple[int, int]] = {}
        self.size = 0
        for name, factor in self._factors.items():
            block_size = len(factor.effects) + 1 if self._probabilities is None else self._probabilities.shape[1]
            level_count = max(len(factor.levels), int(level_codes[name].max(initial=0)) + 1)
            self._starts[name], self._shapes[name] = self.size, (level_count, block_size)
            self.size += level_count * block_size

    def make_sources(self, rows: ModelMatrices) -> tuple[EffectSource, EffectSource, EffectSource]:
        """Return the derivatives of the count predictor, of the occurrence predictor, and of a unit residual."""
        indices = [self._get_indices(rows, name) for name in self._factors]
        effect_indices = np.vstack([block[:-1] for block in indices])
        count, occurrence = (
            EffectSource(effect_indices, np.vstack([get_effect_columns(f, rows, part) for f in self._factors.values()]))
            for part in MEAN_PARTS
        )
        # The residual's variance is divided among the factors in proportion to their variances.
        variances = np.array([self._sum_effect_variances(rows, name) for name in self._factors])
        fractions = variances / np.maximum(variances.sum(axis=0), 1e-300)
        return count, occurrence, EffectSource(np.array([block[-1] for block in indices]), np.sqrt(fractions))

    def make_class_source(self, rows: ModelMatrices, class_index: int) -> EffectSource:
        (name,) = self._factors
        return EffectSource(self._get_indices(rows, name)[[class_index]], np.ones((1, rows.row_count)))

    def compute_covariance(self, jacobian: Any, is_diagonal: bool) -> Floats:
        """Return `jacobian @ covariance @ jacobian.T`, or its diagonal, for a sparse (estimand_count, size)."""
        product = jacobian @ self._conditional_covariance
        total = product.multiply(jacobian).sum(axis=1) if is_diagonal else (product @ jacobian.T).toarray()
        for dependence, regression in zip(self._posterior.dependences, self._regressions, strict=True):
            projected = (jacobian @ regression).toarray()
            solved = dependence.layout.multiply_matrix(dependence.covariance, projected.T)
            total = total + (np.einsum("mk,km->m", projected, solved) if is_diagonal else projected @ solved)
        return np.maximum(total, 0) if is_diagonal else total

    def _get_indices(self, rows: ModelMatrices, name: str) -> Ints:
        block_size = self._shapes[name][1]
        return self._starts[name] + rows.codes[name] * block_size + np.arange(block_size)[:, np.newaxis]

    def _sum_effect_variances(self, rows: ModelMatrices, name: str) -> Floats:
        """Return the variance that a factor adds to each row's predictors, summed over the parts: (row_count,)."""
        factor, columns = self._factors[name], rows.random[name]
        parts = np.array([effect.part for effect in factor.effects])
        covariances = np.concatenate([self._posterior.covariance[name], [self._priors[name].covariance]])
        row_covariances = (covariances * np.equal.outer(parts, parts))[np.minimum(rows.codes[name], len(factor.levels))]
        return np.maximum(np.einsum("na,nab,nb->n", columns, row_covariances, columns), 0)

    @cached_property
    def _conditional_covariance(self) -> Any:
        """The sparse block-diagonal covariance given the outer latents."""
        from scipy import sparse

        matrices = []
        for name, (level_count, block_size) in self._shapes.items():
            blocks, fitted_count = np.zeros((level_count, block_size, block_size)), len(self._factors[name].levels)
            if self._probabilities is None:
                blocks[:fitted_count, :-1, :-1] = self._posterior.compute_conditional_covariance(name)
                blocks[fitted_count:, :-1, :-1] = self._priors[name].covariance
                blocks[:, -1, -1] = 1
            else:
                priors = np.tile(np.asarray(self._priors[name].masses), (level_count - fitted_count, 1))
                p = np.vstack([self._probabilities, priors])[:, np.newaxis]
                blocks[:] = p * (np.eye(block_size) - p.swapaxes(1, 2))
            matrices.append(sparse.bsr_array((blocks, np.arange(level_count), np.arange(level_count + 1))))
        return sparse.csr_array(sparse.block_diag(matrices))

    @cached_property
    def _regressions(self) -> list[Any]:
        """For each dependence, the sparse regression (size, latent_count) of the vector on its outer latents."""
        matrices = []
        for dependence in self._posterior.dependences:
            latent_count = len(dependence.layout.block_indices)
            matrices.append(
                sum(
                    regression.build_matrix(self._starts[name], self._shapes[name][1], (self.size, latent_count))
                    for name, regression in dependence.regressions.items()
                )
            )
        return matrices
