"""The covariance C of the latent predictors at given parameters, and its derivatives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import sparse

from hurdlemix.arrays import Floats, Ints
from hurdlemix.likelihood.gaussian.components import DenseComponent
from hurdlemix.likelihood.gaussian.structure import SparseStructure
from hurdlemix.likelihood.process_layout import decode_parameters
from hurdlemix.runtime.caching import cached_property

# The prior precision of a whitened coefficient under REML, which keeps a diverging one finite.
FLAT_PRECISION = 1e-8


def multiply_symmetric(pattern: tuple[Ints, Ints], elements: Floats, nodes: Floats) -> Floats:
    """Return the symmetric matrix with `elements` on a process's `precision_pattern`, times `nodes` (node_count, r)."""
    triangle = sparse.coo_array((elements, pattern), shape=(len(nodes), len(nodes)))
    is_diagonal = pattern[0] == pattern[1]
    product = (triangle @ nodes + triangle.T @ nodes).reshape(nodes.shape)
    return product - np.bincount(pattern[0][is_diagonal], elements[is_diagonal], len(nodes))[:, np.newaxis] * nodes


class ComponentPrior:
    """One sparse component at given linear parameters. Its value at the rows is `design @ nodes + noise`.

    Attributes:
        coefficients: (k, n) what multiplies that value in each latent predictor.
        slopes: The derivatives of the process's parameters in their encoded values.
    """

    def __init__(self, structure: SparseStructure, index: int, linear_parameters: Floats, key_count: int) -> None:
        self.component = component = structure.components[index]
        self.node_slice, self._pattern = structure.node_slices[index], structure.prior_patterns[index]
        names = tuple(parameter.name for parameter in component.process.parameters)
        parameters, self.slopes = decode_parameters(names, linear_parameters[component.parameter_indices])
        self.parameters = parameters
        self.process_prior = component.process.build_prior(parameters)
        interpolate, self._design_pattern = structure.row_nodes[index].interpolate, structure.design_patterns[index]
        self.interpolation = interpolate(parameters) if interpolate else None
        self.weights = self.interpolation.weights if self.interpolation else None
        self.has_noise = self.interpolation is not None and bool(self.interpolation.residual_variances.any())
        self.design = self._design_pattern.build_matrix(self.weights)
        self.coefficients = np.zeros((key_count, len(self._design_pattern.indices)))
        for loading in component.loadings:
            self.coefficients[loading.key_index] += linear_parameters[loading.parameter_index] * loading.column

    def compute_values(self, nodes: Floats) -> Floats:
        """Return the values (r, n) at the rows, without noise, of whole-model node vectors (size, r)."""
        return (self.design @ nodes[self.node_slice]).T

    def reduce_keys(self, vectors: Floats) -> Floats:
        """Return the inner product over predictors of `coefficients` and `vectors`, shape (r, n)."""
        return np.einsum("an,arn->rn", self.coefficients, vectors)

    def multiply_precision(self, elements: Floats, nodes: Floats) -> Floats:
        return multiply_symmetric(self._pattern, elements, nodes)

    def differentiate_design(self, index: int) -> sparse.csr_array:
        assert self.interpolation is not None
        return self._design_pattern.build_matrix(self.interpolation.weight_derivatives[index])


@dataclass(frozen=True)
class Perturbation:
    """The derivative in one parameter of `C u` and of `inverse(Q) A' u`, at a fixed vector u."""

    parameter_index: int
    predictors: Floats  # (k, n)
    node_slice: slice
    nodes: Floats  # within `node_slice`


