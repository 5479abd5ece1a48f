"""A row's response as a finite mixture over nodes of its random effects."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from scipy import special

from hurdlemix.arrays import Floats, Ints
from hurdlemix.distributions import Distribution
from hurdlemix.inference import quadrature
from hurdlemix.inference.predictors import Predictors
from hurdlemix.inference.quadrature import (
    COUNT_WIDTH,
    LINK_WIDTHS,
    RowSelection,
    TrapezoidRule,
    make_normal_rule,
    split_into_chunks,
)
from hurdlemix.inference.row_functions import RowFunction
from hurdlemix.inference.row_grids import interpolate_weights
from hurdlemix.linalg.finite_differences import compute_derivative

_MAX_DENSE_NODE_COUNT = 64
_MIN_JOINT_STEP = 0.01  # bounds a product rule at 1.7 million nodes
_MIN_RELATIVE_WEIGHT = 1e-10  # the corners of a product rule are below it

Nodes = tuple[RowSelection, Floats, Floats, Floats]  # rows; then c, masses and occurrence factors, as in `Mixture`


@dataclass(frozen=True)
class Mixture:
    """Some rows' responses as a zero, or a positive value from one of several count predictors.

    Attributes:
        rows: The rows, within their `Predictors`.
        c: (node_count, row_count), including the log of any scale that the link gives the positive values.
        auxiliary: By key, (row_count,).
        masses: (node_count, row_count): each node's probability.
        occurrence_factors: (node_count, row_count): the inverse link of the occurrence predictor, given the node.
        positive_masses: (node_count, row_count): each node's probability given Y > 0.
        occurrence: (row_count,): P(Y > 0).
    """

    rows: RowSelection
    c: Floats
    auxiliary: Mapping[str, Floats]
    trials: Floats | None
    masses: Floats
    occurrence_factors: Floats
    positive_masses: Floats
    occurrence: Floats

    def compute_positive_density(self, distribution: Distribution, values: Floats) -> Floats:
        """Return P(Y = y | Y > 0) for each y in `values`: (row_count, value_count)."""
        y = values[:, np.newaxis, np.newaxis]
        log_density = distribution.positive_logpmf(y, {"c": self.c, **self.auxiliary}, self.trials)
        return np.einsum("kn,vkn->nv", self.positive_masses, np.exp(log_density))

    def compute_positive_cdf(self, distribution: Distribution, y: Floats, row_indices: Ints) -> Floats:
        """Return P(Y <= y | Y > 0) for some of the rows, each with its own `y`."""

        def evaluate_cdf(node_indices: Ints, indices: Ints) -> Floats:
            rows = row_indices[indices]
            eta = {"c": self.c[node_indices, rows], **{key: value[rows] for key, value in self.auxiliary.items()}}
            return distribution.positive_cdf(y[indices], eta, None if self.trials is None else self.trials[rows])

        node_count = len(self.c)
        stride = int(node_count**0.5) if node_count > _MAX_DENSE_NODE_COUNT else 1
        coarse_nodes = np.minimum(np.arange(0, node_count + stride, stride), node_count - 1)
        values = evaluate_cdf(coarse_nodes[:, np.newaxis], np.arange(len(row_indices)))
        # Many nodes mean a sharp step in c, so the function is constant between most pairs of coarse nodes.
        segments, offsets = np.divmod(np.arange(node_count), stride)
        is_changing = np.abs(np.diff(values, axis=0)) > 1e-10
        node_indices, indices = np.nonzero(is_changing[segments] & (offsets > 0)[:, np.newaxis])
        values = values[segments]
        if len(node_indices):
            values[node_indices, indices] = evaluate_cdf(node_indices, indices)
        return np.einsum("kn,kn->n", self.positive_masses[:, row_indices], values)

    def compute_log_probability(self, distribution: Distribution, y: Floats) -> Floats:
        """Return the log probability, or density, of each row's own `y`, summed in log space."""
        factors = self.occurrence_factors
        conditional = distribution.logpmf(y, {"c": self.c, **self.auxiliary}, self.trials)
        from_parent = np.where(factors == 0, -np.inf, np.log(factors) + conditional)
        structural_zero = np.where(y == 0, np.log1p(-np.minimum(factors, 1)), -np.inf)
        return special.logsumexp(np.logaddexp(from_parent, structural_zero), b=self.masses, axis=0)


