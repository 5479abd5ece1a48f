"""Expands terms into named columns and fills the design matrix, with formulaic's names and codings."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.design import limits
from hurdlemix.design.columns import format_canonical_label
from hurdlemix.design.contrasts import Contrast
from hurdlemix.design.evaluation import EncoderState, Evaluator
from hurdlemix.design.expressions import Expression
from hurdlemix.design.formula import TermExpressions
from hurdlemix.errors import DataError, FormulaError
from hurdlemix.runtime.threads import map_columns

# A subset of a term's expressions, each with True if it has the reduced-rank coding, which omits the constant.
CodedTerm = tuple[tuple[Expression, bool], ...]


@dataclass(frozen=True)
class ColumnComponent:
    """One column of one expression."""

    name: str
    expression: Expression
    column_index: int
    level_values: Floats | None = field(default=None, compare=False)  # its value at each level, if categorical


@dataclass(frozen=True)
class ColumnSpec:
    """A design column: a product, empty for the intercept."""

    components: tuple[ColumnComponent, ...]

    @property
    def name(self) -> str:
        return ":".join(component.name for component in self.components) or "Intercept"


def plan_columns(terms: tuple[TermExpressions, ...], encoder_state: EncoderState) -> list[list[ColumnSpec]]:
    """Return each term's columns, omitting those that earlier terms span."""
    codings = _select_full_rank_codings(terms, encoder_state)
    widths = [
        sum(math.prod(_count_columns(*item, encoder_state) for item in coded) for coded in term) for term in codings
    ]
    if sum(widths) > limits.MAX_COLUMN_COUNT:
        widest = format_term_name(terms[widths.index(max(widths))])
        raise DataError(
            f"The terms make {sum(widths):,} columns, past the limit of {limits.MAX_COLUMN_COUNT:,} a part: "
            f"{widest!r} alone makes {max(widths):,}, so drop it, merge its levels or make it a random effect."
        )
    used = dict.fromkeys(item for term in codings for coded in term for item in coded)
    choices = {item: _list_components(*item, encoder_state) for item in used}
    planned = [
        # The first expression varies fastest.
        [ColumnSpec(row[::-1]) for coded in term for row in itertools.product(*(choices[item] for item in coded[::-1]))]
        for term in codings
    ]
    names = [column_spec.name for term in planned for column_spec in term]
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise FormulaError(f"Two coefficients would both be named {repeated!r}: rename a column or a level.")
    return planned


def format_term_name(term: TermExpressions) -> str:
    return ":".join(expression.name for expression in term) or "Intercept"


def format_block_name(smooth: Expression, level: object) -> str:
    """Name a smooth, or its function for one level of a `by` factor."""
    return smooth.name if level is None else f"{smooth.name}[{format_canonical_label(level)}]"


def get_contrast(expression: Expression) -> Contrast:
    return expression.settings.get("contrasts") or Contrast()


def _select_full_rank_codings(terms: tuple[TermExpressions, ...], encoder_state: EncoderState) -> list[list[CodedTerm]]:
    spanned: set[frozenset[tuple[Expression, bool]]] = set()
    codings = []
    for term in terms:
        new = [coded for coded in _iter_subspaces(term, encoder_state) if frozenset(coded) not in spanned]
        spanned.update(map(frozenset, new))
        codings.append(_merge_subspaces(new))
    return codings


def _iter_subspaces(term: TermExpressions, encoder_state: EncoderState) -> Iterator[CodedTerm]:
    """A factor spans its contrasts and a constant, so a term spans every product of one or the other."""
    factor_texts = encoder_state.levels.keys() | encoder_state.booleans
    spans_intercept = [
        item.text in factor_texts or item.settings.get("include_intercept") or item.settings.get("intercept")
        for item in term
    ]
    alternatives = [
        [((item, True),), ()] if spans else [((item, False),)]
        for item, spans in zip(term, spans_intercept, strict=True)
    ]
    return (sum(choice, ()) for choice in itertools.product(*alternatives))


