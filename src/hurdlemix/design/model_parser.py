"""Parses the formulas of all parts into one model, and couples their random terms."""

from collections.abc import Mapping

from hurdlemix.design import limits
from hurdlemix.design.formula import (
    RandomTerm,
    RightHandSide,
    add_offsets,
    convert_offsets_to_predictors,
    parse_formula,
    remove_offsets,
)
from hurdlemix.design.option_checks import (
    AUXILIARY_OPTIONS,
    COLUMN_OPTIONS,
    check_latent_classes,
    check_option_values,
    check_sampling_options,
    find_unused_options,
    list_matrix_names,
    match_term_name,
)
from hurdlemix.design.parsed_model import CoupledTerm, Grouping, ParsedModel
from hurdlemix.design.structured_terms import StructuredTerm
from hurdlemix.design.tokens import FORMULA_VERSION, FormulaSource, quote_formula
from hurdlemix.design.types import Options
from hurdlemix.distributions import Distribution
from hurdlemix.errors import FormulaError, format_names, suggest_name


def parse_model(options: Options, formula_version: int = FORMULA_VERSION) -> ParsedModel:
    """Parse the formulas of `options`, and refuse any option that the model cannot use."""
    model = parse_formulas(options, formula_version)
    for name, term_name in list_matrix_names(model).items():
        if name not in (options.matrices or {}):
            raise FormulaError(
                f"The term {term_name!r} needs a matrix: pass matrices={{{name!r}: table}}."
                + suggest_name(name, options.matrices or {})
            )
    if formula_version > 1:
        for message in find_unused_options(options, model).values():
            raise FormulaError(message)
    return model


def parse_formulas(options: Options, formula_version: int) -> ParsedModel:
    """As `parse_model`, without the checks for missing matrices and unused options."""
    check_option_values(options)
    distribution = Distribution(options.family, options.link, options.zeros)
    if distribution.family.needs_trials and options.trials is None:
        raise FormulaError(f"The {options.family} family needs trials='column', the number of trials in each row.")
    if options.trials is not None and not distribution.family.needs_trials:
        raise FormulaError(f"The {options.family} family takes no trials: leave it out, or use family='binomial'.")

    response, count = parse_formula(FormulaSource(options.formula, formula_version))
    sides = {"count": count}
    if "occurrence" not in distribution.parts:
        if options.occurrence is not None:
            raise FormulaError(f"A model with zeros={options.zeros!r} has no occurrence part: set occurrence=None.")
    elif options.occurrence is not None:
        sides["occurrence"] = _parse_one_sided("occurrence", options.occurrence, formula_version)
    else:
        sides["occurrence"] = count if distribution.link.scales_positive_mean else convert_offsets_to_predictors(count)
    if distribution.link.scales_positive_mean:  # an exposure multiplies the density, and through it the mean
        sides = {"count": remove_offsets(count), "occurrence": add_offsets(sides["occurrence"], count.offsets)}
    for part in AUXILIARY_OPTIONS:
        side = _parse_one_sided(part, getattr(options, part), formula_version)
        is_constant = side.terms == ((),) and not side.offsets
        if side.random_terms or side.structured_terms:
            raise FormulaError(f"The {part} formula takes fixed effects only, and smooths: remove its random terms.")
        if part == "shape" and (shape_term := distribution.family.shape_term) and not is_constant:
            raise FormulaError(f"The {options.family} family's {shape_term} is one constant: leave `shape` out.")
        if part in distribution.parts:
            sides[part] = side
        elif not is_constant:
            raise FormulaError(f"The {options.family} family has no {part}: set {part}='~ 1', or change family.")

    model = ParsedModel(options, distribution, response, sides, *_collect_random_terms(options, sides), formula_version)
    if options.classes is not None:
        check_latent_classes(model)
    if response in (*model.predictors, *model.group_columns, *model.coordinate_columns):
        raise FormulaError(f"The response {response!r} is also on the right of a formula: remove it there.")
    if formula_version > 1:
        for name in COLUMN_OPTIONS:
            if response is not None and getattr(options, name) == response:
                raise FormulaError(f"The response {response!r} is also given as `{name}`: name another column.")
    check_sampling_options(options, model)
    return model


def _parse_one_sided(part: str, formula: str, formula_version: int) -> RightHandSide:
    response, side = parse_formula(FormulaSource(formula if "~" in formula else f"~ {formula}", formula_version))
    if response is not None:
        suggestion = quote_formula("~ " + side.source.text)
        raise FormulaError(f"The {part} formula takes no response: write {part}={suggestion}.")
    return side


def _collect_random_terms(
    options: Options, sides: Mapping[str, RightHandSide]
) -> tuple[dict[str, Grouping], dict[str, CoupledTerm]]:
    terms_by_group: dict[frozenset[str], list[tuple[str, RandomTerm]]] = {}  # a:b and b:a are one factor
    for part, side in sides.items():
        for random_term in side.random_terms:
            terms_by_group.setdefault(frozenset(random_term.group), []).append((part, random_term))
    by_name = {":".join(random_terms[0][1].group): random_terms for random_terms in terms_by_group.values()}
    if len(by_name) < len(terms_by_group):
        raise FormulaError("Two grouping factors would have the same name: rename the column that holds a ':'.")
    if len(terms_by_group) > limits.MAX_FACTOR_COUNT:
        raise FormulaError(
            f"The model has {len(terms_by_group)} grouping factors; the limit is {limits.MAX_FACTOR_COUNT}."
        )

    parts_by_term: dict[StructuredTerm, list[str]] = {}
    for part, side in sides.items():
        for term in side.structured_terms:
            parts_by_term.setdefault(term, []).append(part)
    if len(parts_by_term) > limits.MAX_STRUCTURED_TERM_COUNT:
        raise FormulaError(
            f"The model has {len(parts_by_term)} structured terms; the limit is {limits.MAX_STRUCTURED_TERM_COUNT}."
        )

    names = [*by_name, *(term.name for term in parts_by_term)]
    if len(set(names)) < len(names):
        raise FormulaError("A grouping factor and a structured term would have the same name: rename the column.")
    couplings = _resolve_couplings(options.coupling, names)
    structured = {
        term.name: CoupledTerm(
            term, tuple(parts), couplings.get(term.name, "correlated") if len(parts) == 2 else "correlated"
        )
        for term, parts in parts_by_term.items()
    }
    groupings = {}
    for name, random_terms in by_name.items():
        coupling = couplings.get(name, "correlated") if len({part for part, _ in random_terms}) == 2 else "correlated"
        groupings[name] = Grouping(random_terms[0][1].group, tuple(random_terms), coupling)
    return groupings, structured


def _resolve_couplings(coupling: str | Mapping[str, str], names: list[str]) -> dict[str, str]:
    """Return the coupling of each grouping factor and structured term for which one was given."""
    if not isinstance(coupling, Mapping):
        return dict.fromkeys(names, coupling)
    couplings = {}
    for key, value in coupling.items():
        if (name := match_term_name(key, names)) is None:
            raise FormulaError(
                f"`coupling` names {key!r}, but the grouping factors and structured terms are "
                f"{format_names(names) or 'none'}.{suggest_name(key, names)}"
            )
        if name in couplings:
            raise FormulaError(f"`coupling` names {name!r} twice: keep one entry.")
        couplings[name] = value
    return couplings
