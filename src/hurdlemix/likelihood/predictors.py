"""The parameters and design columns of one linear predictor."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, groupby

import numpy as np

from hurdlemix.arrays import Floats, Ints, take_columns
from hurdlemix.design.types import Design
from hurdlemix.distributions import PREDICTOR_KEYS
from hurdlemix.latent import IidTerm
from hurdlemix.likelihood.layout import Layout

_LIMIT_PREDICTOR = 100.0


@dataclass(frozen=True)
class PredictorLayout:
    """`eta = sum_j parameter[j] * column[j] * multiplier[latent_indices[j]]`.

    The multipliers of a row are 1, then its inner latents, then its outer effects.
    """

    parameter_slice: slice  # within the submodel's linear parameters
    latent_indices: Ints  # (parameter_count,)
    inner_indices: Ints  # the same with 0 for outer effects, which are constants while the inner factor is integrated
    effect_indices: Ints  # for each loading on an inner latent, its effect among the part's; these parameters are last
    runs: tuple[tuple[int, slice], ...]  # (inner index, the consecutive parameters that have it)
    multiplier_count: int  # 1 + inner_count, or 1 if it loads on no inner latent
    has_outer_effects: bool
    has_inner_slopes: bool  # whether its loadings on the inner latents can differ between rows
    constant_column: float | None  # the column's value, for an auxiliary predictor that is the same on every row

    def build_loadings(self, linear_parameters: Floats, inner_count: int) -> Floats:
        """Return the loadings of the part's whitened inner effects, shape (effect_count, inner_count)."""
        loadings, mask = np.zeros((self.effect_indices.max(initial=-1) + 1, inner_count)), self.inner_indices > 0
        loadings[self.effect_indices, self.inner_indices[mask] - 1] = linear_parameters[self.parameter_slice][mask]
        return loadings


def compute_run_products(
    columns: Floats, predictor: PredictorLayout, other_columns: Floats, other: PredictorLayout, moments: Floats
) -> Floats:
    """Return `sum(columns[j] * other_columns[k] * moments[a, b])`, where parameters j and k have multipliers a and b.

    The columns have shape (parameter_count, ...), and `moments` (multiplier_count, other multiplier_count, ...).
    """
    products, weighted_columns = np.empty((len(columns), len(other_columns))), np.empty(other_columns.shape)
    flat_columns, flat_weighted_columns = (
        each.reshape(len(each), moments[0, 0].size) for each in (columns, weighted_columns)
    )
    is_symmetric = columns is other_columns
    for position, (index, run) in enumerate(predictor.runs):
        for other_index, other_run in other.runs[position * is_symmetric :]:
            np.multiply(other_columns[other_run], moments[index, other_index], out=weighted_columns[other_run])
        start = run.start * is_symmetric
        products[run, start:] = np.dot(flat_columns[run], flat_weighted_columns[start:].T)  # `@` would hold the GIL
        if start:
            products[run, :start] = products[:start, run].T
    return products


def compute_offset(design: Design, layout: Layout, part: str) -> Floats | None:
    """Return a part's offset (row_count,), which also puts each separated row of an auxiliary part at its limit.

    Rows that the count or occurrence part separates leave their term instead.
    """
    offset, basis = design.rows.offset.get(part), layout.parts[part]
    if part not in design.spec.distribution.family.auxiliary_parts or not basis.recession_directions.size:
        return offset
    slopes = design.rows.fixed[part] @ basis.recession_directions[:, 0]  # at least 1 in magnitude, or 0
    return _LIMIT_PREDICTOR * np.sign(slopes) * (np.abs(slopes) > 0.5) + (0 if offset is None else offset)


