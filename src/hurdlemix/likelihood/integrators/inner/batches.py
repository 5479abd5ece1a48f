"""The posterior of consecutive groups' inner latents, as Laplace's approximation or as weighted nodes.

Both classes have the same methods, so `derivatives` is written once. A *covariance factor* of a quantity is an array
(..., group_count, factor_size) whose product with another, summed over the last axis, is their posterior covariance.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from math import prod

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.distributions import Jet
from hurdlemix.likelihood.derivative_keys import list_derivative_keys, make_derivative_key
from hurdlemix.likelihood.integrators.inner.grids import NON_GAUSSIAN_NODE_COUNT, Grid, GridProjection
from hurdlemix.likelihood.integrators.inner.modes import NodeTransform
from hurdlemix.likelihood.workspace import TermWorkspace
from hurdlemix.linalg.stacked import contract_first_axis
from hurdlemix.runtime.caching import cached_property

KeySelector = Callable[[TermWorkspace], tuple[str, ...]]

_MIN_CHUNK_ROW_COUNT = 64
_GROUP_ARRAYS_PER_NODE = 24  # this many arrays by group take as much cache as one row's kernel temporaries
_MIN_LOG_WEIGHT = -700  # keeps `exp` from returning slow subnormal numbers


@dataclass(frozen=True)
class BatchLimits:
    """Limits of the inner integration. Sizes are in rows times nodes."""

    cache_size: int = 3 << 15  # of one batch
    memory_size: int = 1 << 22  # above this, a batch's derivatives are recomputed at each use instead of stored
    retained_size: int = 1 << 21  # of all batches that are kept from one pass over the blocks to the next
    min_aligned_size: float = 50_000  # of a submodel; on less, an aligned grid does not repay its set-up
    interpolation_tolerance: float = 1e-7  # a bound on the error in a group's log-likelihood at any node
    max_aligned_node_count: float = NON_GAUSSIAN_NODE_COUNT - 1  # in one dimension; more go to moment matching


@dataclass
class NodeDerivatives:
    """Some rows of one term, with their derivatives at every node or at the mode."""

    workspace: TermWorkspace
    jet: Jet  # each value is (distinct_node_count, row_count), or (row_count,) at the mode
    affine_matrix: Floats | None  # `NodeTransform.build_affine_matrix` by row; `None` for classes or no latents
    mean_jet: Jet = field(default_factory=dict)  # caches `get_mean_derivative`


def make_key_selector(derivative_order: int, include_log_determinant: bool = False) -> KeySelector:
    """Select a term's derivatives up to `derivative_order`, and those for a log determinant's gradient."""
    return lambda workspace: list_derivative_keys(
        derivative_order, workspace.term.predictor_keys, workspace.random_keys if include_log_determinant else ""
    )


class LaplaceBatch:
    """Laplace's approximation for all groups of a block. With no latents it is the exact likelihood.

    A node function is represented by its value at the mode and its derivatives along the columns of the Cholesky
    factor, so `node_count` is `1 + inner_count`.
    """

    def __init__(self, workspaces: list[TermWorkspace], transform: NodeTransform, select_keys: KeySelector) -> None:
        self.transform, affine_matrix = transform, transform.build_affine_matrix()
        self.group_count, self.node_count = transform.center.shape[1], len(affine_matrix)
        self.group_slice = slice(0, self.group_count)
        self.mean, self.latent_factor = transform.center, transform.cholesky_factor.transpose(0, 2, 1)
        self._chunks = [
            NodeDerivatives(
                workspace,
                workspace.compute_jet(workspace.add_inner_effects(transform.center), select_keys(workspace)),
                workspace.groups.broadcast_to_rows(affine_matrix) if self.mean.size else None,
            )
            for workspace in workspaces
        ]

    @cached_property
    def log_integrals(self) -> Floats:
        """Shape (group_count,)."""
        if not self.mean.size:
            return np.array([sum(chunk.jet[""].sum() for chunk in self._chunks)])
        log_scale = self.transform.log_jacobian - contract_first_axis(self.mean, self.mean) / 2
        return log_scale + sum(chunk.workspace.groups.sum_rows(chunk.jet[""]) for chunk in self._chunks)

    def iterate_chunks(self) -> list[NodeDerivatives]:
        return self._chunks

    def get_mean_derivative(self, chunk: NodeDerivatives, derivative_key: str) -> Floats:
        """Return a derivative at the mode, shape (row_count,)."""
        return chunk.jet[derivative_key]

    def compute_mean_score(self, chunk: NodeDerivatives, key: str, multiplier_count: int) -> Floats:
        """Return the first derivative times (1, mode), shape (multiplier_count, row_count)."""
        score = chunk.jet[key][np.newaxis]
        return score if multiplier_count == 1 or chunk.affine_matrix is None else score * chunk.affine_matrix[:, 0]

    def compute_mean_hessian(self, chunk: NodeDerivatives, derivative_key: str, shape: tuple[int, int]) -> Floats:
        """Return a second derivative times `E[(1, u) (1, u)']` truncated to (*shape, row_count)."""
        if shape == (1, 1) or chunk.affine_matrix is None:
            return chunk.jet[derivative_key][np.newaxis, np.newaxis]
        moments = np.einsum("akn,bkn->abn", chunk.affine_matrix[: shape[0]], chunk.affine_matrix[: shape[1]])
        return chunk.jet[derivative_key] * moments

    def compute_node_scores(self, chunk: NodeDerivatives, key: str) -> Floats:
        """Return the first derivative as a node function, shape (node_count, row_count)."""
        assert chunk.affine_matrix is not None
        scores = np.zeros((self.node_count, len(chunk.workspace.y)))
        scores[0] = chunk.jet[key]
        for other_key, loadings in chunk.workspace.inner_loadings.items():
            eta_factor = contract_first_axis(loadings[:, np.newaxis], chunk.affine_matrix[1:, 1:])
            scores[1:] += chunk.jet[make_derivative_key(key, other_key)] * eta_factor
        return scores

    def expand_nodes(self, chunk: NodeDerivatives, values: Floats) -> Floats:
        return values

    def multiply_by_latent(self, values: Floats, latent_index: int) -> None:
        """Multiply the node functions `values` (..., group_count, node_count) by one latent, in place."""
        mean, factor = self.mean[latent_index, :, np.newaxis], self.latent_factor[latent_index]
        values[..., 1:] = values[..., 1:] * mean + values[..., :1] * factor

    def to_covariance_factor(self, values: Floats) -> Floats:
        return values[..., 1:]


class QuadratureBatch:
    """Adaptive quadrature: each group's likelihood as a weighted sum over the nodes of a grid.

    Attributes:
        weights: The nodes' posterior probabilities, shape (group_count, node_count).
        log_integrals: Shape (group_count,).
    """

    def __init__(
        self,
        workspaces: list[TermWorkspace],
        group_slice: slice,
        grid: Grid,
        affine_matrix: Floats | None,
        log_weights: Floats,
        select_keys: KeySelector,
        limits: BatchLimits,
    ) -> None:
        """`affine_matrix` is `None` for classes. `log_weights` broadcasts to (group_count, node_count)."""
        self.group_slice, self.grid, self.affine_matrix = group_slice, grid, affine_matrix
        self.group_count, self.node_count = group_slice.stop - group_slice.start, len(grid)
        self._select_keys, self._workspaces = select_keys, []
        element_count = 0
        for workspace in workspaces:
            bounds = workspace.groups.bounds
            start, stop = bounds.item(group_slice.start), bounds.item(group_slice.stop)
            element_count += (stop - start) * _count_row_nodes(workspace, grid)
            chunk_size = max(int(2 * limits.cache_size / _estimate_row_size(workspace, grid)), _MIN_CHUNK_ROW_COUNT)
            self._workspaces += [
                workspace.slice_rows(group_slice, offset, min(offset + chunk_size, stop))
                for offset in range(start, stop, chunk_size)
            ]
        self._stored_chunks: list[NodeDerivatives] | None = None
        if element_count < limits.memory_size:
            self._stored_chunks = list(self.iterate_chunks())

        log_joint = self._compute_log_prior()
        log_joint += log_weights
        for chunk in self._stored_chunks or (self._evaluate_chunk(workspace, ("",)) for workspace in self._workspaces):
            log_joint += self.expand_nodes(chunk, chunk.workspace.groups.sum_rows(chunk.jet.pop("")))
        max_log_joint = log_joint.max(axis=1, keepdims=True)
        log_joint -= max_log_joint
        self.weights = np.exp(np.maximum(log_joint, _MIN_LOG_WEIGHT, out=log_joint), out=log_joint)
        totals = self.weights @ np.ones((len(grid), 1))  # `sum` is slow along a short axis
        self.weights /= totals
        self.log_integrals = (max_log_joint + np.log(totals))[:, 0]
        self._cached_row_weights: tuple[NodeDerivatives, Floats] | None = None

    @cached_property
    def latents(self) -> Floats:
        """The nodes in latent units, shape (inner_count, group_count, node_count)."""
        nodes = self.grid.nodes.T
        if self.affine_matrix is None:
            return np.broadcast_to(nodes[1:, np.newaxis], (self.node_count, self.group_count, self.node_count))
        return self.affine_matrix[1:].transpose(0, 2, 1) @ nodes

    def _compute_log_prior(self) -> Floats:
        """Return `-u'u / 2`, or zeros for classes, shape (group_count, node_count)."""
        if self.affine_matrix is None:
            return np.zeros((self.group_count, self.node_count))
        return -0.5 * contract_first_axis(self.latents, self.latents)

    def _compute_joint_predictors(self, coefficients: dict[str, Floats]) -> dict[str, Floats]:
        """Return both parts' predictors at every node, given their `coefficients` (1 + inner_count, row_count).

        The one that depends on fewer dimensions is not repeated along the others, so its functions cost less.
        """
        nodes, node_counts = self.grid.nodes, self.grid.node_counts
        repeat_counts = {
            key: prod(node_counts[np.flatnonzero(each.any(axis=1)).max(initial=0) :])
            for key, each in coefficients.items()
        }
        repeated_key, other_key = sorted(coefficients, key=lambda key: -repeat_counts[key])
        repeat_count = repeat_counts[repeated_key]
        return {
            repeated_key: (nodes[::repeat_count] @ coefficients[repeated_key])[:, np.newaxis],
            other_key: (nodes @ coefficients[other_key]).reshape(len(nodes) // repeat_count, repeat_count, -1),
        }

    def _evaluate_chunk(self, workspace: TermWorkspace, derivative_keys: tuple[str, ...]) -> NodeDerivatives:
        affine_matrix = None if self.affine_matrix is None else workspace.groups.broadcast_to_rows(self.affine_matrix)
        nodes, coefficients = self.grid.get_projection(workspace.active_dimensions).nodes, {}
        for key, loadings in workspace.inner_loadings.items():
            if affine_matrix is None:
                coefficients[key] = np.vstack([workspace.eta[key], loadings])
            else:
                coefficients[key] = contract_first_axis(loadings[:, np.newaxis], affine_matrix[1:])
                coefficients[key][0] += workspace.eta[key]
        if len(coefficients) > 1 and len(nodes) == self.node_count:
            eta = workspace.eta | self._compute_joint_predictors(coefficients)
        else:
            eta = workspace.eta | {key: nodes @ each for key, each in coefficients.items()}
        row_count = len(workspace.y)
        jet = workspace.compute_jet(eta, derivative_keys)
        return NodeDerivatives(
            workspace, {key: jet[key].reshape(-1, row_count) for key in derivative_keys}, affine_matrix
        )

    def iterate_chunks(self) -> Iterator[NodeDerivatives]:
        return iter(
            self._stored_chunks
            or (self._evaluate_chunk(workspace, self._select_keys(workspace)) for workspace in self._workspaces)
        )

    def get_projection(self, chunk: NodeDerivatives) -> GridProjection:
        return self.grid.get_projection(chunk.workspace.active_dimensions)

    def broadcast_to_rows(self, chunk: NodeDerivatives, masses: Floats) -> Floats:
        """Map `masses` (group_count, node_count) to (distinct_node_count, row_count), summing merged nodes."""
        return chunk.workspace.groups.broadcast_to_rows(self.get_projection(chunk).sum_nodes(masses).T)

    def get_row_weights(self, chunk: NodeDerivatives) -> Floats:
        """Return the posterior probabilities as (distinct_node_count, row_count)."""
        if self._cached_row_weights is None or self._cached_row_weights[0] is not chunk:
            self._cached_row_weights = chunk, self.broadcast_to_rows(chunk, self.weights)
        return self._cached_row_weights[1]

    def get_mean_derivative(self, chunk: NodeDerivatives, derivative_key: str) -> Floats:
        """Return a derivative's posterior mean, shape (row_count,)."""
        if derivative_key not in chunk.mean_jet:
            weights = self.get_row_weights(chunk)
            chunk.mean_jet[derivative_key] = contract_first_axis(weights, chunk.jet[derivative_key])
        return chunk.mean_jet[derivative_key]

    def compute_node_moments(self, chunk: NodeDerivatives, weighted_values: Floats, multiplier_count: int) -> Floats:
        """Sum (distinct_node_count, row_count) against (1, z), giving (multiplier_count, row_count)."""
        return self.get_projection(chunk).nodes[:, :multiplier_count].T @ weighted_values

    def to_latent_moments(self, chunk: NodeDerivatives, moments: Floats) -> Floats:
        """Convert moments against (1, z), on the first axis, to moments against (1, u), in place."""
        if chunk.affine_matrix is None or len(moments) == 1:
            return moments
        if len(moments) == 2:  # avoids the call overhead of `einsum`
            moments[1] *= chunk.affine_matrix[1, 1]
            moments[1] += chunk.affine_matrix[1, 0] * moments[0]
        else:
            moments[1:] = np.einsum("abn,b...n->a...n", chunk.affine_matrix[1:], moments)
        return moments

    def compute_standard_moments(self, chunk: NodeDerivatives, key: str, multiplier_count: int) -> Floats:
        """Return `E[derivative * (1, z)]`, truncated to (multiplier_count, row_count)."""
        return self.compute_node_moments(chunk, self.get_row_weights(chunk) * chunk.jet[key], multiplier_count)

    def compute_mean_score(self, chunk: NodeDerivatives, key: str, multiplier_count: int) -> Floats:
        """Return `E[derivative * (1, u)]`, truncated to (multiplier_count, row_count)."""
        return self.to_latent_moments(chunk, self.compute_standard_moments(chunk, key, multiplier_count))

    def compute_mean_hessian(self, chunk: NodeDerivatives, derivative_key: str, shape: tuple[int, int]) -> Floats:
        """Return `E[second derivative * (1, u) (1, u)']`, truncated to (*shape, row_count)."""
        if shape[1] == 1:
            return self.compute_mean_score(chunk, derivative_key, shape[0])[:, np.newaxis]
        weighted_values = self.get_row_weights(chunk) * chunk.jet[derivative_key]
        nodes = self.get_projection(chunk).nodes.T
        node_products = (nodes[: shape[0], np.newaxis] * nodes[: shape[1]]).reshape(-1, nodes.shape[1])
        moments = (node_products @ weighted_values).reshape(*shape, -1)
        return self.to_latent_moments(chunk, self.to_latent_moments(chunk, moments).swapaxes(0, 1)).swapaxes(0, 1)

    def compute_node_scores(self, chunk: NodeDerivatives, key: str) -> Floats:
        """Return the first derivative, shape (distinct_node_count, row_count)."""
        return chunk.jet[key]

    def expand_nodes(self, chunk: NodeDerivatives, values: Floats) -> Floats:
        """Broadcast (..., distinct_node_count) to (..., node_count)."""
        return self.get_projection(chunk).expand_nodes(values)

    def multiply_by_latent(self, values: Floats, latent_index: int) -> None:
        """Multiply `values` (..., group_count, node_count) by one latent, in place."""
        values *= self.latents[latent_index]

    def to_covariance_factor(self, values: Floats) -> Floats:
        """Centre `values` (..., group_count, node_count) and scale them by `sqrt(weights)`, in place."""
        values -= np.einsum("...gk,gk->...g", values, self.weights)[..., np.newaxis]
        values *= np.sqrt(self.weights)
        return values

    @property
    def mean(self) -> Floats:
        """The latents' posterior mean, shape (inner_count, group_count)."""
        return np.einsum("agk,gk->ag", self.latents, self.weights)

    @property
    def latent_factor(self) -> Floats:
        """The latents' covariance factor."""
        return self.to_covariance_factor(self.latents.copy())


