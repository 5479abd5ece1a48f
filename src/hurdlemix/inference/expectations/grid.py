"""Averages over the nodes of a non-normal posterior. The parameters move that posterior's mean but not its shape."""

from functools import partial

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.inference.dual import DualArray, apply_chain_rule
from hurdlemix.inference.expectations.integrands import FORWARD_STEP, Integrand
from hurdlemix.inference.expectations.kinds import FactorPowers
from hurdlemix.inference.quadrature import RowSelection, split_into_chunks
from hurdlemix.inference.row_grids import RowGrids
from hurdlemix.linalg.finite_differences import compute_derivative


class GridAverager:
    """Averages one block's integrand, and caches the parts that several kinds share."""

    def __init__(self, integrand: Integrand) -> None:
        self.integrand, self.predictors = integrand, integrand.predictors
        self._node_means: dict[tuple[str | None, int], Floats] = {}
        self._factor_sums: dict[FactorPowers, Floats] = {}

    @property
    def grids(self) -> RowGrids:
        assert self.predictors.grids is not None
        return self.predictors.grids

    def average_product(self, kind: str | None, other: "GridAverager | None", powers: FactorPowers) -> DualArray:
        """Average the conditional mean `kind` times any occurrence factor of `other`, whose nodes are then used."""
        source = other or self
        masses, factors, _, factor_slopes = source._sum_factors(powers)
        c, o = self.predictors.components[0].c, source.predictors.components[0].o
        means = self._evaluate_means(kind, source.grids.nodes[0])
        sums = np.einsum("kn,ikn->in", masses if other is None else factors, means)
        average = apply_chain_rule(
            sums[0] / masses.sum(axis=0),  # keeps a limit such as 1 exact
            (np.einsum("kn,kn->n", factor_slopes, means[0]), o if other else None),
            (sums[1], c if kind else None),
            *self.integrand.pair_with_auxiliary(kind, sums[2:]),
        )
        return source.integrand.mask_certain_zeros(average, powers)

    def average_square(self, kind: str | None, powers: FactorPowers) -> Floats:
        """Return the average (row_count,) of the squared product, without derivatives."""
        masses, _, squared_factors, _ = self._sum_factors(powers)
        weights, means = squared_factors if any(powers) else masses, self._evaluate_means(kind, self.grids.nodes[0])
        return np.where(weights == 0, 0, weights * means[0] ** 2).sum(axis=0)

    def _sum_factors(self, powers: FactorPowers) -> Floats:
        """Return each count node's mass times 1, the factor, its square and its slope: (4, node_count, row_count)."""
        powers = powers if any(powers) else FactorPowers(1, 0)  # the masses are the same for every factor
        if powers not in self._factor_sums:
            (z, inner_z), row_count = self.grids.nodes, self.predictors.row_count
            sums = self._factor_sums[powers] = np.empty((4, len(z), row_count))
            for rows in split_into_chunks(None, row_count, len(z) * len(inner_z) // 4):
                masses, averages = self.grids.integrate_second_axis(rows, self._evaluate_factors(powers, rows))
                sums[0][:, rows], sums[1:, :, rows] = masses, masses * averages
        return self._factor_sums[powers]

    def _evaluate_factors(self, powers: FactorPowers, rows: RowSelection) -> list[Floats]:
        """Return the factor, its square and its slope in o, each shaped like `Predictors.compute_occurrence_nodes`."""
        nodes = self.predictors.compute_occurrence_nodes(rows)
        function = partial(self.integrand.compute_factor, powers)
        factor = function(nodes)
        return [factor, factor**2, compute_derivative(lambda step: function(nodes + step), FORWARD_STEP, factor)]

    def _evaluate_means(self, kind: str | None, z: Floats) -> Floats:
        """Return `_differentiate_mean` at the count nodes `z`: (2 + key_count, node_count, row_count)."""
        if (kind, len(z)) not in self._node_means:
            row_count, key_count = self.predictors.row_count, len(self.integrand.list_auxiliary_keys(kind))
            means = self._node_means[kind, len(z)] = np.empty((2 + key_count, len(z), row_count))
            for rows in split_into_chunks(None, row_count, len(z)):
                for output, values in zip(means, self._differentiate_mean(kind, z, rows), strict=True):
                    output[:, rows] = values
        return self._node_means[kind, len(z)]

    def _differentiate_mean(self, kind: str | None, z: Floats, rows: RowSelection) -> list[Floats]:
        """Return the conditional mean, and its slopes in c and in the auxiliary predictors."""
        c, sd = self.predictors.components[0].c.value, self.predictors.cholesky_factor[0]
        nodes, function = c[rows] + z[:, np.newaxis] * sd[rows], self.integrand.make_mean_function(kind, rows)
        value = function(nodes)
        slope = compute_derivative(lambda step: function(nodes + step), FORWARD_STEP, value)
        return [value, slope, *self.integrand.differentiate_in_auxiliary(kind, rows, lambda mean: mean(nodes), value)]
