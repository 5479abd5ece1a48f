"""The joint posterior covariance of a latent model's effects, for sums over rows."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.design import take_rows
from hurdlemix.design.types import ModelMatrices
from hurdlemix.inference.dual import EffectSource
from hurdlemix.inference.latent.components import make_row_keys
from hurdlemix.inference.latent.projection import ProjectedRows, Projection
from hurdlemix.likelihood.layout import MEAN_PARTS
from hurdlemix.runtime.threads import map_blocks

_ELEMENT_BUDGET = 8_000_000  # of one dense array of draws or of solutions
_DRAW_COUNT_RANGE = (64, 2000)
_CHUNK_ELEMENT_COUNT = 500_000
_PART_WEIGHTS = (1.0, 0.5)  # the slopes of the log mean in c and in o, where P(Y > 0) is 1/2


class JointLatentEffects:
    """The nodes, then each component's interpolation noise at each position, then a residual at each position.

    A position is a distinct combination of levels, times and locations. Its standardised residual stands for what a
    prediction has beyond its linear term in the effects. That is mainly the quadratic term, so the residuals are
    correlated as the squared predictors are. Their correlations come from seeded joint draws.
    """

    def __init__(self, projection: Projection, rows: ModelMatrices) -> None:
        self.projection = projection
        self._keys, first_rows = np.unique(self._make_keys(rows), return_index=True)
        self._positions = take_rows(_set_covariates_to_rms(rows), first_rows)
        self._residual_start = projection.nodes.size + len(projection.nodes.components) * len(self._keys)
        self.size = self._residual_start + len(self._keys)

    def make_sources(
        self, rows: ModelMatrices, projected: ProjectedRows
    ) -> tuple[EffectSource, EffectSource, EffectSource]:
        """Return the derivatives of the count predictor, of the occurrence predictor, and of a unit residual."""
        nodes, positions = self.projection.nodes, self._keys.searchsorted(self._make_keys(rows))
        indices, weights = [], []
        for index, item in enumerate(projected.weights):
            noise_indices = nodes.size + index * len(self._keys) + positions
            indices.append(np.vstack([item.node_indices.T + nodes.slices[index].start, noise_indices]))
            weights.append(np.vstack([item.weights.T, np.sqrt(item.noise_variances)]))

        def make_source(part: str) -> EffectSource:
            coefficients = [component.compute_coefficients(rows, part) for component in nodes.components]
            used = [index for index, each in enumerate(coefficients) if each.any()] or [0]
            return EffectSource(
                np.vstack([indices[index] for index in used]),
                np.vstack([weights[index] * coefficients[index] for index in used]),
            )

        residual = EffectSource((self._residual_start + positions)[np.newaxis], np.ones((1, rows.row_count)))
        return make_source("count"), make_source("occurrence"), residual

    def compute_covariance(self, jacobian: Any, is_diagonal: bool) -> Floats:
        """Return `jacobian @ covariance @ jacobian.T`, or its diagonal, for a sparse (estimand_count, size)."""
        node_count, count = self.projection.nodes.size, jacobian.shape[0]
        nodes, noise = jacobian[:, :node_count], jacobian[:, node_count : self._residual_start]
        residuals = jacobian[:, self._residual_start :]
        draws, independent_sds = self._residual_factors
        correlated, independent = residuals.astype(np.float32) @ draws, residuals.multiply(independent_sds).tocsr()
        if is_diagonal:
            total = noise.multiply(noise).sum(axis=1) + independent.multiply(independent).sum(axis=1)
            total += np.square(correlated, dtype=float).sum(axis=1)
        else:
            total = (noise @ noise.T + independent @ independent.T).toarray() + correlated.astype(float) @ correlated.T
        batch_size = max(_ELEMENT_BUDGET // node_count, 1)
        for start in range(0, count, batch_size):
            batch = slice(start, start + batch_size)
            vectors = nodes[batch].toarray().T
            solved = self.projection.factorization.solve_system(vectors)
            total[batch] += np.einsum("ik,ik->k", vectors, solved) if is_diagonal else (nodes @ solved).T
        return np.maximum(total, 0) if is_diagonal else total

    def _make_keys(self, rows: ModelMatrices) -> np.ndarray:
        return make_row_keys(
            {each.term.name: each.get_inputs(rows) for each in self.projection.nodes.components}.values()
        )

    @cached_property
    def _residual_factors(self) -> tuple[Floats, Floats]:
        """D (position_count, draw_count) and s (position_count,): the residuals' covariance is D D' + diag(s^2)."""
        nodes, position_count = self.projection.nodes, len(self._keys)
        draw_count = int(np.clip(_ELEMENT_BUDGET // max(position_count, nodes.size), *_DRAW_COUNT_RANGE))
        noise = np.random.default_rng(0).standard_normal((nodes.size, draw_count))
        node_draws = self.projection.factorization.transform_noise(noise).astype(np.float32)
        draws, fractions = np.empty((position_count, draw_count), np.float32), np.empty(position_count)
        chunk_size = _CHUNK_ELEMENT_COUNT // draw_count

        def draw_residuals(start: int) -> None:
            chunk = slice(start, start + chunk_size)
            rows = take_rows(self._positions, chunk)
            predictors, noise_variance = np.zeros((2, rows.row_count, draw_count), np.float32), np.zeros(rows.row_count)
            all_weights = self.projection.locate_rows(rows).weights
            for component, node_slice, weights in zip(nodes.components, nodes.slices, all_weights, strict=True):
                values = weights.build_matrix(component.process.node_count).astype(np.float32) @ node_draws[node_slice]
                for predictor, part, part_weight in zip(predictors, MEAN_PARTS, _PART_WEIGHTS, strict=True):
                    if (coefficients := part_weight * component.compute_coefficients(rows, part)).any():
                        predictor += coefficients[:, np.newaxis].astype(np.float32) * values
                        noise_variance += coefficients**2 * weights.noise_variances
            squares = np.einsum("pnk,pnk->nk", predictors, predictors)
            node_variance = squares.mean(axis=1, keepdims=True)
            squares -= node_variance
            norms = np.linalg.norm(squares, axis=1)
            fractions[chunk] = (
                (norms > 0) * node_variance[:, 0] / np.maximum(node_variance[:, 0] + noise_variance, 1e-300)
            )
            draws[chunk] = squares * (fractions[chunk] / np.maximum(norms, 1e-30))[:, np.newaxis].astype(np.float32)

        map_blocks(draw_residuals, range(0, position_count, chunk_size))
        return draws, np.sqrt(np.maximum(1 - fractions**2, 0))  # type: ignore[return-value]


def _set_covariates_to_rms(rows: ModelMatrices) -> ModelMatrices:
    """Return `rows` with only their effects' columns, each constant at its root mean square."""

    def fill_columns(columns: Floats) -> Floats:
        return np.broadcast_to(np.sqrt(np.mean(np.square(columns), axis=0)), columns.shape)

    structured = {
        name: item if item.by is None else replace(item, by=fill_columns(item.by))
        for name, item in rows.structured.items()
    }
    random = {name: fill_columns(columns) for name, columns in rows.random.items()}
    return replace(rows, fixed={}, smooths={}, random=random, structured=structured)