def generate_mixtures(
    distribution: Distribution, predictors: Predictors, sharpness: Ints, min_step: float
) -> Iterator[Mixture]:
    """Cover the rows with mixtures whose nodes resolve a function 2^(sharpness / 2) times as sharp as a mean."""
    generate_nodes = _generate_joint_nodes if distribution.link.scales_positive_mean else _generate_count_nodes
    for rows, c, masses, factors in generate_nodes(distribution, predictors, sharpness, min_step):
        auxiliary, trials = predictors.get_auxiliary_values(rows), predictors.get_trials(rows)
        nonzero = distribution.compute_expectation("occurrence", {"c": c, **auxiliary}, trials)
        probabilities = np.where(factors == 0, 0.0, factors * nonzero)
        occurrence = np.einsum("kn,kn->n", masses, probabilities) / masses.sum(axis=0)
        positive_masses = np.where(occurrence > 0, masses * probabilities / occurrence, masses)
        occurrence = np.where(np.all(probabilities == 1, axis=0), 1.0, occurrence)
        yield Mixture(rows, c, auxiliary, trials, masses, factors, positive_masses, occurrence)


def _get_grid_bins(predictors: Predictors) -> Ints:
    return np.zeros(predictors.row_count, dtype=np.intp) + (predictors.grids is not None and predictors.grids.row_mask)


def _generate_count_nodes(
    distribution: Distribution, predictors: Predictors, sharpness: Ints, min_step: float
) -> Iterator[Nodes]:
    """Yield nodes of c, with the occurrence predictor integrated out at each."""
    width, row_count = LINK_WIDTHS[distribution.link.name], predictors.row_count
    sd, slope, residual_sd = predictors.cholesky_factor
    bins = (
        quadrature.compute_joint_bin(sd * 2 ** (sharpness / 2), slope, residual_sd, width),
        quadrature.compute_sd_bin(residual_sd),
        _get_grid_bins(predictors),
    )
    for row_indices, (outer_bin, inner_bin, has_grid) in quadrature.group_rows_by_bins(*bins):
        outer, inner = make_normal_rule(outer_bin, COUNT_WIDTH, min_step=min_step), make_normal_rule(inner_bin, width)
        has_weight = outer.weights[0] > 0
        z, weights = outer.nodes[has_weight, np.newaxis], outer.weights[0, has_weight, np.newaxis]
        factor_functions = [] if has_grid else _make_factor_functions(distribution, predictors, z, inner)
        for rows in split_into_chunks(row_indices, row_count, len(z) * len(predictors.components)):
            c = np.vstack([component.c.value[rows] + z * sd[rows] for component in predictors.components])
            if has_grid:
                yield rows, c, *_interpolate_grid(distribution, predictors, rows, z[:, 0])
            else:
                yield rows, c, *_integrate_normal(predictors, rows, weights, factor_functions)


