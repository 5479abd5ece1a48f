"""The model in prose and in equations, and the call that fits it."""

from collections.abc import Iterable, Mapping
from dataclasses import fields

from hurdlemix.design import FactorSpec, Spec
from hurdlemix.design.part_labels import get_part_label, list_display_parts
from hurdlemix.design.types import StructuredSpec
from hurdlemix.diagnostics.responses import allows_zeros
from hurdlemix.distributions import PREDICTOR_KEYS

_COUPLING_PHRASES = {
    "correlated": "may be correlated",
    "independent": "are assumed independent",
    "shared": "are proportional to each other",
}
_PROCESS_PHRASES = {
    "ar1": "whose correlation falls by the factor rho with each time step",
    "ou": "whose correlation decays exponentially with the time between rows",
    "matern": "that varies over space, with a correlation of about 0.13 at the distance given as its range",
    "known": "whose covariance between levels is proportional to the given matrix",
    "car": "that is correlated between neighbouring regions",
}


def _join_names(names: Iterable[str]) -> str:
    """Return "a, b and c"; a long list ends in "and 4 more"."""
    *others, last = names
    if len(others) > 8:
        others, last = others[:6], f"{len(others) - 5} more"
    return f"{', '.join(others)} and {last}" if others else last


def _describe_terms(spec: Spec, part: str) -> str:
    terms = [term.name for term in spec.parts[part].terms if term.factors]
    return f"varies with {_join_names(terms)}" if terms else "has no fixed predictors"


def describe_model(spec: Spec) -> list[str]:
    """Return a few short paragraphs for a reader who does not know the formula language."""
    y, zeros, family = spec.response, spec.options.zeros, spec.distribution.family
    truncation = "zero-truncated " * (family.has_zero_mass and zeros in ("hurdle", "truncated"))
    parent, count_terms = f"{truncation}{family.title} distribution", _describe_terms(spec, "count")
    label = get_part_label(spec, "count")
    if spec.distribution.link.scales_positive_mean:
        structure = (
            f"The model describes the mean of {y} as a density times an amount per unit of density. The occurrence "
            "part gives the density, which sets the probability of a value above zero, and "
            f"{_describe_terms(spec, 'occurrence')}. The {label} part gives that amount, and {count_terms}. Values "
            f"above zero have a {parent}."
        )
    elif zeros == "hurdle":
        structure = (
            f"The model describes {y} in two parts. The occurrence part gives the probability that it is above zero, "
            f"and {_describe_terms(spec, 'occurrence')}. The {label} part gives its size when it is above zero, as a "
            f"{parent}, and {count_terms}."
        )
    elif zeros == "inflated":
        structure = (
            f"The model describes {y} as a mixture of structural zeros and a {parent}, which can give zeros too. "
            "The occurrence part gives the probability that a row is not a structural zero, and "
            f"{_describe_terms(spec, 'occurrence')}. The {label} part gives the mean of the other rows, and "
            f"{count_terms}."
        )
    else:
        structure = f"The model describes {y} by a {parent} whose mean {count_terms}."
    for name, part in spec.parts.items():
        if name not in ("count", "occurrence") and any(term.factors for term in part.terms):
            structure += f" Its {name} {_describe_terms(spec, name)}."
    caveat = "The estimates are associations in these data, and do not by themselves show a cause."
    if "occurrence" in spec.parts:
        caveat += " The two parts are a way to describe one distribution: they do not show two stages in time."
    groups = " ".join(_describe_factor(spec, factor) for factor in spec.factors.values())
    processes = " ".join(_describe_process(spec, term) for term in spec.structured.values())
    if spec.smooths:
        structure += " Each s() is a smooth curve or surface, whose smoothness is estimated from the data."
    return list(filter(None, [structure, groups, processes, caveat]))


