"""A model's parsed formulas, before any data is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from hurdlemix.design.expressions import Expression
from hurdlemix.design.formula import (
    RandomTerm,
    RightHandSide,
)
from hurdlemix.design.structured_terms import StructuredTerm
from hurdlemix.design.types import Options
from hurdlemix.distributions import Distribution


@dataclass(frozen=True)
class Grouping:
    """One grouping factor's random terms, each with the part that it is in."""

    variables: tuple[str, ...]
    random_terms: tuple[tuple[str, RandomTerm], ...]
    coupling: str

    @property
    def is_in_both_parts(self) -> bool:
        return len({part for part, _ in self.random_terms}) == 2


@dataclass(frozen=True)
class CoupledTerm:
    """A structured term, with the parts that have it."""

    term: StructuredTerm
    parts: tuple[str, ...]
    coupling: str

    @property
    def is_in_both_parts(self) -> bool:
        return len(self.parts) == 2


@dataclass(frozen=True)
class ParsedModel:
    """The parsed formulas and distribution of a model."""

    options: Options
    distribution: Distribution
    response: str | None
    sides: Mapping[str, RightHandSide]
    groupings: Mapping[str, Grouping]
    structured: Mapping[str, CoupledTerm]
    formula_version: int

    @property
    def has_latent_terms(self) -> bool:
        return bool(self.structured) or any(side.smooths for side in self.sides.values())

    @property
    def coupled_names(self) -> list[str]:
        """The grouping factors and structured terms that both parts have."""
        items: dict[str, Grouping | CoupledTerm] = {**self.groupings, **self.structured}
        return [name for name, item in items.items() if item.is_in_both_parts]

    @cached_property
    def expressions(self) -> tuple[Expression, ...]:
        return tuple(dict.fromkeys(item for side in self.sides.values() for item in side.expressions))

    @cached_property
    def multipliers(self) -> tuple[Expression, ...]:
        """The numeric predictors that have no coefficient: the offsets, and the `by` of structured terms."""
        offsets = [item for side in self.sides.values() for item in side.offsets]
        return tuple(dict.fromkeys([*offsets, *filter(None, (item.term.by for item in self.structured.values()))]))

    @cached_property
    def coordinates(self) -> tuple[Expression, ...]:
        return tuple(dict.fromkeys(item for coupled in self.structured.values() for item in coupled.term.coordinates))

    @cached_property
    def coordinate_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for item in self.coordinates for name in item.variables))

    @cached_property
    def predictors(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for item in (*self.expressions, *self.multipliers) for name in item.variables))

    @cached_property
    def group_columns(self) -> tuple[str, ...]:
        groups = [item.variables for item in self.groupings.values()]
        groups += [item.term.group for item in self.structured.values()]
        return tuple(dict.fromkeys(name for group in groups for name in group))

    @cached_property
    def label_columns(self) -> tuple[str, ...]:
        """The columns whose values are labels whatever their type: grouping columns and the arguments of C()."""
        operands = (item.operands[0] for item in self.expressions if item.function == "C")
        return tuple(
            dict.fromkeys([*self.group_columns, *(item.name for item in operands if item.function == "column")])
        )
