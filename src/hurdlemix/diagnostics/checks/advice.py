"""Phrases and suggested model changes that several checks use."""

from hurdlemix.design.types import SmoothTermSpec, Spec

RESPONSE_DESCRIPTIONS = {"occurrence": "whether the response is positive", "count": "the size of the positives"}
_ALTERNATIVE_FAMILIES = {
    "poisson": ("nb2", "compois"),
    "geometric": ("nb2", "compois"),
    "nb2": ("nb1", "genpois"),
    "nb1": ("nb2", "genpois"),
    "genpois": ("nb2", "compois"),
    "compois": ("nb2", "genpois"),
    "binomial": ("betabinomial",),
    "gamma": ("gengamma", "lognormal"),
    "lognormal": ("gengamma", "gamma"),
    "tweedie": ("gengamma", "gamma"),
}
_QUADRATIC_VARIANCE_FAMILIES = ("gamma", "lognormal", "gengamma")  # the variance is proportional to the squared mean


def get_formula_argument(spec: Spec, part: str) -> str:
    """Return the argument of `fit` in which a user adds a term to `part`."""
    return "the formula" if part == "count" or part not in spec.parts else f"{part}="


def suggest_families(spec: Spec, *names: str) -> str:
    """Suggest the families in `names`, or by default the closest alternatives to the fitted family."""
    names = names or _ALTERNATIVE_FAMILIES.get(spec.options.family, ())
    if not names:
        return "Try further predictors of the variance, in dispersion=."
    return "Try " + " or ".join(f"family={name!r}" for name in names) + "."


def suggest_variance_function(spec: Spec, grows_faster: bool) -> str:
    """Suggest a model whose variance grows faster, or more slowly, with the mean than the fitted family's."""
    if spec.options.family not in _QUADRATIC_VARIANCE_FAMILIES:
        return suggest_families(spec)
    alternative = "" if grows_faster else "family='tweedie', whose variance is a lower power of the mean, or "
    return f"Try {alternative}the mean's predictors in dispersion=."


def suggest_classes(spec: Spec) -> str:
    """Suggest one more latent class, or return "" unless the model has the one grouping factor that this needs."""
    if len(spec.factors) != 1 or spec.has_latent_terms:
        return ""
    return f"If the groups are of distinct kinds, try classes={(spec.options.classes or 1) + 1}."


def count_term_columns(spec: Spec, part: str, variable: str) -> int:
    """Return how many columns describe a curve in `variable`: its main effects', or 1 if it only interacts."""
    terms = [term for term in spec.parts.get(part, spec.parts["count"]).terms if variable in term.variables]
    is_interacting = bool(terms) and spec.predictors.get(variable) is None
    return sum(len(term.columns) for term in terms if len(term.variables) == 1) or int(is_interacting)


def find_smooth(spec: Spec, part: str, variable: str) -> SmoothTermSpec | None:
    """Return the first smooth in `part` that has `variable` as a covariate."""
    for smooth in spec.smooths.values():
        if smooth.part == part and any(variable in each.variables for each in smooth.encoder.expression.covariates):
            return smooth
    return None


def suggest_spline(spec: Spec, part: str, variable: str) -> str:
    """Return a spline term in `variable` that is more flexible than the terms that `part` has."""
    if smooth := find_smooth(spec, part, variable):
        return f"a larger k= in {smooth.term}"
    return f"bs({quote_column(variable)}, df={max(count_term_columns(spec, part, variable) + 2, 4)})"


def list_random_terms(spec: Spec, factor_name: str, part: str) -> list[str]:
    """Return the terms that vary by `factor_name` in `part`, or in the count part if the model lacks `part`."""
    part = part if part in spec.parts else "count"
    effects = spec.factors[factor_name].effects if factor_name in spec.factors else ()
    return [effect.term for effect in effects if effect.part == part]


def quote_column(column: str) -> str:
    """Return a column name as it is written in a formula."""
    return column if column.replace(".", "_").isidentifier() else f"`{column}`"