def _describe_process(spec: Spec, term: StructuredSpec) -> str:
    effect = "effect" if term.effect == "Intercept" else f"slope of {term.effect}"
    parts = "each part" if len(term.parts) > 1 else f"the {get_part_label(spec, term.parts[0])} part"
    coupling = f" The two parts' effects {_COUPLING_PHRASES[term.coupling]}." * (len(term.parts) > 1)
    return f"{term.name} adds to {parts} a normal random {effect} {_PROCESS_PHRASES[term.kind]}.{coupling}"


def _describe_factor(spec: Spec, factor: FactorSpec) -> str:
    by_part: dict[str, list[str]] = {}
    for effect in factor.effects:
        by_part.setdefault(effect.part, []).append(
            "intercept" if effect.term == "Intercept" else f"{effect.term} slope"
        )
    if len(by_part) > 1 and by_part["count"] == by_part["occurrence"]:
        effects = f"{_join_names(by_part['count'])} in each part"
    else:
        effects = ", and a random ".join(
            f"{_join_names(names)} in the {get_part_label(spec, part)} part" for part, names in by_part.items()
        )
    sentence = f"Each of the {len(factor.levels):,} levels of {factor.name} has a random {effects}"
    if spec.options.classes:
        return f"{sentence}, which it takes from one of {spec.options.classes} classes."
    coupling = f" The two parts' effects {_COUPLING_PHRASES[factor.coupling]}." if len(by_part) > 1 else ""
    return f"{sentence}, drawn from a normal distribution.{coupling}"


def format_equations(spec: Spec) -> list[tuple[str, str]]:
    """Return the model's equations, each as its left side and the remainder."""
    distribution = spec.distribution
    family, zeros = distribution.family, distribution.zeros
    multiplier = "q " if "occurrence" in spec.parts else ""
    zero_probability = {"hurdle": "1 \u2212 q", "inflated": "1 \u2212 q + q f(0)"}.get(zeros, "f(0)")
    divisor = " / (1 \u2212 f(0))" if family.has_zero_mass and zeros in ("hurdle", "truncated") else ""
    lines = [("P(Y = 0)", f"= {zero_probability}")] if allows_zeros(distribution) else []
    lines.append(("P(Y = y)" if family.discrete else "density(y)", f"= {multiplier}f(y){divisor}, for y > 0"))
    location = "median" if family.name == "lognormal" else "mean proportion" if family.needs_trials else "mean"
    location = "mean" if distribution.link.scales_positive_mean else location
    parent = f"is {family.title} with {location} μ" + f" below {family.max_value:g}" * family.has_atom_at_maximum()
    if family.has_dispersion:
        parent += f", and {family.dispersion_meaning.replace('mean', 'μ').replace('^2', '²')}"
    lines.append(("f", parent))
    if "shape" in spec.parts:
        lines.append(("s", f"is {family.shape_meaning}"))
    left_sides = PREDICTOR_KEYS | {"occurrence": f"{distribution.link.name}(q)", "count": f"{family.mean_link}(μ)"}
    if distribution.link.scales_positive_mean:
        lines += [("q", "= 1 \u2212 exp(\u2212n)"), ("μ", "= n w / q")]
        left_sides |= {"occurrence": "log(n)", "count": "log(w)"}
    lines += [(left_sides[part], f"~ {spec.parts[part].formula}") for part in list_display_parts(spec)]
    prior = f"one of {spec.options.classes} points" if spec.options.classes else "Normal(0, Σ)"
    return lines + [(f"effects of {name}", f"~ {prior}") for name in spec.factors]


def format_fit_call(spec: Spec) -> str:
    """Return Python that fits the model again, with only the options that differ from their defaults."""
    arguments = [repr(spec.options.formula), "data"]
    family_defaults = {"zeros": spec.distribution.family.default_zeros}
    for field in fields(spec.options)[1:]:
        if (value := getattr(spec.options, field.name)) != family_defaults.get(field.name, field.default):
            text = repr(dict(value) if isinstance(value, Mapping) else value)
            arguments.append(f"{field.name}={'matrices' if field.name == 'matrices' else text}")
    return "import hurdlemix as hm\n\nfit = hm.fit(\n" + "".join(f"    {line},\n" for line in arguments) + ")"
