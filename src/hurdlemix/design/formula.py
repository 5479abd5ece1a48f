"""Parses a formula into its response, fixed terms, offsets, random terms, structured terms and smooths."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from hurdlemix.design.expressions import Expression, make_column_expression, parse_expression, parse_smooth
from hurdlemix.design.structured_terms import SIGNATURES, StructuredTerm, parse_structured_term
from hurdlemix.design.term_algebra import Interaction, expand_terms
from hurdlemix.design.tokens import FormulaSource, Token, find_closing_bracket, quote_formula, tokenize_formula
from hurdlemix.errors import FormulaError

TermExpressions = tuple[Expression, ...]  # one term; empty for the intercept

_OPERATORS = ("+", "-", "*", "/", ":", "^", "**", "%in%")


@dataclass(frozen=True)
class RandomTerm:
    """A random term for one grouping factor."""

    terms: tuple[TermExpressions, ...]
    group: tuple[str, ...]
    correlated: bool


@dataclass(frozen=True)
class RightHandSide:
    """The right-hand side of a formula."""

    source: FormulaSource
    terms: tuple[TermExpressions, ...]  # the smooths are last
    offsets: tuple[Expression, ...]
    random_terms: tuple[RandomTerm, ...]
    structured_terms: tuple[StructuredTerm, ...]

    @property
    def smooths(self) -> tuple[Expression, ...]:
        return tuple(term[0] for term in self.terms if term and term[0].function == "s")

    @cached_property
    def expressions(self) -> tuple[Expression, ...]:
        """The expressions that its fixed and random terms multiply, and the `by` of each smooth."""
        terms = (*self.terms, *(term for random_term in self.random_terms for term in random_term.terms))
        by_expressions = [smooth.by for smooth in self.smooths if smooth.by is not None]
        return tuple(dict.fromkeys([*(expression for term in terms for expression in term), *by_expressions]))


@dataclass(frozen=True)
class _Offset:
    expression: Expression


@dataclass(frozen=True)
class _Smooth:
    expression: Expression


@lru_cache(maxsize=256)
def parse_formula(source: FormulaSource) -> tuple[str | None, RightHandSide]:
    """Return the response column, if there is one, and the right-hand side."""
    tokens = tokenize_formula(source.text)
    tildes = [i for i, token in enumerate(tokens) if token.text == "~"]
    if len(tildes) != 1 or tokens[tildes[0]].depth:
        raise FormulaError(f"The formula {source.quoted} needs exactly one '~', as in 'y ~ x' or '~ x'.")
    left, right = tokens[: tildes[0]], tokens[tildes[0] + 1 :]
    if left and (len(left) > 1 or left[0].kind != "name"):
        advice = "compute it as a column first, or put its name in backticks"
        if left[0].text == "cbind":
            advice = "for successes out of trials, name the successes and pass trials='column'"
        raise FormulaError(f"The response {quote_formula(source.text[: left[-1].end])} must be one column: {advice}.")
    _refuse_outer_bar(source, right)
    return (make_column_expression(left[0].text).name if left else None), _parse_right_hand_side(source, right)


@lru_cache(maxsize=256)
def convert_offsets_to_predictors(side: RightHandSide) -> RightHandSide:
    """Return `side` with each offset replaced by a term that has a coefficient."""
    if not side.offsets:
        return side
    text = side.source.text
    tokens = tokenize_formula(text)
    for i in reversed(range(len(tokens) - 1)):
        if (tokens[i].text, tokens[i + 1].text) == ("offset", "("):
            end = find_closing_bracket(tokens, i + 1)
            inner = text[tokens[i + 1].end : tokens[end].start].strip()
            is_term = end == i + 3 or (tokens[i + 2].kind == "name" and _find_call_end(tokens, i + 2) == end - 1)
            text = text[: tokens[i].start] + (inner if is_term else f"I({inner})") + text[tokens[end].end :]
    return _parse_right_hand_side(replace(side.source, text=text), tokenize_formula(text))


def remove_offsets(side: RightHandSide) -> RightHandSide:
    """Return `side` without its offsets."""
    text = side.source.text
    tokens = tokenize_formula(text)
    for i in reversed(range(len(tokens) - 1)):
        if (tokens[i].text, tokens[i + 1].text) == ("offset", "("):
            before, after = text[: tokens[i].start].rstrip(), text[tokens[find_closing_bracket(tokens, i + 1)].end :]
            text = before[:-1].rstrip() + after if before.endswith("+") else before + after.lstrip().removeprefix("+")
    return replace(side, source=replace(side.source, text=text.strip() or "1"), offsets=())


def add_offsets(side: RightHandSide, offsets: tuple[Expression, ...]) -> RightHandSide:
    """Return `side` with those of `offsets` that it lacks."""
    added = [offset for offset in offsets if offset not in side.offsets]
    text = " + ".join([side.source.text, *(f"offset({offset.text})" for offset in added)])
    return replace(side, source=replace(side.source, text=text), offsets=(*side.offsets, *added))


def _refuse_outer_bar(source: FormulaSource, tokens: list[Token]) -> None:
    for token in tokens:
        if token.text in ("|", "||") and token.depth == 0:
            count, occurrence = source.text[: token.start], "~ " + source.text[token.end :]
            raise FormulaError(
                f"The bar in {source.quoted} is outside brackets: for two parts write {quote_formula(count)} with "
                f"occurrence={quote_formula(occurrence)}, and for a random effect write '(1 | group)'."
            )


def _parse_right_hand_side(source: FormulaSource, tokens: list[Token]) -> RightHandSide:
    terms: list[TermExpressions] = []
    offsets: list[Expression] = []
    random_terms: list[RandomTerm] = []
    structured_terms: list[StructuredTerm] = []
    smooths: list[TermExpressions] = []
    for term in _parse_terms(source, tokens):
        match term:
            case (_Offset(expression),):
                offsets.append(expression)
            case (_Smooth(expression),):
                smooths.append((expression,))
            case (StructuredTerm() as structured_term,):
                structured_terms.append(structured_term)
            case (tuple(bar_terms),):
                random_terms.extend(bar_terms)
            case _:
                terms.append(term)
    side_source = replace(source, text=source.text[tokens[0].start : tokens[-1].end])
    return RightHandSide(
        side_source, (*terms, *smooths), tuple(offsets), tuple(dict.fromkeys(random_terms)), tuple(structured_terms)
    )


def _parse_random_terms(source: FormulaSource, tokens: list[Token], bar_index: int) -> tuple[RandomTerm, ...]:
    """Return one random term for each grouping factor after the bar."""
    text = quote_formula(f"({source.text[tokens[0].start : tokens[-1].end]})")
    terms = _parse_terms(source, tokens[:bar_index])
    groups = [term for term in _parse_terms(source, tokens[bar_index + 1 :]) if term]
    if not all(isinstance(item, Expression) for term in (*terms, *groups) for item in term):
        raise FormulaError(f"The random term {text} cannot hold an offset, a smooth or another random term.")
    if not terms or not groups:
        raise FormulaError(f"The random term {text} needs an effect before its bar and a column after it.")
    columns = [[item.operands[0] if item.function == "C" else item for item in group] for group in groups]
    if any(item.function != "column" for group in columns for item in group):
        raise FormulaError(f"The random term {text} must group by columns, as in (1 | a), (1 | a/b) or (1 | a:b).")
    if source.version > 1 and any(any(item.settings.values()) for group in groups for item in group):
        raise FormulaError(f"The grouping factor in {text} takes no contrasts or levels: name the column alone.")
    correlated = tokens[bar_index].text == "|"
    return tuple(
        RandomTerm(tuple(terms), tuple(dict.fromkeys(item.name for item in group)), correlated) for group in columns
    )


def _find_call_end(tokens: list[Token], start: int) -> int:
    """Return the index of the last token of the column or call at `start`."""
    is_call = start + 1 < len(tokens) and tokens[start + 1].text == "("
    return find_closing_bracket(tokens, start + 1) if is_call else start


def _parse_symbol(source: FormulaSource, tokens: list[Token], start: int) -> tuple[Hashable, int]:
    """Return the operand at `start`, or else the token's text, and its last index."""
    token = tokens[start]
    if token.text == ".":
        raise FormulaError(f"The '.' in {source.quoted} is not supported: name the predictors.")
    if token.kind == "name":
        end = _find_call_end(tokens, start)
        if end == start:
            return make_column_expression(token.text), end
        if token.text in SIGNATURES:
            return parse_structured_term(source, tokens[start : end + 1]), end
        if token.text == "s":
            return _Smooth(parse_smooth(tokens[start : end + 1], source.version)), end
        if token.text != "offset":
            return parse_expression(tokens[start : end + 1], source.version), end
        expression = parse_expression(tokens[start + 1 : end + 1], source.version)
        if expression.function == "C" or expression.column_suffixes is not None:
            raise FormulaError(f"The offset {quote_formula(expression.text)} must be one numeric column.")
        return _Offset(expression), end
    if token.text == "(":
        end = find_closing_bracket(tokens, start)
        inner = tokens[start + 1 : end]
        for index, other in enumerate(inner):
            if other.text in ("|", "||") and other.depth == token.depth + 1:
                return _parse_random_terms(source, inner, index), end
    return token.text, start


