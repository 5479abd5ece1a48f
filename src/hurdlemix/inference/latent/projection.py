"""Forecasting and kriging: the posterior of bars and structured terms at any rows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import TYPE_CHECKING

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design import take_rows
from hurdlemix.design.types import ModelMatrices
from hurdlemix.inference.dual import DualArray, make_dual
from hurdlemix.inference.latent.components import LatentComponent, RowWeights, make_row_keys
from hurdlemix.inference.latent.nodes import NodeVector, RowSampler, factorize_triangles
from hurdlemix.likelihood.gaussian.structure import find_distinct_rows
from hurdlemix.likelihood.process_layout import decode_parameters
from hurdlemix.runtime.caching import cached_property
from hurdlemix.runtime.threads import map_columns

if TYPE_CHECKING:
    from hurdlemix.inference.latent.posterior import LatentPosterior

_CHUNK_ROW_COUNT = 2048  # rows whose covariance blocks stay in the CPU cache
_FIELD_PASS_COUNT = 60  # the cost of kriging one row, in the passes of `map_columns`


class Projection:
    """The posterior given the parameters, on nodes that are extended to cover `rows`.

    Attributes:
        nodes: The extended nodes.
        mean: (nodes.size,).
        jacobian: Of `mean`, with the columns of `LatentPosterior.jacobian`.
        pairs: The indices of the pairs of components that are dependent.
    """

    def __init__(self, posterior: "LatentPosterior", rows: ModelMatrices) -> None:
        self.posterior, fitted = posterior, NodeVector(posterior.components)
        self._keys: dict[str, np.ndarray] = {}
        self._weights: dict[int, RowWeights] = {}
        distinct_rows = self._index_locations(rows)
        fitted_moments = np.column_stack([posterior.mean, posterior.jacobian])

        def extend_component(index: int) -> tuple[LatentComponent, Ints, Floats]:
            component = fitted.components[index]
            extended, indices = component.extend_nodes(distinct_rows.get(component.term.name, rows))
            if component.term.name in distinct_rows:
                self._weights[index] = extended.compute_row_weights(distinct_rows[component.term.name])
            return (
                extended,
                indices,
                self._krige_nodes(component, fitted_moments[fitted.slices[index]], extended, indices),
            )

        pass_count = _FIELD_PASS_COUNT * rows.row_count * len(distinct_rows)
        extensions = map_columns(extend_component, range(len(fitted.components)), pass_count)
        self.nodes = NodeVector([extended for extended, _, _ in extensions])
        moments = np.vstack([each for _, _, each in extensions])
        self.mean, self.jacobian = moments[:, 0], np.ascontiguousarray(moments[:, 1:])
        labels = posterior.dependence_labels
        self.pairs = [(i, j) for i, j in combinations_with_replacement(range(len(labels)), 2) if labels[i] == labels[j]]

        indices = np.concatenate(
            [each + nodes.start for (_, each, _), nodes in zip(extensions, self.nodes.slices, strict=True)]
        )
        first, second, values = posterior.node_triangle
        triangles = [*self.nodes.list_prior_triangles(), (indices[first], indices[second], values)]
        self._layout, self.factorization = factorize_triangles(triangles, self.nodes.groups, self._list_row_pairs(rows))
        self._inverse = self.factorization.compute_selected_inverse()

    def locate_rows(self, rows: ModelMatrices) -> "ProjectedRows":
        """Return the posterior at `rows`, whose times, locations and levels must be among those first given."""
        return ProjectedRows(self, [weights.take_rows(indices) for weights, indices in self._list_weight_sources(rows)])

    def make_sampler(self, rows: ModelMatrices) -> RowSampler:
        return RowSampler(self.nodes, rows, self.factorization, self.mean)

    def get_covariances(self, first: Ints, second: Ints) -> Floats:
        """Return the covariances of pairs of nodes that some row depends on. The indices broadcast together."""
        return self._inverse[self._layout.get_flat_indices(*np.broadcast_arrays(first, second))]

    def get_parameter_slopes(self, component: LatentComponent) -> list[tuple[int, float]]:
        """Return the index in theta of each of `component.parameters`, and its derivative in that element."""
        if not len(component.parameters):
            return []
        layout = self.posterior.estimate.layout.structured[component.term.name]
        indices = layout.parameter_indices[component.latent_index]
        slopes = decode_parameters(layout.parameter_names, self.posterior.estimate.theta[indices])[1]
        return list(zip(indices.tolist(), slopes.tolist(), strict=True))

    def _list_weight_sources(self, rows: ModelMatrices) -> list[tuple[RowWeights, Ints]]:
        """Return, for each component, a table of weights and the index in it of each of `rows`."""
        indices = {name: keys.searchsorted(make_row_keys([rows.structured[name]])) for name, keys in self._keys.items()}
        return [
            (self._weights[index], indices[each.term.name])
            if index in self._weights
            else (each.compute_row_weights(rows), np.arange(rows.row_count))
            for index, each in enumerate(self.nodes.components)
        ]

    def _index_locations(self, rows: ModelMatrices) -> dict[str, ModelMatrices]:
        """Return one row for each distinct location of each field, and store their keys."""
        distinct_rows = {}
        for name, term in self.posterior.spec.structured.items():
            if term.kind == "matern":
                self._keys[name], first_rows = np.unique(make_row_keys([rows.structured[name]]), return_index=True)
                distinct_rows[name] = take_rows(replace(rows, fixed={}, smooths={}), first_rows)
        return distinct_rows

    def _krige_nodes(
        self, component: LatentComponent, moments: Floats, extended: LatentComponent, indices: Ints
    ) -> Floats:
        """Extend `moments`, the mean m and its Jacobian side by side, to new nodes: they are inverse(Q*) (Q m, 0)."""
        if extended is component:
            return moments
        sources = np.zeros((extended.process.node_count, moments.shape[1]))
        sources[indices] = component.multiply_precision(component.prior.precision, moments)
        mean = extended.prior.multiply_covariance(sources[:, :1])
        for index, (parameter_index, slope) in enumerate(self.get_parameter_slopes(component)):
            change = -extended.multiply_precision(extended.prior.precision_derivatives[index], mean)
            change[indices] += component.multiply_precision(
                component.prior.precision_derivatives[index], moments[:, :1]
            )
            sources[:, 1 + parameter_index] += slope * change[:, 0]
        result = np.array(extended.prior.multiply_covariance(sources))
        result[indices] = moments
        return result

    def _list_row_pairs(self, rows: ModelMatrices) -> list[tuple[Ints, Ints]]:
        """Return pairs of nodes that link every two dense blocks on which one row depends."""
        groups = self.nodes.groups
        representatives = np.unique(groups, return_index=True)[1]
        sources = self._list_weight_sources(rows)
        first_nodes = [weights.node_indices[indices, :1] for weights, indices in sources]
        pairs = []
        for i, j in self.pairs:
            distinct, blocks = find_distinct_rows(first_nodes[i], first_nodes[j])[0], []
            for index in (i, j):
                weights, indices = sources[index]
                nodes = weights.node_indices[indices[distinct]] + self.nodes.slices[index].start
                blocks.append(representatives[np.sort(groups[nodes], axis=1)])
            distinct = find_distinct_rows(*blocks)[0]
            first, second = np.broadcast_arrays(blocks[0][distinct, :, np.newaxis], blocks[1][distinct, np.newaxis])
            pairs.append((first.ravel(), second.ravel()))
        return pairs


@dataclass(frozen=True)
class ProjectedRows:
    """The components' posterior at some rows. Its methods take those rows, with any values of their covariates."""

    projection: Projection
    weights: Sequence[RowWeights]

    def compute_mean(self, rows: ModelMatrices, part: str, names: Collection[str] | None = None) -> DualArray:
        """Return the sum of the effects in the predictor of `part`, of the terms `names` or of all."""
        projection, posterior = self.projection, self.projection.posterior
        value, jacobian = np.zeros(rows.row_count), np.zeros((projection.jacobian.shape[1], rows.row_count))
        for component, (values, derivatives) in zip(projection.nodes.components, self._means, strict=True):
            if names is None or component.term.name in names:
                columns = component.get_columns(rows, part)
                coefficients = component.loadings @ columns
                value += coefficients * values
                jacobian += coefficients * derivatives
                jacobian[: len(posterior.estimate.theta)] += posterior.get_loading_jacobian(component) @ (
                    columns * values
                )
        return make_dual(value, slice(len(jacobian)), posterior.remove_flat_directions(jacobian))

    def compute_covariance(
        self,
        left_rows: ModelMatrices,
        left_part: str,
        right_rows: ModelMatrices,
        right_part: str,
        names: Collection[str] | None = None,
    ) -> Floats:
        """Return the covariance of two such sums, row by row."""
        components = self.projection.nodes.components
        left = [
            each.compute_coefficients(left_rows, left_part) * (names is None or each.term.name in names)
            for each in components
        ]
        right = [
            each.compute_coefficients(right_rows, right_part) * (names is None or each.term.name in names)
            for each in components
        ]
        total = np.zeros(left_rows.row_count)
        for (i, j), covariances in zip(self.projection.pairs, self._covariances, strict=True):
            total += covariances * (left[i] * right[j] if i == j else left[i] * right[j] + left[j] * right[i])
        return total

    @cached_property
    def _means(self) -> list[tuple[Floats, Floats]]:
        """Each component's mean (row_count,) and its Jacobian, with parameters on the first axis."""
        projection, means = self.projection, []
        for component, nodes, weights in zip(
            projection.nodes.components, projection.nodes.slices, self.weights, strict=True
        ):
            neighbors = projection.mean[nodes][weights.node_indices]
            jacobian = (weights.build_matrix(nodes.stop - nodes.start) @ projection.jacobian[nodes]).T.copy()
            slopes = projection.get_parameter_slopes(component)
            for (parameter_index, slope), derivatives in zip(slopes, weights.weight_derivatives, strict=False):
                jacobian[parameter_index] += slope * np.einsum("nk,nk->n", derivatives, neighbors)
            means.append((np.einsum("nk,nk->n", weights.weights, neighbors), jacobian))
        return means

    @cached_property
    def _covariances(self) -> list[Floats]:
        """For each pair of components, the covariance of their values: (row_count,)."""
        projection, result = self.projection, []
        indices = [
            each.node_indices + nodes.start for each, nodes in zip(self.weights, projection.nodes.slices, strict=True)
        ]
        for i, j in projection.pairs:
            distinct, labels = find_distinct_rows(indices[i][:, :1], indices[j][:, :1])
            blocks = projection.get_covariances(indices[i][distinct, :, np.newaxis], indices[j][distinct, np.newaxis])
            covariances = self.weights[i].noise_variances * (i == j)
            for start in range(0, len(labels), _CHUNK_ROW_COUNT):
                rows = slice(start, start + _CHUNK_ROW_COUNT)
                products = np.einsum("nab,nb->na", blocks.take(labels[rows], axis=0), self.weights[j].weights[rows])
                covariances[rows] += np.einsum("na,na->n", products, self.weights[i].weights[rows])
            result.append(covariances)
        return result
