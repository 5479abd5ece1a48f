"""The groups' log integrals given the outer effects, for estimating the error of the inner quadrature."""

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.likelihood.blocks import Block
from hurdlemix.likelihood.integrators.inner import derivatives
from hurdlemix.likelihood.integrators.inner.batches import make_key_selector
from hurdlemix.likelihood.integrators.laplace import LaplaceIntegrator
from hurdlemix.likelihood.integrators.order import QuadratureOrder
from hurdlemix.likelihood.integrators.quadrature import QuadratureIntegrator
from hurdlemix.likelihood.workspace import accumulate_gradient, accumulate_outer_gradient, compute_predictors
from hurdlemix.optimize import Evaluation
from hurdlemix.runtime.threads import map_blocks

MIN_GROUPS_PER_LEVEL = 50


class ConditionalIntegrator(QuadratureIntegrator):
    """Holds the outer effects at the linear extrapolation of `source`'s latest mode, and gives no Hessian.

    The difference between two orders estimates `source`'s, at a fraction of the cost. It omits the log determinant's
    change, which is typically under `MIN_GROUPS_PER_LEVEL / source.groups_per_level` of the rest. To allow for that,
    its values and gradients are scaled up by the same fraction.
    """

    def __init__(self, source: LaplaceIntegrator) -> None:
        super().__init__(source.submodel, source.options)
        self._mode_search, self._group_integrator = source.mode_search, source.group_integrator
        self._scale = 1 + MIN_GROUPS_PER_LEVEL / source.groups_per_level

    def _evaluate_integral(
        self, linear_parameters: Floats, order: QuadratureOrder, derivative_order: int, row_scores: Floats | None = None
    ) -> Evaluation:
        point = self.submodel.make_point(linear_parameters, self._mode_search.extrapolate_mode(linear_parameters))

        def evaluate_block(block: Block) -> Evaluation:
            evaluation, workspaces = Evaluation.allocate_zeros(point.parameter_count), compute_predictors(block, point)
            transform, batches = self._group_integrator.build_batches(
                block, workspaces, point, order, make_key_selector(1)
            )
            transform_adjoint = derivatives.allocate_transform_adjoint(transform, uses_quadrature=True)
            weights = self.submodel.get_group_weights(block)
            for batch in batches:
                evaluation.value += np.sum(batch.log_integrals * (1 if weights is None else weights[batch.group_slice]))
                derivatives.add_mean_scores(batch, point, transform_adjoint)
            derivatives.propagate_transform_adjoint(workspaces, transform, transform_adjoint)
            evaluation.gradient += accumulate_gradient(workspaces, point, weights)
            evaluation.gradient += accumulate_outer_gradient(workspaces, point, weights) @ self._mode_search.sensitivity
            return evaluation

        total = Evaluation.sum_in_place(map_blocks(evaluate_block, self.submodel.blocks))
        return Evaluation(self._scale * total.value, self._scale * total.gradient, total.hessian)
