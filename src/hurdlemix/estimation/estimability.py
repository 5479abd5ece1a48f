"""The parameters that the data can estimate, and the rows that separation removes from the fit."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from hurdlemix.arrays import Flags, Floats, Ints, is_broadcast
from hurdlemix.design.types import Design
from hurdlemix.estimation.rank import compute_column_space
from hurdlemix.estimation.separation import find_separation
from hurdlemix.likelihood.covariance import CovarianceParameterization, make_parameterization
from hurdlemix.likelihood.layout import Layout, PartBasis
from hurdlemix.likelihood.process_layout import make_process_layouts


@dataclass(frozen=True)
class Estimable:
    """The estimable parameters, and the rows that inform them.

    Attributes:
        layout: Of those parameters alone.
        term_masks: By index of log-likelihood term, the mask of rows whose likelihood is 1 in the limit.
        separated_masks: The same rows, by the part whose coefficients diverge.
        informative_masks: By part, the rows that inform it; `None` for all.
        squared_norms: By part, of its whitened columns over those rows.
    """

    layout: Layout
    term_masks: Mapping[int, Flags]
    separated_masks: Mapping[str, Flags]
    informative_masks: Mapping[str, Flags | None]
    squared_norms: Mapping[str, Floats]


def find_estimable(design: Design) -> Estimable:
    y, distribution, matrices = design.y, design.spec.distribution, design.rows.fixed
    assert y is not None
    is_positive, parent, is_inflated = y > 0, distribution.terms[0], distribution.zeros == "inflated"
    parts: dict[str, _PartSpace] = {}
    term_masks: dict[int, Flags] = {}
    count_mask = distribution.select_informative_rows("count", y)
    if "occurrence" in distribution.parts:
        signs: Ints = 2 * is_positive.view(np.int8) - 1
        if distribution.link.scales_positive_mean:  # a positive amount's likelihood falls as o diverges either way
            signs[is_positive] = 0
        parts["occurrence"] = _PartSpace(matrices["occurrence"], None, signs)
        if (mask := parts["occurrence"].separated_mask) is not None:
            term_masks[1] = mask
            if is_inflated:
                term_masks[2], count_mask = mask, is_positive | ~mask
    signs = parent.get_recession_signs(y, design.rows.trials) * parent.has_unit_limit
    parts["count"] = count = _PartSpace(matrices["count"], count_mask, signs)
    if (mask := count.separated_mask) is not None:
        term_masks[0] = mask
        if is_inflated:  # a zero that the parent makes certain does not inform the occurrence part either
            term_masks[2] = mask | term_masks.get(2, False)
            parts["occurrence"].remove_uninformative_rows(mask & ~is_positive)
    if (shape_signs := distribution.family.get_shape_recession_signs(y)) is not None:
        # These rows stay in the parent's term, which takes their shape at its limit.
        parts["shape"] = _PartSpace(matrices["shape"], distribution.select_informative_rows("shape", y), shape_signs)
    bases, start = {}, 0
    for name in distribution.parts:
        if name not in parts:
            parts[name] = _PartSpace(matrices[name], count.row_mask, None)
        bases[name] = parts[name].make_basis(start)
        start = bases[name].slice.stop
    layout = Layout(bases, make_structures(design, start, design.spec.options.classes))
    return Estimable(
        replace(layout, structured=make_process_layouts(design, layout.size)),
        term_masks,
        {name: part.separated_mask for name, part in parts.items() if part.separated_mask is not None},
        {name: part.row_mask for name, part in parts.items()},
        {name: part.space.squared_norms for name, part in parts.items()},
    )


def make_structures(design: Design, start: int, class_count: int | None) -> dict[str, CovarianceParameterization]:
    """Return each grouping factor's covariance parameterisation, with parameters from index `start` on."""
    structures = {}
    first_part = "occurrence" if design.spec.distribution.link.scales_positive_mean else "count"  # the costlier
    for name, factor in design.spec.factors.items():
        columns = design.rows.random[name]
        if is_broadcast(columns):
            moments = columns[:1].T @ columns[:1]
        else:
            weighted = columns if design.weights is None else columns * design.weights[:, np.newaxis]
            moments = weighted.T @ columns / design.nobs
        structures[name] = make_parameterization(factor, moments, class_count, start, first_part)
        start = structures[name].slice.stop
    return structures


class _PartSpace:
    """One part's column space over the whole table, then its informative rows, then those that are not separated."""

    def __init__(self, matrix: Floats, row_mask: Flags | None, signs: Ints | None) -> None:
        self.matrix, self.row_mask, self.separated_mask = matrix, row_mask, None
        self.space = self._table_space = compute_column_space(matrix, row_mask)
        if row_mask is not None and not self.space.is_independent.all():
            self._table_space = compute_column_space(matrix)
        self._recession_directions, self._informed_space = self.space.null_space[:, :0], self.space
        if signs is not None and (separation := find_separation(matrix, self.space.basis, signs, row_mask)):
            self.separated_mask, self._recession_directions = separation.row_mask, separation.directions
            self._remove_rows(separation.row_mask)

    def remove_uninformative_rows(self, mask: Flags) -> None:
        self._remove_rows(mask)
        self._informed_space = self.space if self.separated_mask is None else compute_column_space(self.matrix, ~mask)

    def _remove_rows(self, mask: Flags) -> None:
        self.row_mask = ~mask if self.row_mask is None else self.row_mask & ~mask
        self.space = compute_column_space(self.matrix, self.row_mask)

    def make_basis(self, start: int) -> PartBasis:
        table, informed, basis = self._table_space, self._informed_space, self.space.basis
        nonestimable = informed.null_space[:, table.is_independent[~informed.is_independent]]
        indices, is_aliased = slice(start, start + basis.shape[1]), ~table.is_independent
        return PartBasis(
            indices, basis, is_aliased, table.null_space, nonestimable, self._recession_directions, table.scale
        )
