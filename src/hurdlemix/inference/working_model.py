"""The working linear mixed model: a quadratic expansion of the log-likelihood at the random effects' modes.

Its response has covariance V = sum_k scale_k W_k^-1 + Z G Z', which is linear in the covariance parameters: the
entries of each factor's G, and one scale for each dispersion coefficient. One pass over the rows reduces it to
sufficient statistics, so the cost of its restricted likelihood does not depend on the number of rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product

import numpy as np
from scipy import linalg

from hurdlemix.arrays import Floats, Ints, split_rows, take_columns
from hurdlemix.design.types import Design
from hurdlemix.estimation import Estimate
from hurdlemix.inference.working_rows import WorkingRows, take_effect_values
from hurdlemix.likelihood.layout import Layout
from hurdlemix.runtime.threads import map_columns, stream_blocks

_MAX_BLOCK_ELEMENTS = 2e7


@dataclass(frozen=True)
class CovarianceBlock:
    """One grouping factor's covariance matrix G, in whitened units, as linear parameters."""

    name: str
    parameter_slice: slice
    basis: Floats  # (parameter_count, effect_count, effect_count); G = sum_j parameters[j] * basis[j]
    level_count: int

    @cached_property
    def _entry_counts(self) -> Floats:
        return self.compute_gradient(np.ones(self.basis.shape[1:]))

    def build_matrix(self, parameters: Floats) -> Floats:
        """Return G from the working model's whole parameter vector."""
        return self.basis.T @ parameters[self.parameter_slice]

    def extract_parameters(self, matrix: Floats) -> Floats:
        return self.compute_gradient(matrix) / self._entry_counts

    def compute_gradient(self, matrix: Floats) -> Floats:
        """Return the gradient of trace(matrix @ G) in this block's parameters."""
        return self.basis.reshape(len(self.basis), -1) @ matrix.ravel()

    def build_gradient_matrix(self, gradient: Floats) -> Floats:
        """Invert `compute_gradient`, given a gradient in the whole parameter vector."""
        return self.basis.T @ (gradient[self.parameter_slice] / self._entry_counts)


@dataclass(frozen=True)
class WorkingModel:
    """Sufficient statistics of the working model.

    The parameters are the dispersion scales, the inner factor's G, then each outer factor's G. The m dense columns
    are the outer factors' effects, the coefficients, then the working response. Each level of the inner factor has
    r pseudo-observations; what is orthogonal to the inner effects is summed into cross-products.
    """

    parameters: Floats  # at the estimate, where every scale is 1
    inner: tuple[CovarianceBlock, ...]  # at most one
    outer: tuple[CovarianceBlock, ...]
    coefficient_indices: Ints  # into theta
    columns: Floats  # (level_count, r, m)
    constant_covariance: Floats  # (r, r); the identity on pseudo-observations with no dispersion
    covariance_basis: Floats  # (scale and inner parameter count, level_count, r, r)
    constant_products: Floats  # (m, m), of the rows with no dispersion
    scale_products: Floats  # (scale_count, m, m)
    scale_residual_counts: Floats  # (scale_count,); observations less pseudo-observations
    pearson_statistics: Floats  # (scale_count,)

    @property
    def scale_count(self) -> int:
        return len(self.scale_products)

    @property
    def blocks(self) -> tuple[CovarianceBlock, ...]:
        return self.inner + self.outer

    @cached_property
    def outer_basis(self) -> Floats:
        """The derivatives of the dense columns' prior covariance, shape (outer parameter count, m, m)."""
        size = len(self.constant_products)
        matrices, start = [], 0
        for block in self.outer:
            stop = start + block.level_count * block.basis.shape[1]
            for matrix in block.basis:
                matrices.append(np.zeros((size, size)))
                matrices[-1][start:stop, start:stop] = np.kron(np.eye(block.level_count), matrix)
            start = stop
        return np.array(matrices).reshape(-1, size, size)


