"""The posterior of a submodel's latents, given its parameters."""

from dataclasses import dataclass

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.likelihood.blocks import Block
from hurdlemix.likelihood.integrators.inner.batches import Batch
from hurdlemix.linalg.block_diagonal import BlockDiagonalLayout


@dataclass
class LatentMoments:
    """The marginal posterior moments of one factor's latents. For classes the mean is the class probabilities."""

    mean: Floats  # (level_count, latent_count)
    covariance: Floats  # (level_count, latent_count, latent_count)
    sensitivity: Floats  # (level_count, latent_count, parameter_count): d mean / d linear parameters

    @classmethod
    def allocate_zeros(cls, level_count: int, latent_count: int, parameter_count: int) -> "LatentMoments":
        shape = (level_count, latent_count)
        return cls(np.zeros(shape), np.zeros((*shape, latent_count)), np.zeros((*shape, parameter_count)))

    def store_batch(self, block: Block, batch: Batch, score_factor: Floats) -> None:
        """Set the moments of the batch's levels. The sensitivity is the covariance of the latents with the score."""
        levels, latent_factor = block.level_indices[batch.group_slice], batch.latent_factor.transpose(1, 0, 2)
        self.mean[levels] = batch.mean.T
        self.covariance[levels] = latent_factor @ latent_factor.transpose(0, 2, 1)
        self.sensitivity[levels] = latent_factor @ score_factor.transpose(1, 2, 0)


@dataclass(frozen=True)
class OuterRegression:
    """The regression of one factor's latents on the outer effects, in compressed sparse row form by level."""

    level_bounds: Ints  # (level_count + 1,) offsets into the other two arrays
    outer_indices: Ints  # (element_count,)
    coefficients: Floats  # (element_count, latent_count)


@dataclass(frozen=True)
class JointPosterior:
    """What determines the posterior covariance between any two levels, of the same factor or of two."""

    layout: BlockDiagonalLayout
    outer_covariance: Floats  # (layout.element_count,)
    regressions: tuple[OuterRegression, ...]  # by factor


@dataclass(frozen=True)
class LatentPosterior:
    """The sequences are in the order of the submodel's factors."""

    moments: list[LatentMoments]
    modes: list[Floats]  # the joint mode, (level_count, latent_count); for classes, the most probable one's indicator
    joint: JointPosterior | None = None  # `None` if the groups are independent
