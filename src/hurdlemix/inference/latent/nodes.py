"""The joint normal distribution of the nodes of several components."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import sparse

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design.types import ModelMatrices
from hurdlemix.errors import DataError
from hurdlemix.inference.latent.components import LatentComponent
from hurdlemix.latent.process import concatenate_groups
from hurdlemix.likelihood.layout import MEAN_PARTS
from hurdlemix.linalg.elimination import FillLimitError
from hurdlemix.linalg.sparse import SparseFactorization, SparseLayout, make_layout

# The row indices, column indices and values of one triangle of a symmetric matrix. Repeated elements are summed.
Triangle = tuple[Ints, Ints, Floats]


class NodeVector:
    """The nodes of `components`, end to end."""

    def __init__(self, components: Sequence[LatentComponent]) -> None:
        self.components = components
        bounds = np.cumsum([0, *(component.process.node_count for component in components)]).tolist()
        self.size, self.slices = bounds[-1], [slice(*pair) for pair in pairwise(bounds)]

    @cached_property
    def groups(self) -> Ints:
        """The label of each node's dense block."""
        return concatenate_groups([component.process for component in self.components])

    def list_prior_triangles(self) -> list[Triangle]:
        patterns = [component.process.precision_pattern for component in self.components]
        return [
            (first + nodes.start, second + nodes.start, component.prior.precision)
            for component, nodes, (first, second) in zip(self.components, self.slices, patterns, strict=True)
        ]


def factorize_triangles(
    triangles: Sequence[Triangle], groups: Ints, extra_pairs: Sequence[tuple[Ints, Ints]] = ()
) -> tuple[SparseLayout, SparseFactorization]:
    """Factorise the sum of `triangles`, in a layout that also stores the elements `extra_pairs`."""
    pairs: list[Sequence[np.ndarray]] = [*triangles, *extra_pairs]
    first, second = (np.concatenate([pair[side] for pair in pairs], dtype=np.int32) for side in (0, 1))
    try:
        layout = make_layout(first, second, groups)
    except FillLimitError:
        raise DataError(
            f"The joint distribution of {len(groups):,} latent effects is past the size limit of its Cholesky factor: "
            "use fewer new times or levels in one call."
        ) from None
    elements = np.zeros(layout.element_count)
    for row_indices, column_indices, values in triangles:
        np.add.at(elements, layout.get_flat_indices(row_indices, column_indices), values)
    if (factorization := layout.factorize_matrix(elements)) is None:
        raise DataError(
            "The posterior of the latent effects is improper at these estimates: see the fit's problems and simplify "
            "the model."
        )
    return layout, factorization


class RowSampler:
    """Draws the summed effects of some components at `rows`.

    Args:
        nodes: Must cover `rows`.
        rows: The rows.
        factorization: Of the nodes' precision.
        mean: Of the nodes, shape (size,).
    """

    def __init__(self, nodes: NodeVector, rows: ModelMatrices, factorization: SparseFactorization, mean: Floats):
        self._nodes, self._factorization, self._mean = nodes, factorization, mean
        self._row_count = rows.row_count
        self._weights = [component.compute_row_weights(rows) for component in nodes.components]
        self._matrices: list[sparse.csr_array] = [
            weights.build_matrix(component.process.node_count)
            for component, weights in zip(nodes.components, self._weights, strict=True)
        ]
        self._coefficients = [
            {part: each.compute_coefficients(rows, part) for part in MEAN_PARTS if part in rows.fixed}
            for each in nodes.components
        ]

    @classmethod
    def from_prior(cls, components: Sequence[LatentComponent], rows: ModelMatrices) -> "RowSampler":
        nodes = NodeVector([component.extend_nodes(rows)[0] for component in components])
        return cls(
            nodes, rows, factorize_triangles(nodes.list_prior_triangles(), nodes.groups)[1], np.zeros(nodes.size)
        )

    def sample(self, rng: np.random.Generator, draw_count: int) -> Mapping[str, Floats]:
        """Return, by part, draws of shape (draw_count, row_count)."""
        draws = self._factorization.transform_noise(rng.standard_normal((self._nodes.size, draw_count)))
        draws += self._mean[:, np.newaxis]
        sums = {part: np.zeros((draw_count, self._row_count)) for part in self._coefficients[0]}
        items = zip(self._nodes.slices, self._weights, self._matrices, self._coefficients, strict=True)
        for nodes, weights, matrix, coefficients in items:
            values = (matrix @ draws[nodes]).T
            if weights.noise_variances.any():
                values = values + np.sqrt(weights.noise_variances) * rng.standard_normal(values.shape)
            for part, total in sums.items():
                total += coefficients[part] * values
        return sums
