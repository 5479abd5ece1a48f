"""Damped Anderson acceleration of the fixed-point iteration on sites (Walker and Ni 2011)."""

from collections.abc import Sequence

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.likelihood.gaussian.sites import Site

_HISTORY_LENGTH = 4
_DAMPING_FACTOR, _MIN_STEP_FRACTION = 0.7, 0.05


class AndersonMixer:
    """Combines the latest iterates with the weights that minimise their combined residual."""

    def __init__(self) -> None:
        self._history: list[tuple[Sequence[Site], Sequence[Site], Floats]] = []
        self._step_fraction = 1.0

    def add_iterate(self, sites: Sequence[Site], updated_sites: Sequence[Site], residuals: Floats) -> None:
        self._history = [*self._history, (sites, updated_sites, residuals)][-_HISTORY_LENGTH:]

    def increase_damping(self) -> bool:
        """Keep only the latest iterate and shorten the step. Return whether it is still of a useful length."""
        self._history = self._history[-1:]
        self._step_fraction = max(self._step_fraction * _DAMPING_FACTOR, _MIN_STEP_FRACTION)
        return self._step_fraction > _MIN_STEP_FRACTION

    def propose_sites(self) -> Sequence[Site]:
        sites, updated_sites, residuals = zip(*self._history, strict=True)
        if len(sites) == 1 and self._step_fraction == 1:
            return updated_sites[0]
        differences = np.array(residuals[:-1]).reshape(-1, len(residuals[-1])) - residuals[-1]
        earlier = np.linalg.lstsq(differences @ differences.T, -differences @ residuals[-1], rcond=1e-10)[0]
        weights = np.outer([1 - self._step_fraction, self._step_fraction], np.append(earlier, 1 - earlier.sum()))
        return [
            Site.combine_linearly(weights.ravel().tolist(), each) for each in zip(*sites, *updated_sites, strict=True)
        ]
