"""The choice of a quadrature grid whose axes are aligned with the two parts' random effects.

Write the latents as `(u1, u2)`, where the count effects are `A u1` and the occurrence effects `B u1 + C u2`. On the
Cholesky grid the occurrence predictor differs at all `n1 * n2` nodes. On a product grid in `u1` and
`u2 + inverse(C) B u1` it has only `n2` values, and the parts are coupled only by the weights. That grid ignores the
parts' posterior correlation `r`. For a normal posterior and `n` nodes in each occurrence dimension, this adds a
relative error of at most about `(r^2 / (2 - r^2))^n / 2`, which extra nodes offset.
"""

from dataclasses import dataclass, replace

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.likelihood.integrators.inner.modes import NodeTransform
from hurdlemix.likelihood.integrators.order import ANALYTIC_HESSIAN_NODE_COUNT
from hurdlemix.likelihood.workspace import EvaluationPoint
from hurdlemix.linalg.stacked import compute_cholesky, invert_matrices, multiply_matrices

# Bounds on the error that the correlation adds: in the log-likelihood, and per group in Louis's identity.
_MAX_LOGLIK_ERROR, _MAX_HESSIAN_ERROR = 3e-3, 3e-5
# A change of grid makes the objective discontinuous. So a grid is kept up to this multiple of those bounds, until a
# parameter has moved by `_RETENTION_RADIUS`.
_RETENTION_FACTOR, _RETENTION_RADIUS = 4, 0.1
ALIGNMENT_NOISE = (1 + _RETENTION_FACTOR) * _MAX_LOGLIK_ERROR  # the jump in the log-likelihood at such a change
# The gradient omits the derivative through the nodes, which is negligible only for a posterior that is near normal.
_MAX_PREDICTOR_VARIANCE = 1.3
_EXTRA_NODE_COUNTS = 0, 2, 4, 6, 8
_ROUNDING_ERROR = 1e-14


@dataclass(frozen=True)
class AlignedGrid:
    """A product rule and its transform, centred on the modes and scaled by each part's marginal posterior."""

    node_counts: tuple[int, ...]
    transform: NodeTransform
    count_dimension_count: int  # the length of `u1`


@dataclass(frozen=True)
class _Alignment:
    """One block's posteriors at one point.

    Attributes:
        transform: The aligned transform.
        count_dimension_count: The length of `u1`.
        squared_correlations: (group_count,) a bound on the largest canonical correlation between the parts, squared.
        precisions: (group_count,) the largest posterior precision, by which Louis's identity amplifies an error.
        predictor_variance: The mean posterior variance of a predictor, in the part where that is larger.
    """

    transform: NodeTransform
    count_dimension_count: int
    squared_correlations: Floats
    precisions: Floats
    predictor_variance: float

    def compute_error_ratio(self, node_count: int, total_group_count: int) -> float:
        """Return the added error over its bound, with `node_count` nodes in each occurrence dimension."""
        exponent = node_count / _compute_max_widening(np.array(node_count)) ** 2  # the spacing of the nodes decides
        errors = (self.squared_correlations / (2 - self.squared_correlations)) ** exponent / 2
        hessian_ratio = (errors * self.precisions).mean() / _MAX_HESSIAN_ERROR
        return float(np.maximum(errors.mean() * total_group_count / _MAX_LOGLIK_ERROR, hessian_ratio))

    def select_extra_count(self, node_count: int, total_group_count: int, is_separable: bool) -> int | None:
        """Return the fewest nodes to add to each occurrence dimension, or `None` if no aligned grid is accurate.

        Extra nodes pay only if `is_separable`: no term depends on both parts. They then suit every order.
        """
        if not self.predictor_variance <= _MAX_PREDICTOR_VARIANCE:
            return None
        base_count, candidates = (
            (ANALYTIC_HESSIAN_NODE_COUNT, _EXTRA_NODE_COUNTS) if is_separable else (node_count, (0,))
        )
        accurate_counts = (
            count for count in candidates if self.compute_error_ratio(base_count + count, total_group_count) <= 1
        )
        return next(accurate_counts, None)

    def build_grid(self, node_counts: tuple[int, ...], extra_count: int) -> AlignedGrid:
        size, factor = self.count_dimension_count, self.transform.cholesky_factor.copy()
        occurrence_counts = np.array(node_counts[size:]) + extra_count
        if not extra_count:  # otherwise the correlation needs the nodes to be dense
            factor[:, size:] *= _compute_max_widening(occurrence_counts)[:, np.newaxis]
        transform = replace(self.transform, cholesky_factor=factor)
        return AlignedGrid((*node_counts[:size], *occurrence_counts.tolist()), transform, size)


