"""Each group's posterior mode, and the implicit derivatives of quantities that are evaluated there."""

from dataclasses import dataclass

import numpy as np

from hurdlemix.arrays import Floats, compute_max, get_identity
from hurdlemix.distributions import Jet
from hurdlemix.likelihood.derivative_keys import list_derivative_keys, make_derivative_key
from hurdlemix.likelihood.workspace import TermWorkspace
from hurdlemix.linalg.stacked import compute_inverse_cholesky, contract_first_axis

_MAX_WARM_ITERATIONS = 60
_MAX_COLD_ITERATIONS = 1200  # from zero, failure cannot be remedied by a shorter parameter step
_INITIAL_RADIUS = 3.0  # the largest change in a predictor that the first step may make
_ADAPTIVE_TOLERANCE_FLOOR = 1e-4
# Squared Newton decrements below which rounding dominates the change in the decrement, and in the log density.
_STAGNATION_DECREMENT = 1e-8
_ALWAYS_ACCEPTED_DECREMENT = 1e-4


@dataclass(frozen=True)
class NodeTransform:
    """The affine map `u = center + cholesky_factor @ z` from standard nodes to each group's latents."""

    center: Floats  # (inner_count, group_count)
    cholesky_factor: Floats  # (inner_count, inner_count, group_count), lower triangular
    warm_start: Floats  # (inner_count, group_count), for the next mode search

    @property
    def log_jacobian(self) -> Floats:
        """Shape (group_count,)."""
        factor = self.cholesky_factor
        return np.log(factor[0, 0]) if len(factor) == 1 else np.log(factor.diagonal()).sum(axis=1)

    def build_affine_matrix(self) -> Floats:
        """Return the map from (1, z) to (1, u), shape (1 + inner_count, 1 + inner_count, group_count)."""
        inner_count, group_count = self.center.shape
        matrix = np.zeros((inner_count + 1, inner_count + 1, group_count))
        matrix[0, 0], matrix[1:, 0], matrix[1:, 1:] = 1, self.center, self.cholesky_factor
        return matrix


def find_modes(workspaces: list[TermWorkspace], start: Floats, tolerance: float, min_pivot: float) -> NodeTransform:
    """Maximise all groups' log joint densities by Newton's method, with a trust radius for each group.

    Args:
        workspaces: The block's terms.
        start: The initial latents, shape (inner_count, group_count).
        tolerance: The Newton step, in posterior SDs, below which the iteration stops.
        min_pivot: The lower bound on the pivots of the negative Hessian.

    Returns:
        The modes and the Cholesky factors of the inverse negative Hessians, which are NaN on failure.
    """
    workspaces = [workspace for workspace in workspaces if workspace.inner_loadings]
    best, step = start, np.zeros_like(start)
    radius: Floats | float | None = None
    best_log_joint: Floats | float = -np.inf
    max_decrement = np.inf
    for _ in range(_MAX_WARM_ITERATIONS if np.count_nonzero(start) else _MAX_COLD_ITERATIONS):
        center = best + step
        log_joint, gradient, precision = _evaluate_log_joint(workspaces, center)
        factor = compute_inverse_cholesky(precision, min_pivot)
        whitened_gradient = contract_first_axis(factor, gradient)
        newton_step = contract_first_axis(factor.swapaxes(0, 1), whitened_gradient)
        decrement = contract_first_axis(whitened_gradient, whitened_gradient)
        previous_decrement, max_decrement = max_decrement, compute_max(decrement)
        if radius is None:  # the nodes must converge as the parameters do
            tolerance = min(tolerance, max(max_decrement**0.5 / 3, _ADAPTIVE_TOLERANCE_FLOOR))
        if max_decrement < tolerance**2 or previous_decrement <= max_decrement < _STAGNATION_DECREMENT:
            return NodeTransform(center, factor, center + newton_step)
        if radius is None:
            radius = _INITIAL_RADIUS / (_find_max_loading(workspaces) + 1e-3)
        is_accepted = (log_joint >= best_log_joint) | (decrement < _ALWAYS_ACCEPTED_DECREMENT)
        length = np.sqrt(contract_first_axis(newton_step, newton_step))
        newton_step *= np.minimum(1, radius / length)
        radius = np.where(length > radius, 2 * radius, radius)
        if np.count_nonzero(is_accepted) == len(is_accepted):
            best, best_log_joint, step = center, log_joint, newton_step
        else:
            best = np.where(is_accepted, center, best)
            best_log_joint = np.where(is_accepted, log_joint, best_log_joint)
            step = np.where(is_accepted, newton_step, step / 3)
            radius = np.where(is_accepted, radius, np.sqrt(contract_first_axis(step, step)))
    # Nodes far from the mode give a meaningless integral, which the optimiser must reject.
    return NodeTransform(center, factor if max_decrement < 1 else factor * np.nan, start)


def _find_max_loading(workspaces: list[TermWorkspace]) -> float:
    arrays = [loadings for workspace in workspaces for loadings in workspace.inner_loadings.values() if loadings.size]
    return max((compute_max(np.abs(loadings)) for loadings in arrays), default=0)


