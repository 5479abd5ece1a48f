"""Local polynomial interpolation between unequally spaced nodes."""

import numpy as np

from hurdlemix.arrays import Floats


def build_lagrange_matrix(nodes: Floats, points: Floats, stencil_size: int) -> Floats:
    """Return the matrix (point_count, node_count) that maps values at increasing `nodes` to values at `points`.

    Each point uses the polynomial through the `stencil_size` nodes around it, or through all if there are fewer.
    """
    size = min(stencil_size, len(nodes))
    starts = np.clip(np.searchsorted(nodes, points) - size // 2, 0, len(nodes) - size)
    stencils, matrix = starts[:, np.newaxis] + np.arange(size), np.zeros((len(points), len(nodes)))
    for index, column in enumerate(stencils.T):
        others = nodes[np.delete(stencils, index, axis=1)].T
        matrix[np.arange(len(points)), column] = np.prod((points - others) / (nodes[column] - others), axis=0)
    return matrix
