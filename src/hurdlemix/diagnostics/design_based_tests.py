"""Score tests for a sample with clusters, strata or sampling weights."""

import numpy as np
from scipy import special

from hurdlemix.arrays import Floats
from hurdlemix.design.types import Design
from hurdlemix.diagnostics.score_tests import (
    MIN_VARIANCE,
    MomentFunction,
    ScoreCovariances,
    ScoreTestContext,
    select_testable,
)
from hurdlemix.inference import Fitted
from hurdlemix.inference.sandwich.clusters import Clusters


class DesignBasedTestContext(ScoreTestContext):
    """Takes each test's variance from the variation between clusters, or from the model where that is larger."""

    def __init__(self, fit: Fitted, design: Design, rng: np.random.Generator) -> None:
        super().__init__(fit, design, rng)
        self._clusters = Clusters(design)

    def compute_indicator_z(self, moment: MomentFunction) -> float:
        """A rare event adds as much to the clusters' variance as to the squared total, so it needs no other bound."""
        return self.compute_z(moment)

    def _standardize_totals(
        self, row_moments: Floats, covariances: ScoreCovariances, variance: Floats, empirical_variance: Floats
    ) -> Floats:
        """Return components whose sum of squares is the chi-square with the p-value of Hotelling's test."""
        fixed, random = covariances
        slopes = self._schur_inverse @ (fixed - self._solved_cross_block.T @ random)
        slopes_by_key = np.split(slopes, np.cumsum([matrix.shape[1] for matrix in self.columns.values()])[:-1])
        for (key, matrix), key_slopes in zip(self.columns.items(), slopes_by_key, strict=True):
            row_moments = row_moments - (matrix @ key_slopes).T * self._mean_scores[key]
        totals = row_moments.sum(axis=1)
        centered = row_moments - totals[:, np.newaxis] * self.weights / row_moments.shape[1]
        design_variance = self._clusters.center_totals(self._clusters.sum_rows(centered))[1]

        variances, directions = np.linalg.eigh(self._project_totals(totals, covariances, variance)[1])
        variances *= np.mean(np.square(self.weights))  # Kish's design effect
        is_testable = select_testable(totals @ directions, variances)
        if not (count := int(is_testable.sum())):
            return np.zeros(0)
        whitening = (directions / np.sqrt(np.maximum(variances, 0) + MIN_VARIANCE))[:, is_testable]
        design_effects, axes = np.linalg.eigh(whitening.T @ design_variance @ whitening)
        z = totals @ whitening @ axes / np.sqrt(np.maximum(design_effects, 1))
        den_df = max(self._clusters.df - count + 1, 1)
        p_value = special.fdtrc(count, den_df, z @ z * den_df / (count * self._clusters.df))
        return z * np.sqrt(special.chdtri(count, max(p_value, 1e-300)) / max(z @ z, 1e-300))
