"""The commands' output: CSV that is safe to open in a spreadsheet, and strict JSON."""

import json
import math
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from hurdlemix.api.fit import Fit
from hurdlemix.design import describe_options
from hurdlemix.design.columns import format_level
from hurdlemix.runtime.files import FileKind, write_output

PREDICTIONS = FileKind(
    "a table of predictions",
    rb"[^\n]*estimate,(predicted_)*std_error,(predicted_)*conf_low,(predicted_)*conf_high\r?\n",
)
MANY_RESULTS = FileKind(
    "a table of results",
    rb"(\xef\xbb\xbf)?outcome,(status(\r?\n|,[^\n]*loglik)|[^\n]*(estimate|p_value)[^\n]*,status\r?\n)",
)

# A spreadsheet evaluates a cell that starts like this, unless it is a signed number or a dash for a missing value.
_FORMULA_START = r"^(?!\s*(?:[+-](?:[\d.,' ]+(?:[eE][+-]?\d+)?|[iI]nf(?:inity)?)|--?)\s*$)(?=[\t\r\n]|\s*[=+@-])"
# Most cells match this and need no escape. It has no lookahead, so Arrow can test it, far faster than Python.
_PLAIN_CELL = r"^(?:[0-9A-Za-z]|-[0-9.]+$)"


def append_predictions(cells: pd.DataFrame, predictions: pd.DataFrame) -> pd.DataFrame:
    """Return `cells`, then the columns of `predictions` under names that `cells` does not use."""
    while cells.columns.intersection(predictions.columns).size:
        predictions = predictions.add_prefix("predicted_")
    return pd.concat([cells, predictions], axis=1)


def write_csv(table: pd.DataFrame, path: Path | None, kind: FileKind) -> None:
    """Write `table` to `path`, where it may replace only a file of `kind`; or print it if `path` is None."""
    columns = {index: _escape_formulas(column) for index, (_, column) in enumerate(table.items())}
    escaped = pd.DataFrame(columns, copy=False)
    header = list(_escape_formulas(pd.Series(table.columns, dtype="str")))
    if path is None:
        escaped.to_csv(sys.stdout, index=False, header=header, lineterminator="\n")
    else:
        # With CRLF, a cell that contains either character is quoted, and so stays one cell.
        text = escaped.to_csv(index=False, header=header, lineterminator="\r\n")
        write_output(path, text if text.isascii() else "\ufeff" + text, kind)  # Excel needs the byte-order mark


def _escape_formulas(column: pd.Series) -> pd.Series:
    if column.dtype.kind in "biufmM":
        return column
    cells = column.astype("string[python]").copy()
    is_text = isinstance(column.dtype, pd.StringDtype)
    mask = ~(column if is_text else cells).str.contains(_PLAIN_CELL, na=True).to_numpy(bool)
    cells[mask] = cells[mask].str.replace(_FORMULA_START, "'", regex=True).array
    return cells


def print_ranking(ranking: pd.DataFrame) -> None:
    """Print the result of `compare_families`: a table of the fitted models, then the errors of the others."""
    is_failed = ranking["status"] == "failed"
    if not is_failed.all():
        columns = ["family", "zeros", "n_params", "loglik", "aic", "delta_aic", "delta_bic", "zeros_fitted", "message"]
        table = ranking.loc[~is_failed, columns].astype({"n_params": int}).rename(columns={"message": "problems"})
        print(table.to_string(index=False, float_format="%.2f", formatters={"zeros_fitted": "{:.1%}".format}))
        print(f"\nBest first, by AIC. Zeros observed: {ranking['zeros_observed'].max():.1%}.")
    for row in ranking[is_failed].itertuples():
        print(f"Not fitted: {row.family}, {row.zeros}. {row.message}")


def make_fit_record(fit: Fit) -> dict[str, Any]:
    """Return the object that `fit --json` prints."""
    return {
        "options": describe_options(fit.spec.options),
        **{name: getattr(fit, name) for name in ["converged", "loglik", "aic", "bic", "nobs", "n_params"]},
        "coefficients": fit.coefficients(),
        "variance_components": fit.variance_components(),
        "problems": [asdict(problem) for problem in fit.problems],
    }


def print_json(value: Any) -> None:
    """Print `value`, with tables as lists of records, dates as text, and null for NaN and infinities."""
    print(json.dumps(_to_json_value(value), indent=2, allow_nan=False, default=format_level))


def _to_json_value(value: Any) -> Any:
    match value:
        case pd.DataFrame():
            return _to_json_value(value.to_dict("records"))
        case dict():
            return {key: _to_json_value(item) for key, item in value.items()}
        case list():
            return [_to_json_value(item) for item in value]
        case float() if not math.isfinite(value):
            return None
    return value
