"""Times structured terms and smooths beside glmmTMB, sdmTMB, GPBoost and mgcv.

The cod rows need `--cod DIRECTORY`, with sdmTMB's `pcod` and `qcs_grid` tables as pcod.csv and pcod_grid.csv. The ratio
is the peer's time over ours; against our own independent fit, it is what correlated parts or ten times the rows cost.
"""

import json
import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path

from harness import (
    BENCHMARK_DIRECTORY,
    SKIPPED,
    Measurement,
    describe_machine,
    format_ratio,
    make_parser,
    print_header,
    print_row,
    run_command,
    run_job,
)

COD_FORMULA = "density ~ 0 + C(year) + depth_scaled + depth_scaled2 + matern(X, Y{0}) + matern(X, Y | year{0})"
MODELS = {
    "series": {"formula": "y ~ x1 + x2 + ar1(time | id)", "family": "nb2", "coupling": "independent"},
    "field": {"formula": "y ~ x1 + x2 + matern(X, Y, nu=1.5)", "family": "gamma", "coupling": "independent"},
    "smooths": {"formula": "y ~ s(x1) + s(x2) + s(x3)", "family": "gamma", "reml": True},
    "cod": {"formula": COD_FORMULA.format(", resolution=10"), "family": "gamma", "coupling": "independent"},
    "cod_automatic": {"formula": COD_FORMULA.format(""), "family": "gamma", "coupling": "independent"},
}
ROW_COUNTS = {"series": 20_000, "field": 20_000, "smooths": 100_000}
PEERS = {"series": "glmmTMB", "field": "GPBoost", "smooths": "mgcv", "cod": "sdmTMB", "cod_automatic": "sdmTMB"}
ROWS = {  # name: (model, variant, target ratio)
    "series": ("series", "peer", 40),
    "cod": ("cod", "peer", 10),
    "cod_automatic": ("cod_automatic", "peer", 2),
    "cod_totals": ("cod", "totals", 25),
    "field": ("field", "peer", 10),
    "smooths": ("smooths", "peer", 2),
    **{f"{name}_correlated": (name, "correlated", 0.2) for name in ("series", "cod", "field")},
    **{f"{name}_tenfold": (name, "tenfold", 0.083) for name in ("series", "field")},
}


def main() -> None:
    parser = make_parser(__doc__, ROWS)
    parser.add_argument("--rscript", default="Rscript", help="the Rscript to run the R packages with")
    parser.add_argument("--gpboost-python", default=sys.executable, help="a Python that has GPBoost and pandas")
    parser.add_argument("--cod", type=Path, help="the directory of the cod survey")
    arguments = parser.parse_args()
    rscript, jobs = shutil.which(arguments.rscript), [sys.executable, BENCHMARK_DIRECTORY / "structured_jobs.py"]

    @cache
    def prepare_table(name: str, multiple: int = 1) -> Path:
        if name not in ROW_COUNTS:
            return arguments.cod / "pcod.csv"
        path, row_count = Path(directory, f"{name}-{multiple}.csv"), int(ROW_COUNTS[name] * multiple * arguments.scale)
        if failure := run_command([*jobs, "write_table", name, row_count, arguments.seed, path]).failure:
            raise SystemExit(f"Could not make {path.name}: {failure}")
        return path

    @cache
    def measure_fit(name: str, multiple: int = 1, **changes: str) -> Measurement:
        return run_job("time_fit", data=prepare_table(name, multiple), model=MODELS[name] | changes)

    @cache
    def measure_peer(package: str, data: Path, *extra: Path) -> Measurement:
        if package == "GPBoost":
            script = BENCHMARK_DIRECTORY / "gpboost_peer.py"
            return run_command([arguments.gpboost_python, script, data, json.dumps(MODELS["field"]), "cholesky"])
        command = [rscript, BENCHMARK_DIRECTORY / "structured_peer.R", package, data, *extra]
        return run_command(command) if rscript else Measurement(failure=SKIPPED)

    def measure_row(name: str, variant: str) -> tuple[Measurement, str, Measurement]:
        if name not in ROW_COUNTS and arguments.cod is None:
            return Measurement(failure="skipped: no --cod"), "", Measurement(failure=SKIPPED)
        if variant == "peer":
            return measure_fit(name), PEERS[name], measure_peer(PEERS[name], prepare_table(name))
        if variant == "totals":
            paths = prepare_table(name), arguments.cod / "pcod_grid.csv"
            return run_command([*jobs, "time_totals", *paths]), PEERS[name], measure_peer(PEERS[name], *paths)
        measurement = measure_fit(name, 10) if variant == "tenfold" else measure_fit(name, coupling="correlated")
        return measurement, "our fit", measure_fit(name)

    describe_machine(arguments.seed)
    print_header("benchmark", "hurdlemix", "peer", "peer's time", "ratio", "target")
    with tempfile.TemporaryDirectory() as directory:
        for row in arguments.names:
            measurement, peer, peer_measurement = measure_row(*ROWS[row][:2])
            cell = f"{measurement}{'' if measurement.details.get('converged', True) else ' (not converged)'}"
            print_row(
                row, cell, peer, peer_measurement, format_ratio(peer_measurement, measurement), f"{ROWS[row][2]}x"
            )


if __name__ == "__main__":
    main()
