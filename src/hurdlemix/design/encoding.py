"""Encodes table rows as model matrices, identically for training rows and new rows."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hurdlemix.arrays import Flags, Floats, Ints
from hurdlemix.design import limits
from hurdlemix.design.columns import (
    Labels,
    RowLocator,
    Values,
    combine_masks,
    make_level_index,
    match_levels,
    read_column,
    refuse_similar_labels,
    round_counts,
    to_floats,
    to_labels,
)
from hurdlemix.design.evaluation import Evaluator
from hurdlemix.design.matrix import ColumnSpec, fill_matrix
from hurdlemix.design.structured import encode_structured_rows, make_unlocated_rows, match_structured_levels
from hurdlemix.design.types import ModelMatrices, SmoothTermSpec, Spec, StructuredRows
from hurdlemix.errors import DataError
from hurdlemix.tables.frames import get_column_names, require_columns, to_frame


def encode_table(spec: Spec, data: Any, *, groups: bool = True) -> ModelMatrices:
    """Encode new data, with one matrix row for each table row.

    Args:
        spec: The fitted model's description.
        data: A table with the model's predictors. It needs no response.
        groups: If False, the grouping columns are not needed and every level code is -1. Nor are the coordinates and
            levels of structured terms: each row is then a separate unseen level.
    """
    predictor_columns = [*spec.predictors, *filter(None, [spec.options.trials])]
    grouping = [name for factor in spec.factors.values() for name in factor.variables] if groups else []
    terms = [item.encoder.term for item in spec.structured.values()] if groups else []
    grouping += [name for term in terms for name in term.group]
    coordinate_columns = [name for term in terms for name in term.coordinate_columns]
    require_columns(
        grouping + coordinate_columns, get_column_names(data), " To predict without groups, use scope='population'."
    )
    predictor_columns += coordinate_columns
    frame = to_frame(data, predictor_columns + grouping)
    column_data = {name: read_column(frame[name]) for name in frame.columns}
    codes = {
        name: factor.encoder.groups.match_rows(
            {column: _mask_missing_labels(*column_data[column]) for column in factor.variables}
        )
        if groups
        else np.full(len(frame), -1)
        for name, factor in spec.factors.items()
    }
    missing = combine_masks([column_data[name][1] for name in predictor_columns])
    row_indices = None if missing is None else np.flatnonzero(~missing)
    columns = {
        name: column_data[name][0] if row_indices is None else column_data[name][0][row_indices]
        for name in predictor_columns
    }
    limits.check_cells(len(frame), count_design_columns(spec), "predict for fewer rows at a time")
    evaluator = Evaluator(columns, RowLocator(frame.index, row_indices), spec.parts["count"].encoder.encoder_state)
    structured = {}
    for name, item in spec.structured.items():
        if groups:
            term_labels = {column: _mask_missing_labels(*column_data[column]) for column in item.encoder.term.group}
            term_codes = match_structured_levels(item.encoder, term_labels, len(frame))
            term_codes = term_codes if row_indices is None else term_codes[row_indices]
            structured[name] = encode_structured_rows(item.encoder, evaluator, term_codes)
        else:
            structured[name] = make_unlocated_rows(item, evaluator)
    rows = make_rows(spec, evaluator, {}, structured)
    for name, levels in spec.predictors.items():  # a label that is only compared, as in I(a == 'b'), may be new
        if levels is not None and isinstance(labels := columns[name], Labels) and labels.levels != levels:
            fitted_levels = make_level_index(levels)
            refuse_similar_labels(name, labels, fitted_levels, match_levels(labels.categories, fitted_levels))
    if missing is not None:
        complete = ~missing
        rows = map_arrays(rows, len(frame), lambda array: _insert_incomplete_rows(array, complete))
        structured = {
            name: _move_to_first_node(item, spec.structured[name].nodes, missing)
            for name, item in rows.structured.items()
        }
    return replace(rows, codes=codes, structured=structured)


def count_design_columns(spec: Spec) -> int:
    """Count the columns of the model's distinct matrices."""
    encoders = [item.encoder for item in spec.parts.values()] + [item.encoder for item in spec.factors.values()]
    penalized_counts = {item.encoder: item.penalized_count for item in spec.smooths.values()}
    return sum(map(len, {encoder.column_specs for encoder in encoders})) + sum(penalized_counts.values())


