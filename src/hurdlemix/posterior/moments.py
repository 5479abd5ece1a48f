"""The posterior moments of each level's random effects, at the estimate."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design.types import Design
from hurdlemix.errors import DataError
from hurdlemix.estimation.objective import build_objective
from hurdlemix.estimation.result import Estimate
from hurdlemix.latent import IidTerm
from hurdlemix.likelihood.gaussian.state import LatentState
from hurdlemix.likelihood.integrators.posterior import JointPosterior
from hurdlemix.linalg.block_diagonal import BlockDiagonalLayout
from hurdlemix.runtime.threads import serial_blas

_RANK_TOLERANCE = 1e-13  # an eigenvalue of a matrix that is scaled to a diagonal of at most 1


@dataclass(frozen=True)
class Regression:
    """The regression of each level's effects on the outer latents, in compressed sparse rows."""

    level_offsets: Ints
    latent_indices: Ints
    coefficients: Floats  # (entry_count, effect_count)

    def build_matrix(self, first_row: int, block_size: int, shape: tuple[int, int]) -> Any:
        """Return the sparse matrix whose row `first_row + level * block_size + effect` holds that regression."""
        from scipy import sparse

        levels = np.arange(len(self.level_offsets) - 1).repeat(np.diff(self.level_offsets))
        rows = first_row + levels[:, np.newaxis] * block_size + np.arange(self.coefficients.shape[1])
        columns = self.latent_indices.repeat(self.coefficients.shape[1])
        return sparse.csr_array((self.coefficients.ravel(), (rows.ravel(), columns)), shape=shape)


@dataclass(frozen=True)
class Dependence:
    """The posterior covariance of one submodel's outer latents, and each factor's regression on them."""

    layout: BlockDiagonalLayout
    covariance: Floats
    regressions: Mapping[str, Regression]

    def compute_cross_covariance(
        self, first: Regression, second: Regression, first_codes: Ints, second_codes: Ints
    ) -> Floats:
        first_counts = np.diff(first.level_offsets)[first_codes]
        second_counts = np.diff(second.level_offsets)[second_codes]
        pair_counts = first_counts * second_counts * ((first_codes >= 0) & (second_codes >= 0))
        row = np.arange(len(pair_counts)).repeat(pair_counts)
        a, b = np.divmod(np.arange(len(row)) - (np.cumsum(pair_counts) - pair_counts)[row], second_counts[row])
        a, b = a + first.level_offsets[first_codes][row], b + second.level_offsets[second_codes][row]
        i, j = first.latent_indices[a], second.latent_indices[b]
        is_linked = self.layout.block_indices[i] == self.layout.block_indices[j]
        latent_covariance = self.covariance[self.layout.get_flat_indices(i, j) * is_linked] * is_linked
        sums = [
            [np.bincount(row, latent_covariance * left * right, len(pair_counts)) for right in second.coefficients[b].T]
            for left in first.coefficients[a].T
        ]
        return np.array(sums).transpose(2, 0, 1)


