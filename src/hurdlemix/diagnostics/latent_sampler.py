"""Draws of the effects of a model with structured terms, from their posterior given the parameters and the smooths.

Draws start from a normal approximation. Hamiltonian Monte Carlo then corrects them, with that approximation's
dynamics solved exactly (split HMC, Shahbaba et al. 2014), and accepts each independent block of effects separately.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design.types import Design
from hurdlemix.diagnostics.posterior_sampler import PosteriorSampler
from hurdlemix.diagnostics.responses import Responses
from hurdlemix.distributions import PREDICTOR_KEYS
from hurdlemix.inference import Fitted
from hurdlemix.likelihood.layout import MEAN_PARTS
from hurdlemix.linalg.segments import build_summation_matrix

_TRAJECTORY_COUNT, _STEP_COUNT = 3, 5
_STEP_ANGLE = np.pi / 2 / _STEP_COUNT  # a quarter turn gives an independent draw if the posterior is normal


def make_posterior_sampler(fit: Fitted, design: Design) -> PosteriorSampler:
    return (LatentSampler if fit.spec.has_latent_terms and fit.latent_posterior.components else PosteriorSampler)(
        fit, design
    )


class LatentSampler(PosteriorSampler):
    """The vector holds the nodes of every component, and then each row's interpolation noise where it has any."""

    def __init__(self, fit: Fitted, design: Design) -> None:
        from scipy import sparse

        from hurdlemix.inference.latent.nodes import NodeVector

        super().__init__(fit, design)
        self._nodes, rows = NodeVector(fit.latent_posterior.components), design.rows
        weights = [component.compute_row_weights(rows) for component in self._nodes.components]
        blocks = [
            (component, item.build_matrix(component.process.node_count))
            for component, item in zip(self._nodes.components, weights, strict=True)
        ]
        blocks += [
            (component, sparse.diags_array(np.sqrt(item.noise_variances)))
            for component, item in zip(self._nodes.components, weights, strict=True)
            if item.noise_variances.any()
        ]
        self.size = sum(matrix.shape[1] for _, matrix in blocks)
        for part in set(MEAN_PARTS) & set(rows.fixed):
            scaled = [sparse.diags_array(each.compute_coefficients(rows, part)) @ matrix for each, matrix in blocks]
            self.random_design[PREDICTOR_KEYS[part]] = sparse.hstack(scaled, format="csr")
            self.random_design[PREDICTOR_KEYS[part]].eliminate_zeros()

    @cached_property
    def prior_precision(self) -> Any:
        from scipy import sparse

        noise = np.arange(self._nodes.size, self.size)
        triangles = [*self._nodes.list_prior_triangles(), (noise, noise, np.ones(len(noise)))]
        first, second, values = map(np.concatenate, zip(*triangles, strict=True))
        half = sparse.csr_array((np.where(first == second, values / 2, values), (first, second)))
        half.resize((self.size, self.size))
        return half + half.T

    def get_effects(self, draws: Floats, name: str) -> Floats:
        pairs = zip(self._nodes.components, self._nodes.slices, strict=True)
        return np.sum(
            [draws[:, nodes, np.newaxis] * each.loadings for each, nodes in pairs if each.term.name == name], 0
        )

    def make_solver(self, precision: Any) -> Callable[[Floats], Floats]:
        return self._factorize_precision(precision).solve_system

    def sample_approximately(self, rng: np.random.Generator, draw_count: int) -> Floats:
        center, _, factorization = self._approximation
        return center + factorization.transform_noise(rng.standard_normal((self.size, draw_count))).T

    def sample(self, rng: np.random.Generator, draw_count: int) -> Floats:
        (center, precision, factorization), (node_blocks, row_blocks) = self._approximation, self._blocks
        node_sums, row_sums = (
            build_summation_matrix(each, node_blocks.max() + 2) for each in (node_blocks, row_blocks)
        )

        def compute_energy(offsets: Floats, velocities: Floats) -> Floats:
            draws = center + offsets
            quadratic = draws.T * (self.prior_precision @ draws.T) + velocities.T * (precision @ velocities.T)
            return (node_sums @ quadratic / 2 - row_sums @ self._compute_loglik(self.compute_predictors(draws)).T).T

        def compute_force(offsets: Floats) -> Floats:
            """Return the acceleration beyond that of the normal approximation."""
            gradient = np.nan_to_num(self._compute_gradient(center + offsets), posinf=0, neginf=0)
            return offsets + factorization.solve_system(gradient).T

        offsets = self.sample_approximately(rng, draw_count) - center
        force, cosine, sine = compute_force(offsets), np.cos(_STEP_ANGLE), np.sin(_STEP_ANGLE)
        for _ in range(_TRAJECTORY_COUNT):
            velocities = self.sample_approximately(rng, draw_count) - center
            energy, proposal, new_force = compute_energy(offsets, velocities), offsets, force
            for _ in range(_STEP_COUNT):
                velocities = velocities + _STEP_ANGLE / 2 * new_force
                proposal, velocities = cosine * proposal + sine * velocities, cosine * velocities - sine * proposal
                new_force = compute_force(proposal)
                velocities += _STEP_ANGLE / 2 * new_force
            is_accepted = compute_energy(proposal, velocities) - energy < rng.exponential(size=energy.shape)
            mask = is_accepted[:, node_blocks]
            offsets, force = np.where(mask, proposal, offsets), np.where(mask, new_force, force)
        return center + offsets

    def _compute_gradient(self, draws: Floats) -> Floats:
        """Return the gradient of the log posterior: (size, draw_count)."""
        scores = Responses.from_data(self, draws).scores
        gradient = -(self.prior_precision @ draws.T)
        for key, matrix in self.random_design.items():
            gradient += matrix.T @ scores[key].T
        return gradient

    def _factorize_precision(self, precision: Any) -> "_SchurFactorization":
        return _SchurFactorization(precision.tocsr(), self._nodes.groups, len(self.y))

    @cached_property
    def _approximation(self) -> tuple[Floats, Any, Any]:
        """The normal approximation's mean (1, size), its sparse precision, and the factorisation of that."""
        center, noise = np.zeros((1, self.size)), slice(self._nodes.size, None)
        center[0, : self._nodes.size] = self.fit.latent_posterior.mean[: self._nodes.size]
        precision = self._build_local_precision(center)
        if self.size > self._nodes.size:  # the saved posterior lacks the noise: take one Newton step in it
            center[0, noise] = self._compute_gradient(center)[noise, 0] / precision.diagonal()[noise]
            precision = self._build_local_precision(center)
        return center, precision, self._factorize_precision(precision)

    @cached_property
    def _blocks(self) -> tuple[Ints, Ints]:
        """The labels of the independent blocks, for each latent and each row. A row with no latent has a last label."""
        from scipy import sparse
        from scipy.sparse.csgraph import connected_components

        incidence = sum(abs(matrix) for matrix in self.random_design.values())
        graph = sparse.block_array([[self.prior_precision, None], [incidence, sparse.eye_array(len(self.y))]])
        labels = connected_components(graph, directed=False)[1]
        return labels[: self.size], np.minimum(labels[self.size :], labels[: self.size].max() + 1)


