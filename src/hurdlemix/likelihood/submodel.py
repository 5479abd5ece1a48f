"""Splitting a model into independent submodels, and building their blocked data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from hurdlemix.arrays import Flags, Floats, Ints
from hurdlemix.design.groups import is_nested_in
from hurdlemix.design.types import Design, Spec
from hurdlemix.distributions import PREDICTOR_KEYS, LoglikTerm
from hurdlemix.latent import IidTerm
from hurdlemix.likelihood.blocks import Block, TermData
from hurdlemix.likelihood.covariance import LatentClasses
from hurdlemix.likelihood.layout import PART_BY_KEY, Layout
from hurdlemix.likelihood.partition import BlockIndices, partition_groups, partition_rows
from hurdlemix.likelihood.predictors import DeferredColumns, PredictorBuilder, PredictorLayout, compute_offset
from hurdlemix.likelihood.row_loglik import get_term_mask
from hurdlemix.likelihood.workspace import EvaluationPoint
from hurdlemix.linalg.segments import SegmentIndex
from hurdlemix.runtime.threads import map_blocks, map_columns

_MAX_RESIDENT_ROW_COUNT = 3_000_000


@dataclass(frozen=True)
class SubmodelData:
    """The rows and parameters of the whole model, or of a part that shares no parameter or latent with the rest."""

    parameter_indices: Ints  # of its linear parameters, among the whole model's
    predictors: Mapping[str, PredictorLayout]  # by predictor key
    factors: tuple[IidTerm, ...]  # by decreasing level count; the first is the inner factor
    class_count: int  # 0 for normal effects. The classes' log masses are the last linear parameters.
    blocks: tuple[Block, ...]
    level_weights: tuple[Floats, ...] = ()  # by factor, the sampling weight of each level's log integral

    def get_level_weights(self, factor_index: int) -> Floats | float:
        return self.level_weights[factor_index] if self.level_weights else 1.0

    def get_group_weights(self, block: Block) -> Floats | None:
        """Return the sampling weights of a block's groups, or `None` if they have none."""
        return self.level_weights[0][block.level_indices] if self.level_weights else None

    @cached_property
    def row_count(self) -> int:
        return sum(max(len(data.y) for data in block.terms) for block in self.blocks)

    @property
    def min_term_row_count(self) -> int:
        return int(np.sum([[len(data.y) for data in block.terms] for block in self.blocks], axis=0).min())

    @cached_property
    def group_count(self) -> int:
        return sum(len(block.level_indices) for block in self.blocks)

    @property
    def outer_terms(self) -> tuple[IidTerm, ...]:
        return self.factors[1:]

    @property
    def outer_effect_count(self) -> int:
        return max((term.effect_slice.stop for term in self.outer_terms), default=0)

    @cached_property
    def is_nested(self) -> bool:
        """Whether there are several factors and each is nested in the next."""
        pairs = list(pairwise(self.factors))
        return bool(pairs) and all(is_nested_in(inner.codes, outer.codes) for inner, outer in pairs)

    @property
    def evaluation_cost(self) -> int:
        """The cost of all evaluations so far, in derivatives of one row at one node."""
        return sum(data.cost_counter.evaluation_cost for block in self.blocks for data in block.terms)

    def make_point(self, linear_parameters: Floats, outer_effects: Floats | None = None) -> EvaluationPoint:
        outer_effects = np.zeros(0) if outer_effects is None else outer_effects
        return EvaluationPoint(self.predictors, linear_parameters, *self._latent_counts, outer_effects)

    @cached_property
    def _latent_counts(self) -> tuple[int, int]:
        """The numbers of inner latents and of outer effects in one row."""
        counts = [factor.latent_count for factor in self.factors]
        return sum(counts[:1]), sum(counts[1:])

    def get_subsample(self) -> "SubmodelData | None":
        """Return the sampled blocks, or `None` if the table is too small to be subsampled."""
        blocks = tuple(block for block in self.blocks if block.is_sampled)
        return replace(self, blocks=blocks) if blocks else None


SubmodelBuilder = Callable[[], SubmodelData]


