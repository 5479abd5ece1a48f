"""The expressions that terms multiply, such as `x`, `log(x + 1)` and `C(year)`.

Python's parser gives a syntax tree, which is translated node by node into `Expression`s. Any node that is not
listed here is refused, and nothing is ever passed to `eval`.
"""

import ast
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from hurdlemix.design import limits
from hurdlemix.design.contrasts import CONTRASTS, Contrast
from hurdlemix.design.smooths.spec import select_basis_size
from hurdlemix.design.tokens import Token, quote_formula
from hurdlemix.design.transforms import TRANSFORMS
from hurdlemix.errors import FormulaError, suggest_name

FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: getattr(np, name) for name in ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos", "floor")
}
OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mult": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Mod": np.mod,
    "FloorDiv": np.floor_divide,
    "USub": np.negative,
    "UAdd": np.positive,
    "Not": np.logical_not,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Eq": np.equal,
    "NotEq": np.not_equal,
    "Lt": np.less,
    "LtE": np.less_equal,
    "Gt": np.greater,
    "GtE": np.greater_equal,
}
BOOLEAN_OPERATORS = frozenset({"is", "Not", "And", "Or", "Eq", "NotEq", "Lt", "LtE", "Gt", "GtE"})
_FACTOR_FUNCTIONS = ("C", "factor", "as.factor")
_CALLABLE = (*FUNCTIONS, "I", *_FACTOR_FUNCTIONS, *TRANSFORMS)
_TERM_FUNCTIONS = ("offset", "s", "ar1", "ou", "matern", "known", "car")
_CONSTANTS = {"True": True, "TRUE": True, "False": False, "FALSE": False, "None": None, "np.pi": np.pi}
# As in R, `^` is a power, and `!`, `&` and `|` bind more loosely than comparisons.
_PYTHON_OPERATORS = {"^": "**", "!": "not", "&": "and", "|": "or"}
# R's %...% operators. They are parsed as `@`, and then regrouped because they bind more tightly than `*` and `/`.
_SPECIAL_OPERATORS: dict[str, Callable[[ast.expr, ast.expr], ast.expr]] = {
    "%%": lambda left, right: ast.BinOp(left, ast.Mod(), right),
    "%/%": lambda left, right: ast.BinOp(left, ast.FloorDiv(), right),
    "%in%": lambda left, right: ast.Compare(left, [ast.In()], [right]),
}


@dataclass(frozen=True)
class Expression:
    """A column, a constant, or a listed function of other expressions. It is compared and hashed by `text`."""

    text: str
    function: str = field(compare=False)  # "column", "constant", "is", "I", "C", "s", or a key of the tables above
    operands: tuple["Expression", ...] = field(default=(), compare=False)
    settings: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @property
    def name(self) -> str:
        return self.text.strip("`") if self.function == "column" else self.text

    @cached_property
    def variables(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(node.name for node in self.iter_nodes() if node.function == "column"))

    @property
    def covariates(self) -> tuple["Expression", ...]:
        """The operands other than a smooth's `by`."""
        return self.operands[: self.settings.get("covariate_count")]

    @property
    def by(self) -> "Expression | None":
        return self.operands[-1] if len(self.operands) > len(self.covariates) else None

    @property
    def column_suffixes(self) -> range | None:
        """The suffixes of its columns, if it is a basis such as `poly(x, 2)`."""
        transform = TRANSFORMS.get(self.function)
        return transform.list_suffixes(self.settings) if transform and transform.list_suffixes else None

    def iter_nodes(self) -> Iterator["Expression"]:
        """Iterate over all subexpressions in post-order."""
        for operand in self.operands:
            yield from operand.iter_nodes()
        yield self


def make_column_expression(name: str) -> Expression:
    """Return the expression for a column name, given with or without backticks."""
    name = name.strip("`")
    is_identifier = name.replace(".", "_").isidentifier() and name not in (*_CONSTANTS, ".")
    return Expression(name if is_identifier else f"`{name}`", "column")


def parse_expression(tokens: list[Token], formula_version: int) -> Expression:
    """Parse the tokens of one function call."""
    return _parse_with(_translate_node, tokens, formula_version)


def parse_smooth(tokens: list[Token], formula_version: int) -> Expression:
    """Parse the tokens of a call of `s`. Its operands are the covariates, and then `by` if it has one."""
    return _parse_with(_translate_smooth, tokens, formula_version)


def _parse_with(translate: Callable[[Any], Expression], tokens: list[Token], formula_version: int) -> Expression:
    source = "".join(token.text for token in tokens)
    try:
        expression = translate(_parse_tokens(tokens, formula_version))
        if not expression.variables:
            raise ValueError("it uses no column")
    except SyntaxError:
        raise FormulaError(f"Cannot read the term {quote_formula(source)}: check its operators and commas.") from None
    except ValueError as error:
        ending = "" if str(error).endswith(("?", ".")) else "."
        raise FormulaError(f"Cannot use the term {quote_formula(source)}: {error}{ending}") from None
    return expression


