"""The expected number of rows with each response value, integrated over the random effects."""

import numpy as np
import pandas as pd

from hurdlemix.arrays import Flags, Floats, Ints
from hurdlemix.design import Design, take_rows
from hurdlemix.diagnostics.fitted_rows import compute_relative_weights
from hurdlemix.distributions import Distribution
from hurdlemix.inference import Scope
from hurdlemix.inference.mixtures import compute_sharpness, generate_mixtures
from hurdlemix.inference.rows import BLOCK_ROW_COUNT, split_row_indices
from hurdlemix.linalg.segments import build_summation_matrix
from hurdlemix.runtime.threads import map_blocks

_MIN_BLOCK_COUNT, _MAX_BLOCK_ROW_COUNT = 8, 1 << 15  # more nodes merge in a longer block
_MIN_NODE_STEP = 1e-5
# Quadrature nodes this close in the count predictor merge at their weighted mean. The relative error of a
# probability is about width^2 / 24 times its second logarithmic derivative: 4e-8 for each unit of that.
_MERGE_WIDTH = 2.0**-10
_MAX_PREDICTOR = 1000.0  # gives an infinite predictor an integer key


def compute_expected_counts(
    design: Design, scope: Scope, max_value: int, cell_codes: Ints, estimable_mask: Flags
) -> Floats:
    """Return the expected counts of 0, ..., `max_value` and of all larger values: (cell_count, max_value + 2).

    Rows outside `estimable_mask` contribute only to the zeros.
    """
    distribution, cell_count = design.spec.distribution, int(cell_codes.max()) + 1
    row_weights = compute_relative_weights(design)

    def sum_block(row_indices: Ints) -> Floats:
        rows = take_rows(design.rows, row_indices)
        predictors, cells = scope(rows), cell_codes[row_indices]
        weights = row_weights[row_indices]
        sharpness = (
            compute_sharpness(distribution, predictors, max_value) if max_value else np.zeros(rows.row_count, np.intp)
        )
        occurrence, nodes = np.empty(rows.row_count), []
        for mixture in generate_mixtures(distribution, predictors, sharpness, _MIN_NODE_STEP):
            occurrence[mixture.rows] = mixture.occurrence
            masses = mixture.positive_masses * (mixture.occurrence * weights[mixture.rows])
            node_mask = (masses > 0) & estimable_mask[row_indices[mixture.rows]]
            node_rows = np.broadcast_to(np.arange(rows.row_count)[mixture.rows], masses.shape)
            nodes.append((node_rows[node_mask], mixture.c[node_mask], masses[node_mask]))
        counts = np.zeros((cell_count, max_value + 2))
        counts[:, 0] = np.bincount(cells, weights * (1 - occurrence), cell_count)
        if max_value:
            covariates = {"cell": cells, **predictors.get_auxiliary_values()}
            covariates |= {} if rows.trials is None else {"trials": rows.trials}
            node_arrays = map(np.concatenate, zip(*nodes, strict=True))
            counts[:, 1:-1] = _sum_positive_pmf(distribution, covariates, cell_count, max_value, *node_arrays)
        positive_counts = np.bincount(cells, np.where(estimable_mask[row_indices], weights * occurrence, 0), cell_count)
        counts[:, -1] = np.maximum(positive_counts - counts[:, 1:-1].sum(axis=1), 0)
        return counts

    block_size = int(np.clip(design.rows.row_count // _MIN_BLOCK_COUNT, BLOCK_ROW_COUNT, _MAX_BLOCK_ROW_COUNT))
    return np.sum(map_blocks(sum_block, split_row_indices(design.rows.row_count, block_size)), axis=0)


def _sum_positive_pmf(
    distribution: Distribution,
    covariates: dict[str, np.ndarray],
    cell_count: int,
    max_value: int,
    *nodes: np.ndarray,
) -> Floats:
    """Return each cell's sum of mass x P(Y = y | Y > 0) for y = 1, ..., `max_value`: (cell_count, max_value).

    Args:
        distribution: The response distribution.
        covariates: Each row's `cell`, auxiliary predictors and `trials`; only rows equal in all have nodes merged.
        cell_count: The number of cells.
        max_value: The largest y.
        *nodes: Each node's row index, count predictor and mass: three arrays (node_count,).
    """
    node_rows, c, masses = nodes
    steps = np.rint(c.clip(-_MAX_PREDICTOR, _MAX_PREDICTOR) / _MERGE_WIDTH).astype(np.int64)
    patterns = pd.DataFrame(covariates).groupby(list(covariates), sort=False, dropna=False).ngroup().to_numpy()
    codes, keys = pd.factorize(steps * len(patterns) + patterns[node_rows])
    merged_masses, merged_rows = np.bincount(codes, masses), np.empty(len(keys), dtype=np.intp)
    merged_rows[codes] = node_rows
    eta = {name: values[merged_rows] for name, values in covariates.items()}
    eta["c"] = np.bincount(codes, masses * c) / merged_masses
    summation, trials = build_summation_matrix(eta.pop("cell"), cell_count), eta.pop("trials", None)
    pmfs = (np.exp(distribution.positive_logpmf(np.array(y), eta, trials)) for y in range(1, max_value + 1))
    return np.column_stack([summation @ (merged_masses * pmf) for pmf in pmfs])