def make_submodel_builders(
    design: Design, layout: Layout, separated_masks: Mapping[int, Flags]
) -> dict[str, SubmodelBuilder]:
    """Return a builder for each independent submodel, by its predictor keys."""
    key_sets = split_predictor_keys(design.spec, layout)
    builders = map_columns(
        lambda keys: make_submodel_builder(design, layout, keys, separated_masks), key_sets, design.rows.row_count
    )
    return dict(zip(key_sets, builders, strict=True))


def make_submodel_builder(
    design: Design,
    layout: Layout,
    predictor_keys: str,
    separated_masks: Mapping[int, Flags],
    max_resident_row_count: int = _MAX_RESIDENT_ROW_COUNT,
) -> SubmodelBuilder:
    """Return a function that builds the submodel of the terms that depend only on `predictor_keys`.

    Building is deferred because the blocks copy the rows. `separated_masks` gives, by term index, the rows to leave
    out because separation makes their likelihood 1. With one factor and over `max_resident_row_count` rows, the
    optimiser makes few passes beyond the subsample, so the other blocks build their columns at each pass.
    """
    assert design.y is not None
    y, factors = design.y, _build_factors(design, layout, predictor_keys)
    builders = {key: PredictorBuilder(design, layout, factors, PART_BY_KEY[key]) for key in predictor_keys}
    predictors, column_count = {}, 0
    for key, builder in builders.items():
        predictors[key] = builder.build_layout(column_count)
        column_count = predictors[key].parameter_slice.stop
    parameter_indices = [builder.parameter_indices for builder in builders.values()]
    class_count = 0
    if factors and isinstance(layout.factors[factors[0].name], LatentClasses):
        class_count, stop = factors[0].latent_count, layout.get_linear_slices()[factors[0].name].stop
        parameter_indices.append(np.arange(stop - class_count, stop))

    terms, row_masks = select_terms(design, predictor_keys, separated_masks)
    active_dimensions = _find_active_dimensions(terms, predictors, factors[0].latent_count if factors else 0)

    offsets = {part: compute_offset(design, layout, part) for part in layout.parts}
    total_weights, pseudo_weights = design.compute_row_weights(), design.pseudo_weights
    level_weights = tuple(pseudo_weights.levels[factor.name] for factor in factors) if pseudo_weights else ()
    inner_weights = design.compute_row_weights(factors[0].name) if level_weights else total_weights

    is_huge = len(factors) == 1 and design.rows.row_count > max_resident_row_count

    def build_term_data(
        term: LoglikTerm, rows: Ints, bounds: Ints, dimensions: tuple[bool, ...], is_deferred: bool
    ) -> TermData:
        trials, weights = (None if array is None else array[rows] for array in (design.rows.trials, inner_weights))
        outer_indices = [factor.build_design(rows) for factor in factors[1:]]
        columns = DeferredColumns({key: builders[key] for key in term.predictor_keys}, rows)
        return TermData(
            term,
            SegmentIndex(bounds) if is_deferred else SegmentIndex(bounds).allocate_caches(),
            y[rows],
            trials,
            weights,
            columns if is_deferred else dict(columns),
            {PREDICTOR_KEYS[part]: offset[rows] for part, offset in offsets.items() if offset is not None},
            np.concatenate(outer_indices) if outer_indices else np.zeros((0, len(rows)), dtype=np.intp),
            dimensions,
            total_weights[rows] if level_weights and total_weights is not None else weights,
        )

    def build_block(indices: BlockIndices) -> Block:
        term_data, term_rows = [], []
        for term, row_mask, dimensions in zip(terms, row_masks, active_dimensions, strict=True):
            rows, bounds = indices.row_indices, indices.group_bounds
            if row_mask is not None:
                (selected,) = row_mask[rows].nonzero()
                rows, bounds = rows[selected], selected.searchsorted(bounds)
            term_data.append(build_term_data(term, rows, bounds, dimensions, is_huge and not indices.is_sampled))
            term_rows.append(rows)
        return Block(indices.level_indices, tuple(term_data), tuple(term_rows), indices.is_sampled)

    if factors:
        latent_counts = [factor.latent_count for factor in factors]
        used_mask = row_masks[0] if len(terms) == 1 else None
        partition = partition_groups(
            factors[0].codes, factors[0].level_count, latent_counts, max(column_count, 1), y > 0, used_mask
        )
        if is_huge:
            index_type = np.min_scalar_type(design.rows.row_count)
            partition = [replace(each, row_indices=each.row_indices.astype(index_type)) for each in partition]
    else:
        partition = partition_rows(design.rows.row_count)
    return lambda: SubmodelData(
        np.concatenate(parameter_indices),
        predictors,
        factors,
        class_count,
        tuple(map_blocks(build_block, partition, is_long_lived=True)),
        level_weights,
    )


