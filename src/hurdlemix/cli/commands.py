"""The commands. Their signatures and docstrings are the command line's options and help."""

import sys
import warnings
from collections.abc import Sequence
from enum import IntEnum
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

import hurdlemix as hm
from hurdlemix.cli.inputs import list_text_columns, print_problems
from hurdlemix.cli.options import (
    DEFAULT_FILE_FLAGS,
    DEFAULT_MODEL_FLAGS,
    FileArguments,
    ModelArguments,
    SampleFileArguments,
)
from hurdlemix.errors import FitWarning, format_names
from hurdlemix.runtime.files import REPORT, SAVED_FIT, resolve_output_path


class ExitCode(IntEnum):
    SUCCESS = 0
    BAD_INPUT = 2
    NOT_CONVERGED = 3
    INTERRUPTED = 130
    PIPE_CLOSED = 141


def run_fit(
    file: Path,
    formula: str,
    /,
    *,
    model: ModelArguments = DEFAULT_MODEL_FLAGS,
    file_flags: FileArguments = DEFAULT_FILE_FLAGS,
    ratios: bool = False,
    json: bool = False,
    save: Path | None = None,
    report: Path | None = None,
    labels: bool = False,
) -> int:
    """Fit one model and print its summary.

    Args:
        file: The data: CSV, TSV, Excel, Parquet, Stata, SPSS or SAS.
        formula: Such as "count ~ x + (1 | site)".
        ratios: Show intervals of the rate and odds ratios in place of the coefficients'.
        json: Print one JSON object in place of the summary.
        save: Write the fit to this file, for predict, effects and the other commands.
        report: Write an HTML report, with checks and plots, to this file.
        labels: Name rows and groups in the report.
    """
    from hurdlemix.cli import output

    if ratios and json:
        raise ValueError("--ratios changes only the summary, which --json replaces: remove one of them.")
    if labels and not report:
        raise ValueError("--labels applies only to a report: add --report FILE, or remove --labels.")
    if save:
        resolve_output_path(save, SAVED_FIT, [file])
    if report:
        resolve_output_path(report, REPORT, [file, save] if save else [file])
    with warnings.catch_warnings(action="ignore", category=FitWarning):  # the output lists the problems
        fit = hm.fit(formula, file_flags.read_table(file), **model.get_options())
    if save:
        fit.save(save)
    if json:
        output.print_json(output.make_fit_record(fit))
    else:
        print(fit.summary(ratios=ratios), flush=True)
    if report:
        fit.report(report, labels=labels)
        print(f"Wrote the report to {report}", file=sys.stderr)
    return ExitCode.SUCCESS if fit.converged else ExitCode.NOT_CONVERGED


def run_predict(
    saved_fit: Path,
    file: Path,
    /,
    *,
    file_flags: FileArguments = DEFAULT_FILE_FLAGS,
    kind: str = "mean",
    scope: str = "group",
    level: float = 0.95,
    out: Path | None = None,
) -> int:
    """Write a file's rows with a saved fit's predictions, as CSV.

    Args:
        saved_fit: A file written by fit --save.
        file: The rows to predict. They need no response column.
        kind: mean, occurrence, positive_mean, parent_mean or at_risk.
        scope: group (conditional on each row's group), population (averaged over groups), mode or typical.
        level: Of the confidence intervals.
        out: Write to this file in place of printing.
    """
    from hurdlemix.cli import output
    from hurdlemix.tables.reader import read_file

    if out:
        resolve_output_path(out, output.PREDICTIONS, [saved_fit, file])
    fit = hm.load(saved_fit)
    contents = read_file(file, label_columns=list_text_columns(fit), **file_flags.get_options())
    predictions = fit.predict(contents.table, kind=kind, scope=scope, level=level)
    output.write_csv(output.append_predictions(contents.get_cells(), predictions), out, output.PREDICTIONS)
    print_problems([fit])
    return ExitCode.SUCCESS


def run_compare(
    file: Path,
    formula: str,
    /,
    *,
    model: ModelArguments = DEFAULT_MODEL_FLAGS,
    file_flags: FileArguments = DEFAULT_FILE_FLAGS,
    json: bool = False,
) -> int:
    """Fit the families and kinds of zeros that suit the response, and rank them by AIC.

    Giving --family or --zeros fixes that choice.

    Args:
        file: The data.
        formula: Such as "count ~ x + (1 | site)".
        json: Print a JSON list in place of the table.
    """
    from hurdlemix.cli import output

    ranking = hm.compare_families(formula, file_flags.read_table(file), **model.get_options())
    if json:
        output.print_json(ranking)
    else:
        output.print_ranking(ranking)
    return _get_exit_code(ranking["status"])


