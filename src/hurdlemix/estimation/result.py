"""The outcome of estimation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from hurdlemix.arrays import Flags, Floats, Ints
from hurdlemix.errors import Problem
from hurdlemix.estimation.options import MIN_DIVERGENT_SHIFT, MIN_LIMIT_LOADING, MIN_NULL_COSINE, SEPARATED_PREDICTOR
from hurdlemix.latent.process import Resolution
from hurdlemix.likelihood.integrators import QuadratureOrder
from hurdlemix.likelihood.layout import Layout
from hurdlemix.likelihood.values import ParameterValues
from hurdlemix.optimize import Termination

if TYPE_CHECKING:
    from hurdlemix.likelihood.gaussian.sites import Site


@dataclass(frozen=True)
class Integration:
    """How the random effects were integrated out.

    Attributes:
        methods: For each factor, in words.
        error: The change in log-likelihood from more nodes, or `None` if not measured. It covers the quadrature
            only, never a Laplace step.
        resolutions: For each Matern term, the knots of each latent field.
        resolution_error: The largest change in a coefficient, in standard errors, from doubling the knots;
            `None` if no spacing was selected automatically.
    """

    methods: Mapping[str, str]
    error: float | None
    orders: tuple[QuadratureOrder, ...]
    resolutions: Mapping[str, tuple[Resolution, ...]] = field(default_factory=dict)
    resolution_error: float | None = None


@dataclass(frozen=True)
class CoefficientUncertainty:
    """How the information about p count and occurrence coefficients depends on one submodel's other parameters."""

    coefficient_indices: Ints  # (p,) in theta
    variance_indices: Ints  # of the submodel's other parameters
    information: Floats  # (p, p) given the other parameters
    directions: Floats  # (k, len(theta)) along which the estimate has uncorrelated errors of unit variance
    slopes: Floats  # (k, p, p) of `information` along them
    is_restricted: bool  # whether the estimate maximises the restricted likelihood


@dataclass(frozen=True)
class Stage:
    """One optimisation within a fit.

    Attributes:
        name: "pilot", "reference", "continuation", "verification" or "implicit filtering".
        order: The quadrature order.
        termination: Why it stopped.
        logliks: The submodel's log-likelihood at each iteration.
        cost: The submodel's cumulative cost.
    """

    name: str
    order: QuadratureOrder
    termination: Termination
    logliks: tuple[float, ...]
    cost: float


@dataclass(frozen=True)
class Estimate:
    """The maximum of the likelihood.

    Attributes:
        theta_covariance: The inverse of the observed information, or a sandwich; zero along the next two.
        null_space: (n, k) an orthonormal basis of the null space of the information, where there is no standard error.
        active_normals: (n, m) an orthonormal basis of the normals of the active constraints on the dispersion.
        displacement: (n,) the estimate minus the first start.
        trace: Each optimisation in order, with its termination reason. It is not saved.
        budget_fraction: Of its cost budget, that the fit used. It is not saved.
        uncertainties: By submodel, for the small-sample correction with structured terms. They are not saved.
        sites: By submodel, with structured terms: the warm start of later evaluations. They describe rows, so they are
            neither saved nor kept without the data.
        modes: If requested, each factor's conditional modes, (level_count, effect_count). They are not saved.
        model_covariance: If `theta_covariance` is a sandwich, the inverse of the observed information.
    """

    layout: Layout
    theta: Floats
    theta_covariance: Floats
    null_space: Floats
    active_normals: Floats
    displacement: Floats
    loglik: float
    converged: bool
    integration: Integration
    problems: tuple[Problem, ...]
    trace: tuple[Stage, ...] = ()
    uncertainties: tuple[CoefficientUncertainty, ...] = ()
    sites: tuple["Sequence[Site] | None", ...] = ()
    model_covariance: Floats | None = None
    modes: Mapping[str, Floats] = field(default_factory=dict)
    budget_fraction: float = 0.0

    @property
    def values(self) -> ParameterValues:
        return self.layout.decode_values(self.theta)

    @property
    def inverse_information(self) -> Floats:
        """The model-based covariance of theta, whether or not `theta_covariance` is a sandwich."""
        return self.theta_covariance if self.model_covariance is None else self.model_covariance

    @property
    def n_params(self) -> int:
        """Diverging coefficients count; those that are not estimable do not."""
        fixed = sum(
            np.count_nonzero(~part.aliased) - part.nonestimable_directions.shape[1]
            for part in self.layout.parts.values()
        )
        return int(fixed + self.layout.size - self.layout.fixed_size)

    @property
    def finite_values(self) -> ParameterValues:
        """Finite values that reproduce the fit, with separated rows at a probability that rounds to 1."""
        values, parts = self.values, self.layout.parts
        shifts = {name: SEPARATED_PREDICTOR * parts[name].recession_directions[:, :1].sum(axis=1) for name in parts}
        return replace(values, coefficients={name: value + shifts[name] for name, value in values.coefficients.items()})

    @property
    def limit_directions(self) -> Floats:
        """The null directions that move coefficients alone: limits such as the Poisson, not ridges with a variance."""
        if not self.null_space.size or not self.converged:
            return self.null_space[:, :0]
        variances = self.null_space[self.layout.fixed_size :]
        eigenvalues, eigenvectors = np.linalg.eigh(variances.T @ variances)
        return self.null_space @ eigenvectors[:, eigenvalues < MIN_LIMIT_LOADING]

    def is_at_boundary(self, gradient: Floats) -> Flags:
        """Return whether each quantity, given its gradient (k, n) in `theta`, changes along the null space."""
        return _has_component(gradient, self.null_space)

    def evaluate_contrasts(self, part: str, matrix: Floats) -> tuple[Floats, Floats]:
        """Return linear functions `matrix` (k, p) of one part's coefficients, and their gradients (k, n) in `theta`.

        A function that diverges is infinite, and one that is not estimable is NaN. A gradient is NaN wherever there is
        no standard error.
        """
        basis, gradient = self.layout.parts[part], np.zeros((len(matrix), len(self.theta)))
        gradient[:, basis.slice] = matrix @ basis.basis
        values, is_undetermined = gradient @ self.theta, self.is_at_boundary(gradient)
        if np.count_nonzero(is_undetermined) and self.converged:
            shifts = gradient @ self.displacement
            is_divergent = is_undetermined & (np.abs(shifts) > MIN_DIVERGENT_SHIFT * np.linalg.norm(gradient, axis=1))
            values[_has_component(gradient, self.limit_directions)] = np.nan
            values[is_divergent] = np.copysign(np.inf, shifts[is_divergent])
        if (limit := basis.compute_limits_along(matrix, basis.nonestimable_directions)) is not None:
            values = np.where(limit == 0, values, limit)
        if np.count_nonzero(basis.aliased):
            values[(matrix[:, basis.aliased] != 0).any(axis=1)] = np.nan
        if self.active_normals.size:
            tangents = np.eye(len(self.theta)) - self.active_normals @ self.active_normals.T
            is_undetermined |= ~_has_component(gradient, tangents) & gradient.any(axis=1)
        gradient[is_undetermined | ~np.isfinite(values)] = np.nan
        return values, gradient


def _has_component(gradient: Floats, directions: Floats) -> Flags:
    if not directions.size:
        return np.zeros(len(gradient), dtype=bool)
    return np.linalg.norm(gradient @ directions, axis=1) > MIN_NULL_COSINE * np.linalg.norm(gradient, axis=1)
