"""The compact result that `fit_many` stores for each outcome."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from hurdlemix import __version__
from hurdlemix.arrays import Floats

# Each column's name, with its dtype if it is numeric and otherwise its values.
TableSchema = tuple[tuple[str, tuple[Any, ...] | str], ...]


@dataclass(frozen=True, slots=True)
class PackedTable:
    """A small table as two objects. Outcomes with equal `schema` can refer to one copy of it."""

    schema: TableSchema
    numbers: Floats  # (numeric_column_count, row_count)


def pack_table(table: Any) -> PackedTable:
    """Pack a DataFrame or a dict of columns."""
    columns = {name: np.asarray(table[name]) for name in table}
    numeric = {name: column for name, column in columns.items() if column.dtype.kind in "iuf"}
    schema = tuple(
        (name, column.dtype.name if name in numeric else tuple(column.tolist())) for name, column in columns.items()
    )
    return PackedTable(schema, np.array(list(numeric.values()), float))


def concatenate_tables(tables: Iterable[PackedTable]) -> pd.DataFrame:
    """Concatenate rows. The columns can differ, in records that different versions wrote."""
    runs = groupby(tables, key=lambda table: [name for name, _ in table.schema])
    return pd.concat([pd.DataFrame(unpack_tables(list(run))) for _, run in runs], ignore_index=True)


def unpack_tables(tables: Sequence[PackedTable]) -> dict[str, Any]:
    """Return the concatenated columns of `tables`, which must have the same column names."""
    numbers = iter(np.concatenate([table.numbers for table in tables], axis=1))
    return {
        name: next(numbers).astype(dtype_or_values)
        if isinstance(dtype_or_values, str)
        else [value for table in tables for value in table.schema[index][1]]
        for index, (name, dtype_or_values) in enumerate(tables[0].schema)
    }


@dataclass(frozen=True, slots=True)
class Record:
    """One outcome's result.

    Attributes:
        digest: `compute_digest` of the outcome's values.
        warning_kinds: The kinds of problem for which a single fit raises a `FitWarning`.
        effects: The predictors whose marginal effects were requested.
        version: The version of hurdlemix that computed the result.
    """

    digest: str
    status: str
    message: str
    problems: str = ""
    warning_kinds: tuple[str, ...] = ()
    loglik: float = np.nan
    aic: float = np.nan
    n_params: float = np.nan
    nobs: float = np.nan
    tables: dict[str, PackedTable] = field(default_factory=dict)
    effects: tuple[str, ...] = ()
    version: str = __version__

    def intern_schemas(self, cache: dict[TableSchema, TableSchema]) -> "Record":
        """Return an equal record whose schemas are the copies in `cache`, adding any that are new."""
        tables = {
            name: replace(table, schema=cache.setdefault(table.schema, table.schema))
            for name, table in self.tables.items()
        }
        return replace(self, tables=tables)


def compute_digest(*arrays: np.ndarray) -> str:
    """Return a hash of the values, which is the same for every numeric dtype. Results files store it."""
    digest = hashlib.blake2b(digest_size=12)
    for array in arrays:
        digest.update(pd.util.hash_array(array.astype(float if array.dtype.kind in "biuf" else object)))
    return digest.hexdigest()