class _SchurFactorization:
    """Eliminates the rows' noise, whose precision has one small block for each row, and then factorises the nodes'."""

    def __init__(self, precision: Any, node_groups: Ints, row_count: int) -> None:
        from scipy import sparse

        from hurdlemix.inference.latent.nodes import factorize_triangles

        self._node_count = count = len(node_groups)
        indices = np.arange(precision.shape[0] - count).reshape(-1, row_count).T
        first, second = (
            each.ravel() for each in np.broadcast_arrays(indices[:, :, np.newaxis], indices[:, np.newaxis])
        )
        elements = precision[first + count, second + count] if indices.size else np.zeros(0)
        inverse = np.linalg.inv(np.linalg.cholesky(elements.reshape(*indices.shape, indices.shape[1])))
        self._inverse_factor = sparse.csr_array((inverse.ravel(), (first, second)), shape=(indices.size,) * 2)
        self._cross = self._inverse_factor @ precision[count:, :count]
        lower = sparse.tril(precision[:count, :count] - self._cross.T @ self._cross, format="coo")
        self._nodes = factorize_triangles([(*lower.coords, lower.data)], node_groups)[1]

    def solve_system(self, right_hand_side: Floats) -> Floats:
        whitened = self._inverse_factor @ right_hand_side[self._node_count :]
        nodes = self._nodes.solve_system(right_hand_side[: self._node_count] - self._cross.T @ whitened)
        return self._append_noise(nodes, whitened)

    def transform_noise(self, noise: Floats) -> Floats:
        return self._append_noise(self._nodes.transform_noise(noise[: self._node_count]), noise[self._node_count :])

    def _append_noise(self, nodes: Floats, whitened: Floats) -> Floats:
        return np.vstack([nodes, self._inverse_factor.T @ (whitened - self._cross @ nodes)])
