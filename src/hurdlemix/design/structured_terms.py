"""Parses the structured terms `ar1`, `ou`, `matern`, `known` and `car`."""

from dataclasses import dataclass, field
from typing import Any

from hurdlemix.design.expressions import Expression, make_column_expression, parse_expression
from hurdlemix.design.tokens import FormulaSource, Token, find_closing_bracket, quote_formula
from hurdlemix.errors import FormulaError

MATERN_SMOOTHNESS = (0.5, 1.0, 1.5, 2.5)
MATRIX_KINDS = ("known", "car")


@dataclass(frozen=True)
class _Signature:
    positional_count: int
    keywords: tuple[str, ...]
    usage: str


SIGNATURES = {
    "ar1": _Signature(1, ("by",), "ar1(time) or ar1(time | id)"),
    "ou": _Signature(1, ("by",), "ou(time) or ou(time | id)"),
    "matern": _Signature(
        2,
        ("nu", "resolution", "by"),
        "matern(east, north), matern(east, north | year) or matern(east, north | ar1(year))",
    ),
    "known": _Signature(1, ("by",), "known(species), with matrices={'species': table}"),
    "car": _Signature(1, ("by",), "car(region), with matrices={'region': table}"),
}


@dataclass(frozen=True)
class StructuredTerm:
    """One structured term. Terms that differ only in spacing or in the order of their arguments are equal."""

    name: str = field(compare=False)  # as written
    kind: str
    locations: tuple[Expression, ...]  # east and north, for `matern`
    time: Expression | None
    group: tuple[str, ...] = field(compare=False)  # the columns that label series, replicates or matrix rows
    group_set: frozenset[str]
    by: Expression | None
    nu: float
    resolution: float | None

    @property
    def coordinates(self) -> tuple[Expression, ...]:
        return self.locations if self.time is None else (*self.locations, self.time)

    @property
    def coordinate_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for item in self.coordinates for name in item.variables))

    @property
    def has_discrete_time(self) -> bool:
        return self.time is not None and self.kind != "ou"


def parse_structured_term(source: FormulaSource, tokens: list[Token]) -> StructuredTerm:
    """Parse the tokens of one call, from the function's name to its closing bracket."""
    name = source.text[tokens[0].start : tokens[-1].end]
    try:
        return _parse_call(name, tokens, source.version)
    except FormulaError:
        raise
    except ValueError as error:
        raise FormulaError(f"Cannot use the term {quote_formula(name)}: {error}.") from None


def _parse_call(name: str, tokens: list[Token], formula_version: int) -> StructuredTerm:
    kind = tokens[0].text
    signature = SIGNATURES[kind]
    usage_error = ValueError(f"write {signature.usage}")
    arguments = _split_tokens(tokens[2:-1], ",")
    if len(arguments) < signature.positional_count:
        raise usage_error
    positional, keywords = arguments[: signature.positional_count], {}
    for argument in arguments[signature.positional_count :]:
        if len(argument) < 3 or argument[1].text != "=":
            raise usage_error
        if (keyword := argument[0].text) not in signature.keywords or keyword in keywords:
            raise ValueError(
                f"the argument {keyword!r} is unknown or repeated; {kind} takes {', '.join(signature.keywords)}"
            )
        keywords[keyword] = argument[2:]
    positional[-1], *bars = _split_tokens(positional[-1], "|")
    is_malformed = any(not item or len(_split_tokens(item, "=", "|", "||")) > 1 for item in (*positional, *bars))
    if is_malformed or len(bars) > (kind not in MATRIX_KINDS):
        raise usage_error
    if "by" in keywords and len(_split_tokens(keywords["by"], "|")) > 1:
        raise ValueError("the bar goes before the named arguments")

    def parse_number_expression(argument: list[Token]) -> Expression:
        expression = parse_expression(argument, formula_version)
        if expression.function == "C" or expression.column_suffixes is not None:
            raise ValueError(f"{quote_formula(expression.text)} must be one numeric column")
        return expression

    locations: tuple[Expression, ...] = ()
    time, group_tokens = None, bars[0] if bars else []
    if kind in MATRIX_KINDS:
        if len(group_tokens := positional[0]) != 1:
            raise usage_error
    elif kind != "matern":
        time = parse_number_expression(positional[0])
    else:
        locations = tuple(map(parse_number_expression, positional))
        if locations[0] == locations[1]:
            raise ValueError("its two coordinates must differ")
        if [token.text for token in group_tokens[:2]] == ["ar1", "("]:
            inner = group_tokens[2:-1]
            is_whole_call = find_closing_bracket(group_tokens, 1) == len(group_tokens) - 1
            if not is_whole_call or not inner or len(_split_tokens(inner, ",", "|", "=")) > 1:
                raise usage_error
            time, group_tokens = parse_number_expression(inner), []
    group = _parse_group(group_tokens, formula_version) if group_tokens else ()
    if time is not None and time.function == "column" and time.name in group:
        raise ValueError(f"{time.name!r} cannot be both its time and its series")
    nu = _parse_positive_number(keywords, "nu") or 1.0
    if nu not in MATERN_SMOOTHNESS:
        raise ValueError("nu must be 0.5, 1, 1.5 or 2.5")
    by = parse_number_expression(keywords["by"]) if "by" in keywords else None
    resolution = _parse_positive_number(keywords, "resolution")
    return StructuredTerm(name, kind, locations, time, group, frozenset(group), by, nu, resolution)


def _split_tokens(tokens: list[Token], *separators: str) -> list[list[Token]]:
    """Split at the separators that no bracket in `tokens` encloses."""
    segments: list[list[Token]] = [[]]
    for token in tokens:
        if token.text in separators and token.depth == tokens[0].depth:
            segments.append([])
        else:
            segments[-1].append(token)
    return segments


def _parse_group(tokens: list[Token], formula_version: int) -> tuple[str, ...]:
    names = []
    for segment in _split_tokens(tokens, ":"):
        if len(segment) == 1 and segment[0].kind == "name":
            expression = make_column_expression(segment[0].text)
        elif len(segment) == 4 and (call := parse_expression(segment, formula_version)).function == "C":
            expression = call.operands[0]
        else:
            raise ValueError("its levels must come from a column, or from columns joined by ':'")
        names.append(expression.name)
    return tuple(dict.fromkeys(names))


def _parse_positive_number(keywords: dict[str, Any], name: str) -> float | None:
    if name not in keywords:
        return None
    tokens = keywords[name]
    if len(tokens) != 1 or tokens[0].kind != "number" or not 0 < float(tokens[0].text) < float("inf"):
        raise ValueError(f"{name} must be a positive number")
    return float(tokens[0].text)