@dataclass(frozen=True)
class Posterior:
    """Each mapping is by factor, with levels on the first axis. Covariances take the parameters as known.

    Attributes:
        sensitivity: The derivative of `mean` in `theta`, through which the parameters' own uncertainty passes.
        latent: The joint posterior of all effects, if the model has structured terms or smooths. It then replaces
            `dependences`.
    """

    mean: Mapping[str, Floats]
    mode: Mapping[str, Floats]
    covariance: Mapping[str, Floats]
    sensitivity: Mapping[str, Floats]
    dependences: tuple[Dependence, ...]
    class_probabilities: Floats | None
    class_sensitivity: Floats | None
    latent: LatentState | None = None

    def compute_conditional_covariance(self, name: str) -> Floats:
        """Return each level's covariance given the outer latents: (level_count, effect_count, effect_count)."""
        if not self.dependences:
            return self.covariance[name]
        levels = np.arange(len(self.mean[name]))
        residual = self.covariance[name] - self.compute_cross_covariance(name, name, levels, levels)
        factor = factorize_semidefinite(residual, np.einsum("lee->le", self.covariance[name]))
        return factor @ factor.swapaxes(1, 2)

    def compute_cross_covariance(self, first: str, second: str, first_codes: Ints, second_codes: Ints) -> Floats:
        """Return each row's covariance between its levels' effects in two factors; zero for an unseen level."""
        total = np.zeros((len(first_codes), self.mean[first].shape[1], self.mean[second].shape[1]))
        for dependence in self.dependences:
            if first in dependence.regressions and second in dependence.regressions:
                a, b = dependence.regressions[first], dependence.regressions[second]
                chunk_size = max(int(2**20 // (np.diff(a.level_offsets).max() * np.diff(b.level_offsets).max() + 1)), 1)
                for start in range(0, len(total), chunk_size):
                    rows = slice(start, start + chunk_size)
                    total[rows] += dependence.compute_cross_covariance(a, b, first_codes[rows], second_codes[rows])
        return total


def factorize_semidefinite(matrices: Floats, variances: Floats) -> Floats:
    """Return F with F F' = `matrices` (count, size, size), without negative eigenvalues or those of rounding error.

    `variances` (count, size) bound the diagonals and set each variable's scale, so the rank does not depend on units.
    """
    scales = np.sqrt(np.maximum(variances, 0))[..., np.newaxis]
    divisors = np.where(scales > 0, scales, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(matrices / divisors / divisors.swapaxes(1, 2))
    return scales * eigenvectors * np.sqrt(np.where(eigenvalues > _RANK_TOLERANCE, eigenvalues, 0))[:, np.newaxis]


def compute_posterior(design: Design, estimate: Estimate) -> Posterior:
    if design.spec.has_latent_terms:
        from hurdlemix.posterior.structured import compute_latent_posterior

        with serial_blas, np.errstate(all="ignore"):
            latent, means, covariances, sensitivities = compute_latent_posterior(design, estimate)
        return Posterior(means, means, covariances, sensitivities, (), None, None, latent)
    layout, theta = estimate.layout, estimate.theta
    shapes = {name: (len(factor.levels), len(factor.effects)) for name, factor in design.spec.factors.items()}
    mean, mode = ({name: np.zeros(shape) for name, shape in shapes.items()} for _ in range(2))
    covariance = {name: np.zeros((*shape, shape[1])) for name, shape in shapes.items()}
    sensitivity = {name: np.zeros((*shape, len(theta))) for name, shape in shapes.items()}
    dependences, probabilities, class_sensitivity = [], None, None
    loadings = {name: effects.loadings for name, effects in estimate.values.effects.items()}
    jacobian, parameter_slices = layout.compute_linear_jacobian(theta).T, layout.get_linear_slices()
    with serial_blas, np.errstate(all="ignore"):
        for part in build_objective(design, estimate).submodels if shapes else ():
            arrangement = part.likelihood.submodel
            linear_parameters = part.likelihood.compute_linear_parameters(theta[part.likelihood.parameter_indices])
            latents = part.likelihood.integrator.compute_posterior(linear_parameters, part.order)
            if latents.joint:
                dependences.append(_build_dependence(latents.joint, arrangement.factors, loadings))
            for factor, moments, latent_modes in zip(arrangement.factors, latents.moments, latents.modes, strict=True):
                name, indices = factor.name, arrangement.parameter_indices
                factor_loadings = loadings[name][:, factor.latent_indices]
                latent_jacobian = moments.sensitivity.reshape(-1, len(indices)) @ jacobian[indices]
                latent_jacobian = latent_jacobian.reshape(*moments.mean.shape, -1)
                mean[name] += moments.mean @ factor_loadings.T
                mode[name] += latent_modes @ factor_loadings.T
                covariance[name] += np.einsum(
                    "ea,gab,fb->gef", factor_loadings, moments.covariance, factor_loadings, optimize=True
                )
                # An effect is loadings @ latents, and the loadings depend on theta too.
                columns = [layout.factors[name].build_loadings(column) for column in jacobian[parameter_slices[name]].T]
                loading_jacobian = np.stack(columns, axis=-1)[:, factor.latent_indices]
                sensitivity[name] += factor_loadings @ latent_jacobian
                sensitivity[name] += np.tensordot(moments.mean, loading_jacobian, (1, 1))
                if arrangement.class_count:
                    probabilities, class_sensitivity = moments.mean, latent_jacobian
    for name, level_means in mean.items():
        if not np.isfinite(level_means).all():
            raise DataError(
                f"The effects of {name!r} cannot be found at these estimates: see the fit's problems and simplify the "
                "model, or use scope='population'."
            )
    return Posterior(mean, mode, covariance, sensitivity, tuple(dependences), probabilities, class_sensitivity)


def _build_dependence(
    joint: JointPosterior, factors: tuple[IidTerm, ...], loadings: Mapping[str, Floats]
) -> Dependence:
    """Convert the regressions from latents to effects."""
    regressions = {
        factor.name: Regression(
            regression.level_bounds,
            regression.outer_indices,
            regression.coefficients @ loadings[factor.name][:, factor.latent_indices].T,
        )
        for factor, regression in zip(factors, joint.regressions, strict=True)
    }
    return Dependence(joint.layout, joint.outer_covariance, regressions)