@dataclass
class GridSelector:
    """Retains one block's choice of grid while the parameters stay near those at which it was made.

    Attributes:
        total_group_count: The number of groups in all blocks.
        max_node_count: In one dimension of an aligned grid.
        parameters: The linear parameters at which the choice was made.
        extra_count: The nodes added to each occurrence dimension, or `None` for the Cholesky grid. All orders share
            it, so that the difference between two orders is not that between two kinds of grid.
    """

    total_group_count: int
    max_node_count: float
    parameters: Floats | float = np.inf
    extra_count: int | None = None

    def select_grid(
        self, modes: NodeTransform, point: EvaluationPoint, node_counts: tuple[int, ...], is_separable: bool
    ) -> AlignedGrid | None:
        """Return a grid with at least `node_counts` nodes, or `None` if the Cholesky grid is better."""
        if is_new := np.abs(point.linear_parameters - self.parameters).max() > _RETENTION_RADIUS:
            self.parameters = point.linear_parameters.copy()
        alignment = _compute_alignment(modes, point) if is_new or self.extra_count is not None else None
        if alignment is None:
            self.extra_count = None
            return None
        node_count = min(node_counts[alignment.count_dimension_count :])
        if is_new or not self._can_retain_grid(alignment, node_count):
            self.extra_count = alignment.select_extra_count(node_count, self.total_group_count, is_separable)
        grid = None if self.extra_count is None else alignment.build_grid(node_counts, self.extra_count)
        return grid if grid and max(grid.node_counts) <= self.max_node_count else None

    def _can_retain_grid(self, alignment: _Alignment, node_count: int) -> bool:
        assert self.extra_count is not None
        return alignment.compute_error_ratio(node_count + self.extra_count, self.total_group_count) <= _RETENTION_FACTOR


def _compute_alignment(modes: NodeTransform, point: EvaluationPoint) -> _Alignment | None:
    """Return `None` unless `C` is square and invertible."""
    if not {"c", "o"} <= point.predictors.keys():
        return None
    predictors = point.predictors["c"], point.predictors["o"]
    count, occurrence = (each.build_loadings(point.linear_parameters, point.inner_count) for each in predictors)
    size = int(predictors[0].inner_indices.max(initial=0))
    is_square = 0 < len(occurrence) == point.inner_count - size
    if not (size and is_square and np.linalg.det(occurrence[:, size:])):
        return None
    shear, factor = np.linalg.solve(occurrence[:, size:], occurrence), modes.cholesky_factor
    sheared_factor = np.einsum("ab,bcg->acg", shear, factor)
    covariance = np.einsum("acg,bcg->abg", sheared_factor, sheared_factor)
    explained_covariance = np.einsum("acg,bcg->abg", sheared_factor[:, :size], sheared_factor[:, :size])
    aligned_factor = factor.copy()
    aligned_factor[size:, :size] = -np.einsum("ab,bcg->acg", shear[:, :size], factor[:size, :size])
    aligned_factor[size:, size:] = compute_cholesky(covariance, np.zeros(len(shear)))
    # The eigenvalues of `ratio` are the squared canonical correlations.
    ratio = multiply_matrices(invert_matrices(covariance)[0], explained_covariance)
    variances = [(np.einsum("ab,bcg->acg", loadings, factor) ** 2).sum() for loadings in (count, occurrence)]
    return _Alignment(
        replace(modes, cholesky_factor=aligned_factor),
        size,
        np.minimum(np.sqrt(np.einsum("abg,bag->g", ratio, ratio)), 1),
        np.einsum("aag->ag", factor).min(axis=0) ** -2.0,
        max(variances) / factor.shape[2],
    )


def _compute_max_widening(node_counts: Ints) -> Floats:
    """Return the largest factors on the nodes' scale at which Gauss-Hermite integrates a normal density to rounding.

    An occurrence effect's posterior has the prior's tails, which are wider than the Hessian at the mode implies.
    """
    ratio = _ROUNDING_ERROR ** (1 / node_counts)  # the error at a factor s is ((s^2 - 1) / (s^2 + 1))^node_count
    return np.sqrt((1 + ratio) / (1 - ratio))