def _parse_tokens(tokens: list[Token], formula_version: int) -> ast.expr:
    """Parse with a placeholder for every name and literal, so that dots and Python's keywords are ordinary names."""
    if sum(token.kind == "symbol" and token.text not in ",()[]" for token in tokens) > limits.MAX_OPERATOR_COUNT:
        raise ValueError(f"it has more than the limit of {limits.MAX_OPERATOR_COUNT} operators")
    spellings = _PYTHON_OPERATORS | ({"%%": "%"} if formula_version == 1 else dict.fromkeys(_SPECIAL_OPERATORS, "@"))
    words = [spellings.get(t.text, t.text) if t.kind == "symbol" else f"_{i}" for i, t in enumerate(tokens)]
    special_operators = iter(token.text for token in tokens if spellings.get(token.text) == "@")

    class TokenRestorer(ast.NodeTransformer):
        def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
            has_brackets = node.left.col_offset > node.col_offset
            left = self.visit(node.left)
            if not isinstance(node.op, ast.MatMult):
                return ast.BinOp(left, node.op, self.visit(node.right))
            apply_operator = _SPECIAL_OPERATORS[next(special_operators)]  # visited in the order of the source
            right = self.visit(node.right)
            if isinstance(left, ast.BinOp) and isinstance(left.op, ast.Mult | ast.Div) and not has_brackets:
                return ast.BinOp(left.left, left.op, apply_operator(left.right, right))
            return apply_operator(left, right)

        def visit_Name(self, node: ast.Name) -> ast.expr:
            token = tokens[int(node.id[1:])]
            if token.kind == "text":
                return ast.Constant(token.text[1:-1])
            if token.kind == "number":
                if not np.isfinite(float(token.text)):
                    raise ValueError("a number in it is too large")
                return ast.Constant(int(token.text) if token.text.isdigit() else float(token.text))
            return ast.Name(token.text if token.text in _CONSTANTS else make_column_expression(token.text).text)

        def visit_keyword(self, node: ast.keyword) -> ast.keyword:
            return ast.keyword(node.arg and tokens[int(node.arg[1:])].text, self.visit(node.value))

    return TokenRestorer().visit(ast.parse(" ".join(words), mode="eval").body)


def _translate_node(node: ast.expr) -> Expression:
    text = ast.unparse(node)
    match node:
        case ast.Name(id=name) if name not in _CONSTANTS:
            return make_column_expression(name)
        case ast.Name() | ast.Constant() if isinstance(value := _parse_literal(node), int | float):
            return Expression(text, "constant", settings={"value": float(value)})
        case ast.Call(func=ast.Name(id=name)):
            return _translate_call(text, name, node)
        case ast.Compare(left=left, ops=[ast.Eq() | ast.NotEq() as op], comparators=[ast.Constant(value=str(label))]):
            return Expression(
                text, "is", (_translate_operand(left),), {"labels": (label,), "equal": isinstance(op, ast.Eq)}
            )
        case ast.Compare(left=left, ops=[ast.In()], comparators=[right]):
            labels = literal if isinstance(literal := _parse_literal(right), tuple) else (literal,)
            if not labels or not all(isinstance(label, str | int | float) for label in labels):
                raise ValueError("%in% needs a list of numbers or quoted labels, as in a %in% c('p', 'q')")
            return Expression(text, "is", (_translate_operand(left),), {"labels": labels, "equal": True})
        case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op).__name__ in OPERATORS:
            return Expression(text, type(op).__name__, (_translate_operand(left), _translate_operand(right)))
        case ast.BinOp(left=left, op=operator, right=right) if type(operator).__name__ in OPERATORS:
            return Expression(text, type(operator).__name__, (_translate_operand(left), _translate_operand(right)))
        case ast.BoolOp(op=boolean_operator, values=[*others, last]):
            first = others[0] if len(others) == 1 else ast.BoolOp(boolean_operator, others)
            return Expression(
                text, type(boolean_operator).__name__, (_translate_operand(first), _translate_operand(last))
            )
        case ast.UnaryOp(op=sign, operand=operand) if type(sign).__name__ in OPERATORS:
            return Expression(text, type(sign).__name__, (_translate_operand(operand),))
    raise ValueError(f"{quote_formula(text)} is not a column, a number, arithmetic or a listed function")


def _translate_operand(node: ast.expr) -> Expression:
    expression = _translate_node(node)
    if expression.function == "C" or expression.column_suffixes is not None:
        raise ValueError(
            f"{quote_formula(expression.text)} makes several columns, so cannot go inside another function"
        )
    return expression


