"""The predictive distribution of the number of rows in each bin, from which simulation bands are read.

A long table consists of many independent blocks of groups. Drawing each block from any of a few simulated data sets
gives a new data set, so a few simulations determine the distribution as precisely as many do.
"""

from collections.abc import Callable

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design import Design
from hurdlemix.diagnostics.fitted_rows import compute_relative_weights
from hurdlemix.inference import Fitted
from hurdlemix.inference.rows import list_independent_codes
from hurdlemix.inference.simulation import make_predictor_sampler
from hurdlemix.runtime.threads import map_blocks

_TASK_ELEMENT_COUNT, _MIN_TASK_SIZE = 1_000_000, 5  # simulations x rows, and simulations, of one thread's task
_MAX_TASK_COUNT = 8  # each task tabulates every level's posterior distribution function again
_BLOCK_COUNT = 64
_MAX_RECOMBINED_BIN_COUNT = 2000
_MIN_SIMULATION_COUNT = 10
_RECOMBINATIONS_PER_SIMULATION = 10


def simulate_bin_counts(
    fit: Fitted,
    design: Design,
    scope: str,
    simulation_count: int,
    rng: np.random.Generator,
    sample_bins: Callable[[np.random.Generator, dict[str, Floats]], Ints],
    cell_codes: Ints,
    bin_count: int,
    expected: Floats | None = None,
) -> Ints:
    """Return replicates of the number of rows by cell and bin: (replicate_count, cell_count, bin_count).

    Each row counts as its relative sampling weight.

    Args:
        fit: The fit.
        design: Its design, with frequency weights expanded.
        scope: As in `simulate`.
        simulation_count: The replicates are at least as precise as this many simulated data sets.
        rng: The source of randomness.
        sample_bins: Draws bin indices given the predictors, (draw_count, row_count); `bin_count` excludes a row.
        cell_codes: (row_count,) each row's cell.
        bin_count: The number of bins.
        expected: (cell_count, bin_count) exact expected counts, which allow recombination of blocks.
    """
    cell_count, task_size = int(cell_codes.max()) + 1, max(_TASK_ELEMENT_COUNT // design.rows.row_count, 1)
    weights = None if design.pseudo_weights is None else compute_relative_weights(design)
    expected = expected if weights is None else None  # recombination rounds to whole counts
    block_codes, draw_count = np.zeros_like(cell_codes), simulation_count
    if expected is not None and expected.size <= _MAX_RECOMBINED_BIN_COUNT and 2 * task_size < simulation_count:
        block_codes = _assign_independent_blocks(design)
        required = _count_required_simulations(block_codes, cell_codes, expected, simulation_count, scope)
        draw_count = min(max(required, 2 * task_size), simulation_count)
    shape = (int(block_codes.max()) + 1, cell_count, bin_count + 1)
    offsets = (block_codes * cell_count + cell_codes) * shape[2]
    sample_predictors = make_predictor_sampler(fit, design.rows, scope)

    def count_task(task: tuple[int, np.random.Generator]) -> list[Ints]:
        start, task_rng = task
        return [
            np.bincount(offsets + bins, weights, np.prod(shape)).reshape(shape)
            for eta in sample_predictors(task_rng, min(task_size, draw_count - start))
            for bins in sample_bins(task_rng, eta)
        ]

    task_size = max(task_size, _MIN_TASK_SIZE, draw_count // _MAX_TASK_COUNT)
    starts = range(0, draw_count, task_size)
    counts = np.concatenate(map_blocks(count_task, list(zip(starts, rng.spawn(len(starts)), strict=True))))[..., :-1]
    if expected is None or draw_count == simulation_count:
        return counts.sum(axis=1)
    # The factor removes the bias of a variance about the sample mean.
    deviations = (counts - counts.mean(axis=0)) * np.sqrt(draw_count / (draw_count - 1))
    choices = rng.integers(draw_count, size=(shape[0], _RECOMBINATIONS_PER_SIMULATION * simulation_count))
    replicates = expected + sum(deviations[indices, block] for block, indices in enumerate(choices))
    return np.rint(replicates.clip(0, np.bincount(cell_codes)[:, np.newaxis])).astype(np.intp)


def _assign_independent_blocks(design: Design) -> Ints:
    """Return each row's block, such that rows of different blocks have no random effect in common."""
    from scipy import sparse
    from scipy.sparse.csgraph import connected_components

    if not (code_arrays := list_independent_codes(design.spec, design.rows)):
        return np.arange(design.rows.row_count) % _BLOCK_COUNT
    level_offsets = np.cumsum([0, *(codes.max() + 1 for codes in code_arrays)])
    nodes = np.stack(code_arrays) + level_offsets[:-1, np.newaxis]
    edges = np.tile(nodes[0], len(nodes) - 1), nodes[1:].ravel()
    graph = sparse.coo_array((np.ones(len(edges[0])), edges), shape=(level_offsets[-1],) * 2)
    return connected_components(graph, directed=False)[1][nodes[0]].astype(np.intp) % _BLOCK_COUNT


def _count_required_simulations(
    block_codes: Ints, cell_codes: Ints, expected: Floats, simulation_count: int, scope: str
) -> int:
    """Return how many simulations give every cell `simulation_count` degrees of freedom, and every bin as many rows."""
    sizes = np.bincount(cell_codes * _BLOCK_COUNT + block_codes, minlength=len(expected) * _BLOCK_COUNT)
    # Satterthwaite's effective number of blocks, whose variance grows with their size. With new effects it grows as
    # the square; a posterior's variance shrinks as its rows increase, which cancels one power.
    variances = sizes.reshape(len(expected), -1).astype(float) ** (2 if scope == "population" else 1)
    effective_block_count = np.min(variances.sum(axis=1) ** 2 / np.sum(variances**2, axis=1))
    information = max(min(effective_block_count, expected[expected > 0].min()), 1)
    return max(int(np.ceil(1 + simulation_count / information)), _MIN_SIMULATION_COUNT)