Batch = LaplaceBatch | QuadratureBatch


def _count_row_nodes(workspace: TermWorkspace, grid: Grid) -> int:
    return workspace.interpolation_count or len(grid.get_projection(workspace.active_dimensions).nodes)


def _estimate_row_size(workspace: TermWorkspace, grid: Grid) -> float:
    """Return one row's cache use, in nodes. An occurrence term makes about half the temporaries of a parent."""
    return _count_row_nodes(workspace, grid) / (2 if workspace.term.predictor_keys == "o" else 1)


def iterate_quadrature_batches(
    workspaces: list[TermWorkspace],
    grid: Grid,
    placement: NodeTransform | Floats,
    select_keys: KeySelector,
    group_array_count: float,
    limits: BatchLimits,
    batch_type: type[QuadratureBatch] = QuadratureBatch,
) -> Iterator[QuadratureBatch]:
    """Yield cache-sized batches that together hold all groups of a block.

    Args:
        workspaces: The block's terms.
        grid: The standard nodes.
        placement: The transform of the nodes, or the log masses of latent classes.
        select_keys: The derivatives to compute.
        group_array_count: How many arrays of shape (group_count, node_count) the caller makes from a batch.
        limits: The batch sizes.
        batch_type: The class of the batches, which must suit `placement`.
    """
    group_count = len(workspaces[0].groups)
    group_size = len(grid) * group_array_count / _GROUP_ARRAYS_PER_NODE
    row_sizes = [max(_estimate_row_size(workspace, grid), grid.nodes.shape[1] ** 2 / 2) for workspace in workspaces]
    sized_workspaces = list(zip(workspaces, row_sizes, strict=True))
    total_size = group_count * group_size + sum(len(workspace.y) * size for workspace, size in sized_workspaces)
    edges = [0, group_count]
    if (batch_count := round(total_size / limits.cache_size)) > 1:
        cumulative_size = np.arange(group_count + 1) * group_size
        cumulative_size += sum(workspace.groups.bounds * size for workspace, size in sized_workspaces)
        inner_edges = np.searchsorted(cumulative_size, np.arange(1, batch_count) * (total_size / batch_count))
        edges = np.unique([0, *inner_edges, group_count]).tolist()
    group_slices = [slice(start, stop) for start, stop in pairwise(edges)]
    if not isinstance(placement, NodeTransform):
        for group_slice in group_slices:
            yield QuadratureBatch(workspaces, group_slice, grid, None, placement, select_keys, limits)
        return
    affine_matrix, log_jacobian = placement.build_affine_matrix(), placement.log_jacobian[:, np.newaxis]
    for group_slice in group_slices:
        log_weights = grid.log_weights + log_jacobian[group_slice]
        yield batch_type(
            workspaces, group_slice, grid, affine_matrix[..., group_slice], log_weights, select_keys, limits
        )
