"""Sums over clusters, and the design-based covariance of a total."""

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.design.types import Design


class Clusters:
    """The clusters that have a fitted row, as sampled with replacement within strata.

    Attributes:
        multiplicities: (cluster_count,) how many identical clusters each stands for; above 1 only where the rows are
            the clusters and have frequency weights.
        min_leverages: (cluster_count,) 1 / n for a stratum of n clusters, and 0 for a stratum of one.
        df: The number of clusters less the number of strata that have several.
    """

    def __init__(self, design: Design) -> None:
        assert design.sampling is not None
        self.codes, self._strata = design.sampling.cluster_codes, design.sampling.stratum_codes
        self._empty_counts, self.count = design.sampling.empty_counts, len(self._strata)
        self._frequencies = design.weights if self.codes is None else None
        self.multiplicities: Floats = np.ones(self.count) if self._frequencies is None else self._frequencies
        fitted_counts = np.bincount(self._strata, self.multiplicities, len(self._empty_counts))
        sizes = fitted_counts + self._empty_counts
        self._inverse_sizes = np.where(sizes > 1, 1 / sizes, 0)
        self.min_leverages: Floats = self._inverse_sizes[self._strata]
        self.df = max(float(fitted_counts.sum() - np.count_nonzero(fitted_counts > 1)), 1.0)

    def sum_rows(self, values: Floats) -> Floats:
        """Sum `values` (k, row_count), which include any frequency weights, to one cluster each: (k, cluster_count)."""
        if self.codes is None:
            return values if self._frequencies is None else values / self._frequencies
        return np.array([np.bincount(self.codes, row, self.count) for row in values], float).reshape(-1, self.count)

    def center_totals(self, totals: Floats) -> tuple[Floats, Floats]:
        """Centre `totals` (k, cluster_count) in each stratum; one with a single cluster keeps the grand mean of 0.

        Returns:
            The residuals, and their covariance sum_h n_h / (n_h - 1) sum_g r_g r_g' (Binder 1983), shape (k, k).
        """
        sums = [np.bincount(self._strata, row * self.multiplicities, len(self._empty_counts)) for row in totals]
        means = np.reshape(sums, (len(totals), len(self._empty_counts))) * self._inverse_sizes
        residuals = totals - (means if means.shape[1] == 1 else means.take(self._strata, axis=1))
        factor = residuals * np.sqrt(self.multiplicities / (1 - self.min_leverages))
        return residuals, factor @ factor.T + (means * self._empty_counts / (1 - self._inverse_sizes)) @ means.T
