"""The joint posterior of a fit's latent effects, in a form that can be saved without the rows."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

from scipy import sparse

from hurdlemix.arrays import Floats


@dataclass(frozen=True, eq=False)
class LatentState:
    """The Gaussian approximation given theta, of unit-variance latents: bars and structured terms, then smooths.

    Attributes:
        components: The term, latent index and size of each slice of the latent vector.
        mean: (size,)
        sensitivity: (size, len(theta)) the derivative of `mean`.
        data_precision: (size, size) the lower triangle of what the rows add to the prior precision, without the block
            between two smooths' coefficients.
        smooth_covariance: The posterior covariance of all smooths' coefficients, which are the last latents.
    """

    components: tuple[tuple[str, int, int], ...]
    mean: Floats
    sensitivity: Floats
    data_precision: sparse.coo_array
    smooth_covariance: Floats

    @cached_property
    def slices(self) -> dict[tuple[str, int], slice]:
        """By term and latent index."""
        bounds = pairwise(accumulate((size for _, _, size in self.components), initial=0))
        return {(name, index): slice(*pair) for (name, index, _), pair in zip(self.components, bounds, strict=True)}

    @property
    def smooth_start(self) -> int:
        return len(self.mean) - len(self.smooth_covariance)
