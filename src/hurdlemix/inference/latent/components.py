"""The unit-variance processes behind a model's bars and structured terms, and their relation to rows."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design.types import FactorSpec, ModelMatrices, Spec, StructuredRows, StructuredSpec
from hurdlemix.latent.independent import IndependentProcess
from hurdlemix.latent.process import LatentProcess, ProcessPrior, Resolution
from hurdlemix.latent.registry import make_process
from hurdlemix.likelihood.gaussian.prior import multiply_symmetric
from hurdlemix.likelihood.values import ParameterValues
from hurdlemix.posterior.grids import get_effect_columns
from hurdlemix.runtime.caching import cached_property


@dataclass(frozen=True)
class RowWeights:
    """A process at some rows: `weights @ nodes[node_indices]`, plus independent noise with `noise_variances`."""

    node_indices: Ints  # (row_count, width)
    weights: Floats  # (row_count, width)
    noise_variances: Floats  # (row_count,)
    weight_derivatives: Floats  # (parameter_count or 0, row_count, width), in natural units

    def take_rows(self, row_indices: Ints) -> "RowWeights":
        return RowWeights(
            self.node_indices.take(row_indices, axis=0),
            self.weights.take(row_indices, axis=0),
            self.noise_variances.take(row_indices),
            self.weight_derivatives.take(row_indices, axis=1),
        )

    def build_matrix(self, node_count: int) -> sparse.csr_array:
        """Return the weights as a matrix of shape (row_count, node_count)."""
        bounds = np.arange(0, self.weights.size + 1, self.weights.shape[1])
        arrays = self.weights.flatten(), self.node_indices.flatten(), bounds
        return sparse.csr_array(arrays, shape=(len(self.weights), node_count))


@dataclass(frozen=True, eq=False)
class LatentComponent:
    """One process of a term. The term's effect `e` has `loadings[e]` times its value."""

    term: FactorSpec | StructuredSpec
    latent_index: int
    loadings: Floats  # (effect_count,)
    parameters: Floats  # rho and range
    resolution: Resolution | None = None
    extended_process: LatentProcess | None = None

    @cached_property
    def process(self) -> LatentProcess:
        if self.extended_process is not None:
            return self.extended_process
        if isinstance(self.term, FactorSpec):
            return IndependentProcess(len(self.term.levels))
        return make_process(self.term, self.resolution)

    @cached_property
    def prior(self) -> ProcessPrior:
        return self.process.build_prior(self.parameters)

    @cached_property
    def mean_variance(self) -> float:
        """The prior variance at a level that is not specified."""
        is_known = isinstance(self.term, StructuredSpec) and self.term.kind == "known"
        return float(self.term.matrix.diagonal().mean()) if is_known else 1.0  # type: ignore[union-attr]

    def get_inputs(self, rows: ModelMatrices) -> StructuredRows:
        if isinstance(self.term, FactorSpec):
            return StructuredRows(np.zeros((rows.row_count, 0)), np.maximum(rows.codes[self.term.name], 0))
        return rows.structured[self.term.name]

    def get_columns(self, rows: ModelMatrices, part: str) -> Floats:
        """Return what multiplies each effect in the predictor of `part`: (effect_count, row_count)."""
        if isinstance(self.term, FactorSpec):
            return get_effect_columns(self.term, rows, part)
        by = rows.structured[self.term.name].by
        return np.outer([name == part for name in self.term.parts], np.ones(rows.row_count) if by is None else by)

    def compute_coefficients(self, rows: ModelMatrices, part: str) -> Floats:
        """Return what multiplies the process in the predictor of `part`: (row_count,)."""
        return self.loadings @ self.get_columns(rows, part)

    def extend_nodes(self, rows: ModelMatrices) -> tuple["LatentComponent", Ints]:
        """Return a component that also covers `rows`, and the index in it of each node of this one."""
        process, indices = self.process.extend_nodes(self.get_inputs(rows), self.parameters)
        return (self if process.node_count == len(indices) else replace(self, extended_process=process)), indices

    def compute_row_weights(self, rows: ModelMatrices) -> RowWeights:
        """Interpolate to `rows`, which the nodes must cover. A level with code -1 is noise."""
        nodes = self.process.locate_rows(self.get_inputs(rows))
        if nodes.interpolate is not None:
            item = nodes.interpolate(self.parameters)
            return RowWeights(nodes.node_indices, item.weights, item.residual_variances, item.weight_derivatives)
        is_bar = isinstance(self.term, FactorSpec)
        noise = (rows.codes[self.term.name] < 0).astype(float) if is_bar else np.zeros(rows.row_count)
        return RowWeights(nodes.node_indices, 1 - noise[:, np.newaxis], noise, np.zeros((0, rows.row_count, 1)))

    def multiply_precision(self, elements: Floats, vectors: Floats) -> Floats:
        """Return the symmetric matrix with `elements` on the precision's pattern, times `vectors` (node_count, k)."""
        return multiply_symmetric(self.process.precision_pattern, elements, vectors)


def make_row_keys(inputs: Iterable[StructuredRows]) -> np.ndarray:
    """Return sortable keys (row_count,), which are equal for rows with equal codes and coordinates in all `inputs`."""
    table = np.column_stack([column for each in inputs for column in (each.codes, *each.coordinates.T)]) + 0.0
    return np.ascontiguousarray(table).view(f"V{8 * table.shape[1]}")[:, 0]


def list_bar_components(spec: Spec, values: ParameterValues) -> Iterator[LatentComponent]:
    for name, factor in spec.factors.items():
        for index, loadings in enumerate(values.effects[name].loadings.T):
            yield LatentComponent(factor, index, loadings, np.zeros(0))


def list_structured_components(
    spec: Spec, values: ParameterValues, resolutions: Mapping[str, tuple[Resolution, ...]]
) -> Iterator[LatentComponent]:
    """`resolutions` has, for some `matern` terms, the knots of each latent process."""
    for name, term in spec.structured.items():
        item = values.structured[name]
        for index, (loadings, parameters) in enumerate(zip(item.loadings.T, item.parameters, strict=True)):
            yield LatentComponent(
                term, index, loadings, parameters, resolutions[name][index] if name in resolutions else None
            )