def _translate_call(text: str, name: str, node: ast.Call) -> Expression:
    if name.removeprefix("np.") in FUNCTIONS:
        name = name.removeprefix("np.")
    if name not in _CALLABLE:
        raise ValueError(
            f"a formula can call only {', '.join(_CALLABLE)}, and as a separate term {', '.join(_TERM_FUNCTIONS)}"
            + _suggest_function(name)
        )
    if not node.args:
        raise ValueError(f"{name} needs a column as its first argument")
    operands = (_translate_operand(node.args[0]),)
    if name in _FACTOR_FUNCTIONS:
        settings = _bind_arguments(name, {"contrasts": None, "levels": None}, node.args[1:], node.keywords)
        if not isinstance(settings["contrasts"], Contrast | None) or not isinstance(settings["levels"], tuple | None):
            raise ValueError("write it like C(x, contr.treatment('a')), C(x, contr.sum) or C(x, levels=['b', 'a'])")
        return Expression(text, "C", operands, settings)
    transform = TRANSFORMS.get(name)
    settings = _bind_arguments(name, transform.defaults if transform else {}, node.args[1:], node.keywords)
    if transform:
        transform.check(settings)
    return Expression(text, name, operands, settings)


def _translate_smooth(node: ast.Call) -> Expression:
    covariates = tuple(_translate_operand(argument) for argument in node.args)
    if not 0 < len(set(covariates)) == len(covariates) <= 2 or not all(item.variables for item in covariates):
        raise ValueError("s takes one or two different covariates, and then named arguments, as in s(x, k=20)")
    by_keywords = [keyword for keyword in node.keywords if keyword.arg == "by"][:1]
    other_keywords = [keyword for keyword in node.keywords if keyword not in by_keywords]
    if len(by_keywords) < sum(keyword.arg == "by" for keyword in node.keywords):
        raise ValueError("the argument 'by' is repeated")
    settings = _bind_arguments("s", {"k": None, "bs": "tp", "by": None}, [], other_keywords)
    by = [_translate_node(keyword.value) for keyword in by_keywords]
    if any(item.column_suffixes is not None or not item.variables or item.settings.get("contrasts") for item in by):
        raise ValueError("by must be one numeric column, or a factor without contrasts")
    basis_size = select_basis_size(settings["bs"], settings["k"], len(covariates))
    settings = {"k": basis_size, "bs": settings["bs"], "covariate_count": len(covariates)}
    return Expression(ast.unparse(node), "s", (*covariates, *by), settings)


def _suggest_function(name: str) -> str:
    if name == "relevel":
        return "; choose a reference level with C(x, contr.treatment('level'))"
    if name in ("cr", "cs", "rcs"):
        return "; for a spline use s(x), ns(x, df=4) or bs(x, df=4)"
    if name in ("te", "ti", "t2"):
        return "; for a smooth of two covariates on one scale use s(x, z)"
    suggestion = "" if name in _TERM_FUNCTIONS else suggest_name(name, (*_CALLABLE, *_TERM_FUNCTIONS))
    return suggestion and "." + suggestion


def _bind_arguments(
    name: str, defaults: Mapping[str, Any], arguments: list[ast.expr], keywords: list[ast.keyword]
) -> dict[str, Any]:
    usage = f"{name} takes {', '.join(defaults) or 'no further argument'}"
    if len(arguments) > len(defaults):
        raise ValueError(f"it has too many arguments; {usage}")
    values = {key: _parse_literal(node) for key, node in zip(defaults, arguments, strict=False)}
    for keyword in keywords:
        if keyword.arg not in defaults or keyword.arg in values:
            raise ValueError(f"the argument {keyword.arg!r} is unknown or repeated; {usage}")
        values[str(keyword.arg)] = _parse_literal(keyword.value)
    return {**defaults, **values}


def _parse_literal(node: ast.expr) -> Any:
    """Parse an argument: a number, string, boolean, list of those, or contrast."""
    match node:
        case ast.Constant(value=value):
            return value
        case ast.Name(id=word) if word in _CONSTANTS:
            return _CONSTANTS[word]
        case ast.Name(id="T" | "F" as letter):
            return letter == "T"
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(number) | float(number))):
            return -number
        case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Call(func=ast.Name(id="c"), args=items, keywords=[]):
            return tuple(_parse_literal(item) for item in items)
        case ast.Name(id=name) if name in CONTRASTS:
            return Contrast(name)
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=keywords) if name in CONTRASTS:
            takes_base = name in ("Treatment", "contr.treatment", "contr.SAS")
            defaults = {"reference" if name == "Treatment" else "base": None} if takes_base else {}
            return Contrast(name, *_bind_arguments(name, defaults, arguments, keywords).values())
    raise ValueError(f"{quote_formula(ast.unparse(node))} must be a number, quoted text, a list or a listed contrast")
