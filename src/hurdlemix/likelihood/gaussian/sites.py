"""Gaussian sites, and the approximation of the posterior that they give."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.likelihood.gaussian.posterior import GaussianPosterior, PosteriorMeans
from hurdlemix.likelihood.gaussian.prior import PredictorPrior
from hurdlemix.likelihood.gaussian.row_terms import RowTerm
from hurdlemix.linalg.stacked import multiply_vectors


@dataclass(frozen=True)
class Site:
    """Approximates one term's log-likelihood at unit weight, as `shift' eta - eta' precision eta / 2` by row."""

    precision: Floats  # (d, d, row_count)
    shift: Floats  # (d, row_count)

    @classmethod
    def from_score(cls, precision: Floats, score: Floats, center: Floats) -> "Site":
        """Return the site whose gradient at `center` is `score`."""
        return cls(precision, score + multiply_vectors(precision, center))

    def compute_score(self, center: Floats) -> Floats:
        return self.shift - multiply_vectors(self.precision, center)

    @classmethod
    def combine_linearly(cls, weights: Sequence[float], sites: Sequence["Site"]) -> "Site":
        terms = [(weight, site) for weight, site in zip(weights, sites, strict=True) if weight]
        precisions, shifts = zip(
            *((weight * site.precision, weight * site.shift) for weight, site in terms), strict=True
        )
        return cls(sum(precisions[1:], precisions[0]), sum(shifts[1:], shifts[0]))

    def make_concave(self, center: Floats) -> "Site":
        """Return the site with a diagonally dominant precision and the same gradient at `center`."""
        precision = self.precision.copy()
        for index, row in enumerate(np.abs(precision)):
            precision[index, index] = np.maximum(row[index], row.sum(axis=0) - row[index])
        return Site.from_score(precision, self.compute_score(center), center)


@dataclass(frozen=True)
class Approximation:
    """The Gaussian posterior given `sites`."""

    sites: Sequence[Site]
    posterior: GaussianPosterior
    linear_term: Floats  # (k, 1, n) the sites' gradient at the prior mean
    means: PosteriorMeans
    mean: Floats  # (k, n) of the latent predictors

    @property
    def log_prior_ratio(self) -> float:
        """The log prior density over the log posterior density, both at the posterior mean."""
        return -float(np.vdot(self.means.scores, self.means.predictors) + self.posterior.log_determinant) / 2


def condition_on_sites(prior: PredictorPrior, terms: Sequence[RowTerm], sites: Sequence[Site]) -> Approximation:
    """Return the approximation; `GaussianPosterior` raises if it is improper."""
    precision, shift = np.zeros((len(prior.mean), *prior.mean.shape)), np.zeros(prior.mean.shape)
    for term, site in zip(terms, sites, strict=True):
        for term_index, index in enumerate(term.key_indices):
            shift[index, term.rows] += term.apply_weights(site.shift[term_index])
            for other_term_index, other_index in enumerate(term.key_indices):
                precision[index, other_index, term.rows] += term.apply_weights(
                    site.precision[term_index, other_term_index]
                )
    posterior = GaussianPosterior(prior, precision)
    linear_term = (shift - multiply_vectors(precision, prior.mean))[:, np.newaxis]
    means = posterior.solve_means(linear_term)
    return Approximation(sites, posterior, linear_term, means, prior.mean + means.predictors[:, 0])
