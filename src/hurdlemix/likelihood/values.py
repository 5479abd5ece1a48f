"""A point in parameter space, as arrays in the units of the user's columns."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from hurdlemix.arrays import Floats


@dataclass(frozen=True)
class EffectDistribution:
    """The distribution of one grouping factor's random effects.

    Normal effects are `loadings @ u` for a standard normal `u`. With latent classes the support points are the
    columns of `loadings`, with probabilities `masses`.
    """

    loadings: Floats  # (effect_count, latent_count or class_count)
    masses: Floats | None = None  # (class_count,)

    @property
    def covariance(self) -> Floats:
        if self.masses is None:
            return self.loadings @ self.loadings.T
        centered = self.loadings - (self.loadings @ self.masses)[:, np.newaxis]
        return (centered * self.masses) @ centered.T


@dataclass(frozen=True)
class ProcessValues:
    """A structured term or smooth, whose effect in each part is `loadings @ u` for independent unit processes `u`."""

    loadings: Floats  # (part_count, latent_count)
    parameters: Floats  # (latent_count, parameter_count): rho and range, in natural units


@dataclass(frozen=True)
class ParameterValues:
    """Finite coefficients for every column of each part, and each factor's effect distribution."""

    coefficients: Mapping[str, Floats]
    effects: Mapping[str, EffectDistribution]
    structured: Mapping[str, ProcessValues] = field(default_factory=dict)  # smooths included