def _parse_terms(source: FormulaSource, tokens: list[Token]) -> list[Interaction]:
    """Return the terms that `tokens` expand to, in increasing order of interaction."""
    if not tokens:
        raise FormulaError(f"A side of {source.quoted} is empty: write 1 for an intercept alone.")
    symbols: list[Hashable] = []
    i = 0
    while i < len(tokens):
        symbol, i = _parse_symbol(source, tokens, i)
        _check_symbol_order(source, symbols[-1] if symbols else "(", symbol)
        if tokens[i].depth > tokens[0].depth and (symbol == "0" or (symbols[-1], symbol) == ("-", "1")):
            raise FormulaError(f"In {source.quoted}, remove the intercept outside the brackets, as in '0 + (a + b)'.")
        symbols.append(symbol)
        i += 1
        if isinstance(symbol, Expression) and i < len(tokens) and tokens[i].text in ("^", "**"):
            power = symbol.text + "^" + "".join(token.text for token in tokens[i + 1 : i + 2])
            raise FormulaError(
                f"Outside a call, {quote_formula(power)} is not a power: write {quote_formula(f'I({power})')}."
            )
    _check_symbol_order(source, symbols[-1], ")")

    terms = expand_terms(source, symbols)
    for symbol in symbols:
        if not isinstance(symbol, str | Expression) and [term for term in terms if symbol in term] != [(symbol,)]:
            if isinstance(symbol, _Smooth | StructuredTerm):
                raise FormulaError(
                    f"In {source.quoted}, smooths and structured terms must be joined to the rest by '+': for an "
                    "interaction, use their argument by=."
                )
            raise FormulaError(f"In {source.quoted}, offsets and random terms must be joined to the rest by '+'.")
    return terms


def _check_symbol_order(source: FormulaSource, previous: Hashable, symbol: Hashable) -> None:
    """Require operands and operators to alternate."""
    if previous in ("^", "**"):
        if not (isinstance(symbol, str) and symbol.isdigit() and len(symbol) < 3 and symbol[0] != "0"):
            raise FormulaError(f"The '^' in {source.quoted} needs a small whole number; for a power write I(x^2).")
    elif previous in (*_OPERATORS, "("):
        is_intercept = symbol in ("0", "1") and previous in ("+", "-", "(")
        is_sign = (previous, symbol) in (("+", "-"), ("(", "-"), ("(", "+"))
        if isinstance(symbol, str) and not (symbol == "(" or is_intercept or is_sign):
            actual = "the end or a ')'" if symbol == ")" else quote_formula(symbol)
            raise FormulaError(f"In {source.quoted}, expected a term and found {actual}: put arithmetic inside I().")
    elif symbol not in (*_OPERATORS, ")"):
        raise FormulaError(
            f"In {source.quoted}, two terms have no operator between them: join them with '+', "
            "put arithmetic and comparisons inside I(), and put a name with spaces or symbols in backticks."
        )
