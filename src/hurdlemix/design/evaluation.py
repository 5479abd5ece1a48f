"""Evaluates expressions on complete rows, and fits their state on the training rows."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design import limits
from hurdlemix.design.columns import (
    Labels,
    RowLocator,
    Values,
    format_canonical_label,
    make_level_index,
    match_levels,
    to_floats,
    to_labels,
)
from hurdlemix.design.expressions import BOOLEAN_OPERATORS, FUNCTIONS, OPERATORS, Expression
from hurdlemix.design.smooths import SmoothBlock, SmoothSpec, fit_smooth
from hurdlemix.design.transforms import TRANSFORMS, State
from hurdlemix.errors import DataError, format_names, suggest_name


@dataclass(frozen=True)
class EncoderState:
    """Transform parameters and factor levels fitted on the training rows, keyed by expression text."""

    states: dict[str, State]
    levels: dict[str, tuple[Any, ...]]  # only the expressions that are categorical
    booleans: set[str] = field(default_factory=set)  # the expressions coded as factors with levels False and True
    smooths: dict[str, SmoothSpec] = field(default_factory=dict)


class Evaluator:
    """Evaluates and caches expressions on one set of rows."""

    def __init__(self, columns: Mapping[str, Values], locator: RowLocator, encoder_state: EncoderState) -> None:
        self.columns = columns
        self.locator = locator
        self.encoder_state = encoder_state
        self._bases: dict[Expression, list[Floats]] = {}
        self._codes: dict[Expression, Ints] = {}
        self._blocks: dict[SmoothSpec, list[SmoothBlock]] = {}

    def fit_state(
        self, expressions: Collection[Expression], numeric_expressions: Iterable[Expression], weights: Floats | None
    ) -> None:
        """Fit the state of `expressions`, and of `numeric_expressions`, which are never coded as factors."""
        for expression in (*expressions, *numeric_expressions):
            for node in expression.iter_nodes():
                if node.function in TRANSFORMS and node.text not in self.encoder_state.states:
                    self._fit_transform(node, np.ones(len(self.locator)) if weights is None else weights)
                elif node.function == "is":
                    self._check_label(node)
        for expression in expressions:
            is_column = expression.function == "column"
            if expression.function == "C" or (is_column and isinstance(self.columns[expression.name], Labels)):
                self._fit_levels(expression)
        for expression in expressions:
            if expression.function == "s":
                self._fit_smooth(expression, weights)

    def find_booleans(self, expressions: Iterable[Expression]) -> None:
        """Record the expressions whose values are booleans, so that they are coded as factors."""
        for expression in expressions:
            inner = expression
            while inner.function == "I":
                inner = inner.operands[0]
            values = self.columns[inner.name] if inner.function == "column" else None
            if inner.function in BOOLEAN_OPERATORS or (isinstance(values, np.ndarray) and values.dtype == bool):
                self.encoder_state.booleans.add(expression.text)

    def compute_basis(self, expression: Expression) -> list[Floats]:
        """Return the columns of a numeric expression, which must be finite. A boolean x gives x and 1 - x."""
        if expression not in self._bases and expression.function == "s":
            blocks = self.compute_blocks(expression)
            self._bases[expression] = [column for block in blocks for column in block.unpenalized.T]
        if expression not in self._bases:
            columns = (
                [self._evaluate_numbers(expression)]
                if expression.column_suffixes is None
                else self._apply_transform(expression)
            )
            for values in columns:
                self._require_finite(expression, values)
            if expression.text in self.encoder_state.booleans:
                self._require_boolean(expression, columns[0])
                columns.append(1 - columns[0])
            self._bases[expression] = columns
        return self._bases[expression]

    def compute_blocks(self, smooth: Expression, spec: SmoothSpec | None = None) -> list[SmoothBlock]:
        """Return a smooth's columns, one block for each level of a `by` factor; by default the encoder state's."""
        spec = spec or self.encoder_state.smooths[smooth.text]
        if spec not in self._blocks:
            self._blocks[spec] = spec.build_blocks(*self.evaluate_smooth_inputs(smooth))
        return self._blocks[spec]

    def compute_codes(self, expression: Expression) -> Ints:
        """Return each row's index into the fitted levels of a categorical expression."""
        if expression not in self._codes:
            self._codes[expression] = self._match_levels(
                expression, self._evaluate_labels(expression), "that the model was not fitted to"
            )
        return self._codes[expression]

    def _match_levels(self, expression: Expression, labels: Labels, reason: str) -> Ints:
        levels = self.encoder_state.levels[expression.text]
        codes = match_levels(labels.categories, make_level_index(levels)).astype(np.int16)[labels.codes]
        if (codes < 0).any():
            row = int(codes.argmin())
            raise DataError(
                f"{expression.name!r} has the level {str(labels[row])!r} in {self.locator.format_row(row)}, "
                f"one {reason}: use {format_names(levels)}.{suggest_name(labels[row], levels)}"
            )
        return codes

    def _fit_transform(self, node: Expression, weights: Floats) -> None:
        x = self.compute_basis(node.operands[0])[0]
        try:
            with np.errstate(all="ignore"):
                state = TRANSFORMS[node.function].fit_state(x, weights, node.settings)
            if not np.isfinite(state).all():
                raise ValueError("its values are too large, so rescale the column")
        except ValueError as error:
            raise DataError(f"Cannot compute {node.text!r}: {error}.") from None
        self.encoder_state.states[node.text] = state

    def _fit_smooth(self, smooth: Expression, weights: Floats | None) -> None:
        covariates, by = self.evaluate_smooth_inputs(smooth)
        column_count = smooth.settings["k"] * (len(by.categories) if isinstance(by, Labels) else 1)
        if column_count > limits.MAX_SMOOTH_COLUMN_COUNT:
            raise DataError(
                f"{smooth.text!r} would have {column_count:,} columns, past the limit of "
                f"{limits.MAX_SMOOTH_COLUMN_COUNT:,}: lower k, or merge levels of its by factor."
            )
        limits.check_cells(len(covariates), column_count, f"lower k in {smooth.text!r}")
        try:
            spec, blocks = fit_smooth(
                covariates, bs=smooth.settings["bs"], k=smooth.settings["k"], by=by, weights=weights
            )
        except ValueError as error:
            raise DataError(f"Cannot compute {smooth.text!r}: {error}.") from None
        self.encoder_state.smooths[smooth.text], self._blocks[spec] = spec, blocks

    def evaluate_smooth_inputs(self, smooth: Expression) -> tuple[Floats, Values | None]:
        """Return a smooth's covariates, of shape (row_count, covariate_count), and its `by`."""
        covariates = np.column_stack([self.compute_basis(item)[0] for item in smooth.covariates])
        if (by := smooth.by) is None:
            return covariates, None
        if by.text not in self.encoder_state.levels:
            return covariates, self.compute_basis(by)[0]
        levels = make_level_index(self.encoder_state.levels[by.text])
        return covariates, Labels(self.compute_codes(by), levels, self._evaluate_labels(by).ordered)

    def _fit_levels(self, expression: Expression) -> None:
        labels = self._evaluate_labels(expression)
        if len(labels.categories) > limits.MAX_COLUMN_COUNT:
            raise DataError(
                f"{expression.name!r} has {len(labels.categories):,} levels, past the limit of "
                f"{limits.MAX_COLUMN_COUNT:,} columns a part: if it identifies groups, write "
                f"(1 | {expression.variables[0]}) instead."
            )
        levels = list(labels.levels)
        order = expression.settings.get("levels")
        if order is None:
            self._codes[expression] = labels.codes
        else:
            level_indices = match_levels(make_level_index(dict.fromkeys(order)), labels.categories)
            if not (level_indices >= 0).any():
                raise DataError(
                    f"None of the levels listed in {expression.text!r} is in the data: use {format_names(levels)}."
                )
            levels = [levels[index] for index in dict.fromkeys(level_indices[level_indices >= 0])]
        self.encoder_state.levels[expression.text] = tuple(levels)
        if order is not None:
            self._codes[expression] = self._match_levels(expression, labels, "that it does not list")

    def _check_label(self, node: Expression) -> None:
        levels = [format_canonical_label(level) for level in self._evaluate_labels(node.operands[0]).categories]
        for label in node.settings["labels"]:
            if isinstance(label, str) and label not in levels:
                raise DataError(
                    f"In {node.text!r}, no row has {label!r}: use {format_names(levels)}.{suggest_name(label, levels)}"
                )

    def _evaluate_labels(self, expression: Expression) -> Labels:
        inner = expression.operands[0] if expression.function == "C" else expression
        values = self._evaluate_expression(inner)
        if not isinstance(values, Labels):
            self._require_finite(inner, values)
        return to_labels(values)

    def _evaluate_numbers(self, expression: Expression) -> Floats:
        return to_floats(expression.name, self._evaluate_expression(expression), self.locator)

    def _apply_transform(self, expression: Expression) -> list[Floats]:
        x = self.compute_basis(expression.operands[0])[0]
        with np.errstate(all="ignore"):
            return TRANSFORMS[expression.function].apply(
                x, self.encoder_state.states[expression.text], expression.settings
            )

    def _evaluate_expression(self, expression: Expression) -> Values:
        function, operands, settings = expression.function, expression.operands, expression.settings
        if function == "column":
            return self.columns[expression.name]
        if function == "constant":
            return np.broadcast_to(settings["value"], len(self.locator))
        if function == "is":
            labels = self._evaluate_labels(operands[0])
            selected = {*settings["labels"], *map(format_canonical_label, settings["labels"])}
            matches = [
                (level in selected or format_canonical_label(level) in selected) == settings["equal"]
                for level in labels.levels
            ]
            return np.array(matches, dtype=bool)[labels.codes]
        if function == "I":
            return self._evaluate_expression(operands[0])
        if function in TRANSFORMS:
            return self._apply_transform(expression)[0]
        arguments = [self._evaluate_numbers(operand) for operand in operands]
        with np.errstate(all="ignore"):
            result = (FUNCTIONS.get(function) or OPERATORS[function])(*arguments)
        if result.dtype == bool:  # a comparison would hide an undefined argument
            for operand, argument in zip(operands, arguments, strict=True):
                self._require_finite(operand, argument)
        return result

    def _require_boolean(self, expression: Expression, values: Floats) -> None:
        invalid_mask = (values != 0) & (values != 1)
        if invalid_mask.any():
            row = int(invalid_mask.argmax())
            raise DataError(
                f"{expression.name!r} was fitted as a boolean, but is {values[row]:g} in "
                f"{self.locator.format_row(row)}: use True or False."
            )

    def _require_finite(self, expression: Expression, values: Floats) -> None:
        finite = np.isfinite(values)
        if not finite.all():
            row = int(finite.argmin())
            inputs = " and ".join(f"{name} is {self.columns[name][row]}" for name in expression.variables)
            where = f", where {inputs}" if inputs and expression.function != "column" else ""
            raise DataError(
                f"{expression.name!r} is {'undefined' if np.isnan(values[row]) else values[row]} in "
                f"{self.locator.format_row(row)}{where}: correct that row or leave it out."
            )
