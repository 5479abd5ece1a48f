"""How much a predictor changes the response, and through which part."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from hurdlemix.arrays import Floats
from hurdlemix.distributions import Distribution
from hurdlemix.errors import Problem, validate_choice
from hurdlemix.inference.averages import Counterfactual, Sample, normalize_names
from hurdlemix.inference.contrasts import (
    Contrasts,
    concatenate_contrasts,
    format_contrast,
    require_comparable,
    require_joint_options,
    tabulate_contrasts,
    tabulate_joint_contrasts,
)
from hurdlemix.inference.correction import require_level
from hurdlemix.inference.dual import DualArray
from hurdlemix.inference.estimand import Estimand, concatenate_estimands
from hurdlemix.inference.expectations import Expectations
from hurdlemix.inference.fitted import Fitted
from hurdlemix.inference.mean_check import check_population_mean
from hurdlemix.inference.pairwise import select_adjustment
from hurdlemix.inference.pooling import FitOrPool, list_fits
from hurdlemix.inference.problem_warnings import warn_of_problems
from hurdlemix.inference.sample_set import SampleSet
from hurdlemix.inference.scope import Scope
from hurdlemix.inference.settings import expand_settings, parse_at, parse_values, require_predictor
from hurdlemix.inference.slopes import make_slope_tables

# With q the occurrence factor and m the conditional mean, each is a combination of q0 m0, q1 m1, q1 m0 and q0 m1.
_SPLIT_WEIGHTS = {"mean_via_occurrence": [-0.5, 0.5, 0.5, -0.5], "mean_via_count": [-0.5, 0.5, -0.5, 0.5]}
_LEVEL_BATCH_SIZE = 3  # levels in a batch share the reference's predictions, at the cost of a design matrix each


def marginal_effects(
    fit: FitOrPool,
    variable: str | Iterable[str] | None = None,
    by: str | Iterable[str] | None = None,
    scale: str = "difference",
    *,
    values: Any = None,
    kind: str | Iterable[str] | None = None,
    at: Mapping[str, Any] | None = None,
    data: Any = None,
    average_over: str | None = None,
    weights: str | None = None,
    scope: str = "population",
    pairwise: bool = False,
    hypothesis: Mapping[str, Sequence[float]] | None = None,
    joint: bool = False,
    adjust: str | None = None,
    level: float = 0.95,
    corrected: bool = True,
) -> pd.DataFrame:
    """The average marginal effect of a predictor.

    Every row is predicted with `variable` at each level, or just either side of its own value for a slope. A numeric
    predictor with two values gets their contrast. The arguments not listed here are those of `marginal_means`.

    Args:
        fit: The fit.
        variable: A column that the model uses as a predictor. Several, or by default all that `at` does not set, are
            taken in turn and named in a `variable` column.
        scale: `"difference"`, or `"ratio"` of the averages. A slope's ratio is the factor for one unit.
        values: Values to compare, the reference first, in place of all levels or of a slope: `values=[20, 60]`.
        kind: One or several of the table's kinds; by default all.
        pairwise: Compare the effect between each pair of the combinations of `at` and `by`, in a `between` column.

    Returns:
        The `at` and `by` columns, `contrast`, `kind`, `estimate`, `std_error`, `statistic`, `p_value`, `conf_low`
        and `conf_high`. A difference in `mean` is the sum of `mean_via_occurrence` and `mean_via_count`.
    """
    require_level(level)
    require_joint_options(hypothesis, joint, adjust)
    method = select_adjustment(adjust, pairwise and hypothesis is None)
    is_ratio, first_fit = validate_choice("scale", scale, ("difference", "ratio")) == "ratio", list_fits(fit)[0]
    settings = parse_at(first_fit, at)
    variables = normalize_names(
        [name for name in fit.spec.predictors if name not in settings] if variable is None else variable
    )
    if not variables:
        raise ValueError("There is no predictor to take an effect of: add one to the formula, and name it.")
    kinds = _select_kinds(fit.spec.distribution, kind, is_ratio)
    options: dict[str, Any] = {"by": by, "average_over": average_over, "weights": weights}
    samples = SampleSet(fit, "marginal_effects", data, scope=scope, at=settings, **options)
    effects = []
    for name in variables:
        require_predictor(first_fit, name)
        effect = _make_effect(samples.first, name, values, settings, kinds, is_ratio, pairwise)
        effects.append(effect if isinstance(variable, str) else _name_variable(effect, name))
    contrasts = concatenate_contrasts(effects)
    if hypothesis is not None:
        contrasts = contrasts.apply_hypothesis(hypothesis)
    if joint:
        table = tabulate_joint_contrasts(samples, contrasts, corrected)
    else:
        table = tabulate_contrasts(samples, contrasts, method, level, corrected)
    warn_of_problems(list_problems(samples, kinds))
    return table


def compute_mean_ratios(fit: Fitted, variables: Iterable[str]) -> tuple[pd.DataFrame, tuple[Problem, ...]]:
    """Return the ratios of population means for `variables`, and their problems in place of a warning."""
    samples = SampleSet(fit, "marginal_effects")
    effects = [
        _name_variable(_make_effect(samples.first, require_predictor(fit, name), None, {}, ["mean"], True, False), name)
        for name in variables
    ]
    table = tabulate_contrasts(samples, concatenate_contrasts(effects), "none", 0.95, corrected=True)
    return table, tuple(list_problems(samples, ["mean"]))


def list_problems(samples: SampleSet, kinds: Iterable[str]) -> list[Problem]:
    """Return the samples' problems, and a mismatch of the first fit's population mean if it affects `kinds`."""
    sample, problems = samples.first, [problem for each in samples.samples for problem in each.problems]
    is_affected = sample.scope.name == "population" or not (sample.fit.spec.factors or sample.fit.spec.structured)
    mismatch = check_population_mean(sample.fit) if is_affected and any("mean" in kind for kind in kinds) else None
    return list(dict.fromkeys([*problems, *filter(None, [mismatch])]))


def list_reported_kinds(distribution: Distribution) -> list[str]:
    """Return the kinds that can change in a model."""
    if distribution.zeros == "truncated" or (distribution.zeros == "plain" and not distribution.family.has_zero_mass):
        return ["mean"]
    return ["mean", "occurrence", "positive_mean", *["at_risk", "parent_mean"] * (distribution.zeros == "inflated")]


def format_values(*values: Any) -> str:
    """Format levels or numbers as they appear in the name of a contrast."""
    return ", ".join(f"{value:.12g}" if isinstance(value, float) else str(value) for value in values)


def _select_kinds(distribution: Distribution, kind: str | Iterable[str] | None, is_ratio: bool) -> list[str]:
    mean, *others = list_reported_kinds(distribution)
    available = [mean, *(_SPLIT_WEIGHTS if distribution.mean_factors is not None and not is_ratio else ()), *others]
    kinds = available if kind is None else [validate_choice("kind", name, available) for name in normalize_names(kind)]
    if not kinds:
        raise ValueError("kind= must name at least one kind.")
    return kinds


def _name_variable(effect: Contrasts, name: str) -> Contrasts:
    return replace(effect, names={"variable": np.full(len(effect.families), name)} | effect.names)


def _select_levels(fit: Fitted, variable: str, values: Any, is_set: bool) -> Sequence[Any] | None:
    """Return the values to compare, the reference first, or `None` for a slope."""
    levels = fit.spec.predictors[variable] if values is None else parse_values(fit, variable, values)
    if levels is None:
        return None if is_set else fit.spec.binary_values.get(variable)
    if is_set:
        raise ValueError(f"at= cannot set {variable!r}, whose values the effect compares: choose them with values=.")
    if len(levels) < 2 or len(set(levels)) < len(levels):
        raise ValueError(f"An effect compares distinct values of {variable!r}: give at least two, the reference first.")
    return levels


def _make_effect(
    sample: Sample,
    variable: str,
    values: Any,
    at: Mapping[str, Sequence[Any]],
    kinds: list[str],
    is_ratio: bool,
    pairwise: bool,
) -> Contrasts:
    """Describe one predictor's rows: for each setting and subset, each contrast, and each kind."""
    from scipy import sparse

    levels = _select_levels(sample.fit, variable, values, variable in at)
    settings, labels = expand_settings(at, sample)
    pair = _SettingPair(sample.fit.spec.distribution, kinds)
    if levels is None:
        names, compute = ["slope"], partial(_average_slope, variable=variable, pair=pair, is_ratio=is_ratio)
    else:
        names = [format_contrast(format_values(value), format_values(levels[0]), is_ratio) for value in levels[1:]]
        compute = partial(_average_levels, variable=variable, levels=levels, pair=pair, is_ratio=is_ratio)
    shape = len(labels), len(names), len(kinds)
    label_indices, name_indices, kind_indices = np.indices(shape).reshape(3, -1)
    effect = Contrasts(
        lambda sample: concatenate_estimands([compute(sample, setting) for setting in settings]),
        sparse.csr_array(sparse.kron(sparse.eye_array(shape[0] * shape[1]), sparse.csr_array(pair.weights), "csr")),
        labels.take(label_indices),
        {"contrast": np.array(names)[name_indices], "kind": np.array(kinds)[kind_indices]},
        kind_indices,
        is_ratio,
    )
    if not pairwise:
        return effect
    require_comparable(len(labels), "the combinations of at= and by=")
    sets = np.arange(len(label_indices)).reshape(len(labels), -1).T
    item_names = [format_values(*row) for row in labels.itertuples(index=False)]
    pairs = effect.compare_pairs(sets, item_names, "between", list(labels.columns))
    return pairs.take_rows(np.arange(len(pairs.families)).reshape(len(sets), -1).T.ravel())


