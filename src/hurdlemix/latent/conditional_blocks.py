"""A joint density as a product of blocks, each normal given its parent nodes (a block Vecchia approximation).

With L L' the correlation matrix of a block's parents and members, and U the members' rows of inverse(L), the block
adds U' U to the precision. One block without parents is the exact density.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from hurdlemix.arrays import Floats, Ints
from hurdlemix.latent.matern_correlation import compute_log_distances
from hurdlemix.latent.process import ProcessPrior
from hurdlemix.linalg.sparse import index_triangle, invert_cholesky
from hurdlemix.runtime.caching import cached_property

# Maps log distances to correlations and their derivatives in the one parameter.
Correlation = Callable[[Floats], tuple[Floats, Floats]]


class Block(NamedTuple):
    """Its parents must be members of blocks of a lower `stage`."""

    stage: int
    parents: Ints
    members: Ints


@dataclass(frozen=True)
class _Batch:
    """Blocks of one stage and one shape."""

    nodes: Ints  # (block_count, size), the parents first
    parent_count: int
    log_distances: Floats  # (block_count, triangle_size)
    triangle: Ints  # see `index_triangle`
    square: Ints


class BlockDensity:
    """The density of nodes at `points` (node_count, 2)."""

    def __init__(self, points: Floats, blocks: Sequence[Block]) -> None:
        by_shape = defaultdict(list)
        for block in blocks:
            by_shape[block.stage, len(block.parents), len(block.members)].append(
                np.append(block.parents, block.members)
            )
        triangles = {size: index_triangle(size) for size in {shape[1] + shape[2] for shape in by_shape}}
        self._batches = []
        for (_, parent_count, member_count), node_lists in sorted(by_shape.items()):
            nodes, (triangle, square) = np.array(node_lists), triangles[parent_count + member_count]
            log_distances = compute_log_distances(points[nodes][:, :, np.newaxis], points[nodes][:, np.newaxis])
            selected = log_distances.reshape(len(nodes), -1).take(triangle, axis=1)
            self._batches.append(_Batch(nodes, parent_count, selected, triangle, square))

    @cached_property
    def precision_pattern(self) -> tuple[Ints, Ints]:
        pairs = [each.nodes[:, np.divmod(each.triangle, len(each.square))] for each in self._batches]
        rows, columns = (np.concatenate([pair[:, side].ravel() for pair in pairs], dtype=np.int32) for side in (0, 1))
        return rows, columns

    def build_prior(self, correlate: Correlation) -> ProcessPrior:
        """Raises `numpy.linalg.LinAlgError` if a block's correlation matrix is not positive definite."""
        bounds = np.cumsum([0, *(batch.log_distances.size for batch in self._batches)])
        precision, derivative = np.empty((2, bounds[-1]))
        log_determinant, slope, factors = 0.0, 0.0, []
        for batch, (start, stop) in zip(self._batches, pairwise(bounds), strict=True):
            matrices, changes = (values.take(batch.square, axis=1) for values in correlate(batch.log_distances))
            if (inverse := invert_cholesky(matrices)) is None:
                raise np.linalg.LinAlgError("a correlation matrix is not positive definite")
            members, shape = slice(batch.parent_count, None), (len(inverse), -1)
            factors.append(factor := inverse[:, members].copy())
            whitened = factor @ changes @ inverse.mT
            log_determinant += 2 * np.log(factor[:, :, members].diagonal(axis1=1, axis2=2)).sum()
            slope -= whitened[:, :, members].trace(axis1=1, axis2=2).sum()
            whitened[:, :, members] /= 2
            half = factor.mT @ (whitened @ inverse)
            precision[start:stop] = (factor.mT @ factor).reshape(shape).take(batch.triangle, axis=1).ravel()
            derivative[start:stop] = -(half + half.mT).reshape(shape).take(batch.triangle, axis=1).ravel()
        solver = _CovarianceMultiplier(self._batches, factors)
        return ProcessPrior(
            precision, derivative[np.newaxis], log_determinant, np.array([slope]), solver.multiply_vectors
        )


@dataclass
class _CovarianceMultiplier:
    """Solves `U' U x = v` by substitution, where U stacks the blocks' `factors`."""

    batches: list[_Batch]
    factors: list[Floats]

    @cached_property
    def _stages(self) -> list[tuple[Ints, Ints, Floats, Floats]]:
        stages = []
        for batch, factor in zip(self.batches, self.factors, strict=True):
            count = batch.parent_count
            inverse = np.array([lapack.dtrtri(block, lower=True)[0] for block in factor[:, :, count:]])
            stages.append((batch.nodes[:, :count], batch.nodes[:, count:], factor[:, :, :count], inverse))
        return stages

    def multiply_vectors(self, vectors: Floats) -> Floats:
        result = np.array(vectors, dtype=float)
        for parents, members, coupling, inverse in reversed(self._stages):
            result[members] = inverse.mT @ result[members]
            result[parents] -= coupling.mT @ result[members]  # blocks of one stage share no parent
        for parents, members, coupling, inverse in self._stages:
            result[members] = inverse @ (result[members] - coupling @ result[parents])
        return result
