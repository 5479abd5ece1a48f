"""Averages over normal predictors, or over latent classes.

By Price's theorem, the derivative of E[f] in a variance is half the mean second derivative of f, and that in a
covariance is the mean mixed derivative.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial, reduce
from operator import add

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.inference.dual import DualArray, apply_chain_rule
from hurdlemix.inference.expectations.integrands import Integrand
from hurdlemix.inference.expectations.kinds import QUADRATIC_KINDS, FactorPowers
from hurdlemix.inference.quadrature import (
    COUNT_WIDTH,
    LINK_WIDTHS,
    POINT_RULE,
    RowSelection,
    TrapezoidRule,
    compute_joint_bin,
    compute_sd,
    compute_sd_bin,
    factorize_covariance,
    get_max_sd,
    group_rows_by_bins,
    make_normal_rule,
    split_into_chunks,
)
from hurdlemix.inference.row_functions import RowFunction

_MAX_CACHED_NODE_COUNT = 40  # bounds a block's memory


class NormalAverager:
    """Averages one block's integrand, and caches the parts that several kinds share."""

    def __init__(self, integrand: Integrand) -> None:
        self.integrand, self.predictors = integrand, integrand.predictors
        self._mean_averages: dict[str, list[DualArray]] = {}
        self._factor_averages: dict[FactorPowers, list[DualArray]] = {}
        self._node_cache: dict[tuple[bytes, str | FactorPowers], dict[tuple[int, ...], Floats]] = defaultdict(dict)

    def average_product(
        self, kind: str | None, other: "NormalAverager | None", cov: DualArray | None, powers: FactorPowers
    ) -> DualArray:
        """Average the conditional mean `kind` times any occurrence factor of `other`; Cov(c, its o) is `cov`."""
        if other is None:
            return self._mix_components(self._average_means(kind))
        if kind is None:
            return self._mix_components(other._average_factors(powers))
        if cov is not None:
            return other.integrand.mask_certain_zeros(self._average_jointly(kind, other, cov, powers), powers)
        pairs = zip(other._average_factors(powers), self._average_means(kind), strict=True)
        return self._mix_components([factor * mean.apply_mask(factor.value != 0) for factor, mean in pairs])

    def _mix_components(self, terms: list[DualArray]) -> DualArray:
        masses = [component.mass for component in self.predictors.components]
        # Masses sum to 1 only up to rounding; a shift from the first class keeps a limit such as 1 exact.
        shifts = (mass * (term - terms[0]) for mass, term in zip(masses[1:], terms[1:], strict=True) if mass)
        return reduce(add, shifts, terms[0])

    def _average_factors(self, powers: FactorPowers) -> list[DualArray]:
        if powers not in self._factor_averages:
            components = self.predictors.components
            self._factor_averages[powers] = [self._average_factor(powers, each.o) for each in components]
        return self._factor_averages[powers]

    def _average_means(self, kind: str | None) -> list[DualArray]:
        components = self.predictors.components
        if kind is None:
            return [DualArray(np.ones(self.predictors.row_count))] * len(components)
        if kind not in self._mean_averages:
            self._mean_averages[kind] = [self._average_mean(kind, each.c) for each in components]
        return self._mean_averages[kind]

    def _average_factor(self, powers: FactorPowers, o: DualArray) -> DualArray:
        variance, row_count = self.predictors.var_o, self.predictors.row_count
        sd, result = compute_sd(variance.value), np.empty((3, row_count))

        def average_rows(rule: TrapezoidRule, rows: RowSelection, centers: Floats) -> Floats:
            return rule.compute_average(partial(self.integrand.compute_factor, powers), centers, sd[rows])

        for row_indices, (sd_bin,) in group_rows_by_bins(compute_sd_bin(sd)):
            rule = self._make_factor_rule(sd_bin, powers)
            function = RowFunction(partial(average_rows, rule), o.value, [sd], len(rule.nodes))
            for rows in split_into_chunks(row_indices, row_count, function.cost_per_row):
                result[:, rows] = function(rows)
        return apply_chain_rule(result[0], (result[1], o), (result[2] / 2, variance))

    def _average_mean(self, kind: str, c: DualArray) -> DualArray:
        integrand, variance, row_count = self.integrand, self.predictors.var_c, self.predictors.row_count
        sd, result = compute_sd(variance.value), np.empty((3 + len(integrand.list_auxiliary_keys(kind)), row_count))

        def average_rows(rule: TrapezoidRule, rows: RowSelection, centers: Floats) -> Floats:
            average = partial(rule.compute_average, mean=centers, sd=sd[rows])
            values = average(integrand.make_mean_function(kind, rows))
            slopes = integrand.differentiate_in_auxiliary(kind, rows, lambda mean: average(mean)[0], values[0])
            return np.vstack([values, *slopes])

        inputs = [sd, *integrand.list_mean_inputs()]
        for row_indices, (sd_bin,) in group_rows_by_bins(compute_sd_bin(sd)):
            rule = make_normal_rule(sd_bin, COUNT_WIDTH, self._get_mean_tilt(kind, sd_bin))
            function = RowFunction(partial(average_rows, rule), c.value, inputs, len(rule.nodes))
            for rows in split_into_chunks(row_indices, row_count, function.cost_per_row):
                result[:, rows] = function(rows)
        auxiliary = integrand.pair_with_auxiliary(kind, result[3:])
        return apply_chain_rule(result[0], (result[1], c), (result[2] / 2, variance), *auxiliary)

    def _average_jointly(self, kind: str, other: "NormalAverager", cov: DualArray, powers: FactorPowers) -> DualArray:
        """Average the occurrence factor given c, then the product over c."""
        c, var_c = self.predictors.components[0].c, self.predictors.var_c
        o, var_o = other.predictors.components[0].o, other.predictors.var_o
        cholesky_factor = factorize_covariance(var_c.value, var_o.value, cov.value)
        moments = self._compute_joint_moments(kind, other, cholesky_factor, powers)
        by_means = (moments[1, 0], c), (moments[0, 1], o), *self.integrand.pair_with_auxiliary(kind, moments[3:, 0])
        by_covariance = (moments[2, 0] / 2, var_c), (moments[0, 2] / 2, var_o), (moments[1, 1], cov)
        return apply_chain_rule(moments[0, 0], *by_means, *by_covariance)

    def _compute_joint_moments(
        self, kind: str, other: "NormalAverager", cholesky_factor: Sequence[Floats], powers: FactorPowers
    ) -> Floats:
        """Return E[derivative i of the conditional mean times derivative j of the factor]: (i, j, row_count).

        The derivatives are those of `_weight_means` and of `_average_factor_given_nodes`.
        """
        (sd, slope, residual_sd), row_count = cholesky_factor, self.predictors.row_count
        c, o = self.predictors.components[0].c.value, other.predictors.components[0].o.value
        # An effect's split pairs each mean with each factor. Unless a random slope moves the nodes, they are reused.
        node_key = np.array(cholesky_factor).tobytes()
        cached_means, cached_factors = self._node_cache[node_key, kind], other._node_cache[node_key, powers]
        moments = np.empty((3 + len(self.integrand.list_auxiliary_keys(kind)), 3, row_count))
        joint_bins = compute_joint_bin(sd, slope, residual_sd, LINK_WIDTHS[self.integrand.distribution.link.name])
        other_bins = map(compute_sd_bin, (residual_sd, sd, np.abs(slope) * bool(powers.scale)))
        for row_indices, bins in group_rows_by_bins(joint_bins, *other_bins):
            outer, inner = self._make_joint_rules(kind, powers, bins)
            outer_count = len(outer.nodes)
            node_count, inputs = outer_count * len(inner.nodes) // 4, [sd, *self.integrand.list_mean_inputs()]
            average_factor = partial(self._average_factor_given_nodes, powers, outer, inner, slope, residual_sd)
            compute_factors = RowFunction(average_factor, o, cholesky_factor, node_count)
            compute_means = RowFunction(partial(self._weight_means, kind, outer, sd), c, inputs, outer_count)
            is_tabulated = compute_factors.is_tabulated and compute_means.is_tabulated
            if compute_factors.is_tabulated:  # interpolation makes no temporary arrays, so its chunks can be longer
                node_count = outer_count // 2 if is_tabulated else outer_count
            for chunk_index, rows in enumerate(split_into_chunks(row_indices, row_count, node_count)):
                chunk_key = (*bins, outer_count, len(inner.nodes), node_count, chunk_index)
                factors = cached_factors[chunk_key] if chunk_key in cached_factors else compute_factors(rows)
                means = cached_means[chunk_key] if chunk_key in cached_means else compute_means(rows)
                if outer_count <= _MAX_CACHED_NODE_COUNT:
                    cached_factors[chunk_key], cached_means[chunk_key] = factors, means
                if is_tabulated:  # each row's values are then contiguous
                    moments[:, :, rows] = (means.transpose(2, 0, 1) @ factors.T).transpose(1, 2, 0)
                else:
                    moments[:, :, rows] = np.einsum("ikn,jkn->ijn", means, factors)
        return moments

    def _average_factor_given_nodes(
        self,
        powers: FactorPowers,
        outer: TrapezoidRule,
        inner: TrapezoidRule,
        slope: Floats,
        residual_sd: Floats,
        rows: RowSelection,
        o: Floats,
    ) -> Floats:
        """Return the factor's average given each node of c, and its two derivatives in o: (3, node_count, len(o))."""
        centers, sds = o + outer.nodes[:, np.newaxis] * slope[rows], np.tile(residual_sd[rows], len(outer.nodes))
        averages = inner.compute_average(partial(self.integrand.compute_factor, powers), centers.ravel(), sds)
        return averages.reshape(3, *centers.shape)

    def _weight_means(self, kind: str, outer: TrapezoidRule, sd: Floats, rows: RowSelection, c: Floats) -> Floats:
        """Return each node's weight times its conditional mean: (3 + key_count, node_count, len(c)).

        The first axis is the value, two derivatives in c, and one in each auxiliary predictor.
        """
        nodes, function = c + outer.nodes[:, np.newaxis] * sd[rows], self.integrand.make_mean_function(kind, rows)
        values = POINT_RULE.compute_average(
            lambda points: function(points.reshape(3, *nodes.shape)).reshape(3, -1), nodes.ravel(), np.zeros(())
        ).reshape(3, *nodes.shape)
        slopes = self.integrand.differentiate_in_auxiliary(kind, rows, lambda mean: mean(nodes), values[0])
        return np.stack([*values, *slopes]) * outer.weights[0, :, np.newaxis]

    def _make_joint_rules(self, kind: str, powers: FactorPowers, bins: Sequence[int]) -> tuple[TrapezoidRule, ...]:
        """Return the rules for c, and for o given c."""
        joint_bin, residual_bin, count_bin, slope_bin = bins
        # Under the Poisson link the factor grows exponentially too, on the side given by the sign of the slope.
        slope_tilt = self.integrand.power * powers.scale * get_max_sd(slope_bin) if slope_bin else 0.0
        tilt = self._get_mean_tilt(kind, count_bin)
        outer = make_normal_rule(joint_bin, COUNT_WIDTH, tilt and tilt + slope_tilt, left_tilt=slope_tilt)
        return outer, self._make_factor_rule(residual_bin, powers)

    def _make_factor_rule(self, sd_bin: int, powers: FactorPowers) -> TrapezoidRule:
        tilt = self.integrand.power * powers.scale * get_max_sd(sd_bin) if powers.scale else None
        return make_normal_rule(sd_bin, LINK_WIDTHS[self.integrand.distribution.link.name], tilt)

    def _get_mean_tilt(self, kind: str, sd_bin: int) -> float | None:
        power = 2 if kind in QUADRATIC_KINDS else self.integrand.power
        return power * get_max_sd(sd_bin) if self.integrand.distribution.family.mean_link == "log" else None
