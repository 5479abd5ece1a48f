"""The non-normal shape of each level's posterior, as weights on a Gauss-Hermite grid.

A level's rows depend on its effects mainly through two numbers: the count and the occurrence predictor of its average
row. The grid spans these two, standardised by the posterior's mean and Cholesky factor. With one grouping factor and
one effect a part, they determine all the level's effects and the weights are the exact posterior. Otherwise the other
directions, and the other factors, are normal given these two.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import special

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design.types import Design, FactorSpec, ModelMatrices
from hurdlemix.distributions import PREDICTOR_KEYS
from hurdlemix.estimation.result import Estimate
from hurdlemix.likelihood.layout import MEAN_PARTS
from hurdlemix.likelihood.row_loglik import compute_row_loglik, select_rows
from hurdlemix.posterior.moments import Posterior
from hurdlemix.posterior.predictors import compute_conditional_predictors
from hurdlemix.runtime.threads import map_blocks

MIN_SD = 1e-9
_MIN_RELATIVE_RESIDUAL_SD = 1e-5
_MAX_NODE_COUNT = 45
_NODE_PAIRS_PER_SD = np.array([5, 4])  # a likelihood is sharper in the count predictor than in the occurrence one
_BLOCK_ELEMENT_COUNT = 1 << 17


@dataclass(frozen=True)
class PosteriorGrid:
    """At node (i, j), a level's effects are its posterior mean plus `loadings @ (z_i, z_j)`.

    Attributes:
        factor: The grouping factor.
        loadings: (level_count, effect_count, 2); a column is zero if the grid lacks that axis.
        weights: (level_count, count_node_count, occurrence_node_count); in single precision, since they are
            the largest array of a fit.
    """

    factor: str
    loadings: Floats
    weights: Floats

    def get_weights(self, level_indices: Ints | slice) -> Floats:
        """Return some levels' weights in double precision, each level's summing to 1."""
        weights = self.weights[level_indices].astype(float)
        weights /= np.einsum("lij->l", weights)[:, np.newaxis, np.newaxis]
        return weights


@lru_cache(maxsize=32)
def get_hermite_rule(node_count: int) -> tuple[Floats, Floats]:
    """Return the Gauss-Hermite nodes and weights of the standard normal."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(node_count)
    return nodes, weights / weights.sum()


def get_effect_columns(factor: FactorSpec, rows: ModelMatrices, part: str) -> Floats:
    """Return the multiplier of each effect in the predictor of `part`: (effect_count, row_count)."""
    return rows.random[factor.name].T * np.array([[effect.part == part] for effect in factor.effects])


def invert_loadings(loadings: Floats) -> Floats:
    """Return the map (latent_count, effect_count) from effects to their latents.

    Scaling to unit SDs keeps a tiny SD, such as a slope's on a covariate in large units, from reducing the rank.
    """
    sds = np.linalg.norm(loadings, axis=1)
    scales = np.where(sds > 0, sds, 1)
    return np.linalg.pinv(loadings / scales[:, np.newaxis], rcond=1e-7) / scales


@np.errstate(all="ignore")
def compute_posterior_grids(design: Design, estimate: Estimate, posterior: Posterior) -> tuple[PosteriorGrid, ...]:
    """Return grids for each part's factor with most levels: one if the parts are dependent, else one a part."""
    parts_by_factor: dict[str, list[str]] = {}
    for part in MEAN_PARTS:
        factors = [f for f in design.spec.factors.values() if any(effect.part == part for effect in f.effects)]
        if factors:
            parts_by_factor.setdefault(max(factors, key=lambda factor: len(factor.levels)).name, []).append(part)
    if not parts_by_factor or posterior.class_probabilities is not None:
        return ()
    eta = {
        PREDICTOR_KEYS[part]: values[0] if part not in MEAN_PARTS and np.ptp(values) == 0 else values
        for part, values in compute_conditional_predictors(design, estimate, posterior.mean).items()
    }
    grids = []
    for name, parts in parts_by_factor.items():
        factor = design.spec.factors[name]
        is_joint = _has_joint_term(design) or factor.coupling != "independent"
        for grid_parts in [parts] if is_joint else [[part] for part in parts]:
            grids.append(_compute_grid(design, estimate, posterior, factor, grid_parts, eta))
    return tuple(grids)


def _has_joint_term(design: Design) -> bool:
    return any({"c", "o"} <= set(term.predictor_keys) for term in design.spec.distribution.terms)


def _compute_grid(
    design: Design,
    estimate: Estimate,
    posterior: Posterior,
    factor: FactorSpec,
    parts: list[str],
    eta: Mapping[str, Any],
) -> PosteriorGrid:
    codes = design.rows.codes[factor.name]
    columns = {part: get_effect_columns(factor, design.rows, part) for part in parts}
    loadings = _compute_loadings(design, factor, columns, posterior.compute_conditional_covariance(factor.name))
    is_active = np.abs(loadings).sum(axis=1) > 0  # (level_count, 2)
    # By part, the change of each row's predictor along each axis: (2, row_count).
    steps = {part: np.einsum("en,nea->an", matrix, loadings[codes]) for part, matrix in columns.items()}
    node_counts = _select_node_counts(design, posterior, factor, steps)
    (count_nodes, count_weights), (occurrence_nodes, occurrence_weights) = map(get_hermite_rule, node_counts)
    nodes = np.stack(np.meshgrid(count_nodes, occurrence_nodes, indexing="ij"), axis=-1)

    # The log prior is quadratic in the nodes.
    inverse = invert_loadings(estimate.values.effects[factor.name].loadings)
    latent_means, latent_loadings = posterior.mean[factor.name] @ inverse.T, inverse @ loadings
    curvature = latent_loadings.swapaxes(1, 2) @ latent_loadings - is_active[:, np.newaxis] * np.eye(2)
    log_weights = -np.tensordot(np.einsum("lu,lua->la", latent_means, latent_loadings), nodes, (1, 2))
    log_weights -= np.tensordot(curvature, nodes[..., np.newaxis] * nodes[..., np.newaxis, :], ((1, 2), (2, 3))) / 2
    log_weights += np.log(np.outer(count_weights, occurrence_weights))
    _add_level_loglik(log_weights, design, factor.name, eta, steps, nodes)
    weights = special.softmax(np.nan_to_num(log_weights, nan=-np.inf, neginf=-1e300), axis=(1, 2))

    is_slice = len(design.spec.factors) > 1 or any(sum(e.part == part for e in factor.effects) > 1 for part in parts)
    if is_slice and not np.allclose(posterior.mean[factor.name], posterior.mode[factor.name], rtol=0, atol=1e-4):
        weights = _tilt_to_zero_mean(weights, nodes)  # quadrature over all directions gave the more accurate mean
    return PosteriorGrid(factor.name, loadings, weights.astype(np.float32))


