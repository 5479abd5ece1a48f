"""Adjusted means, their contrasts, and totals."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from hurdlemix.errors import validate_choice
from hurdlemix.inference.averages import Counterfactual, Sample, normalize_names
from hurdlemix.inference.contrasts import (
    Contrasts,
    make_table,
    require_comparable,
    require_joint_options,
    tabulate_contrasts,
    tabulate_joint_contrasts,
    tabulate_means,
)
from hurdlemix.inference.correction import require_level
from hurdlemix.inference.dual import DualArray
from hurdlemix.inference.effects import format_values, list_problems
from hurdlemix.inference.estimand import Estimand, concatenate_estimands
from hurdlemix.inference.expectations import Expectations, require_kind
from hurdlemix.inference.pairwise import select_adjustment
from hurdlemix.inference.pooling import FitOrPool, list_fits
from hurdlemix.inference.problem_warnings import warn_of_problems
from hurdlemix.inference.sample_set import SampleSet
from hurdlemix.inference.settings import expand_settings, parse_at, require_predictor


def marginal_means(
    fit: FitOrPool,
    variables: str | Iterable[str] | None = None,
    kind: str | Iterable[str] = "mean",
    *,
    at: Mapping[str, Any] | None = None,
    by: str | Iterable[str] | None = None,
    data: Any = None,
    average_over: str | None = None,
    weights: str | None = None,
    scope: str = "population",
    pairwise: bool = False,
    hypothesis: Mapping[str, Sequence[float]] | None = None,
    joint: bool = False,
    scale: str = "difference",
    adjust: str | None = None,
    level: float = 0.95,
    corrected: bool = True,
) -> pd.DataFrame:
    """Means with some predictors set to each combination of their values, or contrasts of those means.

    Each mean averages the same rows, so all other predictors keep their observed distribution.

    Args:
        fit: The fit.
        variables: The predictors to set. A factor takes each level, and a number its quartiles. With none, the
            result is the overall mean.
        kind: One or several of the kinds of `predict`.
        at: Values to set in every row, such as `{"dose": [0, 5, 10]}`. `data` need not have these columns.
        by: Columns whose subsets of the rows are averaged separately.
        data: Rows to average over; by default the fitted table's rows with complete predictors, including those
            with a missing response.
        average_over: A column whose levels count equally, however many rows each has. In a survey, each level counts
            as the mean of its sampling weights.
        weights: A column of weights for the average.
        scope: As in `predict`.
        pairwise: Give the contrast of each pair of means, within each subset, in place of the means.
        hypothesis: Named linear combinations of the table's rows, such as `{"b - a": [-1, 1]}`.
        joint: Give one test that all the combinations in `hypothesis` are 0.
        scale: Of the contrasts: `"difference"`, or `"ratio"`, which combines the logs of the means.
        adjust: How contrasts of one kind allow for their number: `"tukey"` (the default for pairs), `"holm"` (with
            Bonferroni's intervals), `"bonferroni"` or `"none"` (the default otherwise).
        level: The confidence level.
        corrected: False gives plain Wald intervals and tests, without the small-sample correction.

    Returns:
        A column for each predictor that is set and for each of `by`, `kind`, `estimate`, `std_error`, `conf_low` and
        `conf_high`. Contrasts have the columns of `marginal_effects`, and a joint test those of `wald_test`.
    """
    from scipy import sparse

    require_level(level)
    require_joint_options(hypothesis, joint, adjust)
    kinds = [require_kind(fit.spec.distribution, name) for name in normalize_names(kind)]
    if not kinds:
        raise ValueError("kind= must name at least one kind.")
    is_ratio = validate_choice("scale", scale, ("difference", "ratio")) == "ratio"
    has_contrasts = pairwise or hypothesis is not None
    if not has_contrasts and (is_ratio or adjust is not None):
        raise ValueError("scale= and adjust= apply to contrasts: add pairwise=True or hypothesis=, or leave them out.")
    first_fit = list_fits(fit)[0]
    method, given = select_adjustment(adjust, pairwise and hypothesis is None), parse_at(first_fit, at)
    names = [require_predictor(first_fit, name) for name in normalize_names([*normalize_names(variables), *given])]
    placeholders = {name: levels for name in names if (levels := fit.spec.predictors[name]) and name not in given}
    options: dict[str, Any] = {"by": by, "average_over": average_over, "weights": weights}
    samples = SampleSet(fit, "marginal_means", data, scope=scope, at={**placeholders, **given}, **options)
    settings, labels = expand_settings(
        {name: given.get(name) or _select_values(samples.first, name) for name in names}, samples.first
    )
    label_count = len(labels)
    kind_indices, label_indices = np.indices((len(kinds), label_count)).reshape(2, -1)
    labels, kind_column = labels.take(label_indices), {"kind": np.array(kinds)[kind_indices]}

    def compute_averages(sample: Sample) -> Estimand:
        means = _sum_predictions(sample, settings, kinds)[label_indices * len(kinds) + kind_indices]
        return means.log() if is_ratio else means

    if not has_contrasts:
        table = make_table(labels, kind_column | tabulate_means(samples, compute_averages, level, corrected))
    else:
        identity = sparse.eye_array(len(labels), format="csr")
        contrasts = Contrasts(compute_averages, identity, labels, kind_column, kind_indices, is_ratio)
        if pairwise:
            require_comparable(len(settings), "the means at each value of the named predictors")
            indices = np.arange(len(labels)).reshape(len(kinds), len(settings), -1)  # the last axis is the subsets
            sets = indices.swapaxes(1, 2).reshape(-1, len(settings))
            setting_names = [format_values(*setting.values()) for setting in settings]
            contrasts = contrasts.compare_pairs(sets, setting_names, "contrast", names)
        if hypothesis is not None:
            contrasts = contrasts.apply_hypothesis(hypothesis)
        if joint:
            table = tabulate_joint_contrasts(samples, contrasts, corrected)
        else:
            table = tabulate_contrasts(samples, contrasts, method, level, corrected)
    warn_of_problems(list_problems(samples, kinds))
    return table


def total(
    fit: FitOrPool,
    data: Any = None,
    by: str | Iterable[str] | None = None,
    weights: str | None = None,
    scope: str = "group",
    *,
    level: float = 0.95,
    corrected: bool = True,
) -> pd.DataFrame:
    """The sum of weights x E[Y] over some rows: an abundance index, or a budget.

    Args:
        fit: The fit.
        data: The rows to sum over, such as a prediction grid; by default those of the fitted table.
        by: Columns whose subsets of the rows are summed separately, such as the year.
        weights: A column of weights, such as each cell's area.
        scope: As in `predict`. In the group scope, rows with the same new label share that level's effects.
        level: The confidence level.
        corrected: False turns off the small-sample correction.

    Returns:
        The `by` columns, `estimate` (the posterior mean), `std_error`, `conf_low` and `conf_high`. They carry the
        uncertainty of the parameters and the joint posterior of the effects, but not the noise of the responses.
    """
    require_level(level)
    samples = SampleSet(fit, "total", data, scope=scope, by=by, weights=weights, is_total=True)
    columns = tabulate_means(samples, lambda sample: _sum_predictions(sample, [{}], ["mean"]), level, corrected)
    warn_of_problems(list_problems(samples, ["mean"]))
    return make_table(samples.first.subsets, columns)


def _sum_predictions(sample: Sample, settings: Sequence[Mapping[str, Any]], kinds: Sequence[str]) -> Estimand:
    """Return the weighted sum of the predictions for each setting, each subset and each kind."""

    def predict(table: Counterfactual) -> list[tuple[str, DualArray]]:
        expectations = Expectations(sample.fit.spec.distribution, sample.scope(table.rows))
        return [(kind, table.rescale_mean(kind, expectations.predict(kind))) for kind in kinds]

    return concatenate_estimands([sample.sum_rows(predict, [sample.set_predictors(each)]) for each in settings])


def _select_values(sample: Sample, name: str) -> list[Any]:
    """Return a factor's levels, a number's values if it has at most three, or else its quartiles."""
    if (levels := sample.fit.spec.predictors[name]) is not None:
        return list(levels)
    x = sample.get_numbers(name)
    if len(distinct := np.unique(x)) <= 3:
        return distinct.tolist()
    return np.unique(np.quantile(x, [0.25, 0.5, 0.75], weights=sample.raw_weights, method="inverted_cdf")).tolist()