def make_rows(
    spec: Spec, evaluator: Evaluator, codes: Mapping[str, Ints], structured: Mapping[str, StructuredRows]
) -> ModelMatrices:
    row_count = len(evaluator.locator)
    matrices: dict[tuple[ColumnSpec, ...], Floats] = {}

    def get_matrix(column_specs: tuple[ColumnSpec, ...]) -> Floats:
        if column_specs not in matrices:
            matrices[column_specs] = make_read_only(fill_matrix(column_specs, evaluator))
        return matrices[column_specs]

    offset = {
        name: make_read_only(np.sum([evaluator.compute_basis(item)[0] for item in part.encoder.offsets], axis=0))
        for name, part in spec.parts.items()
        if part.encoder.offsets
    }
    fixed = {name: get_matrix(part.encoder.column_specs) for name, part in spec.parts.items()}
    random = {name: get_matrix(factor.encoder.column_specs) for name, factor in spec.factors.items()}
    trials = None
    if (name := spec.options.trials) is not None:
        trials = to_whole_numbers(name, evaluator.columns[name], evaluator.locator, 1, "leave out rows with no trials")
    smooths = {name: make_smooth_columns(item, evaluator) for name, item in spec.smooths.items()}
    complete = make_read_only(np.ones(row_count, dtype=bool))
    return ModelMatrices(row_count, fixed, offset, codes, random, trials, complete, structured, smooths)


def make_smooth_columns(smooth: SmoothTermSpec, evaluator: Evaluator) -> Floats:
    """Return the penalised columns, shape (row_count, penalized_count)."""
    blocks = evaluator.compute_blocks(smooth.encoder.expression, smooth.encoder.positive_smooth)
    return make_read_only(blocks[smooth.encoder.block_index].penalized)


def to_whole_numbers(name: str, values: Values, locator: RowLocator, min_value: int, advice: str) -> Floats:
    """Return a validated copy of a column of weights or trials."""
    numbers = round_counts(to_floats(name, values, locator))
    valid_mask = np.isfinite(numbers) & (numbers >= min_value) & (numbers == np.floor(numbers))
    if not valid_mask.all():
        row = int(valid_mask.argmin())
        value = numbers[row]
        defect = "negative" if value < 0 else "fractional" if value != np.floor(value) else "impossible"
        raise DataError(
            f"Column {name!r} must hold whole numbers of at least {min_value}, but {locator.format_row(row)} has the "
            f"{defect} value {value:.15g}: {advice}."
        )
    return make_read_only(numbers)


def map_arrays(rows: ModelMatrices, row_count: int, transform: Callable[[np.ndarray], np.ndarray]) -> ModelMatrices:
    """Apply `transform` once to each distinct array, so that shared matrices stay shared."""
    transformed: dict[int, np.ndarray] = {}

    def transform_once(array: np.ndarray) -> np.ndarray:
        if id(array) not in transformed:
            transformed[id(array)] = make_read_only(transform(array))
        return transformed[id(array)]

    def transform_all(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {name: transform_once(array) for name, array in arrays.items()}

    trials = None if rows.trials is None else transform_once(rows.trials)
    return ModelMatrices(
        row_count,
        transform_all(rows.fixed),
        transform_all(rows.offset),
        transform_all(rows.codes),
        transform_all(rows.random),
        trials,
        transform_once(rows.complete_mask),
        {
            name: StructuredRows(
                transform_once(item.coordinates),
                transform_once(item.codes),
                None if item.by is None else transform_once(item.by),
            )
            for name, item in rows.structured.items()
        },
        transform_all(rows.smooths),
    )


def make_read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def _mask_missing_labels(values: Values, missing: Flags | None) -> Labels:
    labels = to_labels(values)
    if missing is None:
        return labels
    return replace(labels, codes=np.where(missing, -1, labels.codes))


def _move_to_first_node(rows: StructuredRows, nodes: StructuredRows, mask: Flags) -> StructuredRows:
    """Give the rows in `mask` the code and coordinates of a fitted node, so that they add no node to a process."""
    coordinates = np.where(mask[:, np.newaxis], nodes.coordinates[0], rows.coordinates)
    return StructuredRows(coordinates, np.where(mask, nodes.codes[0], rows.codes), rows.by)


def _insert_incomplete_rows(array: np.ndarray, complete: Flags) -> np.ndarray:
    expanded = np.zeros((len(complete), *array.shape[1:]), dtype=array.dtype, order="F")
    expanded[complete] = array
    return expanded
