"""A scikit-learn estimator. `hurdlemix` imports this module on first use, so scikit-learn stays optional."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import narwhals as nw
import numpy as np
import pandas as pd
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from hurdlemix.api.fit import drop_data
from hurdlemix.api.model import Model
from hurdlemix.arrays import Floats
from hurdlemix.design import encode_table
from hurdlemix.errors import DataError, FormulaError, format_names, validate_choice
from hurdlemix.inference import SCOPES, compute_log_predictive
from hurdlemix.tables import to_frame


@dataclass(eq=False, repr=False)
class HurdleRegressor(RegressorMixin, BaseEstimator):
    """A hurdle mixed model for scikit-learn's pipelines, cross-validation and searches.

    `X` is a table with the formula's columns, grouping factors included, which are matched by name. The columns of an
    array are named `x0`, `x1` and so on. Apart from `formula` and `scope`, the parameters are the options of
    [`fit`][hurdlemix.fit].

    Attributes:
        formula: The predictors, with no response: `"~ x + (1 | g)"`.
        scope: How `predict` and `score` treat the random effects. With `"group"`, a group seen in training gets its
            own effects and any other gets the population's.
        fit_ (Fit): The fit, once `fit` has been called. A pickled regressor stores it without the data.
    """

    formula: str
    occurrence: str | None = None
    family: str = "nb2"
    link: str = "logit"
    dispersion: str = "~ 1"
    zeros: str | None = None
    coupling: str | Mapping[str, str] = "correlated"
    classes: int | None = None
    integration: str | int = "auto"
    weights: str | None = None
    trials: str | None = None
    reml: bool = False
    robust: bool = False
    cluster: str | None = None
    sampling_weights: str | None = None
    strata: str | None = None
    group_weights: Mapping[str, str] | None = None
    scope: str = "group"
    shape: str = "~ 1"
    matrices: Mapping[str, Any] | None = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. `sample_weight` holds frequency weights: integers that repeat rows."""
        options = self.get_params()
        validate_choice("scope", options.pop("scope"), SCOPES)
        response, _, predictors = str(options.pop("formula")).rpartition("~")
        if response.strip():
            raise FormulaError(f"The response is `y`, so the formula takes none: write '~{predictors}'.")
        table = self._read_table(X, reset=True)
        response = _make_unused_name("y", table)
        added_columns = {response: _read_vector("y", column_or_1d(y, warn=True), len(table))}
        if (weights := self._read_weights(table, sample_weight)) is not None and self.weights is None:
            options["weights"] = _make_unused_name("sample_weight", table)
            added_columns[options["weights"]] = weights
        self.fit_ = Model(f"{response} ~ {predictors.strip()}", table.assign(**added_columns), **options).fit()
        return self

    def predict(self, X: Any) -> Floats:
        """Return the mean response of each row. `fit_.predict` gives other kinds, and intervals."""
        check_is_fitted(self, "fit_")
        return self.fit_.predict(self._read_table(X), scope=self.scope)["estimate"].to_numpy(copy=True)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the mean over rows of the log-probability of the response. Higher is better.

        Each row is averaged over its group's effects separately. Rows whose response is missing are left out.

        Raises:
            DataError: Any other row cannot be predicted. Leaving it out would favour the model that predicts less.
        """
        check_is_fitted(self, "fit_")
        table = self._read_table(X)
        responses = _read_vector("y", y, len(table)).to_numpy(dtype=float, na_value=np.nan)
        weights = self._read_weights(table, sample_weight)
        if weights is None and (name := self.fit_.spec.sampling_weight_column) is not None:
            weights = to_frame(table, [name])[name].array
        weights = np.ones(len(table)) if weights is None else weights.to_numpy(dtype=float, na_value=np.nan)
        row_indices = np.flatnonzero(~np.isnan(responses) & (weights != 0))
        if not len(row_indices):
            raise DataError("No rows are left to score: each has a missing response or a weight of 0.")
        table, responses, weights = table.iloc[row_indices], responses[row_indices], weights[row_indices]
        if not np.all(np.isfinite(weights) & (weights > 0)):
            raise DataError("The weights must be finite and not negative, with no missing value.")
        spec = self.fit_.spec
        scores = compute_log_predictive(self.fit_, responses, table, self.scope)
        if (is_undefined := np.isnan(scores)).any():
            columns = [*spec.predictors, *filter(None, [spec.options.trials])]
            incomplete = [name for name in columns if table[name].isna().any()]
            cause = (
                f"a missing value in {format_names(incomplete)}" if incomplete else "a prediction that is not estimable"
            )
            raise DataError(
                f"Cannot score {is_undefined.sum():,} rows with {cause}, first row {row_indices[is_undefined][0]} "
                "(counting from 0): remove or impute them for every model that is compared."
            )
        if violation := spec.distribution.check_response(responses, encode_table(spec, table, groups=False).trials):
            index, reason = violation
            raise DataError(f"Cannot score y in row {row_indices[index]} (counting from 0), since {reason}.")
        return float(np.average(scores, weights=weights))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = True
        tags.regressor_tags.poor_score = True  # the score is not R², so thresholds on R² do not apply
        tags.input_tags.string = tags.input_tags.allow_nan = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return state | {"fit_": drop_data(self.fit_)} if "fit_" in state else state

    def _read_table(self, X: Any, reset: bool = False) -> pd.DataFrame:
        """Return `X` with column names. Only an array has to match the training columns in number and order."""
        if (isinstance(X, Mapping) and not issparse(X)) or nw.dependencies.is_into_dataframe(X):  # DOK is a Mapping
            X = to_frame(X)
            if any(isinstance(name, str) for name in X.columns):
                return validate_data(self, X, skip_check_array=True) if reset else X
        array = np.array(X, dtype=object) if isinstance(X, list) else X  # rows can mix text and numbers
        array = validate_data(
            self, array, reset=reset, dtype=None, ensure_all_finite=False, ensure_min_samples=2 if reset else 1
        )
        names = getattr(self, "feature_names_in_", [f"x{index}" for index in range(array.shape[1])])
        return pd.DataFrame(array, columns=names).infer_objects()

    def _read_weights(self, table: pd.DataFrame, sample_weight: Any) -> Any:
        if self.weights is None:
            weights = None if sample_weight is None else _read_vector("sample_weight", sample_weight, len(table))
            if weights is not None and (weights == 0).all():
                raise DataError("Every sample_weight is zero: give at least one row a positive weight.")
            return weights
        if sample_weight is not None:
            raise ValueError(f"Both weights={self.weights!r} and sample_weight were given: keep one of them.")
        return to_frame(table, [self.weights])[self.weights].array


def _read_vector(name: str, values: Any, row_count: int) -> Any:
    """Return `values` as a pandas array, which is matched to rows by position and not by index."""
    array = np.asarray(values)
    if array.shape not in ((row_count,), (row_count, 1)):
        raise DataError(f"{name} must have one value for each of the {row_count:,} rows of X, not shape {array.shape}.")
    return pd.Series(array.ravel()).array


def _make_unused_name(name: str, table: pd.DataFrame) -> str:
    while name in table.columns:
        name += "_"
    return name
