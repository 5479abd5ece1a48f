"""Times effects, means, totals, R-squared, pooling and robust fits against the fit, in Python and as commands.

A method is timed on a fit with nothing cached, so it includes the small-sample correction and the posterior. A pool is
of 2 fits, and is compared with 2 fits. A command is a whole process that starts from the saved fit and the CSV file,
and is compared with `hurdlemix fit`. `power` makes 2 simulations. The last line gives the peak memory of one total.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import (
    Measurement,
    describe_machine,
    format_duration,
    format_ratio,
    make_parser,
    make_table,
    print_header,
    print_row,
    run_command,
    run_job,
)
from workloads import WORKLOADS

WORKLOAD = "intercepts"  # the fastest mixed model, which gives the largest ratios
MODEL = WORKLOADS[WORKLOAD].get_fit_arguments()
TOTAL_ROW_COUNT = 1_000_000
POOLED_FIT_COUNT = 2
ARM_CONTRASTS = {"b": [-1, 1, 0], "c": [-1, 0, 1]}

# Each takes the package, a function that returns the fit with nothing cached, and the table.
CALLS: dict[str, Callable[[Any, Callable[[], Any], Any], Any]] = {
    "effects.at": lambda hm, make_fit, data: make_fit().marginal_effects("arm", at={"t": [0, 1]}, average_over="g"),
    "effects.group": lambda hm, make_fit, data: make_fit().marginal_effects("x1", scope="group", weights="area"),
    "means.joint": lambda hm, make_fit, data: make_fit().marginal_means("arm", hypothesis=ARM_CONTRASTS, joint=True),
    "total": lambda hm, make_fit, data: make_fit().total(data, by="arm", weights="area"),
    "r2": lambda hm, make_fit, data: make_fit().r2(),
    "wald_test": lambda hm, make_fit, data: make_fit().wald_test([{"count:x1": 1, "count:x2": -1}, {"count:t": 1}]),
    "pool.test_terms": lambda hm, make_fit, data: hm.pool([make_fit(), make_fit()]).test_terms(),
    "pool.effects": lambda hm, make_fit, data: hm.pool([make_fit(), make_fit()]).marginal_effects("arm", kind="mean"),
    "fit.robust": lambda hm, make_fit, data: hm.fit(data=data, robust=True, **MODEL).coefficients(),
    "fit.survey": lambda hm, make_fit, data: hm.fit(
        data=data, cluster="g", strata="arm", sampling_weights="area", **MODEL
    ).coefficients(),
    "fit_many.effects": lambda hm, make_fit, data: hm.fit_many(
        ["y"], data=data, effects=["arm"], **MODEL | {"formula": MODEL["formula"].removeprefix("y ")}
    ).marginal_effects(),
    "power": lambda hm, make_fit, data: hm.power(make_fit(), groups=len(data) // 10, dropout=0.2, n=2, seed=1),
}

COMMANDS = {
    "cli.effects": "effects {fit} {table} --variable arm --at t=0,1 --average-over g",
    "cli.means": "means {fit} {table} --variable arm --hypothesis b=-1,1,0 c=-1,0,1 --joint",
    "cli.total": "total {fit} {table} --by arm --weights area",
    "cli.r2": "r2 {fit} {table}",
    "cli.test": "test {fit} {fit} --pool --hypothesis count:x1=1,count:x2=-1",
}


def measure_size(directory: Path, row_count: int, names: list[str], seed: int) -> dict[str, str]:
    """Return the text of each row's cell at one size."""
    paths = {"table": directory / f"{row_count}.csv", "fit": directory / f"{row_count}.json"}
    make_table(paths["table"], "weighted_workload", workload=WORKLOAD, rows=row_count, seed=seed)
    result = run_job("time_answers", data=paths["table"], names=[name for name in names if name in CALLS])
    if result.failure:
        raise SystemExit(f"The calls at {row_count:,} rows {result.failure}")
    seconds = result.details["times"]
    cells = {"fit": format_duration(seconds["fit"])}
    for name in seconds.keys() - {"fit"}:
        fit_seconds = seconds["fit"] * (POOLED_FIT_COUNT if name.startswith("pool.") else 1)
        cells[name] = format_cell(Measurement(seconds[name]), Measurement(fit_seconds))
    if commands := [name for name in names if name in COMMANDS]:
        program = [sys.executable, "-m", "hurdlemix"]
        flags = [MODEL["formula"], "--coupling", MODEL["coupling"], "--save", paths["fit"]]
        fit = run_command([*program, "fit", paths["table"], *flags])
        cells["cli.fit"] = fit.failure or format_duration(fit.seconds)
        for name in commands:
            arguments = [word.format_map(paths) for word in COMMANDS[name].split()]
            cells[name] = format_cell(run_command([*program, *arguments]), fit)
    return cells


def format_cell(call: Measurement, fit: Measurement) -> str:
    return call.failure or f"{format_duration(call.seconds)}, {format_ratio(call, fit)}"


def main() -> None:
    parser = make_parser(__doc__, [*CALLS, *COMMANDS, "memory"], scalable=False)
    parser.add_argument("--rows", type=int, nargs="+", default=[500, 50_000, 500_000])
    arguments = parser.parse_args()
    describe_machine(arguments.seed)
    with tempfile.TemporaryDirectory() as directory:
        columns = [measure_size(Path(directory), rows, arguments.names, arguments.seed) for rows in arguments.rows]
        print_header("time, and its ratio to the fit", *(f"{rows:,} rows" for rows in arguments.rows))
        for name in ["fit", *CALLS, "cli.fit", *COMMANDS]:
            if name in columns[0]:
                print_row(name, *(column[name] for column in columns))
        if "memory" in arguments.names:
            table = Path(directory, f"{sorted(arguments.rows)[len(arguments.rows) // 2]}.csv")
            print(f"\nA total over {TOTAL_ROW_COUNT:,} rows: {run_job('time_long_total', data=table)}")


if __name__ == "__main__":
    main()