def _merge_subspaces(subspaces: list[CodedTerm]) -> list[CodedTerm]:
    """Join A with A times a factor's contrasts, giving A times all its levels, until no such pair is left."""
    merged: list[CodedTerm] = []
    for coded in sorted(subspaces, key=len):
        for other in merged:
            extra = set(coded) - set(other) if len(coded) == len(other) + 1 else set()
            if len(extra) == 1 and next(iter(extra))[1]:
                full_coding = tuple((item[0], False) if item in extra else item for item in coded)
                merged = _merge_subspaces([*(subspace for subspace in merged if subspace is not other), full_coding])
                break
        else:
            merged.append(coded)
    return merged


def _count_columns(expression: Expression, reduced: bool, encoder_state: EncoderState) -> int:
    if smooth := encoder_state.smooths.get(expression.text):
        return len(smooth.block_levels) * smooth.unpenalized_count
    if expression.text in encoder_state.booleans:
        return 2 - reduced
    return len(encoder_state.levels.get(expression.text) or expression.column_suffixes or [0]) - reduced


def _list_components(expression: Expression, reduced: bool, encoder_state: EncoderState) -> list[ColumnComponent]:
    name = expression.name
    if smooth := encoder_state.smooths.get(expression.text):
        # The unpenalised functions are the constant and the covariates, orthonormalised in that order.
        functions = ["Intercept", *(item.name for item in expression.covariates if expression.settings["bs"] != "cc")]
        names = [
            f"{format_block_name(expression, level)}[{function}]"
            for level in smooth.block_levels
            for function in functions[len(functions) - smooth.unpenalized_count :]
        ]
        return [ColumnComponent(label, expression, i) for i, label in enumerate(names)]
    if expression.text in encoder_state.levels:
        names, values = get_contrast(expression).build_coding(name, encoder_state.levels[expression.text], reduced)
        return [ColumnComponent(label, expression, i, values[i]) for i, label in enumerate(names)]
    if expression.text in encoder_state.booleans and not reduced:
        return [ColumnComponent(f"{name}[False]", expression, 1), ColumnComponent(f"{name}[True]", expression, 0)]
    if expression.column_suffixes is None:
        return [ColumnComponent(name, expression, 0)]
    suffixes = enumerate(expression.column_suffixes)
    return [ColumnComponent(f"{name}[{suffix}]", expression, i) for i, suffix in suffixes if i or not reduced]


def fill_matrix(column_specs: tuple[ColumnSpec, ...], evaluator: Evaluator) -> Floats:
    """Return the (row_count, column_count) design matrix in Fortran order, or for intercepts a broadcast of 1."""
    shape = len(evaluator.locator), len(column_specs)
    if not any(column_spec.components for column_spec in column_specs):
        return np.broadcast_to(1.0, shape)
    matrix = np.empty(shape, order="F")
    # Evaluated before the threads start, because the evaluator's cache is not thread-safe.
    sources = {
        item: _get_row_values(item, evaluator) for column_spec in column_specs for item in column_spec.components
    }

    def fill_column(column_index: int) -> None:
        out, column_spec = matrix[:, column_index], column_specs[column_index]
        if not column_spec.components:
            out.fill(1.0)
        for i, item in enumerate(column_spec.components):
            values = sources[item]
            if item.level_values is not None:
                values = item.level_values.take(values, mode="clip", out=None if i else out)
            if i:
                _multiply_in_place(out, values, column_spec)
            elif values is not out:
                out[:] = values

    map_columns(fill_column, range(len(column_specs)), len(matrix))
    return matrix


def _get_row_values(item: ColumnComponent, evaluator: Evaluator) -> np.ndarray:
    """Return each row's value, or its level index if the component is categorical."""
    if item.level_values is None:
        return evaluator.compute_basis(item.expression)[item.column_index]
    return evaluator.compute_codes(item.expression)


def _multiply_in_place(out: Floats, values: Floats, column_spec: ColumnSpec) -> None:
    try:
        with np.errstate(over="raise", under="ignore"):
            out *= values
    except FloatingPointError:
        raise DataError(f"The product {column_spec.name!r} overflows: rescale its columns.") from None