class SparsePrior:
    """All sparse components at given linear parameters: `C = A inverse(Q) A' + noise_covariance`."""

    def __init__(self, structure: SparseStructure, linear_parameters: Floats, key_count: int) -> None:
        self.structure = structure
        self.components = [
            ComponentPrior(structure, i, linear_parameters, key_count) for i in range(len(structure.components))
        ]
        self.log_determinant = sum(each.process_prior.log_determinant for each in self.components)
        self.elements = np.zeros(structure.layout.element_count)
        for each, indices in zip(self.components, structure.prior_indices, strict=True):
            np.add.at(self.elements, indices, each.process_prior.precision)
        noises = [
            each.coefficients * each.coefficients[:, np.newaxis] * each.interpolation.residual_variances
            for each in self.components
            if each.interpolation and each.has_noise
        ]
        self.noise_covariance: Floats | None = np.sum(noises, axis=0) if noises else None

    @cached_property
    def pair_matrices(self) -> list[sparse.csr_array]:
        """For each pair of components, the map (n, element_count) from a row's precision to the layout's elements."""
        weights = [each.weights for each in self.components]
        return [
            pair.pattern.build_matrix(pair.multiply_weights(weights[pair.first], weights[pair.second]))
            for pair in self.structure.pairs
        ]

    def combine_covariances(self, pair_covariances: list[Floats]) -> Floats:
        """Return the covariance (k, k, n) of `A x` from that of each pair's values, halved within one component."""
        coefficients = [each.coefficients for each in self.components]
        half = np.zeros((len(coefficients[0]), *coefficients[0].shape))
        for pair, values in zip(self.structure.pairs, pair_covariances, strict=True):
            half += coefficients[pair.first][:, np.newaxis] * (coefficients[pair.second] * values)
        return half + half.swapaxes(0, 1)

    def multiply_design(self, nodes: Floats) -> Floats:
        """Return `A @ nodes`, mapping (size, r) to (k, r, n)."""
        first, *others = (each.coefficients[:, np.newaxis] * each.compute_values(nodes) for each in self.components)
        return sum(others, first)

    def multiply_transpose(self, vectors: Floats) -> Floats:
        """Return `A' @ vectors`, mapping (k, r, n) to (size, r)."""
        return np.concatenate([each.design.T @ each.reduce_keys(vectors).T for each in self.components])

    def add_quadratic_forms(self, vectors: Floats, nodes: Floats, signs: Floats, output: Floats) -> None:
        """Add `sum(signs * u' dC u)` for each parameter to `output`.

        Args:
            vectors: (k, r, n) the vectors u.
            nodes: (size, r) `inverse(Q) A' u`.
            signs: (r,).
            output: Indexed like the linear parameters.
        """
        for each in self.components:
            reduced = each.reduce_keys(vectors)
            values = each.compute_values(nodes)
            component_nodes = nodes[each.node_slice]
            if each.interpolation:
                values = values + reduced * each.interpolation.residual_variances
            for loading in each.component.loadings:
                products = signs @ (vectors[loading.key_index] * values)
                output[loading.parameter_index] += 2 * np.sum(products * loading.column)
            for index, parameter_index in enumerate(each.component.parameter_indices):
                moved = each.multiply_precision(each.process_prior.precision_derivatives[index], component_nodes)
                forms = -np.einsum("ir,ir->r", component_nodes, moved)
                if each.interpolation:
                    change = 2 * (each.differentiate_design(index) @ component_nodes).T
                    change = change + reduced * each.interpolation.residual_derivatives[index]
                    forms += np.einsum("rn,rn->r", reduced, change)
                output[parameter_index] += each.slopes[index] * (signs @ forms)

    def list_perturbations(self, vector: Floats, nodes: Floats) -> Iterator[Perturbation]:
        """Yield each parameter's, at u = `vector` (k, 1, n), given `nodes` (size, 1) = `inverse(Q) A' u`."""
        for each in self.components:
            (reduced,) = each.reduce_keys(vector)
            (values,) = each.compute_values(nodes)
            component_nodes = nodes[each.node_slice]
            noise = each.interpolation.residual_variances if each.interpolation else 0.0
            indices, sources, direct = [], [], []
            for loading in each.component.loadings:
                weighted = vector[loading.key_index, 0] * loading.column
                indices.append(loading.parameter_index)
                sources.append(each.design.T @ weighted)
                direct.append(each.coefficients * (noise * weighted))
                direct[-1][loading.key_index] += loading.column * (values + noise * reduced)
            for index, parameter_index in enumerate(each.component.parameter_indices):
                precision_derivative = each.process_prior.precision_derivatives[index]
                source = -each.multiply_precision(precision_derivative, component_nodes)[:, 0]
                change = 0.0
                if each.interpolation:
                    derivative = each.differentiate_design(index)
                    source += derivative.T @ reduced
                    change = (
                        derivative @ component_nodes[:, 0] + reduced * each.interpolation.residual_derivatives[index]
                    )
                indices.append(parameter_index)
                sources.append(each.slopes[index] * source)
                direct.append(each.coefficients * (each.slopes[index] * change))
            changes = each.process_prior.multiply_covariance(np.column_stack(sources))
            for parameter_index, moved, predictors in zip(indices, changes.T, direct, strict=True):
                predictors += each.coefficients * (each.design @ moved)
                yield Perturbation(parameter_index, predictors, each.node_slice, moved)


class DenseColumns:
    """The dense components' columns as one array `columns` of shape (k, column_count, n)."""

    def __init__(self, components: Sequence[DenseComponent], key_count: int, row_count: int) -> None:
        bounds = np.cumsum([0, *(len(component.columns) for component in components)]).tolist()
        slices = [slice(*pair) for pair in pairwise(bounds)]
        self.names = [component.name for component in components if component.parameter_index is not None]
        self.columns = np.zeros((key_count, bounds[-1], row_count))
        self.is_flat = np.zeros(bounds[-1], dtype=bool)
        self.penalized: list[tuple[int, slice]] = []  # for each of `names`, the index of its SD, and its columns
        for component, columns in zip(components, slices, strict=True):
            self.columns[component.key_index, columns] = component.columns
            self.is_flat[columns] = component.parameter_index is None
            self.penalized += [] if component.parameter_index is None else [(component.parameter_index, columns)]

    @cached_property
    def prior_precisions(self) -> Floats:
        return np.where(self.is_flat, FLAT_PRECISION, 1.0)

    def get_scales(self, linear_parameters: Floats) -> Floats:
        """Return what multiplies each column's latent coefficient."""
        scales = np.ones(len(self.is_flat))
        for parameter_index, columns in self.penalized:
            scales[columns] = linear_parameters[parameter_index]
        return scales


@dataclass(frozen=True)
class PredictorPrior:
    """The distribution of the latent predictors at given linear parameters."""

    mean: Floats  # (k, n) the fixed effects and offsets
    sparse: SparsePrior | None
    dense: DenseColumns
    dense_scales: Floats