class _SettingPair:
    """The averages that compare the same rows at two settings.

    Attributes:
        weights: (kind_count, average_count): each kind's change as a combination of the averages, which are each
            plain kind before and after, and then the two cross products of the split.
    """

    def __init__(self, distribution: Distribution, kinds: list[str]) -> None:
        self._distribution, self._has_split = distribution, any(kind in _SPLIT_WEIGHTS for kind in kinds)
        self._kinds = list(dict.fromkeys("mean" if kind in _SPLIT_WEIGHTS else kind for kind in kinds))
        self.weights = np.zeros((len(kinds), 2 * len(self._kinds) + 2 * self._has_split))
        for row, kind in zip(self.weights, kinds, strict=True):
            start = 2 * self._kinds.index("mean" if kind in _SPLIT_WEIGHTS else kind)
            if kind in _SPLIT_WEIGHTS:
                row[[start, start + 1, -2, -1]] = _SPLIT_WEIGHTS[kind]
            else:
                row[[start, start + 1]] = -1, 1

    def predict(self, scope: Scope, reference: Counterfactual, *others: Counterfactual) -> list[tuple[str, DualArray]]:
        """Return the rows' terms of the averages, for each of `others` in turn."""
        before, terms = Expectations(self._distribution, scope(reference.rows)), []
        for other in others:
            sides = (before, reference), (Expectations(self._distribution, scope(other.rows)), other)
            terms += [
                (kind, table.rescale_mean(kind, each.predict(kind))) for kind in self._kinds for each, table in sides
            ]
            for (count, count_table), (occurrence, occurrence_table) in (sides, sides[::-1]) * self._has_split:
                assert self._distribution.mean_factors is not None
                cov = (
                    None
                    if scope.is_discrete
                    else scope.compute_cross_covariance(count_table.rows, occurrence_table.rows)
                )
                product = count.average_product(self._distribution.mean_factors[1], occurrence, cov)
                terms.append(("mean", count_table.rescale_mean("mean", product)))
        return terms


