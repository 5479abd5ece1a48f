"""Expands the operators between formula terms (Wilkinson and Rogers, 1973), with R's meanings and precedence."""

from collections import deque
from collections.abc import Hashable, Iterable
from itertools import chain
from typing import Any

from hurdlemix.design import limits
from hurdlemix.design.expressions import Expression
from hurdlemix.design.tokens import FormulaSource
from hurdlemix.errors import FormulaError, suggest_name

Interaction = tuple[Any, ...]  # the operands that one term multiplies; empty for the intercept
TermSet = dict[frozenset[Any], Interaction]  # in order of appearance; the key makes a:b equal to b:a

_PRECEDENCE = {"*": 1, "/": 1, "%in%": 2, ":": 3, "^": 4, "**": 4}
_VERSION_1_PRECEDENCE = _PRECEDENCE | {"%in%": 1}


def expand_terms(source: FormulaSource, symbols: list[Hashable]) -> list[Interaction]:
    """Return the terms of one side of a formula, in increasing order of interaction.

    Args:
        source: The formula that the symbols come from.
        symbols: A valid sequence of operands and strings. The strings are operators, brackets and numerals.
    """
    terms = _TermParser(source, symbols).parse_sum(_make_term_set([()])).values()
    if len(terms) > limits.MAX_TERM_COUNT:
        raise FormulaError(f"The formula expands to {len(terms):,} terms; the limit is {limits.MAX_TERM_COUNT:,}.")
    if any(len(term) > limits.MAX_INTERACTION_ORDER for term in terms):
        raise FormulaError(
            f"The formula has an interaction of more than the limit of {limits.MAX_INTERACTION_ORDER} factors."
        )
    return sorted(terms, key=len)


def _make_term_set(terms: Iterable[Iterable[Any]]) -> TermSet:
    term_set: TermSet = {}
    for term in terms:
        operands = tuple(dict.fromkeys(term))
        term_set.setdefault(frozenset(operands), operands)
    return term_set


def _join_terms(*term_sets: TermSet) -> TermSet:
    joined = dict(term_sets[0])
    for term_set in term_sets[1:]:
        joined.update({key: term for key, term in term_set.items() if key not in joined})
    return joined


class _TermParser:
    """A precedence-climbing parser that expands each operator as it is read."""

    def __init__(self, source: FormulaSource, symbols: list[Hashable]) -> None:
        self._source = source
        self._precedence = _VERSION_1_PRECEDENCE if source.version == 1 else _PRECEDENCE
        self._symbols: deque[Any] = deque(chain.from_iterable(("-", "1") if s == "0" else (s,) for s in symbols))
        self._symbols.append(")")
        self._product_count = 0

    def parse_sum(self, terms: TermSet) -> TermSet:
        """Add and remove terms up to the next closing bracket, which is consumed."""
        while self._symbols[0] != ")":
            is_removal = False
            while self._symbols[0] in ("+", "-"):
                is_removal ^= self._symbols.popleft() == "-"
            operand = self._parse_product(min_precedence=1)
            terms = self._remove_terms(terms, operand) if is_removal else _join_terms(terms, operand)
        self._symbols.popleft()
        return terms

    def _parse_product(self, min_precedence: int) -> TermSet:
        symbol = self._symbols.popleft()
        terms = self.parse_sum({}) if symbol == "(" else _make_term_set([() if symbol == "1" else (symbol,)])
        while (precedence := self._precedence.get(self._symbols[0], 0)) >= min_precedence:
            operator = self._symbols.popleft()
            if operator in ("^", "**"):
                terms = self._raise_to_power(terms, int(self._symbols.popleft()))
            else:
                terms = self._apply_operator(operator, terms, self._parse_product(precedence + 1))
        return terms

    def _apply_operator(self, operator: str, left: TermSet, right: TermSet) -> TermSet:
        if self._source.version == 1:
            if operator == "%in%":
                operator, left, right = "/", right, left
        elif not left or not right or frozenset() in left or frozenset() in right:
            raise FormulaError(
                f"In {self._source.quoted}, each side of {operator!r} must hold terms and no intercept: "
                "write the 1 or 0 as a term of its own, and put arithmetic inside I()."
            )
        match operator:
            case ":":
                return self._multiply_terms(left, right)
            case "*":
                return _join_terms(left, right, self._multiply_terms(left, right))
            case "/":
                return _join_terms(left, self._multiply_terms(_make_term_set([chain(*left.values())]), right))
        return self._multiply_terms(left, _make_term_set([chain(*right.values())]))

    def _raise_to_power(self, base: TermSet, exponent: int) -> TermSet:
        terms = base
        for _ in range(exponent - 1):
            terms = self._multiply_terms(terms, base)
        return terms

    def _multiply_terms(self, left: TermSet, right: TermSet) -> TermSet:
        self._product_count += len(left) * len(right)
        if self._product_count > limits.MAX_PRODUCT_COUNT:
            raise FormulaError(
                f"Expanding the formula would form more than the limit of {limits.MAX_PRODUCT_COUNT:,} products: "
                "ask for fewer interactions."
            )
        return _make_term_set(first + second for first in left.values() for second in right.values())

    def _remove_terms(self, terms: TermSet, removed: TermSet) -> TermSet:
        """Subtract terms. Every name in `removed` must take part in a term that is present."""
        used_operands = frozenset().union(*(removed.keys() & terms.keys()))
        for term in removed.values() if self._source.version > 1 else ():
            if all(isinstance(operand, Expression) for operand in term) and not used_operands.issuperset(term):
                names = [
                    ":".join(operand.name for operand in other if isinstance(operand, Expression))
                    for other in (term, *terms.values())
                ]
                raise FormulaError(
                    f"The formula {self._source.quoted} subtracts {names[0]!r}, which is not among the terms before "
                    f"it: correct it or leave it out.{suggest_name(names[0], names[1:])}"
                )
        return {key: term for key, term in terms.items() if key not in removed}
