"""Likelihood-ratio inference on coefficients that diverge, where Wald's statistic does not exist.

Such a coefficient is not in theta. It is fixed by moving its column into the offset and fitting again.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from hurdlemix.arrays import Floats, get_identity
from hurdlemix.design.types import Design
from hurdlemix.errors import DataError
from hurdlemix.estimation import Estimate, maximize_likelihood
from hurdlemix.estimation.options import EstimationOptions
from hurdlemix.inference.fitted import Fitted
from hurdlemix.inference.joint_tests import NullDistribution, compute_null_distribution
from hurdlemix.inference.sandwich.rao_scott import compute_rao_scott_null
from hurdlemix.likelihood.values import ParameterValues
from hurdlemix.linalg.interpolation import build_lagrange_matrix

_MAX_PREDICTOR_CHANGE = 40.0  # a profile that is still flat at this distance has no limit
_MAX_POINT_COUNT = 12
# This coefficient diverges to a limiting family, such as the Poisson, which `compare` tests. It has no profile.
FAMILY_LIMIT_LABEL = ("dispersion", "Intercept")
_MAX_ROOT_GAP = 0.9  # between adjacent points; the interpolated limit is then accurate to about 0.01 in the root
# A refit tries the designed starts, but no random one. Given a start, it continues that local maximum alone.
_COLD_OPTIONS, _WARM_OPTIONS = EstimationOptions(random_start_cost=0), EstimationOptions(exploration_cost=0)
_BUDGET_PER_PROFILE = 0.2  # all profiles share the cost budget of one fit, and this fraction more for each


class RefitError(ArithmeticError):
    """A fit with a constraint, or to a simulated response, failed after using `budget_fraction` of its budget."""

    def __init__(self, message: str, budget_fraction: float = 0.0) -> None:
        super().__init__(message)
        self.budget_fraction = budget_fraction


@dataclass(frozen=True)
class Profile:
    """Points on the profile likelihood of one diverging coefficient, in order of decreasing likelihood.

    Attributes:
        part: The coefficient's part.
        column_index: Its index in that part.
        sign: Of the infinite estimate.
        null_statistic: The likelihood-ratio statistic for a coefficient of 0.
        roots: The square root of the likelihood-ratio statistic, increasing, shape (point_count,).
        coefficients: By part, the constrained estimates, shape (point_count, column_count).
    """

    part: str
    column_index: int
    sign: float
    null_statistic: float
    roots: Floats
    coefficients: Mapping[str, Floats]

    def interpolate_limit(self, root: float) -> float:
        """Return the coefficient at which the statistic is `root ** 2`; infinite if it stays lower."""
        if self.roots[-1] < min(root, 1.0):
            return -self.sign * np.inf
        return float(self._compute_weights(root, 4) @ self.coefficients[self.part][:, self.column_index])

    def interpolate_coefficients(self, root: float) -> dict[str, Floats]:
        """Return, by part, the constrained estimates at which the statistic is `root ** 2`."""
        weights = self._compute_weights(root, 2)
        return {part: weights @ points for part, points in self.coefficients.items()}

    def _compute_weights(self, root: float, stencil_size: int) -> Floats:
        """Return interpolation weights (point_count,); outside the points' range, those of a linear extrapolation."""
        is_inside = self.roots[0] < root < self.roots[-1]
        return build_lagrange_matrix(self.roots, np.array([root]), stencil_size if is_inside else 2)[0]


def fit_constrained(
    design: Design, columns: Mapping[str, Sequence[int]], value: float = 0.0, start: ParameterValues | None = None
) -> Estimate:
    """Maximise the likelihood with the coefficients of `columns`, by part, fixed at `value`.

    Raises:
        RefitError: The fit failed or did not converge.
    """
    fixed, offset = dict(design.rows.fixed), dict(design.rows.offset)
    for part, indices in columns.items():
        if value:
            offset[part] = offset.get(part, 0.0) + value * fixed[part][:, indices].sum(axis=1)
        fixed[part] = fixed[part].copy(order="F")
        fixed[part][:, indices] = 0
    constrained = replace(design, rows=replace(design.rows, fixed=fixed, offset=offset))
    try:
        result = maximize_likelihood(constrained, start, options=_COLD_OPTIONS if start is None else _WARM_OPTIONS)
    except DataError as error:
        raise RefitError(str(error)) from None
    if not result.converged:
        raise RefitError("The optimiser did not converge with a coefficient fixed.", result.budget_fraction)
    return result


def fit_null_model(fit: Fitted, columns: Mapping[str, Sequence[int]]) -> Estimate:
    """Return `fit_constrained` with `columns` fixed at 0. Tests and profiles share the result."""
    key = frozenset((part, index) for part, indices in columns.items() for index in indices)
    if key not in fit.null_estimates:
        fit.null_estimates[key] = fit_constrained(fit.require_design("A likelihood-ratio test"), columns)
    return fit.null_estimates[key]


def compute_maximum_loglik(fit: Fitted) -> float:
    """Return the maximum of the unrestricted log-likelihood."""
    if fit.spec.options.reml:
        return fit_null_model(fit, {}).loglik
    return fit.estimate.loglik


