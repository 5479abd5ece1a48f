"""One site update of expectation propagation, by adaptive quadrature.

The tilted distribution is the posterior marginal N(mean, L L') times the ratio of the term's likelihood to its site.
With eta = mean + L z, the site has converged when z has mean 0 and covariance I under it. No cavity distribution is
formed, so the update is stable when a site dominates its marginal or has negative precision.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.likelihood.gaussian.row_terms import RowTerm
from hurdlemix.likelihood.gaussian.sites import Site
from hurdlemix.linalg.stacked import compute_cholesky, invert_matrices, multiply_matrices, multiply_vectors
from hurdlemix.runtime.threads import map_blocks

_CHUNK_POINT_COUNT = 32_768  # rows times nodes, so that temporaries stay in the CPU cache
_MIN_TRAPEZOID_COUNT, _TRAPEZOID_HALF_WIDTH = 40, 7.0
_MIN_RELATIVE_VARIANCE = 1e-7  # of the nodes; where the marginal has none, the site becomes a Taylor expansion
_MAX_RESOLVED_DISTANCE = 1.5  # of the tilted mean of z; the outermost of 3 nodes is at 1.73
_MIN_TILTED_VARIANCE = 0.1  # of z; nodes cannot resolve a narrower distribution, which further updates then reach


@dataclass(frozen=True)
class SiteUpdate:
    site: Site
    log_normalizer: float  # the weighted sum of log E[likelihood / site], with each site 1 at its mean
    residuals: Floats  # the site's changes, scaled so that their norm is the residual of `SiteTolerance`
    fixed_scores: dict[str, Floats]
    is_resolved: bool  # whether the nodes cover every tilted distribution; otherwise `log_normalizer` is arbitrary


def factorize_marginals(site: Site, covariance: Floats) -> Floats:
    """Return the factors L, shape (d, d, row_count)."""
    return compute_cholesky(covariance, _MIN_RELATIVE_VARIANCE / (1 + np.abs(site.precision.diagonal().T)))


def update_site(
    term: RowTerm, site: Site, mean: Floats, factor: Floats, fixed: Mapping[str, Any], node_counts: tuple[int, ...]
) -> SiteUpdate:
    """Return the site that matches the tilted moments, given the marginals' `mean` (d, row_count) and `factor` L."""
    size, row_count = mean.shape
    score, transposed = site.compute_score(mean), factor.swapaxes(0, 1)
    curvature = multiply_matrices(transposed, multiply_matrices(site.precision, factor))
    # Minus the log site as a polynomial in z, whose constant is multiplied by each node's log weight
    polynomials = np.concatenate(
        [np.ones((1, row_count)), -multiply_vectors(transposed, score), curvature.reshape(-1, row_count) / 2]
    )
    affine_maps = np.concatenate([mean[:, np.newaxis], factor], axis=1)
    monomials, weighted_monomials = _make_monomials(node_counts)
    # L is triangular, so each predictor varies along the first axes of the product rule only, and is broadcast.
    nodes = monomials[:, : size + 1].reshape(*node_counts, -1)
    grids = [nodes[(slice(None),) * (index + 1) + (slice(1),) * (size - index - 1)] for index in range(size)]
    moments, log_scales = np.empty(polynomials.shape), np.empty(row_count)
    fixed_scores: dict[str, Floats] = {key: np.empty(row_count) for key in term.fixed_keys}

    def integrate_chunk(rows: slice) -> None:
        latent = [grid @ affine_map[:, rows] for grid, affine_map in zip(grids, affine_maps, strict=True)]
        jet = term.compute_jet(latent, fixed, ("", *term.fixed_keys), rows)
        jet = {key: values.reshape(len(monomials), -1) for key, values in jet.items()}
        masses = weighted_monomials @ polynomials[:, rows]
        masses += jet[""]
        masses -= masses.max(axis=0, out=log_scales[rows])
        moments[:, rows] = monomials.T @ np.exp(masses, out=masses)
        for key, scores in fixed_scores.items():
            scores[rows] = np.einsum("qn,qn->n", masses, jet[key]) / moments[0, rows]

    chunk_count = -(-row_count * len(monomials) // _CHUNK_POINT_COUNT)
    chunk_size = -(-row_count // chunk_count)
    map_blocks(integrate_chunk, [slice(start, start + chunk_size) for start in range(0, row_count, chunk_size)])

    moments[1:] /= moments[0]
    center = moments[1 : size + 1]
    covariance = moments[size + 1 :].reshape(size, size, row_count) - center * center[:, np.newaxis]
    # A distribution beyond the nodes has collapsed onto the outermost one, so only its direction is known.
    squared_distances = np.square(center).sum(axis=0)
    is_far = squared_distances > 1
    for index in range(size):
        covariance[index, index] = np.maximum(covariance[index, index], _MIN_TILTED_VARIANCE) + is_far
    precision, inverse_factor = invert_matrices(covariance)[0], invert_matrices(factor)[0]
    score_change = multiply_vectors(inverse_factor.swapaxes(0, 1), multiply_vectors(precision, center))
    precision -= np.eye(size)[:, :, np.newaxis]
    change = multiply_matrices(inverse_factor.swapaxes(0, 1), multiply_matrices(precision, inverse_factor))

    scales = np.abs(site.precision.diagonal().T)
    scales += 0.2 * scales.mean(axis=1, keepdims=True) + 1e-12
    sds = np.sqrt(np.square(factor).sum(axis=1))
    residuals = np.array([score_change, change.diagonal().T * sds]) * np.sqrt(term.apply_weights(1 / scales))
    return SiteUpdate(
        Site.from_score(site.precision + change, score + score_change, mean),
        float(term.apply_weights(np.log(moments[0]) + log_scales).sum()),
        residuals.ravel(),
        fixed_scores,
        bool(squared_distances.max() < _MAX_RESOLVED_DISTANCE**2),
    )


def _make_rule(node_count: int) -> tuple[Floats, Floats]:
    """Return nodes and weights for the standard normal. Equal spacing resolves a sharp likelihood with fewer nodes."""
    if node_count < _MIN_TRAPEZOID_COUNT:
        nodes, weights = np.polynomial.hermite_e.hermegauss(node_count)
    else:
        nodes = np.linspace(-_TRAPEZOID_HALF_WIDTH, _TRAPEZOID_HALF_WIDTH, node_count)
        weights = np.exp(-np.square(nodes) / 2)
    weights = weights / weights.sum()
    return nodes / np.sqrt(weights @ np.square(nodes)), weights


@cache
def _make_monomials(node_counts: tuple[int, ...]) -> tuple[Floats, Floats]:
    """Return [1, z, z z'] at each node of the product rule, and the same with the log weight in place of 1."""
    rules = [_make_rule(count) for count in node_counts]
    nodes, weights = (np.array(list(product(*(rule[index] for rule in rules)))) for index in (0, 1))
    squares = (nodes[:, :, np.newaxis] * nodes[:, np.newaxis]).reshape(len(nodes), -1)
    log_weights = np.log(weights).sum(axis=1)
    return np.column_stack([np.ones(len(nodes)), nodes, squares]), np.column_stack([log_weights, nodes, squares])
