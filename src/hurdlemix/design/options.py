"""Builds a model's `Options` from keyword arguments, or from another model's."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from numbers import Integral
from typing import Any

from hurdlemix.design.labelled_matrix import read_matrix
from hurdlemix.design.model_parser import parse_formulas, parse_model
from hurdlemix.design.option_checks import (
    AUXILIARY_OPTIONS,
    check_option_values,
    find_unused_options,
    list_matrix_names,
    match_term_name,
)
from hurdlemix.design.tokens import FORMULA_VERSION
from hurdlemix.design.types import Options
from hurdlemix.distributions import FAMILIES, Distribution
from hurdlemix.errors import FormulaError, format_names, suggest_name

_OPTION_NAMES = [field.name for field in fields(Options) if field.name != "formula"]
_PART_BY_OPTION = {"occurrence": "occurrence", "link": "occurrence"} | {name: name for name in AUXILIARY_OPTIONS}
_OPTION_SYNONYMS = {"ziformula": "occurrence", "zi": "occurrence", "dispformula": "dispersion", "dist": "family"}


def make_options(formula: str, **options: Any) -> Options:
    """Validate a formula and options, as far as is possible without data."""
    result = normalize_options(formula, options)
    parse_model(result)
    return result


def derive_options(inherited: Mapping[str, Any], /, **changes: Any) -> Options:
    """Apply `changes` to another model's options, and drop the inherited options that the new model cannot use."""
    merged = {**inherited, **changes}
    if "zeros" not in changes and "family" in inherited and inherited.get("zeros") == _get_default_zeros(inherited):
        merged["zeros"] = None  # a default follows the family
    options = normalize_options(merged.pop("formula"), merged)
    check_option_values(options)
    if changes.get("robust") is False and options.has_sampling_design:
        raise FormulaError("robust=False has no effect while a cluster or survey option is set: set that to None.")
    distribution = Distribution(family=options.family, zeros=options.zeros)
    defaults = Options(options.formula)

    def reset_options(options: Options, names: Iterable[str]) -> Options:
        return replace(options, **{name: getattr(defaults, name) for name in names if name not in changes})

    unused_names = [name for name, part in _PART_BY_OPTION.items() if part not in distribution.parts]
    unused_names += ["shape"] * (distribution.family.shape_term is not None)
    options = reset_options(options, unused_names + ["trials"] * (not distribution.family.needs_trials))
    model = parse_formulas(replace(options, coupling=defaults.coupling), FORMULA_VERSION)
    if "coupling" not in changes and isinstance(options.coupling, Mapping):
        couplings = {k: v for k, v in options.coupling.items() if match_term_name(k, model.coupled_names)}
        options = replace(options, coupling=couplings)
    if "matrices" not in changes and options.matrices:
        matrices = {name: matrix for name, matrix in options.matrices.items() if name in list_matrix_names(model)}
        options = replace(options, matrices=matrices or None)
    options = reset_options(options, find_unused_options(options, model))
    parse_model(options)
    return options


def normalize_options(formula: str, options: Mapping[str, Any]) -> Options:
    """Refuse unknown option names, and convert values to built-in types."""
    for name in options.keys() - _OPTION_NAMES:
        if name == "offset":
            raise FormulaError("There is no option 'offset': add a term such as offset(log(days)) to the formula.")
        hint = suggest_name(_OPTION_SYNONYMS.get(name, name), _OPTION_NAMES)
        raise FormulaError(
            f"Unknown option {name!r}: choose from {format_names(_OPTION_NAMES, len(_OPTION_NAMES))}.{hint}"
        )
    values = dict(options)
    for name, value in options.items():
        if isinstance(value, Integral) and not isinstance(value, bool):
            values[name] = int(value)
        elif isinstance(value, Mapping):
            values[name] = dict(value)
    if (matrices := values.get("matrices")) is not None:
        if not isinstance(matrices, Mapping) or not all(isinstance(name, str) for name in matrices):
            raise FormulaError("`matrices` must be a dict from column names to tables, as in {'species': table}.")
        values["matrices"] = {name: read_matrix(name, table) for name, table in matrices.items()} or None
    if values.get("zeros") is None:
        values["zeros"] = _get_default_zeros(values)
    return Options(formula, **values)


def _get_default_zeros(options: Mapping[str, Any]) -> str:
    family = FAMILIES.get(str(options.get("family")))
    return Options.zeros if family is None else family.default_zeros
