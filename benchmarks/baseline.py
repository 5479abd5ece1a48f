"""Times the slowest calls beside another checkout of hurdlemix, such as the previous release.

Each side runs in a fresh process. A fit is repeated for up to ten seconds, and the median is shown; any other call runs
once. The ratio is the baseline's time over ours.
"""

import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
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
from workloads import SALAMANDERS, SHAPES, WORKLOADS

CALL_SHAPE, CALL_ROW_COUNT = "unequal", 500_000


@dataclass(frozen=True)
class Checkout:
    """Measures the package in `checkout_directory`, on tables that are kept in `directory`."""

    checkout_directory: Path
    directory: Path
    seed: int
    scale: float

    @property
    def environment(self) -> dict[str, str]:
        return {"PYTHONPATH": str(self.checkout_directory / "src")}

    def prepare_table(self, workload: str, row_count: int, suffix: str = ".pickle") -> Path:
        path = self.directory / f"{workload}{row_count}{suffix}"
        return make_table(path, workload=workload, rows=int(row_count * self.scale), seed=self.seed)

    def measure_fit(self, workload: str, row_count: int, threads: int | None = None) -> Measurement:
        arguments = {"data": self.prepare_table(workload, row_count), "model": _get_model(workload)}
        measurement = run_job("time_fit", threads=threads, environment=self.environment, **arguments)
        return measurement if measurement.details.get("converged", True) else Measurement(failure="not converged")

    def measure_method(self, name: str) -> Measurement:
        arguments = {"path": self.directory / "report.html"} if name == "report" else {}
        data, model = self.prepare_table(CALL_SHAPE, CALL_ROW_COUNT), _get_model(CALL_SHAPE)
        return run_job(
            "time_method", environment=self.environment, data=data, model=model, name=name, arguments=arguments
        )

    def measure_compare(self) -> Measurement:
        table, formula = self.prepare_table(CALL_SHAPE, CALL_ROW_COUNT, ".csv"), _get_model(CALL_SHAPE)["formula"]
        return run_command([sys.executable, "-m", "hurdlemix", "compare", table, formula], **self.environment)

    def measure_bootstrap(self) -> Measurement:
        return run_job(
            "time_method",
            environment=self.environment,
            data=make_table(self.directory / "salamanders.csv", "salamanders"),
            model=SALAMANDERS | {"coupling": "correlated"},
            name="confint",
            arguments={"method": "bootstrap", "n": max(int(1000 * self.scale), 50), "seed": self.seed},
        )


def _get_model(workload: str) -> dict[str, str]:
    return (WORKLOADS | SHAPES)[workload].get_fit_arguments()


Measure = Callable[[Checkout], Measurement]


def _make_fit(workload: str, row_count: int, threads: int | None = None) -> Measure:
    return partial(Checkout.measure_fit, workload=workload, row_count=row_count, threads=threads)


ROWS: dict[str, tuple[Measure, str]] = {  # name: (measurement, target)
    "both_slopes": (_make_fit("both_slopes", 50_000), "5x"),
    "crossed": (_make_fit("crossed", 500_000), "5x"),
    "crossed_correlated": (_make_fit("crossed_correlated", 500_000), "5x"),
    "wide": (_make_fit("wide", 500_000), "3x"),
    "report": (partial(Checkout.measure_method, name="report"), "4x"),
    "frequencies": (partial(Checkout.measure_method, name="frequencies"), "4x"),
    "compare": (Checkout.measure_compare, "4x"),
    "bootstrap_correlated": (Checkout.measure_bootstrap, "3x"),
    "ten_million": (_make_fit("intercepts", 10_000_000), "half the memory"),
}
VARIANTS: dict[str, tuple[str, Measure, str]] = {  # a row's further comparison, with this checkout
    "crossed": ("ours, a tenth of the rows", _make_fit("crossed", 50_000), "0.083x"),
    "crossed_correlated": ("ours, a tenth of the rows", _make_fit("crossed_correlated", 50_000), "0.083x"),
    "ten_million": ("ours, one core", _make_fit("intercepts", 10_000_000, threads=1), "1.8x"),
}


def main() -> None:
    parser = make_parser(__doc__, ROWS)
    parser.add_argument(
        "--baseline", type=Path, help="the directory of the other checkout; without it, only ours is timed"
    )
    arguments = parser.parse_args()
    if arguments.baseline and not (arguments.baseline / "src" / "hurdlemix").is_dir():
        parser.error(f"--baseline {arguments.baseline} has no src/hurdlemix")
    describe_machine(arguments.seed)
    print_header("benchmark", "hurdlemix", "compared with", "its time", "ratio", "target")
    with tempfile.TemporaryDirectory() as directory:
        ours = Checkout(Path(__file__).resolve().parents[1], Path(directory), arguments.seed, arguments.scale)
        for name in arguments.names:
            measure, target = ROWS[name]
            measurement, other = measure(ours), Measurement(failure="skipped: no --baseline")
            if arguments.baseline:
                other = measure(replace(ours, checkout_directory=arguments.baseline.resolve()))
            print_row(name, measurement, "the baseline", other, format_ratio(other, measurement), target)
            if name in VARIANTS:
                label, measure, target = VARIANTS[name]
                other = measure(ours)
                print_row(name, measurement, label, other, format_ratio(other, measurement), target)


if __name__ == "__main__":
    main()
