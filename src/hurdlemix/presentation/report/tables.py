"""The report's tables of marginal effects, explained variance and checks."""

import math
from contextlib import suppress
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from hurdlemix.design import Design, Spec
from hurdlemix.design.part_labels import get_part_label
from hurdlemix.diagnostics import Checks
from hurdlemix.errors import DataError
from hurdlemix.inference import Fitted, marginal_effects, r2
from hurdlemix.inference.effects import format_values
from hurdlemix.inference.slopes import NoSlopeError
from hurdlemix.presentation.plots.effects import MAX_SERIES_COUNT, select_representative_values
from hurdlemix.presentation.summary_formats import Section, format_p_value

_MAX_LEVEL_COUNT = 30
_MAX_CONTRAST_COUNT = 80
_MAX_INTERACTION_COUNT = 3
_MAX_MODERATOR_VALUE_COUNT = 8  # a numeric moderator with more values is set to three quantiles
_ELEMENT_BUDGET = 60_000_000  # contrasts x rows x parameters


def build_effects_table(fit: Fitted, predictors: list[str]) -> tuple[Section | None, list[str]]:
    """Return a table of each contrast or slope of `predictors`, and the model's predictors that it omits."""
    row_count = fit.require_design("report").rows.row_count
    budget = min(max(_ELEMENT_BUDGET // (row_count * len(fit.estimate.theta)), 6), _MAX_CONTRAST_COUNT)
    records, included = [], set()
    for name in predictors:
        contrast_count = _count_contrasts(fit.spec, name)
        if 0 < contrast_count <= min(budget, _MAX_LEVEL_COUNT):
            with suppress(DataError):  # a term such as log(a - b) can be undefined when one predictor is set alone
                records += _format_effects(fit.spec, _compute_effects(fit, name), {"predictor": name})
                budget -= contrast_count
                included.add(name)
    section = Section("Marginal effects", pd.DataFrame(records), label_column_count=2) if records else None
    return section, [name for name in fit.spec.predictors if name not in included]


def find_interactions(design: Design, predictors: list[str]) -> list[tuple[str, str]]:
    """Return the first pairs of `predictors` that interact, as (variable, moderator).

    The variable is the one with fewer distinct values, such as the arm of a trial, and the moderator is then the time.
    """
    terms = [term for part in design.spec.parts.values() for term in part.terms if len(term.factors) > 1]
    pairs = []
    for pair in combinations(predictors, 2):
        if any(term.variables.issuperset(pair) for term in terms):
            variable, moderator = sorted(pair, key=lambda name: design.frame[name].nunique())
            if _count_contrasts(design.spec, variable) < MAX_SERIES_COUNT:
                pairs.append((variable, moderator))
    return pairs[:_MAX_INTERACTION_COUNT]


def build_interaction_table(fit: Fitted, variable: str, moderator: str) -> Section | None:
    """Return the effect of `variable` with `moderator` set to each of its values, or `None` if that is too long."""
    design = fit.require_design("report")
    values = select_representative_values(design, moderator)
    if fit.spec.predictors[moderator] is None and design.frame[moderator].nunique() <= _MAX_MODERATOR_VALUE_COUNT:
        values = np.unique(pd.to_numeric(design.frame[moderator])).tolist()
    if len(values) * _count_contrasts(fit.spec, variable) > _MAX_CONTRAST_COUNT:
        return None
    records = []
    with suppress(DataError):
        for value in values:
            effects = _compute_effects(fit, variable, at={moderator: [value]})
            records += _format_effects(fit.spec, effects, {"at": f"{moderator} = {format_values(value)}"})
    return (
        Section(f"Effect of {variable} by {moderator}", pd.DataFrame(records), label_column_count=2)
        if records
        else None
    )


def _count_contrasts(spec: Spec, name: str) -> int:
    levels = spec.predictors[name]
    return 1 if levels is None else len(levels) - 1


def _compute_effects(fit: Fitted, name: str, **options: Any) -> pd.DataFrame:
    """Return the marginal effects of `name`; if it has no slope, the contrast of its maximum with its minimum."""
    try:
        return marginal_effects(fit, name, **options)
    except NoSlopeError:
        x = pd.to_numeric(fit.require_design("report").frame[name])
        return marginal_effects(fit, name, values=[x.min(), x.max()], **options)


def _format_effects(spec: Spec, effects: pd.DataFrame, labels: dict[str, str]) -> list[dict[str, str]]:
    """Return one record of text for each contrast, starting with `labels`."""
    headings = {
        "mean": "mean",
        "mean_via_occurrence": "via occurrence",
        "mean_via_count": f"via {get_part_label(spec, 'count')}",
        "occurrence": "P(Y > 0)",
        "positive_mean": "mean if positive",
    }
    records = []
    for contrast, table in effects.groupby("contrast", sort=False):
        rows = {row.kind: row for row in table.itertuples() if row.kind in headings}
        # The two components are rounded like the mean, which is their sum.
        cells = {
            headings[kind]: _format_interval(row, rows["mean" if "via" in kind else kind].std_error)
            for kind, row in rows.items()
        }
        records.append({**labels, "contrast": "per unit" if contrast == "slope" else contrast, **cells})
    return records


def _format_interval(row: Any, std_error: float) -> str:
    """Return the estimate and, on a second line, its interval, rounded to two digits of `std_error`."""
    estimate, low, high = row.estimate, row.conf_low, row.conf_high
    if math.isnan(estimate):
        return "not estimable"
    if not 0 < std_error < math.inf or math.isnan(low + high):
        return f"{estimate:z.3g}"
    decimals = 1 - math.floor(math.log10(std_error))
    format_spec = f"z.{max(decimals, 0)}f" if -6 < decimals < 7 else "z.3g"
    return f"{estimate:{format_spec}}\n{low:{format_spec}} to {high:{format_spec}}"


def build_r2_table(fit: Fitted) -> Section:
    """Return each part's R-squared; with random effects, both kinds of it and the intraclass correlation."""
    table = r2(fit)
    headings = {"marginal": "R²"}
    if fit.spec.factors or fit.spec.structured:
        headings = {"marginal": "marginal R²", "conditional": "conditional R²", "icc": "ICC"}
    cells = {
        heading: table[name].map("{:z.3f}".format).replace("nan", "not estimable") for name, heading in headings.items()
    }
    parts = table["part"].map({"overall": "Y", "occurrence": "whether Y > 0", "count": "Y if positive"})
    return Section("Explained variance", pd.DataFrame({"of": parts} | cells))


def build_checks_table(spec: Spec, checks: Checks) -> Section:
    """Return every check as text."""
    table = checks.table
    names = ["z" if math.isnan(df) else f"χ²({df:.0f})" for df in table["df"]]
    statistics = [
        f"y = {value:g}" if check == "outlier" else f"{name} = {value:z.2f}"
        for check, name, value in zip(table["check"], names, table["statistic"], strict=True)
    ]
    cells = table[["check", "part", "variable", "scope"]].assign(
        part=[get_part_label(spec, part) for part in table["part"]],
        statistic=statistics,
        p=table["p_value"].map(format_p_value),
        **{"adjusted p": table["p_adjusted"].map(format_p_value)},
        flagged=table["flagged"].map({True: "yes", False: ""}),
    )
    return Section("All checks", cells, label_column_count=4)
