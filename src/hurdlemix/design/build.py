"""Builds a model's design from its options and a table."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from hurdlemix.arrays import Floats
from hurdlemix.design import limits, screening
from hurdlemix.design.columns import (
    Labels,
    RowLocator,
    Values,
    drop_unused_levels,
    find_binary_values,
    read_column,
    to_floats,
    to_labels,
)
from hurdlemix.design.encoding import count_design_columns, make_read_only, make_rows
from hurdlemix.design.evaluation import EncoderState, Evaluator
from hurdlemix.design.exposures import compute_exposure_ranges
from hurdlemix.design.groups import find_groups
from hurdlemix.design.matrix import get_contrast
from hurdlemix.design.model_parser import parse_model
from hurdlemix.design.parsed_model import ParsedModel
from hurdlemix.design.positive_smooths import fit_positive_smooths
from hurdlemix.design.row_selection import read_weights, select_complete_rows
from hurdlemix.design.sampling import add_sampling_design
from hurdlemix.design.spec import make_spec
from hurdlemix.design.specification_checks import report_confounded_effects, report_offset_scale
from hurdlemix.design.structured import fit_structured_term, report_time_steps
from hurdlemix.design.tokens import FORMULA_VERSION
from hurdlemix.design.types import Design, MissingResponseRows, ModelMatrices, Options, Spec
from hurdlemix.tables import get_column_names, make_snapshot, to_series_dict
from hurdlemix.tables.ambiguities import check_distinct_labels


def build_design(
    options: Options, data: Any, *, response: bool = True, formula_version: int = FORMULA_VERSION
) -> Design:
    """Encode the complete rows of a table.

    Args:
        options: From `make_options`.
        data: A pandas, Polars or Arrow table, or a dict of columns.
        response: If False, the response column is ignored even if the table has it.
        formula_version: The version of the formula language; pass `spec.formula_version` to rebuild a saved fit.
    """
    model = parse_model(options, formula_version)
    response_name = model.response if response and model.response in get_column_names(data) else None
    value_columns = [name for name in (response_name, options.weights, options.trials) if name is not None]
    value_columns += options.sampling_weight_columns
    model_columns = [*value_columns, *model.predictors, *model.group_columns, *model.coordinate_columns]
    sampling_columns = [name for name in (options.cluster, options.strata) if name is not None]
    table, index = to_series_dict(data, [*model_columns, *sampling_columns])
    if formula_version > 1:
        for name in (*model.label_columns, *sampling_columns):
            check_distinct_labels(table[name])
    columns, row_indices, problems, missing_response = select_complete_rows(
        {name: table[name] for name in model_columns}, index, options, response_name
    )
    locator = RowLocator(index, row_indices)
    _coerce_column_types(model, columns, value_columns, table, locator)

    weights = None if options.weights is None else read_weights(options.weights, columns[options.weights], locator)
    spec, rows = _encode_training_rows(model, columns, locator, weights)
    problems += report_time_steps(spec)

    y, matrix_columns = None, _find_matrix_columns(spec, rows)
    if response_name is not None:
        y = matrix_columns[response_name] = columns[response_name] = screening.read_response(
            spec.distribution, response_name, columns[response_name], rows.trials, locator
        )
    for name, values in columns.items():
        if isinstance(values, Labels) and (problem := screening.report_similar_levels(name, values)):
            problems.append(problem)
    spec = replace(
        spec, exposure_ranges=compute_exposure_ranges(spec, rows), binary_values=_list_binary_values(spec, columns)
    )
    design = Design(
        spec=spec,
        rows=rows,
        y=y,
        weights=weights,
        columns=_copy_columns(columns, matrix_columns),
        kept_indices=None if row_indices is None else make_read_only(row_indices),
        index=index.copy(),
        source=make_snapshot(data),
        problems=(),
        missing_response=_add_weights(missing_response, spec.weight_column, index),
    )
    design = replace(design, problems=(*report_offset_scale(design), *report_confounded_effects(design), *problems))
    design = fit_positive_smooths(design)
    return add_sampling_design(design, table) if options.uses_sandwich else design


def _encode_training_rows(
    model: ParsedModel, columns: Mapping[str, Values], locator: RowLocator, weights: Floats | None
) -> tuple[Spec, ModelMatrices]:
    """Fit the levels, transforms and bases to `columns`, and return the spec with their model matrices."""
    evaluator = Evaluator(columns, locator, EncoderState({}, {}))
    evaluator.fit_state(model.expressions, (*model.multipliers, *model.coordinates), weights)
    if model.formula_version > 1:
        evaluator.find_booleans(model.expressions)
    labels = {name: to_labels(columns[name]) for item in model.groupings.values() for name in item.variables}
    group_levels, group_codes, term_specs, term_rows = {}, {}, {}, {}
    for name, grouping in model.groupings.items():
        group_levels[name], codes = find_groups([labels[column] for column in grouping.variables])
        group_codes[name] = make_read_only(codes)
    for name, term in model.structured.items():
        term_specs[name], term_rows[name] = fit_structured_term(term, evaluator, model.options.matrices or {})
    predictors = _list_predictor_levels(model, columns, evaluator.encoder_state)
    spec = make_spec(model, evaluator.encoder_state, group_levels, predictors, term_specs)
    advice = "use fewer terms, or collapse repeated rows into weights"
    limits.check_cells(len(locator), count_design_columns(spec), advice)
    return spec, make_rows(spec, evaluator, group_codes, term_rows)


def _list_binary_values(spec: Spec, columns: Mapping[str, Values]) -> dict[str, tuple[float, float]]:
    numeric_names = [name for name, levels in spec.predictors.items() if levels is None]
    return {name: pair for name in numeric_names if (pair := find_binary_values(columns[name]))}


def _add_weights(rows: MissingResponseRows | None, column: str | None, index: pd.Index) -> MissingResponseRows | None:
    if rows is None or column is None:
        return rows
    values, _ = read_column(rows.frame[column])
    return replace(rows, weights=to_floats(column, values, RowLocator(index, rows.row_indices)))


def _coerce_column_types(
    model: ParsedModel,
    columns: dict[str, Values],
    value_columns: list[str],
    table: Mapping[str, pd.Series],
    locator: RowLocator,
) -> None:
    """Convert text to numbers in the columns that the model uses as numbers, and validate the other text."""
    nodes = [
        node for item in (*model.expressions, *model.multipliers, *model.coordinates) for node in item.iter_nodes()
    ]
    numeric_operands = [item for node in nodes if node.function not in ("C", "is") for item in node.covariates]
    numeric_operands += [item for coupled in model.structured.values() for item in coupled.term.locations]
    numeric_columns = {
        *value_columns,
        *(item.name for item in (*numeric_operands, *model.multipliers) if item.function == "column"),
    }
    bare_columns = {item.name: item.text for item in model.expressions if item.function == "column"}
    for name, values in columns.items():
        if not isinstance(values, Labels):
            continue
        if name in numeric_columns:
            columns[name] = to_floats(name, values, locator)
            continue
        is_categorical = isinstance(table[name].dtype, pd.CategoricalDtype)
        if is_categorical or locator.row_indices is not None:
            columns[name] = values = drop_unused_levels(values)
        if name in bare_columns and not is_categorical:
            screening.check_text_predictor(name, bare_columns[name], values, locator, model.formula_version)


def _list_predictor_levels(
    model: ParsedModel, columns: Mapping[str, Values], encoder_state: EncoderState
) -> dict[str, tuple[Any, ...] | None]:
    predictors: dict[str, tuple[Any, ...] | None] = {}
    for name in model.predictors:
        values = columns[name]
        if isinstance(values, Labels):
            predictors[name] = values.levels
        else:
            predictors[name] = (False, True) if values.dtype == bool else None
    for expression in reversed(model.expressions):  # the first expression of a column sets its level order
        inner = expression.operands[0] if expression.function == "C" else expression
        if (levels := encoder_state.levels.get(expression.text)) and inner.function == "column":
            reference = get_contrast(expression).get_reference_level(expression.name, levels)
            predictors[inner.name] = tuple(sorted(levels, key=lambda level: bool(level != reference)))
    return predictors


def _find_matrix_columns(spec: Spec, rows: ModelMatrices) -> dict[str, Floats]:
    """Return views of the design matrices' columns that equal a table column."""
    return {
        item.expression.name: rows.fixed[name][:, column_index]
        for name, part in spec.parts.items()
        for column_index, column_spec in enumerate(part.encoder.column_specs)
        for item in column_spec.components
        if len(column_spec.components) == 1
        and item.level_values is None
        and item.expression.function == "column"
        and item.column_index == 0
    }


def _copy_columns(columns: Mapping[str, Values], matrix_columns: Mapping[str, Any]) -> dict[str, Values]:
    """Detach the columns from the caller's table, reusing `matrix_columns` to avoid copies."""
    copied_columns: dict[str, Values] = {}
    for name, values in columns.items():
        if isinstance(values, Labels):
            copied_columns[name] = values
        else:
            copied_columns[name] = (
                matrix_columns[name] if name in matrix_columns and values.dtype == float else values.copy()
            )
    return copied_columns
