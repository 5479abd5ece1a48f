"""Runs every model check and flags results with family-wise error control."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from textwrap import fill

import numpy as np
import pandas as pd

from hurdlemix.diagnostics.checks.dependence import check_clusters, check_serial, encode_clusters, encode_times
from hurdlemix.diagnostics.checks.mean import check_mean
from hurdlemix.diagnostics.checks.population import check_population
from hurdlemix.diagnostics.checks.positives import check_positives
from hurdlemix.diagnostics.checks.random_effects import check_random_effects
from hurdlemix.diagnostics.checks.result import CheckResult
from hurdlemix.diagnostics.checks.spatial import check_spatial, encode_locations
from hurdlemix.diagnostics.checks.trends import check_trends
from hurdlemix.diagnostics.checks.zeros import check_zeros
from hurdlemix.diagnostics.design_based_tests import DesignBasedTestContext
from hurdlemix.diagnostics.fitted_rows import get_expanded_design
from hurdlemix.diagnostics.score_tests import ScoreTestContext
from hurdlemix.errors import validate_alpha
from hurdlemix.inference.averages import normalize_names
from hurdlemix.inference.fitted import Fitted
from hurdlemix.inference.multiplicity import adjust_p_values


@dataclass(frozen=True, eq=False, repr=False)
class Checks:
    """The outcome of `check`. It prints as a verdict, with a sentence for each flagged check.

    Attributes:
        table: One row per check: `check`, `scope`, `part`, `variable`, `statistic`, `df`, `p_value`,
            `p_adjusted`, `flagged` and `message`.
        alpha: The family-wise error rate: the maximum probability of any flag under a correct model.
    """

    table: pd.DataFrame
    alpha: float

    @property
    def flagged(self) -> pd.DataFrame:
        """The flagged rows, smallest p-value first."""
        return self.table[self.table["flagged"]].sort_values("p_value", kind="stable")

    @property
    def verdict(self) -> str:
        """One sentence on the checks as a whole."""
        flagged_count = len(self.flagged)
        opening = f"{flagged_count or 'None'} of {len(self.table)} checks {'are' if flagged_count > 1 else 'is'}"
        return f"{opening} flagged, at an overall false alarm rate of {100 * self.alpha:g}%."

    def __repr__(self) -> str:
        lines = [f"- {row.check}: {row.message}" for row in self.flagged.itertuples()]
        return "\n".join([self.verdict, *(fill(line, 100, subsequent_indent="  ") for line in lines)])

    def _repr_html_(self) -> str:
        items = "".join(f"<li><b>{row.check}</b>: {escape(row.message)}</li>" for row in self.flagged.itertuples())
        table = self.table.drop(columns="message").to_html(index=False, na_rep="", float_format="{:.3g}".format)
        return f"<p>{self.verdict}</p><ul>{items}</ul><details><summary>All checks</summary>{table}</details>"


def check(
    fit: Fitted,
    time: str | None = None,
    cluster: str | Sequence[str] | None = None,
    alpha: float = 0.05,
    seed: int | np.random.Generator | None = 0,
    *,
    coordinates: Sequence[str] | None = None,
) -> Checks:
    """Test whether the model describes the data, in each part, and say what to try if it does not.

    Args:
        fit: The fit.
        time: A column that orders the rows of a group, to look for serial dependence.
        cluster: One or more columns, not in the model, within whose levels rows may be correlated.
        alpha: The family-wise error rate, controlled by Holm's method.
        seed: Fixes the draws that calibrate the checks.
        coordinates: Two columns, to look for spatial correlation; by default those of each `matern` term.

    Returns:
        The checks; `.table` has a row for each.
    """
    return run_checks(fit, time, cluster, alpha, seed, labels=True, coordinates=coordinates)


def run_checks(
    fit: Fitted,
    time: str | None,
    cluster: str | Sequence[str] | None,
    alpha: float,
    seed: int | np.random.Generator | None,
    labels: bool,
    coordinates: Sequence[str] | None = None,
) -> Checks:
    """Run `check`. Its messages name a row only if `labels` is true."""
    validate_alpha(alpha)
    if not isinstance(time, str | None):
        raise ValueError(f"time must be the name of one column, not {type(time).__name__}.")
    design = get_expanded_design(fit, "check")
    time_codes = None if time is None else encode_times(design, time)
    clusters = {name: encode_clusters(design, name) for name in normalize_names(cluster)}
    locations = encode_locations(design, coordinates)
    with np.errstate(all="ignore"):
        is_design_based = design.spec.options.has_sampling_design
        context_type = DesignBasedTestContext if is_design_based else ScoreTestContext
        context = context_type(fit, design, np.random.default_rng(seed))
        results = [*check_zeros(context), *check_mean(context), *check_positives(context, labels)]
        results += check_trends(context)
        if time is not None and time_codes is not None:
            results += check_serial(context, time, time_codes)
        for names, points in locations.items():
            results += check_spatial(context, names, points)
        results += check_clusters(context, clusters)
        if not is_design_based:  # these checks take the groups as an independent, unweighted sample
            results += [*check_random_effects(context), *check_population(context)]
    return Checks(_build_table(results, alpha), alpha)


def _build_table(results: list[CheckResult], alpha: float) -> pd.DataFrame:
    adjusted = adjust_p_values(np.array([result.statistic.p_value for result in results]), "holm")
    return pd.DataFrame(
        {
            "check": result.check,
            "scope": result.scope,
            "part": result.part,
            "variable": result.variable,
            "statistic": result.statistic.value,
            "df": np.nan if result.statistic.df is None else result.statistic.df,
            "p_value": result.statistic.p_value,
            "p_adjusted": p_adjusted,
            "flagged": p_adjusted <= alpha,
            "message": result.format_message(is_flagged=bool(p_adjusted <= alpha)),
        }
        for result, p_adjusted in zip(results, adjusted, strict=True)
    )
