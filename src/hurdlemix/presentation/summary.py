"""The content of a fit's summary: the model, each part's coefficients, the variance components and the problems."""

import math
import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from hurdlemix.design import Spec
from hurdlemix.design.part_labels import get_part_label, list_display_parts
from hurdlemix.inference import Fitted, coefficients, test_terms, variance_components
from hurdlemix.presentation.options import validate_flag
from hurdlemix.presentation.summary_formats import Section, Summary, format_p_value

_ZEROS_TITLES = {"hurdle": "Hurdle", "inflated": "Zero-inflated", "plain": "Plain", "truncated": "Zero-truncated"}
_OCCURRENCE_RATIOS = {"logit": "odds ratio", "cloglog": "hazard ratio"}
_NUMERIC_COLUMNS = ["estimate", "std_error", "conf_low", "conf_high"]


def summary(fit: Fitted, level: float = 0.95, *, ratios: bool = False) -> Summary:
    """Return a formatted summary of the model, its estimates and its problems.

    Args:
        fit: The fit.
        level: The confidence level.
        ratios: Give intervals for the rate and odds ratios in place of those for the coefficients.

    Returns:
        An object that prints as text, shows as HTML in a notebook, and has `to_markdown()` and `to_latex()`.
    """
    validate_flag("ratios", ratios)
    spec, table = fit.spec, coefficients(fit, level)
    parts = [part for part in list_display_parts(spec) if spec.parts[part].columns]
    sections = [_build_part_section(spec, part, table[table["part"] == part], level, ratios) for part in parts]
    if spec.smooths:
        sections.append(_build_smooth_section(spec, test_terms(fit)))
    if spec.factors or spec.structured:
        components = variance_components(fit, level)
        sections.append(_build_variance_section(spec, components[~components["term"].isin(spec.smooths)], level))
    notes = [fit.correction.description]
    if not np.isfinite(table["estimate"]).all():
        notes.append("An estimate of inf diverges, and one of NaN is not estimable from these data: see the problems.")
    return Summary(format_model_title(spec), _collect_facts(fit), tuple(sections), tuple(notes), fit.estimate.problems)


def format_model_title(spec: Spec) -> str:
    """Return the kind of model, in a few words."""
    adjectives = "additive " * bool(spec.smooths) + "mixed " * bool(spec.factors or spec.structured)
    return f"{_ZEROS_TITLES[spec.options.zeros]} {spec.options.family} {adjectives}model"


def _collect_facts(fit: Fitted) -> dict[str, str]:
    spec, estimate, options = fit.spec, fit.estimate, fit.spec.options
    facts = {"Formula": options.formula.strip()}
    for part in list_display_parts(spec):
        if part == "occurrence" or (part != "count" and spec.parts[part].formula != "1"):
            facts[part.capitalize()] = f"~ {spec.parts[part].formula}"
    if options.trials:
        facts["Trials"] = options.trials
    zero_count, weight_note = fit.n_zeros, f", counting the weights in {options.weights}" if options.weights else ""
    counts = f"{zero_count:,} zero ({zero_count / fit.nobs:.1%}), {fit.nobs - zero_count:,} positive"
    facts["Rows"] = f"{fit.nobs:,}{weight_note}: {counts}"
    if spec.factors:
        facts["Groups"] = "; ".join(f"{name}: {len(factor.levels):,}" for name, factor in spec.factors.items())
    if spec.structured and (fields := _describe_fields(fit)):
        facts["Resolution"] = fields
    if spec.factors or spec.has_latent_terms:
        facts["Integration"] = _describe_integration(fit)
    design_columns = {"weights": options.sampling_weights, "clusters": options.cluster, "strata": options.strata}
    design_columns |= {f"weights of {name}": column for name, column in (options.group_weights or {}).items()}
    if options.has_sampling_design:
        facts["Design"] = "; ".join(f"{role}: {name}" for role, name in design_columns.items() if name is not None)
    label = "REML log-likelihood" if options.reml else "Log-likelihood"
    criteria = (
        f"design-adjusted AIC {fit.aic:.2f}" if options.uses_sandwich else f"AIC {fit.aic:.2f}, BIC {fit.bic:.2f}"
    )
    facts["Pseudo-log-likelihood" if options.sampling_weight_columns else label] = (
        f"{estimate.loglik:.2f} with {estimate.n_params} parameters; {criteria}"
    )
    if not estimate.converged:
        facts["Converged"] = "NO: these estimates do not maximise the likelihood"
    return facts


def _describe_fields(fit: Fitted) -> str:
    integration, phrases = fit.estimate.integration, []
    for name, fields in integration.resolutions.items():
        distinct = " and ".join(dict.fromkeys(f"{spacing:.3g}" for spacing, _ in fields if spacing))
        phrases.append(f"{name}: " + (f"knots {distinct} apart" if distinct else "a knot at every location"))
    if integration.resolution_error:
        phrases.append(f"finer knots move a coefficient by up to {integration.resolution_error:.2g} standard errors")
    return "; ".join(phrases)


def _build_smooth_section(spec: Spec, tests: pd.DataFrame) -> Section:
    tests = tests[tests["edf"].notna() & (tests["part"] != "both")]
    columns = {
        "term": list(tests["term"]),
        "part": [get_part_label(spec, part) for part in tests["part"]],
        "edf": [f"{edf:.2f}" for edf in tests["edf"]],
        "p": list(map(format_p_value, tests["p_value"])),
    }
    return Section(
        "Smooths: effective degrees of freedom, and tests against zero", pd.DataFrame(columns), label_column_count=2
    )


