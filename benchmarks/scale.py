"""How time and memory grow with rows and fall with cores, and how quickly hurdlemix starts."""

import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from harness import (
    Measurement,
    describe_machine,
    format_ratio,
    make_parser,
    make_table,
    print_header,
    print_row,
    run_command,
    run_job,
)
from workloads import WORKLOADS

NAMES = ["million", "ten_million", "cores", "crossed", "import", "help"]

IMPORT = """
import time, pandas, formulaic, scipy.special
started = time.perf_counter()
from hurdlemix import fit
print('{"seconds": %f}' % (time.perf_counter() - started))
"""


def measure_median_of_five(measure: Callable[[], Measurement]) -> Measurement:
    return sorted((measure() for _ in range(5)), key=lambda measurement: measurement.seconds)[2]


def main() -> None:
    arguments = make_parser(__doc__, NAMES).parse_args()
    million = int(1_000_000 * arguments.scale)

    with tempfile.TemporaryDirectory() as directory:

        @cache
        def measure_fit(workload: str, rows: int, threads: int | None = None) -> Measurement:
            data = make_table(
                Path(directory, f"{workload}{rows}.pickle"), workload=workload, rows=rows, seed=arguments.seed
            )
            measurement = run_job("time_fit", data=data, model=WORKLOADS[workload].get_fit_arguments(), threads=threads)
            return (
                measurement
                if measurement.details.get("converged", True)
                else Measurement(failure=f"{measurement} (not converged)")
            )

        describe_machine(arguments.seed)
        print_header("benchmark", "what", "time, peak memory", "ratio", "target")
        for name in arguments.names:
            if name == "million":
                print_row(name, f"intercepts, {million:,} rows", measure_fit("intercepts", million), "", "")
            elif name == "ten_million":
                small, large = measure_fit("intercepts", million), measure_fit("intercepts", 10 * million)
                description, growth = (
                    f"intercepts, {10 * million:,} rows",
                    f"{format_ratio(large, small)} a tenth of the rows",
                )
                print_row(name, description, large, growth, "at most 13x; under 4,000 MB")
            elif name == "cores":
                for rows in (million, 10 * million):
                    one, two = measure_fit("intercepts", rows, 1), measure_fit("intercepts", rows, 2)
                    description, speedup = f"intercepts, {rows:,} rows", f"{format_ratio(one, two)} faster"
                    print_row(name, f"{description}, one core", one, "", "")
                    print_row(name, f"{description}, two cores", two, speedup, "at least 1.6x")
            elif name == "crossed":
                print_row(name, f"crossed, {million // 2:,} rows", measure_fit("crossed", million // 2), "", "")
            elif name == "import":
                description = "reaching `hurdlemix.fit`, after pandas, formulaic and scipy.special"
                print_row(
                    name,
                    description,
                    measure_median_of_five(lambda: run_command([sys.executable, "-c", IMPORT])),
                    "",
                    "under 100 ms",
                )
            else:
                measurement = measure_median_of_five(lambda: run_command([sys.executable, "-m", "hurdlemix", "--help"]))
                print_row(name, "`hurdlemix --help`", measurement, "", "under 300 ms")


if __name__ == "__main__":
    main()
