"""Draws of the random effects from their saved joint posterior, given the parameters. They need no rows."""

from functools import cached_property

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.inference.fitted import Fitted
from hurdlemix.inference.quadrature import split_into_chunks
from hurdlemix.inference.row_grids import interpolate_weights
from hurdlemix.posterior.grids import PosteriorGrid, get_hermite_rule
from hurdlemix.posterior.moments import factorize_semidefinite

_CELL_WIDTH = 0.3
_CELL_CENTERS = _CELL_WIDTH * np.arange(-20, 21)


class EffectSampler:
    """Draws the outer latents from their normal posterior, then each level's effects given them."""

    def __init__(self, fit: Fitted) -> None:
        self._posterior, self._priors = fit.posterior, fit.estimate.values.effects
        self._grids = fit.posterior_grids

    def sample(self, rng: np.random.Generator, draw_count: int) -> dict[str, Floats]:
        """Return (draw_count, level_count, effect_count) by factor."""
        posterior = self._posterior
        if (probabilities := posterior.class_probabilities) is not None:
            return {
                name: sample_classes(prior.loadings, probabilities, rng, draw_count)
                for name, prior in self._priors.items()
            }
        effects: dict[str, Floats] = {}
        for name, factor in self._residual_factors.items():
            noise = rng.standard_normal((len(factor), factor.shape[2], draw_count))
            effects[name] = posterior.mean[name] + (factor @ noise).transpose(2, 0, 1)
        for grid in self._grids:
            effects[grid.factor] += (grid.loadings @ _sample_grid(grid, rng, draw_count)).transpose(2, 0, 1)
        for dependence, factor in zip(posterior.dependences, self._latent_factors, strict=True):
            latent_count = len(dependence.layout.block_indices)
            latents = dependence.layout.multiply_matrix(factor, rng.standard_normal((latent_count, draw_count)))
            for name, regression in dependence.regressions.items():
                matrix = regression.build_matrix(0, effects[name].shape[2], (effects[name][0].size, latent_count))
                effects[name] += (matrix @ latents).T.reshape(effects[name].shape)
        return effects

    @cached_property
    def _residual_factors(self) -> dict[str, Floats]:
        """By factor, a square root of each level's covariance given the outer latents and the grids' coordinates."""
        covariances = {name: self._posterior.compute_conditional_covariance(name) for name in self._posterior.mean}
        for grid in self._grids:
            covariances[grid.factor] = covariances[grid.factor] - grid.loadings @ grid.loadings.swapaxes(1, 2)
        return {
            name: factorize_semidefinite(covariance, np.einsum("lee->le", self._posterior.covariance[name]))
            for name, covariance in covariances.items()
        }

    @cached_property
    def _latent_factors(self) -> list[Floats]:
        """For each dependence, the Cholesky factors of its blocks, in the layout of its covariance."""
        return [
            np.concatenate([np.linalg.cholesky(b).ravel() for b in each.layout.get_blocks(each.covariance)])
            for each in self._posterior.dependences
        ]


def sample_classes(loadings: Floats, probabilities: Floats, rng: np.random.Generator, draw_count: int) -> Floats:
    """Draw each level's class, and return its effects: (draw_count, level_count, effect_count)."""
    uniforms = rng.random((draw_count, len(probabilities), 1))
    return loadings.T[(uniforms > probabilities.cumsum(axis=1)[:, :-1]).sum(axis=2)]


def _sample_grid(grid: PosteriorGrid, rng: np.random.Generator, draw_count: int) -> Floats:
    """Draw the first coordinate, then the second given a node next to it: (level_count, 2, draw_count)."""
    level_count, node_count, _ = grid.weights.shape
    coordinates = np.empty((2, level_count, draw_count))
    for levels in split_into_chunks(None, level_count, max(draw_count, node_count)):
        weights = grid.get_weights(levels)
        distributions = np.arange(len(weights))[:, np.newaxis].repeat(draw_count, axis=1)
        coordinates[0, levels] = first = _sample_axis(weights.sum(axis=2), distributions, rng)
        position = np.interp(first, get_hermite_rule(node_count)[0], np.arange(node_count))
        distributions = distributions * node_count + (position + rng.random(position.shape)).astype(np.intp)
        coordinates[1, levels] = _sample_axis(weights.reshape(-1, weights.shape[2]), distributions, rng)
    return coordinates.swapaxes(0, 1)


def _sample_axis(weights: Floats, distribution_indices: Ints, rng: np.random.Generator) -> Floats:
    """Draw once for each index into `weights` (distribution_count, node_count), from the interpolated density."""
    if weights.shape[1] == 1:
        return np.zeros(distribution_indices.shape)
    used, inverse = np.unique(distribution_indices.ravel(), return_inverse=True)
    cumulative = interpolate_weights(weights[used].T + 1e-200, _CELL_CENTERS).cumsum(axis=0)
    # Adding each distribution's index to its distribution function lets one search serve all.
    keys = (cumulative / cumulative[-1] + np.arange(len(used))).T.ravel()
    cells = np.searchsorted(keys, inverse + rng.random(len(inverse))) - inverse * len(_CELL_CENTERS)
    draws = _CELL_CENTERS.take(cells, mode="clip") + _CELL_WIDTH * (rng.random(len(cells)) - 0.5)
    return draws.reshape(distribution_indices.shape) / np.sqrt(1 + _CELL_WIDTH**2 / 12)  # Sheppard's correction