def _compute_loadings(design: Design, factor: FactorSpec, columns: Mapping[str, Floats], covariance: Floats) -> Floats:
    """Regress the effects on the average row's count predictor, then on its occurrence predictor given that."""
    codes, level_count = design.rows.codes[factor.name], len(factor.levels)
    row_weights = 1.0 if design.weights is None else design.weights
    loadings, residual_covariance = np.zeros((*covariance.shape[:2], 2)), covariance
    for part, matrix in columns.items():
        direction = np.array([np.bincount(codes, column * row_weights, level_count) for column in matrix], float).T
        magnitudes = np.abs(matrix).mean(axis=1)
        direction += 1e-9 * magnitudes  # a lone slope's column may sum to zero
        direction /= np.abs(direction / np.where(magnitudes > 0, magnitudes, 1)).max(axis=1, keepdims=True)
        cross_covariance = np.einsum("lef,lf->le", residual_covariance, direction)
        variance = np.einsum("le,le->l", cross_covariance, direction)
        total_variance = np.einsum("le,lef,lf->l", direction, covariance, direction)
        is_active = variance > np.maximum(MIN_SD**2, _MIN_RELATIVE_RESIDUAL_SD**2 * total_variance)
        loading = cross_covariance * np.where(is_active, np.abs(variance) ** -0.5, 0)[:, np.newaxis]
        loadings[..., MEAN_PARTS.index(part)] = loading
        residual_covariance = residual_covariance - loading[:, np.newaxis] * loading[..., np.newaxis]
    return loadings


def _select_node_counts(
    design: Design, posterior: Posterior, factor: FactorSpec, steps: Mapping[str, Floats]
) -> list[int]:
    """Return odd node counts that grow with the largest posterior SD of a predictor along each axis."""
    max_variances = np.max([np.square(step).max(axis=1) for step in steps.values()], axis=0)
    other_variance = sum(
        np.einsum("lee->le", posterior.covariance[name]).max(axis=0) @ np.square(columns).mean(axis=0)
        for name, columns in design.rows.random.items()
        if name != factor.name
    )
    sds = np.sqrt(max_variances + other_variance)
    node_counts = np.minimum(3 + 2 * np.ceil(_NODE_PAIRS_PER_SD * sds + 0.5), _MAX_NODE_COUNT)
    return np.where(max_variances > 0, node_counts, 1).astype(int).tolist()


def _add_level_loglik(
    log_weights: Floats,
    design: Design,
    factor_name: str,
    eta: Mapping[str, Any],
    steps: Mapping[str, Floats],
    nodes: Floats,
) -> None:
    """Add each level's log-likelihood at `nodes` (count_node_count, occurrence_node_count, 2) to `log_weights`."""
    codes, row_weights = design.rows.codes[factor_name], design.compute_row_weights(factor_name)
    y, order = design.y, np.argsort(codes, kind="stable")
    assert y is not None
    axis_nodes = nodes[:, :1, :1], nodes[:1, :, 1:]
    block_size = _BLOCK_ELEMENT_COUNT // nodes[..., 0].size

    def sum_block(start: int) -> tuple[Ints, Floats]:
        rows = order[start : start + block_size]
        node_eta = {key: select_rows(value, rows) for key, value in eta.items()}
        for part, step in steps.items():
            for axis_step, z in zip(step[:, rows], axis_nodes, strict=True):
                if np.abs(axis_step).max() > 1e-12:  # a predictor that is constant along an axis is evaluated once
                    node_eta[PREDICTOR_KEYS[part]] = node_eta[PREDICTOR_KEYS[part]] + z * axis_step
        loglik = compute_row_loglik(design.spec.distribution, y[rows], node_eta, select_rows(design.rows.trials, rows))
        if row_weights is not None:
            loglik *= row_weights[rows]
        levels, starts = np.unique(codes[rows], return_index=True)
        sums = np.add.reduceat(loglik, starts, axis=-1)
        return levels, np.broadcast_to(sums, (*nodes.shape[:2], len(levels))).transpose(2, 0, 1)

    for levels, sums in map_blocks(sum_block, range(0, len(order), block_size)):
        log_weights[levels] += sums


def _tilt_to_zero_mean(weights: Floats, nodes: Floats) -> Floats:
    """Tilt each level's weights exponentially, by damped Newton steps, until the mean of its nodes is zero."""
    for _ in range(4):
        mean = np.tensordot(weights, nodes, 2)
        variance = np.maximum(np.tensordot(weights, nodes**2, 2) - mean**2, 0.5)
        weights = weights * np.exp(-np.tensordot(mean / variance, nodes, (1, 2)))
        weights /= weights.sum(axis=(1, 2), keepdims=True)
    return weights