def _evaluate_log_joint(workspaces: list[TermWorkspace], latents: Floats) -> tuple[Floats, Floats, Floats]:
    """Return `log p(y | u) - u'u / 2`, its gradient and its negative Hessian, with groups on the last axis."""
    size, group_count = latents.shape
    sums = np.zeros((1 + size + size * size, group_count))
    for workspace in workspaces:
        derivative_keys = list_derivative_keys(2, "".join(workspace.inner_loadings))
        jet = workspace.compute_jet(workspace.add_inner_effects(latents), derivative_keys)
        if workspace.has_constant_loadings:  # the chain rule then commutes with the sum over rows
            group_jet = dict(zip(jet, workspace.groups.sum_rows(np.array([*jet.values()])).T, strict=True))
            _add_latent_derivatives(
                sums, group_jet, {key: each[:, :1] for key, each in workspace.inner_loadings.items()}
            )
        else:
            row_terms = np.zeros((len(sums), len(workspace.y)))
            _add_latent_derivatives(row_terms, jet, workspace.inner_loadings)
            sums += workspace.groups.sum_rows(row_terms).T
    precision = get_identity(size)[:, :, np.newaxis] - sums[1 + size :].reshape(size, size, group_count)
    return sums[0] - contract_first_axis(latents, latents) / 2, sums[1 : 1 + size] - latents, precision


def _add_latent_derivatives(totals: Floats, jet: Jet, loadings_by_key: dict[str, Floats]) -> None:
    """Add the value, gradient and flat Hessian in the latents to `totals` (1 + inner_count + inner_count^2, any)."""
    totals[0] += jet[""]
    for key, loadings in loadings_by_key.items():
        size = len(loadings)
        totals[1 : 1 + size] += jet[key] * loadings
        hessians = totals[1 + size :].reshape(size, size, -1)
        for other_key, other_loadings in loadings_by_key.items():
            hessians += (jet[make_derivative_key(key, other_key)] * loadings)[:, np.newaxis] * other_loadings


def add_mode_adjoints(
    workspaces: list[TermWorkspace],
    jets: list[Jet],
    transform: NodeTransform,
    row_covariances: list[Floats],
    center_adjoint: Floats,
) -> None:
    """Add the derivative of `trace(S H) / 2 + center_adjoint . mode` to the adjoints, holding `S` constant.

    `H` is the log-likelihood's Hessian in the latents at the mode, and the mode's derivative comes from the implicit
    function theorem. If `S` is the posterior covariance, the first term gives the derivative of `-log det(I - H) / 2`.

    Args:
        workspaces: The block's terms.
        jets: For each term, its derivatives at the mode, to third order.
        transform: The modes.
        row_covariances: For each term, `S` as (latent_count, latent_count, row_count): the inner latents, optionally
            followed by the row's outer effects.
        center_adjoint: Shape (inner_count, group_count).
    """
    inner_slice = slice(1, 1 + len(transform.center))
    term_adjoints, center_adjoint = [], center_adjoint.copy()
    for workspace, jet, covariance in zip(workspaces, jets, row_covariances, strict=True):
        eta_adjoints = {key: np.zeros(len(workspace.y)) for key in workspace.eta}
        keys = workspace.random_keys if len(covariance) > len(transform.center) else workspace.inner_loadings
        stacked_loadings = {key: workspace.stack_loadings(key, len(covariance)) for key in keys}
        for other_key, other_loadings in stacked_loadings.items():
            latent_covariance = contract_first_axis(covariance.swapaxes(0, 1), other_loadings)
            for key, loadings in stacked_loadings.items():
                second_derivative = jet[make_derivative_key(key, other_key)]
                workspace.adjoints[key][1 : 1 + len(covariance)] += second_derivative * latent_covariance
                half_covariance = contract_first_axis(loadings, latent_covariance) / 2
                for target_key in eta_adjoints:
                    eta_adjoints[target_key] += jet[make_derivative_key(key, other_key, target_key)] * half_covariance
        for key, loadings in workspace.inner_loadings.items():
            center_adjoint += workspace.groups.sum_rows(eta_adjoints[key] * loadings).T
        term_adjoints.append(eta_adjoints)
    factor = transform.cholesky_factor
    multipliers = contract_first_axis(factor.swapaxes(0, 1), contract_first_axis(factor, center_adjoint))
    for workspace, jet, eta_adjoints in zip(workspaces, jets, term_adjoints, strict=True):
        row_multipliers = workspace.groups.broadcast_to_rows(multipliers)
        for key, loadings in workspace.inner_loadings.items():
            workspace.adjoints[key][inner_slice] += jet[key] * row_multipliers
            projection = contract_first_axis(loadings, row_multipliers)
            for target_key in eta_adjoints:
                eta_adjoints[target_key] += jet[make_derivative_key(key, target_key)] * projection
        for key, eta_adjoint in eta_adjoints.items():
            workspace.adjoints[key][0] += eta_adjoint
            if key in workspace.inner_loadings:
                row_centers = workspace.groups.broadcast_to_rows(transform.center)
                workspace.adjoints[key][inner_slice] += eta_adjoint * row_centers
