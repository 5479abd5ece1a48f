"""Turns a command's positional arguments into a fit, or a pool of fits, and the rows to apply it to."""

import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

import hurdlemix as hm
from hurdlemix.cli.options import FileFlags, ModelFlags
from hurdlemix.errors import DataError, FitWarning, validate_choice
from hurdlemix.runtime.files import SAVED_FIT, has_signature, resolve_path

if TYPE_CHECKING:
    import pandas as pd

_USAGE = 'give a data file and a formula in quotes, such as "y ~ x", or a file written by fit --save'


@dataclass(frozen=True, kw_only=True)
class PoolFlags:
    """Selects Rubin's rules.

    Attributes:
        pool: Pool several imputed data files, or several saved fits.
        pool_by: Pool the imputed tables that are stacked in one file, and numbered in this column.
    """

    pool: bool = False
    pool_by: str | None = None


PoolArguments = Annotated[PoolFlags, Parameter(name="*", group="Multiple imputation")]
DEFAULT_POOL_FLAGS = PoolFlags()


@dataclass(frozen=True)
class Inputs:
    """A command's files: data files with a formula, or saved fits.

    Attributes:
        data_path: The rows to apply the fits to. It is `--data`, or a data file that follows saved fits.
    """

    paths: list[Path]
    formula: str | None
    data_path: Path | None

    @classmethod
    def parse_arguments(cls, arguments: Sequence[str], data_path: Path | None = None) -> "Inputs":
        if not arguments:
            raise ValueError(f"The input is missing: {_USAGE}.")
        *leading, last = arguments
        has_formula = "~" in last and not last.startswith("~/") and not os.path.exists(last)
        paths = [Path(each) for each in (leading if has_formula else arguments)]
        is_saved = [has_signature(path, SAVED_FIT) for path in paths]
        if has_formula and any(is_saved):
            raise ValueError("A saved fit already has its formula: remove the formula, or give a data file.")
        if not has_formula and is_saved[0] and not is_saved[-1] and data_path is None:
            data_path, is_saved = paths.pop(), is_saved[:-1]
        for path in [] if has_formula else paths:
            resolve_path(path).stat()  # reports a mistyped name as such
        if not (paths and (has_formula or all(is_saved))):
            raise ValueError(f"The input {' '.join(arguments)!r} is incomplete or out of order: {_USAGE}.")
        return cls(paths, last if has_formula else None, data_path)

    @property
    def all_paths(self) -> list[Path]:
        return [*self.paths, *filter(None, [self.data_path])]

    def make_fits(self, model: ModelFlags, file_flags: FileFlags, pooling: PoolFlags | None = None) -> list["hm.Fit"]:
        """Fit or load each model, and print its problems. `pooling` is None if the command cannot pool."""
        self._validate_pooling(pooling)
        options = model.get_options()
        if self.formula is None:
            if options:
                raise ValueError(
                    f"The model option {next(iter(options))!r} cannot change a saved fit: remove its flag."
                )
            if file_flags.get_options() and self.data_path is None:
                raise ValueError("The flags for reading a file need a data file: add --data FILE, or remove them.")
            fits = [hm.load(path) for path in self.paths]
        else:
            column = pooling.pool_by if pooling else None
            tables = (table for path in self.paths for table in _split_imputations(file_flags.read_table(path), column))
            with warnings.catch_warnings(action="ignore", category=FitWarning):  # they are printed below
                fits = [hm.fit(self.formula, table, **options) for table in tables]
        print_problems(fits)
        return fits

    def read_data(self, fit: "hm.Fit", file_flags: FileFlags) -> "pd.DataFrame | None":
        """Return the rows of `data_path`, or None for the fitted table."""
        from hurdlemix.tables.reader import read_file

        if self.data_path is None:
            return None
        return read_file(self.data_path, label_columns=list_text_columns(fit), **file_flags.get_options()).table

    def require_rows(self) -> "Inputs":
        if self.formula is None and self.data_path is None:
            raise ValueError("A saved fit holds no rows: name a data file after it, or in --data.")
        return self

    def refuse_rows(self) -> "Inputs":
        if self.data_path is not None:
            raise ValueError(f"This command needs only the saved fit: remove '{self.data_path}'.")
        return self

    def _validate_pooling(self, pooling: PoolFlags | None) -> None:
        if pooling is not None and pooling.pool_by and (pooling.pool or len(self.paths) > 1 or self.formula is None):
            raise ValueError(
                "--pool-by takes one data file of stacked imputations: for several files use --pool alone."
            )
        if len(self.paths) > 1 and not (pooling and pooling.pool):
            remedy = "give one" if pooling is None else "add --pool if they are imputations of one table"
            raise ValueError(f"There are {len(self.paths)} data files or saved fits: {remedy}.")


def combine_fits(fits: list["hm.Fit"], pooling: PoolFlags) -> "hm.Fit | hm.PooledFits":
    return hm.pool(fits) if pooling.pool or pooling.pool_by else fits[0]


def print_problems(fits: Sequence["hm.Fit"]) -> None:
    for problem in dict.fromkeys(problem for fit in fits for problem in fit.problems):
        print(f"Problem in {'a' if len(fits) > 1 else 'the'} fit ({problem.kind}): {problem.message}", file=sys.stderr)


def list_text_columns(fit: "hm.Fit") -> list[str]:
    """Return the columns whose fitted levels are text. In a new file they stay text even if all are numerals."""
    levels_by_column = dict(fit.spec.predictors)
    groupings = [(factor.variables, factor.encoder.groups) for factor in fit.spec.factors.values()]
    groupings += [(term.encoder.term.group, term.encoder.groups) for term in fit.spec.structured.values()]
    for names, groups in groupings:
        levels_by_column |= {name: tuple(groups.by_column[index][:1]) for index, name in enumerate(names)}
    return [name for name, levels in levels_by_column.items() if levels and isinstance(levels[0], str)]


def _split_imputations(table: "pd.DataFrame", column: str | None) -> list["pd.DataFrame"]:
    if column is None:
        return [table]
    if table[validate_choice("column", column, table.columns, DataError)].isna().any():
        raise DataError(f"--pool-by {column} has missing values: give every row the number of its imputation.")
    return [rows for _, rows in table.groupby(column, observed=True)]
