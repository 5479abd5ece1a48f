"""The groups of flags that several commands share.

To expose a keyword option of `hurdlemix.fit` or `hurdlemix.read_table`, add a field of the same name to its class,
with a line under "Attributes". Every command then accepts the flag, and passes it on if it was given.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import hurdlemix as hm


def parse_mapping(text: str) -> dict[str, str]:
    """Parse `name=value,name=value`."""
    mapping: dict[str, str] = {}
    for item in re.split(r",(?!(?:[^()]|\([^()]*\))*\))", text):  # not the commas within a term's brackets
        name, _, value = (part.strip() for part in item.rpartition("="))
        if not (name and value) or name in mapping:
            raise ValueError(f"expected name=value,name=value with each name once, not {text!r}")
        mapping[name] = value
    return mapping


def _parse_text_or_mapping(text: str) -> str | dict[str, str]:
    return parse_mapping(text) if "=" in text else text


def _parse_text_or_integer(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


def _parse_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def _make_parsed_field(parser: Callable[[str], Any]) -> Any:
    """Declare a flag whose text `parser` converts to the option's value."""
    return field(default=None, metadata={"parser": parser})


@dataclass(frozen=True, kw_only=True)
class _Flags:
    def get_options(self) -> dict[str, Any]:
        """Return the flags that were given, as keyword options. The others take the library's defaults."""
        options = {}
        for flag in fields(self):
            value = getattr(self, flag.name)
            if value is not flag.default:
                try:
                    options[flag.name] = flag.metadata["parser"](value) if flag.metadata else value
                except ValueError as error:
                    raise ValueError(f"Invalid --{flag.name.replace('_', '-')}: {error}.") from None
        return options


@dataclass(frozen=True, kw_only=True)
class ModelFlags(_Flags):
    """The options of `hurdlemix.fit`.

    Attributes:
        occurrence: Predictors of P(Y > 0), such as "~ x + (1 | g)". Default: the formula's right side.
        family: nb2 (default), poisson, nb1, geometric, genpois, compois; binomial, betabinomial; gamma, lognormal,
            gengamma, tweedie; beta, zoib.
        link: Of the occurrence part: logit (default), probit, cloglog, cauchit; poisson, for amounts.
        dispersion: Predictors of the log dispersion. Default: "~ 1".
        shape: Predictors of the log odds that a positive value is 1, for zoib. Default: "~ 1".
        zeros: hurdle (default), inflated, plain (default for tweedie), truncated.
        coupling: How the two parts' random effects relate: correlated (default), independent, shared. Or by factor or
            structured term, as site=shared,year=independent.
        classes: Use this many latent classes in place of normal random effects.
        integration: auto (default), laplace, or a number of quadrature nodes for each dimension.
        weights: A column of frequency weights.
        trials: The column of numbers of trials, for the binomial families.
        reml: Estimate the variances and the dispersion by restricted maximum likelihood.
        robust: Use a sandwich covariance, with the outermost groups or the rows as clusters.
        cluster: The column of clusters for a sandwich covariance; in a survey, the primary sampling units.
        sampling_weights: The column of survey weights.
        strata: The column of a survey's strata.
        group_weights: The survey weights of each grouping factor's levels, as school=school_weight.
        matrix: The matrix of a known() or car() term, as COLUMN=FILE, once for each column. The file has the labels
            in its header and its first column.
    """

    occurrence: str | None = None
    family: str | None = None
    link: str | None = None
    dispersion: str | None = None
    shape: str | None = None
    zeros: str | None = None
    coupling: str | None = _make_parsed_field(_parse_text_or_mapping)
    classes: int | None = None
    integration: str | None = _make_parsed_field(_parse_text_or_integer)
    weights: str | None = None
    trials: str | None = None
    reml: bool = False
    robust: bool = False
    cluster: str | None = None
    sampling_weights: str | None = None
    strata: str | None = None
    group_weights: str | None = _make_parsed_field(parse_mapping)
    matrix: Annotated[list[str] | None, Parameter(negative=())] = None

    def get_options(self) -> dict[str, Any]:
        options = super().get_options()
        for item in options.pop("matrix", ()):
            name, _, path = item.partition("=")
            if not (name and path) or name in options.setdefault("matrices", {}):
                raise ValueError(f"Invalid --matrix: expected COLUMN=FILE with each column once, not {item!r}.")
            options["matrices"][name] = hm.read_table(path)
        return options


@dataclass(frozen=True, kw_only=True)
class FileFlags(_Flags):
    """The options of `hurdlemix.read_table`.

    Attributes:
        sheet: The name of a workbook's sheet. Default: the first visible one that holds a table.
        separator: The field separator of a text file.
        decimal: The decimal mark, "." or ",".
        encoding: The character encoding, such as cp1251.
        missing: More values or value labels that mean missing, as --missing=-999,refused.
        column_types: Override inferred types, as plot=label,age=number.
    """

    sheet: str | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    missing: str | None = _make_parsed_field(_parse_list)
    column_types: str | None = _make_parsed_field(parse_mapping)

    def read_table(self, path: Path) -> Any:
        return hm.read_table(path, **self.get_options())


ModelArguments = Annotated[ModelFlags, Parameter(name="*", group="Model")]
FileArguments = Annotated[FileFlags, Parameter(name="*", group="Reading the file")]
SampleFileArguments = Annotated[FileFlags, Parameter(name="samples", group="Reading the samples file")]

DEFAULT_MODEL_FLAGS = ModelFlags()
DEFAULT_FILE_FLAGS = FileFlags()