def split_predictor_keys(spec: Spec, layout: Layout) -> list[str]:
    """Return the predictor keys of each submodel. Occurrence is one if it shares no term, latent or parameter."""
    keys, occurrence_key = "".join(PREDICTOR_KEYS[part] for part in spec.parts), PREDICTOR_KEYS["occurrence"]
    occurrence_key_sets = {
        term.predictor_keys for term in spec.distribution.terms if occurrence_key in term.predictor_keys
    }
    if occurrence_key_sets != {occurrence_key} or not layout.is_linear:
        return [keys]
    patterns = [(layout.structured[name].pattern, list(term.parts)) for name, term in spec.structured.items()]
    for name, structure in layout.factors.items():
        patterns.append((structure.pattern, [effect.part for effect in spec.factors[name].effects]))
    for pattern, parts in patterns:
        mask = np.array(parts) == "occurrence"
        if (pattern[mask].any(axis=0) & pattern[~mask].any(axis=0)).any():
            return [keys]
    return [keys.replace(occurrence_key, ""), occurrence_key]


def select_terms(
    design: Design, predictor_keys: str, separated_masks: Mapping[int, Flags]
) -> tuple[list[LoglikTerm], list[Flags | None]]:
    """Return the terms that depend only on `predictor_keys`, and each one's row mask (`None` for all rows)."""
    assert design.y is not None
    terms, row_masks = [], []
    for index, term in enumerate(design.spec.distribution.terms):
        if set(term.predictor_keys) <= set(predictor_keys):
            row_mask = get_term_mask(term, design.y)
            if index in separated_masks:
                row_mask = ~separated_masks[index] if row_mask is None else row_mask & ~separated_masks[index]
            terms.append(term)
            row_masks.append(row_mask)
    return terms, row_masks


def _build_factors(design: Design, layout: Layout, predictor_keys: str) -> tuple[IidTerm, ...]:
    factors = []
    for name, structure in layout.factors.items():
        spec = design.spec.factors[name]
        effect_mask = np.array([PREDICTOR_KEYS[effect.part] in predictor_keys for effect in spec.effects])
        pattern = structure.pattern & effect_mask[:, np.newaxis]
        (latent_indices,) = pattern.any(axis=0).nonzero()
        if len(latent_indices):
            factors.append(IidTerm(name, design.rows.codes[name], len(spec.levels), latent_indices))
    factors.sort(key=lambda factor: (-factor.level_count, -factor.latent_count, factor.name))
    for index in range(2, len(factors)):
        factors[index] = replace(factors[index], first_effect_index=factors[index - 1].effect_slice.stop)
    return tuple(factors)


def _find_active_dimensions(
    terms: list[LoglikTerm], predictors: Mapping[str, PredictorLayout], inner_count: int
) -> list[tuple[bool, ...]]:
    """Return, for each term, the dimensions of the inner grid on which it depends.

    The node transform is lower triangular, so these are its latents and the earlier latents coupled to them.
    """
    latent_sets = [
        {index - 1 for key in term.predictor_keys for index, _ in predictors[key].runs if index} for term in terms
    ]
    active_dimensions = []
    for latents in latent_sets:
        coupled = set().union(*(other for other in latent_sets if other & latents))
        active_dimensions.append(tuple(latent in coupled and latent <= max(latents) for latent in range(inner_count)))
    return active_dimensions
