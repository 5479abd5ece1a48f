"""Parses the command line, and maps exceptions to exit codes."""

import io
import os
import sys
import warnings
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter, UnusedCliTokensError

import hurdlemix
from hurdlemix.cli import analysis_commands, commands

app = App(
    name="hurdlemix",
    help="Fit hurdle mixed models to a data file.\n\nExit codes: 0 done, 2 bad input, 3 no convergence.",
    version=hurdlemix.__version__,
    default_parameter=Parameter(negative=()),
    suppress_keyboard_interrupt=False,
    result_action="return_int_as_exit_code_else_zero",
)
app.command(commands.run_fit, name="fit", sort_key=1)
app.command(commands.run_predict, name="predict", sort_key=2)
app.command(commands.run_compare, name="compare", sort_key=3)
app.command(commands.run_many, name="many", sort_key=4)
app.command(analysis_commands.run_effects, name="effects", sort_key=5)
app.command(analysis_commands.run_means, name="means", sort_key=6)
app.command(analysis_commands.run_total, name="total", sort_key=7)
app.command(analysis_commands.run_coefficients, name="coefficients", sort_key=8)
app.command(analysis_commands.run_test, name="test", sort_key=9)
app.command(analysis_commands.run_r2, name="r2", sort_key=10)
app.command(analysis_commands.run_power, name="power", sort_key=11)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _print_warning
            code = app(sys.argv[1:] if arguments is None else arguments, print_error=False, exit_on_error=False)
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # as after `| head`; Python would report it again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return commands.ExitCode.PIPE_CLOSED
    except KeyboardInterrupt:
        print("hurdlemix: interrupted.", file=sys.stderr)
        return commands.ExitCode.INTERRUPTED
    except (CycloptsError, ValueError, OSError) as error:
        print("hurdlemix:", *_describe_error(error).split(), file=sys.stderr)
        return commands.ExitCode.BAD_INPUT


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"Warning: {message}", file=sys.stderr)


def _describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"Cannot use '{error.filename}': {str(error.strerror).lower()}."
    if isinstance(error, UnusedCliTokensError):
        return f"{error} Put a formula, or a name with spaces, in quotes."
    return f"{error} See --help." if isinstance(error, CycloptsError) else str(error)