def run_many(
    file: Path,
    formula: str,
    /,
    *,
    outcomes: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    samples: Path | None = None,
    sample_id: str | None = None,
    outcomes_in: Literal["rows", "columns"] | None = None,
    model: ModelArguments = DEFAULT_MODEL_FLAGS,
    file_flags: FileArguments = DEFAULT_FILE_FLAGS,
    sample_file_flags: SampleFileArguments = DEFAULT_FILE_FLAGS,
    effects: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    table: Literal["coefficients", "terms", "variances", "effects", "status"] | None = None,
    folder: Path | None = None,
    out: Path | None = None,
) -> int:
    """Fit one model to each of many outcomes, and write one long table as CSV.

    Args:
        file: The data, with one column for each outcome. With --samples, only the outcomes.
        formula: With no response, such as "~ x + (1 | donor)".
        outcomes: Names, or quoted patterns such as "gene_*". With --samples, all by default.
        samples: A second file with the predictors, one row for each sample, joined to the first by sample ID.
        sample_id: The ID column of the samples file. Default: its first column.
        outcomes_in: With --samples, whether each outcome is a row or a column. Default: inferred from the IDs.
        effects: Predictors for which to compute each outcome's ratio of population means.
        table: Which results to write. Default: effects if --effects is given, otherwise coefficients.
        folder: Checkpoint directory. Running the command again resumes from the results in it.
        out: Write to this file in place of printing.
    """
    from hurdlemix.cli import output
    from hurdlemix.tables import to_frame
    from hurdlemix.tables.reader import read_file
    from hurdlemix.tables.samples import join_outcomes

    if not samples and (sample_id or outcomes_in or sample_file_flags.get_options()):
        raise ValueError("--sample-id, --outcomes-in and the --samples.* flags need --samples FILE.")
    if not samples and not outcomes:
        raise ValueError("Name the outcome columns with --outcomes, or give the predictors' file with --samples.")
    table = table or ("effects" if effects else "coefficients")
    if table == "effects" and not effects:
        raise ValueError("--table effects needs the predictors' names in --effects.")
    if effects and table != "effects" and not folder:
        raise ValueError(f"--table {table} omits the results of --effects: remove one, or keep them with --folder.")
    if out:
        resolve_output_path(out, output.MANY_RESULTS, [file, samples] if samples else [file])
    contents = read_file(file, **file_flags.get_options())
    data = outcome_table = contents.table
    if samples:
        sample_contents = read_file(samples, **sample_file_flags.get_options())
        joined = join_outcomes(contents, sample_contents, sample_id, outcomes_in)
        data, outcome_table = sample_contents.table, joined.outcomes
        if joined.unmatched_ids:
            print(f"Omitted, since they are not in {samples}: {format_names(joined.unmatched_ids)}.", file=sys.stderr)
    names = _expand_patterns(outcomes or ["*"], list(outcome_table.columns))
    selected = to_frame(outcome_table, names) if samples else names
    fits = hm.fit_many(selected, formula, data, effects=effects, folder=folder, **model.get_options())
    table_getters = {
        "coefficients": fits.coefficients,
        "terms": fits.test_terms,
        "variances": fits.variance_components,
        "effects": fits.marginal_effects,
        "status": lambda: fits.status,
    }
    output.write_csv(table_getters[table](), out, output.MANY_RESULTS)
    print(fits, file=sys.stderr)
    return _get_exit_code(fits.status["status"])


def _expand_patterns(patterns: Sequence[str], columns: Sequence[str]) -> list[str]:
    """Return the columns that match `patterns`. A pattern with no match is kept, so that the library reports it."""
    column_set = set(columns)
    selected = []
    for pattern in patterns:
        matches = [] if pattern in column_set else [column for column in columns if fnmatchcase(column, pattern)]
        selected += matches or [pattern]
    return list(dict.fromkeys(selected))


def _get_exit_code(statuses: Sequence[str]) -> int:
    """Return the exit code for several fits: success if any of them converged."""
    status_set = set(statuses)
    if "ok" in status_set:
        return ExitCode.SUCCESS
    return ExitCode.NOT_CONVERGED if "not_converged" in status_set else ExitCode.BAD_INPUT
