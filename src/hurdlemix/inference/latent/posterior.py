"""The posterior of a fit's latent vector, with the smooths' coefficients treated as parameters.

Given theta, the penalised coefficients are their mean plus L e, for a standard normal vector e. Predictions are
evaluated at e = 0, and their Jacobians have a column for each element of theta and then of e. So a smooth's
uncertainty widens intervals, as a coefficient's does, and every other effect is conditional on the smooths.
"""

from functools import cached_property, partial

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design.types import ModelMatrices, Spec
from hurdlemix.estimation import Estimate
from hurdlemix.estimation import options as tolerances
from hurdlemix.inference.dual import DualArray, make_dual
from hurdlemix.inference.latent.components import LatentComponent, list_bar_components, list_structured_components
from hurdlemix.inference.latent.nodes import NodeVector, Triangle, factorize_triangles
from hurdlemix.inference.latent.projection import Projection
from hurdlemix.likelihood.gaussian.state import LatentState
from hurdlemix.linalg.finite_differences import compute_jacobian

_DIFFERENCE_STEP = 1e-6


class LatentPosterior:
    """The posterior of the unit latents: the nodes of `components`, and then the smooths' coefficients.

    Attributes:
        mean: (size,).
        smooth_slices: By smooth, its elements of the latent vector.
    """

    def __init__(self, spec: Spec, estimate: Estimate, state: LatentState) -> None:
        self.spec, self.estimate, values = spec, estimate, estimate.values
        indices = {key: np.arange(each.start, each.stop) for key, each in state.slices.items()}
        candidates = [
            *list_bar_components(spec, values),
            *list_structured_components(spec, values, estimate.integration.resolutions),
        ]
        self.components = [each for each in candidates if (each.term.name, each.latent_index) in indices]
        node_indices = [indices[each.term.name, each.latent_index] for each in self.components]
        self._node_starts = np.cumsum([0, *map(len, node_indices)])
        self.node_count = stop = int(self._node_starts[-1])
        self.smooth_slices: dict[str, slice] = {}
        for name, smooth in spec.smooths.items():
            self.smooth_slices[name], stop = slice(stop, stop + smooth.penalized_count), stop + smooth.penalized_count
        order = np.concatenate([*node_indices, *(indices[name, 0] for name in spec.smooths)])
        self.mean, self._sensitivity = state.mean[order], state.sensitivity[order]
        smooth_order = order[self.node_count :] - state.smooth_start
        self._smooth_covariance = state.smooth_covariance[np.ix_(smooth_order, smooth_order)]
        first, second = (np.argsort(order)[side] for side in state.data_precision.coords)
        self._data_triangle = np.maximum(first, second), np.minimum(first, second), state.data_precision.data

    @cached_property
    def node_triangle(self) -> Triangle:
        """The precision that the data add among the nodes."""
        first, second, values = self._data_triangle
        mask = first < self.node_count
        return first[mask], second[mask], values[mask]

    @cached_property
    def dependence_labels(self) -> Ints:
        """For each component, a label. Components with different labels are independent given the smooths."""
        first, second = (self._node_starts.searchsorted(side, "right") - 1 for side in self.node_triangle[:2])
        links = np.zeros((len(self.components),) * 2, dtype=bool)
        links[first, second] = True
        return connected_components(sparse.csr_array(links), directed=False)[1]

    @cached_property
    def jacobian(self) -> Floats:
        """Of `mean` in theta and e: (size, len(theta) + len(e))."""
        if not self.spec.smooths:
            return self._sensitivity
        loadings = np.linalg.cholesky(self._smooth_covariance)
        if self.components:
            first, second, values = self._data_triangle
            mask, cross = first >= self.node_count, np.zeros((self.node_count, len(loadings)))
            cross[second[mask], first[mask] - self.node_count] = values[mask]
            nodes = NodeVector(self.components)
            _, factorization = factorize_triangles([*nodes.list_prior_triangles(), self.node_triangle], nodes.groups)
            loadings = np.vstack([-factorization.solve_system(cross @ loadings), loadings])
        return np.hstack([self._sensitivity, loadings])

    @cached_property
    def loading_jacobians(self) -> dict[str, Floats]:
        """By term, the derivatives of its loadings: (len(theta), effect_count, latent_count)."""
        layout, theta = self.estimate.layout, self.estimate.theta

        def decode_loadings(name: str, at: Floats) -> Floats:
            if name in layout.factors:
                return layout.factors[name].decode_distribution(at[layout.factors[name].slice]).loadings
            return layout.structured[name].decode_values(at[layout.structured[name].slice]).loadings

        slices = {name: term.slice for name, term in layout.factors.items()}
        slices |= {name: term.slice for name, term in layout.structured.items()}
        jacobians: dict[str, Floats] = {}
        for name, parameters in slices.items():
            function, directions = partial(decode_loadings, name), np.eye(len(theta))[parameters]
            jacobians[name] = np.zeros((len(theta), *function(theta).shape))
            jacobians[name][parameters] = compute_jacobian(function, theta, _DIFFERENCE_STEP, directions)
        return jacobians

    @cached_property
    def smooth_coefficients(self) -> dict[str, tuple[Floats, Floats]]:
        """By smooth, its penalised coefficients (m,) and their Jacobian (len(theta) + len(e), m)."""
        coefficients, values = {}, self.estimate.values
        for name, latents in self.smooth_slices.items():
            sd = values.structured[name].loadings.item()
            jacobian = sd * self.jacobian[latents].T
            jacobian[: len(self.estimate.theta)] += self.loading_jacobians[name][:, 0] * self.mean[latents]
            coefficients[name] = sd * self.mean[latents], self.remove_flat_directions(jacobian)
        return coefficients

    def project_rows(self, rows: ModelMatrices) -> Projection:
        """Return the posterior of the bars and structured terms at the levels, times and locations of `rows`."""
        return Projection(self, rows)

    def compute_smooth_predictor(self, rows: ModelMatrices, part: str) -> DualArray:
        """Return the sum of the penalised columns' terms in the predictor of `part`."""
        names = [name for name, smooth in self.spec.smooths.items() if smooth.part == part]
        if not names:
            return DualArray(np.zeros(rows.row_count))
        columns = np.vstack([rows.smooths[name].T for name in names])
        values, jacobian = (np.hstack([self.smooth_coefficients[name][side] for name in names]) for side in (0, 1))
        return make_dual(values @ columns, slice(len(jacobian)), jacobian @ columns)

    def compute_smooth_values(self, rows: ModelMatrices, part: str) -> Floats:
        """Return `compute_smooth_predictor` without derivatives."""
        names = [name for name, smooth in self.spec.smooths.items() if smooth.part == part]
        return sum((rows.smooths[name] @ self.smooth_coefficients[name][0] for name in names), np.zeros(rows.row_count))

    def compute_prior_covariance(
        self, left_rows: ModelMatrices, left_part: str, right_rows: ModelMatrices, right_part: str
    ) -> DualArray:
        """Return the row-by-row covariance of two predictors over the population of levels, times and locations."""
        value, jacobian = np.zeros(left_rows.row_count), np.zeros((len(self.estimate.theta), left_rows.row_count))
        for component in self.components:
            left, right = component.get_columns(left_rows, left_part), component.get_columns(right_rows, right_part)
            left_sum, right_sum = component.loadings @ left, component.loadings @ right
            value += component.mean_variance * left_sum * right_sum
            slopes = component.mean_variance * (left * right_sum + right * left_sum)
            jacobian += self.get_loading_jacobian(component) @ slopes
        return make_dual(value, slice(len(jacobian)), self.remove_flat_directions(jacobian))

    def get_loading_jacobian(self, component: LatentComponent) -> Floats:
        """Return the derivatives of `component.loadings`: (len(theta), effect_count)."""
        return self.loading_jacobians[component.term.name][:, :, component.latent_index]

    def remove_flat_directions(self, jacobian: Floats) -> Floats:
        """Hold the variance parameters that have no standard error fixed, in place. Parameters are the first axis."""
        if self._flat_directions.size:
            variances = jacobian[self.estimate.layout.fixed_size : len(self.estimate.theta)]
            variances -= self._flat_directions @ (self._flat_directions.T @ variances)
        return jacobian

    @cached_property
    def _flat_directions(self) -> Floats:
        """The null directions of the information that move no coefficient, in the variance parameters."""
        coefficients, variances = np.split(self.estimate.null_space, [self.estimate.layout.fixed_size])
        eigenvalues, eigenvectors = np.linalg.eigh(coefficients.T @ coefficients)
        return variances @ eigenvectors[:, eigenvalues < tolerances.MIN_LIMIT_LOADING]
