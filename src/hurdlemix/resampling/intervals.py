"""`confint`: one table of intervals, by any of four methods."""

from collections.abc import Iterable
from concurrent.futures import Executor

import numpy as np
import pandas as pd

from hurdlemix.arrays import Flags
from hurdlemix.errors import suggest_name, validate_choice
from hurdlemix.inference import Fitted
from hurdlemix.resampling.bootstrap import compute_bootstrap_intervals
from hurdlemix.resampling.profile import compute_profile_intervals
from hurdlemix.resampling.refits import Seed
from hurdlemix.resampling.sandwich import make_robust_fit
from hurdlemix.resampling.targets import build_wald_table, list_targets

METHODS = ("wald", "profile", "bootstrap", "sandwich")


def confint(
    fit: Fitted,
    method: str = "wald",
    *,
    level: float = 0.95,
    terms: str | Iterable[str] | None = None,
    corrected: bool = True,
    n: int | None = None,
    seed: Seed = None,
    cluster: str | None = None,
    executor: Executor | None = None,
) -> pd.DataFrame:
    """Confidence intervals for the coefficients and for the random effects' SDs, correlations and loadings.

    Args:
        fit: The fit.
        method: `"wald"`, the intervals of `coefficients` and `variance_components`; `"profile"`, from the
            likelihood ratio; `"bootstrap"`, from refits to data simulated from the fit; or `"sandwich"`, which
            holds when the model has the variation within clusters wrong.
        level: The confidence level.
        terms: Keep only these rows, which saves a profile's time. Name a term (`"mined"`, `"count:mined[T.yes]"`),
            a part, a grouping factor or a kind (`"sd"`).
        corrected: Whether the intervals carry the small-sample correction. `False` gives each method's textbook
            interval.
        n: The number of bootstrap refits; 1,000 by default.
        seed: Gives the same bootstrap on any number of workers.
        cluster: The column that names the sandwich's independent clusters. By default they are the levels of the
            outermost grouping factor, or the rows if there is none.
        executor: Where to run the profile or the bootstrap; by default on every core.

    Returns:
        `kind`, `part` (`"random"` unless the row is a coefficient), `group`, `term`, `estimate`, `std_error`,
        `conf_low` and `conf_high`. The bootstrap and the sandwich give their own `std_error`. The bootstrap adds how
        many refits `failed` to give the quantity, and in how many it `diverged`.

    Raises:
        DataError: The sandwich is asked of crossed factors, or of clusters that split a group.
    """
    validate_choice("method", method, METHODS)
    for name, value, methods in [
        ("cluster", cluster, ["sandwich"]),
        ("n", n, ["bootstrap"]),
        ("seed", seed, ["bootstrap"]),
        ("executor", executor, ["profile", "bootstrap"]),
    ]:
        if value is not None and method not in methods:
            raise ValueError(f"{name}= has no effect on {method} intervals: use method={methods[0]!r}.")
    if method in ("profile", "sandwich") and fit.spec.has_latent_terms:
        raise ValueError(
            f"method={method!r} does not support structured terms or smooths: use method='wald' or 'bootstrap'."
        )
    if method in ("profile", "bootstrap") and fit.spec.options.uses_sandwich:
        raise ValueError(
            f"{method.capitalize()} intervals assume the likelihood, and would ignore this fit's cluster-robust "
            "or survey covariance: use method='wald'."
        )
    table = build_wald_table(make_robust_fit(fit, cluster) if method == "sandwich" else fit, level, corrected)
    selected_rows = _select_rows(table, terms)
    table = table[selected_rows].reset_index(drop=True)
    if method in ("wald", "sandwich"):
        return table
    targets = [
        target for target, requested in zip(list_targets(fit, corrected), selected_rows, strict=True) if requested
    ]
    if method == "profile":
        return compute_profile_intervals(fit, table, targets, level, executor)
    return compute_bootstrap_intervals(fit, table, targets, level, corrected, 1000 if n is None else n, seed, executor)


def _select_rows(table: pd.DataFrame, terms: str | Iterable[str] | None) -> Flags:
    if terms is None:
        return np.ones(len(table), dtype=bool)
    whole_term = table["term"].str.replace(r"\[[^\]]*\]", "", regex=True)
    qualified = [table["part"] + ":" + term for term in (table["term"], whole_term)]
    names = np.column_stack([table["kind"], table["part"], table["group"], table["term"], whole_term, *qualified])
    requested = [terms] if isinstance(terms, str) else list(terms)
    for name in requested:
        if not (names == name).any():
            raise ValueError(
                f"confint has no term, part, group or kind named {name!r}.{suggest_name(name, names.flat)}"
            )
    return np.isin(names, requested).sum(axis=1) > 0