class PredictorBuilder:
    """Orders one model part's parameters as fixed, outer, inner, and builds their columns.

    Attributes:
        parameter_indices: The index of each parameter among the whole model's linear parameters.
    """

    def __init__(self, design: Design, layout: Layout, factors: tuple[IidTerm, ...], part: str) -> None:
        basis = layout.parts[part]
        self._inner_count = factors[0].latent_count if factors else 0
        self._is_constant = (
            PREDICTOR_KEYS[part] in design.spec.distribution.auxiliary_keys
            and [term.factors for term in design.spec.parts[part].terms] == [frozenset()]
            and part not in design.rows.offset
        )
        # Pairs of a transform (parameter_count, source_count) and source columns (source_count, row_count).
        self._sources: list[tuple[Floats, Floats]] = [(basis.basis.T.copy(), design.rows.fixed[part].T)]
        parameter_indices = list(range(basis.slice.start, basis.slice.stop))
        self._latent_indices = [0] * len(parameter_indices)
        self._effect_indices, self._has_inner_slopes = np.zeros(0, dtype=np.intp), False
        first_latent_indices = list(accumulate((factor.latent_count for factor in factors), initial=1))
        factor_slices = layout.get_linear_slices() if factors else {}
        for index in [*range(1, len(factors)), *range(len(factors[:1]))]:
            factor, structure = factors[index], layout.factors[factors[index].name]
            effect_mask = [effect.part == part for effect in design.spec.factors[factor.name].effects]
            if not any(effect_mask):
                continue
            latents, effects = (structure.pattern[:, factor.latent_indices].T & effect_mask).nonzero()
            loading_indices = factor_slices[factor.name].start + structure.pattern.cumsum() - 1
            loading_indices = loading_indices.reshape(structure.pattern.shape)
            parameter_indices += loading_indices[effects, factor.latent_indices[latents]].tolist()
            self._latent_indices += (first_latent_indices[index] + latents).tolist()
            if index == 0:
                self._effect_indices = np.cumsum(effect_mask)[effects] - 1
                is_slope = [bool(each.components) for each in design.spec.factors[factor.name].encoder.column_specs]
                self._has_inner_slopes = bool(structure.whitening[is_slope][:, effects].any())
            self._sources.append((structure.whitening.T[effects], design.rows.random[factor.name].T))
        self.parameter_indices = np.array(parameter_indices, dtype=np.intp)

    def build_layout(self, first_parameter_index: int) -> PredictorLayout:
        latent_indices = self._latent_indices
        inner_indices = [0 if index > self._inner_count else index for index in latent_indices]
        runs, offset = [], 0
        for inner_index, run in groupby(inner_indices):
            runs.append((inner_index, slice(offset, offset := offset + len(list(run)))))
        return PredictorLayout(
            parameter_slice=slice(first_parameter_index, first_parameter_index + len(latent_indices)),
            latent_indices=np.array(latent_indices, dtype=np.intp),
            inner_indices=np.array(inner_indices, dtype=np.intp),
            effect_indices=self._effect_indices,
            runs=tuple(runs),
            multiplier_count=1 + self._inner_count if any(inner_indices) else 1,
            has_outer_effects=inner_indices != latent_indices,
            has_inner_slopes=self._has_inner_slopes,
            constant_column=self._sources[0][0][0, 0] if self._is_constant and len(latent_indices) == 1 else None,
        )

    def build_columns(self, row_indices: Ints) -> Floats:
        """Return each parameter's column at `row_indices`, shape (parameter_count, row_count)."""
        columns, offset = np.empty((len(self._latent_indices), len(row_indices))), 0
        for transform, source in self._sources:
            np.matmul(transform, take_columns(source, row_indices), out=columns[offset : offset + len(transform)])
            offset += len(transform)
        return columns


@dataclass(frozen=True, eq=False)
class DeferredColumns(Mapping[str, Floats]):
    """Some rows' columns by predictor key, which are built at each access and so take no memory between accesses."""

    builders: Mapping[str, PredictorBuilder]
    row_indices: Ints

    def __getitem__(self, key: str) -> Floats:
        return self.builders[key].build_columns(self.row_indices)

    def __iter__(self) -> Iterator[str]:
        return iter(self.builders)

    def __len__(self) -> int:
        return len(self.builders)
