"""Times hurdlemix beside other packages, from a loaded table to a fit with standard errors.

Each side runs in a fresh process, up to 25 times or for ten seconds, and the median is shown. The ratio is the
peer's time over ours. A peer that is not installed is reported as skipped.
"""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from harness import (
    BENCHMARK_DIRECTORY,
    SKIPPED,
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
from workloads import GENES, OUTCOMES, SALAMANDERS, WORKLOADS

FAMILY_ROWS = 20_000
LOOPED_OUTCOMES = 20
SMALL_FIT_SECONDS = 10  # threads can slow a small fit, so glmmTMB also gets a run on one, and keeps its better time


class BenchmarkRunner:
    """Each method measures one row. A measurement that two rows use is cached."""

    def __init__(self, directory: Path, seed: int, scale: float, rscript: str | None, gpboost_python: str) -> None:
        self.directory, self.seed, self.scale, self.rscript = directory, seed, scale, rscript
        self.gpboost_python = gpboost_python
        self.cache: dict[str, Measurement] = {}

    def prepare_table(self, workload: str, rows: int | None = None, family: str = "nb2") -> tuple[Path, int]:
        rows = max(int((rows or WORKLOADS[workload].rows) * self.scale), 500)
        path = self.directory / f"{workload}-{rows}-{family}.csv"
        return make_table(path, workload=workload, rows=rows, seed=self.seed, family=family), rows

    def measure_fit(self, package: str, data: Path, model: dict[str, Any], *extra: int) -> Measurement:
        key = repr(
            (
                package,
                data,
                {name: value for name, value in model.items() if package == "hurdlemix" or name != "integration"},
            )
        )
        if key in self.cache:
            return self.cache[key]
        if package in ("hurdlemix", "edi-kernels"):
            measurement = run_job("time_fit" if package == "hurdlemix" else "time_edi_kernels", data=data, model=model)
        elif package == "GPBoost":
            command = [self.gpboost_python, BENCHMARK_DIRECTORY / "gpboost_peer.py", data, json.dumps(model)]
            methods = ["cholesky", "iterative"][: model["formula"].count("|")]  # the second needs crossed factors
            measurement = min((run_command([*command, method]) for method in methods), key=lambda each: each.seconds)
        elif self.rscript is None:
            measurement = Measurement(failure=SKIPPED)
        else:
            command = [self.rscript, BENCHMARK_DIRECTORY / "peer.R", package, data, json.dumps(model)]
            measurement = run_command(
                [*command, os.cpu_count(), *extra], **{"OPENBLAS_NUM_THREADS": "1"} if extra else {}
            )
            if package == "glmmTMB" and not extra and measurement.details.get("seconds", 0) < SMALL_FIT_SECONDS:
                measurement = min(
                    measurement,
                    run_command([*command, 1], OPENBLAS_NUM_THREADS="1"),
                    key=lambda single_fit: single_fit.seconds,
                )
        return self.cache.setdefault(key, measurement)

    def compare_with_peer(self, peer: str, workload: str, rows: int | None = None, **changes: Any) -> list[Any]:
        data, rows = self.prepare_table(workload, rows, "tweedie" if changes.get("family") == "tweedie" else "nb2")
        model = WORKLOADS[workload].get_fit_arguments(**changes)
        return format_cells(rows, self.measure_fit("hurdlemix", data, model), peer, self.measure_fit(peer, data, model))

    def measure_salamanders(self) -> list[Any]:
        data = make_table(self.directory / "salamanders.csv", "salamanders")
        measurement, peer_measurement = (
            self.measure_fit(package, data, SALAMANDERS) for package in ("hurdlemix", "glmmTMB")
        )
        return format_cells(644, measurement, "glmmTMB", peer_measurement)

    def measure_bootstrap(self, coupling: str) -> list[Any]:
        data = make_table(self.directory / "salamanders.csv", "salamanders")
        refits = max(int(1000 * self.scale), 50)
        arguments = {"method": "bootstrap", "n": refits, "seed": self.seed}
        measurement = run_job(
            "time_method", data=data, model=SALAMANDERS | {"coupling": coupling}, name="confint", arguments=arguments
        )
        single_fit = self.measure_fit("glmmTMB", data, SALAMANDERS)
        scaled_peer = replace(single_fit, seconds=30 * single_fit.seconds * refits / 1000)
        return format_cells(
            f"644, {refits:,} refits", measurement, f"{30 * refits / 1000:g} fits by glmmTMB", scaled_peer
        )

    def measure_method(self, name: str, **arguments: Any) -> list[Any]:
        data, rows = self.prepare_table("intercepts")
        model = WORKLOADS["intercepts"].get_fit_arguments()
        measurement = run_job("time_method", data=data, model=model, name=name, arguments=arguments, runs=3)
        return format_cells(rows, measurement, "our fit", self.measure_fit("hurdlemix", data, model))

    def measure_family(self, family: str) -> list[Any]:
        counts, rows = self.prepare_table("intercepts", FAMILY_ROWS)
        needs_separate_table = family in ("binomial", "betabinomial", "gamma", "lognormal", "beta")
        data = self.prepare_table("intercepts", FAMILY_ROWS, family)[0] if needs_separate_table else counts
        model, trials = (
            WORKLOADS["intercepts"].get_fit_arguments,
            {"trials": "trials"} if family.endswith("binomial") else {},
        )
        measurement = self.measure_fit("hurdlemix", data, model(family=family, **trials))
        nb2 = self.measure_fit("hurdlemix", counts, model())
        return format_cells(rows, measurement, "our nb2", replace(nb2, details={}))

    def compare_with_gamma(self, family: str, workload: str = "intercepts", **changes: Any) -> list[Any]:
        model = WORKLOADS[workload].get_fit_arguments
        (data, rows), (amounts, _) = (self.prepare_table(workload, FAMILY_ROWS, name) for name in (family, "gamma"))
        measurement = self.measure_fit("hurdlemix", data, model(family=family, **changes))
        gamma = self.measure_fit("hurdlemix", amounts, model(family="gamma"))
        return format_cells(rows, measurement, "our gamma", replace(gamma, details={}))

    def measure_many(self) -> list[Any]:
        count = max(int(2000 * self.scale), LOOPED_OUTCOMES)
        shape = {"rows": 2000, "groups": 40, "seed": self.seed}
        measurement = run_job(
            "time_fit_many",
            data=make_table(self.directory / "many.pickle", "outcomes", count=count, **shape),
            model=OUTCOMES,
        )
        first = make_table(self.directory / "few.csv", "outcomes", count=LOOPED_OUTCOMES, **shape)
        loop = self.measure_fit("glmmTMB", first, OUTCOMES, LOOPED_OUTCOMES)
        scaled_loop = replace(loop, seconds=loop.seconds * count / LOOPED_OUTCOMES)
        return format_cells(
            f"2,000 x {count:,} outcomes", measurement, f"loop (timed on {LOOPED_OUTCOMES}) of glmmTMB", scaled_loop
        )

    def prepare_genes(self) -> tuple[Path, str]:
        count = max(int(1000 * self.scale), LOOPED_OUTCOMES)
        path = make_table(self.directory / "genes.csv", "genes", count=count, rows=10_000, seed=self.seed)
        return path, f"10,000 x {count:,} genes"

    def measure_genes(self, zeros: str) -> list[Any]:
        data, size = self.prepare_genes()
        measurement = run_job("time_fit_many", data=data, model=GENES | {"zeros": zeros})
        if "NEBULA" not in self.cache:
            command = [self.rscript, BENCHMARK_DIRECTORY / "nebula_peer.R", data, os.cpu_count()]
            self.cache["NEBULA"] = (
                run_command(command, OPENBLAS_NUM_THREADS="1") if self.rscript else Measurement(failure=SKIPPED)
            )
        return format_cells(size, measurement, "NEBULA, plain", self.cache["NEBULA"])

    def measure_reading(self) -> list[Any]:
        data, size = self.prepare_genes()
        measurement, peer = (run_job("time_reading", data=data, package=name) for name in ("hurdlemix", "pandas"))
        return format_cells(size, measurement, "pandas.read_csv", peer)


def format_cells(size: int | str, measurement: Measurement, peer: str, peer_measurement: Measurement) -> list[Any]:
    """Return the cells from the size to the ratio; the log-likelihood cell is the largest difference."""
    logliks, peer_logliks = (
        side.details.get("logliks") or [side.details.get("loglik")] for side in (measurement, peer_measurement)
    )
    differences = [a - b for a, b in zip(logliks, peer_logliks, strict=False) if a is not None and b is not None]
    return [
        size if isinstance(size, str) else f"{size:,}",
        f"{measurement}{'' if measurement.details.get('converged', True) else ' (not converged)'}",
        "" if measurement.failure else format_duration(measurement.details["first"]),
        f"{peer} {peer_measurement.details.get('version', '')}".strip(),
        peer_measurement,
        f"{max(differences, key=abs):+.2f}" if differences else "",
        format_ratio(peer_measurement, measurement),
    ]


def make_comparison(
    peer: str, workload: str, rows: int | None = None, **changes: Any
) -> Callable[[BenchmarkRunner], list[Any]]:
    return partial(BenchmarkRunner.compare_with_peer, peer=peer, workload=workload, rows=rows, **changes)


ROWS: dict[str, tuple[Callable[[BenchmarkRunner], list[Any]], float]] = {  # name: (measurement, target ratio)
    "fixed": (make_comparison("pscl", "fixed"), 25),
    "fixed_edi": (make_comparison("edi-kernels", "fixed"), 2),
    "intercepts": (make_comparison("glmmTMB", "intercepts"), 100),
    "intercepts_gpboost": (make_comparison("GPBoost", "intercepts"), 5),
    "correlated": (make_comparison("GLMMadaptive", "correlated"), 200),
    "slopes": (make_comparison("glmmTMB", "slopes"), 30),
    "correlated_slopes": (make_comparison("GLMMadaptive", "correlated_slopes"), 100),
    "nested": (make_comparison("glmmTMB", "nested"), 20),
    "crossed": (make_comparison("glmmTMB", "crossed"), 10),
    "crossed_gpboost": (make_comparison("GPBoost", "crossed"), 6),
    "crossed_laplace": (make_comparison("glmmTMB", "crossed", integration="laplace"), 25),
    **{
        name: (make_comparison("glmmTMB", "intercepts", FAMILY_ROWS, family=name), 20)
        for name in ("poisson", "nb1", "genpois")
    },
    "compois": (make_comparison("glmmTMB", "intercepts", 2_000, family="compois"), 20),
    "plain": (make_comparison("glmmTMB", "intercepts", FAMILY_ROWS, zeros="plain"), 20),
    "inflated": (make_comparison("glmmTMB", "intercepts", FAMILY_ROWS, zeros="inflated"), 60),
    **{
        name: (partial(BenchmarkRunner.measure_family, family=name), 0.33)
        for name in ("geometric", "binomial", "betabinomial", "gamma", "lognormal", "beta")
    },
    "tweedie": (make_comparison("glmmTMB", "intercepts", FAMILY_ROWS, family="tweedie", zeros="plain"), 30),
    **{name: (partial(BenchmarkRunner.compare_with_gamma, family=name), 0.33) for name in ("gengamma", "zoib")},
    # The Poisson link needs a two-dimensional integral under any coupling, as a correlated hurdle does.
    "poisson_link": (
        partial(BenchmarkRunner.compare_with_gamma, family="gamma", workload="correlated", link="poisson"),
        0.33,
    ),
    "salamanders": (BenchmarkRunner.measure_salamanders, 30),
    "bootstrap": (partial(BenchmarkRunner.measure_bootstrap, coupling="independent"), 1),
    "bootstrap_correlated": (partial(BenchmarkRunner.measure_bootstrap, coupling="correlated"), 1),
    "predict": (partial(BenchmarkRunner.measure_method, name="predict", scope="population"), 0.5),
    "effect_of_factor": (partial(BenchmarkRunner.measure_method, name="marginal_effects", variable="arm"), 0.5),
    "effect_of_slope": (partial(BenchmarkRunner.measure_method, name="marginal_effects", variable="x1"), 0.5),
    "fit_many": (BenchmarkRunner.measure_many, 100),
    "genes_plain": (partial(BenchmarkRunner.measure_genes, zeros="plain"), 3),
    "genes": (partial(BenchmarkRunner.measure_genes, zeros="hurdle"), 0.5),
    "read_genes": (BenchmarkRunner.measure_reading, 0.5),
}


def main() -> None:
    parser = make_parser(__doc__, ROWS)
    parser.add_argument("--rscript", default="Rscript", help="the Rscript to run the R packages with")
    parser.add_argument("--gpboost-python", default=sys.executable, help="a Python that has GPBoost and pandas")
    arguments = parser.parse_args()
    describe_machine(arguments.seed)
    columns = ["hurdlemix", "first run", "peer", "peer's time", "log-likelihood, ours - peer's", "ratio", "target"]
    print_header("benchmark", "rows", *columns)
    with tempfile.TemporaryDirectory() as directory:
        runner = BenchmarkRunner(
            Path(directory), arguments.seed, arguments.scale, shutil.which(arguments.rscript), arguments.gpboost_python
        )
        for name in arguments.names:
            measure_row, target = ROWS[name]
            print_row(name, *measure_row(runner), f"{target}x")


if __name__ == "__main__":
    main()