def _average_levels(
    sample: Sample, setting: Mapping[str, Any], variable: str, levels: Sequence[Any], pair: _SettingPair, is_ratio: bool
) -> Estimand:
    """Return the averages for each subset, each level but the first, and each of the pair's terms."""
    reference = sample.set_predictors({**setting, variable: levels[0]})
    batches, indices = list[Estimand](), []
    for start in range(1, len(levels), _LEVEL_BATCH_SIZE):
        tables = [sample.set_predictors({**setting, variable: x}) for x in levels[start : start + _LEVEL_BATCH_SIZE]]
        first_index = sum(len(batch.values) for batch in batches)
        batches.append(sample.sum_rows(partial(pair.predict, sample.scope), [reference, *tables]))
        indices.append(first_index + np.arange(len(batches[-1].values)).reshape(len(sample.subsets), -1))
    averages = concatenate_estimands(batches)[np.hstack(indices).ravel()]
    return averages.log() if is_ratio else averages


def _average_slope(
    sample: Sample, setting: Mapping[str, Any], variable: str, pair: _SettingPair, is_ratio: bool
) -> Estimand:
    """Return the averages of prediction / distance; for a ratio, each is divided by the average prediction."""
    below, above, distance = make_slope_tables(sample, variable, setting)
    predict = partial(pair.predict, sample.scope)
    averages = sample.sum_rows(predict, [below, above], distance)
    if not is_ratio:
        return averages
    sides = sample.sum_rows(predict, [below, above])
    pair_starts = np.arange(len(sides.values)) // 2 * 2
    means = (sides[pair_starts] + sides[pair_starts + 1]).scale(0.5)
    ratios: Floats = averages.values / means.values
    return averages.apply_function(ratios, 1 / means.values) - means.apply_function(0 * ratios, ratios / means.values)
