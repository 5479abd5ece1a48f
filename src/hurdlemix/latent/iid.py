"""Independent effects for each level of a grouping factor."""

from dataclasses import dataclass

import numpy as np

from hurdlemix.arrays import Ints


@dataclass(frozen=True)
class IidTerm:
    """A grouping factor with a standard normal vector for each level, for the quadrature and Laplace integrators."""

    name: str
    codes: Ints  # (row_count,) the level of each row
    level_count: int
    latent_indices: Ints  # (latent_count,) the columns of the factor's loadings that this submodel uses
    first_effect_index: int = 0  # in the vector of outer effects; unused for the inner factor

    @property
    def latent_count(self) -> int:
        return len(self.latent_indices)

    @property
    def effect_slice(self) -> slice:
        return slice(self.first_effect_index, self.first_effect_index + self.latent_count * self.level_count)

    @property
    def effect_indices(self) -> Ints:
        """The indices of `effect_slice`, as (latent_count, level_count)."""
        return np.arange(self.effect_slice.start, self.effect_slice.stop).reshape(-1, self.level_count)

    def get_row_index_by_level(self) -> Ints:
        """Return the index of one row of each level, shape (level_count,)."""
        row_indices = np.zeros(self.level_count, dtype=np.intp)
        row_indices[self.codes] = np.arange(len(self.codes))
        return row_indices

    def build_design(self, row_indices: Ints | slice) -> Ints:
        """Return the indices, among the outer effects, that each row uses: (latent_count, row_count)."""
        return self.effect_indices.take(self.codes[row_indices], axis=1)

    def list_coupled_effects(self) -> tuple[Ints, Ints]:
        """Return the pairs within each level, whose posterior covariance is reported."""
        first, second = np.triu_indices(self.latent_count, 1)
        return self.effect_indices[first].ravel(), self.effect_indices[second].ravel()
