"""The rows, columns and components of one independent submodel."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from hurdlemix.arrays import Flags, Floats, Ints
from hurdlemix.design.types import Design
from hurdlemix.latent.process import Resolution
from hurdlemix.likelihood.gaussian.components import (
    DenseComponent,
    build_dense_components,
    build_sparse_components,
    select_columns,
    select_latent_keys,
)
from hurdlemix.likelihood.gaussian.prior import DenseColumns, PredictorPrior, SparsePrior
from hurdlemix.likelihood.gaussian.row_terms import RowTerm
from hurdlemix.likelihood.gaussian.structure import SparseStructure
from hurdlemix.likelihood.layout import PART_BY_KEY, Layout
from hurdlemix.likelihood.predictors import compute_offset
from hurdlemix.likelihood.submodel import select_terms

MEAN_KEYS = "co"


@dataclass(frozen=True)
class FixedEffects:
    """One predictor's whitened columns."""

    parameter_slice: slice
    columns: Floats  # (parameter_count, row_count)
    offset: Floats | float
    is_constant: bool

    def compute_predictor(self, linear_parameters: Floats) -> Any:
        """Return the predictor at each row, or a scalar if it is constant."""
        if self.is_constant:
            return linear_parameters[self.parameter_slice] @ self.columns[:, 0]
        return linear_parameters[self.parameter_slice] @ self.columns + self.offset


class LatentSubmodel:
    """The part of a model that depends on `predictor_keys`. Indices of parameters refer to the linear parameters.

    Args:
        design: The data.
        layout: The parameters.
        predictor_keys: From `split_predictor_keys`.
        separated_masks: By term index, the rows that separation removes.
        resolutions: By Matern term, the knots, unless the formula sets them.
        is_restricted: Whether increments of the count and occurrence coefficients are latent, with a flat prior.
        keeps_unused_nodes: Whether an exact field has the locations of other rows too, as a posterior needs.
    """

    def __init__(
        self,
        design: Design,
        layout: Layout,
        predictor_keys: str,
        separated_masks: Mapping[int, Flags],
        resolutions: Mapping[str, Resolution],
        is_restricted: bool = False,
        keeps_unused_nodes: bool = False,
    ) -> None:
        spec, rows = design.spec, design.rows
        self.latent_keys = latent_keys = select_latent_keys(spec, predictor_keys)
        self.terms, row_indices = _build_terms(design, predictor_keys, latent_keys, separated_masks)
        self.row_count = rows.row_count if isinstance(row_indices, slice) else len(row_indices)
        self.fixed = {
            key: _build_fixed_effects(design, layout, PART_BY_KEY[key], row_indices) for key in predictor_keys
        }
        self.components = components = build_sparse_components(
            design, layout, row_indices, latent_keys, resolutions, keeps_unused_nodes
        )
        self.structure = SparseStructure(components) if components else None
        if self.structure:
            self.structure.require_storable_pairs()
        dense = build_dense_components(spec, layout, rows, row_indices, latent_keys)
        self.is_restricted = is_restricted
        self.mean_keys = mean_keys = [key for key in latent_keys if key in MEAN_KEYS]
        if is_restricted:
            dense += [DenseComponent(key, latent_keys.index(key), self.fixed[key].columns, None) for key in mean_keys]
        self.dense = DenseColumns(dense, len(latent_keys), self.row_count)

        indices = np.arange(layout.fixed_size)
        self.coefficient_indices = np.concatenate([indices[self.fixed[key].parameter_slice] for key in mean_keys])
        parameter_indices = [index for each in self.fixed.values() for index in indices[each.parameter_slice]]
        parameter_indices += [index for index, _ in self.dense.penalized]
        for component in components:
            parameter_indices += [*(each.parameter_index for each in component.loadings), *component.parameter_indices]
        self.parameter_indices = np.array(sorted(parameter_indices), dtype=np.intp)

    @property
    def node_count(self) -> int:
        return (self.structure.size if self.structure else 0) + len(self.dense.is_flat)

    @cached_property
    def sweep_cost(self) -> float:
        """The approximate cost of one factorisation and site update, in nanoseconds on one core."""
        row_cost = 300 * len(self.latent_keys) ** 2 + len(self.dense.is_flat) ** 2 / 5
        if not self.structure:
            return 1e6 + row_cost * self.row_count
        row_cost += 4 * sum(len(pair.first_slots) for pair in self.structure.pairs)
        return 1.5e6 + row_cost * self.row_count + self.structure.layout.estimate_cost()

    def build_prior(self, linear_parameters: Floats) -> PredictorPrior:
        mean = np.empty((len(self.latent_keys), self.row_count))
        for index, key in enumerate(self.latent_keys):
            mean[index] = self.fixed[key].compute_predictor(linear_parameters)
        sparse = SparsePrior(self.structure, linear_parameters, len(mean)) if self.structure else None
        return PredictorPrior(mean, sparse, self.dense, self.dense.get_scales(linear_parameters))

    def compute_fixed_predictors(self, linear_parameters: Floats) -> list[dict[str, Any]]:
        """Return, for each term, its predictors that have no latents."""
        keys = self.fixed.keys() - set(self.latent_keys)
        predictors = {key: self.fixed[key].compute_predictor(linear_parameters) for key in keys}
        return [term.select_fixed(predictors) for term in self.terms]


def _build_terms(
    design: Design, predictor_keys: str, latent_keys: str, separated_masks: Mapping[int, Flags]
) -> tuple[list[RowTerm], Ints | slice]:
    """Return the terms that have rows, and the rows of the design that any of them covers."""
    assert design.y is not None
    terms, masks = select_terms(design, predictor_keys, separated_masks)
    full_masks = [np.ones(design.rows.row_count, dtype=bool) if mask is None else mask for mask in masks]
    is_used = np.logical_or.reduce(full_masks)
    is_used[0] |= not is_used.any()  # one row without a term keeps every array non-empty
    row_indices = _convert_mask(is_used)
    row_terms = []
    for term, mask in zip(terms, full_masks, strict=True):
        if mask.any():
            selected, keys = _convert_mask(mask), "".join(key for key in latent_keys if key in term.predictor_keys)
            trials, weights = (
                None if each is None else each[selected] for each in (design.rows.trials, design.weights)
            )
            row_terms.append(
                RowTerm(
                    term,
                    _convert_mask(mask[row_indices]),
                    design.y[selected],
                    trials,
                    weights,
                    keys,
                    [latent_keys.index(key) for key in keys],
                    "".join(key for key in term.predictor_keys if key not in latent_keys),
                )
            )
    return row_terms, row_indices


def _convert_mask(mask: Flags) -> Ints | slice:
    return slice(None) if mask.all() else np.flatnonzero(mask)


def _build_fixed_effects(design: Design, layout: Layout, part: str, row_indices: Ints | slice) -> FixedEffects:
    basis, offset = layout.parts[part], compute_offset(design, layout, part)
    columns = basis.basis.T @ select_columns(design.rows.fixed[part], row_indices)
    is_constant = offset is None and len(columns) < 2 and bool((columns == columns[:, :1]).all())
    return FixedEffects(basis.slice, columns, 0.0 if offset is None else offset[row_indices], is_constant)
