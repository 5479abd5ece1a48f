"""Checks on the values of a model's options, and on whether the model can use them."""

from collections.abc import Collection, Mapping

from hurdlemix.design import limits
from hurdlemix.design.parsed_model import ParsedModel
from hurdlemix.design.structured_terms import MATRIX_KINDS
from hurdlemix.design.types import Options
from hurdlemix.distributions import FAMILIES, LINKS, ZEROS
from hurdlemix.errors import FormulaError, format_names, suggest_name, validate_choice

COUPLINGS = ("correlated", "independent", "shared")
# Each fixed-effects-only part takes its formula from the option of the same name.
AUXILIARY_OPTIONS = ("dispersion", "shape")
COLUMN_OPTIONS = ("weights", "trials", "cluster", "sampling_weights", "strata")
_FAMILY_SYNONYMS = {"negbin": "nb2", "nbinom2": "nb2", "nbinom1": "nb1", "negative_binomial": "nb2"}


def check_option_values(options: Options) -> None:
    for name in ("formula", "occurrence", *AUXILIARY_OPTIONS, "family", "link", "zeros", *COLUMN_OPTIONS):
        value = getattr(options, name)
        if not isinstance(value, str) and not (value is None and name in ("occurrence", *COLUMN_OPTIONS)):
            expected = "the name of a column" if name in COLUMN_OPTIONS else "a string"
            advice = "" if expected == "a string" else ": add the values to the table and give their name"
            raise FormulaError(f"`{name}` must be {expected}, not {type(value).__name__}{advice}.")
    if family_name := _FAMILY_SYNONYMS.get(options.family.removeprefix("truncated_")):
        raise FormulaError(f"Unknown family {options.family!r}. Did you mean {family_name!r}?")
    for name, allowed in (("family", FAMILIES), ("link", LINKS), ("zeros", ZEROS)):
        validate_choice(name, getattr(options, name), allowed, FormulaError)
    for coupling in options.coupling.values() if isinstance(options.coupling, Mapping) else [options.coupling]:
        validate_choice("coupling", str(coupling), COUPLINGS, FormulaError)
    if options.classes is not None and not (
        type(options.classes) is int and 2 <= options.classes <= limits.MAX_CLASS_COUNT
    ):
        raise FormulaError(f"`classes` must be None or a whole number from 2 to the limit of {limits.MAX_CLASS_COUNT}.")
    for name in ("reml", "robust"):
        if not isinstance(value := getattr(options, name), bool):
            raise FormulaError(f"`{name}` must be True or False, not {value!r}.")
    if (by_factor := options.group_weights) is not None and not (
        isinstance(by_factor, Mapping) and by_factor and all(isinstance(name, str) for name in by_factor.values())
    ):
        raise FormulaError("`group_weights` must be a dict from grouping factors to columns, as in {'school': 'w1'}.")
    if options.reml and options.classes:
        raise FormulaError("reml=True estimates the variances of normal random effects: leave out `reml` or `classes`.")
    integration, methods = options.integration, ("auto", "laplace")
    is_node_count = type(integration) is int and 1 <= integration <= limits.MAX_NODE_COUNT
    if not (is_node_count or (isinstance(integration, str) and integration in methods)):
        raise FormulaError(
            f"`integration` must be 'auto', 'laplace' or a whole number of nodes from 1 to {limits.MAX_NODE_COUNT}."
            + suggest_name(integration, methods)
        )


def check_latent_classes(model: ParsedModel) -> None:
    if model.has_latent_terms:
        raise FormulaError("`classes` cannot be combined with structured terms or smooths: leave one out.")
    if len(model.groupings) != 1:
        raise FormulaError(
            f"`classes` needs exactly one grouping factor, and the model has {len(model.groupings)}: "
            "group by one column, as in (1 | g), or leave `classes` out."
        )
    if any(grouping.coupling != "correlated" for grouping in model.groupings.values()):
        raise FormulaError("`classes` takes only the default coupling, since each class spans both parts.")


def check_sampling_options(options: Options, model: ParsedModel) -> None:
    if options.uses_sandwich and model.has_latent_terms:
        raise FormulaError(
            "Structured terms and smooths link rows of different clusters, so they take no cluster-robust or survey "
            "option: use random intercepts, and ns(x, df) for a curve."
        )
    if options.is_survey and options.weights is not None:
        raise FormulaError("Frequency `weights` cannot be combined with a survey design: give one row for each unit.")
    if options.reml and options.sampling_weight_columns:
        raise FormulaError("A pseudo-likelihood has no restricted form: leave out `reml` or the sampling weights.")
    for name in (options.group_weights or {}).keys() - model.groupings:
        raise FormulaError(
            f"`group_weights` names {name!r}, but the grouping factors are {format_names(model.groupings) or 'none'}."
            + suggest_name(name, model.groupings)
        )


def find_unused_options(options: Options, model: ParsedModel) -> dict[str, str]:
    """Return an error message for each option that does not apply to the model's random terms."""
    messages = {}
    if isinstance(options.coupling, Mapping):
        for name, coupling in options.coupling.items():
            if coupling == "shared" and not match_term_name(name, model.coupled_names):
                messages["coupling"] = (
                    f"Shared coupling needs random terms for {name!r} in both parts: add them, or leave it out of "
                    "`coupling`."
                )
    elif options.coupling == "shared" and not model.coupled_names:
        messages["coupling"] = (
            "coupling='shared' needs a grouping factor with random terms in both parts: add one, or leave it out."
        )
    if options.classes is not None and options.integration != "auto":
        messages["integration"] = "With `classes` the likelihood is an exact sum: leave `integration` out."
    elif model.has_latent_terms:
        has_auxiliary_smooth = any(side.smooths for part, side in model.sides.items() if part in AUXILIARY_OPTIONS)
        if options.integration not in ("auto", "laplace", 1):
            messages["integration"] = (
                f"integration={options.integration} is quadrature, which cannot integrate structured terms or smooths: "
                "leave it out, or use integration='laplace'."
            )
        elif options.integration != "auto" and has_auxiliary_smooth:
            messages["integration"] = (
                "Laplace's approximation supports smooths only in the count and occurrence parts: leave `integration` "
                "out."
            )
    elif not model.groupings and isinstance(options.integration, int):
        messages["integration"] = (
            f"integration={options.integration} needs a random term to integrate over: add one, or leave it out."
        )
    for name in (options.matrices or {}).keys() - list_matrix_names(model).keys():
        messages["matrices"] = (
            f"`matrices` has {name!r}, but no term uses it: add known({name}) or car({name}), or leave it out."
        )
    return messages


def list_matrix_names(model: ParsedModel) -> dict[str, str]:
    """Map each column that needs a matrix to the name of a term that uses it."""
    return {item.term.group[0]: name for name, item in model.structured.items() if item.term.kind in MATRIX_KINDS}


def match_term_name(key: object, names: Collection[str]) -> str | None:
    """Return the name that equals a key of `coupling`, or else one that differs from it only in spaces."""
    if key in names:
        return str(key)
    return next((name for name in names if "(" in name and "".join(name.split()) == "".join(str(key).split())), None)
