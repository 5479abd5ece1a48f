"""The commands that write one table from a fit. Their signatures and docstrings are the options and the help."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

import hurdlemix as hm
from hurdlemix.cli.analysis_options import (
    DEFAULT_AVERAGE_FLAGS,
    DEFAULT_AVERAGED_MODEL_FLAGS,
    DEFAULT_OUTPUT_FLAGS,
    DEFAULT_SUM_FLAGS,
    AverageArguments,
    AveragedModelArguments,
    Names,
    OutputArguments,
    OutputFlags,
    SumArguments,
    SumFlags,
    match_levels,
    parse_combination,
    parse_settings,
    split_values,
)
from hurdlemix.cli.commands import ExitCode
from hurdlemix.cli.inputs import DEFAULT_POOL_FLAGS, Inputs, PoolArguments, PoolFlags, combine_fits
from hurdlemix.cli.options import (
    DEFAULT_FILE_FLAGS,
    DEFAULT_MODEL_FLAGS,
    FileArguments,
    FileFlags,
    ModelArguments,
    ModelFlags,
)
from hurdlemix.runtime.files import FileKind, resolve_output_path

if TYPE_CHECKING:
    import pandas as pd

InputArgument = Annotated[str, Parameter(help="A data file and a formula; or a saved fit, and any data file it needs.")]

RESULTS = FileKind(
    "a table of results",
    rb"(\xef\xbb\xbf)?[^\n]*(estimate,std_error,(statistic,p_value,)?conf_low,conf_high(,adjustment|,df,fmi)?"
    rb"|df,den_df,(statistic,p_value,note|p_value)|marginal,conditional,icc|conf_high,simulations,failed)\r?\n",
)


def run_effects(
    *inputs: InputArgument,
    variable: Annotated[Names, Parameter(alias="--variables")] = None,
    values: str | None = None,
    average: AverageArguments = DEFAULT_AVERAGE_FLAGS,
    model: AveragedModelArguments = DEFAULT_AVERAGED_MODEL_FLAGS,
    file_flags: FileArguments = DEFAULT_FILE_FLAGS,
    pooling: PoolArguments = DEFAULT_POOL_FLAGS,
    output: OutputArguments = DEFAULT_OUTPUT_FLAGS,
) -> int:
    """Write average marginal effects, as CSV.

    Args:
        variable: The predictors. Default: all that --at does not set.
        values: Of one variable: the values to compare, the reference first, as 20,60.
    """
    if values is not None and len(variable or ()) != 1:
        raise ValueError("--values applies to one predictor: name it in --variable.")
    fits, options = _prepare_sum(inputs, average, model, file_flags, pooling, output)
    name = variable[0] if variable and len(variable) == 1 else None
    if name and values is not None:
        options["values"] = match_levels(fits[0].spec, name, split_values(values))
    return _write_table(combine_fits(fits, pooling).marginal_effects(name or variable, **options), fits, output)


def run_means(
    *inputs: InputArgument,
    variable: Annotated[Names, Parameter(alias="--variables")] = None,
    average: AverageArguments = DEFAULT_AVERAGE_FLAGS,
    model: AveragedModelArguments = DEFAULT_AVERAGED_MODEL_FLAGS,
    file_flags: FileArguments = DEFAULT_FILE_FLAGS,
    pooling: PoolArguments = DEFAULT_POOL_FLAGS,
    output: OutputArguments = DEFAULT_OUTPUT_FLAGS,
) -> int:
    """Write marginal means, or their contrasts, as CSV.

    Args:
        variable: The predictors to set to each level or quartile. With none, and no --at, the overall mean.
    """
    fits, options = _prepare_sum(inputs, average, model, file_flags, pooling, output)
    return _write_table(combine_fits(fits, pooling).marginal_means(variable, **options), fits, output)


def run_total(
    *inputs: InputArgument,
    rows: SumArguments = DEFAULT_SUM_FLAGS,
    model: AveragedModelArguments = DEFAULT_AVERAGED_MODEL_FLAGS,
    file_flags: FileArguments = DEFAULT_FILE_FLAGS,
    pooling: PoolArguments = DEFAULT_POOL_FLAGS,
    output: OutputArguments = DEFAULT_OUTPUT_FLAGS,
) -> int:
    """Write the weighted sum of the expected responses, such as an abundance index, as CSV."""
    fits, options = _prepare_sum(inputs, rows, model, file_flags, pooling, output)
    return _write_table(combine_fits(fits, pooling).total(**options), fits, output)


def run_coefficients(
    *inputs: InputArgument,
    level: float = 0.95,
    uncorrected: bool = False,
    model: ModelArguments = DEFAULT_MODEL_FLAGS,
    file_flags: FileArguments = DEFAULT_FILE_FLAGS,
    pooling: PoolArguments = DEFAULT_POOL_FLAGS,
    output: OutputArguments = DEFAULT_OUTPUT_FLAGS,
) -> int:
    """Write the coefficients of a fit, or of pooled fits, as CSV.

    Args:
        level: Of the confidence intervals.
        uncorrected: Omit the small-sample correction.
    """
    fits = _parse_inputs(inputs, output).refuse_rows().make_fits(model, file_flags, pooling)
    return _write_table(combine_fits(fits, pooling).coefficients(level, corrected=not uncorrected), fits, output)


def run_test(
    *inputs: InputArgument,
    hypothesis: Names = None,
    uncorrected: bool = False,
    model: ModelArguments = DEFAULT_MODEL_FLAGS,
    file_flags: FileArguments = DEFAULT_FILE_FLAGS,
    pooling: PoolArguments = DEFAULT_POOL_FLAGS,
    output: OutputArguments = DEFAULT_OUTPUT_FLAGS,
) -> int:
    """Write a test of each term, or one Wald test of given hypotheses, as CSV.

    Args:
        hypothesis: A coefficient, or a combination such as count:a=1,count:b=-1. All are tested jointly against 0.
        uncorrected: Omit the small-sample correction.
    """
    fits = _parse_inputs(inputs, output).refuse_rows().make_fits(model, file_flags, pooling)
    fit = combine_fits(fits, pooling)
    if hypothesis:
        table = fit.wald_test(list(map(parse_combination, hypothesis)), corrected=not uncorrected)
    else:
        table = fit.test_terms(corrected=not uncorrected)
    return _write_table(table, fits, output)


def run_r2(
    *inputs: InputArgument,
    data: Path | None = None,
    model: ModelArguments = DEFAULT_MODEL_FLAGS,
    file_flags: FileArguments = DEFAULT_FILE_FLAGS,
    output: OutputArguments = DEFAULT_OUTPUT_FLAGS,
) -> int:
    """Write the marginal and conditional R² and the intraclass correlation, as CSV.

    Args:
        data: A file of the rows that give the distribution of the predictors. Default: the fitted table.
    """
    files = _parse_inputs(inputs, output, data).require_rows()
    (fit,) = files.make_fits(model, file_flags)
    return _write_table(fit.r2(files.read_data(fit, file_flags)), [fit], output)


def run_power(
    *inputs: InputArgument,
    groups: Annotated[list[int] | None, Parameter(consume_multiple=True)] = None,
    dropout: float = 0.0,
    group: str | None = None,
    time: str | None = None,
    variable: str | None = None,
    at: Names = None,
    simulations: int = 1000,
    alpha: float = 0.05,
    seed: int | None = None,
    data: Path | None = None,
    model: ModelArguments = DEFAULT_MODEL_FLAGS,
    file_flags: FileArguments = DEFAULT_FILE_FLAGS,
    output: OutputArguments = DEFAULT_OUTPUT_FLAGS,
) -> int:
    """Simulate studies like a pilot, and write the power of each term's test, as CSV.

    Args:
        groups: The numbers of groups to enrol, over all arms. Default: the pilot's.
        dropout: The fraction of groups that leave early.
        group: The grouping factor that --groups counts, if the model has several.
        time: The column that orders a group's rows for --dropout.
        variable: Test this predictor's marginal effect on the mean in place of the terms.
        at: With --variable, values to set in every row, as time=12,24.
        simulations: How many studies to simulate at each size.
        alpha: The significance level.
        seed: Makes the result repeatable.
        data: With a saved fit, the table that it was fitted to.
    """
    from hurdlemix.inference import marginal_effects

    files = _parse_inputs(inputs, output, data).require_rows()
    if at and not variable:
        raise ValueError("--at applies to a marginal effect: name its predictor in --variable.")
    if data and files.formula:
        raise ValueError("--data is the table of a saved fit, but this pilot is fitted to a data file: remove it.")
    (fit,) = files.make_fits(model, file_flags)
    if files.formula is None:
        fit = hm.load(files.paths[0], files.read_data(fit, file_flags))
    test = None
    if variable:
        test = partial(marginal_effects, variable=variable, at=parse_settings(fit.spec, at), kind="mean")
        test(fit)  # refuses a bad argument before any simulation
    options: dict[str, Any] = {"groups": groups, "dropout": dropout, "group": group, "time": time}
    return _write_table(hm.power(fit, n=simulations, alpha=alpha, test=test, seed=seed, **options), [fit], output)


def _parse_inputs(arguments: Sequence[str], output: OutputFlags, data_path: Path | None = None) -> Inputs:
    """Parse the positional arguments, and check the output before any slow work."""
    files = Inputs.parse_arguments(arguments, data_path)
    if output.out and output.json:
        raise ValueError("--json prints, and --out writes CSV: remove one of them.")
    if output.out:
        resolve_output_path(output.out, RESULTS, files.all_paths)
    return files


def _prepare_sum(
    arguments: Sequence[str],
    flags: SumFlags,
    model: ModelFlags,
    file_flags: FileFlags,
    pooling: PoolFlags,
    output: OutputFlags,
) -> tuple[list["hm.Fit"], dict[str, Any]]:
    """Return the fits, and the keyword arguments of an average or a total."""
    files = _parse_inputs(arguments, output, flags.data).require_rows()
    if flags.weights and not (files.data_path or model.weights):
        print("Note: --weights weights the results, not the fit; for that use --frequency-weights.", file=sys.stderr)
    fits = files.make_fits(model, file_flags, pooling)
    return fits, flags.get_options(fits[0].spec) | {"data": files.read_data(fits[0], file_flags)}


def _write_table(table: "pd.DataFrame", fits: Sequence["hm.Fit"], flags: OutputFlags) -> int:
    from hurdlemix.cli import output

    if flags.json:
        output.print_json(table)
    else:
        output.write_csv(table, flags.out, RESULTS)
    return ExitCode.SUCCESS if all(fit.converged for fit in fits) else ExitCode.NOT_CONVERGED
