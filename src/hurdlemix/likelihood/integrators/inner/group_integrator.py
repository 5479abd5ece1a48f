"""Selecting and warm-starting the integration over the inner factor."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.likelihood.blocks import Block
from hurdlemix.likelihood.integrators.inner.aligned_batches import has_separable_terms, iterate_aligned_batches
from hurdlemix.likelihood.integrators.inner.alignment import ALIGNMENT_NOISE, GridSelector
from hurdlemix.likelihood.integrators.inner.batches import (
    Batch,
    BatchLimits,
    KeySelector,
    LaplaceBatch,
    iterate_quadrature_batches,
)
from hurdlemix.likelihood.integrators.inner.grids import build_class_grid, build_product_grid
from hurdlemix.likelihood.integrators.inner.interpolated_batches import InterpolatedBatch, plan_interpolation
from hurdlemix.likelihood.integrators.inner.modes import NodeTransform, find_modes
from hurdlemix.likelihood.integrators.inner.moment_matching import build_prior_transform, iterate_moment_matched_batches
from hurdlemix.likelihood.integrators.order import ANALYTIC_HESSIAN_NODE_COUNT, QuadratureOrder
from hurdlemix.likelihood.submodel import SubmodelData
from hurdlemix.likelihood.workspace import EvaluationPoint, TermWorkspace, compute_predictors
from hurdlemix.runtime.threads import map_blocks

# Lower bounds on the pivots of the posterior precision, where the prior's is 1. Nodes scaled by the Hessian of a
# flat-topped posterior would lie far outside the prior.
MIN_QUADRATURE_PIVOT = 0.3
_MIN_LAPLACE_PIVOT = 1e-4

# In posterior SDs. A high-order rule is insensitive to its centre.
_HIGH_ORDER_MODE_TOLERANCE = 0.05
_LOW_ORDER_MODE_TOLERANCE = 1e-9


class GroupIntegrator:
    """Builds a block's batches, and caches its node transform as the warm start for the next parameters.

    Attributes:
        grid_noise: The jump in the log-likelihood that a change of grid may cause; 0 until a grid has been aligned.
    """

    def __init__(self, submodel: SubmodelData, limits: BatchLimits) -> None:
        self._submodel, self._limits, self.grid_noise = submodel, limits, 0.0
        self._mode_transforms: WeakKeyDictionary[Block, NodeTransform] = WeakKeyDictionary()
        self._mode_requests: WeakKeyDictionary[Block, tuple[object, QuadratureOrder]] = WeakKeyDictionary()
        self._moment_transforms: WeakKeyDictionary[Block, NodeTransform] = WeakKeyDictionary()
        self._grid_selectors: WeakKeyDictionary[Block, GridSelector] = WeakKeyDictionary()

    def clear_cache(self) -> None:
        self._grid_selectors.clear()
        self._mode_transforms.clear()
        self._moment_transforms.clear()

    @property
    def min_posterior_sd(self) -> float:
        transforms = [*self._mode_transforms.values(), *self._moment_transforms.values()]
        return min((np.einsum("aag->ag", transform.cholesky_factor).min() for transform in transforms), default=1.0)

    def build_batches(
        self,
        block: Block,
        workspaces: list[TermWorkspace],
        point: EvaluationPoint,
        order: QuadratureOrder,
        select_keys: KeySelector,
        group_array_count: int = 0,
        is_marginal_only: bool = False,
    ) -> tuple[NodeTransform | None, Iterable[Batch]]:
        """Return the modes, if the nodes follow their Cholesky factors, and the batches, which may be lazy.

        `is_marginal_only` means that the caller needs only the log integrals and their derivatives in the parameters,
        which an `AlignedBatch` or an `InterpolatedBatch` can give.
        """
        batch_arguments = select_keys, group_array_count, self._limits
        if class_count := self._submodel.class_count:
            grid, log_masses = build_class_grid(class_count), point.linear_parameters[-class_count:]
            return None, iterate_quadrature_batches(workspaces, grid, log_masses, *batch_arguments)
        transform: NodeTransform | None = None
        is_large = self._submodel.row_count * order.node_count >= self._limits.min_aligned_size
        is_within_limit = max(order.inner_counts, default=0) <= self._limits.max_aligned_node_count
        if is_marginal_only and point.inner_count > 1 and is_large and is_within_limit and order.has_analytic_hessian:
            transform = self._find_block_modes(block, workspaces, point, order)
            selector = self._grid_selectors.setdefault(
                block, GridSelector(self._submodel.group_count, self._limits.max_aligned_node_count)
            )
            if aligned := selector.select_grid(transform, point, order.inner_counts, has_separable_terms(workspaces)):
                self.grid_noise = ALIGNMENT_NOISE
                return None, iterate_aligned_batches(workspaces, aligned, *batch_arguments)
        if order.uses_moment_matching:
            if block not in self._moment_transforms:
                self._moment_transforms[block] = build_prior_transform(point.inner_count, len(block.level_indices))
            grid, transform = build_product_grid(order.inner_counts), self._moment_transforms[block]
            return None, iterate_moment_matched_batches(workspaces, grid, transform, *batch_arguments)
        transform = transform or self._find_block_modes(block, workspaces, point, order)
        if not order.uses_inner_quadrature:
            return transform, [LaplaceBatch(workspaces, transform, select_keys)]
        grid = build_product_grid(order.inner_counts)
        if (
            is_marginal_only
            and point.inner_count > 1
            and (planned := plan_interpolation(workspaces, grid, transform, self._limits))
        ):
            array_count = group_array_count + max(each.interpolation_count for each in planned)
            return transform, iterate_quadrature_batches(
                planned, grid, transform, select_keys, array_count, self._limits, InterpolatedBatch
            )
        return transform, iterate_quadrature_batches(workspaces, grid, transform, *batch_arguments)

    def find_level_modes(self, point: EvaluationPoint, order: QuadratureOrder) -> Floats:
        """Return the inner latents' modes, shape (level_count, inner_count). A high `order` loosens the tolerance."""
        modes = np.zeros((self._submodel.factors[0].level_count, point.inner_count))

        def store_modes(block: Block) -> None:
            transform = self._find_block_modes(block, compute_predictors(block, point), point, order)
            modes[block.level_indices] = transform.warm_start.T  # includes the last Newton step

        map_blocks(store_modes, self._submodel.blocks)
        return modes

    def _find_block_modes(
        self, block: Block, workspaces: list[TermWorkspace], point: EvaluationPoint, order: QuadratureOrder
    ) -> NodeTransform:
        cached = self._mode_transforms.get(block)
        start = np.zeros((point.inner_count, len(block.level_indices))) if cached is None else cached.warm_start
        if not point.inner_count:
            return NodeTransform(start, np.zeros((0, 0, 1)), start)
        is_high_order = min(order.inner_counts) >= ANALYTIC_HESSIAN_NODE_COUNT
        tolerance = _HIGH_ORDER_MODE_TOLERANCE if is_high_order else _LOW_ORDER_MODE_TOLERANCE
        min_pivot = MIN_QUADRATURE_PIVOT if order.uses_inner_quadrature else _MIN_LAPLACE_PIVOT
        arguments = point.linear_parameters.tobytes(), point.outer_effects.tobytes(), tolerance, min_pivot
        previous_arguments, previous_order = self._mode_requests.get(block, (None, None))
        # Orders are compared on one transform. A repeated order may be the base of a finite difference, and refines it.
        if cached is None or previous_arguments != arguments or previous_order == order:
            cached = self._mode_transforms[block] = find_modes(workspaces, start, tolerance, min_pivot)
        self._mode_requests[block] = arguments, order
        return cached
