"""Predictions summed over a table's rows, with some predictors set to chosen values."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from hurdlemix.arrays import GOLDEN_RATIO_CONJUGATE, Floats, Ints
from hurdlemix.design import encode_table, take_rows
from hurdlemix.design.columns import make_level_index
from hurdlemix.design.types import Design, ModelMatrices
from hurdlemix.errors import DataError, Problem, validate_choice
from hurdlemix.inference.dual import DualArray
from hurdlemix.inference.estimand import Estimand
from hurdlemix.inference.exposure import match_fixed_exposure
from hurdlemix.inference.fitted import Fitted
from hurdlemix.inference.prediction import get_kind_range
from hurdlemix.inference.rows import (
    list_extrapolation_problems,
    list_group_columns,
    number_new_levels,
    split_row_indices,
)
from hurdlemix.inference.scope import Scope
from hurdlemix.inference.separation_limits import Substitution
from hurdlemix.runtime.threads import map_blocks
from hurdlemix.tables import get_column_names, to_frame
from hurdlemix.tables.frames import require_columns

MAX_SUBSET_COUNT = 1000


def normalize_names(names: str | Iterable[str] | None) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else list(dict.fromkeys(names))


def index_subsets(columns: Mapping[str, pd.Series], row_count: int) -> tuple[Ints, pd.DataFrame]:
    """Return the index of each row's subset, and a table of the subsets' labels. No columns make one subset."""
    if not columns:
        return np.zeros(row_count, dtype=np.intp), pd.DataFrame(index=range(1))
    table = pd.DataFrame({name: column.array for name, column in columns.items()})
    grouped = table.groupby(list(columns), observed=True, dropna=False)
    if grouped.ngroups > MAX_SUBSET_COUNT:
        raise ValueError(f"by= makes {grouped.ngroups:,} subsets, over the limit of {MAX_SUBSET_COUNT:,}: bin it.")
    return grouped.ngroup().to_numpy(), grouped.size().index.to_frame(index=False)


@dataclass(frozen=True)
class Counterfactual:
    """The sample's rows with some predictors replaced.

    Attributes:
        mean_scale: (row_count,), if a mean must be rescaled from the design's exposure to the row's.
    """

    rows: ModelMatrices
    mean_scale: Floats | None = None

    def take_rows(self, row_indices: Ints) -> "Counterfactual":
        scale = None if self.mean_scale is None else self.mean_scale[row_indices]
        return Counterfactual(take_rows(self.rows, row_indices), scale)

    def rescale_mean(self, kind: str, prediction: DualArray) -> DualArray:
        is_scaled = self.mean_scale is not None and kind in ("mean", "parent_mean")
        return prediction * DualArray(np.asarray(self.mean_scale)) if is_scaled else prediction


class Sample:
    """The rows to average or sum over, their weights, the subsets that `by` makes, and the scope.

    The arguments are those of `marginal_means`. With `is_total`, weights are not normalised and no row is left out.

    Attributes:
        weights: (row_count,); each subset's sum to 1 unless `is_total`. `raw_weights` are not normalised.
        subsets: The labels of the subsets.
        problems: What the caller must be warned of; `set_predictors` adds to it.
    """

    frame: pd.DataFrame
    rows: ModelMatrices

    def __init__(
        self,
        fit: Fitted,
        method_name: str,
        data: Any = None,
        *,
        scope: str = "population",
        by: str | Iterable[str] | None = None,
        at: Mapping[str, Sequence[Any]] | None = None,
        average_over: str | None = None,
        weights: str | None = None,
        is_total: bool = False,
    ) -> None:
        if isinstance(by, Mapping):
            raise TypeError("by= names columns that divide the rows: to set a column to chosen values, use at=.")
        for argument, name in {"average_over": average_over, "weights": weights}.items():
            if name is not None and not isinstance(name, str):
                raise TypeError(f"{argument}= must be the name of one column, not a {type(name).__name__}.")
        self.fit, self.scope, self.problems = fit, Scope(fit, scope), list[Problem]()
        by_names = normalize_names(by)
        extra_names = [*by_names, *filter(None, [average_over, weights])]
        if data is None:
            frequencies = self._read_fitted_rows(fit.require_design(f"{method_name} without `data`"), extra_names)
        else:
            frequencies = self._read_data(data, extra_names, at or {}, is_total)
        codes, self.subsets = index_subsets({name: self.frame[name] for name in by_names}, len(self.frame))
        self.weights = frequencies
        if weights is not None and weights != fit.spec.weight_column:
            self.weights = frequencies * _read_weights(self.frame[weights], "weights=")
        if average_over is not None:
            # A frequency weight repeats a row within its level. A sampling weight also represents other levels.
            row_counts = frequencies if fit.spec.sampling_weight_column is None else np.ones(len(frequencies))
            self.weights = self.weights / _sum_by_level(self.frame[average_over], codes, row_counts)
        self.raw_weights = self.weights
        if not is_total:
            totals = np.bincount(codes, self.weights)
            if not totals.all():
                raise DataError(f"The weights in {weights!r} are all 0 for the rows of one average: leave those out.")
            self.weights = self.weights / totals[codes]
        order = np.flatnonzero(self.weights)
        order = order[np.argsort(codes[order], kind="stable")]
        self._subset_rows = np.split(order, np.searchsorted(codes[order], np.arange(1, len(self.subsets))))
        if self.scope.uses_groups:
            self.rows = number_new_levels(fit.spec, self.rows, self.frame)
            self.scope = self.scope.track_effects(self.rows)

    def _read_fitted_rows(self, design: Design, extra_names: Sequence[str]) -> Floats:
        """Take the fitted rows, and those in which only the response is missing. Return their weights."""
        self.frame, self.rows, indices = design.frame, design.rows, design.row_indices
        frequencies = np.ones(design.rows.row_count) if design.average_weights is None else design.average_weights
        if (missing := design.missing_response) is not None:
            is_usable = np.ones(len(missing.frame), dtype=bool)
            for name, levels in design.spec.predictors.items():
                if levels is not None:
                    is_usable &= missing.frame[name].isin(levels).to_numpy()
            frame = pd.concat([design.frame[missing.frame.columns], missing.frame[is_usable]], ignore_index=True)
            cause = "have a level with no observed response"
            try:
                self.frame, self.rows = frame, encode_table(design.spec, frame, groups=self.scope.uses_groups)
            except DataError as error:
                is_usable[:], cause = False, f"cannot all be predicted ({error})"
            if not is_usable.all():
                message = f"The average leaves out {np.sum(~is_usable):,} rows with a missing response, which {cause}."
                self.problems.append(Problem("dropped_rows", message))
            added = np.ones(len(is_usable)) if missing.weights is None else missing.weights
            frequencies = np.append(frequencies, added[is_usable])
            indices = np.append(indices, missing.row_indices[is_usable])
        if absent := [name for name in extra_names if name not in self.frame]:
            if design.source is None:
                raise DataError(f"This copy of the fit holds only the model's columns, not {absent[0]!r}: pass data=.")
            source = to_frame(design.source, absent).take(indices)
            self.frame = self.frame.assign(**{name: source[name].array for name in absent})
        return frequencies

    def _read_data(
        self, data: Any, extra_names: Sequence[str], at: Mapping[str, Sequence[Any]], is_total: bool
    ) -> Floats:
        """Take the complete rows of `data`. Return their weights."""
        spec, present = self.fit.spec, get_column_names(data)
        options, extra = spec.options, [validate_choice("column", name, present, DataError) for name in extra_names]
        model_names = [*spec.predictors, *list_group_columns(spec), options.trials, spec.weight_column]
        used_names = [name for name in filter(None, model_names) if name in present]
        placeholders = {name: values[0] for name, values in at.items()}
        frame = to_frame(data, list(dict.fromkeys([*used_names, *extra])))
        frame = frame.assign(**{name: value for name, value in placeholders.items() if name not in present})
        needed = [name for name in (*spec.predictors, options.trials) if name is not None and name not in at]
        require_columns(needed, present)
        rows = encode_table(spec, frame.assign(**placeholders), groups=self.scope.uses_groups)
        frequencies: Floats = np.ones(rows.row_count)
        if spec.weight_column in present:
            frequencies = _read_weights(frame[spec.weight_column].fillna(0), "The fit's column of weights ")
        if is_total and not rows.complete_mask.all():
            label = frame.index[np.argmin(rows.complete_mask)]
            raise DataError(f"Row {label} of `data` has a missing predictor, so the total is unknown: fill or drop it.")
        is_kept = rows.complete_mask & (frequencies > 0)
        if not is_kept.any():
            raise DataError("No row of `data` has every predictor and a positive weight: give at least one.")
        self.frame, self.rows = (frame, rows) if is_kept.all() else (frame[is_kept], take_rows(rows, is_kept))
        return frequencies[is_kept]

    def get_numbers(self, variable: str) -> Floats:
        return pd.to_numeric(self.frame[variable]).to_numpy(float, na_value=np.nan)

    def encode_setting(self, setting: Mapping[str, Any]) -> ModelMatrices:
        """Return the rows with the columns of `setting` replaced, by one value or one for each row."""
        if not setting:
            return self.rows
        frame, spec = self.frame.copy(deep=False), self.fit.spec
        for name, value in setting.items():
            if self.scope.uses_groups and name in list_group_columns(spec):
                raise ValueError(f"{name!r} defines groups, so it cannot be set in scope={self.scope.name!r}: use by=.")
            if spec.predictors[name] is not None and not isinstance(value, Real):
                value = pd.Categorical.from_codes(np.zeros(len(frame), np.int8), make_level_index([value]))
            frame[name] = value
        rows = encode_table(spec, frame, groups=False)
        structured = {name: replace(item, by=rows.structured[name].by) for name, item in self.rows.structured.items()}
        return replace(rows, codes=self.rows.codes, structured=structured)

    def set_predictors(self, setting: Mapping[str, Any]) -> Counterfactual:
        """Return the rows with `setting` applied, and record the problems of predicting them."""
        rows, mean_scale, problems = match_fixed_exposure(self.fit, self.encode_setting(setting), setting)
        self.problems += [*problems, *list_extrapolation_problems(self.fit.spec, rows)]
        return Counterfactual(rows, mean_scale)

    def apply_substitution(self, substitution: Substitution | None, max_row_count: int) -> "Sample":
        """Return a sample with `substitution` in its scope, thinned evenly to about `max_row_count` rows."""
        sample = copy(self)
        sample.scope = self.scope.substitute_predictors(substitution)
        sample.weights, sample._subset_rows, sample.problems = np.zeros(len(self.weights)), [], []
        count = max(max_row_count // len(self.subsets), 50) if len(self.weights) > max_row_count else max_row_count
        for rows in self._subset_rows:
            cumulative = self.weights[rows].cumsum()
            if len(rows) <= count:
                sample.weights[rows] = self.weights[rows]
            else:  # the golden-ratio sequence aliases with no period of the rows
                positions = np.arange(1, count + 1) * GOLDEN_RATIO_CONJUGATE % 1 * cumulative[-1]
                rows, counts = np.unique(rows[np.searchsorted(cumulative, positions)], return_counts=True)
                sample.weights[rows] = counts * cumulative[-1] / count
            sample._subset_rows.append(rows)
        return sample

    def _sort_by_level(self, row_indices: Ints) -> Ints:
        """Order rows by the factor with most levels, so that each block has derivatives in few effects."""
        factors = self.scope.factors
        if not self.scope.uses_groups or not factors:
            return row_indices
        codes = self.rows.codes[max(factors, key=lambda name: len(factors[name].levels))]
        return row_indices[np.argsort(codes[row_indices], kind="stable")]

    def sum_rows(
        self,
        function: Callable[..., Sequence[tuple[str, DualArray]]],
        tables: Sequence[Counterfactual],
        divisor: Floats | None = None,
    ) -> Estimand:
        """Return the weighted sum of `function(*tables) / divisor`, for each subset and then each quantity.

        `function` returns the kind of each quantity, which gives its bounds, and its value for each row.
        """
        parameter_count, distribution = self.fit.gradient_size, self.fit.spec.distribution
        blocks = [
            (subset, rows[indices])
            for subset, rows in enumerate(map(self._sort_by_level, self._subset_rows))
            for indices in split_row_indices(len(rows))
        ]

        def sum_block(block: tuple[int, Ints]) -> tuple[Floats, list[tuple[Ints, Ints, Floats]]]:
            subset, rows = block
            weights = self.weights[rows] if divisor is None else self.weights[rows] / divisor[rows]
            block_tables = [table.take_rows(rows) for table in tables]
            quantities, sums, effect_entries = function(*block_tables), [], []
            for index, (kind, quantity) in enumerate(quantities, start=subset * len(quantities)):
                bounds = get_kind_range(distribution, kind, block_tables[0].rows.trials)
                bound_sums = [np.sum(weights * bound) for bound in bounds]
                sums.append([weights @ quantity.value, *bound_sums, *quantity.sum_gradients(weights, parameter_count)])
                for columns, values in quantity.sum_effect_gradients(weights):
                    effect_entries.append((np.full(len(columns), index), columns, values))
            return np.array(sums), effect_entries

        results = map_blocks(sum_block, blocks)
        totals = np.zeros((len(self.subsets), *results[0][0].shape))
        with np.errstate(invalid="ignore"):
            for (subset, _), (sums, _) in zip(blocks, results, strict=True):
                totals[subset] += sums
        totals = totals.reshape(-1, totals.shape[2])
        totals[~np.isfinite(totals[:, 0]), 3:] = np.nan
        effect_jacobian = None
        if self.scope.joint_effects is not None:
            entries = [entry for _, block_entries in results for entry in block_entries]
            effect_jacobian = _assemble_sparse(entries, (len(totals), self.scope.joint_effects.size))
        return Estimand(totals[:, 0], totals[:, 3:], totals[:, 1:3], effect_jacobian, self.scope.joint_effects)


def _assemble_sparse(entries: Sequence[tuple[Ints, Ints, Floats]], shape: tuple[int, int]) -> Any:
    from scipy import sparse

    if not entries:
        return sparse.csr_array(shape)
    rows, columns, values = map(np.concatenate, zip(*entries, strict=True))
    return sparse.csr_array((values, (rows, columns)), shape=shape)


def _read_weights(column: pd.Series, argument: str) -> Floats:
    weights = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
    if not (is_valid := np.isfinite(weights) & (weights >= 0)).all():
        value = column.iloc[np.argmin(is_valid)]
        raise DataError(
            f"{argument}{column.name!r} must hold finite numbers that are not negative, but it has {value}."
        )
    return weights


def _sum_by_level(column: pd.Series, subset_codes: Ints, frequencies: Floats) -> Floats:
    """Return, for each row, the total frequency of its level of `column` within its subset."""
    level_codes, levels = pd.factorize(column)
    if level_codes.min() < 0:
        raise DataError(f"average_over={column.name!r} has missing values: give every row a level.")
    codes = pd.factorize(subset_codes * len(levels) + level_codes)[0]
    return np.bincount(codes, frequencies)[codes]
