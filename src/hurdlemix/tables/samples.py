"""Joins a table of outcomes to a table of samples by sample ID."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import pandas as pd

from hurdlemix.errors import DataError, format_names
from hurdlemix.tables.frames import require_columns
from hurdlemix.tables.reader import FileContents


@dataclass(frozen=True)
class JoinedOutcomes:
    """The result of `join_outcomes`.

    Attributes:
        outcomes: One column for each outcome, and one row for each row of the samples, in their order.
        unmatched_ids: The rows or columns of the outcomes file that are not among the samples.
    """

    outcomes: pd.DataFrame
    unmatched_ids: list[str]


def join_outcomes(
    counts: FileContents, samples: FileContents, id_column: str | None, outcomes_in: str | None
) -> JoinedOutcomes:
    """Align `counts` with `samples`. IDs are compared as they were written, so that `007` differs from `7`.

    Args:
        counts: Outcomes in rows, named by the first column, under a header of sample IDs. Or outcomes in columns,
            with the sample IDs in the column named like the samples' ID column, or else in the first.
        samples: One row for each sample.
        id_column: The ID column of `samples`; by default its first.
        outcomes_in: "rows" or "columns"; by default, whichever matches more sample IDs.
    """
    sample_columns, count_columns = list(samples.table.columns), list(counts.table.columns)
    id_column = sample_columns[0] if id_column is None else id_column
    require_columns([id_column], sample_columns)
    sample_ids = _normalize_ids(samples.get_cells().iloc[:, sample_columns.index(id_column)])
    _check_ids(sample_ids, "sample IDs in the samples file")

    count_cells = counts.get_cells()
    id_index = count_columns.index(id_column) if id_column in count_columns else 0
    ids_by_layout = {"columns": _normalize_ids(count_cells.iloc[:, id_index]), "rows": count_columns[1:]}
    if outcomes_in is None:
        match_counts = {layout: len(set(ids) & set(sample_ids)) for layout, ids in ids_by_layout.items()}
        if min(match_counts.values()) == len(sample_ids):
            raise DataError("The sample IDs match both the rows and the columns of the outcomes: pass --outcomes-in.")
        outcomes_in = max(match_counts, key=match_counts.__getitem__)

    count_ids, is_sample = ids_by_layout[outcomes_in], set(sample_ids).__contains__
    index_by_id = {sample_id: index for index, sample_id in enumerate(count_ids)}
    if absent_ids := [sample_id for sample_id in sample_ids if sample_id not in index_by_id]:
        raise DataError(
            f"The outcomes file has no samples {format_names(absent_ids)}, from column {id_column!r} of the samples "
            "file: correct or remove those rows, or name the ID column with --sample-id."
        )
    _check_ids(list(filter(is_sample, count_ids)), "sample IDs in the outcomes file")
    indices = [index_by_id[sample_id] for sample_id in sample_ids]
    if outcomes_in == "columns":
        outcome_indices = [index for index in range(len(count_columns)) if index != id_index]
        outcomes = counts.table.iloc[indices, outcome_indices]
    else:
        names = _normalize_ids(count_cells.iloc[:, 0])
        _check_ids(names, "outcome names in the first column")
        selected = counts.table.iloc[:, [index + 1 for index in indices]]
        if text_columns := [name for name, dtype in selected.dtypes.items() if dtype.kind not in "iuf"]:
            raise DataError(f"The samples {format_names(text_columns)} have values that are not numbers: correct them.")
        outcomes = pd.DataFrame(selected.to_numpy().T, columns=names)
    unmatched_ids = [sample_id for sample_id in count_ids if not is_sample(sample_id)]
    return JoinedOutcomes(outcomes.set_axis(samples.table.index), unmatched_ids)


def _normalize_ids(cells: Iterable[object]) -> list[str]:
    return ["" if pd.isna(cell) else unicodedata.normalize("NFC", str(cell).strip()) for cell in cells]


def _check_ids(ids: list[str], description: str) -> None:
    if invalid_ids := [text for text, count in Counter(ids).items() if count > 1 or not text]:
        raise DataError(f"The {description} must be unique and not empty: correct {format_names(invalid_ids)}.")
