"""Draws of the fitted rows' linear predictors from their posterior, given the parameters.

They start from `EffectSampler`, and Metropolis steps correct them where the saved posterior is an approximation.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.design.types import Design
from hurdlemix.distributions import PREDICTOR_KEYS
from hurdlemix.inference.fitted import Fitted
from hurdlemix.inference.sampling import EffectSampler
from hurdlemix.likelihood.layout import MEAN_PARTS
from hurdlemix.likelihood.row_loglik import compute_row_loglik
from hurdlemix.linalg.segments import build_summation_matrix
from hurdlemix.posterior.grids import get_effect_columns, invert_loadings

_SWEEP_COUNT = 4
_PROPOSAL_DF = 6.0
_CURVATURE_STEP = 1e-3


class PosteriorSampler:
    """All the random effects of a fit as one vector, beside the fitted rows.

    Normal effects are represented by the standard normal latents behind them, and discrete effects by themselves.

    Attributes:
        fixed_predictors: By key, the predictor without random effects.
        random_design: By key, the sparse (row_count, size) matrix that maps the vector to its term of the predictor.
    """

    def __init__(self, fit: Fitted, design: Design) -> None:
        from scipy import sparse

        self.fit, self.design, self.distribution = fit, design, design.spec.distribution
        rows, values = design.rows, fit.estimate.finite_values
        assert design.y is not None
        self.y: Floats = design.y
        self.is_discrete = design.spec.options.classes is not None
        self.fixed_predictors: dict[str, Any] = {}
        for part in self.distribution.parts:
            value = rows.fixed[part] @ values.coefficients[part] + rows.offset.get(part, 0.0)
            if design.spec.smooths:
                value = value + fit.latent_posterior.compute_smooth_values(rows, part)
            self.fixed_predictors[PREDICTOR_KEYS[part]] = (
                value[0] if part not in MEAN_PARTS and not np.ptp(value) else value
            )
        self.loadings = {
            name: np.eye(len(effects.loadings)) if self.is_discrete else effects.loadings
            for name, effects in values.effects.items()
        }
        self.slices: dict[str, slice] = {}
        self.size = 0
        blocks = {
            part: [sparse.csr_array((rows.row_count, 0))] for part in MEAN_PARTS if part in self.distribution.parts
        }
        for name, factor in design.spec.factors.items():
            width = self.loadings[name].shape[1]
            shape = (rows.row_count, len(factor.levels) * width)
            columns = (rows.codes[name][:, np.newaxis] * width + np.arange(width)).ravel()
            for part, matrices in blocks.items():
                entries = (get_effect_columns(factor, rows, part).T @ self.loadings[name]).ravel()
                matrices.append(
                    sparse.csr_array((entries, columns.copy(), np.arange(rows.row_count + 1) * width), shape=shape)
                )
                matrices[-1].eliminate_zeros()
            self.slices[name] = slice(self.size, self.size + shape[1])
            self.size += shape[1]
        self.random_design = {PREDICTOR_KEYS[part]: sparse.hstack(each, format="csr") for part, each in blocks.items()}

    def compute_predictors(self, draws: Floats) -> dict[str, Any]:
        """Return the predictors by key for `draws` (draw_count, size); c and o are (draw_count, row_count)."""
        return self.fixed_predictors | {
            key: np.add((matrix @ draws.T).T, self.fixed_predictors[key], order="C")
            for key, matrix in self.random_design.items()
        }

    def get_effects(self, draws: Floats, name: str) -> Floats:
        """Return one factor's effects: (draw_count, level_count, effect_count)."""
        return self._split_by_level(draws, name) @ self.loadings[name].T

    @cached_property
    def prior_precision(self) -> Any:
        from scipy import sparse

        return sparse.eye_array(self.size, format="csr")

    def make_solver(self, precision: Any) -> Callable[[Floats], Floats]:
        """Return a function that solves with a sparse positive definite matrix over the latents."""
        from scipy.sparse.linalg import splu

        options = {"SymmetricMode": True}
        return splu(precision.tocsc(), permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0, options=options).solve

    def build_precision(self, weights: Mapping[tuple[str, str], Floats]) -> Any:
        """Return the sparse precision of the latents, from their prior and each row's information by pair of keys."""
        from scipy import sparse

        precision, matrices = self.prior_precision, self.random_design
        for (first, second), weight in weights.items():
            if first in matrices and second in matrices:
                precision = precision + matrices[first].T @ (sparse.diags_array(weight) @ matrices[second])
        return precision

    def sample_approximately(self, rng: np.random.Generator, draw_count: int) -> Floats:
        """Return draws from the saved posterior: (draw_count, size)."""
        if not self.size:
            return np.zeros((draw_count, 0))
        return self._convert_to_latents(self._effect_sampler.sample(rng, draw_count))

    def sample(self, rng: np.random.Generator, draw_count: int) -> Floats:
        """Return independent draws from the exact posterior: (draw_count, size)."""
        draws = self.sample_approximately(rng, draw_count)
        if self.is_discrete or not self.size or self._is_grid_exact:
            return draws
        center, precision = self._normal_approximation
        inverse_factors = {name: self._invert_level_factors(precision, name) for name in self.slices}
        loglik = self._compute_loglik(self.compute_predictors(draws))
        for _ in range(_SWEEP_COUNT):
            for name, inverse_factor in inverse_factors.items():
                codes, current = self.design.rows.codes[name], self._split_by_level(draws, name)
                # Each level's standardised position in its normal approximation, given the other factors.
                gradient = self._split_by_level((precision @ (draws - center).T).T, name)
                old = np.einsum("gij,mgj->mgi", inverse_factor, gradient)
                new = rng.standard_normal(current.shape)
                new /= np.sqrt(rng.chisquare(_PROPOSAL_DF, (*current.shape[:2], 1)) / _PROPOSAL_DF)
                proposed = current + np.einsum("gji,mgj->mgi", inverse_factor, new - old)
                proposal = draws.copy()
                proposal[:, self.slices[name]] = proposed.reshape(draw_count, -1)
                new_loglik = self._compute_loglik(self.compute_predictors(proposal))
                log_ratio = (build_summation_matrix(codes, len(inverse_factor)) @ (new_loglik - loglik).T).T
                log_ratio += np.sum(current**2 - proposed**2, axis=2) / 2
                log_ratio += _compute_log_proposal(old) - _compute_log_proposal(new)
                is_accepted = log_ratio > -rng.exponential(size=log_ratio.shape)
                accepted = np.where(is_accepted[..., np.newaxis], proposed, current)
                draws[:, self.slices[name]] = accepted.reshape(draw_count, -1)
                loglik = np.where(is_accepted[:, codes], new_loglik, loglik)
        return draws

    @cached_property
    def _effect_sampler(self) -> EffectSampler:
        return EffectSampler(self.fit)

    @property
    def _is_grid_exact(self) -> bool:
        parts = [effect.part for factor in self.design.spec.factors.values() for effect in factor.effects]
        return bool(self.fit.posterior_grids) and len(self.slices) == 1 and len(parts) == len(set(parts))

    def _convert_to_latents(self, effects: Mapping[str, Floats]) -> Floats:
        inverses = {name: invert_loadings(loadings) for name, loadings in self.loadings.items()}
        return np.hstack([(effects[name] @ inverses[name].T).reshape(len(effects[name]), -1) for name in self.slices])

    @cached_property
    def _normal_approximation(self) -> tuple[Floats, Any]:
        """The mean and the sparse precision that scale the proposals."""
        center = self._convert_to_latents({name: mean[np.newaxis] for name, mean in self.fit.posterior.mean.items()})
        return center, self._build_local_precision(center)

    def _build_local_precision(self, center: Floats) -> Any:
        """Return the precision from each row's nonnegative curvature at `center` (1, size)."""
        eta, weights = self.compute_predictors(center), {}
        for key in self.random_design:
            steps = _CURVATURE_STEP * np.array([[-1], [0], [1]])
            curvature = np.array([1, -2, 1]) @ self._compute_loglik(eta | {key: eta[key] + steps})
            weights[key, key] = np.maximum(-curvature / _CURVATURE_STEP**2, 0)
        return self.build_precision(weights)

    def _split_by_level(self, draws: Floats, name: str) -> Floats:
        return draws[:, self.slices[name]].reshape(len(draws), -1, self.loadings[name].shape[1])

    def _invert_level_factors(self, precision: Any, name: str) -> Floats:
        """Return the inverse Cholesky factor of each level's diagonal block of `precision`."""
        latents, width = self.slices[name], self.loadings[name].shape[1]
        return np.linalg.inv(np.linalg.cholesky(precision[latents, latents].tobsr((width, width)).data))

    def _compute_loglik(self, eta: Mapping[str, Any]) -> Floats:
        loglik = compute_row_loglik(self.distribution, self.y, eta, self.design.rows.trials)
        return loglik if self._row_weights is None else loglik * self._row_weights

    @cached_property
    def _row_weights(self) -> Floats | None:
        """The sampling weights within the levels of the innermost factor."""
        levels = self.design.pseudo_weights.levels if self.design.pseudo_weights else {}
        return self.design.compute_row_weights(max(levels, key=lambda name: len(levels[name]))) if levels else None


def _compute_log_proposal(standardized: Floats) -> Floats:
    """Return the log density of Student's t, whose tails cover those of any level's posterior."""
    return -(_PROPOSAL_DF + standardized.shape[-1]) / 2 * np.log1p(np.sum(standardized**2, axis=-1) / _PROPOSAL_DF)
