"""Splits a formula into names, numbers, quoted text and symbols."""

import re
from dataclasses import dataclass

from hurdlemix.design import limits
from hurdlemix.errors import FormulaError

_TOKEN = re.compile(
    r"""(?P<space>\s+)
      | (?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?(?![\w.]))
      | (?P<name>[\w.]+|`[^`]+`)
      | (?P<text>"[^"]*"|'[^']*')
      | (?P<symbol>%in%|%%|%/%|\*\*|\|\||[<>=!]=|[-+*/:^~|&%<>=!,()\[\]{}])""",
    re.VERBOSE,
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


# Version 1 is the language of fits saved in format 1: booleans are numbers, `a %in% b` is `b / a`, `%%` has the
# precedence of `*`, and unused names and options are accepted.
FORMULA_VERSION = 2


@dataclass(frozen=True)
class FormulaSource:
    """The text of a formula, and the version of the formula language that defines its meaning."""

    text: str
    version: int

    @property
    def quoted(self) -> str:
        return quote_formula(self.text)


@dataclass(frozen=True)
class Token:
    kind: str  # number, name, text or symbol
    text: str
    start: int
    depth: int  # how many brackets enclose it; a bracket does not enclose itself

    @property
    def end(self) -> int:
        return self.start + len(self.text)


def tokenize_formula(formula: str) -> list[Token]:
    """Tokenize a formula, checking its brackets and the size limits."""
    if len(formula) > limits.MAX_FORMULA_LENGTH:
        raise FormulaError(f"The formula has {len(formula):,} characters; the limit is {limits.MAX_FORMULA_LENGTH:,}.")
    tokens: list[Token] = []
    expected_closers: list[str] = []
    position = 0
    while position < len(formula):
        match = _TOKEN.match(formula, position)
        if match is None:
            character = formula[position]
            advice = "close the quotation" if character in "`'\"" else "put a column name that holds it in backticks"
            raise FormulaError(f"Unexpected {character!r} in the formula {quote_formula(formula)}: {advice}.")
        text = match.group()
        if text in _CLOSERS.values() and (not expected_closers or expected_closers.pop() != text):
            raise FormulaError(f"The {text!r} in the formula {quote_formula(formula)} closes no bracket.")
        if match.lastgroup != "space":
            tokens.append(Token(str(match.lastgroup), text, position, len(expected_closers)))
        if text in _CLOSERS:
            expected_closers.append(_CLOSERS[text])
        if len(expected_closers) > limits.MAX_BRACKET_DEPTH:
            raise FormulaError(f"The formula nests brackets deeper than the limit of {limits.MAX_BRACKET_DEPTH}.")
        position = match.end()
    if expected_closers:
        raise FormulaError(f"The formula {quote_formula(formula)} lacks a closing {expected_closers[-1]!r}.")
    return tokens


def find_closing_bracket(tokens: list[Token], opening: int) -> int:
    """Return the index of the bracket that closes the one at `opening`."""
    return next(i for i in range(opening + 1, len(tokens)) if tokens[i].depth == tokens[opening].depth)


def quote_formula(text: str, max_length: int = 80) -> str:
    """Quote and truncate formula text for a one-line message."""
    text = " ".join(text.split())
    return repr(text if len(text) <= max_length else text[: max_length - 3] + "...")
