"""Assembles a `Spec` from a parsed model and its fitted encoder state."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from hurdlemix.design import limits
from hurdlemix.design.evaluation import EncoderState
from hurdlemix.design.expressions import Expression
from hurdlemix.design.formula import RightHandSide, TermExpressions
from hurdlemix.design.groups import GroupLevels
from hurdlemix.design.matrix import ColumnSpec, format_block_name, format_term_name, plan_columns
from hurdlemix.design.parsed_model import Grouping, ParsedModel
from hurdlemix.design.smooths import SmoothSpec
from hurdlemix.design.types import Effect, FactorSpec, PartSpec, SmoothTermSpec, Spec, StructuredSpec, Term
from hurdlemix.errors import DataError, FormulaError, format_names


@dataclass(frozen=True)
class PartEncoder:
    column_specs: tuple[ColumnSpec, ...]
    offsets: tuple[Expression, ...]
    encoder_state: EncoderState  # one object for the whole model


@dataclass(frozen=True)
class FactorEncoder:
    column_specs: tuple[ColumnSpec, ...]
    groups: GroupLevels


@dataclass(frozen=True)
class SmoothEncoder:
    expression: Expression
    block_index: int
    positive_smooth: SmoothSpec | None = None  # replaces the encoder state's; see `positive_smooths`


def make_spec(
    model: ParsedModel,
    encoder_state: EncoderState,
    groups: Mapping[str, GroupLevels],
    predictors: Mapping[str, tuple[Any, ...] | None],
    structured: Mapping[str, StructuredSpec],
) -> Spec:
    plans: dict[tuple[TermExpressions, ...], list[list[ColumnSpec]]] = {}
    for side in model.sides.values():
        for terms in (side.terms, *(random_term.terms for random_term in side.random_terms)):
            if terms not in plans:
                plans[terms] = plan_columns(terms, encoder_state)
    parts = {name: _make_part_spec(side, plans[side.terms], encoder_state) for name, side in model.sides.items()}
    if (shape_term := model.distribution.family.shape_term) is not None:
        parts["shape"] = replace(parts["shape"], columns=(shape_term,))
    factors = {
        name: _make_factor_spec(name, grouping, groups[name], plans) for name, grouping in model.groupings.items()
    }
    smooths = {
        smooth.name: smooth
        for part, side in model.sides.items()
        for smooth in _make_smooth_specs(part, side, parts[part], encoder_state)
    }
    return Spec(
        model.options,
        model.distribution,
        model.response,
        parts,
        factors,
        predictors,
        model.formula_version,
        structured=structured,
        smooths=smooths,
    )


def _make_smooth_specs(
    part: str, side: RightHandSide, part_spec: PartSpec, encoder_state: EncoderState
) -> list[SmoothTermSpec]:
    specs = []
    terms = {term.name: term for term in part_spec.terms}
    for expression in side.smooths:
        smooth = encoder_state.smooths[expression.text]
        for index, level in enumerate(smooth.block_levels if smooth.penalized_count else ()):
            start = index * smooth.unpenalized_count
            specs.append(
                SmoothTermSpec(
                    name=f"{part}:{format_block_name(expression, level)}",
                    part=part,
                    penalized_count=smooth.penalized_count,
                    term=expression.name,
                    columns=terms[expression.name].columns[start : start + smooth.unpenalized_count],
                    level=level,
                    encoder=SmoothEncoder(expression, index),
                )
            )
    if (column_count := sum(item.penalized_count for item in specs)) > limits.MAX_SMOOTH_COLUMN_COUNT:
        raise DataError(
            f"The smooths of the {part} part have {column_count:,} penalised columns, past the limit of "
            f"{limits.MAX_SMOOTH_COLUMN_COUNT:,}: lower k, or use fewer smooths."
        )
    return specs


def _make_part_spec(side: RightHandSide, plan: list[list[ColumnSpec]], encoder_state: EncoderState) -> PartSpec:
    column_specs: list[ColumnSpec] = []
    terms = []
    for term, columns in zip(side.terms, plan, strict=True):
        column_indices = tuple(range(len(column_specs), len(column_specs) + len(columns)))
        variables = frozenset(name for expression in term for name in expression.variables)
        terms.append(
            Term(format_term_name(term), column_indices, frozenset(expression.name for expression in term), variables)
        )
        column_specs += columns
    encoder = PartEncoder(tuple(column_specs), side.offsets, encoder_state)
    return PartSpec(side.source.text, tuple(column_spec.name for column_spec in column_specs), tuple(terms), encoder)


def _make_factor_spec(
    name: str,
    grouping: Grouping,
    groups: GroupLevels,
    plans: Mapping[tuple[TermExpressions, ...], list[list[ColumnSpec]]],
) -> FactorSpec:
    effects_by_part: dict[str, dict[str, tuple[Effect, ColumnSpec]]] = {"count": {}, "occurrence": {}}
    block = -1
    for part, random_term in grouping.random_terms:
        for i, column_spec in enumerate(column_spec for term in plans[random_term.terms] for column_spec in term):
            if column_spec.name in effects_by_part[part]:
                raise FormulaError(
                    f"The {part} part gives {name!r} the random effect {column_spec.name!r} twice: a bar has an "
                    f"intercept unless it starts with 0, so write (1 | {name}) + (0 + x | {name})."
                )
            block += i == 0 or not random_term.correlated
            effects_by_part[part][column_spec.name] = Effect(part, column_spec.name, block), column_spec
        if len(effects_by_part[part]) > limits.MAX_EFFECT_COUNT:
            raise FormulaError(
                f"The {part} part gives {name!r} {len(effects_by_part[part])} random effects, past the limit "
                f"of {limits.MAX_EFFECT_COUNT}: for a factor f with many levels, write (1 | {name}/f)."
            )
    count, occurrence = effects_by_part.values()
    if grouping.coupling == "shared":
        if count.keys() != occurrence.keys():
            raise FormulaError(
                f"Shared coupling needs the same random terms for {name!r} in both parts, but the count part has "
                f"{format_names(count)} and the occurrence part has {format_names(occurrence)}: match them, or use "
                "coupling='correlated'."
            )
        occurrence = {term: occurrence[term] for term in count}
    if not count and not occurrence:
        raise FormulaError(f"The random term for {name!r} makes no column: remove it.")
    effects, column_specs = zip(*count.values(), *occurrence.values(), strict=True)
    levels = groups.format_labels().rename(name)
    return FactorSpec(name, grouping.variables, levels, effects, grouping.coupling, FactorEncoder(column_specs, groups))
