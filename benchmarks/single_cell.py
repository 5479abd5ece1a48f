"""`fit_many` on a sparse matrix of 10,000 cells: its memory at 20,000 genes, and its speed on Dask workers."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from harness import describe_machine, format_ratio, make_parser, print_header, print_row, run_command
from workloads import GENES

CELL_COUNT, MEMORY_GENE_COUNT, DASK_GENE_COUNT = 10_000, 20_000, 2_000


def write_counts(path: str, gene_count: int, seed: int) -> dict[str, Any]:
    """Write the counts as AnnData holds them: cells by genes, in CSR format with 32-bit floats."""
    from scipy import sparse
    from simulate import make_gene_sampler

    _, sample_gene = make_gene_sampler(CELL_COUNT, seed)
    genes = [sparse.csr_array(sample_gene().reshape(1, -1), dtype="float32") for _ in range(gene_count)]
    sparse.save_npz(path, sparse.vstack(genes).T.tocsr(), compressed=False)
    return {}


def time_fits(path: str, seed: int, dask_worker_count: int) -> dict[str, Any]:
    from scipy import sparse
    from simulate import make_gene_sampler

    import hurdlemix as hm

    counts, cells, client = sparse.load_npz(path), make_gene_sampler(CELL_COUNT, seed)[0], None
    if dask_worker_count:
        from distributed import Client

        client = Client(n_workers=dask_worker_count, threads_per_worker=1, dashboard_address=None)
    start_time = time.perf_counter()
    fits = hm.fit_many(counts, data=cells, zeros="plain", executor=client, **GENES)
    fits.coefficients()
    seconds = time.perf_counter() - start_time
    if client:
        client.close()
    return {
        "seconds": seconds,
        "converged_count": int(fits.status["converged"].sum()),
        "matrix_megabytes": (counts.data.nbytes + counts.indices.nbytes) / 1e6,
    }


def run_in_child(function_name: str, *arguments: Any) -> Any:
    code = f"import json, single_cell; print(json.dumps(single_cell.{function_name}(*{json.dumps(arguments)})))"
    return run_command([sys.executable, "-c", f"import sys; sys.path[0] = {str(Path(__file__).parent)!r}; {code}"])


def main() -> None:
    arguments = make_parser(__doc__, ["memory", "dask"]).parse_args()
    describe_machine(arguments.seed)
    print_header("benchmark", "genes", "time, peak memory", "details")
    with tempfile.TemporaryDirectory() as directory:
        path = str(Path(directory, "counts.npz"))
        for name in arguments.names:
            gene_count = int((MEMORY_GENE_COUNT if name == "memory" else DASK_GENE_COUNT) * arguments.scale)
            run_in_child("write_counts", path, gene_count, arguments.seed)
            if name == "memory":
                result = run_in_child("time_fits", path, arguments.seed, 0)
                print_row(name, gene_count, result, {key: round(value) for key, value in result.details.items()})
            else:
                one, two = (run_in_child("time_fits", path, arguments.seed, count) for count in (1, 2))
                print_row(name, gene_count, f"one worker: {one}; two: {two}", format_ratio(one, two))


if __name__ == "__main__":
    main()