def build_working_model(
    design: Design,
    estimate: Estimate,
    modes: Mapping[str, Floats],
    working_rows: Mapping[str, WorkingRows],
    factor_names: Sequence[str],
) -> WorkingModel:
    """Reduce the rows to sufficient statistics.

    The first of `factor_names` is the inner factor. The effects of a factor that is not named stay at their modes.
    """
    layout, factors = estimate.layout, design.spec.factors
    level_count = len(factors[factor_names[0]].levels) if factor_names else 0
    inner_width = len(factors[factor_names[0]].effects) if factor_names else 0
    part_ranges = {part: np.arange(layout.size)[layout.parts[part].slice] for part in working_rows}
    coefficient_indices = np.concatenate(list(part_ranges.values()))

    max_cell_count = max(int((_MAX_BLOCK_ELEMENTS / max(level_count * inner_width**2, 1)) ** (1 / 3)), 1)
    scaled_cells = _partition_by_dispersion(design, estimate, working_rows, max_cell_count)
    cells = [("count", rows) for rows in scaled_cells]
    cells += [(part, rows) for part, rows in working_rows.items() if part != "count" or not scaled_cells]
    scale_count = len(scaled_cells)

    blocks = []
    parameters: list[Floats] = [np.ones(scale_count)]
    for name in factor_names:
        basis, start = _build_symmetric_basis(layout.factors[name].correlation_mask), sum(map(len, parameters))
        blocks.append(CovarianceBlock(name, slice(start, start + len(basis)), basis, len(factors[name].levels)))
        structure = layout.factors[name]
        inverse = np.linalg.inv(structure.whitening)
        covariance = structure.decode_distribution(estimate.theta[structure.slice]).covariance
        parameters.append(blocks[-1].extract_parameters(inverse @ covariance @ inverse.T))

    statistics = [
        _reduce_cell(design, estimate, modes, factor_names, part, rows, coefficient_indices) for part, rows in cells
    ]
    inner_design, columns = (np.concatenate([cell[index] for cell in statistics], axis=1) for index in (0, 1))
    products = np.array([cell[2] for cell in statistics])
    cell_sizes = np.array([cell[0].shape[1] for cell in statistics])
    cell_indices = np.arange(len(cells)).repeat(cell_sizes)
    size = len(cell_indices)
    inner_basis = blocks[0].basis if blocks else np.zeros((0, 0, 0))
    covariance_basis = np.zeros((scale_count + len(inner_basis), level_count, size, size))
    for index in range(scale_count):
        covariance_basis[index] = np.diag(cell_indices == index)
    covariance_basis[scale_count:] = inner_design @ inner_basis[:, np.newaxis] @ inner_design.transpose(0, 2, 1)
    observation_counts = np.array([rows.frequencies @ rows.is_observed for rows in scaled_cells])
    return WorkingModel(
        parameters=np.concatenate(parameters),
        inner=tuple(blocks[:1]),
        outer=tuple(blocks[1:]),
        coefficient_indices=coefficient_indices,
        columns=columns,
        constant_covariance=np.diag(1.0 * (cell_indices >= scale_count)),
        covariance_basis=covariance_basis,
        constant_products=products[scale_count:].sum(axis=0),
        scale_products=products[:scale_count],
        scale_residual_counts=observation_counts - level_count * cell_sizes[:scale_count],
        pearson_statistics=observation_counts * [_compute_pearson_ratio(rows) for rows in scaled_cells],
    )


def _build_symmetric_basis(pattern: np.ndarray) -> Floats:
    pairs = [(row, column) for row in range(len(pattern)) for column in range(row + 1) if pattern[row, column]]
    basis = np.zeros((len(pairs), *pattern.shape))
    for index, (row, column) in enumerate(pairs):
        basis[index, row, column] = basis[index, column, row] = 1
    return basis


def _compute_pearson_ratio(rows: WorkingRows) -> float:
    """Return the variance of the scores over the variance that the family implies."""
    return float(rows.scores @ (rows.scores / rows.frequencies) / max(rows.weights.sum(), 1e-300))


def _partition_by_dispersion(
    design: Design, estimate: Estimate, working_rows: Mapping[str, WorkingRows], max_cell_count: int
) -> list[WorkingRows]:
    """Split the count part's rows into one cell for each dispersion coefficient.

    Each row joins the pivot row on which it has the largest coordinate. For a factor the cells are its levels.
    """
    if "dispersion" not in estimate.layout.parts:
        return []
    rows, basis = working_rows["count"], estimate.layout.parts["dispersion"].basis
    if basis.shape[1] <= 1 or not len(rows.indices):
        return [rows] * min(basis.shape[1], 1)
    matrix = design.rows.fixed["dispersion"][rows.indices] @ basis
    pivots = linalg.qr(matrix.T, mode="r", pivoting=True)[1][: min(basis.shape[1], max_cell_count)]
    labels = (matrix @ np.linalg.pinv(matrix[pivots])).round(8).argmax(axis=1)
    return [rows.select_rows(labels == label) for label in np.unique(labels)]