def _generate_joint_nodes(
    distribution: Distribution, predictors: Predictors, sharpness: Ints, min_step: float
) -> Iterator[Nodes]:
    """Yield a product rule over c and o, for a link under which the positive values depend on both.

    Their location, c plus the log of the link's scale, has a slope in o between 0 and 1. Nodes are sorted by it.
    """
    link, (sd, slope, residual_sd) = distribution.link, predictors.cholesky_factor
    factor = 2 ** (sharpness / 2)
    outer_sd = np.maximum(np.maximum(sd, np.abs(sd + slope)) * factor, np.abs(slope))
    bins = quadrature.compute_sd_bin(outer_sd), quadrature.compute_sd_bin(residual_sd * factor)
    for row_indices, (*sd_bins, has_grid) in quadrature.group_rows_by_bins(*bins, _get_grid_bins(predictors)):
        rules = [make_normal_rule(each, COUNT_WIDTH, 0.0, max(min_step, _MIN_JOINT_STEP)) for each in sd_bins]
        axes = [rule.nodes[rule.weights[0] > 0] for rule in rules]
        weights = np.outer(*(rule.weights[0, rule.weights[0] > 0] for rule in rules)).reshape(-1, 1)
        is_kept = (weights[:, 0] > _MIN_RELATIVE_WEIGHT * weights.max()) | bool(has_grid)
        z, inner_z = (each.reshape(-1, 1)[is_kept] for each in np.meshgrid(*axes, indexing="ij"))
        for rows in split_into_chunks(row_indices, predictors.row_count, len(z) * len(predictors.components) // 8):
            node_masses = _interpolate_both_axes(predictors, rows, axes) if has_grid else weights[is_kept]
            o = np.vstack(
                [each.o.value[rows] + z * slope[rows] + inner_z * residual_sd[rows] for each in predictors.components]
            )
            c = np.vstack([each.c.value[rows] + z * sd[rows] for each in predictors.components])
            c += np.log(link.compute_mean_scale(o))
            ones = np.ones(c.shape[1])
            masses = np.vstack(
                [node_masses * (each.mass.value[rows] if each.mass else ones) for each in predictors.components]
            )
            order = np.argsort(c, axis=0)
            c, masses, o = (np.take_along_axis(each, order, axis=0) for each in (c, masses, o))
            yield rows, c, masses / masses.sum(axis=0), link.compute_probability(o)


def _interpolate_both_axes(predictors: Predictors, rows: RowSelection, axes: list[Floats]) -> Floats:
    """Return the posterior's masses on the product of `axes`: (node_count, row_count)."""
    assert predictors.grids is not None
    masses = reduce(np.multiply, predictors.grids.compute_weights(rows)).transpose(1, 2, 0)
    for points in axes:
        masses = interpolate_weights(masses.reshape(len(masses), -1), points).reshape(-1, *masses.shape[1:])
        masses = masses.swapaxes(0, 1)
    return masses.reshape(-1, masses.shape[2])


def _make_factor_functions(
    distribution: Distribution, predictors: Predictors, z: Floats, inner: TrapezoidRule
) -> list[RowFunction]:
    """Return, for each component, the occurrence factor given the nodes `z` (node_count, 1) of c."""
    _, slope, residual_sd = predictors.cholesky_factor
    z = z if predictors.cov else np.zeros((1, 1))

    def average_factor(rows: RowSelection, values: Floats) -> Floats:
        o = values + z * slope[rows]
        centers, sds = o.ravel(), np.tile(residual_sd[rows], len(o))
        chunks = split_into_chunks(None, o.size, len(inner.nodes))
        return np.hstack(
            [inner.compute_average(distribution.link.compute_probability, centers[at], sds[at])[0] for at in chunks]
        ).reshape(o.shape)

    node_count = len(z) * len(inner.nodes)
    return [
        RowFunction(average_factor, each.o.value, [slope, residual_sd], node_count) for each in predictors.components
    ]


def _integrate_normal(
    predictors: Predictors, rows: RowSelection, weights: Floats, factor_functions: list[RowFunction]
) -> tuple[Floats, Floats]:
    """Return the masses and occurrence factors at nodes with `weights` (node_count, 1), for each component in turn."""
    masses, factors = [], []
    for component, compute_factor in zip(predictors.components, factor_functions, strict=True):
        factor = compute_factor(rows).clip(0, 1)
        masses.append(weights * (np.ones(factor.shape[1]) if component.mass is None else component.mass.value[rows]))
        factors.append(np.broadcast_to(factor, masses[-1].shape))
    return np.vstack(masses), np.vstack(factors)


def _interpolate_grid(
    distribution: Distribution, predictors: Predictors, rows: RowSelection, points: Floats
) -> tuple[Floats, Floats]:
    """Return the posterior's masses and occurrence factors at `points`, which may be finer than its own nodes."""
    assert predictors.grids is not None
    probabilities = distribution.link.compute_probability(predictors.compute_occurrence_nodes(rows))
    masses, (factors,) = predictors.grids.integrate_second_axis(rows, [probabilities])
    parent_masses = interpolate_weights(masses * factors, points)
    fine_masses = parent_masses + interpolate_weights(masses * np.maximum(1 - factors, 0), points)
    if (is_missing := np.isnan(factors[0])).any():
        fine_masses[:, is_missing] = interpolate_weights(masses[:, is_missing], points)
    return fine_masses, np.where(fine_masses > 0, parent_masses / fine_masses, factors[len(factors) // 2])


def compute_sharpness(distribution: Distribution, predictors: Predictors, y: Any) -> Ints:
    """Return how much narrower than a mean the probability of `y` is as a function of c, in half powers of 2."""
    family, trials = distribution.family, predictors.trials
    if not (predictors.var_c.value.any() or (distribution.link.scales_positive_mean and predictors.var_o.value.any())):
        return np.zeros(predictors.row_count, dtype=np.intp)
    if family.mean_link == "log":
        c = np.log(y)
    else:
        c = special.logit(np.clip(y / (1.0 if trials is None else trials), 1e-9, 0.5))
    eta = {"c": np.broadcast_to(c, predictors.row_count), **predictors.get_auxiliary_values()}

    def compute_mean(step: float) -> Floats:
        return distribution.compute_expectation("parent_mean", eta | {"c": c + step}, trials)

    # Counts are a unit apart, which bounds the width of one count's probability however small the variance is.
    variance = np.maximum(distribution.compute_variance(eta, trials, is_local=True), 0.003 * family.discrete)
    width = np.sqrt(variance) / compute_derivative(compute_mean, 0.01, compute_mean(0))
    # The inverse squared widths add, since even a wide probability has the complex poles of the mean.
    sharpness = np.ceil(np.log2(1 + np.square(COUNT_WIDTH / (0.8 * width))))
    return np.clip(np.nan_to_num(sharpness, posinf=0), 0, 40).astype(np.intp)
