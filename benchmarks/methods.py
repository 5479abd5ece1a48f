"""Times every public method and command, at three sizes, on awkward shapes of data.

Each cell is one call in a fresh process, with the imports that the call triggers. A method's time leaves out the
fit; a command's time is the whole process. The bootstrap and `power` make 40 refits, the profile is of one predictor
in both parts, `fit_many` has 4 outcomes, and the simulations draw 10 responses.
"""

import sys
import tempfile
from pathlib import Path

from calls import CALLS
from harness import (
    Measurement,
    describe_machine,
    make_parser,
    make_table,
    print_header,
    print_row,
    run_command,
    run_job,
)
from workloads import SHAPES

COMMANDS = ["cli.fit", "cli.predict", "cli.compare", "cli.many"]


class Case:
    """One shape at one size, fitted once."""

    def __init__(self, directory: str, shape: str, rows: int, seed: int, timeout: float) -> None:
        self.stem, self.model, self.seed, self.timeout = (
            Path(directory, f"{shape}{rows}"),
            SHAPES[shape].get_fit_arguments(),
            seed,
            timeout,
        )
        self.table_options = {"workload": shape, "rows": rows, "seed": seed}
        self.data, self.fit_path = (
            make_table(self.stem.with_suffix(".pickle"), **self.table_options),
            self.stem.with_suffix(".fit"),
        )
        self.fit = run_job(
            "time_fit", timeout=timeout, data=self.data, model=self.model, runs=1, fit_path=self.fit_path
        )

    def measure_row(self, name: str) -> Measurement | str:
        if name == "fit":
            return self.fit if self.fit.details.get("converged", True) else f"{self.fit} (not converged)"
        if self.fit.failure:
            return "no fit"
        if name in COMMANDS or name == "read_table":
            make_table(self.stem.with_suffix(".csv"), **self.table_options)
        if name in COMMANDS:
            return run_command(
                [sys.executable, "-m", "hurdlemix", *self.build_command(name.removeprefix("cli."))], self.timeout
            )
        return self.measure_call(name)

    def measure_call(self, label: str) -> Measurement:
        arguments = {"fit_path": self.fit_path, "data": self.data, "model": self.model, "seed": self.seed}
        return run_job("time_call", timeout=self.timeout, label=label, **arguments)

    def build_command(self, name: str) -> list[object]:
        table, formula = self.stem.with_suffix(".csv"), self.model["formula"]
        if name == "predict":
            saved = self.stem.with_suffix(".saved.json")
            if not saved.exists():
                self.measure_call("save_and_load")
            return [name, saved, table, "--out", self.stem.with_suffix(".predicted.csv")]
        if name == "many":
            return [name, table, formula.removeprefix("y "), "--outcomes", "y"]
        return [name, table, formula]


def main() -> None:
    parser = make_parser(__doc__, ["fit", *CALLS, *COMMANDS], scalable=False)
    parser.add_argument("--rows", type=int, nargs="+", default=[500, 50_000, 500_000])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--cap", type=float, default=60, help="seconds after which a cell is stopped")
    arguments = parser.parse_args()
    describe_machine(arguments.seed)
    for rows in arguments.rows:
        print_header(f"{rows:,} rows", *arguments.shapes)
        with tempfile.TemporaryDirectory() as directory:
            cases = [Case(directory, shape, rows, arguments.seed, arguments.cap) for shape in arguments.shapes]
            for name in arguments.names:
                print_row(name, *(case.measure_row(name) for case in cases))


if __name__ == "__main__":
    main()