def _reduce_cell(
    design: Design,
    estimate: Estimate,
    modes: Mapping[str, Floats],
    factor_names: Sequence[str],
    part: str,
    rows: WorkingRows,
    coefficient_indices: Ints,
) -> tuple[Floats, Floats, Floats]:
    """Return the pseudo-observations' inner design and dense columns, and the remaining cross-products."""
    layout, factors = estimate.layout, design.spec.factors
    weighted_response, effect_designs = rows.scores.copy(), []
    for name in factor_names:
        values, active = take_effect_values(design, name, part, rows)
        codes = design.rows.codes[name].take(rows.indices).astype(np.intp, copy=False)
        weighted_response += rows.weights * (values * modes[name].T.take(codes, axis=1)).sum(axis=0)
        whitened = layout.factors[name].whitening.T @ values
        effect_designs.append(_EffectDesign(codes, len(factors[name].levels), whitened, active))

    fixed = _FixedDesign(design, layout, part, rows)
    inner, *outer = effect_designs or [_EffectDesign(rows.indices, 0, np.zeros((0, 0)), rows.indices[:0])]
    outer_size = sum(effects.level_count * len(effects.values) for effects in outer)
    size = outer_size + len(coefficient_indices) + 1
    start = outer_size + int(np.searchsorted(coefficient_indices, layout.parts[part].slice.start))
    coefficients = slice(start, start + fixed.column_count)

    def multiply_columns(effects: _EffectDesign) -> Floats:
        """Return Z' W times the dense columns, shape (level_count, effect_count, m)."""
        result = np.zeros((effects.level_count, len(effects.values), size))
        for effect in effects.active.tolist():
            values = effects.values[effect]
            result[:, effect, coefficients] = fixed.sum_by_level(effects, values * rows.weights)
            result[:, effect, -1] = np.bincount(effects.codes, values * weighted_response, effects.level_count)
        if outer and len(effects.active):
            result[..., :outer_size] = np.dstack(
                [effects.compute_cross_products(other, rows.weights) for other in outer]
            )
        return result

    products = np.zeros((size, size))
    cross_products = fixed.compute_cross_products(weighted_response)
    products[coefficients, coefficients], products[coefficients, -1] = cross_products[:, :-1], cross_products[:, -1]
    if outer:
        products[:outer_size] = np.vstack([multiply_columns(effects).reshape(-1, size) for effects in outer])
        products[outer_size:, :outer_size] = products[:outer_size, outer_size:].T
    products[-1] = products[:, -1]
    if not len(inner.active):
        return np.zeros((inner.level_count, 0, len(inner.values))), np.zeros((inner.level_count, 0, size)), products

    gram = np.zeros((inner.level_count, len(inner.active), len(inner.values)))
    for (index, first), second in product(enumerate(inner.active), inner.active):
        terms = rows.weights * inner.values[first] * inner.values[second]
        gram[:, index, second] = np.bincount(inner.codes, terms, inner.level_count)
    eigenvalues, eigenvectors = np.linalg.eigh(gram[..., inner.active])
    is_positive = eigenvalues > 1e-10 * eigenvalues[:, -1:] + 1e-100
    rotation = eigenvectors.transpose(0, 2, 1) * (is_positive / np.sqrt(eigenvalues.clip(1e-100)))[..., np.newaxis]
    columns = rotation @ multiply_columns(inner.select_active_effects())
    stacked = columns.reshape(-1, size)
    return rotation @ gram, columns, products - stacked.T @ stacked


@dataclass(frozen=True)
class _EffectDesign:
    """The sparse design Z of one factor's effects on the rows of a cell."""

    codes: Ints  # (row_count,)
    level_count: int
    values: Floats  # (effect_count, row_count)
    active: Ints  # the effects that enter this part; the others' values are 0

    def select_active_effects(self) -> "_EffectDesign":
        return _EffectDesign(self.codes, self.level_count, self.values[self.active], np.arange(len(self.active)))

    def compute_cross_products(self, other: "_EffectDesign", weights: Floats) -> Floats:
        """Return Z' W Z_other, shape (level_count, effect_count, other's level_count * effect_count)."""
        result = np.zeros((self.level_count, len(self.values), other.level_count, len(other.values)))
        pairs = self.codes.astype(np.int64) * other.level_count + other.codes
        for first in self.active:
            for second in other.active:
                terms = weights * self.values[first] * other.values[second]
                sums = np.bincount(pairs, terms, self.level_count * other.level_count)
                result[:, first, :, second] = sums.reshape(self.level_count, -1)
        return result.reshape(self.level_count, len(self.values), -1)


class _FixedDesign:
    """The whitened design X of the coefficients on the rows of a cell. It is never formed whole."""

    def __init__(self, design: Design, layout: Layout, part: str, rows: WorkingRows) -> None:
        self._rows = rows
        self._sources = [
            (design.rows.fixed[name].T, layout.parts[name].basis, np.broadcast_to(slopes, rows.indices.shape))
            for name, slopes in rows.get_part_slopes(part).items()
        ]
        self.column_count = sum(basis.shape[1] for _, basis, _ in self._sources)

    def sum_by_level(self, effects: _EffectDesign, multipliers: Floats) -> Floats:
        """Return the sum of X times `multipliers` (row_count,) in each level, shape (level_count, column_count)."""

        def sum_column(column: Floats, factors: Floats) -> np.ndarray:
            return np.bincount(effects.codes, column.take(self._rows.indices) * factors, effects.level_count)

        sums = []
        for columns, basis, slopes in self._sources:
            column_sums = map_columns(partial(sum_column, factors=multipliers * slopes), [*columns], len(multipliers))
            sums.append(np.reshape(column_sums, (len(columns), effects.level_count)).T @ basis)
        return np.hstack(sums)

    def compute_cross_products(self, weighted_response: Floats) -> Floats:
        """Return X' W X with X' `weighted_response` as a last column, shape (column_count, column_count + 1)."""

        def multiply_block(block: slice) -> Floats:
            indices = self._rows.indices[block]
            fixed = np.vstack(
                [basis.T @ take_columns(columns, indices) * slopes[block] for columns, basis, slopes in self._sources]
            )
            return np.dot(fixed, np.vstack([fixed * self._rows.weights[block], weighted_response[block]]).T)

        blocks = split_rows(len(weighted_response), self.column_count)
        return sum(stream_blocks(multiply_block, blocks), np.zeros((self.column_count, self.column_count + 1)))