def _describe_integration(fit: Fitted) -> str:
    integration = fit.estimate.integration
    text = "; ".join(f"{name}: {method}" for name, method in integration.methods.items())
    if fit.spec.has_latent_terms:
        text = "; ".join(dict.fromkeys(integration.methods.values()))
    if not integration.error:
        return text
    uses_laplace = any("Laplace" in method for method in integration.methods.values())
    return f"{text}; log-likelihood error about {integration.error:.2g}" + ", from the quadrature only" * uses_laplace


def _build_part_section(spec: Spec, part: str, table: pd.DataFrame, level: float, ratios: bool) -> Section:
    heading, ratio = _describe_part(spec, part)
    cells = _format_numbers(table)
    limits = [cells["conf_low"], cells["conf_high"]]
    columns = {"term": list(table["term"]), "estimate": cells["estimate"], "std. error": cells["std_error"]}
    if ratio and ratios:
        columns[ratio] = _format_exponentials(table["estimate"])
        limits = [_format_exponentials(table["conf_low"]), _format_exponentials(table["conf_high"])]
    columns |= dict(zip(_format_tail_headings(level), limits, strict=True))
    if part in ("count", "occurrence") or len(table) > 1 or _has_shape_test(spec, part, table):
        columns["p"] = list(map(format_p_value, table["p_value"]))
    if ratio:
        columns.setdefault(ratio, _format_exponentials(table["estimate"]))
    return Section(heading, pd.DataFrame(columns))


def _has_shape_test(spec: Spec, part: str, table: pd.DataFrame) -> bool:
    """Whether a lone coefficient is a named shape parameter with a test of 0. For an intercept, 0 has no meaning."""
    return part == "shape" and spec.distribution.family.shape_term is not None and bool(table["p_value"].notna().all())


def _describe_part(spec: Spec, part: str) -> tuple[str, str | None]:
    """Return a part's heading, and the name of its coefficients' exponentials if they have one."""
    distribution = spec.distribution
    family, link = distribution.family, distribution.link.name
    if part == "occurrence" and distribution.link.scales_positive_mean:
        return f"Occurrence: log density n, with P(Y > 0) = 1 - exp(-n), {link} link", "density ratio"
    if part == "occurrence":
        event = "P(not a structural zero)" if distribution.zeros == "inflated" else "P(Y > 0)"
        return f"Occurrence: {event}, {link} link", _OCCURRENCE_RATIOS.get(link)
    if part == "dispersion":
        return f"Dispersion: d, where the parent's {family.dispersion_meaning}", "exp(estimate)"
    if part == "shape":
        return f"Shape: {family.shape_meaning}", None
    if distribution.link.scales_positive_mean:
        return f"{get_part_label(spec, part).capitalize()}: log amount w per unit of density, with E[Y] = n w", "ratio"
    noun = "counts" if family.discrete else "amounts"
    subject = {"plain": f"all {noun}", "inflated": f"{noun} at risk"}.get(distribution.zeros, f"positive {noun}")
    subject += f" below {family.max_value:g}" * family.has_atom_at_maximum()
    ratio = "odds ratio" if family.mean_link == "logit" else "rate ratio" if family.discrete else "ratio"
    truncated = family.has_zero_mass and distribution.zeros in ("hurdle", "truncated")
    scale = f"{family.mean_link} link" + " for the parent's mean" * truncated
    return f"{get_part_label(spec, part).capitalize()}: size of {subject}, {scale}", ratio


def _build_variance_section(spec: Spec, table: pd.DataFrame, level: float) -> Section:
    couplings = {
        name: factor.coupling for name, factor in spec.factors.items() if len({e.part for e in factor.effects}) > 1
    }
    couplings |= {name: term.coupling for name, term in spec.structured.items() if len(term.parts) > 1}
    if spec.options.classes:
        heading = f"Random effects: {spec.options.classes} classes"
    elif len(spec.factors) + len(spec.structured) > 1 and couplings:
        heading = "Random effects: parts " + ", ".join(f"{coupling} for {name}" for name, coupling in couplings.items())
    else:
        heading = "Random effects" + "".join(f": {coupling} between the parts" for coupling in couplings.values())
    effects = [re.sub(r"(^|, )count:", rf"\1{get_part_label(spec, 'count')}:", term) for term in table["term"]]
    columns = {"group": list(table["group"]), "kind": list(table["kind"]), "effect": effects}
    columns |= dict(
        zip(["estimate", "std. error", *_format_tail_headings(level)], _format_numbers(table).values(), strict=True)
    )
    return Section(heading, pd.DataFrame(columns), label_column_count=3)


def _format_tail_headings(level: float) -> list[str]:
    return [f"{50 * (1 - level):.6g}%", f"{50 * (1 + level):.6g}%"]


def _format_numbers(table: pd.DataFrame) -> dict[str, list[str]]:
    """Return the numeric columns as text, with enough decimals for two digits of every standard error."""
    errors = table["std_error"].to_numpy()
    scientific_mask = (errors > 0) & (errors < 1e-5)
    decimals = max(3, 1 - math.floor(math.log10(errors[errors >= 1e-5].min(initial=1))))

    def format_cell(name: str, value: float, scientific: bool) -> str:
        if math.isnan(value):
            return "NaN" if name == "estimate" else ""
        return f"{value:.3e}" if scientific or abs(value) >= 1e6 else f"{value:z.{decimals}f}"

    return {
        name: [format_cell(name, *pair) for pair in zip(table[name], scientific_mask, strict=True)]
        for name in _NUMERIC_COLUMNS
    }


def _format_exponentials(values: Iterable[float]) -> list[str]:
    with np.errstate(over="ignore"):
        powers = np.exp(list(values))
    return ["" if math.isnan(x) else f"{x:.3f}" if 0.01 <= x < 1e5 else f"{x:.3g}" for x in powers]