def compute_conservative_null(fit: Fitted, parts: Sequence[str], corrected: bool) -> NullDistribution:
    """Return a null distribution for contrasts with no gradient: that of the least certain parameter of `parts`.

    The likelihood ratio is too large when there are few rows for each parameter, with or without a dispersion. So the
    distribution has at most the residual degrees of freedom of a normal model of that size.
    """
    uses_sandwich = fit.spec.options.uses_sandwich
    if not (corrected or uses_sandwich):
        return NullDistribution()
    unit_vectors = get_identity(len(fit.estimate.theta))
    jacobian = np.concatenate([unit_vectors[fit.estimate.layout.parts[part].slice] for part in parts])
    if uses_sandwich:
        return compute_rao_scott_null(fit.estimate, fit.select_correction(corrected), jacobian, is_bound=True)
    inverse_dfs = np.nan_to_num(fit.compute_sampling_variance(jacobian).inverse_df)
    null = NullDistribution()
    if inverse_dfs.any():
        least_certain = jacobian[[inverse_dfs.argmax()]]
        null = compute_null_distribution(fit.correction, fit.estimate.theta_covariance, least_certain)
    residual_df = max(fit.nobs - fit.estimate.n_params, 1)
    return NullDistribution(max(null.inflation, fit.nobs / residual_df), min(null.df, residual_df))


def compute_profile_inference(fit: Fitted, profile: Profile, level: float, corrected: bool) -> tuple[float, ...]:
    """Return a diverging coefficient's p-value, lower limit and upper limit."""
    null = compute_conservative_null(fit, [profile.part], corrected)
    limits = sorted([profile.interpolate_limit(null.compute_critical_root(level)), profile.sign * np.inf])
    return null.test_likelihood_ratio(profile.null_statistic, 1).p_value, *limits


def compute_profiles(fit: Fitted, budget_factor: float = 1) -> dict[tuple[str, int], Profile]:
    """Profile every infinite coefficient. One whose refits fail or exceed the budget is omitted, and gets NaN."""
    signs = {}
    for part, spec in fit.spec.parts.items():
        estimates = fit.estimate.evaluate_contrasts(part, get_identity(len(spec.columns)))[0]
        for column_index in np.flatnonzero(np.isinf(estimates) & fit.estimate.converged).tolist():
            if (part, spec.columns[column_index]) != FAMILY_LIMIT_LABEL:
                signs[part, column_index] = np.sign(estimates[column_index])
    profiles, budget = {}, _RefitBudget(budget_factor * (1 + _BUDGET_PER_PROFILE * len(signs)))
    for (part, column_index), sign in signs.items():
        with suppress(RefitError):
            profiles[part, column_index] = _trace_profile(fit, part, column_index, sign, budget)
    return profiles


@dataclass
class _RefitBudget:
    """The cost that remains for refits, as a multiple of one fit's budget."""

    remaining: float

    def run_refit(self, refit: Callable[[], Estimate]) -> Estimate:
        if self.remaining <= 0:
            raise RefitError("The profiles' cost budget is exhausted.")
        try:
            result = refit()
        except RefitError as error:
            self.remaining -= error.budget_fraction
            raise
        self.remaining -= result.budget_fraction
        return result


def _trace_profile(fit: Fitted, part: str, column_index: int, sign: float, budget: _RefitBudget) -> Profile:
    """Add points until they bracket the roots of the 80% to 99% limits with no wide gap."""
    design, maximum = fit.require_design("A likelihood-ratio interval"), compute_maximum_loglik(fit)
    column = design.rows.fixed[part][:, column_index]
    unit = -sign / np.abs(column[column != 0]).mean()  # moves the predictor by about 1, away from the estimate
    null = compute_conservative_null(fit, [part], corrected=True)
    low, high = 1.28, null.compute_critical_root(0.99)
    points: dict[float, tuple[float, Estimate]] = {}
    distance: float | None = 0.0
    start, columns = None, {part: [column_index]}
    while distance is not None and abs(distance) <= _MAX_PREDICTOR_CHANGE and len(points) < _MAX_POINT_COUNT:
        refit = partial(fit_constrained, design, columns, distance * unit, start)
        result = budget.run_refit(refit if distance else partial(fit_null_model, fit, columns))
        points[distance] = (np.sqrt(2 * max(maximum - result.loglik, 0)), result)
        distances = np.array(sorted(points))
        roots = np.array([points[each][0] for each in distances])
        distance = _select_next_distance(distances, roots, low, high)
        start = points[distances[np.abs(distances - (distance or 0)).argmin()]][1].values

    is_increasing = np.append(roots[:-1] < np.minimum.accumulate(roots[::-1])[::-1][1:] - 0.02, True)
    results = [points[each][1] for each in distances[is_increasing]]
    coefficients = {
        name: np.array([each.finite_values.coefficients[name] for each in results]) for name in fit.spec.parts
    }
    coefficients[part][:, column_index] = distances[is_increasing] * unit
    null_statistic = float(points[0.0][0] ** 2)
    return Profile(part, column_index, float(sign), null_statistic, roots[is_increasing], coefficients)


def _select_next_distance(distances: Floats, roots: Floats, low: float, high: float) -> float | None:
    if roots[0] > low:
        # Towards the estimate, the statistic falls by a factor of about e for each unit.
        return float(distances[0] - max(2 * np.log(roots[0] / low) + 0.5, -distances[0] / 2))
    if roots[-1] < high:
        return float(distances[-1] + max(1.5, distances[-1]))
    gaps = np.diff(roots) * ((roots[1:] > low) & (roots[:-1] < high))
    index = int(gaps.argmax())
    return float(distances[index : index + 2].mean()) if gaps[index] > _MAX_ROOT_GAP else None
